import json
import re
import signal
import sys

import pytest

from jaxlm.errors import Diverged, Interrupted, UserError
from jaxlm.training import trackers
from jaxlm.training.options import TrackingConfig
from tests import stand_in_wandb
from tests.helpers import assert_same_run, curve, train


def test_tensorboard_shows_one_run_across_a_lost_checkpoint(text_file, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    changes = {"tracking__trackers": "tensorboard", "tracking__project": "p", "tracking__run_name": "r"}
    train("tiny", tmp_path, text_file, stop_after=4, **changes)
    (tmp_path / "checkpoints/4").rename(tmp_path / "checkpoints/4.partial")  # so step 4 is logged twice
    train("tiny", tmp_path, text_file, **changes)
    shown = events.EventAccumulator(str(tmp_path / "tensorboard/p/r")).Reload().Scalars("train/loss")
    assert [x.step for x in shown] == list(curve(tmp_path))
    assert [x.value for x in shown] == pytest.approx(list(curve(tmp_path).values()))


@pytest.fixture
def service(tmp_path, monkeypatch):
    with stand_in_wandb.serving(tmp_path / "home", monkeypatch) as server:
        yield server


def track(workdir, *steps):
    with trackers.Trackers() as tracked:
        tracked.open(TrackingConfig(trackers=("wandb",), project="p"), workdir, {"run_id": "r1"}, steps[0])
        for step in steps:
            tracked.log({"step": step, "train/loss": 1 / step})


def test_wandb_continues_the_same_run_and_is_told_how_it_ended(service, text_file, tmp_path, monkeypatch):
    service.log_in()
    workdir = tmp_path / "run"
    changes = {"tracking__trackers": "wandb", "tracking__project": "p", "tracking__run_name": "r"}
    train("tiny", workdir, text_file, stop_after=3, **changes)

    def diverge(*arguments):
        raise Diverged("The gradient is not finite.")

    with monkeypatch.context() as patch, pytest.raises(Diverged):
        patch.setattr("jaxlm.training.step.Stepper.step", diverge)
        train("tiny", workdir, text_file, **changes)
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr("jaxlm.parallel.hosts.LateMax.__call__", lambda *_: signal.SIGTERM)
        train("tiny", workdir, text_file, **changes)
    train("tiny", workdir, text_file, **changes)

    saved = (workdir / "config.json").read_text()
    assert service.runs == {(json.loads(saved)["run_id"], "p", "r")}
    assert service.exit_codes == [0, 1, 255, 0]
    assert service.curve("train/loss") == curve(workdir)
    assert stand_in_wandb.KEY not in saved


def test_without_a_key_wandb_logs_offline_and_its_parts_are_joined_on_sync(service, tmp_path, capsys):
    track(tmp_path, 1, 2)
    track(tmp_path, 3, 4)
    assert service.runs == set()
    command = re.search("`wandb (sync .*)`", capsys.readouterr().err)[1]
    service.log_in()
    service.command(command)
    assert service.curve("train/loss") == {step: 1 / step for step in (1, 2, 3, 4)}


def test_wandb_offline_is_obeyed(service, tmp_path, capsys):
    service.log_in()
    service.command("offline")
    track(tmp_path, 1)
    assert service.runs == set() and list(tmp_path.glob("wandb/offline-run-*"))


def test_an_upload_that_hangs_does_not_hold_up_the_end(service, tmp_path, monkeypatch, capsys):
    service.log_in()
    service.accepts_uploads = False
    monkeypatch.setattr(trackers, "FINISH_TIMEOUT", 0.3)
    track(tmp_path, 1, 2)
    command = re.search("in time.*`wandb (sync .*)`", capsys.readouterr().err)[1]
    service.accepts_uploads = True
    service.command(command)
    assert service.curve("train/loss") == {1: 1, 2: 0.5}


@pytest.mark.parametrize("method", ["__init__", "log", "close"])
def test_a_trackers_failure_does_not_end_training(method, trained, text_file, tmp_path, monkeypatch, capsys):
    pytest.importorskip("tensorboardX")
    monkeypatch.setattr(trackers.TensorBoard, method, lambda *_: 1 / 0)
    train("tiny", tmp_path, text_file, tracking__trackers="tensorboard")
    assert_same_run(tmp_path, trained)
    assert capsys.readouterr().err.count("The tensorboard tracker failed") == 1


def test_a_tracker_that_is_not_installed_is_refused_at_once(text_file, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UserError, match="needs jaxlm's `wandb` extra"):
        train("tiny", tmp_path / "run", text_file, tracking__trackers="wandb")
    assert not (tmp_path / "run").exists()
