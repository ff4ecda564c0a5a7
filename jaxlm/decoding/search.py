"""Choosing next tokens from logits: greedily, at random or by beam search. Nothing here calls a model."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlm.decoding import rules
from jaxlm.decoding.options import GenerationOptions
from jaxlm.decoding.stop_strings import StopTable


class Request(NamedTuple):
    """What stays the same through a search. A prompt's beams are consecutive rows."""

    prompts: Array  # [rows, width], padded on the left
    prompt_lengths: Array  # [rows]
    fewest: Array  # [rows], new tokens
    most: Array  # [rows]
    keys: Array  # [rows]
    stops: StopTable


class Finished(NamedTuple):
    """Each prompt's best finished beams, best first."""

    tokens: Array  # [prompts, beams, slots]
    lengths: Array  # [prompts, beams]
    scores: Array  # [prompts, beams]; minus infinity while there is none


class Search(NamedTuple):
    step: Array  # tokens added so far
    tokens: Array  # [rows, slots]: the prompts, then room for the new tokens
    stop_states: Array  # [rows]
    done: Array  # bool [rows]
    lengths: Array  # [rows], new tokens up to the end of each text
    scores: Array  # [rows], each running beam's log-probability
    finished: Finished


def start(request: Request, stop_states: Array, room: int, beams: int) -> Search:
    rows, tokens = len(request.prompts), jnp.pad(request.prompts, ((0, 0), (0, room)))
    grid, counts = (rows // beams, beams), jnp.zeros(rows, jnp.int32)
    finished = Finished(tokens.reshape(*grid, -1), counts.reshape(grid), jnp.full(grid, -jnp.inf, jnp.float32))
    # A prompt's beams start out equal, so only the first may be extended.
    scores = jnp.where(jnp.arange(rows) % beams == 0, 0, -jnp.inf).astype(jnp.float32)
    return Search(jnp.int32(0), tokens, stop_states, request.most <= 0, counts, scores, finished)


def real_slots(request: Request, search: Search) -> Array:
    """bool [rows, slots]: those that hold the text so far."""
    slots, width = jnp.arange(search.tokens.shape[1]), request.prompts.shape[1]
    return (slots >= width - request.prompt_lengths[:, None]) & (slots < width + search.step)


def adjust(scores: Array, request: Request, search: Search, options: GenerationOptions) -> Array:
    """Applies the options' rules, in transformers' order."""
    step, real = search.step, real_slots(request, search)
    if options.repetition_penalty != 1:
        scores = rules.penalise_repeats(scores, search.tokens, real, options.repetition_penalty)
    if options.no_repeat_ngram_size:
        end = request.prompts.shape[1] + step
        scores = rules.ban_repeated_ngrams(scores, search.tokens, real, end, options.no_repeat_ngram_size)
    if options.eos_token_id:
        scores = rules.ban(scores, options.eos_token_id, step < request.fewest)
    if options.forced_bos_token_id is not None:
        scores = rules.force(scores, (options.forced_bos_token_id,), request.prompt_lengths + step == 1)
    if options.forced_eos_token_id:
        scores = rules.force(scores, options.forced_eos_token_id, step == request.most - 1)
    if options.do_sample:
        at_least = 1 if options.num_beams == 1 else _candidates_per_beam(options)
        scores = rules.keep_likeliest(scores / options.temperature, options.top_k, options.top_p, at_least)
    return scores


def pick(logits: Array, request: Request, search: Search, options: GenerationOptions) -> Search:
    """Adds each row's likeliest token, or a random one."""
    scores = adjust(logits, request, search, options)
    tokens = (scores + _noise(request, search, scores) if options.do_sample else scores).argmax(-1)
    grown, stop_states, ended = _append(request, search, jnp.arange(len(tokens)), tokens, options)
    lengths = search.lengths + ~search.done
    return search._replace(
        step=search.step + 1, tokens=grown, stop_states=stop_states, done=search.done | ended, lengths=lengths
    )


def extend_beams(logits: Array, request: Request, search: Search, options: GenerationOptions) -> tuple[Search, Array]:
    """One step of beam search. Also returns the row that each new beam came from."""
    beams, vocab, length = options.num_beams, logits.shape[1], search.step + 1
    scores = adjust(jax.nn.log_softmax(logits), request, search, options) + search.scores[:, None]
    ranking = scores + _noise(request, search, scores) if options.do_sample else scores

    # Take enough candidates that `beams` of them go on even if every beam's best choices are EOS.
    count = min(beams * _candidates_per_beam(options), beams * vocab)
    choices = lax.top_k(ranking.reshape(-1, beams * vocab), count)[1]  # [prompts, count]
    scores, choices = _best(jnp.take_along_axis(scores.reshape(-1, beams * vocab), choices, 1), choices, count)
    parents = choices // vocab + beams * jnp.arange(len(choices))[:, None]
    tokens, stop_states, ended = _append(request, search, parents, choices % vocab, options)

    # A candidate that ends becomes a result only if it is among the step's best `beams`.
    was_done = search.done[::beams, None]
    eligible = ended & (jnp.arange(count) < beams) & ~was_done
    new = Finished(
        tokens, jnp.full_like(parents, length), jnp.where(eligible, scores / length**options.length_penalty, -jnp.inf)
    )
    pool = jax.tree.map(lambda *parts: jnp.concatenate(parts, 1), search.finished, new)
    finished = _best(pool.scores, pool, beams)[1]
    scores, (tokens, stop_states, parents) = _best(
        jnp.where(ended, -jnp.inf, scores), (tokens, stop_states, parents), beams
    )

    # Stop when the best running beam, if it lost no more probability, would not beat the worst result.
    hopeful = options.early_stopping == "never" and options.length_penalty > 0
    best_case = scores[:, :1] / (request.most[::beams, None] if hopeful else length) ** options.length_penalty
    worst = finished.scores[:, -1:]
    done = was_done | (best_case <= worst) | (jnp.isfinite(worst) & (options.early_stopping is True))
    rows = tokens.reshape(search.tokens.shape), stop_states.ravel(), done.repeat(beams)
    return Search(length, *rows, search.lengths, scores.ravel(), finished), parents.ravel()


def _append(
    request: Request, search: Search, parents: Array, tokens: Array, options: GenerationOptions
) -> tuple[Array, Array, Array]:
    """The rows `parents` with a token added to each: their slots, their stop states and whether they end there."""
    grown = search.tokens[parents].at[..., request.prompts.shape[1] + search.step].set(tokens)
    at = search.stop_states[parents], tokens
    is_eos = jnp.isin(tokens, jnp.array(options.eos_token_id, jnp.int32))
    ended = is_eos | request.stops.completes[at] | (search.step + 1 >= request.most[parents])
    return grown, request.stops.next_state[at], ended


def _best(scores: Array, items: Any, count: int) -> tuple[Array, Any]:
    """The highest of scores [prompts, n], with the same entries of each [prompts, n, ...] array in `items`."""
    scores, order = lax.top_k(scores, count)
    return scores, jax.tree.map(lambda x: x[jnp.arange(len(x))[:, None], order], items)


def _noise(request: Request, search: Search, scores: Array) -> Array:
    """Gumbel noise: with it, the highest scores are a sample without replacement. Each row has its own key."""
    return jax.vmap(lambda key: jax.random.gumbel(jax.random.fold_in(key, search.step), scores.shape[1:]))(request.keys)


def _candidates_per_beam(options: GenerationOptions) -> int:
    return max(2, 1 + len(options.eos_token_id))
