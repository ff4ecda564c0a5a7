"""Damage to a run's model/ is noticed, and the train command undoes it."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.numpy

import jaxlm
from jaxlm.errors import UserError
from jaxlm.store.open_model import open_model
from jaxlm.training.validate import Validator
from tests.helpers import exported, train

CURE = "Run the train command again"


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def files(workdir):
    return {path.name: path.read_bytes() for path in (workdir / "model").iterdir()}


def zero(path):
    content = bytearray(path.read_bytes())
    start, end = len(content) // 2, len(content) * 3 // 4
    content[start:end] = bytes(end - start)
    path.write_bytes(content)


def cut(path):
    path.write_bytes(path.read_bytes()[:-10])


def test_any_damaged_file_is_noticed(run):
    for name in ("model.safetensors", "config.json", "generation_config.json", "tokenizer.json"):
        path = run / "model" / name
        content = path.read_bytes()
        for harm in (zero, cut, Path.unlink):
            harm(path)
            for model in (run, run / "model"):
                with pytest.raises(UserError, match=f"{name} is .*{CURE}"):
                    open_model(model)
            path.write_bytes(content)
    path.write_bytes(content.replace(b'"a"', b'"@"'))  # still JSON
    with pytest.raises(UserError, match=CURE):
        open_model(run)
    shutil.rmtree(run / "model")
    with pytest.raises(UserError, match=CURE):
        open_model(run)


@pytest.mark.parametrize(
    ("harm", "names"),
    [
        (zero, ["model.safetensors", "README.md"]),
        (cut, ["generation_config.json", "README.md"]),
        (Path.unlink, ["checksums.json"]),
    ],
)
def test_a_finished_run_rebuilds_the_same_files(harm, names, run, trained, text_file):
    for name in names:
        harm(run / "model" / name)
    train("tiny", run, text_file)
    assert files(run) == files(trained)


def test_a_users_edits_are_no_damage_and_outlive_a_rebuild(run, trained, text_file):
    edits = {"generation_config.json": b'{"max_new_tokens": 3}', "README.md": b"Mine"}
    for name, content in edits.items():
        (run / "model" / name).write_bytes(content)
    assert open_model(run).card.generation == {"max_new_tokens": 3}
    zero(run / "model/model.safetensors")
    train("tiny", run, text_file)
    assert files(run) == files(trained) | edits


def test_a_kill_between_any_two_files_leaves_a_model_that_opens(run, text_file, tmp_path, monkeypatch):
    """More steps with another model.scan_layers change both the weights and config.json."""
    moments, replace = [], Path.replace

    def copying(self, target):
        if Path(target).parent == run / "model" and not moments[6:]:
            moments.append(shutil.copytree(run, tmp_path / f"moment-{len(moments)}"))
        return replace(self, target)

    changes = {"train__steps": 7, "train__export": "last", "model__scan_layers": False}
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copying)
        train("tiny", run, text_file, **changes)
    assert len(moments) > 3
    for moment in moments:
        open_model(moment)
    train("tiny", moments[2], text_file, **changes)
    assert files(moments[2]) == files(run)


def test_a_model_without_checksums_opens_and_is_compared_with_its_checkpoint(run, trained, text_file):
    weights = run / "model/model.safetensors"
    safetensors.numpy.save_file(exported(run), weights, metadata={"format": "pt"})
    (run / "model/checksums.json").unlink()
    before = files(run)
    open_model(run)
    train("tiny", run, text_file)
    assert files(run) == before
    cut(weights)
    with pytest.raises(UserError, match=CURE):
        open_model(run)
    weights.write_bytes(before[weights.name])
    zero(weights)
    train("tiny", run, text_file)
    assert files(run) == files(trained)


def test_with_the_best_checkpoint_damaged_too_the_latest_is_exported(text_file, tmp_path, monkeypatch, capsys):
    losses = iter([3, 0, 3])  # at steps 0, 3 and 6
    monkeypatch.setattr(Validator, "evaluate", lambda self, state: {"eval/loss": next(losses)})
    train("tiny", tmp_path, text_file)
    zero(tmp_path / "model/model.safetensors")
    zero(tmp_path / "checkpoints/3/seal.json")
    train("tiny", tmp_path, text_file)
    assert "now holds the latest step, 6" in capsys.readouterr().err
    open_model(tmp_path)


def test_a_saved_model_has_its_weights_checked_and_its_config_left_to_its_owner(trained, tmp_path):
    lm, written = jaxlm.load(trained), set()
    for _ in range(8):
        lm.save(tmp_path)
        written.add((tmp_path / "model.safetensors").read_bytes())
    assert len(written) == 1
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tmp_path / "config.json").read_text())))
    open_model(tmp_path)
    zero(tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=r"model\.safetensors is damaged"):
        open_model(tmp_path)
