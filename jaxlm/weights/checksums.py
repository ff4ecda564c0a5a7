"""Notices damage to an export.

The weights carry their own checksum, so one rename replaces both. A run's model/ also lists those
of its other files, but for the ones that are the user's to edit. The first release wrote neither.
"""

import errno
import json
import os
import zlib
from collections.abc import Iterable
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from jaxlm.errors import UserError, require
from jaxlm.util.files import file_checksum, read_json, write_json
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


def save_weights(tensors: dict[str, np.ndarray], path: Path, dtype: str = "float32") -> None:
    """The same tensors always give the same bytes."""
    for name, value in tensors.items():
        too_large = dtype == "float16" and np.abs(value).max() > np.finfo(np.float16).max
        require(not too_large, f"{name} has values that float16 cannot hold. Use bfloat16.")
    # safetensors writes a transposed view's memory as it lies, so each tensor is made contiguous.
    tensors = {name: np.asarray(x, jnp.dtype(dtype), order="C") for name, x in tensors.items()}
    metadata = {"format": "pt", _KEY: checksum(tensors[name] for name in sorted(tensors))}
    path.touch()
    usual_mode = path.stat().st_mode
    try:
        safetensors.numpy.save_file(tensors, path, metadata=metadata)
    except safetensors.SafetensorError as error:
        raise OSError(errno.EIO, str(error), str(path)) from error
    path.chmod(usual_mode)  # safetensors makes it private
    with path.open("r+b") as file:  # safetensors writes the metadata's keys in a random order
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        header = json.loads(file.read(length)) | {"__metadata__": metadata}
        text = json.dumps(header, separators=(",", ":"), ensure_ascii=False)
        file.seek(_LENGTH_BYTES)
        file.write(text.encode().ljust(length))


def list_files(folder: Path) -> None:
    """Records the checksums of what is in `folder`."""
    names = sorted(x.relative_to(folder).as_posix() for x in folder.rglob("*") if x.is_file())
    write_json(folder / LIST, {x: file_checksum(folder / x) for x in names if x not in _UNLISTED})


def owning_run(folder: Path) -> Path | None:
    """The workdir whose model/ this is, if it is one."""
    for path in (Path(os.path.abspath(folder)), folder.resolve()):  # either may be a link
        if path.name == "model" and (path.parent / EXPORTED).exists():
            return path.parent
    return None


def has_checksum(folder: Path) -> bool:
    with safetensors.safe_open(folder / WEIGHTS, "numpy") as file:
        return _KEY in (file.metadata() or {})


def weights_damage(folder: Path, weights: str = WEIGHTS) -> str | None:
    """What is wrong with a folder's file of weights, if anything."""
    path = folder / weights
    if not path.is_file():
        return f"{path} is missing."
    try:
        # A run may replace the file while it is read, so a mismatch counts only in the same file.
        before = path.stat().st_ino
        with safetensors.safe_open(path, "numpy") as file:
            stored, names = (file.metadata() or {}).get(_KEY), sorted(file.keys())
        if stored is None:
            return None
        found = checksum(read_tensor(path, name) for name in names)
        is_sound = found == stored or path.stat().st_ino != before
    except safetensors.SafetensorError:
        is_sound = False
    return None if is_sound else f"{path} is damaged: it has been cut short or altered."


def run_damage(workdir: Path) -> str | None:
    """What is wrong with a run's model/, if anything."""
    folder = workdir / "model"
    has_list = (folder / LIST).exists()
    if has_list and not is_json(folder / LIST):
        return f"{folder / LIST} is damaged."
    # A kill during an export may have left some files new and some old, each of them whole.
    is_being_replaced = is_json(workdir / EXPORTED) and read_json(workdir / EXPORTED).get("step") is None
    listed = read_json(folder / LIST) if has_list and not is_being_replaced else {}
    for name in (*_IN_EVERY_EXPORT, *listed):
        path = folder / name
        if not path.is_file():
            return f"{path} is missing."
        if not (file_checksum(path) == listed[name] if name in listed else is_json(path)):
            return f"{path} is damaged: it has been cut short or altered."
    return weights_damage(folder)


def is_as_listed(folder: Path) -> bool:
    """Whether a folder has its list of checksums, and those files are whole."""
    if not is_json(folder / LIST):
        return False
    listed = read_json(folder / LIST)
    return all((folder / x).is_file() and file_checksum(folder / x) == listed[x] for x in listed)


def is_json(path: Path) -> bool:
    """False for a file that is missing, cut short or partly zeros."""
    try:
        read_json(path)
    except UserError:
        return False
    return True


def checksum(arrays: Iterable[np.ndarray]) -> str:
    value = 0
    for array in arrays:
        value = zlib.crc32(array.reshape(-1).view(np.uint8).data, value)
    return f"{value:08x}"
