import dataclasses
import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlm.ops import Mask, attention
from jaxlm.ops.attention_blockwise import blocks_in_view, blockwise
from jaxlm.ops.dropout import for_share
from tests.helpers import relative_error


def test_the_fused_call_is_given_the_right_layout_mask_bias_and_scale(monkeypatch):
    """cuDNN cannot run here, so JAX's own XLA form of the same call stands in for it."""
    fused, rng = jax.nn.dot_product_attention, np.random.default_rng(0)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda *x, scale, implementation: fused(*x, scale=scale))
    queries, keys, values = (jnp.asarray(rng.normal(size=(2, 3, n, 8)), jnp.bfloat16) for n in (5, 7, 7))
    mask, bias = (rng.random((2, 5, 7)) < 0.5) | (np.arange(7) == 0), jnp.asarray(rng.normal(size=(1, 3, 5, 7)))
    got, expected = (
        attention(queries, keys, values, jnp.asarray(mask), bias=bias, scale=0.5, impl=x) for x in ("cudnn", "plain")
    )
    np.testing.assert_allclose(np.float32(got), np.float32(expected), atol=0.03)


def oracle(queries, keys, values, mask, mixed_grad):
    """The result and the three gradients, one query at a time in float64."""
    queries, keys, values = (np.float64(x) for x in (queries, keys, values))
    mixed, grads = np.zeros_like(queries), [np.zeros_like(x) for x in (queries, keys, values)]
    scale, group = queries.shape[-1] ** -0.5, queries.shape[1] // keys.shape[1]
    for row, head, t in np.ndindex(queries.shape[:3]):
        slot = t if mask.start is None else t + mask.start[row]
        seen = [
            s
            for s, segment in enumerate(mask.key_segments[row])
            if 0 < segment == mask.segments[row, t]
            and (s <= slot or not mask.causal)
            and (mask.window is None or abs(slot - s) < mask.window)
        ]
        if seen:
            here, there = (row, head, t), (row, head // group, seen)
            weights = np.exp(keys[there] @ queries[here] * scale)
            weights /= weights.sum()
            mixed[here] = weights @ values[there]
            scores_grad = (np.diag(weights) - np.outer(weights, weights)) @ (values[there] @ mixed_grad[here]) * scale
            grads[0][here] = scores_grad @ keys[there]
            grads[1][there] += np.outer(scores_grad, queries[here])
            grads[2][there] += np.outer(weights, mixed_grad[here])
    return mixed, *grads


def lengths(*documents, width):
    return np.pad(np.repeat(np.arange(1, len(documents) + 1), documents), (0, width - sum(documents))).astype(np.int32)


PACKED = np.stack([lengths(9, 1, 15, width=29), lengths(29, width=29), np.zeros(29, np.int32)])
SINGLE = np.stack([lengths(9, width=29), lengths(29, width=29), np.zeros(29, np.int32)])
SOURCES = np.stack([lengths(3, 8, 2, width=18), lengths(5, width=18), np.zeros(18, np.int32)])
MASKS = {
    "causal": Mask(PACKED, PACKED, causal=True),
    "window": Mask(PACKED, PACKED, causal=True, window=6),
    "both ways": Mask(PACKED, PACKED),
    "window both ways": Mask(PACKED, PACKED, window=6),
    "source": Mask(PACKED, SOURCES),
    "cache": Mask(np.ones((3, 11), np.int32), SINGLE, np.array([-2, 18, 3]), causal=True, window=10),
}


def in_small_blocks(queries, keys, values, mask, key=None, rate=0.0):
    return blockwise((queries, keys, values, mask, None, key), scale=queries.shape[-1] ** -0.5, rate=rate, block=8)


def arrays_for(mask, key_heads=2):
    """Queries, keys, values, and a gradient for the result."""
    rng, time, span = np.random.default_rng(0), mask.segments.shape[1], mask.key_segments.shape[1]
    shapes = [(3, 4, time, 8), (3, key_heads, span, 8), (3, key_heads, span, 8), (3, 4, time, 8)]
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


def both_ways(function, mask, queries, keys, values, mixed_grad):
    def run(mask, *arrays):
        mixed, pull_back = jax.vjp(lambda *x: function(*x, mask), *arrays)
        return mixed, *pull_back(mixed_grad.astype(mixed.dtype))

    return jax.jit(run)(mask, queries, keys, values)


def assert_is_right(function, mask, dtype=jnp.float32, tolerance=2e-6):
    *arrays, mixed_grad = (np.asarray(x.astype(dtype)) for x in arrays_for(mask))
    expected = oracle(*arrays, mask, np.float64(mixed_grad))
    for got, want in zip(both_ways(function, mask, *arrays, mixed_grad), expected, strict=True):
        assert relative_error(got, want) < tolerance
        assert not np.asarray(got[2]).any()  # the empty row


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("function", [attention, in_small_blocks])
def test_values_and_gradients_match_a_float64_loop(function, mask):
    assert_is_right(function, MASKS[mask])


def test_blocks_on_a_cache_have_no_conditional_and_on_a_gpu_a_known_number(platform):
    mask = MASKS["cache"]
    assert_is_right(functools.partial(in_small_blocks), mask)
    compiled = jax.jit(functools.partial(in_small_blocks)).lower(*arrays_for(mask)[:3], mask).compile().as_text()
    assert " conditional(" not in compiled
    assert platform == "cpu" or compiled.count(" while(") == compiled.count("known_trip_count")


@pytest.mark.parametrize("mask", MASKS)
def test_key_ranges_say_what_the_dense_mask_does(mask):
    first, end = (x[..., None] for x in MASKS[mask].key_ranges())
    slots = np.arange(MASKS[mask].key_segments.shape[1])
    np.testing.assert_array_equal((first <= slots) & (slots < end), MASKS[mask].dense())


@pytest.mark.gpu_compiler
@pytest.mark.parametrize("mask", MASKS)
def test_tokamax_is_told_what_the_mask_says(mask, monkeypatch):
    """Its kernel cannot run here, so its own XLA form of the same call stands in."""
    base = pytest.importorskip("tokamax._src.ops.attention.base")
    kernel = "tokamax._src.ops.attention.pallas_mosaic_gpu.PallasMosaicGpuFlashAttention"
    monkeypatch.setattr(kernel, base.DotProductAttention)
    monkeypatch.setattr("jaxlm.ops.kernels.require_gpu", lambda *args: None)
    promised = dataclasses.replace(MASKS[mask], consecutive=True)
    assert_is_right(functools.partial(attention, impl="tokamax"), promised, jnp.bfloat16, 0.01)
    with pytest.raises(ValueError, match="consecutive"):
        attention(*map(jnp.bfloat16, arrays_for(promised)[:3]), MASKS[mask], impl="tokamax")


@pytest.mark.gpu_compiler
def test_cudnn_computes_no_gradient_for_a_mask(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    cudnn = "jax._src.cudnn.fused_attention_stablehlo"
    monkeypatch.setattr(f"{cudnn}.check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(f"{cudnn}.check_compute_capability", lambda capability: True)
    monkeypatch.setattr(f"{cudnn}.is_cuda_compute_capability_equal", lambda capability: capability == "9.0")
    x, segments = jax.ShapeDtypeStruct((2, 4, 256, 64), "bfloat16"), jax.ShapeDtypeStruct((2, 256), "int32")
    gradient = jax.grad(lambda *args: attention(*args, impl="cudnn").astype("float32").sum(), (0, 1, 2))
    traced = jax.jit(gradient).trace(x, x, x, Mask(segments, segments, causal=True))
    lines = traced.lower(lowering_platforms=("cuda",)).as_text().splitlines()
    (backward,) = (line for line in lines if "custom_call @" in line and "SoftmaxBackward" in line)
    assert "256x256" not in backward.rpartition("->")[2]


def test_a_causal_square_in_two_halves_matches_a_float64_loop(monkeypatch):
    monkeypatch.setattr(sys.modules[attention.__module__], "LEAST_HALVED", 8)
    assert_is_right(functools.partial(attention), MASKS["window"])


@pytest.mark.parametrize("mask", ["causal", "window", "source"])
def test_splash_attention_matches_a_float64_loop(mask):
    assert_is_right(functools.partial(attention, impl="splash_interpreted"), MASKS[mask])


def test_splash_attention_lowers_for_a_tpu():
    x, segments = jax.ShapeDtypeStruct((4, 12, 1024, 64), "bfloat16"), jax.ShapeDtypeStruct((4, 1024), "int32")
    gradient = jax.grad(lambda *args: attention(*args, impl="splash").astype("float32").sum(), (0, 1, 2))
    device = jax.sharding.AbstractDevice(device_kind="TPU v5 lite", num_cores=1, platform="tpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((1,), ("data",), abstract_device=device)):
        traced = jax.jit(gradient).trace(x, x, x, Mask(segments, segments, causal=True))
        assert traced.lower(lowering_platforms=("tpu",)).as_text().count("tpu_custom_call") == 3


@pytest.mark.parametrize(
    ("impl", "mask"),
    [
        ("cudnn", MASKS["window"]),
        ("cudnn", MASKS["cache"]),
        ("cudnn_lengths", Mask(SINGLE, SINGLE, causal=True, window=6)),
        ("cudnn_lengths", Mask(SINGLE, SINGLE[[1, 0, 2], :18])),
    ],
    ids=["packed", "cache", "lengths", "source lengths"],
)
def test_cudnn_is_told_what_the_mask_says(impl, mask, monkeypatch):
    fused = jax.nn.dot_product_attention
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda *x, implementation, **told: fused(*x, **told))
    assert_is_right(functools.partial(attention, impl=impl), mask, jnp.bfloat16, 0.01)


@pytest.mark.parametrize("share", [None, 3])
def test_blocks_drop_the_weights_that_the_plain_form_drops(share):
    mask, key = MASKS["causal"], jax.random.key(1)
    key = key if share is None else for_share(key, jnp.int32(share))
    got = both_ways(functools.partial(in_small_blocks, key=key, rate=0.3), mask, *arrays_for(mask))
    expected = both_ways(functools.partial(attention, dropout_key=key, dropout_rate=0.3), mask, *arrays_for(mask))
    for ours, theirs in zip(got, expected, strict=True):
        assert relative_error(ours, np.asarray(theirs)) < 2e-6
    assert relative_error(got[0], np.asarray(attention(*arrays_for(mask)[:3], mask))) > 0.1


@pytest.mark.parametrize(("causal", "window", "count"), [(False, None, 64), (True, None, 36), (True, 9, 15)])
def test_hidden_blocks_are_never_visited(causal, window, count):
    segments = np.ones((1, 64), np.int32)
    mask = Mask(segments, segments, causal=causal, window=window)
    needed = np.argwhere(np.asarray(mask.dense()).reshape(8, 8, 8, 8).any((1, 3))) * 8
    np.testing.assert_array_equal(blocks_in_view(mask, 8, 8), needed)
    assert len(needed) == count


@pytest.mark.parametrize(
    ("impl", "message"),
    [("blockwise", "neither a bias"), ("splash", "needs a TPU"), ("cudnn", "NVIDIA"), ("x", "Unknown")],
)
def test_a_kernel_that_cannot_run_is_an_error(impl, message):
    with pytest.raises(ValueError, match=message):
        attention(*arrays_for(MASKS["causal"])[:3], MASKS["causal"], bias=jnp.zeros(1), impl=impl)
