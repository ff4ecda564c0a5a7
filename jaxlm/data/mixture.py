"""Batches drawn from several sources, by weight, one document at a time.

grain gives two orders, each a pure function of an index: the shuffle, and the sources' turns.
It takes a while to import, so a run without a mixture never does.
"""

import contextlib
import dataclasses
import itertools
import threading
from collections.abc import Generator, Sequence
from typing import Any

import numpy as np

from jaxlm.data.batch import Batch, Piece, Row, Shape, collate
from jaxlm.data.options import IGNORED
from jaxlm.data.packing import MAX_POSITION, Cuts
from jaxlm.data.prefetch import Prefetcher
from jaxlm.data.read.streams import Position
from jaxlm.data.text.corpus import Corpus
from jaxlm.data.text.streamed import Stream
from jaxlm.util.arithmetic import round_up

# In tokens. What is left of a piece is part of every batch's state, so it must stay small.
LONGEST_PIECE = 2**15

State = dict[str, Any]  # docs/data.md has its form


@dataclasses.dataclass(frozen=True)
class Mixture:
    sources: Sequence[Corpus | Stream]
    weights: Sequence[float]
    shape: Shape
    leading: tuple[int, int]  # (micro-batches, rows in each)
    seed: int
    shuffle: bool
    batching: str  # "packed", "streams" or "padded"
    buckets: int

    steps_per_epoch = None  # each source repeats at its own pace

    @property
    def shapes(self) -> list[Shape]:
        """Those that its batches may have, the largest first."""
        return self.shape.halvings(self.buckets)

    @property
    def start(self) -> State:
        return {
            "drawn": [0] * len(self.sources),
            "streams": [None] * len(self.sources),
            "rests": [None] * (self.leading[0] * self.leading[1]),
            "longest_piece": LONGEST_PIECE,
        }

    def batches(
        self,
        state: State,
        closing: threading.Event,
    ) -> Generator[tuple[Batch, State], None, None]:
        """Endless batches from `state` on, each with the state that follows it."""
        with contextlib.closing(_Drawing(self, state, closing)) as drawing:
            while True:
                rows = [drawing.row(lane) for lane in range(len(state["rests"]))]
                shape = self.shape.bucket(rows, self.buckets)
                yield collate(rows, self.leading, shape), drawing.state()


class _Drawing:
    """Fills rows from a mixture's documents."""

    def __init__(self, mixture: Mixture, state: State, closing: threading.Event) -> None:
        import grain

        self._mixture = mixture
        self._drawn = list(state["drawn"])
        self._longest_piece = state["longest_piece"]
        # What is left of each row's last document. So a long one spreads over several steps.
        self._rests = [rest and _piece_from_json(rest) for rest in state["rests"]]
        numbers = [grain.MapDataset.source([i]).repeat() for i in range(len(mixture.sources))]
        self._turns = grain.MapDataset.mix(numbers, mixture.weights)
        self._pieces: list[Any] = []  # by source, then by the number of the draw
        self._streams: dict[int, _ShuffledStream] = {}
        for i, source in enumerate(mixture.sources):
            seed = mixture.seed + i if mixture.shuffle else None
            if isinstance(source, Stream):
                self._streams[i] = _ShuffledStream(source, seed, state["streams"][i], closing)
                self._pieces.append(self._streams[i])
            else:
                self._pieces.append(_shuffled(self._cut(source), seed).repeat())

    def row(self, lane: int) -> Row:
        shape, batching = self._mixture.shape, self._mixture.batching
        carries_state = batching == "streams"
        row: Row = []
        room = shape.length
        while room and not (row and batching == "padded"):
            piece = self._rests[lane] or self._draw()
            is_pair = piece.source is not None or (piece.targets == IGNORED).any()
            if is_pair and row and not carries_state and not shape.holds([*row, piece]):
                self._rests[lane] = piece  # a pair is not split
                break
            row.append(piece._replace(inputs=piece.inputs[:room], targets=piece.targets[:room]))
            position = min(row[-1].next_position, MAX_POSITION) if carries_state else 0
            rest = Piece(piece.inputs[room:], piece.targets[room:], None, position)
            self._rests[lane] = rest if len(rest.inputs) else None
            room -= len(row[-1].inputs)
        return row

    def state(self) -> State:
        positions = {i: stream.window_start._asdict() for i, stream in self._streams.items()}
        return {
            "drawn": list(self._drawn),
            "streams": [positions.get(i) for i in range(len(self._drawn))],
            "rests": [rest and _piece_to_json(rest) for rest in self._rests],
            "longest_piece": self._longest_piece,
        }

    def close(self) -> None:
        for stream in self._streams.values():
            stream.examples.close()

    def _draw(self) -> Piece:
        source = self._turns[sum(self._drawn)]
        piece = self._pieces[source][self._drawn[source]]
        self._drawn[source] += 1
        return piece

    def _cut(self, corpus: Corpus) -> Cuts:
        """A continuous text, or a token shard, counts as documents of one row each."""
        length = self._mixture.shape.length
        if corpus.is_continuous or corpus.is_of_shards:
            return Cuts(corpus, length)
        return Cuts(corpus, round_up(self._longest_piece or int(corpus.lengths.max()), length))


class _ShuffledStream:
    """A stream's documents, shuffled within windows. They must be asked for in order."""

    def __init__(
        self,
        stream: Stream,
        seed: int | None,
        saved: dict[str, Any] | None,
        closing: threading.Event,
    ) -> None:
        self.window_start = stream.resumed_at(Position(**saved)) if saved else stream.start
        size = stream.config.shuffle_window
        # The next window is read and tokenised while this one is in use.
        examples = stream.examples(self.window_start, closing)
        self.examples = Prefetcher(examples, self.window_start, size, closing)
        self._size = 1 if seed is None else size
        self._seed = seed
        self._window: Any = None

    def __getitem__(self, draw: int) -> Piece:
        number, offset = divmod(draw, self._size)
        if self._window is None:
            self._window = list(itertools.islice(self.examples, self._size))
            if self._seed is not None:
                self._window = _shuffled(self._window, self._seed + number)
        example = self._window[self._size - 1 - offset]  # stored runs read a window from its end
        if offset == self._size - 1:
            self._window = None
            self.window_start = self.examples.get_state()
        return Piece.of(example)


def _shuffled(items: Any, seed: int | None) -> Any:
    """A `grain.MapDataset`. When it is repeated, each epoch has another order."""
    import grain

    in_order = grain.MapDataset.source(items)
    return in_order if seed is None else in_order.shuffle(seed % 2**32)


def _piece_to_json(piece: Piece) -> dict[str, Any]:
    return {name: np.asarray(value).tolist() for name, value in piece._asdict().items()}


def _piece_from_json(saved: dict[str, Any]) -> Piece:
    inputs, targets = np.array(saved["inputs"]), np.array(saved["targets"])
    source = None if saved["source"] is None else np.array(saved["source"])
    return Piece(inputs, targets, source, saved["first_position"])
