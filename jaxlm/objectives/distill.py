"""Distillation (Hinton et al., 2015): the student learns the teacher's distribution at each target."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlm.data.batch import Batch
from jaxlm.models.base import Model, State
from jaxlm.models.params import Params
from jaxlm.objectives.base import Loss, forward
from jaxlm.objectives.next_token import NextToken, cast_head, with_models_own
from jaxlm.ops import kernels
from jaxlm.ops.cross_entropy import ACCELERATOR_CHUNK_LOGITS, CHUNK_LOGITS
from jaxlm.ops.head import TokenScores, token_scores
from jaxlm.util.arithmetic import ceil_div


@dataclasses.dataclass(frozen=True)
class Distill:
    """The KL is multiplied by the temperature's square, which keeps its gradient's size."""

    temperature: float = 1.0
    label_weight: float = 0.0
    chunk_logits: int | None = None  # about how many of each model's to hold at once

    def counts(self, batch: Batch) -> dict[str, Array]:
        return NextToken().counts(batch)

    def __call__(self, model: Model, batch: Batch, *, frozen: Params, state: State, key: Array | None) -> Loss:
        output = forward(model, batch, None, key)
        taught = forward(model.teacher, batch).hidden
        with jax.named_scope("head_and_loss"):
            divergence, scores = self._compared(model, output.hidden, taught, batch)
        total = (1 - self.label_weight) * self.temperature**2 * divergence
        if self.label_weight:
            total += self.label_weight * scores.losses.sum()
        loss = with_models_own(total, scores, model, output, batch)
        loss.metrics["kl"] = divergence, batch.weights.sum()
        return loss

    def _compared(self, model: Model, hidden: Array, taught: Array, batch: Batch) -> tuple[Array, TokenScores]:
        """The summed KL(teacher || student), and the student's scores on the text."""
        own_head, teachers_head = cast_head(model), cast_head(model.teacher)
        vocab = own_head.kernel.shape[1]
        shared = min(vocab, teachers_head.kernel.shape[1])  # any rows beyond are only padding

        # The backward pass computes a chunk's logits again, so only one chunk's ever exist.
        @jax.checkpoint
        def compare(chunk: list[Array]) -> tuple[Array, TokenScores]:
            hidden, taught, targets, weights = chunk
            logits = own_head(hidden)  # [tokens, vocab]
            own = jax.nn.log_softmax(logits / self.temperature)[:, :shared]
            wanted = jax.nn.log_softmax(teachers_head(taught)[:, :shared] / self.temperature)
            divergences = (jnp.exp(wanted) * (wanted - own)).sum(1)
            chosen = jnp.take_along_axis(logits, targets[:, None], 1)[:, 0]
            losses = jax.nn.logsumexp(logits, 1) - chosen
            scores = token_scores(losses, logits.max(1) - chosen, vocab, weights)
            return jnp.where(weights > 0, divergences * weights, 0).sum(), scores

        is_cpu = kernels.platform() == "cpu"
        most = self.chunk_logits or (CHUNK_LOGITS if is_cpu else ACCELERATOR_CHUNK_LOGITS) // 4
        tokens = batch.targets.size
        chunks = ceil_div(tokens, max(most // vocab, 1))

        def in_chunks(x: Array) -> Array:
            x = lax.collapse(jnp.asarray(x), 0, 2)
            x = jnp.pad(x, [(0, -tokens % chunks)] + [(0, 0)] * (x.ndim - 1))
            return x.reshape(chunks, -1, *x.shape[1:])

        arrays = hidden, taught, batch.targets, batch.weights
        sums, scores = lax.map(compare, [in_chunks(x) for x in arrays])
        return sums.sum(), jax.tree.map(lambda x: x.ravel()[:tokens].reshape(batch.targets.shape), scores)
