"""How well a run uses its devices: FLOP counts, the devices' peak rates, and profiler traces."""

import functools
import math
import re
from pathlib import Path
from typing import Any

import jax

from jaxlm.data.batch import Batch, Shape, collate
from jaxlm.models.params import Blueprint, Params
from jaxlm.objectives.base import forward, score
from jaxlm.objectives.match_attention import MatchAttention
from jaxlm.ops import kernels
from jaxlm.util.console import log

# Dense bfloat16 TFLOP/s, by whole words of the device's name. The first match counts.
PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}
PEAKS |= {"TPU v4": 275, "TPU v5 lite": 197, "TPU v5e": 197, "TPU v5": 459, "TPU v5p": 459}
PEAKS |= {"TPU v6 lite": 918, "TPU v6e": 918, "GH200": 989, "B200": 2250}
PEAKS |= {"RTX 4090": 165}
TRACED_STEPS = 5


def peak_flops(given_tflops: float, dtype: str) -> float:
    """Of all devices together, or 0 if it is not known."""
    kind = jax.devices()[0].device_kind
    known = 0
    if dtype == "bfloat16" and "MIG" not in kind:  # a MIG slice has only a part of its card
        matches = (peak for name, peak in PEAKS.items() if re.search(rf"\b{name}\b", kind))
        known = next(matches, 0)
    return (given_tflops or known) * 1e12 * jax.device_count()


def step_flops(blueprint: Blueprint, batch: Batch) -> int:
    """`forward_flops`, and twice that for the backward pass. Recomputation does not count.

    Under LoRA, whose large weights get no gradient, the backward pass counts once.
    """
    return forward_flops(blueprint, batch) * (2 if blueprint.lora_rank else 3)


def forward_flops(blueprint: Blueprint, batch: Batch) -> int:
    """Of the matrix products on every slot of a batch.

    They are counted on the reference operations, so the figure is the same whichever kernels run.
    """
    *rows, length = batch.inputs.shape
    source_length = batch.source[0].shape[-1] if batch.source else 0
    return math.prod(rows) * _row_flops(blueprint, length, source_length)


@functools.lru_cache(maxsize=64)
def _row_flops(blueprint: Blueprint, length: int, source_length: int) -> int:
    def logits(params: Params) -> jax.Array:
        model = blueprint.build(params)
        row = collate([], (1,), Shape(length, source_length))
        output = forward(model, row, key=jax.random.key(0))  # a key means training
        return model.head()(output.hidden)

    with kernels.only_references():
        return _product_flops(jax.make_jaxpr(logits)(blueprint.shapes).jaxpr)


def gradient_flops(objective: MatchAttention, blueprint: Blueprint, batch: Batch) -> int:
    """Of the loss and its gradient as they are traced, since it runs only parts of each model."""
    *rows, length = batch.inputs.shape
    return math.prod(rows) * _row_gradient_flops(objective, blueprint, length)


@functools.lru_cache(maxsize=64)
def _row_gradient_flops(objective: MatchAttention, blueprint: Blueprint, length: int) -> int:
    def loss(trainable: Params, frozen: Params) -> Any:
        row = collate([], (1,), Shape(length))
        return sum(score(objective, blueprint, trainable | frozen, row, "float32").terms.values())

    shapes = [{name: blueprint.shapes[name] for name in names} for names in (blueprint.trainable, blueprint.frozen)]
    with kernels.only_references():
        return _product_flops(jax.make_jaxpr(jax.grad(loss))(*shapes).jaxpr)


def _product_flops(program: Any) -> int:
    """XLA's own estimate would count a loop's body once."""
    from jax.extend.core import jaxprs_in_params

    total = 0
    for step in program.eqns:
        if step.primitive.name == "dot_general":
            (summed_axes, _), _ = step.params["dimension_numbers"]
            summed = math.prod(step.invars[0].aval.shape[axis] for axis in summed_axes)
            total += 2 * step.outvars[0].aval.size * summed
        inner = sum(map(_product_flops, jaxprs_in_params(step.params)))
        total += inner * (step.params["length"] if step.primitive.name == "scan" else 1)
    return total


class Profiler:
    """Traces a few steps, from step `first` on. If that is 0, none."""

    def __init__(self, first: int, folder: Path) -> None:
        self._first, self._folder, self._is_tracing = first, folder, False

    def before_step(self, step: int, state: Any) -> None:
        if step == self._first:
            jax.block_until_ready(state)
            jax.profiler.start_trace(self._folder, create_perfetto_trace=True)
            self._is_tracing = True
        elif self._is_tracing and step == self._first + TRACED_STEPS:
            jax.block_until_ready(state)
            self.close()

    def close(self) -> None:
        if self._is_tracing:
            self._is_tracing = False
            jax.profiler.stop_trace()
            log.info(f"The profiler's trace is in {self._folder}. XProf and Perfetto open it.")
