"""All that travels with a model's weights."""

import dataclasses
from typing import Any, Self

from jaxlm import plugins
from jaxlm.data.options import DataConfig
from jaxlm.data.text.encoding import Limits
from jaxlm.data.text.tokenizer import Tokenizer
from jaxlm.errors import require, suggest
from jaxlm.models import FAMILIES, family_name
from jaxlm.models.params import Blueprint
from jaxlm.util import schema

# Of workdirs and exports. A later version must still open every earlier one. Each is written in the first that can
# hold it: only a workdir whose checkpoints leave out the base of a LoRA run needs version 2.
FIRST_FORMAT = 1
FORMAT_VERSION = 2


def check_format(version: Any, where: object) -> None:
    require(
        type(version) is int and 1 <= version <= FORMAT_VERSION,
        f"{where} has format version {version}, and this jaxlm reads up to {FORMAT_VERSION}. Upgrade jaxlm.",
    )


@dataclasses.dataclass(frozen=True)
class Card:
    blueprint: Blueprint
    tokenizer: Tokenizer
    generation: dict[str, Any] = dataclasses.field(default_factory=dict)  # defaults, under transformers' names
    # How it was trained, as defaults for using it: seq_len, target_len, prefix, columns. Also base_model, plugins.
    usage: dict[str, Any] = dataclasses.field(default_factory=dict)
    foreign: dict[str, Any] = dataclasses.field(default_factory=dict)  # an imported config, kept for export
    dtype: str = "float32"  # that the checkpoint it came from was stored in

    @property
    def starts_with_bos(self) -> bool:
        """Whether texts begin with the tokenizer's BOS. A run under data.rules=1 trained its model without."""
        return self.usage.get("bos", "seq_len" not in self.usage)

    def training_limits(self, data: DataConfig) -> Limits:
        more = {"truncate": data.truncate, "min_tokens": data.min_tokens, "rules": data.rules}
        return self.limits(data.seq_len, data.target_len, **more)

    def limits(self, seq_len: int, target_len: int = 0, **more: Any) -> Limits:
        """How examples must be encoded for this model. An encoder-decoder's lengths are capped at its positions."""
        model, config = self.blueprint.abstract, self.blueprint.abstract.config
        most, prefix = model.max_positions, self.usage.get("prefix", "")
        if not model.is_encoder_decoder:
            require(most is None or seq_len <= most, f"seq_len is {seq_len}, but the model has only {most} positions.")
            return Limits(config.vocab_size, seq_len, prefix=prefix, bos=self.starts_with_bos, **more)
        source, target = (min(length, most or length) for length in (seq_len, target_len or seq_len))
        return Limits(config.vocab_size, target, source, config.start_id, config.pad_id, prefix, **more)

    def to_json(self) -> dict[str, Any]:
        """All but the tokenizer and any adapters."""
        return {
            "family": family_name(self.blueprint.family),
            "options": dataclasses.asdict(self.blueprint.config),
            "generation": self.generation,
            "usage": self.usage,
            "foreign": self.foreign,
            "dtype": self.dtype,
        }

    @classmethod
    def from_json(cls, saved: dict[str, Any], tokenizer: Tokenizer, where: str = "the run") -> Self:
        plugins.check(saved["usage"].get("plugins", {}), where)
        rest = saved["generation"], saved["usage"], saved["foreign"], saved.get("dtype", "float32")
        return cls(blueprint_from_json(saved), tokenizer, *rest)


def blueprint_from_json(saved: dict[str, Any]) -> Blueprint:
    name = str(saved.get("family"))
    require(name in FAMILIES, f"Unknown model family {name!r}. {suggest(name, FAMILIES)} Yours needs --plugin.")
    return Blueprint(FAMILIES[name], schema.build(FAMILIES[name].Config, saved.get("options", {}), "model."))
