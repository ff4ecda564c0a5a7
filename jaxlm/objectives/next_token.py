"""The cross-entropy of each next token, plus any auxiliary losses of the model's own."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm.data.batch import Batch
from jaxlm.errors import UserError
from jaxlm.models.base import Model, Output, State
from jaxlm.models.params import Params
from jaxlm.objectives.base import Loss, Sums, forward
from jaxlm.ops import frozen_head, kernels
from jaxlm.ops.cross_entropy import score_tokens
from jaxlm.ops.head import Head, TokenScores, scores_with_rows


@dataclasses.dataclass(frozen=True)
class NextToken:
    """The cross-entropy is a mean over targets, and auxiliary losses over rows that have one."""

    positions: int = 0  # above 0, "by_position" has the targets, losses and hits: [3, positions]
    chunk_len: int = 0  # above 0, `score` gives it a recurrent model's rows in chunks of this length

    def counts(self, batch: Batch) -> dict[str, Array]:
        return {"targets": batch.weights.sum(), "rows": batch.weights.any(1).sum()}

    def __call__(self, model: Model, batch: Batch, *, frozen: Params, state: State, key: Array | None) -> Loss:
        output = forward(model, batch, state, key)
        with jax.named_scope("head_and_loss"):
            total, scores = _cross_entropy(model, output.hidden, batch, frozen, expects_sum=True)
        loss = with_models_own(total, scores, model, output, batch)
        if self.chunk_len and any(name.endswith("_loss") for name in loss.metrics):
            raise UserError("A model's auxiliary losses need whole rows. Set train.chunk_len=0.")
        if self.positions:
            by_token = jnp.stack([batch.weights, scores.losses, scores.hits])
            sums = jnp.zeros((3, self.positions)).at[:, batch.positions].add(by_token)
            loss.metrics["by_position"] = sums, 1
        return loss


def with_models_own(total: Array, scores: TokenScores, model: Model, output: Output, batch: Batch) -> Loss:
    """A loss that is summed over targets, with the model's own metrics and auxiliary losses."""
    targets = batch.weights.sum()
    metrics: Sums = {"accuracy": (scores.hits.sum(), targets)}
    for name, (value, weight) in output.metrics.items():
        metrics[name] = value.sum(0), weight.sum(0)

    has_target = batch.weights.any(1).astype(jnp.float32)  # [rows]
    auxiliary = jnp.float32(0)
    token_losses = jax.lax.stop_gradient(scores.losses)
    for name, by_row in model.auxiliary_losses(output, token_losses, batch.weights).items():
        summed = (by_row * has_target).sum()
        metrics[f"{name}_loss"] = summed, has_target.sum()
        auxiliary += summed

    metrics |= {"loss": (total, targets), "cross_entropy": (token_losses.sum(), targets)}
    return Loss({"targets": total, "rows": auxiliary}, metrics, output.state)


def log_probs(model: Model, batch: Batch, *, frozen: Params | None = None, key: Array | None = None) -> Array:
    """float32 [rows, time]: each target's log-probability, and 0 where there is no target.

    The whole logits never exist. Given the objective's `frozen`, a CPU is faster on a frozen head.
    """
    hidden = forward(model, batch, None, key).hidden
    with jax.named_scope("head_and_loss"):
        return -_cross_entropy(model, hidden, batch, frozen or {}, expects_sum=False)[1].losses


def cast_head(model: Model) -> Head:
    """A tied kernel is the embedding, and not yet cast."""
    head = model.head()
    return head._replace(kernel=head.kernel.astype(model.product_dtype))


def _cross_entropy(
    model: Model, hidden: Array, batch: Batch, frozen: Params, *, expects_sum: bool
) -> tuple[Array, TokenScores]:
    head = cast_head(model)
    is_tied = model.lm_head is None
    is_frozen = ("embed.embedding" if is_tied else "lm_head.kernel") in frozen
    is_frozen &= head.bias is None or is_tied or "lm_head.bias" in frozen
    arguments = hidden, head, batch.targets, batch.weights
    if not (is_frozen and kernels.platform() == "cpu" and head.kernel.shape[1] > frozen_head.WORDS):
        return score_tokens(*arguments, expects_sum=expects_sum)

    def score(hidden: Array, head: Head, *labels: Array) -> tuple[Array, TokenScores]:
        """The table is passed as it is held, so that it is not copied."""
        table, axis = (head.kernel.T, 0) if is_tied else (head.kernel, 1)
        return frozen_head.score_tokens(hidden, table, head.bias, *labels, vocab_axis=axis)

    return score(*arguments) if head.rows is None else scores_with_rows(score, *arguments)
