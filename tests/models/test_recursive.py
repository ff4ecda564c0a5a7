import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlm.config import freeze, load_config
from jaxlm.data.batch import Piece, Shape, collate
from jaxlm.evaluation.measure import Totals
from jaxlm.models import Tokens
from jaxlm.models.layers import Context
from jaxlm.models.params import Blueprint
from jaxlm.models.recursive import Recursive, RecursiveConfig
from jaxlm.objectives.base import score
from jaxlm.objectives.next_token import NextToken
from jaxlm.testing import check_family
from jaxlm.training.flops import step_flops
from tests.helpers import random_weights, small_card, small_lm

IDS = np.random.default_rng(0).integers(30, size=(2, 24))
BATCH = collate([[Piece(ids[:-1], ids[1:])] for ids in IDS], (2,), Shape(24))


@jax.jit
def depths(model, ids):
    """Each token's depth, read from the caches that it reached."""
    return (model(Tokens.whole(ids), model.initial_state(*ids.shape)).state.shared.segments > 0).sum(1)


def test_the_recipe_has_the_original_parameter_count():
    options = freeze(load_config("recursive:full"), {"model.routing": "sequence"}).model_options
    assert Blueprint(Recursive, RecursiveConfig(vocab_size=50257, **options)).size == 48_194_051


@pytest.mark.parametrize(("threshold", "expected"), [(1.0, {1, 3, 5}), (0.75, {1, 2, 3, 4, 5}), (0.0, {1})])
def test_mixed_depths_are_causal_and_cached_decoding_is_exact(threshold, expected):
    lm = small_lm("recursive", halt_threshold=threshold)
    got = np.asarray(depths(lm.model, IDS))
    assert {min(expected), max(expected)} <= set(got.ravel()) <= expected
    assert threshold != 0.75 or {2, 4} & set(got.ravel())  # only halting gives these
    changed = np.concatenate([IDS[:, :10], IDS[::-1, 10:]], 1)
    np.testing.assert_array_equal(depths(lm.model, changed)[:, :10], got[:, :10])
    np.testing.assert_array_equal(lm.logits(changed)[:, :10], lm.logits(IDS)[:, :10])

    step = jax.jit(lambda model, ids, at, state: model(Tokens.whole(ids, at), state)[:2])
    state, hidden = lm.model.initial_state(2, 24), []
    for t in range(24):
        part, state = step(lm.model, IDS[:, t : t + 1], t, state)
        hidden.append(part)
    np.testing.assert_allclose(lm.model.head()(np.concatenate(hidden, 1)), lm.logits(IDS), atol=2e-5)


@pytest.mark.parametrize("threshold", [1.0, 0.0])
def test_decoding_runs_only_as_deep_as_the_deepest_token(threshold):
    model = small_lm("recursive", halt_threshold=threshold).model
    step = jax.jit(lambda ids: model(Tokens.whole(ids), model.initial_state(1, 1)).state.shared)
    for token in range(8):
        caches = step(np.array([[token]]))
        # A pass that ran would have written keys, active or not.
        np.testing.assert_array_equal(caches.seen.keys[0].any((1, 2, 3)), caches.segments[0, :, 0] > 0)


def test_the_language_model_loss_trains_the_router_and_the_halting_loss_only_its_score():
    blueprint = small_card("recursive").blueprint
    scored = functools.partial(score, NextToken(), blueprint, batch=BATCH, dtype="float32", key=jax.random.key(0))
    from_text = jax.jit(jax.grad(lambda params: scored(params).terms["targets"]))(random_weights(blueprint))
    from_halting = jax.jit(jax.grad(lambda params: scored(params).metrics["halting_loss"][0]))(
        random_weights(blueprint)
    )
    assert from_text["router.choose.kernel"].any() and not from_text["router.halt.kernel"].any()
    assert {name for name, grad in from_halting.items() if grad.any()} == {"router.halt.kernel", "router.halt.bias"}


def test_metrics_count_real_tokens_and_perplexity_leaves_out_the_router():
    results = []
    for options in ({}, {"router_weight": 5.0, "depth_cost": 1.0}):
        blueprint, totals = small_card("recursive", **options).blueprint, Totals()
        totals.add(
            jax.jit(score, static_argnums=(0, 1, 4))(
                NextToken(), blueprint, random_weights(blueprint), BATCH, "float32"
            ).metrics
        )
        results.append(totals.means())
    each = np.asarray(depths(small_lm("recursive").model, IDS))[:, :23].ravel()
    assert results[0]["mean_depth"] == pytest.approx(each.mean())
    assert results[0]["depth_histogram"] == pytest.approx(np.bincount(each, minlength=6)[1:] / 46)
    assert results[0]["perplexity"] == pytest.approx(results[1]["perplexity"])
    assert results[1]["balance_loss"] == pytest.approx(50 * results[0]["balance_loss"])
    assert 1 < results[1]["depth_cost_loss"] < 5


def test_the_program_does_not_grow_with_depth():
    def products(depth):
        model = small_lm("recursive", routing="fixed", depths=(depth,)).model
        return jax.jit(lambda model: model(Tokens.whole(IDS)).hidden).lower(model).as_text().count("dot_general")

    assert products(2) == products(40)


def test_experts_train_as_a_loop_over_each_passes_best_tokens_does():
    model = small_lm("recursive", routing="expert", depths=(4,), n_layers=1, expert_scale=0.5).model
    lengths = np.array([[12], [7]])
    real = np.arange(12) < lengths
    tokens = Tokens(IDS[:, :12], real * (1 + (np.arange(12) >= 5)), real * np.r_[0:5, 0:7])
    got = jax.jit(lambda model: model(tokens, key=jax.random.key(0)))(model)

    context = Context(tokens.segments, tokens.positions)
    block = jax.jit(lambda block, x, active: block(x, None, context._replace(active=active))[0])
    x, active, counts = np.asarray(block(model.blocks[0], model.embed(tokens.ids), real)), real, []
    for level in range(4):
        scores = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True) @ model.router.score.kernel[:, level]
        ranks = np.argsort(np.argsort(np.where(active, -scores, np.inf)))
        active = ranks < np.ceil(lengths * (4 - level) / 4)
        counts.append(active.sum(1).tolist())
        update = np.asarray(block(model.shared, x, active)) - x
        x = x + np.where(active, 0.5 / (1 + np.exp(-scores)), 0)[..., None] * update
    assert counts == [[12, 7], [9, 6], [6, 4], [3, 2]]
    np.testing.assert_allclose(got.hidden[real], model.final_norm(x)[real], atol=1e-4)
    assert got.metrics["mean_depth"][0].tolist() == [30, 19]


def test_experts_compute_fewer_tokens_and_their_threshold_learns_only_from_its_own_loss():
    expert, fixed = (small_card("recursive", routing=x, n_layers=1).blueprint for x in ("expert", "fixed"))
    assert step_flops(expert, BATCH) < 0.7 * step_flops(fixed, BATCH)

    def losses(params):
        scored = score(NextToken(), expert.with_options(depths=(2,)), params, BATCH, "float32", key=jax.random.key(0))
        return jnp.stack([scored.terms["targets"], scored.terms["rows"]])

    grads = jax.jit(jax.jacrev(losses))(random_weights(expert.with_options(depths=(2,))))
    assert grads["router.score.kernel"].any((1, 2)).tolist() == [True, True]
    assert grads["router.threshold.kernel"].any((1, 2)).tolist() == [False, True]


@pytest.mark.slow
def test_experts_evaluate_causally_at_mixed_depths():
    check_family("recursive", routing="expert", depths=(3,), n_layers=1)
    assert len(np.unique(depths(small_lm("recursive", routing="expert").model, IDS))) > 2


def test_fixed_routing_has_no_router_and_one_depth():
    model = small_lm("recursive", routing="fixed", depths=(3,)).model
    assert model.router is None
    assert (depths(model, IDS) == 3).all()
