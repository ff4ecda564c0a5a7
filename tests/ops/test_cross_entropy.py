import argparse
import heapq
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlm
from jaxlm.ops import Head, frozen_head, linear_cross_entropy, token_log_probs
from jaxlm.ops.cross_entropy import score_tokens
from tests.helpers import relative_error


@pytest.mark.parametrize("chunk_logits", [10**6, 130, 1])
@pytest.mark.parametrize("share_with_targets", [0.0, 0.6])
def test_values_and_gradients_match_float64(chunk_logits, share_with_targets, platform):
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
def test_a_hit_is_a_target_with_the_top_logit_unless_all_are_equal(chunk_logits, platform):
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
    factors = np.float32(rng.normal(size=(3, 9)))
    by_token = jax.jit(jax.grad(lambda x: (scored(x)[1].losses * factors).sum()))(hidden)
    np.testing.assert_allclose(by_token, grad * factors[..., None], atol=1e-5)


def in_float64(hidden, kernel, targets, factors):
    """The log-probabilities, and the gradients of their sum with these factors."""
    hidden, kernel = np.asarray(hidden, np.float64), np.asarray(kernel, np.float64)
    logits = hidden @ kernel
    logits -= logits.max(-1, keepdims=True)
    logs = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    slope = ((targets[..., None] == np.arange(kernel.shape[1])) - np.exp(logs)) * factors[..., None]
    chosen = np.take_along_axis(logs, targets[..., None], -1)[..., 0]
    return chosen, slope @ kernel.T, np.tensordot(hidden, slope, ([0, 1], [0, 1]))


def with_gradients(log_probs, hidden, kernel, factors):
    def both_ways(hidden, kernel):
        logs, pull_back = jax.vjp(log_probs, hidden, kernel)
        return logs, *pull_back(jnp.float32(factors))

    return jax.jit(both_ways)(hidden, kernel)


@pytest.mark.parametrize("by_sum", [False, True])
def test_each_tokens_log_probability_has_a_gradient(by_sum, platform):
    rng = np.random.default_rng(0)
    hidden, kernel = rng.normal(size=(3, 11, 5)), rng.normal(size=(5, 13))
    targets = rng.integers(13, size=(3, 11))
    factors = rng.normal(size=(3, 11)) * (rng.random((3, 11)) < 0.6)

    def log_probs(hidden, kernel):
        if by_sum:  # the sum is used too, and cancels
            total, losses = linear_cross_entropy(hidden, Head(kernel), targets, np.ones((3, 11)), chunk_logits=130)
            return total - losses.sum() - losses
        return token_log_probs(hidden, Head(kernel), targets, chunk_logits=130)

    found = with_gradients(log_probs, hidden, kernel, factors)
    for got, expected in zip(found, in_float64(hidden, kernel, targets, factors), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-4)


def bfloat16_errors(hidden, kernel, targets):
    """Of the mean loss, of a token's loss (root mean square), and of the two gradients (relative)."""

    def log_probs(hidden, kernel):
        return token_log_probs(hidden, Head(kernel.astype(jnp.bfloat16)), targets)

    factors = np.ones(targets.shape)
    logs, *grads = with_gradients(log_probs, hidden, kernel, factors)
    true_logs, *true_grads = in_float64(hidden, kernel, targets, factors)
    misses = np.asarray(logs) - true_logs
    return abs(misses.mean()), np.sqrt(np.mean(misses**2)), *map(relative_error, grads, true_grads)


@pytest.mark.parametrize("offset", [0, -100])
@pytest.mark.parametrize("sure", [False, True])
def test_bfloat16_keeps_its_digits_under_a_common_offset_and_where_the_model_is_sure(offset, sure, platform):
    rng = np.random.default_rng(0)
    hidden, kernel = rng.normal(size=(2, 64, 32)), rng.normal(size=(32, 300)) / 4
    targets = rng.integers(300, size=(2, 64))
    if sure:
        hidden += 8 * kernel.T[targets]
    hidden[..., 0], kernel[0] = 8, offset / 8
    hidden, kernel = (np.float32(x.astype(jnp.bfloat16)) for x in (hidden, kernel))
    mean, by_token, hidden_error, kernel_error = bfloat16_errors(hidden, kernel, targets)
    assert mean < 1e-3 and by_token < 5e-3 and kernel_error < 0.01
    assert offset or hidden_error < 0.01  # an offset's own channel has a true gradient of zero


@pytest.mark.slow
def test_bfloat16_on_real_gpt2_is_as_exact_with_a_gpus_half_logits_as_with_float32_ones(monkeypatch):
    lm = jaxlm.load("gpt2")
    ids = np.asarray(lm.tokenizer(inspect.getdoc(argparse) + heapq.__about__)["input_ids"])[None, :513]
    hidden = np.asarray(lm.hidden_states(ids[:, :-1])["final"])
    kernel = np.asarray(lm.model.head().kernel)
    assert np.median(hidden @ kernel) < -50

    with_float32_logits = bfloat16_errors(hidden, kernel, ids[:, 1:])
    monkeypatch.setattr("jax.default_backend", lambda: "gpu")
    with_half_logits = bfloat16_errors(hidden, kernel, ids[:, 1:])
    print(with_float32_logits, with_half_logits)
    assert with_half_logits[0] < 5e-3
    assert all(np.less(with_half_logits[1:], 1.1 * np.array(with_float32_logits[1:])))
