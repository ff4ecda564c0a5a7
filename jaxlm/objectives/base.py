"""The `Objective` protocol, and the one way to run a model on a batch."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlm.data.batch import Batch
from jaxlm.models.base import Model, Output, State, Tokens
from jaxlm.models.layers import lora
from jaxlm.models.layers.mixer import nth_key
from jaxlm.models.params import Blueprint, Params
from jaxlm.ops import bfloat16_cpu
from jaxlm.util.arithmetic import ceil_div

# name -> (sum, weight). Such pairs add up over micro-batches, devices and steps.
Sums = dict[str, tuple[Any, Any]]


class Loss(NamedTuple):
    """What is minimised is the sum of the `terms`, each divided by the count of its name."""

    terms: dict[str, Array]  # each is summed over the batch
    metrics: Sums  # "loss" picks the best step. "cross_entropy", if given, yields the perplexity.
    state: State = None  # the model's, after the batch


class Objective(Protocol):
    """It must be hashable. It gets batches of [rows, time], whose empty rows must add nothing."""

    def counts(self, batch: Batch) -> dict[str, Array]:
        """The denominators. They are summed over a step's micro-batches and devices first."""

    def __call__(self, model: Model, batch: Batch, *, frozen: Params, state: State, key: Array | None) -> Loss:
        """`frozen` has the weights that get no gradient. In validation the key is None."""


def forward(model: Model, batch: Batch, state: State = None, key: Array | None = None) -> Output:
    """Encodes the source, if there is one, and reads the inputs. A key turns dropout on."""
    source_key, key = (None, None) if key is None else jax.random.split(key)
    memory = None if batch.source is None else model.encode(Tokens(*batch.source), key=source_key)
    tokens = Tokens(batch.inputs, batch.segments, batch.positions)
    return model(tokens, state, memory=memory, key=key)


def starting_model(model: Model) -> Model:
    """The model as the run began. Under LoRA that is its base, which takes no second copy."""
    return lora.without_adapters(model) if model.teacher is None else model.teacher


def batch_of(tokens: Tokens, source: Tokens | None) -> Batch:
    """For `forward`, where there are no targets."""
    return Batch(tokens.ids, None, None, tokens.segments, tokens.positions, source)


def score(
    objective: Objective,
    blueprint: Blueprint,
    params: Params,
    batch: Batch,
    dtype: str,
    state: State = None,
    key: Array | None = None,
) -> Loss:
    """The objective on the model that has these weights, with its matrices cast to `dtype`."""
    params = blueprint.cast(params, dtype)
    frozen = {}
    if blueprint.is_partly_frozen:
        names = params.keys() - blueprint.trainable - blueprint.trainable_shapes.keys()  # by layer or stacked
        frozen = {name: params[name] for name in sorted(names)}
    trainable = {name: x for name, x in params.items() if name not in frozen}

    def whole(trainable: Params, batch: Batch, state: State, key: Array | None) -> Loss:
        model = blueprint.build(frozen | trainable)
        return objective(model, batch, frozen=frozen, state=state, key=key)

    rows, length = batch.inputs.shape
    chunk_len = getattr(objective, "chunk_len", 0)
    with bfloat16_cpu.fast_backward():
        if 0 < chunk_len < length:
            start = blueprint.abstract.initial_state(rows, 0) if state is None else state
            loss = _in_chunks(whole, trainable, batch, start, key, chunk_len)
        else:
            loss = whole(trainable, batch, state, key)
    return loss._replace(state=None) if state is None else loss


def _in_chunks(
    whole: Callable[..., Loss], trainable: Params, batch: Batch, state: State, key: Array | None, size: int
) -> Loss:
    """`whole`, whose terms and metrics are sums over tokens, taken `size` tokens at a time.

    The gradient is the whole rows': the backward pass computes each chunk again from the state
    before it. So memory holds one chunk's activations and one state for each chunk.
    """
    rows, length = batch.inputs.shape
    count = ceil_div(length, size)

    def split(x: Array) -> Array:
        """[rows, time] -> [chunks, rows, size]. Zeros are padding."""
        x = jnp.pad(x, [(0, 0), (0, count * size - length)])
        return x.reshape(rows, count, size).swapaxes(0, 1)

    # The loop adds up the chunks' gradients in the dtype of the weights that it is given.
    widened = jax.tree.map(lambda x: x.astype(jnp.float32), trainable)

    def read(state: State, numbered: tuple[Array, Batch]) -> tuple[State, Loss]:
        number, chunk = numbered
        loss = whole(_in_dtypes_of(trainable, widened), chunk, state, nth_key(key, number))
        return _in_dtypes_of(state, loss.state), loss._replace(state=None)

    chunks = jnp.arange(count), jax.tree.map(split, batch)
    state, losses = lax.scan(jax.checkpoint(read, prevent_cse=False), state, chunks)
    return jax.tree.map(lambda x: x.sum(0), losses)._replace(state=state)


def _in_dtypes_of(like: Any, tree: Any) -> Any:
    return jax.tree.map(lambda model, x: x.astype(model.dtype), like, tree)


def full_precision(dtype: str) -> contextlib.AbstractContextManager:
    """An accelerator rounds float32 products to fewer bits, unless they are traced under this."""
    return jax.default_matmul_precision("float32" if dtype == "float32" else None)
