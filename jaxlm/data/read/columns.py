"""A row's columns become a document: a text, a pair of texts, a chat, or ready-made ids."""

import dataclasses
import functools
import hashlib
import itertools
import operator
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxlm.data.options import DataConfig
from jaxlm.data.read import chats
from jaxlm.data.read.chats import Chat, Turn, checked_text, is_chat, read_chat
from jaxlm.data.read.readers import Opening, Row
from jaxlm.data.read.tables import column_key
from jaxlm.errors import UserError, require
from jaxlm.util import notices

CHARACTERS_PER_TOKEN = 4  # data is divided before there is a tokenizer, so this is a guess
# Tried in this order when no columns are named and there is no text column.
_PAIRS = (("prompt", "completion"), ("input", "target"), ("source", "target"), ("prompt", "response"))
_CHATS = ("messages", "conversations", "conversation")
_INSTRUCTED = (("instruction", "output"), ("instruction", "response"))
_INSTRUCTION = ("instruction", "input", "context")  # the parts of such a prompt, often empty
_BESIDE_CHAT = ("system", "system_prompt", "history", "tools", "functions", "chat_template_kwargs")
_SIDES = (("chosen", "rejected"), ("chosen_response", "rejected_response"))
_ASKING = ("prompt", "conversations", "question", "instruction", "input", "messages")  # for those
_PROMPTS = ("conversations", "messages", "prompt", "question", "instruction", "input")  # in advice
_WEIGHTS = ("weight", "loss_weight", "sample_weight")  # of a chat or a pair
_LABELS = ("label", "kto_tag")  # of KTO's rows: whether the reply is a good one
_BAD = ("false", "0", "0.0", "-1", "no", "bad", "rejected", "undesirable")
_IDS = ("input_ids", "labels", "attention_mask")
# Beside input_ids, these say which tokens have a loss. TRL and transformers write the first four.
_LOSS_MASKS = ("completion_mask", "assistant_masks", "assistant_tokens_mask", "assistant_mask", "loss_mask")
_OF_THE_TEXT = re.compile(r"input|instruction|context|documents|reasoning(_content)?|thinking|(image|video|audio)s?")
_FOR_TRAINING = re.compile(r"(?!special_tokens).*masks?|seq_lengths|system|history|tools|role")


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
    also: tuple[str, ...] = ()  # the keys of columns that are read only for `Document.others`
    has_sides: bool = False  # each row is a preference between two replies

    @classmethod
    def of(cls, config: DataConfig, pairs_only: bool, has_sides: bool = False) -> "Columns":
        names = config.text_column, config.input_column, config.target_column
        text, source, target = map(column_key, names)
        return cls(text, source, target, pairs_only, chat=config.chat and not pairs_only, has_sides=has_sides)

    @property
    def wanted(self) -> frozenset[str]:
        named = {self.text, self.input, self.target, *map(column_key, self.usual), *self.also} - {""}
        known = itertools.chain(*_PAIRS, *_INSTRUCTED, *_SIDES, _ASKING, _CHATS, _IDS, _LOSS_MASKS)
        return frozenset({*named, *known, "content", "system"})

    def read_all(self, rows: Iterable[Row], name: str) -> Iterator[Document]:
        """As `read`, and names each column that has content and is not used."""
        first: Mapping[str, Any] | None = None  # what the first row with columns leaves unread
        noted = set(self.also)
        for number, row in enumerate(rows, 1):
            document = self.read(row, number)
            if first is None and isinstance(row.cells, dict):
                first = document.others
                if listed := [repr(x) for x in first if column_key(x) not in noted]:
                    notices.remark(f"Columns not read from {name}: {notices.some(listed)}")
            for column, cell in document.others.items():
                if (key := column_key(column)) in noted or not _has_content(cell):
                    continue
                noted.add(key)
                if _FOR_TRAINING.fullmatch(key) or _OF_THE_TEXT.fullmatch(key):
                    cure = "Join it to one that is."
                    if "mask" in key:
                        cure = "A loss mask is read beside input_ids, as loss_mask."
                    notices.warn(f"The column {column!r} of {name} is not used. {cure}")
                elif column not in (first or ()):
                    notices.remark(f"Not read from some rows of {name}: the column {column!r}")
            yield document

    def read(self, row: Row, number: int = 1) -> Document:
        where = row.where
        if isinstance(row.cells, str):
            require(not self.has_sides, f"{where}: preferences need a table with 'chosen' and 'rejected'.")
            require(
                not (self.pairs_only and row.cells.strip()),
                f"{where}: an encoder-decoder needs a table of pairs (JSONL, CSV or parquet), not plain text.",
            )
            return Document(where, checked_text(row.cells, where), opening=row.opening, number=number)
        cells = {column_key(name): value for name, value in row.cells.items()}
        columns = self._choose_sides(row, cells) if self.has_sides else self._choose(row, cells)
        used = [*columns, *(_INSTRUCTION if self._is_instructed(columns) else ())]
        if columns[0] == "input_ids":
            document = _ready_made(cells, where)
            used += _IDS + _LOSS_MASKS
        elif self.has_sides:
            document = self._preference(columns, cells, where)
        else:
            document = self._text_or_chat(columns, cells, where)
        if document.chat is not None:
            used += _BESIDE_CHAT
            used += [x for x in (*_CHATS, *_INSTRUCTED[0], "input") if cells.get(x) is None]
        is_plain = document.chat is None and document.prompt is None
        used += () if is_plain else _WEIGHTS
        others = {name: x for name, x in row.cells.items() if column_key(name) not in used}
        document = document._replace(number=number, others=others)
        if is_plain:
            if columns == ("content",) and not self._is_named(columns):
                problem = f"{where} is a single turn. Give each chat a row, with a list 'messages'."
                require(cells.get("role") not in ("user", "assistant"), problem)
            return document
        _refuse_preferences(cells, columns, where)
        self._refuse_unread(columns, document)
        weights = [x for x in _WEIGHTS if _has_content(cells.get(x)) and x not in columns]
        return document._replace(weight=all(chats.weight_of(cells[x], f"{where}: {x!r}") for x in weights))

    @functools.cached_property
    def _choices(self) -> list[tuple[str, ...]]:
        """The columns to look for, in order. Those that the user named come first."""
        if self.input:
            return [(self.input, self.target), ("input_ids",)]
        if self.text != "text" and not self.pairs_only:
            return [(self.text,), ("input_ids",)]
        turns = [] if self.pairs_only else [(name,) for name in _CHATS]
        of_chats = [*turns, *_INSTRUCTED]
        choices = [
            tuple(map(column_key, self.usual)),
            ("input_ids",),
            *(of_chats if self.chat else ()),
            () if self.pairs_only else ("text",),
            *_PAIRS[:-1],
            () if self.pairs_only else ("content",),
            *of_chats,
            _PAIRS[-1],
        ]
        return [columns for columns in choices if columns]

    def _choose(self, row: Row, cells: dict[str, Any]) -> tuple[str, ...]:
        if present := [x for x in self._choices if cells.keys() >= set(x)]:
            # Data sets of chats that were joined have each other's columns, as nulls.
            filled = (x for x in present if x[0] not in _CHATS or cells[x[0]] is not None)
            return next(filled, present[0])
        _refuse_preferences(cells, (), row.where)
        sought: tuple[str, ...] = (self.input, self.target) if self.input else ()
        if not sought and self.text == "text":  # the row may have half of a pair
            sought = next((x for x in (_PAIRS[0], _INSTRUCTED[0]) if cells.keys() & x), ())
        missing = " or ".join(repr(name) for name in sought if name not in cells)
        problem = f"no column {missing or repr(self.text)}"
        if self.pairs_only and not missing:
            problem = "no columns of pairs"
        cure = "input_column and target_column" if self.pairs_only or missing else "text_column"
        listed = ", ".join(map(repr, row.cells))
        raise UserError(f"{row.where}: {problem}. Its columns are {listed}. Set {cure}.")

    def _choose_sides(self, row: Row, cells: dict[str, Any]) -> tuple[str, ...]:
        problem = f"{row.where}: a preference needs the columns 'chosen' and 'rejected'."
        replies: tuple[str, ...] = next((pair for pair in _SIDES if cells.keys() >= set(pair)), ())
        require(replies, f"{problem} Its columns are {', '.join(map(repr, row.cells))}.")
        if self.input:
            require(self.input in cells, f"{row.where}: no column {self.input!r}.")
            return self.input, *replies
        asking = [x for x in _ASKING if _has_content(cells.get(x)) and cells[x] != cells[replies[0]]]
        return (*asking[:1], *replies)

    def _text_or_chat(self, columns: tuple[str, ...], cells: dict[str, Any], where: str) -> Document:
        asked, answer = cells[columns[0]], cells[columns[-1]]
        if len(columns) == 1:
            is_named_as_text = self._is_named(columns) and not self.chat
            if is_chat(answer) or (columns[0] in _CHATS and not is_named_as_text):
                return _chat(read_chat(answer, where).turns, cells, where)
            return Document(where, cell_text(cells, columns[0], where))
        if is_chat(asked) and not self.pairs_only:
            return _chat(chats.answered(read_chat(asked, where).turns, answer, where), cells, where)
        if is_instructed := self._is_instructed(columns):
            parts = [cell_text(cells, name, where) for name in _INSTRUCTION if name in cells]
            prompt = "\n\n".join(filter(str.strip, parts))
        else:
            prompt = cell_text(cells, columns[0], where)
        if chats.holds_turns(answer) and not self.pairs_only:
            return _chat(chats.answered((Turn("user", prompt),), answer, where), cells, where)
        reply = cell_text(cells, columns[1], where)
        if self.chat or (is_instructed and not self.pairs_only):
            return _chat(chats.exchange(prompt, reply), cells, where)
        return Document(where, reply, prompt)

    def _preference(self, columns: tuple[str, ...], cells: dict[str, Any], where: str) -> Document:
        """`columns` ends with the two replies'. Without one for the prompt, both repeat that."""
        *asking, first, second = columns
        chosen, rejected = (self._text_or_chat((*asking, x), cells, where) for x in (first, second))
        is_alike = (chosen.chat is None) == (rejected.chat is None)
        require(is_alike, f"{where}: {first!r} and {second!r} must both be text, or both be turns.")
        sides = chosen, rejected
        if chosen.chat and rejected.chat:  # the turns that they share are their prompt
            are_equal = map(operator.eq, chosen.chat.turns[:-1], rejected.chat.turns[:-1])
            shared = len(list(itertools.takewhile(bool, are_equal)))
            sides = _with_prompt_of(shared, chosen), _with_prompt_of(shared, rejected)
        text = chosen.text + rejected.text
        return Document(where, text, chosen.prompt or "", chat=chosen.chat, sides=sides)

    def _refuse_unread(self, columns: tuple[str, ...], document: Document) -> None:
        """Those of its other cells that would give a chat or a pair another meaning."""
        where, chat = document.where, document.chat
        for column, cell in document.others.items():
            if (name := column_key(column)) in self.also or not _has_content(cell):
                continue
            if name in _LABELS and str(cell).strip().lower() in _BAD:
                raise UserError(
                    f"{where}: {name!r} is {cell!r}, and training would teach a reply that is "
                    "labelled bad. Rename the column to 'weight', whose 0 or false leaves a row "
                    "out of the loss. If it means something else, give it any other name."
                )
            if isinstance(cell, str) and cell.strip() in (document.prompt or "") + document.text:
                continue  # it is a copy
            if name in _BESIDE_CHAT and not self.pairs_only:
                raise UserError(f"{where}: only a chat can use {name!r}. Set data.chat=True.")
            if name == "prompt" and chat and all(turn.role != "user" for turn in chat.turns):
                cure = f"Set input_column=prompt and target_column={columns[-1]}."
                raise UserError(f"{where}: the chat would lack the column 'prompt'. {cure}")
            if _OF_THE_TEXT.fullmatch(name) and not self._is_named(columns):
                raise UserError(
                    f"{where}: the example would lack the column {name!r}. "
                    "Join it to one that is read. To leave it out, name those to read: "
                    "text_column, or input_column and target_column."
                )

    def _is_named(self, columns: tuple[str, ...]) -> bool:
        return bool(self.input) or columns in ((self.text,), tuple(map(column_key, self.usual)))

    def _is_instructed(self, columns: tuple[str, ...]) -> bool:
        """Named by the user, the same two columns are a plain pair."""
        if columns[0] == "instruction" and columns[-1] in itertools.chain(*_SIDES):
            return True
        return columns in _INSTRUCTED and not self._is_named(columns)


def cell_text(cells: dict[str, Any], column: str, where: str) -> str:
    value = "" if cells[column] is None else cells[column]
    if not isinstance(value, str):
        found = f"{type(value).__name__} ({str(value)[:40]})"
        raise UserError(f"{where}: {column!r} should hold text, not {found}.")
    return checked_text(value, where)


def _has_content(cell: Any) -> bool:
    return cell not in (None, "", "[]", [], {})


def _ready_made(cells: dict[str, Any], where: str) -> Document:
    """Ids. They have a loss where every mask of the row asks for one."""
    lists = {name: cells[name] for name in _IDS if cells.get(name) is not None}
    lists.setdefault("input_ids", [])
    for name, value in lists.items():
        if not isinstance(value, list) or not all(isinstance(x, int) and abs(x) < 2**63 for x in value):
            raise UserError(f"{where}: {name!r} should be a list of whole numbers.")
    length = len(lists.get("labels") or lists["input_ids"])
    masks = {name: cells[name] for name in _LOSS_MASKS if cells.get(name) is not None}
    for name, value in masks.items():
        require(
            isinstance(value, list) and len(value) == length and all(x in (0, 1) for x in value),
            f"{where}: {name!r} should be a list with a 0 or 1 for each of the {length} tokens.",
        )
    ids, labels, mask = (np.array(lists[x], np.int64) if x in lists else None for x in _IDS)
    loss_mask = np.all(list(masks.values()), 0) if masks else None
    return Document(where, "", None, ids, labels, mask, loss_mask)


def _chat(turns: tuple[Turn, ...], cells: dict[str, Any], where: str) -> Document:
    """With what the row's other columns add to the turns."""
    if _has_content(cells.get("history")):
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


def _with_prompt_of(count: int, document: Document) -> Document:
    """With no loss on its first `count` turns."""
    assert document.chat is not None
    turns = document.chat.turns
    prompt = (turn._replace(weight=0) for turn in turns[:count])
    return document._replace(chat=document.chat.with_turns(*prompt, *turns[count:]))


def _refuse_preferences(cells: dict[str, Any], read: tuple[str, ...], where: str) -> None:
    """Unless the columns that are `read` include one of the two replies, or a copy of it."""
    names = sorted(cells.keys() & itertools.chain(*_SIDES))
    replies = [cells[name] for name in names if _has_content(cells[name])]
    if not replies or names[0].startswith("rejected") or any(cells[x] in replies for x in read):
        return
    keys = f"data.text_column={names[0]}"
    if prompt := next((name for name in _PROMPTS if cells.get(name)), None):
        keys = f"data.input_column={prompt} and data.target_column={names[0]}"
    problem = "holds a preference between two replies, which next-token training cannot learn"
    raise UserError(f"{where} {problem}. Use objective.name=dpo. To train on the chosen replies alone, set {keys}.")
