"""Finds a model's parts: its weights, any adapter and its tokenizer."""

import re
from pathlib import Path

from jaxlm.data.text.tokenizer import Tokenizer
from jaxlm.data.text.vocabulary import TRAINED
from jaxlm.errors import UserError, require
from jaxlm.util.console import log
from jaxlm.weights.tensors import ADAPTER_CONFIG, ADAPTER_FILES, WEIGHT_FILES

ADAPTER_USAGE = "jaxlm_usage.json"  # a file apart, as PEFT warns of keys that it does not know
_VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "*.model")
_MOST_PADDING = 1024  # rows that an embedding may have beyond its tokenizer, to reach a round size


def has_weights(folder: Path) -> bool:
    return any((folder / name).is_file() for name in WEIGHT_FILES)


def has_adapter(folder: Path) -> bool:
    return any((folder / name).is_file() for name in (ADAPTER_CONFIG, *ADAPTER_FILES))


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _VOCABULARY_FILES)


def stands_for_its_folder(file: Path) -> bool:
    if file.name in (ADAPTER_CONFIG, *ADAPTER_FILES):
        return True
    return file.name in (*WEIGHT_FILES, "config.json") and (file.parent / "config.json").is_file()


def refuse_parent_of_checkpoints(folder: Path, where: str) -> None:
    """For a folder with no model of its own, which may be a Trainer's output_dir."""
    saved = [path for path in folder.iterdir() if _is_trainer_checkpoint(path)]
    whole = [path for path in saved if has_weights(path) or has_adapter(path)]
    if whole:
        newest = max(whole, key=lambda path: int(path.name.removeprefix("checkpoint-")))
        raise UserError(f"{where} is not a model, but holds Trainer checkpoints. The newest is {newest}: give that.")


def warn_of_adapters_inside(folder: Path) -> None:
    """PEFT saves each adapter that is not named "default" in a folder of its own."""
    for config in sorted(folder.glob(f"*/{ADAPTER_CONFIG}")):
        if not _is_trainer_checkpoint(config.parent):
            log.warning(f"The adapter in {config.parent} is not applied. To use it, give that folder as the model.")


def borrowed_tokenizer(name: str | None, vocab_size: int, where: str) -> Tokenizer:
    """The tokenizer that a user names for a checkpoint that has none."""
    if name is None:
        raise UserError(
            f"{where} has no tokenizer files. Name the tokenizer that it was trained with, "
            "as a Hub id or a folder: tokenizer.name in a training config, "
            "or --tokenizer in other commands."
        )
    tokenizer = Tokenizer.from_pretrained(name)
    sizes = f"The tokenizer {name} has {tokenizer.size:,} tokens, and {where} has {vocab_size:,}."
    require(tokenizer.size <= vocab_size, f"{sizes} Name the tokenizer that it was trained with.")
    spare = vocab_size - tokenizer.size
    if spare and (vocab_size % 8 or spare >= _MOST_PADDING):
        log.warning(f"{sizes} It may be another model's, or lack tokens that were added for training.")
    return tokenizer


def tokenizer_source(name: str | Path | None) -> str | None:
    """None, unless `name` can be a Hub id or a folder."""
    return None if not name or name in TRAINED else str(name)


def _is_trainer_checkpoint(path: Path) -> bool:
    return re.fullmatch(r"checkpoint-\d+", path.name) is not None
