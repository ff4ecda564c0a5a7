"""Settings for the whole process. Commands apply them; the Python interface leaves its caller's process alone."""

import ctypes
import importlib.util
import os
import platform

from jaxlm.files import cache_dir

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # parameters of glibc's mallopt
_LARGEST_KEPT = 2**29  # bytes. Larger blocks go back to the system, so that a big model's peak memory does not grow.


def cache_compilations() -> None:
    """Keeps compiled programs between commands, unless the user has told JAX where to keep them."""
    import jax

    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_dir("compiled")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def reuse_freed_memory() -> None:
    """Speeds up training on a CPU. Call it before JAX starts its threads.

    XLA allocates each step's scratch memory anew. By default glibc hands such blocks back to the kernel, and every
    step then pays a page fault for each of their pages. Only the main arena can keep large blocks.
    """
    has_accelerator = any(importlib.util.find_spec(name) for name in ("jax_plugins", "libtpu"))
    on_cpu = os.environ.get("JAX_PLATFORMS") == "cpu" or not has_accelerator
    if on_cpu and platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, 1)
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT)
        mallopt(_M_TRIM_THRESHOLD, 2 * _LARGEST_KEPT)
