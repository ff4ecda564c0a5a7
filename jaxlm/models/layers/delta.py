"""The gated delta rule as a mixer: plain, and with Qwen3.5's convolution."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxlm import ops
from jaxlm.models.layers.attention import join_heads, split_heads
from jaxlm.models.layers.basic import Linear, Norm
from jaxlm.models.layers.mixer import Context
from jaxlm.models.layers.recurrent import CausalConv
from jaxlm.models.layers.roles import Role, weight
from jaxlm.ops import kernels

EPS = 1e-6
SPANS = (1000.0, 10.0)  # tokens over which the first and the last head's memories fade at first


class _Memory(nnx.Module):
    """All but the queries, keys and values. It is float32 [batch, heads, key_dim, value_dim]."""

    def __init__(
        self, width: int, heads: int, key_dim: int, value_dim: int, std: float, eps: float, rngs: nnx.Rngs
    ) -> None:
        self.gate = Linear(width, heads * value_dim, std=std, bias=False, rngs=rngs)
        self.strength = Linear(width, heads, std=std, bias=False, rngs=rngs)
        self.fade = Linear(width, heads, std=std, bias=False, rngs=rngs)
        log_spans = jnp.linspace(math.log(SPANS[0]), math.log(SPANS[1]), heads)
        self.fade_bias = weight(-log_spans, Role.VECTOR, ("heads",))
        self.fade_log_scale = weight(jnp.zeros(heads), Role.VECTOR, ("heads",))
        self.norm = Norm(value_dim, eps=eps, rms=True)
        self.out = Linear(heads * value_dim, width, std=std, bias=False, rngs=rngs)
        self.heads, self.key_dim, self.value_dim = heads, key_dim, value_dim

    def initial_state(self, batch: int, length: int = 0) -> Any:
        return jnp.zeros((batch, self.heads, self.key_dim, self.value_dim))

    def recall(self, x: Array, projected: list[Array], memory: Array | None, context: Context) -> tuple[Array, Array]:
        """`projected` has queries, keys and values, [batch, time, ...]. Heads may share keys."""

        def activated(y: Array, head_dim: int) -> Array:
            y = split_heads(jax.nn.silu(y.astype(jnp.float32)), y.shape[-1] // head_dim)
            return y.repeat(self.heads // y.shape[1], 1)

        queries, keys, values = projected
        queries = unit(activated(queries, self.key_dim)) * self.key_dim**-0.5
        keys = unit(activated(keys, self.key_dim))
        operands = [queries, keys, activated(values, self.value_dim)]
        fading = jax.nn.softplus(self.fade(x) + self.fade_bias[...])
        fading *= jnp.exp(self.fade_log_scale[...])
        strength = jax.nn.sigmoid(self.strength(x).astype(jnp.float32))
        dtype = self.out.kernel.dtype
        recalled, memory = delta_rule(operands, fading, strength, memory, context, dtype)
        gated = self.norm(recalled.astype(jnp.float32)) * activated(self.gate(x), self.value_dim)
        return self.out(join_heads(gated)), memory


class GatedDelta(_Memory):
    """As in Gated DeltaNet, but with no convolution. Its state is each head's memory."""

    def __init__(self, width: int, heads: int, key_dim: int, value_dim: int, *, std: float, rngs: nnx.Rngs) -> None:
        self.query = Linear(width, heads * key_dim, std=std, bias=False, rngs=rngs)
        self.key = Linear(width, heads * key_dim, std=std, bias=False, rngs=rngs)
        self.value = Linear(width, heads * value_dim, std=std, bias=False, rngs=rngs)
        super().__init__(width, heads, key_dim, value_dim, std, EPS, rngs)

    def __call__(self, x: Array, state: Array | None, context: Context) -> tuple[Array, Array]:
        with jax.named_scope("delta"):
            return self.recall(x, [self.query(x), self.key(x), self.value(x)], state, context)


class ConvolvedDelta(_Memory):
    """Queries, keys and values pass a short convolution. Its state is that one's, and the memory."""

    def __init__(
        self,
        width: int,
        heads: int,
        key_dim: int,
        value_dim: int,
        *,
        key_heads: int,
        taps: int,
        std: float,
        eps: float = EPS,
        rngs: nnx.Rngs,
    ) -> None:
        self.key_width = key_heads * key_dim
        channels = 2 * self.key_width + heads * value_dim
        self.qkv = Linear(width, channels, std=std, bias=False, rngs=rngs)
        self.conv = CausalConv(channels, taps, bias=False, rngs=rngs)
        super().__init__(width, heads, key_dim, value_dim, std, eps, rngs)

    def initial_state(self, batch: int, length: int = 0) -> Any:
        return self.conv.initial_state(batch), super().initial_state(batch)

    def __call__(self, x: Array, state: Any, context: Context) -> tuple[Array, Any]:
        history, memory = (None, None) if state is None else state
        with jax.named_scope("delta"):
            mixed, history = self.conv(self.qkv(x).astype(jnp.float32), history, context)
            projected = jnp.split(mixed, [self.key_width, 2 * self.key_width], -1)
            y, memory = self.recall(x, projected, memory, context)
            return y, (history, memory)


def delta_rule(
    operands: list[Array], fading: Array, strength: Array, memory: Array | None, context: Context, dtype: Any
) -> tuple[Array, Array]:
    """`operands` are queries, keys and values, by head. The gates are [batch, time, heads]."""
    if kernels.platform() == "cpu":  # it has no fast batched product of bfloat16
        dtype = jnp.float32
    queries, keys, values = (x.astype(dtype) for x in operands)
    real, reset = context.real[..., None], context.starts
    log_decay, strength = (jnp.where(real, x, 0).swapaxes(1, 2) for x in (-fading, strength))
    return ops.gated_delta_rule(queries, keys, values, log_decay, strength, memory, reset=reset)


def unit(x: Array) -> Array:
    return x * lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + EPS)
