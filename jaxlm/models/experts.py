"""Expert-choice routing in training. Each pass computes an array of only the tokens it keeps."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxlm.models.layers import Context, Mixer, run_stack
from jaxlm.models.routers import ExpertRouter


def choose_and_recurse(
    block: Mixer, router: ExpertRouter, x: Array, context: Context, config: Any
) -> tuple[Array, Array, Array]:
    """Pass r of N, counted from 0, keeps (N - r) / N of a row's tokens: the best of the last pass.

    Returns x, each token's passes [batch, time], and the threshold's loss [batch].
    """
    batch, length, _ = x.shape
    deepest = config.depths[-1]
    rows = jnp.arange(batch)[:, None]
    real_count = context.real.sum(1, keepdims=True)
    passes = jnp.zeros((batch, length), jnp.int32)
    loss = jnp.zeros(batch)

    # The tokens still going on, and their places in the row.
    kept, places = x, jnp.broadcast_to(jnp.arange(length), (batch, length))
    for level in range(deepest):
        score, margin = router(kept, level)
        if level:
            # Less a little, so that rounding cannot raise a whole number to the next.
            wanted = jnp.ceil(real_count * (deepest - level) / deepest - 1e-3)
            size = math.ceil(length * (deepest - level) / deepest)
            chosen, picks = _best(jnp.where(context.real, score, -jnp.inf), wanted, size)
            loss += router.threshold_loss(margin, chosen, context.real) / (deepest - 1)
            segments = jnp.where(chosen, context.segments, 0)
            kept, places, score, segments, positions = (
                jnp.asarray(array).at[rows, picks].get(unique_indices=True, mode="promise_in_bounds")
                for array in (kept, places, score, segments, context.positions)
            )
            context = context._replace(segments=segments, positions=positions)
        passed, _ = run_stack([block], kept, None, context, remat=config.remat, first_key=level)
        kept = jnp.where(context.real[..., None], router.gated(kept, passed, score), kept)
        x = x.at[rows, places].set(kept, unique_indices=True) if level else kept
        passes = passes.at[rows, places].add(context.real.astype(jnp.int32), unique_indices=True)
    return x, passes, loss


def _best(scores: Array, wanted: Array, size: int) -> tuple[Array, Array]:
    """Which tokens are their row's `wanted` best, and `size` places: theirs, then spare ones."""
    batch, length = scores.shape
    _, places = lax.top_k(lax.stop_gradient(scores), size)
    is_wanted = jnp.arange(size) < wanted
    rows = jnp.arange(batch)[:, None]
    chosen = jnp.zeros(scores.shape, bool).at[rows, places].set(is_wanted, unique_indices=True)
    return chosen, jnp.sort(jnp.where(is_wanted, places, places + length), stable=False) % length
