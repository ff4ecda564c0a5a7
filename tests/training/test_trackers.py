import json
import sys

import pytest

from jaxlm.errors import UserError
from jaxlm.training import trackers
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


def test_wandb_continues_the_same_run(text_file, tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    started, start = [], wandb.init
    monkeypatch.setattr(wandb, "init", lambda **options: started.append(start(**options)) or started[-1])
    monkeypatch.setenv("WANDB_API_KEY", secret := "0123456789" * 4)
    changes = {"tracking__trackers": "wandb", "tracking__project": "p", "tracking__run_name": "r"}
    for stop in (3, None):
        train("tiny", tmp_path, text_file, stop_after=stop, **changes)
    wandb.teardown()
    run_id = json.loads((tmp_path / "config.json").read_text())["run_id"]
    assert [(x.id, x.project, x.name) for x in started] == [(run_id, "p", "r")] * 2
    logged = b"".join(path.read_bytes() for path in tmp_path.glob(f"wandb/offline-run-*/run-{run_id}.wandb"))
    assert repr(curve(tmp_path)[6]).encode() in logged
    assert secret not in (tmp_path / "config.json").read_text()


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
