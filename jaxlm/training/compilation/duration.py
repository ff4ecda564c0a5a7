"""How long a run would take: its compiled step and validation pass, and its saves."""

from typing import Any

import jax

from jaxlm.data.text.corpus import Corpus
from jaxlm.ops import kernels
from jaxlm.parallel.fsdp import Sharing
from jaxlm.parallel.mesh import Mesh
from jaxlm.training import flops
from jaxlm.training.compilation import autotune
from jaxlm.training.compilation.gpus import Target
from jaxlm.training.compilation.program import Program, abstract_batch
from jaxlm.training.compilation.roofline import Rates
from jaxlm.training.plan import Plan
from jaxlm.training.validate import TRAIN_EVAL_BATCHES, sharded_sums
from jaxlm.util.arithmetic import ceil_div, round_up

DISK_RATE = 500e6  # bytes a second
DOWNLOAD_RATE = 10e9  # from the devices to the host, which training waits for


class Duration:
    """`seconds` has the run's training, evaluation and saving."""

    def __init__(self, plan: Plan, mesh: Mesh, program: Program, target: Target | None) -> None:
        self._plan, self._mesh, self._program, self._target = plan, mesh, program, target
        dtype = program.dtype
        if target is None:
            self._rates = Rates.measured(mesh, dtype)
        else:
            self._rates = Rates.of(target.gpu, dtype)
        state = program.stepper.abstract
        frozen = {} if plan.has_base else plan.card.blueprint.without_teachers(state.frozen)
        self.checkpoint_bytes = _bytes(state._replace(frozen=frozen))
        self.step_flops = plan.step_flops(program.largest_batch)

        step_seconds = self._seconds(program.compiled, self.step_flops)
        self.utilisation = self.step_flops / step_seconds / peak if (peak := self._peak()) else None
        training = plan.steps * step_seconds
        evaluation = self._evaluations() * self._evaluation_seconds()
        saving = self._saving_seconds(training + evaluation)
        self.seconds = {"training": training, "evaluation": evaluation, "saving": saving}

    @property
    def assumption(self) -> str:
        rates = self._rates
        source = "as measured here" if self._target is None else "by its data sheet"
        return (
            f"that each kernel reaches {rates.flops / 1e12:,.3g} TFLOP/s or "
            f"{rates.bytes / 1e9:,.0f} GB/s, {source}, and the disk {DISK_RATE / 1e6:,.0f} MB/s"
        )

    def _peak(self) -> float:
        """FLOP/s of all the devices, or 0 if that is unknown."""
        dtype, given = self._program.dtype, self._plan.config.train.peak_tflops
        if self._target is None:
            return flops.peak_flops(given, dtype)
        gpu = self._target.gpu
        known = gpu.float32_tflops if dtype == "float32" else gpu.tflops
        return (given or known) * 1e12 * self._mesh.size

    def _seconds(self, compiled: Any, total_flops: int) -> float:
        on_a_device = total_flops / self._mesh.size
        if compiled is None:  # the weights alone do not fit
            return on_a_device / self._rates.flops
        return self._rates.seconds(compiled, on_a_device)

    def _evaluations(self) -> int:
        """Step 0 and the last step always have one."""
        return 1 + ceil_div(self._plan.steps, self._plan.eval_every or self._plan.steps)

    def _evaluation_seconds(self) -> float:
        data, train, mesh = self._plan.data, self._plan.config.train, self._mesh

        def batches_in(corpora: dict[str, Corpus], most: int) -> int:
            rows = sum(map(self._rows_in, corpora.values()))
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
        return ceil_div(count, joined) * self._seconds(compiled, work)

    def _rows_in(self, corpus: Corpus) -> int:
        data = self._plan.data
        if data.can_pack:
            return ceil_div(int(corpus.lengths.sum()), data.shape.length)
        return int((-(-corpus.lengths // data.shape.length)).sum())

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

    def _saving_seconds(self, working_seconds: float) -> float:
        """A save is written while training goes on, but waits for the one before.

        Every evaluation is taken to be a new best, which is saved and exported.
        """
        plan = self._plan
        saves = ceil_div(plan.steps, plan.config.train.save_every or plan.steps)
        if plan.data.validation:
            saves = max(saves, self._evaluations())
        writing = (self.checkpoint_bytes + _bytes(plan.card.blueprint.student.shapes)) / DISK_RATE
        waiting = max(writing - working_seconds / saves, 0)
        return saves * self.checkpoint_bytes / DOWNLOAD_RATE + (saves - 1) * waiting + writing


def _bytes(tree: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))
