"""The ways to fill rows from a corpus. A step's rows depend only on the seed and the step."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxlm.data.batch import Batch, Batcher, Piece, Row, Shape, collate, first_fit
from jaxlm.data.text.corpus import Corpus
from jaxlm.util.arithmetic import ceil_div

MAX_POSITION = 2**30  # positions in a stream stop counting here, well inside int32


def _random(*seeds: int) -> np.random.RandomState:
    return np.random.RandomState(seeds)  # unlike Generator, it is the same in every NumPy


class Shuffle:
    """A permutation of `range(count)` whose entries are computed one at a time, and never stored.

    Multiplying by an odd number, adding, and a shifted XOR each permute the numbers of so many
    bits. Doing that again until the result is below `count` permutes those (cycle walking).
    """

    def __init__(self, count: int, random: np.random.RandomState) -> None:
        self._count = count
        self._bits = max(count.bit_length(), 8)  # fewer bits would mix badly
        self._keys = random.randint(2**62, size=(4, 2), dtype=np.int64).tolist()

    def __getitem__(self, i: int) -> int:
        i, mask, shift = range(self._count)[i], 2**self._bits - 1, self._bits // 2
        while True:
            for factor, term in self._keys:
                i = (i * (factor | 1) + term) & mask
                i ^= i >> shift
            if i < self._count:
                return i


def _permutation(corpus: Corpus, count: int, *seeds: int) -> Any:
    """Shards may have too many rows to list. Other data keeps the order that stored runs have."""
    random = _random(*seeds)
    return Shuffle(count, random) if corpus.is_of_shards else random.permutation(count)


class Tape:
    """A corpus's examples end to end, in some order."""

    def __init__(self, corpus: Corpus, order: np.ndarray) -> None:
        self._corpus, self._order = corpus, order
        self._ends = np.cumsum(corpus.lengths[order])

    def rows(self, starts: np.ndarray, length: int) -> list[Row]:
        """All are asked for before any is read, so that a disk can fetch them at once."""
        places = self._ends.searchsorted(starts, "right")
        indices = self._order[places]
        offsets = starts - self._ends[places] + self._corpus.lengths[indices]
        for index, offset in zip(indices.tolist(), offsets.tolist()):
            self._corpus.prefetch(index, offset, offset + length)
        return [self.span(start, start + length) for start in starts.tolist()]

    def span(self, start: int, stop: int, carried_from: int | None = None) -> Row:
        """The pieces in a stretch. Positions count from `carried_from`, where the row began."""
        row = []
        i = int(self._ends.searchsorted(start, "right"))
        stop = min(stop, int(self._ends[-1]))
        while start < stop:
            index, end = int(self._order[i]), int(self._ends[i])
            origin = end - int(self._corpus.lengths[index])
            position = 0
            if carried_from is not None:
                position = min(start - max(origin, carried_from), MAX_POSITION)
            row.append(self._corpus.piece(index, start - origin, stop - origin, position))
            start, i = end, i + 1
        return row


class Cuts:
    """A corpus's examples, each cut from its own start into pieces of at most `length`."""

    def __init__(self, corpus: Corpus, length: int) -> None:
        self._corpus, self._length = corpus, length
        self._ends = np.cumsum(ceil_div(corpus.lengths, length))

    def __len__(self) -> int:
        return int(self._ends[-1])

    def __getitem__(self, i: int) -> Piece:
        index = int(np.searchsorted(self._ends, i, "right"))
        start = int(i - (self._ends[index - 1] if index else 0)) * self._length
        self._corpus.prefetch(index, start, start + self._length)
        return self._corpus.piece(index, start, start + self._length)


def _fitted(shape: Shape, corpus: Corpus) -> Shape:
    return shape.shrunk_to(corpus.lengths.max(), corpus.source_lengths.max())


def _packed(cuts: Cuts, order: Any, shape: Shape) -> Iterator[list[int]]:
    """Whole pieces, several to a row. Yields each row as indices into `cuts`."""
    for row in first_fit((cuts[i].size for i in order), shape):
        yield [order[place] for place in row]


@dataclasses.dataclass
class Layout(Batcher):
    """The training batches of one corpus, by step. An epoch's last batch may have empty rows."""

    corpus: Corpus

    def __post_init__(self) -> None:
        corpus, length = self.corpus, self.shape.length
        self._tokens = int(corpus.lengths.sum())
        self._row_count = ceil_div(self._tokens, length)  # in an epoch
        if self.batching == "padded":
            self.shape = _fitted(self.shape, corpus)
            self._cuts = Cuts(corpus, length)
            self._row_count = len(self._cuts)
        elif self.batching == "packed" and corpus.has_pairs:  # once: each epoch shuffles the rows
            self._cuts = Cuts(corpus, length)
            self._plan = list(_packed(self._cuts, self._order(len(self._cuts), 0), self.shape))
            self._row_count = len(self._plan)
        self.steps_per_epoch: int = ceil_div(self._row_count, self.rows_per_step)
        self._tape = functools.lru_cache(1)(self._make_tape)
        self._row_order = functools.lru_cache(1)(lambda i: self._order(self._row_count, i, 1))

    def batch(self, step: int) -> Batch:
        return self._collate(self._rows(*divmod(step, self.steps_per_epoch)))

    def _rows(self, epoch: int, step: int) -> list[Row]:
        length, count = self.shape.length, self.rows_per_step
        if self.batching == "windows":  # each row starts at a random token
            last_start = max(self._tokens - length, 0)
            starts = _random(self.seed, epoch, step, 2).randint(last_start + 1, size=count)
            return self._tape(0).rows(starts, length)
        if self.batching == "streams":  # each row goes on where it stopped in the step before
            share = ceil_div(self._tokens, count)  # of the tape, for each row
            start, stop = step * length, min((step + 1) * length, share)
            origins = range(0, share * count, share)
            return [self._tape(epoch).span(at + start, at + stop, at) for at in origins]
        places = range(self._row_count)[step * count : (step + 1) * count]
        numbers = [int(self._row_order(epoch)[place]) for place in places]
        if self.batching == "padded":
            return [[self._cuts[number]] for number in numbers]
        if self.corpus.has_pairs:
            return [[self._cuts[i] for i in self._plan[number]] for number in numbers]
        return self._tape(epoch).rows(np.array(numbers) * length, length)

    def _make_tape(self, epoch: int) -> Tape:
        return Tape(self.corpus, np.fromiter(self._order(len(self.corpus), epoch), np.int64))

    def _order(self, count: int, epoch: int, purpose: int = 0) -> Any:
        if not self.config.shuffle:
            return range(count)
        return _permutation(self.corpus, count, self.seed, epoch, purpose)


def evaluation_batches(corpus: Corpus, shape: Shape, size: int, *, pack: bool, most: int = 0) -> Iterator[Batch]:
    """Every target once, or a fixed subset of `most` batches."""
    shape = _fitted(shape, corpus)
    cuts = Cuts(corpus, shape.length)
    order = _permutation(corpus, len(cuts), 0) if most else range(len(cuts))
    plan = _packed(cuts, order, shape) if pack else ([i] for i in order)
    rows = ([cuts[i] for i in row] for row in plan)
    batches = iter(lambda: list(itertools.islice(rows, size)), [])
    return (collate(batch, (size,), shape) for batch in itertools.islice(batches, most or None))
