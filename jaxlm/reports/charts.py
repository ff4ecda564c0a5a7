"""A report's charts, as Plotly traces. A point has a value on each of the page's axes."""

import math
from collections.abc import Iterator, Sequence
from html import escape
from typing import Any

from jaxlm.reports.compare import Group, Run, mean_and_deviation
from jaxlm.store.metrics import is_number
from jaxlm.util.arithmetic import ceil_div
from jaxlm.util.console import printable

# Safe for colour blindness.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
DASHES = ("solid", "dash", "dot", "dashdot")  # for each round of the colours
MOST_POINTS = 1000  # in one line; a longer one is thinned
AXES = {"step": "step", "tokens": "tokens trained on", "flops": "FLOPs", "time": "seconds"}
# Metrics that have a chart of their own, or that would only repeat one.
_NOT_THE_MODELS = {"loss", "train_loss", "accuracy", "bits_per_byte", "perplexity", "learning_rate", "tokens"}
_COMPARED = {
    "eval/loss": "Validation loss",
    "eval/accuracy": "Validation accuracy",
    "eval/bits_per_byte": "Validation bits per byte",
    "eval/mean_depth": "Mean depth",
    "train/loss": "Training loss",
    "train/accuracy": "Training accuracy",
    "train/learning_rate": "Learning rate",
    "tokens_per_second": "Tokens per second",
}
Point = dict[str, float]  # each of AXES, "y", and for a mean its "deviation"
Trace = dict[str, Any]
Chart = tuple[str, list[Trace]]  # with its title


def of_run(run: Run) -> Iterator[Chart]:
    def chart(title: str, lines: dict[str, str]) -> Chart:
        return _chart(title, [(label, _points(run, key)) for label, key in lines.items()])

    yield chart("Loss", {"training": "train/loss", "validation": "eval/loss", "without dropout": "eval/train_loss"})
    yield chart("Accuracy", {"training": "train/accuracy", "validation": "eval/accuracy"})
    yield chart("Bits per byte", {"training": "train/bits_per_byte", "validation": "eval/bits_per_byte"})
    yield chart("Learning rate", {"training": "train/learning_rate"})
    yield chart("Tokens per second", {"training": "tokens_per_second"})
    yield chart("Model FLOPs utilisation", {"training": "mfu"})

    # Whatever else was logged: split/name, or split/name/source.
    groups: dict[str, dict[str, str]] = {}
    for key in dict.fromkeys(key for row in run.rows for key in row if "/" in key):
        split, name, *source = key.split("/", 2)
        title = name.replace("_", " ").capitalize()
        label = "training" if split == "train" else "validation"
        if bins := [len(row[key]) for row in run.rows if isinstance(row.get(key), list)]:
            lines = [(str(i + 1), _points(run, key, i)) for i in range(min(bins))]
            yield _chart(f"{title} ({label})", lines)
        elif source:
            groups.setdefault(f"{title} by source ({label})", {})[source[0]] = key
        elif name not in _NOT_THE_MODELS and any(run.values(key)):
            groups.setdefault(title, {})[label] = key
    # Sorted, so that training and validation have the same colours in every chart.
    yield from (chart(title, dict(sorted(lines.items()))) for title, lines in groups.items())


def of_groups(groups: Sequence[Group]) -> Iterator[Chart]:
    for key, title in _COMPARED.items():
        yield title, [x for i, group in enumerate(groups) for x in _group(group, key, i)]


def _chart(title: str, lines: Sequence[tuple[str, list[Point]]]) -> Chart:
    return title, [_trace(label, line, i) for i, (label, line) in enumerate(lines) if line]


def _group(group: Group, key: str, number: int) -> Iterator[Trace]:
    """The seeds' mean, in a band of one standard deviation, over each seed's own faint line."""
    seeds = [points for run in group.runs if (points := _points(run, key))]
    if len(seeds) == 1:
        yield _trace(group.label, seeds[0], number)
    if len(seeds) <= 1:
        return
    behind = {"showlegend": False, "hoverinfo": "skip", "hovertemplate": None, "mode": "lines"}
    for points in seeds:
        yield _trace(group.label, points, number, width=0.7) | behind | {"opacity": 0.35}
    if means := _thinned(_means(seeds)):
        upper = [x | {"y": x["y"] + x["deviation"]} for x in means]
        lower = [x | {"y": x["y"] - x["deviation"]} for x in means]
        band = {"fill": "tonexty", "fillcolor": f"{COLOURS[number % len(COLOURS)]}26"}
        yield _trace(group.label, lower, number, width=0) | behind
        yield _trace(group.label, upper, number, width=0) | behind | band
        hover = {"hovertemplate": "%{y:.5~g} ± %{customdata:.2~g}"}
        deviations = {"customdata": [x["deviation"] for x in means]}
        yield _trace(group.label, means, number) | hover | deviations


def _trace(label: str, points: list[Point], number: int, width: float = 2) -> Trace:
    points = _thinned(points)
    turn, colour = divmod(number, len(COLOURS))
    return {
        "name": escape(printable(label), quote=False),  # Plotly reads some tags in a name
        "legendgroup": str(number),
        "xs": {axis: [point[axis] for point in points] for axis in AXES},
        "y": [point["y"] for point in points],
        "mode": "lines+markers" if len(points) < 30 else "lines",
        "line": {"color": COLOURS[colour], "dash": DASHES[turn % len(DASHES)], "width": width},
        "hovertemplate": "%{y:.5~g}",
    }


def _points(run: Run, key: str, index: int | None = None) -> list[Point]:
    """`index` picks from a metric that is a list."""
    points: list[Point] = []
    for row in run.rows:
        value: Any = row.get(key)
        if index is not None and isinstance(value, list):
            value = value[index]
        if is_number(value):
            points.append({axis: row.get(axis, math.nan) for axis in AXES} | {"y": value})
    return points


def _means(seeds: list[list[Point]]) -> list[Point]:
    """At the steps where every seed has a value."""
    by_step = [{point["step"]: point for point in points} for points in seeds]
    means = []
    for step in (step for step in by_step[0] if all(step in points for points in by_step)):
        mean = {axis: sum(points[step][axis] for points in by_step) / len(by_step) for axis in AXES}
        mean["y"], mean["deviation"] = mean_and_deviation([points[step]["y"] for points in by_step])
        means.append(mean)
    return means


def _thinned(points: list[Point]) -> list[Point]:
    """The first, the last, and the lowest and highest of each stretch, so that a spike shows."""
    if len(points) <= MOST_POINTS:
        return points
    size = ceil_div(len(points), MOST_POINTS // 2 - 1)
    kept = {0, len(points) - 1}
    for start in range(0, len(points), size):
        stretch = sorted(range(len(points))[start : start + size], key=lambda i: points[i]["y"])
        kept |= {stretch[0], stretch[-1]}
    return [points[i] for i in sorted(kept)]
