"""Refuses at once what cannot fit in memory, before the system swaps or kills the process."""

import os
import re
from pathlib import Path

import jax

from jaxlm.errors import UserError

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def device_memory() -> int | None:
    """The bytes that one device can hold, if that is known."""
    device = jax.local_devices()[0]
    if device.platform != "cpu":
        return (device.memory_stats() or {}).get("bytes_limit")
    if not hasattr(os, "sysconf"):
        return None
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for path in map(Path, _CONTAINER_LIMITS):
        if path.exists() and (text := path.read_text().strip()).isdecimal():
            limits.append(int(text))
    return min(limits)


def require_room(size: int, what: str, cure: str) -> None:
    room = device_memory()
    if room is not None and size > room:
        need = f"{what} need {size / 1e9:,.1f} GB of memory"
        raise UserError(f"{need}, and there is {room / 1e9:,.1f} GB. {cure}")


def is_out_of_memory(error: BaseException) -> bool:
    """JAX raises several classes of error for that."""
    says_so = re.search("RESOURCE_EXHAUSTED|[Oo]ut of memory", str(error))
    return isinstance(error, MemoryError) or says_so is not None
