import jax
import numpy as np
import pytest

from jaxlm.ops import frozen_head
from jaxlm.ops.cross_entropy import Head, linear_cross_entropy, score_tokens


@pytest.mark.parametrize("chunk_logits", [10**6, 130, 1])
@pytest.mark.parametrize("share_with_targets", [0.0, 0.6])
def test_values_and_gradients_match_float64(chunk_logits, share_with_targets):
    rng = np.random.default_rng(0)
    hidden, kernel, bias = rng.normal(size=(3, 11, 5)), rng.normal(size=(5, 13)), rng.normal(size=13)
    targets, weights = rng.integers(13, size=(3, 11)), 1.0 * (rng.random((3, 11)) < share_with_targets)
    probabilities = np.exp(hidden @ kernel + bias)
    probabilities /= probabilities.sum(-1, keepdims=True)
    expected = -np.log(np.take_along_axis(probabilities, targets[..., None], -1)[..., 0]) * weights
    slope = 2 * (probabilities - np.eye(13)[targets]) * weights[..., None]

    def doubled(hidden, head):
        total, losses = linear_cross_entropy(hidden, head, targets, weights, chunk_logits=chunk_logits)
        return 2 * total, losses

    (total, losses), grads = jax.jit(jax.value_and_grad(doubled, (0, 1), has_aux=True))(hidden, Head(kernel, bias))
    got = [total, losses, jax.jit(doubled)(hidden, Head(kernel, bias))[1], *jax.tree.leaves(grads)]
    kernel_grad = np.einsum("btd,btv->dv", hidden, slope)
    wanted = [2 * expected.sum(), expected, expected, slope @ kernel.T, kernel_grad, slope.sum((0, 1))]
    for value, want in zip(got, wanted, strict=True):
        np.testing.assert_allclose(value, want, rtol=1e-5, atol=1e-5)


def test_the_logits_of_a_whole_batch_never_exist():
    hidden, kernel = jax.ShapeDtypeStruct((4, 1024, 8), "float32"), jax.ShapeDtypeStruct((8, 50_000), "float32")
    targets, weights = np.zeros((4, 1024), np.int32), np.ones((4, 1024), np.float32)
    gradient = jax.jit(jax.grad(lambda x, w: linear_cross_entropy(x, Head(w), targets, weights)[0], (0, 1)))
    assert gradient.lower(hidden, kernel).compile().memory_analysis().temp_size_in_bytes < 4 * 4096 * 50_000


@pytest.mark.parametrize("chunk_logits", [None, 60])
def test_a_hit_is_a_target_with_the_top_logit_unless_all_are_equal(chunk_logits):
    rng = np.random.default_rng(0)
    hidden, kernel = rng.normal(size=(2, 9, 4)).astype(np.float32), rng.normal(size=(4, 5)).astype(np.float32)
    targets, weights = rng.integers(5, size=(2, 9)), np.float32(rng.random((2, 9)) < 0.8)

    @jax.jit
    def hits(kernel):
        def scored(kernel):
            return score_tokens(hidden, Head(kernel), targets, weights, chunk_logits=chunk_logits)

        return scored(kernel)[1].hits, jax.grad(scored, has_aux=True)(kernel)[1].hits

    expected = ((hidden @ kernel).argmax(-1) == targets) * weights
    assert 0 < expected.sum() < weights.sum()
    np.testing.assert_array_equal(hits(kernel), [expected, expected])
    assert not np.any(hits(0 * kernel))


@pytest.mark.parametrize(("axis", "share"), [(0, 0.95), (1, 0.2)])
def test_a_frozen_head_in_blocks_gives_the_losses_hits_and_gradient_of_a_whole_one(axis, share, monkeypatch):
    for name, size in {"WORDS": 4, "MANY": 16, "FEW": 4}.items():
        monkeypatch.setattr(frozen_head, name, size)
    rng = np.random.default_rng(0)
    hidden, kernel, bias = rng.normal(size=(3, 9, 4)), 2 * rng.normal(size=(4, 11)), rng.normal(size=11)
    logits = hidden @ kernel + bias
    targets = np.where(rng.random((3, 9)) < 0.4, logits.argmax(-1), rng.integers(11, size=(3, 9)))
    weights = np.float32(rng.random((3, 9)) < share)

    def scored(hidden):
        table = kernel if axis else kernel.T
        return frozen_head.score_tokens(hidden, table, bias, targets, weights, vocab_axis=axis)

    grad, scores = jax.jit(jax.grad(scored, has_aux=True))(hidden)
    chances, wanted = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True), np.eye(11)[targets]
    for got in (scores, jax.jit(scored)(hidden)[1]):
        np.testing.assert_allclose(got.losses, -np.log((chances * wanted).sum(-1)) * weights, atol=1e-5)
        np.testing.assert_array_equal(got.hits, (logits.argmax(-1) == targets) * weights)
    np.testing.assert_allclose(grad, (chances - wanted) @ kernel.T * weights[..., None], atol=1e-5)
