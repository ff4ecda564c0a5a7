"""Generated tasks that each probe one ability.

A row is a function of a seed and its number, so none is stored.

A task's tokens are numbers. 0, shown as `_`, is a blank. Only answers have a label.
"""

import dataclasses
import random
import re
from collections.abc import Callable
from typing import Annotated, Self

import numpy as np

from jaxlm.data.options import IGNORED
from jaxlm.errors import UserError, require, suggest
from jaxlm.util import schema
from jaxlm.util.markers import Range

PREFIX = "task:"
BLANK = 0
_ROWS = Range(at_least=1, at_most=10**8)  # a shuffled order of them must fit in memory
_SIZE = Range(at_least=1, at_most=2**24)
# Gives numbers from 0 to 1. It is the one method whose numbers every Python promises to keep.
Draw = Callable[[], float]
Tokens = list[int]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Task:
    vocab: Annotated[int, "Tokens in the vocabulary.", _SIZE] = 256
    rows: Annotated[int, "Rows to train on.", _ROWS] = 1_000_000
    validation_rows: Annotated[int, "Rows to validate on, which are drawn apart.", _ROWS] = 1024

    def row(self, draw: Draw) -> tuple[Tokens, Tokens]:
        """The tokens that are read, and the answer due after each. All rows have one length."""
        raise NotImplementedError

    @property
    def row_length(self) -> int:
        return len(self.row(lambda: 0)[0])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recall(Task):
    """Multi-query associative recall (Arora et al., 2023): keys with values, then the keys."""

    pairs: Annotated[int, "Keys, each with a value.", _SIZE] = 4
    gap: Annotated[int, "Blanks before the questions.", Range(at_least=0, at_most=2**24)] = 0

    def __post_init__(self) -> None:
        least = 2 * self.pairs + 2
        require(self.vocab >= least, f"pairs={self.pairs} needs vocab={least} or more.")

    def row(self, draw: Draw) -> tuple[Tokens, Tokens]:
        half = self.vocab // 2
        keys = _distinct(draw, self.pairs, 1, half)
        values = [_between(draw, half, self.vocab) for _ in keys]
        inputs = [token for pair in zip(keys, values) for token in pair] + [BLANK] * self.gap
        answers = [IGNORED] * len(inputs)
        for i in _distinct(draw, self.pairs, 0, self.pairs):
            inputs += [keys[i], values[i]]
            answers += [values[i], IGNORED]
        return inputs[:-1], answers[:-1]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Copy(Task):
    """Selective copying (Gu and Dao, 2023): tokens among blanks, then a 1 to ask for each."""

    vocab: Annotated[int, "Tokens in the vocabulary."] = 16
    tokens: Annotated[int, "Tokens to copy.", _SIZE] = 6
    length: Annotated[int, "Places that they are scattered over.", _SIZE] = 26

    def __post_init__(self) -> None:
        problem = f"tokens={self.tokens} do not fit in length={self.length}."
        require(self.length >= self.tokens, problem)
        require(self.vocab > 3, "vocab must be at least 4.")

    def row(self, draw: Draw) -> tuple[Tokens, Tokens]:
        wanted = [_between(draw, 2, self.vocab) for _ in range(self.tokens)]
        inputs = [BLANK] * self.length + [1] * self.tokens
        for place, token in zip(sorted(_distinct(draw, self.tokens, 0, self.length)), wanted):
            inputs[place] = token
        return inputs, [IGNORED] * self.length + wanted


@dataclasses.dataclass(frozen=True, kw_only=True)
class Hops(Task):
    """Pointer chasing: a ring's links as `from to _`, shuffled.

    Then `n from` asks where n links lead.
    """

    vocab: Annotated[int, "Tokens in the vocabulary."] = 8
    links: Annotated[int, "Nodes in the ring.", _SIZE] = 5
    hops: Annotated[int, "A question follows from 1 to this many links.", _SIZE] = 2

    def __post_init__(self) -> None:
        hops, links = self.hops, self.links
        require(hops < links, f"{hops=} would go round a ring of {links=}.")
        least = links + hops + 1
        require(self.vocab >= least, f"{links=} and {hops=} need vocab={least} or more.")

    def row(self, draw: Draw) -> tuple[Tokens, Tokens]:
        ring = _distinct(draw, self.links, self.hops + 1, self.vocab)
        inputs = []
        for i in _distinct(draw, self.links, 0, self.links):
            inputs += [ring[i], ring[(i + 1) % self.links], BLANK]
        answers = [IGNORED] * len(inputs)
        for i in _distinct(draw, self.links, 0, self.links):
            hops = _between(draw, 1, self.hops + 1)
            inputs += [hops, ring[i]]
            answers += [IGNORED, ring[(i + hops) % self.links]]
        return inputs, answers


TASKS: dict[str, type[Task]] = {"recall": Recall, "copy": Copy, "hops": Hops}


def is_task(spec: str) -> bool:
    return spec.startswith(PREFIX)


def parse(spec: str) -> Task:
    """From a name with any sizes after it, as in task:recall:pairs=8:vocab=64."""
    name, *settings = (part.strip() for part in re.split("[:,]", spec.removeprefix(PREFIX)))
    nearest = suggest(PREFIX + name, (PREFIX + x for x in TASKS))
    require(name in TASKS, f"There is no task {name!r}. {nearest}")
    example = f"{PREFIX}{name}:vocab=64:rows=1000"
    require(all("=" in x for x in settings), f"{spec}: sizes are written as in {example}.")
    try:
        return schema.build(TASKS[name], dict(setting.split("=", 1) for setting in settings))
    except UserError as error:
        raise UserError(f"{spec}: {error}") from None


@dataclasses.dataclass(frozen=True)
class Generated:
    """One split of a task."""

    task: Task
    split: str
    seed: int
    count: int

    def first(self, most: int) -> Self:
        return dataclasses.replace(self, count=min(self.count, most or self.count))

    def row(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """Ids and unshifted labels, as a data set of ready-made ids has them."""
        inputs, answers = self.task.row(random.Random(f"{self.split} {self.seed} {number}").random)
        return np.array([*inputs, answers[-1]], np.int32), np.array([IGNORED, *answers], np.int32)

    @property
    def identity(self) -> list[object]:
        """JSON that decides the rows."""
        sizes = {name: x for name, x in vars(self.task).items() if not name.endswith("rows")}
        return [type(self.task).__name__, sizes, self.split, self.seed, self.count]


def _between(draw: Draw, start: int, stop: int) -> int:
    return start + int(draw() * (stop - start))


def _distinct(draw: Draw, count: int, start: int, stop: int) -> Tokens:
    """The first steps of a shuffle, which records only the places that it has swapped."""
    swapped: dict[int, int] = {}
    chosen = []
    for place in range(start, start + count):
        other = _between(draw, place, stop)
        chosen.append(swapped.get(other, other))
        swapped[other] = swapped.get(place, place)
    return chosen
