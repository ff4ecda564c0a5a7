"""The output head and the cross-entropy in one operation, so that [tokens, vocab] logits never exist."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

# Logits held at once: 128 MB in float32. Fewer would starve the matrix products at a 50,000-word vocabulary.
CHUNK_LOGITS = 2**25


class Head(NamedTuple):
    """A model's output projection."""

    kernel: Array  # [width, vocab]
    bias: Array | None = None  # [vocab]

    def __call__(self, hidden: Array) -> Array:
        """[..., width] -> float32 [..., vocab]."""
        rows = hidden.reshape(-1, hidden.shape[-1]).astype(self.kernel.dtype)
        logits = jnp.matmul(rows, self.kernel, preferred_element_type=jnp.float32)
        return (logits if self.bias is None else logits + self.bias).reshape(*hidden.shape[:-1], logits.shape[1])


def linear_cross_entropy(
    hidden: Array, head: Head, targets: Array, weights: Array, *, chunk_logits: int = CHUNK_LOGITS
) -> tuple[Array, Array]:
    """Scores `head(hidden)` against the targets, a chunk of time at once, skipping chunks that hold no target.

    Args:
        hidden: [batch, time, width].
        targets: int [batch, time].
        weights: [batch, time]; zero where there is no target. They get no gradient.
        chunk_logits: about how many logits to hold at once.

    Returns:
        The weighted sum of the losses, and each token's weighted loss, [batch, time], without gradient.
    """
    hidden, head, targets, weights = jax.tree.map(jnp.asarray, (hidden, head, targets, weights))
    batch, length = targets.shape
    chunks = min(length, -(-batch * length * head.kernel.shape[1] // chunk_logits))
    if chunks == 1:
        total, losses = reference_cross_entropy(hidden, head, targets, weights)
    else:
        total, losses = _chunked(-(-length // chunks), hidden, head, targets, weights)
    return total, lax.stop_gradient(losses)


def reference_cross_entropy(hidden: Array, head: Head, targets: Array, weights: Array) -> tuple[Array, Array]:
    """`linear_cross_entropy` with all the logits at once."""
    logits = head(hidden)  # [batch, time, vocab]
    # A comparison, unlike a gather, has a gradient that fuses with the softmax's.
    chosen = jnp.where(targets[..., None] == jnp.arange(logits.shape[-1]), logits, 0).sum(-1)
    losses = (jax.nn.logsumexp(logits, axis=-1) - chosen) * lax.stop_gradient(weights)
    return losses.sum(), losses


def _losses_and_gradient(logits: Array, targets: Array, weights: Array) -> tuple[Array, Array]:
    """Written out, since differentiating the reference would make three more arrays as large as the logits."""
    top = logits.max(-1, keepdims=True)
    odds, targets, weights = jnp.exp(logits - top), targets[..., None], weights[..., None]
    total = odds.sum(-1, keepdims=True)
    losses = (jnp.log(total) + (top - jnp.take_along_axis(logits, targets, -1))) * weights
    return losses[..., 0], (odds / total - (targets == jnp.arange(logits.shape[-1]))) * weights


def _sweep(size: int, hidden: Array, head: Head, targets: Array, weights: Array, *, with_grads: bool) -> tuple:
    """Returns the token losses and, if asked, the gradients of their sum for (hidden, head)."""
    batch, length = targets.shape
    # Each row's targets move to its front, so the loop can stop early. Rows stay apart, and so stay sharded.
    order = jnp.argsort(weights == 0, axis=1, stable=True)
    rows, spare = jnp.arange(batch)[:, None], -length % size
    hidden, targets, weights = (
        jnp.pad(x[rows, order], [(0, 0), (0, spare)] + [(0, 0)] * (x.ndim - 2)) for x in (hidden, targets, weights)
    )

    def score(i: Array, carry: tuple) -> tuple:
        losses, grads = carry
        x, y, w = (lax.dynamic_slice_in_dim(full, i * size, size, 1) for full in (hidden, targets, weights))
        if with_grads:
            logits, pull_back = jax.vjp(Head.__call__, head, x)
            part, logits_grad = _losses_and_gradient(logits, y, w)
            head_grad, x_grad = pull_back(logits_grad)
            hidden_grad = lax.dynamic_update_slice_in_dim(grads[0], x_grad, i * size, 1)
            grads = hidden_grad, jax.tree.map(jnp.add, grads[1], head_grad)
        else:
            _, part = reference_cross_entropy(x, head, y, w)
        return lax.dynamic_update_slice_in_dim(losses, part, i * size, 1), grads

    zeros = jnp.zeros_like(hidden), jax.tree.map(lambda x: jnp.zeros_like(x, jnp.float32), head)
    chunks = -(-(weights != 0).sum(1).max() // size)
    losses, grads = lax.fori_loop(0, chunks, score, (jnp.zeros(targets.shape, jnp.float32), with_grads and zeros))
    back = jnp.argsort(order, axis=1)
    if with_grads:
        grads = grads[0][rows, back], jax.tree.map(lambda grad, x: grad.astype(x.dtype), grads[1], head)
    return losses[rows, back], grads


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _chunked(size: int, hidden: Array, head: Head, targets: Array, weights: Array) -> tuple[Array, Array]:
    losses, _ = _sweep(size, hidden, head, targets, weights, with_grads=False)
    return losses.sum(), losses


def _chunked_forward(size: int, hidden: Array, head: Head, targets: Array, weights: Array) -> tuple:
    # Taking the gradient now, while a chunk's logits exist, saves computing them a second time.
    losses, grads = _sweep(size, hidden, head, targets, weights, with_grads=True)
    return (losses.sum(), losses), grads


def _chunked_backward(size: int, grads: tuple, cotangents: tuple[Array, Array]) -> tuple:
    return *jax.tree.map(lambda grad: (grad * cotangents[0]).astype(grad.dtype), grads), None, None


_chunked.defvjp(_chunked_forward, _chunked_backward)
