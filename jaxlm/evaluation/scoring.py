"""The log-probability of given completions. Texts of any lengths are packed into one shape."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlm.data.batch import Batch, Piece, Shape, collate, first_fit
from jaxlm.data.options import IGNORED
from jaxlm.data.read.chats import checked_text
from jaxlm.data.text.encoding import Encoder, Limits, check_ids, with_prefix
from jaxlm.decoding.as_trained import encode_prompts
from jaxlm.errors import UserError, require
from jaxlm.evaluation.measure import ACCELERATOR_BATCH_TOKENS, one_ahead
from jaxlm.models.params import Blueprint, Params
from jaxlm.objectives.base import forward
from jaxlm.ops import kernels
from jaxlm.util import notices
from jaxlm.util.arithmetic import power_of_two_from
from jaxlm.util.console import Progress
from jaxlm.weights.card import Card

CPU_BATCH_TOKENS = 2048
CPU_HEAD_ROWS, ACCELERATOR_HEAD_ROWS = 128, 1024  # targets whose logits exist at once
Pair = tuple[np.ndarray, np.ndarray]  # a prompt's ids, or a source's, and a completion's
Score = tuple[float, bool]  # a log-probability, and whether each token is the likeliest


def encode_pairs(card: Card, prompts: Sequence[str], completions: Sequence[str]) -> list[Pair]:
    """A prompt is encoded on its own, as in training and generation. A completion gets no EOS."""
    tokenizer, model = card.tokenizer, card.blueprint.abstract
    encoder = Encoder(tokenizer, Limits(model.config.vocab_size, 0))
    places = [f"Pair {number}" for number in range(1, len(prompts) + 1)]
    firsts = encode_prompts(card, encoder, prompts, places)
    completions = list(map(checked_text, completions, places))
    # A decoder's completion is tokenised as it would be after its whole prompt.
    prompts = [with_prefix(prompt, card.usage.prefix) for prompt in prompts]
    seconds = encoder.encode_texts(completions, places, None if model.is_encoder_decoder else prompts)
    encoder.report_lost_characters("the texts")
    if model.is_encoder_decoder:
        seconds = [tokenizer.with_bos(ids) if len(ids) else ids for ids in seconds]
    else:
        firsts = [ids if len(ids) else np.array([start_id(card)]) for ids in firsts]
    return list(zip(firsts, seconds))


def start_id(card: Card) -> int:
    """What stands before a text that has no prompt."""
    for found in (card.tokenizer.bos_id, card.tokenizer.eos_id):
        if found is not None:
            return found
    raise UserError("A prompt is empty, and this model has no start token. Give at least one character.")


def score_ids(blueprint: Blueprint, params: Params, pairs: Sequence[Pair]) -> list[Score]:
    """A decoder that has too few positions for a pair sees the latest tokens that fit."""
    if not blueprint.abstract.is_causal:
        notices.warn("These scores are non-causal: the model's router reads the text that it is scored on.")
    owned = [(i, piece) for i, pair in enumerate(pairs) for piece in _pieces(blueprint, *pair)]
    sums, all_greedy = np.zeros(len(pairs)), np.ones(len(pairs), bool)
    for (i, _), scores in zip(owned, score_pieces(blueprint, params, [piece for _, piece in owned])):
        sums[i] += scores.log_probability.sum(dtype=np.float64)
        all_greedy[i] &= np.array_equal(scores.top, scores.target)
    return list(zip(sums.tolist(), all_greedy.tolist()))


def score_pieces(blueprint: Blueprint, params: Params, pieces: Sequence[Piece]) -> list["TargetScores"]:
    blueprint = blueprint.with_default_kernels()
    started = ((chosen, target_scores(blueprint, params, x)) for chosen, x in _batches(blueprint, pieces))
    found: dict[int, TargetScores] = {}
    with Progress("Scoring", len(pieces), "texts") as progress:
        for chosen, chunks in one_ahead(started):
            ends = np.cumsum([(pieces[i].targets != IGNORED).sum() for i in chosen])
            parts = (np.split(values, ends) for values in TargetScores.read(chunks))
            found.update(zip(chosen, map(TargetScores, *parts)))
            progress.advance(len(chosen))
    return [found[i] for i in range(len(pieces))]


def _pieces(blueprint: Blueprint, prompt: np.ndarray, completion: np.ndarray) -> Iterator[Piece]:
    """One piece, or for a completion beyond the model's positions, windows that overlap by half."""
    model, source, length = blueprint.abstract, None, len(completion)
    check_ids(np.concatenate([prompt, completion]), model.config.vocab_size, "A text")
    if not length:
        return
    most = model.max_positions or len(prompt) + length
    if model.is_encoder_decoder:
        require(length <= most, f"A completion has {length} tokens, and there are {most} positions.")
        source, prompt = prompt, np.array([model.config.start_id])
    ids = np.concatenate([prompt, completion])
    if len(ids) - 1 > most:
        result = "It sees only the latest tokens that fit."
        notices.warn(f"Some texts outgrow the model's {most:,} positions. {result}")
    stride = length if length <= most else max(most // 2, 1)
    for first in range(len(prompt), len(ids), stride):
        stop = min(first + stride, len(ids))
        start = max(stop - 1 - most, 0)
        is_target = np.arange(start + 1, stop) >= first
        targets = np.where(is_target, ids[start + 1 : stop], IGNORED)
        yield Piece(ids[start : stop - 1], targets, source)


def _batches(blueprint: Blueprint, pieces: Sequence[Piece]) -> Iterator[tuple[list[int], Batch]]:
    """Yields each batch with its pieces' indices, as they lie."""
    order = sorted(range(len(pieces)), key=lambda i: -sum(pieces[i].size))
    model, sizes = blueprint.abstract, [pieces[i].size for i in order]

    def room(length: int) -> int:
        return min(power_of_two_from(max(length, 16)), model.max_positions or 2**31)

    if not pieces:
        return
    longest, longest_source = np.max(sizes, 0).tolist()
    shape = Shape(room(longest), room(longest_source) if longest_source else 0)
    rows = list(first_fit(sizes, shape)) if model.is_causal else [[i] for i in range(len(pieces))]
    tokens = CPU_BATCH_TOKENS if kernels.platform() == "cpu" else ACCELERATOR_BATCH_TOKENS
    count = max(tokens // (shape.length + shape.source_length), 1)
    count = min(count, power_of_two_from(len(rows)))
    for at in range(0, len(rows), count):
        chosen = [[order[i] for i in row] for row in rows[at : at + count]]
        batch = collate([[pieces[i] for i in row] for row in chosen], (count,), shape)
        yield list(itertools.chain(*chosen)), batch


class TargetScores(NamedTuple):
    """Each is [targets], in the order of the batch's rows."""

    target: Array
    log_probability: Array
    top: Array  # the likeliest token

    @classmethod
    def read(cls, chunks: list["TargetScores"]) -> "TargetScores":
        """Waits for what `target_scores` started, and joins it on the host. Padding is at the end."""
        return jax.tree.map(lambda *parts: np.concatenate(parts), *jax.device_get(chunks))


def target_scores(blueprint: Blueprint, params: Params, batch: Batch) -> list[TargetScores]:
    """Starts the work, in chunks, and does not wait. Only targets pass through the head."""
    hidden = _hidden(blueprint, params, batch)
    slots, targets = np.flatnonzero(batch.weights), batch.targets.ravel()
    most = CPU_HEAD_ROWS if kernels.platform() == "cpu" else ACCELERATOR_HEAD_ROWS
    size = min(most, power_of_two_from(max(len(slots), 16)))
    chunks = np.pad(slots, (0, -len(slots) % size)).reshape(-1, size)
    return [_head_scores(blueprint, params, hidden, chunk, targets[chunk]) for chunk in chunks]


@functools.partial(jax.jit, static_argnames="blueprint")
def _hidden(blueprint: Blueprint, params: Params, batch: Batch) -> Array:
    """[rows * time, width]."""
    model = blueprint.build(params)
    with kernels.inference(model.product_dtype.name):
        hidden = forward(model, batch).hidden
    return hidden.reshape(-1, hidden.shape[-1])


@functools.partial(jax.jit, static_argnames="blueprint")
def _head_scores(blueprint: Blueprint, params: Params, hidden: Array, slots: Array, targets: Array) -> TargetScores:
    model = blueprint.build(params)
    with kernels.inference(model.product_dtype.name):
        logits = model.head()(hidden[slots])  # [targets, vocab]
    logs = jnp.take_along_axis(jax.nn.log_softmax(logits), targets[:, None], 1)[:, 0]
    return TargetScores(targets, logs, logits.argmax(-1))
