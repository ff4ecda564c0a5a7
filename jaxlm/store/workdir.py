"""A run's folder: what identifies the run, who may write to it, and its metrics."""

import contextlib
import importlib.metadata
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from jaxlm import plugins
from jaxlm.data.text.tokenizer import Tokenizer
from jaxlm.errors import UserError, require
from jaxlm.util.files import describes_run, finite, read_json, remove_staged, staged_folder, write_json, write_text
from jaxlm.weights.card import FIRST_FORMAT, FORMAT_VERSION, check_format

_LIBRARIES = ("jaxlm", "jax", "flax", "optax", "orbax-checkpoint", "grain", "datasets", "tokenizers", "transformers")
# Keys that may differ when a run is continued. Sources may move: the data is compared by its tokens.
_MAY_CHANGE = {
    "model": {"remat", "scan_layers", "scan", "attention"},
    "data": {"train", "validation", "retries", "encoding"},
    "train": {"steps", "epochs", "log_every", "eval_every", "eval_unit", "save_every", "sample_every", "eval_train"}
    | {"rouge_rows", "sample_prompt_tokens", "sample_tokens", "keep", "export", "max_skipped_steps", "deterministic"}
    | {"peak_tflops", "profile_at", "patience"},
}


class Workdir:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints, self.model, self.tokenizer = path / "checkpoints", path / "model", path / "tokenizer"
        self.adapter = path / "adapter"
        self._config, self._metrics = path / "config.json", path / "metrics.jsonl"
        self._exported = self.checkpoints / "exported.json"

    def saved(self) -> dict[str, Any] | None:
        """The content of config.json, or None if no run has started here."""
        require(self.path.is_dir() or not self.path.exists(), f"The workdir {self.path} is a file, not a folder.")
        if not self._config.exists():
            ours = (self.checkpoints, self.model, self.adapter, self.tokenizer, self._metrics)
            found = ", ".join(path.name for path in ours if path.exists())
            require(not found, f"{self.path} has {found} but no config.json. Choose another workdir.")
            return None
        saved = read_json(self._config)
        require(describes_run(saved), f"{self._config} is not that of a jaxlm run. Choose another workdir.")
        check_format(saved["format_version"], self.path)
        return saved

    def require_plugins(self) -> None:
        """Names the plugin that the run here needs, if that is missing, before a config stumbles over its absence."""
        if (saved := self.saved()) and self.has_progress:
            plugins.require_present(saved["resolved"]["model"]["usage"].get("plugins", {}), self.path)

    @property
    def has_progress(self) -> bool:
        """Whether a checkpoint or a model is here, damaged or not. If neither is, any config may take the folder."""
        kept = (path for path in self.checkpoints.glob("[0-9]*") if path.suffix != ".partial")
        return self.model.exists() or any(kept)

    @property
    def has_tokenizer(self) -> bool:
        try:
            Tokenizer.read(self.tokenizer)
        except UserError:
            return False
        return True

    def refuse_changes(self, saved: Mapping[str, Any], config: Mapping[str, Any]) -> None:
        """Raises if `config` would make a different run from the one that is here."""
        old, new = _identity(saved), _identity(json.loads(json.dumps(config)))
        if "base" in saved and new.get("model.pretrained"):  # it may move, as it is compared by its weights
            del old["model.pretrained"]
        changed = [
            f"{key} was {old[key]!r} and is now {new[key]!r}" for key in new if old.get(key, new[key]) != new[key]
        ]
        if changed:
            raise self.different_run("; ".join(changed[:6]) + (f"; and {len(changed) - 6} more" if changed[6:] else ""))

    def different_run(self, difference: str) -> UserError:
        return UserError(f"{self.path} holds a different run: {difference}. Undo that, or choose another workdir.")

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """The system releases the lock however the process ends."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / ".lock", blocking=False)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise UserError(f"Another trainer is using {self.path}. Stop it, or choose another workdir.") from None
        try:
            yield
        finally:
            lock.release()

    def start(self, description: Mapping[str, Any], tokenizer: Tokenizer, step: int) -> None:
        """Makes the folder that of a run at `step`, which is -1 before the first checkpoint."""
        for folder in (self.path, self.model, self.adapter, self.checkpoints):
            remove_staged(folder)
        if self.tokenizer.exists() and (step < 0 or not self.has_tokenizer):  # another config's, or damaged
            shutil.rmtree(self.tokenizer)
        versions = {name: _version(name) for name in _LIBRARIES}
        version = FORMAT_VERSION if "base" in description else FIRST_FORMAT
        write_json(self._config, {"format_version": version, **description, "versions": versions})
        if not self.tokenizer.exists():
            with staged_folder(self.tokenizer) as staged:
                tokenizer.save(staged)
        self.checkpoints.mkdir(exist_ok=True)
        # Later steps are about to be run, and logged, again.
        write_text(self._metrics, "".join(_line(row) for row in read_metrics(self.path) if row["step"] <= step))

    def log(self, row: Mapping[str, Any]) -> None:
        with self._metrics.open("a", encoding="utf-8") as file:
            file.write(_line(row))
            file.flush()
            os.fsync(file.fileno())  # no checkpoint may be ahead of the metrics

    def exported_step(self) -> int | None:
        """The step whose weights are in model/."""
        is_known = self._exported.exists() and (self.model / "model.safetensors").exists()
        return read_json(self._exported).get("step") if is_known else None

    def note_export(self, step: int | None) -> None:
        write_json(self._exported, {"step": step})


def read_metrics(workdir: Path) -> list[dict[str, Any]]:
    """The lines of metrics.jsonl, but for a last one that a kill cut short."""
    path, rows = workdir / "metrics.jsonl", []
    for number, line in enumerate(path.read_bytes().split(b"\n")[:-1] if path.exists() else [], 1):
        try:
            rows.append(json.loads(line))
        except ValueError as error:
            raise UserError(f"{path}, line {number}, is damaged. Delete that line.") from error
    return rows


def _line(row: Mapping[str, Any]) -> str:
    return json.dumps(finite(row)) + "\n"


def _identity(config: Mapping[str, Any]) -> dict[str, Any]:
    flat = {"seed": config["seed"]}
    for section in ("model", "tokenizer", "data", "optim", "train"):
        flat |= {
            f"{section}.{x}": value for x, value in config[section].items() if x not in _MAY_CHANGE.get(section, ())
        }
    for i, entry in enumerate(mixture := flat.pop("data.mixture")):
        flat |= {f"data.mixture[{i}].{key}": value for key, value in entry.items() if key not in ("source", "encoding")}
    return flat | {"the number of sources in data.mixture": len(mixture)}


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:  # run from a checkout that is not installed
        return None
