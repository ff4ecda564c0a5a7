"""LFM2: a gated short convolution in most blocks, and attention in the rest."""

import dataclasses
from typing import Annotated

from flax import nnx

from jaxlm.models.base import Count
from jaxlm.models.decoder import Decoder, untied_head
from jaxlm.models.layers import Block, Embed, Mixer, ShortConv
from jaxlm.models.rotary_options import STD, PatternConfig, Period


@dataclasses.dataclass(frozen=True, kw_only=True)
class LFM2Config(PatternConfig):
    full_every: Period = 2
    conv_taps: Annotated[Count, "Taps of the convolution."] = 3
    conv_bias: Annotated[bool, "Give the convolution and its projections biases."] = False


class LFM2(Decoder):
    Config = LFM2Config

    def __init__(self, config: LFM2Config, *, rngs: nnx.Rngs) -> None:
        embed = Embed(config.vocab_size, config.d_model, std=STD, rngs=rngs)
        blocks = [self.block(config, number, rngs) for number in range(config.n_layers)]
        super().__init__(config, embed, blocks, config.make_norm(), untied_head(config, rngs=rngs))

    def block(self, config: LFM2Config, number: int, rngs: nnx.Rngs) -> Mixer:
        mixer: Mixer
        if config.is_full(number):
            name = "attention"
            mixer = config.make_attention(rngs, qk_norm_eps=config.norm_eps, bias=False)
        else:
            name, bias = "short_conv", config.conv_bias
            mixer = ShortConv(config.d_model, config.conv_taps, std=STD, bias=bias, rngs=rngs)
        mlp = config.make_mlp(rngs)
        return Block(mixer, mlp, config.make_norm, dropout=config.dropout, name=name)
