"""Dot-product attention with a mask, a bias and dropout."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm.ops.dropout import dropout


def attention(
    queries: Array,
    keys: Array,
    values: Array,
    mask: Array,
    *,
    bias: Array | None = None,
    scale: float | None = None,
    dropout_rate: float = 0.0,
    dropout_key: Array | None = None,
) -> Array:
    """Attends with a float32 softmax. A query that may see no key gets a finite, meaningless result.

    Args:
        queries: [batch, heads, time, head_dim].
        keys, values: [batch, heads, span, head_dim].
        mask: bool [batch, time, span], true where a query may see a key.
        bias: added to the scores; broadcasts to [batch, heads, time, span].
        scale: multiplies the scores. 1 / sqrt(head_dim) by default.

    Returns:
        [batch, heads, time, head_dim].
    """
    scale = queries.shape[-1] ** -0.5 if scale is None else scale
    scores = jnp.einsum("bhtd,bhsd->bhts", queries * scale, keys, preferred_element_type=jnp.float32)
    if bias is not None:
        scores += bias
    weights = jax.nn.softmax(jnp.where(mask[:, None], scores, -1e30))
    weights = dropout(weights, dropout_rate, dropout_key)
    return jnp.einsum("bhts,bhsd->bhtd", weights.astype(values.dtype), values)
