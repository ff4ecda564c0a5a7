"""Opens any MODEL: what `weights.load` opens, and a checkpoint that a run has kept, WORKDIR/checkpoints/STEP."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import numpy as np

from jaxlm.data.text.tokenizer import Tokenizer
from jaxlm.errors import UserError, require
from jaxlm.store.workdir import Workdir
from jaxlm.util import notices
from jaxlm.util.files import run_description
from jaxlm.weights import load
from jaxlm.weights.card import Card
from jaxlm.weights.load import Stored
from jaxlm.weights.tensors import Tensor


def open_model(name: str | Path, tokenizer: str | Path | None = None) -> Stored:
    folder = Path(name).expanduser().resolve()
    if _is_checkpoints(folder):
        raise UserError(f"{name} holds several checkpoints. Add one's step to the path. {_kept(folder)}")
    if not is_checkpoint(folder):
        return load.open_model(name, tokenizer)
    is_kept = folder.name.isdecimal() and folder.is_dir()
    require(is_kept, f"The run has no checkpoint {folder.name}. {_kept(folder.parent)} See train.keep.")
    return _open_checkpoint(folder, Workdir(folder.parent.parent))


def is_checkpoint(path: Path) -> bool:
    return _is_checkpoints(path.parent)


def _is_checkpoints(folder: Path) -> bool:
    return folder.name == "checkpoints" and bool(run_description(folder.parent))


def _kept(checkpoints: Path) -> str:
    steps = sorted(int(path.name) for path in checkpoints.glob("*") if path.name.isdecimal())
    return f"It has {notices.some(list(map(str, steps)), 20) or 'none yet'}."


def _open_checkpoint(folder: Path, workdir: Workdir) -> Stored:
    from jaxlm.store.base_model import BaseModel  # which opens its base with this module
    from jaxlm.store.checkpoints import read_weights  # Orbax is slow to import

    saved = workdir.saved() or {}
    card = Card.from_json(saved["resolved"]["model"], Tokenizer.read(workdir.tokenizer), str(workdir.path))
    card = dataclasses.replace(card, blueprint=card.blueprint.with_default_kernels())
    weights = read_weights(folder)
    if "base" in saved:
        weights |= BaseModel(**saved["base"]).weights_for(card.blueprint, saved["tokenizer"]["name"])
    rank = saved["model"]["lora_rank"]
    scale = saved["model"]["lora_alpha"] / rank if rank else 0
    tensors = {
        name: Tensor(x.shape, functools.partial(_take, weights, name, scale))
        for name, x in card.blueprint.shapes.items()
    }
    for name, tensor in tensors.items():
        fits = name in weights and weights[name].shape == tensor.shape
        require(fits, f"{folder} has no {name} of shape {list(tensor.shape)}, which its model now needs.")
    return Stored(card, tensors, folder, has_adapter=bool(rank))


def _take(weights: dict[str, Any], name: str, lora_scale: float) -> np.ndarray:
    """Removes a weight, and returns it with any adapter merged."""
    value, layer = np.asarray(weights.pop(name)), name.removesuffix(".kernel")
    if f"{layer}.adapter.down" not in weights:
        return value
    return value + np.float32(lora_scale) * weights[f"{layer}.adapter.down"] @ weights[f"{layer}.adapter.up"]
