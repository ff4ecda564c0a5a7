"""Settings for the whole process. Commands apply them; the Python interface leaves its caller's process alone."""

import contextlib
import ctypes
import gc
import importlib.util
import os
import platform
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxlm.util import cache
from jaxlm.util.console import log
from jaxlm.util.files import cache_dir

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # parameters of glibc's mallopt
_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
# In bytes. Keeping larger blocks can treble the peak memory: aligning a block leaves a sliver behind it, and while
# glibc's thread cache holds that, the freed block is too small for the next one of its size.
_LARGEST_KEPT = 2**27


def cache_compilations() -> None:
    """Keeps compiled programs between commands, unless the user has told JAX where to keep them."""
    import jax

    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_dir("compiled")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
        cache.trim()
        warnings.showwarning = _CacheFaults(cache_dir("compiled"))


class _CacheFaults:
    """JAX only warns of an entry that it cannot read or write, and never replaces a damaged one."""

    _FAULT = re.compile(r"Error (reading|writing) persistent compilation cache entry for '([^']*)': (.*)")

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._show_other = warnings.showwarning
        self._is_unwritable = False

    def __call__(self, message: Warning | str, *arguments: Any, **options: Any) -> None:
        fault = self._FAULT.match(str(message))
        if fault is None:
            self._show_other(message, *arguments, **options)
            return
        action, program, reason = fault.groups()
        try:
            # The warning names the program, but not which of its entries. A failed write may have left half of one.
            entries = [path for path in self._folder.glob("*-cache") if path.name.startswith(f"{program}-")]
            for entry in entries:
                entry.unlink(missing_ok=True)
        except OSError as error:
            entries, reason = [], str(error)
        if action == "reading" and entries:
            log.warning(f"A program in {self._folder} was damaged, and is compiled again. JAXLM_CACHE places that.")
        elif not self._is_unwritable:
            self._is_unwritable = True
            cache.warn_unwritable(reason)


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Keeps the garbage collector away from the libraries' objects, which never die. It saves about a second."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def use_huge_pages() -> None:
    """Speeds up training on a CPU by about a tenth, by starting this process again. Call it before doing anything.

    Scratch memory too large for `reuse_freed_memory` costs a page fault for every 4 kB, each step. glibc can ask for
    pages of 2 MB instead, but reads that setting only as a process starts.
    """
    setting = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    on_request = setting.exists() and "[madvise]" in setting.read_text()  # otherwise all processes have them, or none
    # A debugger, a profiler or any other program that runs this one in its own process must not be started again.
    own_process = sys.orig_argv[1 : -len(sys.argv[1:]) or None] in (
        sys.argv[:1],
        ["-m", "jaxlm"],
        ["-m", "jaxlm.train"],
    )
    if (
        on_request
        and own_process
        and _may_tune_malloc()
        and "GLIBC_TUNABLES" not in os.environ
        and "jax" not in sys.modules
    ):
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | _HUGE_PAGES)


def reuse_freed_memory() -> None:
    """Speeds up training on a CPU. Call it before JAX starts its threads.

    XLA allocates each step's scratch memory anew. By default glibc hands such blocks back to the kernel, and every
    step then pays a page fault for each of their pages. Only the main arena can keep large blocks.
    """
    if _may_tune_malloc():
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, 1)
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT)
        mallopt(_M_TRIM_THRESHOLD, 2 * _LARGEST_KEPT)


def release_freed_memory() -> None:
    """Hands back what compiling and loading have freed. A step's scratch memory is too large a block to reuse it."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _may_tune_malloc() -> bool:
    has_accelerator = any(importlib.util.find_spec(name) for name in ("jax_plugins", "libtpu"))
    on_cpu = os.environ.get("JAX_PLATFORMS") == "cpu" or not has_accelerator
    return on_cpu and platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ)
