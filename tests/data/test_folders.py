import json

import datasets
import pytest

from jaxlm.data.read.folders import file_splits
from jaxlm.errors import UserError
from tests.data.reading import read
from tests.helpers import assert_same_run, plan, sentences, train, write_jsonl
from tests.stand_in_hub import card, jsonl


def fill(folder, names):
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"text\n{name}\n" if name.lower().endswith(".csv") else name)
    return folder


def splits_of(folder):
    found = file_splits(str(folder)).items()
    return {split: " ".join(path.relative_to(folder).as_posix() for path in paths) for split, paths in found}


@pytest.mark.parametrize(
    "names",
    [
        "rafts-train.csv rafts-validation.csv rafts-test.csv",
        "a_training_1.csv a_training_2.csv a.dev.csv eval.csv",
        "v2/train/a.csv v2/train/test_of_oars.csv v2/val/a.csv",
        "data/train_sft-00000-of-00001.csv data/test_sft-00000-of-00001.csv",
        "train.csv test.csv contest.csv",
    ],
)
def test_a_folder_is_split_as_datasets_splits_it(names, tmp_path):
    folder = fill(tmp_path / "d", names)
    theirs = datasets.load_dataset_builder(str(folder)).config.data_files.items()
    assert file_splits(str(folder)) == {split: sorted(map(type(folder), files)) for split, files in theirs}


def test_names_that_only_partly_give_splits_lose_nothing_unsaid(tmp_path, capsys):
    assert splits_of(fill(tmp_path / "a", "Train.CSV Test.CSV more.csv")) == {"train": "Train.CSV", "test": "Test.CSV"}
    assert "more.csv (1 in all)" in capsys.readouterr().err
    assert splits_of(fill(tmp_path / "b", "rows.csv test.csv")) == {"train": "rows.csv", "test": "test.csv"}
    assert splits_of(fill(tmp_path / "c", "emma.txt night-train.txt")) == {"train": "emma.txt night-train.txt"}
    assert not capsys.readouterr().err
    assert splits_of(fill(tmp_path / "d", "acid-test.txt emma.txt")) == {"train": "acid-test.txt emma.txt"}
    assert "acid-test.txt" in capsys.readouterr().err
    assert list(file_splits(str(tmp_path / "a/T*"))) == ["train"]
    assert "Test.CSV" in capsys.readouterr().err
    with pytest.raises(UserError, match="named for the splits train and test"):
        splits_of(fill(tmp_path / "e", "train-test.csv val.csv"))


def test_a_split_answers_to_any_of_its_names(tmp_path):
    fill(tmp_path, "train.csv valid.csv test.csv")
    assert read(tmp_path, split="valid") == read(tmp_path, split="validation") == ["valid.csv"]


def test_a_test_split_validates_only_if_it_is_asked_to(tmp_path):
    def validated(source=tmp_path, **keys):
        splits = plan("tiny", source, **keys).data.splits
        (documents,) = splits.validation.values()
        name = splits.validation_split or splits.parts[0].validation_split
        return name, {document.text for document in documents.read()}

    train_file = write_jsonl(tmp_path / "train.jsonl", sentences(30))
    write_jsonl(tmp_path / "test.jsonl", ["a test"])
    name, texts = validated()
    assert name == "" and len(texts) == 3 and texts < set(sentences(30))
    with pytest.raises(UserError, match=r"Set data\.validation_split to one of: train, test"):
        validated(train_file, data__validation=str(tmp_path))
    for keys in ({"data__validation_split": "test"}, {"data__validate_on_test": True}):
        assert validated(**keys) == ("test", {"a test"})
        assert validated(train_file, data__validation=str(tmp_path), **keys) == ("test", {"a test"})
    write_jsonl(tmp_path / "dev.jsonl", ["a trial"])
    assert validated(data__validate_on_test=True) == ("validation", {"a trial"})


def test_a_stored_run_keeps_its_test_split_and_its_order_of_shards(tmp_path):
    for name in ("split/train", "split/test", "shards/0", "shards/1", "shards/2"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_jsonl(tmp_path / f"{name}.jsonl", sentences(20, seed=name))
    mixture = [{"source": str(tmp_path / "split")}, {"source": str(tmp_path / "shards"), "streaming": True}]
    keys = {"data__mixture": mixture, "data__shuffle_window": 4}
    then = {"data__validate_on_test": True, "data__shuffle_shards": 0}
    train("tiny", tmp_path / "whole", None, **keys, **then)
    train("tiny", tmp_path / "paused", None, stop_after=2, **keys, **then)
    config = json.loads((tmp_path / "paused/config.json").read_text())
    del config["data"]["validate_on_test"], config["data"]["shuffle_shards"]  # as a release wrote it
    (tmp_path / "paused/config.json").write_text(json.dumps(config))
    train("tiny", tmp_path / "paused", None, **keys)
    assert_same_run(tmp_path / "whole", tmp_path / "paused")


def test_linked_folders_are_read_once_and_other_files_are_named(tmp_path, capsys):
    folder = fill(tmp_path / "d", "a.txt inner/b.txt notes.rst LICENSE .hidden.txt")
    (folder / "linked").symlink_to(fill(tmp_path / "elsewhere", "c.txt"))
    (folder / "also").symlink_to(folder / "inner")
    (folder / "inner/loop").symlink_to(folder)
    (folder / "gone.txt").symlink_to(tmp_path / "nowhere")
    assert read(folder) == ["a.txt", "inner/b.txt", "c.txt"]
    said = capsys.readouterr().err
    assert "LICENSE, gone.txt, notes.rst (3 in all)" in said and ".hidden.txt" in said


def test_a_runs_own_files_are_not_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAXLM_CACHE", str(tmp_path / "cache"))
    write_jsonl(tmp_path / "rows.jsonl", sentences(60))
    first = train("tiny", tmp_path / "runs/a", ".", stop_after=3).plan
    assert train("tiny", tmp_path / "runs/a", ".").plan.data.fingerprints == first.data.fingerprints
    assert read("**/*.jsonl") == sentences(60)


def test_the_plan_names_unused_splits_columns_rows_and_keys_also_from_the_cache(tmp_path, capsys):
    rows = [
        {"instruction": text, "input": "big" * (i == 9), "output": "a", "id": i} for i, text in enumerate(sentences(50))
    ]
    for split in ("train", "validation", "test"):
        write_jsonl(tmp_path / f"rafts-{split}.jsonl", rows if split == "train" else rows[:5])
    keys = {"data__input_column": "instruction", "data__target_column": "output", "data__max_rows": 40}
    for _ in range(2):
        lines = "\n".join(plan("tiny", tmp_path, **keys, model__lora_alpha=3).data.describe())
        assert "validated on: test" in lines and "'input', 'id'" in lines and "model.lora_alpha=3" in lines
        assert "data.max_rows=40: 10 of 50 rows" in lines
        assert capsys.readouterr().err.count("The column 'input'") == 1


def test_hub_sources_have_their_own_subsets_and_splits_and_fetch_only_what_a_cap_needs(hub):
    shards = {f"en/train_sft-{i}.jsonl": jsonl(sentences(10, seed=i)) for i in range(3)}
    files = [{"split": "train_sft", "path": "en/train_sft-*"}, {"split": "more", "path": "en/train_sft-0*"}]
    configs = [{"config_name": name, "data_files": files} for name in ("en", "fr")]
    hub.publish("owner/rafts", shards | {"README.md": card(configs=configs)})
    hub.publish("owner/oars", {"test.jsonl": jsonl(sentences(3))})
    keys = {"data__validation": "owner/oars", "data__max_rows": 5}
    with pytest.raises(UserError, match=r"data\.subset to one of: en, fr"):
        plan("tiny", "owner/rafts", **keys)
    with pytest.raises(UserError, match=r"data\.split to one of: train_sft, more"):
        plan("tiny", "owner/rafts", data__subset="en", **keys)
    data = plan("tiny", "owner/rafts", data__subset="en", data__split="train_sft", **keys).data
    assert (len(data.train[""]), len(data.validation[""])) == (5, 3)
    assert {name for name in hub.downloads if "sft" in name} == {"en/train_sft-0.jsonl"}


def test_a_run_on_a_stream_resumes_at_the_commit_that_it_began_with(hub, tmp_path):
    hub.publish("owner/rafts", {"train.jsonl": jsonl(sentences(60))})
    keys = {"data__mixture": [{"source": "owner/rafts", "streaming": True}], "data__shuffle_window": 4}
    train("tiny", tmp_path / "whole", None, **keys)
    train("tiny", tmp_path / "paused", None, stop_after=2, **keys)
    hub.publish("owner/rafts", {"train.jsonl": jsonl(sentences(60, seed=1))})
    train("tiny", tmp_path / "paused", None, **keys)
    assert_same_run(tmp_path / "whole", tmp_path / "paused")
