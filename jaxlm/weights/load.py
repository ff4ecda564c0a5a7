"""Reads a model's folder, in our layout or in transformers'. No repository's code is run."""

import dataclasses
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxlm import plugins
from jaxlm.data.text.tokenizer import Tokenizer
from jaxlm.errors import require
from jaxlm.models.params import Blueprint, Params
from jaxlm.util.console import log
from jaxlm.util.files import digest, read_json
from jaxlm.weights import checksums, folders, match
from jaxlm.weights.adapter import PeftAdapter
from jaxlm.weights.card import NATIVE, Card, Usage, blueprint_of
from jaxlm.weights.download import download
from jaxlm.weights.families import LAYOUTS, gpt2, qwen3_5, recursive
from jaxlm.weights.layout import GENERATION_KEY, OWN, Json, Layout
from jaxlm.weights.tensors import (
    ADAPTER_CONFIG,
    Tensors,
    from_state_dict,
    grown,
    has_all_shards,
    load_torch,
    open_tensors,
    stored_dtype,
)


@dataclasses.dataclass
class Stored:
    """A model whose tensors have been checked by name and shape, but not yet read."""

    card: Card
    tensors: Tensors  # under our names
    path: Path = dataclasses.field(default_factory=Path)  # its folder or file
    has_adapter: bool = False  # which is merged as it is read
    checksum: str = ""  # of the weights in float32, once they have been read

    def read(
        self,
        blueprint: Blueprint | None = None,
        place: Callable[[str, np.ndarray], Any] | None = None,
        dtype: str = "float32",
    ) -> Params:
        """Reads the weights, once, and grows them to any larger vocabulary in `blueprint`.

        Matrices and tables are held in `dtype`, or quantised, and the rest in float32.
        """
        blueprint = blueprint or self.card.blueprint
        shapes = blueprint.shapes
        params, sums = {}, {}
        # A tensor is held twice while it is converted, so the largest go first.
        for name in sorted(self.tensors, key=lambda name: -np.prod(self.tensors[name].shape)):
            value = np.asarray(self.tensors.pop(name).read(), np.float32, order="C")
            sums[name] = zlib.crc32(value.data)
            if value.shape != shapes[name].shape:
                # transformers starts a new token's `final_logits_bias` at zero.
                value = grown(value, shapes[name].shape, with_zeros=name == "logits_bias")
            value = blueprint.held(name, value, dtype)
            placed = place(name, value) if place else jax.device_put(value)
            params[name] = jax.block_until_ready(placed)
        self.checksum = digest(sums)
        return params


def open_folder(
    folder: Path,
    where: str,
    usage: Usage,
    adapter: PeftAdapter | None,
    tokenizer_name: str | None,
    *,
    needs_weights: bool = True,
) -> Stored:
    """`usage` is what the store has read from our section of config.json."""
    config, layout = _read_config(folder, where)
    is_ours = bool(config.pop(NATIVE, None))
    # An adapter's files win over its base's.
    homes = [folder] if adapter is None else [adapter.folder, folder]
    generation = _generation(homes, config)

    has_weights = needs_weights or adapter is not None or has_all_shards(folder)
    tensors = open_tensors(folder) if has_weights else {}
    dtype = stored_dtype(tensors)
    if layout is OWN:
        require(adapter is None, f"{where} has a PEFT adapter, but transformers has no such model for it to adapt.")
        plugins.check(usage.plugins, where)
        blueprint = blueprint_of(str(config.get("family")), config.get("options", {}))
        tensors = match.renamed(OWN, blueprint, tensors, where) if has_weights else {}
    elif has_weights:
        blueprint, tensors = match.imported(layout, config, tensors, where, adapter)
    else:
        blueprint = layout.blueprint(config, where)
    if not has_weights:
        log.info(f"The weights of {where} are not on this machine, so only its config is read.")
        dtype = config.get("dtype") or config.get("torch_dtype") or dtype

    home = next(filter(folders.has_tokenizer, homes), None)
    if home is not None:
        _note_unused(tokenizer_name, where)
        is_as_saved = is_ours and home == folder and (folder / "tokenizer.json").is_file()
        tokenizer = Tokenizer.read(home) if is_as_saved else Tokenizer.from_pretrained(str(home))
    elif layout is recursive.RECURSIVE and tokenizer_name is None:
        tokenizer = Tokenizer.from_pretrained("gpt2")
    else:
        tokenizer = folders.borrowed_tokenizer(tokenizer_name, blueprint.config.vocab_size, where)
    foreign = {} if layout is OWN else config
    card = Card(blueprint, tokenizer, generation, usage, foreign, dtype)
    return Stored(card, tensors, homes[0].absolute(), has_adapter=adapter is not None)


def identify(folder: Path, where: str) -> tuple[Blueprint, str]:
    """The model in a folder of transformers', and the checksum that `Stored.read` would give."""
    config, layout = _read_config(folder, where)
    require(layout is not OWN, f"transformers has no such model as {where} for PEFT to adapt.")
    blueprint, tensors = match.imported(layout, config, open_tensors(folder), where)
    sums = {name: zlib.crc32(np.asarray(x.read(), np.float32, order="C").data) for name, x in tensors.items()}
    return blueprint, digest(sums)


def _read_config(folder: Path, where: str) -> tuple[Json, Layout]:
    config = read_json(folder / "config.json")
    if config.get("model_type") == NATIVE:
        return config, OWN
    refuse_quantised(config, where)
    if config.get("model_type") == "qwen3_5":
        config = qwen3_5.text_config(config)
        refuse_quantised(config, where)
    kind = config.get("model_type")
    # The recursive script's checkpoints may have any model_type.
    if "simple_recursion_steps" in config or kind == "recursive_language_model":
        return config, recursive.RECURSIVE
    require(
        isinstance(kind, str) and kind in LAYOUTS,
        f"{where} has model_type {kind!r}, which is not supported. jaxlm opens {', '.join(LAYOUTS)} and its own.",
    )
    return config, LAYOUTS[str(kind)]


def _note_unused(tokenizer: str | None, where: str) -> None:
    if tokenizer is not None:
        log.info(f"{where} has its own tokenizer, so {tokenizer} is not used.")


def refuse_quantised(config: Json, where: str) -> None:
    original = config.get("_name_or_path")
    require(
        not config.get("quantization_config"),
        f"{where} is quantised, and its quantization_config is not supported. Use the 16-bit model "
        f"that it was made from{f', perhaps {original}' if original else ''}. For an adapter, set "
        f"base_model_name_or_path in its {ADAPTER_CONFIG} to that model's Hub id or folder.",
    )


def open_torch_file(path: Path, tokenizer_name: str | None) -> Stored:
    """A checkpoint of the tiny recipe's PyTorch script."""
    _note_unused(tokenizer_name, str(path))
    require(path.suffix != ".safetensors", f"{path} is only weights. Give the folder that also has its config.json.")
    saved = load_torch(path)
    require(
        isinstance(saved, dict) and {"model_config", "model_state", "tokenizer"} <= saved.keys(),
        f"{path} is not a checkpoint of the tiny recipe, which holds model_config, model_state and tokenizer.",
    )
    state = from_state_dict(saved["model_state"], path)
    blueprint, tensors = match.imported(gpt2.TINY, saved["model_config"], state, str(path))
    tokenizer = gpt2.tiny_tokenizer(saved["tokenizer"], str(path))
    return Stored(Card(blueprint, tokenizer), tensors, path.absolute())


def _generation(homes: list[Path], config: Json) -> Json:
    path = next(filter(Path.is_file, (home / checksums.GENERATION for home in homes)), None)
    older = {key: x for key, x in config.items() if GENERATION_KEY.fullmatch(key)}
    options = older if path is None else read_json(path)
    return {key: x for key, x in options.items() if x is not None and not key.startswith("_")}


def download_model(name: str, revision: str | None = None, *, with_weights: bool = True) -> Path:
    def check(folder: Path) -> None:
        if (folder / ADAPTER_CONFIG).is_file():
            PeftAdapter(folder, name)
            if not (folder / "config.json").is_file():
                return
        _read_config(folder, name)  # refuse an architecture before its gigabytes arrive

    return download(name, check, revision, with_weights=with_weights)
