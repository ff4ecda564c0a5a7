"""Which kernels are offered, and which are trusted. Stand-ins take the fused ones' places."""

import dataclasses
import types

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlm import ops
from jaxlm.ops import kernels, self_check
from jaxlm.ops.attention import plain


@dataclasses.dataclass
class StandIn:
    function: object
    tried_on: str = "gpu"
    package: str = "jax"
    single_documents: bool = False

    def __call__(self, *arrays, **options):
        return self.function(*arrays, **options)


def without_a_maximum(queries, keys, values, mask, bias, key, *, scale, rate):
    """Right on mild inputs. Where all of a row's scores are very negative, it divides 0 by 0."""
    visible = mask.dense()[:, None]
    odds = jnp.where(visible, jnp.exp(jnp.minimum(scale * queries @ keys.mT, 60)), 0)
    return odds / jnp.where(visible.any(-1, keepdims=True), odds.sum(-1, keepdims=True), 1) @ values


def call_of(function, *shapes):
    with kernels.recording() as calls:
        jax.eval_shape(function, *shapes)
    return next(iter(calls))


def attend(x, segments):
    return ops.attention(x, x, x, ops.Mask(segments, segments, causal=True))


def on_a_gpu(monkeypatch, capability):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    device = types.SimpleNamespace(compute_capability=capability)
    monkeypatch.setattr("jax.extend.backend.get_default_device", lambda: device)


def test_a_kernel_that_fails_only_on_harsh_inputs_is_rejected(monkeypatch):
    monkeypatch.setitem(kernels.TABLE["attention"], "naive", StandIn(without_a_maximum))
    trial = self_check.Trial(call_of(attend, np.zeros((3, 2, 32, 8), np.float32), np.zeros((3, 32), np.int32)))
    assert trial.measure("naive").error < 1e-5
    with pytest.raises(self_check.Rejected, match="on harsh inputs"):
        trial.checked("naive")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("op", ["attention", "scan", "delta"])
def test_right_kernels_pass(op, dtype):
    x, gates = jnp.zeros((3, 2, 128, 16), dtype), np.zeros((3, 2, 128), np.float32)
    name, *traced = {
        "attention": ("blockwise", attend, x, np.zeros((3, 128), np.int32)),
        "scan": ("pallas_gpu_interpreted", lambda x: ops.mingru_scan(x, x), x[0]),
        "delta": ("pallas_gpu_interpreted", lambda x, g: ops.gated_delta_rule(x, x, x, g, g), x, gates),
    }[op]
    found = self_check.Trial(call_of(*traced), reference=kernels.REFERENCES[op]).checked(name)
    assert found.error > 0 and np.isfinite(found.harsh_error)


def test_a_forward_pass_on_a_gpu_takes_the_first_right_kernel_and_tensor_cores(monkeypatch):
    def named(*arrays, **options):
        with jax.named_scope("the_right_one"):
            return plain(arrays, **options)

    table = {x: kernels.TABLE["attention"][x] for x in ("auto", "plain", "blockwise")}
    table |= {"naive": StandIn(without_a_maximum), "right": StandIn(named)}
    monkeypatch.setitem(kernels.TABLE, "attention", table)
    on_a_gpu(monkeypatch, "8.0")

    def lowered(length):
        def forward(x, segments):
            with kernels.inference("float32"):
                return attend(x @ jnp.eye(8), segments)

        arrays = np.zeros((3, 2, length, 8), np.float32), np.zeros((3, length), np.int32)
        assert jax.eval_shape(forward, *arrays).dtype == jnp.float32
        return jax.jit(forward).lower(*arrays).as_text(debug_info=True)

    prompt = lowered(40)
    assert "the_right_one" in prompt and "bf16" in prompt and "[HIGH, HIGH]" in prompt
    assert "the_right_one" not in lowered(1)
    with jax.default_matmul_precision("highest"):
        exact = lowered(40)
    assert "bf16" not in exact and "[HIGH, HIGH]" not in exact
    self_check.first_right.cache_clear()


@pytest.mark.parametrize(
    ("impl", "capability", "is_offered"),
    [
        ("pallas_mosaic", "8.6", jax.__version_info__ >= (0, 12)),
        ("pallas_mosaic", "7.0", False),
        ("pallas_mosaic", "gfx942", False),
        ("pallas_mosaic", "9.0", True),
        ("pallas_gpu", "7.5", False),
        ("pallas_gpu", "8.0", True),
    ],
)
def test_a_scan_kernel_is_offered_only_where_it_compiles(impl, capability, is_offered, monkeypatch):
    on_a_gpu(monkeypatch, capability)
    x = jax.ShapeDtypeStruct((2, 64, 128), "bfloat16")

    def trace():
        return jax.eval_shape(lambda x: ops.mingru_scan(x, x, impl=impl), x)

    if is_offered:
        assert trace().shape == x.shape
    else:
        with pytest.raises(kernels.KernelUnavailable, match="compute capability"):
            trace()
