"""CPU kernels in C++. Each is compiled on first use, where there is a compiler, and then cached."""

import ctypes
import functools
import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm.ops import kernels

_FOLDER = Path(__file__).parent
_TARGETS = {"scan": ("forward", "backward"), "product": ("float32", "int8")}  # by source file
_FLAGS = ["-O3", "-std=c++17", "-fopenmp-simd", "-fno-trapping-math", "-shared", "-fPIC", "-w"]
_BAND = 128  # lines of a matrix in a task, so that adding up the tasks' sums costs little


def is_available(name: str) -> bool:
    """Whether the program being traced can call the kernels of that source file."""
    return kernels.platform() == "cpu" and _load(name)


@functools.cache
def _load(name: str) -> bool:
    from jaxlm.util.cache import cached
    from jaxlm.util.console import log
    from jaxlm.util.files import digest

    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if shutil.which(compiler[0]) is None:
        log.info(f"The {name} kernel would be faster with a C++ compiler, and {compiler[0]} is not installed.")
        return False
    source = _FOLDER / f"{name}.cc"

    def compile_into(folder: Path) -> None:
        files = ["-I", jax.ffi.include_dir(), str(source), "-o", str(folder / "kernel.so")]
        subprocess.run([*compiler, *_FLAGS, *files], check=True, capture_output=True)

    code = source.read_text(), (_FOLDER / "kernel.h").read_text()
    key = digest(code, compiler, _FLAGS, jax.__version__, platform.platform())
    try:
        library = ctypes.CDLL(str(cached("kernels", key, compile_into) / "kernel.so"))
    except (OSError, subprocess.CalledProcessError) as error:
        log.info(f"Going on without the faster {name} kernel, which could not be built: {error}")
        return False
    for target in (f"jaxlm_{name}_{part}" for part in _TARGETS[name]):
        jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(library[target]), platform="cpu")
    return True


def in_place_of(plain: Callable, kernel: Callable) -> Callable:
    """`kernel`, but `plain`, which computes the same, for its derivative and for sharded arrays."""

    @jax.custom_jvp
    def function(*arrays: Any) -> Any:
        is_local = all(map(_is_local, jax.tree.leaves(arrays)))
        return kernel(*arrays) if is_local else plain(*arrays)

    function.defjvp(functools.partial(jax.jvp, plain))
    return function


def _is_local(x: Array) -> bool:
    """XLA cannot split a kernel, and a kernel does not say how its results vary over devices."""
    kind = jax.typeof(x)
    mesh = kind.sharding.mesh
    return not kind.manual_axis_type.varying and (mesh.size <= 1 or mesh.are_all_axes_manual)


def _call(target: str, shapes: list[tuple[int, ...]], *arrays: Array) -> list[Array]:
    results = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    return list(jax.ffi.ffi_call(f"jaxlm_{target}", results, vmap_method="sequential")(*arrays))


def product(rows: Array, matrix: Array, *, is_table: bool) -> Array:
    """float32 [rows, in] times a float32 or int8 [in, out], or times a table [out, in]."""
    lines, width = matrix.shape
    if rows.shape[1:] != (width if is_table else lines,):  # the kernel would read out of bounds
        raise TypeError(f"Cannot multiply rows of shape {rows.shape} by a matrix of shape {matrix.shape}.")
    if is_table:
        return _call(f"product_{matrix.dtype}", [(len(rows), lines)], rows, matrix)[0]
    bands = max(lines // _BAND, 2)
    (sums,) = _call(f"product_{matrix.dtype}", [(bands, len(rows), width)], rows, matrix)
    return sum(sums[1:], sums[0])


def scan_forward(gate_logits: Array, candidate: Array, h0: Array, reset: Array | None) -> Array:
    """minGRU's h, in float32."""
    arrays = _scan_arguments(gate_logits, candidate, h0, reset)
    return _call("scan_forward", [candidate.shape], *arrays)[0]


def scan_backward(
    gate_logits: Array, candidate: Array, h0: Array, reset: Array | None, h: Array, h_grad: Array
) -> tuple[Array, Array, Array]:
    """The gradients of the first three."""
    arrays = *_scan_arguments(gate_logits, candidate, h0, reset), h, h_grad.astype(jnp.float32)
    logits_grad, candidate_grad, h0_grad = _call("scan_backward", [h.shape, h.shape, h0.shape], *arrays)
    return logits_grad.astype(gate_logits.dtype), candidate_grad.astype(candidate.dtype), h0_grad


def _scan_arguments(gate_logits: Array, candidate: Array, h0: Array, reset: Array | None) -> tuple[Array, ...]:
    if reset is None:
        reset = jnp.zeros(candidate.shape[:2], bool)
    return gate_logits.astype(jnp.float32), candidate.astype(jnp.float32), h0, reset
