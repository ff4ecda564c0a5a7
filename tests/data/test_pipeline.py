import collections
import contextlib
import itertools
import json
import shutil
import threading

import datasets
import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxlm.data.batch import Shape, first_fit
from jaxlm.data.packing import evaluation_batches
from jaxlm.data.read import readers, streams
from jaxlm.errors import TrainingError, UserError
from tests.helpers import plan, sentences, write_jsonl


def take(data, count, state=None):
    with contextlib.closing(data.batches(state)) as batches:
        return list(itertools.islice(batches, count)), batches.get_state()


def pairs_in(batches):
    return collections.Counter(
        pair for x in batches for pair in zip(x.inputs[x.weights > 0].tolist(), x.targets[x.weights > 0].tolist())
    )


def pairs_of(corpus):
    examples = [corpus[i] for i in range(len(corpus))]
    pairs = (zip(x.ids[:-1].tolist(), (x.ids if x.labels is None else x.labels)[1:].tolist()) for x in examples)
    return collections.Counter(pair for pair in itertools.chain(*pairs) if pair[1] >= 0)


def texts_of(data, corpus):
    return [data.tokenizer.decode(corpus[i].ids) for i in range(len(corpus))]


def texts_in(data, batches):
    """Of padded batches whose documents fit in a row."""
    rows = (row for x in batches for row in zip(x.inputs[0], x.segments[0]))
    return [data.tokenizer.decode(ids[segments > 0]) for ids, segments in rows]


def test_a_continuous_text_is_validated_on_its_end_and_gets_no_eos(text_file):
    data, text = plan("tiny", text_file).data, text_file.read_text()
    cut = int(0.9 * len(text))
    assert texts_of(data, data.train[""]) + texts_of(data, data.validation[""]) == [text[:cut], text[cut:]]
    assert data.tokenizer.size == len(set(text))
    windows = texts_in(data, take(data, 5)[0])
    assert len(set(windows)) > 15 and all(len(window) == 16 and window in text[:cut] for window in windows)


def test_the_split_is_seeded_and_keeps_copies_together(tmp_path):
    path, splits = write_jsonl(tmp_path / "a.jsonl", sentences(50) * 2), []
    for seed in (0, 1):
        data = plan("tiny", path, seed=seed).data
        train, validation = (set(texts_of(data, corpus[""])) for corpus in (data.train, data.validation))
        assert (len(train), len(validation), train | validation) == (45, 5, set(sentences(50)))
        splits.append(validation)
    assert splits[0] != splits[1]


def test_tokens_are_cached_until_the_file_changes(tmp_path, monkeypatch):
    path = write_jsonl(tmp_path / "a.jsonl", sentences(20))
    first = plan("tiny", path).data.fingerprints
    with monkeypatch.context() as patch:
        patch.delattr(readers, "read_rows")
        assert plan("tiny", path).data.fingerprints == first
    assert plan("tiny", write_jsonl(path, sentences(21))).data.fingerprints != first


@pytest.mark.parametrize("streamed", [False, True])
def test_file_hashes_follow_the_bytes_and_not_the_place_or_the_tokens(streamed, tmp_path):
    def data_of(path):
        return mixed([{"source": str(path), "streaming": streamed}])

    path = write_jsonl(tmp_path / "a.jsonl", sentences(20))
    first = data_of(path)
    hashes = first.file_hashes()
    assert data_of(shutil.copy(path, tmp_path / "b.jsonl")).file_hashes() == hashes
    path.write_text(path.read_text().replace('"text": ', '"text" :'))
    assert data_of(path).fingerprints == first.fingerprints
    assert not set(data_of(path).file_hashes().values()) & set(hashes.values())


@pytest.mark.parametrize(
    ("kind", "batching"),
    [
        *itertools.product(["text", "documents"], ["packed", "streams", "padded"]),
        ("pairs", "packed"),
        ("pairs", "padded"),
    ],
)
def test_each_epoch_has_every_target_once(kind, batching, request):
    path = request.getfixturevalue(f"{kind}_file")
    data = plan("mingru", path, data__batching=batching, data__seq_len=40, train__accumulation_steps=2).data
    batches, steps = take(data, 2 * data.steps_per_epoch)[0], data.steps_per_epoch
    assert pairs_in(batches[:steps]) == pairs_in(batches[steps:]) == pairs_of(data.train[""])
    assert (kind, batching) == ("text", "streams") or not np.array_equal(batches[0].inputs, batches[steps].inputs)
    assert pairs_in(evaluation_batches(data.train[""], data.shape, 3, pack=True)) == pairs_of(data.train[""])


@pytest.mark.parametrize("mixed", [False, True])
def test_each_row_continues_its_own_stream_and_restarts_with_each_document(mixed, documents_file):
    source = {"data__mixture": [{"source": str(documents_file)}]} if mixed else {}
    data = plan("mingru", None if mixed else documents_file, **source).data
    inputs, targets, _, _, positions = jax.tree.map(lambda *x: np.concatenate(x, -1)[0], *take(data, 12)[0])[:5]
    goes_on = targets[:, :-1] != data.tokenizer.eos_id
    np.testing.assert_array_equal(inputs[:, 1:][goes_on], targets[:, :-1][goes_on])
    np.testing.assert_array_equal(positions[:, 1:], np.where(goes_on, positions[:, :-1] + 1, 0))
    assert not positions[:, 0].any()


def test_padded_batches_come_in_few_lengths(tmp_path):
    rows = [{"prompt": "a", "completion": "b" * length} for length in [*range(1, 36), 50, 60]]
    changes = {"data__seq_len": 128, "data__length_buckets": 3, "data__validation_fraction": 0, "train__batch_size": 2}
    data = plan("gpt2", write_jsonl(tmp_path / "a.jsonl", rows), **changes).data
    assert {batch.inputs.shape for batch in take(data, 38)[0]} == {(1, 2, 16), (1, 2, 32), (1, 2, 64)}


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(1, 9), st.integers(0, 12)), max_size=200))
def test_packing_places_every_piece_once_and_overfills_no_row(sizes):
    rows = list(first_fit(sizes, Shape(9, 12)))
    assert sorted(itertools.chain(*rows)) == list(range(len(sizes)))
    assert all((np.sum([sizes[i] for i in row], 0) <= (9, 12)).all() for row in rows)


@pytest.fixture
def shards(tmp_path):
    """Two sources: JSON shards whose texts end in "j", and parquet shards whose texts end in "p"."""
    for i in range(2):
        write_jsonl(tmp_path / f"{i}.jsonl", [f"{text}j" for text in sentences(15, seed=i)])
        datasets.Dataset.from_dict({"content": [f"{text}p" for text in sentences(25, seed=i)]}).to_parquet(
            tmp_path / f"{i}.parquet", batch_size=7
        )
    return [
        {"source": str(tmp_path / "*.jsonl"), "name": "json", "weight": 3, "streaming": True},
        {"source": str(tmp_path / "*.parquet"), "name": "parquet", "text_column": "content", "streaming": True},
    ]


def mixed(sources, **changes):
    changes = {"data__batching": "padded", "data__seq_len": 96, "data__shuffle_window": 8} | changes
    return plan("tiny", None, data__mixture=sources, **changes).data


def test_a_small_and_a_large_source_are_drawn_by_weight(tmp_path):
    small, large = (
        write_jsonl(tmp_path / f"{n}.jsonl", [x + end for x in sentences(n)]) for n, end in [(10, "s"), (1000, "l")]
    )
    data = mixed([{"source": str(small)}, {"source": str(large)}])
    batches, state = take(data, 100)
    assert collections.Counter(text[-1] for text in texts_in(data, batches)) == {"s": 200, "l": 200}
    assert data.realised_mix(state) == {"10.jsonl": 0.5, "1000.jsonl": 0.5}


@pytest.mark.parametrize("streamed", [False, True])
def test_an_empty_source_is_named(streamed, documents_file, tmp_path):
    (tmp_path / "nothing.jsonl").touch()
    with pytest.raises(UserError, match=r"nothing\.jsonl"):
        mixed([{"source": str(documents_file)}, {"source": str(tmp_path / "nothing.jsonl"), "streaming": streamed}])


@pytest.mark.parametrize("streamed", [False, True])
def test_validation_documents_never_reach_training_from_any_source(streamed, tmp_path):
    first, second = write_jsonl(tmp_path / "a.jsonl", sentences(30)), write_jsonl(tmp_path / "b.jsonl", sentences(90))
    data = mixed(
        [{"source": str(first), "streaming": streamed}, {"source": str(second), "streaming": streamed}],
        data__validation_fraction=0.3,
    )
    held = {text for corpus in data.validation.values() for text in texts_of(data, corpus)}
    assert len(held) >= 27
    assert set(texts_in(data, take(data, 60)[0])) == set(sentences(90)) - held


@pytest.mark.parametrize("streamed", [False, True])
def test_the_cap_the_length_filter_and_truncation(streamed, documents_file):
    source = {"source": str(documents_file), "max_rows": 20, "streaming": streamed}
    data = mixed([source], data__min_tokens=21, data__truncate=True, data__seq_len=30, data__validation_fraction=0)
    assert set(texts_in(data, take(data, 15)[0])) == {text[:30] for text in sentences(20) if len(text) >= 20}


@pytest.mark.parametrize("batching", ["padded", "packed"])
def test_streams_resume_exactly_from_json(batching, shards, documents_file):
    data = mixed([*shards, {"source": str(documents_file)}], data__batching=batching)
    unbroken, resumed, state = take(data, 60)[0], [], None
    for count in (0, 1, 9, 20, 30):
        batches, state = take(data, count, state)
        resumed, state = resumed + batches, json.loads(json.dumps(state))
    jax.tree.map(np.testing.assert_array_equal, resumed, unbroken)


def test_a_dropped_stream_is_reopened_a_bounded_number_of_times(shards, monkeypatch, capsys):
    data = mixed(shards, data__retries=2)
    expected, iterate = take(data, 20)[0], datasets.IterableDataset.__iter__
    rows = collections.defaultdict(lambda: itertools.count(1))  # by thread: each stream has its own

    def flaky(self, every):
        for row in iterate(self):
            if next(rows[threading.get_ident()]) % every == 0:
                raise ConnectionError("reset by peer")
            yield row

    monkeypatch.setattr(streams, "FIRST_PAUSE", 0)
    monkeypatch.setattr(datasets.IterableDataset, "__iter__", lambda self: flaky(self, 17))
    jax.tree.map(np.testing.assert_array_equal, take(data, 20)[0], expected)
    assert capsys.readouterr().err.count("Retry 1 of 2") >= 4
    monkeypatch.setattr(datasets.IterableDataset, "__iter__", lambda self: flaky(self, 1))
    with pytest.raises(TrainingError, match="reset by peer"):
        take(data, 1)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("pattern", ["{}.jsonl", "{}/0.jsonl", "data/{}-00000-of-00001.jsonl"])
def test_a_folder_with_named_splits_is_trained_on_its_training_split_alone(pattern, streamed, tmp_path):
    for split in ("train", "validation", "test"):
        (path := tmp_path / pattern.format(split)).parent.mkdir(exist_ok=True)
        write_jsonl(path, [f"{split} {i}" for i in range(10)])
    data = mixed([{"source": str(tmp_path), "streaming": streamed}])
    assert {text.split()[0] for text in texts_in(data, take(data, 10)[0])} == {"train"}
    (held,) = data.validation.values()
    assert {text.split()[0] for text in texts_of(data, held)} == {"train" if streamed else "validation"}


def test_a_validation_file_in_the_training_folder_is_not_trained_on(tmp_path, capsys):
    write_jsonl(tmp_path / "a.jsonl", ["seen"])
    held = str(write_jsonl(tmp_path / "b.jsonl", ["unseen"]))
    data = plan("tiny", tmp_path, data__validation=held).data
    assert texts_of(data, data.train[""]) == ["seen"] and "Warning" not in capsys.readouterr().err
    plan("tiny", held, data__validation=held)
    assert "is also the validation data" in capsys.readouterr().err


def test_holding_out_most_of_the_text_gives_a_warning(tmp_path, capsys):
    (tmp_path / "short.txt").write_text("short " * 10)
    (tmp_path / "long.txt").write_text("long " * 500)
    outcomes = set()
    for seed in range(6):
        held = plan("tiny", tmp_path, seed=seed).data.validation[""].lengths.sum()
        outcomes.add((held, "98% of the tokens" in capsys.readouterr().err))
    assert outcomes == {(60, False), (2500, True)}


def test_a_high_cap_on_validation_rows_does_not_hold_out_more_of_a_stream(documents_file):
    data = mixed([{"source": str(documents_file), "streaming": True}], data__max_validation_rows=10_000)
    assert [len(corpus) for corpus in data.validation.values()] == [6]


def test_a_streamed_file_may_have_brackets_in_its_name_but_not_other_columns(tmp_path):
    path = write_jsonl(tmp_path / "a[1].jsonl", sentences(20))
    assert len(mixed([{"source": str(path), "streaming": True}]).validation[path.name]) == 2
    write_jsonl(tmp_path / "b.jsonl", [{"text": "the cat.", "url": "x"}])
    with pytest.raises(UserError, match="all have the same columns"):
        mixed([{"source": str(tmp_path), "streaming": True}])


def test_a_prefix_without_prompts_is_refused(text_file):
    with pytest.raises(UserError, match=r"data\.prefix goes before prompts"):
        plan("tiny", text_file, data__prefix="the ")


@pytest.mark.parametrize("key", ["model__pretrained", "tokenizer__name"])
def test_rows_get_an_eos_though_the_tokenizer_was_made_without_one(key, trained, pairs_file):
    data = plan("tiny", pairs_file, data__seq_len=16, **{key: str(trained / "model")}).data
    assert data.tokenizer.eos_id in np.concatenate([example.labels for example in data.train[""]]).tolist()
