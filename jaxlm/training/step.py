"""The training state, and the one pure function that advances it."""

import functools
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxlm.data.batch import Batch
from jaxlm.errors import first_line
from jaxlm.evaluation.measure import Sums, full_precision, score
from jaxlm.models.base import State
from jaxlm.models.params import Blueprint, Params
from jaxlm.ops import kernels
from jaxlm.parallel.fsdp import Device, Sharing
from jaxlm.parallel.mesh import Mesh
from jaxlm.training.bundles import Bundles
from jaxlm.training.optimizers import make_optimizer
from jaxlm.training.options import OptimConfig
from jaxlm.util.console import log

ALONE = Device()
MOST_DRAWN_UNCOMPILED = 2**24  # weights. Compiling their drawing would take seconds longer than the drawing.
Optimizer: TypeAlias = optax.GradientTransformation


class TrainState(NamedTuple):
    params: Params
    optimizer: Any  # for the trainable weights alone
    carried: State  # [micro-batches, rows, ...], or None

    def without(self, names: Collection[str]) -> "TrainState":
        return self._replace(params={name: value for name, value in self.params.items() if name not in names})


class StepResult(NamedTuple):
    sums: Sums
    gradient_norm: Array  # before clipping; if it is not finite, the update was skipped


def gradients(
    blueprint: Blueprint,
    params: Params,
    batch: Batch,
    dtype: str,
    carried: State,
    key: Array | None,
    device: Device = ALONE,
) -> tuple[Params, Sums, State]:
    """The gradient for a batch of [micro-batches, rows, time]. Every target weighs the same, whichever part has it."""
    params = device.for_step(blueprint, params, dtype)
    trainable = {name: params[name] for name in blueprint.trainable}
    targets, rows = device.total((batch.weights.sum(), batch.weights.any(-1).sum()))

    def objective(trainable: Params, i: Array | int) -> tuple[Array, tuple[Sums, State]]:
        part, state = jax.tree.map(lambda x: x[i], (batch, carried))
        weights = device.for_pass(blueprint, params | trainable, dtype)
        scored = score(blueprint, weights, part, dtype, state, device.key(key, i))
        loss = scored.cross_entropy / jnp.maximum(targets, 1) + scored.auxiliary / jnp.maximum(rows, 1)
        return loss, (scored.sums, None if state is None else scored.state)

    def accumulate(total: Params, i: Array) -> tuple[Params, tuple[Sums, State]]:
        grads, outputs = jax.grad(objective, has_aux=True)(trainable, i)
        return jax.tree.map(jnp.add, total, grads), outputs

    if len(batch.inputs) == 1:  # no accumulator, which would be a second copy of the gradient
        grads, (sums, state) = jax.grad(objective, has_aux=True)(trainable, 0)
        state = jax.tree.map(lambda x: x[None], state)
    else:
        zeros = optax.tree.zeros_like(trainable, jnp.float32)
        grads, (sums, state) = lax.scan(accumulate, zeros, jnp.arange(len(batch.inputs)))
        sums = jax.tree.map(lambda x: x.sum(0), sums)
    return device.reduced(grads), device.total(sums), state


def train_step(
    blueprint: Blueprint,
    optim: OptimConfig,
    dtype: str,
    state: TrainState,
    batch: Batch,
    seed: Array,
    step: Array,
    rate: Array,
    keep_carried: Array,
    *,
    sharing: Sharing | None = None,
    optimizer: Optimizer | None = None,
) -> tuple[TrainState, StepResult]:
    """One update. Dropout's key comes from (seed, step), so no generator's state has to be stored."""

    def on_device(params: Params, batch: Batch, carried: State, key: Array, device: Device = ALONE) -> Any:
        return gradients(blueprint, params, batch, dtype, carried, key, device)

    key = jax.random.fold_in(jax.random.key(seed), step)
    carried = _kept_if(keep_carried, state.carried, blueprint)
    everywhere = on_device if sharing is None else functools.partial(sharing.gradients, on_device, blueprint.trainable)
    with full_precision(dtype):
        grads, sums, carried = everywhere(state.params, batch, carried, key)
        with jax.named_scope("optimiser"):
            if optimizer is None:
                params, optimizer_state, norm = _updated(blueprint, optim, state, grads, rate)
            else:
                params, optimizer_state, norm = _updated_by(optimizer, state, grads, sums)
    carried = _kept_if(jnp.isfinite(norm), carried, blueprint)
    return TrainState(params, optimizer_state, carried), StepResult(sums, norm)


def _kept_if(keep: Array, carried: State, blueprint: Blueprint) -> State:
    """The carried state, or else the initial one."""
    if not (arrays := jax.tree.leaves(carried)):
        return carried
    initial = blueprint.abstract.initial_state(arrays[0].shape[1], 0)
    return jax.tree.map(lambda x, start: jnp.where(keep, x, start), carried, initial)


def _updated(
    blueprint: Blueprint, optim: OptimConfig, state: TrainState, grads: Params, rate: Array
) -> tuple[Params, Any, Array]:
    """The weights, the optimiser's state and the gradient's norm. If that is not finite, nothing changes."""
    bundles = Bundles(blueprint, optim)
    trainable = {name: state.params[name] for name in grads}
    grads, trainable, optimizer = bundles.tie((grads, trainable, state.optimizer))
    norm = optax.tree.norm(grads)
    clipping = jnp.minimum(optim.clip_norm / (norm + 1e-6), 1) if optim.clip_norm else 1.0
    direction, advanced = make_optimizer(optim, clipping, blueprint.kinds).update(grads, optimizer, trainable)
    moved = optax.tree.add_scale(trainable, -rate, direction)
    kept = optax.tree.where(jnp.isfinite(norm), (moved, advanced), (trainable, optimizer))
    trainable, optimizer = bundles.untie(kept)
    return state.params | trainable, optimizer, norm


def _updated_by(optimizer: Optimizer, state: TrainState, grads: Params, sums: Sums) -> tuple[Params, Any, Array]:
    """As `_updated`, with a user's optimiser, which brings its own rate and clipping."""
    trainable = {name: state.params[name] for name in grads}
    total, targets = sums["loss"]
    update = optax.with_extra_args_support(optimizer).update
    updates, advanced = update(grads, state.optimizer, trainable, value=total / jnp.maximum(targets, 1))
    norm = optax.tree.norm(grads)
    moved = optax.apply_updates(trainable, updates)
    trainable, advanced = optax.tree.where(jnp.isfinite(norm), (moved, advanced), (trainable, state.optimizer))
    return state.params | trainable, advanced, norm


def step_scalars(seed: int = 0, step: int = 0, rate: float = 0.0, keep_carried: bool = True) -> tuple[Any, ...]:
    """A step's last four arguments, always in the types that it was compiled for."""
    return np.uint32(seed), np.int32(step), np.float32(rate), np.bool_(keep_carried)


class Stepper:
    """Makes and advances a training state on a mesh.

    Args:
        carried_shape: (micro-batches, rows), if each row's state goes on from step to step.
        choices: the kernel that "auto" takes, by the name of the call.
        gather_once: under FSDP, hold the whole weights and gradient through a step's micro-batches.
        frozen_dtype: under LoRA, that in which the pretrained matrices and tables are held.
        optimizer: a user's own, in place of `optim`.
    """

    def __init__(
        self,
        blueprint: Blueprint,
        optim: OptimConfig,
        mesh: Mesh,
        dtype: str,
        *,
        carried_shape: tuple[int, int] | None = None,
        deterministic: bool = False,
        choices: Mapping[str, str] | None = None,
        gather_once: bool = False,
        frozen_dtype: str = "float32",
        optimizer: Optimizer | None = None,
    ) -> None:
        self._blueprint, self._optim, self._mesh, self._carried_shape = blueprint, optim, mesh, carried_shape
        self._kinds = blueprint.kinds
        self._optimizer = optimizer
        self.frozen_dtype = frozen_dtype
        shapes = jax.eval_shape(self._state, 0, blueprint.held_shapes(frozen_dtype))
        by_rows = jax.tree.map(lambda x: mesh.by_rows(x.shape, 1), shapes.carried)
        self._shardings = mesh.shardings(shapes, self._kinds)._replace(carried=by_rows)
        self.abstract: TrainState = jax.tree.map(lambda x, at: x.update(sharding=at), shapes, self._shardings)
        sharing = Sharing.of(blueprint, mesh, gather_once)
        self.step: Any = jax.jit(
            _step_function(blueprint, optim, dtype, sharing, frozenset((choices or {}).items()), optimizer),
            donate_argnums=0,
            out_shardings=(self._shardings, mesh.replicated),
            compiler_options=compiler_options(mesh, deterministic),
        )

    def trace(self, batch: Batch) -> jax.stages.Traced:
        """The step for batches of this one's shape. Once that is compiled, `step` does not compile it again."""
        return self.step.trace(self.abstract, self._mesh.abstract_batch(batch), *step_scalars())

    def memory(self) -> dict[str, int]:
        """The bytes on each device, before activations."""
        params = self.abstract.params
        parts = {
            "weights": params,
            "gradient": [params[name] for name in self._blueprint.trainable],
            "optimiser": self.abstract.optimizer,
        }
        return {
            name: sum(x.dtype.itemsize * math.prod(x.sharding.shard_shape(x.shape)) for x in jax.tree.leaves(tree))
            for name, tree in parts.items()
        }

    def place_weight(self, name: str, value: np.ndarray) -> Array:
        return self._mesh.place_weight(name, value, self._kinds[name].axes)

    def initial_state(self, seed: Any, pretrained: Params) -> TrainState:
        """Weights that `pretrained` lacks are drawn: a large model's directly on the devices that will hold them."""
        drawn: Params = {}
        if pretrained and self._blueprint.lora_rank:
            drawn = self._blueprint.initialise_adapters(_initial_key(seed))
        elif not pretrained and self._blueprint.size <= MOST_DRAWN_UNCOMPILED:
            drawn = self._blueprint.initialise(_initial_key(seed))
        pretrained = {name: self.place_weight(name, np.asarray(x)) for name, x in drawn.items()} | pretrained
        return jax.jit(self._state, donate_argnums=1, out_shardings=self._shardings)(seed, pretrained)

    def _state(self, seed: Array, pretrained: Params) -> TrainState:
        blueprint = self._blueprint
        params = pretrained
        if pretrained.keys() != blueprint.shapes.keys():
            params = blueprint.initialise(_initial_key(seed)) | pretrained
        trainable = {name: params[name] for name in blueprint.trainable}
        optimizer = (self._optimizer or make_optimizer(self._optim, kinds=self._kinds)).init(trainable)
        carried = None
        if self._carried_shape is not None:
            parts, rows = self._carried_shape
            carried = jax.tree.map(lambda x: jnp.stack([x] * parts), blueprint.abstract.initial_state(rows, 0))
        return TrainState(params, optimizer, carried)


def _initial_key(seed: Any) -> Array:
    return jax.random.fold_in(jax.random.key(seed), 2**31)  # no step has this one


def compiler_options(mesh: Mesh, deterministic: bool) -> dict[str, Any]:
    options = _lean_schedule() if mesh.platform == "cpu" else {}
    return options | ({"xla_gpu_deterministic_ops": True} if deterministic else {})


@functools.cache
def _lean_schedule() -> dict[str, Any]:
    """On a CPU, the order of operations that holds least memory. It is also up to a tenth faster."""
    options: dict[str, Any] = {
        "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
        "xla_cpu_copy_insertion_use_region_analysis": True,  # or Adam's state is copied before each update
    }
    try:
        jax.jit(lambda: None).lower().compile(options)
    except jax.errors.JaxRuntimeError as error:  # XLA's options come and go
        log.info(f"Using XLA's default schedule: {first_line(error)}")
        return {}
    return options


@functools.lru_cache(maxsize=16)
def _step_function(
    blueprint: Blueprint,
    optim: OptimConfig,
    dtype: str,
    sharing: Sharing,
    choices: frozenset[tuple[str, str]],
    optimizer: Optimizer | None,
) -> Callable[..., Any]:
    """The same function object for the same run, so that one process compiles it once."""

    def step(state: TrainState, batch: Batch, *scalars: Array) -> tuple[TrainState, StepResult]:
        with kernels.preferring(dict(choices)):
            return train_step(blueprint, optim, dtype, state, batch, *scalars, sharing=sharing, optimizer=optimizer)

    return step
