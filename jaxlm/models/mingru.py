"""minGRU and minLSTM, from "Were RNNs All We Needed?" (Feng et al., 2024).

Their gates read only the input, never the previous state, so a whole sequence is one linear scan.
"""

import dataclasses
from typing import Annotated, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxlm import ops
from jaxlm.models.base import Model, ModelConfig, Output, Statistic, Tokens
from jaxlm.models.layers import MLP, Embed, Linear, Norm, keys_from, normal, run_block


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
    scan: Annotated[Literal["auto", "associative", "sequential", "pallas"], "How training computes the recurrence."] = (
        "auto"
    )

    @property
    def inner_width(self) -> int:
        return 2 * self.d_model if self.d_inner is None else self.d_inner


class BlockState(NamedTuple):
    history: Array  # [batch, conv_width - 1, d_model], the convolution's last inputs
    hidden: Array  # [batch, d_inner]


class CausalConv(nnx.Module):
    """A depthwise convolution that looks back, and never past the start of a document."""

    def __init__(self, width: int, taps: int, *, rngs: nnx.Rngs) -> None:
        self.taps = normal(rngs, (3 * taps) ** -0.5, taps, width)  # row j weighs the input j steps back
        self.bias = normal(rngs, 0, width)

    def __call__(self, x: Array, history: Array, positions: Array) -> tuple[Array, Array]:
        length, reach = x.shape[1], history.shape[1]
        inputs = jnp.concatenate([history, x], axis=1)  # [batch, reach + time, width]
        y = self.bias[...]
        for back, tap in enumerate(self.taps[...]):
            y += jnp.where(positions[..., None] >= back, inputs[:, reach - back : reach - back + length], 0) * tap
        return y, inputs[:, length:]


class MinGRUCell(nnx.Module):
    """h[t] = (1 - z) h[t-1] + z g(W_h x), with z = sigmoid(W_z x)."""

    def __init__(self, width: int, inner: int, *, rngs: nnx.Rngs) -> None:
        self.candidate = Linear(width, inner, std=(3 * width) ** -0.5, bias=False, rngs=rngs)
        self.gate = Linear(width, inner, std=(3 * width) ** -0.5, bias=False, rngs=rngs)

    def gate_logits(self, x: Array) -> Array:
        return self.gate(x)

    def __call__(self, x: Array, h0: Array | None = None, reset: Array | None = None, scan: str = "auto") -> Array:
        """[batch, time, width] -> [batch, time, inner]."""
        return ops.mingru_scan(self.gate_logits(x), self.candidate(x), h0, reset=reset, impl=scan)


class MinLSTMCell(MinGRUCell):
    """Weighs the state by f / (f + i) and the candidate by i / (f + i), for sigmoid gates f and i."""

    def __init__(self, width: int, inner: int, *, rngs: nnx.Rngs) -> None:
        super().__init__(width, inner, rngs=rngs)
        self.forget = Linear(width, inner, std=(3 * width) ** -0.5, bias=False, rngs=rngs)

    def gate_logits(self, x: Array) -> Array:
        # i / (f + i) = sigmoid(log i - log f), which stays finite when both gates underflow.
        return jax.nn.log_sigmoid(self.gate(x)) - jax.nn.log_sigmoid(self.forget(x))


class Block(nnx.Module):
    """Convolution, recurrence and MLP, each added to the residual stream."""

    def __init__(self, config: MinGRUConfig, cell: type[MinGRUCell], *, rngs: nnx.Rngs) -> None:
        width, inner, d_ff = config.d_model, config.inner_width, config.mlp_width

        def out_std(fan_in: int) -> float:
            return 0.0 if config.zero_init else (6 * config.n_layers * fan_in) ** -0.5

        self.config = config
        self.conv = CausalConv(width, config.conv_width, rngs=rngs) if config.conv_width else None
        self.cell_norm = Norm(width, rms=True)
        self.cell = cell(width, inner, rngs=rngs)
        self.out = Linear(inner, width, std=out_std(inner), bias=False, rngs=rngs)
        if d_ff:
            self.mlp_norm = Norm(width, rms=True)
            self.mlp = MLP(width, d_ff, config.activation, std=(3 * width) ** -0.5, down_std=out_std(d_ff), rngs=rngs)

    def __call__(self, x: Array, state: BlockState, tokens: Tokens, key: Array | None) -> tuple[Array, BlockState]:
        config, keys, history = self.config, keys_from(key), state.history
        if self.conv is not None:
            mixed, history = self.conv(x, history, tokens.positions)
            x += mixed
        h = self.cell(self.cell_norm(x), state.hidden, tokens.positions == 0, config.scan)  # [batch, time, d_inner]
        x += ops.dropout(self.out(h), config.dropout, next(keys))
        if config.mlp_width:
            x += ops.dropout(self.mlp(self.mlp_norm(x)), config.dropout, next(keys))
        last_real = jnp.where(tokens.segments > 0, jnp.arange(h.shape[1]), 0).max(1)  # [batch]
        return x, BlockState(history, h[jnp.arange(h.shape[0]), last_real].astype(jnp.float32))


class MinGRU(Model):
    Config = MinGRUConfig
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
        config = self.config
        history = batch, max(config.conv_width - 1, 0), config.d_model
        return [BlockState(jnp.zeros(history), jnp.zeros((batch, config.inner_width))) for _ in self.blocks]

    def __call__(
        self, tokens: Tokens, state: list[BlockState] | None = None, *, memory: Any = None, key: Array | None = None
    ) -> Output:
        """The state is dropped wherever a position is 0. To be continued, a row must not end in padding."""
        x, new_state = self.embed(tokens.ids), []  # [batch, time, d_model]
        for block, past, block_key in zip(self.blocks, state or self.initial_state(len(x)), keys_from(key)):
            x, past = run_block(block, x, past, tokens, block_key, remat=self.config.remat)
            new_state.append(past)
        return Output(self.final_norm(x), new_state, _hidden_statistics(new_state, tokens), {})


class MinLSTM(MinGRU):
    Cell = MinLSTMCell


def _hidden_statistics(state: list[BlockState], tokens: Tokens) -> dict[str, Statistic]:
    """The mean and variance, over layers and channels, of the hidden state that each row ends with."""
    hidden = jnp.concatenate([block.hidden for block in state], axis=1)
    real = (tokens.segments > 0).any(1).astype(jnp.float32)
    return {"hidden_mean": (hidden.mean(1) * real, real), "hidden_variance": (hidden.var(1) * real, real)}
