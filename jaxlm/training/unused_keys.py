"""Config keys that have been given a value, and that do nothing in this run."""

import dataclasses
from typing import Any

from jaxlm.data.pipeline import TrainingData
from jaxlm.data.text.corpus import ShardCorpus
from jaxlm.models import FAMILIES
from jaxlm.training.options import OptimConfig, RunConfig
from jaxlm.util import schema
from jaxlm.weights.card import Card


def unused_keys(config: RunConfig, card: Card, data: TrainingData, *, has_own_optimizer: bool) -> list[str]:
    """A line of the plan for each reason."""
    lines = []
    if has_own_optimizer:
        lines.append("Not used, since an optimizer is given: all of optim, with its schedule and clipping")
        config = dataclasses.replace(config, optim=OptimConfig())
    for reason, keys in _unread(config, card, data).items():
        values = {key: _changed(config, key) for key in keys}
        if given := [f"{key}={value}" for key, value in values.items() if value is not None]:
            lines.append(f"Not used, {reason}: {', '.join(given)}")
    if config.model.pretrained:
        used = dataclasses.asdict(card.blueprint.config)
        usual = schema.options_of(FAMILIES[config.model.family].Config)
        asked = config.model_options.items()
        if given := [f"model.{x}={y}" for x, y in asked if y not in (usual[x].default, used.get(x))]:
            lines.append(f"Not used, since model.pretrained decides: {', '.join(given)}")
    return lines


def _unread(config: RunConfig, card: Card, data: TrainingData) -> dict[str, list[str]]:
    """The keys that such a run never reads, by reason."""
    optim, parts = config.optim, data.splits.parts
    is_continuous = all(part.train and data.train[part.label].is_continuous for part in parts)
    trains_bpe = not config.model.pretrained and config.tokenizer.name in ("bpe", "byte_bpe")
    distils = config.objective.name == "distill"
    teacher_decides = config.objective.teacher and not config.model.pretrained
    corpora = [*data.train.values(), *data.validation.values()]
    has_raw_shards = any(isinstance(x, ShardCorpus) and x.has_raw_files for x in corpora)
    has_only_shards = all(part.train and part.train.shards for part in parts)
    rules = [
        (config.data.mixture, "since each source of data.mixture has its own", "data.subset data.split data.max_rows"),
        (config.data.validation, "beside data.validation", "data.validation_fraction"),
        (not config.data.validation, "without data.validation", "data.validation_subset"),
        (is_continuous, "on a continuous text", "data.truncate data.min_tokens"),
        (not has_raw_shards, "without a .bin file that has no header", "data.token_dtype"),
        (has_only_shards, "by token shards, whose end is held out", "data.split_seed"),
        (all(part.train for part in parts), "without a stream", "data.shuffle_window data.shuffle_shards data.retries"),
        (data.batching != "streams", "without data.batching=streams", "train.reset_state_every"),
        (not card.blueprint.abstract.is_recurrent, "unless the model is recurrent", "train.eval_carry_state"),
        (not card.blueprint.family.is_encoder_decoder, "by a decoder", "data.target_len"),
        (not trains_bpe, "unless BPE is trained", "tokenizer.vocab_size"),
        (data.is_generated, "by a task, which has its own tokens", "tokenizer.name tokenizer.special_tokens"),
        (data.is_generated and not config.data.validation, "by a task", "data.max_validation_tokens"),
        (not config.train.eval_every, "without train.eval_every", "train.patience"),
        (not config.model.lora_rank, "without model.lora_rank", "model.lora_alpha model.lora_targets"),
        (config.objective.name != "dpo", "unless objective.name=dpo", "objective.beta"),
        (not distils, "unless objective.name=distill", "objective.temperature objective.label_weight"),
        (teacher_decides, "since the teacher's is used", "tokenizer.name tokenizer.vocab_size"),
        (config.train.steps, "beside train.steps", "train.epochs"),
        (optim.name != "muon", f"by {optim.name}", "optim.muon_scale optim.muon_momentum"),
        (optim.name == "adafactor", "by adafactor", "optim.beta1 optim.beta2 optim.eps"),
        (optim.schedule != "trapezoid", "unless the schedule is a trapezoid", "optim.decay_fraction"),
        (optim.schedule == "constant", "by a constant schedule", "optim.final_fraction"),
    ]
    return {reason: keys.split() for applies, reason, keys in rules if applies}


def _changed(config: RunConfig, key: str) -> Any:
    """The key's value, or None if that is its default."""
    name, _, field = key.partition(".")
    section = getattr(config, name)
    value = getattr(section, field)
    return None if value == getattr(type(section), field) else value
