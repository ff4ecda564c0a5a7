"""Holds a fused kernel to the portable form, on this very device and at a call's own shapes."""

import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlm.ops import kernels
from jaxlm.ops.kernels import Call
from jaxlm.ops.mask import Mask

log = logging.getLogger("jaxlm")

TOLERANCES = {"float32": 1e-4, "bfloat16": 2e-2}  # of the error's norm over the result's
# Harsh inputs magnify any form's rounding. A kernel may have this many times the portable error.
HARSH_ALLOWANCE = 4
HARSH_SCORE = -200.0  # of attention. Its exponential is zero in float32.
TIMED_RUNS = 5


class Measured(NamedTuple):
    seconds: float
    error: float  # the largest among the results and the gradients
    harsh_error: float
    scratch: int  # bytes


class Rejected(Exception):
    """A kernel runs, but must not be used."""


def note_unused(name: str, call: Call, reason: object) -> None:
    first_line = str(reason).strip().partition("\n")[0]
    log.info(f"Not using {name} for {call.name}: {first_line}")


@functools.cache
def first_right(call: Call) -> str:
    """The kernel for a forward pass. Nothing is timed, so that every host and start picks alike."""

    def check() -> str:
        trial = Trial(call, backward=False)
        for name in kernels.candidates(call, kernels.platform()):
            try:
                trial.checked(name)
                return name
            except kernels.KernelUnavailable:
                continue  # it does not apply, which is no news
            except Exception as error:  # a kernel's compiler may raise anything
                note_unused(name, call, error)
        return "auto"

    # The caller is being traced. Another thread is not, so there the check can really run.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(check).result()


def as_function(call: Call, name: str, backward: bool = True) -> Callable[[tuple], list[Array]]:
    """A function of the call's arguments that gives its results and, if asked, their gradients."""

    def results_of(*arguments: Any) -> list[Array]:
        return jax.tree.leaves(kernels.TABLE[call.op][name](*arguments, **call.options))

    def run(arguments: tuple) -> list[Array]:
        with jax.default_matmul_precision("float32" if arguments[0].dtype == jnp.float32 else None):
            if not backward:
                return results_of(*arguments)
            results, pull_back = jax.vjp(results_of, *arguments)
            grads = jax.tree.leaves(pull_back([_pattern(x) for x in results]))
            return [*results, *filter(_is_float, grads)]

    return run


def _pattern(like: Array) -> Array:
    """A gradient for a result: irregular small whole numbers, which every dtype holds exactly."""
    index = jnp.arange(like.size, dtype=jnp.uint32).reshape(like.shape)
    bits = (index * index * jnp.uint32(0x9E3779B1) + index * jnp.uint32(0x7F4A7C15)) >> 28
    return bits.astype(like.dtype) - 8


@dataclasses.dataclass
class Trial:
    """Runs kernels on made-up inputs, mild and harsh, against the `reference` in float32."""

    call: Call
    single_documents: bool = False
    compiler_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    reference: str = "auto"
    backward: bool = True

    def checked(self, name: str) -> Measured:
        found = self.measure(name)
        tolerance = TOLERANCES[self.call.shapes[0].dtype.name]
        differ = "its values or gradients differ from the reference's by"
        if not found.error <= tolerance:
            raise Rejected(f"{differ} {found.error:.2g}.")
        if found.harsh_error <= tolerance:
            return found
        if not found.harsh_error <= HARSH_ALLOWANCE * self.portable.harsh_error:
            raise Rejected(f"on harsh inputs, {differ} {found.harsh_error:.2g}.")
        return found

    @functools.cached_property
    def portable(self) -> Measured:
        return self.measure("auto")

    def measure(self, name: str) -> Measured:
        function = jax.jit(as_function(self.call, name, self.backward))
        compiled = function.lower(self.call.shapes).compile(dict(self.compiler_options))
        mild, harsh = self._inputs
        results = compiled(mild)
        seconds = []
        for _ in range(TIMED_RUNS):
            began = time.perf_counter()
            again = jax.block_until_ready(compiled(mild))
            seconds.append(time.perf_counter() - began)
        must_repeat = self.compiler_options.get("xla_gpu_deterministic_ops")
        if must_repeat and not all(map(np.array_equal, results, again)):
            raise Rejected("its results vary from run to run, and train.deterministic is set.")
        error, harsh_error = map(_largest_error, (results, compiled(harsh)), self._expected)
        memory: Any = compiled.memory_analysis()
        return Measured(min(seconds), error, harsh_error, memory.temp_size_in_bytes)

    @functools.cached_property
    def _inputs(self) -> list[tuple]:
        return [jax.device_put(self._made_up(harsh)) for harsh in (False, True)]

    @functools.cached_property
    def _expected(self) -> list[list[np.ndarray]]:
        reference = jax.jit(as_function(self.call, self.reference, self.backward))
        widened = jax.tree.map(lambda x: x.astype(jnp.float32) if _is_float(x) else x, self._inputs)
        return [jax.device_get(reference(inputs)) for inputs in widened]

    def _made_up(self, harsh: bool) -> tuple:
        random = np.random.default_rng(0)

        def drawn(shape: Any) -> Any:
            if shape is None:
                return None
            if isinstance(shape, Mask):
                return _made_up_mask(shape, self.single_documents)
            if _is_float(shape):
                return random.standard_normal(shape.shape, np.float32)
            if shape.dtype == bool:  # resets, or a dense mask
                return random.random(shape.shape) < (0.01 if shape.ndim == 2 else 0.5)
            return jax.random.key(0)

        arrays = [drawn(shape) for shape in self.call.shapes]
        _shape_for(self.call, arrays, harsh)
        return jax.tree.map(lambda x, shape: x.astype(shape.dtype), tuple(arrays), self.call.shapes)


def _shape_for(call: Call, arrays: list[Any], harsh: bool) -> None:
    """Turns normal draws, in place, into inputs that suit the operation."""
    if call.op == "attention":
        queries, keys, *_ = arrays
        queries *= queries.shape[-1] ** -0.5 / call.options["scale"]
        if harsh:  # the scores of even heads are all very negative, and those of odd ones very large
            size = np.sqrt(-HARSH_SCORE / call.options["scale"])
            keys[..., 0] = size
            queries[:, 0::2, :, 0] = -size
            queries[:, 1::2, :, 0] = size
    elif call.op == "delta":
        _, keys, _, log_decay, strength, *_ = arrays
        if harsh:  # nearly equal keys, written at full strength, and memories that last or vanish
            keys[..., 0] += 20
        keys /= np.linalg.norm(keys, axis=-1, keepdims=True)
        log_decay[...] = np.where(log_decay > 2, -50, 0) if harsh else -0.05 * np.abs(log_decay)
        strength[...] = 1 if harsh else 1 / (1 + np.exp(-strength))
    elif harsh:  # a scan's gates are wide open or shut, with logits of up to a hundred
        arrays[0] *= 30


def _made_up_mask(shapes: Mask, single_documents: bool) -> Mask:
    """Rows that are packed and end in padding, full ones and empty ones."""

    def segments(rows: int, length: int) -> Any:
        fraction = np.arange(length) / length
        documents = 1 if single_documents else 1 + np.searchsorted([0.2, 0.5], fraction)
        kinds = [np.where(fraction < 0.9, documents, 0), np.ones(length), np.zeros(length)]
        chosen = np.array([kinds[row % len(kinds)] for row in range(rows)], np.int32)
        if shapes.has_gaps:
            chosen[:, 1::3] = 0
        return chosen

    (rows, time), (_, span) = shapes.segments.shape, shapes.key_segments.shape
    keys = segments(rows, span)
    if shapes.start is None:
        return dataclasses.replace(shapes, segments=segments(rows, time), key_segments=keys)
    start = max(span - time, 0) // 2
    queries: Any = np.pad(keys, ((0, 0), (0, time)))[:, start : start + time]
    starts: Any = np.full(rows, start)
    return dataclasses.replace(shapes, segments=queries, key_segments=keys, start=starts)


def _is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def _largest_error(results: list[Array], expected: list[np.ndarray]) -> float:
    """NaN if any result has one."""
    errors = [
        np.linalg.norm(np.asarray(got, np.float32) - want) / (np.linalg.norm(want) + 1e-30)
        for got, want in zip(results, expected, strict=True)
    ]
    return float(np.max(errors))
