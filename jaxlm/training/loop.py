"""The training loop: restore, then for each batch step, log, evaluate, sample and save."""

import contextlib
import dataclasses
import math
import signal
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxlm.data.batch import Batch
from jaxlm.errors import Diverged, Interrupted, TrainingError, first_line, require
from jaxlm.models.params import Params
from jaxlm.parallel import mesh as devices
from jaxlm.store.base_model import BaseModel, frozen_names
from jaxlm.store.checkpoints import Checkpoints
from jaxlm.store.metrics import checked_metrics
from jaxlm.store.open_model import open_model
from jaxlm.store.workdir import Workdir, read_metrics
from jaxlm.training import clock
from jaxlm.training.compilation.program import Program
from jaxlm.training.flops import Profiler
from jaxlm.training.log import Journal
from jaxlm.training.optimizers import learning_rate
from jaxlm.training.plan import Plan
from jaxlm.training.saver import Saver
from jaxlm.training.step import TrainState, step_scalars
from jaxlm.training.trackers import Trackers
from jaxlm.training.validate import History, Monitor
from jaxlm.util import process as runtime
from jaxlm.util.console import Progress, log
from jaxlm.util.signals import stop_requests


class Trainer:
    """One run in one workdir, whose lock the caller holds. With several hosts, each has one, and all keep in step."""

    # Set by `_restore`.
    state: TrainState
    monitor: Monitor
    _journal: Journal
    _saver: Saver

    def __init__(self, plan: Plan, workdir: Workdir, mesh: devices.Mesh, notes: dict[str, Any]) -> None:
        """Compiles the step, and refuses a run that cannot fit. It writes nothing. `notes` go into config.json."""
        self.plan, self.workdir, self.mesh = plan, workdir, mesh
        self.options = plan.config.train
        checked_metrics(workdir.path)
        self.checkpoints = Checkpoints(workdir.checkpoints, self.options.keep)
        program = Program(plan, mesh, notes.get("kernels"))
        latest = self.checkpoints.latest()  # that is undamaged
        self._saved_step = None if latest is None else latest[0]
        self.history = History() if latest is None else History(**latest[1])
        if not self._is_finished:
            program.prepare()
            program.require_fit()
        self.dtype, self.stepper = program.dtype, program.stepper
        self._notes = notes | program.notes()
        base = self._notes.pop("base", None)
        self._base = None if base is None or latest is None else BaseModel(**base)
        self._spare_states = program.spare_states()
        self._trackers = Trackers()
        self._data_state: dict[str, Any] | None = None  # the iterator's, after the latest batch

    @property
    def _is_finished(self) -> bool:
        return self.history.step >= self.plan.steps or self.history.is_out_of_patience(self.options.patience)

    def train(self, stop_after: int | None = None) -> History:
        """Trains to the last step, or pauses at `stop_after`."""
        with self._trackers:
            return self._train(stop_after)

    def _train(self, stop_after: int | None) -> History:
        last = self.plan.steps if stop_after is None else min(stop_after, self.plan.steps)
        with contextlib.closing(self.checkpoints), clock.without_compilation() as now:
            self._restore(now)
            with stop_requests() as stop_requested, self._finishing_saves():
                goes_on = self.history.step < last and not self._is_finished
                if self._saved_step is None:
                    log.info("Compiling the evaluation...")
                    self._evaluate()
                    goes_on &= not self._callbacks_stop()
                    self._journal.write()
                    self._save_if_due()
                runtime.release_freed_memory()
                stop_signal = self._run(last, stop_requested) if goes_on else 0
                self._save()
        devices.barrier()  # no host goes on until the first has written everything
        if stop_signal and not self._is_finished:
            name = signal.Signals(stop_signal).name
            raise Interrupted(f"{name}: saved at step {self.history.step} of {self.plan.steps}.", stop_signal)
        return self.history

    def _run(self, last: int, stop_requested: Callable[[], int]) -> int:
        """Returns the signal that stopped it, or 0. A step that neither evaluates, samples nor saves never waits."""
        plan, history, options = self.plan, self.history, self.options
        on_any_host = devices.LateHighest(self.mesh)
        with (
            contextlib.closing(plan.data.batches(history.data)) as batches,
            contextlib.closing(Profiler(options.profile_at, self.workdir.path / "profile")) as profiler,
            Progress("Training", plan.steps, "steps", history.step) as progress,
        ):
            self._journal.progress = progress
            while history.step < last:
                stop_signal, disk_is_busy = on_any_host(stop_requested(), self.checkpoints.is_busy)
                if stop_signal:
                    return stop_signal
                batch = self._next_batch(batches)
                profiler.before_step(history.step + 1, self.state)
                self._step(batch)
                progress.advance()

                stops = self._measure(batch)
                self._saver.go_on(bool(disk_is_busy))
                if stops:
                    break
                if history.step < last:
                    self._save_if_due()
        return 0

    def _measure(self, batch: Batch) -> bool:
        """Logs, evaluates and samples, if those are due. Returns whether the run is to stop here."""
        options = self.options
        logs = self._is_due(options.log_every)
        if logs:
            self._journal.log_later()
        evaluates = self._is_due(self.plan.eval_every) or self._is_finished
        if evaluates:
            self._evaluate()
        samples = self._is_due(options.sample_every) or (options.sample_every > 0 and self._is_finished)
        if samples:
            self._journal.line().update(self.monitor.sample(self.state.params, batch))
        is_stopped = (logs or evaluates or samples) and self._callbacks_stop()
        if is_stopped and not evaluates:  # or the weights could not be the best
            self._evaluate(tries_patience=False)
        if evaluates or samples or is_stopped:
            self._journal.write()
        return is_stopped or self._is_finished

    def _callbacks_stop(self) -> bool:
        """Shows this step's line to the user's callbacks, if there are any. That waits for the step."""
        if not self.plan.given.callbacks:
            return False
        line = self._journal.line()
        try:
            stops = self.plan.given.asks_to_stop(line)
        except Exception:
            if self.mesh.is_local:  # other hosts might not join the save
                self._save()
            raise
        if stops := bool(devices.highest(stops)):
            log.info(f"A callback stops the run at step {self.history.step}.")
        return stops

    def _step(self, batch: Batch) -> None:
        config, history = self.plan.config, self.history
        rate = learning_rate(config.optim, history.step, self.plan.steps)
        scalars = step_scalars(config.seed, history.step, rate, not self._is_due(self.options.reset_state_every))
        self.state, result = self.stepper.step(self.state, self.mesh.place_batch(batch), *scalars)
        self._journal.write()  # the line of the step before, now that the device has work
        history.step += 1
        history.data = self._data_state
        self.monitor.record(result, batch)

    def _evaluate(self, tries_patience: bool = True) -> None:
        history, line = self.history, self._journal.line()
        line |= self.monitor.evaluate(self.state.params)
        line["devices"] = self.mesh.size
        line["state_bytes_per_device"] = devices.bytes_per_device((self.state.params, self.state.optimizer))
        loss = line.get("eval/loss", math.nan)
        competes = history.step > 0 or self.options.export == "best"
        if competes and loss < (math.inf if history.best_loss is None else history.best_loss):
            history.best_step, history.best_loss = history.step, loss
            history.since_best = 0
        elif competes and tries_patience:
            history.since_best += 1

    def _save_if_due(self) -> None:
        history = self.history
        if history.best_step == history.step:
            self._save(may_wait=True)
        elif history.step > 0 and self._is_due(self.options.save_every):
            self.monitor.catch_up()
            if not history.skipped_in_a_row:  # a diverging run must not push out its good checkpoints
                self._save(may_wait=True)

    def _save(self, may_wait: bool = False) -> None:
        if self._saved_step != self.history.step:
            self._journal.write()  # no checkpoint may be ahead of the metrics
            self.monitor.catch_up()
            self._saver.save(self.state, self.history, may_wait=may_wait)
            self._saved_step = self.history.step

    @contextlib.contextmanager
    def _finishing_saves(self) -> Iterator[None]:
        """Those that are waiting are written even after an error, unless other hosts might not join in."""
        try:
            yield
        except Exception as error:
            if self.mesh.is_local or isinstance(error, Diverged):
                self._saver.finish()
            raise
        self._saver.finish()

    def _is_due(self, interval: int) -> bool:
        return interval > 0 and self.history.step % interval == 0

    def _next_batch(self, batches: Any) -> Batch:
        try:
            batch = next(batches)
        except Exception as error:
            if self.mesh.is_local:  # other hosts might not join the save
                self._save()
            message = f"Stopped at step {self.history.step}, as the data failed: {first_line(error)}"
            raise TrainingError(message) from error
        self._data_state = batches.get_state()
        return batch

    def _restore(self, now: Callable[[], float]) -> None:
        self.state = self._initial_state() if self._saved_step is None else self._saved_state(self._saved_step)
        devices.barrier()  # every host has now read what the first is about to change
        if devices.is_primary():
            self._rewind_workdir(-1 if self._saved_step is None else self._saved_step)
        devices.barrier()
        self.monitor = Monitor(self.plan, self.mesh, self.dtype, self.history, now)
        self._journal = Journal(self.plan, self.workdir, self._trackers, self.monitor, self.history)
        self._saver = Saver(
            self.plan,
            self.workdir,
            self.checkpoints,
            self.stepper.abstract,
            self._spare_states,
            base=self._base,
            current=lambda: self.state.params,
        )
        if self._saved_step is not None:
            self._saver.mend_export(self.state, self.history)

    def _initial_state(self) -> TrainState:
        plan, workdir = self.plan, self.workdir
        require(
            not workdir.model.exists(),
            f"{workdir.path} has a model but no checkpoint, so it cannot be continued. Choose another workdir, "
            f"with model.pretrained={workdir.model} to start from those weights.",
        )
        if read_metrics(workdir.path):
            log.warning("This run was stopped before its first checkpoint, so it starts again from step 0.")
        weights = {}
        if plan.config.model.pretrained:
            stored = plan.pretrained or open_model(plan.config.model.pretrained, plan.config.tokenizer.name)
            weights = stored.read(plan.card.blueprint, self.stepper.place_weight, self.stepper.frozen_dtype)
            if frozen_names(plan):
                self._base = BaseModel.of(plan.config.model.pretrained, stored)
        return self.stepper.initial_state(np.uint32(plan.config.seed), weights)

    def _saved_state(self, step: int) -> TrainState:
        steps, planned = self.plan.steps, (self.workdir.saved() or {})["resolved"]["total_steps"]
        require(
            step < steps or steps == planned,
            f"The run in {self.workdir.path} is at step {step} of {planned}, and now has {steps}. "
            f"Set train.steps to {planned}, or to a number above {step}.",
        )
        frozen: Params = {}
        if self._base is not None:
            self._base, frozen = self._base.read(self.plan, self.stepper.place_weight, self.stepper.frozen_dtype)
        state = self.checkpoints.restore(step, self.stepper.abstract.without(frozen))
        if not self._is_finished:
            log.info(f"Resuming from step {step}.")
        return state._replace(params=frozen | state.params)

    def _rewind_workdir(self, step: int) -> None:
        plan = self.plan
        description = self._notes | plan.to_json()
        if self._is_finished:  # its record is of the code that trained it, whatever that has since become
            description["resolved"] = (self.workdir.saved() or {})["resolved"] | {"total_steps": plan.steps}
        if self._base is not None:
            description["base"] = dataclasses.asdict(self._base)
        self.workdir.start(description, plan.card.tokenizer, step)
        self.checkpoints.rewind(step)
        if not self._is_finished:
            self._trackers.open(plan.config.tracking, self.workdir.path, description, step + 1)
