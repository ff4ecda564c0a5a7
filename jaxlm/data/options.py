"""The `data` and `tokenizer` sections of a config."""

import codecs
import dataclasses
from pathlib import PurePath
from typing import Annotated, Literal

from jaxlm.errors import UserError, require
from jaxlm.util.markers import COUNT, FRACTION, MAY_CHANGE, NOT_NEGATIVE, POSITIVE, SEED

IGNORED = -100  # the label of a position without loss
REJECTED = -101  # in a preference pair, the label of the rejected side's first token
END = -102  # in a row cut from a token shard, the label of the position that reads an EOS


def check_encoding(name: str) -> None:
    try:
        "".encode(codecs.lookup(name or "utf-8").name)  # also refuses codecs that are not for text
    except LookupError:
        cure = "Use one of Python's names, such as cp1251 or gbk."
        raise UserError(f"There is no encoding {name!r}. {cure}") from None


@dataclasses.dataclass(frozen=True, kw_only=True)
class TokenizerConfig:
    name: Annotated[str, '"char", "bpe" or "byte_bpe", which are trained on the data; a Hub id; or a folder.'] = "char"
    vocab_size: Annotated[int, "Size of a trained BPE vocabulary, its alphabet included.", COUNT] = 256
    special_tokens: Annotated[tuple[str, ...], "Tokens to add. They are never split. Only a chat shows them."] = ()
    chat_template: Annotated[str, "A Jinja file to render chats with, in place of the tokenizer's own."] = ""

    def __post_init__(self) -> None:
        require(self.name, 'tokenizer.name is empty. Use "char", "bpe", a Hub id or a folder.')
        require(all(self.special_tokens), "tokenizer.special_tokens holds an empty token.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ingredient:
    """One entry of `data.mixture`."""

    source: Annotated[str, "A file, glob, folder, bucket URL, Hub data set or built-in corpus.", MAY_CHANGE] = ""
    weight: Annotated[float, "Its relative share of the documents drawn.", POSITIVE] = 1.0
    name: Annotated[str, "Its name in the metrics. By default, the last part of the source."] = ""
    subset: Annotated[str, "The configuration of a Hub data set."] = ""
    split: Annotated[str, "The split to train on. By default train, or the only one."] = ""
    encoding: Annotated[str, "Replaces data.encoding.", MAY_CHANGE] = ""
    text_column: Annotated[str, "Replaces data.text_column."] = ""
    input_column: Annotated[str, "Replaces data.input_column."] = ""
    target_column: Annotated[str, "Replaces data.target_column."] = ""
    max_rows: Annotated[int, "Read only its first rows. 0 means all.", NOT_NEGATIVE] = 0
    streaming: Annotated[bool, "Read it as training goes, with no download or token cache."] = False

    def __post_init__(self) -> None:
        example = '{"source": "a.jsonl", "weight": 2}'
        require(self.source, f"Each entry of data.mixture needs a source, as in {example}.")
        check_encoding(self.encoding)

    @property
    def label(self) -> str:
        return self.name or PurePath(self.source).name.removeprefix("builtin:")


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataConfig:
    train: Annotated[
        str, "A file, glob, folder, bucket URL, save_to_disk folder, Hub data set, built-in corpus or task.", MAY_CHANGE
    ] = ""
    validation: Annotated[
        str, "Another source. By default, train's own split or a part held out of it.", MAY_CHANGE
    ] = ""
    validation_fraction: Annotated[
        float | None,
        "The part to hold out. None means 0.1, up to max_validation_tokens. 0 trains without validation.",
        FRACTION,
    ] = None
    split_seed: Annotated[int | None, "Decides which rows are held out. None means seed, or 0 for a task.", SEED] = None
    mixture: Annotated[tuple[Ingredient, ...], "Weighted sources, in place of data.train."] = ()
    subset: Annotated[str, "The configuration of a Hub data set."] = ""
    split: Annotated[str, "The split to train on. By default train, or the only one."] = ""
    validation_subset: Annotated[str, "That of data.validation. By default data.subset, if it has that one."] = ""
    validation_split: Annotated[str, "The split to validate on. By default validation."] = ""
    validate_on_test: Annotated[bool, "Let a test split stand in for a validation split."] = False
    encoding: Annotated[str, "Of text files, such as cp1251. By default it is detected.", MAY_CHANGE] = ""
    token_dtype: Annotated[
        Literal["auto", "uint8", "uint16", "uint32", "int32", "int64"],
        "Of a .bin file with no header. auto is the smaller of uint16 and uint32 that holds the vocabulary.",
    ] = "auto"
    text_column: Annotated[str, "The column of plain text."] = "text"
    input_column: Annotated[str, "The column of prompts, or of an encoder-decoder's sources."] = ""
    target_column: Annotated[str, "The column of completions, or of an encoder-decoder's targets."] = ""
    chat: Annotated[bool, "Prefer a row's chat to its text, and take a pair as one exchange of a chat."] = False
    prefix: Annotated[str, 'Put before each prompt or source that lacks it, such as "summarize: ".'] = ""
    seq_len: Annotated[int, "Tokens in a row. For an encoder-decoder, the longest source.", COUNT] = 128
    target_len: Annotated[int, "An encoder-decoder's longest target. 0 means data.seq_len.", NOT_NEGATIVE] = 0
    batching: Annotated[
        Literal["auto", "windows", "packed", "streams", "padded"],
        "How rows are filled. auto: windows for a continuous text, packed for documents and chats, padded for pairs.",
    ] = "auto"
    length_buckets: Annotated[int, "Row lengths for padded batches, each half the last. Each compiles once.", COUNT] = 3
    truncate: Annotated[bool, "Drop what follows a document's first row, instead of going on in another."] = False
    min_tokens: Annotated[int, "Drop documents shorter than this.", NOT_NEGATIVE] = 0
    max_rows: Annotated[int, "Read only the first rows of data.train. 0 means all.", NOT_NEGATIVE] = 0
    max_validation_rows: Annotated[
        int, "The most documents to validate on. 0 sets no limit (but of streams, 1,000).", NOT_NEGATIVE
    ] = 0
    max_validation_tokens: Annotated[
        int | None,
        "The most tokens to validate on, at 4 characters of text to a token. 0 sets no limit. "
        "None means 1,000,000, unless another key sets the size.",
        NOT_NEGATIVE,
    ] = None
    shuffle: Annotated[bool, "Shuffle the documents anew for each epoch."] = True
    shuffle_window: Annotated[int, "Documents of a stream that are shuffled together.", COUNT] = 1000
    shuffle_shards: Annotated[
        int, "Shards of a stream that are read at once. 0 reads them in their order.", NOT_NEGATIVE
    ] = 4
    retries: Annotated[int, "Times in a row that a dropped stream is reopened.", NOT_NEGATIVE, MAY_CHANGE] = 5

    def __post_init__(self) -> None:
        is_paired = bool(self.input_column) == bool(self.target_column)
        require(is_paired, "Give both input_column and target_column, or neither.")
        require(not (self.train and self.mixture), "Set data.train or data.mixture, not both.")
        check_encoding(self.encoding)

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
