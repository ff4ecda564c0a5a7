"""One chunk of the head and the cross-entropy, in the forms that suit a CPU and an accelerator.

A form takes a head's `Weights`, and whether gradients are wanted. It returns a `Scorer`.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlm.ops import bfloat16_cpu
from jaxlm.ops.head import Head, TokenScores, token_scores

VOCAB_UNIT = 128  # tensor cores lose much of their rate on a size such as 50,257

Weights = tuple[Array, Array | None]  # a head's matrix, laid out as the form wants it, and its bias
# Takes hidden states [tokens, width], targets, their weights, and the head's float32 gradient so far, if it trains.
# Returns the scores, the hidden states' gradient, and the head's with this chunk's added.
Scorer = Callable[[Array, Array, Array, Any], tuple[TokenScores, Array | None, Any]]


def reference(logits: Array, targets: Array, weights: Array) -> TokenScores:
    vocab = logits.shape[-1]
    # A comparison, unlike a gather, has a gradient that fuses with the softmax's.
    chosen = jnp.where(targets[..., None] == jnp.arange(vocab), logits, 0).sum(-1)
    losses = jax.nn.logsumexp(logits, axis=-1) - chosen
    return token_scores(losses, logits.max(-1) - chosen, vocab, lax.stop_gradient(weights))


def on_cpu(head: Weights, with_grads: bool) -> Scorer:
    """For a kernel [width, vocab]. Differentiating `reference` would make three more arrays as large as the logits."""
    kernel, bias = head
    vocab = kernel.shape[1]

    def score(hidden: Array, targets: Array, weights: Array, head_grad: Any) -> tuple:
        logits = Head(kernel, bias)(hidden)
        if not with_grads:
            return reference(logits, targets, weights), None, None
        top = logits.max(1, keepdims=True)
        odds = jnp.exp(logits - top)
        total = odds.sum(1, keepdims=True)
        behind = (top - jnp.take_along_axis(logits, targets[:, None], 1))[:, 0]
        scores = token_scores(jnp.log(total[:, 0]) + behind, behind, vocab, weights)

        is_target = targets[:, None] == jnp.arange(vocab)
        logits_grad = (odds / total - is_target) * weights[:, None]
        operands = hidden.astype(kernel.dtype), kernel
        rounded = logits_grad.astype(kernel.dtype)  # or both products would run at float32's rate
        if bfloat16_cpu.applies_to(kernel):
            hidden_grad, kernel_grad = bfloat16_cpu.gradients(operands, rounded)
        else:
            hidden_grad, kernel_grad = jax.vjp(jnp.matmul, *operands)[1](rounded)
        if head_grad is not None:
            bias_grad = None if bias is None else logits_grad.sum(0)
            head_grad = jax.tree.map(jnp.add, head_grad, (kernel_grad, bias_grad))
        return scores, hidden_grad, head_grad

    return score


def lean(vocab: int, half_logits: bool, head: Weights, with_grads: bool) -> Scorer:
    """For a table [padded vocab, width] on an accelerator, where moving logits is the cost.

    In bfloat16 on a GPU, a logit costs 12 bytes of traffic. The product writes it in 16 bits, one pass
    finds the maximum, one writes exp(logit - maximum), and the gradient's two products read that. The
    logits' gradient is never written: each token's factor goes on the narrow side of those products,
    and the target's own term is added apart.
    """
    table, bias = head
    for_logits = table
    if half_logits and table.dtype == jnp.bfloat16:
        # GPT-2's logits lie near -100, where bfloat16's steps are 0.5. Taking the mean row from
        # every row changes no softmax and brings them under 32, where float16's steps are 1/64.
        for_logits = (table - table[:vocab].mean(0, dtype=jnp.float32)).astype(jnp.float16)
    stored = jnp.float16 if for_logits.dtype == jnp.float16 else jnp.float32

    def score(hidden: Array, targets: Array, weights: Array, head_grad: Any) -> tuple:
        column = targets[:, None]
        products = jnp.matmul(hidden.astype(for_logits.dtype), for_logits.T, preferred_element_type=stored)
        logits = products.astype(jnp.float32)
        chosen = jnp.take_along_axis(products, column, 1, mode="clip").astype(jnp.float32)
        if bias is not None:
            logits += bias
            chosen += bias[column]
        words = jnp.arange(len(table))
        logits = jnp.where(words < vocab, logits, -jnp.inf)

        top = logits.max(1, keepdims=True)
        # Without the target, so that 1 - p keeps its digits where the model is sure and right.
        odds = jnp.where(words == column, 0, jnp.exp(logits - top))
        others = odds.sum(1)
        behind = (top - chosen)[:, 0]
        total = others + jnp.exp(-behind)
        scores = token_scores(jnp.log(total) + behind, behind, vocab, weights)
        if not with_grads:
            return scores, None, None

        # The logits' gradient is odds * factor at the other words, and -lacking at the target.
        factor = (weights / total)[:, None]
        lacking = others[:, None] * factor
        odds = odds.astype(table.dtype)
        expected = jnp.matmul(odds, table, preferred_element_type=jnp.float32)
        hidden_grad = factor * expected - lacking * table[targets]
        if head_grad is None:
            return scores, hidden_grad, None
        table_grad, bias_grad = head_grad
        scaled = (factor * hidden).astype(odds.dtype)
        table_grad += jnp.matmul(odds.T, scaled, preferred_element_type=jnp.float32)
        table_grad = table_grad.at[targets].add(-lacking * hidden)
        if bias_grad is not None:
            bias_grad += (factor * odds).sum(0)
            bias_grad = bias_grad.at[targets].add(-lacking[:, 0])
        return scores, hidden_grad, (table_grad, bias_grad)

    return score
