"""Optimisers and learning-rate schedules, equal to PyTorch's and Trainer's.

The learning rate is an argument of the step. So the schedule lives on the host, and a run can be
lengthened with no change to its optimiser's state or its compiled step.
"""

import collections
import contextlib
import dataclasses
import functools
import math
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from jaxlm.models.layers.stack import MOST_UNROLLED
from jaxlm.models.params import Blueprint, Params
from jaxlm.ops.stacking import stack, unstack
from jaxlm.training.options import OptimConfig

# An optimiser's state, {slot: {weight: array}}. Checkpoints hold it as `optimizer.SLOT.WEIGHT`.
Slots = dict[str, Any]
Update = tuple[Params, Slots, Array]  # the new weights and state, and the gradient's norm

RATES_AT_ONCE = 2**14
MOST_IN_A_BUNDLE = 2**22  # numbers. A bundle is copied in every step, and so is its state.
ADAFACTOR_DECAY_POWER = -0.8
ADAFACTOR_EPSILON = 1e-30


def learning_rate(config: OptimConfig, step: int, total_steps: int) -> float:
    """The rate once `step` updates are done: that of the next one."""
    page, line = divmod(step, RATES_AT_ONCE)
    return float(_rates(config, total_steps, page * RATES_AT_ONCE)[line])


@functools.lru_cache(maxsize=8)
def _rates(config: OptimConfig, total_steps: int, first: int) -> np.ndarray:
    """Many at once, so that an ordinary step asks no device for its rate."""
    with contextlib.ExitStack() as scope:
        if "cpu" in (jax.config.values["jax_platforms"] or "cpu"):  # otherwise float32 will do
            scope.enter_context(jax.default_device(jax.local_devices(backend="cpu")[0]))
            scope.enter_context(jax.enable_x64())
        steps = first + np.arange(RATES_AT_ONCE, dtype=float)
        return np.asarray(jax.jit(_schedule(config, total_steps))(steps))


def _schedule(config: OptimConfig, total_steps: int) -> optax.Schedule:
    peak = config.learning_rate
    floor = peak * config.final_fraction
    steps = max(total_steps - config.warmup_steps, 1)  # after the warm-up
    if config.schedule == "constant":
        decay = optax.constant_schedule(peak)
    elif config.schedule == "cosine":
        decay = optax.cosine_decay_schedule(peak, steps, alpha=config.final_fraction)
    else:
        falling = steps * config.decay_fraction if config.schedule == "trapezoid" else steps
        decay = optax.linear_schedule(peak, floor, falling, transition_begin=steps - falling)
    warm_up = optax.linear_schedule(0.0, peak, max(config.warmup_steps, 1))
    return optax.join_schedules([warm_up, decay], [config.warmup_steps])


@dataclasses.dataclass(frozen=True)
class ShippedOptimizer:
    """AdamW, Muon or Adafactor, with clipping. A gradient that is not finite changes nothing."""

    config: OptimConfig
    blueprint: Blueprint

    def init(self, weights: Params) -> Slots:
        optimizer, kinds = self.config.name, self.blueprint.kinds
        slots: Slots = collections.defaultdict(dict)
        for name, weight in weights.items():
            shape = weight.shape
            if optimizer == "adafactor" and weight.ndim < 2:
                shapes = {"second_moment": shape}
            elif optimizer == "adafactor":  # a matrix's shorter axis counts as its rows
                shapes = {"row_moment": (min(shape),), "column_moment": (max(shape),)}
            elif optimizer == "muon" and kinds[name].role.takes_muon:
                shapes = {"momentum": shape}
            else:
                shapes = {"first_moment": shape, "second_moment": shape}
            for slot, shape in shapes.items():
                slots[slot][name] = jnp.zeros(shape, weight.dtype)
        return {"count": jnp.zeros((), jnp.int32), **slots}

    def update(self, weights: Params, slots: Slots, grads: Params, rate: Array, loss: Array) -> Update:
        weights, slots, grads = jax.tree.map(lambda x: x, (weights, slots, grads))  # new dicts
        for arrays, names in self._bundles_in(slots, weights, grads):
            arrays[names[0]] = stack([arrays.pop(name) for name in names])

        norm, most = optax.tree.norm(grads), self.config.clip_norm
        clipping = jnp.minimum(most / (norm + 1e-6), 1) if most else 1.0
        direction, advanced = self.directions(weights, slots, grads, clipping)
        moved = optax.tree.add_scale(weights, -rate, direction)
        weights, slots = optax.tree.where(jnp.isfinite(norm), (moved, advanced), (weights, slots))

        for arrays, names in self._bundles_in(slots, weights):
            arrays.update(zip(names, unstack(arrays[names[0]], len(names))))
        return weights, slots, norm

    def directions(self, weights: Params, slots: Slots, grads: Params, scale: ArrayLike) -> tuple[Params, Slots]:
        """What to multiply by the rate and subtract, and the next state. `scale` clips `grads`."""
        config, kinds, count = self.config, self.blueprint.kinds, slots["count"]
        found: Params = {}
        advanced: Slots = {}
        if config.name == "adafactor":
            found, advanced = _adafactor(slots, grads, scale)
        if "first_moment" in slots:
            adam = optax.scale_by_adam(config.beta1, config.beta2, config.eps)
            scaled = {name: scale * grads[name] for name in slots["first_moment"]}
            state: Any = optax.ScaleByAdamState(count, slots["first_moment"], slots["second_moment"])
            found, state = adam.update(scaled, state)
            advanced = {"first_moment": state.mu, "second_moment": state.nu}
        if "momentum" in slots:
            scaled = {name: scale * grads[name] for name in slots["momentum"]}
            # A kernel is [in, out], and a bundle of them has the layers first.
            firsts = {name: x.ndim - len(kinds[name].axes) for name, x in scaled.items()}
            axes = {name: optax.contrib.MuonDimensionNumbers(i, i + 1) for name, i in firsts.items()}
            muon: Any = optax.contrib.scale_by_muon(beta=config.muon_momentum, weight_dimension_numbers=axes)
            state = muon.init(scaled)._replace(count=count, mu=slots["momentum"])
            orthogonal, state = muon.update(scaled, state)
            found |= optax.tree.scale(config.muon_scale, orthogonal)
            advanced["momentum"] = state.mu
        for name, weight in weights.items():
            if config.decay_all or kinds[name].role.is_decayed:
                found[name] += config.weight_decay * weight
        return found, advanced | {"count": count + 1}

    def _bundles_in(self, slots: Slots, *others: Params) -> list[tuple[Params, list[str]]]:
        """Each dict of weights with each bundle in it, to be one array under its first name.

        A deep model's small weights are updated as stacks, since few arrays compile far sooner.
        """
        if self.config.name == "adafactor":  # whose update takes only vectors and matrices
            return []
        kinds = self.blueprint.kinds
        alike = collections.defaultdict(list)
        for name, weight in self.blueprint.trainable_shapes.items():
            alike[re.sub(r"\d+", "", name), kinds[name], weight.shape].append(name)
        bundles = [
            names
            for (_, _, shape), names in alike.items()
            if len(names) > MOST_UNROLLED and len(names) * math.prod(shape) <= MOST_IN_A_BUNDLE
        ]
        dicts = [*others, *(arrays for slot, arrays in slots.items() if slot != "count")]
        return [(arrays, names) for arrays in dicts for names in bundles if names[0] in arrays]


def map_slots(function: Callable[[Params], Params], slots: Slots) -> Slots:
    """Applies a function to each slot's arrays by weight. The count is no such slot."""
    return {slot: function(x) if isinstance(x, dict) else x for slot, x in slots.items()}


def _adafactor(slots: Slots, grads: Params, scale: ArrayLike) -> tuple[Params, Slots]:
    """Adafactor (Shazeer and Stern, 2018) as Trainer builds it.

    optax gives the same result, but XLA then holds the squares of all gradients at once, which is
    as much memory again as the weights. Here no temporary is as large as a matrix.
    """
    fresh = (slots["count"] + 1.0) ** ADAFACTOR_DECAY_POWER
    found: Params = {}
    advanced: Slots = collections.defaultdict(dict)

    def averaged(slot: str, name: str, squares: Array) -> Array:
        new = squares * scale**2 + ADAFACTOR_EPSILON
        advanced[slot][name] = (1 - fresh) * slots[slot][name] + fresh * new
        return advanced[slot][name]

    def at_least_one(mean_square: Array) -> Array:
        """What to divide an update by, to hold its root mean square to 1."""
        return jnp.maximum(jnp.sqrt(mean_square), 1)

    for name, grad in grads.items():
        if grad.ndim < 2:
            update = grad * (scale * lax.rsqrt(averaged("second_moment", name, grad * grad)))
            found[name] = update / at_least_one(jnp.square(update).mean())
            continue
        short, long = np.argsort(grad.shape).tolist()
        # Behind barriers equal products look different, so each fuses with its sum and is not held.
        first = lax.optimization_barrier(grad)
        second = lax.optimization_barrier(first)
        rows = averaged("row_moment", name, (first * first).mean(long))
        columns = averaged("column_moment", name, (second * second).mean(short))
        by_row = lax.rsqrt(rows / rows.mean())
        by_column = jnp.expand_dims(scale * lax.rsqrt(columns), short)
        row_squares = (grad * first * jnp.square(by_column)).mean(long) * jnp.square(by_row)
        clipped = by_row / at_least_one(row_squares.mean())
        found[name] = grad * jnp.expand_dims(clipped, long) * by_column
    return found, dict(advanced)


@dataclasses.dataclass(frozen=True)
class UsersOptimizer:
    """An optax transformation, which brings its own rate and clipping.

    Slot N holds the Nth array that its state has for each weight, and the slot "other" holds those
    of no weight, by number. So a checkpoint depends on their order alone, and on no name of optax's.
    """

    transformation: optax.GradientTransformation

    def init(self, weights: Params) -> Slots:
        return self._slots(self.transformation.init(weights), weights)

    def update(self, weights: Params, slots: Slots, grads: Params, rate: Array, loss: Array) -> Update:
        form = jax.eval_shape(self.transformation.init, weights)
        arrays = [slots[slot][name] for slot, name in _places(form, weights)]
        state = jax.tree.unflatten(jax.tree.structure(form), arrays)
        update = optax.with_extra_args_support(self.transformation).update
        updates, state = update(grads, state, weights, value=loss)
        moved = optax.apply_updates(weights, updates), self._slots(state, weights)
        norm = optax.tree.norm(grads)
        weights, slots = optax.tree.where(jnp.isfinite(norm), moved, (weights, slots))
        return weights, slots, norm

    def paths(self, weights: Params) -> dict[str, str]:
        """For each `SLOT.NAME`, where that array lies in the transformation's own state."""
        places = _places(jax.eval_shape(self.transformation.init, weights), weights)
        return {".".join(place): path for place, path in places.items()}

    @staticmethod
    def _slots(state: Any, weights: Params) -> Slots:
        slots: Slots = {}
        for (slot, name), array in zip(_places(state, weights), jax.tree.leaves(state)):
            slots.setdefault(slot, {})[name] = array
        return slots


def _places(state: Any, weights: Params) -> dict[tuple[str, str], str]:
    """Each array of an optax state, in order: from its (slot, name) to its path."""
    places = {}
    seen: collections.Counter[str | None] = collections.Counter()
    for path, _ in jax.tree.leaves_with_path(state):
        weight = next((part.key for part in path if getattr(part, "key", None) in weights), None)
        number = str(seen[weight])
        seen[weight] += 1
        place = ("other", number) if weight is None else (number, weight)
        places[place] = jax.tree_util.keystr(path, simple=True, separator=".")
    return places
