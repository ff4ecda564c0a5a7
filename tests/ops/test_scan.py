import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlm.ops import linear_scan, mingru_scan
from jaxlm.ops.scan import IMPLEMENTATIONS
from tests.helpers import relative_error

every_impl = pytest.mark.parametrize("impl", list(IMPLEMENTATIONS))
INTERPRETED = ["pallas_gpu_interpreted", "pallas_tpu_interpreted"]
kernels_too = pytest.mark.parametrize("impl", [*IMPLEMENTATIONS, *INTERPRETED])


def loop(a, b, h0, reset, h_grad):
    """h, and the gradients of sum(h * h_grad) for a, b and h0, one step at a time in float64."""
    keep = ~reset[..., None]
    h = [h0.astype(np.float64)]
    for t in range(a.shape[1]):
        h.append(keep[:, t] * a[:, t] * h[-1] + b[:, t])
    a_grad, b_grad, flowing = np.zeros(a.shape), np.zeros(a.shape), 0.0
    for t in reversed(range(a.shape[1])):
        b_grad[:, t] = flowing + h_grad[:, t]
        a_grad[:, t] = b_grad[:, t] * h[t] * keep[:, t]
        flowing = b_grad[:, t] * a[:, t] * keep[:, t]
    return np.stack(h[1:], 1), a_grad, b_grad, flowing


def inputs(shape):
    rng = np.random.default_rng(0)
    a = rng.uniform(0.5, 1, shape).astype(np.float32)
    b, h_grad = rng.normal(size=(2, *shape)).astype(np.float32)
    reset = (rng.random(shape[:2]) < 0.02) & (np.arange(shape[1]) > 0)
    return a, b, rng.normal(size=shape[::2]).astype(np.float32), reset, h_grad


@functools.partial(jax.jit, static_argnums=(0, 1))
def with_gradients(scan, impl, x, y, h0, reset, h_grad):
    h, pull_back = jax.vjp(lambda *args: scan(*args, reset=reset, impl=impl), x, y, h0)
    return h, *pull_back(h_grad)


@every_impl
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 7, 5), (2, 1025, 131)])
def test_linear_scan_matches_a_float64_loop(impl, shape):
    arguments = inputs(shape)
    for got, expected in zip(with_gradients(linear_scan, impl, *arguments), loop(*arguments), strict=True):
        assert relative_error(got, expected) < 2e-6


@kernels_too
@pytest.mark.parametrize("shape", [(3, 7, 1), (2, 3001, 131)])
def test_mingru_scan_matches_a_float64_loop(impl, shape):
    a, candidate, h0, reset, h_grad = inputs(shape)
    logits = np.log(1 / a.astype(np.float64) - 1).astype(np.float32)
    z, s = (1 / (1 + np.exp(-x.astype(np.float64))) for x in (logits, candidate))
    g, g_slope = (
        np.where(candidate >= 0, candidate.astype(np.float64) + 0.5, s),
        np.where(candidate >= 0, 1, s * (1 - s)),
    )
    h, a_grad, b_grad, h0_grad = loop(1 - z, z * g, h0, reset, h_grad)
    expected = h, (b_grad * g - a_grad) * z * (1 - z), b_grad * z * g_slope, h0_grad
    for got, want in zip(
        with_gradients(mingru_scan, impl, logits, candidate, h0, reset, h_grad), expected, strict=True
    ):
        assert relative_error(got, want) < 2e-6


@every_impl
def test_a_reset_at_the_start_drops_the_initial_state(impl):
    a, b, h0, reset, h_grad = inputs((3, 7, 5))
    reset[:, 0] = True
    h, _, _, h0_grad = with_gradients(linear_scan, impl, a, b, h0, reset, h_grad)
    np.testing.assert_array_equal(h[:, 0], b[:, 0])
    assert not h0_grad.any()


@kernels_too
def test_saturated_gates_stay_finite(impl):
    logits = np.random.default_rng(0).choice([-100.0, 100.0], (2, 1, 4096, 4)).astype(np.float32)
    results = with_gradients(mingru_scan, impl, *logits, np.zeros((1, 4), np.float32), None, np.ones_like(logits[0]))
    assert all(np.isfinite(x).all() for x in results)


@every_impl
def test_bfloat16_inputs_are_carried_in_float32(impl):
    ones = jnp.ones((1, 1024, 2), jnp.bfloat16)
    h = jax.jit(functools.partial(linear_scan, impl=impl))(ones, ones)
    assert h.dtype == jnp.bfloat16
    assert h[0, -1, 0] == 1024  # a bfloat16 sum stops growing at 256


@pytest.mark.parametrize("impl", INTERPRETED)
def test_the_kernels_read_and_write_bfloat16_and_carry_float32(impl):
    _, candidate, h0, _, h_grad = inputs((1, 700, 4))
    logits = np.full_like(candidate, -7)  # 1 - z rounds to 1 in bfloat16
    arrays = [jnp.asarray(x, jnp.bfloat16) for x in (logits, candidate, h_grad)]
    got = with_gradients(mingru_scan, impl, *arrays[:2], h0, None, arrays[2])
    wide = [x.astype(jnp.float32) for x in arrays]
    assert [x.dtype.name for x in got] == ["bfloat16"] * 3 + ["float32"]
    for ours, expected in zip(
        got, with_gradients(mingru_scan, "sequential", *wide[:2], h0, None, wide[2]), strict=True
    ):
        assert relative_error(ours, np.asarray(expected)) < 2**-8


@pytest.mark.parametrize("shape", [(4, 1024, 768), (3, 77, 50), (256, 512, 512)])
@pytest.mark.parametrize(("platform", "kind"), [("cuda", "NVIDIA H100"), ("tpu", "TPU v5 lite")])
def test_the_kernels_lower_for_their_platforms(platform, kind, shape):
    device = jax.sharding.AbstractDevice(device_kind=kind, num_cores=1, platform=platform)
    x, h0, reset = (jax.ShapeDtypeStruct(*x) for x in [(shape, "bfloat16"), (shape[::2], "float32"), (shape[:2], bool)])
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((1,), ("data",), abstract_device=device)):
        traced = with_gradients.trace(mingru_scan, "pallas_" + platform.replace("cuda", "gpu"), x, x, h0, reset, x)
        text = traced.lower(lowering_platforms=(platform,)).as_text()
    splits_time = platform == "cuda" and shape[0] < 256  # it then takes two passes each way
    assert text.count("tpu_custom_call" if platform == "tpu" else "gpu.triton") == (4 if splits_time else 2)


def test_a_kernel_that_cannot_run_is_an_error():
    with pytest.raises(ValueError, match="needs a GPU or a TPU"):
        mingru_scan(*inputs((3, 7, 5))[:2], impl="pallas")


@pytest.mark.parametrize(("platform", "loops"), [("cpu", 2), ("cuda", 0), ("tpu", 0)])
def test_auto_is_one_loop_each_way_on_a_cpu_and_associative_elsewhere(platform, loops):
    x = jnp.ones((1, 8, 2))
    traced = jax.jit(jax.grad(lambda a, b: linear_scan(a, b).sum(), (0, 1))).trace(x, x)
    assert traced.lower(lowering_platforms=(platform,)).as_text().count("stablehlo.while") == loops


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"impl": "fast"}, "Unknown scan impl 'fast'"),
        ({"b": np.ones((2, 3))}, "of one shape"),
        ({"h0": np.ones(4)}, "h0 must be"),
        ({"reset": np.ones(3, bool)}, "reset must be"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        linear_scan(**{"a": np.ones((2, 3, 4)), "b": np.ones((2, 3, 4))} | change)
