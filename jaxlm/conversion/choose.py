"""Finds the blocks whose attention matters most."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlm.data.batch import Batch
from jaxlm.models.base import Tokens
from jaxlm.models.layers import Context
from jaxlm.models.params import Blueprint, Params
from jaxlm.objectives.match_attention import attended, recurred, with_mlp
from jaxlm.util.console import Progress


def harms(teacher: Blueprint, hybrid: Blueprint, params: Params, rows: list[Batch]) -> np.ndarray:
    """[rows, blocks]: the KL from the teacher when that block alone is recurrent.

    `params` has the weights of both models. Each batch is one row.
    """
    blocks = teacher.config.n_layers
    log_probs = functools.partial(_log_probs, teacher, hybrid, params)
    found = np.zeros((len(rows), blocks))
    with Progress("Choosing", found.size, "passes") as progress:
        for i, row in enumerate(rows):
            wanted = log_probs(row, -1)
            for number in range(blocks):
                found[i, number] = _divergence(wanted, log_probs(row, number), row.weights[0])
                progress.advance()
    return found


def echoed(row: Batch, seed: int) -> Batch:
    """A row's tokens in a random order, twice. Only recall predicts the second half, which alone counts."""
    real = row.inputs[row.segments > 0]
    length = row.inputs.shape[1]
    half = np.random.default_rng(seed).choice(real, max(length // 2, 1))
    tokens = jax.device_get(Tokens.whole(np.resize(half, (1, length))))
    weights = (tokens.positions >= len(half)).astype(np.float32)
    return Batch(tokens.ids, row.targets, weights, tokens.segments, tokens.positions)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _log_probs(teacher: Blueprint, hybrid: Blueprint, params: Params, row: Batch, number: Any) -> Array:
    """[time, vocab]. The replaced block's number is traced, so that one program serves all."""
    model: Any = teacher.build(params)
    student: Any = hybrid.build(params)
    context = Context(row.segments, row.positions)
    x = model.embedded(Tokens(row.inputs, row.segments, row.positions), None)
    for i, (block, other) in enumerate(zip(model.blocks, student.blocks)):
        x += lax.cond(
            number == i,
            functools.partial(recurred, other, x, context),
            functools.partial(attended, block, x, context),
        )
        x = with_mlp(block, x)
    return jax.nn.log_softmax(model.head()(model.final_norm(x[0])))


@jax.jit
def _divergence(wanted: Array, got: Array, weights: Array) -> Array:
    return (jnp.exp(wanted) * (wanted - got)).sum(1) @ weights / jnp.maximum(weights.sum(), 1)
