"""Where arrays live. One device is a mesh of one: there is no other code path."""

import collections
import re
import shutil
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxlm.console import log
from jaxlm.errors import require
from jaxlm.training.options import ParallelConfig

# For every family: the axes of a weight to try splitting over "fsdp", in order. The first that divides evenly is
# taken. Optimiser state follows the weight that it belongs to. The first matching rule applies.
SHARDING_RULES = (
    (r"\.embedding|\.sinusoids|\.taps", (1, 0)),  # by width, since vocabularies are often of odd sizes
    (r"", (0, 1)),
)


class Mesh:
    """All devices share each batch by rows. Groups of `fsdp` devices also share the weights."""

    def __init__(self, config: ParallelConfig) -> None:
        self.size = jax.device_count()
        self._shards = self.size if config.fsdp is True else max(int(config.fsdp), 1)
        require(self.size % self._shards == 0, f"parallel.fsdp={config.fsdp} must divide the {self.size} devices.")
        self._mesh = jax.make_mesh((self.size // self._shards, self._shards), ("data", "fsdp"), (AxisType.Auto,) * 2)
        self.replicated = NamedSharding(self._mesh, PartitionSpec())
        self.is_local = jax.process_count() == 1

    def sharding(self, name: str, shape: tuple[int, ...]) -> NamedSharding:
        axes = next(axes for pattern, axes in SHARDING_RULES if re.search(pattern, name))
        axis = next((axis for axis in axes if axis < len(shape) and shape[axis] % self._shards == 0), None)
        if axis is None or self._shards == 1:
            return self.replicated
        return NamedSharding(self._mesh, PartitionSpec(*[None] * axis, "fsdp"))

    def shardings(self, tree: Any) -> Any:
        """For a tree of weights or optimiser state, whose paths hold the weights' names."""
        return jax.tree.map_with_path(lambda path, x: self.sharding(jax.tree_util.keystr(path), x.shape), tree)

    def place_weight(self, name: str, value: np.ndarray) -> jax.Array:
        return _from_host(value, self.sharding(name, value.shape))

    def place_batch(self, batch: Any) -> Any:
        """Splits [..., rows, time] by rows, adding empty ones if the devices do not divide them."""

        def place(x: np.ndarray) -> jax.Array:
            if spare := -x.shape[-2] % self.size:
                x = np.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, spare), (0, 0)])
            return _from_host(x, NamedSharding(self._mesh, PartitionSpec(*[None] * (x.ndim - 2), ("data", "fsdp"))))

        return jax.tree.map(place, batch)

    def describe(self) -> str:
        hosts = f" on {jax.process_count()} hosts" if jax.process_count() > 1 else ""
        shards = f", weights sharded over {self._shards}" if self._shards > 1 else ""
        return f"{self.size} x {jax.devices()[0].device_kind}{hosts}{shards}"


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


def bytes_per_device(tree: Any) -> int:
    """What the arrays take on this host's fullest device."""
    used: collections.Counter[Any] = collections.Counter()
    for array in jax.tree.leaves(tree):
        used.update({shard.device: shard.data.nbytes for shard in array.addressable_shards})
    return max(used.values())


def compute_dtype(precision: str) -> str:
    if precision != "auto":
        return "float32" if precision == "float32" else "bfloat16"
    device = jax.devices()[0]
    capability = str(getattr(device, "compute_capability", "8"))  # NVIDIA has bfloat16 from 8.0 on
    return "float32" if device.platform == "cpu" or re.match(r"[1-7]\.", capability) else "bfloat16"


def warn_of_idle_gpu() -> None:
    if jax.default_backend() == "cpu" and (Path("/dev/nvidia0").exists() or shutil.which("nvidia-smi")):
        log.warning("This machine seems to have an NVIDIA GPU, but JAX is using the CPU. Install jaxlm's `gpu` extra.")
