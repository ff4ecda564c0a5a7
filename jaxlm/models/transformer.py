"""GPT-2 and the tiny model: a transformer with learnt positions, and norms before each part."""

import dataclasses
from typing import Annotated

from flax import nnx
from jax import Array

from jaxlm import ops
from jaxlm.models.base import STD, Activation, AttentionConfig, MaxPositions, Rate, State, Tokens
from jaxlm.models.decoder import Decoder, untied_head
from jaxlm.models.layers import MLP, Attention, Context, Embed, Mixer, Norm, keys_from


@dataclasses.dataclass(frozen=True, kw_only=True)
class TransformerConfig(AttentionConfig):
    max_positions: MaxPositions = None
    activation: Annotated[Activation, "The MLP's activation."] = "gelu"
    tie_head: Annotated[bool, "Use the embedding as the output head."] = False
    head_bias: Annotated[bool, "Give an untied head a bias."] = True
    embedding_dropout: Annotated[Rate, "Dropout on the embeddings. None means model.dropout."] = None
    norm_eps: Annotated[float, "LayerNorm's epsilon."] = 1e-5

    def make_norm(self) -> Norm:
        return Norm(self.d_model, eps=self.norm_eps)


class GPTBlock(Attention):
    """It is its own attention layer, as its weights are stored so: `blocks.0.qkv.kernel`."""

    def __init__(self, config: TransformerConfig, *, rngs: nnx.Rngs) -> None:
        width, heads, options = config.d_model, config.n_heads, config.attention_options()
        super().__init__(width, heads, config.head_dim, std=STD, fused=True, rngs=rngs, **options)
        self.config = config
        self.attention_norm = config.make_norm()
        self.mlp_norm = config.make_norm()
        self.mlp = MLP(width, config.mlp_width, config.activation, std=STD, rngs=rngs)

    def __call__(self, x: Array, state: State, context: Context) -> tuple[Array, State]:
        keys = keys_from(context.key)
        mixed, state = super().__call__(self.attention_norm(x), state, context.with_key(next(keys)))
        x += ops.dropout(mixed, self.config.dropout, next(keys))
        x += ops.dropout(self.mlp(self.mlp_norm(x)), self.config.dropout, next(keys))
        return x, state


class Transformer(Decoder):
    Config = TransformerConfig
    first_key = 1  # the embeddings take key 0

    def __init__(self, config: TransformerConfig, *, rngs: nnx.Rngs) -> None:
        if config.max_positions is None:
            raise ValueError("A transformer needs max_positions, the size of its position table.")
        width = config.d_model
        embed = Embed(config.vocab_size, width, std=STD, rngs=rngs)
        self.positions = Embed(config.max_positions, width, std=STD, index="position", rngs=rngs)
        blocks = [self.block(config, number, rngs) for number in range(config.n_layers)]
        head = untied_head(config, bias=config.head_bias, rngs=rngs)
        super().__init__(config, embed, blocks, config.make_norm(), head)

    def block(self, config: TransformerConfig, number: int, rngs: nnx.Rngs) -> Mixer:
        return GPTBlock(config, rngs=rngs)

    def embedded(self, tokens: Tokens, key: Array | None) -> Array:
        x = self.embed(tokens.ids) + self.positions(tokens.positions)
        return ops.dropout(x, self.config.rate(self.config.embedding_dropout), next(keys_from(key)))
