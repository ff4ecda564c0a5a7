"""Joining the other hosts of a run, and checking that they can work together."""

import contextlib
import logging
import os
import secrets
import time
from pathlib import Path

import jax

from jaxlm.errors import require
from jaxlm.parallel import mesh as devices
from jaxlm.util.console import log

SECONDS_TO_APPEAR = 10  # a network file system may be that slow to show a new file


def join(coordinator: str | None, num_processes: int | None, process_id: int | None) -> None:
    """Call it before JAX uses a device."""
    given = coordinator, num_processes, process_id
    if given == (None, None, None):
        return
    if coordinator == "auto":
        jax.distributed.initialize(num_processes=num_processes, process_id=process_id, local_device_ids=_own_gpus())
    else:
        require(None not in given, "Several hosts need --coordinator, --num_processes and --process_id together.")
        assert coordinator is not None and num_processes is not None and process_id is not None
        require(coordinator.rpartition(":")[2].isdecimal(), "--coordinator must be HOST:PORT, or auto.")
        require(0 <= process_id < num_processes, "--process_id must be from 0 to --num_processes - 1.")
        is_loopback = coordinator.startswith(("127.", "localhost:"))  # then nobody else should be able to join
        bind = coordinator if is_loopback else None
        jax.distributed.initialize(*given, cluster_detection_method="deactivate", coordinator_bind_address=bind)
    if jax.process_index():
        log.setLevel(logging.WARNING)


def _own_gpus() -> list[int] | None:
    """All of a node's GPUs, if this is its only task. JAX would give each task of a job one."""
    env = os.environ
    tasks = env.get("SLURM_NTASKS")
    nodes = env.get("SLURM_STEP_NUM_NODES") or env.get("SLURM_NNODES") or env.get("SLURM_JOB_NUM_NODES")
    is_alone = (tasks is not None and tasks == nodes) or env.get("OMPI_COMM_WORLD_LOCAL_SIZE") == "1"
    if not is_alone or "JAX_LOCAL_DEVICE_IDS" in env:
        return None
    if env.get("CUDA_VISIBLE_DEVICES"):
        count = len(env["CUDA_VISIBLE_DEVICES"].split(","))
    else:
        count = int(env.get("SLURM_GPUS_ON_NODE") or len(list(Path("/dev").glob("nvidia[0-9]*"))))
    return list(range(count)) or None


def require_joined() -> None:
    """A TPU pod's hosts see each other's devices without having joined, but cannot save a checkpoint."""
    require(
        jax.process_count() == 1 or jax.distributed.is_initialized(),
        f"This is one of {jax.process_count()} hosts, and they have not joined. Pass --coordinator=auto on each, "
        "or in Python call jax.distributed.initialize() first.",
    )


def require_shared(workdir: Path) -> None:
    """The first host writes a file, which all must see. It leaves nothing behind."""
    if jax.process_count() == 1:
        return
    probe = workdir / f".probe-{devices.highest(secrets.randbits(31))}"
    with contextlib.ExitStack() as undo:
        try:
            if devices.is_primary():
                for folder in reversed([x for x in (workdir, *workdir.parents) if not x.exists()]):
                    folder.mkdir()
                    undo.callback(folder.rmdir)
                probe.touch()
                undo.callback(probe.unlink)
        finally:
            devices.barrier()
            is_missing = devices.highest(not _appears(probe))
    require(not is_missing, f"Not every host sees the same {workdir}. Put the workdir on a shared file system.")


def _appears(path: Path) -> bool:
    deadline = time.monotonic() + SECONDS_TO_APPEAR
    while not path.exists():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.2)
        os.listdir(next(x for x in path.parents if x.exists()))  # NFS remembers a miss until its folder is read again
    return True
