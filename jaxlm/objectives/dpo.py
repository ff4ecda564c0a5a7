"""Direct preference optimisation (Rafailov et al., 2023)."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm.data.batch import Batch
from jaxlm.models.base import Model, State
from jaxlm.models.params import Params
from jaxlm.objectives.base import Loss, starting_model
from jaxlm.objectives.next_token import log_probs


@dataclasses.dataclass(frozen=True)
class DPO:
    """A row holds whole pairs. Segments 1, 3, ... are chosen, and the one after each is rejected."""

    beta: float
    reads_preferences = True
    needs_starting_model = True

    def counts(self, batch: Batch) -> dict[str, Array]:
        return {"pairs": (batch.segments.max(1) // 2).sum()}

    def __call__(self, model: Model, batch: Batch, *, frozen: Params, state: State, key: Array | None) -> Loss:
        # Without the key. Dropout's noise would be far larger than a margin.
        now = log_probs(model, batch, frozen=frozen)  # [rows, time]
        before = log_probs(starting_model(model), batch, frozen=frozen)
        rewards = self.beta * _by_segment(now - before, batch.segments)  # [rows, segments]
        margins = rewards[:, 1::2] - rewards[:, 2::2]  # [rows, pairs]
        is_pair = jnp.arange(margins.shape[1]) < batch.segments.max(1, keepdims=True) // 2

        def over_pairs(x: Array) -> tuple[Array, Array]:
            return jnp.where(is_pair, x, 0.0).sum(), is_pair.sum()

        metrics = {
            "loss": over_pairs(-jax.nn.log_sigmoid(margins)),
            "margin": over_pairs(margins),
            "preference_accuracy": over_pairs(margins > 0),
            "chosen_reward": over_pairs(rewards[:, 1::2]),
            "cross_entropy": (-now.sum(), batch.weights.sum()),
        }
        return Loss({"pairs": metrics["loss"][0]}, metrics)


def _by_segment(x: Array, segments: Array) -> Array:
    """Each row's sums for segment 0 and for as many pairs as it could hold."""
    rows, time = segments.shape
    sums = jnp.zeros((rows, time // 2 * 2 + 1))
    return sums.at[jnp.arange(rows)[:, None], segments].add(x)
