"""The one batch shape, and how pieces of examples are laid into it."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxlm.data.options import END, IGNORED, DataConfig
from jaxlm.data.text.encoding import Example
from jaxlm.util.arithmetic import round_up

OPEN_ROWS = 32  # rows that whole pieces may still go into


class Batch(NamedTuple):
    """Arrays of [rows, time], or [micro-batches, rows, time] in training."""

    inputs: Any
    targets: Any
    weights: Any  # 1.0 where a target counts
    segments: Any  # 1, 2, ... for a row's documents; 0 for padding, which no token id marks
    positions: Any
    source: Any = None  # an encoder-decoder's (ids, segments, positions), each [rows, source time]


class Piece(NamedTuple):
    """An example, or a part of one, that lies in a single row."""

    inputs: np.ndarray
    targets: np.ndarray  # IGNORED where there is no loss
    source: np.ndarray | None = None
    first_position: int = 0  # above 0 only where carried state holds the earlier tokens

    @classmethod
    def of(cls, example: Example, start: int = 0, stop: int | None = None, first_position: int = 0) -> "Piece":
        inputs, targets = example.ids[:-1], example.targets
        return cls(inputs[start:stop], targets[start:stop], example.source, first_position)

    @property
    def size(self) -> tuple[int, int]:
        return len(self.inputs), 0 if self.source is None else len(self.source)

    @property
    def next_position(self) -> int:
        """That of the token that follows it."""
        (ends,) = np.nonzero(self.targets == END)
        return len(self.inputs) + (-1 - int(ends[-1]) if len(ends) else self.first_position)

    @property
    def segments(self) -> list["Piece"]:
        """The parts that must not see each other: a preference's sides, or a shard's documents."""
        parts, start, position = [], 0, self.first_position
        for mark in (self.targets < IGNORED).nonzero()[0].tolist():
            stop = mark + 1 if self.targets[mark] == END else mark  # REJECTED takes no slot
            parts.append(Piece(self.inputs[start:stop], self.targets[start:stop], None, position))
            start, position = mark + 1, 0
        if start < len(self.inputs):
            parts.append(Piece(self.inputs[start:], self.targets[start:], self.source, position))
        return parts


Row = list[Piece]


@dataclasses.dataclass(frozen=True)
class Shape:
    """The tokens that a row has room for."""

    length: int
    source_length: int = 0

    def holds(self, row: Row) -> bool:
        length = sum(piece.size[0] for piece in row)
        source_length = sum(piece.size[1] for piece in row)
        return length <= self.length and source_length <= self.source_length

    def shrunk_to(self, length: int, source_length: int) -> "Shape":
        """No longer than the given lengths need, in multiples of 8."""
        length = min(self.length, round_up(int(length), 8))
        return Shape(length, min(self.source_length, round_up(int(source_length), 8)))


@dataclasses.dataclass
class Batcher:
    """What the training batches of one corpus and those of a mixture have in common."""

    batching: str  # data.batching, but never "auto"
    shape: Shape
    leading: tuple[int, int]  # (micro-batches, rows in each)
    seed: int
    config: DataConfig

    @property
    def rows_per_step(self) -> int:
        return self.leading[0] * self.leading[1]

    @property
    def shapes(self) -> list[Shape]:
        """Those that its batches may have, each half the last."""
        shape, count = self.shape, self.config.length_buckets if self.batching == "padded" else 1
        return [shape.shrunk_to(shape.length >> i, shape.source_length >> i) for i in range(count)]

    def _collate(self, rows: Sequence[Row]) -> Batch:
        """In the smallest shape that holds the rows."""
        fitting = (shape for shape in reversed(self.shapes[1:]) if all(map(shape.holds, rows)))
        return collate(rows, self.leading, next(fitting, self.shape))


def collate(rows: Sequence[Row], leading: tuple[int, ...], shape: Shape) -> Batch:
    """A batch of [*leading, time], with empty rows after the given ones."""
    count = int(np.prod(leading))
    decoder = np.zeros((4, count, shape.length), np.int32)  # ids, segments, positions, labels
    source = np.zeros((3, count, shape.source_length), np.int32)  # the first three of those
    decoder[3] = IGNORED
    steps = np.arange(max(shape.length, shape.source_length), dtype=np.int32)
    for i, row in enumerate(rows):
        at = source_at = 0
        pieces = [part for whole in row for part in whole.segments]
        for segment, piece in enumerate(pieces, 1):
            length, source_length = piece.size
            slots = decoder[:, i, at : at + length]
            slots[0], slots[1], slots[3] = piece.inputs, segment, piece.targets
            np.add(steps[:length], piece.first_position, out=slots[2])
            if piece.source is not None:
                slots = source[:, i, source_at : source_at + source_length]
                slots[0], slots[1], slots[2] = piece.source, segment, steps[:source_length]
            at, source_at = at + length, source_at + source_length
    inputs, segments, positions, labels = decoder.reshape(4, *leading, -1)
    sources = tuple(source.reshape(3, *leading, -1)) if shape.source_length else None
    weights = (labels >= 0).astype(np.float32)
    return Batch(inputs, np.maximum(labels, 0), weights, segments, positions, sources)


def first_fit(sizes: Iterable[tuple[int, int]], shape: Shape) -> Iterator[list[int]]:
    """Packs whole pieces into rows. Yields each row as indices into `sizes`."""
    rows: list[tuple[list[int], list[int]]] = []  # (indices, [room, source room])
    for i, (length, source_length) in enumerate(sizes):
        for indices, room in rows:  # noqa: B007
            if room[0] >= length and room[1] >= source_length:
                break
        else:
            indices, room = [], [shape.length, shape.source_length]
            rows.append((indices, room))
        indices.append(i)
        room[0] -= length
        room[1] -= source_length
        if len(rows) > OPEN_ROWS:
            yield rows.pop(0)[0]
    yield from (indices for indices, _ in rows)
