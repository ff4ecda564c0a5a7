"""Qwen3.5, Gemma 3, LFM2 and GPT-NeoX, in and out, against transformers and PEFT on small random models."""

import json

import jax
import numpy as np
import pytest
import safetensors.numpy
import transformers

import jaxlm
from jaxlm.errors import UserError
from jaxlm.models import Tokens
from tests import oracles
from tests.helpers import curve, plan, train

IDS = np.random.default_rng(0).integers(1, 300, (1, 70)).tolist()
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
FULL, LINEAR = "full_attention", "linear_attention"
OTHER_OPTIONS = {
    "qwen3_5_text": {"layer_types": [FULL, LINEAR, LINEAR], "attention_bias": True, "rope_scaling": YARN},
    "gemma3_text": {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 30.0},
    "lfm2": {"conv_bias": True, "conv_L_cache": 4, "block_auto_adjust_ff_dim": False, "tie_embedding": False},
    "gpt_neox": {"use_parallel_residual": False, "attention_bias": False, "rotary_pct": 0.5, "rotary_emb_base": 50},
}
FAMILIES = {"qwen3_5_text": "qwen3_5", "gemma3_text": "gemma3", "lfm2": "lfm2", "gpt_neox": "gpt_neox"}


@pytest.fixture(scope="module", params=oracles.PUBLISHED)
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("published") / request.param
    return request.param, folder, oracles.save_random_model(request.param, folder)


def change_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


def assert_in_and_out(kind, folder, model, output):
    lm, expected = jaxlm.load(folder), oracles.logits(model, IDS)
    np.testing.assert_allclose(lm.logits(IDS), expected, atol=1e-4)
    lm.save(output)
    exported = oracles.open_strictly(kind, output)
    assert exported.config.model_type == kind
    np.testing.assert_allclose(oracles.logits(exported, IDS), expected, atol=1e-4)
    before, after = (safetensors.numpy.load_file(x / "model.safetensors") for x in (folder, output))
    np.testing.assert_equal(after, before)
    return lm


def test_logits_greedy_tokens_packed_rows_and_the_export_match(saved, tmp_path):
    kind, folder, model = saved
    lm = assert_in_and_out(kind, folder, model, tmp_path)
    prompts = [IDS[0][:9], IDS[0][:2]]
    assert lm.generate_ids(prompts, max_new_tokens=12) == oracles.generate(model, prompts, max_new_tokens=12)

    lengths = [1, 2, 64, 3]  # the third crosses a chunk of the delta rule
    segments = np.repeat([1, 2, 3, 4], lengths)[None]
    positions = np.concatenate([np.arange(n) for n in lengths])[None]
    packed = jax.jit(lambda x: lm.model.head()(lm.model(x).hidden))(Tokens(np.array(IDS), segments, positions))
    apart = [oracles.logits(model, [x.tolist()]) for x in np.split(np.array(IDS[0]), np.cumsum(lengths)[:-1])]
    np.testing.assert_allclose(packed, np.concatenate(apart, 1), atol=1e-4)


@pytest.mark.parametrize("kind", OTHER_OPTIONS)
def test_their_other_options_match(kind, tmp_path):
    model = oracles.save_random_model(kind, tmp_path / "in", **OTHER_OPTIONS[kind])
    assert_in_and_out(kind, tmp_path / "in", model, tmp_path / "out")


@pytest.mark.slow
def test_peft_opens_the_adapter_with_its_new_tokens(saved, documents_file, tmp_path):
    import peft

    kind, folder, _ = saved
    keys = {"model__pretrained": str(folder), "model__lora_rank": 2, "tokenizer__special_tokens": ["<yes>"]}
    train("tiny", tmp_path, documents_file, train__steps=2, train__export="last", **keys)
    base = oracles.open_strictly(kind, folder)
    base.resize_token_embeddings(base.config.vocab_size + 1)
    ids = [[*IDS[0][:-1], base.config.vocab_size - 1]]
    untuned = oracles.logits(base, ids)
    tuned = oracles.logits(peft.PeftModel.from_pretrained(base, tmp_path / "adapter").eval(), ids)
    assert np.abs(tuned - untuned)[:, :-1, :-1].max() > 0.05
    for name in ("model", "adapter"):
        np.testing.assert_allclose(jaxlm.load(tmp_path / name).logits(ids), tuned, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", FAMILIES)
def test_it_trains_from_scratch_and_opens_in_transformers(kind, documents_file, tmp_path):
    train("tiny", tmp_path, documents_file, model__family=FAMILIES[kind], model__n_layers=6, train__steps=24)
    losses = curve(tmp_path, "eval/loss")
    assert losses[24] < losses[0] - 0.2
    lm = jaxlm.load(tmp_path)
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")(["the cat sees"]).input_ids
    assert ids == lm.tokenizer(["the cat sees"]).input_ids
    expected = oracles.logits(oracles.open_strictly(kind, tmp_path / "model"), ids)
    np.testing.assert_allclose(lm.logits(ids), expected, atol=1e-4)


def test_the_text_model_opens_from_a_checkpoint_with_vision_and_draft_weights(tmp_path):
    text = oracles.save_random_model("qwen3_5_text", tmp_path).config.to_dict()
    vision = {"depth": 1, "hidden_size": 8, "num_heads": 2, "intermediate_size": 8, "out_hidden_size": 24}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision, tie_word_embeddings=True)
    whole = transformers.Qwen3_5ForConditionalGeneration(config).eval()
    whole.save_pretrained(tmp_path)
    tensors = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    assert any(".visual." in name for name in tensors)
    safetensors.numpy.save_file(tensors | {"mtp.fc.weight": np.ones((2, 2))}, tmp_path / "model.safetensors")
    np.testing.assert_allclose(jaxlm.load(tmp_path).logits(IDS), oracles.logits(whole, IDS), atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping=30.0"),
        ({"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"layer_types": ["chunked_attention"] * 3}, "layer_types"),
        ({"rope_parameters": {"sliding_attention": {"rope_type": "linear", "factor": 2}}}, "scales sliding"),
        ({"model_type": "mamba"}, "'mamba'.*qwen3_5_text, gemma3_text, lfm2, gpt_neox"),
    ],
)
def test_an_option_whose_maths_we_lack_is_named(changes, message, tmp_path):
    oracles.save_random_model("gemma3_text", tmp_path)
    change_config(tmp_path, **changes)
    with pytest.raises(UserError, match=message):
        jaxlm.load(tmp_path)


def test_a_fine_tuning_stretches_the_context_by_yarn(text_file, tmp_path):
    base, run = tmp_path / "base", tmp_path / "run"
    oracles.save_random_model("llama", base, max_position_embeddings=8, head_dim=16)
    keys = {"model__pretrained": str(base), "model__lora_rank": 2, "train__steps": 2}
    with pytest.raises(UserError, match=r"model\.max_positions=16"):
        train("tiny", run, text_file, **keys)
    for stop_after in (1, None):
        train("tiny", run, text_file, stop_after=stop_after, model__max_positions=24, **keys)
    exported, ids = oracles.open_strictly("llama", run / "model"), [IDS[0][:24]]
    rope = exported.config.rope_parameters
    assert (rope["rope_type"], rope["factor"], rope["original_max_position_embeddings"]) == ("yarn", 3, 8)
    np.testing.assert_allclose(jaxlm.load(run).logits(ids), oracles.logits(exported, ids), atol=1e-4)
    assert jaxlm.load(run / "checkpoints/2").model.config.rope_factor == 3
    assert not (run / "adapter").exists()  # PEFT would apply it to the base as that was


@pytest.mark.parametrize(("positions", "factor"), [(256, 4), (512, 8)])
def test_yarn_that_already_reaches_the_context_is_not_stretched_again(positions, factor, text_file, tmp_path):
    oracles.save_random_model("qwen2", tmp_path, max_position_embeddings=64, rope_scaling=dict(YARN))
    made = plan("tiny", text_file, model__pretrained=str(tmp_path), model__max_positions=positions)
    assert made.card.blueprint.config.rope_factor == factor
