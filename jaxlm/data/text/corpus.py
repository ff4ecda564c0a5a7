"""Examples on disk: tokenised once, in bounded memory, then memory-mapped."""

import contextlib
import dataclasses
import hashlib
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from jaxlm.data.read.documents import Document, Documents
from jaxlm.data.read.readers import LONG
from jaxlm.data.read.tasks import Generated
from jaxlm.data.text.encoding import CHUNK, CHUNKS_AT_ONCE, Encoder, Example, Limits
from jaxlm.data.text.tokenizer import Tokenizer, number_tokenizer
from jaxlm.errors import UserError, require
from jaxlm.util.cache import cached
from jaxlm.util.console import Progress
from jaxlm.util.files import digest, read_json, write_json

CACHE_VERSION = 3  # raise it when the same input would give other files
# Flat arrays, and where each example ends in them. `labels` is as long as `ids`, or empty.
_COLUMNS = {"ids": np.int32, "labels": np.int32, "source": np.int32, "ends": np.int64, "source_ends": np.int64}
_FATES = {
    "empty turn": "with an empty turn",
    "cut": "cut to the length limit",
    "source cut": "with the source cut to the length limit",
    "split": "split by reply, as the template rewrites earlier turns",
}


class Corpus:
    """A list of examples. A continuous text is a single one."""

    is_generated = False

    def __init__(self, folder: Path, name: str) -> None:
        summary = read_json(folder / "summary.json")
        self.name = name
        self.is_continuous: bool = summary["continuous"]
        self.counts: dict[str, int] = summary["counts"]  # what was dropped or cut, by reason
        self.fingerprint: str = summary["fingerprint"]  # of the tokens, wherever they came from
        self.has_chats: bool = summary["chats"]
        self.unseen_characters: int = summary["unseen_characters"]
        self._ids, self._labels, self._source, self._ends, self._source_ends = (
            np.asarray(np.memmap(folder / column, dtype, "r")) if summary["sizes"][column] else np.zeros(0, dtype)
            for column, dtype in _COLUMNS.items()
        )
        self.has_pairs = len(self._labels) > 0
        self.lengths = np.diff(self._ends, prepend=0) - 1  # n ids give n - 1 targets
        self.source_lengths = np.diff(self._source_ends, prepend=0)

    @classmethod
    def of(cls, documents: Documents, tokenizer: Tokenizer, limits: Limits) -> "Corpus":
        """The documents' examples, from the cache if they are there."""
        if documents.generated is not None:
            return GeneratedCorpus(documents.generated, documents.name, tokenizer, limits)
        require(
            documents.vocabulary in (None, tokenizer.vocabulary_fingerprint),
            f"{documents.name} was prepared with another tokenizer. Prepare it again, or use the raw text.",
        )
        key = digest(CACHE_VERSION, documents.signature, tokenizer.fingerprint, dataclasses.astuple(limits))
        folder = cached("tokens", key, lambda staged: _write(staged, documents, Encoder(tokenizer, limits)))
        return cls(folder, documents.name)

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, i: int) -> Example:
        span = slice(self._ends[i] - self.lengths[i] - 1, self._ends[i])
        source = self._source[self._source_ends[i] - self.source_lengths[i] : self._source_ends[i]]
        labels = self._labels[span] if self.has_pairs else None
        return Example(self._ids[span], labels, source if len(source) else None)

    def describe(self) -> str:
        tokens = f"{len(self._ids) + len(self._source):,} tokens"
        if self.is_continuous:
            return tokens
        changes = f" ({describe_counts(self.counts)})" if self.counts else ""
        return f"{len(self):,} documents, {tokens}{changes}"


class GeneratedCorpus(Corpus):
    """A task's rows, each made when it is asked for."""

    is_generated = True

    def __init__(self, rows: Generated, name: str, tokenizer: Tokenizer, limits: Limits) -> None:
        task = rows.task
        problem = f"{name} is a task for decoders, and this model is an encoder-decoder."
        require(not limits.source_length, problem)
        require(
            tokenizer.vocabulary_fingerprint == number_tokenizer(task.vocab).vocabulary_fingerprint,
            f"{name} is written in {task.vocab} number tokens, and the model has another "
            f"vocabulary, of {tokenizer.size:,}. A task needs a model that is made for tasks of "
            "the same `vocab`.",
        )
        problem = f"{name} has rows of {task.row_length} tokens, and seq_len is {limits.length}."
        require(task.row_length <= limits.length, f"{problem} Raise that.")
        self.name = name
        self._rows = rows
        self.is_continuous = self.has_chats = False
        self.has_pairs = True
        self.counts = {}
        self.unseen_characters = 0
        self.fingerprint = digest(rows.identity)
        self.lengths = np.broadcast_to(rows.task.row_length, rows.count)
        self.source_lengths = np.broadcast_to(0, rows.count)

    def __len__(self) -> int:
        return self._rows.count

    def __getitem__(self, i: int) -> Example:
        return Example(*self._rows.row(range(len(self))[i]))

    def describe(self) -> str:
        return f"{len(self):,} generated rows of {self.lengths[0]} tokens"


def describe_counts(counts: dict[str, int]) -> str:
    return "; ".join(f"{n:,} {_FATES.get(why, f'dropped: {why}')}" for why, n in counts.items())


def _write(folder: Path, documents: Documents, encoder: Encoder) -> None:
    continuous = documents.is_continuous()
    checksum = hashlib.sha256()
    written = dict.fromkeys(_COLUMNS, 0)
    with contextlib.ExitStack() as stack:
        files = {column: stack.enter_context((folder / column).open("w+b")) for column in _COLUMNS}
        progress = stack.enter_context(Progress(f"Tokenising {documents.name}", None, "tokens"))

        def append(column: str, values: np.ndarray | list[int]) -> None:
            content = np.asarray(values, _COLUMNS[column]).tobytes()
            files[column].write(content)
            checksum.update(content)
            written[column] += len(values)

        def end_example() -> None:
            append("ends", [written["ids"]])
            append("source_ends", [written["source"]])

        for example in _examples(documents, encoder):
            if example is None:
                end_example()
                continue
            if example.labels is not None and not written["labels"]:  # the first pair
                files["ids"].seek(0)
                while block := files["ids"].read(CHUNK):
                    append("labels", np.frombuffer(block, np.int32))
            append("ids", example.ids)
            if example.labels is not None or written["labels"]:
                append("labels", example.ids if example.labels is None else example.labels)
            if example.source is not None:
                append("source", example.source)
            progress.advance(len(example.ids))
        if continuous and written["ids"] > 1:
            end_example()

    counts = {reason: int(count) for reason, count in encoder.counts.items() if count}
    if not written["ends"]:
        if set(counts) - {"empty"}:
            problem = f"{documents.name} has no usable row ({describe_counts(counts)})"
            raise UserError(f"{problem}. See seq_len and min_tokens.")
        require(written["ids"], f"{documents.name} is empty.")
        raise UserError(f"{documents.name} is too short: it has one token.")
    summary = {
        "continuous": continuous,
        "counts": counts,
        "fingerprint": checksum.hexdigest()[:20],
        "sizes": written,
        "unseen_characters": encoder.unseen.total(),
        "chats": encoder.has_chats,
    }
    write_json(folder / "summary.json", summary)
    encoder.report_lost_characters(documents.name)


def _examples(documents: Documents, encoder: Encoder) -> Iterator[Example | None]:
    """Examples, the long ones in parts. None marks the end of each document."""
    if documents.is_continuous():
        blocks = (block.text for block in documents.read())
        yield from map(Example, encoder.continuous(blocks, documents.name))
        return
    for group in _groups(documents.read()):
        if _is_long(group[0]):
            yield from map(Example, encoder.long_document(group[0]))
            yield None
            continue
        for example in itertools.chain.from_iterable(encoder.examples(group)):
            yield example
            yield None


def _is_long(document: Document) -> bool:
    is_plain = document.prompt is None and document.chat is None
    return is_plain and (document.opening is not None or len(document.text) > LONG)


def _groups(documents: Iterable[Document]) -> Iterator[list[Document]]:
    """Enough text at a time for the tokenizer to use every core. A long document stands alone."""
    group: list[Document] = []
    size = 0
    for document in documents:
        if group and (size >= CHUNKS_AT_ONCE * CHUNK or len(group) >= 1024 or _is_long(document)):
            yield group
            group, size = [], 0
        group.append(document)
        size += LONG if _is_long(document) else document.size
    if group:
        yield group
