"""Layers that treat each token alone."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jaxlm import ops
from jaxlm.models.layers.remat import PROJECTION
from jaxlm.models.layers.roles import Role, initial_std, normal, weight
from jaxlm.models.layers.stack import Stacked
from jaxlm.ops import bfloat16_cpu, few_rows, kernels, quantized, shards


def _recomputed(function: Callable[..., Array]) -> Callable[..., Array]:
    """An accelerator's backward pass computes it again, which is cheaper than keeping it."""
    again = jax.checkpoint(function)
    return lambda *args: function(*args) if kernels.platform() == "cpu" else again(*args)


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    # `jax.nn.gelu` calls erfc, which is slower. This one pays to recompute on a CPU too.
    "gelu": jax.checkpoint(lambda x: 0.5 * x * (1 + lax.erf(x * 0.5**0.5))),
    "gelu_tanh": _recomputed(functools.partial(jax.nn.gelu, approximate=True)),
    "relu": jax.nn.relu,
    "relu_squared": _recomputed(lambda x: jnp.square(jax.nn.relu(x))),
    "silu": _recomputed(jax.nn.silu),
}


class Adapter(nnx.Module):
    """LoRA: a low-rank addition to a frozen kernel, zero at first."""

    def __init__(self, d_in: int, d_out: int, rank: int, scale: float, *, rngs: nnx.Rngs) -> None:
        self.down = normal(rngs, initial_std(d_in), d_in, rank, role=Role.ADAPTER, axes=("in", "rank"))
        self.up = normal(rngs, 0, rank, d_out, role=Role.ADAPTER, axes=("rank", "out"))
        self.scale = scale

    def __call__(self, x: Array) -> Array:
        down = self.down[...]
        if len(x) > few_rows.FEW_ROWS and kernels.platform() == "cpu":
            # The gradient is then [rank, in], which is two to four times faster than [in, rank].
            low = jnp.einsum("...i,ri->...r", x, lax.optimization_barrier(down.T))
        else:
            low = x @ down
        return checkpoint_name(low * self.scale, PROJECTION) @ self.up[...]

    def added_to(self, kernel: Array) -> Array:
        return kernel + (self.scale * self.down[...] @ self.up[...]).reshape(kernel.shape)


class Linear(nnx.Module):
    """x @ kernel + bias, computed in the kernel's dtype."""

    def __init__(self, d_in: int, d_out: int, *, std: float, bias: bool = True, rngs: nnx.Rngs) -> None:
        self.kernel = normal(rngs, std, d_in, d_out, role=Role.MATRIX, axes=("in", "out"))
        self.bias = normal(rngs, 0, d_out, role=Role.VECTOR, axes=("out",)) if bias else None
        self.adapter: Adapter | None = nnx.data(None)

    def __call__(self, x: Array) -> Array:
        kernel = self.kernel.get_value()
        if isinstance(kernel, Stacked):  # read outside `run_stack`
            kernel = kernel.sliced()
        # With more than two axes, a CPU takes up to twice as long over the kernel's gradient.
        rows = x.reshape(-1, x.shape[-1]).astype(kernel.dtype)
        y = _product(rows, kernel)
        if self.adapter is not None:
            y += self.adapter(rows)
        if self.bias is not None:
            y = (y + self.bias[...]).astype(y.dtype)  # in float32, as its gradient's sum must be
        return checkpoint_name(y, PROJECTION).reshape(*x.shape[:-1], y.shape[1])


def _product(rows: Array, kernel: Array | shards.Shard) -> Array:
    if isinstance(getattr(kernel, "part", kernel), quantized.Quantized):
        return _quantized_product(rows, kernel)
    if isinstance(kernel, shards.Shard):
        return shards.product(rows, kernel)
    if bfloat16_cpu.applies_to(kernel):
        return bfloat16_cpu.product(rows, kernel)
    return few_rows.product(rows, kernel)


@jax.checkpoint  # or the backward pass would keep every kernel at its full width
def _quantized_product(rows: Array, kernel: Any) -> Array:
    return quantized.product(rows, shards.gathered(kernel))


class Embed(nnx.Module):
    """A table. `index` names what its rows stand for."""

    def __init__(
        self, rows: int, width: int, *, std: float, index: str = "vocab", role: Role = Role.EMBEDDING, rngs: nnx.Rngs
    ) -> None:
        self.embedding = normal(rngs, std, rows, width, role=role, axes=(index, "width"))

    def __call__(self, ids: Array) -> Array:
        """int [...] -> float32 [..., width]."""
        return self.embedding[ids].astype(jnp.float32)


class Norm(nnx.Module):
    """LayerNorm, or RMSNorm (no centring and no bias) if `rms`. It scales by `offset + scale`."""

    def __init__(self, width: int, *, eps: float = 1e-5, rms: bool = False, offset: float = 0.0) -> None:
        self.scale = weight(jnp.ones(width) - offset, Role.VECTOR, ("width",))
        self.bias = None if rms else weight(jnp.zeros(width), Role.VECTOR, ("width",))
        self.eps, self.offset = eps, offset

    def __call__(self, x: Array) -> Array:
        with jax.named_scope("norm"):
            return _recomputed(Norm._normalised)(self, x)

    def _normalised(self, x: Array) -> Array:
        if self.bias is not None:
            x = x - x.mean(-1, keepdims=True)
        scale = self.scale[...] + self.offset if self.offset else self.scale[...]
        x = x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.eps) * scale
        return x if self.bias is None else x + self.bias[...]


class MLP(nnx.Module):
    """Up, activation, dropout, down. If `gated`, a second projection's activation gates `up`."""

    def __init__(
        self,
        width: int,
        inner: int,
        activation: str,
        *,
        std: float,
        down_std: float | None = None,
        bias: bool = True,
        gated: bool = False,
        dropout: float = 0.0,
        rngs: nnx.Rngs,
    ) -> None:
        self.up = Linear(width, inner, std=std, bias=bias, rngs=rngs)
        self.gate = Linear(width, inner, std=std, bias=bias, rngs=rngs) if gated else None
        down_std = std if down_std is None else down_std
        self.down = Linear(inner, width, std=down_std, bias=bias, rngs=rngs)
        self.activation = activation
        self.dropout = dropout

    def __call__(self, x: Array, key: Array | None = None) -> Array:
        activate = ACTIVATIONS[self.activation]
        with jax.named_scope("mlp"):
            if self.gate is None:
                inner = activate(self.up(x))
            else:  # the backward pass keeps only the two projections
                gated = jax.checkpoint(lambda gate, up: activate(gate) * up)
                inner = gated(self.gate(x), self.up(x))
            return self.down(ops.dropout(inner, self.dropout, key))
