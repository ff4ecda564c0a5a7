"""Opens any MODEL: a workdir or a checkpoint in it, a folder, an adapter, a Hub id or a file.

This module finds the files and reads our records in them. `weights.load` reads the rest.
"""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from jaxlm.data.text.tokenizer import Tokenizer
from jaxlm.errors import UserError, require
from jaxlm.models.params import TOKEN_TABLES, Blueprint, Params
from jaxlm.ops import quantized
from jaxlm.store.bases import base_of, changed_option, reference_to
from jaxlm.store.copies import local_model
from jaxlm.store.migrate import records
from jaxlm.store.record import Reference
from jaxlm.store.workdir import Workdir, is_workdir
from jaxlm.util import notices
from jaxlm.util.buckets import is_url
from jaxlm.util.files import read_json
from jaxlm.weights import checksums, folders, load
from jaxlm.weights.adapter import PeftAdapter
from jaxlm.weights.card import Base, Usage
from jaxlm.weights.download import download
from jaxlm.weights.load import Stored
from jaxlm.weights.tensors import ADAPTER_CONFIG, ADAPTER_FILES, Tensor, grown

Role = Literal["base", "starting model", "teacher"]


def open_model(name: str | Path, tokenizer: str | Path | None = None, *, needs_weights: bool = True) -> Stored:
    """`tokenizer`, a Hub id or a folder, is for a model that has none of its own.

    Without `needs_weights` none are downloaded from the Hub, and the result may have no tensors.
    """
    path, where = local_model(name), str(name)
    tokenizer = folders.tokenizer_source(tokenizer)
    if _holds_checkpoints(path.resolve()):
        raise UserError(f"{name} holds several checkpoints. Add one's step to the path. {_steps(path)}")
    if _holds_checkpoints(path.resolve().parent):
        return _open_checkpoint(path.resolve())
    if path.is_file() and not folders.stands_for_its_folder(path):
        return load.open_torch_file(path, tokenizer)

    folder = _locate(str(path) if is_url(name) else where, with_weights=needs_weights)
    hub_id = "" if path.exists() else where
    adapter = PeftAdapter(folder, where) if folders.has_adapter(folder) else None
    folders.warn_of_adapters_inside(folder)
    own = {}
    if adapter is not None:
        file = folder / folders.ADAPTER_USAGE
        own = read_json(file) if file.is_file() else {}
        base, folder = _find_base(adapter, records.usage(own, where).adapts, where)
        if not (hub_id or is_url(base) or Path(base).exists()):
            hub_id = base

    usage = saved_usage(folder, where)
    usage = dataclasses.replace(usage, base_model=hub_id or usage.base_model)
    if adapter is not None:
        usage = dataclasses.replace(usage, run=None)  # that run made only the base
        usage = dataclasses.replace(records.usage(own, where, base=usage), adapts=None)
    return load.open_folder(folder, where, usage, adapter, tokenizer, needs_weights=needs_weights)


def saved_usage(folder: Path, where: object) -> Usage:
    return records.usage(read_json(folder / "config.json"), where)


class Needed:
    """A model that a run needs and does not store, to be found again by its weights."""

    def __init__(self, role: Role, reference: Reference, name: str | None, tokenizer: str) -> None:
        """`name` is where it is now said to be."""
        self._role, self._reference, self._tokenizer = role, reference, tokenizer
        self._name = name = name or reference.name
        self._is_as_named = name == reference.name and not Path(name).expanduser().exists()
        self._run = "LoRA run" if role == "base" else "run"
        key = "objective.teacher" if role == "teacher" else "model.pretrained"
        self._cure = f"Set {key} to a copy of the model that the run began with."

    def open(self) -> Stored:
        """What the name now holds. Of the Hub, that is the commit that the run began with."""
        try:
            return open_model(self._place(), self._tokenizer)
        except UserError as error:
            need = f"A {self._run} needs its {self._role}, {self._reference.name}, to continue."
            raise UserError(f"{need} {error} {self._cure}") from error

    def read(self, blueprint: Blueprint, place: Callable[..., Any], dtype: str = "float32") -> tuple[Reference, Params]:
        """Returns where the weights are now, and the weights. Other ones are refused."""
        reference, name, stored = self._reference, self._name, self.open()
        other = f"The weights of {name} are not those that this {self._run} began with. {self._cure}"
        expected = blueprint.without_adapters().with_options(vocab_size=reference.vocab_size)
        require(stored.card.blueprint.shapes == expected.shapes, other)
        change = changed_option(base_of(reference, blueprint), stored.card.blueprint)
        require(not change, f"{name} is not the model that this {self._run} began with: {change}. {self._cure}")
        weights = stored.read(blueprint, place, dtype)
        require(stored.checksum == reference.checksum, other)
        if self._is_as_named:
            return dataclasses.replace(reference, path=str(stored.path)), weights
        return reference_to(name, stored, blueprint), weights

    def _place(self) -> Path | str:
        reference = self._reference
        if not self._is_as_named or is_url(self._name):
            return self._name
        if reference.is_on_hub and not Path(reference.path).exists():
            return download(reference.name, lambda folder: None, revision=reference.commit)
        return Path(reference.path)


def _locate(name: str, revision: str | None = None, *, with_weights: bool = True) -> Path:
    """The folder that holds a model or an adapter, checked for damage."""
    path = local_model(name)
    if not path.exists():
        return load.download_model(name, revision, with_weights=with_weights)
    folder = path.parent if path.is_file() else path
    if (workdir := checksums.owning_run(folder)) is not None:
        return _model_of_run(workdir)
    if is_workdir(folder):
        has_saved = (folder / "model").is_dir() or (folder / checksums.EXPORTED).exists()
        require(has_saved, f"The run in {name} has not saved a model yet.")
        return _model_of_run(folder)
    if not folders.has_adapter(folder):
        if not folders.has_weights(folder):
            folders.refuse_parent_of_checkpoints(folder, name)
        if not (folder / "config.json").is_file():
            folders.warn_of_adapters_inside(folder)
            raise UserError(f"{name} is not a model or a workdir: it has no config.json.")
    for weights in (checksums.WEIGHTS, ADAPTER_FILES[0]):
        if (folder / weights).is_file() and (damage := checksums.weights_damage(folder, weights)):
            raise UserError(f"{damage} Restore it from a copy, or save the model again.")
    return folder


def _model_of_run(workdir: Path) -> Path:
    folder = workdir / "model"
    if checksums.is_json(folder / "config.json"):
        saved_usage(folder, workdir)  # refuses a later format, which may have other checksums
    if damage := checksums.run_damage(workdir):
        cure = f"Run the train command again: it rebuilds {folder} from the checkpoints."
        raise UserError(f"{damage} {cure}")
    return folder


def _find_base(adapter: PeftAdapter, known: Base | None, where: str) -> tuple[str, Path]:
    """The name and the folder of the first place that holds the model that it adapts."""
    if folders.has_weights(adapter.folder) and (adapter.folder / "config.json").is_file():
        places = [str(adapter.folder)]
    else:
        places = adapter.bases()
    workdir = Workdir.of_model(adapter.folder)
    if workdir and (record := workdir.record()) and record.base:
        known = known or Base(record.base.checksum, record.model.options)
        if is_url(record.base.name):
            places = [record.base.name]
        elif not record.base.is_on_hub and Path(record.base.path).exists():
            places = [x for x in (*places, record.base.path) if Path(x).exists()]
    errors = []
    for place in places if known else places[:1]:
        try:
            folder = _locate(place, adapter.revision)
            _require_base(folder, adapter, known)
            return place, folder
        except UserError as error:
            errors.append(error)
    raise UserError(
        f"{where} adapts {places[0]}, the base_model_name_or_path in its {ADAPTER_CONFIG}. {errors[0]}"
    ) from errors[0]


def _require_base(folder: Path, adapter: PeftAdapter, known: Base | None) -> None:
    is_plain = folder == adapter.folder or not folders.has_adapter(folder)
    require(is_plain, "That has an adapter too: merge it first, with `jaxlm convert`.")
    load.refuse_quantised(read_json(folder / "config.json"), "That")
    if known is None:
        return
    blueprint, checksum = load.identify(folder, str(folder))
    change = changed_option(known, blueprint) if checksum == known.checksum else "its weights have changed"
    cure = "Name a copy of the model as it was."
    require(not change, f"That is not the model that it was trained on: {change}. {cure}")


def _holds_checkpoints(folder: Path) -> bool:
    return folder.name == "checkpoints" and is_workdir(folder.parent)


def _steps(checkpoints: Path) -> str:
    steps = Workdir(checkpoints.resolve().parent).steps()
    return f"It has {notices.some(list(map(str, steps)), 20) or 'none yet'}."


def _open_checkpoint(folder: Path) -> Stored:
    from jaxlm.store.checkpoints import read_weights  # Orbax is slow to import

    require(
        folder.name.isdecimal() and folder.is_dir(),
        f"The run has no checkpoint {folder.name}. {_steps(folder.parent)} See train.keep.",
    )
    workdir = Workdir(folder.parent.parent)
    record = workdir.record()
    assert record is not None
    card = record.model.card(Tokenizer.read(workdir.tokenizer), workdir.path)
    card = dataclasses.replace(card, blueprint=card.blueprint.with_default_kernels())
    weights = read_weights(folder)
    if (base := record.base) is not None:
        base_name = base.path if Path(base.path).exists() else base.name
        needed = Needed("base", base, base_name, record.config["tokenizer.name"])
        # Rounded as the run held them.
        kind = record.config["model.frozen_dtype"]
        held = dataclasses.replace(card.blueprint, lora_rank=1, quantized=kind if kind in quantized.KINDS else "")
        dtype = "bfloat16" if kind == "bfloat16" else "float32"
        _, frozen = needed.read(held, lambda name, value: value, dtype)  # left on the host
        weights |= frozen

    rank = record.config["model.lora_rank"]
    scale = record.config["model.lora_alpha"] / rank if rank else 0
    adapted = dataclasses.replace(card.blueprint, lora_scale=scale, lora_rows=record.lora_rows)
    tensors = {}
    for name, x in card.blueprint.shapes.items():
        if name in weights and record.data_edition and "vocab" in card.blueprint.kinds[name].axes:
            weights[name] = grown(weights[name], x.shape)  # later data may have brought new tokens
        require(
            name in weights and weights[name].shape == x.shape,
            f"{folder} has no {name} of shape {list(x.shape)}, which its model now needs.",
        )
        read = functools.partial(adapted.take_merged, weights, name)
        # A LoRA run reads its base's tables twice. Other weights are let go once they are read.
        tensors[name] = Tensor(x.shape, functools.cache(read) if name in TOKEN_TABLES else read)
    return Stored(card, tensors, folder, has_adapter=bool(rank))
