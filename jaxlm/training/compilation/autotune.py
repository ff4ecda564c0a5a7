"""Picks the kernels that "auto" stands for on an accelerator, by trying each at the run's own shapes."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlm.data.batch import Batch
from jaxlm.errors import first_line
from jaxlm.evaluation.measure import full_precision, score
from jaxlm.models.params import Blueprint
from jaxlm.ops import Mask, kernels
from jaxlm.ops.kernels import Call
from jaxlm.util.console import log
from jaxlm.util.memory import device_memory

TOLERANCES = {"float32": 1e-4, "bfloat16": 2e-2}  # of the error's norm over the result's
TIMED_RUNS = 5
MOST_EXTRA_MEMORY = 0.1  # of the device's, over what the portable form takes


class Measured(NamedTuple):
    seconds: float  # forward and backward
    error: float  # the largest among the result and the gradients
    scratch: int  # bytes


class Rejected(Exception):
    """A kernel runs, but must not be used."""


def calls_of(blueprint: Blueprint, batch: Batch, dtype: str) -> dict[Call, str]:
    """The operations that training on a batch of [rows, time] calls, each with the kernel that the model asks for."""
    with kernels.recording() as calls:
        jax.eval_shape(
            lambda params, x: score(blueprint, params, x, dtype, key=jax.random.key(0)), blueprint.shapes, batch
        )
    return calls


def candidates(call: Call, platform: str, single_documents: bool) -> list[str]:
    return [
        name
        for name, kernel in kernels.TABLE[call.op].items()
        if kernel.tried_on == platform and (single_documents or not kernel.single_documents)
    ]


def choose(call: Call, names: list[str], single_documents: bool, compiler_options: Mapping[str, Any]) -> str:
    """The fastest of the named kernels that is right, or "auto" if none beats that. It says what it found."""
    if not names:
        return "auto"
    trial = Trial(call, single_documents, compiler_options)
    try:
        found = {"auto": trial.measure("auto")}
    except jax.errors.JaxRuntimeError as error:  # most likely out of memory, which the step will report
        log.info(f"No kernel is tried for {call.name}: {first_line(error)}")
        return "auto"
    most_scratch = found["auto"].scratch + MOST_EXTRA_MEMORY * (device_memory() or math.inf)
    for name in names:
        try:
            found[name] = trial.checked(name, most_scratch)
        except Exception as error:  # a kernel's compiler may raise anything
            note_unused(name, call, first_line(error))
    best = min(found, key=lambda name: found[name].seconds)
    times = ", ".join(f"{label(name)} {x.seconds * 1e3:.3g} ms" for name, x in found.items())
    log.info(f"Kernel for {call.name}: {label(best)} ({times})")
    return best


def note_unused(name: str, call: Call, reason: str) -> None:
    log.info(f"Not using {name} for {call.name}: {reason}")


def label(name: str) -> str:
    return "portable" if name == "auto" else name


def both_ways(call: Call, name: str) -> Callable[..., list[Array]]:
    """A function of (the call's arguments, a gradient for its result), which gives the result and their gradients."""

    def run(arguments: tuple, result_grad: Array) -> list[Array]:
        leaves, structure = jax.tree.flatten(arguments)
        floats = {i: x for i, x in enumerate(leaves) if _is_float(x)}

        def of_floats(floats: dict[int, Array]) -> Array:
            merged = jax.tree.unflatten(structure, [floats.get(i, x) for i, x in enumerate(leaves)])
            return kernels.TABLE[call.op][name](*merged, **call.options)

        with full_precision(leaves[0].dtype.name):
            result, pull_back = jax.vjp(of_floats, floats)
            return [result, *pull_back(result_grad.astype(result.dtype))[0].values()]

    return run


class Trial:
    """Runs kernels on made-up inputs of one call's shapes. They are held to the `reference` kernel in float32."""

    def __init__(
        self, call: Call, single_documents: bool, compiler_options: Mapping[str, Any], reference: str = "auto"
    ) -> None:
        self._call, self._single_documents = call, single_documents
        self._options, self._reference = dict(compiler_options), reference
        self._random = np.random.default_rng(0)

    def checked(self, name: str, most_scratch: float = math.inf) -> Measured:
        found = self.measure(name)
        if not found.error <= TOLERANCES[self._call.shapes[0].dtype.name]:
            raise Rejected(f"its values or gradients differ from the reference's by {found.error:.2g}.")
        if found.scratch > most_scratch:
            raise Rejected(f"it needs {found.scratch / 1e9:.1f} GB of scratch memory.")
        return found

    def measure(self, name: str) -> Measured:
        compiled = jax.jit(both_ways(self._call, name)).lower(*self._inputs).compile(self._options)
        results = jax.device_get(compiled(*self._inputs))
        seconds = []
        for _ in range(TIMED_RUNS):
            began = time.perf_counter()
            again = jax.block_until_ready(compiled(*self._inputs))
            seconds.append(time.perf_counter() - began)
        if self._options.get("xla_gpu_deterministic_ops") and not all(map(np.array_equal, results, again)):
            raise Rejected("its results vary from run to run, and train.deterministic is set.")
        error = np.max([_error(got, expected) for got, expected in zip(results, self._expected, strict=True)])
        memory: Any = compiled.memory_analysis()
        return Measured(min(seconds), float(error), memory.temp_size_in_bytes)

    @functools.cached_property
    def _inputs(self) -> tuple[tuple, Array]:
        shapes = self._call.shapes
        arguments = tuple(None if shape is None else self._made_up(shape) for shape in shapes)
        return jax.device_put((arguments, self._made_up(shapes[0])))  # a result is shaped as the first argument

    @functools.cached_property
    def _expected(self) -> list[np.ndarray]:
        wide = jax.tree.map(lambda x: x.astype(jnp.float32) if _is_float(x) else x, self._inputs)
        return jax.device_get(jax.jit(both_ways(self._call, self._reference))(*wide))

    def _made_up(self, shape: Any) -> Any:
        if isinstance(shape, Mask):
            return self._made_up_mask(shape)
        if _is_float(shape):
            return self._random.standard_normal(shape.shape, np.float32).astype(shape.dtype)
        if shape.dtype == bool:  # a scan's resets, or a dense mask
            return self._random.random(shape.shape) < (0.01 if shape.ndim == 2 else 0.5)
        return jax.random.key(0)

    def _made_up_mask(self, shapes: Mask) -> Mask:
        """Rows that end in padding, full ones and empty ones. Unless the run has none, the first kind is packed."""

        def segments(rows: int, length: int) -> Any:
            fraction = np.arange(length) / length
            documents = 1 if self._single_documents else 1 + np.searchsorted([0.2, 0.5], fraction)
            kinds = [np.where(fraction < 0.9, documents, 0), np.ones(length), np.zeros(length)]
            chosen = np.array([kinds[row % len(kinds)] for row in range(rows)], np.int32)
            if shapes.has_gaps:
                chosen[:, 1::3] = 0
            return chosen

        queries, keys = segments(*shapes.segments.shape), segments(*shapes.key_segments.shape)
        return dataclasses.replace(shapes, segments=queries, key_segments=keys)


def _is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def _error(got: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(got.astype(np.float32) - expected) / (np.linalg.norm(expected) + 1e-30))
