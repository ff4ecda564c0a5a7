"""Qwen3.5's text model: the delta rule in most blocks, and gated attention in the rest."""

import dataclasses
import functools
from typing import Annotated, Any

from flax import nnx

from jaxlm.models.base import Count, Size
from jaxlm.models.decoder import Decoder, untied_head
from jaxlm.models.layers import Block, ConvolvedDelta, Embed, Mixer
from jaxlm.models.rotary_options import STD, PatternConfig, RopeFraction


@dataclasses.dataclass(frozen=True, kw_only=True)
class Qwen35Config(PatternConfig):
    rope_fraction: RopeFraction = 0.25
    attention_bias: Annotated[bool, "Give attention's projections biases."] = False
    delta_heads: Annotated[Size, "The delta rule's heads of values. None means n_heads."] = None
    delta_key_heads: Annotated[Size, "Its heads of queries and keys. None means as many."] = None
    delta_key_dim: Annotated[Size, "Width of such a head. None means attention's."] = None
    delta_value_dim: Annotated[Size, "Width of a head of values. None means attention's."] = None
    conv_taps: Annotated[Count, "Taps of the convolution before the delta rule."] = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        heads = self.delta_heads or self.n_heads
        object.__setattr__(self, "delta_heads", heads)
        object.__setattr__(self, "delta_key_heads", self.delta_key_heads or heads)
        object.__setattr__(self, "delta_key_dim", self.delta_key_dim or self.head_dim)
        object.__setattr__(self, "delta_value_dim", self.delta_value_dim or self.head_dim)
        self.quotient("delta_heads", "delta_key_heads")


class Qwen35(Decoder):
    Config = Qwen35Config

    def __init__(self, config: Qwen35Config, *, rngs: nnx.Rngs) -> None:
        embed = Embed(config.vocab_size, config.d_model, std=STD, rngs=rngs)
        norm = functools.partial(config.make_norm, offset=1)
        blocks = []
        for number in range(config.n_layers):
            name = "attention" if config.is_full(number) else "delta"
            mixer = _attention(config, rngs) if name == "attention" else _delta(config, rngs)
            mlp = config.make_mlp(rngs)
            blocks.append(Block(mixer, mlp, norm, dropout=config.dropout, name=name))
        super().__init__(config, embed, blocks, norm(), untied_head(config, rngs=rngs))


def _attention(config: Qwen35Config, rngs: nnx.Rngs) -> Mixer:
    eps, bias = config.norm_eps, config.attention_bias
    return config.make_attention(rngs, gated=True, qk_norm_eps=eps, norm_offset=1, bias=bias)


def _delta(config: Any, rngs: nnx.Rngs) -> Mixer:
    return ConvolvedDelta(
        config.d_model,
        config.delta_heads,
        config.delta_key_dim,
        config.delta_value_dim,
        key_heads=config.delta_key_heads,
        taps=config.conv_taps,
        std=STD,
        eps=config.norm_eps,
        rngs=rngs,
    )
