"""Lets a caller see inside a pass. Layers show what they compute, if anyone is watching."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

from jax import Array

Kind = Literal["input", "output", "attention"]  # of a stack, of a block, of an attention layer


class Sight(NamedTuple):
    kind: Kind
    layer: Any
    value: Array


_sights: contextvars.ContextVar[list[Sight] | None] = contextvars.ContextVar("sights", default=None)


@contextlib.contextmanager
def watching() -> Iterator[list[Sight]]:
    """Yields a list that the layers add to. They run unrolled, as no value can leave a loop."""
    sights: list[Sight] = []
    token = _sights.set(sights)
    try:
        yield sights
    finally:
        _sights.reset(token)


def is_watched() -> bool:
    return _sights.get() is not None


def show(kind: Kind, layer: Any, value: Callable[[], Array]) -> None:
    """`value` is computed only for a watcher."""
    if (sights := _sights.get()) is not None:
        sights.append(Sight(kind, layer, value()))


def revise(output: Array) -> None:
    """Replaces the last block's output, for a model that keeps only a part of it."""
    if sights := _sights.get():
        sights[-1] = sights[-1]._replace(value=output)
