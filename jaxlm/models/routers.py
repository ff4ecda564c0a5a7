"""How the recursive model picks a depth, and the losses that teach it to."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxlm import ops
from jaxlm.models.layers import Linear, Norm

STD = 0.02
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
        self.scale = config.expert_scale

    def __call__(self, x: Array, level: Array | int) -> tuple[Array, Array]:
        """[batch, time, d_model] -> each token's score, and its margin over the threshold."""
        normalised = _direction(x) * x.shape[-1] ** 0.5
        score = self.score(normalised)[..., level].astype(jnp.float32)
        return score, score - self.threshold(lax.stop_gradient(normalised))[..., level]

    def gated(self, x: Array, passed: Array, score: Array) -> Array:
        """x with a part of the block's update. The model's loss trains the score through it."""
        return x + self.scale * jax.nn.sigmoid(score)[..., None] * (passed - x)

    def threshold_loss(self, margin: Array, chosen: Array, candidates: Array) -> Array:
        """[batch], from arrays of [batch, time]."""
        cross_entropy = jax.nn.softplus(jnp.where(chosen, -margin, margin))
        return THRESHOLD_LOSS * _row_mean(cross_entropy[..., None], candidates)[:, 0]


class SequenceRouter(nnx.Module):
    """Picks one depth from a whole row's mean, so later tokens choose for earlier ones."""

    def __init__(self, config: Any, *, rngs: nnx.Rngs) -> None:
        width = config.d_model
        self.config = config
        self.pool = Linear(width, width, std=STD, rngs=rngs)
        self.hidden = Linear(width, width // 2, std=STD, rngs=rngs)
        self.choose = Linear(width // 2, len(config.depths), std=STD, rngs=rngs)
        self.dropout = config.dropout

    def __call__(self, x: Array, real: Array, key: Array | None) -> Array:
        """[batch, time, d_model] -> logits [batch, 1, len(depths)]."""
        pooled = jnp.tanh(self.pool(_row_mean(x, real)))
        hidden = jax.nn.gelu(self.hidden(pooled), approximate=False)
        return self.choose(ops.dropout(hidden, self.dropout, key)).astype(jnp.float32)[:, None]

    def loss(self, logits: Array, token_losses: Array, weights: Array) -> Array:
        """[batch]. The target is the class of the row's own perplexity."""
        perplexity = jnp.exp(token_losses.sum(1) / jnp.maximum(weights.sum(1), 1))
        target = (perplexity[:, None] >= jnp.array(PERPLEXITY_BOUNDS)).sum(1, keepdims=True)
        chosen = jnp.take_along_axis(jax.nn.log_softmax(logits[:, 0]), target, 1)[:, 0]
        return -self.config.router_weight * chosen


ROUTERS: dict[str, Any] = {"token": TokenRouter, "expert": ExpertRouter, "sequence": SequenceRouter}


def _row_mean(x: Array, real: Array) -> Array:
    """[batch, time, n] -> [batch, n], over real tokens."""
    return jnp.where(real[..., None], x, 0).sum(1) / jnp.maximum(real.sum(1, keepdims=True), 1)


def _direction(x: Array) -> Array:
    """x centred and scaled to length 1: what the final LayerNorm keeps of it."""
    x = x - x.mean(-1, keepdims=True)
    return x * lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-12)
