"""The gated delta rule (Yang et al., 2025): a memory matrix that fades, and is corrected at each token's key.

faded = exp(log_decay[t]) * S[t-1]
S[t] = faded + outer(k[t], strength[t] * (v[t] - k[t] @ faded))
output[t] = q[t] @ S[t]
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxlm.ops import kernels

CHUNK = 64  # tokens. A chunk costs products of this size, and the loop has one round for each.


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
    """Computes in float32. A token whose `log_decay` and `strength` are 0 leaves the memory as it is.

    Args:
        queries, keys: [batch, heads, time, key_dim]. Keys longer than 1 can make the memory grow without bound.
        values: [batch, heads, time, value_dim].
        log_decay, strength: [batch, heads, time]; at most 0, and from 0 to 1.
        state: [batch, heads, key_dim, value_dim], the memory before the first token. Zero by default.
        reset: bool [batch, time], true where a document starts. There the memory is first emptied.
        impl: "chunked", "sequential", or "auto", which is sequential for a single token.

    Returns:
        The outputs, shaped as the values, and the memory after the last token.
    """
    batch, heads, length, key_dim = keys.shape
    if not (queries.shape == keys.shape and values.shape[:3] == log_decay.shape == strength.shape == keys.shape[:3]):
        shapes = [x.shape for x in (queries, keys, values, log_decay, strength)]
        raise ValueError(f"The delta rule takes arrays that agree in [batch, heads, time], not {shapes}.")
    if state is None:
        state = jnp.zeros((batch, heads, key_dim, values.shape[-1]))
    if reset is None:
        reset = jnp.zeros((batch, length), bool)
    arrays = [jnp.asarray(x, jnp.float32) for x in (queries, keys, values, log_decay, strength, state)]
    name = f"gated_delta_rule {list(keys.shape)} to {list(values.shape)}"
    return kernels.run("delta", impl, name, *arrays, jnp.asarray(reset, bool))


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
    by_time = [jnp.moveaxis(x, 2, 0) for x in (queries, keys, values, decay, strength)]
    state, outputs = lax.scan(step, state, by_time)
    return jnp.moveaxis(outputs, 0, 2), state


def chunked(
    queries: Array, keys: Array, values: Array, log_decay: Array, strength: Array, state: Array, reset: Array
) -> tuple[Array, Array]:
    """Within a chunk, each correction depends on the earlier ones through one triangular system.

    The systems of all chunks are solved at once. Only the memory passes from chunk to chunk.
    """
    length = keys.shape[2]
    size = min(CHUNK, length)
    # All are now [chunks, batch, heads, size, ...].
    queries, keys, values, log_decay, strength, reset = (
        _in_chunks(x, size) for x in (queries, keys, values, log_decay, strength, reset[:, None])
    )
    from_start, between = _decays(log_decay, reset)
    overlaps = jnp.tril(strength[..., None] * between * (keys @ keys.mT), -1)
    # The corrections are `written - read @ memory`, for the memory at the chunk's start.
    sides = strength[..., None] * jnp.concatenate([values, from_start[..., None] * keys], -1)
    solved = lax.linalg.triangular_solve(overlaps, sides, left_side=True, lower=True, unit_diagonal=True)
    written, read = jnp.split(solved, [values.shape[-1]], -1)
    keys_at_end = between[..., -1, :, None] * keys

    def step(memory: Array, chunk: tuple[Array, ...]) -> tuple[Array, Any]:
        written, read, keys_at_end, decay = chunk
        corrections = written - read @ memory
        return decay[..., None, None] * memory + keys_at_end.mT @ corrections, (memory, corrections)

    state, (memories, corrections) = lax.scan(step, state, (written, read, keys_at_end, from_start[..., -1]))
    outputs = (from_start[..., None] * queries) @ memories + (between * (queries @ keys.mT)) @ corrections
    outputs = jnp.moveaxis(outputs, 0, 2)
    return lax.collapse(outputs, 2, 4)[:, :, :length], state


def _in_chunks(x: Array, size: int) -> Array:
    """[batch, heads, time, ...] -> [chunks, batch, heads, size, ...]. The zeros that fill it up change no memory."""
    batch, heads, length, *rest = x.shape
    x = jnp.pad(x, [(0, 0), (0, 0), (0, -length % size)] + [(0, 0)] * len(rest))
    return jnp.moveaxis(x.reshape(batch, heads, -1, size, *rest), 2, 0)


def _decays(log_decay: Array, reset: Array) -> tuple[Array, Array]:
    """What is left at each token: of the memory at its chunk's start, [..., size]; and of token j's, [..., size, j]."""
    total = jnp.cumsum(log_decay, -1)
    documents = jnp.cumsum(reset, -1)
    reaches = jnp.tril(documents[..., :, None] == documents[..., None, :])
    # Masked before the exponential, which would overflow for a later token.
    between = jnp.exp(jnp.where(reaches, total[..., :, None] - total[..., None, :], -jnp.inf))
    return jnp.where(documents == 0, jnp.exp(total), 0), between
