"""Adds up the steps' metrics, and sends each line to metrics.jsonl, the trackers and the terminal."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax

from jaxlm.data.batch import Batch
from jaxlm.errors import Diverged
from jaxlm.evaluation.measure import Totals, text_bytes
from jaxlm.objectives.base import Sums
from jaxlm.parallel import hosts
from jaxlm.parallel.mesh import Mesh, bytes_per_device
from jaxlm.store.workdir import Workdir
from jaxlm.training.flops import peak_flops
from jaxlm.training.optimizers import learning_rate
from jaxlm.training.plan import Plan
from jaxlm.training.step import StepResult, TrainState
from jaxlm.training.trackers import Trackers
from jaxlm.util.console import AS_IT_IS, Progress, log, packed, sample_text, set_apart


@dataclasses.dataclass
class History:
    """All that a checkpoint holds beside the arrays. It is JSON."""

    step: int = 0
    data: dict[str, Any] | None = None  # the state of the batches' iterator
    best_step: int | None = None
    best_loss: float | None = None
    tokens: int = 0  # targets trained on
    flops: int | None = None  # None until a step has counted them
    seconds: float = 0.0
    skipped: int = 0  # updates, for their non-finite gradients
    skipped_in_a_row: int = 0
    window: dict[str, Any] = dataclasses.field(default_factory=dict)  # sums since the last line
    since_best: int = 0  # evaluations

    def note_loss(self, loss: float | None, tries_patience: bool) -> None:
        """Takes this step's validation loss. A NaN is never the best."""
        best = math.inf if self.best_loss is None else self.best_loss
        if loss is not None and loss < best:
            self.best_step, self.best_loss, self.since_best = self.step, loss, 0
        elif tries_patience:
            self.since_best += 1

    def is_out_of_patience(self, patience: int) -> bool:
        return 0 < patience <= self.since_best

    def is_finished(self, plan: Plan) -> bool:
        return self.step >= plan.steps or self.is_out_of_patience(plan.config.train.patience)


class Journal:
    """It reads a step's result only once the next has started, so that the device is never idle."""

    def __init__(
        self,
        plan: Plan,
        workdir: Workdir,
        trackers: Trackers,
        history: History,
        dtype: str,
        clock: Callable[[], float],
    ) -> None:
        self._plan, self._workdir, self._trackers = plan, workdir, trackers
        self._history, self._clock = history, clock
        self._is_causal = plan.card.blueprint.abstract.is_causal
        self._origin = clock() - history.seconds
        self._peak = peak_flops(plan.config.train.peak_tflops, dtype)
        self._running: tuple[StepResult, Sums] | None = None
        self._progress: Progress | None = None
        self._line: dict[str, Any] | None = None
        self._start_line()

    def progress_bar(self) -> Progress:
        self._progress = Progress("Training", self._plan.steps, "steps", self._history.step)
        return self._progress

    def record(self, result: StepResult, batch: Batch, data_state: dict[str, Any]) -> None:
        """Counts a step that is still running, and writes the line of the one before."""
        self.write()
        self.catch_up()
        flops = self._plan.step_flops(batch)
        self._flops += flops
        # A checkpoint without a count is taken to have had such steps all along.
        self._history.flops = (self._history.flops or self._history.step * flops) + flops
        self._history.step += 1
        self._history.data = data_state
        self._running = result, text_bytes(batch, self._plan.card.tokenizer)
        if self._progress is not None:
            self._progress.advance()

    def log_later(self) -> None:
        """Asks for this step's line at the next `write`, without waiting for the step to end."""
        self.has_line = True

    def line(self) -> dict[str, Any]:
        """This step's line, to add to. It waits for the step."""
        if self._line is None:
            self._line = self._training_line()
        self.has_line = True
        return self._line

    def note_validation(self, state: TrainState, mesh: Mesh) -> None:
        self.is_validated = True
        size = bytes_per_device((state.params, state.optimizer))
        self.line().update(devices=mesh.size, state_bytes_per_device=size)

    def write_results(self) -> None:
        """A validation or a sample is written at once. A plain line is left to the next step."""
        if self.is_validated or "sample" in (self._line or {}):
            self.write()

    def write(self) -> None:
        """Writes this step's line, if it has one."""
        if not self.has_line:
            return
        line = self.line()
        if not self._is_causal:
            line["non_causal"] = True
        if hosts.is_primary():
            self._workdir.log(line)
            self._trackers.log(line)
        self._show(line)
        self._start_line()

    def catch_up(self) -> None:
        """Brings the history up to the last step recorded."""
        running, self._running = self._running, None
        if running is not None:
            self._add(*jax.device_get(running))
        self._history.seconds = self._clock() - self._origin

    def _add(self, result: StepResult, byte_sums: Sums) -> None:
        history = self._history
        history.tokens += byte_sums["bytes"][1]
        if math.isfinite(result.gradient_norm):
            sums = result.sums | byte_sums | {"gradient_norm": (result.gradient_norm, 1)}
            Totals(history.window).add(sums)
            history.skipped_in_a_row = 0
            return
        history.skipped += 1
        history.skipped_in_a_row += 1
        if history.skipped_in_a_row >= self._plan.config.train.max_skipped_steps:
            raise Diverged(
                f"The gradient was not finite in {history.skipped_in_a_row} steps in a row, so "
                "training stopped. Checkpoints are intact. Try a lower optim.learning_rate in a "
                "new workdir, with model.pretrained set to this one to keep what it has learnt."
            )

    def _start_line(self) -> None:
        self.has_line = self.is_validated = False
        self._line = None
        self._began, self._tokens_before, self._flops = self._clock(), self._history.tokens, 0

    def _training_line(self) -> dict[str, Any]:
        """Its means are over the steps since the line before."""
        self.catch_up()
        plan, history = self._plan, self._history
        line = {"step": history.step, "time": round(history.seconds, 3), "tokens": history.tokens}
        line["flops"] = float(history.flops or 0)  # a browser's or a tracker's integers are too small
        if history.step == 0:
            return line
        line |= {f"train/{name}": mean for name, mean in Totals(history.window).means().items()}
        history.window = {}
        for source, share in plan.data.realised_mix(history.data or {}).items():
            line[f"train/share/{source}"] = share
        line["train/skipped_steps"] = history.skipped
        seconds = self._clock() - self._began
        line["tokens_per_second"] = round((history.tokens - self._tokens_before) / seconds, 1)
        if self._peak:
            line["mfu"] = self._flops / seconds / self._peak
        if plan.given.optimizer is None:
            line["train/learning_rate"] = learning_rate(plan.config.optim, history.step, plan.steps)
        return line

    def _show(self, line: dict[str, Any]) -> None:
        if self._progress is not None:
            self._progress.annotate(f"loss {line.get('train/loss', math.nan):.4f}")
        if self.is_validated and ("train/loss" in line or "eval/loss" in line):
            log.info(packed(f"Step {line['step']}/{self._plan.steps}:", _for_people(line)))
        if "sample" in line and line["step"] < self._plan.steps:  # the command shows the last
            sample = set_apart(sample_text(line))
            log.info(f"\nSample at step {line['step']}:\n{sample}\n", extra=AS_IT_IS)


def _for_people(line: dict[str, Any]) -> list[str]:
    formats = {
        "train/loss": "loss {:.4f}",
        "eval/train_loss": "without dropout {:.4f}",
        "eval/loss": "validation {:.4f}" + (" (non-causal)" if "non_causal" in line else ""),
        "eval/accuracy": "accuracy {:.1%}",
        "eval/preference_accuracy": "preferences right {:.1%}",
        "eval/margin": "margin {:.3f}",
        "eval/mean_depth": "mean depth {:.2f}",
        "eval/rougeL": "ROUGE-L {:.1f}",
        "tokens_per_second": "{:,.0f} tokens/s",
        "mfu": "MFU {:.1%}",
    }
    parts = [text.format(line[key]) for key, text in formats.items() if key in line]
    if skipped := line.get("train/skipped_steps"):
        parts.append(f"{skipped} updates skipped")
    return parts
