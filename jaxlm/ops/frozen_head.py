"""The cross-entropy under a head that is not trained, in a form that suits a CPU.

Such a head has no gradient, and that of its input is the expected row of the head less the target's. So one pass over
blocks of the vocabulary gives both it and the loss, by a running softmax, and the logits never leave the cache.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlm.ops.cross_entropy import Sweep, swept
from jaxlm.ops.head import TokenScores, token_scores
from jaxlm.ops.head_chunks import Scorer, Weights

WORDS = 4096  # of the vocabulary in a block
# Tokens at once. Each product repacks its block, which many tokens repay; a few are for the last targets.
MANY, FEW = 512, 128


def score_tokens(
    hidden: Array, table: Array, bias: Array | None, targets: Array, weights: Array, *, vocab_axis: int
) -> tuple[Array, TokenScores]:
    """As `cross_entropy.score_tokens`. `table` is the head as it is stored. Only `hidden` gets a gradient."""
    hidden, table, bias, targets, weights = jax.tree.map(jnp.asarray, (hidden, table, bias, targets, weights))
    # Always some padding. A round that took the whole array would be hoisted out of its loop, and never skipped.
    length = (targets.size // FEW + 1) * FEW
    sizes = (MANY, FEW) if length > MANY else (FEW,)
    sweep = Sweep(functools.partial(_in_blocks, vocab_axis), sizes, length, trains_head=False)
    as_one_row = (lax.collapse(x, 0, 2)[None] for x in (hidden, targets, weights))
    total, scores = swept(sweep, (table, bias), *as_one_row)
    return total, jax.tree.map(lambda x: x.reshape(targets.shape), scores)


def _in_blocks(axis: int, head: Weights, with_grads: bool) -> Scorer:
    table, bias = head
    vocab = table.shape[axis]
    size = min(WORDS, vocab)

    def score(hidden: Array, targets: Array, weights: Array, head_grad: None) -> tuple:
        hidden = hidden.astype(table.dtype)

        def read(number: Array, so_far: tuple) -> tuple:
            # Over the words so far: the largest logit, the sum of exp(logit - top), the target's
            # logit, and the words' rows [tokens, width], weighted by exp(logit - top).
            old_top, total, chosen, expected = so_far
            start = jnp.minimum(number * size, vocab - size)  # the last block overlaps the one before
            block = lax.dynamic_slice_in_dim(table, start, size, axis)
            logits = jnp.tensordot(hidden, block, (1, 1 - axis), preferred_element_type=jnp.float32)
            if bias is not None:
                logits += lax.dynamic_slice_in_dim(bias, start, size)
            own = jnp.take_along_axis(logits, (targets - start)[:, None], 1, mode="clip")[:, 0]
            chosen = jnp.where(targets // size == number, own, chosen)
            if vocab % size:
                logits = jnp.where(start + jnp.arange(size) >= number * size, logits, -jnp.inf)
            top = jnp.maximum(old_top, logits.max(1))
            odds, fading = jnp.exp(logits - top[:, None]), jnp.exp(old_top - top)
            if with_grads:
                rows = jnp.tensordot(odds.astype(table.dtype), block, (1, axis), preferred_element_type=jnp.float32)
                expected = fading[:, None] * expected + rows
            return top, fading * total + odds.sum(1), chosen, expected

        zeros = jnp.zeros(len(hidden), jnp.float32)
        start = zeros - 1e30, zeros, zeros, jnp.zeros(hidden.shape, jnp.float32) if with_grads else None
        top, total, chosen, expected = lax.fori_loop(0, (vocab + size - 1) // size, read, start)
        scores = token_scores(jnp.log(total) + (top - chosen), top - chosen, vocab, weights)
        if expected is None:
            return scores, None, None
        wanted = jnp.moveaxis(jnp.take(table, targets, axis), axis, 0)
        return scores, (expected / total[:, None] - wanted) * weights[:, None], None

    return score
