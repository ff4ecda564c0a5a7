import jax
import numpy as np
import pytest
from flax import nnx

from jaxlm.models import Tokens
from jaxlm.models.mingru import MinGRUCell, MinLSTMCell
from tests.helpers import relative_error, small_lm


@pytest.mark.parametrize("name", ["minGRU", "minLSTM"])
def test_cells_match_the_mingru_pytorch_package(name):
    torch = pytest.importorskip("torch")
    theirs = getattr(pytest.importorskip(f"minGRU_pytorch.{name}"), name)(
        8, expansion_factor=2, proj_out=False
    ).double()
    ours = (MinGRUCell if name == "minGRU" else MinLSTMCell)(8, 16, rngs=nnx.Rngs(0))
    layers = [ours.candidate, ours.gate] if name == "minGRU" else [ours.candidate, ours.forget, ours.gate]
    next(theirs.parameters()).data = torch.tensor(np.concatenate([x.kernel[...].T for x in layers])).double()
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2, 301, 8)).astype(np.float32)
    # The package's minLSTM passes an initial state through g(), which the paper does not.
    h0 = rng.uniform(0.1, 2, (2, 16)).astype(np.float32) if name == "minGRU" else None
    expected = theirs(torch.tensor(x).double(), None if h0 is None else torch.tensor(h0[:, None]).double())
    assert relative_error(ours(x, h0), expected.detach().numpy()) < 2e-6


def test_a_new_document_forgets_the_carried_state_and_history():
    model, ids = small_lm("mingru").model, np.arange(12).reshape(2, 6)
    used = model(Tokens.whole(ids + 9)).state
    fresh = model(Tokens.whole(ids)).hidden
    np.testing.assert_array_equal(model(Tokens.whole(ids), used).hidden, fresh)
    assert np.abs(model(Tokens.whole(ids, start=6), used).hidden - fresh).max() > 0.1


def test_hidden_statistics_ignore_padding():
    model, ids = small_lm("mingru").model, np.arange(12).reshape(2, 6)
    segments = np.array([[1, 1, 1, 0, 0, 0], [0] * 6])
    output = jax.jit(lambda tokens: model(tokens))(Tokens.whole(ids)._replace(segments=segments))
    hidden = np.concatenate([block.hidden[0] for block in model(Tokens.whole(ids[:, :3])).state])
    np.testing.assert_allclose(output.metrics["hidden_mean"], [[hidden.mean(), 0], [1, 0]], rtol=1e-5)
    np.testing.assert_allclose(output.metrics["hidden_variance"], [[hidden.var(), 0], [1, 0]], rtol=1e-5)


def test_the_convolution_and_the_mlp_are_optional():
    lm = small_lm("mingru", conv_width=0, d_ff=0, tie_head=True)
    assert set(nnx.state(lm.model.blocks[0])) == {"cell", "cell_norm", "out"}
    assert len(lm.generate_ids([[1, 2]], min_new_tokens=3, max_new_tokens=3)[0]) == 3
