"""Writes a model as a folder. Families that transformers has are written in its layout."""

import dataclasses
import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from jaxlm.errors import require
from jaxlm.models import family_name
from jaxlm.models.hybridized import HybridLlamaConfig
from jaxlm.models.params import Params
from jaxlm.util.files import digest, read_json, staged_folder, write_json
from jaxlm.weights import checksums, folders, readme
from jaxlm.weights.card import NATIVE, Card, Usage
from jaxlm.weights.families import export_layout, export_type, gpt2, has_modeling_file
from jaxlm.weights.layout import OWN, Json
from jaxlm.weights.tensors import open_tensors

DTYPES = ("float32", "bfloat16", "float16", "source")  # source: as the model was imported
_SPECIAL_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
MODELING = "modeling_jaxlm"  # the PyTorch file beside this one. jaxlm never imports it.
_WRITTEN = ("config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "README.md")
# Keys of an imported config that describe the old files.
_STALE = {"_name_or_path", "auto_map", "dtype", "torch_dtype", "transformers_version"}


def check_destination(folder: Path) -> None:
    """Refuses to replace files, unless they are an earlier export."""
    require(not folder.is_file(), f"{folder} is a file. A model is saved as a folder.")
    clashes = [name for name in _WRITTEN if (folder / name).exists()]
    run = checksums.owning_run(folder)
    require(run is None, f"{folder} belongs to the run in {run}. Use a new folder.")
    require(
        not folders.has_adapter(folder),
        f"{folder} has an adapter, which would change the model. Use a new folder.",
    )
    config = read_json(folder / "config.json") if "config.json" in clashes else {}
    # transformers keeps our key when it saves, but adds its version.
    is_export = NATIVE in config and "transformers_version" not in config
    refusal = f"Saving in {folder} would replace its {', '.join(clashes)}. Use a new folder."
    require(is_export or not clashes, refusal)


def export(
    card: Card,
    params: Params,
    folder: Path,
    *,
    for_transformers: bool = False,
    dtype: str = "float32",
    is_scored: bool = False,
) -> None:
    """Merges any adapters. `for_transformers` folds a head's bias, if transformers needs that.

    The card's scores go only with the model that got them. `is_scored` says that this is it.
    """
    dtype = card.dtype if dtype == "source" else dtype
    blueprint, params = card.blueprint.with_default_kernels().merge_adapters(params)
    card = dataclasses.replace(card, blueprint=blueprint)
    if (run := card.usage.run) is not None:
        written = _digest(card, params, dtype)
        if is_scored:
            scored = written if dtype == "float32" else _digest(card, params, "float32")
            run = dataclasses.replace(run, scored=scored)
        card = card.with_usage(run=run if written == run.scored else dataclasses.replace(run, scores={}))
    if for_transformers:
        blueprint, params = gpt2.without_head_bias(blueprint, params)
        card = dataclasses.replace(card, blueprint=blueprint)
    tensors = export_layout(card).export(blueprint, params)
    with staged_folder(folder) as staged:
        write_json(staged / "config.json", _config(card) | {"dtype": dtype})
        checksums.save_weights(tensors, staged / checksums.WEIGHTS, dtype)
        if has_modeling_file(card):
            shutil.copyfile(Path(__file__).with_name(f"{MODELING}.py"), staged / f"{MODELING}.py")
        is_of_run = checksums.owning_run(folder) is not None
        write_companions(card, staged, folder if is_of_run else None)
        if is_of_run:
            checksums.list_files(staged)


def write_companions(card: Card, staged: Path, edited: Path | None, adapter: Json | None = None) -> None:
    """The tokenizer, generation config and README. A user's changes to those in `edited` stay.

    `adapter` is PEFT's config, if the folder is an adapter's.
    """
    card.tokenizer.save(staged)
    if edited is None or not checksums.is_json(edited / checksums.GENERATION):
        write_json(staged / checksums.GENERATION, _generation(card))
    if edited is None or not readme.is_edited(edited / checksums.CARD):
        (staged / checksums.CARD).write_bytes(readme.text_for(card, adapter).encode())


def holds_weights(card: Card, params: Params, folder: Path) -> bool:
    """Whether an export's tensors are those that `export` would write."""
    expected = export_layout(card).export(*card.blueprint.merge_adapters(params))
    found = open_tensors(folder)
    if found.keys() != expected.keys():
        return False
    return all(np.array_equal(found[x].read(), expected[x]) for x in found)


def mend_readme(card: Card, folder: Path, usage: Usage) -> None:
    """`usage` is the one that the folder was exported with."""
    readme.mend(folder / checksums.CARD, readme.text_for(dataclasses.replace(card, usage=usage)))


def _digest(card: Card, params: Params, dtype: str) -> str:
    """Identifies a model as it would be once its weights were stored in `dtype`."""
    layout, config = export_layout(card), card.blueprint.config
    options = dataclasses.asdict(config) if layout is OWN else layout.foreign_config(config)
    rounded = (np.asarray(params[name]).astype(jnp.dtype(dtype), copy=False) for name in sorted(params))
    return digest(options, checksums.checksum(np.ascontiguousarray(x, np.float32) for x in rounded))


def _generation(card: Card) -> Json:
    tokenizer = card.tokenizer
    ids = dict(zip(_SPECIAL_IDS, (tokenizer.bos_id, tokenizer.eos_id, tokenizer.pad_id)))
    return {key: value for key, value in (ids | card.generation).items() if value is not None}


def _config(card: Card) -> Json:
    layout = export_layout(card)
    if layout is OWN:
        options = dataclasses.asdict(card.blueprint.config)
        config: Json = {"family": family_name(card.blueprint.family), "options": options}
        if has_modeling_file(card):
            classes = {"AutoConfig": "JaxlmConfig", "AutoModelForCausalLM": "JaxlmForCausalLM"}
            config["auto_map"] = {auto: f"{MODELING}.{name}" for auto, name in classes.items()}
            config |= {"architectures": ["JaxlmForCausalLM"], "vocab_size": options["vocab_size"]}
        if isinstance(llama := card.blueprint.config, HybridLlamaConfig):  # so that file needs no rule of scaling
            frequencies = llama.rotary.frequencies(int(llama.head_dim * llama.rope_fraction)).tolist()
            config["rotary"] = {"frequencies": frequencies, "amplitude": llama.rotary.amplitude}
            config |= {"d_ff": llama.mlp_width}
    else:
        generation = _generation(card)
        dropped = {*_STALE, *layout.aliases, *layout.replaced}
        # These now belong in generation_config.json alone.
        dropped |= {x for x in generation if not x.endswith("_token_id") or x.startswith("forced")}
        config = {key: value for key, value in card.foreign.items() if key not in dropped}
        config |= {key: generation.get(key) for key in _SPECIAL_IDS}
        config |= layout.foreign_config(card.blueprint.config)
    return config | {"model_type": export_type(card)} | card.usage.section()
