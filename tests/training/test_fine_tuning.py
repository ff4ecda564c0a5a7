"""Training from a transformers checkpoint, against its Trainer, and handing the result back."""

import json

import datasets
import numpy as np
import pytest
import safetensors.numpy
import transformers

import jaxlm
from jaxlm import prepare
from jaxlm.errors import UserError
from jaxlm.models.params import params_of
from scripts import finetune_gpt2
from tests import oracles
from tests.helpers import assert_same_run, curve, exported, plan, sentences, train, train_flags
from tests.oracles import torch


def token_rows(tokenizer, count, length, seq2seq):
    """Rows of one length, with prompts and padding of various lengths."""
    rows = []
    for i, text in enumerate(sentences(count)):
        ids = tokenizer(text * 3, truncation=True, max_length=length - i % 5).input_ids
        spare, target = length - len(ids), tokenizer(text, truncation=True, max_length=8).input_ids
        labels = target + [-100] * (8 - len(target)) if seq2seq else [-100] * 3 + ids[3:] + [-100] * spare
        pad = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        rows.append(
            {"input_ids": ids + [pad] * spare, "attention_mask": [1] * len(ids) + [0] * spare, "labels": labels}
        )
    return rows


def compare_with_trainer(name, tmp_path, rate):
    model = oracles.auto_class(name).from_pretrained(name, dtype=torch.float32)
    seq2seq = model.config.is_encoder_decoder
    rows = token_rows(transformers.AutoTokenizer.from_pretrained(name), 80, 32, seq2seq)
    datasets.Dataset.from_list(rows).save_to_disk(tmp_path / "rows")
    optimizer, schedule = ("adafactor", "linear") if seq2seq else ("adamw", "cosine")
    theirs = {"optim": optimizer.replace("adamw", "adamw_torch"), "lr_scheduler_type": schedule, "weight_decay": 0.01}
    expected = oracles.trainer_losses(
        model, rows, tmp_path, batch_size=4, max_steps=20, learning_rate=rate, warmup_steps=3, **theirs
    )

    config = jaxlm.load_config("pegasus:full" if seq2seq else "gpt2:full")
    config.model.update(pretrained=str(name), dropout=0)
    config.tokenizer.special_tokens = ()
    config.data.update(train=str(tmp_path / "rows"), seq_len=32, shuffle=False, validation_fraction=0, length_buckets=1)
    config.optim.update(learning_rate=rate, warmup_steps=3)
    config.train.update(steps=20, batch_size=4, accumulation_steps=1, log_every=1)
    jaxlm.fit(config, tmp_path / "run")
    losses = list(curve(tmp_path / "run").values())
    print(f"{name}: the largest difference in loss is {np.abs(np.subtract(losses, expected)).max():.1e}")
    np.testing.assert_allclose(losses, expected, rtol=0, atol=1e-3)
    assert np.mean(expected[-4:]) < np.mean(expected[:4]) - 0.05


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt2", "pegasus", "bart", "flan-t5", "llama"])
def test_twenty_steps_give_trainers_loss_curve(kind, tmp_path):
    oracles.save_random_model(kind, tmp_path / kind.replace("gpt2", "small-gpt2"))
    compare_with_trainer(tmp_path / kind.replace("gpt2", "small-gpt2"), tmp_path, 3e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "google/flan-t5-small", "HuggingFaceTB/SmolLM2-135M"])
def test_twenty_steps_on_real_weights_give_trainers_loss_curve(name, tmp_path):
    """Flan-T5 is smooth. In T5, rounding can wake a dead ReLU, whose weights Adafactor then moves by a full step."""
    compare_with_trainer(name, tmp_path, 1e-4)


def test_added_tokens_do_not_disturb_the_model_and_the_export_stays_tied(pairs_file, tmp_path):
    original, ids = oracles.save_random_model("gpt2", tmp_path / "base"), [[5, 9, 200, 31]]
    changes = {"model__pretrained": str(tmp_path / "base"), "tokenizer__special_tokens": "<|startoftext|>,<pad>"}
    train("gpt2", tmp_path / "run", pairs_file, stop_after=0, **changes)
    grown = np.asarray(jaxlm.load(tmp_path / "run").logits(ids))
    np.testing.assert_allclose(grown[..., :300], oracles.logits(original, ids), atol=1e-4)
    assert torch.tensor(grown).softmax(-1)[..., 300:].max() < 1 / 300

    (tmp_path / "base/model.safetensors").unlink()  # continuing does not need it
    train("gpt2", tmp_path / "run", pairs_file, **changes)
    lm, model = jaxlm.load(tmp_path / "run"), oracles.open_strictly("gpt2", tmp_path / "run/model")
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "run/model")(["<|startoftext|>the cat<pad>"]).input_ids
    assert (ids[0][0], ids[0][-1], model.lm_head.weight.shape[0]) == (300, 301, 302)
    assert model.lm_head.weight is model.transformer.wte.weight
    np.testing.assert_allclose(lm.logits(ids), oracles.logits(model, ids), atol=1e-4)


def test_a_character_model_goes_on_with_new_characters(trained, tmp_path):
    (text := tmp_path / "new.txt").write_text("the café sees ñ. " * 40)
    train("tiny", tmp_path / "run", text, stop_after=0, model__pretrained=str(trained))
    old, new = jaxlm.load(trained), jaxlm.load(tmp_path / "run")
    ids, size = old.tokenizer(["the cat"]).input_ids, old.model.config.vocab_size
    assert new.tokenizer("the catéñ").input_ids[:-2] == ids[0]
    assert min(new.tokenizer("éñ").input_ids) >= size
    np.testing.assert_allclose(new.logits(ids)[..., :size], old.logits(ids), atol=1e-6)


@pytest.mark.parametrize("rank", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_new_data_may_bring_new_characters(rank, trained, text_file, tmp_path):
    changes = {"model__pretrained": str(trained) if rank else None, "model__lora_rank": rank, "train__keep": 0}
    run, text = tmp_path / "run", tmp_path / "more.txt"
    text.write_text(text_file.read_text())
    train("tiny", run, text, stop_after=3, **changes)
    before = np.asarray(jaxlm.load(run / "checkpoints/3").logits([[1, 2]]))
    text.write_text("éñ" * 200)
    with pytest.raises(UserError, match="--new_data"):
        train("tiny", run, text, **changes)
    train("tiny", run, text, stop_after=4, new_data=True, **changes)
    after = jaxlm.load(run / "checkpoints/3").logits([[1, 2]])
    np.testing.assert_allclose(after[..., :-2], before, atol=1e-6)
    train("tiny", run, text, **changes)
    lm = jaxlm.load(run)
    assert lm.score("é", "ñ")[0] > jaxlm.load(run / "checkpoints/3").score("é", "ñ")[0] + 0.1
    assert lm.evaluate(text, split="validation")["loss"] == pytest.approx(curve(run, "eval/loss")[6], abs=1e-5)


def test_prepare_keeps_the_test_split(tmp_path):
    splits = {name: datasets.Dataset.from_dict({"text": [name]}) for name in ("train", "validation", "test")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "raw")
    config, _, *flags = train_flags("tiny", None, tmp_path / "raw")
    assert prepare.main([config, *flags, f"--output={tmp_path / 'ids'}"]) == 0
    tokenizer, prepared = (
        transformers.AutoTokenizer.from_pretrained(tmp_path / "ids"),
        datasets.load_from_disk(tmp_path / "ids"),
    )
    texts = {name: tokenizer.decode(rows[0]["input_ids"][:-1]) for name, rows in prepared.items()}
    assert texts == {"train": "train", "validation": "validation", "test": "test"}


def test_ids_prepared_without_an_eos_can_be_used_beside_documents(text_file, documents_file, tmp_path):
    config, _, *flags = train_flags("tiny", None, text_file)
    assert prepare.main([config, *flags, f"--output={tmp_path}"]) == 0
    data = plan("tiny", documents_file, tokenizer__name=str(tmp_path), data__validation=str(tmp_path)).data
    assert data.tokenizer.eos_id is None


@pytest.mark.slow
def test_pegasus_positions_are_computed_and_never_trained(pairs_file, tmp_path):
    oracles.save_random_model("pegasus", tmp_path / "base", d_model=4)
    train("pegasus", tmp_path / "run", pairs_file, model__pretrained=str(tmp_path / "base"), optim__weight_decay=0.5)
    for side in ("encoder", "decoder"):
        table = exported(tmp_path / "run")[f"model.{side}.embed_positions.weight"]
        np.testing.assert_allclose(table[1], [0.8415, 0.0100, 0.5403, 1.0000], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["pegasus", "bart", "t5"])
def test_a_model_trained_from_scratch_opens_in_transformers(family, pairs_file, tmp_path):
    train("pegasus", tmp_path, pairs_file, model__family=family, data__prefix="the ", train__steps=2)
    lm, model = jaxlm.load(tmp_path), oracles.open_strictly(family, tmp_path / "model")
    ids = lm.tokenizer(["the cat"]).input_ids
    assert ids[0][-1] == lm.tokenizer.eos_token_id
    np.testing.assert_allclose(lm.logits(ids, ids), oracles.logits(model, ids, ids), atol=1e-4)
    expected = lm.tokenizer.batch_decode(oracles.generate(model, ids), skip_special_tokens=True)
    assert lm.generate(["cat", "the cat"]) == expected * 2


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["mingru", "recursive", "gpt2", "pegasus"])
def test_lora_is_merged_on_export(recipe, pairs_file, tmp_path):
    train(recipe, tmp_path / "base", pairs_file, train__steps=2, data__batching="padded")
    changes = {"model__pretrained": str(tmp_path / "base"), "model__lora_rank": 2, "data__batching": "padded"}
    train(recipe, tmp_path / "run", pairs_file, data__validation=str(pairs_file), **changes)
    before, after = (params_of(jaxlm.load(tmp_path / name).model) for name in ("base", "run"))
    changed = {name for name in after if not np.array_equal(before[name], after[name])}
    assert changed and all(name.endswith(".kernel") for name in changed)
    merged = jaxlm.load(tmp_path / "run").evaluate(pairs_file, batch_size=4)["loss"]
    assert merged == pytest.approx(min(curve(tmp_path / "run", "eval/loss").values()), abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["gpt2", "pegasus"])
def test_prepared_data_trains_as_the_raw_data_does(recipe, pairs_file, text_file, tmp_path):
    config, _, *flags = train_flags(recipe, None, pairs_file)
    assert prepare.main([config, *flags, f"--output={tmp_path / 'ids'}"]) == 0
    assert datasets.load_from_disk(tmp_path / "ids")["validation"].column_names == [
        "input_ids",
        "attention_mask",
        "labels",
    ]
    train(recipe, tmp_path / "raw", pairs_file)
    train(recipe, tmp_path / "prepared", tmp_path / "ids", tokenizer__name=str(tmp_path / "ids"))
    assert_same_run(tmp_path / "raw", tmp_path / "prepared")
    oracles.save_random_model(recipe, tmp_path / "other")
    with pytest.raises(UserError, match="prepared with another tokenizer"):
        plan(recipe, tmp_path / "ids", model__pretrained=str(tmp_path / "other"))


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "evaluated"), [("steps", [0, 5, 10, 14]), ("epoch", [0, 7, 14]), ("no", [0, 14])])
def test_the_script_takes_the_old_flags(strategy, evaluated, pairs_file, tmp_path, monkeypatch):
    oracles.save_random_model("gpt2", tmp_path / "base")
    monkeypatch.chdir(tmp_path)
    old = "--lr 1e-3 --warmup 2 --epochs 2 --bs 8 --wd 0.1 --logstep 2 --savestep 4 --evalstep 5 --lr_scheduler linear"
    more = f"--eval_strategy {strategy} --local_rank 0 --project_name P --run_name r --data {pairs_file} --model base"
    assert finetune_gpt2.main([*old.split(), *more.split(), "--config.data.length_buckets=1"]) == 0
    workdir = tmp_path / "outputs/P_r"
    optim = json.loads((workdir / "config.json").read_text())["optim"]
    assert [optim[x] for x in ("learning_rate", "warmup_steps", "weight_decay", "schedule")] == [1e-3, 2, 0.1, "linear"]
    assert list(curve(workdir, "eval/loss")) == evaluated
    assert safetensors.numpy.load_file(workdir / "model/model.safetensors")["transformer.wte.weight"].shape == (302, 16)
