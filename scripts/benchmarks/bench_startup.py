"""Times `--help`, and each offline quick recipe from the start of its process to the end of its first step.

Cold means empty caches: no parsed corpus, tokens or compiled programs. Warm is a new run after that one.
`--against` times another checkout of jaxlm in turn with this one. Without it, the peer is a target.
"""

import subprocess
import tempfile
import time
from pathlib import Path

import benchmarking
from benchmarking import Comparison, check, logged, train_flags

TARGETS = {"cold": 20.0, "warm": 10.0}  # seconds
HERE = Path(__file__).resolve().parents[2]


def first_step(checkout: Path, recipe: str, workdir: Path) -> float:
    began, flags = time.perf_counter(), train_flags(f"{recipe}:quick", workdir, {"train.log_every": 1})
    caches = benchmarking.own_caches(workdir.parent)
    process = benchmarking.start_python(flags, caches, cwd=checkout, stderr=subprocess.DEVNULL)
    try:
        while not logged(workdir, "train/loss"):
            check(process.poll() is None, f"{recipe} ended before its first step")
            time.sleep(0.05)
        return time.perf_counter() - began
    finally:
        process.kill()
        process.wait()


def cold_then_warm(checkout: Path, recipe: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        return {state: first_step(checkout, recipe, Path(folder) / state) for state in TARGETS}


def main() -> None:
    flags = benchmarking.parser(__doc__, rounds=3)
    flags.add_argument("--recipes", nargs="+", default=["mingru", "tiny", "pegasus", "recursive"])
    flags.add_argument("--against", type=Path, metavar="CHECKOUT")
    args = flags.parse_args()
    results = benchmarking.Results(args)
    seconds = [benchmarking.run_python(["-m", "jaxlm.train", "--help"]).seconds for _ in range(args.rounds)]
    results.add(Comparison("--help", "target", seconds, [1.0] * args.rounds))
    for recipe in args.recipes:
        ours, theirs = [], []
        for _ in range(args.rounds):
            ours.append(cold_then_warm(HERE, recipe))
            theirs.append(cold_then_warm(args.against, recipe) if args.against else TARGETS)
        for state in TARGETS:
            times = [x[state] for x in ours], [x[state] for x in theirs]
            results.add(Comparison(f"{recipe}, first step, {state}", str(args.against or "target"), *times))


if __name__ == "__main__":
    main()
