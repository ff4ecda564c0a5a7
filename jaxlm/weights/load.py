"""Reads a model's folder, in our layout or in transformers'. No repository's code is run."""

import dataclasses
import re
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
from jaxlm.weights import checksums, folders, ties
from jaxlm.weights.adapter import PeftAdapter
from jaxlm.weights.card import NATIVE, Card, Usage, blueprint_of
from jaxlm.weights.download import download
from jaxlm.weights.families import gemma3, gpt2, gpt_neox, lfm2, llama, pegasus, qwen3_5, recursive, t5
from jaxlm.weights.layout import Json, Layout
from jaxlm.weights.tensors import (
    ADAPTER_CONFIG,
    Tensor,
    from_state_dict,
    grown,
    has_all_shards,
    load_torch,
    open_tensors,
    stored_dtype,
)
from jaxlm.weights.wrappers import unwrapped

# By model_type. A model is exported in the first that can hold it, unless it came in another.
LAYOUTS = {
    "gpt2": gpt2.GPT2,
    "llama": llama.LLAMA,
    "mistral": llama.MISTRAL,
    "qwen2": llama.QWEN2,
    "qwen3": llama.QWEN3,
    "smollm3": llama.SMOLLM3,
    "qwen3_5_text": qwen3_5.QWEN3_5,
    "gemma3_text": gemma3.GEMMA3,
    "lfm2": lfm2.LAYOUT,
    "gpt_neox": gpt_neox.GPT_NEOX,
    "pegasus": pegasus.PEGASUS,
    "bart": pegasus.BART,
    "t5": t5.T5,
    "mt5": t5.MT5,
}


@dataclasses.dataclass
class Stored:
    """A model whose tensors have been checked by name and shape, but not yet read."""

    card: Card
    tensors: dict[str, Tensor]  # under our names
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
    config = _read_config(folder)
    is_ours = bool(config.pop(NATIVE, None))
    # An adapter's files win over its base's.
    homes = [folder] if adapter is None else [adapter.folder, folder]
    generation = _generation(homes, config)

    layout = None if config.get("model_type") == NATIVE else _layout_for(config, where)
    has_weights = needs_weights or adapter is not None or has_all_shards(folder)
    tensors = open_tensors(folder) if has_weights else {}
    dtype = stored_dtype(tensors)
    if layout is None:
        require(adapter is None, f"{where} has a PEFT adapter, but transformers has no such model for it to adapt.")
        plugins.check(usage.plugins, where)
        blueprint = blueprint_of(str(config.get("family")), config.get("options", {}))
        tensors = native_layout(blueprint).match(blueprint, tensors, where) if has_weights else {}
    elif has_weights:
        blueprint, tensors = _match(layout, config, tensors, where, adapter)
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
    foreign = {} if layout is None else config
    card = Card(blueprint, tokenizer, generation, usage, foreign, dtype)
    return Stored(card, tensors, homes[0].absolute(), has_adapter=adapter is not None)


def identify(folder: Path, where: str) -> tuple[Blueprint, str]:
    """The model in a folder of transformers', and the checksum that `Stored.read` would give."""
    config = _read_config(folder)
    blueprint, tensors = _match(_layout_for(config, where), config, open_tensors(folder), where)
    sums = {name: zlib.crc32(np.asarray(x.read(), np.float32, order="C").data) for name, x in tensors.items()}
    return blueprint, digest(sums)


def _read_config(folder: Path) -> Json:
    config = read_json(folder / "config.json")
    if config.get("model_type") == "qwen3_5" and not config.get("quantization_config"):
        return qwen3_5.text_config(config)
    return config


def _note_unused(tokenizer: str | None, where: str) -> None:
    if tokenizer is not None:
        log.info(f"{where} has its own tokenizer, so {tokenizer} is not used.")


def native_layout(blueprint: Blueprint) -> Layout:
    """Our own names and orientation."""
    names = {"lm_head": "lm_head"} | {name: name for name in blueprint.shapes}
    return Layout(family=blueprint.family, options={}, names=lambda config: names, stores_kernels_as_we_do="")


def refuse_quantised(config: Json, where: str) -> None:
    original = config.get("_name_or_path")
    require(
        not config.get("quantization_config"),
        f"{where} is quantised, and its quantization_config is not supported. Use the 16-bit model "
        f"that it was made from{f', perhaps {original}' if original else ''}. For an adapter, set "
        f"base_model_name_or_path in its {ADAPTER_CONFIG} to that model's Hub id or folder.",
    )


def _layout_for(config: Json, where: str) -> Layout:
    refuse_quantised(config, where)
    kind = config.get("model_type")
    # The recursive script's checkpoints may have any model_type.
    if "simple_recursion_steps" in config or kind == "recursive_language_model":
        return recursive.RECURSIVE
    require(
        isinstance(kind, str) and kind in LAYOUTS,
        f"{where} has model_type {kind!r}, which is not supported. jaxlm opens {', '.join(LAYOUTS)} and its own.",
    )
    return LAYOUTS[str(kind)]


def _match(
    layout: Layout, config: Json, tensors: dict[str, Tensor], where: str, adapter: PeftAdapter | None = None
) -> tuple[Blueprint, dict[str, Tensor]]:
    """The model that a foreign checkpoint holds. Its tensors overrule its config about ties."""
    described = layout.blueprint(config, where)
    _warn_of_unused_keys(layout, config, where)
    tables = layout.token_tables(described.config)
    names = [name for name, _ in layout.table(described).values()]
    tensors = unwrapped(layout.own_tensors(tensors), [*names, *tables], layout.prefix, where)
    tensors = ties.spread(layout, described.config, tensors)
    if adapter is not None:
        log.info(f"Merging the LoRA adapter in {where}.")
        tensors = adapter.applied(layout, tensors, tables)
    options, tensors = ties.gathered(layout, described.config, tensors, where)
    if adapter is not None and tables[0] in tensors:  # it has them if tokens were added
        options["vocab_size"] = tensors[tables[0]].shape[0]
        if (bias := layout.names(described.config).get("logits_bias", "")) in tensors:
            tensors[bias] = _resized_bias(tensors[bias], options["vocab_size"])
    blueprint = layout.blueprint(config, where, **options)
    return blueprint, layout.match(blueprint, tensors, where)


def _warn_of_unused_keys(layout: Layout, config: Json, where: str) -> None:
    known = {key for key, _ in layout.options.values()} | _generation_keys(config).keys()
    if unknown := [key for key in config if key not in known and not re.fullmatch(layout.other_keys, key)]:
        settings = ", ".join(f"{key}={config[key]!r}" for key in unknown)
        log.warning(f"{where}: jaxlm does not apply {settings}. If the model's own code does, results will differ.")
    if layout.architecture and "AutoModel" in str(config.get("auto_map")):
        log.warning(f"{where}: the code in its auto_map is not run. It is opened as a plain {layout.architecture}.")


def _resized_bias(bias: Tensor, size: int) -> Tensor:
    """As transformers resizes it: new tokens get 0."""
    return Tensor((size,), lambda: np.pad(bias.read().ravel(), (0, size))[:size])


def open_torch_file(path: Path, tokenizer_name: str | None) -> Stored:
    """A checkpoint of the tiny recipe's PyTorch script."""
    _note_unused(tokenizer_name, str(path))
    require(path.suffix != ".safetensors", f"{path} is only weights. Give the folder that also has its config.json.")
    saved = load_torch(path)
    require(
        isinstance(saved, dict) and {"model_config", "model_state", "tokenizer"} <= saved.keys(),
        f"{path} is not a checkpoint of the tiny recipe, which holds model_config, model_state and tokenizer.",
    )
    blueprint, tensors = _match(
        gpt2.TINY, saved["model_config"], from_state_dict(saved["model_state"], path), str(path)
    )
    tokenizer = gpt2.tiny_tokenizer(saved["tokenizer"], str(path))
    return Stored(Card(blueprint, tokenizer), tensors, path.absolute())


def _generation(homes: list[Path], config: Json) -> Json:
    path = next(filter(Path.is_file, (home / checksums.GENERATION for home in homes)), None)
    # Configs from before generation_config.json hold the generation options themselves.
    options = _generation_keys(config) if path is None else read_json(path)
    return {key: x for key, x in options.items() if x is not None and not key.startswith("_")}


def _generation_keys(config: Json) -> Json:
    pattern = (
        r"(max|min)_(length|new_tokens)|do_sample|early_stopping|num_beams|num_beam_groups"
        r"|temperature|top_[kp]|typical_p|(exponential_decay_)?length_penalty"
        r"|(encoder_)?(repetition_penalty|no_repeat_ngram_size)"
        r"|num_return_sequences|bad_words_ids|(begin_)?suppress_tokens|\w+_token_id"
    )
    return {key: value for key, value in config.items() if re.fullmatch(pattern, key)}


def download_model(name: str, revision: str | None = None, *, with_weights: bool = True) -> Path:
    def check(folder: Path) -> None:
        if (folder / ADAPTER_CONFIG).is_file():
            PeftAdapter(folder, name)
            if not (folder / "config.json").is_file():
                return
        config = _read_config(folder)
        if config.get("model_type") != NATIVE:
            _layout_for(config, name)  # refuse an architecture before its gigabytes arrive

    return download(name, check, revision, with_weights=with_weights)
