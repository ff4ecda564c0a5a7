"""Compiles training steps with XLA's GPU compiler, and prints the manual's tables.

It needs the `gpu` extra but no GPU. Each case is one `jaxlm train --dry_run --target=... --json` in
a process of its own, since a kernel's compiler may end its process.

  targets  five small models for every target, under each interpreter of --python
  full     full-sized steps on H100s. The case `chat` downloads SmolLM2-135M.
"""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

sys.path.append(str(Path(__file__).with_name("benchmarks")))

from full_models import offline_settings

from jaxlm.models.mixers import SHIPPED
from jaxlm.training.compilation.gpus import GPUS


class Case(NamedTuple):
    recipe: str
    settings: dict[str, Any]
    gpus: int = 1
    vocabulary: int | None = None  # the recipe's own by default


def _small(recipe: str, **model: Any) -> Case:
    model = {"d_model": 128, "d_ff": 256, "n_layers": 1, "dropout": 0} | model
    settings = {f"model.{key}": value for key, value in model.items()}
    settings |= {"data.seq_len": 256, "train.batch_size": 4, "train.accumulation_steps": 1}
    return Case(recipe, settings, vocabulary=1000)


def _gpt2(rows: int, length: int, gpus: int = 1) -> Case:
    settings: dict[str, Any] = {"train.batch_size": rows, "data.seq_len": length}
    settings |= {"model.max_positions": length, "model.dropout": 0, "data.batching": "packed"}
    return Case("gpt2", settings | {"parallel.fsdp": gpus}, gpus)


MIXERS = [mixer.__name__ for mixer in SHIPPED]
SMALL = {
    "minGRU": _small("mingru", d_inner=256),
    "hybrid": _small("hybrid", mixers=",".join(MIXERS), n_layers=len(MIXERS), n_heads=2, window=64),
    "GPT-2": _small("gpt2", n_heads=2),
    "Llama with LoRA": _small("chat", pretrained=None, n_heads=2, n_kv_heads=1),
    "Pegasus": _small("pegasus", n_heads=2),
}
FULL = {
    "mingru-32x1024": Case("mingru", {"train.batch_size": 32}),
    "gpt2-16x1024": _gpt2(16, 1024),
    "delta": Case("hybrid", {"model.mixers": "delta"}),
    "chat": Case("chat", {"model.pretrained": "HuggingFaceTB/SmolLM2-135M-Instruct"}),
    "gpt2-2x8192": _gpt2(2, 8192),
    "gpt2-128x1024-fsdp": _gpt2(128, 1024, gpus=8),
    "mingru": Case("mingru", {}),
    "mingru-8": Case("mingru", {"train.batch_size": 32}, gpus=8),
    **{recipe: Case(recipe, {}) for recipe in ("tiny", "gpt2", "recursive", "pegasus")},
}


class Failed(Exception):
    pass


def forecast(case: Case, target: str = "h100", python: str = sys.executable) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        settings = offline_settings(case.recipe, folder, case.vocabulary) | case.settings
        if case.recipe == "chat":
            settings["data.train"] = _write_chats(folder / "chats.jsonl")
        if settings.get("model.pretrained"):
            del settings["tokenizer.name"]
        flags = [f"--config={case.recipe}:full", f"--target={target}:{case.gpus}"]
        flags += [f"--config.{key}={value}" for key, value in settings.items()]
        command = [python, "-m", "jaxlm.train", "--dry_run", "--json", *flags]
        done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise Failed(f"{case} for {target} ended with status {done.returncode}:\n{done.stderr}")
    return json.loads(done.stdout)


def _write_chats(path: Path) -> Path:
    with path.open("w") as file:
        for length in range(1, 301):
            turns = [{"role": role, "content": "a b " * length} for role in ("user", "assistant")]
            file.write(json.dumps({"messages": turns}) + "\n")
    return path


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*titles: str) -> None:
    print_row(*titles)
    print("|---" * len(titles) + "|")


def print_targets(args: argparse.Namespace) -> bool:
    """The kernels that each model gets. Returns whether every case compiled."""

    def cell(job: tuple[str, str, Case]) -> str:
        python, target, case = job
        try:
            return ", ".join(forecast(case, target, python)["kernels"].values())
        except Failed as failure:
            print(failure, file=sys.stderr)
            return "FAILED"

    machines = list(itertools.product(args.python, args.targets))
    jobs = [(*machine, case) for machine in machines for case in SMALL.values()]
    print_header("JAX", "target", *SMALL)
    all_compiled = True
    with ThreadPoolExecutor(args.jobs) as pool:
        cells = pool.map(cell, jobs)
        for python, target in machines:
            asking = [python, "-c", "from importlib.metadata import version; print(version('jax'))"]
            row = list(itertools.islice(cells, len(SMALL)))
            print_row(subprocess.check_output(asking, text=True).strip(), target, *row)
            all_compiled &= "FAILED" not in row
    return all_compiled


def print_full(args: argparse.Namespace) -> None:
    sizes = "scratch_bytes_per_device", "peak_bytes_per_device", "collective_bytes"
    print_header("case", "H100s", "utilisation", "scratch GB", "peak GB", "collectives GB", "kernels")
    with ThreadPoolExecutor(args.jobs) as pool:
        for name, found in zip(args.cases, pool.map(forecast, map(FULL.get, args.cases))):
            gigabytes = [f"{found[key] / 1e9:.2f}" for key in sizes]
            used = ", ".join(found["kernels"].values())
            print_row(name, found["devices"], f"{found['modelled_utilisation']:.1%}", *gigabytes, used)


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    flags.add_argument("table", choices=["targets", "full"])
    flags.add_argument("--python", nargs="+", default=[sys.executable], metavar="FILE")
    flags.add_argument("--targets", nargs="+", choices=GPUS, default=list(GPUS))
    flags.add_argument("--cases", nargs="+", choices=FULL, default=list(FULL))
    flags.add_argument("--jobs", type=int, default=2, help="Processes at once.")
    args = flags.parse_args()
    if args.table == "full":
        print_full(args)
    elif not print_targets(args):
        sys.exit(1)


if __name__ == "__main__":
    main()
