"""Llama, Mistral, Qwen and SmolLM: RMSNorm, rotary positions, grouped key heads, a gated MLP."""

import dataclasses
import functools
import math
from typing import Annotated

from flax import nnx

from jaxlm.models.base import Activation, AttentionConfig, MaxPositions, Size
from jaxlm.models.decoder import Decoder, untied_head
from jaxlm.models.layers import MLP, Attention, Block, Embed, Mixer, Norm, ScaledRotary
from jaxlm.util.markers import POSITIVE

STD = 0.02
Blocks = tuple[int, ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class LlamaConfig(AttentionConfig):
    d_ff: Annotated[Size, "Width of the gated MLP. None means 8/3 x d_model, rounded up to 32."] = None
    n_kv_heads: Annotated[Size, "Heads of keys and values. None means n_heads."] = None
    d_head: Annotated[Size, "Width of a head. None means d_model / n_heads."] = None
    max_positions: MaxPositions = None
    rope_theta: Annotated[float, "The base of the rotary frequencies.", POSITIVE] = 10_000.0
    rope_factor: Annotated[float, "Divides the rotary frequencies, to stretch the context.", POSITIVE] = 1.0
    rope_original_positions: Annotated[
        Size, "If set, frequencies are divided as in Llama 3, by how often they turn in this many positions."
    ] = None
    rope_low_turns: Annotated[float, "Up to this many turns, a frequency is divided in full."] = 1.0
    rope_high_turns: Annotated[float, "From this many turns on, it is not divided."] = 4.0
    unrotated_blocks: Annotated[Blocks, "Blocks without rotary positions, counted from 0."] = ()
    window: Annotated[Size, "Each token attends to only this many, itself included."] = None
    unwindowed_blocks: Annotated[Blocks, "Blocks that attend to all tokens all the same."] = ()
    qk_norm: Annotated[bool, "Normalise each head's queries and keys."] = False
    qkv_bias: Annotated[bool, "Give queries, keys and values a bias."] = False
    out_bias: Annotated[bool, "Give attention's output a bias."] = False
    mlp_bias: Annotated[bool, "Give the MLP biases."] = False
    activation: Annotated[Activation, "Of the MLP's gate."] = "silu"
    norm_eps: Annotated[float, "RMSNorm's epsilon."] = 1e-5

    def __post_init__(self) -> None:
        self.require_even_heads("model.d_head")
        if self.n_kv_heads:
            self.quotient("n_heads", "n_kv_heads")
        if self.rope_low_turns >= self.rope_high_turns:
            raise ValueError("model.rope_low_turns must be below model.rope_high_turns.")
        for name in ("unrotated_blocks", "unwindowed_blocks"):
            if not set(getattr(self, name)) <= set(range(self.n_layers)):
                raise ValueError(f"model.{name} must hold numbers from 0 to {self.n_layers - 1}.")

    @property
    def head_dim(self) -> int:
        return self.d_head or super().head_dim

    @property
    def kv_heads(self) -> int:
        return self.n_kv_heads or self.n_heads

    @property
    def mlp_width(self) -> int:
        return self.d_ff or 32 * math.ceil(8 * self.d_model / 3 / 32)

    @property
    def rotary(self) -> ScaledRotary:
        return ScaledRotary(
            base=self.rope_theta,
            factor=self.rope_factor,
            original_positions=self.rope_original_positions,
            low_turns=self.rope_low_turns,
            high_turns=self.rope_high_turns,
        )


def llama_attention(config: LlamaConfig, number: int, rngs: nnx.Rngs) -> Attention:
    return Attention(
        config.d_model,
        config.n_heads,
        config.head_dim,
        std=STD,
        kv_heads=config.kv_heads,
        window=None if number in config.unwindowed_blocks else config.window,
        rotary=None if number in config.unrotated_blocks else config.rotary,
        qk_norm_eps=config.norm_eps if config.qk_norm else None,
        bias=config.qkv_bias,
        out_bias=config.out_bias,
        rngs=rngs,
        **config.attention_options(),
    )


def llama_block(config: LlamaConfig, mixer: Mixer, rngs: nnx.Rngs, name: str = "mixer") -> Block:
    """Llama's norms and gated MLP around any mixer, whose weights are stored under `name`."""
    width, d_ff = config.d_model, config.mlp_width
    mlp = MLP(width, d_ff, config.activation, std=STD, bias=config.mlp_bias, gated=True, rngs=rngs)
    norm = functools.partial(Norm, width, eps=config.norm_eps, rms=True)
    return Block(mixer, mlp, norm, dropout=config.dropout, name=name)


class Llama(Decoder):
    Config = LlamaConfig

    def __init__(self, config: LlamaConfig, *, rngs: nnx.Rngs) -> None:
        embed = Embed(config.vocab_size, config.d_model, std=STD, rngs=rngs)
        blocks = [self.block(config, number, rngs) for number in range(config.n_layers)]
        norm = Norm(config.d_model, eps=config.norm_eps, rms=True)
        super().__init__(config, embed, blocks, norm, untied_head(config, rngs=rngs))

    def block(self, config: LlamaConfig, number: int, rngs: nnx.Rngs) -> Mixer:
        return llama_block(config, llama_attention(config, number, rngs), rngs, name="attention")
