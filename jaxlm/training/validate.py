"""What a run measures about itself: the objective on held-out data, ROUGE and samples."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxlm.data.batch import Batch
from jaxlm.data.packing import evaluation_batches
from jaxlm.data.text.corpus import Corpus
from jaxlm.decoding.generate import Generator
from jaxlm.evaluation import predictions, rouge
from jaxlm.evaluation.measure import Totals, carried_batches, measure
from jaxlm.models.base import State
from jaxlm.models.params import Blueprint, Params
from jaxlm.objectives.base import Objective, Sums, full_precision, score
from jaxlm.ops import kernels
from jaxlm.parallel import hosts
from jaxlm.parallel.fsdp import Sharing
from jaxlm.parallel.mesh import Mesh
from jaxlm.training.plan import Plan
from jaxlm.training.step import TrainState
from jaxlm.util.arithmetic import ceil_div
from jaxlm.util.console import quiet

SAMPLE_TEMPERATURE = 0.8
TRAIN_EVAL_BATCHES = 20  # for train.eval_train, when train.eval_batches asks for all


class Validator:
    def __init__(self, plan: Plan, mesh: Mesh, dtype: str) -> None:
        self._plan, self._mesh = plan, mesh
        blueprint = plan.card.blueprint
        fixed = plan.objective, blueprint, Sharing.of(blueprint, mesh), dtype
        self._sums = functools.partial(sharded_sums, *fixed)

    def evaluate(self, state: TrainState) -> dict[str, Any]:
        data, train = self._plan.data, self._plan.config.train
        metrics, overall = {}, Totals()
        for label, corpus in data.validation.items():
            most = ceil_div(train.eval_batches, len(data.validation))
            totals = self._measure(state.params, corpus, most)
            overall.add(totals.sums)
            if label:
                metrics[f"loss/{label}"] = totals.means()["loss"]
        if train.eval_train and data.train:
            seen = Totals()
            most = ceil_div(train.eval_batches or TRAIN_EVAL_BATCHES, len(data.train))
            for corpus in data.train.values():
                seen.add(self._measure(state.params, corpus, most).sums)
            metrics["train_loss"] = seen.means()["loss"]
        if train.rouge_rows and data.validation:
            card, params, rows = self._plan.card, _for_decoding(state), []
            most = ceil_div(train.rouge_rows, len(data.validation))
            with quiet():
                for documents in data.splits.validation.values():
                    first = itertools.islice((x for x in documents.read() if not x.is_empty), most)
                    rows += predictions.written(card, params, first, data.limits, {})
            metrics |= rouge.rouge(rows)
        if data.validation:
            metrics = overall.means() | {"tokens": overall.tokens} | metrics
        return {f"eval/{name}": value for name, value in metrics.items()}

    def sample(self, state: TrainState, batch: Batch) -> dict[str, str]:
        """Goes on from the start of a batch's first row."""
        card, row = self._plan.card, jax.tree.map(lambda x: x[0, 0], batch)
        prompt, options = self._prompt(row)
        options |= {"seed": self._plan.config.seed, "num_return_sequences": 1}
        with quiet():
            generator = Generator(card, _for_decoding(state), options)
            text = generator.text(generator.ids([prompt])[0], goes_on=not row.source)
        return {"sample_prompt": card.tokenizer.decode(prompt), "sample": text}

    def _prompt(self, row: Batch) -> tuple[np.ndarray, dict[str, Any]]:
        """The row's source, or its prompt, or the start of its text. With generation options."""
        data, train = self._plan.data, self._plan.config.train
        if row.source:
            ids, segments, _ = row.source
            most = min(train.sample_tokens, data.limits.length)
            return ids[segments == 1], {"max_new_tokens": most}
        options: dict[str, Any] = {"max_new_tokens": train.sample_tokens, "num_beams": 1}
        options |= {"do_sample": True, "temperature": SAMPLE_TEMPERATURE}
        longest = row.segments == 1 + np.bincount(row.segments)[1:].argmax()
        ids, first_target = row.inputs[longest], row.weights[longest].argmax()
        # A prompt of one token looks like plain text, so the data is asked too.
        has_only_pairs = data.train and all(corpus.has_pairs for corpus in data.train.values())
        if first_target or has_only_pairs:
            return ids[: first_target + 1], options
        options["min_new_tokens"] = train.sample_tokens // 2  # plain text should not end at once
        return ids[: min(train.sample_prompt_tokens, max(len(ids) // 2, 1))], options

    def _measure(self, params: Params, corpus: Corpus, most: int) -> Totals:
        """On all of a corpus, or on a fixed subset of `most` batches."""
        card, data, mesh = self._plan.card, self._plan.data, self._mesh
        size = self._plan.config.train.batch_size
        batch_tokens, state = size * data.shape.length, None
        if card.usage.carry_state and not corpus.is_generated:
            batches = carried_batches(corpus, batch_tokens, mesh.size, most)
            state = _initial_state(card.blueprint, mesh.size, mesh.by_rows((mesh.size,), 0))
        else:
            batches = evaluation_batches(corpus, data.shape, size, pack=data.can_pack, most=most)
            batches = _joined(batches, max(mesh.size // size, 1))  # so that every device has a row

        def sums(batch: Batch, state: State) -> tuple[Sums, State]:
            return self._sums(params, mesh.place_batch(batch), state)

        targets = int(corpus.lengths.sum())
        if most:
            targets = min(targets, most * batch_tokens)
        return measure(sums, batches, card.tokenizer, targets, state)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def sharded_sums(
    objective: Objective,
    blueprint: Blueprint,
    sharing: Sharing,
    dtype: str,
    params: Params,
    batch: Batch,
    state: State,
) -> tuple[Sums, State]:
    """The metrics of a batch of [rows, time], with fused kernels and in the run's precision."""

    def on_device(device: Sharing, params: Params, batch: Batch, state: State) -> tuple[Sums, State]:
        weights = device.for_pass(blueprint, params, dtype)
        loss = score(objective, blueprint, weights, batch, dtype, state)
        return device.total(loss.metrics), loss.state

    with kernels.inference(dtype), full_precision(dtype):
        return sharing.sums(on_device, params, batch, state)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _initial_state(blueprint: Blueprint, rows: int, sharding: jax.sharding.Sharding) -> State:
    return jax.lax.with_sharding_constraint(blueprint.abstract.initial_state(rows, 0), sharding)


def _for_decoding(state: TrainState) -> Params:
    """Each of several hosts decodes alone. Left in NumPy, its weights would be uploaded each call."""
    return jax.device_put(hosts.gather(state.params))


def _joined(batches: Iterator[Batch], count: int) -> Iterator[Batch]:
    """Every `count` batches as one. The last is filled up with empty rows."""
    while group := list(itertools.islice(batches, count)):
        empty = jax.tree.map(np.zeros_like, group[0])
        group += [empty] * (count - len(group))
        yield jax.tree.map(lambda *parts: np.concatenate(parts), *group)
