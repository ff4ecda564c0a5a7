"""Rules that change the next token's scores, [rows, vocab]. A banned token's score is minus infinity."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

# How many of the best scores are sorted is a shape. The least of these that is enough is picked as the loop runs.
SORTED_COUNTS = (64, 256, 2048)


def penalise_repeats(scores: Array, tokens: Array, real: Array, penalty: ArrayLike) -> Array:
    """`tokens` [rows, slots] is the text so far, in the slots where `real` is true. Kept for released programs."""
    return penalise(scores, mark(tokens, real, scores.shape[1]), penalty)


def penalise(scores: Array, seen: Array, penalty: ArrayLike) -> Array:
    """`seen` is bool [rows, vocab]."""

    def penalised() -> Array:
        return jnp.where(seen, jnp.where(scores < 0, scores * penalty, scores / penalty), scores)

    return lax.cond(jnp.equal(penalty, 1), lambda: scores, penalised)


def ban_repeated_ngrams(scores: Array, tokens: Array, real: Array, end: Array, size: ArrayLike) -> Array:
    """Bans each token that has already followed the `size - 1` tokens before slot `end`."""
    slots = jnp.arange(tokens.shape[1])

    def narrow(back: Array, follows: Array) -> Array:
        earlier = jnp.maximum(slots - back, 0)
        return follows & (slots >= back) & real[:, earlier] & (tokens[:, earlier] == tokens[:, end - back, None])

    follows = lax.fori_loop(1, jnp.minimum(size, len(slots) + 1), narrow, real)
    return jnp.where(mark(tokens, follows, scores.shape[1]), -jnp.inf, scores)


def ban(scores: Array, token_ids: Any, when: Array) -> Array:
    """`when` is bool [rows]."""
    return jnp.where(when[:, None] & _among(scores, token_ids), -jnp.inf, scores)


def force(scores: Array, token_ids: Any, when: Array) -> Array:
    return jnp.where(when[:, None], jnp.where(_among(scores, token_ids), 0.0, -jnp.inf), scores)


def keep_likeliest(scores: Array, top_k: ArrayLike, top_p: ArrayLike, at_least: int = 1) -> Array:
    """Top-k, then top-p among what is left."""
    vocab = scores.shape[-1]
    count = jnp.where(top_k, jnp.minimum(jnp.maximum(top_k, at_least), vocab), vocab)

    def lowest_kept(sorted_count: int) -> Array:
        ranks = jnp.arange(sorted_count)
        best = jnp.where(ranks < count, lax.top_k(scores, sorted_count)[0], -jnp.inf)  # descending
        probabilities = jax.nn.softmax(best)
        in_top_p = (jnp.cumsum(probabilities, -1) - probabilities < top_p) | jnp.greater_equal(top_p, 1)
        needed = (ranks < count) & (in_top_p | (ranks < at_least))
        return jnp.where(needed, best, jnp.inf).min(-1, keepdims=True)

    def no_limit() -> Array:
        return jnp.full_like(scores[..., :1], -jnp.inf)

    sorted_counts = [*(x for x in SORTED_COUNTS if 2 * x < vocab), vocab]
    branches: list[Callable[[], Array]] = [*(functools.partial(lowest_kept, x) for x in sorted_counts), no_limit]
    keeps_all = (count == vocab) & jnp.greater_equal(top_p, 1)
    chosen = jnp.where(keeps_all, len(sorted_counts), (count > jnp.array(sorted_counts)).sum())
    return jnp.where(scores < lax.switch(chosen, branches), -jnp.inf, scores)


def mark(tokens: Array, where: Array, vocab: int) -> Array:
    """bool [rows, vocab]: the tokens in the chosen slots."""
    chosen = jnp.where(where, tokens, vocab)
    return jnp.zeros((len(tokens), vocab), bool).at[jnp.arange(len(tokens))[:, None], chosen].set(True, mode="drop")


def _among(scores: Array, token_ids: Any) -> Array:
    return jnp.isin(jnp.arange(scores.shape[1]), jnp.array(token_ids))
