import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxlm.models.layers import Context, run_stack


@pytest.mark.parametrize("remat", [False, True])
def test_a_deep_unrolled_stack_traces_like_blocks_once_and_gives_each_its_own_weights_and_key(remat):
    traces = []

    class Scale(nnx.Module):
        def __init__(self, factor):
            self.factor = nnx.Param(factor)

        def __call__(self, x, state, context):
            traces.append(x)
            return x * self.factor[...] + jax.random.uniform(context.key), state

    key, x = jax.random.key(0), jnp.ones((1, 2, 3))
    context = Context(jnp.ones((1, 2), int), jnp.arange(2)[None], key)

    def stacked(factors, x):
        return run_stack([Scale(factor) for factor in factors], x, None, context, remat=remat, scan=False)[0].sum()

    def by_hand(factors, x):
        for i, factor in enumerate(factors):
            x = x * factor + jax.random.uniform(jax.random.fold_in(key, i))
        return x.sum()

    factors = jnp.linspace(0.8, 1.2, 20)
    got = jax.jit(jax.grad(stacked))(factors, x)
    assert len(traces) == 1
    np.testing.assert_allclose(got, jax.grad(by_hand)(factors, x), rtol=1e-5)
