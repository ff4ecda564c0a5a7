"""Language models of minGRU and minLSTM blocks, with no positions and a state of fixed size."""

import dataclasses
from typing import Annotated, Any, Literal, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxlm import ops
from jaxlm.models.base import ModelConfig, Output, ScanKernel, Size, State, Tokens
from jaxlm.models.decoder import Decoder, untied_head
from jaxlm.models.layers import MLP, Context, Embed, Norm, keys_from
from jaxlm.models.layers.recurrent import CausalConv, MinGRUCell, MinLSTMCell, Recurrence
from jaxlm.models.layers.roles import initial_std
from jaxlm.util.markers import NOT_NEGATIVE


@dataclasses.dataclass(frozen=True, kw_only=True)
class MinGRUConfig(ModelConfig):
    d_ff: Annotated[int | None, "Width of the MLP. None means 4 x d_model; 0 leaves the MLP out.", NOT_NEGATIVE] = None
    d_inner: Annotated[Size, "Width of the recurrence. None means 2 x d_model."] = None
    conv_width: Annotated[int, "Taps of the causal convolution. 0 leaves it out.", NOT_NEGATIVE] = 4
    activation: Annotated[Literal["gelu", "relu", "relu_squared", "silu"], "The MLP's activation."] = "gelu"
    zero_init: Annotated[bool, "Start the projections into the residual stream at zero."] = False
    embedding_std: Annotated[float, "Standard deviation of the initial embedding."] = 0.02
    scan: Annotated[ScanKernel, "How training computes the recurrence."] = "auto"


class BlockState(NamedTuple):
    history: Array  # [batch, conv_width - 1, d_model], the convolution's last inputs
    hidden: Array  # [batch, d_inner]


class MinGRUBlock(Recurrence):
    """Convolution, recurrence and MLP, each added to the residual stream.

    It is its own recurrence, as its weights are stored so: `blocks.0.out.kernel`.
    """

    def __init__(self, config: MinGRUConfig, cell: type[MinGRUCell], *, rngs: nnx.Rngs) -> None:
        width, d_ff = config.d_model, config.mlp_width
        inner = config.d_inner or 2 * width

        def out_std(fan_in: int) -> float:
            return 0.0 if config.zero_init else (6 * config.n_layers * fan_in) ** -0.5

        self.config = config
        self.conv = CausalConv(width, config.conv_width, rngs=rngs) if config.conv_width else None
        self.cell_norm = Norm(width, rms=True)
        super().__init__(width, inner, cell, out_std=out_std(inner), impl=config.scan, rngs=rngs)
        if d_ff:
            self.mlp_norm = Norm(width, rms=True)
            std, down_std = initial_std(width), out_std(d_ff)
            self.mlp = MLP(width, d_ff, config.activation, std=std, down_std=down_std, rngs=rngs)

    def initial_state(self, batch: int, length: int = 0) -> Any:
        history = jnp.zeros((batch, 0, self.config.d_model))
        if self.conv is not None:
            history = self.conv.initial_state(batch)
        return BlockState(history, super().initial_state(batch))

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


class MinGRU(Decoder):
    Config = MinGRUConfig
    Cell = MinGRUCell
    is_recurrent = True

    def __init__(self, config: MinGRUConfig, *, rngs: nnx.Rngs) -> None:
        embed = Embed(config.vocab_size, config.d_model, std=config.embedding_std, rngs=rngs)
        blocks = [MinGRUBlock(config, self.Cell, rngs=rngs) for _ in range(config.n_layers)]
        norm = Norm(config.d_model, rms=True)
        super().__init__(config, embed, blocks, norm, untied_head(config, rngs=rngs))

    def __call__(self, tokens: Tokens, state: State = None, *, memory: Any = None, key: Array | None = None) -> Output:
        """It always gives the next state, and its mean and variance over layers and channels."""
        output = super().__call__(tokens, state or [None] * len(self.blocks), key=key)
        hidden = jnp.concatenate([block.hidden for block in output.state], axis=1)
        real = (tokens.segments > 0).any(1).astype(jnp.float32)
        mean, variance = hidden.mean(1) * real, hidden.var(1) * real
        metrics = {"hidden_mean": (mean, real), "hidden_variance": (variance, real)}
        return output._replace(metrics=metrics)


class MinLSTM(MinGRU):
    Cell = MinLSTMCell
