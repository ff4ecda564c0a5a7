"""The log-probability of given completions. Texts of any lengths are packed into rows of one shape."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlm.data.batch import Batch, Piece, Shape, collate, first_fit
from jaxlm.data.text.encoding import IGNORED, Encoder, Limits, check_ids, framed, with_prefix, without_frame
from jaxlm.errors import require
from jaxlm.models import Tokens
from jaxlm.models.params import Blueprint, Params
from jaxlm.util import notices
from jaxlm.util.arithmetic import power_of_two_from
from jaxlm.util.console import Progress
from jaxlm.weights.card import Card

BATCH_TOKENS = 2048
HEAD_ROWS = 128  # targets whose logits exist at once
Pair = tuple[np.ndarray, np.ndarray]  # a prompt's ids, or a source's, and a completion's


class Score(NamedTuple):
    log_probability: float
    is_greedy: bool  # whether each token is the likeliest


def encode_pairs(card: Card, prompts: Sequence[str], completions: Sequence[str]) -> list[Pair]:
    """Each prompt is encoded on its own, as in training and generation. No EOS is added to a completion."""
    tokenizer, model = card.tokenizer, card.blueprint.abstract
    encoder = Encoder(tokenizer, Limits(model.config.vocab_size, 0))
    places = [f"Pair {number}" for number in range(1, len(prompts) + 1)]
    prompts = [with_prefix(prompt, card.usage.get("prefix", "")) for prompt in prompts]
    firsts = encoder.encode_texts(prompts, places)
    seconds = encoder.encode_texts(completions, places, None if model.is_encoder_decoder else prompts)
    encoder.report_lost_characters("the texts")
    if model.is_encoder_decoder:
        sources = [framed(tokenizer, without_frame(tokenizer, ids), model.max_positions) for ids in firsts]
        if cut := sum(was_cut for _, was_cut in sources):
            notices.warn(f"{cut:,} sources were cut to the model's {model.max_positions:,} positions.")
        return [(source, tokenizer.with_bos(ids) if len(ids) else ids) for (source, _), ids in zip(sources, seconds)]
    firsts = [tokenizer.with_bos(ids) if card.starts_with_bos else ids for ids in firsts]
    return [(ids if len(ids) else np.array([start_id(card)]), rest) for ids, rest in zip(firsts, seconds)]


def start_id(card: Card) -> int:
    """What stands before a text that has no prompt."""
    tokenizer = card.tokenizer
    found = tokenizer.eos_id if tokenizer.bos_id is None else tokenizer.bos_id
    require(found is not None, "A prompt is empty, and this model has no start token. Give at least one character.")
    return int(found or 0)


def score_ids(blueprint: Blueprint, params: Params, pairs: Sequence[Pair]) -> list[Score]:
    """A decoder that has too few positions for a pair sees the latest tokens that fit."""
    blueprint = blueprint.with_default_kernels()
    model = blueprint.abstract
    if not model.is_causal:
        notices.warn("These scores are non-causal: the model's router reads the text that it is scored on.")
    owned = [(i, piece) for i, pair in enumerate(pairs) for piece in _pieces(blueprint, *pair)]
    owned.sort(key=lambda x: -sum(x[1].size))
    sums, all_greedy = np.zeros(len(pairs)), np.ones(len(pairs), bool)
    with Progress("Scoring", len(owned), "texts") as progress:
        for chosen, batch in _batches([piece for _, piece in owned], model.max_positions, pack=model.is_causal):
            logs, are_greedy = _target_scores(blueprint, params, batch)
            counts = [(owned[j][1].targets != IGNORED).sum() for j in chosen]
            owners = np.repeat([owned[j][0] for j in chosen], counts)
            np.add.at(sums, owners, logs)
            np.logical_and.at(all_greedy, owners, are_greedy)
            progress.advance(len(chosen))
    return list(map(Score, sums.tolist(), all_greedy.tolist()))


def _pieces(blueprint: Blueprint, prompt: np.ndarray, completion: np.ndarray) -> Iterator[Piece]:
    model, source = blueprint.abstract, None
    check_ids(np.concatenate([prompt, completion]), model.config.vocab_size, "A text")
    most = model.max_positions or len(prompt) + len(completion)
    if model.is_encoder_decoder:
        require(len(completion) <= most, f"A completion has {len(completion)} tokens, and there are {most} positions.")
        source, prompt = prompt, np.array([model.config.start_id])
    ids = np.concatenate([prompt, completion])
    if len(ids) - 1 > most and len(completion):
        notices.warn(f"Some texts outgrow the model's {most:,} positions. It sees only the latest tokens that fit.")
    stride = len(completion) if len(completion) <= most else max(most // 2, 1)
    for first in range(len(prompt), len(ids), stride or 1):
        stop = min(first + stride, len(ids))
        start = max(stop - 1 - most, 0)
        is_target = np.arange(start + 1, stop) >= first
        yield Piece(ids[start : stop - 1], np.where(is_target, ids[start + 1 : stop], IGNORED), source)


def _batches(pieces: list[Piece], positions: int | None, *, pack: bool) -> Iterator[tuple[list[int], Batch]]:
    """`pieces` are the longest first. Yields each batch with the indices of its pieces, in the order that they lie."""

    def room(length: int) -> int:
        return length and min(power_of_two_from(max(length, 16)), positions or 2**31)

    if not pieces:
        return
    shape = Shape(*(room(max(sizes)) for sizes in zip(*(piece.size for piece in pieces))))
    rows = list(first_fit((piece.size for piece in pieces), shape)) if pack else [[i] for i in range(len(pieces))]
    count = min(max(BATCH_TOKENS // (shape.length + shape.source_length), 1), power_of_two_from(len(rows)))
    for at in range(0, len(rows), count):
        chosen = rows[at : at + count]
        yield list(itertools.chain(*chosen)), collate([[pieces[i] for i in row] for row in chosen], (count,), shape)


def _target_scores(blueprint: Blueprint, params: Params, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
    """Each target's log-probability, and whether it is the likeliest. Only targets pass through the head."""
    hidden = final_hidden(blueprint, params, batch)
    slots = np.flatnonzero(batch.weights)
    size = min(HEAD_ROWS, power_of_two_from(max(len(slots), 16)))
    chunks = np.pad(slots, (0, -len(slots) % size)).reshape(-1, size)
    parts = [_head_scores(blueprint, params, hidden, chunk, batch.targets.ravel()[chunk]) for chunk in chunks]
    logs, are_greedy = (np.concatenate(column)[: len(slots)] for column in zip(*parts))
    return logs, are_greedy


@functools.partial(jax.jit, static_argnames="blueprint")
@jax.default_matmul_precision("float32")
def final_hidden(blueprint: Blueprint, params: Params, batch: Batch) -> Array:
    """[rows * time, width]."""
    model = blueprint.build(params)
    memory = None if batch.source is None else model.encode(Tokens(*batch.source))
    hidden = model(Tokens(batch.inputs, batch.segments, batch.positions), memory=memory).hidden
    return hidden.reshape(-1, hidden.shape[-1])


@functools.partial(jax.jit, static_argnames="blueprint")
@jax.default_matmul_precision("float32")
def _head_scores(
    blueprint: Blueprint, params: Params, hidden: Array, slots: Array, targets: Array
) -> tuple[Array, Array]:
    logits = blueprint.build(params).head()(hidden[slots])  # [targets, vocab]
    logs = jnp.take_along_axis(jax.nn.log_softmax(logits), targets[:, None], 1)[:, 0]
    return logs, logits.argmax(-1) == targets
