"""How preparing, memory and resuming grow with the corpus, and whether memory creeps in a long run. Linux only.

The corpora are documents of words drawn from a given text. Private memory leaves out mapped files, such as the token
cache, which the system can drop at any time.
"""

import json
import random
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import benchmarking
from benchmarking import Comparison, check, logged, train_flags

SMALL = {"model.d_model": 32, "model.d_ff": 64, "train.batch_size": 8, "train.sample_every": 0, "train.steps": 5000}


def write_corpus(path: Path, words: list[str], megabytes: int) -> None:
    rng = random.Random(0)
    with path.open("w") as file:
        while file.tell() < megabytes * 1e6:
            file.write(json.dumps({"text": " ".join(rng.choices(words, k=rng.randint(50, 400)))}) + "\n")


def watch(corpus: Path, workdir: Path, *more: str) -> Iterator[float]:
    """Runs the train command, and yields its private memory in MB as it goes."""
    flags = [*train_flags("mingru:quick", workdir, SMALL | {"data.train": corpus}), *more]
    silent: dict = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = benchmarking.start_python(flags, benchmarking.own_caches(workdir.parent), **silent)
    while process.poll() is None:
        if found := re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
            yield int(found[1]) * 1024 / 1e6
        time.sleep(0.1)
    check(process.returncode == 0, " ".join(flags))


def measure(corpus: Path, workdir: Path) -> dict[tuple[str, str], float]:
    found = {}
    for work, flag in [("preparing", "--dry_run"), ("starting", "--stop_after=200"), ("resuming", "--stop_after=201")]:
        began = time.perf_counter()
        found[f"private memory, {work}", "MB"] = max(watch(corpus, workdir, flag))
        found[f"time, {work}", "s"] = time.perf_counter() - began
    return {key: value for key, value in found.items() if "starting" not in key[0]}  # the first run also compiles


def main() -> None:
    flags = benchmarking.parser(__doc__, rounds=1)
    flags.add_argument("text", type=Path)
    flags.add_argument("--megabytes", type=int, default=20, help="The smaller corpus. The other is ten times it [20]")
    args = flags.parse_args()
    words, sizes = args.text.read_text(encoding="utf-8").split(), (args.megabytes, 10 * args.megabytes)
    results, found = benchmarking.Results(args), {size: list[dict[tuple[str, str], float]]() for size in sizes}
    early, late = [], []
    for _ in range(args.rounds):
        with tempfile.TemporaryDirectory() as name:
            for size in sizes:
                write_corpus(corpus := Path(name) / f"{size}.jsonl", words, size)
                found[size].append(measure(corpus, Path(name) / f"run-{size}"))
            workdir = Path(name) / f"run-{size}"
            trace = [(logged(workdir, "step")[-1], memory) for memory in watch(corpus, workdir)]
            early.append(max(memory for step, memory in trace if 500 <= step < 1500))
            late.append(max(memory for step, memory in trace if 3900 <= step < 4900))
    for work, unit in found[sizes[0]][0]:
        small, large = ([x[work, unit] for x in found[size]] for size in sizes)
        results.add(Comparison(f"{work}, {sizes[0]} MB", f"the same, {sizes[1]} MB", small, large, unit))
    results.add(Comparison("private memory, steps 500 to 1,500", "steps 3,900 to 4,900", early, late, "MB"))


if __name__ == "__main__":
    main()
