"""--new_data: a run goes on with its weights, optimiser and step, on the data as it now is."""

import shutil

import numpy as np
import pytest

import jaxlm
from jaxlm import train as train_command
from jaxlm.errors import UserError
from tests.helpers import (
    assert_same_run,
    curve,
    exported,
    sentences,
    small_config,
    snapshot,
    train,
    train_flags,
    write_jsonl,
)

FIRST, SECOND = sentences(60), sentences(60, seed=1)


@pytest.fixture
def paused(tmp_path):
    """A run at step 3 of 6, whose file has since changed."""
    data = write_jsonl(tmp_path / "rows.jsonl", FIRST)
    train("tiny", tmp_path / "run", data, stop_after=3)
    return tmp_path / "run", write_jsonl(data, SECOND)


def test_changed_files_are_refused_until_the_flag_is_given(paused, capsys):
    run, data = paused
    before, flags = snapshot(run), train_flags("tiny", run, data)
    assert train_command.main(flags) == 2
    refusal = capsys.readouterr().err.splitlines()[-1]
    assert "rows.jsonl) has changed" in refusal and "--new_data" in refusal
    assert "other tokens" not in refusal  # the files' hashes tell the causes apart
    assert train_command.main([*flags, "--new_data", "--config.seed=9"]) == 2
    assert train_command.main([*flags, "--new_data", "--config.train.steps=3"]) == 2
    assert "no steps left for the new data" in capsys.readouterr().err
    assert snapshot(run) == before

    assert train_command.main([*flags, "--new_data", "--stop_after=4"]) == 0
    assert train_command.main(flags) == 0
    assert list(curve(run)) == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("has_own_hash", [True, False])
def test_a_stream_whose_files_have_changed_is_refused_until_the_flag_is_given(has_own_hash, tmp_path):
    rows, held = write_jsonl(tmp_path / "rows.jsonl", FIRST), write_jsonl(tmp_path / "held.jsonl", SECOND[:5])
    keys = {"data__mixture": [{"source": str(rows), "streaming": True}], "data__validation": str(held)}
    train("tiny", tmp_path / "run", None, stop_after=2, **keys)
    if not has_own_hash:
        record = tmp_path / "run" / "config.json"
        record.write_text(record.read_text().replace('"streams":', '"other":'))
    train("tiny", tmp_path / "run", None, stop_after=3, **keys)
    write_jsonl(rows, FIRST[::-1])  # of the same size
    with pytest.raises(UserError, match=r"have changed.*--new_data"):
        train("tiny", tmp_path / "run", None, **keys)
    train("tiny", tmp_path / "run", None, stop_after=4, new_data=True, **keys)
    assert train("tiny", tmp_path / "run", None, **keys).history.step == 6


def test_the_weights_and_the_optimiser_go_on_whole(tmp_path):
    """With one row repeated, every batch is the same, so other data must give the same run."""

    def fit(name, copies, **options):
        data = write_jsonl(tmp_path / "rows.jsonl", ["the cat sees."] * copies)
        changes = {"data__batching": "padded", "data__validation_fraction": 0}
        jaxlm.fit(small_config("tiny", data, **changes).to_json(), tmp_path / name, **options)

    fit("whole", 40)
    fit("changed", 40, stop_after=3)
    with pytest.raises(UserError, match="new_data"):
        fit("changed", 48)
    fit("changed", 48, new_data=True)
    assert curve(tmp_path / "changed") == curve(tmp_path / "whole")
    np.testing.assert_equal(exported(tmp_path / "changed"), exported(tmp_path / "whole"))


def test_the_best_loss_starts_afresh(tmp_path):
    easy = write_jsonl(tmp_path / "easy.jsonl", ["the the the the the the."])
    data = write_jsonl(tmp_path / "rows.jsonl", FIRST)
    first = train("tiny", tmp_path / "run", data, stop_after=3, data__validation=str(easy)).history
    hard = write_jsonl(tmp_path / "hard.jsonl", ["qqvvyyqqvvyyqqvv"])
    second = train("tiny", tmp_path / "run", data, new_data=True, data__validation=str(hard)).history
    assert second.best_step == 6 and second.best_loss > first.best_loss
    loss = jaxlm.load(tmp_path / "run").evaluate(hard)["loss"]
    assert loss == pytest.approx(second.best_loss, abs=1e-5)


@pytest.mark.slow
def test_a_kill_or_the_flag_left_on_changes_nothing(paused, tmp_path):
    run, data = paused
    unbroken = shutil.copytree(run, tmp_path / "unbroken")
    train("tiny", unbroken, data, new_data=True)

    # As after a kill that came when config.json had the new data, but no checkpoint had.
    train("tiny", run, data, stop_after=4, new_data=True)
    shutil.rmtree(run / "checkpoints/4")
    for stop_after in (4, 5, None, None):
        train("tiny", run, data, stop_after=stop_after, new_data=True)
    assert_same_run(run, unbroken)


def test_the_keys_of_the_data_may_change_too(tmp_path):
    """The carried state of the old batches is left behind."""
    data = write_jsonl(tmp_path / "rows.jsonl", FIRST)
    train("mingru", tmp_path / "run", data, stop_after=2, data__batching="packed")
    with pytest.raises(UserError, match=r"data\.batching was 'packed'.*--new_data"):
        train("mingru", tmp_path / "run", data, data__batching="streams")
    train("mingru", tmp_path / "run", data, stop_after=4, new_data=True, data__batching="streams")
    train("mingru", tmp_path / "run", data, new_data=True, data__batching="packed")
    assert list(curve(tmp_path / "run")) == [1, 2, 3, 4, 5, 6]


def test_a_lost_tokenizer_is_not_trained_again_on_new_data(paused):
    run, data = paused
    shutil.rmtree(run / "tokenizer")
    with pytest.raises(UserError, match="Restore that folder"):
        train("tiny", run, data, new_data=True)


def test_a_source_beside_a_stream_is_known_by_its_tokens(tmp_path):
    """Its files may differ, as a built-in corpus's do under another installation of Python."""
    streamed, read = write_jsonl(tmp_path / "streamed.jsonl", FIRST), write_jsonl(tmp_path / "read.jsonl", FIRST[::-1])
    keys = {"data__mixture": [{"source": str(streamed), "streaming": True}, {"source": str(read)}]}
    train("tiny", tmp_path / "whole", None, **keys)
    train("tiny", tmp_path / "run", None, stop_after=2, **keys)
    read.write_bytes(read.read_bytes().replace(b"\n", b"\r\n"))
    train("tiny", tmp_path / "run", None, **keys)
    assert_same_run(tmp_path / "run", tmp_path / "whole")
