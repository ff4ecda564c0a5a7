"""A run's folder: its record, its lock and its metrics."""

import contextlib
import dataclasses
import importlib.metadata
import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import filelock

from jaxlm import plugins
from jaxlm.data.text.tokenizer import Tokenizer
from jaxlm.errors import UserError, require
from jaxlm.store.metrics import METRICS, read_metrics
from jaxlm.store.migrate import records
from jaxlm.store.mirror import Mirror
from jaxlm.store.record import RunRecord
from jaxlm.util import files

_LIBRARIES = "jaxlm jax flax optax orbax-checkpoint grain datasets tokenizers transformers"


class Workdir:
    def __init__(self, path: Path, mirror: Mirror | None = None) -> None:
        """With `mirror`, the run is in a bucket, and `path` is this host's copy of it."""
        self.path = path
        self.mirror = mirror
        self.checkpoints = path / "checkpoints"
        self.model = path / "model"
        self.adapter = path / "adapter"
        self.tokenizer = path / "tokenizer"
        self._config = path / "config.json"
        self._metrics = path / METRICS
        self._exported = self.checkpoints / "exported.json"

    @classmethod
    def of_model(cls, model: Path) -> Self | None:
        """The workdir that `model` is, or whose model/, adapter/ or checkpoints/STEP it is."""
        folder = model.resolve()
        if folder.parent.name == "checkpoints" and folder.name.isdecimal():
            folder = folder.parent.parent
        elif folder.name in ("model", "adapter") and not is_workdir(folder):
            folder = folder.parent
        return cls(folder) if is_workdir(folder) else None

    def record(self) -> RunRecord | None:
        """None if no run has started here."""
        require(not self.path.is_file(), f"The workdir {self.path} is a file, not a folder.")
        if not self._config.exists():
            ours = self.checkpoints, self.model, self.adapter, self.tokenizer, self._metrics
            found = ", ".join(path.name for path in ours if path.exists())
            require(not found, f"{self.path} has {found} but no config.json. Choose another workdir.")
            return None
        saved = files.read_json(self._config)
        require(
            files.describes_run(saved),
            f"{self._config} is not that of a jaxlm run. Choose another workdir.",
        )
        return records.run_record(saved, self.path)

    def require_plugins(self) -> None:
        """Names a missing plugin, before the config's unknown family gives a worse error."""
        record = self.record()
        if record is not None and self.has_progress:
            plugins.require_present(record.model.usage.plugins, self.path)

    @property
    def has_progress(self) -> bool:
        """Whether a checkpoint or a model is here, even damaged. If not, any config may take it."""
        finished = (path for path in self.checkpoints.glob("[0-9]*") if path.suffix != ".partial")
        return self.model.exists() or any(finished)

    @property
    def has_tokenizer(self) -> bool:
        try:
            Tokenizer.read(self.tokenizer)
        except UserError:
            return False
        return True

    def steps(self) -> list[int]:
        """Those that have a checkpoint, even a damaged one."""
        return sorted(int(x.name) for x in self.checkpoints.glob("*") if x.name.isdecimal())

    def lock(self) -> contextlib.AbstractContextManager:
        """Takes the lock, for a `with` to release. The system does so however the process ends."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            return filelock.FileLock(self.path / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            message = f"Another trainer is using {self.path}. Stop it, or choose another workdir."
            raise UserError(message) from None

    def start(self, record: RunRecord, tokenizer: Tokenizer, step: int) -> None:
        """Makes the folder that of a run at `step`, which is -1 before the first checkpoint."""
        for folder in (self.path, self.model, self.adapter, self.checkpoints):
            files.remove_staged(folder)
        if self.tokenizer.exists() and (step < 0 or not self.has_tokenizer):
            shutil.rmtree(self.tokenizer)  # it is another config's, or damaged
        versions = {name: _version(name) for name in _LIBRARIES.split()}
        files.write_json(self._config, dataclasses.replace(record, versions=versions).to_json())
        if not self.tokenizer.exists() or Tokenizer.read(self.tokenizer).size < tokenizer.size:
            with files.staged_folder(self.tokenizer) as staged:
                tokenizer.save(staged)
        self.checkpoints.mkdir(exist_ok=True)
        # Later steps are about to be run, and logged, again.
        kept = [row for row in read_metrics(self.path) if row["step"] <= step]
        files.write_text(self._metrics, "".join(map(_line, kept)))

    def log(self, row: Mapping[str, Any]) -> None:
        with self._metrics.open("a", encoding="utf-8") as file:
            file.write(_line(row))
            file.flush()
            os.fsync(file.fileno())  # no checkpoint may be ahead of the metrics

    def exported_step(self) -> int | None:
        """The step whose weights are in model/."""
        is_known = self._exported.exists() and (self.model / "model.safetensors").exists()
        return files.read_json(self._exported).get("step") if is_known else None

    def note_export(self, step: int | None) -> None:
        files.write_json(self._exported, {"step": step})


def is_workdir(folder: Path) -> bool:
    config = folder / "config.json"
    return config.is_file() and files.describes_run(files.read_json(config))


def _line(row: Mapping[str, Any]) -> str:
    return json.dumps(files.finite(row)) + "\n"


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:  # run from a checkout that is not installed
        return None
