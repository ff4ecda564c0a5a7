"""Reads metrics.jsonl, which people also edit, and names a line that a report or a resumed run could not use."""

from pathlib import Path
from typing import Any

from jaxlm.errors import require
from jaxlm.store.workdir import read_metrics


def checked_metrics(workdir: Path) -> list[dict[str, Any]]:
    rows = read_metrics(workdir)
    for number, row in enumerate(rows, 1):
        fault = _fault(row)
        require(fault is None, f"{workdir / 'metrics.jsonl'}, line {number}, {fault}. Mend or delete that line.")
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
    if "sample" in row and not all(isinstance(row.get(key), str) for key in ("sample", "sample_prompt")):
        return "needs text in both `sample` and `sample_prompt`"
    return None
