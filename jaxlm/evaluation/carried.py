"""Scores a recurrent model as it is used: its state goes on through each document, however long that is."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxlm.data.batch import Batch, Shape, collate
from jaxlm.data.layouts import Tape
from jaxlm.data.text.corpus import Corpus
from jaxlm.data.text.tokenizer import Tokenizer
from jaxlm.evaluation.measure import Sums, Totals, measure, score
from jaxlm.models.base import State
from jaxlm.models.params import Blueprint, Params
from jaxlm.util.arithmetic import ceil_div

SHORTEST_STRETCH = 2048  # tokens of a subset that are read in one go, so that few are scored from a fresh state
Stretch = tuple[int, int]  # (start, stop), in the corpus's targets end to end


def measure_carried(
    blueprint: Blueprint,
    params: Params,
    tokenizer: Tokenizer,
    corpus: Corpus,
    batch_tokens: int,
    *,
    most: int = 0,
    rows: int = 1,
    dtype: str = "float32",
    place: Callable[[Batch], Batch] = lambda batch: batch,
    sums: Callable[[Blueprint, Params, Batch, str, State], tuple[Sums, State]] | None = None,
    state: State = None,
) -> Totals:
    """Scores every target once, or a fixed subset of `most` batches. The state restarts only with a document.

    A batch has `batch_tokens` in `rows` rows, and neither changes the score of the whole corpus. For several devices,
    `place` puts a batch on them, `sums` scores it there, and `state` is the initial state as it lies on them.
    """
    carry = sums or _sums
    if state is None:
        state = blueprint.abstract.initial_state(rows, 0)

    def sums_in_turn(*arguments: Any) -> Sums:
        nonlocal state
        result, state = carry(*arguments, state)  # type: ignore[call-arg]
        return result

    total = int(corpus.lengths.sum())
    is_subset = 0 < most * batch_tokens < total
    stretches = _subset(total, batch_tokens, most) if is_subset else _whole_documents(corpus, rows)
    batches = _batches(corpus, stretches, rows, ceil_div(batch_tokens, rows))
    targets = sum(stop - start for start, stop in stretches)
    return measure(blueprint, params, tokenizer, batches, targets=targets, dtype=dtype, place=place, sums=sums_in_turn)


def _subset(total: int, batch_tokens: int, batches: int) -> list[Stretch]:
    """Stretches of equal length, spread evenly."""
    count = max(batches // ceil_div(SHORTEST_STRETCH, batch_tokens), 1)
    length = batches * batch_tokens // count
    starts = [i * total // count for i in range(count)]
    return [(start, start + length) for start in starts]


def _whole_documents(corpus: Corpus, count: int) -> list[Stretch]:
    """All the documents in at most `count` stretches, of nearly equal length."""
    ends = np.cumsum(corpus.lengths)
    even_stops = np.arange(1, count + 1) * ends[-1] // count
    stops = np.unique(ends[np.searchsorted(ends, even_stops)])
    return list(itertools.pairwise([0, *stops.tolist()]))


def _batches(corpus: Corpus, stretches: list[Stretch], rows: int, length: int) -> Iterator[Batch]:
    """Each row reads one stretch, over as many batches as that takes. A position of 0 restarts its state."""
    tape = Tape(corpus, np.arange(len(corpus)))
    for first in range(0, len(stretches), rows):
        group = stretches[first : first + rows]
        for at in range(0, max(stop - start for start, stop in group), length):
            pieces = [tape.span(start + at, min(start + at + length, stop), start) for start, stop in group]
            yield collate(pieces, (rows,), Shape(length))


@functools.partial(jax.jit, static_argnames=("blueprint", "dtype"))
def _sums(blueprint: Blueprint, params: Params, batch: Batch, dtype: str, state: State) -> tuple[Sums, State]:
    scored = score(blueprint, params, batch, dtype, state)
    return scored.sums, scored.state
