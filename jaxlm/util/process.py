"""Settings for the whole process. Commands apply them, and the Python interface does not."""

import contextlib
import ctypes
import gc
import importlib.util
import os
import platform
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxlm.util import cache
from jaxlm.util.files import cache_dir, why_unwritable

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # parameters of glibc's mallopt
_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
# In bytes. Keeping larger blocks can treble the peak memory: aligning a block leaves a sliver
# behind it, and while glibc's thread cache holds that, the freed block is too small to be reused.
_LARGEST_KEPT = 2**27
_IS_CHILD = "JAXLM_ENDS_WITH_STDIN"


def set_library_defaults() -> None:
    """Call it before the libraries are imported. What the user has set in the environment wins."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if sys.stderr is None or not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    # On a GPU, XLA keeps its autotuning results beside JAX's compiled programs. JAX only warns
    # of a cache that is damaged, full or read-only, but XLA fails the compilation.
    os.environ.setdefault("JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES", "none")


def avoid_unwritable_xla_caches() -> None:
    """For the Python interface, which turns XLA's caches off only where they would fail."""
    import jax

    folder = jax.config.values["jax_compilation_cache_dir"]
    if folder and "://" not in folder and why_unwritable(Path(folder)):
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")


def cache_compilations() -> None:
    """Keeps compiled programs between commands, unless the user has given JAX a folder for them."""
    import jax

    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    folder = cache_dir("programs")
    if reason := why_unwritable(folder):  # JAX would warn once for each program
        cache.warn_unwritable(reason)
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_compilation_cache_max_size", cache.size_limit() // 10)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.02)


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Keeps the garbage collector off the libraries' objects, which never die. It saves 1 s."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def start_child(command: Sequence[str]) -> subprocess.Popen[bytes]:
    """A process that calls `end_with_parent`. Its standard output is dropped."""
    env = os.environ | {_IS_CHILD: "1"}
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, env=env)


def end_with_parent() -> None:
    """However the parent ends, even by SIGKILL, the system closes its pipe to this process."""

    def watch() -> None:
        os.read(0, 1)
        os._exit(1)  # as safe as a kill, and it frees the workdir's lock at once

    if os.environ.pop(_IS_CHILD, None):
        threading.Thread(target=watch, daemon=True).start()


def use_huge_pages() -> None:
    """Speeds up training on a CPU by about a tenth, by starting this process again. Call it first.

    Scratch memory too large for `reuse_freed_memory` costs a page fault for every 4 kB, each step.
    glibc can ask for pages of 2 MB instead, but reads that setting only as a process starts.
    """
    setting = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    if not setting.exists() or "[madvise]" not in setting.read_text():
        return  # all processes have huge pages, or none can
    if "GLIBC_TUNABLES" in os.environ or "jax" in sys.modules or not _may_tune_malloc():
        return
    # A debugger or a profiler that runs this program in its own process must not be started again.
    flags = sys.argv[1:]
    launches = ([sys.argv[0]], ["-m", "jaxlm"], ["-m", "jaxlm.train"])
    if any(sys.orig_argv[1:] == launch + flags for launch in launches):
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | _HUGE_PAGES)


def reuse_freed_memory() -> None:
    """Speeds up training on a CPU. Call it before JAX starts its threads.

    XLA allocates each step's scratch memory anew. By default glibc hands such blocks back to the
    kernel, and each step then pays for their page faults. Only the main arena keeps large blocks.
    """
    if _may_tune_malloc():
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, 1)
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT)
        mallopt(_M_TRIM_THRESHOLD, 2 * _LARGEST_KEPT)


def release_freed_memory() -> None:
    """Hands back what compiling and loading have freed, which a step is too large to reuse."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _may_tune_malloc() -> bool:
    has_accelerator = any(importlib.util.find_spec(name) for name in ("jax_plugins", "libtpu"))
    on_cpu = os.environ.get("JAX_PLATFORMS") == "cpu" or not has_accelerator
    is_tuned = any(name.startswith("MALLOC_") for name in os.environ)
    return on_cpu and platform.libc_ver()[0] == "glibc" and not is_tuned
