"""A transformer of adaptive depth: base blocks, then one shared block, as often as a router says.

Token and expert routing follow Mixture-of-Recursions (Bae et al., 2025). At each depth only the
tokens still active are attended to and cached. So a token that has left costs nothing when
decoding, and cached decoding equals the full pass.
"""

import dataclasses
from typing import Annotated, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxlm.models import layers
from jaxlm.models.base import STD, AttentionConfig, MaxPositions, Model, Output, State, Statistic, Tokens
from jaxlm.models.decoder import untied_head
from jaxlm.models.layers import Context, KeysValues, LayerCache, Norm, keys_from, run_stack, watch
from jaxlm.models.routers import ROUTERS
from jaxlm.ops import shards
from jaxlm.util.markers import ADJUSTABLE, Range

Knob = Annotated[float, ADJUSTABLE]


@dataclasses.dataclass(frozen=True, kw_only=True)
class RecursiveConfig(AttentionConfig):
    n_layers: Annotated[int, "Base blocks, before the shared one."] = 4
    max_positions: MaxPositions = None
    routing: Annotated[
        Literal["token", "expert", "sequence", "fixed"],
        "Who chooses: each token its depth, each depth its tokens, the whole sequence its depth, or nobody.",
    ] = "token"
    depths: Annotated[
        tuple[int, ...],
        "The depths to pick from. Fixed and expert routing read only the last.",
    ] = (1, 3, 5)
    router_weight: Annotated[Knob, "Weight of the balance loss (token) or the router's loss (sequence)."] = 0.1
    depth_cost: Annotated[Knob, "Loss added for each expected pass of the shared block (token routing)."] = 0.0
    halt_threshold: Annotated[
        Knob,
        "Outside training, a token stops once its halting score passes this.",
        Range(at_least=0, at_most=1),
    ] = 0.95
    expert_scale: Annotated[float, "The largest part of a pass's update that a token takes (expert routing)."] = 0.1
    norm_eps: Annotated[float, "LayerNorm's epsilon."] = 1e-5

    def __post_init__(self) -> None:
        self.require_even_heads()
        depths, example = self.depths, f"such as 1,3,5, not {self.depths}"
        if self.routing == "sequence":  # a class of text may have any depth, even 0
            if len(depths) != 3 or min(depths) < 0 or not any(depths):
                raise ValueError(f"Sequence routing needs three model.depths, {example}.")
        elif not depths or depths[0] < 1 or list(depths) != sorted(depths):
            raise ValueError(f"model.depths must be positive and ascending, {example}.")


class DepthCaches(NamedTuple):
    """The shared block's cache at every depth."""

    seen: KeysValues  # each [batch, depth, heads, span, head_dim]
    segments: Array  # [batch, depth, span]; 0 where the slot's token did not reach that depth


class RecursiveState(NamedTuple):
    base: list[LayerCache]
    shared: DepthCaches


class Recursion(NamedTuple):
    """The loop's carry."""

    x: Array  # [batch, time, d_model]
    active: Array  # bool [batch, time], the tokens that take the next pass
    passes: Array  # int [batch, time], those taken so far
    caches: DepthCaches | None


def _block(config: RecursiveConfig, rngs: nnx.Rngs) -> layers.Block:
    width = config.d_model
    return layers.Block(
        config.make_attention(rngs, rotary=layers.Rotary()),
        layers.MLP(width, config.mlp_width, "gelu", std=STD, dropout=config.dropout, rngs=rngs),
        lambda: Norm(width, eps=config.norm_eps),
        dropout=config.dropout,
        drop_mixer=False,
        name="attention",
    )


class Recursive(Model):
    Config = RecursiveConfig
    block_lists = ("blocks",)

    def __init__(self, config: RecursiveConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.embed = layers.Embed(config.vocab_size, config.d_model, std=STD, rngs=rngs)
        self.blocks = nnx.List(_block(config, rngs) for _ in range(config.n_layers))
        self.shared = _block(config, rngs)
        self.final_norm = Norm(config.d_model, eps=config.norm_eps)
        self.lm_head = untied_head(config, rngs=rngs)
        router = ROUTERS.get(config.routing)
        self.router: Any = None if router is None else router(config, rngs=rngs)

    @property
    def is_causal(self) -> bool:
        return self.config.routing != "sequence"

    def initial_state(self, batch: int, length: int) -> RecursiveState:
        base = [block.initial_state(batch, length) for block in self.blocks]
        one = self.shared.initial_state(batch, length)
        deepest = max(self.config.depths)
        shared = DepthCaches(one.seen, one.segments)
        return RecursiveState(base, jax.tree.map(lambda x: jnp.stack([x] * deepest, 1), shared))

    def __call__(self, tokens: Tokens, state: State = None, *, memory: Any = None, key: Array | None = None) -> Output:
        """A key means training: no token halts early, and experts choose among a whole row."""
        if state is not None and not self.is_causal:
            raise ValueError("Sequence routing reads the whole text at once, so it has no cache.")
        config = self.config
        context = Context(tokens.segments, tokens.positions, key)
        caches = None if state is None else state.base
        x = self.embed(tokens.ids)
        x, caches = run_stack(self.blocks, x, caches, context, **config.stack_options())

        keys = keys_from(key, first=config.n_layers)  # after the blocks'
        if config.routing == "expert" and key is not None and state is None:
            block, router = shards.gathered((self.shared, self.router))
            context = context.with_key(next(keys))
            with jax.named_scope("recursion"):
                x, passes, loss = router.choose_and_recurse(block, x, context)
            metrics = self._depth_metrics(passes, context.real)
            return Output(self.final_norm(x), None, metrics, {"threshold": loss})

        logits = None
        depth = jnp.where(context.real, max(config.depths), 0)  # [batch, time]
        if config.routing in ("token", "sequence"):
            with jax.named_scope("router"):
                logits = self.router(x, context.real, next(keys))  # [batch, time or 1, depths]
            depth = jnp.where(context.real, jnp.array(config.depths)[logits.argmax(-1)], 0)
        with jax.named_scope("recursion"):
            end, trail = self._recurse(x, depth, state, context.with_key(next(keys)))

        hidden, losses = end.x, {}
        if config.routing == "token":
            assert logits is not None
            # The language-model loss trains the router through the chosen depth's probability.
            confidence = jax.nn.softmax(logits).max(-1, keepdims=True)
            hidden = x + confidence * (end.x - x)
            losses = self.router.losses(logits, context.real)
            if trail is not None:
                exits = x + confidence * (trail - x)
                losses["halting"] = self.router.halting_loss(trail, exits, depth)

        if state is not None:
            assert end.caches is not None
            state = RecursiveState(caches, end.caches)
        metrics = self._depth_metrics(end.passes, context.real)
        return Output(self.final_norm(hidden), state, metrics, losses, logits)

    def auxiliary_losses(self, output: Output, token_losses: Array, weights: Array) -> dict[str, Array]:
        if self.config.routing != "sequence":
            return output.losses
        return {"router": self.router.loss(output.extras, token_losses, weights)}

    def _recurse(
        self, x: Array, depth: Array, state: RecursiveState | None, context: Context
    ) -> tuple[Recursion, Array | None]:
        """Applies the shared block. Without a cache, also gives x after each pass, stacked."""
        config = self.config
        block, router = self.shared, self.router
        if not watch.is_watched():  # a watcher knows the block itself, not a copy
            block, router = shards.gathered((block, router))
        may_halt = config.routing == "token" and context.key is None

        def one_pass(loop: Recursion, level: Array) -> tuple[Recursion, Array]:
            cache = None
            if state is not None:
                seen, segments = jax.tree.map(lambda stack: stack[:, level], loop.caches)
                cache = state.base[0]._replace(seen=seen, segments=segments)  # as far filled
            among_active = context._replace(active=loop.active)
            y, (cache,) = run_stack([block], loop.x, [cache], among_active, remat=config.remat, first_key=level)
            caches = None
            if cache is not None:
                written = DepthCaches(cache.seen, cache.segments)
                caches = jax.tree.map(lambda old, new: old.at[:, level].set(new), loop.caches, written)

            if config.routing == "expert":
                y = router.gated(loop.x, y, router(loop.x, level)[0])
            x = jnp.where(loop.active[..., None], y, loop.x)
            watch.revise(x)
            passes = jnp.where(loop.active, loop.passes + 1, loop.passes)
            active = loop.active & (passes < depth)
            if config.routing == "expert":
                active &= router(x, jnp.minimum(level + 1, config.depths[-1] - 1))[1] > 0
            if may_halt:
                score = jax.nn.sigmoid(router.halting_logits(x, depth - passes))
                active &= score <= config.halt_threshold
            return Recursion(x, active, passes, caches), x

        start = Recursion(x, depth > 0, jnp.zeros_like(depth), None if state is None else state.shared)
        if watch.is_watched():
            for level in jnp.arange(max(config.depths)):
                start, _ = one_pass(start, level)
            return start, None
        if state is None:
            return lax.scan(one_pass, start, jnp.arange(max(config.depths)))

        # Decoding needs no gradient, so it can stop with the batch's deepest token.
        def next_pass(loop: Recursion) -> Recursion:
            return one_pass(loop, loop.passes.max())[0]

        return lax.while_loop(lambda loop: loop.active.any(), next_pass, start), None

    def _depth_metrics(self, passes: Array, real: Array) -> dict[str, Statistic]:
        count = real.sum(1).astype(jnp.float32)
        total = passes.sum(1).astype(jnp.float32)
        histogram = jax.nn.one_hot(passes - 1, max(self.config.depths)).sum(1)  # padding took none
        return {"mean_depth": (total, count), "depth_histogram": (histogram, count)}
