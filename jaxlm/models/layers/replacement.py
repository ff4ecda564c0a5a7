"""Recurrent mixers that can start from an attention layer's weights, and take its place.

Both average attention's own values, with no activation between, so its output projection still suits.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxlm import ops
from jaxlm.models.layers.attention import join_heads, split_heads
from jaxlm.models.layers.basic import Linear
from jaxlm.models.layers.delta import delta_rule, unit
from jaxlm.models.layers.mixer import Context
from jaxlm.models.layers.recurrent import CausalConv
from jaxlm.models.layers.roles import Role, initial_std, weight

TAPS = 4  # of the values' convolution, which stands in for heads that look a few tokens back


class Replacement(nnx.Module):
    """Values, a short convolution, a recurrence, a gate and a projection. The state is (history, memory)."""

    memory_shape: tuple[int, ...]  # of one row

    def __init__(self, width: int, heads: int, head_dim: int, *, rngs: nnx.Rngs) -> None:
        inner = heads * head_dim
        self.heads, self.head_dim = heads, head_dim
        self.value = Linear(width, inner, std=initial_std(width), rngs=rngs)
        self.conv = CausalConv(inner, TAPS, bias=False, rngs=rngs)
        self.conv.taps[...] = jnp.zeros((TAPS, inner)).at[0].set(1)
        self.out_gate = Linear(width, inner, std=0, rngs=rngs)
        self.out = Linear(inner, width, std=initial_std(inner), rngs=rngs)

    def initial_state(self, batch: int, length: int = 0) -> tuple[Array, Array]:
        return self.conv.initial_state(batch), jnp.zeros((batch, *self.memory_shape))

    def __call__(self, x: Array, state: Any, context: Context) -> tuple[Array, Any]:
        history, memory = (None, None) if state is None else state
        with jax.named_scope("recurrence"):
            values, history = self.conv(self.value(x).astype(jnp.float32), history, context)
            mixed, memory = self.mix(x, values, memory, context)
            return self.out(mixed * jax.nn.sigmoid(self.out_gate(x))), (history, memory)

    def mix(self, x: Array, values: Array, memory: Array | None, context: Context) -> tuple[Array, Array]:
        """Values [batch, time, inner] -> their averages and the last memory."""
        raise NotImplementedError


class GRUReplacement(Replacement):
    """minGRU with the values as its candidate: h[t] = (1 - z) h[t-1] + z v[t]."""

    def __init__(self, width: int, heads: int, head_dim: int, *, rngs: nnx.Rngs) -> None:
        super().__init__(width, heads, head_dim, rngs=rngs)
        self.gate = _gate(width, jnp.linspace(-4, 1, heads).repeat(head_dim), rngs)
        self.memory_shape = (heads * head_dim,)

    def mix(self, x: Array, values: Array, memory: Array | None, context: Context) -> tuple[Array, Array]:
        z = jnp.where(context.real[..., None], jax.nn.sigmoid(self.gate(x).astype(jnp.float32)), 0)
        h = ops.linear_scan(1 - z, z * values, memory, reset=context.starts)
        return h, h[:, -1]


class DeltaReplacement(Replacement):
    """The gated delta rule, with attention's queries and keys.

    Both are pulled towards one learnt direction. If they were all equal, this would be a running average, so it
    starts half way between that and an associative memory.
    """

    def __init__(self, width: int, heads: int, head_dim: int, *, rngs: nnx.Rngs) -> None:
        super().__init__(width, heads, head_dim, rngs=rngs)
        self.query = Linear(width, heads * head_dim, std=initial_std(width), rngs=rngs)
        self.key = Linear(width, heads * head_dim, std=initial_std(width), rngs=rngs)
        self.pull = weight(jnp.full(heads * head_dim, head_dim**-0.5), Role.VECTOR, ("out",))
        self.fade = _gate(width, jnp.linspace(-6, -2, heads), rngs)
        self.strength = _gate(width, jnp.full(heads, -1.0), rngs)
        self.memory_shape = heads, head_dim, head_dim

    def mix(self, x: Array, values: Array, memory: Array | None, context: Context) -> tuple[Array, Array]:
        pull = self.pull[...].reshape(self.heads, 1, self.head_dim)

        def direction(layer: Linear) -> Array:
            return unit(unit(split_heads(layer(x).astype(jnp.float32), self.heads)) + pull)

        operands = [direction(self.query), direction(self.key), split_heads(values, self.heads)]
        fading = jax.nn.softplus(self.fade(x).astype(jnp.float32))
        strength = jax.nn.sigmoid(self.strength(x).astype(jnp.float32))
        dtype = self.out.kernel.dtype
        recalled, memory = delta_rule(operands, fading, strength, memory, context, dtype)
        return join_heads(recalled), memory


REPLACEMENTS: dict[str, type[Replacement]] = {"mingru": GRUReplacement, "delta": DeltaReplacement}


def _gate(width: int, logits: Array, rngs: nnx.Rngs) -> Linear:
    """It gives these logits at first, whatever the token."""
    layer = Linear(width, len(logits), std=0, rngs=rngs)
    layer.bias = weight(logits, Role.VECTOR, ("out",))
    return layer
