"""Token shards, against plain loops over their ids and against the same documents as text."""

import collections
import itertools
import resource
import tracemalloc

import datasets
import numpy as np
import pytest

import jaxlm
from jaxlm.data.packing import Shuffle
from jaxlm.data.prepared import save_prepared
from jaxlm.data.text.tokenizer import Tokenizer
from jaxlm.data.text.vocabulary import from_merges
from jaxlm.errors import TrainingError, UserError
from tests.data.test_pipeline import take
from tests.helpers import assert_same_run, char_tokenizer, plan, sentences, small_lm, train, train_flags, write_jsonl
from tests.training.test_processes import assert_one_curve, finish_hosts, start_hosts

TOKENIZER = char_tokenizer()
EOS = TOKENIZER.eos_id
TEXTS = sentences(60)
DOCUMENTS = [[*ids.tolist(), EOS] for ids in TOKENIZER.encode(TEXTS)]
IDS = list(itertools.chain(*DOCUMENTS))


def write(path, ids, form="uint16"):
    """`form` is a dtype, or the model that llm.c writes a header for."""
    path.parent.mkdir(exist_ok=True)
    headers = {"gpt-2": (20240520, 1, "uint16"), "llama-3": (20240801, 7, "uint32")}
    if path.suffix == ".npy":
        np.save(path, np.array(ids, form))
    elif form in headers:
        magic, version, dtype = headers[form]
        header = np.array([magic, version, len(ids)] + [0] * 253, np.int32)
        path.write_bytes(header.tobytes() + np.array(ids, dtype).tobytes())
    else:
        np.array(ids, form).tofile(path)
    return path


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    TOKENIZER.save(folder)
    return {"tokenizer__name": str(folder), "data__batching": "auto"}


def segments_in(batches):
    """Each segment's inputs, its targets that count, and its positions."""
    for batch in batches:
        for inputs, targets, weights, segments, positions in zip(*(x[0] for x in batch[:5])):
            for own in (segments == n for n in range(1, segments.max() + 1)):
                yield inputs[own].tolist(), targets[own & (weights > 0)].tolist(), positions[own].tolist()


def pairs_within(documents):
    return collections.Counter(pair for ids in documents for pair in itertools.pairwise(ids))


def epoch_pairs(data):
    segments = segments_in(take(data, data.steps_per_epoch)[0])
    return collections.Counter(pair for inputs, targets, _ in segments for pair in zip(inputs, targets))


@pytest.mark.parametrize(
    ("name", "form", "more"),
    [
        ("a.bin", "uint16", {}),
        ("a.bin", "uint32", {"data__token_dtype": "uint32"}),
        ("a.bin", "gpt-2", {}),
        ("a.bin", "llama-3", {"data__shuffle": False}),
        ("a.npy", "int64", {}),
        ("a.npy", ">u2", {}),
    ],
)
def test_an_epoch_has_each_target_once_and_eos_parts_the_documents(name, form, more, keys, tmp_path):
    data = plan("tiny", write(tmp_path / name, IDS, form), data__validation_fraction=0, **keys | more).data
    assert epoch_pairs(data) == pairs_within(DOCUMENTS)
    assert not data.has_single_documents
    for inputs, _, positions in segments_in(take(data, data.steps_per_epoch)[0]):
        assert EOS not in inputs[:-1] and positions == list(range(len(inputs)))


def test_a_large_vocabulary_is_read_as_uint32(tmp_path):
    Tokenizer.from_backend(from_merges({chr(0x10000 + i): i for i in range(2**16 + 1)}, [])).save(tmp_path)
    ids = list(range(2**16 - 40, 2**16 + 1))
    path = write(tmp_path / "a.bin", ids, "uint32")
    data = plan("tiny", path, tokenizer__name=str(tmp_path), data__validation_fraction=0).data
    assert data.train[""][0].ids.tolist() == ids


def test_a_shard_with_no_eos_gives_the_batches_of_its_text(keys, tmp_path):
    (tmp_path / "a.txt").write_text(text := " ".join(TEXTS))
    write(tmp_path / "a.bin", TOKENIZER.encode([text])[0])
    shard, text = (plan("tiny", tmp_path / name, **keys).data for name in ("a.bin", "a.txt"))
    assert shard.batching == "windows"
    assert list(segments_in(take(shard, 3)[0])) == list(segments_in(take(text, 3)[0]))
    assert shard.validation[""][0].ids.tolist() == text.validation[""][0].ids.tolist()


@pytest.mark.parametrize("source", ["folder", "glob", "nanogpt"])
def test_folders_and_globs_give_their_splits(source, keys, tmp_path, capsys):
    parts = DOCUMENTS[:20], DOCUMENTS[20:50], DOCUMENTS[50:]
    names = "fineweb_train_000001.bin", "fineweb_train_000002.bin", "fineweb_val_000000.bin"
    if source == "nanogpt":
        names = "train.bin", "train_2.bin", "val.bin"
    paths = [write(tmp_path / x, list(itertools.chain(*ids)), "gpt-2") for x, ids in zip(names, parts)]
    more = {"data__validation": str(paths[2])} if source == "glob" else {}
    if source == "nanogpt":
        (tmp_path / "input.txt").write_text("the text that they were made from")
    data = plan("tiny", tmp_path / "*.bin" if more else tmp_path, **keys | more).data
    assert epoch_pairs(data) == pairs_within(DOCUMENTS[:50])
    assert [x.ids.tolist() for x in data.validation[""]] == DOCUMENTS[50:]
    assert ("input.txt" in capsys.readouterr().err) == (source == "nanogpt")


def test_arrays_beside_a_table_are_not_its_data(tmp_path, capsys):
    write_jsonl(tmp_path / "rows.jsonl", TEXTS)
    write(tmp_path / "train_labels.npy", range(60))
    assert len(plan("tiny", tmp_path).data.train[""]) == 54
    assert "train_labels.npy" in capsys.readouterr().err


def test_a_note_beside_shards_is_not_trained_on(tmp_path):
    write(tmp_path / "shard_000.bin", IDS)
    (tmp_path / "notes.txt").write_text("Tokenised on Monday.")
    with pytest.raises(UserError, match=r"both token shards.*notes\.txt.*glob"):
        plan("tiny", tmp_path)


def test_more_shards_than_file_handles(keys, tmp_path):
    documents = [[i % 30, i // 30, 1] for i in range(600)]  # with no EOS: a file's end parts them
    for i, ids in enumerate(documents):
        write(tmp_path / f"{i}.bin", ids)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        found = epoch_pairs(plan("tiny", tmp_path, data__validation_fraction=0, **keys).data)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert found == pairs_within(documents)


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_ten_billion_tokens_take_no_more_memory_than_a_few(lora_rank, keys, tmp_path):
    path = write(tmp_path / "a.bin", IDS)
    if lora_rank:  # which looks for untrained tokens in other data
        small_lm("transformer", n_layers=1).save(tmp_path / "base")
        keys = keys | {"model__pretrained": str(tmp_path / "base"), "model__lora_rank": lora_rank}
    take(plan("tiny", path, **keys).data, 1)  # for the imports
    with path.open("ab") as file:
        file.truncate(2 * 10**10)  # it is sparse
    tracemalloc.start()
    try:
        made = plan("tiny", path, train__steps=None, **keys)
        batches, _ = take(made.data, 2, {"step": made.steps - 2})
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 30e6 and batches[0].weights.all()
    assert made.steps == (10**10 - 10**6) // (4 * 16)
    assert len(made.data.validation[""][0].ids) == 10**6


@pytest.mark.parametrize("count", [1, 2, 255, 256, 257, 5000])
def test_the_shuffle_is_a_permutation(count):
    assert sorted(Shuffle(count, np.random.RandomState(count))) == list(range(count))


def test_each_epoch_and_seed_has_its_own_order(keys, tmp_path):
    path, starts = write(tmp_path / "a.bin", IDS), []
    for seed in (0, 1):
        data = plan("tiny", path, seed=seed, **keys).data
        starts += [take(data, 1, {"step": x})[0][0].inputs.tobytes() for x in (0, data.steps_per_epoch)]
    assert len(set(starts)) == 4
    order = list(Shuffle(5000, np.random.RandomState(0)))
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.05 and len(set(np.diff(order))) > 3000


@pytest.mark.parametrize("is_mixed", [False, True])
def test_carried_state_starts_afresh_after_each_eos(is_mixed, keys, tmp_path):
    path = write(tmp_path / "a.bin", IDS)
    more = {"data__batching": "streams", "data__validation_fraction": 0}
    if is_mixed:  # then a shard's rows are cut in two, by the ends of the other source's documents
        other = write_jsonl(tmp_path / "b.jsonl", ["AAA", "AAAAAA"])
        more["data__mixture"] = [{"source": str(path)}, {"source": str(other)}]
    batches, _ = take(plan("mingru", None if is_mixed else path, **keys | more).data, 25)
    inputs, positions = (np.concatenate([x[i][0] for x in batches], 1) for i in (0, 4))
    for row, places in zip(inputs.tolist(), positions.tolist()):
        for token, place, following in zip(row, places, places[1:]):
            expected = 0 if token == EOS else place + 1
            assert following == expected or (is_mixed and following == 0)
    assert positions.max() >= 15 and (inputs == EOS).sum() > 15


def test_a_mixture_with_shards_fills_its_rows_and_resumes(keys, tmp_path, documents_file):
    mixture = [{"source": str(write(tmp_path / "a.bin", IDS)), "weight": 3}, {"source": str(documents_file)}]
    data = plan("tiny", None, data__mixture=mixture, **keys).data
    whole, _ = take(data, 8)
    rest, _ = take(data, 5, take(data, 3)[1])
    assert list(segments_in(rest)) == list(segments_in(whole[3:]))
    assert all(x.segments.all() for x in whole) and set(data.validation) == {"a.bin", "documents.jsonl"}
    assert all(EOS not in inputs[:-1] for inputs, _, _ in segments_in(whole))


def test_a_run_resumes_exactly_on_moved_files_and_refuses_changed_ones(keys, tmp_path):
    path = write(tmp_path / "a.bin", IDS)
    whole = train("tiny", tmp_path / "whole", path, **keys)
    train("tiny", tmp_path / "broken", path, stop_after=2, **keys)
    train("tiny", tmp_path / "broken", path := path.rename(tmp_path / "moved.bin"), **keys)
    assert_same_run(tmp_path / "whole", tmp_path / "broken")
    scores = jaxlm.load(tmp_path / "whole").evaluate(path, split="validation")
    assert scores["loss"] == pytest.approx(whole.history.best_loss, abs=1e-5)

    write(path, [*IDS[:500], IDS[500] ^ 1, *IDS[501:]])
    with pytest.raises(UserError, match=r"has changed.*--new_data"):
        train("tiny", tmp_path / "broken", path, train__steps=7, **keys)
    assert train("tiny", tmp_path / "broken", path, new_data=True, train__steps=7, **keys).history.step == 7


@pytest.mark.slow
def test_two_hosts_train_as_one(keys, tmp_path, unoptimised_subprocesses):
    path = write(tmp_path / "a.bin", IDS)
    train("tiny", tmp_path / "one", path, **keys)
    finish_hosts(start_hosts(train_flags("tiny", tmp_path / "two", path, **keys)))
    assert_one_curve(tmp_path / "one", tmp_path / "two")


def test_batches_from_a_bucket_resume_with_another_cache(s3, keys, tmp_path, monkeypatch):
    for name, ids in (("a.bin", IDS[:700]), ("b.bin", IDS[700:1400]), ("held.bin", IDS[1400:])):
        s3.put(f"data/{name}", write(tmp_path / "data" / name, ids).read_bytes())
    s3.put("rows.jsonl", write_jsonl(tmp_path / "rows.jsonl", TEXTS).read_bytes())

    def data_in(root, cache):
        monkeypatch.setenv("JAXLM_CACHE", str(tmp_path / cache))
        mixture = [{"source": f"{root}/data/*.bin"}, {"source": f"{root}/rows.jsonl"}]
        return plan("tiny", None, data__mixture=mixture, data__validation=f"{root}/data/held.bin", **keys).data

    local, first, second = data_in(tmp_path, "0"), data_in(s3.url, "1"), data_in(s3.url, "2")
    assert len(first.train["*.bin"]) == 2  # the validation file is another copy, yet is left out
    assert local.fingerprints == first.fingerprints == second.fingerprints
    assert first.file_hashes() == second.file_hashes()
    resumed, _ = take(second, 3, take(first, 2)[1])
    assert list(segments_in(resumed)) == list(segments_in(take(local, 5)[0][2:]))


def test_scores_are_those_of_the_same_documents_as_text(tmp_path):
    lm, shard = small_lm("transformer"), write(tmp_path / "a.npy", IDS)
    table = write_jsonl(tmp_path / "a.jsonl", TEXTS)
    options = {"seq_len": 16, "max_rows": 40, "predictions": True}
    assert lm.evaluate(shard, **options) == lm.evaluate(table, **options)
    raw = write(tmp_path / "a.bin", IDS, "uint8")
    assert lm.evaluate(raw, token_dtype="uint8", **options) == lm.evaluate(table, **options)
    with pytest.raises(UserError, match="cannot apply to: text_column"):
        lm.evaluate(shard, text_column="body")


def test_prepare_writes_a_row_for_each_document(keys, tmp_path):
    data = plan("tiny", write(tmp_path / "a.bin", IDS), data__validation_fraction=0, **keys).data
    save_prepared(data, tmp_path / "out")
    assert list(datasets.load_from_disk(tmp_path / "out")["train"]["input_ids"]) == DOCUMENTS


def test_a_bad_id_deep_in_a_shard_stops_the_run_at_its_batch(keys, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxlm.data.text.corpus._SCANNED", 256)
    path = write(tmp_path / "a.bin", [*IDS[:300], 999, *IDS[300:]])
    with pytest.raises(TrainingError, match=r"step 4.*a\.bin, index 300.*id 999 is outside"):
        train("tiny", tmp_path / "run", path, data__shuffle=False, **keys | {"data__batching": "packed"})


def cut(path, size):
    path.write_bytes(path.read_bytes()[:size])
    return path


BAD_FILES = {
    r"a\.bin is truncated: it has 1,500 bytes": lambda x: cut(write(x / "a.bin", IDS, "gpt-2"), 1500),
    r"a\.bin is truncated: it has 40 bytes": lambda x: cut(write(x / "a.bin", IDS, "llama-3"), 40),
    r"a\.npy is truncated": lambda x: cut(write(x / "a.npy", IDS), 1500),
    r"Cannot read .*a\.npy": lambda x: cut(write(x / "a.npy", IDS), 20),
    r"truncated, or is not uint16": lambda x: cut(write(x / "a.bin", IDS), 1501),
    r"not uint16: every second id.*data\.token_dtype": lambda x: write(x / "a.bin", IDS, "uint32"),
    r"index 0, read with data\.token_dtype=uint16": lambda x: write(x / "a.bin", IDS[:1000], "uint8"),
    r"a\.npy, index 3: token id -1 is outside": lambda x: write(x / "a.npy", [1, 2, 3, -1, *IDS], "int32"),
    r"dtype float32": lambda x: write(x / "a.npy", IDS, "float32"),
    r"dtype object": lambda x: write(x / "a.npy", IDS, "object"),
    r"shape \(2, 3\)": lambda x: write(x / "a.npy", [[1, 2, 3]] * 2),
    r"Rename it to \.npy": lambda x: write(x / "a.npy", IDS).rename(x / "a.bin"),
    r"unknown version, 3": lambda x: write(x / "a.bin", [20240520, 3, 0], "int32"),
    r"a\.bin is empty": lambda x: write(x / "a.bin", []),
    r"too short": lambda x: write(x / "a.bin", [1, 2, 3]),
    r"no file or folder": lambda x: "missing.bin",
    r"another kind of file": lambda x: write_jsonl(x / "a.jsonl", TEXTS) and write(x / "a.bin", IDS).parent / "*",
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_is_named(message, keys, tmp_path):
    with pytest.raises(UserError, match=message):
        plan("tiny", BAD_FILES[message](tmp_path), **keys)


@pytest.mark.parametrize(
    ("recipe", "changes", "message"),
    [
        ("tiny", {"tokenizer__name": "char"}, "Set tokenizer.name"),
        ("tiny", {"data__truncate": True, "data__min_tokens": 3}, "cannot apply to: truncate, min_tokens"),
        ("tiny", {"data__encoding": "utf-16"}, "cannot apply to: encoding"),
        ("tiny", {"data__max_rows": 5}, "Replace max_rows"),
        ("tiny", {"data__max_validation_rows": 5}, "max_validation_tokens"),
        ("tiny", {"data__batching": "padded"}, "rules out data.batching=padded"),
        ("tiny", {"data__prefix": "a: "}, "data.prefix goes before prompts"),
        ("tiny", {"data__mixture": [{"source": "a.bin", "streaming": True}]}, "Turn streaming off"),
        ("pegasus", {}, "an encoder-decoder needs"),
        ("recursive", {"model__routing": "sequence"}, "a model that reads ahead"),
    ],
)
def test_a_key_that_cannot_apply_is_refused(recipe, changes, message, keys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = write(tmp_path / "a.bin", IDS)
    with pytest.raises(UserError, match=message):
        plan(recipe, None if "data__mixture" in changes else path, **keys | changes)


def test_a_key_that_only_other_sources_use_is_named(keys, tmp_path, documents_file, capsys):
    changes = {"data__validation": str(documents_file), "data__min_tokens": 3, "data__token_dtype": "uint32"}
    data = plan("tiny", write(tmp_path / "a.npy", IDS), **keys | changes).data
    assert "do not apply to: min_tokens" in capsys.readouterr().err
    assert any(line.startswith("Not used") and "data.token_dtype" in line for line in data.describe())
