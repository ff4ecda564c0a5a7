"""Rules that change the next token's scores, [rows, vocab]. A banned token's score is minus infinity."""

import jax
import jax.numpy as jnp
from jax import Array, lax


def penalise_repeats(scores: Array, tokens: Array, real: Array, penalty: float) -> Array:
    """`tokens` [rows, slots] is the text so far, in the slots where `real` is true."""
    seen = _mark(scores, tokens, real)
    return jnp.where(seen, jnp.where(scores < 0, scores * penalty, scores / penalty), scores)


def ban_repeated_ngrams(scores: Array, tokens: Array, real: Array, end: Array, size: int) -> Array:
    """Bans each token that has already followed the `size - 1` tokens before slot `end`."""
    follows = real
    for back in range(1, min(size, tokens.shape[1] + 1)):
        earlier, is_real = (jnp.pad(x, ((0, 0), (back, 0)))[:, : x.shape[1]] for x in (tokens, real))
        follows &= is_real & (earlier == tokens[:, end - back, None])
    return jnp.where(_mark(scores, tokens, follows), -jnp.inf, scores)


def ban(scores: Array, token_ids: tuple[int, ...], when: Array) -> Array:
    """`when` is bool [rows]."""
    return jnp.where(when[:, None] & _among(scores, token_ids), -jnp.inf, scores)


def force(scores: Array, token_ids: tuple[int, ...], when: Array) -> Array:
    return jnp.where(when[:, None], jnp.where(_among(scores, token_ids), 0.0, -jnp.inf), scores)


def keep_likeliest(scores: Array, top_k: int, top_p: float, at_least: int = 1) -> Array:
    """Top-k, then top-p among what is left."""
    vocab = scores.shape[-1]
    count = min(max(top_k, at_least), vocab) if top_k else vocab
    if count == vocab and top_p >= 1:
        return scores
    best = lax.top_k(scores, count)[0]  # [rows, count], descending
    if top_p < 1:
        probabilities = jax.nn.softmax(best)
        needed = (jnp.cumsum(probabilities, -1) - probabilities < top_p) | (jnp.arange(count) < at_least)
        best = jnp.where(needed, best, jnp.inf)
    return jnp.where(scores < best.min(-1, keepdims=True), -jnp.inf, scores)


def _mark(scores: Array, tokens: Array, where: Array) -> Array:
    """bool [rows, vocab]: the tokens in the chosen slots."""
    chosen = jnp.where(where, tokens, scores.shape[1])
    return jnp.zeros(scores.shape, bool).at[jnp.arange(len(tokens))[:, None], chosen].set(True, mode="drop")


def _among(scores: Array, token_ids: tuple[int, ...]) -> Array:
    return jnp.isin(jnp.arange(scores.shape[1]), jnp.array(token_ids))
