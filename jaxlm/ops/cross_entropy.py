"""The output head and the cross-entropy in one operation: [tokens, vocab] logits never exist.

A loop scores one chunk of tokens at a time. The gradient of the losses' sum is taken in the same
loop, while a chunk's logits exist. Any other use of the tokens' losses costs a trained head one more
product, which computes those logits again.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jaxlm.ops import head_cpu, head_lean, kernels
from jaxlm.ops.head import Head, TokenScores, scores_with_rows

# Logits held at once. Fewer would starve the matrix products at a 50,000-word vocabulary.
CHUNK_LOGITS = 2**25
# An accelerator's products are so fast that adding many chunks' gradients would outlast them.
ACCELERATOR_CHUNK_LOGITS = 2**28


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Sweep:
    """All that is known before the arrays are."""

    size: int  # time steps in a chunk
    platform: str
    precision: str | None  # the caller's, which is gone when the backward pass is traced
    expects_sum: bool  # take the gradient of the losses' sum in the forward pass
    trains_head: bool = True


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
    batch, length = targets.shape
    platform = kernels.platform()
    if chunk_logits is None:
        chunk_logits = CHUNK_LOGITS if platform == "cpu" else ACCELERATOR_CHUNK_LOGITS
    chunks = min(length, math.ceil(batch * length * head.kernel.shape[1] / chunk_logits))
    if chunks == 1 and platform == "cpu":
        scores = head_cpu.scores(head(hidden), targets, weights)
        return scores.losses.sum(), scores
    sweep = _Sweep(math.ceil(length / chunks), platform, kernels.matmul_precision(), expects_sum)
    return _chunked(sweep, hidden, head, targets, weights)


def _run(
    sweep: _Sweep, hidden: Array, head: Head, targets: Array, weights: Array, *, with_grads: bool
) -> tuple[TokenScores, Any]:
    """The scores and, if asked, the gradients of the weighted losses' sum for (hidden, head)."""
    batch, length = targets.shape
    size, rows = sweep.size, jnp.arange(batch)[:, None]
    # Each row's targets move to its front, so that the loop can stop early. But a GPU would ask
    # its host at every round whether to go on.
    stops_early = sweep.platform != "gpu"
    order = jnp.argsort(weights == 0, axis=1, stable=True)
    needed = (weights != 0).sum(1).max() if stops_early else length

    def arranged(x: Array) -> Array:
        spare = [(0, 0), (0, -length % size)] + [(0, 0)] * (x.ndim - 2)
        return jnp.pad(x[rows, order] if stops_early else x, spare)

    def restored(x: Array) -> Array:
        return x[rows, jnp.argsort(order, axis=1)] if stops_early else x[:, :length]

    form: Any = head_cpu.Chunks(head)
    if sweep.platform != "cpu":
        form = head_lean.Chunks(head, half_logits=sweep.platform == "gpu")
    inputs = [arranged(x) for x in (hidden, targets, weights)]

    def score(number: Array, carry: tuple) -> tuple:
        scores, hidden_grad, head_grad = carry
        chunk = [lax.dynamic_slice_in_dim(x, number * size, size, 1) for x in inputs]

        def written(whole: Array, part: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(whole, part, number * size, 1)

        if with_grads:
            part, chunk_grad, head_grad = form.scores_and_gradients(*chunk, head_grad)
            hidden_grad = written(hidden_grad, chunk_grad)
        else:
            part = form.scores(*chunk)
        return jax.tree.map(written, scores, part), hidden_grad, head_grad

    zeros = jnp.zeros(inputs[1].shape, jnp.float32)
    hidden_grad = jnp.zeros_like(inputs[0]) if with_grads else None
    head_grad = form.zero_gradient() if with_grads and sweep.trains_head else None
    carry = TokenScores(zeros, zeros, zeros), hidden_grad, head_grad
    with jax.default_matmul_precision(sweep.precision):
        scores, hidden_grad, head_grad = lax.fori_loop(0, (needed + size - 1) // size, score, carry)
    if head_grad is not None:
        head_grad = jax.tree.map(lambda x, like: x.astype(like.dtype), form.whole(head_grad), head)
    scores, hidden_grad = jax.tree.map(restored, (scores, hidden_grad))
    return scores, (hidden_grad, head_grad)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _chunked(sweep: _Sweep, *arrays: Any) -> tuple[Array, TokenScores]:
    scores, _ = _run(sweep, *arrays, with_grads=False)
    return scores.losses.sum(), scores


def _forward(sweep: _Sweep, *primals: Any) -> tuple:
    trains_head = any(x is not None and x.perturbed for x in primals[1])
    sweep = dataclasses.replace(sweep, trains_head=trains_head)
    arrays = custom_vjp_primal_tree_values(primals)
    scores, grads = _run(sweep, *arrays, with_grads=sweep.expects_sum or not trains_head)
    return (scores.losses.sum(), scores), (sweep, arrays, grads)


def _backward(_: _Sweep, saved: tuple, cotangents: tuple[Any, TokenScores]) -> tuple:
    sweep, (hidden, head, targets, weights), grads = saved
    of_total, of_tokens = cotangents[0], cotangents[1].losses
    if isinstance(of_total, SymbolicZero):
        of_total = 0.0
    factors = of_total if isinstance(of_tokens, SymbolicZero) else of_total + of_tokens
    if not sweep.trains_head:  # each token's gradient is then its own, and is simply scaled
        grads = (grads[0] * jnp.expand_dims(factors, -1)).astype(hidden.dtype), None
    elif sweep.expects_sum and isinstance(of_tokens, SymbolicZero):
        grads = jax.tree.map(lambda grad: (grad * of_total).astype(grad.dtype), grads)
    else:
        grads = _run(sweep, hidden, head, targets, weights * factors, with_grads=True)[1]
    return *grads, None, None


_chunked.defvjp(_forward, _backward, symbolic_zeros=True)
