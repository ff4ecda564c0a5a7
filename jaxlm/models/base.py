"""What every model family offers to the trainer, the evaluator and the decoder."""

import dataclasses
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from jaxlm.models.layers import Attention, Embed
from jaxlm.models.layers.roles import kind_of
from jaxlm.ops import few_rows, quantized
from jaxlm.ops.head import Head
from jaxlm.util.markers import ADJUSTABLE, COUNT, FRACTION, KERNEL, MAY_CHANGE, Range

STD = 0.02  # of most initial weights, as in GPT-2
MAX_LAYERS = 1000  # each has weights to trace, so a slip of the keyboard would take hours
# Whatever a model carries between calls. Every array in it has the batch as its first axis.
State = Any
# A weighted sum [batch, ...] and its weight [batch], which add up over rows and devices.
Statistic = tuple[Array, Array]

# Kinds of option that several families have.
Count = Annotated[int, COUNT]
Size = Annotated[int | None, COUNT]
Rate = Annotated[float | None, FRACTION, ADJUSTABLE]
Chance = Annotated[float, FRACTION, ADJUSTABLE]
DEPTH = Range(at_least=1, at_most=MAX_LAYERS)
MaxPositions = Annotated[Size, "Longest context. None means data.seq_len."]
Activation = Literal["gelu", "gelu_tanh", "relu", "relu_squared", "silu"]
ScanKernel = Annotated[Literal["auto", "associative", "sequential", "pallas", "pallas_mosaic"], KERNEL]


class Fixed(nnx.Variable):
    """A weight that is saved with the model but never trained."""


class Tokens(NamedTuple):
    """Rows that each hold any number of documents. All three arrays are int [batch, time]."""

    ids: Array
    segments: Array  # 1, 2, ... for a row's documents; 0 for padding
    positions: Array  # 0 at a document's first token

    @classmethod
    def whole(cls, ids: ArrayLike, start: int = 0) -> Self:
        """One document a row, with no padding, of which `start` tokens came earlier."""
        ids = jnp.asarray(ids)
        positions = jnp.broadcast_to(start + jnp.arange(ids.shape[1]), ids.shape)
        return cls(ids, jnp.ones_like(ids), positions)


class Output(NamedTuple):
    hidden: Array  # [batch, time, width], ready for the head
    state: State
    metrics: dict[str, Statistic]
    losses: dict[str, Array]  # auxiliary losses, one value a row, their coefficients applied
    extras: Any = None  # for the model's own `auxiliary_losses`


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The options that all families share."""

    vocab_size: Annotated[Count, "Rows of the embedding. Set from the tokenizer."] = 256
    d_model: Annotated[Count, "Width of the residual stream."] = 128
    n_layers: Annotated[int, "Number of blocks.", DEPTH] = 4
    d_ff: Annotated[Size, "Width of the MLP. None means 4 x d_model."] = None
    dropout: Annotated[Chance, "Dropout rate."] = 0.0
    tie_head: Annotated[bool, "Use the embedding as the output head."] = True
    remat: Annotated[bool, "Recompute each block in the backward pass, to save memory.", ADJUSTABLE, MAY_CHANGE] = False
    scan_layers: Annotated[
        bool | None,
        "Compile repeated blocks as one loop. None does so in training over 16 blocks, but not for LoRA on a CPU.",
        ADJUSTABLE,
        MAY_CHANGE,
    ] = None

    def __post_init__(self) -> None:
        """For a family's checks across options. Raise a ValueError."""

    @property
    def mlp_width(self) -> int:
        return 4 * self.d_model if self.d_ff is None else self.d_ff

    def stack_options(self) -> dict[str, Any]:
        """For `layers.run_stack`."""
        return {"remat": self.remat, "scan": self.scan_layers}


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionConfig(ModelConfig):
    """The options that families with attention share."""

    n_heads: Annotated[Count, "Attention heads."] = 4
    attention_dropout: Annotated[Rate, "Dropout on attention weights. None means model.dropout."] = None
    attention: Annotated[
        Literal["auto", "plain", "blockwise", "cudnn", "splash", "tokamax"],
        "The kernel that training attends with.",
        KERNEL,
    ] = "auto"

    def __post_init__(self) -> None:
        self.head_dim  # noqa: B018 (raises if the heads do not fit)

    @property
    def head_dim(self) -> int:
        return self.quotient("d_model", "n_heads")

    def quotient(self, first: str, second: str) -> int:
        """One option divided by another, which must leave no remainder."""
        a, b = getattr(self, first), getattr(self, second)
        if a % b:
            raise ValueError(f"model.{first} ({a}) must be divisible by model.{second} ({b}).")
        return a // b

    def require_even_heads(self, key: str = "model.d_model / model.n_heads") -> None:
        if self.head_dim % 2:
            raise ValueError(f"Rotary positions need an even {key}, not {self.head_dim}.")

    def attention_options(self) -> dict[str, Any]:
        """For `ops.attention` and `layers.Attention`."""
        return {"dropout_rate": self.rate(self.attention_dropout), "impl": self.attention}

    def make_attention(self, rngs: nnx.Rngs, *, std: float = STD, **options: Any) -> Attention:
        """A layer of these sizes. `options` are its others."""
        sizes = self.d_model, self.n_heads, self.head_dim
        options = self.attention_options() | options
        return Attention(*sizes, std=std, rngs=rngs, **options)

    def rate(self, own: float | None) -> float:
        """A dropout option's value, with None resolved."""
        return self.dropout if own is None else own


class Model(nnx.Module):
    """A language model. A family implements `__init__`, `__call__` and `initial_state`.

    Matrices may be cast to bfloat16, and products run so. Tables, norms and residuals are not.
    """

    Config: ClassVar[type[ModelConfig]]
    is_encoder_decoder: ClassVar[bool] = False
    # The paths of the lists of blocks that it gives to `run_stack`.
    block_lists: ClassVar[tuple[str, ...]] = ()
    is_recurrent: bool = False  # its state has a fixed size, and can be carried from step to step

    config: Any
    embed: Any
    lm_head: Any  # a Linear, or None when tied
    head_adapter: Any = None  # what LoRA adds to some rows of an untied head
    teacher: Any = None  # in training, a second and frozen model that an objective may run

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        raise NotImplementedError

    def __call__(self, tokens: Tokens, state: State = None, *, memory: Any = None, key: Array | None = None) -> Output:
        """Reads tokens after those in `state`. `memory` is `encode`'s. A key turns dropout on."""
        raise NotImplementedError

    def initial_state(self, batch: int, length: int) -> State:
        """The state before any token, with room for `length` of them."""
        raise NotImplementedError

    def encode(self, source: Tokens, *, key: Array | None = None) -> Any:
        """An encoder-decoder's reading of the source. Consecutive decoder rows may share one."""
        raise NotImplementedError

    def head(self) -> Head:
        is_tied = self.lm_head is None
        adapter = getattr(self.embed, "adapter", None) if is_tied else self.head_adapter
        rows = None if adapter is None else adapter.as_rows()
        if is_tied:
            return Head(self.embed.embedding[...].T, rows=rows)
        bias = self.lm_head.bias
        return Head(self.lm_head.kernel[...], None if bias is None else bias[...], rows)

    def logits(self, ids: ArrayLike, decoder_ids: ArrayLike | None = None) -> Array:
        """As `LanguageModel.logits`, but unchecked, so that it works under `jit` and `grad`."""
        if decoder_ids is None:
            return self.head()(self(Tokens.whole(ids)).hidden)
        memory = self.encode(Tokens.whole(ids))
        return self.head()(self(Tokens.whole(decoder_ids), memory=memory).hidden)

    def next_logits(self, hidden: Array) -> Array:
        """The head on a few rows, [rows, width] -> [rows, vocab], for decoding."""
        head, is_tied = self.head(), self.lm_head is None
        table = self.embed.embedding.get_value() if isinstance(self.embed, Embed) else None
        if isinstance(table, quantized.Quantized):  # then so is any other head
            held = table if is_tied else self.lm_head.kernel.get_value()
            return head.completed(quantized.product(hidden, held, is_table=is_tied), hidden)
        if is_tied:
            return head.completed(few_rows.product(hidden, head.kernel.T, is_table=True), hidden)
        return head(hidden)

    def auxiliary_losses(self, output: Output, token_losses: Array, weights: Array) -> dict[str, Array]:
        """Losses to add to the cross-entropy, each [batch]. They are averaged over rows."""
        return output.losses

    @property
    def product_dtype(self) -> Any:
        """The type that its matrices have been cast to, which a cache has too."""
        weights = nnx.to_flat_state(nnx.state(self, nnx.Param))
        named = ((".".join(map(str, path)), x) for path, x in weights)
        cast = [x.dtype for name, x in named if kind_of(name, x).role.is_cast]
        return min(cast or [self.embed.embedding.dtype], key=lambda dtype: dtype.itemsize)

    @property
    def max_positions(self) -> int | None:
        """The longest document that the model can read, if there is a limit."""
        return getattr(self.config, "max_positions", None)

    @property
    def is_causal(self) -> bool:
        """False if later tokens can change earlier outputs, which rules out packing and caches."""
        return True
