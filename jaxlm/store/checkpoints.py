"""Asynchronous Orbax checkpoints, each sealed with its files' checksums.

Orbax writes to `STEP.partial`. The checksums are then added and the folder is renamed to `STEP`, so a numbered folder
is whole, and any later change to it shows. Orbax alone would restore flipped bits as wrong weights.
"""

import contextlib
import json
import logging
import re
import shutil
import zlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from jaxlm.errors import TrainingError, UserError, first_line
from jaxlm.parallel.mesh import highest, is_primary
from jaxlm.store import orbax_paths
from jaxlm.util.console import log
from jaxlm.util.files import digest, read_json, sync, write_json
from jaxlm.util.full_disk import lack_of_room

SEAL = "seal.json"  # the checksums, and the run's progress: all that is not an array


class Checkpoints:
    """Keeps the latest `keep` checkpoints, and the one that was the best as of each of those."""

    def __init__(self, folder: Path, keep: int) -> None:
        self._folder, self._keep = folder.absolute(), keep
        self._orbax = ocp.AsyncCheckpointer(ocp.StandardCheckpointHandler())
        self._worker = ThreadPoolExecutor(1, "checkpoint")
        self._saving: Future[None] | None = None

    def steps(self) -> list[int]:
        return sorted(int(path.name) for path in self._folder.glob("*") if path.name.isdecimal())

    @property
    def is_busy(self) -> bool:
        return self._saving is not None and not self._saving.done()

    def save(self, step: int, state: Any, progress: Mapping[str, Any], then: Callable[[], None] | None = None) -> None:
        """Returns once the arrays are copied, so they may be donated.

        `progress` is JSON, and names `best_step`. `then` is called in the background, once the checkpoint is whole.
        """
        self.wait()
        partial, progress = self._folder / f"{step}.partial", json.loads(json.dumps(progress))
        arrays = _by_name(state)
        with self._explaining_failure(step), contextlib.ExitStack() as stack:
            stack.enter_context(_without_orbax_errors())
            path = stack.enter_context(orbax_paths.plain(self._folder)) / partial.name / "state"
            self._orbax.save(path, args=ocp.args.StandardSave(arrays))
            writing = stack.pop_all()

        def finish(names: set[str]) -> None:
            with self._explaining_failure(step):
                with writing:
                    self._orbax.wait_until_finished()
                    if is_primary():
                        _require_arrays(path, names)
                if is_primary():
                    _seal(partial, progress)
                    partial.rename(self._folder / str(step))
                    self._prune()
                if then is not None:
                    then()

        self._saving = self._worker.submit(finish, set(arrays))

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving is not None:
            saving.result()

    def check(self) -> None:
        """Raises if a save in the background has failed."""
        if self._saving is not None and self._saving.done():
            self.wait()

    def latest(self) -> tuple[int, dict[str, Any]] | None:
        """The newest undamaged checkpoint's step and progress. It changes nothing."""
        steps = self.steps()
        for step in reversed(steps):
            if (progress := self.verify(step)) is not None:
                return step, progress
        if steps:
            raise UserError(
                f"Every checkpoint in {self._folder} is damaged. Nothing was changed. "
                "Restore one from a copy, or start again in another workdir."
            )
        return None

    def verify(self, step: int) -> dict[str, Any] | None:
        """A checkpoint's progress, or None with a warning if it is damaged. All hosts must call it."""
        folder = self._folder / str(step)
        damage = _damage(folder) if is_primary() else None
        if highest(damage is not None):
            if is_primary():
                log.warning(f"The checkpoint of step {step} is damaged: {damage}")
            return None
        return read_json(folder / SEAL)["progress"]

    def restore(self, step: int, abstract: Any) -> Any:
        """The state, laid out as `abstract` says, whatever devices it was saved from."""
        target = _by_name(abstract)
        with orbax_paths.readable(self._folder / str(step) / "state") as path:
            arrays = self._orbax.restore(path, args=ocp.args.StandardRestore(target))
        return jax.tree.unflatten(jax.tree.structure(abstract), [arrays[name] for name in target])

    def rewind(self, step: int) -> None:
        """Clears unfinished saves, and sets aside the checkpoints after `step`, which were found damaged."""
        for path in list(self._folder.glob("*")):
            if re.fullmatch(r"\d+\.(partial|old)", path.name):
                shutil.rmtree(path)
            elif path.name.isdecimal() and int(path.name) > step:
                _set_aside(path)

    def close(self) -> None:
        try:
            self.wait()
        finally:
            self._worker.shutdown()

    @contextlib.contextmanager
    def _explaining_failure(self, step: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # TensorStore reports a full disk as a ValueError
            reason = lack_of_room(error) or first_line(error)
            raise TrainingError(f"Saving step {step} in {self._folder} failed: {reason}") from error

    def _prune(self) -> None:
        steps = self.steps()
        latest = steps[-self._keep :]
        seals = (self._folder / str(step) / SEAL for step in latest)
        kept = {*latest, *(_best_step(seal) for seal in seals)}
        for folder in (self._folder / str(step) for step in steps if step not in kept):
            if _damage(folder) is None:
                shutil.rmtree(folder.rename(folder.with_suffix(".old")))  # a half-deleted one must not look whole
            else:
                _set_aside(folder)


def read_weights(folder: Path) -> dict[str, np.ndarray]:
    """One checkpoint's weights, on the host. Its optimiser's state is not read."""
    if damage := _damage(folder):
        raise UserError(f"The checkpoint {folder} is damaged: {damage}")
    with orbax_paths.readable(folder / "state") as path:
        handler = ocp.PyTreeCheckpointHandler()
        stored = handler.metadata(epath.Path(path))
        names = [name for name in stored if name.startswith("params.")]
        wanted = {name: jax.ShapeDtypeStruct(stored[name].shape, stored[name].dtype) for name in names}
        on_host = dict.fromkeys(names, ocp.RestoreArgs(restore_type=np.ndarray))
        arrays = handler.restore(epath.Path(path), args=ocp.args.PyTreeRestore(wanted, on_host, partial_restore=True))
    return {name.removeprefix("params."): array for name, array in arrays.items()}


def _by_name(state: Any) -> dict[str, Any]:
    """A flat dict, so that the format does not depend on the classes that hold the arrays."""
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


@contextlib.contextmanager
def _without_orbax_errors() -> Iterator[None]:
    """Orbax logs a failed save with pages of traceback, and then raises the same error, which is reported."""

    def is_shown(record: logging.LogRecord) -> bool:
        return record.levelno < logging.ERROR or "orbax" not in record.pathname

    logger = logging.getLogger("absl")
    logger.addFilter(is_shown)
    try:
        yield
    finally:
        logger.removeFilter(is_shown)


def _require_arrays(state: Path, names: set[str]) -> None:
    """Opens every array that was just written, without reading its values."""
    found = ocp.StandardCheckpointHandler().metadata(epath.Path(state))
    if missing := [name for name in sorted(names) if name not in found or found[name].shape is None]:
        raise ValueError(f"what was written cannot be opened: it lacks {missing[0]}")


def _seal(folder: Path, progress: Mapping[str, Any]) -> None:
    files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    for path in files.values():
        sync(path)
    checksums = {name: _checksum(path) for name, path in files.items()}
    write_json(folder / SEAL, {"progress": progress, "files": checksums, "digest": digest(progress, checksums)})


def _checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            value = zlib.crc32(block, value)
    return value


def _damage(folder: Path) -> str | None:
    """What is wrong with a checkpoint, if anything."""
    try:
        seal = read_json(folder / SEAL)
        if seal.get("digest") != digest(seal.get("progress"), seal.get("files")):
            return f"{folder / SEAL} has been altered."
        changed = next((name for name, value in seal["files"].items() if _checksum(folder / name) != value), None)
        if changed is not None:
            return f"{folder / changed} has been cut short or altered."
        return orbax_paths.missing_arrays(folder / "state")
    except (UserError, OSError) as error:
        return str(error)


def _best_step(seal: Path) -> int | None:
    try:
        return read_json(seal)["progress"]["best_step"]
    except (UserError, KeyError, TypeError):
        log.warning(f"{seal} is damaged.")
        return None


def _set_aside(folder: Path) -> None:
    name = f"{folder.name}.damaged"
    while folder.with_name(name).exists():
        name += "_"
    log.warning(f"The damaged checkpoint is kept as {folder.rename(folder.with_name(name))}.")
