"""Several hosts: joining them, and all that they must agree on.

Every host must call the functions that agree, and in the same order. With one host they cost
nothing.
"""

import contextlib
import logging
import os
import secrets
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxlm.errors import TrainingError, UserError, require
from jaxlm.parallel.mesh import Mesh
from jaxlm.util.console import log

SECONDS_TO_APPEAR = 10  # a network file system may be that slow to show a new file


def is_primary() -> bool:
    """Whether this is the first host, which logs and writes."""
    return jax.process_index() == 0


def barrier() -> None:
    """Returns once every host has come this far."""
    _from_each_host(0)


def broadcast(value: int) -> int:
    """The first host's value."""
    return _from_each_host(value)[0]


def first_host_says(question: Callable[[], bool]) -> bool:
    """Only the first host asks, and it broadcasts the answer."""
    return bool(broadcast(question() if is_primary() else False))


def any_host(flag: bool) -> bool:
    """Whether the flag is set on any host."""
    return any(_from_each_host(flag))


def max_over_hosts(value: int) -> int:
    return max(_from_each_host(value))


def min_over_hosts(value: int) -> int:
    return min(_from_each_host(value))


def gather(tree: Any) -> Any:
    """The arrays in a form that this host can read whole: with several hosts, NumPy's."""
    if jax.process_count() == 1:
        return tree
    return multihost_utils.process_allgather(tree, tiled=True)


def gather_on_first(tree: Any) -> Any:
    """NumPy arrays on the first host, and None on the others. They travel one at a time."""

    def fetch(array: jax.Array) -> np.ndarray | None:
        whole = gather(array)
        return whole if is_primary() else None

    return jax.tree.map(fetch, tree)


@contextlib.contextmanager
def failing_together(elsewhere: Exception) -> Iterator[None]:
    """If the block fails on one host, the others raise `elsewhere` rather than wait for it."""
    try:
        yield
    except (UserError, TrainingError, OSError):
        any_host(True)
        raise
    if any_host(False):
        raise elsewhere


def _from_each_host(value: int) -> list[int]:
    """An all-gather of values that fit in 32 bits."""
    if jax.process_count() == 1:
        return [value]
    return multihost_utils.process_allgather(np.int32(value)).tolist()


class LateMax:
    """`max_over_hosts` for use in every step.

    Several hosts get the answer to the call before, so that none waits for another.
    """

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._largest = jax.jit(lambda values: values.max(), out_shardings=mesh.replicated)
        self._running: jax.Array | None = None

    def __call__(self, value: int) -> int:
        if self._mesh.is_local:
            return value
        earlier = self._running
        by_device = np.full((self._mesh.size, 1), value, np.int32)  # a host gives only its own rows
        self._running = self._largest(self._mesh.place_batch(by_device))
        return 0 if earlier is None else int(earlier)


def join(coordinator: str | None, num_processes: int | None, process_id: int | None) -> None:
    """Call it before JAX uses a device."""
    if (coordinator, num_processes, process_id) == (None, None, None):
        return
    if coordinator == "auto":
        jax.distributed.initialize(num_processes=num_processes, process_id=process_id, local_device_ids=_own_gpus())
    elif coordinator is None or num_processes is None or process_id is None:
        raise UserError("Several hosts need --coordinator, --num_processes and --process_id together.")
    else:
        _join_at(coordinator, num_processes, process_id)
    if not is_primary():
        log.setLevel(logging.WARNING)


def _join_at(coordinator: str, num_processes: int, process_id: int) -> None:
    port = coordinator.rpartition(":")[2]
    require(port.isdecimal(), "--coordinator must be HOST:PORT, or auto.")
    require(0 <= process_id < num_processes, "--process_id must be from 0 to --num_processes - 1.")
    is_loopback = coordinator.startswith(("127.", "localhost:"))  # then no other machine may join
    jax.distributed.initialize(
        coordinator,
        num_processes,
        process_id,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator if is_loopback else None,
    )


def _own_gpus() -> list[int] | None:
    """All of a node's GPUs, if this is its only task. JAX would give each task of a job one."""
    env = os.environ
    tasks = env.get("SLURM_NTASKS")
    nodes = env.get("SLURM_STEP_NUM_NODES") or env.get("SLURM_NNODES") or env.get("SLURM_JOB_NUM_NODES")
    is_alone_in_slurm = tasks is not None and tasks == nodes
    is_alone_in_mpi = env.get("OMPI_COMM_WORLD_LOCAL_SIZE") == "1"
    if not (is_alone_in_slurm or is_alone_in_mpi) or "JAX_LOCAL_DEVICE_IDS" in env:
        return None
    if env.get("CUDA_VISIBLE_DEVICES"):
        count = len(env["CUDA_VISIBLE_DEVICES"].split(","))
    else:
        count = int(env.get("SLURM_GPUS_ON_NODE") or len(list(Path("/dev").glob("nvidia[0-9]*"))))
    return list(range(count)) or None


def require_joined() -> None:
    """A TPU pod's hosts see each other's devices without joining, but cannot save a checkpoint."""
    require(
        jax.process_count() == 1 or jax.distributed.is_initialized(),
        f"This is one of {jax.process_count()} hosts, and they have not joined. Pass "
        "--coordinator=auto on each, or in Python call jax.distributed.initialize() first.",
    )


def require_shared(workdir: Path) -> None:
    """The first host writes a file, which all must see. It leaves nothing behind."""
    if jax.process_count() == 1:
        return
    probe = workdir / f".probe-{broadcast(secrets.randbits(31))}"
    with contextlib.ExitStack() as undo:
        try:
            if is_primary():
                for folder in reversed([x for x in (workdir, *workdir.parents) if not x.exists()]):
                    folder.mkdir()
                    undo.callback(folder.rmdir)
                probe.touch()
                undo.callback(probe.unlink)
        finally:
            barrier()
            is_missing = any_host(not _appears(probe))
    require(
        not is_missing,
        f"Not every host sees the same {workdir}. Put the workdir in a bucket, or on a shared file system.",
    )


def _appears(path: Path) -> bool:
    deadline = time.monotonic() + SECONDS_TO_APPEAR
    while not path.exists():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.2)
        # NFS remembers a miss until its folder is read again.
        os.listdir(next(x for x in path.parents if x.exists()))
    return True
