import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from jaxlm.ops.kernels import KernelUnavailable
from jaxlm.ops.scan_kernels import fused_mingru, gpu
from jaxlm.training.compilation.gpus import Target
from tests.helpers import relative_error

CAN_INTERPRET = jax.__version_info__ >= (0, 12)
interpreted = pytest.mark.skipif(not CAN_INTERPRET, reason="needs the Mosaic GPU interpreter of JAX 0.12")

H100 = AbstractDevice(device_kind="NVIDIA H100", num_cores=1, platform="cuda")


def both_ways(interpret, logits, candidate, h0, reset, h_grad):
    """h, and the gradients of sum(h * h_grad) for the logits, the candidate and h0."""
    h, pull_back = jax.vjp(lambda *args: fused_mingru("mosaic", interpret, *args, reset), logits, candidate, h0)
    return h, *pull_back(h_grad)


def by_rows(mesh, interpret):
    rows = PartitionSpec("data")
    scan = functools.partial(both_ways, interpret)
    return jax.jit(jax.shard_map(scan, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False))


def loop(logits, candidate, h0, reset, h_grad):
    """What `both_ways` should give, one step at a time in float64."""
    logits, candidate, h0, h_grad = (np.asarray(x, np.float64) for x in (logits, candidate, h0, h_grad))
    keep = ~reset[..., None]
    z = 1 / (1 + np.exp(-logits))
    g = np.where(candidate >= 0, candidate + 0.5, 1 / (1 + np.exp(-candidate)))
    a = keep * (1 - z)
    states = [h0]
    for t in range(z.shape[1]):
        states.append(a[:, t] * states[-1] + z[:, t] * g[:, t])
    states = np.stack(states, 1)
    total_grad = np.zeros_like(z)
    flowing = 0.0
    for t in reversed(range(z.shape[1])):
        total_grad[:, t] = flowing + h_grad[:, t]
        flowing = total_grad[:, t] * a[:, t]
    logits_grad = total_grad * (g - keep * states[:, :-1]) * z * (1 - z)
    candidate_grad = total_grad * z * np.where(candidate >= 0, 1, g * (1 - g))
    return states[:, 1:], logits_grad, candidate_grad, flowing


def inputs(shape, dtype="float32"):
    rng = np.random.default_rng(0)
    logits, candidate, h_grad = rng.normal(size=(3, *shape)).astype(jnp.dtype(dtype))
    h0 = rng.normal(size=shape[::2]).astype(np.float32)
    reset = np.zeros(shape[:2], bool)
    reset[-1, 3::11] = True
    return logits - 2, candidate, h0, reset, h_grad  # slow gates, so that a state outlasts a span


def abstract_inputs(shape, dtype, sharding=None):
    like = functools.partial(jax.ShapeDtypeStruct, sharding=sharding)
    x = like(shape, dtype)
    return x, x, like(shape[::2], "float32"), like(shape[:2], bool), x


@interpreted
@pytest.mark.parametrize(
    "shape", [(2, 5, 1), (2, 19, 131), (1, 9, 300)], ids=["one span", "three spans of a wide tile", "narrow tiles"]
)
def test_values_and_gradients_match_a_float64_loop(shape, monkeypatch):
    monkeypatch.setattr(gpu, "GPU_SHORTEST_SPAN", 8)  # interpreting is slow
    arguments = inputs(shape)
    results = jax.jit(functools.partial(both_ways, True))(*arguments)
    for got, expected in zip(results, loop(*arguments), strict=True):
        assert relative_error(got, expected) < 2e-6


@interpreted
def test_bfloat16_is_carried_in_float32_inside_shard_map():
    logits, *others = inputs((1, 40, 4), "bfloat16")
    arguments = np.full_like(logits, -7), *others  # 1 - z rounds to 1 in bfloat16
    results = by_rows(Mesh(jax.devices()[:1], "data"), interpret=True)(*arguments)
    assert [x.dtype.name for x in results] == ["bfloat16"] * 3 + ["float32"]
    for got, expected in zip(results, loop(*arguments), strict=True):
        assert relative_error(got, expected) < 2**-7
    assert relative_error(results[-1], loop(*arguments)[-1]) < 2e-6


@pytest.mark.skipif(CAN_INTERPRET, reason="this JAX has the interpreter")
def test_an_older_jax_says_that_it_cannot_interpret():
    with pytest.raises(KernelUnavailable, match=r"JAX 0\.12"):
        both_ways(True, *inputs((1, 8, 4)))


@pytest.mark.parametrize(
    ("shape", "dtype", "launches"),
    [((6, 77, 50), "float32", 4), ((1024, 512, 512), "bfloat16", 2)],  # few rows take two sweeps each way
)
def test_it_lowers_inside_shard_map(shape, dtype, launches):
    mesh = AbstractMesh((2,), ("data",), (AxisType.Auto,), abstract_device=H100)
    with jax.sharding.use_abstract_mesh(mesh):
        traced = by_rows(mesh, interpret=False).trace(*abstract_inputs(shape, dtype))
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call @mosaic_gpu") == launches


@pytest.mark.gpu_compiler
def test_xla_compiles_it_for_h100s():
    mesh = Mesh(Target.parse("h100:2").devices(), "data")
    arguments = abstract_inputs((16, 4096, 768), "bfloat16", NamedSharding(mesh, PartitionSpec("data")))
    compiled = by_rows(mesh, interpret=False).lower(*arguments).compile()
    assert compiled.as_text().count('custom_call_target="mosaic_gpu') == 4
    lag = 8 * 4096 * 768 * 2  # the one array that is saved for the backward pass, of an input's size
    assert compiled.memory_analysis().temp_size_in_bytes - lag < 8e6
