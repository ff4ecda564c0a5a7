"""Fetches a model from the Hub."""

import glob
import importlib.util
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from jaxlm.errors import first_line, require
from jaxlm.util import hub
from jaxlm.util.console import log
from jaxlm.weights.tensors import ADAPTER_CONFIG, ADAPTER_FILES, WEIGHT_FILES, shard_names

# Configs, and what transformers' tokenizers read. Other text files may be large logs.
_SMALL_FILES = [
    "*.json",
    "*vocab*.txt",
    "merges.txt",
    "dict.txt",
    "*.codes",
    "*.model",
    "*.spm",
    "*.tiktoken",
    "*.tokenizer",
    "tokenizer.model.v*",
    "*.jinja",
]
_MORE_TEMPLATES = "additional_chat_templates"  # the only subfolder that belongs to a model


def download(
    name: str, check: Callable[[Path], None], revision: str | None = None, *, with_weights: bool = True
) -> Path:
    """Fetches a model's configs and tokenizer. If `check` accepts them, its weights in one format.

    A PEFT adapter comes too. If that is all there is, `check` finds no config.json.
    """
    path = Path(name)
    is_local = path.suffix in (".pt", ".pth", ".bin") or (path.parent.name and path.parent.is_dir())
    is_hub_id = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) and not is_local
    require(is_hub_id, f"There is no model at {name}.")
    with hub.explained(name):
        folder = _fetch_small_files(name, revision)
    files = _listed_files(name, folder)
    has_model = "config.json" in files
    has_adapter = ADAPTER_CONFIG in files
    require(has_model or has_adapter, f"{name} is not a model: it has no config.json or {ADAPTER_CONFIG}.")
    check(folder)

    formats = [WEIGHT_FILES, ADAPTER_FILES] if has_adapter else [WEIGHT_FILES]
    weights = [path for choices in formats for path in _preferred(choices, files, folder)]
    require(weights, f"{name} has no weights: it needs model.safetensors or pytorch_model.bin.")
    if not (with_weights or has_adapter):
        return folder
    missing = [path for path in weights if not (folder / path).is_file()]
    require(
        all(path.endswith(".safetensors") for path in missing) or importlib.util.find_spec("torch"),
        f"{name} has its weights only in PyTorch's format. Install jaxlm's `torch` extra to open them.",
    )
    if missing:
        with hub.explained(name):
            _fetch(name, folder, [glob.escape(path) for path in missing])
    return folder


def _fetch_small_files(name: str, revision: str | None) -> Path:
    """Returns the snapshot's folder. Without the Hub, a cache that has the weights will do."""
    import huggingface_hub

    try:
        patterns: dict[str, Any] = {"allow_patterns": _SMALL_FILES, "ignore_patterns": "*/*"}
        folder = Path(huggingface_hub.snapshot_download(name, revision=revision, **patterns))
        if any(path.startswith(_MORE_TEMPLATES) for path in _listed_files(name, folder)):
            _fetch(name, folder, [f"{_MORE_TEMPLATES}/*.jinja"])
    except huggingface_hub.errors.IncompleteSnapshotError as error:
        folder = Path(error.snapshot_path)
        cached = {path.name for path in folder.iterdir()}
        weights = _preferred(WEIGHT_FILES, cached, folder)
        if not weights or not cached.issuperset(weights):
            raise
        log.warning(f"The Hub is out of reach, so {name} is opened as cached. {first_line(error)}")
    return folder


def _fetch(name: str, folder: Path, patterns: list[str]) -> None:
    """Adds files from the snapshot's own commit, which names its folder."""
    import huggingface_hub

    huggingface_hub.snapshot_download(name, revision=folder.name, allow_patterns=patterns)


def _listed_files(name: str, folder: Path) -> set[str]:
    """The snapshot's files, fetched or not."""
    import huggingface_hub

    try:
        return {x.path for x in huggingface_hub.get_cached_repo_tree(name, revision=folder.name)}
    except huggingface_hub.errors.CachedRepoTreeNotFoundError:  # another program filled the cache
        return {path.name for path in folder.iterdir()}


def _preferred(choices: Collection[str], files: Collection[str], folder: Path) -> list[str]:
    """The files of the first format that is among `files`: a single one, or an index's shards."""
    first = next((choice for choice in choices if choice in files), None)
    if first is None:
        return []
    return shard_names(folder / first) if first.endswith(".json") else [first]
