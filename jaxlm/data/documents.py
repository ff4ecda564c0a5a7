"""Rows become documents (a text, a pair of texts, or ready-made ids), and some documents are held out."""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxlm.console import log
from jaxlm.data.options import DataConfig
from jaxlm.data.readers import TABLES, Row, column_key, has_separator
from jaxlm.data.sources import Source
from jaxlm.errors import UserError, require

# Tried in this order when no columns are named and there is no text column.
PAIR_COLUMNS = (("prompt", "completion"), ("input", "target"), ("source", "target"))


class Document(NamedTuple):
    where: str
    text: str = ""  # of a pair, the target
    prompt: str | None = None
    ids: np.ndarray | None = None
    labels: np.ndarray | None = None
    mask: np.ndarray | None = None

    @property
    def is_empty(self) -> bool:
        return not (self.text.strip() if self.ids is None else len(self.ids))

    def fingerprint(self, seed: int) -> int:
        """A seeded hash of the content, so that copies of a document fall on the same side of a split."""
        content = f"{self.prompt}\0{self.text}".encode() if self.ids is None else self.ids.tobytes()
        return int.from_bytes(hashlib.blake2b(content, digest_size=8, key=str(seed).encode()).digest())


@dataclasses.dataclass(frozen=True)
class Columns:
    """Which columns hold the text."""

    text: str
    input: str
    target: str
    pairs_only: bool  # an encoder-decoder cannot use plain text
    usual: tuple[str, ...] = ()  # tried first if no other is named, such as those that the model was trained on

    @classmethod
    def of(cls, config: DataConfig, pairs_only: bool) -> "Columns":
        text, source, target = map(column_key, (config.text_column, config.input_column, config.target_column))
        return cls(text, source, target, pairs_only)

    @property
    def wanted(self) -> frozenset[str]:
        named = {self.text, self.input, self.target, *map(column_key, self.usual)} - {""}
        usual = "content", "input_ids", "attention_mask", "labels", *itertools.chain(*PAIR_COLUMNS)
        return frozenset({*named, *usual})

    def read(self, row: Row) -> Document:
        where = row.where
        if isinstance(row.cells, str):
            require(
                not (self.pairs_only and row.cells.strip()),
                f"{where}: an encoder-decoder needs a table of pairs (JSONL, CSV or parquet), not plain text.",
            )
            return Document(where, cell_text({"": row.cells}, "", where))
        cells = {column_key(name): value for name, value in row.cells.items()}
        for columns in self._preferences:
            if not all(name in cells for name in columns):
                continue
            if columns == ("input_ids",):
                arrays = (_ids(cells, name, where) for name in ("input_ids", "labels", "attention_mask"))
                return Document(where, "", None, *arrays)
            return Document(
                where,
                cell_text(cells, columns[-1], where),
                cell_text(cells, columns[0], where) if columns[1:] else None,
            )
        missing = " or ".join(repr(name) for name in (self.input, self.target) if name and name not in cells)
        problem = (
            "no columns of pairs" if self.pairs_only and not missing else f"no column {missing or repr(self.text)}"
        )
        cure = "input_column and target_column" if self.pairs_only or missing else "text_column"
        raise UserError(f"{where}: {problem}. Its columns are {', '.join(map(repr, row.cells))}. Set {cure}.")

    @functools.cached_property
    def _preferences(self) -> list[tuple[str, ...]]:
        """The columns to look for, in order. Those that the user named give way only to ready-made ids."""
        if self.input:
            return [(self.input, self.target), ("input_ids",)]
        if self.text != "text" and not self.pairs_only:
            return [(self.text,), ("input_ids",)]
        choices = [
            tuple(map(column_key, self.usual)),
            ("input_ids",),
            () if self.pairs_only else ("text",),
            *PAIR_COLUMNS,
            () if self.pairs_only else ("content",),
        ]
        return [columns for columns in choices if columns]


def cell_text(cells: dict[str, Any], column: str, where: str) -> str:
    value = "" if cells[column] is None else cells[column]
    if not isinstance(value, str):
        raise UserError(f"{where}: {column!r} should hold text, not {type(value).__name__} ({str(value)[:40]}).")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{where}: {value[error.start]!a} is half of a character.") from error
    return value


def _ids(cells: dict[str, Any], column: str, where: str) -> np.ndarray | None:
    value = cells.get(column)
    if value is None and column != "input_ids":
        return None
    value = [] if value is None else value
    if not isinstance(value, list) or not all(isinstance(x, int) and abs(x) < 2**63 for x in value):
        raise UserError(f"{where}: {column!r} should be a list of whole numbers.")
    return np.array(value, np.int64)


@dataclasses.dataclass(frozen=True)
class Documents:
    """Documents that can be read any number of times. Nothing is read until then, so a cache can answer first."""

    name: str
    signature: Any  # JSON that changes when the documents do
    read: Callable[[], Iterable[Document]]  # empty ones too, so that they can be counted
    is_continuous: Callable[[], bool] = lambda: False  # if so, `read` yields consecutive blocks of one text
    vocabulary: str | None = None

    @classmethod
    def of(cls, source: Source, columns: Columns, max_rows: int = 0) -> "Documents":
        @functools.cache
        def is_continuous() -> bool:
            return source.blocks is not None and not has_separator(source.blocks())

        def read() -> Iterable[Document]:
            if source.blocks is not None and is_continuous():
                return (columns.read(Row(source.name, block)) for block in source.blocks())
            return map(columns.read, itertools.islice(source.rows(columns.wanted), max_rows or None))

        if source.blocks is not None and (columns.input or columns.text != "text") and not columns.pairs_only:
            log.warning(f"{source.name} is read as plain text, which has no columns. {TABLES}")
        if max_rows and is_continuous():
            log.warning(f"{source.name} is one continuous text, so it is used whole, whatever the cap on rows.")
        signature = [source.signature, dataclasses.astuple(columns), max_rows]
        return cls(source.name, signature, read, is_continuous, source.vocabulary)

    def part(self, name: str, detail: Any, read: Callable[[], Iterable[Document]]) -> "Documents":
        return dataclasses.replace(self, name=name, signature=[self.signature, detail], read=read)


class HoldOut:
    """A seeded choice of validation documents. Of a continuous text, it is the end."""

    def __init__(self, documents: Documents, fraction: float, most: int, seed: int) -> None:
        self._documents, self._fraction, self._most, self._seed = documents, fraction, most, seed
        name, detail = documents.name, [fraction, most, seed]
        self.train = documents.part(name, ["train", *detail], lambda: self._read(held=False))
        self.validation = documents.part(f"the validation part of {name}", detail, lambda: self._read(held=True))

    def _read(self, held: bool) -> Iterator[Document]:
        if not self._documents.is_continuous():
            last = self._last_held_fingerprint
            for document in self._documents.read():
                if (not document.is_empty and document.fingerprint(self._seed) <= last) == held:
                    yield document
            return
        before_cut = self._cut
        for block in self._documents.read():
            cut = max(before_cut, 0)
            before_cut -= len(block.text)
            if text := block.text[cut:] if held else block.text[:cut]:
                yield block._replace(text=text)

    @functools.cached_property
    def _cut(self) -> int:
        return int((1 - self._fraction) * sum(len(block.text) for block in self._documents.read()))

    @functools.cached_property
    def _last_held_fingerprint(self) -> int:
        """The documents with the smallest fingerprints are held out, wherever they stand in the file."""
        every = (document.fingerprint(self._seed) for document in self._documents.read() if not document.is_empty)
        distinct, name = np.unique(np.fromiter(every, np.uint64)), self._documents.name
        require(len(distinct), f"{name} is empty: it holds no text.")
        require(
            len(distinct) > 1,
            f"{name} has only one distinct document, so none can be held out. "
            "Set data.validation, or data.validation_fraction=0.",
        )
        count = min(max(round(self._fraction * len(distinct)), 1), len(distinct) - 1, self._most or len(distinct))
        return int(distinct[count - 1])


def excluding(documents: Documents, is_held: Callable[[Document], bool], detail: Any) -> Documents:
    """The documents that no validation set holds. `detail` identifies those sets."""

    def read() -> Iterable[Document]:
        return documents.read() if documents.is_continuous() else itertools.filterfalse(is_held, documents.read())

    return documents.part(documents.name, detail, read)
