"""Llama, Mistral, Qwen and SmolLM: RMSNorm, rotary positions, grouped key heads, a gated MLP."""

import dataclasses
from typing import Annotated

from flax import nnx

from jaxlm.models.base import Activation, Size
from jaxlm.models.layers import Attention, Block, Mixer
from jaxlm.models.rotary_options import Blocks, GroupedConfig, RotaryDecoder


@dataclasses.dataclass(frozen=True, kw_only=True)
class LlamaConfig(GroupedConfig):
    unrotated_blocks: Annotated[Blocks, "Blocks without rotary positions, counted from 0."] = ()
    window: Annotated[Size, "Each token attends to only this many, itself included."] = None
    unwindowed_blocks: Annotated[Blocks, "Blocks that attend to all tokens all the same."] = ()
    qk_norm: Annotated[bool, "Normalise each head's queries and keys."] = False
    qkv_bias: Annotated[bool, "Give queries, keys and values a bias."] = False
    out_bias: Annotated[bool, "Give attention's output a bias."] = False
    mlp_bias: Annotated[bool, "Give the MLP biases."] = False
    activation: Annotated[Activation, "Of the MLP's gate."] = "silu"


def llama_attention(config: LlamaConfig, number: int, rngs: nnx.Rngs) -> Attention:
    return config.make_attention(
        rngs,
        window=None if number in config.unwindowed_blocks else config.window,
        rotary=None if number in config.unrotated_blocks else config.rotary,
        qk_norm_eps=config.norm_eps if config.qk_norm else None,
        bias=config.qkv_bias,
        out_bias=config.out_bias,
    )


def llama_block(config: LlamaConfig, mixer: Mixer, rngs: nnx.Rngs, name: str = "mixer") -> Block:
    """Llama's norms and gated MLP around any mixer, whose weights are stored under `name`."""
    mlp = config.make_mlp(rngs, config.activation, config.mlp_bias)
    return config.make_block(name, mixer, mlp)


class Llama(RotaryDecoder):
    Config = LlamaConfig

    def block(self, config: LlamaConfig, number: int, rngs: nnx.Rngs) -> Mixer:
        return llama_block(config, llama_attention(config, number, rngs), rngs, name="attention")
