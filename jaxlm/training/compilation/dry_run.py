"""What a run would do, shown without training."""

import contextlib
import itertools
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from jaxlm.data.batch import Batch
from jaxlm.data.text.tokenizer import Tokenizer
from jaxlm.parallel.mesh import Mesh
from jaxlm.store.workdir import Workdir
from jaxlm.training.compilation.duration import Duration
from jaxlm.training.compilation.gpus import Target
from jaxlm.training.compilation.hlo import collective_bytes
from jaxlm.training.compilation.program import Program, cures
from jaxlm.training.options import RunConfig
from jaxlm.training.plan import Plan, make_plan
from jaxlm.training.run import summary

ROWS_SHOWN = 4


class Forecast:
    """Compiles a config's run, for this machine or for a `target`."""

    def __init__(
        self, config: RunConfig, workdir: Workdir | None, target: Target | None, *, new_data: bool = False
    ) -> None:
        self._mesh = mesh = Mesh(config.parallel.fsdp, None if target is None else target.devices())
        with contextlib.nullcontext() if target is None else target.standing_in():
            self._plan = make_plan(config, workdir, mesh=mesh, new_data=new_data, is_dry_run=True)
            self._program = Program(self._plan, mesh, self._plan.record.kernels, target)
            self._program.prepare()
            self._duration = Duration(self._plan, mesh, self._program, target)

    def to_json(self) -> dict[str, Any]:
        plan, program, duration = self._plan, self._program, self._duration
        batch = program.largest_batch
        slots = batch.inputs.size + (0 if batch.source is None else batch.source[0].size)
        sent = None
        if program.compiled is not None:
            sent = collective_bytes(program.compiled.as_text()).total()
        return {
            "parameters": plan.card.blueprint.size,
            "peak_bytes_per_device": program.peak_bytes,
            "scratch_bytes_per_device": program.scratch_bytes,
            "memory_per_device": program.room,
            "fits": program.fits,
            "collective_bytes": sent,
            "flops_per_step": duration.step_flops,
            "kernels": program.kernel_names(),
            "devices": self._mesh.size,
            "precision": program.dtype,
            "steps": plan.steps,
            "total_tokens": plan.steps * slots,
            "checkpoint_bytes": duration.checkpoint_bytes,
            "modelled_utilisation": duration.utilisation,
            "estimated_seconds": sum(duration.seconds.values()),
            "estimated_seconds_by_part": duration.seconds,
            "assumption": duration.assumption,
        }

    def describe(self) -> str:
        facts, program = self.to_json(), self._program
        kernels = "; ".join(f"{op}: {names}" for op, names in facts["kernels"].items())

        scope = "before activations" if program.compiled is None else "with activations"
        memory = _size(program.peak_bytes)
        if program.room is not None:
            memory += f" of {_size(program.room)}"
        parts = ", ".join(f"{name} {_size(x)}" for name, x in program.stepper.memory().items())

        step = f"{facts['flops_per_step']:.3g} FLOPs"
        if facts["modelled_utilisation"] is not None:
            step += f" at a modelled {facts['modelled_utilisation']:.0%} of the peak"
        step += f", and {_size(facts['collective_bytes'] or 0)} of collectives"
        checkpoint = _size(facts["checkpoint_bytes"])

        total = tqdm.format_interval(facts["estimated_seconds"])
        times = self._duration.seconds.items()
        by_part = ", ".join(f"{name} {tqdm.format_interval(seconds)}" for name, seconds in times)
        lines = [
            *summary(self._plan, self._mesh),
            f"Kernels: {kernels or 'none'}",
            f"Memory on each device, {scope}: {memory} ({parts})",
            "It fits." if program.fits else f"It does not fit. {cures(self._mesh)}",
            f"A step: {step}",
            f"The run: up to {facts['total_tokens']:,} tokens, and checkpoints of {checkpoint}",
            f"Time: about {total} ({by_part}), assuming {facts['assumption']}",
            *_first_batch(self._plan),
        ]
        return "\n".join(lines)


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
                source = tokenizer.decode(ids[segments == segment], keep_special=True)
                text = f"{source!r} -> {text}"
            lines.append(f"  row {i + 1}: {text}")
    return lines


def _marked(row: Batch, chosen: np.ndarray, tokenizer: Tokenizer) -> str:
    """The text of one document of a row, with its targets in «»."""
    ids = [*row.inputs[chosen], row.targets[chosen][-1]]
    are_targets = [False, *(row.weights[chosen] > 0)]
    if not are_targets[-1]:  # then the last target is only a placeholder
        ids.pop()
    parts = []
    for is_target, run in itertools.groupby(zip(ids, are_targets), lambda pair: pair[1]):
        text = tokenizer.decode([token for token, _ in run], keep_special=True)
        parts.append(f"«{text}»" if is_target else text)
    return "".join(parts)
