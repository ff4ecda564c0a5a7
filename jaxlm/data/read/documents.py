"""Rows become documents (a text, a pair of texts, or ready-made ids), and some documents are held out."""

import dataclasses
import functools
import hashlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxlm.data.options import RULES, DataConfig
from jaxlm.data.read.chats import Chat, checked_text, exchange, is_chat, read_chat, with_system
from jaxlm.data.read.probes import Generated
from jaxlm.data.read.readers import TABLES, Opening, Row, column_key, has_separator
from jaxlm.data.read.sources import Source
from jaxlm.errors import UserError, require
from jaxlm.util import notices

# Tried in this order when no columns are named and there is no text column.
PAIR_COLUMNS = (("prompt", "completion"), ("input", "target"), ("source", "target"))
CHAT_COLUMNS = ("messages", "conversations")
INSTRUCTED = ("instruction", "output")  # with an `input` that is often empty
# Beside input_ids, these say which tokens have a loss. TRL and transformers write the first four.
LOSS_MASKS = ("completion_mask", "assistant_masks", "assistant_tokens_mask", "assistant_mask", "loss_mask")
_MEANT_FOR_TRAINING = re.compile(
    r"(?!special_tokens).*masks?|seq_lengths|input|instruction|context|system|history|tools|role"
)
_MOST_COUNTED = 100_000  # rows read beyond a cap, only to say how many it left out


class Document(NamedTuple):
    where: str
    text: str = ""  # of a pair, the target
    prompt: str | None = None
    ids: np.ndarray | None = None
    labels: np.ndarray | None = None
    mask: np.ndarray | None = None  # 0 for padding
    loss_mask: np.ndarray | None = None
    opening: Opening | None = None  # what comes before `text` in a very long document
    chat: Chat | None = None  # `text` then holds its turns' contents

    @property
    def is_empty(self) -> bool:
        return not (self.opening or self.text.strip() if self.ids is None else len(self.ids))

    def blocks(self) -> Iterator[str]:
        """The whole text."""
        return itertools.chain(self.opening or (), [self.text])

    def fingerprint(self, seed: int) -> int:
        """A seeded hash of the content, so that copies of a document fall on the same side of a split."""
        start = f"{self.prompt}\0".encode() if self.ids is None else self.ids.tobytes()
        content = hashlib.blake2b(start, digest_size=8, key=str(seed).encode())
        for block in self.blocks():
            content.update(block.encode())
        return int.from_bytes(content.digest())


@dataclasses.dataclass(frozen=True)
class Columns:
    """Which columns hold the text."""

    text: str
    input: str
    target: str
    pairs_only: bool  # an encoder-decoder cannot use plain text
    usual: tuple[str, ...] = ()  # tried first if no other is named, such as those that the model was trained on
    rules: int = RULES
    chat: bool = False  # chats come first, and a pair is read as one

    @classmethod
    def of(cls, config: DataConfig, pairs_only: bool) -> "Columns":
        text, source, target = map(column_key, (config.text_column, config.input_column, config.target_column))
        return cls(text, source, target, pairs_only, rules=config.rules, chat=config.chat and not pairs_only)

    @property
    def wanted(self) -> frozenset[str]:
        named = {self.text, self.input, self.target, *map(column_key, self.usual)} - {""}
        usual = "content", "input_ids", "attention_mask", "labels", *self._masks, *itertools.chain(*PAIR_COLUMNS)
        of_chats = (*CHAT_COLUMNS, *INSTRUCTED, "system") if self.rules > 1 else ()
        return frozenset({*named, *usual, *of_chats})

    def read(self, row: Row) -> Document:
        where = row.where
        if isinstance(row.cells, str):
            require(
                not (self.pairs_only and row.cells.strip()),
                f"{where}: an encoder-decoder needs a table of pairs (JSONL, CSV or parquet), not plain text.",
            )
            return Document(where, cell_text({"": row.cells}, "", where), opening=row.opening)
        cells = {column_key(name): value for name, value in row.cells.items()}
        columns = self._choose(row, cells)
        if columns[0] == "input_ids":
            ids, labels, mask = (_ids(cells, name, where) for name in ("input_ids", "labels", "attention_mask"))
            return Document(where, "", None, ids, labels, mask, self._loss_mask(cells, where))
        if self._is_instructed(columns):
            parts = [cell_text(cells, name, where) for name in ("instruction", "input") if name in cells]
            prompt, reply = "\n\n".join(filter(str.strip, parts)), cell_text(cells, "output", where)
            return Document(where, reply, prompt) if self.pairs_only else _chat(exchange(prompt, reply), cells, where)
        if len(columns) == 2 and is_chat(cells[columns[0]]) and not self.pairs_only:
            history, turns = (read_chat(cells[name], where) for name in columns)
            return _chat((*(turn._replace(weight=0) for turn in history), *turns), cells, where)
        if len(columns) == 2:
            prompt, reply = (cell_text(cells, name, where) for name in columns)
            return _chat(exchange(prompt, reply), cells, where) if self.chat else Document(where, reply, prompt)
        if self._holds_chat(columns, cells):
            return _chat(read_chat(cells[columns[0]], where), cells, where)
        return Document(where, cell_text(cells, columns[0], where))

    def read_all(self, rows: Iterable[Row], name: str) -> Iterator[Document]:
        """As `read`, and names each column that has content and is not used."""
        unsaid: dict[tuple[str, ...], list[str]] = {}  # by a row's columns
        for row in rows:
            document = self.read(row)
            if isinstance(row.cells, dict):
                names = tuple(row.cells)
                if names not in unsaid:
                    used = self._used(row, {column_key(name): x for name, x in row.cells.items()}, document)
                    unsaid[names] = [x for x in names if column_key(x) not in used]
                    if unsaid[names] and len(unsaid) == 1:
                        notices.remark(f"Columns not read from {name}: {notices.some(list(map(repr, unsaid[names])))}")
                for column in [x for x in unsaid[names] if row.cells[x] not in ("", None)]:
                    unsaid[names].remove(column)
                    _note_unread(column, name, is_listed=column in next(iter(unsaid)))
            yield document

    def _choose(self, row: Row, cells: dict[str, Any]) -> tuple[str, ...]:
        present = [columns for columns in self._preferences if all(name in cells for name in columns)]
        if present:  # data sets of chats that were joined have each other's columns, as nulls
            return next((x for x in present if x[0] not in CHAT_COLUMNS or cells[x[0]] is not None), present[0])
        halved = (
            pair for pair in (PAIR_COLUMNS[0], INSTRUCTED) if self.text == "text" and any(x in cells for x in pair)
        )
        sought = (self.input, self.target) if self.input else next(halved, ())
        missing = " or ".join(repr(name) for name in sought if name not in cells)
        problem = (
            "no columns of pairs" if self.pairs_only and not missing else f"no column {missing or repr(self.text)}"
        )
        cure = "input_column and target_column" if self.pairs_only or missing else "text_column"
        raise UserError(f"{row.where}: {problem}. Its columns are {', '.join(map(repr, row.cells))}. Set {cure}.")

    def _used(self, row: Row, cells: dict[str, Any], document: Document) -> list[str]:
        used = list(self._choose(row, cells))
        if self._is_instructed(tuple(used)):
            used.append("input")
        if document.ids is not None:
            used += ["labels", "attention_mask", *self._masks]
        if document.chat is not None:
            used += ["system", *(x for x in (*CHAT_COLUMNS, *INSTRUCTED, "input") if cells.get(x) is None)]
        return used

    def _is_instructed(self, columns: tuple[str, ...]) -> bool:
        """Named by the user, the same two columns are a plain pair."""
        return columns == INSTRUCTED and not self.input and self.usual != INSTRUCTED

    def _holds_chat(self, columns: tuple[str, ...], cells: dict[str, Any]) -> bool:
        (name,) = columns
        is_named_as_text = name in (self.text, *map(column_key, self.usual)) and not self.chat
        return is_chat(cells[name]) or (name in CHAT_COLUMNS and not is_named_as_text)

    @property
    def _masks(self) -> tuple[str, ...]:
        return LOSS_MASKS if self.rules > 1 else ()

    def _loss_mask(self, cells: dict[str, Any], where: str) -> np.ndarray | None:
        """Where every mask of the row asks for a loss."""
        masks = {name: cells[name] for name in self._masks if cells.get(name) is not None}
        length = len(cells.get("labels") or cells["input_ids"] or ())
        for name, mask in masks.items():
            is_valid = isinstance(mask, list) and len(mask) == length and all(x in (0, 1) for x in mask)
            require(is_valid, f"{where}: {name!r} should be a list with a 0 or 1 for each of the {length} tokens.")
        return np.all(list(masks.values()), 0) if masks else None

    @functools.cached_property
    def _preferences(self) -> list[tuple[str, ...]]:
        """The columns to look for, in order. Those that the user named give way only to ready-made ids."""
        if self.input:
            return [(self.input, self.target), ("input_ids",)]
        if self.text != "text" and not self.pairs_only:
            return [(self.text,), ("input_ids",)]
        chats = [INSTRUCTED] if self.pairs_only else [*((name,) for name in CHAT_COLUMNS), INSTRUCTED]
        choices = [
            tuple(map(column_key, self.usual)),
            ("input_ids",),
            *(chats if self.chat else ()),
            () if self.pairs_only else ("text",),
            *PAIR_COLUMNS,
            () if self.pairs_only else ("content",),
            *chats,
        ]
        return [columns for columns in choices if columns]


def _chat(chat: Chat, cells: dict[str, Any], where: str) -> Document:
    if "system" in cells:
        chat = with_system(chat, cell_text(cells, "system", where), where)
    return Document(where, "\n".join(turn.content for turn in chat), chat=chat)


def _note_unread(column: str, source: str, is_listed: bool) -> None:
    key = column_key(column)
    if _MEANT_FOR_TRAINING.fullmatch(key):
        cure = "A loss mask is read beside input_ids, as loss_mask." if "mask" in key else "Join it to one that is."
        notices.warn(f"The column {column!r} of {source} is not used. {cure}")
    elif not is_listed:
        notices.remark(f"Not read from some rows of {source}: the column {column!r}")


def cell_text(cells: dict[str, Any], column: str, where: str) -> str:
    value = "" if cells[column] is None else cells[column]
    if not isinstance(value, str):
        raise UserError(f"{where}: {column!r} should hold text, not {type(value).__name__} ({str(value)[:40]}).")
    return checked_text(value, where)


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
    generated: Generated | None = None  # of a task, whose rows need no reading

    @classmethod
    def of(cls, source: Source, columns: Columns, max_rows: int = 0, cap_key: str = "max_rows") -> "Documents":
        """`cap_key` is where the user sets `max_rows`. Without one, the cap is not reported."""
        if max_rows and source.first is not None:
            source = source.first(max_rows + 1)  # one more shows whether any are left out

        @functools.cache
        def is_continuous() -> bool:
            return source.blocks is not None and not has_separator(source.blocks())

        def read() -> Iterator[Document]:
            if source.blocks is not None and is_continuous():
                yield from (columns.read(Row(source.name, block)) for block in source.blocks())
                return
            rows = source.rows(columns.wanted)
            yield from columns.read_all(itertools.islice(rows, max_rows or None), source.name)
            if left_out := cap_key and max_rows and _count_rest(source, rows, max_rows):
                notices.remark(f"Left out of {source.name} by {cap_key}={max_rows}: {left_out}")

        if source.blocks is not None and (columns.input or columns.text != "text") and not columns.pairs_only:
            notices.warn(f"{source.name} is read as plain text, which has no columns. {TABLES}")
        if max_rows and is_continuous():
            notices.warn(f"{source.name} is one continuous text, so it is used whole, whatever the cap on rows.")
        signature = [source.signature, dataclasses.astuple(columns), max_rows]
        generated = None if source.generated is None else source.generated.first(max_rows)
        return cls(source.name, signature, read, is_continuous, source.vocabulary, generated)

    def part(self, name: str, detail: Any, read: Callable[[], Iterable[Document]]) -> "Documents":
        return dataclasses.replace(self, name=name, signature=[self.signature, detail], read=read)


def _count_rest(source: Source, rows: Iterator[Row], used: int) -> str:
    """In words, what a cap has left unread. Empty if it is nothing."""
    if source.size is not None:
        return f"{source.size - used:,} of {source.size:,} rows" if source.size > used else ""
    try:
        count = sum(1 for _ in itertools.islice(rows, _MOST_COUNTED))
    except UserError as error:
        return f"the other rows, which could not all be read ({error})"
    if count and source.first is not None:
        return "the other rows"
    if count == _MOST_COUNTED:
        return f"at least {count:,} rows"
    return f"{count:,} of {used + count:,} rows" if count else ""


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
