import threading

import numpy as np
import pytest

from jaxlm.store.workdir import Workdir
from jaxlm.training import saver as saving
from jaxlm.training.loop import Trainer
from jaxlm.training.validate import Monitor
from tests.helpers import exported, train


@pytest.mark.parametrize("keep", [1, 2])
def test_a_stuck_disk_holds_up_no_step_and_changes_no_checkpoint(keep, text_file, tmp_path, monkeypatch):
    """Every step is a new best, and the first export does not end until the last step has begun."""
    last_step_began, weights, exports = threading.Event(), {}, []
    take_step, export = Trainer._step, saving.export

    def step(self, batch):
        if self.history.step == 5:
            last_step_began.set()
        take_step(self, batch)

    def evaluate(self, params):
        weights[self._history.step] = np.array(params["embed.embedding"])
        return {"eval/loss": [9, 8, 7, 6, 5, 4, 10][self._history.step]}

    def stuck(*args, **options):
        exports.append(last_step_began.wait(60))
        export(*args, **options)

    monkeypatch.setattr(Trainer, "_step", step)
    monkeypatch.setattr(Monitor, "evaluate", evaluate)
    monkeypatch.setattr(saving, "export", stuck)
    train("tiny", tmp_path, text_file, train__eval_every=1, train__keep=keep)
    assert all(exports) and len(exports) <= 3
    assert sorted(path.name for path in (tmp_path / "checkpoints").glob("[0-9]*")) == ["5", "6"]
    np.testing.assert_array_equal(exported(tmp_path)["embed.embedding"], weights[5])


def test_an_ordinary_step_is_read_and_logged_only_once_the_next_has_started(text_file, tmp_path, monkeypatch):
    events, place, log = [], "jaxlm.parallel.mesh.Mesh.place_batch", Workdir.log
    monkeypatch.setattr(place, lambda self, batch: events.append("step") or batch)
    monkeypatch.setattr(Monitor, "evaluate", lambda self, params: {})
    monkeypatch.setattr(Workdir, "log", lambda self, row: events.append(row["step"]) or log(self, row))
    train("tiny", tmp_path, text_file, train__steps=4, train__eval_every=0)
    assert events == [0, "step", "step", 1, "step", 2, "step", 3, 4]


def test_a_waiting_save_is_written_after_an_error(text_file, tmp_path, monkeypatch):
    def evaluate(self, params):
        return {"eval/loss": [9, 8][self._history.step]}

    monkeypatch.setattr(Monitor, "evaluate", evaluate)
    monkeypatch.setattr("jaxlm.store.checkpoints.Checkpoints.is_busy", True)
    with pytest.raises(IndexError):
        train("tiny", tmp_path, text_file, train__eval_every=1)
    assert (tmp_path / "checkpoints/1").is_dir() and (tmp_path / "model").is_dir()
