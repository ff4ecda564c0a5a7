import numpy as np
import pytest

from jaxlm.decoding import loop, rules
from jaxlm.decoding.options import GenerationOptions
from jaxlm.decoding.stop_strings import stop_table
from jaxlm.errors import UserError
from jaxlm.ops import kernels
from tests.helpers import DECODERS, char_tokenizer, small_lm

PROMPTS = ["ab", "the cats."]
TEN = {"min_new_tokens": 10, "max_new_tokens": 10}


def greedy_by_full_passes(lm, ids, steps, window=10**6):
    ids = list(ids)
    for _ in range(steps):
        seen = ids[-window:]
        padded = np.pad(seen, (0, min(window, 48) - len(seen)))  # one shape; later tokens change nothing
        ids.append(int(lm.logits([padded])[0, len(seen) - 1].argmax()))
    return ids[-steps:]


@pytest.mark.parametrize("family", [*DECODERS, "pegasus", "t5"])
def test_a_ragged_batch_gives_what_each_prompt_gives_alone_with_and_without_the_cache(family):
    lm = small_lm(family)
    together = lm.generate(PROMPTS, **TEN)
    assert together == lm.generate(PROMPTS, batch_size=1, **TEN) == lm.generate(PROMPTS, use_cache=False, **TEN)
    assert together[0] != together[1]


@pytest.mark.parametrize("family", ["mingru", "transformer"])
def test_greedy_takes_the_likeliest_token_and_a_prompt_may_begin_with_eos(family):
    lm, prompt = small_lm(family), [char_tokenizer().eos_id, 3, 4]
    assert lm.generate_ids([prompt], max_new_tokens=10, eos_token_id=()) == [greedy_by_full_passes(lm, prompt, 10)]


def test_the_window_slides_beyond_the_models_positions(capsys):
    lm, prompts = small_lm("transformer", max_positions=8), [[1, 2, 3], [4, 5, 6, 7, 8], list(range(11))]
    expected = [greedy_by_full_passes(lm, prompt, 14, window=8) for prompt in prompts]
    assert lm.generate_ids(prompts[:2], max_new_tokens=14, eos_token_id=()) == expected[:2]
    assert lm.generate_ids(prompts[2:], max_new_tokens=14, eos_token_id=()) == expected[2:]
    assert "last 8 tokens" in capsys.readouterr().err


def test_the_cache_is_no_longer_than_the_model_can_use(monkeypatch):
    lm, lengths = small_lm("transformer", max_positions=8), []
    make = type(lm.model).initial_state
    monkeypatch.setattr(type(lm.model), "initial_state", lambda *args: lengths.append(args[2]) or make(*args))
    lm.generate_ids([[1]], max_new_tokens=5000, eos_token_id=list(range(char_tokenizer().size)))
    assert lengths == [17]


def test_a_setting_that_is_not_implemented_gives_a_warning(capsys):
    GenerationOptions.resolve({"exponential_decay_length_penalty": [1, 3.0], "renormalize_logits": False}, {})
    assert capsys.readouterr().err.count("exponential_decay_length_penalty, which jaxlm does not apply") == 1


def test_sequence_routing_decodes_without_a_cache():
    lm = small_lm("recursive", routing="sequence")
    first = int(lm.logits([[1, 2]])[0, -1].argmax())
    second = int(lm.logits([[1, 2, first]])[0, -1].argmax())
    assert lm.generate_ids([[1, 2], [5] * 9], max_new_tokens=2, eos_token_id=())[0] == [first, second]


def test_beams_reorder_a_recurrent_state():
    lm = small_lm("mingru")
    assert lm.generate(PROMPTS, num_beams=3, **TEN) == lm.generate(PROMPTS, num_beams=3, use_cache=False, **TEN)


def test_sampling_is_seeded_and_does_not_depend_on_batching():
    lm, options = small_lm("transformer"), {"do_sample": True, "num_return_sequences": 2, **TEN}
    texts = lm.generate(PROMPTS, seed=1, **options)
    assert len(set(texts)) == 4
    assert texts == lm.generate(PROMPTS, seed=1, batch_size=1, **options) != lm.generate(PROMPTS, seed=2, **options)
    assert lm.generate(PROMPTS, **options) != lm.generate(PROMPTS, **options)


def test_samples_follow_the_filtered_distribution():
    lm, count = small_lm("transformer"), 4000
    logits = np.asarray(lm.logits([[1, 2]])[0, -1], np.float64) / 0.7
    order = np.argsort(-logits)[:8]
    top = np.exp(logits[order]) / np.exp(logits[order]).sum()
    top = top[: np.searchsorted(np.cumsum(top), 0.9) + 1]
    expected = np.zeros(len(logits))
    expected[order[: len(top)]] = top / top.sum()
    options = {"do_sample": True, "temperature": 0.7, "top_k": 8, "top_p": 0.9, "num_return_sequences": count}
    shares = (
        np.bincount(np.ravel(lm.generate_ids([[1, 2]], max_new_tokens=1, seed=0, **options)), minlength=len(logits))
        / count
    )
    assert 1 < len(top) < 8
    assert (np.abs(shares - expected) <= 4 * np.sqrt(expected / count)).all()


@pytest.mark.parametrize(("top_k", "top_p"), [(5, 1.0), (0, 0.8), (50, 0.9), (0, 0.0), (1000, 0.5)])
def test_filters_keep_the_tokens_that_transformers_keeps(top_k, top_p):
    torch = pytest.importorskip("torch")
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    scores = np.random.default_rng(0).normal(0, 2, (6, 200)).astype(np.float32)
    expected = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 200)(None, torch.tensor(scores)))
    np.testing.assert_array_equal(
        rules.keep_likeliest(scores, top_k, top_p, 1, 64 if 0 < top_k <= 64 else 256), expected
    )


def test_the_stop_table_agrees_with_searching_the_text():
    tokenizer, stops = char_tokenizer(), ("aab", "ba", "c.c")
    table, text, state = stop_table(stops, tokenizer, tokenizer.size), "", 0
    for character in np.random.default_rng(0).choice(list("abc."), 500):
        token, text = tokenizer.encode([character])[0][0], text + character
        assert table.completes[state, token] == text.endswith(stops)
        state = table.next_state[state, token]


def test_text_is_shown_as_it_is_produced():
    lm, parts = small_lm("mingru"), []
    texts = lm.generate(["ab"], show=parts.append, **TEN)
    assert texts == ["".join(parts)] == lm.generate(["ab"], **TEN)
    assert max(map(len, parts)) == 1


def test_max_length_counts_each_prompts_own_tokens():
    results = small_lm("mingru").generate_ids([[1], [1] * 5], max_length=8, eos_token_id=())
    assert [len(ids) for ids in results] == [7, 3]


@pytest.mark.parametrize(
    ("family", "prompt", "options", "message"),
    [
        ("mingru", "caté", {}, "'é' .U.00E9"),
        ("mingru", "caf\udce9", {}, "half of a character"),
        ("mingru", "a", {"max_new_tokens": 10**10}, "max_new_tokens must be .* at most"),
        ("mingru", "", {}, "is empty"),
        ("mingru", "a", {"tempreture": 1}, "Did you mean temperature"),
        ("mingru", "a", {"do_sample": True, "temperature": 0}, "temperature must be above 0"),
        ("mingru", "a", {"num_return_sequences": 2}, "needs do_sample"),
        ("mingru", "abc", {"max_length": 3}, "has 3 tokens"),
        ("pegasus", "a", {"max_new_tokens": 49}, "only 48 positions"),
    ],
)
def test_bad_requests_are_named(family, prompt, options, message):
    with pytest.raises(UserError, match=message):
        small_lm(family).generate([prompt], **options)


def test_the_prompt_with_an_id_outside_the_vocabulary_is_named():
    with pytest.raises(UserError, match="Row 1: token id 999"):
        small_lm("mingru").generate_ids([[1], [999]])


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.2}])
def test_the_loop_has_no_conditional_at_which_a_gpu_would_wait(options, monkeypatch):
    texts, run = [], loop.run

    def lowered_and_run(*args):
        texts.append(run.trace(*args).lower(lowering_platforms=("cuda",)).as_text())
        return run(*args)

    monkeypatch.setattr(loop, "run", lowered_and_run)
    small_lm("transformer").generate(["ab"], max_new_tokens=1, **options)
    assert texts[0].count("stablehlo.while") == 1
    assert "stablehlo.case" not in texts[0] and "stablehlo.if" not in texts[0]


@pytest.mark.parametrize("family", ["llama", "recursive"])
def test_prompts_are_read_with_a_mask_that_a_flash_kernel_can_serve(family):
    with kernels.recording() as calls:
        small_lm(family).generate(PROMPTS, max_new_tokens=1)
    masks = [call.shapes[3] for call in calls if call.shapes[0].shape[2] > 1]
    assert masks and all(mask.start is None and mask.consecutive for mask in masks)
