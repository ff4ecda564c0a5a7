"""One chunk of the head and the cross-entropy on an accelerator, where moving logits is the cost.

In bfloat16 on a GPU, a logit costs 12 bytes of traffic. The product writes it in 16 bits, one pass
finds the maximum, one writes exp(logit - maximum), and the gradient's two products read that. The
logits' gradient is never written: each token's factor goes on the narrow side of those products,
and the target's own term is added apart.
"""

import jax.numpy as jnp
from jax import Array

from jaxlm.ops.head import Head, TokenScores, token_scores

VOCAB_UNIT = 128  # tensor cores lose much of their rate on a size such as 50,257


class Chunks:
    """Hidden states are [batch, chunk, width]; targets and weights are [batch, chunk]."""

    def __init__(self, head: Head, *, half_logits: bool) -> None:
        self._vocab = head.kernel.shape[1]
        spare = -self._vocab % VOCAB_UNIT
        self._table = jnp.pad(head.kernel.T, ((0, spare), (0, 0)))  # [padded vocab, width]
        self._bias = None if head.bias is None else jnp.pad(head.bias, (0, spare))
        self._for_logits = self._table
        if half_logits and head.kernel.dtype == jnp.bfloat16:
            # GPT-2's logits lie near -100, where bfloat16's steps are 0.5. Taking the mean row from
            # every row changes no softmax and brings them under 32, where float16's steps are 1/64.
            centred = self._table - head.kernel.mean(1, dtype=jnp.float32)
            self._for_logits = centred.astype(jnp.float16)

    def scores(self, hidden: Array, targets: Array, weights: Array) -> TokenScores:
        return self._softmax(hidden, targets, weights)[0]

    def scores_and_gradients(
        self, hidden: Array, targets: Array, weights: Array, head_grad: Head | None
    ) -> tuple[TokenScores, Array, Head | None]:
        scores, odds, others, total = self._softmax(hidden, targets, weights)
        rows, targets = hidden.reshape(-1, hidden.shape[-1]), targets.ravel()
        # The logits' gradient is odds * factor at the other words, and -lacking at the target.
        factor = (weights.ravel() / total)[:, None]
        lacking = others[:, None] * factor
        odds = odds.astype(self._table.dtype)
        expected = jnp.matmul(odds, self._table, preferred_element_type=jnp.float32)
        rows_grad = factor * expected - lacking * self._table[targets]
        if head_grad is not None:
            table_grad, bias_grad, _ = head_grad
            scaled = (factor * rows).astype(odds.dtype)
            table_grad += jnp.matmul(odds.T, scaled, preferred_element_type=jnp.float32)
            table_grad = table_grad.at[targets].add(-lacking * rows)
            if bias_grad is not None:
                bias_grad += (factor * odds).sum(0)
                bias_grad = bias_grad.at[targets].add(-lacking[:, 0])
            head_grad = Head(table_grad, bias_grad)
        return scores, rows_grad.astype(hidden.dtype).reshape(hidden.shape), head_grad

    def zero_gradient(self) -> Head:
        """Laid out as the padded table is."""
        bias_grad = None if self._bias is None else jnp.zeros(len(self._bias), jnp.float32)
        return Head(jnp.zeros(self._table.shape, jnp.float32), bias_grad)

    def whole(self, head_grad: Head) -> Head:
        """The summed gradient, laid out as the head is."""
        table_grad, bias_grad, _ = head_grad
        bias_grad = None if bias_grad is None else bias_grad[: self._vocab]
        return Head(table_grad[: self._vocab].T, bias_grad)

    def _softmax(self, hidden: Array, targets: Array, weights: Array) -> tuple[TokenScores, Array, Array, Array]:
        """The scores, the other words' odds [tokens, padded vocab], their sum, and all words' sum."""
        rows = hidden.reshape(-1, hidden.shape[-1]).astype(self._for_logits.dtype)
        targets = targets.reshape(-1, 1)
        stored = jnp.float16 if rows.dtype == jnp.float16 else jnp.float32
        products = jnp.matmul(rows, self._for_logits.T, preferred_element_type=stored)
        logits = products.astype(jnp.float32)
        chosen = jnp.take_along_axis(products, targets, 1, mode="clip").astype(jnp.float32)
        if self._bias is not None:
            logits += self._bias
            chosen += self._bias[targets]
        words = jnp.arange(len(self._table))
        logits = jnp.where(words < self._vocab, logits, -jnp.inf)

        top = logits.max(1, keepdims=True)
        # Without the target, so that 1 - p keeps its digits where the model is sure and right.
        odds = jnp.where(words == targets, 0, jnp.exp(logits - top))
        others = odds.sum(1)
        behind = (top - chosen)[:, 0]
        total = others + jnp.exp(-behind)
        losses, behind = (x.reshape(weights.shape) for x in (jnp.log(total) + behind, behind))
        return token_scores(losses, behind, self._vocab, weights), odds, others, total
