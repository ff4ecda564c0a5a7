import gzip

import datasets
import pytest

from jaxlm.data.read import sources
from jaxlm.errors import UserError
from tests.data.reading import read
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


def train_texts(max_rows=0):
    return read(NAME, split="train", max_rows=max_rows)


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_cap_fetches_only_the_shards_that_hold_the_first_rows(suffix, hub):
    hub.publish(NAME, sharded(suffix))
    assert train_texts(5) == TEXTS[:5]
    assert read(NAME) == ["held"]
    assert shard(2, suffix) not in hub.downloads
    assert train_texts(99) == train_texts() == TEXTS


def test_subsets_and_splits_are_chosen_or_their_choices_named(hub):
    hub.publish(NAME, with_subsets("en", "fr"))
    hub.publish("harbour/plain", sharded())
    (row,) = sources.scoring_split(NAME, "fr", subset_is_optional=True).rows({"text"})
    assert row.cells == {"text": "fr"}
    assert list(sources.open_splits("harbour/plain", "fr", subset_is_optional=True)) == ["train", "validation"]
    with pytest.raises(UserError, match="Set --subset to one of: en, fr"):
        sources.open_splits(NAME, subset_key="--subset")
    with pytest.raises(UserError, match=r"no subset 'de', which data\.subset names.*en, fr"):
        sources.open_splits(NAME, "de")
    with pytest.raises(UserError, match=r"no split 'train'.*train_sft"):
        sources.scoring_split(NAME, "en", "train")


@pytest.mark.parametrize("cap", [0, 3])
def test_a_source_keeps_its_commit_and_a_new_one_gets_the_latest(cap, hub):
    hub.publish(NAME, sharded())
    assert train_texts(cap)[:3] == TEXTS[:3]
    source = sources.open_splits(NAME)["train"]
    hub.publish(NAME, sharded(texts=TEXTS[::-1]))
    assert next(source.first(cap).rows({"text"})).cells["text"] == TEXTS[0]
    assert train_texts(cap)[:3] == TEXTS[::-1][:3]
    assert sources.open_splits(NAME)["train"].signature != source.signature


@pytest.mark.parametrize("pattern", ["/tree/", "GET .*train-00000"])
def test_the_client_waits_out_a_429(pattern, hub):
    hub.publish(NAME, sharded())
    hub.fail(429, 2, pattern, {"Retry-After": "240"})
    assert train_texts() == TEXTS
    assert max(hub.waits) >= 240


@pytest.mark.parametrize("pattern", ["README", "train-00001"])
def test_a_hub_that_stays_down_is_named_though_it_looks_like_a_missing_file(pattern, hub):
    hub.publish(NAME, sharded() | {"README.md": card(license="mit")})
    hub.fail(503, pattern=pattern)
    with pytest.raises(UserError, match=r"the Hub answered 503.*Try again later"):
        train_texts()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"Boats.py": "raise SystemExit"}, "scripts are no longer supported"),
        (None, "not found on the Hub"),
        (sharded(), "gated"),
        ({"README.md": card(license="mit")}, "data files"),
        (sharded() | {shard(1): '{"text": "a"}\n{"text": oops\n'}, "JSON parse error"),
    ],
)
def test_a_lasting_failure_is_explained(files, message, hub):
    if files:
        hub.publish(NAME, files)
    if message == "gated":
        hub.gated.add(NAME)
    with pytest.raises(UserError, match=message):
        train_texts()
    assert hub.waits == []


@pytest.mark.parametrize("outage", ["offline", "down"])
def test_a_warm_cache_needs_no_hub(outage, hub, monkeypatch):
    hub.publish(NAME, sharded())
    datasets.load_dataset(NAME)
    signature = sources.open_splits(NAME)["train"].signature
    hub.fail(503)
    set_offline(monkeypatch, outage == "offline")
    assert (train_texts(), train_texts(5)) == (TEXTS, TEXTS[:5])
    assert sources.open_splits(NAME)["train"].signature == signature  # so its tokens are reused
    with pytest.raises(UserError, match="HF_HUB_OFFLINE" if outage == "offline" else "503"):
        read("harbour/other")
