"""The ways to fill rows from a corpus. A step's rows depend only on the seed and the step."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxlm.data.batch import Batch, Piece, Row, Shape, collate, first_fit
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


@dataclasses.dataclass
class Layout:
    """The training batches of one corpus, by step. An epoch's last batch may have empty rows."""

    corpus: Corpus
    shape: Shape
    leading: tuple[int, int]  # (micro-batches, rows in each)
    seed: int
    shuffle: bool
    buckets: int

    def __post_init__(self) -> None:
        self.rows_per_step = self.leading[0] * self.leading[1]
        self.total = int(self.corpus.lengths.sum())
        self._tape = functools.lru_cache(1)(self._make_tape)
        self._row_order = functools.lru_cache(1)(lambda i: self._order(self.rows_per_epoch, i, 1))

    @property
    def rows_per_epoch(self) -> int:
        return ceil_div(self.total, self.shape.length)

    @property
    def steps_per_epoch(self) -> int:
        return ceil_div(self.rows_per_epoch, self.rows_per_step)

    @property
    def shapes(self) -> list[Shape]:
        """Those that its batches may have, the largest first."""
        return [self.shape]

    def batch(self, step: int) -> Batch:
        return collate(self.rows(*divmod(step, self.steps_per_epoch)), self.leading, self.shape)

    def rows(self, epoch: int, step: int) -> list[Row]:
        raise NotImplementedError

    def _numbers(self, epoch: int, step: int) -> list[int]:
        """Which of the epoch's rows the step takes."""
        places = range(self.rows_per_epoch)[step * self.rows_per_step :][: self.rows_per_step]
        order = self._row_order(epoch)
        return [int(order[place]) for place in places]

    def _make_tape(self, epoch: int) -> Tape:
        return Tape(self.corpus, np.fromiter(self._order(len(self.corpus), epoch), np.int64))

    def _order(self, count: int, epoch: int, purpose: int = 0) -> Any:
        if not self.shuffle:
            return range(count)
        return _permutation(self.corpus, count, self.seed, epoch, purpose)


class Windows(Layout):
    """Each row starts at a random token. An epoch is as many tokens as the corpus has."""

    def rows(self, epoch: int, step: int) -> list[Row]:
        length = self.shape.length
        last_start = max(self.total - length, 0)
        starts = _random(self.seed, epoch, step, 2).randint(last_start + 1, size=self.rows_per_step)
        return self._tape(0).rows(starts, length)


class Packed(Layout):
    """Documents end to end, cut into full rows."""

    def rows(self, epoch: int, step: int) -> list[Row]:
        length = self.shape.length
        return self._tape(epoch).rows(np.array(self._numbers(epoch, step)) * length, length)


class Streams(Layout):
    """As Packed, but a row goes on where it stopped in the step before, so state can be carried."""

    def rows(self, epoch: int, step: int) -> list[Row]:
        share = ceil_div(self.total, self.rows_per_step)  # of the tape, for each row
        start = step * self.shape.length
        stop = min(start + self.shape.length, share)
        origins = range(0, share * self.rows_per_step, share)
        return [self._tape(epoch).span(at + start, at + stop, at) for at in origins]


class Padded(Layout):
    """One example a row, in the shortest bucket that holds the batch."""

    @functools.cached_property
    def _cuts(self) -> Cuts:
        return Cuts(self.corpus, self.shape.length)

    @property
    def rows_per_epoch(self) -> int:
        return len(self._cuts)

    def rows(self, epoch: int, step: int) -> list[Row]:
        return [[self._cuts[i]] for i in self._numbers(epoch, step)]

    def batch(self, step: int) -> Batch:
        rows = self.rows(*divmod(step, self.steps_per_epoch))
        return collate(rows, self.leading, self._longest.bucket(rows, self.buckets))

    @property
    def shapes(self) -> list[Shape]:
        return self._longest.halvings(self.buckets)

    @functools.cached_property
    def _longest(self) -> Shape:
        return _fitted(self.shape, self.corpus)


class PackedPairs(Layout):
    """Whole examples, several to a row. They are packed once, and each epoch shuffles rows."""

    @functools.cached_property
    def _plan(self) -> tuple[Cuts, Any, list[list[int]]]:
        cuts = Cuts(self.corpus, self.shape.length)
        order = self._order(len(cuts), 0)
        return cuts, order, list(first_fit((cuts[i].size for i in order), self.shape))

    @property
    def rows_per_epoch(self) -> int:
        return len(self._plan[2])

    def rows(self, epoch: int, step: int) -> list[Row]:
        cuts, order, rows = self._plan
        return [[cuts[order[j]] for j in rows[i]] for i in self._numbers(epoch, step)]


def evaluation_batches(corpus: Corpus, shape: Shape, size: int, *, pack: bool, most: int = 0) -> Iterator[Batch]:
    """Every target once, or a fixed subset of `most` batches."""
    cuts = Cuts(corpus, shape.length)
    shape = _fitted(shape, corpus)
    order = _permutation(corpus, len(cuts), 0) if most else range(len(cuts))
    sizes = (cuts[i].size for i in order)
    plan = first_fit(sizes, shape) if pack else ([i] for i in range(len(cuts)))
    rows = ([cuts[order[i]] for i in row] for row in plan)
    batches = iter(lambda: list(itertools.islice(rows, size)), [])
    return (collate(batch, (size,), shape) for batch in itertools.islice(batches, most or None))
