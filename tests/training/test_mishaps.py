"""Runs in awkward places, on full disks and with damaged or edited files."""

import errno
import io
import json
import shutil
import sys
import threading
import time
import types
from pathlib import Path

import jax
import orbax.checkpoint as ocp
import pytest

from jaxlm import generate, report
from jaxlm import train as train_command
from jaxlm.errors import TrainingError
from jaxlm.store import orbax_io
from jaxlm.store.workdir import Workdir
from jaxlm.training.compilation import clock
from tests.helpers import assert_same_run, plan, sentences, train, train_flags, write_jsonl

AWKWARD = ["Thesis [2026]", "a\\b"]


@pytest.mark.parametrize("name", [*AWKWARD, "what? *#%41"])
def test_a_workdir_of_any_name_resumes(name, trained, text_file, tmp_path, capsys):
    train("tiny", tmp_path / name / "run", text_file, stop_after=3)
    train("tiny", tmp_path / name / "run", text_file)
    assert "Resuming from step 3" in capsys.readouterr().err
    assert_same_run(tmp_path / name / "run", trained)
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize("name", AWKWARD)
def test_checkpoints_that_orbax_wrote_under_such_a_name_are_restored(name, trained, text_file, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:  # as the release saved them
        patch.setattr(orbax_io, "_is_plain", lambda path: True)
        patch.setattr(orbax_io, "is_primary", lambda: False)  # which would open what was written
        train("tiny", tmp_path / name, text_file, stop_after=3)
    assert not (tmp_path / name / "checkpoints/3/state/manifest.ocdbt").exists()
    train("tiny", tmp_path / name, text_file)
    assert_same_run(tmp_path / name, trained)


def test_a_checkpoint_that_cannot_be_opened_is_not_sealed(text_file, tmp_path, monkeypatch):
    monkeypatch.setattr(orbax_io, "_is_plain", lambda path: True)
    with pytest.raises(TrainingError, match="Saving step 0"):
        train("tiny", tmp_path / "[a]", text_file, stop_after=0)
    assert not (tmp_path / "[a]/checkpoints/0").exists()


def test_a_full_disk_is_one_message(text_file, tmp_path, monkeypatch, capsys):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Workdir, "log", fail)
    assert train_command.main(train_flags("tiny", tmp_path, text_file)) == 1
    err = capsys.readouterr().err
    assert "No space left on device. Make room" in err.splitlines()[-1] and "Traceback" not in err


def test_a_damaged_tokenizer_is_made_again(trained, text_file, tmp_path):
    train("tiny", tmp_path, text_file, stop_after=3)
    (tmp_path / "tokenizer/tokenizer.json").write_text("{")
    train("tiny", tmp_path, text_file)
    assert_same_run(tmp_path, trained)
    assert Workdir(tmp_path).has_tokenizer


def test_a_metrics_line_without_a_step_is_named(trained, text_file, tmp_path, capsys):
    workdir = shutil.copytree(trained, tmp_path / "run")
    with (workdir / "metrics.jsonl").open("a") as file:
        file.write('{"note": "mine"}\n')
    assert report.main([str(workdir), f"--output={tmp_path / 'a.html'}"]) == 2
    assert train_command.main(train_flags("tiny", workdir, text_file)) == 2
    assert capsys.readouterr().err.count("line 8, has no `step`") == 2


def test_escape_codes_reach_a_pipe_but_no_terminal(trained, monkeypatch):
    monkeypatch.setattr("jaxlm.decoding.generate.Generator.text", lambda *_, **__: "a\x1b[2J\x9b\n")
    for is_terminal, expected in [(True, "a\\x1b[2J\\x9b\n\n"), (False, "a\x1b[2J\x9b\n\n")]:
        monkeypatch.setattr(sys, "stdout", out := io.StringIO())
        out.isatty = lambda answer=is_terminal: answer
        assert generate.main([f"--model={trained}", "--prompt=a"]) == 0
        assert out.getvalue().rstrip("\n") == expected.rstrip("\n")


def test_the_clock_leaves_compilation_out():
    def slow_to_trace(x):
        time.sleep(0.5)
        return x

    with clock.without_compilation() as now:
        began, really_began = now(), time.monotonic()
        jax.jit(slow_to_trace).lower(1.0)
        assert (time.monotonic() - really_began) - (now() - began) > 0.49


def test_a_run_keeps_the_validation_that_it_began_with(tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", sentences(60))
    train("mingru", tmp_path / "run", data, stop_after=2, train__eval_carry_state=False)
    saved = json.loads((path := Path(tmp_path, "run/config.json")).read_text())
    del saved["train"]["eval_carry_state"]  # as the first release wrote it
    path.write_text(json.dumps(saved))
    assert plan("mingru", data).card.usage.carry_state
    assert not train("mingru", tmp_path / "run", data).plan.card.usage.carry_state


def test_a_save_that_takes_hours_finishes(trained, text_file, tmp_path, monkeypatch):
    def slow_clock():  # for Orbax's threads, 21 minutes pass between one look and the next
        delays.seconds = getattr(delays, "seconds", 0) + 21 * 60
        return time.time() + delays.seconds

    delays = threading.local()
    module = types.SimpleNamespace(**vars(time) | {"time": slow_clock})
    monkeypatch.setattr(sys.modules[ocp.future.Future.__module__], "time", module)
    train("tiny", tmp_path, text_file)
    assert_same_run(tmp_path, trained)


def test_keys_that_do_nothing_are_named_in_the_plan(text_file, tmp_path, capsys):
    flags = train_flags("tiny", tmp_path / "run", text_file, optim__muon_momentum=0.5, data__target_len=9)
    assert train_command.main([*flags, "--dry_run"]) == 0
    said = "".join(capsys.readouterr())
    assert "Not used, by adamw: optim.muon_momentum=0.5" in said and "data.target_len=9" in said
