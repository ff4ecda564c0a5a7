"""Rows become documents: a text, a pair of texts, a chat, or ready-made ids."""

import dataclasses
import functools
import hashlib
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxlm.data.options import DataConfig
from jaxlm.data.read import chats, unread_columns
from jaxlm.data.read.chats import Chat, Turn, checked_text, is_chat, read_chat
from jaxlm.data.read.readers import TABLES, Opening, Row, has_separator
from jaxlm.data.read.shards import Shards
from jaxlm.data.read.sources import Source
from jaxlm.data.read.tables import column_key
from jaxlm.data.read.tasks import Generated
from jaxlm.data.read.unread_columns import has_content
from jaxlm.errors import UserError, require
from jaxlm.util import notices

# Tried in this order when no columns are named and there is no text column.
PAIR_COLUMNS = (("prompt", "completion"), ("input", "target"), ("source", "target"), ("prompt", "response"))
CHAT_COLUMNS = ("messages", "conversations", "conversation")
INSTRUCTED = (("instruction", "output"), ("instruction", "response"))
_INSTRUCTION = ("instruction", "input", "context")  # the parts of such a prompt, often empty
_BESIDE_CHAT = ("system", "system_prompt", "history", "tools", "functions", "chat_template_kwargs")
_SIDES = (("chosen", "rejected"), ("chosen_response", "rejected_response"))
_ASKING = ("prompt", "conversations", "question", "instruction", "input", "messages")  # for those
_WEIGHTS = ("weight", "loss_weight", "sample_weight")  # of a chat or a pair
# Beside input_ids, these say which tokens have a loss. TRL and transformers write the first four.
LOSS_MASKS = ("completion_mask", "assistant_masks", "assistant_tokens_mask", "assistant_mask", "loss_mask")
_ID_COLUMNS = ("input_ids", "labels", "attention_mask", *LOSS_MASKS)
_MOST_COUNTED = 100_000  # rows read beyond a cap, only to say how many it left out
CHARACTERS_PER_TOKEN = 4  # data is divided before there is a tokenizer, so this is a guess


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
    weight: int = 1  # 0 keeps a chat or a pair out of the loss
    number: int = 1  # of its row in the source
    others: Mapping[str, Any] = {}  # the row's cells that are not used
    sides: tuple["Document", ...] = ()  # the chosen and the rejected. `text` then holds both.

    @property
    def is_empty(self) -> bool:
        return not (self.opening or self.text.strip() if self.ids is None else len(self.ids))

    @property
    def size(self) -> int:
        """In characters, without any opening."""
        return len(self.text) + len(self.prompt or "")

    @property
    def tokens(self) -> float:
        """Of a text, it is an estimate."""
        if self.ids is not None:
            return len(self.ids)
        return (self.size + sum(map(len, self.opening or ()))) / CHARACTERS_PER_TOKEN

    def blocks(self) -> Iterator[str]:
        """The whole text."""
        return itertools.chain(self.opening or (), [self.text])

    def fingerprint(self, seed: int) -> int:
        """A seeded hash of the content, so that copies fall on the same side of a split."""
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
    usual: tuple[str, ...] = ()  # those that the model was trained on: tried first if none is named
    chat: bool = False  # chats come first, and a pair is read as one
    also: tuple[str, ...] = ()  # read only for `Document.others`
    has_sides: bool = False  # each row is a preference between two replies

    @classmethod
    def of(cls, config: DataConfig, pairs_only: bool, has_sides: bool = False) -> "Columns":
        names = config.text_column, config.input_column, config.target_column
        text, source, target = map(column_key, names)
        return cls(text, source, target, pairs_only, chat=config.chat and not pairs_only, has_sides=has_sides)

    @property
    def wanted(self) -> frozenset[str]:
        named = {self.text, self.input, self.target, *map(column_key, self.usual + self.also)} - {""}
        of_pairs = itertools.chain(*PAIR_COLUMNS, *INSTRUCTED, *_SIDES, _ASKING)
        return frozenset({*named, "content", *_ID_COLUMNS, *of_pairs, *CHAT_COLUMNS, "system"})

    def read(self, row: Row) -> Document:
        where = row.where
        if isinstance(row.cells, str):
            require(not self.has_sides, f"{where}: preferences need a table with 'chosen' and 'rejected'.")
            require(
                not (self.pairs_only and row.cells.strip()),
                f"{where}: an encoder-decoder needs a table of pairs (JSONL, CSV or parquet), not plain text.",
            )
            return Document(where, cell_text({"": row.cells}, "", where), opening=row.opening)
        cells = {column_key(name): value for name, value in row.cells.items()}
        columns = self._choose(row, cells)
        if columns[0] == "input_ids":
            ids, labels, mask = (_ids(cells, name, where) for name in _ID_COLUMNS[:3])
            return Document(where, "", None, ids, labels, mask, _loss_mask(cells, where))
        document = (self._preference if self.has_sides else self._text_or_chat)(columns, cells, where)
        if document.chat is None and document.prompt is None:
            if columns == ("content",) and not self._is_named(columns):
                problem = f"{where} is a single turn. Give each chat a row, with a list 'messages'."
                require(cells.get("role") not in ("user", "assistant"), problem)
            return document
        self._refuse_unread(columns, cells, document)
        weights = [x for x in _WEIGHTS if has_content(cells.get(x)) and x not in columns]
        return document._replace(weight=all(chats.weight_of(cells[x], f"{where}: {x!r}") for x in weights))

    def _refuse_unread(self, columns: tuple[str, ...], cells: dict[str, Any], document: Document) -> None:
        """Those that would give a chat or a pair another meaning."""
        where, chat = document.where, document.chat
        unread_columns.refuse_preferences(cells, columns, where)
        used = [*self._used(columns, document), *map(column_key, self.also)]
        for name, cell in cells.items():
            if name in used or not has_content(cell):
                continue
            unread_columns.refuse_bad_label(name, cell, where)
            if isinstance(cell, str) and cell.strip() in (document.prompt or "") + document.text:
                continue  # it is a copy
            if name in _BESIDE_CHAT and not self.pairs_only:
                raise UserError(f"{where}: only a chat can use {name!r}. Set data.chat=True.")
            if name == "prompt" and chat and all(turn.role != "user" for turn in chat.turns):
                cure = f"Set input_column=prompt and target_column={columns[-1]}."
                raise UserError(f"{where}: the chat would lack the column 'prompt'. {cure}")
            if not self._is_named(columns):
                unread_columns.refuse_part_of_text(name, where)

    def _preference(self, columns: tuple[str, ...], cells: dict[str, Any], where: str) -> Document:
        """`columns` ends with the two replies'. Without one for the prompt, both repeat that."""
        *asking, first, second = columns
        sides = [self._text_or_chat((*asking, name), cells, where) for name in (first, second)]
        chosen, rejected = sides
        is_alike = (chosen.chat is None) == (rejected.chat is None)
        require(is_alike, f"{where}: {first!r} and {second!r} must both be text, or both be turns.")
        if chosen.chat and rejected.chat:  # the turns that they share are their prompt
            are_equal = map(operator.eq, chosen.chat.turns[:-1], rejected.chat.turns[:-1])
            shared = len(list(itertools.takewhile(bool, are_equal)))
            sides = [_with_prompt_of(shared, side) for side in sides]
        text = chosen.text + rejected.text
        return Document(where, text, chosen.prompt or "", chat=chosen.chat, sides=tuple(sides))

    def _columns_of_preference(self, row: Row, cells: dict[str, Any]) -> tuple[str, ...]:
        problem = f"{row.where}: a preference needs the columns 'chosen' and 'rejected'."
        replies: tuple[str, ...] = next((pair for pair in _SIDES if cells.keys() >= set(pair)), ())
        require(replies, f"{problem} Its columns are {', '.join(map(repr, row.cells))}.")
        if self.input:
            require(self.input in cells, f"{row.where}: no column {self.input!r}.")
            return self.input, *replies
        asking = [x for x in _ASKING if has_content(cells.get(x)) and cells[x] != cells[replies[0]]]
        return (*asking[:1], *replies)

    def _text_or_chat(self, columns: tuple[str, ...], cells: dict[str, Any], where: str) -> Document:
        if len(columns) == 1:
            if self._holds_chat(columns, cells):
                return _chat(read_chat(cells[columns[0]], where).turns, cells, where)
            return Document(where, cell_text(cells, columns[0], where))
        asked, answer = (cells[name] for name in columns)
        if is_chat(asked) and not self.pairs_only:
            return _answered(read_chat(asked, where).turns, answer, cells, where)
        if self._is_instructed(columns):
            parts = [cell_text(cells, name, where) for name in _INSTRUCTION if name in cells]
            prompt = "\n\n".join(filter(str.strip, parts))
        else:
            prompt = cell_text(cells, columns[0], where)
        if chats.holds_turns(answer) and not self.pairs_only:
            return _answered((Turn("user", prompt),), answer, cells, where)
        reply = cell_text(cells, columns[1], where)
        if self.chat or (self._is_instructed(columns) and not self.pairs_only):
            return _chat(chats.exchange(prompt, reply), cells, where)
        return Document(where, reply, prompt)

    def read_all(self, rows: Iterable[Row], name: str) -> Iterator[Document]:
        """As `read`, and names each column that has content and is not used."""
        unused: dict[tuple[str, ...], list[str]] = {}  # by a row's columns
        noted = set(map(column_key, self.also))
        for number, row in enumerate(rows, 1):
            document = self.read(row)
            cells = row.cells if isinstance(row.cells, dict) else {}
            names = tuple(cells)
            if names and names not in unused:
                unused[names] = self._unused(row, cells, document)
                listed = [repr(x) for x in unused[names] if column_key(x) not in noted]
                if listed and len(unused) == 1:
                    notices.remark(f"Columns not read from {name}: {notices.some(listed)}")
            others = {column: cells[column] for column in unused.get(names, ())}
            for column, cell in others.items():
                if (key := column_key(column)) not in noted and has_content(cell):
                    noted.add(key)
                    unread_columns.note(column, key, name, column in next(iter(unused)))
            yield document._replace(number=number, others=others)

    def _choose(self, row: Row, cells: dict[str, Any]) -> tuple[str, ...]:
        if self.has_sides:
            return self._columns_of_preference(row, cells)
        present = [x for x in self._choices if all(name in cells for name in x)]
        for columns in present:
            # Data sets of chats that were joined have each other's columns, as nulls.
            if columns[0] not in CHAT_COLUMNS or cells[columns[0]] is not None:
                return columns
        if present:
            return present[0]
        unread_columns.refuse_preferences(cells, (), row.where)
        sought: tuple[str, ...] = (self.input, self.target) if self.input else ()
        if not sought and self.text == "text":  # the row may have half of a pair
            halved = (x for x in (PAIR_COLUMNS[0], INSTRUCTED[0]) if cells.keys() & x)
            sought = next(halved, ())
        missing = " or ".join(repr(name) for name in sought if name not in cells)
        problem = f"no column {missing or repr(self.text)}"
        if self.pairs_only and not missing:
            problem = "no columns of pairs"
        cure = "input_column and target_column" if self.pairs_only or missing else "text_column"
        listed = ", ".join(map(repr, row.cells))
        raise UserError(f"{row.where}: {problem}. Its columns are {listed}. Set {cure}.")

    def _unused(self, row: Row, given: dict[str, Any], document: Document) -> list[str]:
        cells = {column_key(name): value for name, value in given.items()}
        used = self._used(self._choose(row, cells), document)
        if document.chat is not None:
            used += [x for x in (*CHAT_COLUMNS, *INSTRUCTED[0], "input") if cells.get(x) is None]
        return [name for name in given if column_key(name) not in used]

    def _used(self, columns: tuple[str, ...], document: Document) -> list[str]:
        used = list(columns)
        if self._is_instructed(columns):
            used += _INSTRUCTION
        if document.ids is not None:
            used += _ID_COLUMNS
        if document.chat is not None:
            used += _BESIDE_CHAT
        if document.chat is not None or document.prompt is not None:
            used += _WEIGHTS
        return used

    def _is_named(self, columns: tuple[str, ...]) -> bool:
        return bool(self.input) or columns in ((self.text,), tuple(map(column_key, self.usual)))

    def _is_instructed(self, columns: tuple[str, ...]) -> bool:
        """Named by the user, the same two columns are a plain pair."""
        if columns[0] == "instruction" and columns[-1] in itertools.chain(*_SIDES):
            return True
        return columns in INSTRUCTED and not self._is_named(columns)

    def _holds_chat(self, columns: tuple[str, ...], cells: dict[str, Any]) -> bool:
        (name,) = columns
        is_named_as_text = self._is_named(columns) and not self.chat
        return is_chat(cells[name]) or (name in CHAT_COLUMNS and not is_named_as_text)

    @functools.cached_property
    def _choices(self) -> list[tuple[str, ...]]:
        """The columns to look for, in order. Those that the user named come first."""
        if self.input:
            return [(self.input, self.target), ("input_ids",)]
        if self.text != "text" and not self.pairs_only:
            return [(self.text,), ("input_ids",)]
        turns = [] if self.pairs_only else [(name,) for name in CHAT_COLUMNS]
        of_chats = [*turns, *INSTRUCTED]
        choices = [
            tuple(map(column_key, self.usual)),
            ("input_ids",),
            *(of_chats if self.chat else ()),
            () if self.pairs_only else ("text",),
            *PAIR_COLUMNS[:-1],
            () if self.pairs_only else ("content",),
            *of_chats,
            PAIR_COLUMNS[-1],
        ]
        return [columns for columns in choices if columns]


def _loss_mask(cells: dict[str, Any], where: str) -> np.ndarray | None:
    """Where every mask of the row asks for a loss."""
    masks = {name: cells[name] for name in LOSS_MASKS if cells.get(name) is not None}
    length = len(cells.get("labels") or cells["input_ids"] or ())
    for name, mask in masks.items():
        require(
            isinstance(mask, list) and len(mask) == length and all(x in (0, 1) for x in mask),
            f"{where}: {name!r} should be a list with a 0 or 1 for each of the {length} tokens.",
        )
    return np.all(list(masks.values()), 0) if masks else None


def _answered(prompt: tuple[Turn, ...], answer: Any, cells: dict[str, Any], where: str) -> Document:
    """A pair of which at least one side is turns. The second may repeat the first."""
    reply = chats.read_reply(answer, where)
    if reply[: len(prompt)] == prompt:
        reply = reply[len(prompt) :]
    elif len(prompt) == 1 and prompt[0] in reply:  # after a system turn, say
        prompt = ()
    return _chat((*(turn._replace(weight=0) for turn in prompt), *reply), cells, where)


def _with_prompt_of(count: int, document: Document) -> Document:
    """With no loss on its first `count` turns."""
    assert document.chat is not None
    turns = document.chat.turns
    prompt = (turn._replace(weight=0) for turn in turns[:count])
    return document._replace(chat=document.chat.with_turns(*prompt, *turns[count:]))


def _chat(turns: tuple[Turn, ...], cells: dict[str, Any], where: str) -> Document:
    """With what the row's other columns add to the turns."""
    if has_content(cells.get("history")):
        turns = chats.read_history(cells["history"], where) + turns
    for name in (x for x in ("system", "system_prompt") if x in cells):
        system = Turn("system", cell_text(cells, name, where))
        if not system.is_empty and [turn[:2] for turn in turns[:1]] != [system[:2]]:
            problem = f"{where} has both a system column and another system turn."
            require(not turns or turns[0].role != "system", problem)
            turns = system, *turns
    tools, options = cells.get("tools") or cells.get("functions"), cells.get("chat_template_kwargs")
    chat = read_chat((), where, tools=tools, template_options=options).with_turns(*turns)
    return Document(where, "\n".join(turn.content for turn in turns), chat=chat)


def cell_text(cells: dict[str, Any], column: str, where: str) -> str:
    value = "" if cells[column] is None else cells[column]
    if not isinstance(value, str):
        found = f"{type(value).__name__} ({str(value)[:40]})"
        raise UserError(f"{where}: {column!r} should hold text, not {found}.")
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
    """Documents that can be read any number of times. Making them reads nothing."""

    name: str
    signature: Any  # JSON that changes when the documents do
    read: Callable[[], Iterable[Document]]  # empty ones too, so that they can be counted
    source_hash: Callable[[], str]
    is_continuous: Callable[[], bool] = lambda: False  # if so, `read` yields blocks of one text
    vocabulary: str | None = None
    generated: Generated | None = None  # of a task, whose rows need no reading
    shards: Shards | None = None  # token shards, which `read` refuses

    @classmethod
    def of(cls, source: Source, columns: Columns, max_rows: int = 0, cap_key: str = "max_rows") -> "Documents":
        """`cap_key` is where the user sets `max_rows`. Without one, the cap is not reported."""
        if source.shards is not None:
            holds = f"{source.name} holds token shards"
            require(not columns.pairs_only, f"{holds}, and an encoder-decoder needs a table of pairs.")
            require(not columns.has_sides, f"{holds}, and preferences need 'chosen' and 'rejected'.")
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

        names_columns = columns.input or columns.text != "text"
        if source.blocks is not None and names_columns and not columns.pairs_only:
            notices.warn(f"{source.name} is read as plain text, which has no columns. {TABLES}")
        if max_rows and is_continuous():
            outcome = "so it is used whole, whatever the cap on rows"
            notices.warn(f"{source.name} is one continuous text, {outcome}.")
        return cls(
            source.name,
            [source.signature, dataclasses.astuple(columns), max_rows],
            read,
            functools.cache(source.content_hash),
            is_continuous,
            source.vocabulary,
            source.generated and source.generated.first(max_rows),
            source.shards and dataclasses.replace(source.shards, max_documents=max_rows),
        )

    def part(
        self,
        name: str,
        detail: Any,
        read: Callable[[], Iterable[Document]],
        tokens: Callable[[int], range] | None = None,
    ) -> "Documents":
        """Of token shards, `tokens` chooses the part in place of `read`. See `Shards.chosen`."""
        part = dataclasses.replace(self, name=name, signature=[self.signature, detail], read=read)
        if self.shards is None or tokens is None:
            return part
        return dataclasses.replace(part, shards=dataclasses.replace(self.shards, chosen=tokens))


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
