import json
import subprocess
import sys

import check_accelerator
import pytest


def results_in(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.slow
@pytest.mark.usefixtures("unoptimised_subprocesses")
@pytest.mark.parametrize("checks", ["scan attention gru resume", "step:mingru step:gpt2-1024 step:pegasus"])
def test_it_runs_small_on_a_cpu(checks, tmp_path):
    flags = [f"--output={tmp_path / 'out.jsonl'}", "--checks", *checks.split()]
    done = subprocess.run([sys.executable, check_accelerator.__file__, *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert {(x["check"], x["status"]) for x in results_in(tmp_path / "out.jsonl")} == {
        (x, "ok") for x in checks.split()
    }


@pytest.mark.slow
def test_a_crash_or_a_hang_does_not_stop_the_rest(tmp_path, monkeypatch):
    worker = "import sys, time\ntime.sleep(60) if 'hang' in sys.argv[1] else sys.exit('No device.')"
    (tmp_path / "worker.py").write_text(worker)
    monkeypatch.setattr(check_accelerator, "__file__", str(tmp_path / "worker.py"))
    monkeypatch.setattr(check_accelerator, "CHECKS", {"hang": 5, "crash": 60, "late": 0})
    monkeypatch.setattr(sys, "argv", ["check", f"--output={tmp_path / 'out.jsonl'}"])
    assert check_accelerator.main() == 1
    hang, crash, late = results_in(tmp_path / "out.jsonl")
    assert (hang["note"], crash["log"], late["status"]) == ("It took over 5 s.", "No device.\n", "skipped")
