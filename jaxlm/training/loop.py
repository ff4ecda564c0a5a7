"""The training loop: for each batch take a step, then log, validate, sample and save."""

import contextlib
import signal
from collections.abc import Callable, Iterator

from jaxlm.data.batch import Batch
from jaxlm.errors import Interrupted, TrainingError, first_line
from jaxlm.parallel import hosts
from jaxlm.parallel.mesh import Mesh
from jaxlm.store.workdir import Workdir
from jaxlm.training.compilation import clock
from jaxlm.training.compilation.program import Program
from jaxlm.training.flops import Profiler
from jaxlm.training.log import History, Journal
from jaxlm.training.optimizers import learning_rate
from jaxlm.training.plan import Plan
from jaxlm.training.saver import Saver
from jaxlm.training.step import step_scalars
from jaxlm.training.trackers import Trackers
from jaxlm.training.validate import Validator
from jaxlm.util.console import log
from jaxlm.util.process import release_freed_memory
from jaxlm.util.signals import stop_requests


class Trainer:
    """One run in one workdir, whose lock the caller holds. Each of several hosts has its own."""

    def __init__(self, plan: Plan, workdir: Workdir, mesh: Mesh) -> None:
        """Compiles the step, and refuses a run that cannot fit. It writes nothing."""
        self._plan, self._workdir, self._mesh = plan, workdir, mesh
        self._saver = Saver(plan, workdir)
        self._history = self._saver.history
        self._program = Program(plan, mesh, plan.record.kernels)
        if not self._history.is_finished(plan):
            self._program.prepare()
            self._program.require_fit()
        self._validator = Validator(plan, mesh, self._program.dtype)

    def train(self, stop_after: int | None = None) -> History:
        """Trains to the last step, or pauses at `stop_after`."""
        plan, saver, history = self._plan, self._saver, self._history
        last = plan.steps if stop_after is None else min(stop_after, plan.steps)
        stop_signal = 0
        with Trackers() as trackers:
            with contextlib.closing(saver.checkpoints), clock.without_compilation() as now:
                self._state = saver.start(self._program, trackers)
                self._journal = Journal(plan, self._workdir, trackers, history, self._program.dtype, now)
                with stop_requests() as stop_requested:
                    is_over = history.is_finished(plan)
                    if saver.step is None:
                        log.info("Compiling the evaluation...")
                        is_over = self._end_step()
                    release_freed_memory()
                    if history.step < last and not is_over:
                        stop_signal = self._loop(last, stop_requested)
                    self._save()
                    saver.checkpoints.wait()
            hosts.barrier()  # no host goes on until the first has written everything
            if stop_signal:
                name = signal.Signals(stop_signal).name
                raise Interrupted(f"{name}: saved at step {history.step} of {plan.steps}.", stop_signal)
        return history

    def _loop(self, last: int, stop_requested: Callable[[], int]) -> int:
        """Returns the signal that stopped it, or 0. An ordinary step never waits for the device."""
        plan, history, journal = self._plan, self._history, self._journal
        config, train, stepper = plan.config, plan.config.train, self._program.stepper
        on_any_host = hosts.LateMax(self._mesh)
        batches = plan.data.batches(history.data)
        profiler = Profiler(train.profile_at, self._workdir.path / "profile")
        with contextlib.closing(batches), contextlib.closing(profiler), journal.progress_bar():
            for done in range(history.step, last):
                if stop_signal := on_any_host(stop_requested()):
                    return stop_signal
                batch = self._next_batch(batches)
                profiler.before_step(done + 1, self._state)
                rate = learning_rate(config.optim, done, plan.steps)
                keeps_state = not _is_due(done, train.reset_state_every)
                scalars = step_scalars(config.seed, done, rate, keeps_state)
                self._state, result = stepper.step(self._state, self._mesh.place_batch(batch), *scalars)
                journal.record(result, batch, batches.get_state())
                if self._end_step(batch):
                    break
        return 0

    def _end_step(self, batch: Batch | None = None) -> bool:
        """Does what is due, and returns whether the run stops. Step 0 has no batch."""
        plan, journal, step = self._plan, self._journal, self._history.step
        train = plan.config.train
        if _is_due(step, train.log_every):
            journal.log_later()
        if _is_due(step, plan.eval_every) or step in (0, plan.steps):
            self._validate()
        is_finished = self._history.is_finished(plan)
        wants_sample = _is_due(step, train.sample_every) or (train.sample_every and is_finished)
        if wants_sample and batch is not None:
            journal.line().update(self._validator.sample(self._state, batch))
        is_stopped = journal.has_line and self._callbacks_stop()
        if is_stopped and not journal.is_validated:  # or the weights could not be the best
            self._validate(tries_patience=False)
        journal.write_results()

        self._saver.checkpoints.check()
        if is_stopped or is_finished:
            return True
        self._save_if_due()
        return False

    def _validate(self, tries_patience: bool = True) -> None:
        history, line = self._history, self._journal.line()
        line |= self._validator.evaluate(self._state)
        self._journal.note_validation(self._state, self._mesh)
        if history.step > 0 or self._plan.config.train.export == "best":
            history.note_loss(line.get("eval/loss"), tries_patience)

    def _callbacks_stop(self) -> bool:
        """Shows this step's line to the user's callbacks, if any. That waits for the step."""
        if not self._plan.given.callbacks:
            return False
        line = self._journal.line()
        with self._saving_after_an_error():
            is_asked = self._plan.given.asks_to_stop(line)
        if stops := hosts.any_host(is_asked):
            log.info(f"A callback stops the run at step {self._history.step}.")
        return stops

    def _next_batch(self, batches: Iterator[Batch]) -> Batch:
        with self._saving_after_an_error():
            try:
                return next(batches)
            except Exception as error:
                where = f"Stopped at step {self._history.step}"
                raise TrainingError(f"{where}, as the data failed: {first_line(error)}") from error

    def _save_if_due(self) -> None:
        history = self._history
        if history.best_step == history.step:
            self._save()
        elif history.step > 0 and _is_due(history.step, self._plan.config.train.save_every):
            self._journal.catch_up()
            if not history.skipped_in_a_row:  # a diverging run must not push out good checkpoints
                self._save()

    def _save(self) -> None:
        self._journal.write()  # no checkpoint may be ahead of the metrics
        self._journal.catch_up()
        self._saver.save(self._state)

    @contextlib.contextmanager
    def _saving_after_an_error(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            if self._mesh.is_local:  # other hosts might not join the save
                self._save()
            raise


def _is_due(step: int, interval: int | None) -> bool:
    return step % interval == 0 if interval else False
