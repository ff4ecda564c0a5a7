"""One HTML file about one run or several. It loads nothing, and runs only Plotly and html.js."""

import base64
import functools
import hashlib
import importlib.resources
import itertools
import json
import math
import re
import string
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

from jaxlm.reports import charts, compare
from jaxlm.reports.compare import Cell, Group, Run
from jaxlm.util.arithmetic import ceil_div
from jaxlm.util.console import log, printable
from jaxlm.util.files import digest, finite, write_text
from jaxlm.util.full_disk import lack_of_room

MOST_SAMPLES = 40
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff;
       max-width: 84em; margin: 2em auto; padding: 0 1em }
figure { margin: 1em 0 } figcaption { font-weight: bold } .chart { height: 32em }
.controls { position: sticky; top: 0; z-index: 2000; background: #fff; padding: .5em 0 }
.controls label { margin-right: 1.5em } .note { color: #555 }
.warning { background: #fff3d6; border-left: 4px solid #e69f00; padding: .7em }
table { border-collapse: collapse; display: block; overflow-x: auto;
        font-variant-numeric: tabular-nums }
th, td { text-align: left; vertical-align: top; padding: .2em 1.2em .2em 0;
         border-bottom: 1px solid #e4e4e4 }
td[data-value] { white-space: nowrap }
th button { all: unset; cursor: pointer } th button:focus-visible { outline: auto }
th[aria-sort=ascending] button::after { content: " ▲" }
th[aria-sort=descending] button::after { content: " ▼" }
pre { white-space: pre-wrap; overflow-wrap: anywhere; background: #f6f6f6;
      padding: .7em; margin: .2em 0 1em }
mark { background: #d9e8f5 } summary { cursor: pointer; margin: 1em 0 }
"""


def write_report(workdirs: Sequence[Path | str], output: Path, warnings: Sequence[str] = ()) -> list[Run]:
    """Returns the runs that it read. `warnings` stand at the top."""
    runs = _read_runs(workdirs)
    if warning := compare.scoring_warning(runs):
        log.warning(warning)
        warnings = [*warnings, warning]
    groups = compare.grouped(runs)
    title = escape(runs[0].name if len(runs) == 1 else f"{len(runs)} runs")
    scripts, hashes = _scripts()
    policy = "default-src 'none'; style-src 'unsafe-inline'; img-src data: blob:"
    page = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width">',
        f'<meta http-equiv="Content-Security-Policy" content="{policy}; script-src {hashes}">',
        f"<title>{title} - jaxlm</title><style>{_STYLE}</style><h1>{title}</h1>",
        *(f'<p class="warning">{escape(_public(x))}</p>' for x in warnings),
        _results(runs, groups),
        _curves(charts.of_run(runs[0]) if len(runs) == 1 else charts.of_groups(groups)),
        *(_samples(run, alone=len(runs) == 1) for run in runs),
        _configs(runs),
    ]
    # A file's name may not be valid Unicode.
    text = printable("\n".join(page)).encode(errors="replace").decode()
    write_text(output, text + scripts)
    return runs


def write_run_report(workdir: Path) -> None:
    """Writes a run's own report.html, when the run ends, stops or fails."""
    try:
        write_report([workdir], workdir / "report.html")
    except OSError as error:  # on a full disk, it must not hide why the run ended
        log.warning(f"report.html was not written: {lack_of_room(error) or error}")


def _read_runs(workdirs: Sequence[Path | str]) -> list[Run]:
    """Each is named by as little of its path's end as tells them apart."""
    paths = {Path(path).resolve(): path for path in workdirs}
    depth = next(n for n in itertools.count(1) if len({x.parts[-n:] for x in paths}) == len(paths))
    names = ("/".join(path.parts[1:][-depth:]) for path in paths)
    return [Run(path, _public(name)) for path, name in zip(paths.values(), names)]


def _public(text: str) -> str:
    """A sweep's runs may be named after absolute paths, as in train=_home_me_a.txt."""
    return re.sub(r"=_[^,; ]*", lambda found: f"={digest(found[0]):.6}", text)


@functools.cache
def _scripts() -> tuple[str, str]:
    """Their elements, and the hashes by which the page's policy allows them and no other."""
    plotly = importlib.resources.files("plotly") / "package_data/plotly.min.js"
    elements, hashes = [], []
    for file in (plotly, Path(__file__).with_suffix(".js")):
        source = file.read_text(encoding="utf-8")
        digest = base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
        elements.append(f"\n<script>{source}</script>")
        hashes.append(f"'sha256-{digest}'")
    return "".join(elements), " ".join(hashes)


def _results(runs: Sequence[Run], groups: Sequence[Group]) -> str:
    note = "Validation figures are those of each run's lowest loss. Click a heading to sort."
    if len(groups) == len(runs):
        return f'{_each_run(groups)}<p class="note">{note}</p>'
    note += " ± is the standard deviation over seeds, and so are the bands below."
    each = f"<details><summary>Each run</summary>{_each_run(groups)}</details>"
    return f'{_table(compare.table(groups))}<p class="note">{note}</p>{each}'


def _each_run(groups: Sequence[Group]) -> str:
    singles = [Group([run], group.keys) for group in groups for run in group.runs]
    header, *rows = compare.table(singles)
    scorings = list(dict.fromkeys(json.dumps(single.runs[0].scoring) for single in singles))
    seeds = len(groups[0].keys)  # the column that counts them gives way to these two
    header[seeds : seeds + 1] = Cell("run"), Cell("seed")
    header += [Cell("planned steps"), Cell("seconds")]
    if len(scorings) > 1:
        header.append(Cell("scored on"))
    for row, single in zip(rows, singles):
        run = single.runs[0]
        row[seeds : seeds + 1] = Cell(run.name), compare.shown(run.seed)
        row += [Cell(f"{x:,.0f}", x) for x in (run.record.total_steps, run.latest("time"))]
        if len(scorings) > 1:
            row.append(Cell(string.ascii_uppercase[scorings.index(json.dumps(run.scoring)) % 26]))
    return _table([header, *rows])


def _curves(drawn: Iterable[charts.Chart]) -> str:
    axes = "".join(f'<option value="{x}">{label}</option>' for x, label in charts.AXES.items())
    parts = [
        f'<h2>Curves</h2><div class="controls"><label>Across: <select id="axis">{axes}</select>',
        '</label><label><input type="checkbox" id="logarithmic"> logarithmic</label>',
        '<span class="note">Drag to zoom, and double-click to go back. ',
        "Click a name to hide its line.</span></div>",
    ]
    for title, traces in drawn:
        if traces:
            data = escape(json.dumps(finite(traces), separators=(",", ":")))
            parts.append(f"<figure><figcaption>{escape(title)}</figcaption>")
            parts.append(f'<div class="chart" data-traces="{data}"></div></figure>')
    return f"<section>{''.join(parts)}</section>"


def _samples(run: Run, alone: bool) -> str:
    rows = [row for row in run.rows if "sample" in row]
    if not rows:
        return ""
    stride = ceil_div(len(rows), MOST_SAMPLES if alone else 1)
    parts = ["<h2>Samples</h2>" if alone else f"<h2>Sample from {escape(run.name)}</h2>"]
    for row in reversed(rows[::-stride]):  # counted from the end, so that the last is shown
        prompt, sample = escape(row["sample_prompt"]), escape(row["sample"])
        parts.append(f"Step {row['step']:,}<pre><mark>{prompt}</mark>{sample}</pre>")
    return "".join(parts)


def _configs(runs: Sequence[Run]) -> str:
    settings = [run.settings for run in runs]
    header = [Cell("key"), *(Cell(run.name) for run in runs)]
    keys = dict.fromkeys(key for values in settings for key in values)
    rows = [[Cell(key), *(compare.shown(x.get(key, "")) for x in settings)] for key in keys]
    differing = [row for row in rows if len(set(row[1:])) > 1]
    differences = _table([header, *differing]) if differing else ""
    every = f"<details><summary>Every key</summary>{_table([header, *rows])}</details>"
    return f"<h2>Config</h2>{differences}{every}"


def _table(rows: Sequence[Sequence[Cell]]) -> str:
    """The first row is the header."""

    def cell(text: str, value: float | None) -> str:
        if value is None or not math.isfinite(value):
            return f"<td>{escape(text)}</td>"
        return f'<td data-value="{float(value)}">{escape(text)}</td>'

    header = "".join(f"<th><button>{escape(title.text)}</button></th>" for title in rows[0])
    body = "".join(f"<tr>{''.join(cell(*x) for x in row)}</tr>" for row in rows[1:])
    return f"<table><thead><tr>{header}</tr></thead><tbody>{body}</tbody></table>"
