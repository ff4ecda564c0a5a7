"""What a workdir's config.json holds. Only `migrate.records` makes these from JSON.

To store something new, add a field here and write it in `to_json`. Give it the default that is
true of older runs, or else set it for them in `migrate.records`.
"""

import dataclasses
from pathlib import Path
from typing import Any, Self

from jaxlm import plugins
from jaxlm.data.options import DataConfig
from jaxlm.data.text.tokenizer import Tokenizer
from jaxlm.models import family_name
from jaxlm.util import schema
from jaxlm.weights.card import Card, Usage, blueprint_of

FORMAT_VERSION = 3


@dataclasses.dataclass(frozen=True)
class Recipe:
    name: str  # of the config file
    variant: str


@dataclasses.dataclass(frozen=True)
class Reference:
    """A model that a run needs but does not store, such as a LoRA run's base."""

    name: str  # as it was given
    path: str  # where it was found: of a Hub model, the snapshot, which is named after its commit
    is_on_hub: bool
    has_adapter: bool  # of its own, merged into it
    vocab_size: int
    checksum: str  # of its weights in float32
    unstretched: dict[str, Any] = dataclasses.field(default_factory=dict)  # options that the run changed

    @property
    def commit(self) -> str | None:
        return Path(self.path).name if self.is_on_hub else None


@dataclasses.dataclass(frozen=True)
class ModelRecord:
    """A card, less its tokenizer and any adapters. Reading it needs no plugin."""

    family: str
    options: dict[str, Any]
    generation: dict[str, Any]
    usage: Usage
    foreign: dict[str, Any]
    dtype: str = "float32"

    @classmethod
    def of(cls, card: Card) -> Self:
        family = family_name(card.blueprint.family)
        options = dataclasses.asdict(card.blueprint.config)
        return cls(family, options, card.generation, card.usage, card.foreign, card.dtype)

    def card(self, tokenizer: Tokenizer, where: object) -> Card:
        plugins.check(self.usage.plugins, where)
        blueprint = blueprint_of(self.family, self.options)
        return Card(blueprint, tokenizer, self.generation, self.usage, self.foreign, self.dtype)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunRecord:
    run_id: str
    config: dict[str, Any]  # every key by its dotted name, with the model's as they were used
    model: ModelRecord
    total_steps: int
    parameters: int
    # By split, "train" and "validation": hashes of the tokens, and of the files they came from.
    # The files of a mixture's streams also have a hash of their own, under "streams".
    fingerprints: dict[str, str]
    file_hashes: dict[str, str] | None = None
    data_edition: int = 0  # how many times --new_data has changed the data
    revisions: dict[str, str] = dataclasses.field(default_factory=dict)  # of streamed sources
    optimizer: dict[str, str | None] | None = None  # digests of one that was given to `fit`
    recipe: Recipe | None = None
    base: Reference | None = None  # the frozen weights, which checkpoints leave out
    teacher: Reference | None = None  # they leave that out too
    teacher_model: ModelRecord | None = None
    objective_code: plugins.Records = dataclasses.field(default_factory=dict)  # of a user's own
    lora_rows: tuple[int, ...] = ()  # the tokens whose rows are trained beside the adapters
    adapts_stock_layers: bool = False  # whether LoRA takes in Flax's own layers
    kernels: dict[str, Any] | None = None  # those that were timed and chosen, and on what hardware
    versions: dict[str, str | None] = dataclasses.field(default_factory=dict)  # of the libraries
    migrated_from: dict[str, Any] = dataclasses.field(default_factory=dict)  # only for `migrate`

    @property
    def data_config(self) -> DataConfig:
        return schema.build(DataConfig, self._sections()["data"], "data.")

    def to_json(self) -> dict[str, Any]:
        values = dataclasses.asdict(self)
        del values["config"]
        values["data"] = values.pop("fingerprints")
        values["model"]["usage"] = self.model.usage.to_json()
        if self.teacher_model is not None:
            values["teacher_model"]["usage"] = self.teacher_model.usage.to_json()
        resolved = {key: value for key, value in values.items() if value is not None}
        outer = ("run_id", "recipe", "base", "kernels", "versions")
        notes = {key: resolved.pop(key) for key in outer if key in resolved}
        return {"format_version": FORMAT_VERSION, **notes, **self._sections(), "resolved": resolved}

    def _sections(self) -> dict[str, Any]:
        sections: dict[str, Any] = {}
        for key, value in self.config.items():
            section, _, name = key.partition(".")
            if name:
                sections.setdefault(section, {})[name] = value
            else:
                sections[key] = value
        return sections
