"""Where arrays live. One device is a mesh of one: there is no other code path."""

import contextlib
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxlm.errors import require
from jaxlm.models.layers.roles import Axes, Kind, guessed_kind
from jaxlm.models.params import LAYER, PACKED
from jaxlm.ops.quantized import Quantized

DATA, FSDP = "data", "fsdp"
ROWS = (DATA, FSDP)  # a batch's rows are split over all devices
# A weight is split over FSDP along the first of these axes that it has and that divides evenly, or
# else along any other that does. Vocabularies often do not. Optimiser state follows its weight.
SHARDING_RULES = ("in", "width", "out")


class Mesh:
    """All devices share each batch by rows. Groups of `fsdp` devices also share the weights."""

    def __init__(self, fsdp: int | bool = 1, devices: Sequence[Any] | None = None) -> None:
        ordered = sorted(devices or jax.devices(), key=_nearness)
        self.size = len(ordered)
        self._shards = self.size if fsdp is True else max(int(fsdp), 1)
        divides = self.size % self._shards == 0
        require(divides, f"parallel.fsdp={fsdp} must divide the {self.size} devices.")
        self.device = ordered[0]  # they are all alike
        self.platform = self.device.platform
        self.splits_weights = self._shards > 1
        self.is_local = jax.process_count() == 1
        groups = np.reshape(ordered, (-1, self._shards))
        self.grid = jax.sharding.Mesh(groups, ROWS, (AxisType.Auto, AxisType.Auto))
        self.replicated = NamedSharding(self.grid, PartitionSpec())

    def split_axis(self, shape: tuple[int, ...], axes: Axes) -> int | None:
        """The axis along which a weight is split, if it is."""
        if not self.splits_weights:
            return None
        preferred = [axes.index(name) for name in SHARDING_RULES if name in axes]
        others = [axis for axis, name in enumerate(axes) if name not in (LAYER, PACKED)]
        return next((axis for axis in preferred + others if shape[axis] % self._shards == 0), None)

    def shardings(self, tree: Any, kinds: Mapping[str, Kind]) -> Any:
        """For a tree of weights or optimiser state, whose last keys are the weights' names."""

        def of_leaf(path: tuple, x: Any) -> Any:
            name = jax.tree_util.keystr(path[-1:], simple=True)
            kind = kinds.get(name)
            if kind is None or len(kind.axes) != x.ndim:  # such as Adafactor's means over an axis
                kind = guessed_kind(name, x.ndim)
            sharding = NamedSharding(self.grid, split_along(self.split_axis(x.shape, kind.axes)))
            return jax.tree.map(lambda _: sharding, x)

        return jax.tree.map_with_path(of_leaf, tree, is_leaf=lambda x: isinstance(x, Quantized))

    def by_rows(self, shape: tuple[int, ...], axis: int) -> NamedSharding:
        """Rows that the devices do not divide go to them all, and each takes what is its own."""
        if shape[axis] % self.size:
            return self.replicated
        return NamedSharding(self.grid, PartitionSpec(*[None] * axis, ROWS))

    def tracing(self) -> contextlib.AbstractContextManager:
        """Under it, operations take the form that they have on these devices, which may be absent."""
        return jax.sharding.use_abstract_mesh(self.grid.abstract_mesh)

    def place_batch(self, batch: Any) -> Any:
        """Places [..., rows, time]. A plain [rows, time] gains empty rows, up to a multiple."""

        def place(x: np.ndarray) -> jax.Array:
            if x.ndim == 2:
                x = np.pad(x, [(0, -len(x) % self.size), (0, 0)])
            return from_host(x, self.by_rows(x.shape, x.ndim - 2))

        return jax.tree.map(place, batch)

    def describe(self) -> str:
        hosts = len({device.process_index for device in self.grid.devices.flat})
        text = f"{self.size} x {self.device.device_kind}"
        if hosts > 1:
            text += f" on {hosts} hosts"
        if self.splits_weights:
            text += f", weights sharded over {self._shards}"
        return text


def split_along(axis: int | None) -> PartitionSpec:
    return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, FSDP)


def bytes_per_device(tree: Any) -> int:
    """What placed arrays, or their shapes, take on each device."""
    arrays = jax.tree.leaves(tree)
    return sum(x.dtype.itemsize * math.prod(x.sharding.shard_shape(x.shape)) for x in arrays)


def compute_dtype(precision: str, device: Any = None) -> str:
    if precision != "auto":
        return "float32" if precision == "float32" else "bfloat16"
    device = device or jax.devices()[0]
    capability = str(getattr(device, "compute_capability", "8"))  # NVIDIA has bfloat16 from 8.0 on
    return "float32" if device.platform == "cpu" or re.match(r"[1-7]\.", capability) else "bfloat16"


def _nearness(device: Any) -> tuple[int, int, int]:
    """In this order an FSDP group, whose traffic is heavy, stays in one host or slice if it fits."""
    return getattr(device, "slice_index", 0), device.process_index, device.id


def from_host(value: np.ndarray, sharding: NamedSharding) -> jax.Array:
    """Every host has the whole value, and gives its own devices their parts."""
    return jax.make_array_from_callback(value.shape, sharding, lambda index: value[index])
