"""Pegasus and BART, which differ in where the norms sit and how positions are encoded."""

import dataclasses
from typing import Annotated, Any, Literal

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from jaxlm import ops
from jaxlm.models.base import STD, Chance, Fixed, Rate, Size, State
from jaxlm.models.layers import MLP, Attention, Block, Context, Embed, Norm, Role, keys_from
from jaxlm.models.layers.roles import Kind
from jaxlm.models.seq2seq import EncoderDecoder, Seq2SeqConfig, Side
from jaxlm.ops.head import Head

Activation = Annotated[Literal["gelu", "gelu_tanh", "relu", "silu"], "The MLP's activation."]


@dataclasses.dataclass(frozen=True, kw_only=True)
class PegasusConfig(Seq2SeqConfig):
    max_positions: Annotated[Size, "Longest source or target. None means the data's longer limit."] = None
    activation: Activation = "relu"
    activation_dropout: Annotated[Rate, "Dropout inside the MLP. None means model.dropout."] = None
    scale_embedding: Annotated[bool, "Multiply the embeddings by sqrt(d_model)."] = True
    decoder_heads: Annotated[Size, "Attention heads in the decoder. None means model.n_heads."] = None
    decoder_d_ff: Annotated[Size, "Width of the decoder's MLP. None means the encoder's."] = None
    encoder_layerdrop: Annotated[Chance, "The chance that training skips each block of the encoder."] = 0.0
    decoder_layerdrop: Annotated[Chance, "The chance that training skips each block of the decoder."] = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.decoder_heads:
            self.quotient("d_model", "decoder_heads")

    @property
    def decoder_n_heads(self) -> int:
        return self.n_heads if self.decoder_heads is None else self.decoder_heads

    @property
    def decoder_mlp_width(self) -> int:
        return self.mlp_width if self.decoder_d_ff is None else self.decoder_d_ff


@dataclasses.dataclass(frozen=True, kw_only=True)
class BartConfig(PegasusConfig):
    activation: Activation = "gelu"
    scale_embedding: Annotated[bool, "Multiply the embeddings by sqrt(d_model)."] = False


def sinusoids(length: int, width: int) -> np.ndarray:
    """Pegasus's position table, [length, width]: all the sines, then all the cosines."""
    angles = np.arange(length)[:, None] * 10_000.0 ** (-np.arange(0, width, 2) / width)
    sines, cosines = np.sin(angles), np.cos(angles[:, : width // 2])
    return np.concatenate([sines, cosines], axis=1).astype(np.float32)


class PegasusSide(Side):
    def __init__(self, config: PegasusConfig, *, decoder: bool, rngs: nnx.Rngs) -> None:
        if config.max_positions is None:
            raise ValueError("This model needs max_positions, the size of its position table.")
        width, bart = config.d_model, isinstance(config, BartConfig)
        options, mlp_rate = config.attention_options(), config.rate(config.activation_dropout)
        heads = config.decoder_n_heads if decoder else config.n_heads
        mlp_width = config.decoder_mlp_width if decoder else config.mlp_width

        def attention(causal: bool) -> Attention:
            return Attention(width, heads, width // heads, std=STD, causal=causal, rngs=rngs, **options)

        def block() -> Block:
            mlp = MLP(width, mlp_width, config.activation, std=STD, dropout=mlp_rate, rngs=rngs)
            return Block(
                attention(causal=decoder),
                mlp,
                lambda: Norm(width),
                cross=attention(causal=False) if decoder else None,
                norm_first=not bart,
                dropout=config.dropout,
                layerdrop=config.decoder_layerdrop if decoder else config.encoder_layerdrop,
                name="attention",
            )

        depth = config.decoder_depth if decoder else config.n_layers
        self.blocks = nnx.List(block() for _ in range(depth))
        self.norm = Norm(width)  # BART normalises its embeddings, Pegasus its output
        if bart:  # its table starts with two rows that are never read
            self.positions = Embed(config.max_positions + 2, width, std=STD, index="position", rngs=rngs)
        else:
            table = jnp.asarray(sinusoids(config.max_positions, width))
            self.sinusoids = Fixed(table, kind=Kind(Role.EMBEDDING, ("position", "width")))
        self.config, self.bart = config, bart

    def __call__(self, x: Array, cache: State, memory: Any, context: Context) -> tuple[Array, State]:
        keys = keys_from(context.key)
        if self.bart:
            x = self.norm(x + self.positions(context.positions + 2))
        else:
            x += self.sinusoids[context.positions]
        x = ops.dropout(x, self.config.dropout, next(keys))
        x, cache = self.run(x, cache, memory, context.with_key(next(keys)))
        return (x if self.bart else self.norm(x)), cache


class Pegasus(EncoderDecoder):
    Config = PegasusConfig

    def __init__(self, config: PegasusConfig, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, PegasusSide, std=STD, head_std=STD, rngs=rngs)
        self.logits_bias = Fixed(jnp.zeros(config.vocab_size), kind=Kind(Role.VECTOR, ("vocab",)))

    def lookup(self, ids: Array, *, decoder: bool = False) -> Array:
        x = super().lookup(ids, decoder=decoder)
        if self.config.scale_embedding:
            x *= self.config.d_model**0.5
        # As in PyTorch, reading the pad id's row never trains it, even as a target's start token.
        return jnp.where(ids[..., None] == self.config.pad_id, lax.stop_gradient(x), x)

    def head(self) -> Head:
        return super().head()._replace(bias=self.logits_bias[...])


class Bart(Pegasus):
    Config = BartConfig
