"""What the chunked delta rule and its kernel share: the maths within one chunk of tokens.

Each token's correction depends on the earlier ones of its chunk, through the triangular system
(I + overlaps) @ corrections = strength * (values - decayed keys @ memory).
Arrays are [..., size] or [..., size, channels]. The maths uses only what Triton can lower.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlm.ops.padding import padded

# What every kernel is given: queries, keys, values, log_decay, strength, state and reset.
Arrays = tuple[Array, Array, Array, Array, Array, Array, Array]

CHUNK = 64  # tokens. A chunk costs products of this size, and the loop has one round for each.


class Decays(NamedTuple):
    """How much is left of a memory, which is nothing across the start of a document."""

    from_start: Array  # [..., size]: at each token, of the memory at the chunk's start
    between: Array  # [..., size, j]: at each token, of what token j wrote
    to_end: Array  # [..., size]: at the chunk's end, of what each token wrote
    whole: Array  # [..., 1]: at the chunk's end, of the memory at its start


def in_chunks(x: Array, size: int) -> Array:
    """[batch, heads, time, ...] -> [batch, heads, chunks, size, ...]. Zeros change no memory."""
    return padded(x, {2: size}).reshape(*x.shape[:2], -1, size, *x.shape[3:])


def decays(log_left: Array, documents: Array) -> Decays:
    """From the running sums, within the chunk, of the log decays and of the documents' starts."""
    size = log_left.shape[-1]
    row, column = grid(size)
    reaches = (documents[..., :, None] == documents[..., None, :]) & (column <= row)
    # Masked before the exponential, which would overflow for a later token.
    gaps = jnp.where(reaches, log_left[..., :, None] - log_left[..., None, :], -jnp.inf)
    from_start = jnp.where(documents == 0, jnp.exp(log_left), 0)

    def last(x: Array) -> Array:
        return jnp.where(jnp.arange(size) == size - 1, x, 0).sum(-1, keepdims=True)

    to_end = jnp.where(documents == last(documents), jnp.exp(last(log_left) - log_left), 0)
    return Decays(from_start, jnp.exp(gaps), to_end, last(from_start))


def overlaps(key_products: Array, strength: Array, between: Array) -> Array:
    """float32 [..., size, size], strictly lower triangular, from keys @ keys.T."""
    row, column = grid(between.shape[-1])
    return jnp.where(column < row, strength[..., None] * between * key_products, 0)


def grid(size: int) -> tuple[Array, Array]:
    """The row and the column of each entry of a square."""
    row, column = (lax.broadcasted_iota(jnp.int32, (size, size), axis) for axis in (0, 1))
    return row, column


def plain_product(dtype: jnp.dtype, left: Array, right: Array) -> Array:
    """A product of operands rounded to `dtype`, summed in float32."""
    return jnp.matmul(left.astype(dtype), right.astype(dtype), preferred_element_type=jnp.float32)


def product(dtype: jnp.dtype, left: Array, right: Array) -> Array:
    """As `plain_product`. The gradient's products take rounded operands too, and so run as fast."""
    if dtype == jnp.float32:
        return left @ right

    @jax.custom_gradient
    def rounded_both_ways(left: Array, right: Array) -> tuple[Array, Callable]:
        def backward(grad: Array) -> tuple[Array, Array]:
            left_grad = plain_product(dtype, grad, short_right.mT)
            right_grad = plain_product(dtype, short_left.mT, grad)
            return left_grad.astype(left.dtype), right_grad.astype(right.dtype)

        short_left, short_right = left.astype(dtype), right.astype(dtype)
        return plain_product(dtype, short_left, short_right), backward

    return rounded_both_ways(left, right)
