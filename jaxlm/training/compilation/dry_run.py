"""What a run would do, and how long it would take, shown without training."""

import contextlib
import itertools
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from jaxlm.data.batch import Batch
from jaxlm.data.text.corpus import Corpus
from jaxlm.data.text.tokenizer import Tokenizer
from jaxlm.ops import kernels
from jaxlm.parallel.fsdp import Sharing
from jaxlm.parallel.mesh import Mesh
from jaxlm.store.workdir import Workdir
from jaxlm.training import flops
from jaxlm.training.compilation import autotune
from jaxlm.training.compilation.gpus import Target
from jaxlm.training.compilation.hlo import collective_bytes
from jaxlm.training.compilation.program import Program, abstract_batch, cures
from jaxlm.training.compilation.roofline import Rates
from jaxlm.training.options import RunConfig
from jaxlm.training.plan import Plan, make_plan
from jaxlm.training.run import summary
from jaxlm.training.validate import TRAIN_EVAL_BATCHES, sharded_sums
from jaxlm.util.arithmetic import ceil_div, round_up

ROWS_SHOWN = 4
DISK_RATE = 500e6  # bytes a second
DOWNLOAD_RATE = 10e9  # from the devices to the host, which training waits for


class Forecast:
    """Compiles a config's run, for this machine or for a `target`."""

    def __init__(
        self, config: RunConfig, workdir: Workdir | None, target: Target | None, *, new_data: bool = False
    ) -> None:
        self._target = target
        self._mesh = mesh = Mesh(config.parallel.fsdp, None if target is None else target.devices())
        with contextlib.nullcontext() if target is None else target.standing_in():
            self._plan = make_plan(config, workdir, mesh=mesh, new_data=new_data, is_dry_run=True)
            self._program = Program(self._plan, mesh, self._plan.record.kernels, target)
            self._program.prepare()
            dtype = self._program.dtype
            self._rates = Rates.of(target.gpu, dtype) if target else Rates.measured(mesh, dtype)
            self._facts = self._find_facts()

    def to_json(self) -> dict[str, Any]:
        return self._facts

    def describe(self) -> str:
        facts, program = self._facts, self._program
        chosen = "; ".join(f"{op}: {names}" for op, names in facts["kernels"].items())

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
        times = facts["estimated_seconds_by_part"].items()
        by_part = ", ".join(f"{name} {tqdm.format_interval(seconds)}" for name, seconds in times)
        lines = [
            *summary(self._plan, self._mesh),
            f"Kernels: {chosen or 'none'}",
            f"Memory on each device, {scope}: {memory} ({parts})",
            "It fits." if program.fits else f"It does not fit. {cures(self._mesh)}",
            f"A step: {step}",
            f"The run: up to {facts['total_tokens']:,} tokens, and checkpoints of {checkpoint}",
            f"Time: about {total} ({by_part}), assuming {facts['assumption']}",
            *_first_batch(self._plan),
        ]
        return "\n".join(lines)

    def _find_facts(self) -> dict[str, Any]:
        plan, program, rates = self._plan, self._program, self._rates
        batch, state, compiled = program.largest_batch, program.stepper.abstract, program.compiled
        slots = batch.inputs.size + (0 if batch.source is None else batch.source[0].size)
        frozen = {} if plan.has_base else plan.card.blueprint.without_teachers(state.frozen)
        checkpoint_bytes = _bytes(state._replace(frozen=frozen))

        step_flops, peak = plan.step_flops(batch), self._peak_flops()
        step_seconds = rates.seconds(compiled, step_flops / self._mesh.size)
        seconds = self._seconds_by_part(step_seconds, checkpoint_bytes)
        source = "as measured here" if self._target is None else "by its data sheet"
        return {
            "parameters": plan.card.blueprint.size,
            "peak_bytes_per_device": program.peak_bytes,
            "scratch_bytes_per_device": program.scratch_bytes,
            "memory_per_device": program.room,
            "fits": program.fits,
            "collective_bytes": compiled and collective_bytes(compiled.as_text()).total(),
            "flops_per_step": step_flops,
            "kernels": program.kernel_names(),
            "devices": self._mesh.size,
            "precision": program.dtype,
            "steps": plan.steps,
            "total_tokens": plan.steps * slots,
            "checkpoint_bytes": checkpoint_bytes,
            "modelled_utilisation": step_flops / step_seconds / peak if peak else None,
            "estimated_seconds": sum(seconds.values()),
            "estimated_seconds_by_part": seconds,
            "assumption": f"that each kernel reaches {rates.flops / 1e12:,.3g} TFLOP/s or "
            f"{rates.bytes / 1e9:,.0f} GB/s, {source}, and the disk {DISK_RATE / 1e6:,.0f} MB/s",
        }

    def _peak_flops(self) -> float:
        """Of all the devices, or 0 if that is unknown."""
        dtype, given = self._program.dtype, self._plan.config.train.peak_tflops
        if self._target is None:
            return flops.peak_flops(given, dtype)
        return (given * 1e12 or self._target.gpu.peak_flops(dtype)) * self._mesh.size

    def _seconds_by_part(self, step_seconds: float, checkpoint_bytes: int) -> dict[str, float]:
        plan = self._plan
        training = plan.steps * step_seconds
        evaluations = 1 + ceil_div(plan.steps, plan.eval_every or plan.steps)  # with step 0's
        evaluation = evaluations * self._evaluation_seconds()

        saves = ceil_div(plan.steps, plan.config.train.save_every or plan.steps)
        if plan.data.validation:  # each is taken to be a new best, which is saved and exported
            saves = max(saves, evaluations)
        # A save is written while training goes on, but waits for the one before.
        writing = (checkpoint_bytes + _bytes(plan.card.blueprint.student.shapes)) / DISK_RATE
        waiting = max(writing - (training + evaluation) / saves, 0)
        saving = saves * checkpoint_bytes / DOWNLOAD_RATE + (saves - 1) * waiting + writing
        return {"training": training, "evaluation": evaluation, "saving": saving}

    def _evaluation_seconds(self) -> float:
        data, train, mesh = self._plan.data, self._plan.config.train, self._mesh

        def batches_in(corpora: dict[str, Corpus], most: int) -> int:
            texts = [x.lengths.sum() if data.can_pack else x.lengths for x in corpora.values()]
            rows = sum(int(ceil_div(lengths, data.shape.length).sum()) for lengths in texts)
            whole = ceil_div(rows, train.batch_size)
            return min(whole, most or whole)

        count = batches_in(data.validation, train.eval_batches)
        if train.eval_train:
            count += batches_in(data.train, train.eval_batches or TRAIN_EVAL_BATCHES)
        if not count:
            return 0.0
        joined = max(mesh.size // train.batch_size, 1)  # so that every device has a row
        batch = abstract_batch((round_up(joined * train.batch_size, mesh.size),), data.shape)
        compiled = None if self._program.compiled is None else self._compiled_evaluation(batch)
        work = flops.forward_flops(self._plan.card.blueprint, batch)
        return ceil_div(count, joined) * self._rates.seconds(compiled, work / mesh.size)

    def _compiled_evaluation(self, batch: Any) -> Any:
        mesh, program = self._mesh, self._program
        objective, blueprint, dtype = self._plan.objective, program.blueprint, program.dtype
        choices = {}
        if self._target is not None:  # where a run would check kernels, which takes their device
            chooser = autotune.ByCompiling(mesh, self._rates, backward=False)
            own_rows = abstract_batch((len(batch.inputs) // mesh.size,), self._plan.data.shape)
            with mesh.tracing():
                calls = autotune.calls_of(objective, blueprint, own_rows, dtype, training=False)
            for call in calls:
                known = program.choices.get(call.name)
                fused = kernels.candidates(call, mesh.platform)
                choices[call.name] = known or autotune.choose(chooser, call, fused)
        placed = jax.tree.map(lambda x: x.update(sharding=mesh.by_rows(x.shape, 0)), batch)
        fixed = objective, blueprint, Sharing.of(blueprint, mesh), dtype
        with kernels.preferring(choices):
            params = program.stepper.abstract.params
            return sharded_sums.lower(*fixed, params, placed, None).compile()


def _bytes(tree: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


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
