"""What a key says about itself, beside its definition.

    dropout: Annotated[float, "Dropout rate.", FRACTION, ADJUSTABLE] = 0.0

This module needs only the standard library, so `models/` can use it.
"""

import dataclasses
import enum
import functools
import typing
from typing import Any


class Mark(enum.Flag):
    # The key may differ when a run is resumed. A key without this mark identifies the run.
    MAY_CHANGE = 1
    # A model option that leaves the weights' meaning alone, so it may differ from a checkpoint's.
    ADJUSTABLE = 2
    # A model option that picks a training kernel, and so has both marks above too.
    # Decoding and exports set it to "auto", so that they run anywhere.
    KERNEL = 4 | MAY_CHANGE | ADJUSTABLE


MAY_CHANGE = Mark.MAY_CHANGE
ADJUSTABLE = Mark.ADJUSTABLE
KERNEL = Mark.KERNEL


@dataclasses.dataclass(frozen=True, kw_only=True)
class Range:
    """The numbers that a key may hold. `schema.build` enforces it, and lets None pass."""

    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None

    def __str__(self) -> str:
        words = ("at least", "above", "at most", "less than")
        bounds = zip(words, dataclasses.astuple(self))
        return " and ".join(f"{word} {bound:,}" for word, bound in bounds if bound is not None)


COUNT = Range(at_least=1)
POSITIVE = Range(above=0)
NOT_NEGATIVE = Range(at_least=0)
FRACTION = Range(at_least=0, below=1)
SEED = Range(at_least=0, at_most=2**32 - 1)


def marked(cls: type, mark: Mark) -> tuple[str, ...]:
    """The names of an options class's fields that have `mark`."""
    notes = notes_of(cls)
    return tuple(x for x in notes if any(mark in y for y in notes[x] if isinstance(y, Mark)))


@functools.cache
def notes_of(cls: type) -> dict[str, tuple[Any, ...]]:
    """For each field, what follows the type in `Annotated[...]`: its own, then its bases'.

    So a family that declares `dropout: float = 0.1` again keeps that option's range and marks.
    """
    notes: dict[str, tuple[Any, ...]] = {field.name: () for field in dataclasses.fields(cls)}
    for base in cls.__mro__:
        for name, hint in typing.get_type_hints(base, include_extras=True).items():
            if name in notes:
                notes[name] += getattr(hint, "__metadata__", ())
    return notes
