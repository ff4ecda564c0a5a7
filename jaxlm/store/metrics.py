"""Reads metrics.jsonl, which people also edit, and names any line that cannot be used."""

import json
from pathlib import Path
from typing import Any

from jaxlm.errors import UserError

METRICS = "metrics.jsonl"


def read_metrics(workdir: Path) -> list[dict[str, Any]]:
    """Its lines, but for a last one that a kill cut short."""
    path = workdir / METRICS
    if not path.exists():
        return []
    rows = []
    for number, line in enumerate(path.read_bytes().split(b"\n")[:-1], 1):
        try:
            rows.append(json.loads(line))
        except ValueError as error:
            raise UserError(f"{path}, line {number}, is damaged. Delete that line.") from error
        if fault := _fault(rows[-1]):
            raise UserError(f"{path}, line {number}, {fault}. Mend or delete that line.")
    return rows


def is_number(value: Any) -> bool:
    return isinstance(value, int | float)


def _fault(row: Any) -> str | None:
    if not isinstance(row, dict):
        return "is not a JSON object"
    if "step" not in row:
        return "has no `step`"
    for key in ("step", "time", "tokens"):
        if not is_number(row.get(key, 0)):
            return f"has a `{key}` that is not a number"
    has_texts = all(isinstance(row.get(key), str) for key in ("sample", "sample_prompt"))
    if "sample" in row and not has_texts:
        return "needs text in both `sample` and `sample_prompt`"
    return None
