"""The defaults that depend on a run's size: its validation set and its intervals."""

import json

import pytest

from jaxlm.data import validation
from jaxlm.errors import UserError
from tests.helpers import assert_same_run, curve, plan, sentences, train, write_jsonl

OPEN = dict.fromkeys(("train__log_every", "train__eval_every", "train__save_every"))


@pytest.fixture
def bound_of_25_tokens(monkeypatch):
    monkeypatch.setattr(validation, "DEFAULT_TOKENS", 25)


def texts(data, split):
    return [data.tokenizer.decode(x.ids) for corpus in getattr(data, split).values() for x in corpus]


@pytest.mark.usefixtures("bound_of_25_tokens")
def test_a_text_holds_out_a_bounded_end_unless_a_key_sets_the_size(text_file):
    text = text_file.read_text()
    tenth = len(text) - int(0.9 * len(text))
    sizes = [
        ({}, 100),
        ({"data__validation_fraction": 0.1}, tenth),
        ({"data__max_validation_tokens": 0}, tenth),
        ({"data__max_validation_tokens": 50, "data__validation_fraction": 0.5}, 200),
    ]
    for changes, size in sizes:
        data = plan("tiny", text_file, **changes).data
        assert texts(data, "train") + texts(data, "validation") == [text[:-size], text[-size:]]


@pytest.mark.usefixtures("bound_of_25_tokens")
def test_documents_that_the_bound_leaves_over_are_trained_on(tmp_path):
    every = [f"document {i:011}" for i in range(200)]  # each of 20 characters
    path = write_jsonl(tmp_path / "a.jsonl", every)
    halves = [{"source": str(write_jsonl(tmp_path / f"{i}.jsonl", every[i::2]))} for i in (0, 1)]
    counts = [
        (path, {}, 5),
        (path, {"data__max_validation_rows": 12}, 12),
        (path, {"data__validation_fraction": 0.2}, 40),
        (None, {"data__mixture": halves}, 4),
    ]
    for source, changes, count in counts:
        data = plan("tiny", source, **changes).data
        assert len(texts(data, "validation")) == count
        assert sorted(texts(data, "train") + texts(data, "validation")) == every


@pytest.mark.usefixtures("bound_of_25_tokens")
def test_a_validation_split_is_cut_and_the_plan_says_so(tmp_path, text_file):
    held = [f"document {i:011}" for i in range(30)]
    write_jsonl(tmp_path / "train.jsonl", sentences(20))
    write_jsonl(tmp_path / "val.jsonl", held)
    cases = [
        ({"data__validation_fraction": 0.1}, held[:5]),  # a fraction says nothing of a split's size
        ({"data__validation": str(text_file)}, [text_file.read_text()[:100]]),
        ({"data__max_validation_tokens": 1}, held[:1]),
        ({"data__max_validation_tokens": 150}, held),
    ]
    for changes, expected in cases:
        data = plan("tiny", tmp_path, **changes).data
        assert texts(data, "validation") == expected
        assert any("data.max_validation_tokens" in x for x in data.describe()) == (expected != held)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"train__steps": 10_000}, [10, 100, 500]),
        ({"train__steps": 20_000}, [10, 200, 500]),
        ({"train__steps": 3_000_000}, [500, 50_000, 50_000]),
        ({"train__steps": 3_000_000, "train__eval_every": "100", "train__save_every": 0}, [500, 100, 0]),
        ({"train__steps": 3_000_000, "train__eval_unit": "epochs"}, [500, 100, 50_000]),
    ],
)
def test_intervals_grow_with_the_steps_unless_they_are_set(changes, expected, text_file):
    made = plan("tiny", text_file, **OPEN | changes)
    names = "log_every", "eval_every", "save_every"
    assert [getattr(made.config.train, x) for x in names] == expected
    assert [made.record.config[f"train.{x}"] for x in names] == expected


def test_a_run_that_is_made_longer_keeps_its_intervals(text_file, tmp_path):
    train("tiny", tmp_path / "whole", text_file, stop_after=21, train__steps=50, **OPEN)
    train("tiny", tmp_path / "raised", text_file, stop_after=4, train__steps=50, **OPEN)
    train("tiny", tmp_path / "raised", text_file, stop_after=21, train__steps=10**6, **OPEN)
    assert list(curve(tmp_path / "raised")) == [10, 20]
    assert curve(tmp_path / "raised") == curve(tmp_path / "whole")


def test_an_older_run_keeps_its_unbounded_split(text_file, tmp_path, monkeypatch):
    train("tiny", tmp_path / "whole", text_file)
    for name in ("old", "new"):
        train("tiny", tmp_path / name, text_file, stop_after=2)
    saved = json.loads((tmp_path / "old/config.json").read_text())
    saved["data"]["validation_fraction"] = 0.1
    del saved["data"]["max_validation_tokens"]
    (tmp_path / "old/config.json").write_text(json.dumps(saved))

    monkeypatch.setattr(validation, "DEFAULT_TOKENS", 25)
    train("tiny", tmp_path / "old", text_file, stop_after=3)
    train("tiny", tmp_path / "old", text_file, 4, data__max_validation_tokens=9, data__validation_fraction=0.1)
    train("tiny", tmp_path / "old", text_file, data__max_validation_tokens=9)  # as a recipe now has
    assert_same_run(tmp_path / "whole", tmp_path / "old")
    with pytest.raises(UserError, match=r"data\.max_validation_tokens was None and is now 9"):
        train("tiny", tmp_path / "new", text_file, data__max_validation_tokens=9)
