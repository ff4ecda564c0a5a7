"""Times `--help`, and each offline quick recipe from the start of its process to the end of its first step.

Cold means empty caches: no parsed corpus, tokens or compiled programs. Warm is a new run after that one.
"""

import subprocess
import tempfile
import time
from pathlib import Path

import benchmarking
from benchmarking import Comparison, check, logged, train_flags

TARGETS = {"cold": 20.0, "warm": 10.0}  # seconds


def first_step(recipe: str, workdir: Path) -> float:
    began, flags = time.perf_counter(), train_flags(f"{recipe}:quick", workdir, {"train.log_every": 1})
    process = benchmarking.start_python(flags, benchmarking.own_caches(workdir.parent), stderr=subprocess.DEVNULL)
    try:
        while not logged(workdir, "train/loss"):
            check(process.poll() is None, f"{recipe} ended before its first step")
            time.sleep(0.05)
        return time.perf_counter() - began
    finally:
        process.kill()
        process.wait()


def main() -> None:
    flags = benchmarking.parser(__doc__, rounds=3)
    flags.add_argument("--recipes", nargs="+", default=["mingru", "tiny", "pegasus", "recursive"])
    args = flags.parse_args()
    results = benchmarking.Results(args)
    seconds = [benchmarking.run_python(["-m", "jaxlm.train", "--help"]).seconds for _ in range(args.rounds)]
    results.add(Comparison("--help", "target", seconds, [1.0] * args.rounds))
    for recipe in args.recipes:
        found: dict[str, list[float]] = {state: [] for state in TARGETS}
        for _ in range(args.rounds):
            with tempfile.TemporaryDirectory() as folder:
                for state in TARGETS:
                    found[state].append(first_step(recipe, Path(folder) / state))
        for state, target in TARGETS.items():
            results.add(Comparison(f"{recipe}, first step, {state}", "target", found[state], [target] * args.rounds))


if __name__ == "__main__":
    main()
