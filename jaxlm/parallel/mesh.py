"""Where arrays live, and how hosts keep in step. One device is a mesh of one: there is no other code path."""

import collections
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxlm.errors import require
from jaxlm.models.layers.roles import Axes, Kind, guessed_kind
from jaxlm.parallel.idle_gpu import warn_of_idle_gpu as warn_of_idle_gpu
from jaxlm.training.options import ParallelConfig

DATA, FSDP = "data", "fsdp"
ROWS = (DATA, FSDP)  # a batch's rows are split over all devices
# For every family: a weight is split over FSDP along the first of these axes that it has and that divides evenly, or
# else along any other that does. Vocabularies are often of odd sizes. Optimiser state follows its weight.
SHARDING_RULES = ("in", "width", "out")


class Mesh:
    """All devices share each batch by rows. Groups of `fsdp` devices also share the weights."""

    def __init__(self, config: ParallelConfig, devices: Sequence[Any] | None = None) -> None:
        # In this order a group, whose traffic is the heavier, stays within one host or slice if it fits there.
        ordered = sorted(devices or jax.devices(), key=lambda x: (getattr(x, "slice_index", 0), x.process_index, x.id))
        self.size = len(ordered)
        self._shards = self.size if config.fsdp is True else max(int(config.fsdp), 1)
        require(self.size % self._shards == 0, f"parallel.fsdp={config.fsdp} must divide the {self.size} devices.")
        self.device = ordered[0]  # they are all alike
        self.grid = jax.sharding.Mesh(np.reshape(ordered, (-1, self._shards)), ROWS, (AxisType.Auto,) * 2)
        self.replicated = NamedSharding(self.grid, PartitionSpec())
        self.is_local = jax.process_count() == 1

    @property
    def platform(self) -> str:
        return self.device.platform

    @property
    def splits_weights(self) -> bool:
        return self._shards > 1

    def split_axis(self, shape: tuple[int, ...], axes: Axes) -> int | None:
        """The axis along which a weight is split, if it is."""
        if not self.splits_weights:
            return None
        preferred = [axes.index(name) for name in SHARDING_RULES if name in axes]
        return next((axis for axis in [*preferred, *range(len(shape))] if shape[axis] % self._shards == 0), None)

    @staticmethod
    def spec(split_axis: int | None) -> PartitionSpec:
        return PartitionSpec() if split_axis is None else PartitionSpec(*[None] * split_axis, FSDP)

    def sharding(self, name: str, shape: tuple[int, ...], axes: Axes | None = None) -> NamedSharding:
        if axes is None or len(axes) != len(shape):  # Adafactor's state has fewer axes than its weight
            axes = guessed_kind(name, len(shape)).axes
        return NamedSharding(self.grid, self.spec(self.split_axis(shape, axes)))

    def shardings(self, tree: Any, kinds: Mapping[str, Kind] | None = None) -> Any:
        """For a tree of weights or optimiser state, whose last keys are the weights' names."""

        def of_leaf(path: tuple, x: Any) -> NamedSharding:
            name = jax.tree_util.keystr(path[-1:], simple=True)
            return self.sharding(name, x.shape, kinds[name].axes if kinds and name in kinds else None)

        return jax.tree.map_with_path(of_leaf, tree)

    def by_rows(self, shape: tuple[int, ...], axis: int) -> NamedSharding:
        """Rows that the devices do not divide go to them all, and each takes what is its own."""
        if shape[axis] % self.size:
            return self.replicated
        return NamedSharding(self.grid, PartitionSpec(*[None] * axis, ROWS))

    def place_weight(self, name: str, value: np.ndarray, axes: Axes | None = None) -> jax.Array:
        return _from_host(value, self.sharding(name, value.shape, axes))

    def place_batch(self, batch: Any) -> Any:
        """Places [..., rows, time]. A plain [rows, time] first gains empty rows, if the devices do not divide them."""

        def place(x: np.ndarray) -> jax.Array:
            if x.ndim == 2:
                x = np.pad(x, [(0, -len(x) % self.size), (0, 0)])
            return _from_host(x, self.by_rows(x.shape, x.ndim - 2))

        return jax.tree.map(place, batch)

    def abstract_batch(self, batch: Any) -> Any:
        """The shapes that `place_batch` gives for [micro-batches, rows, time]."""
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self.by_rows(x.shape, 1)), batch)

    def describe(self) -> str:
        hosts = len({device.process_index for device in self.grid.devices.flat})
        text = f"{self.size} x {self.device.device_kind}"
        if hosts > 1:
            text += f" on {hosts} hosts"
        if self.splits_weights:
            text += f", weights sharded over {self._shards}"
        return text


def _from_host(value: np.ndarray, sharding: NamedSharding) -> jax.Array:
    """Every host has the whole value, and gives its own devices their parts."""
    return jax.make_array_from_callback(value.shape, sharding, lambda index: value[index])


def is_primary() -> bool:
    """Whether this is the host that logs and writes."""
    return jax.process_index() == 0


def gather(tree: Any) -> Any:
    """Arrays that this host can read whole. All hosts must call it."""
    return tree if jax.process_count() == 1 else multihost_utils.process_allgather(tree, tiled=True)


def highest(value: int) -> int:
    """The largest of the hosts' values. All hosts must call it, and none returns until all have."""
    return value if jax.process_count() == 1 else int(multihost_utils.process_allgather(np.int32(value)).max())


def lowest(value: int) -> int:
    return -highest(-value)


def barrier() -> None:
    """Returns once every host has come this far."""
    highest(0)


class LateHighest:
    """As `highest`, for a call in every step. Several hosts get the answer to the call before, so that none waits."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._largest = jax.jit(lambda values: values.max(0), out_shardings=mesh.replicated)
        self._running: jax.Array | None = None

    def __call__(self, *values: int) -> list[int]:
        if self._mesh.is_local:
            return list(values)
        earlier = self._running
        by_device = np.tile(np.array(values, np.int32), (self._mesh.size, 1))  # a host gives only its own devices' rows
        self._running = self._largest(self._mesh.place_batch(by_device))
        return [0] * len(values) if earlier is None else np.asarray(earlier).tolist()


def bytes_per_device(tree: Any) -> int:
    """What the arrays take on this host's fullest device."""
    used: collections.Counter[Any] = collections.Counter()
    for array in jax.tree.leaves(tree):
        used.update({shard.device: shard.data.nbytes for shard in array.addressable_shards})
    return max(used.values())


def compute_dtype(precision: str, device: Any = None) -> str:
    if precision != "auto":
        return "float32" if precision == "float32" else "bfloat16"
    device = device or jax.devices()[0]
    capability = str(getattr(device, "compute_capability", "8"))  # NVIDIA has bfloat16 from 8.0 on
    return "float32" if device.platform == "cpu" or re.match(r"[1-7]\.", capability) else "bfloat16"
