"""What a Python program can give to `fit`, and get from a model."""

import json
import os
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest

import jaxlm
from jaxlm.config import freeze
from jaxlm.data.read import in_memory
from jaxlm.errors import UserError
from jaxlm.models.params import params_of
from jaxlm.training.hooks import Given
from jaxlm.training.plan import make_plan
from tests.helpers import assert_same_run, curve, exported, plan, sentences, small_config, small_lm, train

IDS = np.random.default_rng(0).integers(20, size=(2, 9))


def config(data=None, **changes):
    return small_config("tiny", data, **changes).to_json()


def test_rows_in_memory_give_the_tokens_of_the_same_rows_in_a_file(documents_file):
    import datasets

    def fingerprints(data):
        settings = freeze(config(), {"data.train": in_memory.GIVEN_DATA})
        return make_plan(settings, given=Given(in_memory.splits_of(data))).data.fingerprints

    texts = sentences(60)
    table = datasets.Dataset.from_dict({"text": texts})
    expected = plan("tiny", documents_file).data.fingerprints
    for data in (texts, iter(texts), np.array(texts), table.to_list(), table, table.to_pandas(), {"train": table}):
        assert fingerprints(data) == expected
    assert fingerprints([*texts[1:], "the cat."]) != expected
    assert fingerprints({"train": texts, "dev": texts[:2]})["validation"] != expected["validation"]
    refusals = {"one text": "one", "'train' split": {"text": texts}, "row 2 must be": ["a", 1]}
    for message, data in (refusals | {"have a length": table.to_iterable_dataset()}).items():
        with pytest.raises(UserError, match=message):
            fingerprints(data)


def test_a_callback_sees_every_line_and_stops_the_run_at_its_own_step(documents_file, tmp_path):
    seen = []
    callbacks = [seen.append, len, lambda metrics: metrics["step"] == 2]
    jaxlm.fit(config(), tmp_path / "stopped", data=sentences(60), callbacks=callbacks)
    assert [row["step"] for row in seen] == [0, 1, 2] and 0 <= seen[1]["train/accuracy"] <= 1
    assert list(curve(tmp_path / "stopped", "eval/loss")) == [0, 2]

    with pytest.raises(ZeroDivisionError):
        jaxlm.fit(config(), tmp_path / "stopped", data=sentences(60), callbacks=lambda x: 1 / (x["step"] - 4))
    assert (tmp_path / "stopped/checkpoints/4").exists()
    jaxlm.fit(config(), tmp_path / "stopped", data=sentences(60))
    train("tiny", tmp_path / "whole", documents_file)
    assert curve(tmp_path / "stopped") == curve(tmp_path / "whole")
    held_out = jaxlm.load(tmp_path / "stopped/checkpoints/6").evaluate(sentences(60), split="validation", batch_size=4)
    assert held_out["loss"] == pytest.approx(curve(tmp_path / "whole", "eval/loss")[6])


@pytest.mark.slow
def test_patience_counts_across_a_pause_and_a_stopped_run_is_finished(text_file, tmp_path):
    changes = {"optim__learning_rate": 0.0, "train__eval_every": 1, "train__patience": 3}
    train("tiny", tmp_path / "whole", text_file, **changes)
    for stop_after in (2, None, None):
        outcome = train("tiny", tmp_path / "paused", text_file, stop_after=stop_after, **changes)
    assert (outcome.history.step, outcome.history.best_step) == (3, 0)
    assert_same_run(tmp_path / "whole", tmp_path / "paused")
    assert train("tiny", tmp_path / "paused", text_file, **changes | {"train__patience": 5}).history.step == 5


def test_a_users_optimizer_is_applied_as_it_is_and_every_checkpoint_is_a_model(text_file, tmp_path, capsys):
    changes = {"model__dropout": 0.0, "train__steps": 3, "train__keep": 0, "train__save_every": 1}
    settings, optimizer = config(text_file, optim__clip_norm=1e-3, **changes), optax.sgd(0.1, momentum=0.9)
    jaxlm.fit(settings, tmp_path, optimizer=optimizer, stop_after=1)
    for other in (None, optax.adam(0.1)):
        with pytest.raises(UserError, match=r"holds a different run.*optimi"):
            jaxlm.fit(settings, tmp_path, optimizer=other)
    jaxlm.fit(settings, tmp_path, optimizer=optimizer)
    assert "differ" not in capsys.readouterr().err and not curve(tmp_path, "train/learning_rate")

    @jax.jit
    @jax.grad
    def gradient(model, batch):
        logits = model.logits(batch.inputs[0])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch.targets[0]).mean()

    model, batches = jaxlm.load(tmp_path / "checkpoints/0").model, plan("tiny", text_file, **changes).data.batches()
    state = optimizer.init(model)
    for step in (1, 2, 3):
        updates, state = optimizer.update(gradient(model, next(batches)), state)
        model = optax.apply_updates(model, updates)
        kept = params_of(jaxlm.load(tmp_path / f"checkpoints/{step}").model)
        for name, expected in params_of(model).items():
            np.testing.assert_allclose(kept[name], expected, atol=1e-6, err_msg=name)

    with pytest.raises(UserError, match=r"no checkpoint 7\. It has 0, 1, 2, 3"):
        jaxlm.load(tmp_path / "checkpoints/7")
    (tmp_path / "checkpoints/1/state/manifest.ocdbt").write_bytes(b"x")
    with pytest.raises(UserError, match="is damaged"):
        jaxlm.load(tmp_path / "checkpoints/1")


def test_a_lora_run_starts_from_a_checkpoint_and_its_own_open_with_their_base(trained, text_file, tmp_path):
    changes = {"model__pretrained": str(trained / "checkpoints/6"), "model__lora_rank": 2, "train__export": "last"}
    train("tiny", tmp_path / "run", text_file, **changes)
    jaxlm.load(tmp_path / "run/checkpoints/6").save(tmp_path / "saved/model")
    expected = exported(tmp_path / "run")
    assert any(not np.array_equal(x, exported(trained)[name]) for name, x in expected.items())
    for name, value in exported(tmp_path / "saved").items():
        np.testing.assert_allclose(value, expected[name], atol=1e-6)


def test_hidden_states_and_attention_maps_are_those_of_transformers(tmp_path):
    torch = pytest.importorskip("torch")
    import transformers

    lm = small_lm("llama", remat=True, scan_layers=True)
    lm.save(tmp_path)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    with torch.no_grad():
        expected = oracle(torch.tensor(IDS), output_hidden_states=True, output_attentions=True)
    hidden, maps = lm.hidden_states(IDS), lm.attention_maps(IDS)
    assert list(hidden) == ["embeddings", "blocks.0", "blocks.1", "final"]
    assert list(maps) == ["blocks.0.attention", "blocks.1.attention"]
    del hidden["blocks.1"]  # transformers gives that one only after the norm
    for got, wanted in zip([*hidden.values(), *maps.values()], [*expected.hidden_states, *expected.attentions]):
        np.testing.assert_allclose(got, wanted, atol=1e-4)


def test_a_shared_block_and_an_encoder_decoder_can_be_looked_into():
    lm = small_lm("recursive", routing="expert", depths=(2,), n_layers=1)
    hidden = lm.hidden_states(IDS)
    assert list(hidden) == ["embeddings", "blocks.0", "shared", "shared:2", "final"]
    np.testing.assert_allclose(lm.model.final_norm(hidden["shared:2"]), hidden["final"], atol=1e-5)
    np.testing.assert_allclose(lm.model.head()(hidden["final"]), lm.logits(IDS), atol=1e-4)
    maps = small_lm("t5", n_layers=1).attention_maps(IDS, IDS[:, :4])
    assert {name: x.shape[2:] for name, x in maps.items()} == {
        "encoder.blocks.0.attention": (9, 9),
        "decoder.blocks.0.attention": (4, 4),
        "decoder.blocks.0.cross": (4, 9),
    }


def test_a_model_and_the_package_say_what_they_are(trained):
    saved = json.loads((trained / "config.json").read_text())
    assert jaxlm.__version__ == saved["versions"]["jaxlm"]
    assert f"(transformer, {saved['resolved']['parameters']:,} parameters, d_model=16" in repr(jaxlm.load(trained))


LEAVES_THE_PROCESS = """
import logging, os, random, signal, sys, warnings
import datasets, huggingface_hub.utils, jax, numpy, transformers, jaxlm, jaxlm.training.run

def settings():
    loggers = [logging.getLogger(x) for x in ("", "transformers", "huggingface_hub", "huggingface_hub.utils._http")]
    bars = [x.are_progress_bars_disabled() for x in (datasets, huggingface_hub.utils)]
    handlers = [signal.getsignal(x) for x in (signal.SIGINT, signal.SIGTERM)]
    logs = [(x.level, x.filters[:], x.handlers[:]) for x in loggers]
    return logs, bars, handlers, dict(jax.config.values), warnings.showwarning

datasets.Dataset.from_dict({"text": ["the cat.", "a dog."]}).save_to_disk("saved")
open("rows.csv", "w").write("text\\nthe cat.\\na dog.\\n")
before = settings()
config = {"model": {"d_model": 8, "n_layers": 1}, "train": {"steps": 1}, "tokenizer": {"name": sys.argv[1]}}
jaxlm.fit(config | {"data": {"train": "rows.csv", "seq_len": 8}}, "run").evaluate("saved")
try:
    jaxlm.load("nobody/nothing")
except jaxlm.errors.UserError:
    assert settings() == before, [(x, y) for x, y in zip(settings(), before) if x != y]
    print("as it was")
"""


@pytest.mark.slow
def test_the_python_functions_leave_the_process_as_it_is(trained, tmp_path, unoptimised_subprocesses):
    command = [sys.executable, "-c", LEAVES_THE_PROCESS, trained / "tokenizer"]
    env = os.environ | {"HF_HUB_OFFLINE": "1", "JAXLM_CACHE": str(tmp_path / "cache")}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.stdout == "as it was\n", done.stderr
