"""Rules that change the next token's scores, [rows, vocab]. A banned token gets minus infinity.

None has a conditional, at which a GPU would wait for the host in every step.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike


def penalise(scores: Array, seen: Array, penalty: ArrayLike) -> Array:
    """`seen` is bool [rows, vocab]. A penalty of 1 changes nothing."""
    return jnp.where(seen, jnp.where(scores < 0, scores * penalty, scores / penalty), scores)


def ban_repeated_ngrams(scores: Array, tokens: Array, real: Array, end: Array, size: ArrayLike) -> Array:
    """Bans each token that has already followed the `size - 1` tokens before slot `end`."""
    slots = jnp.arange(tokens.shape[1])

    def narrow(back: Array, follows: Array) -> Array:
        earlier = jnp.maximum(slots - back, 0)
        is_same = tokens[:, earlier] == tokens[:, end - back, None]
        return follows & (slots >= back) & real[:, earlier] & is_same

    follows = lax.fori_loop(1, jnp.minimum(size, len(slots) + 1), narrow, real)
    return jnp.where(mark(tokens, follows, scores.shape[1]), -jnp.inf, scores)


def ban(scores: Array, token_ids: Any, when: Array) -> Array:
    """`when` is bool [rows]."""
    return jnp.where(when[:, None] & _among(scores, token_ids), -jnp.inf, scores)


def force(scores: Array, token_ids: Any, when: Array) -> Array:
    return jnp.where(when[:, None], jnp.where(_among(scores, token_ids), 0.0, -jnp.inf), scores)


def keep_likeliest(scores: Array, top_k: ArrayLike, top_p: ArrayLike, at_least: int, ranked: int) -> Array:
    """Top-k, then top-p among the rest. It sorts only the best `ranked`, which must be enough."""
    ranks = jnp.arange(min(ranked, scores.shape[-1]))
    in_top_k = jnp.equal(top_k, 0) | (ranks < jnp.maximum(top_k, at_least))
    best = jnp.where(in_top_k, lax.top_k(scores, len(ranks))[0], -jnp.inf)  # descending
    probabilities = jax.nn.softmax(best)
    likelier = jnp.cumsum(probabilities, -1) - probabilities
    in_top_p = (likelier < top_p) | jnp.greater_equal(top_p, 1)
    is_kept = in_top_k & (in_top_p | (ranks < at_least))
    lowest_kept = jnp.where(is_kept, best, jnp.inf).min(-1, keepdims=True)
    return jnp.where(scores < lowest_kept, -jnp.inf, scores)


def mark(tokens: Array, where: Array, vocab: int) -> Array:
    """bool [rows, vocab]: the tokens in the chosen slots."""
    rows, chosen = jnp.arange(len(tokens))[:, None], jnp.where(where, tokens, vocab)
    return jnp.zeros((len(tokens), vocab), bool).at[rows, chosen].set(True, mode="drop")


def _among(scores: Array, token_ids: Any) -> Array:
    return jnp.isin(jnp.arange(scores.shape[1]), jnp.array(token_ids))
