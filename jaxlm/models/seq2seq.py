"""What the encoder-decoder families share: their options, a stack of blocks and the two calls."""

import dataclasses
import functools
from typing import Annotated, Any, NamedTuple

import jax
from flax import nnx
from jax import Array

from jaxlm.models.base import DEPTH, AttentionConfig, Model, Output, State, Tokens
from jaxlm.models.decoder import untied_head
from jaxlm.models.layers import Context, Embed, KeysValues, Source, run_stack


@dataclasses.dataclass(frozen=True, kw_only=True)
class Seq2SeqConfig(AttentionConfig):
    n_layers: Annotated[int, "Blocks in the encoder."] = 4
    decoder_layers: Annotated[int | None, "Blocks in the decoder. None means model.n_layers.", DEPTH] = None
    start_id: Annotated[int, "The decoder's first input. Set from the tokenizer."] = 0
    pad_id: Annotated[int, "The padding token. Set from the tokenizer."] = 0
    share_embedding: Annotated[bool, "The decoder reads the encoder's embedding, and has none of its own."] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tie_head and not self.share_embedding:
            raise ValueError("model.share_embedding=false needs model.tie_head=false.")

    @property
    def decoder_depth(self) -> int:
        return self.n_layers if self.decoder_layers is None else self.decoder_layers


class Memory(NamedTuple):
    """An encoded source, as each decoder block's keys and values. A source's beams share it."""

    layers: list[KeysValues]
    segments: Array  # [sources, source time]


class Side(nnx.Module):
    """An encoder or a decoder. A family's `__call__` adds positions and norms around `run`."""

    blocks: nnx.List
    config: Any

    def run(self, x: Array, state: State, memory: Memory | None, context: Context) -> tuple[Array, State]:
        """[batch, time, d_model] -> the same shape, and the blocks' next KV caches."""
        sources = None if memory is None else [Source(x, memory.segments) for x in memory.layers]
        options = self.config.stack_options()
        x, caches = run_stack(self.blocks, x, state, context, sources=sources, **options)
        return x, None if state is None else caches


class EncoderDecoder(Model):
    is_encoder_decoder = True
    block_lists = ("encoder.blocks", "decoder.blocks")

    def __init__(self, config: Seq2SeqConfig, side: Any, std: float, head_std: float, rngs: nnx.Rngs) -> None:
        """`side` is the family's `Side` class, and `std` that of its embeddings."""
        table = functools.partial(Embed, config.vocab_size, config.d_model, std=std, rngs=rngs)
        self.config = config
        self.embed = table()
        self.encoder = side(config, decoder=False, rngs=rngs)
        self.decoder = side(config, decoder=True, rngs=rngs)
        self.lm_head = untied_head(config, std=head_std, rngs=rngs)
        self.decoder_embed = None if config.share_embedding else table()

    def lookup(self, ids: Array, *, decoder: bool = False) -> Array:
        if decoder and self.decoder_embed is not None:
            return self.decoder_embed(ids)
        return self.embed(ids)

    def initial_state(self, batch: int, length: int) -> State:
        return [block.initial_state(batch, length) for block in self.decoder.blocks]

    def encode(self, source: Tokens, *, key: Array | None = None) -> Memory:
        context = Context(source.segments, source.positions, key)
        with jax.named_scope("encoder"):
            hidden, _ = self.encoder(self.lookup(source.ids), None, None, context)
            seen = [block.cross.project(hidden) for block in self.decoder.blocks]
        return Memory(seen, source.segments)

    def __call__(self, tokens: Tokens, state: State = None, *, memory: Any = None, key: Array | None = None) -> Output:
        if memory is None:
            raise ValueError("An encoder-decoder needs `memory=model.encode(source)`.")
        context = Context(tokens.segments, tokens.positions, key)
        with jax.named_scope("decoder"):
            x = self.lookup(tokens.ids, decoder=True)
            hidden, state = self.decoder(x, state, memory, context)
        return Output(hidden, state, {}, {})
