"""How devices share a step: data parallelism and FSDP.

Each device runs the model on its own rows inside `jax.shard_map`, so the compiler cannot move an
activation. Only weights and gradients travel, by the collectives here and in `ops.shards`.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from jaxlm.data.batch import Batch
from jaxlm.models.base import State
from jaxlm.models.params import Blueprint, Params
from jaxlm.objectives.base import Sums
from jaxlm.ops import shards
from jaxlm.ops.dropout import for_share
from jaxlm.parallel.mesh import DATA, FSDP, ROWS, Mesh, split_along
from jaxlm.util.arithmetic import ceil_div

WHOLE = PartitionSpec()
Rows = tuple[Batch, State]  # a batch and its carried state, both [micro-batches, rows, ...]
Gradients = tuple[Params, Sums, State]  # with the metrics, and the state to carry on


class Division(NamedTuple):
    """A batch of [micro-batches, rows] over devices.

    Where the rows are too few for all devices, groups of devices take different micro-batches.
    """

    groups: int
    shares: int  # devices in a group, each with a share of the rows
    parts: int  # micro-batches that a group computes
    rows: int  # in a share

    @classmethod
    def of(cls, parts: int, rows: int, devices: int) -> Self:
        """The one that leaves a device the fewest rows. Of equals, the one with fewest groups."""
        ways = []
        for groups in range(1, devices + 1):
            shares, spare = divmod(devices, groups)
            if not spare:
                ways.append(cls(groups, shares, ceil_div(parts, groups), ceil_div(rows, shares)))
        return min(ways, key=lambda way: way.parts * way.rows)

    @property
    def slots(self) -> int:
        """The rows computed in a step, empty ones included."""
        return self.groups * self.parts * self.shares * self.rows

    def spread(self, x: Array) -> Array:
        """[micro-batches, rows, ...] -> [parts, devices * rows, ...], filled up with zeros."""
        parts, rows, *rest = x.shape
        spare = [(0, self.groups * self.parts - parts), (0, self.shares * self.rows - rows)]
        x = jnp.pad(x, spare + [(0, 0)] * len(rest))
        x = x.reshape(self.groups, self.parts, self.shares * self.rows, *rest).swapaxes(0, 1)
        return x.reshape(self.parts, self.groups * self.shares * self.rows, *rest)

    def collect(self, x: Array, like: Array) -> Array:
        """The inverse of `spread(like)`."""
        parts, rows, *rest = like.shape
        x = x.reshape(self.parts, self.groups, self.shares * self.rows, *rest).swapaxes(0, 1)
        return x.reshape(self.groups * self.parts, self.shares * self.rows, *rest)[:parts, :rows]


@dataclasses.dataclass(frozen=True)
class Sharing:
    """`gradients` and `sums` run a function on every device. The rest are for that function."""

    mesh: jax.sharding.Mesh
    splits: tuple[tuple[str, int], ...]  # each weight that is split over FSDP, and its axis
    gather_once: bool  # keep whole weights and gradients through all the micro-batches
    division: Division = Division(1, 1, 1, 1)  # noqa: RUF009 (it is immutable)

    @classmethod
    def of(cls, blueprint: Blueprint, mesh: Mesh, gather_once: bool = False) -> Self:
        splits = []
        for name, x in (blueprint.trainable_shapes | blueprint.frozen_shapes("float32")).items():
            if (axis := mesh.split_axis(x.shape, blueprint.kinds[name].axes)) is not None:
                splits.append((name, axis))
        return cls(mesh.grid, tuple(splits), gather_once)

    def gradients(
        self, on_device: Callable[..., Gradients], trainable: Params, frozen: Params, rows: Rows, key: Array
    ) -> Gradients:
        """`on_device` gets this `Sharing`, and its device's part of the other arguments."""
        batch, carried = rows
        division = Division.of(len(batch.inputs), batch.inputs.shape[1], self.mesh.size)
        function = functools.partial(on_device, dataclasses.replace(self, division=division))
        split, by_rows = self._specs(trainable), PartitionSpec(None, ROWS)
        inputs = split, self._specs(frozen), by_rows, WHOLE
        everywhere = on_each_device(function, self.mesh, inputs, (split, WHOLE, by_rows))
        grads, sums, state = everywhere(trainable, frozen, jax.tree.map(division.spread, rows), key)
        return grads, sums, jax.tree.map(division.collect, state, carried)

    def sums(
        self, on_device: Callable[..., tuple[Sums, State]], params: Params, batch: Batch, state: State
    ) -> tuple[Sums, State]:
        """As `gradients`, for evaluating a batch of [rows, time]."""
        function, by_rows = functools.partial(on_device, self), PartitionSpec(ROWS)
        inputs = self._specs(params), by_rows, by_rows
        return on_each_device(function, self.mesh, inputs, (WHOLE, by_rows))(params, batch, state)

    @property
    def axes(self) -> tuple[str, ...]:
        """The mesh's that have several devices."""
        return tuple(name for name, size in self.mesh.shape.items() if size > 1)

    def total(self, tree: Any) -> Any:
        return lax.psum(tree, self.axes)

    def key(self, key: Array, part: Array | int) -> Array:
        """A micro-batch's dropout key. Each row gets the masks that it would get on one device."""
        if not self.axes:
            return jax.random.fold_in(key, part)
        group, share = divmod(lax.axis_index(self.axes), self.division.shares)
        return for_share(jax.random.fold_in(key, group * self.division.parts + part), share)

    def for_step(self, blueprint: Blueprint, params: Params, dtype: str) -> Params:
        """The weights to take the gradient of."""
        if not self.gather_once:
            return params
        return params | shards.gathered(blueprint.cast(self._shards(params), dtype))

    def for_pass(self, blueprint: Blueprint, params: Params, dtype: str) -> Params:
        """Those weights as the model takes them. A `Linear` gathers its kernel as it reads it."""
        if self.gather_once:
            return params
        split = blueprint.cast(self._shards(params), dtype)
        on_demand = blueprint.hidden_kernels
        return params | {name: x if name in on_demand else x[...] for name, x in split.items()}

    def reduced(self, grads: Params) -> Params:
        """The sum over devices, split as the weights are."""
        splits = dict(self.splits)
        split = {name: grad for name, grad in grads.items() if name in splits}
        whole = {name: grad for name, grad in grads.items() if name not in splits}
        if self.gather_once:  # otherwise each all-gather's own gradient is the reduce-scatter
            split = {name: shards.scattered(x, splits[name], FSDP) for name, x in split.items()}
        if DATA in self.axes:
            split = lax.psum(split, DATA)
        return split | self.total(whole)

    def _shards(self, params: Params) -> Params:
        return {x: shards.Shard(params[x], axis, FSDP, params[x].dtype) for x, axis in self.splits}

    def _specs(self, names: Iterable[str]) -> dict[str, PartitionSpec]:
        splits = dict(self.splits)
        return {name: split_along(splits.get(name)) for name in names}


def on_each_device(function: Callable, mesh: Any, inputs: Any, outputs: Any) -> Callable:
    # Unchecked, as the kernels and the custom gradients do not declare how their results vary.
    return jax.shard_map(function, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)
