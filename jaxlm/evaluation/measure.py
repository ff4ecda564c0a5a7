"""The loss of a batch, for training and evaluation alike, and its totals over many batches."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlm.data.batch import Batch
from jaxlm.data.text.tokenizer import Tokenizer
from jaxlm.models import Model, Tokens
from jaxlm.models.base import State
from jaxlm.models.params import Blueprint, Params
from jaxlm.ops import bfloat16_cpu, frozen_head, kernels
from jaxlm.ops.cross_entropy import TokenScores, score_tokens
from jaxlm.util.console import Progress

# name -> (sum, weight). "loss" is the cross-entropy alone, weighted by targets.
Sums = dict[str, tuple[Any, Any]]


class Scored(NamedTuple):
    cross_entropy: Array  # summed over targets
    auxiliary: Array  # summed over rows that have a target
    sums: Sums
    state: State
    tokens: TokenScores | None = None


def score(
    blueprint: Blueprint, params: Params, batch: Batch, dtype: str, state: State = None, key: Array | None = None
) -> Scored:
    """Runs the model on a batch of [rows, time], with its matrices cast to `dtype`. A key turns dropout on."""
    model = blueprint.build(blueprint.cast(params, dtype))
    source_key, key = (None, None) if key is None else jax.random.split(key)
    with full_precision(dtype), bfloat16_cpu.fast_backward():
        memory = None if batch.source is None else model.encode(Tokens(*batch.source), key=source_key)
        output = model(Tokens(batch.inputs, batch.segments, batch.positions), state, memory=memory, key=key)
        with jax.named_scope("head_and_loss"):
            total, scores = _head_and_loss(model, output.hidden, batch, dtype, is_frozen=bool(blueprint.lora_rank))
    has_target = batch.weights.any(1).astype(jnp.float32)  # [rows]
    losses = model.auxiliary_losses(output, scores.losses, batch.weights)
    extra = {f"{name}_loss": ((loss * has_target).sum(), has_target.sum()) for name, loss in losses.items()}
    sums = {"accuracy": (scores.hits.sum(), batch.weights.sum())}
    sums |= {name: (value.sum(0), weight.sum(0)) for name, (value, weight) in output.metrics.items()}
    sums |= extra | {"loss": (total, batch.weights.sum())}
    return Scored(total, sum((value for value, _ in extra.values()), jnp.float32(0)), sums, output.state, scores)


def _head_and_loss(model: Model, hidden: Array, batch: Batch, dtype: str, is_frozen: bool) -> tuple[Array, TokenScores]:
    head = model.head()
    head = head._replace(kernel=head.kernel.astype(dtype))  # a tied one is the embedding, which is not cast
    if is_frozen and kernels.platform() == "cpu" and head.kernel.shape[1] > frozen_head.WORDS:
        table, axis = (head.kernel.T, 0) if model.lm_head is None else (head.kernel, 1)  # so that it is not copied
        return frozen_head.score_tokens(hidden, table, head.bias, batch.targets, batch.weights, vocab_axis=axis)
    return score_tokens(hidden, head, batch.targets, batch.weights)


def full_precision(dtype: str) -> contextlib.AbstractContextManager:
    """An accelerator rounds float32 products to fewer bits, unless they are traced under this."""
    return jax.default_matmul_precision("float32" if dtype == "float32" else None)


class Totals:
    """Adds up `Sums` on the host, in float64. Its `sums` are JSON."""

    def __init__(self, sums: dict[str, Any] | None = None) -> None:
        self.sums: dict[str, Any] = dict(sums or {})

    def add(self, sums: Sums) -> None:
        for name, (value, weight) in jax.device_get(sums).items():
            old_value, old_weight = self.sums.get(name, (0.0, 0.0))
            self.sums[name] = [(np.asarray(value, np.float64) + old_value).tolist(), float(weight) + old_weight]

    def means(self) -> dict[str, Any]:
        """Each mean, with the perplexity and the bits per byte that the loss implies."""
        means = {name: (np.array(value) / weight).tolist() for name, (value, weight) in self.sums.items() if weight}
        bytes_per_token = means.pop("bytes", 0)
        if "loss" in means:
            means["perplexity"] = math.inf if means["loss"] > 700 else math.exp(means["loss"])
            means["bits_per_byte"] = means["loss"] / math.log(2) / bytes_per_token if bytes_per_token else math.nan
        return means

    @property
    def tokens(self) -> int:
        return round(self.sums.get("loss", (0, 0))[1])


def text_bytes(batch: Batch, tokenizer: Tokenizer) -> Sums:
    """How much text a batch's targets stand for, as a sum to add to the model's."""
    targets = batch.targets[batch.weights > 0]
    return {"bytes": (tokenizer.byte_counts[targets[targets < tokenizer.size]].sum(), len(targets))}


def measure(
    blueprint: Blueprint,
    params: Params,
    tokenizer: Tokenizer,
    batches: Iterable[Batch],
    *,
    targets: int | None = None,
    dtype: str = "float32",
    place: Callable[[Batch], Batch] = lambda batch: batch,
    sums: Callable[[Blueprint, Params, Batch, str], Sums] | None = None,
) -> Totals:
    """Scores batches with dropout off, each row from the initial state.

    `targets` sizes the progress bar. `place` puts a batch on its devices, and `sums` scores it there.
    """
    sums = sums or _sums
    totals, running = Totals(), Sums()
    with Progress("Evaluating", targets, "tokens") as progress:
        for batch in batches:
            # The batch before is read only now, so that the device has work while the host makes the next one.
            previous, running = running, sums(blueprint, params, place(batch), dtype)
            totals.add(previous | text_bytes(batch, tokenizer))
            progress.advance(int((batch.segments > 0).sum()))
    totals.add(running)
    return totals


@functools.partial(jax.jit, static_argnames=("blueprint", "dtype"))
def _sums(blueprint: Blueprint, params: Params, batch: Batch, dtype: str) -> Sums:
    return score(blueprint, params, batch, dtype).sums
