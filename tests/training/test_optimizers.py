import types

import jax
import numpy as np
import optax
import pytest

from jaxlm.errors import UserError
from jaxlm.models.layers.roles import guessed_kind
from jaxlm.store.migrate.arrays import stored_names
from jaxlm.training.optimizers import ShippedOptimizer, UsersOptimizer, learning_rate
from jaxlm.training.options import OptimConfig


def shipped(config, params):
    kinds = {name: guessed_kind(name, value.ndim) for name, value in params.items()}
    return ShippedOptimizer(config, types.SimpleNamespace(kinds=kinds))


def descend(config, params, gradients, scales=None):
    optimizer = shipped(config, params)
    slots, update = optimizer.init(params), jax.jit(optimizer.directions)
    for grads, scale in zip(gradients, scales or [1.0] * len(gradients)):
        direction, slots = update(params, slots, grads, scale)
        params = {name: value - config.learning_rate * direction[name] for name, value in params.items()}
    return params


def test_adafactor_multiplies_weight_decay_by_the_rate():
    config, ones = OptimConfig(name="adafactor", learning_rate=5e-5, weight_decay=0.01), np.ones((2, 2), np.float32)
    np.testing.assert_array_equal(descend(config, {"w": ones}, [{"w": 0 * ones}])["w"], np.float32(0.9999995))


@pytest.mark.parametrize(("name", "decay_all"), [("adafactor", False), ("adamw", False), ("adamw", True)])
def test_ten_steps_match_pytorch(name, decay_all):
    torch = pytest.importorskip("torch")
    from transformers.optimization import Adafactor

    rng, shapes = (
        np.random.default_rng(0),
        {"small": (8, 4), "large": (256, 128), "wide": (3, 9), "square": (5, 5), "vector": (4,)},
    )
    params, *gradients = (
        {x: rng.normal(size=shape).astype(np.float32) for x, shape in shapes.items()} for _ in range(11)
    )
    theirs = {x: torch.nn.Parameter(torch.tensor(value)) for x, value in params.items()}
    groups = [{"params": [x], "weight_decay": 0.1 * (decay_all or x.ndim > 1)} for x in theirs.values()]
    adafactor = Adafactor(groups, lr=0.01, scale_parameter=False, relative_step=False) if name == "adafactor" else None
    optimizer = adafactor or torch.optim.AdamW(groups, lr=0.01)
    for grads in gradients:
        for x, value in theirs.items():
            value.grad = torch.tensor(grads[x])
        optimizer.step()
    ours = descend(OptimConfig(name=name, learning_rate=0.01, weight_decay=0.1, decay_all=decay_all), params, gradients)
    for x, value in theirs.items():
        np.testing.assert_allclose(ours[x], value.detach(), atol=3e-6)


@pytest.mark.parametrize("name", ["adafactor", "adamw", "muon"])
def test_a_gradient_scale_is_the_same_as_scaled_gradients(name):
    rng, config = np.random.default_rng(0), OptimConfig(name=name, learning_rate=1.0)
    params, first, second = (
        {"a.kernel": rng.standard_normal((4, 6), np.float32), "a.bias": rng.standard_normal(6, np.float32)}
        for _ in range(3)
    )
    got = descend(config, params, [first, second], scales=[1.0, 0.1])
    expected = descend(config, params, [first, {x: 0.1 * value for x, value in second.items()}])
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-5), got, expected)


def test_muon_orthogonalises_the_blocks_matrices_only():
    grad = (np.random.default_rng(0).normal(size=(8, 8)) + 4 * np.eye(8)).astype(np.float32)
    grads = {"blocks.0.out.kernel": grad, "lm_head.kernel": grad}
    moved = descend(OptimConfig(name="muon", learning_rate=1.0, muon_scale=2.0), {x: 0 * grad for x in grads}, [grads])
    np.testing.assert_allclose(np.linalg.svd(moved["blocks.0.out.kernel"]).S, 2, rtol=0.35)  # Muon is that rough
    np.testing.assert_allclose(moved["lm_head.kernel"], -np.sign(grad), atol=1e-4)


@pytest.mark.parametrize("schedule", ["constant", "linear", "cosine"])
@pytest.mark.parametrize("warmup", [0, 4, 30])
def test_schedules_match_transformers(schedule, warmup):
    torch = pytest.importorskip("torch")
    from transformers import get_scheduler

    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    theirs = get_scheduler(schedule.replace("constant", "constant_with_warmup"), optimizer, warmup, 20).lr_lambdas[0]
    config = OptimConfig(learning_rate=1.0, schedule=schedule, warmup_steps=warmup)
    assert [learning_rate(config, step, 20) for step in range(20)] == pytest.approx(
        [theirs(step) for step in range(20)]
    )


def test_a_trapezoid_is_flat_and_then_falls_to_its_floor():
    config = OptimConfig(learning_rate=1.0, schedule="trapezoid", final_fraction=0.2)
    assert [learning_rate(config, step, 4) for step in range(5)] == pytest.approx([1, 1, 1, 0.6, 0.2])


WEIGHTS = {"a.kernel": np.ones((6, 4), np.float32), "a.bias": np.ones(4, np.float32)}


def stored_shapes(slots):
    leaves = jax.tree.leaves_with_path(slots)
    return {jax.tree_util.keystr(path, simple=True, separator="."): x.shape for path, x in leaves}


@pytest.mark.parametrize(
    ("name", "of_kernel", "of_bias"),
    [
        ("adamw", {"first_moment": (6, 4), "second_moment": (6, 4)}, ["first_moment", "second_moment"]),
        ("muon", {"momentum": (6, 4)}, ["first_moment", "second_moment"]),
        ("adafactor", {"row_moment": (4,), "column_moment": (6,)}, ["second_moment"]),
    ],
)
def test_the_state_has_the_names_of_format_3(name, of_kernel, of_bias):
    expected = {"count": ()} | {f"{slot}.a.bias": (4,) for slot in of_bias}
    expected |= {f"{slot}.a.kernel": shape for slot, shape in of_kernel.items()}
    assert stored_shapes(shipped(OptimConfig(name=name), WEIGHTS).init(WEIGHTS)) == expected


def test_a_users_state_is_stored_by_order_and_not_by_optaxs_names_or_nesting():
    adam = optax.scale_by_adam()
    as_a_tuple = optax.GradientTransformation(lambda weights: tuple(adam.init(weights)), None)
    expected = {"other.0": ()} | {f"{slot}.{name}": x.shape for slot in "01" for name, x in WEIGHTS.items()}
    for transformation in (adam, optax.chain(optax.clip(1.0), optax.chain(adam)), as_a_tuple):
        assert stored_shapes(UsersOptimizer(transformation).init(WEIGHTS)) == expected


def test_an_old_checkpoint_of_another_users_optimizer_is_refused():
    paths = UsersOptimizer(optax.sgd(0.1, momentum=0.9)).paths({"a.bias": WEIGHTS["a.bias"]})
    wanted = ["optimizer.0.a.bias"]
    assert stored_names(wanted, ["optimizer.0.trace.a.bias"], paths) == {wanted[0]: "optimizer.0.trace.a.bias"}
    with pytest.raises(UserError, match="a state of another form"):
        stored_names(wanted, ["optimizer.0.trace.a.bias", "optimizer.1.count"], paths)
