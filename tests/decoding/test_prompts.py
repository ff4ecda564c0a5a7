"""Prompts get the ids that training gave such texts, and new text joins them."""

import dataclasses

import numpy as np
import pytest

import jaxlm
from jaxlm.data.text.tokenizer import Tokenizer
from jaxlm.decoding.generate import Generator
from jaxlm.weights.card import Usage
from tests.data.test_special_tokens import sentencepiece
from tests.helpers import random_weights, small_card, small_lm, train, write_jsonl


def generator(family, style, **changes):
    tokenizer = Tokenizer.from_transformers(sentencepiece(style))
    card = dataclasses.replace(small_card(family, vocab_size=tokenizer.size), tokenizer=tokenizer, **changes)
    return Generator(card, random_weights(card.blueprint), {})


@pytest.mark.parametrize(("family", "style"), [("transformer", "metaspace"), ("t5", "words")])
def test_a_prompt_has_the_ids_that_transformers_gives_it(family, style):
    typed = "the cat</s>" if family == "t5" else "<s>the cat"
    plain, marked = generator(family, style).encode(["the cat", typed])
    assert plain.tolist() == sentencepiece(style)("the cat").input_ids
    assert np.isin(marked, [1, 2]).sum() == 1


def test_a_model_that_was_trained_without_bos_is_given_none():
    (ids,) = generator("transformer", "metaspace", usage=Usage(seq_len=16, bos=False)).encode(["the cat"])
    assert ids.tolist() == sentencepiece("metaspace")("the cat").input_ids[1:]


@pytest.mark.parametrize(("style", "prompt"), [("metaspace", "the"), ("prepended", "the"), ("words", "the ")])
def test_prompt_and_new_text_join(style, prompt, monkeypatch):
    ours = generator("transformer", style)
    new = sentencepiece(style)("cat", add_special_tokens=False).input_ids
    monkeypatch.setattr(ours, "_search", lambda *_: [np.array(new)])
    assert prompt + ours.texts([prompt])[0] == "the cat"


def test_a_prompts_unknown_characters_are_named(capsys):
    generator("t5", "words").encode(["a {cat}"])
    assert "'{', '}'" in capsys.readouterr().err


@pytest.mark.slow
def test_a_fine_tuned_encoder_decoder_writes_at_its_trained_lengths_in_generate_and_evaluate(tmp_path, capsys):
    small_lm("t5").save(tmp_path / "base")
    sources = ["the cat sees a dog near the old red bird", "a dog"]
    data = write_jsonl(tmp_path / "a.jsonl", [{"source": x, "target": "a"} for x in sources])
    changes = {"model__pretrained": str(tmp_path / "base"), "data__target_len": 30, "data__validation_fraction": 0}
    train("pegasus", tmp_path / "run", data, stop_after=0, **changes)
    lm = jaxlm.load(tmp_path / "run")
    capsys.readouterr()
    texts = lm.generate(sources)
    assert "limit of 30 new tokens" in capsys.readouterr().err
    assert texts == [row["prediction"] for row in lm.evaluate(data)["predictions"]]
    assert texts == lm.generate(sources, max_new_tokens=30, seq_len=16)
