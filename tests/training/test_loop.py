import errno
import json
import math
import os
import shutil
import signal

import numpy as np
import pytest

import jaxlm
from jaxlm.data.packing import Layout
from jaxlm.errors import Interrupted, TrainingError, UserError
from jaxlm.objectives.next_token import NextToken
from jaxlm.store.seal import SEAL
from jaxlm.store.workdir import Workdir, read_metrics
from jaxlm.training.step import Stepper
from tests.helpers import assert_same_run, curve, exported, sentences, snapshot, train, write_jsonl
from tests.training.test_saving import script_losses


def saved_steps(workdir):
    return sorted(path.name for path in (workdir / "checkpoints").iterdir() if path.is_dir())


@pytest.fixture
def paused(text_file, tmp_path):
    """The run of the `trained` fixture, paused at step 4, with checkpoints of steps 3 and 4."""
    train("tiny", tmp_path / "run", text_file, stop_after=4)
    return tmp_path / "run"


def test_a_run_in_three_parts_equals_an_unbroken_one(documents_file, tmp_path):
    """With dropout, carried state, accumulation, an epoch's end, and pauses between lines of metrics."""
    changes = {"train__steps": 30, "train__accumulation_steps": 2, "train__log_every": 4, "train__eval_every": 12}
    outcome = train("mingru", tmp_path / "whole", documents_file, **changes)
    assert outcome.plan.data.batching == "streams" and outcome.plan.data.steps_per_epoch < 20
    for stop in (10, 20, None):
        train("mingru", tmp_path / "parts", documents_file, stop_after=stop, **changes)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    losses = curve(tmp_path / "whole", "eval/loss")
    assert losses[30] < 0.7 * losses[0]


@pytest.mark.slow
@pytest.mark.parametrize("has_base", [True, False])
def test_lora_on_stacked_frozen_weights_samples_resumes_and_exports_as_on_single_ones(has_base, text_file, tmp_path):
    """Without a base, the checkpoints hold the frozen weights, by layer."""
    changes = {"model__n_layers": 2, "train__steps": 4, "train__sample_every": 4, "train__sample_tokens": 8}
    if has_base:
        train("tiny", tmp_path / "base", text_file, stop_after=0, model__n_layers=2)
        changes["model__pretrained"] = str(tmp_path / "base")
    changes |= {"model__lora_rank": 2, "train__export": "last"}
    train("tiny", tmp_path / "single", text_file, **changes)
    for stop in (2, None):
        outcome = train("tiny", tmp_path / "stacked", text_file, stop, model__scan_layers=True, **changes)
    assert outcome.plan.card.blueprint.stacks
    for key in ("train/loss", "eval/loss", "sample"):
        assert curve(tmp_path / "stacked", key) == pytest.approx(curve(tmp_path / "single", key), abs=1e-5)
    expected = jaxlm.load(tmp_path / "single").logits([[1, 2, 3]])
    for model in ("stacked", "stacked/checkpoints/4"):
        np.testing.assert_allclose(jaxlm.load(tmp_path / model).logits([[1, 2, 3]]), expected, atol=1e-5)


def test_state_is_carried_until_it_is_reset(text_file, tmp_path):
    curves = []
    for every in (0, 2):
        train("mingru", tmp_path / str(every), text_file, train__reset_state_every=every, train__steps=3)
        curves.append(curve(tmp_path / str(every)))
    assert [curves[0][step] == curves[1][step] for step in (1, 2, 3)] == [True, True, False]
    assert curve(tmp_path / "0", "train/hidden_variance")[3] > 0


def test_the_last_step_is_evaluated_and_saved_and_warm_up_counts_optimiser_steps(text_file, tmp_path):
    changes = {"train__eval_every": 5, "train__save_every": 5, "optim__warmup_steps": 4, "train__accumulation_steps": 8}
    train("tiny", tmp_path, text_file, train__steps=7, optim__schedule="linear", train__eval_train=True, **changes)
    assert list(curve(tmp_path, "eval/loss")) == list(curve(tmp_path, "eval/train_loss")) == [0, 5, 7]
    assert saved_steps(tmp_path) == ["5", "7"]
    rates = curve(tmp_path, "train/learning_rate")
    assert (max(rates, key=rates.get), rates[4]) == (4, 0.01)
    assert curve(tmp_path, "tokens")[7] == 7 * 8 * 4 * 16


def test_the_best_model_survives_a_restart_and_a_nan(text_file, tmp_path, monkeypatch):
    weights = script_losses(monkeypatch, [9, 3, 1, 2, math.nan, 4, 5])
    changes = {"train__eval_every": 1, "train__save_every": 1, "train__keep": 1, "train__steps": 5}
    train("tiny", tmp_path, text_file, stop_after=3, **changes)
    train("tiny", tmp_path, text_file, **changes)
    assert saved_steps(tmp_path) == ["2", "5"]
    assert curve(tmp_path, "eval/loss")[4] is None
    np.testing.assert_array_equal(exported(tmp_path)["embed.embedding"], weights[2])
    # Now from the checkpoint, which was written while later steps overwrote the donated arrays.
    shutil.rmtree(tmp_path / "model")
    del weights[5]
    train("tiny", tmp_path, text_file, **changes | {"train__steps": 6})
    assert 5 not in weights
    np.testing.assert_array_equal(exported(tmp_path)["embed.embedding"], weights[2])


def test_a_moved_run_goes_on_with_moved_data_and_a_finished_one_is_left_alone(paused, trained, text_file, tmp_path):
    moved, data = shutil.move(paused, tmp_path / "moved"), shutil.copy(text_file, tmp_path / "copy.txt")
    train("tiny", moved, data, train__keep=5)
    assert_same_run(moved, trained)
    before = snapshot(moved)
    train("tiny", moved, data, train__keep=5)
    assert snapshot(moved) == before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model__d_model": 32}, "model.d_model was 16 and is now 32"),
        ({"model__family": "mingru", "model__n_heads": None}, "model.family was 'transformer'"),
        ({"tokenizer__name": "bpe"}, "tokenizer.name was 'char'"),
        ({"seed": 5}, "seed was 1337"),
        ({"train__batch_size": 2}, "train.batch_size was 4"),
        ({"data__train": "\n".join(sentences(149))}, r"the text of data\.train .* has changed"),
        ({"data__train": "Other letters. " * 20}, "the data has changed"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_different_run_is_refused_by_name_and_nothing_changes(changes, message, trained, text_file, tmp_path):
    workdir, recipe = shutil.copytree(trained, tmp_path / "run"), "tiny"
    if "data__train" in changes:
        (text_file := tmp_path / "other.txt").write_text(changes["data__train"])
    if "model__family" in changes:
        recipe = "mingru"
    before = snapshot(workdir)
    with pytest.raises(UserError, match=f"holds a different run: .*{message}"):
        train(recipe, workdir, text_file, **{} if {"data__train", "model__family"} & changes.keys() else changes)
    assert snapshot(workdir) == before


def test_a_workdir_in_use_is_refused(paused, text_file):
    with Workdir(paused).lock(), pytest.raises(UserError, match="Another trainer is using"):
        train("tiny", paused, text_file)


def damage(checkpoint, how):
    largest = max(
        (path for path in (checkpoint / "state").rglob("*") if path.is_file()), key=lambda x: x.stat().st_size
    )
    content, seal = bytearray(largest.read_bytes()), checkpoint / SEAL
    content[len(content) // 2] ^= 1
    if how == "progress":
        seal.write_text(seal.read_text().replace('"step": 4', '"step": 5'))
    elif how == "missing":
        largest.unlink()
    else:
        largest.write_bytes(content[: 99 if how == "truncated" else None])


@pytest.mark.parametrize("how", ["flipped", "truncated", "missing", "progress"])
def test_a_damaged_checkpoint_is_kept_and_the_one_before_is_used(how, paused, trained, text_file, capsys):
    damage(paused / "checkpoints/4", how)
    train("tiny", paused, text_file)
    assert_same_run(paused, trained)
    assert "4.damaged" in saved_steps(paused)
    assert "step 4 is damaged" in capsys.readouterr().err


def test_a_run_never_starts_over_silently(paused, text_file):
    for name in saved_steps(paused):
        damage(paused / "checkpoints" / name, "flipped")
    before = snapshot(paused)
    with pytest.raises(UserError, match=r"Every checkpoint .* is damaged"):
        train("tiny", paused, text_file)
    assert snapshot(paused) == before
    shutil.rmtree(paused / "checkpoints")
    with pytest.raises(UserError, match="has a model but no checkpoint"):
        train("tiny", paused, text_file)


def test_an_unfinished_save_and_a_torn_line_are_cleared(paused, trained, text_file):
    (paused / "checkpoints/4").rename(paused / "checkpoints/4.partial")
    with (paused / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "ti')
    train("tiny", paused, text_file, stop_after=4)
    assert saved_steps(paused) == ["3", "4"]
    train("tiny", paused, text_file)
    assert_same_run(paused, trained)
    assert [row["step"] for row in read_metrics(paused)] == list(range(7))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_after_the_step(number, trained, text_file, tmp_path, monkeypatch):
    take_step, handler = Stepper.step, signal.getsignal(number)

    def signalled(self, state, batch, seed, done, *scalars):
        if done == 1:
            os.kill(os.getpid(), number)
        return take_step(self, state, batch, seed, done, *scalars)

    monkeypatch.setattr(Stepper, "step", signalled)
    with pytest.raises(Interrupted, match=f"{number.name}: saved at step 2 of 6"):
        train("tiny", tmp_path, text_file)
    assert signal.getsignal(number) is handler
    train("tiny", tmp_path, text_file)
    assert_same_run(tmp_path, trained)


def test_non_finite_gradients_are_counted_and_then_stop_the_run(text_file, tmp_path):
    with pytest.raises(TrainingError, match="not finite in 5 steps in a row"):
        train(
            "tiny", tmp_path, text_file, optim__learning_rate=1e30, train__steps=20, train__save_every=1, train__keep=1
        )
    assert list(curve(tmp_path, "train/skipped_steps").values()) == [0, 1, 2, 3, 4]
    assert saved_steps(tmp_path) == ["0", "1"]
    assert np.isfinite(jaxlm.load(tmp_path).logits([[1, 2]])).all()


@pytest.mark.parametrize("failing", ["disk", "data"])
def test_a_failure_ends_the_run_and_it_can_be_resumed(failing, paused, trained, text_file, monkeypatch):
    make_batch = Layout.batch

    def full(path):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        if failing == "disk":
            patch.setattr("jaxlm.store.seal.sync", full)
        else:
            patch.setattr(Layout, "batch", lambda self, step: make_batch(self, step) if step < 5 else full(None))
        with pytest.raises(TrainingError, match="No space left"):
            train("tiny", paused, text_file)
    assert failing == "disk" or "5" in saved_steps(paused)
    train("tiny", paused, text_file)
    assert_same_run(paused, trained)


@pytest.mark.slow
def test_ragged_rows_compile_once_for_each_bucket(tmp_path, monkeypatch):
    traced, counts = [], NextToken.counts
    monkeypatch.setattr(NextToken, "counts", lambda self, x: traced.append(x.inputs.shape) or counts(self, x))
    rows = [{"prompt": "a", "completion": "b" * (1 + i % 12 if i else 30)} for i in range(37)]
    changes = {"data__seq_len": 32, "data__length_buckets": 2, "data__validation_fraction": 0, "train__batch_size": 8}
    outcome = train(
        "gpt2", tmp_path / "run", write_jsonl(tmp_path / "a.jsonl", rows), train__steps=None, train__epochs=2, **changes
    )
    assert outcome.history.step == 10
    assert sorted(traced) == [(8, 16), (8, 32)]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["gpt2", "pegasus"])
def test_an_overfitted_model_writes_its_target_and_stops(recipe, tmp_path):
    data = write_jsonl(
        tmp_path / "a.jsonl", [{"prompt": "x", "completion": "A.<n>B."}, {"prompt": "y", "completion": "ab"}]
    )
    changes = {"train__steps": 150, "train__eval_every": 0, "train__log_every": 0, "model__dropout": 0}
    changes |= {"train__rouge_rows": 2, "optim__schedule": "linear"} if recipe == "pegasus" else {}
    train(recipe, tmp_path / "run", data, data__validation=str(data), train__sample_every=150, **changes)
    first = "A.\nB." if recipe == "pegasus" else "A.<n>B."
    assert jaxlm.load(tmp_path / "run").generate(["x", "y"], max_new_tokens=12) == [first, "ab"]
    assert curve(tmp_path / "run", "sample")[150] in (first, "ab")
    assert recipe == "gpt2" or curve(tmp_path / "run", "eval/rougeLsum")[150] == 100


@pytest.mark.slow
def test_a_mixture_logs_its_shares_and_each_sources_loss_and_resumes(documents_file, text_file, tmp_path):
    sources = [
        {"source": str(documents_file), "name": "a", "weight": 3, "streaming": True},
        {"source": str(text_file), "name": "b"},
    ]
    changes = {"data__mixture": sources, "data__shuffle_window": 10}
    train("recursive", tmp_path / "whole", None, **changes)
    for stop in (2, None):
        train("recursive", tmp_path / "parts", None, stop_after=stop, **changes)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    last = read_metrics(tmp_path / "whole")[-1]
    assert last["train/share/a"] == pytest.approx(0.75, abs=0.06)
    assert (
        min(last["eval/loss/a"], last["eval/loss/b"])
        < last["eval/loss"]
        < max(last["eval/loss/a"], last["eval/loss/b"])
    )
    assert sum(last["eval/depth_histogram"]) == pytest.approx(1)


@pytest.mark.slow
def test_sequence_routing_trains_unpacked_and_is_labelled_non_causal(documents_file, tmp_path, capsys):
    outcome = train("recursive", tmp_path, documents_file, model__routing="sequence", data__batching="packed")
    assert outcome.plan.data.batching == "padded"
    assert all(row["non_causal"] for row in read_metrics(tmp_path))
    assert all("non-causal" in line for line in capsys.readouterr().err.splitlines() if "perplexity" in line)
    assert jaxlm.load(tmp_path).evaluate(documents_file)["non_causal"]
    assert json.loads((tmp_path / "config.json").read_text())["model"]["routing"] == "sequence"


@pytest.mark.parametrize("steps", [2, 4])
def test_a_run_cannot_be_shortened_to_where_it_has_been(steps, paused, text_file):
    before = snapshot(paused)
    with pytest.raises(UserError, match=f"is at step 4 of 6, and now has {steps}"):
        train("tiny", paused, text_file, train__steps=steps)
    assert snapshot(paused) == before


def test_hosts_meet_before_the_data_is_prepared(text_file, tmp_path, monkeypatch):
    """On CPUs they must first meet within 30 s of each other, and one host's tokenising can take longer."""
    events = []
    monkeypatch.setattr("jaxlm.parallel.hosts.barrier", lambda: events.append("met"))
    monkeypatch.setattr("jaxlm.training.run.make_plan", lambda *args, **options: events.append("planned") or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train("tiny", tmp_path, text_file)
    assert events == ["met", "planned"]
