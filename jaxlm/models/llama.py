"""The Llama family: RMSNorm, rotary positions, grouped key heads and a gated MLP. Also Mistral, Qwen and SmolLM."""

import dataclasses
import functools
import math
from typing import Annotated, Any, Literal

from flax import nnx
from jax import Array

from jaxlm.models.base import AttentionConfig, Model, Output, Tokens
from jaxlm.models.layers import MLP, Attention, Block, Cache, Context, Embed, Linear, Norm, ScaledRotary, run_stack

STD = 0.02


@dataclasses.dataclass(frozen=True, kw_only=True)
class LlamaConfig(AttentionConfig):
    d_ff: Annotated[int | None, "Width of the gated MLP. None means 8/3 x d_model, rounded up to 32."] = None
    n_kv_heads: Annotated[int | None, "Heads of keys and values. None means n_heads."] = None
    d_head: Annotated[int | None, "Width of a head. None means d_model / n_heads."] = None
    max_positions: Annotated[int | None, "Longest context. None means data.seq_len."] = None
    rope_theta: Annotated[float, "The base of the rotary frequencies."] = 10_000.0
    rope_factor: Annotated[float, "Divides the rotary frequencies, to stretch the context."] = 1.0
    rope_original_positions: Annotated[
        int | None, "If set, frequencies are divided as in Llama 3, by how often they turn in this many positions."
    ] = None
    rope_low_turns: Annotated[float, "Up to this many turns, a frequency is divided in full."] = 1.0
    rope_high_turns: Annotated[float, "From this many turns on, it is not divided."] = 4.0
    unrotated_blocks: Annotated[tuple[int, ...], "Blocks without rotary positions, counted from 0."] = ()
    window: Annotated[int | None, "Each token attends to only this many, itself included."] = None
    unwindowed_blocks: Annotated[tuple[int, ...], "Blocks that attend to all tokens all the same."] = ()
    qk_norm: Annotated[bool, "Normalise each head's queries and keys."] = False
    qkv_bias: Annotated[bool, "Give queries, keys and values a bias."] = False
    out_bias: Annotated[bool, "Give attention's output a bias."] = False
    mlp_bias: Annotated[bool, "Give the MLP biases."] = False
    activation: Annotated[Literal["gelu", "gelu_tanh", "relu", "relu_squared", "silu"], "Of the MLP's gate."] = "silu"
    norm_eps: Annotated[float, "RMSNorm's epsilon."] = 1e-5

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.n_heads % self.kv_heads:
            raise ValueError(f"model.n_heads ({self.n_heads}) must be divisible by model.n_kv_heads ({self.kv_heads}).")
        if self.head_dim % 2:
            raise ValueError(f"Rotary positions need heads of even width, not {self.head_dim}. See model.d_head.")
        if min(self.rope_theta, self.rope_factor) <= 0:
            raise ValueError("model.rope_theta and model.rope_factor must be above 0.")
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


def _block(config: LlamaConfig, number: int, rngs: nnx.Rngs) -> Block:
    width = config.d_model
    attention = Attention(
        width,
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
    mlp = MLP(width, config.mlp_width, config.activation, std=STD, bias=config.mlp_bias, gated=True, rngs=rngs)
    norm = functools.partial(Norm, width, eps=config.norm_eps, rms=True)
    return Block(attention, mlp, norm, dropout=config.dropout, name="attention")


class Llama(Model):
    Config = LlamaConfig
    block_lists = ("blocks",)

    def __init__(self, config: LlamaConfig, *, rngs: nnx.Rngs) -> None:
        width, vocab = config.d_model, config.vocab_size
        self.config = config
        self.embed = Embed(vocab, width, std=STD, rngs=rngs)
        self.blocks = nnx.List(_block(config, number, rngs) for number in range(config.n_layers))
        self.final_norm = Norm(width, eps=config.norm_eps, rms=True)
        self.lm_head = None if config.tie_head else Linear(width, vocab, std=STD, bias=False, rngs=rngs)

    def initial_state(self, batch: int, length: int) -> Cache:
        config = self.config
        return Cache.empty(config.n_layers, batch, config.kv_heads, length, config.head_dim, self.product_dtype)

    def __call__(
        self, tokens: Tokens, state: Cache | None = None, *, memory: Any = None, key: Array | None = None
    ) -> Output:
        x = self.embed(tokens.ids)  # [batch, time, d_model]
        context = Context(tokens.segments, tokens.positions, key)
        x, caches = run_stack(self.blocks, x, Cache.split(state), context, **self.config.stack_options())
        return Output(self.final_norm(x), Cache.joined(caches), {}, {})
