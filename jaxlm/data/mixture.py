"""Batches drawn from several sources, by weight, one document at a time."""

from collections.abc import Sequence
from typing import Any

import grain
import numpy as np

from jaxlm.data.batch import Batch, Piece, Row, Shape, collate
from jaxlm.data.layouts import MAX_POSITION, Cuts
from jaxlm.data.options import RULES
from jaxlm.data.text.corpus import Corpus
from jaxlm.data.text.encoding import Example
from jaxlm.util.arithmetic import round_up

IN_ORDER = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)  # one thread, further on, does the prefetching
LONGEST_PIECE = 2**15  # tokens. What is left of a piece is part of every batch's state, so it must stay small.


def corpus_pieces(corpus: Corpus, length: int, seed: int, shuffle: bool, rules: int = RULES) -> grain.IterDataset:
    """A corpus's documents, over and over. A continuous text counts as documents of one row each."""
    longest = round_up(LONGEST_PIECE, length) if rules > 1 else int(corpus.lengths.max())
    documents = grain.MapDataset.source(Cuts(corpus, length if corpus.is_continuous else longest))
    return (documents.shuffle(seed) if shuffle else documents).repeat().to_iter_dataset(IN_ORDER)


def stream_pieces(examples: grain.IterDataset, window: int, seed: int, shuffle: bool) -> grain.IterDataset:
    if shuffle:
        examples = grain.experimental.WindowShuffleIterDataset(examples, window_size=window, seed=seed)
    return examples.map(_whole)


def _whole(example: Example) -> Piece:
    return Piece.of(example)


class Mixture(grain.IterDataset):
    """Fills rows from the mixed documents. `batching` is "packed", "streams" or "padded"."""

    def __init__(
        self,
        sources: Sequence[grain.IterDataset],
        weights: Sequence[float],
        shape: Shape,
        leading: tuple[int, int],
        batching: str,
        buckets: int,
    ) -> None:
        tagged = [source.map(lambda piece, i=i: (i, piece)) for i, source in enumerate(sources)]
        super().__init__(grain.IterDataset.mix(tagged, weights))
        self.count, self.shape, self.leading, self.batching = len(sources), shape, leading, batching
        self.buckets = buckets if batching == "padded" else 1

    def __iter__(self) -> grain.DatasetIterator:
        return _MixtureIterator(self._parent.__iter__(), self)


class _MixtureIterator(grain.DatasetIterator):
    def __init__(self, documents: grain.DatasetIterator, mixture: Mixture) -> None:
        super().__init__(documents)
        self._mixture, self._carries = mixture, mixture.batching == "streams"
        self._drawn = [0] * mixture.count
        # What is left of each row's last document. A long one thus spreads over steps, and does not fill a batch.
        self._rests: list[Piece | None] = [None] * (mixture.leading[0] * mixture.leading[1])

    def __next__(self) -> Batch:
        mixture = self._mixture
        rows = [self._row(lane) for lane in range(len(self._rests))]
        return collate(rows, mixture.leading, mixture.shape.bucket(rows, mixture.buckets))

    def _row(self, lane: int) -> Row:
        shape, row, room = self._mixture.shape, list[Piece](), self._mixture.shape.length
        while room and not (row and self._mixture.batching == "padded"):
            piece = self._rests[lane] or self._draw()
            is_pair = piece.source is not None or (piece.targets < 0).any()
            if is_pair and row and not self._carries and not shape.holds([*row, piece]):
                self._rests[lane] = piece  # a pair is not split
                break
            row.append(piece._replace(inputs=piece.inputs[:room], targets=piece.targets[:room]))
            position = min(piece.first_position + room, MAX_POSITION) if self._carries else 0
            rest = Piece(piece.inputs[room:], piece.targets[room:], None, position)
            self._rests[lane] = rest if len(rest.inputs) else None
            room -= len(row[-1].inputs)
        return row

    def _draw(self) -> Piece:
        source, piece = next(self._parent)
        self._drawn[source] += 1
        return piece

    def get_state(self) -> dict[str, Any]:
        rests = [rest and [np.asarray(field).tolist() for field in rest] for rest in self._rests]
        return {"documents": self._parent.get_state(), "drawn": list(self._drawn), "rests": rests}

    def set_state(self, state: dict[str, Any]) -> None:
        self._parent.set_state(state["documents"])
        self._drawn = list(state["drawn"])
        self._rests = [
            rest and Piece._make(np.array(x) if isinstance(x, list) else x for x in rest) for rest in state["rests"]
        ]
