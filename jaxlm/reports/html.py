"""One HTML file about one run or several. It loads nothing, and runs no script but Plotly and its own."""

import base64
import functools
import hashlib
import importlib.resources
import json
import math
import os
import string
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

from jaxlm.reports import charts
from jaxlm.reports import compare as comparison
from jaxlm.reports.charts import AXES as AXES
from jaxlm.reports.charts import COLOURS as COLOURS
from jaxlm.reports.charts import MOST_POINTS as MOST_POINTS
from jaxlm.reports.compare import Cell, Group
from jaxlm.reports.compare import Run as Run
from jaxlm.util.arithmetic import ceil_div
from jaxlm.util.console import printable
from jaxlm.util.files import finite, write_text

MOST_SAMPLES = 40
Line = tuple[str, list[tuple[float, float]]]  # kept for released programs
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff; max-width: 84em; margin: 2em auto;
       padding: 0 1em }
figure { margin: 1em 0 } figcaption { font-weight: bold } .chart { height: 32em }
.controls { position: sticky; top: 0; z-index: 2000; background: #fff; padding: .5em 0 }
.controls label { margin-right: 1.5em } .note { color: #555 }
.warning { background: #fff3d6; border-left: 4px solid #e69f00; padding: .7em }
table { border-collapse: collapse; display: block; overflow-x: auto; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .2em 1.2em .2em 0; border-bottom: 1px solid #e4e4e4; vertical-align: top }
td[data-value] { white-space: nowrap }
th button { all: unset; cursor: pointer } th button:focus-visible { outline: auto }
th[aria-sort=ascending] button::after { content: " ▲" } th[aria-sort=descending] button::after { content: " ▼" }
pre { white-space: pre-wrap; overflow-wrap: anywhere; background: #f6f6f6; padding: .7em; margin: .2em 0 1em }
mark { background: #d9e8f5 } summary { cursor: pointer; margin: 1em 0 }
"""


def write_report(workdirs: Sequence[Path], output: Path, *, warnings: Sequence[str] = ()) -> list[Run]:
    """Returns the runs that it read. `warnings` stand at the top."""
    runs = read_runs(workdirs)
    groups = comparison.grouped(runs)
    title = escape(runs[0].name if len(runs) == 1 else f"{len(runs)} runs")
    scripts, hashes = _scripts()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; img-src data: blob:; script-src {hashes}"
    page = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
        f"<title>{title} - jaxlm</title><style>{_STYLE}</style><h1>{title}</h1>",
        *(f'<p class="warning">{escape(x)}</p>' for x in (*warnings, comparison.scoring_warning(runs)) if x),
        _results(runs, groups),
        _curves(charts.of_run(runs[0]) if len(runs) == 1 else charts.of_groups(groups)),
        *(_samples(run, alone=len(runs) == 1) for run in runs),
        _configs(runs),
    ]
    text = printable("\n".join(page)).encode(errors="replace").decode()  # a file's name may not be Unicode
    write_text(output, text + scripts)
    return runs


def read_runs(workdirs: Sequence[Path]) -> list[Run]:
    """Each is named by as much of its path as tells them apart."""
    paths = {path.resolve(): path for path in workdirs}
    shared = os.path.commonpath([path.parent for path in paths])
    return [Run.read(given, str(path.relative_to(shared))) for path, given in paths.items()]


@functools.cache
def _scripts() -> tuple[str, str]:
    """Their elements, and the hashes by which the page's policy allows them and no other."""
    files = importlib.resources.files("plotly") / "package_data/plotly.min.js", Path(__file__).with_suffix(".js")
    sources = [file.read_text(encoding="utf-8") for file in files]
    digests = (base64.b64encode(hashlib.sha256(source.encode()).digest()).decode() for source in sources)
    return "".join(f"\n<script>{source}</script>" for source in sources), " ".join(f"'sha256-{x}'" for x in digests)


def _results(runs: Sequence[Run], groups: Sequence[Group]) -> str:
    note = "Validation figures are those of each run's lowest loss."
    if len(groups) == len(runs):
        return f'{_each_run(groups)}<p class="note">{note} Click a heading to sort.</p>'
    note += " ± is the standard deviation over seeds, and so are the bands below. Click a heading to sort."
    each = f"<details><summary>Each run</summary>{_each_run(groups)}</details>"
    return f'{_table(comparison.table(groups))}<p class="note">{note}</p>{each}'


def _each_run(groups: Sequence[Group]) -> str:
    singles = [Group([run], group.keys) for group in groups for run in group.runs]
    header, *rows = comparison.table(singles)
    scorings = list(dict.fromkeys(json.dumps(single.runs[0].scoring) for single in singles))
    seeds = len(groups[0].keys)  # the column that counts them gives way to these two
    header[seeds : seeds + 1] = Cell("run"), Cell("seed")
    header += [Cell("planned steps"), Cell("seconds")]
    for row, (run,) in zip(rows, (single.runs for single in singles)):
        row[seeds : seeds + 1] = Cell(run.name), comparison.shown(run.config["seed"])
        row += [Cell(f"{x:,.0f}", x) for x in (run.config["resolved"]["total_steps"], run.latest("time"))]
        if len(scorings) > 1:
            row.append(Cell(string.ascii_uppercase[scorings.index(json.dumps(run.scoring)) % 26]))
    return _table([header + ([Cell("scored on")] if len(scorings) > 1 else []), *rows])


def _curves(drawn: Iterable[charts.Chart]) -> str:
    options = "".join(f'<option value="{axis}">{label}</option>' for axis, label in AXES.items())
    controls = (
        f'<div class="controls"><label>Across: <select id="axis">{options}</select></label>'
        '<label><input type="checkbox" id="logarithmic"> logarithmic</label>'
        '<span class="note">Drag to zoom, and double-click to go back. Click a name to hide its line.</span></div>'
    )
    figures = (
        f"<figure><figcaption>{escape(title)}</figcaption>"
        f'<div class="chart" data-traces="{escape(json.dumps(finite(traces), separators=(",", ":")))}"></div></figure>'
        for title, traces in drawn
        if traces
    )
    return f"<section><h2>Curves</h2>{controls}{''.join(figures)}</section>"


def _samples(run: Run, alone: bool) -> str:
    rows = [row for row in run.rows if "sample" in row]
    shown = rows[-1:]
    if alone and rows:
        stride = ceil_div(len(rows), MOST_SAMPLES)
        shown = rows[(len(rows) - 1) % stride :: stride]  # so that the last is among them
    parts = [
        f"Step {row['step']:,}<pre><mark>{escape(row['sample_prompt'])}</mark>{escape(row['sample'])}</pre>"
        for row in shown
    ]
    return f"<h2>{'Samples' if alone else f'Sample from {escape(run.name)}'}</h2>{''.join(parts)}" if parts else ""


def _configs(runs: Sequence[Run]) -> str:
    settings = [run.settings for run in runs]
    header = [Cell("key"), *(Cell(run.name) for run in runs)]
    keys = dict.fromkeys(key for values in settings for key in values if key != "run_id")
    rows = [[Cell(key), *(comparison.shown(values.get(key, "")) for values in settings)] for key in keys]
    differing = [row for row in rows if len(set(row[1:])) > 1]
    differences = _table([header, *differing]) if differing else ""
    return f"<h2>Config</h2>{differences}<details><summary>Every key</summary>{_table([header, *rows])}</details>"


def _table(rows: Sequence[Sequence[Cell]]) -> str:
    """The first row is the header."""

    def cell(text: str, value: float | None) -> str:
        order = f' data-value="{float(value)}"' if value is not None and math.isfinite(value) else ""
        return f"<td{order}>{escape(text)}</td>"

    header = "".join(f"<th><button>{escape(title.text)}</button></th>" for title in rows[0])
    body = "".join(f"<tr>{''.join(cell(*x) for x in row)}</tr>" for row in rows[1:])
    return f"<table><thead><tr>{header}</tr></thead><tbody>{body}</tbody></table>"
