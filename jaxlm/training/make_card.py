"""Makes the card of a run's model, from its config alone or from a pretrained model."""

import dataclasses

from jaxlm import plugins
from jaxlm.data.text import chat_format
from jaxlm.data.text.tokenizer import Tokenizer
from jaxlm.decoding.chat import ends_of_turn
from jaxlm.errors import require
from jaxlm.models import FAMILIES
from jaxlm.models.params import Blueprint
from jaxlm.models.rotary_options import RotaryConfig
from jaxlm.ops import quantized
from jaxlm.training.options import RunConfig
from jaxlm.util import schema
from jaxlm.util.markers import ADJUSTABLE, marked
from jaxlm.weights import peft
from jaxlm.weights.card import Card, Usage

# What `generate` writes, unless told otherwise, from a model trained from scratch.
DEFAULT_NEW_TOKENS = 200


def from_scratch(config: RunConfig, tokenizer: Tokenizer, starts_like: Card | None = None) -> Card:
    """An encoder-decoder's first token is that of `starts_like`, or else padding."""
    family = FAMILIES[config.model.family]
    known = schema.options_of(family.Config)
    seq_len = config.data.seq_len
    generation = {"max_new_tokens": DEFAULT_NEW_TOKENS}
    derived = {"vocab_size": tokenizer.size, "max_positions": seq_len}
    if family.is_encoder_decoder:
        has_eos = tokenizer.eos_id is not None
        require(has_eos, f"An encoder-decoder needs an EOS token, and {config.tokenizer.name} has none.")
        pad = (tokenizer.eos_id if tokenizer.pad_id is None else tokenizer.pad_id) or 0
        start = getattr(starts_like.blueprint.config, "start_id", pad) if starts_like else pad
        target_len = config.data.target_len or seq_len
        derived |= {"max_positions": max(seq_len, target_len), "start_id": start, "pad_id": pad}
        generation = {"max_new_tokens": target_len, "decoder_start_token_id": start}
    elif "max_positions" in known:  # within what transformers, which does not slide, can generate
        generation["max_new_tokens"] = min(DEFAULT_NEW_TOKENS, max(seq_len // 2, 1))
    options = {name: value for name, value in derived.items() if name in known}
    model = schema.build(family.Config, options | config.model_options, "model.")
    return Card(Blueprint(family, model), tokenizer, generation)


def from_pretrained(config: RunConfig, card: Card) -> Card:
    """With the config's adjustable options."""
    options = dataclasses.asdict(card.blueprint.config)
    adjustable = marked(type(card.blueprint.config), ADJUSTABLE)
    if "dropout" in config.model_options:  # it then sets every rate that the config does not name
        options |= {name: None for name in adjustable if name.endswith("_dropout")}
    options |= {name: value for name, value in config.model_options.items() if name in adjustable}
    family = card.blueprint.family
    model = schema.build(family.Config, options, "model.")
    return dataclasses.replace(card, blueprint=Blueprint(family, model))


def stretched(config: RunConfig, card: Card, remarks: list[str]) -> Card:
    """To any longer context than a pretrained rotary model's that the config asks for."""
    model, positions = card.blueprint.config, config.model_options.get("max_positions", 0)
    if not isinstance(model, RotaryConfig) or positions <= (model.max_positions or positions):
        return card
    remarks.append(f"The context is stretched from {model.max_positions:,} to {positions:,} positions")
    return dataclasses.replace(card, blueprint=Blueprint(card.blueprint.family, model.stretched(positions)))


def with_tokenizer(card: Card, tokenizer: Tokenizer) -> Card:
    """With room for the tokens that it adds."""
    blueprint = card.blueprint
    if tokenizer.size > max(card.tokenizer.size, blueprint.config.vocab_size):
        blueprint = blueprint.with_options(vocab_size=tokenizer.size)
    return dataclasses.replace(card, blueprint=blueprint, tokenizer=tokenizer)


def with_usage(config: RunConfig, card: Card, *, bos: bool, may_carry: bool) -> Card:
    """Notes how the model is being trained."""
    model, data = card.blueprint.abstract, config.data
    columns: tuple[str, ...] = ()
    if data.input_column:
        columns = (data.input_column, data.target_column)
    elif data.text_column != "text":
        columns = (data.text_column,)
    if model.is_encoder_decoder and config.model.pretrained:
        card = _writing_at_most(card, card.limits(data.seq_len, data.target_len).length)
    usage = Usage(
        seq_len=data.seq_len,
        target_len=data.target_len,
        prefix=data.prefix,
        columns=columns,
        chat=data.chat,
        bos=bos,
        carry_state=may_carry and model.is_recurrent and config.train.eval_carry_state,
        plugins=plugins.records_for(card.blueprint) or card.usage.plugins,
        base_model=card.usage.base_model,
    )
    return dataclasses.replace(card, usage=usage)


def with_adapters(config: RunConfig, card: Card, rows: tuple[int, ...], adapts_stock: bool) -> Card:
    """`adapts_stock` is False for a run that began when Flax's own layers took no adapter."""
    rank = config.model.lora_rank
    if not rank:
        return card
    layers = peft.chosen_layers(card, config.model.lora_targets)
    if not adapts_stock and (stock := card.blueprint.stock_layers):
        layers = tuple(x for x in layers or card.blueprint.adaptable_layers if x not in stock)
    blueprint = dataclasses.replace(
        card.blueprint,
        lora_rank=rank,
        lora_scale=config.model.lora_alpha / rank,
        lora_layers=layers,
        lora_rows=rows,
    )
    return dataclasses.replace(card, blueprint=blueprint)


def with_frozen(config: RunConfig, card: Card, platform: str, is_dry_run: bool, has_own_optimizer: bool) -> Card:
    """With model.frozen and model.frozen_dtype. In a dry run, sizes may stand for a base."""
    model, blueprint, held = config.model, card.blueprint, config.model.frozen_dtype
    if held != "auto":
        need = f"model.frozen_dtype={held} needs"
        require(model.lora_rank or blueprint.teacher, f"{need} model.lora_rank or a teacher.")
        require(model.pretrained or is_dry_run or not model.lora_rank, f"{need} model.pretrained.")
    cure = "Choose the layers to adapt with model.lora_targets."
    require(not (model.frozen and model.lora_rank), f"LoRA freezes all the weights already. {cure}")
    is_elementwise = config.optim.name != "adafactor" and not has_own_optimizer  # Muon leaves adapters to Adam
    blueprint = dataclasses.replace(
        blueprint,
        stacks_adapters=bool(model.lora_rank) and is_elementwise,
        frozen_names=peft.named_weights(card, model.frozen),
        quantized=held if held in quantized.KINDS else "",
    )
    if blueprint.is_partly_frozen or blueprint.teacher:
        blueprint = dataclasses.replace(blueprint, on_cpu=platform == "cpu")
    require(not model.frozen or blueprint.trainable, "model.frozen leaves no weight to train.")
    return dataclasses.replace(card, blueprint=blueprint)


def for_chat(card: Card) -> Card:
    """With a chat template, and stopping where a turn ends."""
    tokenizer = card.tokenizer
    if not tokenizer.has_chat_template:
        tokenizer = tokenizer.with_chat_template(chat_format.plain_template(tokenizer))
    generation = card.generation | {"eos_token_id": ends_of_turn(card)}
    return dataclasses.replace(card, tokenizer=tokenizer, generation=generation)


def _writing_at_most(card: Card, new_tokens: int) -> Card:
    """The card with another length in place of the pretrained model's, for transformers too."""
    generation = {key: value for key, value in card.generation.items() if key != "max_length"}
    foreign = {key: value for key, value in card.foreign.items() if key != "max_length"}
    generation["max_new_tokens"] = new_tokens
    return dataclasses.replace(card, generation=generation, foreign=foreign)
