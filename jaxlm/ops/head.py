"""A model's output head, and what scoring its logits gives."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

_NEVER = -1e9  # a logit that takes no probability


class Rows(NamedTuple):
    """What LoRA adds to a few tokens' rows of a frozen table."""

    ids: Array  # [count], all different
    change: Array  # [count, width]


class Head(NamedTuple):
    """A model's output projection."""

    kernel: Array  # [width, vocab]
    bias: Array | None = None  # [vocab]
    rows: Rows | None = None

    def __call__(self, hidden: Array) -> Array:
        """[..., width] -> float32 [..., vocab]."""
        rows = hidden.reshape(-1, hidden.shape[-1]).astype(self.kernel.dtype)
        logits = jnp.matmul(rows, self.kernel, preferred_element_type=jnp.float32)
        return self.completed(logits, rows).reshape(*hidden.shape[:-1], logits.shape[1])

    def completed(self, products: Array, hidden: Array) -> Array:
        """The logits, from `hidden @ kernel`, which is [tokens, vocab]."""
        if self.rows is not None:
            products = products.at[:, self.rows.ids].add(_products(hidden, self.rows.change))
        return products if self.bias is None else products + self.bias


class TokenScores(NamedTuple):
    """Each is float32 [batch, time]. The first two are multiplied by the weights."""

    losses: Array
    hits: Array  # 1 where the target has the top logit. They have no gradient.
    behind: Array  # the top logit less the target's


def token_scores(losses: Array, behind: Array, vocab: int, weights: Array) -> TokenScores:
    """Where all logits are equal, as under a head of zeros, no target is a hit."""
    stands_out = losses < math.log(vocab) - 1e-4
    hits = jnp.where((behind <= 0) & stands_out, weights, 0).astype(jnp.float32)
    return TokenScores(losses * weights, hits, lax.stop_gradient(behind))


def scores_with_rows(
    score: Callable[[Array, Head, Array, Array], tuple[Array, TokenScores]],
    hidden: Array,
    head: Head,
    targets: Array,
    weights: Array,
) -> tuple[Array, TokenScores]:
    """Scores a head that has `rows`, with no copy of its kernel and no gradient for that.

    `score` takes the softmax over all the other tokens. These few are then joined to it.
    """
    assert head.rows is not None
    ids, vocab = head.rows.ids, head.kernel.shape[1]
    bias = jnp.zeros(vocab) if head.bias is None else head.bias
    own = _products(hidden, head.kernel[:, ids].T) + _products(hidden, head.rows.change) + bias[ids]
    is_target = targets[..., None] == ids
    is_own = is_target.any(-1)

    # A target among the few is swapped for another token, whose loss reveals the others' sum.
    another = jnp.ones(len(ids) + 1, bool).at[ids].set(False, mode="drop").argmax()
    swapped = jnp.where(is_own, another, targets)
    bias = bias.at[ids].set(_NEVER)
    counts = (weights != 0).astype(jnp.float32)
    _, others = score(hidden, Head(head.kernel, bias), swapped, counts)
    columns = jnp.moveaxis(head.kernel[:, swapped], 0, -1)
    known = (hidden.astype(columns.dtype).astype(jnp.float32) * columns).sum(-1) + bias[swapped]

    own -= known[..., None]  # from here on, every logit is relative to the swapped target's
    chosen = jnp.where(is_target, own, 0).sum(-1)
    losses = jnp.logaddexp(others.losses, jax.nn.logsumexp(own, -1)) - chosen
    behind = jnp.maximum(others.behind, own.max(-1)) - chosen
    scores = token_scores(losses, behind, vocab, lax.stop_gradient(weights))
    return scores.losses.sum(), scores


def _products(hidden: Array, rows: Array) -> Array:
    return jnp.matmul(hidden.astype(rows.dtype), rows.T, preferred_element_type=jnp.float32)
