"""A residual block around any mixer."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxlm import ops
from jaxlm.models.layers.attention import Attention
from jaxlm.models.layers.basic import MLP, Norm
from jaxlm.models.layers.mixer import Context, Mixer, keys_from


class Block(nnx.Module):
    """A mixer, cross-attention (if given) and an MLP, each added to the residual stream.

    Args:
        norm: makes each part's norm. With `norm_first` it precedes the part, else follows the sum.
        dropout: on each part's output. Without `drop_mixer`, the mixer's is left whole.
        layerdrop: the chance that training skips the whole block, for all of a micro-batch.
        name: what the mixer's weights are stored under. Its norm's are under NAME_norm.
    """

    def __init__(
        self,
        mixer: Mixer,
        mlp: MLP,
        norm: Callable[[], Norm],
        *,
        cross: Attention | None = None,
        norm_first: bool = True,
        dropout: float = 0.0,
        drop_mixer: bool = True,
        layerdrop: float = 0.0,
        name: str = "mixer",
    ) -> None:
        setattr(self, name, mixer)
        setattr(self, f"{name}_norm", norm())
        self.cross = cross
        self.cross_norm = None if cross is None else norm()
        self.mlp = mlp
        self.mlp_norm = norm()
        self.mixer_name, self.norm_first = name, norm_first
        self.dropout, self.drop_mixer = dropout, drop_mixer
        self.layerdrop = layerdrop

    def initial_state(self, batch: int, length: int) -> Any:
        return getattr(self, self.mixer_name).initial_state(batch, length)

    def __call__(self, x: Array, state: Any, context: Context) -> tuple[Array, Any]:
        keys = keys_from(context.key)
        entered = x
        mixer = getattr(self, self.mixer_name)
        norm = getattr(self, f"{self.mixer_name}_norm")
        mixed, state = mixer(self._input(norm, x), state, context.with_key(next(keys)))
        x = self._sum(norm, x, mixed, next(keys) if self.drop_mixer else None)
        if self.cross is not None:
            read = self.cross.read(self._input(self.cross_norm, x), context.with_key(next(keys)))
            x = self._sum(self.cross_norm, x, read, next(keys))
        update = self.mlp(self._input(self.mlp_norm, x), next(keys))
        x = self._sum(self.mlp_norm, x, update, next(keys))
        if self.layerdrop and (key := next(keys)) is not None:
            x = jnp.where(jax.random.bernoulli(key, self.layerdrop), entered, x)
        return x, state

    def _input(self, norm: Any, x: Array) -> Array:
        return norm(x) if self.norm_first else x

    def _sum(self, norm: Any, x: Array, update: Array, key: Array | None) -> Array:
        x += ops.dropout(update, self.dropout, key)
        return x if self.norm_first else norm(x)
