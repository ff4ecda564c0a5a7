"""Examples on disk: tokenised once, in bounded memory, then memory-mapped."""

import contextlib
import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np

from jaxlm.data.batch import Piece
from jaxlm.data.options import END
from jaxlm.data.read.columns import Document
from jaxlm.data.read.documents import Documents
from jaxlm.data.read.readers import LONG
from jaxlm.data.read.shards import Shard
from jaxlm.data.read.tasks import Generated
from jaxlm.data.text.encoding import CHUNK, CHUNKS_AT_ONCE, Encoder, Example, Limits, check_ids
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
_SCANNED = 2**21  # tokens of shards that are looked at in one go
_LOOK_BACK = 2**14  # tokens before a row in which the start of its document is sought
T = TypeVar("T")


class Corpus:
    """A list of examples. A continuous text is a single one."""

    is_continuous = is_generated = is_of_shards = has_pairs = has_chats = False
    unseen_characters = 0
    may_hold_ends = False  # whether an example may be several documents, each up to an EOS

    def __init__(self, folder: Path, name: str) -> None:
        summary = read_json(folder / "summary.json")
        self.name = name
        self.is_continuous = summary["continuous"]
        self.counts: dict[str, int] = summary["counts"]  # what was dropped or cut, by reason
        self.fingerprint: str = summary["fingerprint"]  # of the tokens, wherever they came from
        self.has_chats = summary["chats"]
        self.unseen_characters = summary["unseen_characters"]
        self._ids, self._labels, self._source, self._ends, self._source_ends = (
            np.asarray(np.memmap(folder / column, dtype, "r")) if summary["sizes"][column] else np.zeros(0, dtype)
            for column, dtype in _COLUMNS.items()
        )
        self.has_pairs = len(self._labels) > 0
        self.lengths = np.diff(self._ends, prepend=0) - 1  # n ids give n - 1 targets
        self.source_lengths = np.diff(self._source_ends, prepend=0)

    @classmethod
    def of(cls, documents: Documents, tokenizer: Tokenizer, limits: Limits, *, by_document: bool = True) -> "Corpus":
        """The documents' examples, from the cache if they are there. Only shards read the flag."""
        if documents.generated is not None:
            return GeneratedCorpus(documents.generated, documents.name, tokenizer, limits)
        if documents.shards is not None:
            return ShardCorpus(documents, tokenizer, limits, by_document=by_document)
        require(
            documents.vocabulary in (None, tokenizer.vocabulary_fingerprint),
            f"{documents.name} was prepared with another tokenizer. Prepare it again, or use the raw text.",
        )
        key = digest(CACHE_VERSION, documents.signature, tokenizer.fingerprint, dataclasses.astuple(limits))
        folder = cached("tokens", key, lambda staged: _write(staged, documents, Encoder(tokenizer, limits)))
        return cls(folder, documents.name)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, i: int) -> Example:
        span = slice(self._ends[i] - self.lengths[i] - 1, self._ends[i])
        source = self._source[self._source_ends[i] - self.source_lengths[i] : self._source_ends[i]]
        labels = self._labels[span] if self.has_pairs else None
        return Example(self._ids[span], labels, source if len(source) else None)

    def piece(self, i: int, start: int, stop: int, first_position: int = 0) -> Piece:
        return Piece.of(self[i], start, stop, first_position)

    def prefetch(self, i: int, start: int, stop: int) -> None:
        """A hint that this piece is needed soon."""

    def describe(self) -> str:
        tokens = f"{len(self._ids) + len(self._source):,} tokens"
        if self.is_continuous:
            return tokens
        changes = f" ({describe_counts(self.counts)})" if self.counts else ""
        return f"{len(self):,} documents, {tokens}{changes}"


class GeneratedCorpus(Corpus):
    """A task's rows, each made when it is asked for."""

    is_generated = has_pairs = True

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
        self.fingerprint = digest(rows.identity)
        self.lengths = np.broadcast_to(task.row_length, rows.count)
        self.source_lengths = np.broadcast_to(0, rows.count)

    def __getitem__(self, i: int) -> Example:
        return Example(*self._rows.row(range(len(self))[i]))

    def describe(self) -> str:
        return f"{len(self):,} generated rows of {self.lengths[0]} tokens"


class ShardCorpus(Corpus):
    """Ids that stay in their files, and are checked as they are read.

    For training, each file is one example, and a row's documents are found as the row is cut.
    For scoring, `by_document` reads the ids first, and makes each document an example.
    """

    is_of_shards = True

    def __init__(self, documents: Documents, tokenizer: Tokenizer, limits: Limits, *, by_document: bool) -> None:
        shards, self.name = documents.shards, documents.name
        assert shards is not None
        self._vocab_size, self._eos = limits.vocab_size, tokenizer.eos_id
        self._files = shards.open(tokenizer.size)
        self.has_raw_files = any(not file.offset for file in self._files)
        self._total = sum(file.count for file in self._files)
        chosen = shards.chosen(self._total)
        spans = list(self._overlaps(chosen))
        # This finds a wrong dtype or tokenizer at once, and shows whether there are documents.
        size = max(_SCANNED // len(self._files), 256)
        has_eos = [self._after_eos(n, start, min(start + size, stop)).size for n, start, stop in spans]
        self.may_hold_ends = self._eos is not None and not by_document

        found = (x for span in spans for x in self._documents(*span)) if by_document else spans
        with_targets = ((n, start, stop) for n, start, stop in found if stop - start > 1)
        capped = itertools.islice(with_targets, shards.max_documents or None)
        self._spans = np.fromiter(capped, (np.int64, 3))  # [examples, (file, start, stop)]
        self.lengths = self._spans[:, 2] - self._spans[:, 1] - 1
        self.source_lengths = np.broadcast_to(0, len(self))
        require(len(self), f"{self.name} is too short: it has no two tokens in one document.")
        self.is_continuous = len(spans) == len(self) == 1 and not any(has_eos)
        self._by_document = by_document
        dtypes = sorted({file.dtype.name for file in self._files})
        used = [chosen.start, chosen.stop, shards.max_documents]
        self.fingerprint = digest(documents.source_hash(), dtypes, used, self._eos)

    def __getitem__(self, i: int) -> Example:
        number, start, stop = self._spans[i].tolist()
        return Example(self._read(self._files[number], start, stop))

    def piece(self, i: int, start: int, stop: int, first_position: int = 0) -> Piece:
        number, origin, end = self._spans[i].tolist()
        start, stop = origin + start, min(origin + stop + 1, end)
        ids = self._read(self._files[number], start, stop)
        inputs, targets = ids[:-1], ids[1:]
        if self.may_hold_ends:
            targets = np.where(inputs == self._eos, END, targets)
            if first_position:  # state is carried into the row, but not from another document
                ends = self._after_eos(number, start - min(first_position, _LOOK_BACK), start)
                first_position = start - int(ends[-1]) if ends.size else first_position
        return Piece(inputs, targets, None, first_position)

    def prefetch(self, i: int, start: int, stop: int) -> None:
        number, origin, _ = self._spans[i].tolist()
        self._files[number].prefetch(origin + start, origin + stop + 1)

    def describe(self) -> str:
        used = int(self.lengths.sum()) + len(self)
        documents = f"{len(self):,} documents, " if self._by_document and len(self) > 1 else ""
        share = f"{used:,} tokens" if used == self._total else f"{used:,} tokens of the {self._total:,}"
        files = f"{len(self._files):,} shards" if len(self._files) > 1 else "a shard"
        return f"{documents}{share} in {files}"

    def _overlaps(self, chosen: range) -> Iterator[tuple[int, int, int]]:
        """(file, start, stop) for a range of the tokens of all the files, end to end."""
        origin = 0
        for number, file in enumerate(self._files):
            start, stop = max(chosen.start - origin, 0), min(chosen.stop - origin, file.count)
            if start < stop:
                yield number, start, stop
            origin += file.count

    def _documents(self, number: int, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        for at in range(start, stop, _SCANNED):
            for end in self._after_eos(number, at, min(at + _SCANNED, stop)).tolist():
                yield number, start, end
                start = end
        yield number, start, stop

    def _after_eos(self, number: int, start: int, stop: int) -> np.ndarray:
        """The places in a file that follow an EOS."""
        self._files[number].prefetch(start, stop)
        ids = self._read(self._files[number], start, stop)
        return start + 1 + np.flatnonzero(ids == self._eos if self._eos is not None else [])

    def _read(self, file: Shard, start: int, stop: int) -> np.ndarray:
        """int32 [stop - start]. It is a copy, so it keeps no file open."""
        ids = file.ids()[start:stop]
        if ids.max() >= self._vocab_size or (file.dtype.kind == "i" and ids.min() < 0):
            place = start + int(np.argmax((ids < 0) | (ids >= self._vocab_size)))
            read_as = "" if file.offset else f", read with data.token_dtype={file.dtype}"
            check_ids(ids, self._vocab_size, f"{file.path}, index {place:,}{read_as}")
        return ids.astype(np.int32)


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

        def append_part(example: Example) -> None:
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

        for parts in _examples(documents, encoder):
            for part in parts:
                append_part(part)
            if not continuous or written["ids"] > 1:
                append("ends", [written["ids"]])
                append("source_ends", [written["source"]])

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


def _examples(documents: Documents, encoder: Encoder) -> Iterator[Iterable[Example]]:
    """Each example as its parts. Only a long one has several."""
    if documents.is_continuous():
        texts = (block.text for block in documents.read())
        yield map(Example, encoder.continuous(texts, documents.name))
        return
    for is_long, run in itertools.groupby(documents.read(), _is_long):
        if is_long:
            yield from (map(Example, encoder.long_document(document)) for document in run)
            continue
        for block in in_blocks(run, 1024, CHUNKS_AT_ONCE * CHUNK, lambda x: x.size):
            yield from ([example] for found in encoder.examples(block) for example in found)


def _is_long(document: Document) -> bool:
    is_plain = document.prompt is None and document.chat is None
    return is_plain and (document.opening is not None or len(document.text) > LONG)


def in_blocks(items: Iterable[T], most: int, characters: int, size: Callable[[T], int]) -> Iterator[list[T]]:
    """Enough for the tokenizer to use every core: `most` items, or that many `characters`."""
    block: list[T] = []
    room = characters
    try:
        for item in items:
            block.append(item)
            room -= size(item)
            if len(block) == most or room <= 0:
                yield block
                block, room = [], characters
    except Exception:
        yield block  # a run that ends before a stream's bad row must not fail
        raise
    yield block
