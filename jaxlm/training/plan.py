"""Works out all that a run needs from its config. Bad input is found here, before compiling or touching the workdir."""

import dataclasses
import math
from typing import Any

import jax

from jaxlm import schema
from jaxlm.console import log
from jaxlm.data.batch import collate
from jaxlm.data.pipeline import Texts, TrainingData
from jaxlm.data.tokenizer import Tokenizer, UnknownCharacter
from jaxlm.errors import UserError, require
from jaxlm.evaluation.loss import score
from jaxlm.models import FAMILIES, family_name
from jaxlm.models.params import Blueprint
from jaxlm.ops.kernels import KernelUnavailable
from jaxlm.training.mesh import compute_dtype
from jaxlm.training.options import RunConfig
from jaxlm.training.workdir import Workdir
from jaxlm.weights.card import Card
from jaxlm.weights.load import Stored, open_model

DEFAULT_NEW_TOKENS = 200  # what `generate` writes, unless told otherwise, from a model trained from scratch


@dataclasses.dataclass
class Plan:
    config: RunConfig
    card: Card
    data: TrainingData
    steps: int
    pretrained: Stored | None  # None also when the workdir already knows the model

    @property
    def eval_every(self) -> int:
        train = self.config.train
        return train.eval_every * ((self.data.steps_per_epoch or 0) if train.eval_unit == "epochs" else 1)

    def to_json(self) -> dict[str, Any]:
        """The workdir's config.json. Its `model` section has the family and sizes that were really used."""
        resolved = {"total_steps": self.steps, "parameters": self.card.blueprint.size, "data": self.data.fingerprints}
        return _described(self.config, self.card) | {"resolved": resolved | {"model": self.card.to_json()}}


def make_plan(config: RunConfig, workdir: Workdir | None = None, text: str | None = None) -> Plan:
    """`text` stands in for `data.train`. A workdir that holds a run gives its model and tokenizer, and must match."""
    saved, card, stored = workdir and workdir.saved(), None, None
    if workdir and saved and workdir.tokenizer.exists():
        card = _saved_card(config, workdir, saved)
    elif config.model.pretrained:
        stored = open_model(config.model.pretrained)
        card = stored.card
    family = card.blueprint.family if card else FAMILIES[config.model.family]
    texts = Texts(config.data, config.seed, pairs_only=family.is_encoder_decoder, text=text)
    if stored:
        tokenizer = stored.card.tokenizer.with_special_tokens(config.tokenizer.special_tokens)
        card = _adapted(config, stored.card, texts.with_eos(tokenizer))
    card = _finished(config, card or _from_scratch(config, texts.make_tokenizer(config.tokenizer)))
    if workdir and saved:
        workdir.refuse_changes(saved, _described(config, card))

    data, train, model = config.data, config.train, card.blueprint.abstract
    limits = card.limits(data.seq_len, data.target_len, truncate=data.truncate, min_tokens=data.min_tokens)
    leading = train.accumulation_steps, train.batch_size
    try:
        tokens = TrainingData(
            texts, card.tokenizer, limits, leading, can_pack=model.is_causal, can_carry=model.is_recurrent
        )
    except UnknownCharacter as error:
        if workdir and saved:
            raise workdir.different_run(f"the data has changed. {str(error).rstrip('.')}") from error
        raise
    if workdir and saved:
        _refuse_other_data(config, tokens, workdir, saved)

    _require_kernels(card.blueprint, tokens, train.precision)

    in_epochs = not train.steps or train.eval_unit == "epochs"
    require(tokens.steps_per_epoch or not in_epochs, "A mixture has no epochs: its sources repeat. Set train.steps.")
    require(model.is_encoder_decoder or not train.rouge_rows, "train.rouge_rows needs an encoder-decoder.")
    steps = train.steps or math.ceil((train.epochs or 0) * (tokens.steps_per_epoch or 0))
    return Plan(config, card, tokens, steps, stored)


def _require_kernels(blueprint: Blueprint, data: TrainingData, precision: str) -> None:
    """Traces the model once if it has been given a kernel by name, which may not suit this device."""
    if blueprint != blueprint.with_default_kernels():
        batch, dtype = collate([], (1,), data.shape), compute_dtype(precision)
        try:
            jax.eval_shape(
                lambda params: score(blueprint, params, batch, dtype, key=jax.random.key(0)), blueprint.shapes
            )
        except KernelUnavailable as error:
            raise UserError(f"{error} Set model.{blueprint.config.KERNELS[0]}=auto.") from error


def _refuse_other_data(config: RunConfig, tokens: TrainingData, workdir: Workdir, saved: dict[str, Any]) -> None:
    for split, fingerprint in tokens.fingerprints.items():
        if saved["resolved"]["data"][split] != fingerprint:
            key = split if getattr(config.data, split) or saved["data"][split] else "train"
            then, now = saved["data"][key], getattr(config.data, key)
            name = (
                f"data.{key} ({now if then == now else f'then {then!r}, now {now!r}'})"
                if then or now
                else "data.mixture"
            )
            raise workdir.different_run(f"the text of {name} has changed")


def _described(config: RunConfig, card: Card) -> dict[str, Any]:
    values = config.to_json()
    options = dataclasses.asdict(card.blueprint.config)
    values["model"] = dataclasses.asdict(config.model) | {"family": family_name(card.blueprint.family)} | options
    return values


def _saved_card(config: RunConfig, workdir: Workdir, saved: dict[str, Any]) -> Card:
    """Continuing needs neither the Hub nor the training of a tokenizer."""
    card = Card.from_json(saved["resolved"]["model"], Tokenizer.read(workdir.tokenizer))
    # First what decides the model and tokenizer, which are about to be taken on trust.
    values = config.to_json()
    values["model"] = {key: values["model"][key] for key in ["pretrained"] + ["family"] * (not config.model.pretrained)}
    workdir.refuse_changes(saved, values)
    return _adapted(config, card, card.tokenizer) if config.model.pretrained else _from_scratch(config, card.tokenizer)


def _from_scratch(config: RunConfig, tokenizer: Tokenizer) -> Card:
    family, data = FAMILIES[config.model.family], config.data
    known, target_len = schema.options_of(family.Config), data.target_len or data.seq_len
    generation = {"max_new_tokens": DEFAULT_NEW_TOKENS}
    derived = {"vocab_size": tokenizer.size, "max_positions": data.seq_len}
    if family.is_encoder_decoder:
        start = tokenizer.eos_id if tokenizer.pad_id is None else tokenizer.pad_id
        require(
            tokenizer.eos_id is not None,
            f"An encoder-decoder needs an EOS token, and {config.tokenizer.name} has none.",
        )
        derived |= {"max_positions": max(data.seq_len, target_len), "start_id": start or 0, "pad_id": start or 0}
        generation = {"max_new_tokens": target_len, "decoder_start_token_id": start or 0}
    elif "max_positions" in known:  # within what transformers, which does not slide, can generate
        generation["max_new_tokens"] = min(DEFAULT_NEW_TOKENS, max(data.seq_len // 2, 1))
    options = {name: value for name, value in derived.items() if name in known} | config.model_options
    return Card(Blueprint(family, schema.build(family.Config, options, "model.")), tokenizer, generation)


def _adapted(config: RunConfig, card: Card, tokenizer: Tokenizer) -> Card:
    """A pretrained model with the config's adjustable options, and room for the tokens that `tokenizer` adds."""
    options, adjustable = dataclasses.asdict(card.blueprint.config), card.blueprint.config.ADJUSTABLE
    if "dropout" in config.model_options:  # it then sets every rate that the config does not name
        options |= {name: None for name in adjustable if name.endswith("_dropout")}
    options |= {name: value for name, value in config.model_options.items() if name in adjustable}
    if tokenizer.size > card.tokenizer.size:
        options["vocab_size"] = max(options["vocab_size"], tokenizer.size)
        if config.model.lora_rank:
            log.warning("LoRA freezes the embedding, so the added tokens all read alike, and none can be learnt.")
    family = card.blueprint.family
    blueprint = Blueprint(family, schema.build(family.Config, options, "model."))
    return dataclasses.replace(card, blueprint=blueprint, tokenizer=tokenizer)


def _finished(config: RunConfig, card: Card) -> Card:
    """Adds the adapters, and a note of how the model is being trained."""
    data, rank = config.data, config.model.lora_rank
    columns = (
        [data.input_column, data.target_column]
        if data.input_column
        else [data.text_column] * (data.text_column != "text")
    )
    usage = {"seq_len": data.seq_len, "target_len": data.target_len, "prefix": data.prefix, "columns": columns}
    blueprint = dataclasses.replace(
        card.blueprint, lora_rank=rank, lora_scale=config.model.lora_alpha / rank if rank else 1.0
    )
    return dataclasses.replace(card, blueprint=blueprint, usage=card.usage | usage)
