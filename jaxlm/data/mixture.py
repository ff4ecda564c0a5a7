"""Batches drawn from several sources, by weight, one document at a time.

grain gives two orders, each a pure function of an index: the shuffle, and the sources' turns.
It takes a while to import, so a run without a mixture never does.
"""

import dataclasses
import itertools
import threading
from collections.abc import Callable, Generator, Sequence
from typing import Any

import numpy as np

from jaxlm.data.batch import Batch, Batcher, Piece, Row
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


@dataclasses.dataclass
class Mixture(Batcher):
    sources: Sequence[Corpus | Stream]
    weights: Sequence[float]

    steps_per_epoch = None  # each source repeats at its own pace

    @property
    def start(self) -> State:
        return {
            "drawn": [0] * len(self.sources),
            "streams": [None] * len(self.sources),
            "rests": [None] * self.rows_per_step,
            "longest_piece": LONGEST_PIECE,
        }

    def batches(
        self,
        state: State,
        closing: threading.Event,
    ) -> Generator[tuple[Batch, State], None, None]:
        """Endless batches from `state` on, each with the state that follows it."""
        import grain

        numbers = range(len(self.sources))
        repeated = [grain.MapDataset.source([i]).repeat() for i in numbers]
        turns = grain.MapDataset.mix(repeated, self.weights)
        pieces = [self._pieces(i, state, closing) for i in numbers]
        streams = {i: x for i, x in enumerate(pieces) if isinstance(x, _ShuffledStream)}
        drawn = list(state["drawn"])
        # What is left of each row's last document. So a long one spreads over several steps.
        rests: Any = [rest and _piece_from_json(rest) for rest in state["rests"]]

        def draw() -> Piece:
            source = turns[sum(drawn)]
            drawn[source] += 1
            return pieces[source][drawn[source] - 1]

        try:
            while True:
                rows, rests = zip(*[self._row(rest, draw) for rest in rests])
                positions = {i: stream.window_start._asdict() for i, stream in streams.items()}
                state = state | {
                    "drawn": list(drawn),
                    "streams": [positions.get(i) for i in numbers],
                    "rests": [rest and _piece_to_json(rest) for rest in rests],
                }
                yield self._collate(rows), state
        finally:
            for stream in streams.values():
                stream.examples.close()

    def _pieces(self, number: int, state: State, closing: threading.Event) -> Any:
        """A source's pieces, by the number of the draw."""
        source, length = self.sources[number], self.shape.length
        seed = self.seed + number if self.config.shuffle else None
        if isinstance(source, Stream):
            return _ShuffledStream(source, seed, state["streams"][number], closing)
        # A continuous text, or a token shard, counts as documents of one row each.
        if not (source.is_continuous or source.is_of_shards):
            length = round_up(state["longest_piece"] or int(source.lengths.max()), length)
        return _shuffled(Cuts(source, length), seed).repeat()

    def _row(self, rest: Piece | None, draw: Callable[[], Piece]) -> tuple[Row, Piece | None]:
        """A row that begins with `rest`, and what is then left of its last document."""
        carries_state = self.batching == "streams"
        row: Row = []
        room = self.shape.length
        while room and not (row and self.batching == "padded"):
            piece = rest or draw()
            is_pair = piece.source is not None or (piece.targets == IGNORED).any()
            if is_pair and row and not carries_state and not self.shape.holds([*row, piece]):
                return row, piece  # a pair is not split
            row.append(piece._replace(inputs=piece.inputs[:room], targets=piece.targets[:room]))
            if len(piece.inputs) > room:
                position = min(row[-1].next_position, MAX_POSITION) if carries_state else 0
                return row, Piece(piece.inputs[room:], piece.targets[room:], None, position)
            rest, room = None, room - len(piece.inputs)
        return row, None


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
