"""Fetches a model from the Hub."""

import glob
import importlib.util
import re
from collections.abc import Callable
from pathlib import Path

import huggingface_hub

from jaxlm.errors import first_line, require
from jaxlm.util import hub
from jaxlm.util.console import log
from jaxlm.weights.tensors import ADAPTER_CONFIG, ADAPTER_FILES, WEIGHT_FILES, has_all_shards, weight_files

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
    has_adapter = ADAPTER_CONFIG in files
    has_model = "config.json" in files
    require(has_model or has_adapter, f"{name} is not a model: it has no config.json or {ADAPTER_CONFIG}.")
    check(folder)

    weights = weight_files(folder, WEIGHT_FILES, files)
    if has_adapter:
        weights += weight_files(folder, ADAPTER_FILES, files)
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
            _fetch(name, folder.name, [glob.escape(path) for path in missing])
    return folder


def _fetch_small_files(name: str, revision: str | None) -> Path:
    """Returns the snapshot's folder. Without the Hub, a cache that has the weights will do."""
    try:
        folder = _fetch(name, revision, _SMALL_FILES, without="*/*")
        if any(path.startswith(_MORE_TEMPLATES) for path in _listed_files(name, folder)):
            _fetch(name, folder.name, [f"{_MORE_TEMPLATES}/*.jinja"])
    except huggingface_hub.errors.IncompleteSnapshotError as error:
        folder = Path(error.snapshot_path)
        if not has_all_shards(folder):
            raise
        log.warning(f"The Hub is out of reach, so {name} is opened as cached. {first_line(error)}")
    return folder


def _fetch(name: str, revision: str | None, patterns: list[str], without: str | None = None) -> Path:
    """Returns the snapshot's folder, whose name is its commit."""
    folder = huggingface_hub.snapshot_download(
        name, revision=revision, allow_patterns=patterns, ignore_patterns=without
    )
    return Path(folder)


def _listed_files(name: str, folder: Path) -> set[str]:
    """The snapshot's files, fetched or not."""
    try:
        return {x.path for x in huggingface_hub.get_cached_repo_tree(name, revision=folder.name)}
    except huggingface_hub.errors.CachedRepoTreeNotFoundError:  # another program filled the cache
        return {path.name for path in folder.iterdir()}
