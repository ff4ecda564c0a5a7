"""A window's KV cache is a ring. The pass with no cache is the oracle."""

import jax
import numpy as np
import pytest

from jaxlm.models import Tokens
from tests.helpers import small_card, small_lm

IDS = np.random.default_rng(0).integers(30, size=(3, 40))


@pytest.mark.parametrize(("family", "options"), [("llama", {}), ("hybrid", {"mixers": ("window",)})])
def test_the_state_stops_growing_at_the_window(family, options):
    model = small_card(family, window=5, **options).blueprint.abstract

    def size(length):
        state = jax.eval_shape(lambda: model.initial_state(1, length))
        return sum(x.size for x in jax.tree.leaves(state))

    assert size(4) < size(5) == size(100_000)
    assert not model.is_recurrent  # stored runs of such models do not carry their state


@pytest.mark.parametrize("window", [1, 4, 7])
def test_ragged_chunks_of_any_length_give_the_logits_of_one_pass(window):
    lm, width = small_lm("llama", window=window), 6
    expected = np.asarray(lm.logits(IDS))
    call = jax.jit(lambda model, tokens, state: model(tokens, state))
    model, random = lm.model, np.random.default_rng(window)
    state, done = model.initial_state(3, 40), np.zeros((3, 1), int)
    for time in [width, 1, 1, width, width, 1, width, 1, width]:
        counts = random.integers(time + 1, size=(3, 1))
        places = np.arange(time) - random.integers(time - counts + 1)  # with padding on both sides
        real = (places >= 0) & (places < counts)
        positions = np.where(real, done + places, 0)
        tokens = Tokens(np.take_along_axis(IDS, positions, 1), real.astype(int), positions)
        output = call(model, tokens, state)
        state, done = output.state, done + counts
        got = model.head()(output.hidden)[real]
        np.testing.assert_allclose(got, expected[np.nonzero(real)[0], positions[real]], atol=1e-4)
    assert done.min() > window


@pytest.mark.parametrize("beams", [1, 3])
def test_prompts_longer_and_shorter_than_the_window_decode_as_with_no_cache(beams):
    lm, prompts = small_lm("llama", window=5, unwindowed_blocks=(1,)), [IDS[0, :14], IDS[1, :2], IDS[2, :6]]
    options = {"max_new_tokens": 12, "num_beams": beams, "eos_token_id": ()}
    assert lm.generate_ids(prompts, **options) == lm.generate_ids(prompts, use_cache=False, **options)
