"""LFM2: a gated short convolution in most blocks, and attention in the rest."""

import dataclasses
from typing import Annotated

from flax import nnx

from jaxlm.models.base import STD, Count
from jaxlm.models.layers import Mixer, ShortConv
from jaxlm.models.rotary_options import PatternConfig, Period, RotaryDecoder


@dataclasses.dataclass(frozen=True, kw_only=True)
class LFM2Config(PatternConfig):
    full_every: Period = 2
    conv_taps: Annotated[Count, "Taps of the convolution."] = 3
    conv_bias: Annotated[bool, "Give the convolution and its projections biases."] = False


class LFM2(RotaryDecoder):
    Config = LFM2Config

    def block(self, config: LFM2Config, number: int, rngs: nnx.Rngs) -> Mixer:
        if config.is_full(number):
            attention = config.make_attention(rngs, qk_norm_eps=config.norm_eps, bias=False)
            return config.make_block("attention", attention, config.make_mlp(rngs))
        taps, bias = config.conv_taps, config.conv_bias
        conv = ShortConv(config.d_model, taps, std=STD, bias=bias, rngs=rngs)
        return config.make_block("short_conv", conv, config.make_mlp(rngs))
