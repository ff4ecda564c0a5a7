"""A transformer of adaptive depth: base blocks, a router, then one shared block applied as often as the router says.

Token routing follows Mixture-of-Recursions (Bae et al., 2025). At each depth only the tokens still active are attended
to and cached, so a token that has left costs nothing when decoding, and cached decoding equals the full pass.
"""

import dataclasses
from typing import Annotated, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxlm import ops
from jaxlm.models.base import AttentionConfig, Model, Output, Tokens
from jaxlm.models.layers import MLP, Attention, Cache, Embed, KeysValues, Linear, Norm, View, keys_from, run_block

STD = 0.02
ROUTER_Z_LOSS = 1e-5  # keeps the token router's logits small
# The sequence router's target: perplexity under the first bound is "simple", under the second "medium".
PERPLEXITY_BOUNDS = (20.0, 50.0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RecursiveConfig(AttentionConfig):
    ADJUSTABLE = (*AttentionConfig.ADJUSTABLE, "router_weight", "depth_cost", "halt_threshold")

    n_layers: Annotated[int, "Base blocks, before the shared one."] = 4
    max_positions: Annotated[int | None, "Longest context. None means data.seq_len."] = None
    routing: Annotated[
        Literal["token", "sequence", "fixed"], "Who picks the depth: each token, the whole sequence or nobody."
    ] = "token"
    depths: Annotated[tuple[int, ...], "The depths to pick from. Fixed routing takes the last."] = (1, 3, 5)
    router_weight: Annotated[float, "Weight of the balance loss (token) or the router's loss (sequence)."] = 0.1
    depth_cost: Annotated[float, "Loss added for each expected pass of the shared block (token routing)."] = 0.0
    halt_threshold: Annotated[float, "Outside training, a token stops once its halting score passes this."] = 0.95

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.head_dim % 2:
            raise ValueError(f"Rotary positions need an even model.d_model / model.n_heads, not {self.head_dim}.")
        if not self.depths or self.depths[0] < 1 or list(self.depths) != sorted(self.depths):
            raise ValueError(f"model.depths must be positive and ascending, such as 1,3,5, not {self.depths}.")
        if self.routing == "sequence" and len(self.depths) != 3:
            raise ValueError(f"Sequence routing needs three model.depths, not {self.depths}.")
        if not 0 <= self.halt_threshold <= 1:
            raise ValueError(f"model.halt_threshold must be from 0 to 1 (1 never halts), not {self.halt_threshold}.")


class DepthCaches(NamedTuple):
    """The shared block's cache at every depth."""

    seen: KeysValues  # each [batch, depth, heads, span, head_dim]
    segments: Array  # [batch, depth, span]; 0 where the slot's token did not reach that depth


class RecursiveState(NamedTuple):
    base: Cache
    shared: DepthCaches


class Recursion(NamedTuple):
    """The loop's carry."""

    x: Array  # [batch, time, d_model]
    active: Array  # bool [batch, time], the tokens that take the next pass
    passes: Array  # int [batch, time], those taken so far
    caches: DepthCaches | None


class Block(nnx.Module):
    def __init__(self, config: RecursiveConfig, *, rngs: nnx.Rngs) -> None:
        width, options = config.d_model, config.attention_options()
        self.attention_norm = Norm(width)
        self.attention = Attention(width, config.n_heads, config.head_dim, std=STD, rngs=rngs, **options)
        self.mlp_norm = Norm(width)
        self.mlp = MLP(width, config.mlp_width, "gelu", std=STD, dropout=config.dropout, rngs=rngs)
        self.dropout = config.dropout

    def __call__(
        self, x: Array, past: KeysValues | None, view: View, positions: Array, key: Array | None
    ) -> tuple[Array, KeysValues]:
        keys, y = keys_from(key), self.attention_norm(x)
        seen = view.extend(past, self.attention.project(y, positions))
        x += self.attention(y, seen, view.mask, positions=positions, key=next(keys))
        return x + ops.dropout(self.mlp(self.mlp_norm(x), next(keys)), self.dropout, next(keys)), seen


class TokenRouter(nnx.Module):
    """Picks each token's depth from its own hidden state, and says when going on would change little."""

    def __init__(self, config: RecursiveConfig, *, rngs: nnx.Rngs) -> None:
        self.norm = Norm(config.d_model)
        self.choose = Linear(config.d_model, len(config.depths), std=STD, rngs=rngs)
        # One score for each number of passes still to go.
        self.halt = Linear(config.d_model, config.depths[-1], std=0, rngs=rngs)

    def __call__(self, x: Array, real: Array, key: Array | None) -> Array:
        """[batch, time, d_model] -> logits [batch, time, len(depths)]."""
        return self.choose(self.norm(x)).astype(jnp.float32)

    def halting_logits(self, x: Array, passes_left: Array) -> Array:
        """[..., d_model], int [...] -> [...]. The score only watches: no gradient reaches x."""
        logits = self.halt(_direction(lax.stop_gradient(x)) * x.shape[-1] ** 0.5).astype(jnp.float32)
        return (logits * jax.nn.one_hot(passes_left - 1, logits.shape[-1])).sum(-1)


class SequenceRouter(nnx.Module):
    """Picks one depth from the mean of a whole row, so later tokens choose the depth of earlier ones."""

    def __init__(self, config: RecursiveConfig, *, rngs: nnx.Rngs) -> None:
        width = config.d_model
        self.pool = Linear(width, width, std=STD, rngs=rngs)
        self.hidden = Linear(width, width // 2, std=STD, rngs=rngs)
        self.choose = Linear(width // 2, len(config.depths), std=STD, rngs=rngs)
        self.dropout = config.dropout

    def __call__(self, x: Array, real: Array, key: Array | None) -> Array:
        """[batch, time, d_model] -> logits [batch, 1, len(depths)]."""
        hidden = jax.nn.gelu(self.hidden(jnp.tanh(self.pool(_row_mean(x, real)))), approximate=False)
        return self.choose(ops.dropout(hidden, self.dropout, key)).astype(jnp.float32)[:, None]


class Recursive(Model):
    Config = RecursiveConfig

    def __init__(self, config: RecursiveConfig, *, rngs: nnx.Rngs) -> None:
        width, vocab = config.d_model, config.vocab_size
        router = {"token": TokenRouter, "sequence": SequenceRouter, "fixed": None}[config.routing]
        self.config = config
        self.embed = Embed(vocab, width, std=STD, rngs=rngs)
        self.blocks = nnx.List(Block(config, rngs=rngs) for _ in range(config.n_layers))
        self.shared = Block(config, rngs=rngs)
        self.final_norm = Norm(width)
        self.lm_head = None if config.tie_head else Linear(width, vocab, std=STD, bias=False, rngs=rngs)
        self.router: Any = router and router(config, rngs=rngs)

    @property
    def is_causal(self) -> bool:
        return self.config.routing != "sequence"

    def initial_state(self, batch: int, length: int) -> RecursiveState:
        config, dtype = self.config, self.embed.embedding.dtype
        base = Cache.empty(config.n_layers, batch, config.n_heads, length, config.head_dim, dtype)
        per_depth = jax.tree.map(lambda x: jnp.stack([x] * config.depths[-1], 1), (base.layers[0], base.segments))
        return RecursiveState(base, DepthCaches(*per_depth))

    def __call__(
        self, tokens: Tokens, state: RecursiveState | None = None, *, memory: Any = None, key: Array | None = None
    ) -> Output:
        """A key means training: every token then goes to its full depth, which the halting score learns from."""
        if state is not None and not self.is_causal:
            raise ValueError("Sequence routing reads the whole text at once, so it has no cache.")
        config, keys, real = self.config, keys_from(key), tokens.segments > 0
        cache = state and state.base
        x, view, layers = self.embed(tokens.ids), View.causal(tokens.segments, cache), []
        for i, block in enumerate(self.blocks):
            past = cache and cache.layers[i]
            x, seen = run_block(block, x, past, view, tokens.positions, next(keys), remat=config.remat)
            layers.append(seen)

        logits = self.router and self.router(x, real, next(keys))  # [batch, time or 1, len(depths)]
        depth = real * (config.depths[-1] if logits is None else jnp.array(config.depths)[logits.argmax(-1)])
        end, trail = self._recurse(x, depth, tokens, state, next(keys))

        hidden, losses = end.x, {}
        if config.routing == "token":
            # Scaling by the chosen depth's probability is how the language-model loss trains the router.
            confidence = jax.nn.softmax(logits).max(-1, keepdims=True)
            hidden = x + confidence * (end.x - x)
            losses = self._routing_losses(logits, real)
            if trail is not None:
                losses["halting"] = self._halting_loss(trail, x + confidence * (trail - x), depth)

        count = real.sum(1).astype(jnp.float32)
        histogram = jax.nn.one_hot(end.passes - 1, config.depths[-1]).sum(1)  # [batch, depth]; padding took no pass
        metrics = {"mean_depth": (end.passes.sum(1).astype(jnp.float32), count), "depth_histogram": (histogram, count)}
        new_state: Any = state and (view.next_cache(cache, layers), end.caches)
        return Output(self.final_norm(hidden), new_state and RecursiveState(*new_state), metrics, losses, logits)

    def _recurse(
        self, x: Array, depth: Array, tokens: Tokens, state: RecursiveState | None, key: Array | None
    ) -> tuple[Recursion, Array | None]:
        """Applies the shared block. Without a cache, also returns x after each pass, [depth, batch, time, d_model]."""
        config = self.config

        def one_pass(loop: Recursion, level: Array) -> tuple[Recursion, Array]:
            cache = None
            if state is not None:
                seen, segments = jax.tree.map(lambda stack: stack[:, level], loop.caches)
                cache = Cache([seen], segments, state.base.filled)
            view = View.causal(tokens.segments * loop.active, cache)
            pass_key = None if key is None else jax.random.fold_in(key, level)
            past = cache and cache.layers[0]
            y, seen = run_block(self.shared, loop.x, past, view, tokens.positions, pass_key, remat=config.remat)
            x, passes = jnp.where(loop.active[..., None], y, loop.x), loop.passes + loop.active
            active = loop.active & (passes < depth)
            if config.routing == "token" and key is None:
                active &= jax.nn.sigmoid(self.router.halting_logits(x, depth - passes)) <= config.halt_threshold
            filled = DepthCaches(seen, view.segments)
            caches = loop.caches and jax.tree.map(lambda stack, new: stack.at[:, level].set(new), loop.caches, filled)
            return Recursion(x, active, passes, caches), x

        start = Recursion(x, depth > 0, jnp.zeros_like(depth), state and state.shared)
        if state is None:
            return lax.scan(one_pass, start, jnp.arange(config.depths[-1]))
        # Decoding needs no gradient, so it can stop with the batch's deepest token.
        return lax.while_loop(lambda at: at.active.any(), lambda at: one_pass(at, at.passes.max())[0], start), None

    def _routing_losses(self, logits: Array, real: Array) -> dict[str, Array]:
        config, choices = self.config, logits.shape[-1]
        share = _row_mean(jax.nn.one_hot(logits.argmax(-1), choices), real)  # [batch, choices]
        probability = _row_mean(jax.nn.softmax(logits), real)
        return {
            "balance": config.router_weight * choices * (share * probability).sum(-1),
            "depth_cost": config.depth_cost * probability @ jnp.array(config.depths, jnp.float32),
            "router_z": ROUTER_Z_LOSS * _row_mean(jax.nn.logsumexp(logits, -1, keepdims=True) ** 2, real)[:, 0],
        }

    def _halting_loss(self, trail: Array, exits: Array, depth: Array) -> Array:
        """Teaches the score how settled a token is: 1 less the distance from its output now to its final one.

        `exits` [depth, batch, time, d_model] is the output that a token would give if it left after each pass.
        """
        exits = _direction(lax.stop_gradient(exits))
        settled = jnp.maximum(1 - jnp.linalg.norm(exits - exits[-1], axis=-1), 0)  # [depth, batch, time]
        passes_left = depth - jnp.arange(1, len(trail) + 1)[:, None, None]
        logits = self.router.halting_logits(trail, passes_left)
        losses = (jax.nn.softplus(logits) - settled * logits) * (passes_left > 0)  # binary cross-entropy
        return losses.sum((0, 2)) / jnp.maximum((passes_left > 0).sum((0, 2)), 1)

    def auxiliary_losses(self, output: Output, token_losses: Array, weights: Array) -> dict[str, Array]:
        if self.config.routing != "sequence":
            return output.losses
        perplexity = jnp.exp(token_losses.sum(1) / jnp.maximum(weights.sum(1), 1))  # [batch]
        target = (perplexity[:, None] >= jnp.array(PERPLEXITY_BOUNDS)).sum(1, keepdims=True)
        chosen = jnp.take_along_axis(jax.nn.log_softmax(output.extras[:, 0]), target, 1)[:, 0]
        return {"router": -self.config.router_weight * chosen}


def _row_mean(x: Array, real: Array) -> Array:
    """[batch, time, n] -> [batch, n], over real tokens."""
    return (x * real[..., None]).sum(1) / jnp.maximum(real.sum(1, keepdims=True), 1)


def _direction(x: Array) -> Array:
    """x centred and scaled to length 1: what the final LayerNorm keeps of it."""
    x = x - x.mean(-1, keepdims=True)
    return x * lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-12)
