"""minGRU and minLSTM ("Were RNNs All We Needed?", Feng et al., 2024), and their convolution.

Their gates read only the input, never the previous state, so a whole sequence is one linear scan.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxlm import ops
from jaxlm.models.layers.basic import Linear
from jaxlm.models.layers.mixer import Context
from jaxlm.models.layers.roles import Role, initial_std, normal

SHUT = -1e4  # a gate logit at which the state passes a step exactly as it is


class CausalConv(nnx.Module):
    """A depthwise convolution that looks back within a document. Its state is its last inputs."""

    def __init__(self, width: int, taps: int, *, bias: bool = True, rngs: nnx.Rngs) -> None:
        # Row j weighs the input j steps back.
        self.taps = normal(rngs, initial_std(taps), taps, width, role=Role.FILTER, axes=("taps", "width"))
        self.bias = normal(rngs, 0, width, role=Role.VECTOR, axes=("width",)) if bias else None

    def initial_state(self, batch: int, length: int = 0) -> Array:
        taps, width = self.taps.shape
        return jnp.zeros((batch, taps - 1, width))

    def __call__(self, x: Array, history: Array | None, context: Context) -> tuple[Array, Array]:
        batch, length, _ = x.shape
        reach = self.taps.shape[0] - 1
        rows, recent = jnp.arange(batch)[:, None], jnp.arange(reach)
        first, end = context.real_range()
        with jax.named_scope("convolution"):
            inputs = jnp.pad(x, ((0, 0), (reach, 0), (0, 0)))  # [batch, reach + time, width]
            if history is not None:  # it goes right before the first real token
                at = rows, first[:, None] + recent
                inputs = inputs.at[at].set(history.astype(x.dtype), unique_indices=True)
            y: Any = 0 if self.bias is None else self.bias[...]
            for back, tap in enumerate(self.taps[...]):
                earlier = inputs[:, reach - back : reach - back + length]
                y += jnp.where(context.positions[..., None] >= back, earlier, 0) * tap
            return y, inputs[rows, end[:, None] + recent]


class ShortConv(nnx.Module):
    """LFM2's mixer: a short convolution between two gates, with no activation."""

    def __init__(self, width: int, taps: int, *, std: float, bias: bool = False, rngs: nnx.Rngs) -> None:
        self.gates_and_value = Linear(width, 3 * width, std=std, bias=bias, rngs=rngs)
        self.conv = CausalConv(width, taps, bias=bias, rngs=rngs)
        self.out = Linear(width, width, std=std, bias=bias, rngs=rngs)

    def initial_state(self, batch: int, length: int = 0) -> Array:
        return self.conv.initial_state(batch)

    def __call__(self, x: Array, state: Array | None, context: Context) -> tuple[Array, Array]:
        before, after, value = jnp.split(self.gates_and_value(x).astype(jnp.float32), 3, -1)
        mixed, state = self.conv(before * value, state, context)
        return self.out(after * mixed), state


class MinGRUCell(nnx.Module):
    """h[t] = (1 - z) h[t-1] + z g(W_h x), with z = sigmoid(W_z x)."""

    def __init__(self, width: int, inner: int, *, rngs: nnx.Rngs) -> None:
        self.candidate = Linear(width, inner, std=initial_std(width), bias=False, rngs=rngs)
        self.gate = Linear(width, inner, std=initial_std(width), bias=False, rngs=rngs)

    def gate_logits(self, x: Array) -> Array:
        return self.gate(x)

    def __call__(
        self,
        x: Array,
        h0: Array | None = None,
        reset: Array | None = None,
        scan: str = "auto",
        real: Array | None = None,
    ) -> Array:
        """[batch, time, width] -> [batch, time, inner]. Where `real` is false, h stands still."""
        gate_logits = self.gate_logits(x)
        if real is not None:
            gate_logits = jnp.where(real[..., None], gate_logits, SHUT)
        return ops.mingru_scan(gate_logits, self.candidate(x), h0, reset=reset, impl=scan)


class MinLSTMCell(MinGRUCell):
    """Weighs the state by f / (f + i) and the candidate by i / (f + i), for gates f and i."""

    def __init__(self, width: int, inner: int, *, rngs: nnx.Rngs) -> None:
        super().__init__(width, inner, rngs=rngs)
        self.forget = Linear(width, inner, std=initial_std(width), bias=False, rngs=rngs)

    def gate_logits(self, x: Array) -> Array:
        # i / (f + i) = sigmoid(log i - log f), which stays finite when both gates underflow.
        return jax.nn.log_sigmoid(self.gate(x)) - jax.nn.log_sigmoid(self.forget(x))


class Recurrence(nnx.Module):
    """A cell and a projection down, as a mixer. Its state is float32 [batch, inner]."""

    def __init__(
        self,
        width: int,
        inner: int,
        cell: type[MinGRUCell] = MinGRUCell,
        *,
        out_std: float,
        impl: str = "auto",
        rngs: nnx.Rngs,
    ) -> None:
        self.cell = cell(width, inner, rngs=rngs)
        self.out = Linear(inner, width, std=out_std, bias=False, rngs=rngs)
        self.impl = impl

    def initial_state(self, batch: int, length: int = 0) -> Array:
        return jnp.zeros((batch, self.out.kernel.shape[0]))

    def __call__(self, x: Array, state: Array | None, context: Context) -> tuple[Array, Array]:
        real = context.real
        _, end = context.real_range()
        with jax.named_scope("recurrence"):
            h = self.cell(x, state, context.starts, self.impl, real)  # [batch, time, inner]
            last = h[jnp.arange(len(h)), end - 1].astype(jnp.float32)
            if state is not None:  # an empty row keeps it, unrounded
                last = jnp.where(end[:, None] > 0, last, state)
            return self.out(h), last
