"""How the recursive model picks a depth, and the losses that teach it to."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxlm import ops
from jaxlm.models.base import STD
from jaxlm.models.layers import Context, Linear, Mixer, Norm, run_stack

ROUTER_Z_LOSS = 1e-5  # keeps the token router's logits small
# The sequence router's target: perplexity under these bounds is "simple", then "medium".
PERPLEXITY_BOUNDS = (20.0, 50.0)
THRESHOLD_LOSS = 1e-3  # weighs the loss that teaches experts to choose without looking ahead


class TokenRouter(nnx.Module):
    """Picks each token's depth from its hidden state, and says when more would change little."""

    def __init__(self, config: Any, *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.norm = Norm(config.d_model, eps=config.norm_eps)
        self.choose = Linear(config.d_model, len(config.depths), std=STD, rngs=rngs)
        # One score for each number of passes still to go.
        self.halt = Linear(config.d_model, config.depths[-1], std=0, rngs=rngs)

    def __call__(self, x: Array, real: Array, key: Array | None) -> Array:
        """[batch, time, d_model] -> logits [batch, time, len(depths)]."""
        return self.choose(self.norm(x)).astype(jnp.float32)

    def halting_logits(self, x: Array, passes_left: Array) -> Array:
        """[..., d_model], int [...] -> [...]. The score only watches: no gradient reaches x."""
        normalised = _direction(lax.stop_gradient(x)) * x.shape[-1] ** 0.5
        logits = self.halt(normalised).astype(jnp.float32)
        return (logits * jax.nn.one_hot(passes_left - 1, logits.shape[-1])).sum(-1)

    def losses(self, logits: Array, real: Array) -> dict[str, Array]:
        """Each is [batch]."""
        config = self.config
        choices = len(config.depths)
        share = _row_mean(jax.nn.one_hot(logits.argmax(-1), choices), real)  # [batch, choices]
        probability = _row_mean(jax.nn.softmax(logits), real)
        size = _row_mean(jax.nn.logsumexp(logits, -1, keepdims=True) ** 2, real)[:, 0]
        return {
            "balance": config.router_weight * choices * (share * probability).sum(-1),
            "depth_cost": config.depth_cost * probability @ jnp.array(config.depths, jnp.float32),
            "router_z": ROUTER_Z_LOSS * size,
        }

    def halting_loss(self, trail: Array, exits: Array, depth: Array) -> Array:
        """Teaches the score how settled a token is: 1 less the distance to its final output.

        `trail` [depth, batch, time, d_model] is x after each pass, and `exits` the outputs there.
        """
        exits = _direction(lax.stop_gradient(exits))
        settled = jnp.maximum(1 - jnp.linalg.norm(exits - exits[-1], axis=-1), 0)
        passes_left = depth - jnp.arange(1, len(trail) + 1)[:, None, None]
        logits = self.halting_logits(trail, passes_left)
        cross_entropy = jax.nn.softplus(logits) - settled * logits
        goes_on = passes_left > 0
        total = jnp.where(goes_on, cross_entropy, 0).sum((0, 2))
        return total / jnp.maximum(goes_on.sum((0, 2)), 1)


class ExpertRouter(nnx.Module):
    """Scores tokens at each depth. Training keeps a row's best, and a threshold learns which."""

    def __init__(self, config: Any, *, rngs: nnx.Rngs) -> None:
        self.score = Linear(config.d_model, config.depths[-1], std=STD, bias=False, rngs=rngs)
        # It reads the token too: a lone number would learn more slowly than the scores drift.
        self.threshold = Linear(config.d_model, config.depths[-1], std=0, rngs=rngs)
        self.config = config

    def __call__(self, x: Array, level: Array | int) -> tuple[Array, Array]:
        """[batch, time, d_model] -> each token's score, and its margin over the threshold."""
        normalised = _direction(x) * x.shape[-1] ** 0.5
        score = self.score(normalised)[..., level].astype(jnp.float32)
        return score, score - self.threshold(lax.stop_gradient(normalised))[..., level]

    def gated(self, x: Array, passed: Array, score: Array) -> Array:
        """x with a part of the block's update. The model's loss trains the score through it."""
        return x + self.config.expert_scale * jax.nn.sigmoid(score)[..., None] * (passed - x)

    def choose_and_recurse(self, block: Mixer, x: Array, context: Context) -> tuple[Array, Array, Array]:
        """Training's passes, each of which computes an array of only the tokens that it keeps.

        Pass r of N, counted from 0, keeps (N - r) / N of a row's tokens: the last pass's best.
        Returns x, each token's passes [batch, time], and the threshold's loss [batch].
        """
        batch, length, _ = x.shape
        deepest, remat = self.config.depths[-1], self.config.remat
        rows = jnp.arange(batch)[:, None]
        real_count = context.real.sum(1, keepdims=True)
        passes = jnp.zeros((batch, length), jnp.int32)
        loss = jnp.zeros(batch)

        # The tokens still going on, and their places in the row.
        kept, places = x, jnp.broadcast_to(jnp.arange(length), (batch, length))
        for level in range(deepest):
            score, margin = self(kept, level)
            if level:
                # Less a little, so that rounding cannot raise a whole number to the next.
                wanted = jnp.ceil(real_count * (deepest - level) / deepest - 1e-3)
                size = math.ceil(length * (deepest - level) / deepest)
                chosen, picks = _best(jnp.where(context.real, score, -jnp.inf), wanted, size)
                loss += _threshold_loss(margin, chosen, context.real) / (deepest - 1)
                segments = jnp.where(chosen, context.segments, 0)
                kept, places, score, segments, positions = (
                    jnp.asarray(array).at[rows, picks].get(unique_indices=True, mode="promise_in_bounds")
                    for array in (kept, places, score, segments, context.positions)
                )
                context = context._replace(segments=segments, positions=positions)
            passed, _ = run_stack([block], kept, None, context, remat=remat, first_key=level)
            kept = jnp.where(context.real[..., None], self.gated(kept, passed, score), kept)
            x = x.at[rows, places].set(kept, unique_indices=True) if level else kept
            passes = passes.at[rows, places].add(jnp.int32(context.real), unique_indices=True)
        return x, passes, loss


class SequenceRouter(nnx.Module):
    """Picks one depth from a whole row's mean, so later tokens choose for earlier ones."""

    def __init__(self, config: Any, *, rngs: nnx.Rngs) -> None:
        width = config.d_model
        self.config = config
        self.pool = Linear(width, width, std=STD, rngs=rngs)
        self.hidden = Linear(width, width // 2, std=STD, rngs=rngs)
        self.choose = Linear(width // 2, len(config.depths), std=STD, rngs=rngs)

    def __call__(self, x: Array, real: Array, key: Array | None) -> Array:
        """[batch, time, d_model] -> logits [batch, 1, len(depths)]."""
        pooled = jnp.tanh(self.pool(_row_mean(x, real)))
        hidden = jax.nn.gelu(self.hidden(pooled), approximate=False)
        hidden = ops.dropout(hidden, self.config.dropout, key)
        return self.choose(hidden).astype(jnp.float32)[:, None]

    def loss(self, logits: Array, token_losses: Array, weights: Array) -> Array:
        """[batch]. The target is the class of the row's own perplexity."""
        perplexity = jnp.exp(token_losses.sum(1) / jnp.maximum(weights.sum(1), 1))
        target = (perplexity[:, None] >= jnp.array(PERPLEXITY_BOUNDS)).sum(1, keepdims=True)
        chosen = jnp.take_along_axis(jax.nn.log_softmax(logits[:, 0]), target, 1)[:, 0]
        return -self.config.router_weight * chosen


ROUTERS: dict[str, Any] = {"token": TokenRouter, "expert": ExpertRouter, "sequence": SequenceRouter}


def _best(scores: Array, wanted: Array, size: int) -> tuple[Array, Array]:
    """Which tokens are their row's `wanted` best, and `size` places: theirs, then spare ones."""
    batch, length = scores.shape
    _, places = lax.top_k(lax.stop_gradient(scores), size)
    is_wanted = jnp.arange(size) < wanted
    rows = jnp.arange(batch)[:, None]
    chosen = jnp.zeros(scores.shape, bool).at[rows, places].set(is_wanted, unique_indices=True)
    return chosen, jnp.sort(jnp.where(is_wanted, places, places + length), stable=False) % length


def _threshold_loss(margin: Array, chosen: Array, candidates: Array) -> Array:
    """[batch], from arrays of [batch, time]."""
    cross_entropy = jax.nn.softplus(jnp.where(chosen, -margin, margin))
    return THRESHOLD_LOSS * _row_mean(cross_entropy[..., None], candidates)[:, 0]


def _row_mean(x: Array, real: Array) -> Array:
    """[batch, time, n] -> [batch, n], over real tokens."""
    return jnp.where(real[..., None], x, 0).sum(1) / jnp.maximum(real.sum(1, keepdims=True), 1)


def _direction(x: Array) -> Array:
    """x centred and scaled to length 1: what the final LayerNorm keeps of it."""
    x = x - x.mean(-1, keepdims=True)
    return x * lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-12)
