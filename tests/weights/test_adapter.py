"""Adapters that PEFT saved, against PEFT's own logits."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

import jaxlm
from jaxlm.errors import UserError
from tests import oracles
from tests.oracles import torch

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    root = tmp_path_factory.mktemp("bases")
    for kind in oracles.KINDS:
        oracles.save_random_model(kind, root / kind)
    oracles.save_random_model("llama", root / "llama", tie_word_embeddings=True)
    return {path.name: path for path in root.iterdir()}


def save_adapter(base, folder, added_tokens=0, save=None, **options):
    """Returns PEFT's model, with all that it trains changed at random."""
    torch.manual_seed(1)
    model = oracles.auto_class(base.name).from_pretrained(base)
    if added_tokens:
        model.resize_token_embeddings(model.config.vocab_size + added_tokens, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 2, "lora_alpha": 3} | options))
    with torch.no_grad():
        for value in model.parameters():
            if value.requires_grad:
                value.add_(0.1 * torch.randn_like(value))
    model.save_pretrained(folder, **save or {})
    return model.eval()


def assert_same_logits(lm, model):
    source, target = np.random.default_rng(0).integers(model.config.vocab_size, size=(2, 2, 30))
    inputs = (source, target[:, :20]) if model.config.is_encoder_decoder else (source,)
    np.testing.assert_allclose(lm.logits(*inputs), oracles.logits(model, *inputs), atol=1e-4)


def change_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


PATTERNS = {"rank_pattern": {"h.1.attn.c_attn": 5, "c_fc": 1}, "alpha_pattern": {r"0\.mlp\.c_.*": 7}}
WITH_TABLES = {"save_embedding_layers": True}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gpt2", {"target_modules": "all-linear", "use_rslora": True, "bias": "all", **PATTERNS}),
        ("gpt2", {"target_modules": ["c_proj", "wte", "wpe", "lm_head"], "fan_in_fan_out": True}),
        ("gpt2", {"target_modules": ["c_proj", "wte"], "use_dora": True}),
        ("gpt2", {"modules_to_save": ["lm_head", "ln_1"], "save": WITH_TABLES}),
        ("gpt2", {"modules_to_save": ["wte"], "save": {"safe_serialization": False}}),
        ("gpt2", {"added_tokens": 3, "layers_to_transform": [1], "target_modules": ["c_attn"], "save": WITH_TABLES}),
        ("pegasus", {"target_modules": "all-linear", "use_dora": True}),
        ("bart", {"target_modules": ["fc1", "embed_tokens"], "ensure_weight_tying": True, "bias": "lora_only"}),
        ("bart", {"target_modules": ["v_proj", "embed_tokens"]}),
        ("bart", {"target_modules": ["v_proj"], "added_tokens": 2, "save": WITH_TABLES}),
        ("t5", {"modules_to_save": ["embed_tokens"]}),
        ("flan-t5", {"target_modules": ["wi_0", "o", "relative_attention_bias", "lm_head"]}),
        ("llama", {"modules_to_save": ["embed_tokens", "lm_head"], "ensure_weight_tying": True, "added_tokens": 2}),
        ("llama", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("gpt2", {"modules_to_save": ["wte"], "ensure_weight_tying": True}),
        ("llama", {"trainable_token_indices": {"embed_tokens": [301, 5, 300]}, "added_tokens": 2}),
        ("gpt2", {"trainable_token_indices": {"wte": [4, 5], "lm_head": [7]}}),
        ("bart", {"trainable_token_indices": [300, 301], "added_tokens": 2, "target_modules": ["fc1"]}),
    ],
)
def test_an_adapter_opens_on_its_base_and_is_exported_merged(kind, options, bases, tmp_path):
    model = save_adapter(bases[kind], tmp_path / "adapter", **options)
    lm = jaxlm.load(tmp_path / "adapter")
    assert_same_logits(lm, model)
    lm.save(tmp_path / "out")
    assert_same_logits(lm, oracles.open_strictly(kind, tmp_path / "out"))
    assert_same_logits(jaxlm.load(tmp_path / "out"), model)


def test_an_adapter_beside_its_base_is_applied_once(bases, tmp_path):
    model = save_adapter(bases["gpt2"], tmp_path)
    shutil.copytree(bases["gpt2"], tmp_path, dirs_exist_ok=True)
    change_config(tmp_path, base_model_name_or_path="/nowhere/base")
    assert_same_logits(lm := jaxlm.load(tmp_path), model)
    with pytest.raises(UserError, match="has an adapter"):
        lm.save(tmp_path)


def test_a_quantised_base_is_refused_with_the_cure(bases, tmp_path):
    base = shutil.copytree(bases["llama"], tmp_path / "llama")
    model = save_adapter(base, tmp_path / "adapter")
    config = json.loads((base / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    (base / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=r"16-bit model.*set base_model_name_or_path"):
        jaxlm.load(tmp_path / "adapter")
    change_config(tmp_path / "adapter", base_model_name_or_path=str(bases["llama"]))
    assert_same_logits(jaxlm.load(tmp_path / "adapter"), model)


def test_an_adapter_in_a_subfolder_is_named(bases, tmp_path, capsys):
    model = save_adapter(bases["gpt2"], shutil.copytree(bases["gpt2"], tmp_path / "base") / "french")
    jaxlm.load(tmp_path / "base")
    assert "french is not applied" in capsys.readouterr().err
    change_config(tmp_path / "base/french", base_model_name_or_path="../../base")
    assert_same_logits(jaxlm.load(tmp_path / "base/french"), model)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type='IA3'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication="),
        ({"alora_invocation_tokens": [4]}, "alora_invocation_tokens="),
        ({"an_option_to_come": 2}, "an_option_to_come=2"),
        ({"r": 4}, r"h\.0\.attn\.c_attn, but its config"),
        ({"use_dora": True}, "magnitude"),
        ({"rank_pattern": {"(": 1}}, "rank_pattern should"),
        ({"base_model_name_or_path": None}, "Set base_model_name_or_path"),
        ({"base_model_name_or_path": "/nowhere/base"}, "base_model_name_or_path.*no model at /nowhere/base"),
    ],
)
def test_an_option_that_cannot_be_applied_is_named(changes, message, bases, tmp_path):
    save_adapter(bases["gpt2"], tmp_path)
    change_config(tmp_path, **changes)
    with pytest.raises(UserError, match=message):
        jaxlm.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "message"),
    [(None, "holds no tensors"), ("score.weight", "score.weight"), ("q_proj.lora_A.weight", "q_proj, which its base")],
)
def test_an_adapters_tensors_are_all_accounted_for(name, message, bases, tmp_path):
    save_adapter(bases["gpt2"], tmp_path)
    tensors = {} if name is None else {f"base_model.model.{name}": np.zeros((2, 16), np.float32)}
    safetensors.numpy.save_file(tensors, tmp_path / "adapter_model.safetensors")
    with pytest.raises(UserError, match=message):
        jaxlm.load(tmp_path)


def test_a_table_of_whole_numbers_is_refused_under_trained_rows_too(bases, tmp_path):
    base = shutil.copytree(bases["llama"], tmp_path / "llama")
    save_adapter(base, tmp_path / "adapter", trainable_token_indices=[4])
    tensors = safetensors.numpy.load_file(base / "model.safetensors")
    tensors["model.embed_tokens.weight"] = tensors["model.embed_tokens.weight"].astype(np.int8)
    safetensors.numpy.save_file(tensors, base / "model.safetensors")
    with pytest.raises(UserError, match=r"embed_tokens\.weight is int8"):
        jaxlm.load(tmp_path / "adapter")
