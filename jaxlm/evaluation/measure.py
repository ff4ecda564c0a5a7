"""An objective's metrics, added up over many batches."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np

from jaxlm.data.batch import Batch, Shape, collate
from jaxlm.data.packing import Tape
from jaxlm.data.text.corpus import Corpus
from jaxlm.data.text.tokenizer import Tokenizer
from jaxlm.models.base import State
from jaxlm.models.params import Blueprint, Params
from jaxlm.objectives import base
from jaxlm.objectives.base import Objective, Sums
from jaxlm.ops import kernels
from jaxlm.util.arithmetic import ceil_div
from jaxlm.util.console import Progress

ACCELERATOR_BATCH_TOKENS = 2**15  # enough to keep one busy, and no activations are kept
SHORTEST_STRETCH = 2048  # tokens that a subset reads in one go, so that few follow a fresh state
Scorer = Callable[[Batch, State], tuple[Sums, State]]
T = TypeVar("T")


class Totals:
    """Adds up `Sums` on the host, in float64. It changes `sums` in place, and they are JSON."""

    def __init__(self, sums: dict[str, Any] | None = None) -> None:
        self.sums = {} if sums is None else sums

    def add(self, sums: Sums) -> None:
        for name, (value, weight) in jax.device_get(sums).items():
            old_value, old_weight = self.sums.get(name, (0.0, 0.0))
            total = np.asarray(value, np.float64) + old_value
            self.sums[name] = [total.tolist(), float(weight) + old_weight]

    def means(self) -> dict[str, Any]:
        """Each mean, with the perplexity and the bits per byte that the cross-entropy implies."""
        means = {x: (np.array(total) / n).tolist() for x, (total, n) in self.sums.items() if n}
        bytes_per_token = means.pop("bytes", 0)
        if (nats := means.pop("cross_entropy", None)) is not None:
            means["perplexity"] = math.inf if nats > 700 else math.exp(nats)
            means["bits_per_byte"] = nats / math.log(2) / (bytes_per_token or math.nan)
        return means

    @property
    def tokens(self) -> int:
        return round(self.sums.get("bytes", (0, 0))[1])


def text_bytes(batch: Batch, tokenizer: Tokenizer) -> Sums:
    """How much text a batch's targets stand for, and how many they are."""
    targets = batch.targets[batch.weights > 0]
    return {"bytes": (tokenizer.byte_counts[targets[targets < tokenizer.size]].sum(), len(targets))}


def scorer(objective: Objective, blueprint: Blueprint, params: Params, dtype: str) -> Scorer:
    """For `measure`, on one device."""
    return functools.partial(_sums, objective, blueprint, dtype, params)


def measure(
    sums: Scorer,
    batches: Iterable[Batch],
    tokenizer: Tokenizer,
    targets: int | None = None,
    state: State = None,
) -> Totals:
    """`targets` sizes the progress bar. With a `state`, each row goes on from the batch before."""

    def started() -> Iterator[tuple[Batch, Sums]]:
        carried = state
        for batch in batches:
            result, carried = sums(batch, carried)
            yield batch, result

    totals = Totals()
    with Progress("Evaluating", targets, "tokens") as progress:
        for batch, result in one_ahead(started()):
            totals.add(result | text_bytes(batch, tokenizer))
            progress.advance(int((batch.segments > 0).sum()))
    return totals


def one_ahead(items: Iterable[T]) -> Iterator[T]:
    """Yields an item once the next is made, so that the device has work while the host reads."""
    waiting: list[T] = []
    for item in items:
        yield from waiting
        waiting = [item]
    yield from waiting


def carried_batches(corpus: Corpus, tokens: int, rows: int = 1, most: int = 0) -> Iterator[Batch]:
    """Batches of `tokens` for a recurrent model, whose state goes on through each document.

    They hold every target once, or a fixed subset of `most` batches. Each row reads one stretch of
    the corpus, over as many batches as that takes. A position of 0 restarts its state.
    """
    ends = np.cumsum(corpus.lengths)
    total = int(ends[-1])
    if 0 < most * tokens < total:  # stretches of equal length, spread evenly
        count = max(most // ceil_div(SHORTEST_STRETCH, tokens), 1)
        starts = [i * total // count for i in range(count)]
        stretches = [(start, start + most * tokens // count) for start in starts]
    else:  # whole documents, in stretches of nearly equal length
        even_stops = np.arange(1, rows + 1) * total // rows
        stops = np.unique(ends[np.searchsorted(ends, even_stops)])
        stretches = list(itertools.pairwise([0, *stops.tolist()]))

    tape, length = Tape(corpus, np.arange(len(corpus))), ceil_div(tokens, rows)
    for first in range(0, len(stretches), rows):
        group = stretches[first : first + rows]
        for at in range(0, max(stop - start for start, stop in group), length):
            spans = [(start + at, min(start + at + length, stop), start) for start, stop in group]
            yield collate([tape.span(*span) for span in spans], (rows,), Shape(length))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _sums(
    objective: Objective,
    blueprint: Blueprint,
    dtype: str,
    params: Params,
    batch: Batch,
    state: State,
) -> tuple[Sums, State]:
    with kernels.inference(dtype):
        loss = base.score(objective, blueprint, params, batch, dtype, state)
    return loss.metrics, loss.state
