"""A user's objective, held so that the step can trust it."""

import copy
from typing import Any

from jax import Array

from jaxlm.data.batch import Batch
from jaxlm.errors import require
from jaxlm.models.base import Model, State
from jaxlm.models.params import Params
from jaxlm.objectives.base import Loss

REGISTERED: dict[str, Any] = {}  # `jaxlm.register` adds to it


def is_objective(candidate: Any) -> bool:
    return callable(candidate) and callable(getattr(candidate, "counts", None))


class Own:
    """It holds a copy, and equals only itself. So no change can meet a step compiled before it."""

    def __init__(self, objective: Any) -> None:
        require(is_objective(objective), "An objective needs the methods `counts` and `__call__`.")
        self.inner = objective() if isinstance(objective, type) else copy.copy(objective)
        self.reads_preferences = getattr(self.inner, "reads_preferences", False)
        self.needs_starting_model = getattr(self.inner, "needs_starting_model", False)

    @property
    def settings(self) -> str:
        """Its plain attributes, which a resumed run must share."""
        values = {name: getattr(self.inner, name) for name in dir(self.inner) if name[0] != "_"}
        plain = {name: x for name, x in values.items() if isinstance(x, int | float | str)}
        return ", ".join(f"{name}={value!r}" for name, value in plain.items())

    def counts(self, batch: Batch) -> dict[str, Array]:
        return self.inner.counts(batch)

    def __call__(self, model: Model, batch: Batch, *, frozen: Params, state: State, key: Array | None) -> Loss:
        loss = self.inner(model, batch, frozen=frozen, state=state, key=key)
        name, counts = type(self.inner).__name__, self.counts(batch)
        require(isinstance(loss, Loss), f"{name} must return a jaxlm.objectives.Loss.")
        has_counts = loss.terms and loss.terms.keys() <= counts.keys()
        require(has_counts, f"Each of {name}'s terms {list(loss.terms)} needs a count, and it has {list(counts)}.")
        require(all(x.ndim == 0 for x in loss.terms.values()), f"{name}'s terms must be sums over the batch.")
        are_pairs = all(isinstance(x, tuple) and len(x) == 2 for x in loss.metrics.values())
        require(are_pairs and "loss" in loss.metrics, f'{name}\'s metrics need "loss", and each is a (sum, count).')
        return loss
