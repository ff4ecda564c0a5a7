"""What a run measures about itself: training metrics, validation and samples."""

import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxlm.data.batch import Batch
from jaxlm.data.layouts import evaluation_batches
from jaxlm.data.text.corpus import Corpus
from jaxlm.decoding.generate import Generator
from jaxlm.errors import Diverged
from jaxlm.evaluation import rouge
from jaxlm.evaluation.carried import measure_carried
from jaxlm.evaluation.measure import Sums, Totals, measure, text_bytes
from jaxlm.models.params import Params
from jaxlm.parallel.fsdp import Sharing
from jaxlm.parallel.mesh import Mesh, gather
from jaxlm.training.flops import peak_flops, step_flops
from jaxlm.training.plan import Plan
from jaxlm.training.step import StepResult
from jaxlm.util.arithmetic import ceil_div
from jaxlm.util.console import packed, quiet

SAMPLE_TEMPERATURE = 0.8
TRAIN_EVAL_BATCHES = 20  # for train.eval_train, when train.eval_batches asks for all


@dataclasses.dataclass
class History:
    """All that a checkpoint holds beside the arrays. It is JSON."""

    step: int = 0
    data: dict[str, Any] | None = None  # the state of the batches' iterator
    best_step: int | None = None
    best_loss: float | None = None
    tokens: int = 0  # targets trained on
    seconds: float = 0.0
    skipped: int = 0  # updates, for their non-finite gradients
    skipped_in_a_row: int = 0
    window: dict[str, Any] = dataclasses.field(default_factory=dict)  # sums since the last line of metrics
    since_best: int = 0  # evaluations

    def is_out_of_patience(self, patience: int) -> bool:
        return 0 < patience <= self.since_best


class Monitor:
    def __init__(
        self, plan: Plan, mesh: Mesh, dtype: str, history: History, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._clock = clock
        self._plan, self._mesh, self._dtype, self._history = plan, mesh, dtype, history
        self._running: tuple[StepResult, Sums] | None = None
        self._origin = clock() - history.seconds
        self._peak = peak_flops(plan.config.train.peak_tflops, dtype)
        self.restart_clock()

    def record(self, result: StepResult, batch: Batch) -> None:
        """Takes a step that is still running, and reads the one before, so that the device is never left idle."""
        self.catch_up()
        self._running = result, text_bytes(batch, self._plan.card.tokenizer)
        self._flops += step_flops(self._plan.card.blueprint, batch) if self._peak else 0

    def catch_up(self) -> None:
        """Brings the history up to the last step recorded."""
        history = self._history
        running, self._running = self._running, None
        if running is not None:
            (sums, norm), byte_sums = jax.device_get(running)
            history.tokens += int(sums["loss"][1])
            if math.isfinite(norm):
                totals = Totals(history.window)
                totals.add(sums | byte_sums | {"gradient_norm": (norm, 1)})
                history.window, history.skipped_in_a_row = totals.sums, 0
            else:
                history.skipped += 1
                history.skipped_in_a_row += 1
                if history.skipped_in_a_row >= self._plan.config.train.max_skipped_steps:
                    raise Diverged(
                        f"The gradient was not finite in {history.skipped_in_a_row} steps in a row, so training "
                        "stopped. Checkpoints are intact. Try a lower optim.learning_rate in a new workdir, with "
                        "model.pretrained set to this one to keep what it has learnt."
                    )
        history.seconds = self._clock() - self._origin

    def restart_clock(self) -> None:
        self._since = self._clock(), self._history.tokens
        self._flops = 0

    def training_metrics(self) -> dict[str, Any]:
        """Means since the last call."""
        history = self._history
        began, tokens = self._since
        means = Totals(history.window).means()
        history.window = {}
        means |= {f"share/{x}": share for x, share in self._plan.data.realised_mix(history.data or {}).items()}
        means |= {"skipped_steps": history.skipped}
        seconds = self._clock() - began
        speed = {"tokens_per_second": round((history.tokens - tokens) / seconds, 1)}
        speed |= {"mfu": self._flops / seconds / self._peak} if self._peak else {}
        return {f"train/{name}": value for name, value in means.items()} | speed

    def evaluate(self, params: Params) -> dict[str, Any]:
        data, train = self._plan.data, self._plan.config.train
        metrics, overall = {}, Totals()
        for label, corpus in data.validation.items():
            totals = self._measure(params, corpus, ceil_div(train.eval_batches, len(data.validation)))
            overall.add(totals.sums)
            if label:
                metrics[f"loss/{label}"] = totals.means()["loss"]
        if train.eval_train and data.train:
            seen = Totals()
            batches = ceil_div(train.eval_batches or TRAIN_EVAL_BATCHES, len(data.train))
            for corpus in data.train.values():
                seen.add(self._measure(params, corpus, batches).sums)
            metrics["train_loss"] = seen.means()["loss"]
        if train.rouge_rows and data.validation:
            card, weights = self._plan.card, gather(params)
            most = ceil_div(train.rouge_rows, len(data.validation))
            groups = data.texts.validation.values()
            with quiet():
                rows = [row for x in groups for row in rouge.predict(card, weights, x, data.limits, {}, most)]
            metrics |= rouge.rouge(rows)
        if data.validation:
            metrics = overall.means() | {"tokens": overall.tokens} | metrics
        return {f"eval/{name}": value for name, value in metrics.items()}

    def sample(self, params: Params, batch: Batch) -> dict[str, str]:
        """Goes on from the start of a batch's first row: from its whole prompt or source, if it has one."""
        card, train = self._plan.card, self._plan.config.train
        row = jax.tree.map(lambda x: x[0, 0], batch)
        options: dict[str, Any] = {
            "max_new_tokens": train.sample_tokens,
            "seed": self._plan.config.seed,
            "num_return_sequences": 1,
        }
        if row.source:
            prompt = row.source[0][row.source[1] == 1]
            options["max_new_tokens"] = min(train.sample_tokens, self._plan.data.limits.length)
        else:
            lengths = np.bincount(row.segments)[1:]
            chosen = row.segments == 1 + lengths.argmax()
            first_target, corpora = row.weights[chosen].argmax(), self._plan.data.train.values()
            if first_target or (corpora and all(corpus.has_pairs for corpus in corpora)):  # a prompt may be one token
                prompt = row.inputs[chosen][: first_target + 1]
            else:  # plain text, which should not end as soon as it has begun
                prompt = row.inputs[chosen][: min(train.sample_prompt_tokens, max(lengths.max() // 2, 1))]
                options["min_new_tokens"] = train.sample_tokens // 2
            options |= {"do_sample": True, "temperature": SAMPLE_TEMPERATURE, "num_beams": 1}
        with quiet():
            generator = Generator(card, gather(params), options)
            text = generator.text(generator.ids([prompt])[0], goes_on=not row.source)
        return {"sample_prompt": card.tokenizer.decode(prompt), "sample": text}

    def _measure(self, params: Params, corpus: Corpus, most: int) -> Totals:
        plan, data = self._plan, self._plan.data
        size = plan.config.train.batch_size
        sharing = Sharing.of(plan.card.blueprint, self._mesh)
        if plan.card.usage.get("carry_state") and not corpus.is_generated:
            return measure_carried(
                plan.card.blueprint,
                params,
                plan.card.tokenizer,
                corpus,
                size * data.shape.length,
                most=most,
                rows=self._mesh.size,
                dtype=self._dtype,
                place=self._mesh.place_batch,
                sums=sharing.carried_sums,
                state=sharing.initial_state(plan.card.blueprint),
            )
        batches = evaluation_batches(corpus, data.shape, size, pack=data.can_pack, most=most)
        targets = int(corpus.lengths.sum())
        if most:
            targets = min(targets, most * size * data.shape.length)
        return measure(
            plan.card.blueprint,
            params,
            plan.card.tokenizer,
            _joined(batches, max(self._mesh.size // size, 1)),  # so that every device has a row
            targets=targets,
            dtype=self._dtype,
            place=self._mesh.place_batch,
            sums=sharing.sums,
        )


def _joined(batches: Iterator[Batch], count: int) -> Iterator[Batch]:
    """Every `count` batches as one. The last is filled up with empty rows."""
    while group := list(itertools.islice(batches, count)):
        empty = jax.tree.map(np.zeros_like, group[0])
        yield jax.tree.map(lambda *parts: np.concatenate(parts), *group, *[empty] * (count - len(group)))


def describe(row: dict[str, Any], total_steps: int, is_causal: bool) -> str:
    """A line of metrics, for people."""
    formats = {
        "train/loss": "loss {:.4f}",
        "eval/train_loss": "without dropout {:.4f}",
        "eval/loss": "validation {:.4f}" if is_causal else "validation {:.4f} (non-causal)",
        "eval/accuracy": "accuracy {:.1%}",
        "eval/mean_depth": "mean depth {:.2f}",
        "eval/rougeL": "ROUGE-L {:.1f}",
        "tokens_per_second": "{:,.0f} tokens/s",
        "mfu": "MFU {:.1%}",
    }
    parts = [text.format(row[key]) for key, text in formats.items() if key in row]
    parts += [f"{row['train/skipped_steps']} updates skipped"] if row.get("train/skipped_steps") else []
    return packed(f"Step {row['step']}/{total_steps}:", parts)
