"""Exports of minGRU, minLSTM and hybrids open in PyTorch, by the modelling file that they carry."""

import numpy as np
import pytest
import transformers

import jaxlm
from jaxlm.models.mixers import SHIPPED
from tests import oracles
from tests.helpers import small_lm

IDS = np.random.default_rng(0).integers(0, 30, (2, 20)).tolist()
EVERY_MIXER = tuple(mixer.__name__ for mixer in SHIPPED)
LLAMA_OPTIONS = {"d_head": 6, "qk_norm": True, "qkv_bias": True, "window": 4, "unwindowed_blocks": (2,), "d_ff": None}
LLAMA_OPTIONS |= {"unrotated_blocks": (2,), "yarn": True, "rope_factor": 3.0, "rope_original_positions": 16}
MODELS = {
    "mingru": ("mingru", {}),
    "bare minlstm": ("minlstm", {"conv_width": 0, "d_ff": 0, "d_inner": 10, "tie_head": True}),
    "every mixer": ("hybrid", {"mixers": EVERY_MIXER, "n_layers": len(EVERY_MIXER), "window": 3}),
    "convolved": ("hybrid", {"conv_width": 2, "rope_theta": 0.0, "activation": "relu_squared"}),
    "hybridized llama": ("hybrid_llama", {"recurrent_blocks": (0,), "n_layers": 3, **LLAMA_OPTIONS}),
    "hybridized gpt2": ("hybrid_transformer", {"recurrent_blocks": (1,), "recurrent_mixer": "delta"}),
}


@pytest.mark.parametrize("name", MODELS)
def test_logits_and_cached_generation_match(name, tmp_path):
    family, options = MODELS[name]
    lm, torch = small_lm(family, **options), oracles.torch
    lm.save(tmp_path)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, trust_remote_code=True, output_loading_info=True
    )
    assert not any(report.values()), report
    np.testing.assert_allclose(lm.logits(IDS), oracles.logits(model.double(), IDS), atol=1e-4)

    widths = []
    model.blocks[0].register_forward_hook(lambda block, inputs, output: widths.append(output.shape[1]))
    prompts, lengths = [IDS[0][:7], IDS[1][:2]], {"min_new_tokens": 9, "max_new_tokens": 9}
    padded = torch.tensor([prompts[0], [0] * 5 + prompts[1]])
    mask = torch.tensor([[1] * 7, [0] * 5 + [1] * 2])
    written = model.generate(padded, attention_mask=mask, **lengths)[:, 7:].tolist()
    assert written == lm.generate_ids(prompts, **lengths)
    assert widths == [7] + [1] * 8
    beams = [oracles.generate(model, prompts, num_beams=3, use_cache=x, **lengths) for x in (True, False)]
    assert beams[0] == beams[1]


def test_jaxlm_runs_no_code_from_an_export_and_opens_what_pytorch_saves(tmp_path):
    lm = small_lm("mingru")
    lm.save(tmp_path)
    transformers.AutoModelForCausalLM.from_pretrained(tmp_path, trust_remote_code=True).save_pretrained(tmp_path)
    (tmp_path / "modeling_jaxlm.py").write_text("raise SystemExit('it was run')")
    again = jaxlm.load(tmp_path)
    assert again.tokenizer("a cat").input_ids == lm.tokenizer("a cat").input_ids
    np.testing.assert_array_equal(again.logits(IDS), lm.logits(IDS))


def test_any_other_model_says_that_it_needs_jaxlm(tmp_path):
    small_lm("recursive").save(tmp_path)
    assert "It needs jaxlm" in (tmp_path / "README.md").read_text()
    assert not list(tmp_path.glob("*.py"))


@pytest.mark.parametrize(("family", "layer"), [("mingru", "out"), ("hybrid", "mixer_norm")])
def test_a_layer_that_is_replaced_in_pytorch_is_the_one_that_runs(family, layer, tmp_path):
    """PEFT replaces layers so."""
    small_lm(family).save(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, trust_remote_code=True)
    before, block = oracles.logits(model, IDS), model.blocks[0]
    setattr(block, layer, oracles.torch.nn.Sequential(getattr(block, layer), oracles.torch.nn.ReLU()))
    assert np.abs(oracles.logits(model, IDS) - before).max() > 1e-3
