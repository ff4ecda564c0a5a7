"""What a Python program hands to a run beside its config."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import optax

from jaxlm.data.read.sources import Source
from jaxlm.errors import require
from jaxlm.models.params import Blueprint
from jaxlm.util.console import log
from jaxlm.util.files import digest

Callback = Callable[[dict[str, Any]], Any]


@dataclasses.dataclass(frozen=True)
class Given:
    splits: Mapping[str, Source] | None = None  # in place of data.train
    callbacks: Sequence[Callback] = ()
    optimizer: optax.GradientTransformation | None = None  # in place of the whole `optim` section

    def __post_init__(self) -> None:
        require(all(map(callable, self.callbacks)), "callbacks must be functions, each of one dict of metrics.")
        is_optax = self.optimizer is None or all(hasattr(self.optimizer, name) for name in ("init", "update"))
        require(is_optax, "optimizer must be an optax transformation, such as optax.lion(1e-4).")

    def asks_to_stop(self, metrics: Mapping[str, Any]) -> bool:
        """Calls every callback. Only True stops, not whatever else a function may happen to return."""
        answers = [callback(dict(metrics)) for callback in self.callbacks]
        return any(getattr(answer, "dtype", type(answer)) == bool and bool(answer) for answer in answers)  # noqa: E721

    def optimizer_record(self, blueprint: Blueprint) -> dict[str, str] | None:
        """For config.json: digests of the form of the optimiser's state, and of the program that updates it."""
        if self.optimizer is None:
            return None
        optimizer = optax.with_extra_args_support(self.optimizer)
        weights = {name: blueprint.shapes[name] for name in blueprint.trainable}
        state = jax.eval_shape(optimizer.init, weights)
        form = [(jax.tree_util.keystr(path), x.shape, str(x.dtype)) for path, x in jax.tree.leaves_with_path(state)]
        update = jax.jit(lambda x, state, loss: optimizer.update(x, state, x, value=loss))
        return {"state": digest(form), "update": digest(update.lower(weights, state, 0.0).as_text())}


NOTHING = Given()


def optimizer_change(then: Mapping[str, str] | None, now: Mapping[str, str] | None) -> str | None:
    """From two records: what keeps the run from going on, if anything."""
    if then is None or now is None:
        if then is not None:
            return "it began with an optimizer that was given to `fit`, and now has none"
        return None if now is None else "it began with the config's optimiser, and now has one of its own"
    if then["state"] != now["state"]:
        return "its optimizer had a state of another form"
    if then["update"] != now["update"]:
        log.warning("The optimizer's settings differ from those that the run last had, or JAX's version does.")
    return None
