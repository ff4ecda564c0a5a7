"""A process that generates many times, or at great length."""

import numpy as np
import pytest

from jaxlm.decoding import generate, live_text, loop
from jaxlm.decoding.live_text import LiveText
from tests.helpers import compilations, small_lm


def test_new_numbers_compile_nothing():
    lm = small_lm("transformer")

    def sample(i):
        numbers = {"temperature": 0.5 + i / 10, "top_k": 3 + i, "top_p": 0.9 - i / 10, "repetition_penalty": 1 + i / 10}
        more = {"no_repeat_ngram_size": 2 + i, "max_new_tokens": 10 + i, "stop_strings": ["ab" * (i + 1)], "seed": i}
        return lm.generate(["ab" + "c" * i], do_sample=True, **numbers, **more)

    sample(0)
    with compilations() as compiled:
        texts = [sample(i)[0] for i in range(1, 4)]
    assert not compiled and len(set(texts)) == 3


def test_logits_of_many_lengths_compile_few_shapes_and_agree():
    lm, ids = small_lm("transformer", d_ff=25), np.arange(40)[None] % 30
    with compilations() as compiled:
        rows = [np.asarray(lm.logits(ids[:, :length])) for length in range(1, 41)]
    assert len(compiled) <= 3
    np.testing.assert_allclose([row[0, -1] for row in rows], rows[-1][0], atol=1e-4)


@pytest.mark.slow
def test_the_table_of_ngrams_bans_what_reading_the_text_bans(monkeypatch):
    lm, options = small_lm("mingru"), {"max_new_tokens": 300, "no_repeat_ngram_size": 3, "eos_token_id": ()}
    prompts = [[1, 2, 3, 1, 2], [4]]
    expected = lm.generate_ids(prompts, **options)
    monkeypatch.setattr(generate, "LONG_TEXT", 0)
    assert lm.generate_ids(prompts, **options) == expected
    text = prompts[0] + expected[0]
    assert len(set(zip(text, text[1:], text[2:]))) == len(text) - 2


def test_a_long_text_hands_back_for_ctrl_c_and_is_the_same_however_often(monkeypatch):
    lm, options = small_lm("mingru"), {"max_new_tokens": 200, "do_sample": True, "seed": 0, "eos_token_id": ()}
    expected, stops, run = lm.generate_ids([[1]], **options), [], loop.run
    monkeypatch.setattr(generate, "TURN_SECONDS", 0)
    monkeypatch.setattr(loop, "MOST_PROGRAMS", 10**6)  # the stand-in has no cache to clear
    monkeypatch.setattr(loop, "run", lambda *args: stops.append(args[-1]) or run(*args))
    assert lm.generate_ids([[1]], **options) == expected
    assert stops == list(range(1, 201))


def test_showing_a_text_decodes_only_its_tail_and_never_half_a_character():
    content, parts, lengths = np.frombuffer(("é猫 a'" * 100).encode(), np.uint8), [], []

    def decode(ids):
        lengths.append(len(ids))
        return ids.tobytes().decode(errors="replace")

    live = LiveText(decode, parts.append)
    for end in range(1, len(content) + 1):
        live.update(content[:end])
    live.finish("é猫 a'" * 100)
    assert "".join(parts) == "é猫 a'" * 100
    assert max(lengths) < 2 * live_text.LONGEST_TAIL


@pytest.mark.parametrize(("options", "is_noted"), [({"min_new_tokens": 3}, False), ({"stop_strings": ["???"]}, True)])
def test_a_text_that_the_limit_cut_gets_a_note(options, is_noted, capsys):
    small_lm("mingru").generate(["ab"], max_new_tokens=3, **options)
    assert ("cut at the limit of 3 new tokens" in capsys.readouterr().err) == is_noted
