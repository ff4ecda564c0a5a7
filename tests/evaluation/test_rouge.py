import pytest
from rouge_score.tokenizers import DefaultTokenizer

from jaxlm.evaluation.rouge import Words, rouge
from tests.helpers import small_lm, write_jsonl


@pytest.mark.parametrize("prediction", ["Dogs bark. Cats sleep.", "Dogs bark.<n>Cats sleep.", "Dogs bark\nCats sleep"])
def test_swapped_sentences(prediction):
    scores = rouge([{"prediction": prediction, "reference": "Cats sleep. Dogs bark."}])
    assert scores == pytest.approx({"rouge1": 100, "rouge2": 200 / 3, "rougeL": 50, "rougeLsum": 100})


@pytest.mark.parametrize(
    ("prediction", "reference", "expected"),
    [
        ("Köche Hölle", "Küche Hülle", 0),
        ("Η γάτα κοιμάται", "η γάτα κοιμάται", 100),
        ("Ku\u0308che", "Küche", 100),
        ("кошка спит", "кошка ест", 50),
        ("बिल्ली सोती", "बिल्ली खाती", 50),
        ("猫が寝る", "犬が寝る", 75),
    ],
)
def test_words_of_any_script_count(prediction, reference, expected):
    assert rouge([{"prediction": prediction, "reference": reference}])["rouge1"] == pytest.approx(expected)


def test_english_is_cut_as_the_rouge_score_package_cuts_it():
    text = "It’s #Person1#'s running—well-known snake_case: $3.50, 20º “quoted” ½ ❤️ x²."
    assert Words().tokenize(text) == DefaultTokenizer(use_stemmer=True).tokenize(text)


def test_text_that_rouge_cannot_read_gets_a_warning(capsys):
    assert rouge([{"prediction": "?!", "reference": "?!"}])["rouge1"] == 0
    assert "1 of 1 references" in capsys.readouterr().err


def test_predictions_are_scored_against_whole_references(tmp_path):
    lm, sources = small_lm("pegasus"), ["the cat", "a dog runs"]
    outputs = lm.generate(sources, max_new_tokens=12)
    path = write_jsonl(tmp_path / "a.jsonl", [{"q": q, "a": a} for q, a in zip(sources, outputs)])
    result = lm.evaluate(path, input_column="q", target_column="a", target_len=4, max_new_tokens=12)
    lines = [(x["input"], x["reference"], x["prediction"]) for x in result["predictions"]]
    assert lines == list(zip(sources, outputs, outputs))
    assert (result["rouge1"], result["tokens"]) == (100, 8)
