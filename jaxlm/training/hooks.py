"""What a Python program hands to a run beside its config."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxlm.data.read.sources import Source
from jaxlm.errors import require
from jaxlm.models.params import Blueprint
from jaxlm.training.optimizers import UsersOptimizer
from jaxlm.util.files import digest


@dataclasses.dataclass(frozen=True)
class Given:
    splits: Mapping[str, Source] | None = None  # in place of data.train
    callbacks: Sequence[Callable[[dict[str, Any]], Any]] = ()
    optimizer: optax.GradientTransformation | None = None  # in place of the whole `optim` section
    objective: Any = None  # in place of objective.name

    def __post_init__(self) -> None:
        are_functions = all(map(callable, self.callbacks))
        require(are_functions, "callbacks must be functions, each of one dict of metrics.")
        if self.optimizer is not None:
            is_optax = hasattr(self.optimizer, "init") and hasattr(self.optimizer, "update")
            require(is_optax, "optimizer must be an optax transformation, such as optax.lion(1e-4).")

    def asks_to_stop(self, metrics: Mapping[str, Any]) -> bool:
        """Calls every callback. Only True stops, not whatever else one may happen to return."""
        answers = [callback(dict(metrics)) for callback in self.callbacks]
        return any(getattr(x, "dtype", type(x)) == bool and bool(x) for x in answers)  # noqa: E721

    def optimizer_record(self, blueprint: Blueprint) -> dict[str, str | None] | None:
        """For config.json: digests of the optimiser's arrays, of its settings there, and of its update."""
        if self.optimizer is None:
            return None
        weights = blueprint.trainable_shapes
        init = UsersOptimizer(self.optimizer).init
        form = jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", jax.eval_shape(init, weights))
        # `optax.inject_hyperparams` keeps its values in the state, where a checkpoint's would win.
        others = jax.jit(lambda: init(optax.tree.zeros_like(weights)).get("other", {}))()
        numbers = [x for x in jax.tree.leaves(others) if jnp.issubdtype(x.dtype, jnp.number)]
        settings = [f"{float(x):.5g}" for x in numbers if x.ndim == 0]
        optimizer = optax.with_extra_args_support(self.optimizer)
        update = jax.jit(lambda x, state, loss: optimizer.update(x, state, x, value=loss))
        program = update.lower(weights, jax.eval_shape(optimizer.init, weights), 0.0).as_text()
        return {"state": digest(form), "settings": digest(settings), "update": digest(program)}


NOTHING = Given()
