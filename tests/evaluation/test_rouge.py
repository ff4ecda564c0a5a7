import pytest

from jaxlm.evaluation.rouge import rouge
from tests.helpers import small_lm, write_jsonl


@pytest.mark.parametrize("prediction", ["Dogs bark. Cats sleep.", "Dogs bark.<n>Cats sleep.", "Dogs bark\nCats sleep"])
def test_swapped_sentences(prediction):
    scores = rouge([{"prediction": prediction, "reference": "Cats sleep. Dogs bark."}])
    assert scores == pytest.approx({"rouge1": 100, "rouge2": 200 / 3, "rougeL": 50, "rougeLsum": 100})


def test_text_that_rouge_cannot_read_gets_a_warning(capsys):
    assert rouge([{"prediction": "猫が寝る", "reference": "猫が寝る"}])["rouge1"] == 0
    assert "1 of 1 references" in capsys.readouterr().err


def test_predictions_are_scored_against_whole_references(tmp_path):
    lm, sources = small_lm("pegasus"), ["the cat", "a dog runs"]
    outputs = lm.generate(sources, max_new_tokens=12)
    path = write_jsonl(tmp_path / "a.jsonl", [{"q": q, "a": a} for q, a in zip(sources, outputs)])
    result = lm.evaluate(path, input_column="q", target_column="a", target_len=4, max_new_tokens=12)
    assert result["predictions"] == [{"input": q, "reference": a, "prediction": a} for q, a in zip(sources, outputs)]
    assert (result["rouge1"], result["tokens"]) == (100, 8)
