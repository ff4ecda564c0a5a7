"""Works out all that a run needs from its config. Bad input is found here, before compiling or touching the workdir."""

import dataclasses
import math
from typing import Any

import jax

from jaxlm.data.batch import collate
from jaxlm.data.pipeline import Texts, TrainingData
from jaxlm.data.text import chat_format
from jaxlm.data.text.tokenizer import UnknownCharacter
from jaxlm.errors import UserError, require
from jaxlm.evaluation.measure import score
from jaxlm.models import FAMILIES, family_name
from jaxlm.models.params import Blueprint
from jaxlm.ops.kernels import KernelUnavailable
from jaxlm.parallel.mesh import Mesh, compute_dtype
from jaxlm.store.open_model import open_model
from jaxlm.store.workdir import Workdir
from jaxlm.training import cards
from jaxlm.training.cards import DEFAULT_NEW_TOKENS as DEFAULT_NEW_TOKENS
from jaxlm.training.hooks import NOTHING, Given, optimizer_change
from jaxlm.training.options import ParallelConfig, RunConfig
from jaxlm.training.unused_keys import idle_keys
from jaxlm.util.console import log
from jaxlm.weights.card import Card
from jaxlm.weights.load import Stored


@dataclasses.dataclass
class Plan:
    config: RunConfig
    card: Card
    data: TrainingData
    steps: int
    pretrained: Stored | None  # None also when the workdir already knows the model
    given: Given = NOTHING
    optimizer_record: dict[str, str] | None = None  # of the one that is given

    @property
    def eval_every(self) -> int:
        train = self.config.train
        if train.eval_unit == "steps":
            return train.eval_every
        return train.eval_every * (self.data.steps_per_epoch or 0)

    def to_json(self) -> dict[str, Any]:
        """The workdir's config.json. Its `model` section has the family and sizes that were really used."""
        resolved = {
            "total_steps": self.steps,
            "parameters": self.card.blueprint.size,
            "data": self.data.fingerprints,
            "revisions": self.data.texts.revisions,
            "model": self.card.to_json(),
        }
        if self.optimizer_record is not None:
            resolved["optimizer"] = self.optimizer_record
        return _described(self.config, self.card) | {"resolved": resolved}


@dataclasses.dataclass
class _Earlier:
    """The run that a workdir holds. The plan must be that of the same run."""

    workdir: Workdir
    saved: dict[str, Any]

    def as_begun(self, config: RunConfig) -> RunConfig:
        """A run keeps its tokens and its way of validating, whatever the defaults and the recipes have become."""
        rules = self.saved["data"].get("rules", 1)
        carries = self.saved["train"].get("eval_carry_state", False)
        if (rules, carries) != (config.data.rules, config.train.eval_carry_state):
            log.info(f"The run keeps data.rules={rules} and train.eval_carry_state={carries}, as it began.")
        data = dataclasses.replace(config.data, rules=rules)
        train = dataclasses.replace(config.train, eval_carry_state=carries)
        return dataclasses.replace(config, data=data, train=train)

    def card(self, config: RunConfig) -> Card | None:
        """Continuing needs neither the Hub nor the training of a tokenizer."""
        if not self.workdir.has_tokenizer:
            log.warning(f"{self.workdir.tokenizer} is missing or damaged, and is made again.")
            return None
        # First check what decides the model and tokenizer, which are about to be taken on trust.
        values = config.to_json()
        deciding = ["pretrained"] if config.model.pretrained else ["pretrained", "family"]
        values["model"] = {key: values["model"][key] for key in deciding}
        self.workdir.refuse_changes(self.saved, values)
        return cards.from_workdir(config, self.saved["resolved"]["model"], self.workdir.tokenizer)

    def refuse_other_model(self, config: RunConfig, card: Card) -> None:
        self.workdir.refuse_changes(self.saved, _described(config, card))

    def refuse_other_data(self, config: RunConfig, data: TrainingData) -> None:
        for split, fingerprint in data.fingerprints.items():
            if self.saved["resolved"]["data"][split] != fingerprint:
                raise self.workdir.different_run(f"the text of {self._source_of(split, config)} has changed")

    def refuse_other_optimizer(self, record: dict[str, str] | None) -> None:
        if change := optimizer_change(self.saved["resolved"].get("optimizer"), record):
            raise self.workdir.different_run(change)

    def _source_of(self, split: str, config: RunConfig) -> str:
        has_own_source = getattr(config.data, split) or self.saved["data"][split]
        key = split if has_own_source else "train"
        then, now = self.saved["data"][key], getattr(config.data, key)
        if not (then or now):
            return "data.mixture"
        return f"data.{key} ({now})" if then == now else f"data.{key} (then {then!r}, now {now!r})"


def make_plan(
    config: RunConfig,
    workdir: Workdir | None = None,
    text: str | None = None,
    mesh: Mesh | None = None,
    given: Given = NOTHING,
) -> Plan:
    """`text` stands in for `data.train`. A workdir that holds a run gives its model and tokenizer, and must match."""
    earlier = _earlier_run(workdir)
    config = config if earlier is None else earlier.as_begun(config)
    card, texts, pretrained = _plan_model(config, earlier, text, given)
    data = _plan_data(config, earlier, card, texts)
    if data.has_chats:
        if not card.tokenizer.has_chat_template:
            texts.notices.remarks.append(f"{chat_format.PLAIN_NOTE} It is saved with the model.")
        card = cards.for_chat(card)
    _require_kernels(card.blueprint, data, config.train.precision, mesh)
    texts.notices.remarks += idle_keys(config, card, data, has_own_optimizer=given.optimizer is not None)
    is_encoder_decoder = card.blueprint.family.is_encoder_decoder
    require(is_encoder_decoder or not config.train.rouge_rows, "train.rouge_rows needs an encoder-decoder.")
    require(data.validation or not config.train.patience, "train.patience needs validation data.")
    optimizer_record = given.optimizer_record(card.blueprint)
    if earlier is not None:
        earlier.refuse_other_optimizer(optimizer_record)
    return Plan(config, card, data, _plan_steps(config, data), pretrained, given, optimizer_record)


def _earlier_run(workdir: Workdir | None) -> _Earlier | None:
    if workdir is None or (saved := workdir.saved()) is None or not workdir.has_progress:
        return None
    return _Earlier(workdir, saved)


def _plan_model(
    config: RunConfig, earlier: _Earlier | None, text: str | None, given: Given
) -> tuple[Card, Texts, Stored | None]:
    """The family decides how the texts are read, and the texts may decide the tokenizer and so the model's size."""
    card = None if earlier is None else earlier.card(config)
    pretrained = None
    if card is None and config.model.pretrained:
        pretrained = open_model(config.model.pretrained, config.tokenizer.name)
        card = pretrained.card
    family = FAMILIES[config.model.family] if card is None else card.blueprint.family
    revisions = None if earlier is None else earlier.saved["resolved"].get("revisions")
    texts = Texts(
        config.data,
        config.seed,
        pairs_only=family.is_encoder_decoder,
        text=text,
        revisions=revisions,
        splits=given.splits,
    )

    if card is None:
        card = cards.from_scratch(config, texts.make_tokenizer(config.tokenizer))
    elif pretrained is not None:
        tokenizer = card.tokenizer.with_special_tokens(config.tokenizer.special_tokens)
        tokenizer = chat_format.with_template_file(tokenizer, config.tokenizer.chat_template)
        card = cards.adapted(config, card, texts.with_eos(tokenizer))
    card = cards.finished(config, card)
    if earlier is not None:
        earlier.refuse_other_model(config, card)
    return card, texts, pretrained


def _plan_data(config: RunConfig, earlier: _Earlier | None, card: Card, texts: Texts) -> TrainingData:
    model = card.blueprint.abstract
    limits = card.training_limits(config.data)
    leading = config.train.accumulation_steps, config.train.batch_size
    try:
        data = TrainingData(
            texts, card.tokenizer, limits, leading, can_pack=model.is_causal, can_carry=model.is_recurrent
        )
    except UnknownCharacter as error:
        if earlier is None:
            raise
        raise earlier.workdir.different_run(f"the data has changed. {str(error).rstrip('.')}") from error
    if earlier is not None:
        earlier.refuse_other_data(config, data)
    return data


def _plan_steps(config: RunConfig, data: TrainingData) -> int:
    train = config.train
    in_epochs = not train.steps or train.eval_unit == "epochs"
    require(data.steps_per_epoch or not in_epochs, "A mixture has no epochs: its sources repeat. Set train.steps.")
    return train.steps or math.ceil((train.epochs or 0) * (data.steps_per_epoch or 0))


def _require_kernels(blueprint: Blueprint, data: TrainingData, precision: str, mesh: Mesh | None) -> None:
    """Traces the model once if it has been given a kernel by name, which may not suit the devices."""
    if blueprint == blueprint.with_default_kernels():
        return
    mesh = mesh or Mesh(ParallelConfig())
    batch = collate([], (1,), data.shape)
    dtype = compute_dtype(precision, mesh.device)
    try:
        with jax.sharding.use_abstract_mesh(mesh.grid.abstract_mesh):
            jax.eval_shape(lambda x: score(blueprint, x, batch, dtype, key=jax.random.key(0)), blueprint.shapes)
    except KernelUnavailable as error:
        keys = " or ".join(
            f"model.{x}=auto" for x in blueprint.config.KERNELS if getattr(blueprint.config, x) != "auto"
        )
        raise UserError(f"{error} Set {keys}.") from error


def _described(config: RunConfig, card: Card) -> dict[str, Any]:
    values = config.to_json()
    options = dataclasses.asdict(card.blueprint.config)
    values["model"] = dataclasses.asdict(config.model) | {"family": family_name(card.blueprint.family)} | options
    return values
