"""The stages of a conversion. Both that train are ordinary runs, so each resumes."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jaxlm.config import freeze
from jaxlm.conversion import choose, weights
from jaxlm.data.pipeline import TrainingData
from jaxlm.errors import require
from jaxlm.models import family_name
from jaxlm.models.hybridized import HYBRID_OF, RECURRENCE
from jaxlm.models.params import Blueprint, Params
from jaxlm.reports.html import write_run_report
from jaxlm.store.open_model import open_model
from jaxlm.store.workdir import Workdir
from jaxlm.training.options import ModelChoice, ObjectiveConfig, RunConfig
from jaxlm.training.plan import make_plan
from jaxlm.training.run import Outcome, run
from jaxlm.util import files
from jaxlm.util.arithmetic import ceil_div
from jaxlm.util.console import log, packed, quiet
from jaxlm.weights.export import export
from jaxlm.weights.load import Stored


class Recipe(NamedTuple):
    tokens: int  # for both stages together
    fitting_share: float
    seq_len: int
    batch_size: int
    fitting_rate: float
    distilling_rate: float
    frozen: tuple[str, ...]  # while distilling
    choosing_rows: int  # of each kind


ON_CPU = Recipe(160_000, 0.45, 256, 2, 3e-3, 4e-4, ("embed", "positions", "lm_head", "mlp"), 2)
ON_ACCELERATOR = Recipe(100_000_000, 0.25, 1024, 16, 1e-3, 3e-5, (), 16)
_STARTS = ".hybridize"  # in a stage's workdir, until the stage ends
_NOT_FITTED = ("embed", "positions", "lm_head", "mlp", "mlp_norm", "final_norm", f"{RECURRENCE}_norm")
_OWN_KEYS = ("model.family", "model.pretrained", "model.lora_rank", "objective.name", "objective.teacher")
# Overrides of these apply to both stages, and all others only to the distillation.
_SHARED_KEYS = (
    "seed",
    "data.",
    "tokenizer.",
    "parallel.",
    "train.batch_size",
    "train.accumulation_steps",
    "train.precision",
    "train.deterministic",
    "model.frozen_dtype",
)


class Conversion:
    """`path` gets the distillation's run, so it is a model. The fitting's run is `fitting/` inside it."""

    def __init__(
        self, model: str, path: Path, mixer: str, keep: float, tokens: int | None, overrides: Mapping[str, Any]
    ) -> None:
        for key in _OWN_KEYS:
            require(key not in overrides, f"hybridize sets {key} itself.")
        require(0 <= keep < 1, f"--keep is the share of attention layers that stay, from 0 to below 1, not {keep}.")
        require(tokens is None or tokens > 0, "--tokens must be at least 1.")
        self._model, self._mixer, self._overrides = model, mixer, dict(overrides)
        self._final, self._fitting = Workdir(path), Workdir(path / "fitting")
        self._recipe = ON_CPU if jax.default_backend() == "cpu" else ON_ACCELERATOR
        self._tokens = tokens or self._recipe.tokens
        self._card = self.open_teacher().card
        if overrides.get("train.export_dtype") == "source":  # the teacher's, not that of a stage's start
            self._overrides["train.export_dtype"] = self._card.dtype
        self._teacher = teacher = self._card.blueprint
        families = "GPT-2 and the Llama family (Llama, Mistral, Qwen2, Qwen3, SmolLM)"
        require(teacher.family in HYBRID_OF, f"hybridize takes {families}. {model} is a {family_name(teacher.family)}.")
        self._blocks = teacher.config.n_layers
        self._replaced = self._blocks - round(keep * self._blocks)
        require(self._replaced, f"--keep={keep} keeps all {self._blocks} attention layers.")

    def open_teacher(self) -> Stored:
        return open_model(self._model, self._overrides.get("tokenizer.name"))

    def run(self, *, new_data: bool = False) -> Outcome:
        self._require_same_run(self._fitting, self._blocks)
        self._require_same_run(self._final, self._replaced)
        data = self._checked_data()
        if data.batching == "padded":  # padding would use up the budget
            self._overrides.setdefault("data.batching", "packed")
        if not self._final.has_progress:
            self._fit(new_data)
            log.info("\nStage 2 of 3: choosing the layers that keep their attention")
            self._choose(data)
            log.info("")
        log.info("Stage 3 of 3: distilling")
        return self._train(self._distilling_config(), self._final, new_data)

    def _checked_data(self) -> TrainingData:
        """Finds any fault in the config or the data before a file is written."""
        teacher = ModelChoice(pretrained=self._model)
        config = dataclasses.replace(self._distilling_config(), model=teacher, objective=ObjectiveConfig())
        with quiet():
            data = make_plan(config, is_dry_run=True).data
        is_same = data.tokenizer.vocabulary_fingerprint == self._card.tokenizer.vocabulary_fingerprint
        require(is_same, f"This data or config would add tokens, and {self._model} can teach only those that it has.")
        return data

    def _fit(self, new_data: bool) -> None:
        recipe, workdir = self._recipe, self._fitting
        if workdir.has_progress and not (workdir.path / _STARTS).exists():
            log.info(f"Stage 1 of 3 is done, in {workdir.path}.")  # whatever the config has since become
            return
        log.info(f"Stage 1 of 3: fitting a {self._mixer} to each of {self._blocks} attention layers")
        shared = {key: value for key, value in self._overrides.items() if key.startswith(_SHARED_KEYS)}
        own = {"objective.name": "match_attention", "optim.learning_rate": recipe.fitting_rate}
        own |= {"model.frozen": self._present(_NOT_FITTED), "model.scan_layers": False}
        if not workdir.has_progress:
            hybrid = self._hybrid(range(self._blocks))
            self._write_start(workdir, hybrid, weights.started(hybrid, self.open_teacher().read(place=_on_host)))
        self._train(self._config(workdir, recipe.fitting_share, own | shared), workdir, new_data)

    def _choose(self, data: TrainingData) -> None:
        """Replaces the layers that change the teacher least, on text and on recall together."""
        with contextlib.closing(data.batches()) as batches:
            rows = (_row(batch, i) for batch in batches for i in range(batch.inputs.shape[1]))
            texts = list(itertools.islice((x for x in rows if x.weights.any()), self._recipe.choosing_rows))
        echoes = [choose.echoed(row, seed) for seed, row in enumerate(texts)]
        teacher, fitting = self.open_teacher(), self._fitting.record()
        params = teacher.read()
        is_same = fitting and fitting.teacher and fitting.teacher.checksum == teacher.checksum
        require(is_same, f"{self._fitting.path} was fitted to another model. Choose another workdir.")
        # The two share all but the mixers.
        params = jax.device_put(open_model(self._fitting.path).read(place=_on_host) | params)
        harms = choose.harms(self._teacher, self._hybrid(range(self._blocks)), params, texts + echoes)
        on_text, on_recall = harms.reshape(2, len(texts), -1).mean(1)
        kl = {"text": on_text.tolist(), "recall": on_recall.tolist()}
        files.write_json(self._fitting.path / "harm_by_block.json", kl)
        order = (on_text + on_recall).argsort(kind="stable").tolist()
        log.info(packed("Attention stays in blocks", list(map(str, sorted(order[self._replaced :]))) or ["none"]))
        self._write_start(self._final, self._hybrid(order[: self._replaced]), params)

    def _distilling_config(self) -> RunConfig:
        recipe = self._recipe
        own = {"objective.name": "distill", "optim.learning_rate": recipe.distilling_rate}
        own |= {"model.frozen": self._present(recipe.frozen), "model.remat": recipe is ON_ACCELERATOR}
        return self._config(self._final, 1 - recipe.fitting_share, own | self._overrides)

    def _config(self, workdir: Workdir, share: float, keys: dict[str, Any]) -> RunConfig:
        """The recipe, with `keys` over it."""
        recipe, record = self._recipe, workdir.record()
        # A run keeps its start as first spelt, and its warm-up, though it may move or get more tokens.
        begun = record.config if record and workdir.has_progress else {}
        start = begun.get("model.pretrained", str(self._start(workdir)))
        seq_len = min(recipe.seq_len, self._teacher.abstract.max_positions or recipe.seq_len)
        base: dict[str, Any] = {
            "model": {"family": family_name(HYBRID_OF[self._teacher.family]), "pretrained": start, "dropout": 0},
            "objective": {"teacher": self._model},
            "data": {"seq_len": seq_len, "length_buckets": 1},
            "optim": {"schedule": "trapezoid", "beta2": 0.95, "weight_decay": 0},
            "train": {"batch_size": recipe.batch_size, "eval_batches": 8, "keep": 1, "export": "last"},
        }
        config = freeze(base, keys)
        step_tokens = config.data.seq_len * config.train.batch_size * config.train.accumulation_steps
        steps = config.train.steps or ceil_div(round(self._tokens * share), step_tokens) or 1
        interval = max(ceil_div(steps, 10), 50)
        base["train"] |= {"steps": steps, "eval_every": interval, "save_every": interval}
        base["optim"]["warmup_steps"] = begun.get("optim.warmup_steps", steps // 20)
        return freeze(base, keys)

    def _train(self, config: RunConfig, workdir: Workdir, new_data: bool) -> Outcome:
        outcome = run(config, workdir.path, write_report=write_run_report, new_data=new_data)
        files.remove(workdir.path / _STARTS)
        return outcome

    def _start(self, workdir: Workdir) -> Path:
        """A stage's first weights. They have the teacher's name, which the model's card will give."""
        return workdir.path / _STARTS / Path(self._model).expanduser().resolve().name

    def _require_same_run(self, workdir: Workdir, replaced: int) -> None:
        if (record := workdir.record()) is None or not workdir.has_progress:
            return
        options, cure = record.model.options, "Choose another workdir."
        require("recurrent_mixer" in options, f"{workdir.path} holds another kind of run. {cure}")
        mixer, count = options["recurrent_mixer"], len(options["recurrent_blocks"])
        began = f"The run in {workdir.path} began with --mixer={mixer} in {count} of {options['n_layers']} layers."
        require((mixer, count) == (self._mixer, replaced), f"{began} {cure}")

    def _hybrid(self, blocks: Iterable[int]) -> Blueprint:
        return weights.hybrid_of(self._teacher, self._mixer, blocks)

    def _write_start(self, workdir: Workdir, hybrid: Blueprint, params: Params) -> None:
        card = dataclasses.replace(self._card, blueprint=hybrid, foreign={}).with_usage(run=None)
        export(card, {name: params[name] for name in hybrid.shapes}, self._start(workdir))

    def _present(self, parts: Iterable[str]) -> tuple[str, ...]:
        """Those that name some weight of this family."""
        names = self._hybrid([0]).shapes
        return tuple(part for part in parts if any(part in name.split(".") for name in names))


def _on_host(name: str, value: Any) -> Any:
    return value


def _row(batch: Any, number: int) -> Any:
    """[micro-batches, rows, time] -> [1, time]."""
    return jax.tree.map(lambda x: x[0, number : number + 1], batch)
