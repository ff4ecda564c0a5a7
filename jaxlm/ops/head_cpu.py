"""One chunk of the head and the cross-entropy on a CPU, with float32 logits."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlm.ops import bfloat16_cpu
from jaxlm.ops.head import Head, TokenScores, token_scores


def scores(logits: Array, targets: Array, weights: Array) -> TokenScores:
    """The reference."""
    vocab = logits.shape[-1]
    # A comparison, unlike a gather, has a gradient that fuses with the softmax's.
    chosen = jnp.where(targets[..., None] == jnp.arange(vocab), logits, 0).sum(-1)
    losses = jax.nn.logsumexp(logits, axis=-1) - chosen
    return token_scores(losses, logits.max(-1) - chosen, vocab, lax.stop_gradient(weights))


class Chunks(NamedTuple):
    """Hidden states are [batch, chunk, width]; targets and weights are [batch, chunk]."""

    head: Head

    def scores(self, hidden: Array, targets: Array, weights: Array) -> TokenScores:
        return scores(self.head(hidden), targets, weights)

    def scores_and_gradients(
        self, hidden: Array, targets: Array, weights: Array, head_grad: Head | None
    ) -> tuple[TokenScores, Array, Head | None]:
        """Written out: differentiating `scores` makes three more arrays as large as the logits."""
        logits = self.head(hidden)
        vocab = logits.shape[-1]
        top = logits.max(-1, keepdims=True)
        odds = jnp.exp(logits - top)
        total = odds.sum(-1, keepdims=True)
        behind = (top - jnp.take_along_axis(logits, targets[..., None], -1))[..., 0]
        found = token_scores(jnp.log(total[..., 0]) + behind, behind, vocab, weights)

        is_target = targets[..., None] == jnp.arange(vocab)
        logits_grad = (odds / total - is_target) * weights[..., None]
        hidden_grad, part = self._pulled_back(hidden, logits_grad)
        if head_grad is not None:
            head_grad = jax.tree.map(jnp.add, head_grad, part)
        return found, hidden_grad, head_grad

    def zero_gradient(self) -> Head:
        return jax.tree.map(lambda x: jnp.zeros_like(x, jnp.float32), self.head)

    def whole(self, head_grad: Head) -> Head:
        return head_grad

    def _pulled_back(self, hidden: Array, logits_grad: Array) -> tuple[Array, Head]:
        kernel, bias, _ = self.head
        rows, rows_grad = (x.reshape(-1, x.shape[-1]) for x in (hidden, logits_grad))
        operands = rows.astype(kernel.dtype), kernel
        rounded = rows_grad.astype(kernel.dtype)  # or both products would run at float32's rate
        if bfloat16_cpu.applies_to(kernel):
            hidden_grad, kernel_grad = bfloat16_cpu.gradients(operands, rounded)
        else:
            hidden_grad, kernel_grad = jax.vjp(jnp.matmul, *operands)[1](rounded)
        bias_grad = None if bias is None else rows_grad.sum(0)
        return hidden_grad.astype(hidden.dtype).reshape(hidden.shape), Head(kernel_grad, bias_grad)
