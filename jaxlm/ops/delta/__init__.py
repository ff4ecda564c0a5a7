"""The gated delta rule (Yang et al., 2025): a memory that fades, and is corrected at each key.

faded = exp(log_decay[t]) * S[t-1]
S[t] = faded + outer(k[t], strength[t] * (v[t] - k[t] @ faded))
output[t] = q[t] @ S[t]
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlm.ops import kernels
from jaxlm.ops.delta.chunks import CHUNK, Arrays, decays, in_chunks, overlaps, product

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


def chunked_or_sequential(arrays: Arrays) -> tuple[Array, Array]:
    """What "auto" does."""
    return sequential(arrays) if arrays[0].shape[2] == 1 else chunked(arrays)


def sequential(arrays: Arrays) -> tuple[Array, Array]:
    """The reference, a token at a time."""
    queries, keys, values, log_decay, strength, state, reset = arrays

    def step(memory: Array, token: list[Array]) -> tuple[Array, Array]:
        query, key, value, decay, strength = token
        memory = decay[..., None, None] * memory
        correction = strength[..., None] * (value - jnp.einsum("bhk,bhkv->bhv", key, memory))
        memory += jnp.einsum("bhk,bhv->bhkv", key, correction)
        return memory, jnp.einsum("bhk,bhkv->bhv", query, memory)

    decay = jnp.where(reset[:, None], 0, jnp.exp(log_decay))
    by_time = [jnp.moveaxis(x.astype(jnp.float32), 2, 0) for x in (queries, keys, values, decay, strength)]
    state, outputs = lax.scan(step, state, by_time)
    return jnp.moveaxis(outputs, 0, 2).astype(values.dtype), state


def chunked(arrays: Arrays) -> tuple[Array, Array]:
    """The triangular systems of all chunks are solved at once. Only the memory passes between."""
    *by_token, state, reset = arrays
    length, dtype = by_token[0].shape[2], by_token[0].dtype
    size = min(CHUNK, 1 << (length - 1).bit_length())  # a power of 2, which halves evenly

    def times(left: Array, right: Array) -> Array:
        return product(dtype, left.astype(dtype), right.astype(dtype))  # so gradients are small too

    chunks = (jnp.moveaxis(in_chunks(x, size), 2, 0) for x in (*by_token, reset[:, None]))
    queries, keys, values, log_decay, strength, reset = chunks  # [chunks, batch, heads, size, ...]
    left = decays(jnp.cumsum(log_decay, -1), jnp.cumsum(reset, -1))
    lower = overlaps(times(keys, keys.mT), strength, left.between)
    inverse = jax.custom_gradient(functools.partial(_inverse, dtype))(lower)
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


def _inverse(dtype: jnp.dtype, lower: Array) -> tuple[Array, Callable]:
    """Of I + lower, in `dtype`, and its backward pass."""
    inverse = _inverted(lower).astype(dtype)
    return inverse, lambda grad: -product(dtype, inverse.mT, product(dtype, grad, inverse.mT))


def _inverted(lower: Array) -> Array:
    """I + lower, by products alone: LAPACK's solver can hang XLA's CPU threads.

    [[A, 0], [C, D]] has the inverse [[A', 0], [-D' C A', D']]. A power series would need fewer
    products, but its terms reach 1e18 where a chunk's keys are equal.
    """
    half = lower.shape[-1] // 2
    if not half:
        return jnp.ones_like(lower)
    first, second = _inverted(jnp.stack([lower[..., :half, :half], lower[..., half:, half:]]))
    corner = -_small_product(second, _small_product(lower[..., half:, :half], first))
    return jnp.block([[first, jnp.zeros_like(first)], [corner, second]])


def _small_product(left: Array, right: Array) -> Array:
    if left.shape[-1] >= SMALLEST_PRODUCT:
        return left @ right
    return (left[..., None] * right[..., None, :, :]).sum(-2)
