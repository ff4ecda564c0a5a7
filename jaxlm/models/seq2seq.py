"""What the encoder-decoder families share: the block, the stack of blocks and the two calls."""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import jax
from flax import nnx
from jax import Array

from jaxlm.models import layers
from jaxlm.models.base import AttentionConfig, Model, Output, Tokens
from jaxlm.models.layers import MLP, Attention, Cache, Context, KeysValues, Norm, Source, released, run_stack


@dataclasses.dataclass(frozen=True, kw_only=True)
class Seq2SeqConfig(AttentionConfig):
    n_layers: Annotated[int, "Blocks in the encoder."] = 4
    decoder_layers: Annotated[int | None, "Blocks in the decoder. None means model.n_layers."] = None
    start_id: Annotated[int, "The decoder's first input. Set from the tokenizer."] = 0
    pad_id: Annotated[int, "The padding token. Set from the tokenizer."] = 0

    @property
    def decoder_depth(self) -> int:
        return self.n_layers if self.decoder_layers is None else self.decoder_layers


@dataclasses.dataclass(frozen=True, kw_only=True)
class EmbeddingsConfig(Seq2SeqConfig):
    """For the families whose decoder may have a `decoder_embed`."""

    share_embedding: Annotated[bool, "The decoder reads the encoder's embedding, and has none of its own."] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tie_head and not self.share_embedding:
            raise ValueError("model.share_embedding=false needs model.tie_head=false.")


class Memory(NamedTuple):
    """An encoded source, as each decoder block's keys and values. All the beams of a source share it."""

    layers: list[KeysValues]
    segments: Array  # [sources, source time]


class Block(layers.Block):
    """The shared block, with a second attention layer if it is a decoder's."""

    def __init__(
        self,
        attention: Callable[[], Attention],
        mlp: MLP,
        norm: Callable[[], Norm],
        *,
        decoder: bool,
        norm_first: bool,
        dropout: float,
        layerdrop: float = 0.0,
    ) -> None:
        own = attention()
        own.causal = decoder
        cross = attention() if decoder else None
        super().__init__(
            own, mlp, norm, cross=cross, norm_first=norm_first, dropout=dropout, layerdrop=layerdrop, name="attention"
        )

    __call__ = released.also_called_as(released.seq2seq_block_call)(layers.Block.__call__)


class Stack(nnx.Module):
    """An encoder or a decoder. A family's `__call__` adds positions and norms around `run`."""

    blocks: nnx.List
    config: Seq2SeqConfig
    run_blocks = released.run_blocks

    @released.also_called_as(released.side_call)
    def __call__(
        self, x: Array, cache: Cache | None, memory: Memory | None, context: Context
    ) -> tuple[Array, Cache | None]:
        """Embeddings [batch, time, d_model] -> hidden states of the same shape, and the next cache."""
        raise NotImplementedError

    def run(self, x: Array, cache: Cache | None, memory: Memory | None, context: Context) -> tuple[Array, Cache | None]:
        sources = None if memory is None else [Source(seen, memory.segments) for seen in memory.layers]
        options = self.config.stack_options()
        x, caches = run_stack(self.blocks, x, Cache.split(cache), context, sources=sources, **options)
        return x, Cache.joined(caches)


class EncoderDecoder(Model):
    is_encoder_decoder = True
    block_lists = ("encoder.blocks", "decoder.blocks")
    encoder: Stack
    decoder: Stack

    def lookup(self, ids: Array) -> Array:
        return self.embed(ids)

    def decoder_lookup(self, ids: Array) -> Array:
        return self.lookup(ids)

    def initial_state(self, batch: int, length: int) -> Any:
        config, dtype = self.config, self.product_dtype
        return Cache.empty(config.decoder_depth, batch, config.n_heads, length, config.head_dim, dtype)

    def encode(self, source: Tokens, *, key: Array | None = None) -> Memory:
        with jax.named_scope("encoder"):
            hidden, _ = released.call_side(self.encoder, self.lookup(source.ids), source, None, None, key)
            return Memory([block.cross.project(hidden) for block in self.decoder.blocks], source.segments)

    def __call__(
        self, tokens: Tokens, state: Cache | None = None, *, memory: Memory | None = None, key: Array | None = None
    ) -> Output:
        if memory is None:
            raise ValueError("An encoder-decoder needs `memory=model.encode(source)`.")
        with jax.named_scope("decoder"):
            x = self.decoder_lookup(tokens.ids)
            hidden, state = released.call_side(self.decoder, x, tokens, state, memory, key)
        return Output(hidden, state, {}, {})
