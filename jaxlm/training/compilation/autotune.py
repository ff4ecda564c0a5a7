"""Picks the kernels that "auto" stands for on an accelerator, by trying each at the run's shapes."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

from jaxlm.data.batch import Batch
from jaxlm.errors import first_line
from jaxlm.models.params import Blueprint
from jaxlm.objectives.base import Objective, score
from jaxlm.ops import kernels
from jaxlm.ops.kernels import Call
from jaxlm.ops.self_check import Trial, as_function, note_unused
from jaxlm.parallel.fsdp import WHOLE, on_each_device
from jaxlm.parallel.mesh import Mesh
from jaxlm.training.compilation.roofline import Rates
from jaxlm.util.console import log
from jaxlm.util.memory import device_memory

MOST_EXTRA_MEMORY = 0.1  # of the device's, over what the portable form takes


class Choice(NamedTuple):
    name: str  # "auto" for the portable form
    seconds: float  # forward and backward; NaN if that was not found


def calls_of(
    objective: Objective, blueprint: Blueprint, batch: Batch, dtype: str, *, training: bool = True
) -> dict[Call, str]:
    """The operations that a batch of [rows, time] calls, each with the kernel that it asks for."""

    def loss(params: Any, batch: Batch) -> Any:
        key = jax.random.key(0) if training else None
        return score(objective, blueprint, params, batch, dtype, key=key)

    with kernels.recording() as calls:
        jax.eval_shape(loss, blueprint.shapes, batch)
    return calls


def label(name: str) -> str:
    return "portable" if name == "auto" else name


@dataclasses.dataclass
class ByTiming:
    """On this machine: the fastest kernel that is right. It says what it found."""

    single_documents: bool
    compiler_options: Mapping[str, Any]

    def choose(self, call: Call, names: list[str]) -> Choice:
        trial = Trial(call, self.single_documents, self.compiler_options)
        try:
            found = {"auto": trial.portable}
        except jax.errors.JaxRuntimeError as error:  # out of memory, which the step will report
            log.info(f"No kernel is tried for {call.name}: {first_line(error)}")
            return Choice("auto", math.nan)
        most_scratch = trial.portable.scratch + MOST_EXTRA_MEMORY * (device_memory() or math.inf)
        for name in names:
            try:
                measured = trial.checked(name)
            except Exception as error:  # a kernel's compiler may raise anything
                note_unused(name, call, error)
                continue
            if measured.scratch > most_scratch:
                note_unused(name, call, f"it needs {measured.scratch / 1e9:.1f} GB more memory.")
            else:
                found[name] = measured
        best = min(found, key=lambda name: found[name].seconds)
        times = ", ".join(f"{label(name)} {x.seconds * 1e3:.3g} ms" for name, x in found.items())
        log.info(f"Kernel for {call.name}: {label(best)} ({times})")
        return Choice(best, found[best].seconds)


@dataclasses.dataclass
class ByCompiling:
    """On an absent GPU nothing can be timed, so the first fused kernel that compiles wins."""

    mesh: Mesh
    rates: Rates
    backward: bool = True

    def choose(self, call: Call, names: list[str]) -> Choice:
        for name in names:
            if kernels.TABLE[call.op][name].needs_device:
                note_unused(name, call, "it cannot be compiled without its GPU. A run will try it.")
                continue
            try:
                return Choice(name, self._seconds(call, name))
            except Exception as error:  # a kernel's compiler may raise anything
                note_unused(name, call, error)
        return Choice("auto", self._seconds(call, "auto") if has_dropout(call) else math.nan)

    def _seconds(self, call: Call, name: str) -> float:
        kernel = as_function(call, name, self.backward)
        function = on_each_device(kernel, self.mesh.grid, WHOLE, WHOLE)
        shapes = jax.tree.map(lambda x: x.update(sharding=self.mesh.replicated), call.shapes)
        flops = 0
        if call.op == "attention":  # two products forward and four backward, over all the scores
            queries, keys, *_ = call.shapes
            flops = 6 * 2 * queries.size * keys.shape[2]
        return self.rates.seconds(jax.jit(function).lower(shapes).compile(), flops)


def has_dropout(call: Call) -> bool:
    return call.op == "attention" and call.options["rate"] > 0


def choose(chooser: ByTiming | ByCompiling, call: Call, names: list[str]) -> str:
    """The kernel for a call. No fused attention has dropout, so then it says what that costs."""
    if not names:
        return "auto"
    if not has_dropout(call):
        return chooser.choose(call, names).name
    name, shapes = call.name.removesuffix(", dropout"), (*call.shapes[:-1], None)
    without = Call(call.op, name, shapes, {**call.options, "rate": 0.0})
    now, otherwise = chooser.choose(call, []), chooser.choose(without, names)
    if otherwise.name == "auto":
        log.info("Dropout on attention's weights rules out its fused kernels, as other limits do.")
        return "auto"
    if otherwise.seconds >= now.seconds:  # as in a tiny model
        return "auto"
    how = "is modelled at" if isinstance(chooser, ByCompiling) else "takes"
    log.info(
        f"Dropout keeps attention from the fused kernels: a layer {how} {now.seconds * 1e3:.3g} ms "
        f"a micro-batch, against {otherwise.seconds * 1e3:.3g} ms with {otherwise.name}. "
        "Set model.attention_dropout=0 to use that."
    )
    return "auto"
