"""The training loop: restore, then for each batch step, log, evaluate, sample and save."""

import contextlib
import dataclasses
import math
import signal
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxlm.console import Progress, log
from jaxlm.data.batch import Batch
from jaxlm.errors import Interrupted, TrainingError, first_line, require
from jaxlm.memory import require_room
from jaxlm.training import mesh as devices
from jaxlm.training.checkpoints import Checkpoints
from jaxlm.training.monitor import History, Monitor, describe
from jaxlm.training.optimizers import learning_rate
from jaxlm.training.plan import Plan
from jaxlm.training.signals import stop_requests
from jaxlm.training.speed import Profiler
from jaxlm.training.step import Stepper, TrainState
from jaxlm.training.trackers import Trackers
from jaxlm.training.workdir import Workdir, read_metrics
from jaxlm.weights.export import export
from jaxlm.weights.load import open_model


class Trainer:
    """One run in one workdir, whose lock the caller holds. With several hosts, each has one, and all keep in step."""

    # Set by `_restore`.
    state: TrainState
    history: History
    monitor: Monitor

    def __init__(self, plan: Plan, workdir: Workdir, mesh: devices.Mesh, notes: dict[str, Any]) -> None:
        """`notes` go into config.json."""
        self.plan, self.workdir, self.mesh, self.options, self._notes = plan, workdir, mesh, plan.config.train, notes
        self.dtype = devices.compute_dtype(self.options.precision)
        rows = self.options.accumulation_steps, self.options.batch_size
        self.stepper = Stepper(
            plan.card.blueprint,
            plan.config.optim,
            mesh,
            self.dtype,
            carried_shape=rows if plan.data.batching == "streams" else None,
            deterministic=self.options.deterministic,
        )
        require_room(
            sum(self.stepper.memory().values()),
            "The weights, their gradient and the optimiser",
            "Try a smaller model, optim.name=adafactor, model.lora_rank or parallel.fsdp.",
        )
        self.checkpoints = Checkpoints(workdir.checkpoints, self.options.keep)
        self._trackers = Trackers()
        self._saved_step: int | None = None

    def train(self, stop_after: int | None = None) -> History:
        """Trains to the last step, or pauses at `stop_after`."""
        with contextlib.closing(self.checkpoints), contextlib.closing(self._trackers):
            self._restore()
            with stop_requests() as stop_requested:
                if self._saved_step is None:
                    self._report(None)
                stop_signal = self._run(self.plan.steps if stop_after is None else stop_after, stop_requested)
                self._save()
                self.checkpoints.wait()
        devices.highest(0)  # no host goes on until the first has written everything
        if stop_signal and self.history.step < self.plan.steps:
            name = signal.Signals(stop_signal).name
            raise Interrupted(f"{name}: saved at step {self.history.step} of {self.plan.steps}.", stop_signal)
        return self.history

    def _run(self, stop_after: int, stop_requested: Callable[[], int]) -> int:
        """Returns the signal that stopped it, or 0."""
        plan, history, last = self.plan, self.history, min(stop_after, self.plan.steps)
        if history.step >= last:
            return 0
        with (
            contextlib.closing(plan.data.batches(history.data)) as batches,
            contextlib.closing(Profiler(self.options.profile_at, self.workdir.path / "profile")) as profiler,
            Progress("Training", plan.steps, "steps", history.step) as self._progress,
        ):
            while history.step < last:
                if stop_signal := devices.highest(stop_requested()):
                    return stop_signal
                batch = self._next_batch(batches)
                profiler.before_step(history.step + 1, self.state)
                self._step(batch)
                self._progress.advance()
                self._report(batch)
                if self._is_due(self.options.save_every):
                    self.monitor.catch_up()
                    if not history.skipped_in_a_row:  # a diverging run must not push out its good checkpoints
                        self._save()
                self.checkpoints.check()
        return 0

    def _step(self, batch: Batch) -> None:
        config, step = self.plan.config, self.history.step
        scalars = (
            np.uint32(config.seed),
            np.int32(step),
            np.float32(learning_rate(config.optim, step, self.plan.steps)),
            np.bool_(not self._is_due(self.options.reset_state_every)),
        )
        self.state, result = self.stepper.step(self.state, self.mesh.place_batch(batch), *scalars)
        self.history.step += 1
        self.monitor.record(result, batch)

    def _report(self, batch: Batch | None) -> None:
        """Writes this step's line of metrics, if any of it is due. Without a batch, it is step 0."""
        plan, history, monitor, options = self.plan, self.history, self.monitor, self.options
        is_last = history.step == plan.steps
        evaluates = batch is None or is_last or self._is_due(plan.eval_every)
        samples = self._is_due(options.sample_every) or (is_last and options.sample_every > 0)
        if not (evaluates or samples or self._is_due(options.log_every)):
            return
        monitor.catch_up()
        row: dict[str, Any] = {"step": history.step, "time": round(history.seconds, 3), "tokens": history.tokens}
        if batch is not None:
            row |= monitor.training_metrics()
            row["train/learning_rate"] = learning_rate(plan.config.optim, history.step, plan.steps)
            self._progress.annotate(f"loss {row.get('train/loss', math.nan):.4f}")
        if evaluates:
            row |= monitor.evaluate(self.state.params)
            row |= {"devices": self.mesh.size, "state_bytes_per_device": devices.bytes_per_device(self.state[:2])}
        if samples and batch is not None:
            row |= monitor.sample(self.state.params, batch)
        if not plan.card.blueprint.abstract.is_causal:
            row["non_causal"] = True
        if devices.is_primary():
            self.workdir.log(row)
            self._trackers.log(row)
        if evaluates and {"train/loss", "eval/loss"} & row.keys():
            log.info(describe(row, plan.steps, "non_causal" not in row))
        if "sample" in row and not is_last:
            log.info(f"Sample at step {history.step}: [{row['sample_prompt']}]{row['sample']}")

        is_candidate = history.step > 0 or options.export == "best"
        if is_candidate and row.get("eval/loss", math.nan) < (
            math.inf if history.best_loss is None else history.best_loss
        ):
            history.best_step, history.best_loss = history.step, row["eval/loss"]
            self._save()
        monitor.restart_clock()

    def _is_due(self, interval: int) -> bool:
        return interval > 0 and self.history.step % interval == 0

    def _next_batch(self, batches: Any) -> Batch:
        try:
            batch = next(batches)
        except Exception as error:
            if self.mesh.is_local:  # other hosts might not join the save
                self._save()
            raise TrainingError(
                f"Stopped at step {self.history.step}, as the data failed: {first_line(error)}"
            ) from error
        self.history.data = batches.get_state()
        return batch

    def _restore(self) -> None:
        """Takes up the newest undamaged checkpoint, or starts."""
        plan, workdir = self.plan, self.workdir
        self._saved_step, progress = self.checkpoints.latest() or (None, {})
        self.history = History(**progress)
        if self._saved_step is None:
            require(
                not workdir.model.exists(),
                f"{workdir.path} has a model but no checkpoint, so it cannot be continued. Choose another workdir, "
                f"with model.pretrained={workdir.model} to start from those weights.",
            )
            if read_metrics(workdir.path):
                log.warning("This run was stopped before its first checkpoint, so it starts again from step 0.")
            self.state = self._initial_state()
        else:
            planned = (workdir.saved() or {})["resolved"]["total_steps"]
            require(
                self._saved_step < plan.steps or plan.steps == planned,
                f"The run in {workdir.path} is at step {self._saved_step} of {planned}, and now has {plan.steps}. "
                f"Set train.steps to {planned}, or to a number above {self._saved_step}.",
            )
            self.state = self.checkpoints.restore(self._saved_step, self.stepper.abstract)
            if self._saved_step < plan.steps:
                log.info(f"Resuming from step {self._saved_step}.")
        devices.highest(0)  # every host has now read what the first is about to change
        if devices.is_primary():
            step = -1 if self._saved_step is None else self._saved_step
            description = self._notes | plan.to_json()
            workdir.start(description, plan.card.tokenizer, step)
            self.checkpoints.rewind(step)
            if step < plan.steps:
                self._trackers.open(plan.config.tracking, workdir.path, description, step + 1)
        devices.highest(0)
        self.monitor = Monitor(plan, self.mesh, self.dtype, self.history)
        if self._saved_step is not None:
            self._export()

    def _initial_state(self) -> TrainState:
        plan, weights = self.plan, {}
        if name := plan.config.model.pretrained:
            weights = (plan.pretrained or open_model(name)).read(plan.card.blueprint, self.mesh.place_weight)
        return self.stepper.initial_state(np.uint32(plan.config.seed), weights)

    def _save(self) -> None:
        if self._saved_step == self.history.step:
            return
        self.monitor.catch_up()
        self.checkpoints.save(self.history.step, self.state, dataclasses.asdict(self.history))
        if self._saved_step is None:
            self.checkpoints.wait()  # so that a model/ with no checkpoint can only mean that they were deleted
        self._saved_step = self.history.step
        self._export()

    def _export(self) -> None:
        """Makes model/ hold the step that it should, from memory or from that step's checkpoint."""
        history, workdir, params = self.history, self.workdir, self.state.params
        wanted = history.step if self.options.export == "last" or history.best_step is None else history.best_step
        if not devices.highest(devices.is_primary() and workdir.exported_step() != wanted):
            return
        if wanted != history.step:
            self.checkpoints.wait()
            if self.checkpoints.verify(wanted) is None:
                log.warning(f"{workdir.model} is left as it is: it may not hold the best step, {wanted}.")
                return
            params = self.checkpoints.restore(wanted, self.stepper.abstract).params
        params = devices.gather(params)
        if devices.is_primary():
            workdir.note_export(None)
            export(self.plan.card, params, workdir.model)
            workdir.note_export(wanted)
