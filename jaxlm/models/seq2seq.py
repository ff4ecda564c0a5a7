"""What the encoder-decoder families share: the block, the stack of blocks and the two calls."""

import dataclasses
from collections.abc import Callable
from typing import Annotated, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxlm import ops
from jaxlm.models.base import AttentionConfig, Model, Output, Tokens
from jaxlm.models.layers import MLP, Attention, Cache, KeysValues, Norm, View, keys_from, run_block


@dataclasses.dataclass(frozen=True, kw_only=True)
class Seq2SeqConfig(AttentionConfig):
    n_layers: Annotated[int, "Blocks in the encoder."] = 4
    decoder_layers: Annotated[int | None, "Blocks in the decoder. None means model.n_layers."] = None
    start_id: Annotated[int, "The decoder's first input. Set from the tokenizer."] = 0
    pad_id: Annotated[int, "The padding token. Set from the tokenizer."] = 0

    @property
    def decoder_depth(self) -> int:
        return self.n_layers if self.decoder_layers is None else self.decoder_layers


class Memory(NamedTuple):
    """An encoded source, as each decoder block's keys and values. All the beams of a source share it."""

    layers: list[KeysValues]
    segments: Array  # [sources, source time]


class Block(nnx.Module):
    """Self-attention, attention to the source (in a decoder) and an MLP, each with its norm before or after it."""

    def __init__(
        self,
        attention: Callable[[], Attention],
        mlp: MLP,
        norm: Callable[[], Norm],
        *,
        decoder: bool,
        norm_first: bool,
        dropout: float,
    ) -> None:
        self.attention, self.attention_norm = attention(), norm()
        if decoder:
            self.cross, self.cross_norm = attention(), norm()
        self.mlp, self.mlp_norm = mlp, norm()
        self.norm_first, self.dropout = norm_first, dropout

    def __call__(
        self,
        x: Array,
        past: KeysValues | None,
        view: View,
        source: tuple[KeysValues, Array] | None,
        bias: Array | None,
        key: Array | None,
    ) -> tuple[Array, KeysValues]:
        keys = keys_from(key)

        def read(norm: Norm, x: Array) -> Array:
            return norm(x) if self.norm_first else x

        def add(norm: Norm, x: Array, update: Array) -> Array:
            x += ops.dropout(update, self.dropout, next(keys))
            return x if self.norm_first else norm(x)

        y = read(self.attention_norm, x)
        seen = view.extend(past, self.attention.project(y))
        x = add(self.attention_norm, x, self.attention(y, seen, view.mask, bias=bias, key=next(keys)))
        if source is not None:
            x = add(self.cross_norm, x, self.cross(read(self.cross_norm, x), *source, key=next(keys)))
        return add(self.mlp_norm, x, self.mlp(read(self.mlp_norm, x), next(keys))), seen


class Stack(nnx.Module):
    """An encoder or a decoder. A family's `__call__` adds positions and norms around `run_blocks`."""

    blocks: nnx.List
    config: Seq2SeqConfig

    def __call__(
        self, x: Array, tokens: Tokens, view: View, cache: Cache | None, memory: Memory | None, key: Array | None
    ) -> tuple[Array, Cache | None]:
        """Embeddings [batch, time, d_model] -> hidden states of the same shape, and the next cache."""
        raise NotImplementedError

    def run_blocks(
        self,
        x: Array,
        tokens: Tokens,
        view: View,
        cache: Cache | None,
        memory: Memory | None,
        bias: Array | None,
        key: Array | None,
    ) -> tuple[Array, Cache | None]:
        sources: list[tuple[KeysValues, Array] | None] = [None] * len(self.blocks)
        if memory is not None:
            by_source = tokens.segments.reshape(len(memory.segments), -1)  # [sources, beams * time]
            mask = View.across(by_source, memory.segments).mask
            sources = [(layer, mask) for layer in memory.layers]
        layers = []
        for i, (block, source, block_key) in enumerate(zip(self.blocks, sources, keys_from(key))):
            past = cache and cache.layers[i]
            x, seen = run_block(block, x, past, view, source, bias, block_key, remat=self.config.remat)
            layers.append(seen)
        return x, view.next_cache(cache, layers)


class EncoderDecoder(Model):
    is_encoder_decoder = True
    encoder: Stack
    decoder: Stack

    def lookup(self, ids: Array) -> Array:
        return self.embed(ids)

    def initial_state(self, batch: int, length: int) -> Cache:
        config, dtype = self.config, jnp.dtype(self.embed.embedding.dtype)
        return Cache.empty(config.decoder_depth, batch, config.n_heads, length, config.head_dim, dtype)

    def encode(self, source: Tokens, *, key: Array | None = None) -> Memory:
        view = View.across(source.segments, source.segments)
        hidden, _ = self.encoder(self.lookup(source.ids), source, view, None, None, key)
        return Memory([block.cross.project(hidden) for block in self.decoder.blocks], source.segments)

    def __call__(
        self, tokens: Tokens, state: Cache | None = None, *, memory: Memory | None = None, key: Array | None = None
    ) -> Output:
        if memory is None:
            raise ValueError("An encoder-decoder needs `memory=model.encode(source)`.")
        view = View.causal(tokens.segments, state)
        hidden, state = self.decoder(self.lookup(tokens.ids), tokens, view, state, memory, key)
        return Output(hidden, state, {}, {})
