import jax
import jax.numpy as jnp
import numpy as np

from jaxlm.ops import attention


def test_the_fused_call_is_given_the_right_layout_mask_bias_and_scale(monkeypatch):
    """cuDNN cannot run here, so JAX's own XLA form of the same call stands in for it."""
    fused, rng = jax.nn.dot_product_attention, np.random.default_rng(0)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda *x, scale, implementation: fused(*x, scale=scale))
    queries, keys, values = (jnp.asarray(rng.normal(size=(2, 3, n, 8)), jnp.bfloat16) for n in (5, 7, 7))
    mask, bias = (rng.random((2, 5, 7)) < 0.5) | (np.arange(7) == 0), jnp.asarray(rng.normal(size=(1, 3, 5, 7)))
    got, expected = (
        attention(queries, keys, values, jnp.asarray(mask), bias=bias, scale=0.5, impl=x) for x in ("cudnn", "plain")
    )
    np.testing.assert_allclose(np.float32(got), np.float32(expected), atol=0.03)
