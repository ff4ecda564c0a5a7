"""What an export says of the run that made it. It may be published, so it names no folder of this machine."""

import glob
from pathlib import Path
from typing import Any

from jaxlm.store.workdir import read_metrics
from jaxlm.training.plan import Plan

_SETTINGS = {
    "optim": ("name", "learning_rate", "schedule", "warmup_steps", "weight_decay"),
    "train": ("batch_size", "accumulation_steps", "precision"),
    "data": ("seq_len",),
}


def run_record(plan: Plan, workdir: Path, step: int) -> dict[str, Any]:
    config, parts = plan.config, plan.data.texts.parts
    values = config.to_json()
    settings = {f"{section}.{key}": values[section][key] for section, keys in _SETTINGS.items() for key in keys}
    if plan.given.optimizer is not None:
        settings = {"optim": "the user's own"} | {key: x for key, x in settings.items() if not key.startswith("optim.")}
    if config.model.lora_rank:
        settings |= {"model.lora_rank": config.model.lora_rank, "model.lora_alpha": config.model.lora_alpha}
        settings["model.lora_targets"] = ", ".join(config.model.lora_targets) or "all"
    training = [_public(part.config.train) for part in parts]
    validation = [f"held out of {name}" for name, part in zip(training, parts) if part.validation]
    scores = {
        str(row["step"]): {key.removeprefix("eval/"): value for key, value in row.items() if key.startswith("eval/")}
        for row in read_metrics(workdir)
        if row["step"] in (0, step) and "eval/loss" in row
    }
    return {
        "base": _public(config.model.pretrained or ""),
        "step": step,
        "data": {
            "training": training,
            "validation": [_public(config.data.validation)] if config.data.validation else validation,
        },
        "settings": settings | {"seed": config.seed},
        "scores": scores,
    }


def _public(source: str) -> str:
    path = Path(source).expanduser()
    return path.name if path.is_absolute() or path.exists() or glob.has_magic(source) else source
