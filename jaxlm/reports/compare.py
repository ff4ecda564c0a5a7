"""Groups runs over their seeds, and names each group by the keys that tell it from the others."""

import json
import math
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxlm.errors import UserError
from jaxlm.store.copies import local_workdir
from jaxlm.store.metrics import is_number, read_metrics
from jaxlm.store.workdir import Workdir
from jaxlm.util.files import digest
from jaxlm.util.schema import by_dotted_key

MOST_LEADING_KEYS = 5  # beyond this many, a key is shown only if it tells more groups apart
# Sections and keys of config.json that say nothing of what was trained.
_INCIDENTAL = ("seed", "versions.", "kernels.", "recipe.", "base.", "tracking.")
_SCALING = ("beta", "temperature", "label_weight", "settings")  # of an objective's loss
_TEXTS = ("data.prefix", "tokenizer.special_tokens")  # these may begin with / and be no path


class Run:
    def __init__(self, path: Path | str, name: str) -> None:
        folder = local_workdir(path)
        record = Workdir(folder).record()
        if record is None:
            raise UserError(f"{path} is not a workdir: it has no config.json.")
        self.record, self.rows = record, read_metrics(folder)
        self.seed: int = record.config["seed"]
        # A model that reads ahead has an unfairly low loss.
        self.mark = " (non-causal)" if any("non_causal" in row for row in self.rows) else ""
        self.name = name + self.mark

    def values(self, key: str) -> list[float]:
        return [row[key] for row in self.rows if is_number(row.get(key))]

    def latest(self, key: str) -> float:
        return next((row[key] for row in reversed(self.rows) if key in row), 0)

    def at_best(self, key: str) -> float | None:
        """A metric at the step with the lowest validation loss."""
        evaluated = [row for row in self.rows if is_number(row.get("eval/loss"))]
        value = min(evaluated, key=lambda row: row["eval/loss"], default={}).get(key)
        return value if is_number(value) else None

    def typical(self, key: str) -> float | None:
        return statistics.median(values) if (values := self.values(key)) else None

    @property
    def settings(self) -> dict[str, Any]:
        """config.json by dotted key, less what was worked out from it."""
        stored = self.record.to_json()
        del stored["resolved"], stored["run_id"], stored["format_version"]
        values = by_dotted_key(stored)
        if optimizer := self.record.optimizer:
            values["optim.name"] = f"the user's own ({optimizer['update']!s:.6})"
        for name, plugin in self.record.model.usage.plugins.items():
            values[f"plugin.{name}"] = f"{plugin['file']} ({plugin['sha256']!s:.6})"
        return {key: x if key in _TEXTS else _without_folders(x) for key, x in values.items()}

    @property
    def scoring(self) -> dict[str, Any]:
        """All that must agree for two validation losses to be comparable."""
        config = self.record.config
        subset = None
        if config["train.eval_batches"]:
            subset = [config["train.eval_batches"], config["train.batch_size"]]
        context = [config["data.seq_len"], self.record.model.usage.carry_state]
        objective = [config["objective.name"]]
        if objective != ["next_token"]:
            objective += [config.get(f"objective.{key}") for key in _SCALING]
        if self.record.teacher and config["objective.teacher"]:
            objective.append(self.record.teacher.checksum)
        return {
            "validation data or tokenizers": self.record.fingerprints["validation"],
            "objectives": objective,
            "subsets of it (train.eval_batches and train.batch_size)": subset,
            "context (data.seq_len or train.eval_carry_state)": context,
        }


# The columns of results, the most telling first: by title, a format and a run's value.
MEASURES: dict[str, tuple[str, Callable[[Run], float | None]]] = {
    "validation loss": (".4f", lambda run: run.at_best("eval/loss")),
    "accuracy": (".1%", lambda run: run.at_best("eval/accuracy")),
    "preferences right": (".1%", lambda run: run.at_best("eval/preference_accuracy")),
    "mean depth": (".2f", lambda run: run.at_best("eval/mean_depth")),
    "tokens/s": (",.0f", lambda run: run.typical("tokens_per_second")),
    "bits per byte": (".3f", lambda run: run.at_best("eval/bits_per_byte")),
    "parameters": (",.0f", lambda run: run.record.parameters),
    "steps": (",.0f", lambda run: run.latest("step")),
}


class Cell(NamedTuple):
    text: str
    value: float | None = None  # to sort by


class Group(NamedTuple):
    """Runs that differ only in their seeds."""

    runs: list[Run]
    keys: dict[str, Cell]  # those that tell it from the others

    @property
    def label(self) -> str:
        if len(self.runs) == 1 or not self.keys:
            return ", ".join(run.name for run in self.runs[:3]) + (", ..." if self.runs[3:] else "")
        settings = (f"{key.rpartition('.')[2]}={cell.text}" for key, cell in self.keys.items())
        return ", ".join(settings) + self.runs[0].mark

    def result(self, title: str) -> Cell:
        """One of MEASURES: the mean, and the standard deviation if there is one."""
        form, measure = MEASURES[title]
        values = [value for run in self.runs if (value := measure(run)) is not None]
        if not values:
            return Cell("")
        mean, deviation = mean_and_deviation(values)
        spread = f" ± {deviation:{form}}" if len(set(values)) > 1 else ""
        mark = self.runs[0].mark if title == "validation loss" else ""
        return Cell(f"{mean:{form}}{spread}{mark}", mean)


def grouped(runs: Sequence[Run]) -> list[Group]:
    """A run whose seed its group already has is a repeat, not a sample, and starts another."""
    groups: dict[str, list[Run]] = {}
    for run in runs:
        identity = json.dumps(_essentials(run), sort_keys=True)
        while any(other.seed == run.seed for other in groups.get(identity, ())):
            identity += " again"
        groups.setdefault(identity, []).append(run)
    settings = [_essentials(members[0]) for members in groups.values()]
    keys = _leading_keys(settings)
    return [
        Group(members, {key: shown(values.get(key, "")) for key in keys})
        for members, values in zip(groups.values(), settings)
    ]


def table(groups: Sequence[Group]) -> list[list[Cell]]:
    """A header, and a row for each group. The keys that differ lead."""
    measures = [x for x in MEASURES if any(group.result(x).text for group in groups)]
    titles = [*groups[0].keys, "seeds", *measures]
    rows = [[*x.keys.values(), shown(len(x.runs)), *map(x.result, measures)] for x in groups]
    return [list(map(Cell, titles)), *rows]


def scoring_warning(runs: Sequence[Run]) -> str | None:
    """Says so if the validation losses cannot be compared."""
    scorings = [run.scoring for run in runs if run.values("eval/loss")]
    causes = [x for x in runs[0].scoring if any(other[x] != scorings[0][x] for other in scorings)]
    if not causes:
        return None
    return (
        f"These runs were scored on different {'; and on different '.join(causes)}. "
        "Their losses and accuracies cannot be compared. Bits per byte can be, if only the "
        "tokenizers differ. If only the seeds do, set data.split_seed."
    )


def mean_and_deviation(values: Sequence[float]) -> tuple[float, float]:
    """The deviation is the sample's, and 0 for one value."""
    mean = sum(values) / len(values)
    distance = math.hypot(*(value - mean for value in values))
    return mean, distance / math.sqrt(max(len(values) - 1, 1))


def shown(value: Any) -> Cell:
    if isinstance(value, list) and all(isinstance(item, str | int | float) for item in value):
        return Cell("+".join(map(str, value)))
    if isinstance(value, str):
        return Cell(value)
    return Cell(json.dumps(value, ensure_ascii=False), value if is_number(value) else None)


def _without_folders(value: Any) -> Any:
    """A report may be published. A digest still tells apart two files of one name."""
    if isinstance(value, list):
        return list(map(_without_folders, value))
    if isinstance(value, dict):
        return {key: _without_folders(item) for key, item in value.items()}
    if isinstance(value, str) and (value.startswith("~") or Path(value).is_absolute()):
        return f"{Path(value).name} ({digest(value):.6})"
    return value


def _essentials(run: Run) -> dict[str, Any]:
    return {key: value for key, value in run.settings.items() if not key.startswith(_INCIDENTAL)}


def _leading_keys(settings: Sequence[dict[str, Any]]) -> list[str]:
    def kinds(keys: Sequence[str]) -> int:
        return len({json.dumps([values.get(key) for key in keys]) for values in settings})

    every = dict.fromkeys(key for values in settings for key in values)
    differing = [key for key in every if kinds([key]) > 1]
    if len(differing) <= MOST_LEADING_KEYS:
        return differing
    telling: list[str] = []
    for key in differing:
        if kinds([*telling, key]) > kinds(telling):
            telling.append(key)
    return telling
