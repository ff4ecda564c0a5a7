"""Scoring a run's model as the run did, and on text that it was not made for."""

import json
import shutil

import numpy as np
import pytest
from scipy.special import log_softmax

import jaxlm
from jaxlm import evaluate
from jaxlm.errors import UserError
from tests.helpers import curve, sentences, train, write_jsonl


def loss_of_whole_passes(lm, texts):
    rows = [np.array(lm.tokenizer(text).input_ids) for text in texts]
    scores = [log_softmax(np.asarray(lm.logits([ids[:-1]])[0], np.float64), -1) for ids in rows]
    return -np.concatenate([x[np.arange(len(x)), ids[1:]] for x, ids in zip(scores, rows)]).mean()


@pytest.mark.slow
def test_the_own_text_recipe_validates_and_is_evaluated_with_its_state_carried(text_file, tmp_path):
    train("mingru", tmp_path, text_file, train__export="last")
    lm, text = jaxlm.load(tmp_path), text_file.read_text()
    expected = loss_of_whole_passes(lm, [text[int(0.9 * len(text)) :]])
    assert curve(tmp_path, "eval/loss")[6] == pytest.approx(expected, abs=1e-5)
    assert lm.evaluate(text_file, split="validation", batch_size=3)["loss"] == pytest.approx(expected, abs=1e-5)
    assert lm.evaluate(text_file, split="validation", seq_len=16)["loss"] != pytest.approx(expected, abs=1e-4)

    documents = sentences(4, seed=1)
    expected = loss_of_whole_passes(lm, documents)
    ids = write_jsonl(tmp_path / "a.jsonl", [{"input_ids": lm.tokenizer(x).input_ids} for x in documents])
    assert lm.evaluate(ids, batch_size=1)["loss"] == pytest.approx(expected, abs=1e-5)


def test_the_validation_split_is_what_the_run_held_out(trained, text_file, tmp_path, capsys):
    moved = shutil.copy(text_file, tmp_path / "moved.txt")
    assert evaluate.main([f"--model={trained}", f"--data={moved}", "--split=validation", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(min(curve(trained, "eval/loss").values()))
    lm = jaxlm.load(trained)
    lm.evaluate(text_file)
    assert "--split=validation" in capsys.readouterr().err
    moved.write_text("the cat " * 50)
    with pytest.raises(UserError, match="not the data that this run held a part out of"):
        lm.evaluate(moved, split="validation")


def test_unseen_characters_are_counted_and_the_rest_is_scored(trained, tmp_path, capsys):
    (tmp_path / "a.txt").write_text("the ça*t sees*")
    (tmp_path / "b.txt").write_text("the at sees")
    lm = jaxlm.load(trained)
    assert lm.evaluate(tmp_path / "a.txt") == lm.evaluate(tmp_path / "b.txt") | {"unseen_characters": 3}
    assert "'*', 'ç'" in capsys.readouterr().err


def test_a_column_that_is_not_named_is_the_runs(tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", [{"q": x, "a": "a", "other": "the cat"} for x in ("the cat", "a cat")])
    train("tiny", tmp_path / "run", data, stop_after=0, data__input_column="q", data__target_column="a")
    assert jaxlm.load(tmp_path / "run").evaluate(data, target_column="other")["tokens"] == 16
