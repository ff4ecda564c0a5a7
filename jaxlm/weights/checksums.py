"""Notices damage to an export.

The weights carry their own checksum, so one rename replaces both. A run's model/ also lists those
of its other files, but for the ones that are the user's to edit. The first release wrote neither.
"""

import json
import os
import zlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import safetensors.numpy

from jaxlm.errors import UserError
from jaxlm.util.files import read_json, write_json
from jaxlm.weights.tensors import ADAPTER_CONFIG, read_tensor

WEIGHTS = "model.safetensors"
GENERATION = "generation_config.json"
CARD = "README.md"
LIST = "checksums.json"
EXPORTED = "checkpoints/exported.json"  # the step in model/, or null while that is being replaced
_KEY = "jaxlm_crc32"
_IN_EVERY_EXPORT = ("config.json", GENERATION, "tokenizer.json", "tokenizer_config.json")
_UNLISTED = (WEIGHTS, GENERATION, CARD, ADAPTER_CONFIG)
_LENGTH_BYTES = 8  # a safetensors file starts with the length of its JSON header


def save_weights(tensors: dict[str, np.ndarray], path: Path) -> None:
    """The same tensors, which must be contiguous, always give the same bytes."""
    metadata = {"format": "pt", _KEY: checksum(tensors[name] for name in sorted(tensors))}
    safetensors.numpy.save_file(tensors, path, metadata=metadata)
    with path.open("r+b") as file:  # safetensors writes the metadata's keys in a random order
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        header = json.loads(file.read(length)) | {"__metadata__": metadata}
        text = json.dumps(header, separators=(",", ":"), ensure_ascii=False)
        file.seek(_LENGTH_BYTES)
        file.write(text.encode().ljust(length))


def list_files(folder: Path) -> None:
    """Records the checksums of what is in `folder`."""
    names = sorted(x.relative_to(folder).as_posix() for x in folder.rglob("*") if x.is_file())
    write_json(folder / LIST, {x: _file_checksum(folder / x) for x in names if x not in _UNLISTED})


def owning_run(folder: Path) -> Path | None:
    """The workdir whose model/ this is, if it is one."""
    for path in (Path(os.path.abspath(folder)), folder.resolve()):  # either may be a link
        if path.name == "model" and (path.parent / EXPORTED).exists():
            return path.parent
    return None


def has_checksum(folder: Path) -> bool:
    return _stored_checksum(folder / WEIGHTS) is not None


def weights_damage(folder: Path, weights: str = WEIGHTS) -> str | None:
    """What is wrong with a folder's file of weights, if anything."""
    path = folder / weights
    if not path.is_file():
        return f"{path} is missing."
    try:
        # A run may replace the file while it is read, so a mismatch counts only in the same file.
        before = path.stat().st_ino
        if (stored := _stored_checksum(path)) is None:
            return None
        with safetensors.safe_open(path, "numpy") as file:
            names = sorted(file.keys())
        found = checksum(read_tensor(path, name) for name in names)
        is_sound = found == stored or path.stat().st_ino != before
    except safetensors.SafetensorError:
        is_sound = False
    return None if is_sound else f"{path} is damaged: it has been cut short or altered."


def run_damage(workdir: Path) -> str | None:
    """What is wrong with a run's model/, if anything."""
    folder = workdir / "model"
    listed = {}
    if (folder / LIST).exists():
        if not is_json(folder / LIST):
            return f"{folder / LIST} is damaged."
        # A kill during an export may have left some files new and some old, each of them whole.
        if not _is_being_replaced(workdir):
            listed = read_json(folder / LIST)
    for name in (*_IN_EVERY_EXPORT, *listed):
        path = folder / name
        if not path.is_file():
            return f"{path} is missing."
        if not (_file_checksum(path) == listed[name] if name in listed else is_json(path)):
            return f"{path} is damaged: it has been cut short or altered."
    return weights_damage(folder)


def is_as_listed(folder: Path) -> bool:
    """Whether a folder has its list of checksums, and those files are whole."""
    if not is_json(folder / LIST):
        return False
    return all(_file_checksum(folder / x) == y for x, y in read_json(folder / LIST).items())


def is_json(path: Path) -> bool:
    """False for a file that is missing, cut short or partly zeros."""
    try:
        read_json(path)
    except UserError:
        return False
    return True


def _is_being_replaced(workdir: Path) -> bool:
    return is_json(workdir / EXPORTED) and read_json(workdir / EXPORTED).get("step") is None


def _file_checksum(path: Path) -> int | None:
    return zlib.crc32(path.read_bytes()) if path.is_file() else None


def _stored_checksum(path: Path) -> str | None:
    with safetensors.safe_open(path, "numpy") as file:
        return (file.metadata() or {}).get(_KEY)


def checksum(arrays: Iterable[np.ndarray]) -> str:
    value = 0
    for array in arrays:
        value = zlib.crc32(array.reshape(-1).view(np.uint8).data, value)
    return f"{value:08x}"
