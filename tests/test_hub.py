import email.utils
import gzip
import json
import time

import datasets
import pytest

from jaxlm.errors import UserError
from jaxlm.util.hub import RETRIES, HubData, patiently
from tests.stand_in_hub import card, jsonl, parquet, set_offline

NAME = "harbour/Boats"
TEXTS = [f"boat {i}" for i in range(12)]
FORMATS = {
    "jsonl": jsonl,
    "jsonl.gz": lambda texts: gzip.compress(jsonl(texts).encode()),
    "parquet": parquet,
    "csv": lambda texts: "\n".join(["text", *texts]) + "\n",
}


def shard(index, suffix="jsonl"):
    return f"data/train-{index:05}-of-00003.{suffix}"


def sharded(suffix="jsonl", texts=TEXTS):
    """Shards of 2, 6 and 4 rows, and a validation split."""
    write = FORMATS[suffix]
    files = {shard(i, suffix): write(part) for i, part in enumerate([texts[:2], texts[2:8], texts[8:]])}
    return files | {f"data/validation-00000-of-00001.{suffix}": write(["held"])}


def with_subsets(*names):
    configs = [{"config_name": x, "data_files": [{"split": "train_sft", "path": f"{x}.jsonl"}]} for x in names]
    return {"README.md": card(configs=configs)} | {f"{x}.jsonl": jsonl([x]) for x in names}


def texts_of(dataset):
    return list(dataset["text"])


@pytest.mark.parametrize("suffix", FORMATS)
def test_only_the_shards_that_hold_the_first_rows_are_downloaded(suffix, hub):
    commit = hub.publish(NAME, sharded(suffix))
    data = HubData(NAME)
    assert (data.revision, data.splits, hub.downloads) == (commit, ["train", "validation"], [])
    assert texts_of(data.load("validation")) == ["held"]
    for rows, shards in [(2, 1), (5, 2), (8, 2), (99, 3), (None, 3)]:
        assert texts_of(data.load("train", rows)) == TEXTS[:rows]
        assert hub.downloads[1:] == [shard(i, suffix) for i in range(shards)]


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
@pytest.mark.parametrize("empty", [0, 1])
def test_an_empty_shard_is_passed_over(empty, suffix, hub):
    parts = [["a"], ["b"]]
    parts.insert(empty, [])
    hub.publish(NAME, {shard(i, suffix): FORMATS[suffix](part) for i, part in enumerate(parts)})
    assert texts_of(HubData(NAME).load("train", 2)) == ["a", "b"]


def test_the_cards_options_and_types_hold_as_in_load_dataset(hub):
    features = [{"name": "text", "dtype": "string"}, {"name": "weight", "dtype": "float32"}]
    info = {"features": features, "splits": [{"name": "train", "num_examples": 2}]}
    configs = [{"config_name": "default", "data_files": "*.csv", "sep": ";"}]
    files = {"a.csv": "text;weight\nup, up;1.5\n", "b.csv": "text;weight\ndown;0.5\n"}
    hub.publish(NAME, files | {"README.md": card(configs=configs, dataset_info=info)})
    data = HubData(NAME)
    assert data.rows_in("train") == 2
    ours = data.load("train")
    theirs = datasets.load_dataset(NAME, split="train")
    assert (ours.to_list(), ours.features) == (theirs.to_list(), theirs.features)


def test_later_shards_take_the_types_of_the_first(hub):
    rows = [{"text": "a", "score": 0.5}, {"text": "b", "score": 1}]
    hub.publish(NAME, {shard(i): json.dumps(row) + "\n" for i, row in enumerate(rows)})
    data = HubData(NAME)
    assert data.load("train").to_list() == rows
    assert data.rows_in("train") is None


def test_subsets_and_splits_are_chosen_or_their_choices_named(hub):
    hub.publish(NAME, with_subsets("en", "fr"))
    hub.publish("harbour/plain", sharded())
    assert texts_of(HubData(NAME, "fr", subset_is_optional=True).load("train_sft")) == ["fr"]
    assert HubData("harbour/plain", "fr", subset_is_optional=True).splits == ["train", "validation"]
    with pytest.raises(UserError, match="Set --subset to one of: en, fr"):
        HubData(NAME, key="--subset")
    with pytest.raises(UserError, match=r"no subset 'de', which data\.subset names.*en, fr"):
        HubData(NAME, "de")
    with pytest.raises(UserError, match=r"no split 'train'.*train_sft"):
        HubData(NAME, "en").load("train")


def test_a_revision_keeps_its_rows(hub):
    first = hub.publish(NAME, sharded())
    data = HubData(NAME)
    hub.publish(NAME, sharded(texts=TEXTS[::-1]))
    assert texts_of(data.load("train", 3)) == texts_of(HubData(NAME, revision=first).load("train", 3)) == TEXTS[:3]
    assert texts_of(HubData(NAME).load("train", 3)) == TEXTS[::-1][:3]


@pytest.mark.parametrize("pattern", ["/api/datasets", "/tree/", "HEAD .*train-00000", "GET .*train-00000"])
@pytest.mark.parametrize("headers", [{"Retry-After": "240"}, {"RateLimit": '"api";r=0;t=240'}])
def test_a_429_is_waited_out_for_as_long_as_it_asks(headers, pattern, hub, capsys):
    hub.publish(NAME, sharded())
    hub.fail(429, 2, pattern, headers)
    assert texts_of(HubData(NAME).load("train", 1)) == TEXTS[:1]
    assert hub.waits and all(240 <= wait <= 241 for wait in hub.waits)
    assert capsys.readouterr().err.count("24") >= len(hub.waits)


def test_a_429_may_name_a_date(hub):
    hub.publish(NAME, sharded())
    hub.fail(429, 1, "/api/datasets", {"Retry-After": email.utils.formatdate(time.time() + 300, usegmt=True)})
    HubData(NAME)
    assert hub.waits == [pytest.approx(300, abs=30)]


@pytest.mark.parametrize("status", [503, 0])
@pytest.mark.parametrize(("pattern", "times"), [("/api/datasets", 2), ("README", 9), ("train-00000", 9)])
def test_a_passing_failure_is_retried_even_when_it_looks_like_a_missing_file(pattern, times, status, hub, capsys):
    hub.publish(NAME, with_subsets("en") | {"README.md": card(license="mit")} | sharded())
    hub.fail(status, times, pattern)  # 9 outlasts the retries of huggingface_hub
    assert texts_of(HubData(NAME).load("train", 1)) == TEXTS[:1]
    assert f"Retry 1 of {RETRIES}" in capsys.readouterr().err


def test_retries_end_and_name_the_real_cause(hub):
    hub.publish(NAME, sharded() | {"README.md": card(license="mit")})
    hub.fail(503, pattern="README")
    with pytest.raises(UserError, match=r"Cannot load boats: the Hub answered 503.*Try again later"):
        patiently("boats", lambda: datasets.load_dataset(NAME))


@pytest.mark.parametrize(
    ("name", "revision", "message"),
    [
        ("harbour/script", None, "scripts are no longer supported"),
        ("harbour/nothing", None, "not found on the Hub"),
        ("harbour/gated", None, "is a gated dataset"),
        ("harbour/bare", None, "any data files"),
        ("harbour/broken", None, "JSON parse error"),
        ("harbour/bare", "v9", "does not have that revision.*v9"),
    ],
)
def test_a_lasting_failure_is_not_retried(name, revision, message, hub):
    hub.publish("harbour/script", {"script.py": "raise SystemExit"})
    hub.publish("harbour/gated", sharded())
    hub.publish("harbour/bare", {"README.md": card(license="mit")})
    hub.publish("harbour/broken", sharded() | {shard(1): '{"text": "a"}\n{"text": oops\n'})
    hub.gated.add("harbour/gated")
    with pytest.raises(UserError, match=message):
        HubData(name, revision=revision).load("train")
    assert hub.waits == []


@pytest.mark.parametrize("outage", ["offline", "down"])
@pytest.mark.parametrize("warmed_by", ["jaxlm", "load_dataset"])
def test_a_warm_cache_needs_no_hub(warmed_by, outage, hub, monkeypatch):
    commit = hub.publish(NAME, sharded())
    if warmed_by == "jaxlm":
        HubData(NAME).load("train", 5)
    else:
        datasets.load_dataset(NAME)
    hub.fail(503)
    set_offline(monkeypatch, outage == "offline")
    for revision in (None, commit):
        data = HubData(NAME, revision=revision)
        assert (data.revision, data.splits) == (commit, ["train", "validation"])
        assert texts_of(data.load("train", 5)) == TEXTS[:5]
    assert hub.waits == []
    with pytest.raises(UserError, match="HF_HUB_OFFLINE" if outage == "offline" else "503"):
        HubData(NAME, revision="f" * 40)  # another commit's rows will not do


def test_what_load_dataset_cached_is_used_only_at_its_own_commit(hub):
    hub.publish(NAME, sharded())
    datasets.load_dataset(NAME)
    assert "jaxlm" not in HubData(NAME).load("train").cache_files[0]["filename"].split("/")
    hub.publish(NAME, sharded(texts=TEXTS[::-1]))
    assert texts_of(HubData(NAME).load("train")) == TEXTS[::-1]


@pytest.mark.parametrize("kept", [0, 0.5, 0.9])
def test_a_truncated_shard_is_made_again(kept, hub):
    hub.publish(NAME, sharded())
    path = HubData(NAME).load("train", 1).cache_files[0]["filename"]
    with open(path, "r+b") as file:
        file.truncate(int(len(file.read()) * kept))
    assert texts_of(HubData(NAME).load("train")) == TEXTS
