import contextlib
import itertools
import json
import subprocess
import sys
import threading

import datasets
import pytest

from jaxlm.data.options import DataConfig
from jaxlm.data.read import streams
from jaxlm.data.read.columns import Columns
from jaxlm.data.text import streamed
from jaxlm.data.text.encoding import Encoder
from jaxlm.errors import UserError
from tests.helpers import plan, sentences, write_jsonl
from tests.stand_in_hub import card, jsonl, parquet, set_offline

NAME = "harbour/logs"
PATIENCE = 20  # seconds, which only a failing test waits


def streaming(source, window, **keys):
    """A batch is one document. The tokenizer knows only the characters that the source has now."""
    keys |= {"data__shuffle_window": window, "data__validation_fraction": 0, "train__batch_size": 1}
    mixture = [{"source": str(source), "streaming": True}]
    return plan("tiny", None, data__mixture=mixture, data__batching="padded", data__seq_len=96, **keys).data


def in_order(path, texts, window):
    data = streaming(write_jsonl(path, sentences(100)), window, data__shuffle=False)
    write_jsonl(path, texts)
    return data


def take(data, count, state=None):
    with contextlib.closing(data.batches(state)) as batches:
        texts = [data.tokenizer.decode(x.inputs[x.segments > 0]) for x in itertools.islice(batches, count)]
        return texts, json.loads(json.dumps(batches.get_state()))


def watch_encoder(monkeypatch, awaited):
    """Each call's number of documents, and an event for when there have been `awaited` in all."""
    calls, reached, encode = [], threading.Event(), Encoder.examples

    def watched(self, documents):
        calls.append(len(documents))
        if sum(calls) >= awaited:
            reached.set()
        return encode(self, documents)

    monkeypatch.setattr(Encoder, "examples", watched)
    return calls, reached


def test_the_next_window_is_tokenised_in_blocks_before_it_is_asked_for(tmp_path, monkeypatch):
    window = 4 * streamed.BLOCK_DOCUMENTS
    data = streaming(write_jsonl(tmp_path / "a.jsonl", sentences(100) * 20), window)
    calls, reached = watch_encoder(monkeypatch, 2 * window)
    with contextlib.closing(data.batches()) as batches:
        next(batches)
        assert reached.wait(PATIENCE)
    assert set(calls) == {streamed.BLOCK_DOCUMENTS}
    assert sum(calls) <= 2 * window + streamed.BLOCK_DOCUMENTS


def test_a_block_of_long_documents_ends_early(tmp_path, monkeypatch):
    monkeypatch.setattr(streamed, "BLOCK_CHARACTERS", 100)
    data = in_order(tmp_path / "a.jsonl", ["the " * 10] * 60, window=8)
    calls, _ = watch_encoder(monkeypatch, 0)
    take(data, 1)
    assert set(calls) == {3}


def test_the_state_is_that_of_the_last_document_given_out(tmp_path, capsys):
    texts = sentences(12)
    data = in_order(tmp_path / "a.jsonl", [*texts[:2], "\N{SNOWMAN}", "", *texts[2:]], window=8)
    first, state = take(data, 3)
    assert first == texts[:3]  # the block's other documents outlive the unknown character
    assert state["streams"][0]["row"] == 5
    assert capsys.readouterr().err.count("Such documents are skipped") == 1
    assert take(data, 12, state)[0] == texts[3:] + texts[:3]


def test_a_bad_row_is_an_error_only_when_its_turn_comes(tmp_path, monkeypatch):
    data = in_order(tmp_path / "a.jsonl", sentences(1), window=8)
    rows = [{"text": text} for text in [*sentences(3), 7]]
    monkeypatch.setattr(datasets.IterableDataset, "__iter__", lambda self: (row for row in rows))
    assert take(data, 3)[0] == sentences(3)
    with pytest.raises(UserError, match="row 4"):
        take(data, 4)


def test_closing_does_not_wait_for_the_retries_of_rows_read_ahead(tmp_path, monkeypatch):
    data = in_order(tmp_path / "a.jsonl", sentences(1), window=8)
    drops = []
    dropped = threading.Event()

    def dropping(self):
        if not drops:
            yield from ({"text": text} for text in sentences(8))
        drops.append(1)
        dropped.set()
        raise ConnectionError("reset by peer") if len(drops) == 1 else ValueError("retried")

    monkeypatch.setattr(streams, "FIRST_PAUSE", PATIENCE)
    monkeypatch.setattr(datasets.IterableDataset, "__iter__", dropping)
    with contextlib.closing(data.batches()) as batches:
        next(batches)
        assert dropped.wait(PATIENCE)
    assert len(drops) == 1


def topics(folder, sizes):
    """A shard for each size, whose rows begin with its letter."""
    shards = [[f"{letter} {i}" for i in range(size)] for letter, size in zip("abcdefghi", sizes)]
    for number, texts in enumerate(shards):
        write_jsonl(folder / f"{number}.jsonl", texts)
    return list(itertools.chain(*shards))


def test_shards_are_shuffled_and_interleaved_by_the_seed(tmp_path):
    texts = topics(tmp_path, [12] * 8)
    firsts = []
    for seed in (0, 1):
        drawn, _ = take(streaming(tmp_path, window=4, seed=seed), 2 * len(texts))
        assert sorted(drawn[: len(texts)]) == sorted(drawn[len(texts) :]) == sorted(texts)
        firsts += [frozenset(text[0] for text in drawn[at : at + 4]) for at in (0, len(texts))]
    assert set(map(len, firsts)) == {4}
    assert firsts[0] != firsts[2] and firsts[0] != firsts[1]
    for keys in ({"data__shuffle_shards": 0}, {"data__shuffle": False}):
        assert take(streaming(tmp_path, window=1, **keys), 20)[0] == texts[:20]


def test_interleaved_shards_of_any_sizes_resume_exactly(tmp_path):
    texts = topics(tmp_path, [5, 1, 9, 2, 3])
    data = streaming(tmp_path, window=1, data__shuffle_shards=3)
    unbroken, resumed, state = take(data, 2 * len(texts))[0], [], None
    while len(resumed) < len(unbroken):
        drawn, state = take(data, 1, state)
        resumed += drawn
    assert resumed == unbroken and sorted(unbroken) == sorted(texts * 2)


def test_a_stream_is_validated_on_several_shards_whatever_the_seed_or_on_a_named_split(tmp_path):
    def held(**keys):
        mixture = [{"source": str(tmp_path), "streaming": True}]
        splits = plan("tiny", None, data__mixture=mixture, data__max_validation_rows=8, **keys).data.splits
        return [document.text for document in splits.parts[0].validation.read()]

    topics(tmp_path, [100] * 4)
    first = held(seed=0, data__split_seed=0)
    assert first == held(seed=1, data__split_seed=0) and len({text[0] for text in first}) > 1
    write_jsonl(tmp_path / "test.jsonl", ["t 1", "t 2"])
    assert held(data__validation_split="test") == ["t 1", "t 2"]


def test_no_row_of_a_validation_file_in_a_streamed_folder_is_trained_on(tmp_path):
    texts = topics(tmp_path, [10, 10])
    keys = {"data__validation": str(tmp_path / "0.jsonl"), "data__max_validation_rows": 2}
    data = streaming(tmp_path, window=2, **keys)
    assert len(data.validation[""]) == 2
    assert set(take(data, 30)[0]) == set(texts[10:])


def test_a_stream_that_is_left_open_ends_with_the_process_in_silence(tmp_path):
    (tmp_path / "a.parquet").write_bytes(parquet(sentences(100) * 20))
    program = f"""
import threading
from jaxlm.data.options import DataConfig
from jaxlm.data.prefetch import Prefetcher
from jaxlm.data.read.streams import Position, read_rows
closing = threading.Event()
rows = Prefetcher(read_rows(DataConfig(train={str(tmp_path)!r}), Position(), closing), None, 2, closing)
print(next(rows).cells["text"])
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert (ended.returncode, ended.stdout.strip(), ended.stderr) == (0, sentences(1)[0], "")


def shards_of(texts, write=jsonl):
    return {f"data/train-0000{i}-of-00002.{write.__name__}": write(texts[i * 6 : i * 6 + 6]) for i in range(2)}


def first_texts(count=99, revision=None, **options):
    config = DataConfig(**{"train": NAME} | options)
    start = streams.start_of(config, revision)
    return [x.text for x in streams.first_documents(config, Columns.of(config, False), count, start).read()]


@pytest.mark.parametrize("write", [jsonl, parquet])
def test_a_repository_that_changes_is_resumed_at_its_old_commit(write, hub):
    hub.publish(NAME, shards_of(sentences(12), write))
    data = streaming(NAME, window=4)
    unbroken, _ = take(data, 28)  # into a third pass
    states = {before: take(data, before)[1] for before in (2, 9)}
    hub.publish(NAME, shards_of(sentences(12)[::-1], write))
    for before, state in states.items():
        assert take(streaming(NAME, window=4), 28 - before, state)[0] == unbroken[before:]


def test_resuming_fetches_no_shard_that_was_finished(hub):
    texts = sentences(60)
    hub.publish(NAME, {f"train-{i}.jsonl": jsonl(texts[i * 10 : i * 10 + 10]) for i in range(6)})
    data = streaming(NAME, window=2, data__shuffle=False)
    _, state = take(data, 43)
    hub.downloads.clear()
    assert take(data, 2, state)[0] == texts[43:45]
    # datasets takes the columns' types from the first.
    assert set(hub.downloads) <= {"train-0.jsonl", "train-4.jsonl", "train-5.jsonl"}


def test_local_files_that_changed_get_a_warning(tmp_path, capsys):
    path = write_jsonl(tmp_path / "a.jsonl", sentences(5))
    _, state = take(streaming(path, window=2), 1)
    for count in (5, 6):
        take(streaming(write_jsonl(path, sentences(count)), window=2), 1, state)
        assert ("have changed" in capsys.readouterr().err) == (count == 6)


def test_the_subset_and_split_of_a_stream_are_chosen_or_their_choices_named(hub, tmp_path):
    splits = [{"split": name, "path": f"{name}.jsonl"} for name in ("train_sft", "test_sft")]
    configs = [{"config_name": "en", "data_files": splits}, {"config_name": "fr", "data_files": splits[1:]}]
    files = {"README.md": card(configs=configs), "train_sft.jsonl": jsonl(["a"]), "test_sft.jsonl": jsonl(["b"])}
    hub.publish(NAME, files)
    assert (first_texts(subset="en", split="train_sft"), first_texts(subset="fr")) == (["a"], ["b"])
    with pytest.raises(UserError, match=r'"subset" in data\.mixture to one of: en, fr'):
        first_texts()
    with pytest.raises(UserError, match=r'"split" in data\.mixture to one of: train_sft, test_sft'):
        first_texts(subset="en")
    for name in ("train", "test"):
        write_jsonl(tmp_path / f"{name}.jsonl", [name])
    assert first_texts(train=str(tmp_path), split="test") == ["test"]
    with pytest.raises(UserError, match="no split 'dev'"):
        first_texts(train=str(tmp_path), split="dev")


def test_a_stream_outlasts_a_busy_hub_but_does_not_wait_for_what_cannot_pass(hub, monkeypatch, capsys):
    monkeypatch.setattr(streams, "FIRST_PAUSE", 0)
    commit = hub.publish(NAME, shards_of(sentences(12)))
    hub.fail(429, 1, "/api/datasets")
    hub.fail(503, 7, "GET .*train-00001")
    assert first_texts(revision=commit) == sentences(12)
    assert "Retry 1 of 5" in capsys.readouterr().err

    commit = hub.publish(NAME, {"logs.py": "raise SystemExit"})
    with pytest.raises(UserError, match="scripts are no longer supported"):
        first_texts(revision=commit)
    assert "Retry" not in capsys.readouterr().err


@pytest.mark.parametrize("outage", ["offline", "down"])
def test_without_the_hub_a_stream_goes_on_from_the_cache_but_only_at_its_commit(outage, hub, monkeypatch):
    texts = sentences(12)
    hub.publish(NAME, shards_of(texts))
    datasets.load_dataset(NAME)  # which makes one file of the two
    data = streaming(NAME, window=2, data__shuffle=False)
    _, state = take(data, 8)
    hub.fail(503)
    set_offline(monkeypatch, outage == "offline")
    assert take(data, 6, state)[0] == texts[8:] + texts[:2]
    assert first_texts() == texts
    with pytest.raises(UserError, match="HF_HUB_OFFLINE" if outage == "offline" else "fffffff is not cached"):
        first_texts(revision="f" * 40, retries=0)
