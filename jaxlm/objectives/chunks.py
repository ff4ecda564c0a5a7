"""Scores long rows a chunk at a time, with the gradient of the whole rows.

The backward pass computes each chunk again from the state before it. So memory holds one chunk's
activations and one state for each chunk, however long the rows are.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlm.data.batch import Batch
from jaxlm.models.base import State
from jaxlm.models.layers.mixer import nth_key
from jaxlm.models.params import Params
from jaxlm.util.arithmetic import ceil_div


def score_in_chunks(
    score: Callable[[Params, Batch, State, Array | None], Any],
    trainable: Params,
    batch: Batch,
    state: State,
    key: Array | None,
    chunk_len: int,
) -> Any:
    """The `Loss` of the batch, from a `score` whose terms and metrics are sums over tokens."""
    rows, length = batch.inputs.shape
    count = ceil_div(length, chunk_len)

    def in_chunks(x: Array) -> Array:
        """[rows, time] -> [chunks, rows, chunk_len]. Zeros are padding."""
        x = jnp.pad(x, [(0, 0), (0, count * chunk_len - length)])
        return x.reshape(rows, count, chunk_len).swapaxes(0, 1)

    # The loop adds up the chunks' gradients in the dtype of the weights that it is given.
    widened = jax.tree.map(lambda x: x.astype(jnp.float32), trainable)

    def read(state: State, numbered: tuple[Array, Batch]) -> tuple[State, Any]:
        number, chunk = numbered
        weights = _in_dtypes_of(trainable, widened)
        loss = score(weights, chunk, state, nth_key(key, number))
        return _in_dtypes_of(state, loss.state), loss._replace(state=None)

    chunks = jnp.arange(count), jax.tree.map(in_chunks, batch)
    state, losses = lax.scan(jax.checkpoint(read, prevent_cse=False), state, chunks)
    return jax.tree.map(lambda x: x.sum(0), losses)._replace(state=state)


def _in_dtypes_of(like: Any, tree: Any) -> Any:
    return jax.tree.map(lambda model, x: x.astype(model.dtype), like, tree)
