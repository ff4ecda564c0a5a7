"""The pretrained model under a LoRA run. Its checkpoints leave those weights out, and config.json refers to them."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import numpy as np

from jaxlm.errors import UserError, require
from jaxlm.models.params import Blueprint, Params
from jaxlm.store.open_model import is_checkpoint, open_model
from jaxlm.training.plan import Plan
from jaxlm.weights.download import download
from jaxlm.weights.load import Stored

Place = Callable[[str, np.ndarray], Any]


@dataclasses.dataclass(frozen=True)
class BaseModel:
    name: str  # model.pretrained, as it was given
    path: str  # where it was found: of a Hub model, the snapshot, which is named after its commit
    is_on_hub: bool
    has_adapter: bool  # of its own, merged into it
    vocab_size: int
    checksum: str  # of its weights in float32

    @classmethod
    def of(cls, name: str, stored: Stored) -> Self:
        """`stored` has been read."""
        is_on_hub = not Path(name).expanduser().exists()
        vocab_size = stored.card.blueprint.config.vocab_size
        return cls(name, str(stored.path), is_on_hub, stored.has_adapter, vocab_size, stored.checksum)

    @property
    def for_peft(self) -> str | None:
        """What an adapter names as its base. None if PEFT could not open that."""
        if self.has_adapter or Path(self.path).is_file() or is_checkpoint(Path(self.path)):
            return None
        return self.name if self.is_on_hub else self.path

    def read(self, plan: Plan, place: Place, dtype: str) -> tuple[Self, Params]:
        """Finds the same weights again, which may have moved. Returns them with where they are now."""
        name = plan.config.model.pretrained or self.name
        stored, weights = self._read(name, plan.card.blueprint, plan.config.tokenizer.name, place, dtype)
        if name == self.name and not Path(name).expanduser().exists():
            return dataclasses.replace(self, path=str(stored.path)), weights
        return self.of(name, stored), weights

    def weights_for(self, blueprint: Blueprint, tokenizer: str) -> Params:
        """On the host, to complete one of the run's checkpoints."""
        name = self.path if Path(self.path).exists() else self.name
        return self._read(name, blueprint, tokenizer, lambda name, value: value, "float32")[1]

    def _read(self, name: str, blueprint: Blueprint, tokenizer: str, place: Place, dtype: str) -> tuple[Stored, Params]:
        cure = "Set model.pretrained to a copy of the model that the run began with."
        try:
            stored = open_model(self._whereabouts(name), tokenizer)
        except UserError as error:
            raise UserError(f"A LoRA run needs its base, {self.name}, to continue. {error} {cure}") from error
        found = stored.card.blueprint
        other = f"The weights of {name} are not those that this LoRA run began with. {cure}"
        require(found.shapes == blueprint.without_adapters().with_options(vocab_size=self.vocab_size).shapes, other)
        weights = stored.read(blueprint, place, dtype)
        require(stored.checksum == self.checksum, other)
        return stored, weights

    def _whereabouts(self, name: str) -> str | Path:
        if name != self.name or Path(name).expanduser().exists():
            return name
        if self.is_on_hub and not Path(self.path).exists():
            return download(name, lambda folder: None, revision=Path(self.path).name)
        return self.path


def frozen_names(plan: Plan) -> frozenset[str]:
    """The weights that a new run's checkpoints leave out."""
    blueprint = plan.card.blueprint
    if not (blueprint.lora_rank and plan.config.model.pretrained):
        return frozenset()
    return frozenset(blueprint.shapes) - frozenset(blueprint.trainable)


def frozen_dtype(plan: Plan, compute_dtype: str) -> str:
    """Those weights stay in bfloat16 if they came so and are computed so, which loses nothing."""
    return "bfloat16" if frozen_names(plan) and plan.card.dtype == compute_dtype == "bfloat16" else "float32"
