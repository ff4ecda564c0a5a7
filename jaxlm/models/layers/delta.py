"""The gated delta rule as a mixer, as in Gated DeltaNet and Qwen3-Next but without their convolution."""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxlm import ops
from jaxlm.models.layers.attention import join_heads, split_heads
from jaxlm.models.layers.basic import Linear, Norm
from jaxlm.models.layers.mixer import Context
from jaxlm.models.layers.roles import Role, weight
from jaxlm.ops import kernels

EPS = 1e-6
SPANS = (1000.0, 10.0)  # tokens over which the first and the last head's memories fade at first


class GatedDelta(nnx.Module):
    """Its state is each head's memory, float32 [batch, heads, key_dim, value_dim]."""

    def __init__(self, width: int, heads: int, key_dim: int, value_dim: int, *, std: float, rngs: nnx.Rngs) -> None:
        def projection(d_out: int) -> Linear:
            return Linear(width, d_out, std=std, bias=False, rngs=rngs)

        self.query = projection(heads * key_dim)
        self.key = projection(heads * key_dim)
        self.value = projection(heads * value_dim)
        self.gate = projection(heads * value_dim)
        self.strength = projection(heads)
        self.fade = projection(heads)
        self.fade_bias = weight(-jnp.linspace(math.log(SPANS[0]), math.log(SPANS[1]), heads), Role.VECTOR, ("heads",))
        self.fade_log_scale = weight(jnp.zeros(heads), Role.VECTOR, ("heads",))
        self.norm = Norm(value_dim, eps=EPS, rms=True)
        self.out = Linear(heads * value_dim, width, std=std, bias=False, rngs=rngs)
        self.heads, self.key_dim, self.value_dim = heads, key_dim, value_dim

    def initial_state(self, batch: int, length: int = 0) -> Array:
        return jnp.zeros((batch, self.heads, self.key_dim, self.value_dim))

    def __call__(self, x: Array, state: Array | None, context: Context) -> tuple[Array, Array]:
        def activated(layer: Linear) -> Array:
            return split_heads(jax.nn.silu(layer(x).astype(jnp.float32)), self.heads)

        def unless_padding(by_head: Array) -> Array:
            """[batch, time, heads] -> [batch, heads, time]."""
            return jnp.where(context.real[..., None], by_head, 0).swapaxes(1, 2)

        with jax.named_scope("delta"):
            queries = _unit(activated(self.query)) * self.key_dim**-0.5
            keys = _unit(activated(self.key))
            fading = jnp.exp(self.fade_log_scale[...]) * jax.nn.softplus(self.fade(x) + self.fade_bias[...])
            strength = jax.nn.sigmoid(self.strength(x).astype(jnp.float32))
            # A CPU has no fast batched product of bfloat16.
            dtype = jnp.float32 if kernels.platform() == "cpu" else self.value.kernel.dtype
            recalled, state = ops.gated_delta_rule(
                queries.astype(dtype),
                keys.astype(dtype),
                activated(self.value).astype(dtype),
                unless_padding(-fading),
                unless_padding(strength),
                state,
                reset=context.real & (context.positions == 0),
            )
            gated = self.norm(recalled.astype(jnp.float32)) * activated(self.gate)
            return self.out(join_heads(gated)), state


def _unit(x: Array) -> Array:
    return x * lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + EPS)
