"""The output head and the cross-entropy in one operation, so that [tokens, vocab] logits never exist."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlm.ops import bfloat16_cpu, kernels

# Logits held at once: 128 MB in float32. Fewer would starve the matrix products at a 50,000-word vocabulary.
CHUNK_LOGITS = 2**25
# An accelerator's products are so fast that adding each chunk's part to the head's gradient would outlast them.
ACCELERATOR_CHUNK_LOGITS = 2**27
FROZEN_CHUNK_TOKENS = 128


class Head(NamedTuple):
    """A model's output projection."""

    kernel: Array  # [width, vocab]
    bias: Array | None = None  # [vocab]

    def __call__(self, hidden: Array) -> Array:
        """[..., width] -> float32 [..., vocab]."""
        rows = hidden.reshape(-1, hidden.shape[-1]).astype(self.kernel.dtype)
        logits = jnp.matmul(rows, self.kernel, preferred_element_type=jnp.float32)
        return (logits if self.bias is None else logits + self.bias).reshape(*hidden.shape[:-1], logits.shape[1])


class TokenScores(NamedTuple):
    """Each is float32 [batch, time], multiplied by the weights."""

    losses: Array
    hits: Array  # 1 where the target has the top logit


def linear_cross_entropy(
    hidden: Array, head: Head, targets: Array, weights: Array, *, chunk_logits: int | None = None
) -> tuple[Array, Array]:
    """Scores `head(hidden)` against the targets, a chunk of time at once.

    Args:
        hidden: [batch, time, width].
        targets: int [batch, time].
        weights: [batch, time]; zero where there is no target. They get no gradient.
        chunk_logits: about how many logits to hold at once.

    Returns:
        The weighted sum of the losses, and each token's weighted loss, [batch, time], without gradient.
    """
    total, scores = score_tokens(hidden, head, targets, weights, chunk_logits=chunk_logits)
    return total, scores.losses


def score_tokens(
    hidden: Array, head: Head, targets: Array, weights: Array, *, chunk_logits: int | None = None
) -> tuple[Array, TokenScores]:
    """As `linear_cross_entropy`, and with the hits."""
    hidden, head, targets, weights = jax.tree.map(jnp.asarray, (hidden, head, targets, weights))
    batch, length = targets.shape
    if chunk_logits is None:
        chunk_logits = CHUNK_LOGITS if kernels.platform() == "cpu" else ACCELERATOR_CHUNK_LOGITS
    chunks = min(length, math.ceil(batch * length * head.kernel.shape[1] / chunk_logits))
    if chunks == 1:
        scores = _scores(head(hidden), targets, weights)
        total = scores.losses.sum()
    else:
        total, scores = _chunked(math.ceil(length / chunks), hidden, head, targets, weights)
    return total, lax.stop_gradient(scores)


def chunk_for_frozen(head: Head) -> int | None:
    """The `chunk_logits` for an untrained head. Kept for released programs: `ops.frozen_head` is faster."""
    if kernels.platform() != "cpu":
        return None
    return min(max(FROZEN_CHUNK_TOKENS * head.kernel.shape[1], CHUNK_LOGITS // 8), CHUNK_LOGITS)


def reference_cross_entropy(hidden: Array, head: Head, targets: Array, weights: Array) -> tuple[Array, Array]:
    """`linear_cross_entropy` with all the logits at once. Kept for released programs."""
    losses = _scores(head(hidden), targets, weights).losses
    return losses.sum(), losses


def _scores(logits: Array, targets: Array, weights: Array) -> TokenScores:
    # A comparison, unlike a gather, has a gradient that fuses with the softmax's.
    chosen = jnp.where(targets[..., None] == jnp.arange(logits.shape[-1]), logits, 0).sum(-1)
    losses = jax.nn.logsumexp(logits, axis=-1) - chosen
    return token_scores(losses, chosen == logits.max(-1), logits.shape[-1], lax.stop_gradient(weights))


def _scores_and_gradient(logits: Array, targets: Array, weights: Array) -> tuple[TokenScores, Array]:
    """Written out, since differentiating the reference would make three more arrays as large as the logits."""
    vocab = logits.shape[-1]
    top = logits.max(-1, keepdims=True)
    odds = jnp.exp(logits - top)
    total = odds.sum(-1, keepdims=True)
    behind = (top - jnp.take_along_axis(logits, targets[..., None], -1))[..., 0]
    gradient = (odds / total - (targets[..., None] == jnp.arange(vocab))) * weights[..., None]
    return token_scores(jnp.log(total[..., 0]) + behind, behind == 0, vocab, weights), gradient


def token_scores(losses: Array, is_top: Array, vocab: int, weights: Array) -> TokenScores:
    """Where all logits are equal, as under a head of zeros, no target is a hit."""
    stands_out = losses < math.log(vocab) - 1e-4
    return TokenScores(losses * weights, jnp.where(is_top & stands_out, weights, 0).astype(jnp.float32))


def _pulled_back(head: Head, hidden: Array, logits_grad: Array) -> tuple[Array, Head]:
    """The gradients of `head(hidden)`. Left in float32, `logits_grad` would slow both products to that type's rate."""
    rows, rows_grad = (x.reshape(-1, x.shape[-1]) for x in (hidden, logits_grad))
    operands, rounded = (rows.astype(head.kernel.dtype), head.kernel), rows_grad.astype(head.kernel.dtype)
    if bfloat16_cpu.applies_to(head.kernel):
        hidden_grad, kernel_grad = bfloat16_cpu.gradients(operands, rounded)
    else:
        hidden_grad, kernel_grad = jax.vjp(jnp.matmul, *operands)[1](rounded)
    bias_grad = None if head.bias is None else rows_grad.sum(0)
    return hidden_grad.astype(hidden.dtype).reshape(hidden.shape), Head(kernel_grad, bias_grad)


def _sweep(size: int, hidden: Array, head: Head, targets: Array, weights: Array, *, with_grads: bool) -> tuple:
    """Returns the `TokenScores` and, if asked, the gradients of the losses' sum for (hidden, head)."""
    batch, length = targets.shape
    rows = jnp.arange(batch)[:, None]
    # Each row's targets move to its front, so the loop can stop early. But a GPU would ask its host at every round.
    stops_early = kernels.platform() != "gpu"
    order = jnp.argsort(weights == 0, axis=1, stable=True)
    needed = (weights != 0).sum(1).max() if stops_early else length

    def arranged(x: Array) -> Array:
        spare = [(0, 0), (0, -length % size)] + [(0, 0)] * (x.ndim - 2)
        return jnp.pad(x[rows, order] if stops_early else x, spare)

    def restored(x: Array) -> Array:
        return x[rows, jnp.argsort(order, axis=1)] if stops_early else x[:, :length]

    hidden, targets, weights = map(arranged, (hidden, targets, weights))

    def score(i: Array, carry: tuple) -> tuple:
        scores, grads = carry
        x, y, w = (lax.dynamic_slice_in_dim(full, i * size, size, 1) for full in (hidden, targets, weights))
        if with_grads:
            part, logits_grad = _scores_and_gradient(head(x), y, w)
            x_grad, head_grad = _pulled_back(head, x, logits_grad)
            hidden_grad = lax.dynamic_update_slice_in_dim(grads[0], x_grad, i * size, 1)
            grads = hidden_grad, jax.tree.map(jnp.add, grads[1], head_grad)
        else:
            part = _scores(head(x), y, w)
        return jax.tree.map(
            lambda old, new: lax.dynamic_update_slice_in_dim(old, new, i * size, 1), scores, part
        ), grads

    grads = None
    if with_grads:
        grads = jnp.zeros_like(hidden), jax.tree.map(lambda x: jnp.zeros_like(x, jnp.float32), head)
    chunks = (needed + size - 1) // size
    zeros = jnp.zeros(targets.shape, jnp.float32)
    scores, grads = lax.fori_loop(0, chunks, score, (TokenScores(zeros, zeros), grads))
    if grads is not None:
        grads = restored(grads[0]), jax.tree.map(lambda grad, x: grad.astype(x.dtype), grads[1], head)
    return jax.tree.map(restored, scores), grads


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _chunked(size: int, hidden: Array, head: Head, targets: Array, weights: Array) -> tuple[Array, TokenScores]:
    scores, _ = _sweep(size, hidden, head, targets, weights, with_grads=False)
    return scores.losses.sum(), scores


def _chunked_forward(size: int, hidden: Array, head: Head, targets: Array, weights: Array) -> tuple:
    # Taking the gradient now, while a chunk's logits exist, saves computing them a second time.
    scores, grads = _sweep(size, hidden, head, targets, weights, with_grads=True)
    return (scores.losses.sum(), scores), grads


def _chunked_backward(size: int, grads: tuple, cotangents: tuple[Array, TokenScores]) -> tuple:
    return *jax.tree.map(lambda grad: (grad * cotangents[0]).astype(grad.dtype), grads), None, None


_chunked.defvjp(_chunked_forward, _chunked_backward)
