"""The training state, and the one pure function that advances it."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxlm.data.batch import Batch
from jaxlm.models.base import State
from jaxlm.models.params import Blueprint, Params
from jaxlm.objectives.base import Objective, Sums, full_precision, score
from jaxlm.objectives.next_token import NextToken
from jaxlm.ops import kernels
from jaxlm.ops.stacking import stack
from jaxlm.parallel.fsdp import Gradients, Rows, Sharing
from jaxlm.parallel.mesh import Mesh, bytes_per_device, from_host
from jaxlm.training.optimizers import ShippedOptimizer, Slots, UsersOptimizer
from jaxlm.training.options import OptimConfig
from jaxlm.util.process import release_freed_memory

# Up to this many new weights are drawn without jit, which would take seconds longer to compile.
MOST_DRAWN_UNCOMPILED = 2**24
# On a CPU, the order of operations that holds least memory. It is up to a tenth faster too.
LEAN_SCHEDULE: dict[str, Any] = {
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    "xla_cpu_copy_insertion_use_region_analysis": True,  # or each step copies Adam's state
}


class TrainState(NamedTuple):
    trainable: Params
    frozen: Params  # a step only reads them. A deep model's are in `Blueprint.stacks`, as are its adapters.
    optimizer: Slots
    carried: State  # [micro-batches, rows, ...], or None

    @property
    def params(self) -> Params:
        return self.frozen | self.trainable


class StepResult(NamedTuple):
    sums: Sums
    gradient_norm: Array  # before clipping; if it is not finite, the update was skipped


@dataclasses.dataclass(frozen=True)
class _Step:
    """All that is fixed in a run's step."""

    objective: Objective
    blueprint: Blueprint
    optimizer: ShippedOptimizer | UsersOptimizer
    dtype: str
    sharing: Sharing
    choices: frozenset[tuple[str, str]]

    def step(
        self,
        state: TrainState,
        frozen: Params,
        batch: Batch,
        seed: Array,
        step: Array,
        rate: Array,
        keep_carried: Array,
    ) -> tuple[TrainState, StepResult]:
        """`frozen` comes apart from `state` and is not returned, so that nothing can copy it."""
        key = jax.random.fold_in(jax.random.key(seed), step)  # so no generator has to be stored
        weights = state.trainable
        rows = batch, self._kept_if(keep_carried, state.carried)
        with kernels.preferring(dict(self.choices)), full_precision(self.dtype):
            grads, sums, carried = self.sharing.gradients(self._summed, weights, frozen, rows, key)
            total, count = sums["loss"]
            loss = total / jnp.maximum(count, 1)
            with jax.named_scope("optimiser"):
                weights, slots, norm = self.optimizer.update(weights, state.optimizer, grads, rate, loss)
        carried = self._kept_if(jnp.isfinite(norm), carried)
        return TrainState(weights, {}, slots, carried), StepResult(sums, norm)

    def _summed(self, device: Sharing, trainable: Params, frozen: Params, rows: Rows, key: Array) -> Gradients:
        """Gradient accumulation over one device's [micro-batches, rows, time]."""
        blueprint, dtype, batch = self.blueprint, self.dtype, rows[0]
        params = device.for_step(blueprint, frozen | trainable, dtype)
        trainable = {name: params[name] for name in trainable}
        counts = device.total(jax.tree.map(jnp.sum, jax.vmap(self.objective.counts)(batch)))

        @functools.partial(jax.grad, has_aux=True)
        def gradient(trainable: Params, i: Array | int) -> tuple[Array, tuple[Sums, State]]:
            part, state = jax.tree.map(lambda x: x[i], rows)
            weights = device.for_pass(blueprint, params | trainable, dtype)
            loss = score(self.objective, blueprint, weights, part, dtype, state, device.key(key, i))
            means = [term / jnp.maximum(counts[name], 1) for name, term in loss.terms.items()]
            return functools.reduce(jnp.add, means), (loss.metrics, loss.state)

        def accumulate(total: Params, i: Array) -> tuple[Params, tuple[Sums, State]]:
            grads, outputs = gradient(trainable, i)
            return jax.tree.map(jnp.add, total, grads), outputs

        if len(batch.inputs) == 1:  # no accumulator, which would be a second copy of the gradient
            grads, (sums, state) = gradient(trainable, 0)
            state = jax.tree.map(lambda x: x[None], state)
        else:
            zeros = optax.tree.zeros_like(trainable, jnp.float32)
            grads, (sums, state) = lax.scan(accumulate, zeros, jnp.arange(len(batch.inputs)))
            sums = jax.tree.map(lambda x: x.sum(0), sums)
        return device.reduced(grads), device.total(sums), state

    def _kept_if(self, keep: Array, carried: State) -> State:
        """The carried state, or else the initial one."""
        if not (arrays := jax.tree.leaves(carried)):
            return carried
        initial = self.blueprint.abstract.initial_state(arrays[0].shape[1], 0)
        return jax.tree.map(lambda x, start: jnp.where(keep, x, start), carried, initial)


@functools.lru_cache(maxsize=16)
def _function_of(fixed: _Step) -> Callable[..., tuple[TrainState, StepResult]]:
    """The same object for equal steps, so that one process compiles a run once."""
    return fixed.step


def step_scalars(seed: int = 0, step: int = 0, rate: float = 0.0, keep_carried: bool = True) -> tuple[Any, ...]:
    """A step's last four arguments, always in the types that it was compiled for."""
    return np.uint32(seed), np.int32(step), np.float32(rate), np.bool_(keep_carried)


class Stepper:
    """Makes and advances a training state on a mesh.

    Args:
        carried_shape: (micro-batches, rows), if each row's state goes on from step to step.
        choices: the kernel that "auto" takes, by the name of the call.
        gather_once: under FSDP, hold the whole weights and gradient through a step's micro-batches.
        frozen_dtype: that in which frozen matrices and tables are held.
        optimizer: a user's own, in place of `optim`.
    """

    def __init__(
        self,
        blueprint: Blueprint,
        optim: OptimConfig,
        mesh: Mesh,
        dtype: str,
        *,
        objective: Objective = NextToken(),  # noqa: B008 (it is immutable)
        carried_shape: tuple[int, int] | None = None,
        deterministic: bool = False,
        choices: Mapping[str, str] | None = None,
        gather_once: bool = False,
        frozen_dtype: str = "float32",
        optimizer: optax.GradientTransformation | None = None,
    ) -> None:
        self._blueprint, self._mesh, self._carried_shape = blueprint, mesh, carried_shape
        self.frozen_dtype = frozen_dtype
        self.optimizer = UsersOptimizer(optimizer) if optimizer else ShippedOptimizer(optim, blueprint)

        shapes = jax.eval_shape(self._around, blueprint.trainable_shapes)
        by_rows = jax.tree.map(lambda x: mesh.by_rows(x.shape, 1), shapes.carried)
        self._shardings = mesh.shardings(shapes, blueprint.kinds)._replace(carried=by_rows)
        frozen = self.placed_shapes(blueprint.frozen_shapes(frozen_dtype))
        self.abstract: TrainState = _on(self._shardings, shapes)._replace(frozen=frozen)

        sharing = Sharing.of(blueprint, mesh, gather_once)
        kernel_choices = frozenset((choices or {}).items())
        step = _Step(objective, blueprint, self.optimizer, dtype, sharing, kernel_choices)
        self._update = jax.jit(
            _function_of(step),
            donate_argnums=0,
            out_shardings=(self._shardings, mesh.replicated),
            compiler_options=compiler_options(mesh, deterministic),
        )

    def step(self, state: TrainState, batch: Batch, *scalars: Any) -> tuple[TrainState, StepResult]:
        """One update. It uses up all of `state` but the frozen weights."""
        advanced, result = self._update(state._replace(frozen={}), state.frozen, batch, *scalars)
        return advanced._replace(frozen=state.frozen), result

    def trace(self, batch: Batch) -> jax.stages.Traced:
        """The step for batches of this shape. Once that is compiled, `step` reuses it."""
        batch = _on(jax.tree.map(lambda x: self._mesh.by_rows(x.shape, 1), batch), batch)
        state = self.abstract
        return self._update.trace(state._replace(frozen={}), state.frozen, batch, *step_scalars())

    def memory(self) -> dict[str, int]:
        """The bytes on each device, before activations."""
        state = self.abstract
        parts = {"weights": state.params, "gradient": state.trainable, "optimiser": state.optimizer}
        return {name: bytes_per_device(arrays) for name, arrays in parts.items()}

    def placed_shapes(self, shapes: Params) -> Params:
        return _on(self._mesh.shardings(shapes, self._blueprint.kinds), shapes)

    def place_weight(self, name: str, value: Any) -> Array:
        """On the mesh, unless it is there already."""
        sharding = getattr(jax.tree.leaves(value)[0], "sharding", None)
        if isinstance(sharding, jax.sharding.NamedSharding):
            return value
        shardings = self._mesh.shardings({name: value}, self._blueprint.kinds)[name]
        return jax.tree.map(from_host, jax.device_get(value), shardings)

    def initial_state(self, seed: Any, pretrained: Params, teacher: Params | None = None) -> TrainState:
        """It uses up `pretrained`, which has all the weights but the adapters, or none."""
        blueprint = self._blueprint.student
        key = jax.random.fold_in(jax.random.key(seed), 2**31)  # no step has this one
        if pretrained:
            params = blueprint.initialise_adapters(key) | pretrained
        elif blueprint.size <= MOST_DRAWN_UNCOMPILED:
            params = blueprint.initialise(key)
        else:  # directly on the devices that will hold them
            shardings = self._mesh.shardings(blueprint.shapes, blueprint.kinds)
            params = jax.jit(blueprint.initialise, out_shardings=shardings)(key)
        params = {name: self.place_weight(name, value) for name, value in params.items()}
        trainable = {name: params.pop(name) for name in blueprint.trainable}
        around = jax.jit(self._around, donate_argnums=0, out_shardings=self._shardings)
        return around(self.stacked(trainable))._replace(frozen=self.stacked(params | (teacher or {})))

    def initial_carried(self) -> State:
        return jax.jit(self._carried, out_shardings=self._shardings.carried)()

    def stacked(self, params: Params) -> Params:
        """From arrays by layer to those of a `TrainState`. Each layer's array is freed at once."""
        params = dict(params)
        for name, layers in self._blueprint.stacks.items():
            if layers[0] not in params:
                continue
            arrays = [params.pop(layer) for layer in layers]
            shardings = jax.tree.map(lambda x: x.sharding, self.abstract.params[name])
            params[name] = jax.block_until_ready(jax.jit(stack, out_shardings=shardings)(arrays))
            for array in jax.tree.leaves(arrays):
                array.delete()
            release_freed_memory()
        return params

    def _around(self, trainable: Params) -> TrainState:
        """These weights, with the optimiser's and the model's initial states."""
        return TrainState(trainable, {}, self.optimizer.init(trainable), self._carried())

    def _carried(self) -> State:
        if self._carried_shape is None:
            return None
        parts, rows = self._carried_shape
        initial = self._blueprint.abstract.initial_state(rows, 0)
        return jax.tree.map(lambda x: jnp.stack([x] * parts), initial)


def _on(shardings: Any, tree: Any) -> Any:
    """The tree's shapes, placed so."""
    return jax.tree.map(lambda x, at: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=at), tree, shardings)


def compiler_options(mesh: Mesh, deterministic: bool) -> dict[str, Any]:
    options = LEAN_SCHEDULE if mesh.platform == "cpu" else {}
    return options | ({"xla_gpu_deterministic_ops": True} if deterministic else {})
