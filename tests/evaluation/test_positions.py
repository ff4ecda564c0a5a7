"""Accuracy, scores by position and a decoder's predictions, against the model's plain logits."""

import json

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm import evaluate
from jaxlm.errors import UserError
from tests.helpers import curve, sentences, small_lm, train, write_jsonl


def test_scores_by_position_go_beyond_the_positions_that_a_model_was_made_for(tmp_path):
    texts = [text[:length] for text, length in zip(sentences(3, most=40), (30, 12, 7))]
    file, lm = write_jsonl(tmp_path / "rows.jsonl", texts), small_lm("llama", max_positions=8)
    got = lm.evaluate(file, seq_len=32, by_position=True)

    losses, hits = np.full((2, 3, 30), np.nan)
    for row, text in enumerate(texts):
        ids = np.array([*lm.tokenizer(text).input_ids, lm.tokenizer.eos_token_id])
        scores = np.asarray(jax.nn.log_softmax(small_lm("llama").logits([ids])[0, :-1]))
        losses[row, : len(text)] = -scores[range(len(text)), ids[1:]]
        hits[row, : len(text)] = scores.argmax(1) == ids[1:]
    assert got["tokens_by_position"] == [3] * 7 + [2] * 5 + [1] * 18
    assert got["loss_by_position"] == pytest.approx(np.nanmean(losses, 0), abs=1e-4)
    assert got["accuracy_by_position"] == pytest.approx(np.nanmean(hits, 0))
    assert got["accuracy"] == pytest.approx(np.nanmean(hits)) and got["accuracy"] > 0
    with pytest.raises(UserError, match="only 48 positions"):  # a table of them cannot be stretched
        small_lm("transformer").evaluate(file, seq_len=64, by_position=True)


def test_a_task_is_scored_on_its_answers_alone_and_predicts_them(tmp_path, capsys):
    task = "task:recall:vocab=12:validation_rows=40"
    train("hybrid", tmp_path / "run", task, model__n_layers=2, train__export="last", data__split_seed=5)
    flags = [f"--model={tmp_path / 'run'}", f"--data={task}", "--by_position"]
    assert evaluate.main([*flags, f"--predictions={tmp_path / 'answers.jsonl'}", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["tokens_by_position"] == [0] * 8 + [40, 0] * 3 + [40] and result["loss_by_position"][0] is None
    assert result["accuracy"] == curve(tmp_path / "run", "eval/accuracy")[6] > 0

    rows = list(map(json.loads, (tmp_path / "answers.jsonl").read_text().splitlines()))
    hits = [np.equal(row["prediction"].split(), row["reference"].split()) for row in rows]
    assert np.mean(hits, 0).tolist() == result["accuracy_by_position"][8::2]
    assert evaluate.main(flags) == 0
    assert capsys.readouterr().out.splitlines()[-1].split()[:2] == ["15", "40"]
    lm = jaxlm.load(tmp_path / "run")
    prompt = " ".join(rows[0]["input"].split()[:9])
    assert lm.generate(prompt, max_new_tokens=1) == [" " + rows[0]["prediction"].split()[0]]
    with pytest.raises(UserError, match="another vocabulary"):
        lm.evaluate("task:recall")


def test_a_decoders_predictions_for_pairs_are_what_it_generates(tmp_path):
    pairs = [{"prompt": text, "completion": " yes"} for text in sentences(3, most=3)]
    lm = small_lm("mingru")
    rows = lm.evaluate(write_jsonl(tmp_path / "pairs.jsonl", pairs), predictions=True, max_new_tokens=5)["predictions"]
    written = lm.generate([pair["prompt"] for pair in pairs], max_new_tokens=5)
    expected = [(x["prompt"], " yes", y) for x, y in zip(pairs, written)]
    assert [(x["input"], x["reference"], x["prediction"]) for x in rows] == expected
