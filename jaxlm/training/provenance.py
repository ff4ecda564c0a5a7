"""What an export says of the run that made it. It may be published, so it names no folder or bucket."""

import glob
from pathlib import Path
from typing import Any

from jaxlm.store.metrics import read_metrics
from jaxlm.training.plan import Plan
from jaxlm.util.buckets import is_url
from jaxlm.weights.card import Card, TrainingSummary

_OPTIM_KEYS = ("name", "learning_rate", "schedule", "warmup_steps", "weight_decay")
_OTHER_KEYS = ("train.batch_size", "train.accumulation_steps", "train.precision", "data.seq_len")


def with_training_summary(plan: Plan, workdir: Path, step: int) -> Card:
    """The card to export with the weights of `step`."""
    base = _public(plan.config.model.pretrained or "")
    scores = _scores(plan, workdir, step)
    summary = TrainingSummary(base, step, _sources(plan), _settings(plan), scores)
    return plan.card.with_usage(run=summary)


def _settings(plan: Plan) -> dict[str, Any]:
    values, model = plan.record.config, plan.config.model
    settings = {f"optim.{key}": values[f"optim.{key}"] for key in _OPTIM_KEYS}
    if plan.given.optimizer is not None:
        settings = {"optim": "the user's own"}
    settings |= {key: values[key] for key in _OTHER_KEYS}
    if values["objective.name"] != "next_token":  # then the loss among the scores is its own
        settings["objective.name"] = values["objective.name"]
    if teacher := plan.config.objective.teacher:
        settings["objective.teacher"] = _public(teacher)
    if model.frozen_dtype != "auto":
        settings["model.frozen_dtype"] = model.frozen_dtype
    if model.lora_rank:
        settings["model.lora_rank"] = model.lora_rank
        settings["model.lora_alpha"] = model.lora_alpha
        settings["model.lora_targets"] = ", ".join(model.lora_targets) or "all"
    return settings | {"seed": plan.config.seed}


def _sources(plan: Plan) -> dict[str, list[str]]:
    training, validation = [], []
    for part in plan.data.splits.parts:
        training.append(_public(part.config.train))
        if part.validation:
            which = f"the {part.validation_split} split" if part.validation_split else "held out"
            validation.append(f"{which} of {training[-1]}")
    if source := _public(plan.config.data.validation):
        split = plan.data.splits.validation_split
        validation = [f"the {split} split of {source}" if split else source]
    if plan.record.data_edition:
        training.append("other data before --new_data")
    return {"training": training, "validation": validation}


def _scores(plan: Plan, workdir: Path, step: int) -> dict[str, dict[str, Any]]:
    """Before training and at `step`. After --new_data, step 0 was scored on other data."""
    steps = [step] if plan.record.data_edition else [0, step]
    scores = {}
    for row in read_metrics(workdir):
        if row["step"] in steps and "eval/loss" in row:
            keys = [key for key in row if key.startswith("eval/")]
            scores[str(row["step"])] = {key.removeprefix("eval/"): row[key] for key in keys}
    return scores


def _public(source: str) -> str:
    path = Path(source).expanduser()
    is_local = path.is_absolute() or path.exists() or glob.has_magic(source)
    return path.name if is_local or is_url(source) else source
