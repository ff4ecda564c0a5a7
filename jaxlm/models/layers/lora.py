"""LoRA beyond `Linear`: chosen tokens' rows of a frozen table, and Flax's own layers."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxlm.models.layers.basic import Embed, Linear
from jaxlm.models.layers.roles import Role, weight
from jaxlm.ops.head import Rows

PROJECTIONS = (Linear, nnx.Linear, nnx.LinearGeneral, nnx.Einsum)
# A row starts from nothing, so it has further to go than an adapter. Under Adam this factor
# multiplies its rate. Checkpoints hold the rows before it is applied.
ROW_SCALE = 8.0


class RowAdapter(nnx.Module):
    """An addition to the rows of a few tokens, zero at first."""

    def __init__(self, ids: tuple[int, ...], width: int) -> None:
        self.ids = ids
        self.rows = weight(jnp.zeros((len(ids), width)), Role.ADAPTER, ("row", "width"))

    def __call__(self, ids: Array) -> Array:
        """int [...] -> float32 [..., width]."""
        own, change = self.as_rows()
        chosen = (ids[..., None] == own).astype(change.dtype)
        return jnp.matmul(chosen, change, preferred_element_type=jnp.float32)

    def as_rows(self) -> Rows:
        return Rows(jnp.array(self.ids), ROW_SCALE * self.rows[...])

    def added_to(self, table: Array) -> Array:
        ids, change = self.as_rows()
        return table.at[ids].add(change.astype(table.dtype))


def attach(layer: Any, adapter: nnx.Module) -> None:
    """Makes a projection or an embedding apply an adapter. Its own weights keep their names."""
    layer.adapter = nnx.data(adapter)
    if not isinstance(layer, Linear):
        cls: Any = type(layer)
        layer.__class__ = _adapted(cls)


def without_adapters(model: Any) -> Any:
    """A copy that shares the frozen weights."""
    plain = nnx.clone(model)
    layers: list[Any] = [layer for _, layer in nnx.iter_modules(plain)]
    for layer in layers:
        if getattr(layer, "adapter", None) is not None:
            layer.adapter = None
            if not isinstance(layer, Linear):
                layer.__class__ = type(layer).__base__
    plain.head_adapter = None
    return plain


def matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """The squarest matrix that a kernel folds into. [in, heads, width] is [in, heads x width]."""
    folds = [(int(np.prod(shape[:i])), int(np.prod(shape[i:]))) for i in range(1, len(shape))]
    return min(folds, key=sum)


@functools.cache
def _adapted(cls: Any) -> type:
    def call(self: Any, x: Array, *args: Any, **options: Any) -> Array:
        if cls in (Embed, nnx.Embed, nnx.Linear):
            y = cls.__call__(self, x, *args, **options)
            return y + self.adapter(x).astype(y.dtype)
        # Nothing is known of how another class uses its weight, so it gets the merged one.
        merged = nnx.clone(self)
        name = "embedding" if isinstance(self.adapter, RowAdapter) else "kernel"
        setattr(merged, name, nnx.Param(self.adapter.added_to(getattr(self, name)[...])))
        return cls.__call__(merged, x, *args, **options)

    return type(cls.__name__, (cls,), {"__call__": call})
