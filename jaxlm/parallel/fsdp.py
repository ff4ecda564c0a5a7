"""How devices share a step. Each runs the model on its own rows, and only weights and gradients travel.

The model runs inside `jax.shard_map`, so the compiler cannot move an activation: every collective is written here or in
`ops.shards`.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from jaxlm.data.batch import Batch
from jaxlm.evaluation.measure import Sums, score
from jaxlm.models.base import State
from jaxlm.models.params import Blueprint, Params
from jaxlm.ops import shards
from jaxlm.ops.dropout import for_share
from jaxlm.parallel.mesh import DATA, FSDP, ROWS, Mesh
from jaxlm.util.arithmetic import ceil_div


class Division(NamedTuple):
    """A batch of [micro-batches, rows] over devices. Where the rows are too few, groups take micro-batches in turn."""

    groups: int
    shares: int  # devices in a group, each with a share of the rows
    parts: int  # micro-batches that a group computes
    rows: int  # in a share

    @classmethod
    def of(cls, parts: int, rows: int, devices: int) -> Self:
        """The one that leaves a device the fewest rows to compute, and then the fewest micro-batches to a group."""
        ways = [
            cls(devices // shares, shares, ceil_div(parts, devices // shares), ceil_div(rows, shares))
            for shares in range(devices, 0, -1)
            if devices % shares == 0
        ]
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
class Device:
    """One device's dealings with the others. With the defaults, there are none."""

    axes: tuple[str, ...] = ()  # the mesh's that have several devices
    splits: tuple[tuple[str, int], ...] = ()  # each weight that is split over FSDP, and its axis
    gather_once: bool = False  # keep whole weights and gradients through all the micro-batches
    division: Division = Division(1, 1, 1, 1)  # noqa: RUF009 (it is immutable)

    def total(self, tree: Any) -> Any:
        return lax.psum(tree, self.axes) if self.axes else tree

    def key(self, key: Array | None, part: Array | int) -> Array | None:
        """The dropout key of a micro-batch. Each row gets the masks that it would get on one device."""
        if key is None:
            return None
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
        """Those weights as the model takes them. A `Linear`'s kernel is gathered only when it is read."""
        if self.gather_once:
            return params
        split = blueprint.cast(self._shards(params), dtype)
        on_demand = blueprint.hidden_kernels
        return params | {name: shard if name in on_demand else shard[...] for name, shard in split.items()}

    def reduced(self, grads: Params) -> Params:
        """The sum over devices, split as the weights are."""
        splits = dict(self.splits)
        split = {name: grad for name, grad in grads.items() if name in splits}
        whole = {name: grad for name, grad in grads.items() if name not in splits}
        if self.gather_once:  # otherwise each gather's own gradient has done it
            split = {name: shards.scattered(grad, splits[name], FSDP) for name, grad in split.items()}
        if DATA in self.axes:
            split = lax.psum(split, DATA)
        return split | self.total(whole)

    def _shards(self, params: Params) -> Params:
        return {name: shards.Shard(params[name], axis, FSDP, params[name].dtype) for name, axis in self.splits}


@dataclasses.dataclass(frozen=True)
class Sharing:
    """Runs functions of one `Device` on all of a mesh's."""

    mesh: jax.sharding.Mesh
    device: Device

    @classmethod
    def of(cls, blueprint: Blueprint, mesh: Mesh, gather_once: bool = False) -> Self:
        kinds = blueprint.kinds
        axes = {name: mesh.split_axis(x.shape, kinds[name].axes) for name, x in blueprint.shapes.items()}
        splits = tuple((name, axis) for name, axis in axes.items() if axis is not None)
        busy_axes = tuple(name for name, size in mesh.grid.shape.items() if size > 1)
        return cls(mesh.grid, Device(busy_axes, splits, gather_once))

    def gradients(
        self,
        on_device: Callable[..., tuple[Params, Sums, State]],
        trainable: list[str],
        params: Params,
        batch: Batch,
        carried: State,
        key: Array,
    ) -> tuple[Params, Sums, State]:
        """`on_device` gets its part of the last four arguments, and its `Device`."""
        division = Division.of(len(batch.inputs), batch.inputs.shape[1], self.mesh.size)
        rows = PartitionSpec(None, ROWS)
        everywhere = jax.shard_map(
            functools.partial(on_device, device=dataclasses.replace(self.device, division=division)),
            mesh=self.mesh,
            in_specs=(self._specs(params), rows, rows, PartitionSpec()),
            out_specs=(self._specs(trainable), PartitionSpec(), rows),
            check_vma=False,  # the kernels and the custom gradients do not declare how their results vary
        )
        grads, sums, state = everywhere(params, *jax.tree.map(division.spread, (batch, carried)), key)
        return grads, sums, jax.tree.map(division.collect, state, carried)

    @functools.partial(jax.jit, static_argnames=("self", "blueprint", "dtype"))
    def sums(self, blueprint: Blueprint, params: Params, batch: Batch, dtype: str) -> Sums:
        """For evaluating a batch of [rows, time]."""
        return self._scored(blueprint, params, batch, dtype, None)[0]

    @functools.partial(jax.jit, static_argnames=("self", "blueprint", "dtype"))
    def carried_sums(
        self, blueprint: Blueprint, params: Params, batch: Batch, dtype: str, state: State
    ) -> tuple[Sums, State]:
        """As `sums`, from each row's state and with its next."""
        return self._scored(blueprint, params, batch, dtype, state)

    @functools.partial(jax.jit, static_argnames=("self", "blueprint"))
    def initial_state(self, blueprint: Blueprint) -> State:
        """Of one row on each device."""
        everywhere = jax.shard_map(
            lambda: blueprint.abstract.initial_state(1, 0),
            mesh=self.mesh,
            in_specs=(),
            out_specs=PartitionSpec(ROWS),
            check_vma=False,
        )
        return everywhere()

    def _scored(
        self, blueprint: Blueprint, params: Params, batch: Batch, dtype: str, state: State
    ) -> tuple[Sums, State]:
        def on_device(params: Params, batch: Batch, state: State) -> tuple[Sums, State]:
            scored = score(blueprint, self.device.for_pass(blueprint, params, dtype), batch, dtype, state)
            return self.device.total(scored.sums), None if state is None else scored.state

        rows = PartitionSpec(ROWS)
        everywhere = jax.shard_map(
            on_device,
            mesh=self.mesh,
            in_specs=(self._specs(params), rows, rows),
            out_specs=(PartitionSpec(), rows),
            check_vma=False,
        )
        return everywhere(params, batch, state)

    def _specs(self, names: Any) -> dict[str, PartitionSpec]:
        splits = dict(self.device.splits)
        return {name: Mesh.spec(splits.get(name)) for name in names}
