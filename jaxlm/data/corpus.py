"""Examples on disk: tokenised once, in bounded memory, then memory-mapped."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from jaxlm.console import Progress
from jaxlm.data.documents import Document, Documents
from jaxlm.data.encoding import CHUNK, Encoder, Example, Limits, chunks
from jaxlm.data.tokenizer import Tokenizer
from jaxlm.errors import UserError, require
from jaxlm.files import cache_dir, digest, read_json, staged_folder, write_json

CACHE_VERSION = 1  # raise it when the same input would give other files
# Flat arrays. `ends` and `source_ends` give each example's end in them. `labels` is as long as `ids`, or empty.
_COLUMNS = {"ids": np.int32, "labels": np.int32, "source": np.int32, "ends": np.int64, "source_ends": np.int64}


class Corpus:
    """A list of examples. A continuous text is a single one."""

    def __init__(self, folder: Path, name: str) -> None:
        summary = read_json(folder / "summary.json")
        self.name = name
        self.is_continuous: bool = summary["continuous"]
        self.counts: dict[str, int] = summary["counts"]  # what was dropped or cut, by reason
        self.fingerprint: str = summary["fingerprint"]  # of the tokens, wherever they came from
        for column, size in summary["sizes"].items():
            path = folder / column
            require(path.is_file() and path.stat().st_size == size, f"The cache {folder} is damaged. Delete it.")
        self._ids, self._labels, self._source, self._ends, self._source_ends = (
            np.asarray(np.memmap(folder / column, dtype, "r")) if summary["sizes"][column] else np.zeros(0, dtype)
            for column, dtype in _COLUMNS.items()
        )
        self.has_pairs = len(self._labels) > 0
        self.lengths = np.diff(self._ends, prepend=0) - 1  # each example's (input, target) positions
        self.source_lengths = np.diff(self._source_ends, prepend=0)

    @classmethod
    def of(cls, documents: Documents, tokenizer: Tokenizer, limits: Limits) -> "Corpus":
        """The documents' examples, from the cache if they are there."""
        require(
            documents.vocabulary in (None, tokenizer.vocabulary_fingerprint),
            f"{documents.name} was prepared with another tokenizer. Prepare it again, or use the raw text.",
        )
        key = digest(CACHE_VERSION, documents.signature, tokenizer.fingerprint, dataclasses.astuple(limits))
        folder = cache_dir("tokens") / key
        if not folder.exists():
            with staged_folder(folder) as staged:
                _write(staged, documents, Encoder(tokenizer, limits))
        return cls(folder, documents.name)

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, i: int) -> Example:
        span = slice(self._ends[i] - self.lengths[i] - 1, self._ends[i])
        source = self._source[self._source_ends[i] - self.source_lengths[i] : self._source_ends[i]]
        return Example(self._ids[span], self._labels[span] if self.has_pairs else None, source if len(source) else None)

    def describe(self) -> str:
        tokens = f"{len(self._ids) + len(self._source):,} tokens"
        if self.is_continuous:
            return tokens
        return f"{len(self):,} documents, {tokens}" + (f" ({_describe_counts(self.counts)})" if self.counts else "")


def _describe_counts(counts: dict[str, int]) -> str:
    cuts = {"cut": "cut to the length limit", "source cut": "with the source cut to the length limit"}
    return "; ".join(f"{count:,} {cuts.get(reason, f'dropped: {reason}')}" for reason, count in counts.items())


def _write(folder: Path, documents: Documents, encoder: Encoder) -> None:
    continuous, checksum, written = documents.is_continuous(), hashlib.sha256(), dict.fromkeys(_COLUMNS, 0)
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
            if example.labels is not None and not written["labels"]:  # the first pair: plain text so far
                files["ids"].seek(0)
                while block := files["ids"].read(CHUNK):
                    append("labels", np.frombuffer(block, np.int32))
            append("ids", example.ids)
            if example.labels is not None or written["labels"]:
                append("labels", example.ids if example.labels is None else example.labels)
            if example.source is not None:
                append("source", example.source)
            if not continuous:
                end_example()
            progress.advance(len(example.ids))
        if continuous and written["ids"] > 1:
            end_example()

    counts = {reason: int(count) for reason, count in encoder.counts.items() if count}
    if not written["ends"]:
        if set(counts) - {"empty"}:
            raise UserError(
                f"{documents.name} has no usable row ({_describe_counts(counts)}). See seq_len and min_tokens."
            )
        raise UserError(f"{documents.name} is {'too short: it has one token' if written['ids'] else 'empty'}.")
    sizes = {column: (folder / column).stat().st_size for column in _COLUMNS}
    summary = {"continuous": continuous, "counts": counts, "fingerprint": checksum.hexdigest()[:20], "sizes": sizes}
    write_json(folder / "summary.json", summary)


def _examples(documents: Documents, encoder: Encoder) -> Iterator[Example]:
    """The examples or, of a continuous text, its consecutive parts."""
    if not documents.is_continuous():
        for group in _groups(documents.read()):
            yield from filter(None, encoder(group))
        return
    parts = (Document(documents.name, chunk) for chunk in chunks(block.text for block in documents.read()))
    for group in _groups(parts):
        yield from map(Example, encoder.encode_texts([part.text for part in group], [documents.name] * len(group)))


def _groups(documents: Iterable[Document]) -> Iterator[list[Document]]:
    """Enough text at a time for the tokenizer to use every core."""
    group, size = [], 0
    for document in documents:
        group.append(document)
        size += len(document.text) + len(document.prompt or "")
        if size >= 8 * CHUNK or len(group) >= 1024:
            yield group
            group, size = [], 0
    if group:
        yield group
