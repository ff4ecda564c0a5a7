"""A run's checkpoints, written in the background.

The arrays go to `STEP.partial`. The folder is then sealed and renamed to `STEP`, so a numbered
folder is whole, and any later change to it shows.
"""

import contextlib
import json
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxlm.errors import TrainingError, UserError, first_line, require
from jaxlm.models.params import TOKEN_TABLES
from jaxlm.parallel.hosts import any_host, failing_together, gather_on_first, is_primary
from jaxlm.store import orbax_io, seal
from jaxlm.store.migrate import records
from jaxlm.store.migrate.arrays import stored_names
from jaxlm.store.record import FORMAT_VERSION, RunRecord
from jaxlm.store.workdir import Workdir
from jaxlm.util.console import log
from jaxlm.util.full_disk import lack_of_room
from jaxlm.weights.tensors import grown

# What starts afresh when a checkpoint goes on with other data than it was trained on.
_ON_NEW_DATA = {"data": None, "best_step": None, "best_loss": None, "since_best": 0}
_LORA_ROWS = tuple(TOKEN_TABLES.values())


class Checkpoints:
    """Keeps the latest `keep` checkpoints, and the one that was the best as of each of those."""

    def __init__(self, workdir: Workdir, keep: int, record: RunRecord) -> None:
        self._folder = workdir.checkpoints.absolute()
        self._workdir, self._mirror = workdir, workdir.mirror
        # Hosts that meet in a bucket share no disk, so the first saves everyone's shards.
        self._gathers = workdir.mirror is not None and jax.process_count() > 1
        self._keep = keep
        self._record = record
        self._orbax = orbax_io.checkpointer(is_alone=self._gathers)
        self._worker = ThreadPoolExecutor(1, "checkpoint")
        self._saving: Future[None] | None = None

    def save(
        self,
        step: int,
        state: Any,
        progress: Mapping[str, Any],
        then: Callable[[], None] | None = None,
    ) -> None:
        """Returns once the arrays are copied, so they may be donated.

        `progress` is JSON. `then` is called in the background, once the checkpoint is whole.
        """
        self.wait()
        if self._gathers:
            state = gather_on_first(state)
            if not is_primary():
                return
        partial = self._folder / f"{step}.partial"
        stamp = {"format_version": FORMAT_VERSION, "data_edition": self._record.data_edition}
        progress = json.loads(json.dumps(progress)) | stamp  # a copy, as training goes on
        with self._explaining_failure(step):
            wait_for_arrays = orbax_io.start_saving(self._orbax, partial / "state", _by_name(state))

        def finish() -> None:
            with self._explaining_failure(step):
                wait_for_arrays()
                if is_primary():
                    seal.write(partial, progress)
                    partial.rename(self._folder / str(step))
                    self._prune()
                if then is not None:
                    then()
                if self._mirror is not None:
                    self._mirror.try_upload()

        self._saving = self._worker.submit(finish)

    def wait(self) -> None:
        """All hosts call it. Where only the first saves, the others learn here that it failed."""
        if not self._gathers:
            return self._join()
        with failing_together(TrainingError("The first host could not save. See its error.")):
            self._join()

    def check(self) -> None:
        """Raises if a save in the background has failed, unless hosts must hear that from `wait`."""
        if self._saving is not None and self._saving.done() and not self._gathers:
            self._join()

    def latest(self) -> tuple[int, dict[str, Any]] | None:
        """The newest undamaged checkpoint's step and progress. It changes nothing."""
        steps = self._workdir.steps()
        for step in reversed(steps):
            if (progress := self.verify(step)) is not None:
                return step, progress
        require(
            not steps,
            f"Every checkpoint in {self._folder} is damaged. Nothing was changed. "
            "Restore one from a copy, or start again in another workdir.",
        )
        return None

    def verify(self, step: int) -> dict[str, Any] | None:
        """A checkpoint's progress, or None with a warning if it is damaged. All hosts call it."""
        folder = self._folder / str(step)
        if self._mirror is not None:
            with failing_together(TrainingError(f"Another host could not download step {step}.")):
                self._mirror.download_checkpoint(step)
        damage = seal.damage(folder) if is_primary() else None
        if any_host(damage is not None):
            if is_primary():
                log.warning(f"The checkpoint of step {step} is damaged: {damage}")
            return None
        progress, data_edition = records.progress(seal.progress(folder), self._record)
        if data_edition != self._record.data_edition:
            progress |= _ON_NEW_DATA
        return progress

    def restore(self, step: int, abstract: Any, optax_paths: Mapping[str, str] | None = None) -> Any:
        """The arrays in `abstract`, laid out as it says, whatever devices they were saved from."""
        wanted = _by_name(abstract)
        may_grow = self._record.data_edition > 0  # new data may bring new tokens, and so new rows
        with orbax_io.readable(self._folder / str(step) / "state") as path:
            stored = orbax_io.shapes(path)
            new = {x for x in wanted.keys() - stored if may_grow and x.endswith(_LORA_ROWS)}
            names = stored_names(wanted.keys() - new, stored, optax_paths)
            short = {x for x in names if may_grow and stored[names[x]].shape != wanted[x].shape}
            arrays = orbax_io.read(path, {names[x]: wanted[x] for x in names.keys() - short})
            if short:
                arrays |= orbax_io.read(path, {names[x]: stored[names[x]] for x in short}, on_host=True)
        found = {name: arrays[names[name]] for name in names}
        for name in sorted(new | short):
            like = wanted[name]
            value = found.get(name, np.zeros(like.shape, like.dtype))
            value = grown(value, like.shape, with_zeros=name.endswith(_LORA_ROWS))
            found[name] = jax.make_array_from_callback(like.shape, like.sharding, value.__getitem__)
        return jax.tree.unflatten(jax.tree.structure(abstract), [found[name] for name in wanted])

    def rewind(self, step: int) -> None:
        """Clears unfinished saves, and sets aside the damaged checkpoints after `step`."""
        for path in list(self._folder.glob("*")):
            if re.fullmatch(r"\d+\.(partial|old)", path.name):
                shutil.rmtree(path)
            elif path.name.isdecimal() and int(path.name) > step:
                _set_aside(path)

    def close(self) -> None:
        with self._worker:
            self._join()

    def _join(self) -> None:
        saving, self._saving = self._saving, None
        if saving is not None:
            saving.result()

    @contextlib.contextmanager
    def _explaining_failure(self, step: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # TensorStore reports a full disk as a ValueError
            reason = lack_of_room(error) or first_line(error)
            raise TrainingError(f"Saving step {step} in {self._folder} failed: {reason}") from error

    def _prune(self) -> None:
        steps = self._workdir.steps()
        latest = steps[-self._keep :]
        best = [_best_step(self._folder / str(step)) for step in latest]
        for step in set(steps) - {*latest, *best}:
            folder = self._folder / str(step)
            # A mirror has only the seal of a checkpoint that it has not needed.
            if self._mirror is not None or seal.damage(folder) is None:
                # Renamed first, since a half-deleted one must not look whole.
                shutil.rmtree(folder.rename(folder.with_suffix(".old")))
            else:
                _set_aside(folder)


def read_weights(folder: Path) -> dict[str, np.ndarray]:
    """One checkpoint's weights, on the host. Its optimiser's state is not read."""
    if damage := seal.damage(folder):
        raise UserError(f"The checkpoint {folder} is damaged: {damage}")
    with orbax_io.readable(folder / "state") as path:
        stored = orbax_io.shapes(path)
        wanted = {name: x for name, x in stored.items() if name.startswith("params.")}
        arrays = orbax_io.read(path, wanted, on_host=True)
    return {name.removeprefix("params."): array for name, array in arrays.items()}


def _by_name(state: Any) -> dict[str, Any]:
    """A flat dict, so that the format does not depend on the classes that hold the arrays."""
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def _best_step(folder: Path) -> int | None:
    try:
        return seal.progress(folder)["best_step"]
    except (UserError, KeyError, TypeError):
        log.warning(f"{folder / seal.SEAL} is damaged.")
        return None


def _set_aside(folder: Path) -> None:
    name = f"{folder.name}.damaged"
    while folder.with_name(name).exists():
        name += "_"
    kept = folder.rename(folder.with_name(name))
    log.warning(f"The damaged checkpoint is kept as {kept}.")
