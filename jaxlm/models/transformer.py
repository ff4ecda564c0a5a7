"""A decoder-only transformer with learnt positions and norms before each part: the tiny model and GPT-2."""

import dataclasses
from typing import Annotated, Any, Literal

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxlm import ops
from jaxlm.models.base import AttentionConfig, Model, Output, Tokens
from jaxlm.models.layers import (
    MLP,
    Cache,
    Embed,
    KeysValues,
    Linear,
    Norm,
    View,
    join_heads,
    keys_from,
    run_block,
    split_heads,
)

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


class Block(nnx.Module):
    def __init__(self, config: TransformerConfig, *, rngs: nnx.Rngs) -> None:
        width = config.d_model
        self.config = config
        self.attention_norm = Norm(width, eps=config.norm_eps)
        self.qkv = Linear(width, 3 * width, std=STD, rngs=rngs)
        self.out = Linear(width, width, std=STD, rngs=rngs)
        self.mlp_norm = Norm(width, eps=config.norm_eps)
        self.mlp = MLP(width, config.mlp_width, config.activation, std=STD, rngs=rngs)

    def __call__(self, x: Array, past: KeysValues | None, view: View, key: Array | None) -> tuple[Array, KeysValues]:
        config, keys = self.config, keys_from(key)
        qkv = jnp.split(self.qkv(self.attention_norm(x)), 3, axis=-1)
        q, k, v = (split_heads(part, config.n_heads) for part in qkv)  # each [batch, heads, time, head_dim]
        seen = view.extend(past, KeysValues(k, v))
        mixed = ops.attention(q, *seen, view.mask, dropout_key=next(keys), **config.attention_options())
        x += ops.dropout(self.out(join_heads(mixed)), config.dropout, next(keys))
        x += ops.dropout(self.mlp(self.mlp_norm(x)), config.dropout, next(keys))
        return x, seen


class Transformer(Model):
    Config = TransformerConfig

    def __init__(self, config: TransformerConfig, *, rngs: nnx.Rngs) -> None:
        if config.max_positions is None:
            raise ValueError("A transformer needs max_positions, the size of its position table.")
        width, vocab = config.d_model, config.vocab_size
        self.config = config
        self.embed = Embed(vocab, width, std=STD, rngs=rngs)
        self.positions = Embed(config.max_positions, width, std=STD, rngs=rngs)
        self.blocks = nnx.List(Block(config, rngs=rngs) for _ in range(config.n_layers))
        self.final_norm = Norm(width, eps=config.norm_eps)
        self.lm_head = None if config.tie_head else Linear(width, vocab, std=STD, bias=config.head_bias, rngs=rngs)

    def initial_state(self, batch: int, length: int) -> Cache:
        config = self.config
        return Cache.empty(config.n_layers, batch, config.n_heads, length, config.head_dim, self.embed.embedding.dtype)

    def __call__(
        self, tokens: Tokens, state: Cache | None = None, *, memory: Any = None, key: Array | None = None
    ) -> Output:
        config, keys = self.config, keys_from(key)
        x = self.embed(tokens.ids) + self.positions(tokens.positions)  # [batch, time, d_model]
        x = ops.dropout(x, config.rate(config.embedding_dropout), next(keys))
        view, layers = View.causal(tokens.segments, state), []
        for i, block in enumerate(self.blocks):
            x, seen = run_block(block, x, state and state.layers[i], view, next(keys), remat=config.remat)
            layers.append(seen)
        return Output(self.final_norm(x), view.next_cache(state, layers), {}, {})
