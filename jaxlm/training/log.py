"""Makes each step's line of metrics, and sends it to metrics.jsonl, the trackers and the terminal."""

import math
from typing import Any

from jaxlm.parallel.mesh import is_primary
from jaxlm.store.workdir import Workdir
from jaxlm.training.optimizers import learning_rate
from jaxlm.training.plan import Plan
from jaxlm.training.trackers import Trackers
from jaxlm.training.validate import History, Monitor, describe
from jaxlm.util.console import AS_IT_IS, Progress, log, sample_text, set_apart


class Journal:
    def __init__(self, plan: Plan, workdir: Workdir, trackers: Trackers, monitor: Monitor, history: History) -> None:
        self._plan, self._workdir, self._trackers = plan, workdir, trackers
        self._monitor, self._history = monitor, history
        self._is_causal = plan.card.blueprint.abstract.is_causal
        self._is_due = False
        self._line: dict[str, Any] | None = None
        self.progress: Progress | None = None

    def log_later(self) -> None:
        """Asks for this step's line at the next `write`, without waiting for the step to end."""
        self._is_due = True

    def line(self) -> dict[str, Any]:
        """This step's line, to add to. It waits for the step."""
        if self._line is None:
            self._line = self._training_line()
        return self._line

    def write(self) -> None:
        """Writes this step's line, if one has been asked for."""
        if self._line is None and not self._is_due:
            return
        line = self.line()
        self._line, self._is_due = None, False
        if not self._is_causal:
            line["non_causal"] = True
        if is_primary():
            self._workdir.log(line)
            self._trackers.log(line)
        self._show(line)
        self._monitor.restart_clock()

    def _training_line(self) -> dict[str, Any]:
        history = self._history
        self._monitor.catch_up()
        line: dict[str, Any] = {"step": history.step, "time": round(history.seconds, 3), "tokens": history.tokens}
        if history.step > 0:
            line |= self._monitor.training_metrics()
        if history.step > 0 and self._plan.given.optimizer is None:
            line["train/learning_rate"] = learning_rate(self._plan.config.optim, history.step, self._plan.steps)
        return line

    def _show(self, line: dict[str, Any]) -> None:
        if self.progress is not None:
            self.progress.annotate(f"loss {line.get('train/loss', math.nan):.4f}")
        was_evaluated = "state_bytes_per_device" in line  # which even a run with no validation data has
        if was_evaluated and ("train/loss" in line or "eval/loss" in line):
            log.info(describe(line, self._plan.steps, self._is_causal))
        if "sample" in line and line["step"] < self._plan.steps:  # the command itself shows the last
            sample = set_apart(sample_text(line))
            log.info(f"\nSample at step {line['step']}:\n{sample}\n", extra=AS_IT_IS)
