"""The cross-entropy under a head that is not trained, in a form that suits a CPU.

Such a head has no gradient, and that of its input is the expected row of the head less the target's. So one pass over
blocks of the vocabulary gives both it and the loss, by a running softmax, and the logits never leave the cache.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlm.ops.head import TokenScores, token_scores

WORDS = 4096  # of the vocabulary in a block
# Tokens at once. Each product repacks its block, which many tokens repay; a few are for the last targets.
MANY, FEW = 512, 128


class _Running(NamedTuple):
    """Over the words so far. Each has the tokens first."""

    top: Array  # the largest logit
    total: Array  # of exp(logit - top)
    chosen: Array  # the target's logit
    expected: Array | None  # [tokens, width]: the words' rows, weighted by exp(logit - top)


def score_tokens(
    hidden: Array, table: Array, bias: Array | None, targets: Array, weights: Array, *, vocab_axis: int
) -> tuple[Array, TokenScores]:
    """As `cross_entropy.score_tokens`. `table` is the head as it is stored. Only `hidden` gets a gradient."""
    return _scored(vocab_axis, hidden, *jax.tree.map(jnp.asarray, (table, bias, targets, weights)))


def _through_vocabulary(
    axis: int, x: Array, table: Array, bias: Array | None, targets: Array, with_grad: bool
) -> _Running:
    """x is [tokens, width]."""
    vocab = table.shape[axis]
    size = min(WORDS, vocab)
    x = x.astype(table.dtype)

    def read(number: Array, so_far: _Running) -> _Running:
        start = jnp.minimum(number * size, vocab - size)  # the last block overlaps the one before
        block = lax.dynamic_slice_in_dim(table, start, size, axis)
        logits = jnp.tensordot(x, block, (1, 1 - axis), preferred_element_type=jnp.float32)
        if bias is not None:
            logits += lax.dynamic_slice_in_dim(bias, start, size)
        own = jnp.take_along_axis(logits, (targets - start)[:, None], 1, mode="clip")[:, 0]
        chosen = jnp.where(targets // size == number, own, so_far.chosen)
        if vocab % size:
            logits = jnp.where(start + jnp.arange(size) >= number * size, logits, -jnp.inf)
        top = jnp.maximum(so_far.top, logits.max(1))
        odds, fading = jnp.exp(logits - top[:, None]), jnp.exp(so_far.top - top)
        expected = so_far.expected
        if expected is not None:
            rows = jnp.tensordot(odds.astype(table.dtype), block, (1, axis), preferred_element_type=jnp.float32)
            expected = fading[:, None] * expected + rows
        return _Running(top, fading * so_far.total + odds.sum(1), chosen, expected)

    zeros = jnp.zeros(len(x), jnp.float32)
    start = _Running(zeros - 1e30, zeros, zeros, jnp.zeros(x.shape, jnp.float32) if with_grad else None)
    return lax.fori_loop(0, (vocab + size - 1) // size, read, start)


def _sweep(
    axis: int, hidden: Array, table: Array, bias: Array | None, targets: Array, weights: Array, *, with_grad: bool
) -> tuple[TokenScores, Array | None]:
    """The targets move to the front, so that tokens without one are skipped."""
    order = jnp.argsort(weights.ravel() == 0, stable=True)
    needed = (weights != 0).sum()

    def arranged(x: Array) -> Array:
        x = lax.collapse(x, 0, 2)[order]
        # Always some padding. A round that took the whole array would be hoisted out of its loop, and never skipped.
        return jnp.pad(x, [(0, FEW - len(x) % FEW)] + [(0, 0)] * (x.ndim - 1))

    def score(size: int, carry: tuple[Array, Any]) -> tuple[Array, Any]:
        done, results = carry
        x, y, w = (lax.dynamic_slice_in_dim(whole, done, size) for whole in inputs)
        top, total, chosen, expected = _through_vocabulary(axis, x, table, bias, y, with_grad)
        scores = token_scores(jnp.log(total) + (top - chosen), top - chosen, table.shape[axis], w)
        grad = None
        if expected is not None:
            wanted = jnp.moveaxis(jnp.take(table, y, axis), axis, 0)
            grad = ((expected / total[:, None] - wanted) * w[:, None]).astype(hidden.dtype)
        write = functools.partial(lax.dynamic_update_slice_in_dim, start_index=done, axis=0)
        return done + size, jax.tree.map(write, results, (scores, grad))

    inputs = [arranged(x) for x in (hidden, targets, weights)]
    zeros = jnp.zeros(len(inputs[0]), jnp.float32)
    carry: Any = 0, (TokenScores(zeros, zeros, zeros), jnp.zeros_like(inputs[0]) if with_grad else None)
    if len(zeros) > MANY:
        carry = lax.while_loop(lambda x: needed - x[0] > MANY - FEW, functools.partial(score, MANY), carry)
    _, results = lax.while_loop(lambda x: x[0] < needed, functools.partial(score, FEW), carry)
    return jax.tree.map(lambda x: x[jnp.argsort(order)].reshape(*targets.shape, *x.shape[1:]), results)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _scored(axis: int, hidden: Array, table: Array, bias: Any, targets: Array, weights: Array) -> tuple[Array, Any]:
    scores, _ = _sweep(axis, hidden, table, bias, targets, weights, with_grad=False)
    return scores.losses.sum(), scores


def _forward(axis: int, *arrays: Any) -> tuple[tuple[Array, TokenScores], Array | None]:
    scores, grad = _sweep(axis, *arrays, with_grad=True)
    return (scores.losses.sum(), scores), grad


def _backward(axis: int, grad: Array, cotangents: tuple[Array, TokenScores]) -> tuple[Array | None, ...]:
    of_total, of_scores = cotangents
    return (grad * (of_total + of_scores.losses)[..., None]).astype(grad.dtype), None, None, None, None


_scored.defvjp(_forward, _backward)
