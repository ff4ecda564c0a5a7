"""SHIM: until the loop uses `Reference` and the plan's own properties."""

from typing import Any

from jaxlm.store import open_model
from jaxlm.store.record import Reference


class BaseModel(Reference):
    @classmethod
    def of(cls, name: str, stored: Any) -> "BaseModel":
        return cls(**vars(open_model.reference_to(name, stored)))

    @property
    def for_peft(self) -> str | None:
        return open_model.name_for_peft(self)

    def read(self, plan: Any, place: Any, dtype: str) -> Any:
        config = plan.config
        found, weights = open_model.read_reference(
            self, config.model.pretrained, plan.card.blueprint, config.tokenizer.name, place, dtype
        )
        return BaseModel(**vars(found)), weights


def frozen_names(plan: Any) -> frozenset[str]:
    return plan.base_weights


def frozen_dtype(plan: Any, compute_dtype: str) -> str:
    return plan.frozen_dtype(compute_dtype)
