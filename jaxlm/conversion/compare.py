"""A teacher and its hybrid side by side. Loss alone would hide what a recurrence forgets."""

import itertools
import timeit
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jaxlm.data.batch import Batch, Piece
from jaxlm.data.options import IGNORED
from jaxlm.data.packing import evaluation_batches
from jaxlm.data.pipeline import TrainingData
from jaxlm.evaluation.measure import measure, scorer
from jaxlm.evaluation.scoring import score_pieces
from jaxlm.models.base import State, Tokens
from jaxlm.models.layers.state import EmptyCache, with_caches_as
from jaxlm.models.params import Blueprint, Params
from jaxlm.objectives import NextToken
from jaxlm.ops import kernels

HELD_OUT_ROWS = 32
LONG_CONTEXT = 4096
DISTANCES = (32, 128, 512)
SPAN, CUE, TRIALS = 12, 2, 8  # tokens to recall, of which the first are given; rows at each distance
DECODED = 32


def figures(blueprint: Blueprint, params: Params, data: TrainingData, positions: int | None) -> dict[str, float]:
    """By name. The inputs depend only on the data and the most `positions`, so two models get the same."""
    corpora = data.validation or data.train
    per_corpus = (evaluation_batches(x, data.shape, 2, pack=True, most=HELD_OUT_ROWS // 2) for x in corpora.values())
    batches: list[Batch] = list(itertools.chain(*per_corpus))
    found = {}
    if data.validation:
        totals = measure(scorer(NextToken(), blueprint, params, "float32"), batches, data.tokenizer)
        found["held-out loss"] = totals.means()["loss"]
    if not batches:  # streams alone, with nothing held out
        return found
    text = np.concatenate([batch.inputs[batch.segments > 0] for batch in batches])
    context = min(LONG_CONTEXT, positions or LONG_CONTEXT)
    for distance in DISTANCES:
        if distance + SPAN <= context:
            found[f"recall from {distance} tokens back, %"] = 100 * recall(blueprint, params, text, distance)
    found[f"cache at {context:,} tokens, MB"] = cache_bytes(blueprint, context) / 1e6
    found[f"decoding at {context:,} tokens, tokens/s"] = decoding_rate(blueprint, params, np.resize(text, context))
    return found


def recall(blueprint: Blueprint, params: Params, text: np.ndarray, distance: int) -> float:
    """Random tokens, some text, and the same tokens again. The share of those that the model then predicts."""
    rng, pieces = np.random.default_rng(distance), []
    for _ in range(TRIALS):
        span = rng.choice(np.unique(text), SPAN)
        between = np.resize(np.roll(text, rng.integers(len(text))), distance - SPAN)
        ids = np.concatenate([text[:1], span, between, span])  # the first position is a sink, and holds nothing
        is_recalled = np.arange(1, len(ids)) >= len(ids) - SPAN + CUE
        pieces.append(Piece(ids[:-1], np.where(is_recalled, ids[1:], IGNORED)))
    return float(np.mean([x.top == x.target for x in score_pieces(blueprint, params, pieces)]))


def cache_bytes(blueprint: Blueprint, length: int) -> int:
    """For one text, in float32, with any recurrent state."""
    state = jax.eval_shape(lambda: blueprint.abstract.initial_state(1, length))
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state))


def decoding_rate(blueprint: Blueprint, params: Params, ids: np.ndarray) -> float:
    """Greedy tokens a second at batch 1, at the end of a context as long as `ids`. The best of three."""
    count = min(DECODED, len(ids) // 2)
    start = len(ids) - count

    @jax.jit
    def read(params: Params, ids: Array) -> State:
        model = blueprint.build(params)
        empty = with_caches_as(EmptyCache, model.initial_state(1, start + count))
        return model(Tokens.whole(ids), empty).state

    @jax.jit
    def decode(params: Params, state: State, first: Array) -> Array:
        model = blueprint.build(params)

        def step(position: Any, carry: tuple[Array, State]) -> tuple[Array, State]:
            token, state = carry
            output = model(Tokens.whole(token[:, None], position), state)
            return model.next_logits(output.hidden[:, 0]).argmax(-1), output.state

        return lax.fori_loop(start, start + count, step, (first, state))[0]

    with kernels.inference("float32"):
        arguments = params, read(params, ids[None, :start]), ids[start : start + 1]
        # The first of these compiles.
        seconds = timeit.repeat(lambda: decode(*arguments).block_until_ready(), number=1, repeat=4)
    return count / min(seconds)
