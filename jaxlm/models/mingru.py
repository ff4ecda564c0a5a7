"""Language models of minGRU and minLSTM blocks. They have no positions, and a state of fixed size."""

import dataclasses
from typing import Annotated, Any, Literal, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxlm import ops
from jaxlm.models.base import Model, ModelConfig, Output, Statistic, Tokens
from jaxlm.models.layers import MLP, Context, Embed, Linear, Norm, keys_from, released, run_stack
from jaxlm.models.layers.recurrent import CausalConv, MinGRUCell, MinLSTMCell, Recurrence
from jaxlm.models.layers.roles import initial_std


@dataclasses.dataclass(frozen=True, kw_only=True)
class MinGRUConfig(ModelConfig):
    ADJUSTABLE = (*ModelConfig.ADJUSTABLE, "scan")
    KERNELS = ("scan",)
    MAY_BE_ZERO = ("conv_width", "d_ff")

    d_ff: Annotated[int | None, "Width of the MLP. None means 4 x d_model; 0 leaves the MLP out."] = None
    d_inner: Annotated[int | None, "Width of the recurrence. None means 2 x d_model."] = None
    conv_width: Annotated[int, "Taps of the causal convolution. 0 leaves it out."] = 4
    activation: Annotated[Literal["gelu", "relu", "relu_squared", "silu"], "The MLP's activation."] = "gelu"
    zero_init: Annotated[bool, "Start the projections into the residual stream at zero."] = False
    embedding_std: Annotated[float, "Standard deviation of the initial embedding."] = 0.02
    scan: Annotated[
        Literal["auto", "associative", "sequential", "pallas", "pallas_mosaic"], "How training computes the recurrence."
    ] = "auto"

    @property
    def inner_width(self) -> int:
        return 2 * self.d_model if self.d_inner is None else self.d_inner


class BlockState(NamedTuple):
    history: Array  # [batch, conv_width - 1, d_model], the convolution's last inputs
    hidden: Array  # [batch, d_inner]


class Block(Recurrence):
    """Convolution, recurrence and MLP, each added to the residual stream.

    It is its own recurrence, since those weights are stored beside its norms: `blocks.0.out.kernel`.
    """

    def __init__(self, config: MinGRUConfig, cell: type[MinGRUCell], *, rngs: nnx.Rngs) -> None:
        width, inner, d_ff = config.d_model, config.inner_width, config.mlp_width

        def out_std(fan_in: int) -> float:
            return 0.0 if config.zero_init else (6 * config.n_layers * fan_in) ** -0.5

        self.config = config
        self.conv = CausalConv(width, config.conv_width, rngs=rngs) if config.conv_width else None
        self.cell_norm = Norm(width, rms=True)
        super().__init__(width, inner, cell, out_std=out_std(inner), impl=config.scan, rngs=rngs)
        if d_ff:
            self.mlp_norm = Norm(width, rms=True)
            self.mlp = MLP(width, d_ff, config.activation, std=initial_std(width), down_std=out_std(d_ff), rngs=rngs)

    def initial_state(self, batch: int, length: int = 0) -> Any:
        history = jnp.zeros((batch, 0, self.config.d_model)) if self.conv is None else self.conv.initial_state(batch)
        return BlockState(history, super().initial_state(batch))

    @released.also_called_as(released.mingru_block_call)
    def __call__(self, x: Array, state: Any, context: Context) -> tuple[Array, Any]:
        keys = keys_from(context.key)
        history, hidden = self.initial_state(len(x)) if state is None else state
        if self.conv is not None:
            mixed, history = self.conv(x, history, context)
            x += mixed
        mixed, hidden = super().__call__(self.cell_norm(x), hidden, context)
        x += ops.dropout(mixed, self.config.dropout, next(keys))
        if self.config.mlp_width:
            x += ops.dropout(self.mlp(self.mlp_norm(x)), self.config.dropout, next(keys))
        return x, BlockState(history, hidden)


class MinGRU(Model):
    Config = MinGRUConfig
    block_lists = ("blocks",)
    Cell = MinGRUCell
    is_recurrent = True

    def __init__(self, config: MinGRUConfig, *, rngs: nnx.Rngs) -> None:
        width, vocab = config.d_model, config.vocab_size
        self.config = config
        self.embed = Embed(vocab, width, std=config.embedding_std, rngs=rngs)
        self.blocks = nnx.List(Block(config, self.Cell, rngs=rngs) for _ in range(config.n_layers))
        self.final_norm = Norm(width, rms=True)
        self.lm_head = None if config.tie_head else Linear(width, vocab, std=0.02, bias=False, rngs=rngs)

    def initial_state(self, batch: int, length: int = 0) -> list[BlockState]:
        return [block.initial_state(batch) for block in self.blocks]

    def __call__(
        self, tokens: Tokens, state: list[BlockState] | None = None, *, memory: Any = None, key: Array | None = None
    ) -> Output:
        """The state is dropped wherever a document starts."""
        x = self.embed(tokens.ids)  # [batch, time, d_model]
        context = Context(tokens.segments, tokens.positions, key)
        x, state = run_stack(self.blocks, x, state, context, **self.config.stack_options())
        return Output(self.final_norm(x), state, _hidden_statistics(state, tokens), {})


class MinLSTM(MinGRU):
    Cell = MinLSTMCell


def _hidden_statistics(state: list[BlockState], tokens: Tokens) -> dict[str, Statistic]:
    """The mean and variance, over layers and channels, of the hidden state that each row ends with."""
    hidden = jnp.concatenate([block.hidden for block in state], axis=1)
    real = (tokens.segments > 0).any(1).astype(jnp.float32)
    return {"hidden_mean": (hidden.mean(1) * real, real), "hidden_variance": (hidden.var(1) * real, real)}
