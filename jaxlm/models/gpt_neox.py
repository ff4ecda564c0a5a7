"""GPT-NeoX and Pythia: LayerNorm, partly rotary heads, and attention beside the MLP."""

import dataclasses
from typing import Annotated

from flax import nnx
from jax import Array

from jaxlm import ops
from jaxlm.models.base import STD, Activation, State, Tokens
from jaxlm.models.layers import MLP, Attention, Context, Mixer, Norm, keys_from
from jaxlm.models.layers.attention import parts_of_heads
from jaxlm.models.rotary_options import RopeFraction, RotaryConfig, RotaryDecoder


@dataclasses.dataclass(frozen=True, kw_only=True)
class NeoXConfig(RotaryConfig):
    rope_fraction: RopeFraction = 0.25
    activation: Annotated[Activation, "The MLP's activation."] = "gelu"
    attention_bias: Annotated[bool, "Give attention's projections biases."] = True
    parallel: Annotated[bool, "The MLP reads the block's input, without attention's output."] = True

    def make_norm(self) -> Norm:
        return Norm(self.d_model, eps=self.norm_eps)


class NeoXAttention(Attention):
    def projections(self, x: Array) -> list[Array]:
        """Each head's query, key and value lie side by side."""
        return parts_of_heads(self.qkv(x), self.heads, 3)


class NeoXBlock(nnx.Module):
    def __init__(self, config: NeoXConfig, rngs: nnx.Rngs) -> None:
        self.attention_norm = config.make_norm()
        self.attention = NeoXAttention(
            config.d_model,
            config.n_heads,
            config.head_dim,
            std=STD,
            rotary=config.rotary,
            fused=True,
            bias=config.attention_bias,
            rngs=rngs,
            **config.attention_options(),
        )
        self.mlp_norm = config.make_norm()
        self.mlp = MLP(config.d_model, config.mlp_width, config.activation, std=STD, rngs=rngs)
        self.parallel, self.dropout = config.parallel, config.dropout

    def initial_state(self, batch: int, length: int) -> State:
        return self.attention.initial_state(batch, length)

    def __call__(self, x: Array, state: State, context: Context) -> tuple[Array, State]:
        keys = keys_from(context.key)
        mixed, state = self.attention(self.attention_norm(x), state, context.with_key(next(keys)))
        attended = x + ops.dropout(mixed, self.dropout, next(keys))
        update = self.mlp(self.mlp_norm(x if self.parallel else attended))
        return attended + ops.dropout(update, self.dropout, next(keys)), state


class NeoX(RotaryDecoder):
    Config = NeoXConfig
    first_key = 1  # the embeddings take key 0

    def block(self, config: NeoXConfig, number: int, rngs: nnx.Rngs) -> Mixer:
        return NeoXBlock(config, rngs)

    def embedded(self, tokens: Tokens, key: Array | None) -> Array:
        return ops.dropout(self.embed(tokens.ids), self.config.dropout, next(keys_from(key)))
