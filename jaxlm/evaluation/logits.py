"""The logits of whole rows. Rows and lengths are rounded up, so that any number of calls compile few shapes."""

import functools

import jax
import numpy as np

from jaxlm.models import Tokens
from jaxlm.models.params import Blueprint, Params
from jaxlm.util.arithmetic import bucket


def logits_of(blueprint: Blueprint, params: Params, ids: np.ndarray, source: np.ndarray | None) -> jax.Array:
    """int [batch, time] -> float32 [batch, time, vocab]."""
    rows, length = ids.shape
    most = blueprint.abstract.max_positions
    logits = _logits(blueprint, params, _padded(ids, most), None if source is None else _padded(source, most))
    if logits.shape[:2] == ids.shape:
        return logits
    return jax.device_put(np.asarray(logits)[:rows, :length])  # JAX would compile a slice for each shape


def _padded(ids: np.ndarray, most: int | None) -> Tokens:
    rows, length = ids.shape
    shape = bucket(rows, 1), min(bucket(length, 16), most or 2**31)
    padding = (0, shape[0] - rows), (0, shape[1] - length)
    positions = np.broadcast_to(np.arange(length, dtype=np.int32), ids.shape)
    return Tokens._make(np.pad(x, padding) for x in (ids, np.ones_like(ids), positions))


@functools.partial(jax.jit, static_argnames="blueprint")
@jax.default_matmul_precision("float32")
def _logits(blueprint: Blueprint, params: Params, tokens: Tokens, source: Tokens | None) -> jax.Array:
    model = blueprint.build(params)
    memory = None if source is None else model.encode(source)
    return model.head()(model(tokens, memory=memory).hidden)
