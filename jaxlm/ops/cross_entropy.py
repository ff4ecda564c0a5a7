"""The output head and the cross-entropy in one operation: [tokens, vocab] logits never exist.

A loop scores one chunk of tokens at a time. The gradient of the losses' sum is taken in the same
loop, while a chunk's logits exist. Any other use of the tokens' losses costs a trained head one more
product, which computes those logits again.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jaxlm.ops import head_chunks, kernels
from jaxlm.ops.head import Head, TokenScores, scores_with_rows
from jaxlm.ops.head_chunks import VOCAB_UNIT, Scorer, Weights
from jaxlm.ops.padding import padded

# Logits held at once. Fewer would starve the matrix products at a 50,000-word vocabulary.
CHUNK_LOGITS = 2**25
# An accelerator's products are so fast that adding many chunks' gradients would outlast them.
ACCELERATOR_CHUNK_LOGITS = 2**28


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Sweep:
    """All that is known before the arrays are."""

    form: Callable[[Weights, bool], Scorer]
    sizes: tuple[int, ...]  # time steps in a chunk. A smaller size takes what the one before leaves.
    length: int  # of a row with its padding
    stops_early: bool = True  # each row's targets move to its front, and the loop ends with them
    expects_sum: bool = True  # take the gradient of the losses' sum in the forward pass
    trains_head: bool = True
    # The caller's, which is gone when the backward pass is traced.
    precision: str | None = dataclasses.field(default_factory=kernels.matmul_precision)


def linear_cross_entropy(
    hidden: Array, head: Head, targets: Array, weights: Array, *, chunk_logits: int | None = None
) -> tuple[Array, Array]:
    """Scores `head(hidden)` against the targets.

    Args:
        hidden: [batch, time, width].
        targets: int [batch, time].
        weights: [batch, time]; zero where there is no target. They get no gradient.
        chunk_logits: about how many logits to hold at once.

    Returns:
        The weighted sum of the losses, and each token's weighted loss, [batch, time].
    """
    total, scores = score_tokens(hidden, head, targets, weights, chunk_logits=chunk_logits)
    return total, scores.losses


def token_log_probs(
    hidden: Array,
    head: Head,
    targets: Array,
    weights: Array | None = None,
    *,
    chunk_logits: int | None = None,
) -> Array:
    """float32 [batch, time]: each target's log-probability times its weight, with a gradient."""
    if weights is None:
        weights = jnp.ones(jnp.shape(targets))
    _, scores = score_tokens(hidden, head, targets, weights, chunk_logits=chunk_logits, expects_sum=False)
    return -scores.losses


def score_tokens(
    hidden: Array,
    head: Head,
    targets: Array,
    weights: Array,
    *,
    chunk_logits: int | None = None,
    expects_sum: bool = True,
) -> tuple[Array, TokenScores]:
    """As `linear_cross_entropy`, with the hits. `expects_sum` is a hint: only the sum is minimised."""
    hidden, head, targets, weights = jax.tree.map(jnp.asarray, (hidden, head, targets, weights))
    if head.rows is not None:
        score = functools.partial(score_tokens, chunk_logits=chunk_logits, expects_sum=False)
        return scores_with_rows(score, hidden, head, targets, weights)
    length, vocab = targets.shape[1], head.kernel.shape[1]
    platform = kernels.platform()
    if chunk_logits is None:
        chunk_logits = CHUNK_LOGITS if platform == "cpu" else ACCELERATOR_CHUNK_LOGITS
    chunks = min(length, math.ceil(targets.size * vocab / chunk_logits))
    if chunks == 1 and platform == "cpu":
        scores = head_chunks.reference(head(hidden), targets, weights)
        return scores.losses.sum(), scores

    form: Callable = head_chunks.on_cpu
    laid_out = head.kernel, head.bias
    if platform != "cpu":
        form = functools.partial(head_chunks.lean, vocab, platform == "gpu")
        laid_out = jax.tree.map(lambda x: padded(x.T, {0: VOCAB_UNIT}), laid_out)
    size = math.ceil(length / chunks)
    stops_early = platform != "gpu"  # a GPU would ask its host at every round whether to go on
    sweep = Sweep(form, (size,), size * math.ceil(length / size), stops_early, expects_sum)
    return swept(sweep, laid_out, hidden, targets, weights)


def _run(
    sweep: Sweep, head: Weights, hidden: Array, targets: Array, weights: Array, *, with_grads: bool
) -> tuple[TokenScores, Any]:
    """The scores and, if asked, the gradients of the weighted losses' sum for (head, hidden)."""
    batch, length = targets.shape
    rows, order = jnp.arange(batch)[:, None], jnp.argsort(weights == 0, axis=1, stable=True)
    needed = (weights != 0).sum(1).max() if sweep.stops_early else length
    score = sweep.form(head, with_grads)

    def arranged(x: Array) -> Array:
        return padded(x[rows, order] if sweep.stops_early else x, {1: sweep.length})

    def restored(x: Array) -> Array:
        return x[rows, jnp.argsort(order, axis=1)] if sweep.stops_early else x[:, :length]

    def step(first: Any, size: int, number: Array, carry: tuple) -> tuple:
        def written(whole: Array, part: Array) -> Array:
            part = part.astype(whole.dtype).reshape(batch, size, *whole.shape[2:])
            return lax.dynamic_update_slice_in_dim(whole, part, start, 1)

        *by_token, head_grad = carry
        start = first + number * size
        chunk = (lax.dynamic_slice_in_dim(x, start, size, 1) for x in inputs)
        hidden, targets, weights = (lax.collapse(x, 0, 2) for x in chunk)
        *parts, head_grad = score(hidden, targets, weights, head_grad)
        return *jax.tree.map(written, by_token, parts), head_grad

    inputs = [arranged(x) for x in (hidden, targets, weights)]
    zeros = jnp.zeros((batch, sweep.length), jnp.float32)
    hidden_grad = jnp.zeros_like(inputs[0]) if with_grads else None
    head_grad = None
    if with_grads and sweep.trains_head:
        head_grad = jax.tree.map(lambda x: jnp.zeros_like(x, jnp.float32), head)
    carry = TokenScores(zeros, zeros, zeros), hidden_grad, head_grad
    done: Any = 0
    with jax.default_matmul_precision(sweep.precision):
        for size in sweep.sizes:
            # What is left is rounded up to the smallest size, and this size takes all that it can of that.
            rounds = (needed - done + sweep.sizes[-1] - 1) // size
            carry = lax.fori_loop(0, rounds, functools.partial(step, done, size), carry)
            done += rounds * size
    scores, hidden_grad, head_grad = carry
    if head_grad is not None:
        head_grad = jax.tree.map(lambda x, like: x.astype(like.dtype), head_grad, head)
    scores, hidden_grad = jax.tree.map(restored, (scores, hidden_grad))
    return scores, (head_grad, hidden_grad)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def swept(sweep: Sweep, *arrays: Any) -> tuple[Array, TokenScores]:
    """As `score_tokens`, from the head's `Weights`, hidden states, targets and weights."""
    scores, _ = _run(sweep, *arrays, with_grads=False)
    return scores.losses.sum(), scores


def _forward(sweep: Sweep, *primals: Any) -> tuple:
    trains_head = sweep.trains_head and any(x is not None and x.perturbed for x in primals[0])
    sweep = dataclasses.replace(sweep, trains_head=trains_head)
    arrays = custom_vjp_primal_tree_values(primals)
    scores, grads = _run(sweep, *arrays, with_grads=sweep.expects_sum or not trains_head)
    return (scores.losses.sum(), scores), (sweep, arrays, grads)


def _backward(_: Sweep, saved: tuple, cotangents: tuple[Any, TokenScores]) -> tuple:
    sweep, (head, hidden, targets, weights), grads = saved
    of_total, of_tokens = cotangents[0], cotangents[1].losses
    if isinstance(of_total, SymbolicZero):
        of_total = 0.0
    factors = of_total if isinstance(of_tokens, SymbolicZero) else of_total + of_tokens
    if not sweep.trains_head:  # each token's gradient is then its own, and is simply scaled
        grads = None, (grads[1] * jnp.expand_dims(factors, -1)).astype(hidden.dtype)
    elif sweep.expects_sum and isinstance(of_tokens, SymbolicZero):
        grads = jax.tree.map(lambda grad: (grad * of_total).astype(grad.dtype), grads)
    else:
        grads = _run(sweep, head, hidden, targets, weights * factors, with_grads=True)[1]
    return *grads, None, None


swept.defvjp(_forward, _backward, symbolic_zeros=True)
