"""A stack that is deep and yet unrolled, as in decoding."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxlm.models import Tokens
from jaxlm.models.layers import MLP, Context, run_stack
from tests.helpers import small_lm


def test_like_blocks_are_traced_once_and_each_keeps_its_weights_its_key_and_its_name(monkeypatch):
    model, traces, call = small_lm("transformer", n_layers=17, dropout=0.2, scan_layers=False).model, [], MLP.__call__

    def hidden(ids):
        return model(Tokens.whole(ids), key=jax.random.key(0)).hidden

    ids = jnp.arange(4)[None]
    expected = hidden(ids)
    monkeypatch.setattr(MLP, "__call__", lambda *args, **options: traces.append(1) or call(*args, **options))
    lowered = jax.jit(hidden).lower(ids)
    assert len(traces) == 1
    assert "block_3/mlp" in lowered.as_text(debug_info=True)
    np.testing.assert_allclose(lowered.compile()(ids), expected, atol=1e-4)


def test_a_users_blocks_need_not_be_trees_or_pure():
    class Double(nnx.Module, pytree=False):
        def __call__(self, x, state, context):
            self.was_called = True
            return 2 * x, state

    @jax.jit
    def doubled(x):
        blocks = [Double() for _ in range(17)]
        y, _ = run_stack(blocks, x, None, Context(jnp.ones((1, 2), int), jnp.arange(2)[None]))
        assert all(block.was_called for block in blocks)
        return y

    np.testing.assert_array_equal(doubled(jnp.ones((1, 2, 3))), 2**17)
