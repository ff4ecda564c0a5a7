"""What the benchmarks share: taking turns, worker processes, and the table, JSON and plot of results."""

import argparse
import contextlib
import dataclasses
import importlib.metadata
import importlib.util
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))  # so that a bare checkout will do


@dataclasses.dataclass
class Comparison:
    """Measurements in pairs, one pair from each round. Less is better."""

    work: str
    peer: str
    ours: list[float]
    theirs: list[float]
    unit: str = "s"
    note: str = ""

    @property
    def ratios(self) -> list[float]:
        return [theirs / ours for ours, theirs in zip(self.ours, self.theirs, strict=True)]

    def line(self) -> str:
        ours, theirs, ratio = map(statistics.median, (self.ours, self.theirs, self.ratios))
        spread = f" ({min(self.ratios):.2f} to {max(self.ratios):.2f})" if self.ratios[1:] else ""
        cells = self.work, self.peer, f"{ours:.4g} {self.unit}", f"{theirs:.4g} {self.unit}", f"{ratio:.2f}{spread}"
        return f"| {' | '.join(cells)} | {self.note} |"


class Results:
    """Prints each comparison as it comes, and keeps the files that the flags ask for up to date."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args, self._all, self._machine = args, list[Comparison](), machine()
        print(
            f"{self._machine}\n\n| work | peer | ours | theirs | theirs / ours (range) | |\n{'|---' * 6}|", flush=True
        )

    def add(self, comparison: Comparison) -> None:
        self._all.append(comparison)
        print(comparison.line(), flush=True)
        if self._args.json:
            rows = [dataclasses.asdict(x) | {"ratios": x.ratios} for x in self._all]
            self._args.json.write_text(json.dumps({"machine": self._machine, "results": rows}, indent=2) + "\n")
        if self._args.plot:
            self._plot()

    def _plot(self) -> None:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(10, 1.2 + 0.3 * len(self._all)), layout="constrained")
        axes, middles = figure.add_subplot(), [statistics.median(x.ratios) for x in self._all]
        spreads = [(middle - min(x.ratios), max(x.ratios) - middle) for x, middle in zip(self._all, middles)]
        axes.barh([f"{x.work}, against {x.peer}" for x in self._all], middles, xerr=list(zip(*spreads)))
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_xlabel("theirs / ours")
        axes.invert_yaxis()
        figure.savefig(self._args.plot)


def parser(description: str | None, rounds: int) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    flags.add_argument("--rounds", type=int, default=rounds, help=f"Turns that each side takes [{rounds}]")
    flags.add_argument("--json", type=Path, metavar="FILE", help="Also write every measurement.")
    flags.add_argument("--plot", type=plot_file, metavar="FILE", help="Also draw the ratios, as PNG or SVG.")
    return flags


def plot_file(text: str) -> Path:
    """Refuses before anything is timed."""
    if importlib.util.find_spec("matplotlib") is None:
        raise argparse.ArgumentTypeError("it needs matplotlib, which the `test` extra has")
    return Path(text)


def machine() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    versions = []
    for name in ("jax", "torch", "transformers"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # the peers are optional
            versions.append(f"{name} {importlib.metadata.version(name)}")
    return f"{found[1] if found else platform.processor()}, {os.cpu_count()} cores; {', '.join(versions)}"


def in_turn(sides: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """Each side's seconds in each round. Taking turns spreads a noisy machine's bad moments over all sides."""
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(rounds):
        for name, work in sides.items():
            time.sleep(0.05)  # the last side's threads spin for a while after their work
            began = time.perf_counter()
            work()
            seconds[name].append(time.perf_counter() - began)
    return seconds


def check(same: bool, what: str) -> None:
    if not same:
        sys.exit(f"FAILED: {what}")


@dataclasses.dataclass
class Finished:
    output: str
    seconds: float
    peak_gb: float


def run_python(arguments: Sequence[object], **env: object) -> Finished:
    """A whole process, from its start to its exit."""
    with tempfile.TemporaryFile("w+") as output:
        began = time.perf_counter()
        process = start_python(arguments, env, stdout=output, stderr=output)
        peak, seconds = wait(process), time.perf_counter() - began
        output.seek(0)
        text = output.read()
    check(process.returncode == 0, f"{' '.join(map(str, arguments))}\n{text}")
    return Finished(text, seconds, peak)


def start_python(
    arguments: Sequence[object], env: Mapping[str, object], python: str = sys.executable, **options: Any
) -> subprocess.Popen:
    command, variables = [python, *map(str, arguments)], os.environ | {x: str(env[x]) for x in env}
    return subprocess.Popen(command, env=variables, text=True, **options)


def wait(process: subprocess.Popen) -> float:
    """Returns the process's peak resident memory in GB."""
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def train_flags(config: str, workdir: Path, settings: Mapping[str, object]) -> list[str]:
    overrides = (f"--config.{key}={value}" for key, value in settings.items())
    return ["-m", "jaxlm.train", f"--config={config}", f"--workdir={workdir}", *overrides]


def script_in(checkout: Path, ours: str) -> str:
    """Another checkout's version of one of these scripts."""
    found = list((checkout / "scripts").rglob(Path(ours).name))
    check(bool(found), f"{checkout} has no {Path(ours).name}")
    return str(found[0])


def own_caches(folder: Path) -> dict[str, object]:
    """Variables that keep a process from the user's caches."""
    compiled = {"JAX_COMPILATION_CACHE_DIR": folder / "compiled", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0.1}
    return {"JAXLM_CACHE": folder / "cache", **compiled}


def logged(workdir: Path, key: str) -> list:
    """The run may still be going, or starting."""
    path = workdir / "metrics.jsonl"
    rows = map(json.loads, path.read_text().split("\n")[:-1] if path.exists() else [])
    return [row[key] for row in rows if key in row]
