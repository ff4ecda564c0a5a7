"""Flash attention by others' kernels: tokamax's and cuDNN's on a GPU, splash attention on a TPU."""

import contextlib
import importlib.util
import logging
import math
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm.ops import kernels
from jaxlm.ops.attention import Arrays
from jaxlm.ops.kernels import KernelUnavailable
from jaxlm.ops.mask import Mask
from jaxlm.ops.padding import padded

SPLASH_UNIT = 128  # its blocks are multiples of this
SPLASH_BLOCK = 512


def tokamax(arrays: Arrays, *, scale: float, rate: float) -> Array:
    """Takes packed rows, windows and caches as a range of keys for each query. No mask is made."""
    queries, keys, values, mask, bias, _ = arrays
    if importlib.util.find_spec("tokamax") is None:
        raise KernelUnavailable("tokamax comes with jaxlm's `gpu` extra, on Python 3.12 or later.")
    kernels.require_gpu("tokamax's attention", (8, 0))
    if queries.dtype.itemsize != 2 or rate:
        raise KernelUnavailable("tokamax needs bfloat16, and no dropout on the attention weights.")
    if bias is not None or not isinstance(mask, Mask) or mask.has_gaps or not mask.consecutive:
        raise KernelUnavailable("tokamax takes no bias, and only a `Mask` of consecutive segments.")
    # Private, so pyproject.toml pins the version. The public call takes only a dense mask.
    from tokamax._src.ops.attention import base, pallas_mosaic_gpu

    logging.getLogger("absl").addFilter(_is_news)
    first, end = mask.key_ranges()
    sees_any = first < end
    # A softmax over nothing need not be finite, so padding looks at one key, near the diagonal.
    nearby = jnp.minimum(jnp.arange(queries.shape[2]), keys.shape[2] - 1)
    first = jnp.where(sees_any, first, nearby)[:, None]  # [batch, 1, time]
    end = jnp.where(sees_any, end, nearby + 1)[:, None]
    if mask.causal and mask.start is None and queries.shape[2] == keys.shape[2]:
        ranges = base.Mask(k_start=first, is_causal=True)
    else:
        ranges = base.Mask(k_start=first, k_end=end)

    time_first = (x.swapaxes(1, 2) for x in (queries, keys, values))
    flash = pallas_mosaic_gpu.PallasMosaicGpuFlashAttention()
    mixed = flash(*time_first, mask=ranges, logits_scale=scale).swapaxes(1, 2)
    return jnp.where(sees_any[:, None, :, None], mixed, 0)


def _is_news(record: logging.LogRecord) -> bool:
    """tokamax warns, at length, of every shape for which it ships no tuned block sizes."""
    return not str(record.msg).startswith("Autotuning cache miss")


def cudnn_masked(arrays: Arrays, *, scale: float, rate: float) -> Array:
    """For any mask. cuDNN takes packed rows only as a dense one, which all heads and layers share."""
    queries, keys, values, mask, bias, _ = arrays
    _require_cudnn(queries, rate)
    visible = (mask.dense() if isinstance(mask, Mask) else mask)[:, None]  # [batch, 1, time, span]
    sees_any = visible.any(-1, keepdims=True)
    visible |= ~sees_any  # a fused softmax over nothing need not be finite
    if bias is not None:
        bias = bias.astype(queries.dtype)
    can_skip = isinstance(mask, Mask) and mask.causal and mask.start is None
    told = {"is_causal": True} if can_skip else {}
    # JAX hands cuDNN a mask as a bias and, before 0.12, always asks for its dense gradient.
    asks = "jax._src.cudnn.fused_attention_stablehlo.should_export_dbias"
    must_patch = bias is None and jax.__version_info__ < (0, 12)
    with mock.patch(asks, lambda *shapes: False, create=True) if must_patch else contextlib.nullcontext():
        mixed = _cudnn(queries, keys, values, bias, visible, scale=scale, **told)
    return jnp.where(sees_any, mixed, 0)


def cudnn_lengths(arrays: Arrays, *, scale: float, rate: float) -> Array:
    """For rows that each hold one document and then padding. No mask is made."""
    queries, keys, values, mask, bias, _ = arrays
    _require_cudnn(queries, rate)
    mask = _described(mask, bias, "cuDNN's attention by lengths")
    if mask.has_gaps or (mask.window is not None and not mask.causal):
        raise KernelUnavailable("cuDNN's attention by lengths takes neither gaps nor a window that looks ahead.")
    told: dict[str, Any] = {
        "is_causal": mask.causal,
        "query_seq_lengths": jnp.maximum((mask.segments > 0).sum(1, dtype=jnp.int32), 1),
        "key_value_seq_lengths": jnp.maximum((mask.key_segments > 0).sum(1, dtype=jnp.int32), 1),
    }
    if mask.window is not None:
        told["local_window_size"] = (mask.window - 1, 0)
    return _without_empty_rows(_cudnn(queries, keys, values, scale=scale, **told), mask)


def splash(interpret: bool, arrays: Arrays, *, scale: float, rate: float) -> Array:
    """Takes packed rows by their segments. With several devices, it must be called inside `jax.shard_map`."""
    queries, keys, values, mask, bias, _ = arrays
    if rate or not (interpret or kernels.platform() == "tpu"):
        raise KernelUnavailable("Splash attention needs a TPU, and no dropout on the attention weights.")
    mask = _described(mask, bias, "Splash attention")
    from jax.experimental.pallas.ops.tpu import splash_attention as tpu

    _, heads, time, _ = queries.shape
    queries, keys, values = (padded(x, {2: SPLASH_UNIT}) for x in (queries * scale, keys, values))
    segments = (padded(x, {1: SPLASH_UNIT}) for x in (mask.segments, mask.key_segments))
    shape = queries.shape[2], keys.shape[2]
    if mask.window is not None:
        pattern: Any = tpu.LocalMask(shape, (mask.window - 1, 0 if mask.causal else mask.window - 1), 0)
    else:
        pattern = tpu.CausalMask(shape) if mask.causal else tpu.FullMask(shape)
    rows, columns = (math.gcd(length, SPLASH_BLOCK) for length in shape)
    sizes = tpu.BlockSizes(rows, columns, block_q_dkv=rows, block_kv_dkv=columns, block_q_dq=rows, block_kv_dq=columns)
    kernel = tpu.make_splash_mha_single_device(
        tpu.MultiHeadMask([pattern] * heads), block_sizes=sizes, interpret=interpret
    )
    mixed = jax.vmap(kernel)(queries, keys, values, tpu.SegmentIds(*segments))
    return _without_empty_rows(mixed[:, :, :time], mask)


def _cudnn(queries: Array, keys: Array, values: Array, *dense: Any, **told: Any) -> Array:
    time_first = (x.swapaxes(1, 2) for x in (queries, keys, values))
    return jax.nn.dot_product_attention(*time_first, *dense, implementation="cudnn", **told).swapaxes(1, 2)


def _require_cudnn(queries: Array, dropout_rate: float) -> None:
    if kernels.platform() != "gpu" or queries.dtype.itemsize != 2 or queries.shape[-1] % 8 or dropout_rate:
        raise KernelUnavailable(
            "cuDNN's attention needs an NVIDIA GPU, bfloat16, heads whose width is a multiple of 8, "
            "and no dropout on the attention weights."
        )


def _described(mask: Mask | Array, bias: Array | None, kernel: str) -> Mask:
    if bias is not None or not isinstance(mask, Mask) or mask.start is not None:
        raise KernelUnavailable(f"{kernel} takes no bias, dense mask or cache.")
    return mask


def _without_empty_rows(mixed: Array, mask: Mask) -> Array:
    """These kernels leave anything in the rows of padding. A real query always has a key: itself, or its source."""
    return jnp.where(mask.segments[:, None, :, None] > 0, mixed, 0)
