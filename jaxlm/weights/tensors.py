"""Reads weight files one tensor at a time."""

import functools
import pickle
import re
from collections.abc import Callable, Collection, Mapping, Sequence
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
# DistributedDataParallel, torch.compile, FSDP and activation checkpointing, at any depth.
_WRAPPER = re.compile(r"(?<![^.])(module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]
    dtype: str = "float32"  # in its file: that, "bfloat16" or "float16"


Tensors = dict[str, Tensor]


def without_wrappers(name: str) -> str:
    return _WRAPPER.sub("", name)


def stored_dtype(tensors: Tensors) -> str:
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


def weight_files(folder: Path, formats: Sequence[str] = WEIGHT_FILES, listed: Collection[str] = ()) -> list[str]:
    """One file, or an index's shards: of the first format that is there, or is `listed`."""
    first = next((name for name in formats if name in listed or (folder / name).is_file()), None)
    if first is None or not first.endswith(".json"):
        return [first] if first else []
    shards = read_json(folder / first).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(x, str) and Path(x).name == x for x in shards.values()):
        raise UserError(f"{folder / first} should have a weight_map that names files in its own folder.")
    return sorted(set(shards.values()))


def has_all_shards(folder: Path) -> bool:
    names = weight_files(folder)
    return bool(names) and all((folder / name).is_file() for name in names)


def open_tensors(folder: Path, formats: Sequence[str] = WEIGHT_FILES) -> Tensors:
    """The tensors of a model's or an adapter's folder, by their names in the file."""
    names, whole = weight_files(folder, formats), [x for x in formats if not x.endswith(".json")]
    require(names, f"{folder} has no weights: it needs {' or '.join(whole)}.")
    tensors: Tensors = {}
    for name in names:
        path = folder / name
        require(path.is_file(), f"The index in {folder} lists {name}, which is missing.")
        if path.suffix == ".safetensors":
            tensors |= _from_safetensors(path)
        else:
            tensors |= from_state_dict(load_torch(path), path)
    return tensors


def read_tensor(path: Path, name: str) -> np.ndarray:
    """The file is mapped anew each time. Kept open, every page read would stay in memory."""
    with safetensors.safe_open(path, "numpy") as file:
        return file.get_tensor(name)


def _weight(path: Path, name: str, shape: Sequence[int], dtype: str, fetch: Callable[[], np.ndarray]) -> Tensor:
    """Whole numbers are refused only when read, as a buffer that is ignored may hold them."""

    def read() -> np.ndarray:
        value = fetch()
        is_float = value.dtype.kind not in "iub"
        require(is_float, f"{path}: {name} is {value.dtype}. Quantised weights are not supported.")
        return value

    return Tensor(tuple(shape), read, _HALVES.get(dtype, "float32"))


def _from_safetensors(path: Path) -> Tensors:
    tensors = {}
    try:
        with safetensors.safe_open(path, "numpy") as file:
            for name in file.keys():  # noqa: SIM118
                stored, fetch = file.get_slice(name), functools.partial(read_tensor, path, name)
                tensors[name] = _weight(path, name, stored.get_shape(), stored.get_dtype(), fetch)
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


def from_state_dict(state: Any, path: Path) -> Tensors:
    """Each tensor is let go once it has been read, so the weights are not held twice."""
    if isinstance(state, Mapping):
        state = next((state[key] for key in _STATE_KEYS if isinstance(state.get(key), Mapping)), state)
    is_state = isinstance(state, Mapping) and all(hasattr(value, "numpy") for value in state.values())
    require(is_state, f"{path} does not hold a state dict of tensors.")
    return {
        name: _weight(path, name, x.shape, str(x.dtype), functools.partial(_as_array, x)) for name, x in state.items()
    }


def _as_array(tensor: Any) -> np.ndarray:
    return (tensor.float() if tensor.is_floating_point() else tensor).detach().numpy()
