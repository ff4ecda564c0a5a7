"""Dot-product attention, and its plain reference."""

import jax.numpy as jnp
from jax import Array, lax

from jaxlm.ops import kernels
from jaxlm.ops.dropout import dropout
from jaxlm.ops.mask import Mask

# What every kernel is given: queries, keys, values, the mask, any bias, and dropout's key.
Arrays = tuple[Array, Array, Array, Mask | Array, Array | None, Array | None]

HIDDEN = -1e30  # the score of a key that is not seen. Minus infinity would give NaN in a row that sees none.
# Up to this many scores a head, the plain form is the faster, and its memory is of no concern.
MOST_PLAIN_SCORES = 512 * 512
LEAST_HALVED = 256  # from this length on, a CPU gains by skipping the quarter of the scores that causality hides


def attention(
    queries: Array,
    keys: Array,
    values: Array,
    mask: Mask | Array,
    *,
    bias: Array | None = None,
    scale: float | None = None,
    dropout_rate: float = 0.0,
    dropout_key: Array | None = None,
    impl: str = "auto",
) -> Array:
    """Attends with a float32 softmax. A query that may see no key gets zeros.

    Args:
        queries: [batch, heads, time, head_dim].
        keys, values: [batch, key heads, span, head_dim]. If they have fewer heads, consecutive query heads share one.
        mask: a `Mask`. A bool [batch, time, span] array also serves, but rules out the kernels of linear memory.
        bias: added to the scores; broadcasts to [batch, heads, time, span]. It too rules them out.
        scale: multiplies the scores. 1 / sqrt(head_dim) by default.
        impl: a kernel of `kernels.TABLE`.

    Returns:
        [batch, heads, time, head_dim].
    """
    if queries.shape[1] % keys.shape[1]:
        raise ValueError(f"{queries.shape[1]} query heads cannot share {keys.shape[1]} key heads evenly.")
    if scale is None:
        scale = queries.shape[-1] ** -0.5
    if dropout_key is None or dropout_rate == 0:
        dropout_key, dropout_rate = None, 0.0
    dtype = values.dtype
    if queries.shape[2] > kernels.FEW_TOKENS and kernels.may_round_to_bfloat16():
        queries, keys, values = (x.astype(jnp.bfloat16) for x in (queries, keys, values))

    name = f"attention {queries.dtype} {list(queries.shape)} on {list(keys.shape)}, "
    name += mask.describe() if isinstance(mask, Mask) else "dense mask"
    if bias is not None:
        name += ", bias"
    if dropout_rate:
        name += ", dropout"
    arrays = queries, keys, values, mask, bias, dropout_key
    return kernels.run("attention", impl, name, *arrays, scale=scale, rate=dropout_rate).astype(dtype)


def plain(arrays: Arrays, *, scale: float, rate: float) -> Array:
    """The reference, with all the scores at once."""
    queries, keys, values, mask, bias, key = arrays
    odds, share = _odds(queries, keys, mask, bias, scale)
    odds = dropout(odds, rate, key).astype(values.dtype)
    mixed = jnp.einsum("bhts,bhsd->bhtd", by_key_head(odds, keys), values).reshape(*queries.shape[:3], -1)
    # Normalising the result, not the weights, spares both passes a trip over the scores.
    return (mixed * share).astype(values.dtype)


def attention_map(queries: Array, keys: Array, mask: Mask | Array, bias: Array | None, scale: float | None) -> Array:
    """float32 [batch, heads, time, span]: the weight that each query gives each key."""
    odds, share = _odds(queries, keys, mask, bias, queries.shape[-1] ** -0.5 if scale is None else scale)
    return odds * share


def _odds(queries: Array, keys: Array, mask: Mask | Array, bias: Array | None, scale: float) -> tuple[Array, Array]:
    """The softmax as a product: odds [batch, heads, time, span], and 1 over their sum, or 0 if no key is seen."""
    visible = (mask.dense() if isinstance(mask, Mask) else mask)[:, None]  # [batch, 1, time, span]
    grouped = by_key_head(queries * scale, keys)
    scores = jnp.einsum("bhtd,bhsd->bhts", grouped, keys, preferred_element_type=jnp.float32)
    scores = scores.reshape(*queries.shape[:3], -1)
    if bias is not None:
        scores += bias
    scores += jnp.where(visible, 0, HIDDEN)
    odds = jnp.exp(scores - lax.stop_gradient(scores.max(-1, keepdims=True)))
    return odds, jnp.where(visible.any(-1, keepdims=True), 1 / odds.sum(-1, keepdims=True), 0)


def by_key_head(x: Array, keys: Array) -> Array:
    """[batch, heads, time, n] -> [batch, key heads, group * time, n], so that heads that share keys are one product."""
    return x.reshape(*keys.shape[:2], -1, x.shape[-1])


def plain_or_blockwise(arrays: Arrays, **options: float) -> Array:
    """What "auto" does on any device."""
    queries, keys, values, mask, bias, key = arrays
    form = portable_form(queries, keys, mask, bias)
    is_worth_halving = queries.shape[2] == keys.shape[2] >= LEAST_HALVED and kernels.platform() == "cpu"
    may_halve = is_worth_halving and form == "plain" and bias is None and key is None
    if not (may_halve and isinstance(mask, Mask) and mask.causal and mask.start is None):
        return kernels.TABLE["attention"][form](*arrays, **options)
    # The first half of the queries sees only the first half of the keys.
    half, visible = queries.shape[2] // 2, mask.dense()
    first = queries[:, :, :half], keys[:, :, :half], values[:, :, :half], visible[:, :half, :half]
    second = queries[:, :, half:], keys, values, visible[:, half:]
    return jnp.concatenate([plain((*part, None, None), **options) for part in (first, second)], 2)


def portable_form(queries: Array, keys: Array, mask: Mask | Array, bias: Array | None) -> str:
    time, span = queries.shape[2], keys.shape[2]
    is_short = time <= kernels.FEW_TOKENS or time * span <= MOST_PLAIN_SCORES
    return "plain" if is_short or bias is not None or not isinstance(mask, Mask) else "blockwise"
