"""Published checkpoints, against PyTorch."""

import subprocess
import sys

import numpy as np
import pytest
import transformers

import jaxlm
from tests import oracles

pytestmark = pytest.mark.slow
SMOL = "HuggingFaceTB/SmolLM2-135M"
PROMPTS = ["Hello", "The lighthouse keeper climbed the stairs and", "In 1969, two men"]
ARTICLES = [
    "summarize: The town council voted on Tuesday to close the old bridge for eighteen months. Engineers had found "
    "cracks in two of its piers. Buses will be diverted through the market square, and a ferry will carry walkers and "
    "cyclists across the river free of charge. Shopkeepers fear that they will lose a third of their trade.",
    "summarize: Ana: Are you coming tonight? Ben: I can't, I have to finish a report. Ana: Tomorrow, then.",
]


@pytest.mark.parametrize(
    "name",
    ["gpt2", "distilbert/distilgpt2", "google-t5/t5-small", "google/flan-t5-small", "facebook/bart-large-cnn", SMOL],
)
def test_logits_decoding_and_export_match(name, tmp_path):
    lm, model = jaxlm.load(name), oracles.auto_class(name).from_pretrained(name, dtype=oracles.torch.float32).eval()
    seq2seq = lm.model.is_encoder_decoder
    texts = ARTICLES if seq2seq else PROMPTS
    prompts = lm.tokenizer(texts).input_ids
    inputs = (
        ([prompts[0] * 3], [[model.config.decoder_start_token_id, *prompts[1]]])
        if seq2seq
        else (lm.tokenizer(ARTICLES[:1]).input_ids,)
    )
    expected = oracles.logits(model, *inputs)
    print(f"{name}: the largest difference in logits is {np.abs(lm.logits(*inputs) - expected).max():.1e}")
    np.testing.assert_allclose(lm.logits(*inputs), expected, rtol=0, atol=1e-3)

    penalties = {"max_new_tokens": 24, "repetition_penalty": 1.2, "no_repeat_ngram_size": 2}
    for options in [{}] if "bart" in name else [penalties, penalties | {"num_beams": 4, "length_penalty": 0.8}]:
        tokens = oracles.generate(model, prompts, **options)
        assert lm.generate_ids(prompts, **options) == tokens
    assert lm.generate(texts, **options) == lm.tokenizer.batch_decode(tokens, skip_special_tokens=True)

    lm.save(tmp_path)
    np.testing.assert_allclose(oracles.logits(oracles.open_strictly(name, tmp_path), *inputs), expected, atol=1e-5)
    (tmp_path / "model.safetensors").unlink()  # pytest keeps its folders


def test_pythia_is_as_near_to_float64_as_pytorchs_float32_is(tmp_path):
    name = "EleutherAI/pythia-70m"
    lm, model = jaxlm.load(name), oracles.auto_class(name).from_pretrained(name, dtype=oracles.torch.float32).eval()
    prompts, ids = lm.tokenizer(PROMPTS).input_ids, lm.tokenizer([" ".join(ARTICLES)]).input_ids
    assert lm.generate_ids(prompts, max_new_tokens=24) == oracles.generate(model, prompts, max_new_tokens=24)
    single = oracles.logits(model, ids)
    exact = oracles.logits(model.double(), ids)
    ours, theirs = (np.abs(np.asarray(x) - exact).mean() for x in (lm.logits(ids), single))
    print(f"{name}: the mean distance from float64's logits is {ours:.1e}, and PyTorch's is {theirs:.1e}")
    assert ours < 1.25 * theirs  # the distance of each is itself rounding noise
    lm.save(tmp_path)
    np.testing.assert_allclose(oracles.logits(oracles.open_strictly(name, tmp_path).double(), ids), exact, atol=1e-6)
    (tmp_path / "model.safetensors").unlink()


def test_a_chat_has_transformers_logits_and_tokens_turn_after_turn():
    lm = jaxlm.load(f"{SMOL}-Instruct")
    model = oracles.auto_class(SMOL).from_pretrained(f"{SMOL}-Instruct", dtype=oracles.torch.float32).eval()
    messages = []
    for question in ("What is the capital of France?", "Name a river there.", "How long is it?"):
        messages.append({"role": "user", "content": question})
        ids = lm.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        expected = lm.tokenizer.decode(oracles.generate(model, [ids], max_new_tokens=32)[0], skip_special_tokens=True)
        assert lm.chat(messages, max_new_tokens=32) == expected
        messages.append({"role": "assistant", "content": expected})
    difference = np.abs(lm.logits([ids]) - oracles.logits(model, [ids])).max()
    print(f"{SMOL}-Instruct: the largest difference in logits is {difference:.1e}")
    assert difference < 1e-3


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("form", ["safetensors", "bin"])
def test_importing_needs_little_more_memory_than_the_weights(form, tmp_path):
    if form == "bin":
        model = oracles.auto_class("gpt2").from_pretrained("gpt2")
        model.config.save_pretrained(tmp_path)
        transformers.AutoTokenizer.from_pretrained("gpt2").save_pretrained(tmp_path)
        oracles.torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    program = """
import re, sys, jax, jaxlm.api, transformers
def peak(): return 1024 * int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
transformers.AutoTokenizer, transformers.GPT2Config, transformers.GPT2Tokenizer, jax.numpy.zeros(1)
libraries = peak()
model = jaxlm.load(sys.argv[1]).model
print((peak() - libraries) / sum(x.nbytes for x in jax.tree.leaves(model)))
"""
    command = [sys.executable, "-c", program, tmp_path if form == "bin" else "gpt2"]
    ratio = float(subprocess.run(command, capture_output=True, check=True).stdout)
    (tmp_path / "pytorch_model.bin").unlink(missing_ok=True)
    print(f"Importing {form} takes {ratio:.2f} times the weights")
    assert ratio < 1.5
