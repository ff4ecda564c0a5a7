"""Opens a MODEL: a workdir, an exported folder, a Hugging Face id or a PyTorch file. No repository's code is run."""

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
from jaxlm.errors import UserError, require
from jaxlm.models.params import Blueprint, Params
from jaxlm.util.console import log
from jaxlm.util.files import digest, read_json, run_description
from jaxlm.weights import checksums, folders, ties
from jaxlm.weights.adapter import PeftAdapter
from jaxlm.weights.card import Card, blueprint_from_json, check_format
from jaxlm.weights.download import download
from jaxlm.weights.families import gpt2, llama, pegasus, recursive, t5
from jaxlm.weights.layout import Json, Layout
from jaxlm.weights.tensors import (
    ADAPTER_CONFIG,
    ADAPTER_FILES,
    WEIGHT_FILES,
    Tensor,
    from_state_dict,
    load_torch,
    open_tensors,
    stored_dtype,
)
from jaxlm.weights.wrappers import unwrapped

NATIVE = "jaxlm"  # the model_type of families that transformers lacks, and the key of our section in any config.json
# By model_type. A model is exported in the first that can hold it, unless it came in another.
LAYOUTS = {
    "gpt2": gpt2.GPT2,
    "llama": llama.LLAMA,
    "mistral": llama.MISTRAL,
    "qwen2": llama.QWEN2,
    "qwen3": llama.QWEN3,
    "smollm3": llama.SMOLLM3,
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
        """Reads the weights, once. Given a blueprint with a larger vocabulary, grows them to fit it.

        Matrices and tables are held in `dtype`, and the rest in float32.
        """
        blueprint = blueprint or self.card.blueprint
        shapes, kinds = blueprint.held_shapes(dtype), blueprint.kinds
        params, sums = {}, {}
        # A tensor is held twice while it is converted, so the largest go first, while there is most room.
        for name in sorted(self.tensors, key=lambda name: -np.prod(self.tensors[name].shape)):
            value = np.asarray(self.tensors.pop(name).read(), np.float32, order="C")
            sums[name] = zlib.crc32(value.data)
            if value.shape != shapes[name].shape:
                value = _grown(value, kinds[name].axes.index("vocab"), shapes[name].shape)
            value = value.astype(shapes[name].dtype, copy=False)
            params[name] = jax.block_until_ready(place(name, value) if place else jax.device_put(value))
        self.checksum = digest(sums)
        return params


def _grown(value: np.ndarray, axis: int, shape: tuple[int, ...]) -> np.ndarray:
    """New tokens get the mean of the old ones. With the mean logit, they take almost no probability."""
    mean = value.mean(axis, keepdims=True, dtype=np.float64).astype(np.float32)
    return np.concatenate([value, mean.repeat(shape[axis] - value.shape[axis], axis)], axis)


def open_model(name: str | Path, tokenizer: str | Path | None = None) -> Stored:
    """`tokenizer`, a Hub id or a folder, is for a checkpoint that has none of its own."""
    path, where = Path(name).expanduser(), str(name)
    tokenizer = folders.tokenizer_source(tokenizer)
    if path.is_file() and not _stands_for_its_folder(path):
        _note_unused(tokenizer, where)
        return _open_tiny(path)
    folder = _locate(where)
    base_model = None if path.exists() else where
    adapter = PeftAdapter(folder, where) if folders.has_adapter(folder) else None
    folders.warn_of_adapters_inside(folder)
    has_base = folders.has_weights(folder) and (folder / "config.json").is_file()
    if adapter is not None and not has_base:
        base = adapter.base()
        folder = _locate_base(base, where)
        base_model = base_model or (None if Path(base).exists() else base)
    return _open_folder(folder, where, base_model, adapter, tokenizer)


def _stands_for_its_folder(path: Path) -> bool:
    if path.name in (ADAPTER_CONFIG, *ADAPTER_FILES):
        return True
    return path.name in (*WEIGHT_FILES, "config.json") and (path.parent / "config.json").is_file()


def _locate(name: str) -> Path:
    """The folder that holds a model or an adapter. A run's is checked for damage."""
    path = Path(name).expanduser()
    if not path.exists():
        return _download(name)
    folder = path.parent if path.is_file() else path
    if (workdir := checksums.owning_run(folder)) is not None:
        return _sound_model(workdir)
    if run_description(folder):
        has_saved = (folder / "model").is_dir() or (folder / checksums.EXPORTED).exists()
        require(has_saved, f"The run in {name} has not saved a model yet.")
        return _sound_model(folder)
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


def _sound_model(workdir: Path) -> Path:
    folder = workdir / "model"
    if checksums.is_json(folder / "config.json"):  # a later format may have other checksums
        _our_section(read_json(folder / "config.json"), str(workdir))
    if damage := checksums.run_damage(workdir):
        raise UserError(f"{damage} Run the train command again: it rebuilds {folder} from the checkpoints.")
    return folder


def _locate_base(base: str, where: str) -> Path:
    try:
        folder = _locate(base)
        require(not folders.has_adapter(folder), "That has an adapter too: merge it first, with `jaxlm convert`.")
    except UserError as error:
        raise UserError(
            f"{where} adapts {base}, the base_model_name_or_path in its {ADAPTER_CONFIG}. {error}"
        ) from error
    return folder


def _open_folder(
    folder: Path, where: str, base_model: str | None, adapter: PeftAdapter | None, tokenizer_name: str | None
) -> Stored:
    config = read_json(folder / "config.json")
    ours = _our_section(config, where)
    config.pop(NATIVE, None)
    usage = ours.get("usage", {}) | ({"base_model": base_model} if base_model else {})
    if adapter is not None:
        usage.pop("run", None)  # that made the base
        if (path := adapter.folder / folders.ADAPTER_USAGE).is_file():
            usage |= _our_section(read_json(path), where).get("usage", {})
    homes = [folder] if adapter is None else [adapter.folder, folder]  # an adapter's files win over its base's
    generation = _generation(homes, config)

    layout = None if config.get("model_type") == NATIVE else _layout_for(config, where)
    tensors = open_tensors(folder)
    dtype = stored_dtype(tensors)
    if layout is None:
        require(adapter is None, f"{where} has a PEFT adapter, but transformers has no such model for it to adapt.")
        plugins.check(usage.get("plugins", {}), where)
        blueprint = blueprint_from_json(config)
        tensors = native_layout(blueprint).match(blueprint, tensors, where)
    else:
        blueprint, tensors = _match(layout, config, tensors, where, adapter)

    home = next(filter(folders.has_tokenizer, homes), None)
    if home is not None:
        _note_unused(tokenizer_name, where)
        is_as_saved = ours and home == folder and (folder / "tokenizer.json").is_file()
        tokenizer = Tokenizer.read(home) if is_as_saved else Tokenizer.from_pretrained(str(home))
    elif layout is recursive.RECURSIVE and tokenizer_name is None:
        tokenizer = Tokenizer.from_pretrained("gpt2")
    else:
        tokenizer = folders.borrowed_tokenizer(tokenizer_name, blueprint.config.vocab_size, where)
    foreign = {} if layout is None else config
    card = Card(blueprint, tokenizer, generation, usage, foreign, dtype)
    return Stored(card, tensors, homes[0].absolute(), has_adapter=adapter is not None)


def _our_section(config: Json, where: str) -> Json:
    if config.get(NATIVE) is None:
        return {}
    check_format(config[NATIVE].get("format_version"), where)
    return config[NATIVE]


def _note_unused(tokenizer: str | None, where: str) -> None:
    if tokenizer is not None:
        log.info(f"{where} has its own tokenizer, so {tokenizer} is not used.")


def native_layout(blueprint: Blueprint) -> Layout:
    """Our own names and orientation."""
    names = {"lm_head": "lm_head"} | {name: name for name in blueprint.shapes}
    return Layout(family=blueprint.family, options={}, names=lambda config: names, stores_kernels_as_we_do="")


def _layout_for(config: Json, where: str) -> Layout:
    require(not config.get("quantization_config"), f"{where}: quantization_config is not supported.")
    kind = config.get("model_type")
    if "simple_recursion_steps" in config or kind == "recursive_language_model":  # the script's may have another name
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
    tensors = unwrapped(tensors, [*names, *tables], layout.prefix, where)
    tensors = ties.spread(layout, described.config, tensors)
    if adapter is not None:
        log.info(f"Merging the LoRA adapter in {where}.")
        tensors = adapter.applied(layout, tensors)
    options, tensors = ties.gathered(layout, described.config, tensors, where)
    if adapter is not None and tables[0] in tensors:  # it brings the tables along if tokens were added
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


def _open_tiny(path: Path) -> Stored:
    require(path.suffix != ".safetensors", f"{path} is only weights. Give the folder that also has its config.json.")
    saved = load_torch(path)
    require(
        isinstance(saved, dict) and {"model_config", "model_state", "tokenizer"} <= saved.keys(),
        f"{path} is not a checkpoint of the tiny recipe, which holds model_config, model_state and tokenizer.",
    )
    blueprint, tensors = _match(
        gpt2.TINY, saved["model_config"], from_state_dict(saved["model_state"], path), str(path)
    )
    return Stored(Card(blueprint, gpt2.tiny_tokenizer(saved["tokenizer"], str(path))), tensors, path.absolute())


def _generation(homes: list[Path], config: Json) -> Json:
    path = next((home / checksums.GENERATION for home in homes if (home / checksums.GENERATION).is_file()), None)
    # Configs from before generation_config.json hold the generation options themselves.
    options = _generation_keys(config) if path is None else read_json(path)
    return {key: value for key, value in options.items() if value is not None and not key.startswith("_")}


def _generation_keys(config: Json) -> Json:
    pattern = (
        r"(max|min)_(length|new_tokens)|do_sample|early_stopping|num_beams|num_beam_groups|temperature|top_[kp]|typical_p"
        r"|(encoder_)?(repetition_penalty|no_repeat_ngram_size)|(exponential_decay_)?length_penalty"
        r"|num_return_sequences|bad_words_ids|(begin_)?suppress_tokens|\w+_token_id"
    )
    return {key: value for key, value in config.items() if re.fullmatch(pattern, key)}


def _download(name: str) -> Path:
    def check(folder: Path) -> None:
        if (folder / ADAPTER_CONFIG).is_file():
            PeftAdapter(folder, name)
            if not (folder / "config.json").is_file():
                return
        config = read_json(folder / "config.json")
        if config.get("model_type") != NATIVE:
            _layout_for(config, name)  # refuse an architecture before its gigabytes arrive

    return download(name, check)
