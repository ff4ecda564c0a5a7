"""Gemma 3's text model: windows in most blocks, and a norm before and after each part."""

import dataclasses
from typing import Annotated

from flax import nnx
from jax import Array

from jaxlm import ops
from jaxlm.models.base import Activation, Count, State, Tokens
from jaxlm.models.layers import Context, Mixer, ScaledRotary, keys_from
from jaxlm.models.rotary_options import PatternConfig, Period, RotaryDecoder
from jaxlm.util.markers import POSITIVE, Range


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gemma3Config(PatternConfig):
    full_every: Period = 6
    activation: Annotated[Activation, "The MLP's activation."] = "gelu_tanh"
    window: Annotated[Count, "Tokens that the other blocks attend to, the latest included."] = 512
    window_rope_theta: Annotated[float, "Their rope_theta. Only full attention is stretched.", Range(above=1)] = (
        10_000.0
    )
    score_divisor: Annotated[
        float | None, "Scores are divided by its square root. None means a head's width.", POSITIVE
    ] = None
    attention_bias: Annotated[bool, "Give attention's projections biases."] = False
    norm_offset = 1


class GemmaBlock(nnx.Module):
    def __init__(self, config: Gemma3Config, is_full: bool, rngs: nnx.Rngs) -> None:
        self.attention_norm = config.make_norm()
        self.attention = config.make_attention(
            rngs,
            window=None if is_full else config.window,
            rotary=config.rotary if is_full else ScaledRotary(config.window_rope_theta),
            scale=(config.score_divisor or config.head_dim) ** -0.5,
            qk_norm_eps=config.norm_eps,
            bias=config.attention_bias,
        )
        self.after_attention = config.make_norm()
        self.mlp_norm = config.make_norm()
        self.mlp = config.make_mlp(rngs, config.activation)
        self.after_mlp = config.make_norm()
        self.dropout = config.dropout

    def initial_state(self, batch: int, length: int) -> State:
        return self.attention.initial_state(batch, length)

    def __call__(self, x: Array, state: State, context: Context) -> tuple[Array, State]:
        keys = keys_from(context.key)
        mixed, state = self.attention(self.attention_norm(x), state, context.with_key(next(keys)))
        x += ops.dropout(self.after_attention(mixed.astype(x.dtype)), self.dropout, next(keys))
        update = self.mlp(self.mlp_norm(x))
        x += ops.dropout(self.after_mlp(update.astype(x.dtype)), self.dropout, next(keys))
        return x, state


class Gemma3(RotaryDecoder):
    Config = Gemma3Config

    def block(self, config: Gemma3Config, number: int, rngs: nnx.Rngs) -> Mixer:
        return GemmaBlock(config, config.is_full(number), rngs)

    def embedded(self, tokens: Tokens, key: Array | None) -> Array:
        return self.embed(tokens.ids) * self.config.d_model**0.5
