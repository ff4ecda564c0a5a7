import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxlm.models.layers import Linear
from jaxlm.ops import bfloat16_cpu
from jaxlm.ops.cross_entropy import Head, linear_cross_entropy


def drawn(*shapes):
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.normal(size=shape), jnp.bfloat16) for shape in shapes]


def assert_rounds_from(got, exact):
    assert got.dtype == jnp.bfloat16
    np.testing.assert_allclose(np.asarray(got, np.float64), exact, rtol=2**-8, atol=1e-5)


@pytest.mark.parametrize("count", [1, 40])
def test_a_product_and_its_gradients_are_the_float64_ones_rounded(count):
    arrays = drawn((count, 24), (24, 24), (count, 24))
    with bfloat16_cpu.fast_backward():
        result, pull_back = jax.vjp(bfloat16_cpu.product, *arrays[:2])
    rows, kernel, grad = (np.asarray(x, np.float64) for x in arrays)
    for got, exact in zip((result, *pull_back(arrays[2])), (rows @ kernel, grad @ kernel.T, rows.T @ grad)):
        assert_rounds_from(got, exact)


def test_outside_the_loss_a_layer_has_a_forward_derivative():
    rows, kernel, direction = drawn((40, 24), (24, 8), (40, 24))
    layer = Linear(24, 8, std=1, bias=False, rngs=nnx.Rngs(0))
    layer.kernel.set_value(kernel)
    with bfloat16_cpu.fast_backward():
        layer(rows)
    _, slope = jax.jvp(layer, (rows,), (direction,))
    assert_rounds_from(slope, np.asarray(direction, np.float64) @ np.asarray(kernel, np.float64))


def test_the_chunked_loss_has_the_gradients_of_float32():
    hidden, kernel = drawn((3, 11, 8), (8, 13))
    targets = np.random.default_rng(1).integers(13, size=(3, 11))

    def loss(hidden, kernel):
        return linear_cross_entropy(hidden, Head(kernel), targets, np.ones((3, 11)), chunk_logits=130)[0]

    gradient = jax.jit(jax.grad(loss, (0, 1)))
    hidden = hidden.astype(jnp.float32)
    for got, exact in zip(gradient(hidden, kernel), gradient(hidden, kernel.astype(jnp.float32))):
        assert np.linalg.norm(np.asarray(got, np.float32) - exact) < 0.01 * np.linalg.norm(exact)
