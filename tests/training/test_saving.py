import threading

import numpy as np
import optax
import pytest

import jaxlm
from jaxlm.errors import UserError
from jaxlm.parallel.mesh import Mesh
from jaxlm.store.workdir import Workdir
from jaxlm.training import exporter
from jaxlm.training.step import Stepper
from jaxlm.training.validate import Validator
from tests.helpers import exported, sentences, small_config, train, write_jsonl


def script_losses(monkeypatch, losses):
    """Each validation gives its step's loss. Returns a dict that gains each such step's embedding."""
    weights = {}

    def evaluate(self, state):
        step = int(state.optimizer["count"])
        weights[step] = np.array(state.params["embed.embedding"])
        return {"eval/loss": losses[step]}

    monkeypatch.setattr(Validator, "evaluate", evaluate)
    return weights


def test_steps_go_on_during_a_save_and_the_next_save_waits_for_it(text_file, tmp_path, monkeypatch):
    """The export of step 0 does not end until step 3 has begun, which is the next best."""
    third_began, exports = threading.Event(), []
    take_step, export = Stepper.step, exporter.export

    def step(self, state, batch, seed, done, *scalars):
        if done == 2:
            third_began.set()
        return take_step(self, state, batch, seed, done, *scalars)

    def stuck(*args, **options):
        exports.append(third_began.wait(60))
        export(*args, **options)

    weights = script_losses(monkeypatch, [9, 10, 10, 8, 7, 10, 10])
    monkeypatch.setattr(Stepper, "step", step)
    monkeypatch.setattr(exporter, "export", stuck)
    train("tiny", tmp_path, text_file, train__eval_every=1, train__keep=1)
    assert exports == [True, True, True]
    assert sorted(path.name for path in (tmp_path / "checkpoints").glob("[0-9]*")) == ["4", "6"]
    np.testing.assert_array_equal(exported(tmp_path)["embed.embedding"], weights[4])


def test_an_ordinary_step_is_read_and_logged_only_once_the_next_has_started(text_file, tmp_path, monkeypatch):
    events, log = [], Workdir.log
    monkeypatch.setattr(Mesh, "place_batch", lambda self, batch: events.append("step") or batch)
    monkeypatch.setattr(Validator, "evaluate", lambda self, state: {})
    monkeypatch.setattr(Workdir, "log", lambda self, row: events.append(row["step"]) or log(self, row))
    train("tiny", tmp_path, text_file, train__steps=4, train__eval_every=0)
    assert events == [0, "step", "step", 1, "step", 2, "step", 3, 4]


def test_a_save_that_has_begun_is_finished_after_an_error(text_file, tmp_path, monkeypatch):
    script_losses(monkeypatch, [9, 8])
    with pytest.raises(IndexError):
        train("tiny", tmp_path, text_file, train__eval_every=1)
    assert (tmp_path / "checkpoints/1").is_dir() and (tmp_path / "model").is_dir()


def test_another_injected_rate_is_refused(text_file, tmp_path):
    def fit(rate):
        optimizer = optax.inject_hyperparams(optax.sgd)(rate)
        jaxlm.fit(small_config("tiny", text_file).to_json(), tmp_path, optimizer=optimizer, stop_after=0)

    fit(0.1)
    with pytest.raises(UserError, match=r"a different run.*injected learning rate"):
        fit(0.01)
    fit(0.1)


def test_an_edited_template_is_refused_but_a_lost_one_is_not_needed(text_file, tmp_path):
    template = tmp_path / "own.jinja"
    template.write_text("{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}")
    changes = {"stop_after": 0, "tokenizer__chat_template": str(template)}
    train("tiny", tmp_path / "run", text_file, **changes)
    template.write_text("a " + template.read_text())
    with pytest.raises(UserError, match=r"a different run.*own\.jinja\) has been edited"):
        train("tiny", tmp_path / "run", text_file, **changes)
    template.unlink()
    train("tiny", tmp_path / "run", text_file, **changes)


@pytest.mark.parametrize(("split", "named"), [("", "held out of rows"), ("test", "the test split of rows")])
def test_the_card_names_the_split_that_was_scored(split, named, tmp_path):
    (tmp_path / "rows").mkdir()
    write_jsonl(tmp_path / "rows/train.jsonl", sentences(60))
    write_jsonl(tmp_path / "rows/test.jsonl", sentences(9, seed=1))
    train("tiny", tmp_path / "run", tmp_path / "rows", stop_after=0, data__validation_split=split)
    assert f"Validation data: `{named}`" in (tmp_path / "run/model/README.md").read_text()
