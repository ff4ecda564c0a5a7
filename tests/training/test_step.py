import dataclasses

import jax
import numpy as np
import pytest

from jaxlm.data.batch import Piece, Shape, collate
from jaxlm.parallel.mesh import Mesh, compute_dtype
from jaxlm.training import bundles
from jaxlm.training.options import OptimConfig, ParallelConfig
from jaxlm.training.step import Stepper, _updated, gradients
from tests.helpers import random_weights, small_card

IDS = np.arange(10)
ROWS = [[Piece(IDS[:1], IDS[1:2])], [Piece(IDS[:9], IDS[1:])]]


def one_step(blueprint, dtype="float32", params=None, step=0, **options):
    stepper = Stepper(blueprint, OptimConfig(), Mesh(ParallelConfig()), dtype, **options)
    state = stepper.initial_state(np.uint32(0), params or random_weights(blueprint))
    return stepper.step(state, collate(ROWS, (1, 2), Shape(9)), np.uint32(0), np.int32(step), np.float32(0.01), True)


@pytest.mark.parametrize("family", ["transformer", "recursive"])
def test_accumulation_gives_the_gradient_of_one_large_batch(family):
    blueprint = small_card(family, n_layers=1).blueprint
    function, params = jax.jit(gradients, static_argnums=(0, 3)), random_weights(blueprint)
    whole, parts = (  # the third micro-batch has no target at all
        function(blueprint, params, collate(ROWS, leading, Shape(9)), "float32", None, jax.random.key(0))
        for leading in [(1, 2), (3, 1)]
    )
    assert whole[1]["loss"][1] == 10
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, rtol=1e-5, atol=2e-6, equal_nan=False), whole, parts)


@pytest.mark.parametrize("family", ["transformer", "mingru", "recursive"])
def test_bfloat16_keeps_weights_optimiser_and_loss_in_float32(family):
    blueprint = small_card(family, n_layers=1).blueprint
    carried = {"carried_shape": (1, 2)} if family == "mingru" else {}
    state, result = one_step(blueprint, "bfloat16", **carried)
    exact = one_step(blueprint, **carried)[1].sums["loss"][0]
    assert {x.dtype.name for x in jax.tree.leaves((state, result))} == {"float32", "int32"}
    assert 0 < abs(result.sums["loss"][0] / exact - 1) < 0.03
    assert (compute_dtype("auto"), compute_dtype("bf16")) == ("float32", "bfloat16")


def test_a_non_finite_gradient_changes_nothing():
    blueprint = small_card("transformer", n_layers=1).blueprint
    params = random_weights(blueprint)
    params["embed.embedding"][3] = np.inf
    state, result = one_step(blueprint, params=params)
    assert not np.isfinite(result.gradient_norm)
    jax.tree.map(np.testing.assert_array_equal, state.params, params)
    assert not any(x.any() for x in jax.tree.leaves(state.optimizer))


def test_dropout_depends_on_the_step_alone():
    blueprint = small_card("transformer", n_layers=1, dropout=0.5).blueprint
    losses = [one_step(blueprint, step=step, deterministic=True)[1].sums["loss"][0] for step in (0, 0, 1)]
    assert losses[0] == losses[1] != losses[2]


def test_lora_trains_and_keeps_optimiser_state_for_adapters_only():
    base = small_card("transformer", n_layers=1).blueprint
    params = random_weights(base)
    state, result = one_step(dataclasses.replace(base, lora_rank=2), params=params)
    np.testing.assert_allclose(result.sums["loss"], one_step(base)[1].sums["loss"], rtol=1e-6)
    jax.tree.map(np.testing.assert_array_equal, {name: state.params[name] for name in params}, params)
    assert state.params["blocks.0.qkv.adapter.up"].any()
    assert set(state.optimizer[0].mu) == state.params.keys() - params.keys()


@pytest.mark.parametrize(("family", "name"), [("transformer", "adamw"), ("pegasus", "adafactor")])
def test_a_step_needs_scratch_memory_for_little_but_the_gradient(family, name):
    blueprint = small_card(family, d_model=256, d_ff=1024, vocab_size=8192, tie_head=family == "pegasus").blueprint
    stepper = Stepper(blueprint, OptimConfig(name=name), Mesh(ParallelConfig()), "float32")
    batch = collate(ROWS, (1, 2), Shape(9, 8 * blueprint.family.is_encoder_decoder))
    step = stepper.step.lower(stepper.abstract, batch, 0, 0, 0.1, True).compile()
    assert step.memory_analysis().temp_size_in_bytes < 1.25 * stepper.memory()["gradient"]


def test_in_float32_every_product_asks_for_it_muons_and_the_backward_passes_too():
    blueprint = small_card("transformer", n_layers=1, attention="blockwise").blueprint
    stepper = Stepper(blueprint, OptimConfig(name="muon"), Mesh(ParallelConfig()), "float32")
    text = stepper.trace(collate(ROWS, (1, 2), Shape(9))).lower().as_text()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert len(products) > 25 and all("HIGHEST" in line for line in products)


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_bundled_weights_are_updated_as_single_ones_are(name, monkeypatch):
    blueprint, optim = small_card("transformer", n_layers=3).blueprint, OptimConfig(name=name, weight_decay=0.5)
    state = Stepper(blueprint, optim, Mesh(ParallelConfig()), "float32").initial_state(0, random_weights(blueprint))
    results = []
    for depth in (2, 3):
        monkeypatch.setattr(bundles, "MOST_UNROLLED", depth)
        assert (len(bundles.Bundles(blueprint, optim).tie(state.params)) < len(state.params)) == (depth == 2)
        results.append(jax.jit(lambda *x: _updated(blueprint, optim, *x))(state, random_weights(blueprint, 1), 0.1))
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, rtol=1e-5, atol=1e-6), *results)
