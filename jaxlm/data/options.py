"""The `data` and `tokenizer` sections of a config."""

import codecs
import dataclasses
from pathlib import PurePath
from typing import Annotated, Literal, NamedTuple

from jaxlm.errors import UserError, require

IGNORED = -100  # the label of a position without loss
RULES = 2  # raise it when the same files would give other tokens, and keep the old way for runs that began under it


class Reading(NamedTuple):
    """How files become rows."""

    encoding: str = ""
    rules: int = RULES


AS_USUAL = Reading()


def check_encoding(name: str) -> None:
    try:
        "".encode(codecs.lookup(name or "utf-8").name)  # which also refuses codecs that are not for text
    except LookupError:
        raise UserError(f"There is no encoding {name!r}. Use one of Python's names, such as cp1251 or gbk.") from None


@dataclasses.dataclass(frozen=True, kw_only=True)
class TokenizerConfig:
    name: Annotated[str, '"char", "bpe" (both trained on the data), a Hub id or a folder.'] = "char"
    vocab_size: Annotated[int, "Size of a trained BPE vocabulary, its alphabet included."] = 256
    special_tokens: Annotated[tuple[str, ...], "Tokens to add. They are never split, and never shown in output."] = ()
    chat_template: Annotated[str, "A Jinja file to render chats with, in place of the tokenizer's own."] = ""

    def __post_init__(self) -> None:
        require(self.name, 'tokenizer.name is empty. Use "char", "bpe", a Hub id or a folder.')
        require(self.vocab_size > 0, f"tokenizer.vocab_size must be at least 1, not {self.vocab_size}.")
        require(all(self.special_tokens), "tokenizer.special_tokens holds an empty token.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ingredient:
    """One entry of `data.mixture`."""

    source: Annotated[str, "A file, glob, folder, Hub data set or built-in corpus."] = ""
    weight: Annotated[float, "Its relative share of the documents drawn."] = 1.0
    name: Annotated[str, "Its name in the metrics. By default, the last part of the source."] = ""
    subset: Annotated[str, "The configuration of a Hub data set."] = ""
    split: Annotated[str, "The split to train on. By default train, or the only one."] = ""
    encoding: Annotated[str, "Replaces data.encoding."] = ""
    text_column: Annotated[str, "Replaces data.text_column."] = ""
    input_column: Annotated[str, "Replaces data.input_column."] = ""
    target_column: Annotated[str, "Replaces data.target_column."] = ""
    max_rows: Annotated[int, "Read only its first rows. 0 means all."] = 0
    streaming: Annotated[bool, "Read it as training goes, with no download or token cache."] = False

    def __post_init__(self) -> None:
        require(self.source, 'Each entry of data.mixture needs a source, as in {"source": "a.jsonl", "weight": 2}.')
        check_encoding(self.encoding)
        require(self.weight > 0, f"The weight of {self.source} in data.mixture must be above 0, not {self.weight}.")
        require(self.max_rows >= 0, f"max_rows of {self.source} in data.mixture must not be negative.")

    @property
    def label(self) -> str:
        return self.name or PurePath(self.source).name.removeprefix("builtin:")


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataConfig:
    train: Annotated[str, "A file, glob, folder, save_to_disk directory, Hub data set, built-in corpus or task."] = ""
    validation: Annotated[str, "Another source. By default, train's own split or a part held out of it."] = ""
    validation_fraction: Annotated[float, "The part to hold out. 0 trains without validation."] = 0.1
    split_seed: Annotated[int | None, "Decides which rows are held out. None means seed, or 0 for a task."] = None
    mixture: Annotated[tuple[Ingredient, ...], "Weighted sources, in place of data.train."] = ()
    subset: Annotated[str, "The configuration of a Hub data set."] = ""
    split: Annotated[str, "The split to train on. By default train, or the only one."] = ""
    validation_subset: Annotated[str, "That of data.validation. By default data.subset, if it has that one."] = ""
    validation_split: Annotated[str, "The split to validate on. By default validation, or else test."] = ""
    encoding: Annotated[str, "Of text files, such as cp1251. By default it is detected."] = ""
    text_column: Annotated[str, "The column of plain text."] = "text"
    input_column: Annotated[str, "The column of prompts, or of an encoder-decoder's sources."] = ""
    target_column: Annotated[str, "The column of completions, or of an encoder-decoder's targets."] = ""
    chat: Annotated[bool, "Prefer a row's chat to its text, and take a pair as one exchange of a chat."] = False
    prefix: Annotated[str, 'Put before each prompt or source that lacks it, such as "summarize: ".'] = ""
    seq_len: Annotated[int, "Tokens in a row. For an encoder-decoder, the longest source."] = 128
    target_len: Annotated[int, "An encoder-decoder's longest target. 0 means data.seq_len."] = 0
    batching: Annotated[
        Literal["auto", "windows", "packed", "streams", "padded"],
        "How rows are filled. auto: windows for a continuous text, packed for documents and chats, padded for pairs.",
    ] = "auto"
    length_buckets: Annotated[int, "Row lengths for padded batches, each half the last. Each compiles once."] = 3
    truncate: Annotated[bool, "Drop what follows a document's first row, instead of going on in another."] = False
    min_tokens: Annotated[int, "Drop documents shorter than this."] = 0
    max_rows: Annotated[int, "Read only the first rows of data.train. 0 means all."] = 0
    max_validation_rows: Annotated[int, "The most documents to validate on. 0 means all (of streams, 1,000)."] = 0
    shuffle: Annotated[bool, "Shuffle the documents anew for each epoch."] = True
    shuffle_window: Annotated[int, "Documents of a stream that are shuffled together."] = 1000
    retries: Annotated[int, "Times in a row that a dropped stream is reopened."] = 5
    rules: Annotated[int, "The edition of the rules that turn files into tokens. A run keeps its own."] = RULES

    def __post_init__(self) -> None:
        for name in ("seq_len", "length_buckets", "shuffle_window"):
            require(getattr(self, name) > 0, f"data.{name} must be at least 1, not {getattr(self, name)}.")
        for name in ("target_len", "min_tokens", "max_rows", "max_validation_rows", "retries"):
            require(getattr(self, name) >= 0, f"data.{name} must not be negative.")
        require(
            0 <= self.validation_fraction < 1,
            f"data.validation_fraction must be at least 0 and less than 1, not {self.validation_fraction}.",
        )
        require(
            bool(self.input_column) == bool(self.target_column), "Give both input_column and target_column, or neither."
        )
        require(0 <= (self.split_seed or 0) < 2**32, f"data.split_seed must be from 0 to {2**32 - 1}.")
        require(not (self.train and self.mixture), "Set data.train or data.mixture, not both.")
        require(1 <= self.rules <= RULES, f"data.rules must be from 1 to {RULES}, not {self.rules}.")
        check_encoding(self.encoding)

    @property
    def reading(self) -> Reading:
        return Reading(self.encoding, self.rules)

    def for_ingredient(self, ingredient: Ingredient) -> "DataConfig":
        """These options as they apply to one source of the mixture."""
        plain = bool(ingredient.text_column)  # naming a text column turns the pair columns off
        return dataclasses.replace(
            self,
            train=ingredient.source,
            mixture=(),
            subset=ingredient.subset,
            split=ingredient.split,
            encoding=ingredient.encoding or self.encoding,
            max_rows=ingredient.max_rows,
            text_column=ingredient.text_column or self.text_column,
            input_column=ingredient.input_column or ("" if plain else self.input_column),
            target_column=ingredient.target_column or ("" if plain else self.target_column),
        )
