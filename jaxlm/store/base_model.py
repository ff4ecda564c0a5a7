"""SHIM: until the loop uses `Reference` and the plan's own properties."""

from typing import Any


def frozen_names(plan: Any) -> frozenset[str]:
    return plan.base_weights


def frozen_dtype(plan: Any, compute_dtype: str) -> str:
    return plan.frozen_dtype(compute_dtype)
