"""A `Card` is all that travels with a model's weights: its structure, tokenizer and defaults."""

import dataclasses
from typing import Any

from jaxlm.data.options import DataConfig
from jaxlm.data.text.encoding import Limits
from jaxlm.data.text.tokenizer import Tokenizer
from jaxlm.errors import require, suggest
from jaxlm.models import FAMILIES
from jaxlm.models.params import Blueprint
from jaxlm.models.rotary_options import RotaryConfig
from jaxlm.util import schema

# Our section of any config.json, and the model_type of families that transformers lacks.
NATIVE = "jaxlm"
EXPORT_FORMAT = 1


@dataclasses.dataclass(frozen=True)
class TrainingSummary:
    """What an export's README says of the run that made it."""

    base: str
    step: int
    data: dict[str, list[str]]  # the sources for "training" and "validation"
    settings: dict[str, Any]
    scores: dict[str, dict[str, Any]]  # by step
    scored: str = ""  # a digest of the model that the scores are of


@dataclasses.dataclass(frozen=True)
class Base:
    """What an adapter knows of the model that it was trained on."""

    checksum: str  # of its weights in float32
    options: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Usage:
    """How a model was trained, which gives the defaults for using it."""

    seq_len: int = 0  # 0 if jaxlm did not train it
    target_len: int = 0
    prefix: str = ""
    columns: tuple[str, ...] = ()  # the text's, or the input's and the target's
    chat: bool = False
    bos: bool = True  # whether texts begin with the BOS of a tokenizer that adds one
    carry_state: bool = False  # whether it was validated with its recurrent state carried
    plugins: dict[str, dict[str, str | None]] = dataclasses.field(default_factory=dict)
    base_model: str = ""  # the Hub id that it descends from
    run: TrainingSummary | None = None
    adapts: Base | None = None  # only in an adapter's folder

    def to_json(self) -> dict[str, Any]:
        """Leaves out what is unset."""
        values = {key: value for key, value in dataclasses.asdict(self).items() if value}
        return values | {"bos": self.bos}

    def section(self) -> dict[str, Any]:
        """For an export's config.json."""
        return {NATIVE: {"format_version": EXPORT_FORMAT, "usage": self.to_json()}}


@dataclasses.dataclass(frozen=True)
class Card:
    blueprint: Blueprint
    tokenizer: Tokenizer
    generation: dict[str, Any] = dataclasses.field(default_factory=dict)  # in transformers' names
    usage: Usage = dataclasses.field(default_factory=Usage)
    foreign: dict[str, Any] = dataclasses.field(default_factory=dict)  # an imported config
    dtype: str = "float32"  # that the checkpoint it came from was stored in

    def with_usage(self, **changes: Any) -> "Card":
        return dataclasses.replace(self, usage=dataclasses.replace(self.usage, **changes))

    def training_limits(self, data: DataConfig) -> Limits:
        return self.limits(data.seq_len, data.target_len, truncate=data.truncate, min_tokens=data.min_tokens)

    def limits(self, seq_len: int, target_len: int = 0, **more: Any) -> Limits:
        """How to encode examples. An encoder-decoder's lengths are capped at its positions."""
        model = self.blueprint.abstract
        config, most, prefix = model.config, model.max_positions, self.usage.prefix
        if not model.is_encoder_decoder:
            problem = f"seq_len is {seq_len}, but the model has only {most} positions."
            if isinstance(config, RotaryConfig):
                problem += f" A run can stretch it, with model.max_positions={seq_len}."
            require(most is None or seq_len <= most, problem)
            return Limits(config.vocab_size, seq_len, prefix=prefix, bos=self.usage.bos, **more)
        source, target = seq_len, target_len or seq_len
        if most:
            source, target = min(source, most), min(target, most)
        return Limits(config.vocab_size, target, source, config.start_id, config.pad_id, prefix, **more)


def blueprint_of(family: str, options: dict[str, Any]) -> Blueprint:
    require(
        family in FAMILIES,
        f"Unknown model family {family!r}. {suggest(family, FAMILIES)} Yours needs --plugin.",
    )
    cls = FAMILIES[family]
    return Blueprint(cls, schema.build(cls.Config, options, "model."))
