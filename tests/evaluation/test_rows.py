"""Lines of output can be joined to the rows that they came from, and chats get the template's options."""

import dataclasses
import datetime
import json

import datasets
import jax
import numpy as np
import pytest
from rouge_score.rouge_scorer import RougeScorer
from scipy.special import log_softmax

import jaxlm
from jaxlm import evaluate, generate
from jaxlm.api import LanguageModel
from jaxlm.data.text.tokenizer import Tokenizer
from jaxlm.errors import UserError
from tests.data.test_chats import chat_tokenizer
from tests.helpers import random_weights, small_card, small_lm, write_jsonl

# Options and tools stand just before a reply, where a random model is sure to notice them.
TEMPLATE = (
    "{% set header %}<|start|>a:{{ mood }}{{ '!' if loud is false }}"
    "{% for tool in tools or [] %}{{ tool.function.name }}?{% endfor %}{% endset %}"
    "{% for m in messages %}{{ header if m.role == 'assistant' else '<|start|>u:' }}{{ m.content }}<|end|>{% endfor %}"
    "{{ header if add_generation_prompt }}"
)
TABLE = "id,q,a,text\n007,the cat,a dog,first\n008,,,second\n,,,\n009,a bird,old,last\n"


def lines_of(text):
    return list(map(json.loads, text.splitlines()))


def turns(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


@pytest.fixture(scope="module")
def chatty(tmp_path_factory):
    tokenizer, folder = Tokenizer.from_transformers(chat_tokenizer(TEMPLATE)), tmp_path_factory.mktemp("chatty")
    card = dataclasses.replace(small_card("llama", vocab_size=tokenizer.size, max_positions=128), tokenizer=tokenizer)
    LanguageModel(card, jax.device_put(random_weights(card.blueprint))).save(folder)
    return folder


def test_generate_gives_every_row_a_line_with_its_other_columns(trained, tmp_path, capsys):
    (tmp_path / "a.csv").write_text(TABLE)
    flags = [f"--model={trained}", "--input_column=q", "--max_new_tokens=3"]
    first, last = jaxlm.load(trained).generate(["the cat", "a bird"], max_new_tokens=3)
    assert generate.main([*flags, f"--input={tmp_path / 'a.csv'}", "--json"]) == 0
    assert lines_of(capsys.readouterr().out) == [
        {"row": 1, "prompt": "the cat", "text": first, "id": "007", "a": "a dog", "text_": "first"},
        {"row": 2, "prompt": "", "text": "", "id": "008", "a": "", "text_": "second"},
        {"row": 3, "prompt": "", "text": "", "id": "", "a": "", "text_": ""},
        {"row": 4, "prompt": "a bird", "text": last, "id": "009", "a": "old", "text_": "last"},
    ]
    assert generate.main([*flags, f"--input={tmp_path / 'a.csv'}"]) == 0
    assert capsys.readouterr().out == f"{first}\n\n\n{last}\n"

    columns = {"q": [None, "the cat"], "day": [datetime.date(2020, 1, 2), None]}
    datasets.Dataset.from_dict(columns).save_to_disk(tmp_path / "saved")
    assert generate.main([*flags, f"--input={tmp_path / 'saved'}", "--json"]) == 0
    assert [(x["day"], x["text"]) for x in lines_of(capsys.readouterr().out)] == [("2020-01-02", ""), (None, first)]


@pytest.mark.parametrize(
    ("family", "columns"),
    [
        ("mingru", {"text_column": "q"}),
        *((x, {"input_column": "q", "target_column": "a"}) for x in ("mingru", "pegasus")),
    ],
)
def test_predictions_give_every_row_a_line_with_its_other_columns(family, columns, tmp_path):
    (tmp_path / "a.csv").write_text(TABLE)
    options = {} if "text_column" in columns else {"max_new_tokens": 12}
    lines = small_lm(family).evaluate(tmp_path / "a.csv", predictions=True, seq_len=32, **columns, **options)
    assert [(x["row"], x["id"], x["input"], x.get("skipped")) for x in lines["predictions"]] == [
        (1, "007", "the cat", None),
        (2, "008", "", True),
        (3, "", "", True),
        (4, "009", "a bird", None),
    ]


def test_rouge_takes_the_best_of_several_target_columns(tmp_path, capsys):
    lm, sources = small_lm("pegasus"), ["the cat", "a dog runs"]
    lm.save(tmp_path / "model")
    texts = lm.generate(sources, max_new_tokens=12)
    rows = [
        {"q": sources[0], "a": f"{texts[0]} old", "b": "red", "c": ""},
        {"q": sources[1], "a": "big", "b": texts[1], "c": f"{texts[1]} red cat"},
    ]
    file = write_jsonl(tmp_path / "a.jsonl", rows)
    flags = [f"--model={tmp_path / 'model'}", f"--data={file}", "--input_column=q", "--max_new_tokens=12", "--json"]
    assert evaluate.main([*flags, *(f"--target_column={x}" for x in "abc")]) == 0
    result = json.loads(capsys.readouterr().out)
    scorer = RougeScorer(["rouge1"], use_stemmer=True)
    best = [max(scorer.score(row[x], text)["rouge1"].fmeasure for x in "abc") for row, text in zip(rows, texts)]
    assert result["rouge1"] == pytest.approx(100 * np.mean(best)) and 0 < best[0] < best[1]
    assert result["tokens"] == len(rows[0]["a"] + rows[1]["a"]) + 2
    assert evaluate.main([*flags, "--target_column=a", "--target_column=d"]) == 2
    assert "target column 'd'" in capsys.readouterr().err

    lm = small_lm("mingru")
    rows = [{"q": x, "a": "red", "b": lm.generate(x, max_new_tokens=12)[0]} for x in sources]
    assert lm.evaluate(rows, input_column="q", target_column=["a", "b"], max_new_tokens=12)["rouge1"] == 100


def test_a_chat_that_was_cut_is_marked_and_keeps_its_last_reply(chatty, capsys):
    long = "the bird " * 20
    chats = [turns("a cat", "a dog", long, "old"), turns("a cat", long), turns(long, "red"), turns("", "big")]
    lm = jaxlm.load(chatty)
    lines = lm.evaluate([{"messages": x} for x in chats], seq_len=32, predictions=True, max_new_tokens=4)["predictions"]
    assert [(x["reference"], x.get("cut")) for x in lines] == [
        ("old", True),
        (long, True),
        ("red", True),
        ("big", None),
    ]
    assert "1 with an empty turn" in capsys.readouterr().err
    assert [x["prediction"] for x in lines] == [lm.chat(x[:-1], max_new_tokens=4) for x in chats]


def test_tools_and_options_reach_the_template(chatty, tmp_path, capsys):
    lm, options = jaxlm.load(chatty), {"mood": "quietly", "loud": False}
    flags = [f"--model={chatty}", "--template_option=mood=quietly", "--template_option=loud=false", "--json"]

    def ids(messages, **more):
        return lm.tokenizer.apply_chat_template(messages, return_dict=False, **options, **more)

    def reply(**more):
        (new,) = lm.generate_ids([ids(turns("a"), add_generation_prompt=True, **more)], max_new_tokens=4)
        return lm.tokenizer.decode(new, skip_special_tokens=True)

    tools = [{"type": "function", "function": {"name": "bird_sees", "parameters": {}}}]
    assert lm.chat("a", tools=tools, template_options=options, max_new_tokens=4) == reply(tools=tools)
    assert generate.main([*flags, "--prompt=a", "--max_new_tokens=4"]) == 0
    assert json.loads(capsys.readouterr().out)["text"] == reply()
    assert len({reply(), reply(tools=tools), lm.chat("a", max_new_tokens=4)}) == 3

    whole, start = ids(turns("a", "the cat")), len(ids(turns("a"), add_generation_prompt=True))
    logs = log_softmax(np.asarray(lm.logits([whole])[0], np.float64), -1)
    expected = -np.mean([logs[i - 1, whole[i]] for i in range(start, len(whole))])
    file = write_jsonl(tmp_path / "a.jsonl", [{"messages": turns("a", "the cat")}])
    assert lm.evaluate(file)["loss"] != pytest.approx(expected, abs=1e-4)
    assert evaluate.main([*flags, f"--data={file}"]) == 0
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(expected, abs=1e-4)
    with pytest.raises(UserError, match="no chats"):
        lm.evaluate(["the cat"], template_options=options)
    assert generate.main([*flags, "--prompt=a", "--template_option=loud"]) == 2
    assert "KEY=VALUE" in capsys.readouterr().err
