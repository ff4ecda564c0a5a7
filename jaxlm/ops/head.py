"""A model's output head, and what scoring its logits gives."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class Head(NamedTuple):
    """A model's output projection."""

    kernel: Array  # [width, vocab]
    bias: Array | None = None  # [vocab]

    def __call__(self, hidden: Array) -> Array:
        """[..., width] -> float32 [..., vocab]."""
        rows = hidden.reshape(-1, hidden.shape[-1]).astype(self.kernel.dtype)
        logits = jnp.matmul(rows, self.kernel, preferred_element_type=jnp.float32)
        if self.bias is not None:
            logits += self.bias
        return logits.reshape(*hidden.shape[:-1], logits.shape[1])


class TokenScores(NamedTuple):
    """Each is float32 [batch, time], multiplied by the weights."""

    losses: Array
    hits: Array  # 1 where the target has the top logit. They have no gradient.


def token_scores(losses: Array, is_top: Array, vocab: int, weights: Array) -> TokenScores:
    """Where all logits are equal, as under a head of zeros, no target is a hit."""
    stands_out = losses < math.log(vocab) - 1e-4
    hits = jnp.where(is_top & stands_out, weights, 0).astype(jnp.float32)
    return TokenScores(losses * weights, hits)
