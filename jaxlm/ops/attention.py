"""Dot-product attention with a mask, a bias and dropout."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm.ops.dropout import dropout
from jaxlm.ops.kernels import KernelUnavailable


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
    impl: str = "auto",
) -> Array:
    """Attends with a float32 softmax. A query that may see no key gets a finite, meaningless result.

    Args:
        queries: [batch, heads, time, head_dim].
        keys, values: [batch, heads, span, head_dim].
        mask: bool [batch, time, span], true where a query may see a key.
        bias: added to the scores; broadcasts to [batch, heads, time, span].
        scale: multiplies the scores. 1 / sqrt(head_dim) by default.
        impl: "plain", "cudnn" (fused, on an NVIDIA GPU) or "auto", which is plain.

    Returns:
        [batch, heads, time, head_dim].
    """
    scale = queries.shape[-1] ** -0.5 if scale is None else scale
    if impl == "cudnn":
        _require_cudnn(queries, dropout_rate if dropout_key is not None else 0)
        queries, keys, values = (x.swapaxes(1, 2) for x in (queries, keys, values))
        mask = mask | ~mask.any(-1, keepdims=True)  # a fused softmax over nothing need not be finite
        bias = None if bias is None else bias.astype(queries.dtype)
        mixed = jax.nn.dot_product_attention(
            queries, keys, values, bias, mask[:, None], scale=scale, implementation="cudnn"
        )
        return mixed.swapaxes(1, 2)
    if impl not in ("auto", "plain"):
        raise ValueError(f"Unknown attention impl {impl!r}. Choose from auto, plain, cudnn.")
    scores = jnp.einsum("bhtd,bhsd->bhts", queries * scale, keys, preferred_element_type=jnp.float32)
    if bias is not None:
        scores += bias
    weights = jax.nn.softmax(jnp.where(mask[:, None], scores, -1e30))
    weights = dropout(weights, dropout_rate, dropout_key)
    return jnp.einsum("bhts,bhsd->bhtd", weights.astype(values.dtype), values)


def _require_cudnn(queries: Array, dropout_rate: float) -> None:
    if jax.default_backend() != "gpu" or queries.dtype.itemsize != 2 or queries.shape[-1] % 8 or dropout_rate:
        raise KernelUnavailable(
            "cuDNN's attention needs an NVIDIA GPU, bfloat16, heads whose width is a multiple of 8, "
            "and no dropout on the attention weights."
        )
