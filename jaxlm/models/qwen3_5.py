"""Qwen3.5's text model: the delta rule in most blocks, and gated attention in the rest."""

import dataclasses
from typing import Annotated, Any

from flax import nnx

from jaxlm.models.base import STD, Count, Size
from jaxlm.models.layers import ConvolvedDelta, Mixer
from jaxlm.models.rotary_options import PatternConfig, RopeFraction, RotaryDecoder


@dataclasses.dataclass(frozen=True, kw_only=True)
class Qwen35Config(PatternConfig):
    rope_fraction: RopeFraction = 0.25
    attention_bias: Annotated[bool, "Give attention's projections biases."] = False
    delta_heads: Annotated[Size, "The delta rule's heads of values. None means n_heads."] = None
    delta_key_heads: Annotated[Size, "Its heads of queries and keys. None means as many."] = None
    delta_key_dim: Annotated[Size, "Width of such a head. None means attention's."] = None
    delta_value_dim: Annotated[Size, "Width of a head of values. None means attention's."] = None
    conv_taps: Annotated[Count, "Taps of the convolution before the delta rule."] = 4
    norm_offset = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        heads = self.delta_heads or self.n_heads
        object.__setattr__(self, "delta_heads", heads)
        object.__setattr__(self, "delta_key_heads", self.delta_key_heads or heads)
        object.__setattr__(self, "delta_key_dim", self.delta_key_dim or self.head_dim)
        object.__setattr__(self, "delta_value_dim", self.delta_value_dim or self.head_dim)
        self.quotient("delta_heads", "delta_key_heads")


class Qwen35(RotaryDecoder):
    Config = Qwen35Config

    def block(self, config: Any, number: int, rngs: nnx.Rngs) -> Mixer:
        eps, bias = config.norm_eps, config.attention_bias
        if config.is_full(number):
            attention = config.make_attention(rngs, gated=True, qk_norm_eps=eps, bias=bias)
            return config.make_block("attention", attention, config.make_mlp(rngs))
        delta = ConvolvedDelta(
            config.d_model,
            config.delta_heads,
            config.delta_key_dim,
            config.delta_value_dim,
            key_heads=config.delta_key_heads,
            taps=config.conv_taps,
            std=STD,
            eps=eps,
            rngs=rngs,
        )
        return config.make_block("delta", delta, config.make_mlp(rngs))
