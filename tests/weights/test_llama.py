"""Each model type of the Llama family, in and out, against transformers on small random models."""

import dataclasses
import json

import numpy as np
import pytest
import safetensors.numpy
import transformers

import jaxlm
from jaxlm import convert
from jaxlm.errors import UserError
from jaxlm.models.params import params_of
from tests import oracles
from tests.helpers import small_lm, train

IDS = np.random.default_rng(0).integers(1, 300, (1, 32)).tolist()
LLAMA3 = {"rope_type": "llama3", "rope_theta": 50.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 48}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
YARN_OPTIONS = {"beta_fast": 6.0, "beta_slow": 0.5, "truncate": False, "mscale": 2.0, "mscale_all_dim": 0.7}
CASES = {
    "llama3": ("llama", {"rope_parameters": LLAMA3, "head_dim": 16, "tie_word_embeddings": True}),
    "biased": ("llama", {"attention_bias": True, "mlp_bias": True, "rope_scaling": {"type": "linear", "factor": 2.0}}),
    "mistral": ("mistral", {"sliding_window": 5}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 6, "rope_theta": 1e6}),
    "yarn": ("qwen2", {"rope_scaling": YARN, "hidden_size": 64}),
    "yarn with options": ("llama", {"rope_scaling": YARN | YARN_OPTIONS, "head_dim": 32}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
}


def change_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


@pytest.mark.parametrize("case", CASES)
def test_logits_and_export_match(case, tmp_path):
    kind, changes = CASES[case]
    model = oracles.save_random_model(kind, tmp_path / "in", **changes)
    lm, expected = jaxlm.load(tmp_path / "in"), oracles.logits(model, IDS)
    np.testing.assert_allclose(lm.logits(IDS), expected, atol=1e-4)
    if kind == "mistral":  # the cache, far beyond the window
        prompts = [IDS[0][:9], IDS[0][:2]]
        assert lm.generate_ids(prompts, max_new_tokens=12) == oracles.generate(model, prompts, max_new_tokens=12)
    lm.save(tmp_path / "out")
    config = lm.model.config
    exported = oracles.open_strictly(kind, tmp_path / "out")
    assert exported.config.model_type == kind
    np.testing.assert_allclose(oracles.logits(exported, IDS), expected, atol=1e-6)
    assert jaxlm.load(tmp_path / "out").model.config == dataclasses.replace(config, d_head=config.head_dim)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_scaling": {"type": "longrope", "factor": 4}}, "rope_scaling has rope_type='longrope'"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "rope_parameters lacks 'factor'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ({"hidden_act": "xielu"}, "hidden_act='xielu'"),
        ({"model_type": "qwen3", "layer_types": ["linear_attention"] * 2}, "layer_types"),
    ],
)
def test_an_option_whose_maths_we_lack_is_named(changes, message, tmp_path):
    small_lm("llama").save(tmp_path)
    change_config(tmp_path, **changes)
    with pytest.raises(UserError, match=message):
        jaxlm.load(tmp_path)


@pytest.mark.parametrize(
    ("options", "kind"),
    [({"window": 3}, "mistral"), ({"qk_norm": True}, "qwen3"), ({"qk_norm": True, "mlp_bias": True}, "jaxlm")],
)
def test_a_model_from_scratch_is_exported_in_a_type_that_can_hold_it(options, kind, tmp_path):
    small_lm("llama", **options).save(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == kind
    (name, value), *_ = options.items()
    assert getattr(jaxlm.load(tmp_path).model.config, name) == value


def test_it_trains_from_scratch_and_opens_in_transformers(text_file, tmp_path):
    train("tiny", tmp_path, text_file, model__family="llama", model__n_kv_heads=1, train__steps=2)
    lm = jaxlm.load(tmp_path)
    ids = lm.tokenizer(["the cat"]).input_ids
    expected = oracles.logits(oracles.open_strictly("llama", tmp_path / "model"), ids)
    np.testing.assert_allclose(lm.logits(ids), expected, atol=1e-4)


def test_bfloat16_is_held_if_asked_for_or_on_an_accelerator_and_an_export_can_keep_it(tmp_path, monkeypatch):
    oracles.save_random_model("llama", tmp_path / "in", tie_word_embeddings=True).bfloat16().save_pretrained(
        tmp_path / "in"
    )
    wide, narrow = jaxlm.load(tmp_path / "in"), jaxlm.load(tmp_path / "in", dtype="bfloat16")

    def held(lm):
        return {x.dtype.name for x in params_of(lm.model).values() if x.ndim == 2}

    assert (held(wide), held(narrow)) == ({"float32"}, {"bfloat16"})
    assert 0 < np.abs(narrow.logits(IDS) - wide.logits(IDS)).max() < 0.05 * np.abs(wide.logits(IDS)).max()
    assert narrow.generate_ids([IDS[0][:4]], max_new_tokens=1) == [[narrow.logits(IDS)[0, 3].argmax()]]

    assert convert.main([f"--model={tmp_path / 'in'}", f"--output={tmp_path / 'out'}", "--dtype=source"]) == 0
    before, after = (safetensors.numpy.load_file(tmp_path / name / "model.safetensors") for name in ("in", "out"))
    assert {name: x.tobytes() for name, x in before.items()} == {name: x.tobytes() for name, x in after.items()}
    assert oracles.open_strictly("llama", tmp_path / "out").dtype == oracles.torch.bfloat16

    wide.save(tmp_path / "float32")
    monkeypatch.setattr("jaxlm.api.compute_dtype", lambda precision: "bfloat16")  # as on a GPU
    assert (held(jaxlm.load(tmp_path / "in")), held(jaxlm.load(tmp_path / "float32"))) == ({"bfloat16"}, {"float32"})


def test_evaluation_does_not_default_to_all_of_a_long_context(text_file, monkeypatch):
    lengths = []
    monkeypatch.setattr(
        "jaxlm.api.evaluate_source", lambda card, params, config, *_, **__: lengths.append(config.seq_len)
    )
    for positions in (131072, 1024):
        small_lm("llama", max_positions=positions).evaluate(text_file)
    assert lengths == [4096, 1024]


def test_llama3_scaling_with_no_lengths_takes_the_model_types_own(tmp_path):
    small_lm("llama").save(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["max_position_embeddings"]
    config["rope_parameters"] = {key: x for key, x in LLAMA3.items() if key != "original_max_position_embeddings"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    ids = (np.array(IDS) % 30).tolist()
    expected = oracles.logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), ids)
    np.testing.assert_allclose(jaxlm.load(tmp_path).logits(ids), expected, atol=1e-4)


def test_quantisation_is_refused_inside_a_text_config_too(tmp_path):
    small_lm("llama").save(tmp_path)
    change_config(tmp_path, model_type="qwen3_5", text_config={"quantization_config": {"quant_method": "fp8"}})
    with pytest.raises(UserError, match="is quantised"):
        jaxlm.load(tmp_path)
