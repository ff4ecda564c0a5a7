import dataclasses
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxlm.data.batch import Piece, Shape, collate
from jaxlm.models import Tokens
from jaxlm.objectives.base import Loss, forward
from jaxlm.parallel.mesh import Mesh, compute_dtype
from jaxlm.training import optimizers
from jaxlm.training.hooks import Given
from jaxlm.training.options import OptimConfig
from jaxlm.training.run import run
from jaxlm.training.step import Stepper, step_scalars
from tests.helpers import curve, finish, random_weights, small_card, small_config

IDS = np.arange(10)
ROWS = [[Piece(IDS[:1], IDS[1:2])], [Piece(IDS[:9], IDS[1:])]]
SGD = optax.sgd(1.0)  # the weights move by exactly the gradient


@dataclasses.dataclass(frozen=True)
class RowEnergy:
    """The mean over rows of each row's mean squared hidden state."""

    def counts(self, batch):
        return {"rows": batch.segments.any(1).sum()}

    def __call__(self, model, batch, *, frozen, state, key):
        is_real = batch.segments > 0
        squares = jnp.square(forward(model, batch, state, key).hidden).mean(-1)
        total = ((squares * is_real).sum(1) / jnp.maximum(is_real.sum(1), 1)).sum()
        return Loss({"rows": total}, {"loss": (total, self.counts(batch)["rows"])})


def one_step(blueprint, dtype="float32", params=None, step=0, rows=ROWS, leading=(1, 2), fsdp=1, **options):
    mesh = Mesh(fsdp)
    stepper = Stepper(blueprint, OptimConfig(), mesh, dtype, **options)
    state = stepper.initial_state(np.uint32(0), params or random_weights(blueprint))
    batch = mesh.place_batch(collate(rows, leading, Shape(9)))
    return stepper.step(state, batch, *step_scalars(step=step, rate=0.01))


@pytest.mark.parametrize("family", ["transformer", "recursive"])
def test_accumulation_gives_the_gradient_of_one_large_batch(family):
    blueprint = small_card(family, n_layers=1).blueprint
    # The third micro-batch has no target at all.
    whole, parts = (one_step(blueprint, leading=leading, optimizer=SGD) for leading in [(1, 2), (3, 1)])
    assert whole[1].sums["loss"][1] == 10
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, rtol=1e-5, atol=2e-6, equal_nan=False), whole, parts)


def check_the_gradient_of_a_mean_over_rows(leading, fsdp=1, lora_rank=0):
    """Against `jax.grad` of the same mean, taken on each row alone with no padding."""
    blueprint = small_card("transformer", scan_layers=bool(lora_rank)).blueprint
    blueprint = dataclasses.replace(blueprint, lora_rank=lora_rank)
    params, lengths = random_weights(blueprint), [1, 9, 4, 9, 4]

    def mean_energy(trainable):
        model = blueprint.build(jax.device_put(params) | trainable)
        return sum(jnp.square(model(Tokens.whole(IDS[None, :n])).hidden).mean() for n in lengths) / len(lengths)

    expected_loss, expected = jax.jit(jax.value_and_grad(mean_energy))({x: params[x] for x in blueprint.trainable})
    rows = [[Piece(IDS[:n], IDS[1 : n + 1])] for n in lengths]
    options = {"objective": RowEnergy(), "optimizer": SGD}
    state, result = one_step(blueprint, params=params, rows=rows, leading=leading, fsdp=fsdp, **options)
    np.testing.assert_allclose(result.sums["loss"], (5 * expected_loss, 5), rtol=1e-5)
    assert max(np.abs(x).max() for x in expected.values()) > 0.01
    for name, grad in expected.items():
        np.testing.assert_allclose(params[name] - state.trainable[name], grad, atol=2e-6, err_msg=name)
    return state


@pytest.mark.slow
def test_another_objective_has_one_gradient_under_accumulation():
    check_the_gradient_of_a_mean_over_rows((3, 2))


def test_another_objective_has_one_gradient_on_several_devices_and_with_sharded_frozen_stacks():
    program = """
import jax
jax.config.update("jax_num_cpu_devices", 4)
from tests.training.test_step import check_the_gradient_of_a_mean_over_rows as check

check((3, 2), fsdp=2)
frozen = check((1, 6), fsdp=4, lora_rank=2).frozen["blocks.0-1.mlp.up.kernel"]
assert frozen.sharding.shard_shape(frozen.shape) == (2, 4, 24)
"""
    finish(subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.PIPE, text=True))


def test_a_run_trains_on_and_is_validated_by_the_objective_that_it_is_given(text_file, tmp_path):
    config = small_config("tiny", text_file, optim__learning_rate=0.1)
    run(config, tmp_path, write_report=lambda path: None, given=Given(objective=RowEnergy()))
    losses = curve(tmp_path, "eval/loss")
    assert losses[0] == pytest.approx(1, abs=0.05)  # of a LayerNorm's output
    assert losses[6] < 0.5 and curve(tmp_path)[6] < 0.5
    assert curve(tmp_path, "tokens")[6] == 6 * 4 * 16
    assert not curve(tmp_path, "eval/perplexity")


@pytest.mark.slow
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
    assert set(state.optimizer["first_moment"]) == state.params.keys() - params.keys()


def test_a_step_neither_copies_nor_returns_frozen_weights():
    base = small_card("transformer", n_layers=4, d_model=256, d_ff=1024, scan_layers=True).blueprint
    stepper = Stepper(dataclasses.replace(base, lora_rank=1), OptimConfig(), Mesh(), "float32")
    memory = stepper.trace(collate(ROWS, (1, 2), Shape(9))).lower().compile().memory_analysis()
    assert memory.output_size_in_bytes < 0.05 * 4 * base.size
    assert memory.temp_size_in_bytes < 0.6 * 4 * base.size  # a loop may slice out one block's


@pytest.mark.slow
@pytest.mark.parametrize(("family", "name"), [("transformer", "adamw"), ("pegasus", "adafactor")])
def test_a_step_needs_scratch_memory_for_little_but_the_gradient(family, name):
    blueprint = small_card(family, d_model=256, d_ff=1024, vocab_size=8192, tie_head=family == "pegasus").blueprint
    stepper = Stepper(blueprint, OptimConfig(name=name), Mesh(), "float32")
    batch = collate(ROWS, (1, 2), Shape(9, 8 * blueprint.family.is_encoder_decoder))
    step = stepper.trace(batch).lower().compile()
    assert step.memory_analysis().temp_size_in_bytes < 1.25 * stepper.memory()["gradient"]


def test_in_float32_every_product_asks_for_it_muons_and_the_backward_passes_too():
    blueprint = small_card("transformer", n_layers=1, attention="blockwise").blueprint
    stepper = Stepper(blueprint, OptimConfig(name="muon"), Mesh(), "float32")
    text = stepper.trace(collate(ROWS, (1, 2), Shape(9))).lower().as_text()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert len(products) > 25 and all("HIGHEST" in line for line in products)


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_bundled_weights_are_updated_as_single_ones_are(name, monkeypatch):
    blueprint, optim = small_card("transformer", n_layers=3).blueprint, OptimConfig(name=name, weight_decay=0.5)
    optimizer, weights = optimizers.ShippedOptimizer(optim, blueprint), random_weights(blueprint)
    arguments = weights, optimizer.init(weights), random_weights(blueprint, 1), 0.1, 0.0
    results = []
    for depth in (2, 3):
        monkeypatch.setattr(optimizers, "MOST_UNROLLED", depth)
        update = jax.jit(lambda *x: optimizer.update(*x))
        assert ("unstack" in update.lower(*arguments).as_text()) == (depth == 2)
        results.append(update(*arguments))
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, rtol=1e-5, atol=1e-6), *results)
