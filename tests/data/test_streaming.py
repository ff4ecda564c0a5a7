import contextlib
import itertools
import json
import threading
import types

import datasets
import pytest

from jaxlm.data import mixture, streaming
from jaxlm.data.options import DataConfig
from jaxlm.data.read.documents import Columns
from jaxlm.data.text.encoding import Encoder
from jaxlm.errors import UserError
from tests.helpers import plan, sentences, write_jsonl
from tests.stand_in_hub import card, jsonl, parquet, set_offline

NAME = "harbour/logs"
PATIENCE = 20  # seconds, which only a failing test waits


class Watched(Encoder):
    """Records how many documents each call had, and says when there have been `awaited` in all."""

    def __init__(self, tokenizer, limits):
        super().__init__(tokenizer, limits)
        self.calls = []
        self.awaited = 0
        self.reached = threading.Event()

    def __call__(self, documents):
        self.calls.append(len(documents))
        if sum(self.calls) >= self.awaited:
            self.reached.set()
        return super().__call__(documents)


def stream_of(path, texts, window):
    """The stream's tokenizer knows only the characters of `sentences`."""
    write_jsonl(path, sentences(100))
    sources = [{"source": str(path), "streaming": True}]
    data = plan("tiny", None, data__mixture=sources, data__shuffle_window=window, data__validation_fraction=0).data
    write_jsonl(path, texts)
    (part,) = data.texts.parts
    return streaming.Stream(part.config, part.columns, Watched(data.tokenizer, data.limits), data.texts.is_held)


def read(stream, examples, count):
    return [stream.encoder.tokenizer.decode(example.ids) for example in itertools.islice(examples, count)]


def test_the_next_window_is_tokenised_in_blocks_before_it_is_asked_for(tmp_path):
    window = 4 * streaming.BLOCK_DOCUMENTS
    stream = stream_of(tmp_path / "a.jsonl", sentences(100) * 20, window)
    stream.encoder.awaited = 2 * window
    with contextlib.closing(iter(mixture.stream_pieces(stream, window, seed=0, shuffle=True))) as pieces:
        next(pieces)
        assert stream.encoder.reached.wait(PATIENCE)
    assert set(stream.encoder.calls) == {streaming.BLOCK_DOCUMENTS}
    assert sum(stream.encoder.calls) <= 2 * window + streaming.BLOCK_DOCUMENTS


def test_a_block_of_long_documents_ends_early(tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "BLOCK_CHARACTERS", 100)
    stream = stream_of(tmp_path / "a.jsonl", ["the " * 10] * 60, window=8)
    with contextlib.closing(iter(stream)) as examples:
        next(examples)
    assert set(stream.encoder.calls) == {3}


def test_the_state_is_that_of_the_last_example_given_out(tmp_path, capsys):
    texts = sentences(12)
    stream = stream_of(tmp_path / "a.jsonl", [*texts[:2], "\N{SNOWMAN}", "", *texts[2:]], window=8)
    with contextlib.closing(iter(stream)) as examples:
        assert read(stream, examples, 3) == texts[:3]  # the block's other documents outlive the unknown character
        state = json.loads(json.dumps(examples.get_state()))
    assert state["rows"] == 5
    assert capsys.readouterr().err.count("Such documents are skipped") == 1
    with contextlib.closing(iter(stream)) as examples:
        examples.set_state(state)
        assert read(stream, examples, 12) == texts[3:] + texts[:3]


def test_a_bad_row_is_an_error_only_when_its_turn_comes(tmp_path, monkeypatch):
    stream = stream_of(tmp_path / "a.jsonl", sentences(1), window=8)
    rows = [{"text": text} for text in [*sentences(3), 7]]
    monkeypatch.setattr(datasets.IterableDataset, "__iter__", lambda self: (row for row in rows))
    with contextlib.closing(iter(stream)) as examples:
        assert read(stream, examples, 3) == sentences(3)
        with pytest.raises(UserError, match="row 4"):
            next(examples)


def test_closing_does_not_wait_for_the_retries_of_rows_read_ahead(tmp_path, monkeypatch):
    stream = stream_of(tmp_path / "a.jsonl", sentences(1), window=8)
    drops = []
    dropped = threading.Event()

    def dropping(self):
        if not drops:
            yield from ({"text": text} for text in sentences(8))
        drops.append(1)
        dropped.set()
        raise ConnectionError("reset by peer") if len(drops) == 1 else ValueError("retried")

    monkeypatch.setattr(streaming, "FIRST_PAUSE", PATIENCE)
    monkeypatch.setattr(datasets.IterableDataset, "__iter__", dropping)
    with contextlib.closing(iter(stream)) as examples:
        next(examples)
        assert dropped.wait(PATIENCE)
    assert len(drops) == 1


def shards_of(texts, write=jsonl):
    return {f"data/train-0000{i}-of-00002.{write.__name__}": write(texts[i * 6 : i * 6 + 6]) for i in range(2)}


def first_texts(count=99, revision=None, **options):
    config = DataConfig(**{"train": NAME} | options)
    return [x.text for x in streaming.first_documents(config, Columns.of(config, False), count, revision).read()]


@pytest.fixture
def from_hub(hub, tmp_path):
    """Makes streams of the Hub's NAME."""
    local = stream_of(tmp_path / "a.jsonl", [], window=4)
    config = DataConfig(train=NAME, shuffle_window=4)
    return lambda **options: streaming.Stream(config, local.columns, local.encoder, local.is_held, **options)


@pytest.mark.parametrize("write", [jsonl, parquet])
@pytest.mark.parametrize("before", [0, 2, 7])
def test_a_repository_that_changes_is_resumed_at_its_old_commit(before, write, hub, from_hub):
    def take(count, state=None):
        with contextlib.closing(iter(mixture.stream_pieces(from_hub(), 4, seed=0, shuffle=True))) as pieces:
            if state is not None:
                pieces.set_state(state)
            return [x.inputs.tolist() for x in itertools.islice(pieces, count)], json.dumps(pieces.get_state())

    hub.publish(NAME, shards_of(sentences(12), write))
    unbroken, _ = take(28)  # into a third pass
    _, state = take(before)
    hub.publish(NAME, shards_of(sentences(24)[12:], write))
    assert take(28 - before, json.loads(state))[0] == unbroken[before:]


def test_a_revision_may_be_given_and_a_state_without_one_still_opens(hub, from_hub):
    texts = sentences(12)
    commit = hub.publish(NAME, shards_of(texts))
    assert streaming.revision_of(DataConfig(train=NAME)) == commit
    dataset = datasets.load_dataset(NAME, split="train", streaming=True)  # as jaxlm 0.1 opened it
    list(itertools.islice(dataset, 7))
    hub.publish(NAME, shards_of(texts[::-1]))
    assert (first_texts(revision=commit), first_texts()) == (texts, texts[::-1])
    stream = from_hub(revision=commit)
    with contextlib.closing(iter(stream)) as examples:
        examples.set_state({"rows": 7, "dataset": dataset.state_dict()})
        assert read(stream, examples, 7) == texts[7:] + texts[:2]


def test_local_files_that_changed_get_a_warning(tmp_path, capsys):
    stream = stream_of(tmp_path / "a.jsonl", sentences(5), window=2)
    assert streaming.revision_of(stream.config) is None
    with contextlib.closing(iter(stream)) as examples:
        next(examples)
        state = examples.get_state()
    for count in (5, 6):
        write_jsonl(tmp_path / "a.jsonl", sentences(count))
        with contextlib.closing(iter(stream)) as examples:
            examples.set_state(state)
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


def test_a_stream_waits_as_the_hub_asks_but_not_for_what_cannot_pass(hub):
    config = DataConfig(train=NAME)
    commit = hub.publish(NAME, shards_of(sentences(12)))
    hub.fail(429, 1, "/api/datasets", {"Retry-After": "240"})
    hub.fail(503, 7, "GET .*train-00001")
    pauses = []
    give_up = types.SimpleNamespace(wait=pauses.append)
    reader = streaming.StreamReader(config, Columns.of(config, False), None, give_up, commit)
    assert [document.text for document in reader] == sentences(12)
    assert pauses[0] == 240 and len(pauses) > 1

    hub.publish(NAME, {"logs.py": "raise SystemExit"})
    hub.requests.clear()
    with pytest.raises(UserError, match="scripts are no longer supported"):
        first_texts(retries=1)
    assert sum(path.endswith("logs.py") for path in hub.requests) == 2  # HEAD and GET, once


def test_offline_a_stream_is_read_from_the_cache_at_its_commit(hub, monkeypatch):
    commit = hub.publish(NAME, shards_of(sentences(12)))
    datasets.load_dataset(NAME)
    set_offline(monkeypatch)
    assert first_texts() == first_texts(revision=commit) == sentences(12)
    with pytest.raises(UserError, match="HF_HUB_OFFLINE"):
        first_texts(revision="f" * 40)
