"""Checkpoints as other trainers leave them, and the less usual configs, against transformers."""

import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy

import jaxlm
from jaxlm import convert
from jaxlm.errors import UserError
from jaxlm.models import Tokens
from jaxlm.store.open_model import open_model
from tests import oracles
from tests.helpers import char_tokenizer, small_lm
from tests.oracles import torch

SOURCE, TARGET = np.random.default_rng(0).integers(40, size=(2, 2, 30))
PAIR = SOURCE, TARGET[:, :20]


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    return oracles.save_random_model("gpt2", folder), folder


def without(pattern, source, folder):
    return shutil.copytree(source, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns(pattern))


def change_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def assert_opens_and_survives_export(model, folder):
    lm, expected = jaxlm.load(folder), oracles.logits(model, *PAIR)
    np.testing.assert_allclose(lm.logits(*PAIR), expected, atol=1e-4)
    lm.save(folder / "out")
    exported = oracles.open_strictly("seq2seq", folder / "out")
    assert type(exported) is type(model)
    np.testing.assert_allclose(oracles.logits(exported, *PAIR), expected, atol=1e-6)
    np.testing.assert_array_equal(jaxlm.load(folder / "out").logits(*PAIR), lm.logits(*PAIR))
    return lm


@pytest.mark.parametrize("kind", ["pegasus", "bart"])
def test_a_decoder_may_differ_from_its_encoder(kind, tmp_path):
    changes = {"decoder_attention_heads": 4, "decoder_ffn_dim": 10, "encoder_layerdrop": 0.2, "decoder_layerdrop": 0.1}
    changes["tie_word_embeddings"] = kind == "pegasus"  # untied, each side has an embedding of its own
    model = oracles.save_random_model(kind, tmp_path, **changes)
    lm = assert_opens_and_survives_export(model, tmp_path)
    assert changes.items() <= json.loads((tmp_path / "out/config.json").read_text()).items()
    prompts = SOURCE[:, :6].tolist()
    assert lm.generate_ids(prompts, max_new_tokens=6) == oracles.generate(model, prompts, max_new_tokens=6)


def test_an_untied_bart_of_ours_opens_in_transformers(tmp_path):
    lm, ids = small_lm("bart"), SOURCE[:, :8] % 30
    lm.save(tmp_path)
    expected = oracles.logits(oracles.open_strictly("bart", tmp_path), ids, ids)
    np.testing.assert_allclose(lm.logits(ids, ids), expected, atol=1e-4)


def test_layerdrop_skips_whole_blocks_at_its_rate():
    model = small_lm("pegasus", n_layers=1, encoder_layerdrop=0.25).model
    source = Tokens.whole(SOURCE[:, :4] % 30)

    def encoded(key):
        return model.encode(source, key=key).layers[0].keys

    drawn = np.asarray(jax.jit(jax.vmap(encoded))(jax.random.split(jax.random.key(0), 400)))
    is_kept = np.isclose(drawn, jax.jit(encoded)(None), atol=1e-4).all((1, 2, 3, 4))
    assert 0.18 < 1 - is_kept.mean() < 0.32
    skipped = model.encoder.norm(model.lookup(source.ids) + model.encoder.sinusoids[:4])
    np.testing.assert_allclose(drawn[~is_kept][-1], model.decoder.blocks[0].cross.project(skipped).keys, atol=1e-4)


@pytest.mark.parametrize("kind", ["mt5", "tied mt5"])
def test_mt5_opens_and_stays_mt5(kind, tmp_path):
    oracles.save_random_model("flan-t5", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    dropped = ("scale_decoder_outputs", "feed_forward_proj", "dense_act_fn", "is_gated_act", "architectures")
    config = {key: value for key, value in config.items() if key not in dropped}
    config |= {"model_type": "mt5", "tie_word_embeddings": kind == "tied mt5"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    if kind == "tied mt5":
        tensors = safetensors.numpy.load_file(tmp_path / "model.safetensors")
        del tensors["lm_head.weight"]
        tensors["shared.weight"] /= 4
        safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    assert_opens_and_survives_export(oracles.open_strictly("mt5", tmp_path), tmp_path)


@pytest.mark.parametrize("sides", [["encoder", "decoder"], ["decoder"]])
def test_an_untied_t5_needs_no_shared_weight(sides, tmp_path):
    model = oracles.save_random_model("flan-t5", tmp_path)
    tensors = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    table = tensors.pop("shared.weight")
    tensors |= {f"{side}.embed_tokens.weight": table for side in sides}
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    assert_opens_and_survives_export(model, tmp_path)


def test_keys_that_transformers_reads_from_any_config_are_not_ignored(gpt2, tmp_path):
    shutil.copytree(gpt2[1], tmp_path, dirs_exist_ok=True)
    change_config(tmp_path, num_attention_heads=4)
    expected = oracles.logits(oracles.open_strictly("gpt2", tmp_path), SOURCE)
    np.testing.assert_allclose(jaxlm.load(tmp_path).logits(SOURCE), expected, atol=1e-4)
    change_config(tmp_path, is_causal=False)
    with pytest.raises(UserError, match="is_causal=False"):
        jaxlm.load(tmp_path)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: {f"module._orig_mod.{name}": x for name, x in state.items()},
        lambda state: {name.replace(".attn.", "._checkpoint_wrapped_module.attn."): x for name, x in state.items()},
        lambda state: {"epoch": 3, "state_dict": {f"model.{name}": x for name, x in state.items()}},
        lambda state: {name.replace("transformer.", "net.backbone."): x for name, x in state.items()},
    ],
)
def test_a_wrapped_model_opens(wrap, gpt2, tmp_path):
    model, folder = gpt2
    torch.save(wrap(model.state_dict()), without("*.safetensors", folder, tmp_path) / "pytorch_model.bin")
    np.testing.assert_allclose(jaxlm.load(tmp_path).logits(SOURCE), oracles.logits(model, SOURCE), atol=1e-4)


def test_a_wrapper_may_have_the_name_of_the_models_own_prefix(tmp_path):
    model = oracles.save_random_model("pegasus", tmp_path)
    torch.save({f"model.{name}": x for name, x in model.state_dict().items()}, tmp_path / "pytorch_model.bin")
    np.testing.assert_allclose(jaxlm.load(tmp_path).logits(*PAIR), oracles.logits(model, *PAIR), atol=1e-4)


@pytest.mark.parametrize(
    ("extra", "message"),
    [("value_head.weight", "has the tensor value_head.weight"), ("model.ln_f.bias", "has both .* and model.ln_f.bias")],
)
def test_a_wrappers_other_tensors_are_named(extra, message, gpt2, tmp_path):
    state = {f"model.{name}": x for name, x in gpt2[0].state_dict().items()} | {extra: torch.zeros(16)}
    torch.save(state, without("*.safetensors", gpt2[1], tmp_path) / "pytorch_model.bin")
    with pytest.raises(UserError, match=message):
        jaxlm.load(tmp_path)


def test_a_trainers_checkpoint_takes_the_tokenizer_that_is_named(gpt2, tmp_path, capsys):
    for step in (90, 100):
        newest = without("tokenizer*", gpt2[1], tmp_path / f"checkpoint-{step}")
    (tmp_path / "checkpoint-110").mkdir()  # its saving was cut off
    with pytest.raises(UserError, match=r"newest is .*checkpoint-100"):
        open_model(tmp_path)
    for name in (None, "char"):
        with pytest.raises(UserError, match=r"tokenizer\.name.*--tokenizer"):
            open_model(newest, name)
    own = open_model(gpt2[1]).card.tokenizer
    assert open_model(newest, gpt2[1]).card.tokenizer.fingerprint == own.fingerprint

    char_tokenizer().save(tmp_path / "characters")
    assert open_model(gpt2[1], tmp_path / "characters").card.tokenizer.fingerprint == own.fingerprint
    assert "characters is not used" in capsys.readouterr().err
    open_model(newest, tmp_path / "characters")
    assert "may be another model's" in capsys.readouterr().err
    own.with_special_tokens(["<new>"]).save(tmp_path / "larger")
    with pytest.raises(UserError, match="has 301 tokens"):
        open_model(newest, tmp_path / "larger")


def test_convert_takes_a_tokenizer(gpt2, tmp_path):
    bare = without("tokenizer*", gpt2[1], tmp_path / "checkpoint-5")
    assert convert.main([f"--model={bare}", f"--tokenizer={gpt2[1]}", f"--output={tmp_path / 'out'}"]) == 0
    assert open_model(tmp_path / "out").card.tokenizer.fingerprint == open_model(gpt2[1]).card.tokenizer.fingerprint
