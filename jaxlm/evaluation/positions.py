"""Loss and accuracy by a target's position in its document."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from jaxlm.data.batch import Batch
from jaxlm.evaluation.measure import Sums, score
from jaxlm.models.params import Blueprint, Params
from jaxlm.util.console import log
from jaxlm.weights.card import Card


class ByPosition:
    """Its `sums` stands in for that of `measure`, and keeps count as the batches pass."""

    def __init__(self, length: int) -> None:
        self._totals = np.zeros((3, length))  # targets, losses, hits

    def sums(self, blueprint: Blueprint, params: Params, batch: Batch, dtype: str) -> Sums:
        sums, (losses, hits) = _scored(blueprint, params, batch, dtype)
        for total, values in zip(self._totals, (batch.weights, losses, hits)):
            total += np.bincount(batch.positions.ravel(), np.ravel(values), len(total))
        return sums

    def results(self) -> dict[str, list[Any]]:
        """Entry i is of the target that follows i + 1 tokens. Where there was none, its means are None."""
        counts, losses, hits = self._totals[:, : np.flatnonzero(self._totals[0])[-1] + 1].tolist()

        def means(totals: list[float]) -> list[float | None]:
            return [total / count if count else None for total, count in zip(totals, counts)]

        return {
            "loss_by_position": means(losses),
            "accuracy_by_position": means(hits),
            "tokens_by_position": list(map(round, counts)),
        }


def stretched(card: Card, length: int) -> Card:
    """The card with room for `length` tokens, if no weight stands in the way, as a table of positions does."""
    blueprint, most = card.blueprint, card.blueprint.abstract.max_positions
    if most is None or length <= most or not hasattr(blueprint.config, "max_positions"):
        return card
    longer = blueprint.with_options(max_positions=length)
    if longer.shapes != blueprint.shapes:
        return card
    log.info(f"Reading {length:,} tokens at once, though the model was made for {most:,}.")
    return dataclasses.replace(card, blueprint=longer)


@functools.partial(jax.jit, static_argnames=("blueprint", "dtype"))
def _scored(blueprint: Blueprint, params: Params, batch: Batch, dtype: str) -> tuple[Sums, Any]:
    scored = score(blueprint, params, batch, dtype)
    return scored.sums, scored.tokens
