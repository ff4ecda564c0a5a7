"""Checks jaxlm on this machine's GPU or TPU, offline and in under 8 minutes. On a CPU it runs small.

It checks and times each kernel, kills and resumes a run, and times a step of five `:full` models. PyTorch, where it can
use the device, is timed beside. Each check has its own process, so one failure does not stop the rest.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

SECONDS_IN_ALL = 460
# Each check's seconds at most. The slowest to compile come last, so that they cannot take the others' time.
CHECKS = {"scan": 60, "attention": 90, "delta": 60, "gru": 40, "resume": 120}
CHECKS |= {f"step:{name}": 150 for name in ("mingru", "gpt2-1024", "tiny", "gpt2", "recursive", "pegasus")}


def run_check(name: str, seconds: float, small: bool, output: Path) -> None:
    """The check writes its own results. This writes only that it could not."""
    if seconds < 5:
        return report(output, name, "skipped", note="No time was left. Run it alone with --checks.")
    command = [sys.executable, __file__, f"--worker={name}", f"--output={output}"] + (["--small"] if small else [])
    # PyTorch needs some of the GPU's memory too.
    env = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "HF_HUB_OFFLINE": "1"}
    with tempfile.TemporaryFile("w+") as errors, tempfile.TemporaryDirectory() as cache:
        worker = subprocess.Popen(command, env=env | {"JAXLM_CACHE": cache}, stderr=errors, start_new_session=True)
        try:
            status = worker.wait(seconds)
        except subprocess.TimeoutExpired:
            return report(output, name, "failed", note=f"It took over {seconds:.0f} s.")
        finally:
            if worker.poll() is None:
                os.killpg(worker.pid, signal.SIGKILL)  # with the runs that it has started
                worker.wait()
        if status:
            errors.seek(0)
            report(output, name, "failed", note=f"Exit status {status}.", log=errors.read()[-3000:])


def report(output: Path, check: str, status: str, **facts: Any) -> None:
    with output.open("a", encoding="utf-8") as file:
        file.write(json.dumps({"check": check, "status": status, **facts}) + "\n")
    shown = (f"{key} {value:.3g}" if isinstance(value, float) else str(value) for key, value in facts.items())
    print(f"{status:<8}{check}: {', '.join(shown)}", flush=True)


def main() -> int:
    flags = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    flags.add_argument("--checks", nargs="+", choices=CHECKS, help="Only these, and with no limit on their time.")
    flags.add_argument("--output", type=Path, default=Path("accelerator-check.jsonl"), help="Results are added to it.")
    flags.add_argument("--small", action="store_true", help="Tiny shapes, as a CPU always gets.")
    flags.add_argument("--worker", help=argparse.SUPPRESS)
    args = flags.parse_args()
    if args.worker:
        sys.path.append(str(Path(__file__).with_name("benchmarks")))
        import accelerator_checks

        for status, facts in accelerator_checks.run(args.worker, args.small):
            report(args.output, args.worker, status, **facts)
        return 0

    args.output.touch()
    earlier = len(args.output.read_text().splitlines())
    deadline = time.monotonic() + SECONDS_IN_ALL
    for name in args.checks or CHECKS:
        seconds = 86_400 if args.checks else min(CHECKS[name], deadline - time.monotonic())
        run_check(name, seconds, args.small, args.output)
    statuses = [json.loads(line)["status"] for line in args.output.read_text().splitlines()[earlier:]]
    counts = ", ".join(f"{statuses.count(status)} {status}" for status in ("ok", "failed", "skipped"))
    print(f"{counts}. The results are in {args.output}.")
    return 1 if "failed" in statuses else 0


if __name__ == "__main__":
    sys.exit(main())
