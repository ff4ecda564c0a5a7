"""Weights that are split over devices, and gathered where they are read. It is all for use inside `jax.shard_map`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Shard:
    """This device's part of a weight. It stands in for the whole, which `shard[...]` gathers."""

    part: Array
    axis: int = dataclasses.field(metadata={"static": True})
    mesh_axis: str = dataclasses.field(metadata={"static": True})
    dtype: Any = dataclasses.field(metadata={"static": True})  # that the whole is to have

    @property
    def shape(self) -> tuple[int, ...]:
        shape = list(self.part.shape)
        shape[self.axis] *= lax.axis_size(self.mesh_axis)
        return tuple(shape)

    def astype(self, dtype: Any) -> "Shard":
        return dataclasses.replace(self, dtype=jnp.dtype(dtype))

    def __getitem__(self, index: Any) -> Array:
        whole = _gather(self)
        return whole if index is ... else whole[index]

    def __jax_array__(self) -> Array:
        return self[...]

    def __getattr__(self, name: str) -> Any:
        """A user's layer may treat a weight as an array without indexing it."""
        if name.startswith("_") or name == "aval" or not hasattr(Array, name):
            raise AttributeError(name)
        return getattr(self[...], name)


def _on_whole(operator: str) -> Callable[..., Array]:
    return lambda shard, *others: getattr(shard[...], operator)(*others)


for _name in "add radd sub rsub mul rmul truediv rtruediv matmul rmatmul pow neg abs".split():  # noqa: SIM905
    setattr(Shard, f"__{_name}__", _on_whole(f"__{_name}__"))


def gathered(tree: Any) -> Any:
    """With every `Shard` in it made whole. Do this before a loop that reads the same weights in each round."""
    return jax.tree.map(lambda x: x[...] if _is_shard(x) else x, tree, is_leaf=_is_shard)


def scattered(grad: Array, axis: int, mesh_axis: str) -> Array:
    """This device's part of the sum of the devices' whole gradients, taken in float32."""
    return lax.psum_scatter(grad.astype(jnp.float32), mesh_axis, scatter_dimension=axis, tiled=True)


@jax.custom_gradient
def product(rows: Array, kernel: Shard) -> tuple[Array, Callable]:
    """`rows @ kernel[...]`, whose backward pass gathers the kernel anew instead of keeping it whole."""

    def backward(grad: Array) -> tuple[Array, Shard]:
        # The barrier keeps the gather from running early. Transposed, it cannot be merged with the forward pass's.
        grad, part = lax.optimization_barrier((grad, kernel.part))
        transposed = dataclasses.replace(kernel, part=part.T, axis=1 - kernel.axis)
        kernel_grad = _part_of(rows.T @ grad, kernel)
        return grad @ transposed[...], kernel_grad

    return rows @ kernel[...], backward


@jax.custom_gradient
def _gather(shard: Shard) -> tuple[Array, Callable]:
    """The weight travels in the dtype that it is used in."""
    whole = lax.all_gather(shard.part.astype(shard.dtype), shard.mesh_axis, axis=shard.axis, tiled=True)
    return whole, lambda grad: (_part_of(grad, shard),)


def _part_of(grad: Array, shard: Shard) -> Shard:
    return dataclasses.replace(shard, part=scattered(grad, shard.axis, shard.mesh_axis))


def _is_shard(x: Any) -> bool:
    return isinstance(x, Shard)
