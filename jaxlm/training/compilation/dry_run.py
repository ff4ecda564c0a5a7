"""What a run would do, shown without training."""

import contextlib
import itertools
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from jaxlm.data.batch import Batch
from jaxlm.data.text.tokenizer import Tokenizer
from jaxlm.parallel import mesh as devices
from jaxlm.store.base_model import frozen_names
from jaxlm.training.compilation.gpus import Target
from jaxlm.training.compilation.hlo import collective_bytes
from jaxlm.training.compilation.program import Program, cures
from jaxlm.training.flops import peak_flops, step_flops
from jaxlm.training.plan import Plan
from jaxlm.training.run import summary

ROWS_SHOWN = 4
SHARE_OF_PEAK = 0.35  # that a step is assumed to reach
SHARE_OF_PRODUCT = 0.6  # where the peak is unknown: of the rate of one large matrix product


class Forecast:
    """`kept` is the workdir's note of its kernels."""

    def __init__(
        self, plan: Plan, mesh: devices.Mesh, kept: dict[str, Any] | None = None, target: Target | None = None
    ) -> None:
        self._plan, self._mesh, self._target = plan, mesh, target
        self._program = Program(plan, mesh, kept, target)
        self._program.prepare()

    def to_json(self) -> dict[str, Any]:
        plan, program, compiled = self._plan, self._program, self._program.compiled
        batch = program.largest_batch
        flops = step_flops(plan.card.blueprint, batch)
        rate, assumption = self._assumed_rate()
        slots = batch.inputs.size + (0 if batch.source is None else batch.source[0].size)
        saved = program.stepper.abstract.without(frozen_names(plan))
        return {
            "parameters": plan.card.blueprint.size,
            "peak_bytes_per_device": program.peak_bytes,
            "scratch_bytes_per_device": program.scratch_bytes,
            "memory_per_device": program.room,
            "fits": program.fits,
            "collective_bytes": None if compiled is None else collective_bytes(compiled.as_text()).total(),
            "flops_per_step": flops,
            "kernels": program.kernel_names(),
            "devices": self._mesh.size,
            "precision": program.dtype,
            "steps": plan.steps,
            "total_tokens": plan.steps * slots,
            "checkpoint_bytes": sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(saved)),
            "estimated_seconds": plan.steps * flops / rate,
            "assumption": assumption,
        }

    def describe(self) -> str:
        facts = self.to_json()
        parts = ", ".join(f"{name} {_size(size)}" for name, size in self._program.stepper.memory().items())
        scope = "before activations" if self._program.compiled is None else "with activations"
        room = "" if facts["memory_per_device"] is None else f" of {_size(facts['memory_per_device'])}"
        kernels = "; ".join(f"{op}: {names}" for op, names in facts["kernels"].items())
        lines = [
            *summary(self._plan, self._mesh),
            f"Kernels: {kernels or 'none'}",
            f"Memory on each device, {scope}: {_size(facts['peak_bytes_per_device'])}{room} ({parts})",
            "It fits." if facts["fits"] else f"It does not fit. {cures(self._mesh)}",
            f"A step: {facts['flops_per_step']:.3g} FLOPs, and {_size(facts['collective_bytes'] or 0)} of collectives",
            f"The run: up to {facts['total_tokens']:,} tokens, and checkpoints of {_size(facts['checkpoint_bytes'])}",
            f"Time: about {tqdm.format_interval(facts['estimated_seconds'])}, assuming {facts['assumption']}",
            *_first_batch(self._plan),
        ]
        return "\n".join(lines)

    def _assumed_rate(self) -> tuple[float, str]:
        """FLOP/s of all devices together, and where that comes from."""
        dtype, given = self._program.dtype, self._plan.config.train.peak_tflops
        if self._target is None:
            peak = peak_flops(given, dtype)
        else:
            gpu = self._target.gpu
            float32_rate = 2 * gpu.cores * gpu.units_per_core * gpu.ghz / 1e3
            peak = (given or (gpu.tflops if dtype == "bfloat16" else float32_rate)) * 1e12 * self._mesh.size
        if peak:
            return (
                SHARE_OF_PEAK * peak,
                f"{SHARE_OF_PEAK:.0%} of a peak of {peak / 1e12:,.4g} TFLOP/s, and no evaluation",
            )
        is_cpu = self._mesh.platform == "cpu"
        rate = _product_rate(1024 if is_cpu else 4096, dtype) * (jax.process_count() if is_cpu else self._mesh.size)
        measured = f"the {rate / 1e9:,.0f} GFLOP/s of one large product here"
        return SHARE_OF_PRODUCT * rate, f"{SHARE_OF_PRODUCT:.0%} of {measured}, and no evaluation"


def preview(plan: Plan) -> str:
    """Kept for released programs."""
    return Forecast(plan, devices.Mesh(plan.config.parallel)).describe()


def _product_rate(size: int, dtype: str) -> float:
    x = jnp.ones((size, size), dtype)
    seconds = []
    for _ in range(4):
        began = time.perf_counter()
        (x @ x).block_until_ready()
        seconds.append(time.perf_counter() - began)
    return 2 * size**3 / min(seconds)


def _size(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


def _first_batch(plan: Plan) -> list[str]:
    tokenizer = plan.card.tokenizer
    with contextlib.closing(plan.data.batches()) as batches:
        batch = next(batches)
    lines = ["The first batch. Text in «» is predicted and counts towards the loss; the rest is only read."]
    for i in range(min(ROWS_SHOWN, batch.inputs.shape[1])):
        row = jax.tree.map(lambda x, i=i: x[0, i], batch)
        for segment in range(1, row.segments.max() + 1):
            text = repr(_marked(row, row.segments == segment, tokenizer))
            if row.source is not None:
                ids, segments, _ = row.source
                text = f"{tokenizer.decode(ids[segments == segment], keep_special=True)!r} -> {text}"
            lines.append(f"  row {i + 1}: {text}")
    return lines


def _marked(row: Batch, chosen: np.ndarray, tokenizer: Tokenizer) -> str:
    """The text of one document of a row, with its targets in «»."""
    ids = [*row.inputs[chosen], row.targets[chosen][-1]]
    are_targets = [False, *(row.weights[chosen] > 0)]
    parts = []
    for is_target, run in itertools.groupby(zip(ids, are_targets), lambda pair: pair[1]):
        text = tokenizer.decode([token for token, _ in run], keep_special=True)
        parts.append(f"«{text}»" if is_target else text)
    return "".join(parts)
