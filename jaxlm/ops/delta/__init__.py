"""The gated delta rule (Yang et al., 2025): a memory that fades, and is corrected at each key.

faded = exp(log_decay[t]) * S[t-1]
S[t] = faded + outer(k[t], strength[t] * (v[t] - k[t] @ faded))
output[t] = q[t] @ S[t]
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlm.ops import kernels
from jaxlm.ops.delta.chunks import CHUNK, decays, overlaps, product

SMALLEST_PRODUCT = 16  # rows. Smaller blocks of a triangle are multiplied element by element.


def gated_delta_rule(
    queries: Array,
    keys: Array,
    values: Array,
    log_decay: Array,
    strength: Array,
    state: Array | None = None,
    *,
    reset: Array | None = None,
    impl: str = "auto",
) -> tuple[Array, Array]:
    """The memory is float32. Products run in bfloat16 if queries, keys and values all are that.

    A token whose `log_decay` and `strength` are 0 leaves the memory as it is.

    Args:
        queries, keys: [batch, heads, time, key_dim]. With keys longer than 1 the memory may blow up.
        values: [batch, heads, time, value_dim].
        log_decay, strength: [batch, heads, time]; at most 0, and from 0 to 1.
        state: [batch, heads, key_dim, value_dim], the memory at first. Zero by default.
        reset: bool [batch, time], true where a document starts. There the memory is first emptied.
        impl: "chunked", "sequential", "pallas_gpu", or "auto", which is sequential for one token.

    Returns:
        The outputs, shaped as the values and in the products' dtype, and the last memory.
    """
    batch, heads, length, key_dim = keys.shape
    if not (queries.shape == keys.shape and values.shape[:3] == log_decay.shape == strength.shape == keys.shape[:3]):
        shapes = [x.shape for x in (queries, keys, values, log_decay, strength)]
        raise ValueError(f"The delta rule takes arrays that agree in [batch, heads, time], not {shapes}.")
    if state is None:
        state = jnp.zeros((batch, heads, key_dim, values.shape[-1]))
    if reset is None:
        reset = jnp.zeros((batch, length), bool)
    is_half = all(x.dtype == jnp.bfloat16 for x in (queries, keys, values))
    dtype = jnp.dtype(jnp.bfloat16 if is_half else jnp.float32)
    operands = [jnp.asarray(x, dtype) for x in (queries, keys, values)]
    wide = [jnp.asarray(x, jnp.float32) for x in (log_decay, strength, state)]
    name = f"gated_delta_rule {dtype} {list(keys.shape)} to {list(values.shape)}"
    return kernels.run("delta", impl, name, *operands, *wide, jnp.asarray(reset, bool))


def chunked_or_sequential(queries: Array, *others: Array) -> tuple[Array, Array]:
    """What "auto" does."""
    return sequential(queries, *others) if queries.shape[2] == 1 else chunked(queries, *others)


def sequential(
    queries: Array, keys: Array, values: Array, log_decay: Array, strength: Array, state: Array, reset: Array
) -> tuple[Array, Array]:
    """The reference, a token at a time."""

    def step(memory: Array, token: list[Array]) -> tuple[Array, Array]:
        query, key, value, decay, strength = token
        memory = decay[..., None, None] * memory
        correction = strength[..., None] * (value - jnp.einsum("bhk,bhkv->bhv", key, memory))
        memory += jnp.einsum("bhk,bhv->bhkv", key, correction)
        return memory, jnp.einsum("bhk,bhkv->bhv", query, memory)

    decay = jnp.where(reset[:, None], 0, jnp.exp(log_decay))
    arrays = queries, keys, values, decay, strength
    by_time = [jnp.moveaxis(x.astype(jnp.float32), 2, 0) for x in arrays]
    state, outputs = lax.scan(step, state, by_time)
    return jnp.moveaxis(outputs, 0, 2).astype(values.dtype), state


def chunked(
    queries: Array, keys: Array, values: Array, log_decay: Array, strength: Array, state: Array, reset: Array
) -> tuple[Array, Array]:
    """The triangular systems of all chunks are solved at once. Only the memory passes between."""
    length, dtype = keys.shape[2], values.dtype
    size = min(CHUNK, 1 << (length - 1).bit_length())  # a power of 2, which halves evenly

    def times(left: Array, right: Array) -> Array:
        return product(dtype, left.astype(dtype), right.astype(dtype))  # so gradients are small too

    arrays = queries, keys, values, log_decay, strength, reset[:, None]
    # All are now [chunks, batch, heads, size, ...].
    queries, keys, values, log_decay, strength, reset = (_in_chunks(x, size) for x in arrays)
    left = decays(jnp.cumsum(log_decay, -1), jnp.cumsum(reset, -1))
    inverse = _inverse(dtype, overlaps(times(keys, keys.mT), strength, left.between))
    # The corrections are `written - read @ memory`, for the memory at the chunk's start.
    written = times(inverse, strength[..., None] * values)
    read = times(inverse, (strength * left.from_start)[..., None] * keys).astype(dtype)
    keys_at_end = (left.to_end[..., None] * keys).astype(dtype)

    def step(memory: Array, chunk: Any) -> Any:
        written, read, keys_at_end, decay = chunk
        entering = memory.astype(dtype)
        corrections = (written - times(read, entering)).astype(dtype)
        memory = decay[..., None] * memory + times(keys_at_end.mT, corrections)
        return memory, (entering, corrections)

    state, (memories, corrections) = lax.scan(step, state, (written, read, keys_at_end, left.whole))
    outputs = times(left.from_start[..., None] * queries, memories)
    outputs += times(left.between * times(queries, keys.mT), corrections)
    outputs = jnp.moveaxis(outputs.astype(dtype), 0, 2)
    return lax.collapse(outputs, 2, 4)[:, :, :length], state


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _inverse(dtype: jnp.dtype, lower: Array) -> Array:
    """Of I + lower, in `dtype`, by products alone: LAPACK's solver can hang XLA's CPU threads.

    [[A, 0], [C, D]] has the inverse [[A', 0], [-D' C A', D']]. A power series would need fewer
    products, but its terms reach 1e18 where a chunk's keys are equal.
    """

    def inverted(lower: Array) -> Array:
        half = lower.shape[-1] // 2
        if not half:
            return jnp.ones_like(lower)
        diagonal = jnp.stack([lower[..., :half, :half], lower[..., half:, half:]])
        first, second = inverted(diagonal)
        corner = -_small_product(second, _small_product(lower[..., half:, :half], first))
        return jnp.block([[first, jnp.zeros_like(first)], [corner, second]])

    return inverted(lower).astype(dtype)


def _inverse_forward(dtype: jnp.dtype, lower: Array) -> tuple[Array, Array]:
    inverse = _inverse(dtype, lower)
    return inverse, inverse


def _inverse_backward(dtype: jnp.dtype, inverse: Array, grad: Array) -> tuple[Array]:
    return (-product(dtype, inverse.mT, product(dtype, grad, inverse.mT)),)


_inverse.defvjp(_inverse_forward, _inverse_backward)


def _small_product(left: Array, right: Array) -> Array:
    if left.shape[-1] >= SMALLEST_PRODUCT:
        return left @ right
    return (left[..., None] * right[..., None, :, :]).sum(-2)


def _in_chunks(x: Array, size: int) -> Array:
    """[batch, heads, time, ...] -> [chunks, batch, heads, size, ...]. Zeros change no memory."""
    batch, heads, length, *rest = x.shape
    x = jnp.pad(x, [(0, 0), (0, 0), (0, -length % size)] + [(0, 0)] * len(rest))
    return jnp.moveaxis(x.reshape(batch, heads, -1, size, *rest), 2, 0)
