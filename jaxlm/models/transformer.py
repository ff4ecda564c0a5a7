"""A decoder-only transformer with learnt positions and norms before each part: the tiny model and GPT-2."""

import dataclasses
from typing import Annotated, Any, Literal

from flax import nnx
from jax import Array

from jaxlm import ops
from jaxlm.models.base import AttentionConfig, Model, Output, Tokens
from jaxlm.models.layers import MLP, Attention, Cache, Context, Embed, Linear, Norm, keys_from, released, run_stack
from jaxlm.models.layers.mixer import nth_key

STD = 0.02


@dataclasses.dataclass(frozen=True, kw_only=True)
class TransformerConfig(AttentionConfig):
    ADJUSTABLE = (*AttentionConfig.ADJUSTABLE, "embedding_dropout")

    max_positions: Annotated[int | None, "Longest context. None means data.seq_len."] = None
    activation: Annotated[Literal["gelu", "gelu_tanh", "relu", "relu_squared", "silu"], "The MLP's activation."] = (
        "gelu"
    )
    tie_head: Annotated[bool, "Use the embedding as the output head."] = False
    head_bias: Annotated[bool, "Give an untied head a bias."] = True
    embedding_dropout: Annotated[float | None, "Dropout on the embeddings. None means model.dropout."] = None
    norm_eps: Annotated[float, "LayerNorm's epsilon."] = 1e-5


class Block(Attention):
    """It is its own attention layer, since its projections are stored beside its norms: `blocks.0.qkv.kernel`."""

    def __init__(self, config: TransformerConfig, *, rngs: nnx.Rngs) -> None:
        width, options = config.d_model, config.attention_options()
        super().__init__(width, config.n_heads, config.head_dim, std=STD, fused=True, rngs=rngs, **options)
        self.config = config
        self.attention_norm = Norm(width, eps=config.norm_eps)
        self.mlp_norm = Norm(width, eps=config.norm_eps)
        self.mlp = MLP(width, config.mlp_width, config.activation, std=STD, rngs=rngs)

    @released.also_called_as(released.transformer_block_call)
    def __call__(self, x: Array, state: Any, context: Context) -> tuple[Array, Any]:
        keys = keys_from(context.key)
        mixed, state = super().__call__(self.attention_norm(x), state, context.with_key(next(keys)))
        x += ops.dropout(mixed, self.config.dropout, next(keys))
        x += ops.dropout(self.mlp(self.mlp_norm(x)), self.config.dropout, next(keys))
        return x, state


class Transformer(Model):
    Config = TransformerConfig
    block_lists = ("blocks",)

    def __init__(self, config: TransformerConfig, *, rngs: nnx.Rngs) -> None:
        if config.max_positions is None:
            raise ValueError("A transformer needs max_positions, the size of its position table.")
        width, vocab = config.d_model, config.vocab_size
        self.config = config
        self.embed = Embed(vocab, width, std=STD, rngs=rngs)
        self.positions = Embed(config.max_positions, width, std=STD, index="position", rngs=rngs)
        self.blocks = nnx.List(Block(config, rngs=rngs) for _ in range(config.n_layers))
        self.final_norm = Norm(width, eps=config.norm_eps)
        self.lm_head = None if config.tie_head else Linear(width, vocab, std=STD, bias=config.head_bias, rngs=rngs)

    def initial_state(self, batch: int, length: int) -> Cache:
        config, dtype = self.config, self.product_dtype
        return Cache.empty(len(self.blocks), batch, config.n_heads, length, config.head_dim, dtype)

    def __call__(
        self, tokens: Tokens, state: Cache | None = None, *, memory: Any = None, key: Array | None = None
    ) -> Output:
        config = self.config
        x = self.embed(tokens.ids) + self.positions(tokens.positions)  # [batch, time, d_model]
        x = ops.dropout(x, config.rate(config.embedding_dropout), nth_key(key, 0))
        context = Context(tokens.segments, tokens.positions, key)
        x, caches = run_stack(self.blocks, x, Cache.split(state), context, first_key=1, **config.stack_options())
        return Output(self.final_norm(x), Cache.joined(caches), {}, {})
