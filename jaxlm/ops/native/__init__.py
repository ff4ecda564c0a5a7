"""A CPU kernel in C++. It is compiled on first use, where there is a compiler, and then cached."""

import ctypes
import functools
import os
import platform
import shlex
import shutil
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlm.util.arithmetic import ceil_div, round_up

_SOURCE = Path(__file__).with_name("int8.cc")
_TARGET = "jaxlm_int8_product"
_FLAGS = ["-O3", "-std=c++17", "-shared", "-fPIC", "-w"]
_TASK_BYTES = 2**17  # of the matrix. They stay in a core's cache for all the rows.
_LEAST_BAND = 64  # lines, so that adding up the tasks' sums costs little


@functools.cache
def is_available() -> bool:
    from jaxlm.util.cache import cached
    from jaxlm.util.console import log
    from jaxlm.util.files import digest

    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if shutil.which(compiler[0]) is None:
        log.info(f"int8 would decode faster with a C++ compiler, and {compiler[0]} is not installed.")
        return False

    def compile_into(folder: Path) -> None:
        log.info("Compiling the int8 kernel, once...")
        files = ["-I", jax.ffi.include_dir(), str(_SOURCE), "-o", str(folder / "kernel.so")]
        subprocess.run([*compiler, *_FLAGS, *files], check=True, capture_output=True)

    key = digest(_SOURCE.read_text(), _FLAGS, jax.__version__, platform.platform())
    try:
        library = ctypes.CDLL(str(cached("kernels", key, compile_into) / "kernel.so"))
    except (OSError, subprocess.CalledProcessError) as error:
        log.info(f"int8 decodes without its kernel, which could not be built: {error}")
        return False
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(library[_TARGET]), platform="cpu")
    return True


def int8_product(rows: Array, codes: Array, *, is_table: bool) -> Array:
    """float32 [rows, in] times int8 [in, out], or times a table [out, in]."""
    lines, width = codes.shape
    band = max(round_up(_TASK_BYTES // width, 8), _LEAST_BAND)
    shape = (len(rows), lines) if is_table else (ceil_div(lines, band), len(rows), width)
    call = jax.ffi.ffi_call(_TARGET, jax.ShapeDtypeStruct(shape, jnp.float32), vmap_method="sequential")
    sums = call(rows, codes, band=np.int64(band))
    return sums if is_table else sum(sums[1:], sums[0])
