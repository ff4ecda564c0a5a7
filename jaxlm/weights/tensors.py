"""Reads weight files one tensor at a time."""

import functools
import pickle
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)
import numpy as np
import safetensors

from jaxlm.errors import UserError, first_line, require
from jaxlm.util.files import read_json

WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_HALVES = {"BF16": "bfloat16", "torch.bfloat16": "bfloat16", "F16": "float16", "torch.float16": "float16"}
# Where trainers keep the state dict, beside their own state.
_STATE_KEYS = ("state_dict", "model_state_dict", "model", "module")


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]
    dtype: str = "float32"  # in its file: that, "bfloat16" or "float16"


def stored_dtype(tensors: Mapping[str, Tensor]) -> str:
    """That of a checkpoint's matrices, or float32 if they differ."""
    found = {x.dtype for x in tensors.values() if len(x.shape) == 2 and min(x.shape) > 1}
    return found.pop() if len(found) == 1 else "float32"


def grown(value: np.ndarray, shape: tuple[int, ...], *, with_zeros: bool = False) -> np.ndarray:
    """With room for new tokens. They get the old ones' mean, whose logit takes little probability."""
    for axis, size in enumerate(shape):
        if size > value.shape[axis]:
            mean = value.mean(axis, keepdims=True, dtype=np.float64).astype(value.dtype)
            new = np.zeros_like(mean) if with_zeros else mean
            value = np.concatenate([value, new.repeat(size - value.shape[axis], axis)], axis)
    return value


def first_file(folder: Path, names: Sequence[str]) -> Path | None:
    return next((folder / name for name in names if (folder / name).is_file()), None)


def has_all_shards(folder: Path) -> bool:
    path = first_file(folder, WEIGHT_FILES)
    if path is None or path.suffix != ".json":
        return path is not None
    return all((folder / name).is_file() for name in shard_names(path))


def open_tensors(folder: Path) -> dict[str, Tensor]:
    """The tensors of a model's folder, by their names in the file."""
    path = first_file(folder, WEIGHT_FILES)
    if path is None:
        raise UserError(f"{folder} has no weights: it needs model.safetensors or pytorch_model.bin.")
    tensors: dict[str, Tensor] = {}
    for name in shard_names(path) if path.suffix == ".json" else [path.name]:
        shard = folder / name
        require(shard.is_file(), f"{path} lists {name}, which is missing.")
        tensors |= open_file(shard)
    return tensors


def open_file(path: Path) -> dict[str, Tensor]:
    if path.suffix == ".safetensors":
        return _from_safetensors(path)
    return from_state_dict(load_torch(path), path)


def shard_names(index: Path) -> list[str]:
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(x, str) and Path(x).name == x for x in shards.values()):
        raise UserError(f"{index} should have a weight_map that names files in its own folder.")
    return sorted(set(shards.values()))


def read_tensor(path: Path, name: str) -> np.ndarray:
    """The file is mapped anew each time. Kept open, every page read would stay in memory."""
    with safetensors.safe_open(path, "numpy") as file:
        return file.get_tensor(name)


def _from_safetensors(path: Path) -> dict[str, Tensor]:
    tensors = {}
    try:
        with safetensors.safe_open(path, "numpy") as file:
            for name in file.keys():  # noqa: SIM118
                stored = file.get_slice(name)
                read = functools.partial(read_tensor, path, name)
                dtype = _HALVES.get(stored.get_dtype(), "float32")
                tensors[name] = Tensor(tuple(stored.get_shape()), read, dtype)
        return tensors
    except (safetensors.SafetensorError, OSError) as error:
        raise UserError(f"{path} is damaged or is not a safetensors file: {first_line(error)}") from error


def load_torch(path: Path) -> Any:
    """What `torch.save` wrote, provided that it is only tensors and plain values."""
    try:
        import torch
    except ImportError as error:
        raise UserError(f"Opening {path} needs PyTorch. Install jaxlm's `torch` extra.") from error
    try:
        # Not mapped: every page read would stay in memory until the last tensor is let go.
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(f"{path} is damaged, or holds Python objects that could run code if opened.") from error
    except Exception as error:  # a damaged file raises whatever the byte at hand leads to
        raise UserError(f"{path} is damaged or is not a PyTorch file: {first_line(error)}") from error


def from_state_dict(state: Any, path: Path) -> dict[str, Tensor]:
    """Each tensor is let go once it has been read, so the weights are not held twice."""
    if isinstance(state, Mapping):
        state = next((state[key] for key in _STATE_KEYS if isinstance(state.get(key), Mapping)), state)
    is_state = isinstance(state, Mapping) and all(hasattr(value, "numpy") for value in state.values())
    require(is_state, f"{path} does not hold a state dict of tensors.")
    return {
        name: Tensor(tuple(x.shape), functools.partial(_as_array, x), _HALVES.get(str(x.dtype), "float32"))
        for name, x in state.items()
    }


def _as_array(tensor: Any) -> np.ndarray:
    return (tensor.float() if tensor.is_floating_point() else tensor).detach().numpy()
