"""Makes a run's objective, and finds the second model that it may need."""

import dataclasses
from typing import Any, NamedTuple

from jaxlm import plugins
from jaxlm.errors import require, suggest
from jaxlm.objectives.base import Objective
from jaxlm.objectives.distill import Distill
from jaxlm.objectives.dpo import DPO
from jaxlm.objectives.match_attention import MatchAttention
from jaxlm.objectives.next_token import NextToken
from jaxlm.objectives.own import REGISTERED, Own
from jaxlm.store.open_model import open_model
from jaxlm.training.options import RunConfig
from jaxlm.training.resume import EarlierRun
from jaxlm.weights.card import Card
from jaxlm.weights.load import Stored


class Aim(NamedTuple):
    """An objective, and what the run's record says of it."""

    objective: Objective
    keys: dict[str, Any]  # in place of the config's
    code: plugins.Records

    @property
    def carries_state(self) -> bool:
        """Whether a recurrent model's state may go on from one batch to the next."""
        return isinstance(self.objective, NextToken)

    @property
    def reads_preferences(self) -> bool:
        return getattr(self.objective, "reads_preferences", False)

    @property
    def needs_starting_model(self) -> bool:
        return getattr(self.objective, "needs_starting_model", False)


class Teacher(NamedTuple):
    card: Card
    stored: Stored | None  # None when the workdir already knows it


def make_aim(config: RunConfig, given: Any) -> Aim:
    """`given` is the objective that was handed to `fit`, if any."""
    options, name = config.objective, config.objective.name
    shipped: dict[str, Objective] = {
        "next_token": NextToken(chunk_len=config.train.chunk_len),
        "dpo": DPO(options.beta),
        "distill": Distill(options.temperature, options.label_weight),
        "match_attention": MatchAttention(),
    }
    is_next_token = given is None and name == "next_token"
    require(is_next_token or not config.train.chunk_len, "train.chunk_len needs objective.name=next_token.")
    if given is None and name in shipped:
        is_taught = name in ("distill", "match_attention")
        require(options.teacher or not is_taught, "Distillation needs objective.teacher.")
        require(not options.teacher or is_taught, "objective.teacher needs objective.name=distill.")
        return Aim(shipped[name], {}, {})
    if given is None:
        hint = f"{suggest(name, [*shipped, *REGISTERED])} Yours needs --plugin."
        require(name in REGISTERED, f"Unknown objective.name {name!r}. {hint}")
        own, code = Own(REGISTERED[name]), plugins.record_of(name)
    else:
        own = Own(given)
        name = f"the user's own {type(own.inner).__name__}"
        code = {name: plugins.code_record(type(own.inner))}
    return Aim(own, {"objective.name": name, "objective.settings": own.settings}, code)


def find_teacher(config: RunConfig, earlier: EarlierRun | None, is_dry_run: bool) -> Teacher | None:
    if not config.objective.teacher:
        return None
    if earlier and earlier.record.teacher_model and earlier.workdir.has_tokenizer:
        return Teacher(earlier.record.teacher_model.card(earlier.tokenizer(), earlier.workdir.path), None)
    stored = open_model(config.objective.teacher, config.tokenizer.name, needs_weights=not is_dry_run)
    return Teacher(stored.card, stored)


def with_teacher(config: RunConfig, aim: Aim, card: Card, teacher: Teacher | None) -> Card:
    """The card whose blueprint holds the second model, if the objective needs one."""
    model, name = card.blueprint.abstract, config.objective.name
    can_pair = model.is_causal and not model.is_encoder_decoder
    require(can_pair or not aim.reads_preferences, "Preference pairs need a causal decoder.")
    second = None
    if aim.needs_starting_model:
        require(config.model.pretrained, f"{name} compares a model with its start, so it needs model.pretrained.")
        require(teacher is None, f"{name} compares a model with its start, so it takes no objective.teacher.")
        is_exact = config.model.lora_rank or config.model.frozen_dtype in ("auto", "float32")
        require(is_exact, f"Without LoRA, model.frozen_dtype would round only the start that {name} compares with.")
        second = None if config.model.lora_rank else card.blueprint.without_adapters()
    elif teacher is not None:
        _require_match(config, card, teacher.card)
        second = teacher.card.blueprint
    return dataclasses.replace(card, blueprint=dataclasses.replace(card.blueprint, teacher=second))


def _require_match(config: RunConfig, student: Card, teacher: Card) -> None:
    name, model = f"The teacher {config.objective.teacher}", teacher.blueprint.abstract
    is_same = student.tokenizer.vocabulary_fingerprint == teacher.tokenizer.vocabulary_fingerprint
    sizes = f"{teacher.tokenizer.size:,} tokens, and the student's {student.tokenizer.size:,}"
    require(
        is_same,
        f"{name} has another vocabulary than the student: its tokenizer has {sizes}. "
        "Leave out model.pretrained for a new student with its tokenizer, and add no tokens.",
    )
    is_alike = model.is_encoder_decoder == student.blueprint.family.is_encoder_decoder
    require(is_alike and model.is_causal, f"{name} must be causal, and have an encoder only if the student has.")
    starts = [getattr(card.blueprint.config, "start_id", None) for card in (teacher, student)]
    require(
        starts[0] == starts[1], f"{name} starts its decoder with token {starts[0]}, and the student with {starts[1]}."
    )
    most = model.max_positions or config.data.seq_len
    require(config.data.seq_len <= most, f"{name} has only {most} positions. Lower data.seq_len.")
