"""Choosing next tokens from logits: greedily, at random or by beam search."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlm.decoding import rules
from jaxlm.decoding.ngrams import NgramTable
from jaxlm.decoding.settings import Settings
from jaxlm.decoding.stop_strings import StopTable
from jaxlm.models import Tokens


class Request(NamedTuple):
    """What stays the same through a search. A prompt's beams are consecutive rows."""

    prompts: Array  # [rows, width], padded on the left
    prompt_lengths: Array  # [rows]
    fewest: Array  # [rows], new tokens
    most: Array  # [rows]
    keys: Array  # [rows]
    stops: StopTable
    stop_states: Array  # [rows], after the prompts
    source: Tokens | None  # an encoder-decoder's, with a row for each of its prompts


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
    # Summaries of the text so far, which spare a step from reading it all.
    seen: Array  # bool [rows, vocab]
    ngrams: NgramTable | None


def start(request: Request, room: int, beams: int, ngram_size: Any) -> Search:
    """With an `ngram_size`, which is not for beams, the search keeps a table of its n-grams."""
    prompts, lengths = request.prompts, request.prompt_lengths
    (rows, width), vocab = prompts.shape, request.stops.next_state.shape[1]
    tokens = jnp.pad(prompts, ((0, 0), (0, room)))
    grid, counts = (rows // beams, beams), jnp.zeros(rows, jnp.int32)
    no_scores = jnp.full(grid, -jnp.inf, jnp.float32)
    return Search(
        step=jnp.int32(0),
        tokens=tokens,
        stop_states=request.stop_states,
        done=request.most <= 0,
        lengths=counts,
        scores=no_scores.at[:, 0].set(0).ravel(),  # the beams start out equal, so one is extended
        finished=Finished(tokens.reshape(*grid, -1), counts.reshape(grid), no_scores),
        seen=rules.mark(prompts, jnp.arange(width) >= width - lengths[:, None], vocab),
        ngrams=None if ngram_size is None else NgramTable.of(prompts, lengths, room, ngram_size, vocab),
    )


def real_slots(request: Request, search: Search) -> Array:
    """bool [rows, slots]: those that hold the text so far."""
    slots, width = jnp.arange(search.tokens.shape[1]), request.prompts.shape[1]
    return (slots >= width - request.prompt_lengths[:, None]) & (slots < width + search.step)


def adjust(scores: Array, request: Request, search: Search, settings: Settings) -> Array:
    """Applies the options' rules, in transformers' order."""
    step = search.step
    scores = rules.penalise(scores, search.seen, settings.repetition_penalty)
    if search.ngrams is not None:
        scores = jnp.where(search.ngrams.banned, -jnp.inf, scores)
    elif settings.ngram_size is not None:
        real, end = real_slots(request, search), request.prompts.shape[1] + step
        scores = rules.ban_repeated_ngrams(scores, search.tokens, real, end, settings.ngram_size)
    if len(settings.eos_ids):
        scores = rules.ban(scores, settings.eos_ids, step < request.fewest)
    if len(settings.forced_bos_ids):
        scores = rules.force(scores, settings.forced_bos_ids, request.prompt_lengths + step == 1)
    if len(settings.forced_eos_ids):
        scores = rules.force(scores, settings.forced_eos_ids, step == request.most - 1)
    if settings.do_sample:
        scores /= settings.temperature
    if settings.ranked:
        top_k, top_p = settings.top_k, settings.top_p
        scores = rules.keep_likeliest(scores, top_k, top_p, settings.at_least, settings.ranked)
    return scores


def pick(logits: Array, request: Request, search: Search, settings: Settings) -> Search:
    """Adds each row's likeliest token, or a random one, in place: a long text costs no more."""
    scores = adjust(logits, request, search, settings)
    chosen = _ranking(scores, request, search, settings).argmax(-1).astype(jnp.int32)
    slot, rows = request.prompts.shape[1] + search.step, jnp.arange(len(chosen))
    tokens = lax.dynamic_update_slice_in_dim(search.tokens, chosen[:, None], slot, 1)
    stop_states, ended = _check_ends(request, search, rows, chosen, settings)
    return search._replace(
        step=search.step + 1,
        tokens=tokens,
        stop_states=stop_states,
        done=search.done | ended,
        lengths=jnp.where(search.done, search.lengths, search.lengths + 1),
        seen=search.seen.at[rows, chosen].set(True),
        ngrams=None if search.ngrams is None else search.ngrams.added(chosen, slot),
    )


def extend_beams(logits: Array, request: Request, search: Search, settings: Settings) -> tuple[Search, Array]:
    """One step of beam search. Also returns the row that each new beam came from."""
    beams, vocab, length = settings.num_beams, logits.shape[1], search.step + 1
    scores = adjust(jax.nn.log_softmax(logits), request, search, settings) + search.scores[:, None]
    ranking = _ranking(scores, request, search, settings)

    count = beams * min(settings.at_least, vocab)
    choices = lax.top_k(ranking.reshape(-1, beams * vocab), count)[1]  # [prompts, count]
    scores = jnp.take_along_axis(scores.reshape(-1, beams * vocab), choices, 1)
    scores, choices = _best(scores, choices, count)
    parents = choices // vocab + beams * jnp.arange(len(choices))[:, None]
    chosen = choices % vocab
    tokens = search.tokens[parents].at[..., request.prompts.shape[1] + search.step].set(chosen)
    stop_states, ended = _check_ends(request, search, parents, chosen, settings)

    # A candidate that ends becomes a result only if it is among the step's best `beams`.
    was_done = search.done[::beams, None]
    eligible = ended & (jnp.arange(count) < beams) & ~was_done
    final_scores = jnp.where(eligible, scores / length**settings.length_penalty, -jnp.inf)
    new = Finished(tokens, jnp.full_like(parents, length), final_scores)
    pool = jax.tree.map(lambda *parts: jnp.concatenate(parts, 1), search.finished, new)
    finished = _best(pool.scores, pool, beams)[1]
    candidates = tokens, stop_states, parents, chosen
    scores, running = _best(jnp.where(ended, -jnp.inf, scores), candidates, beams)
    tokens, stop_states, parents, chosen = (x.reshape(-1, *x.shape[2:]) for x in running)  # by row

    # Stop when the best running beam, even at its present score, cannot beat the worst result.
    best_length = jnp.where(settings.hopes_for_length, request.most[::beams, None], length)
    best_case = scores[:, :1] / best_length**settings.length_penalty
    worst = finished.scores[:, -1:]
    done = was_done | (best_case <= worst) | (jnp.isfinite(worst) & settings.stops_when_full)
    extended = search._replace(
        step=length,
        tokens=tokens,
        stop_states=stop_states,
        done=done.repeat(beams),
        scores=scores.ravel(),
        finished=finished,
        seen=search.seen[parents].at[jnp.arange(len(chosen)), chosen].set(True),
    )
    return extended, parents


def _check_ends(
    request: Request, search: Search, parents: Array, chosen: Array, settings: Settings
) -> tuple[Array, Array]:
    """For the rows `parents`, each with a token added: their stop states, and which end there."""
    at = search.stop_states[parents], chosen
    is_last = search.step + 1 >= request.most[parents]
    ends = jnp.isin(chosen, settings.eos_ids) | request.stops.completes[at] | is_last
    return request.stops.next_state[at], ends


def _best(scores: Array, items: Any, count: int) -> tuple[Array, Any]:
    """The highest of scores [prompts, n], and the same entries of `items` [prompts, n, ...]."""
    scores, order = lax.top_k(scores, count)
    return scores, jax.tree.map(lambda x: x[jnp.arange(len(x))[:, None], order], items)


def _ranking(scores: Array, request: Request, search: Search, settings: Settings) -> Array:
    """With Gumbel noise, the highest scores are a sample without replacement."""
    if not settings.do_sample:
        return scores
    keys = jax.vmap(jax.random.fold_in, (0, None))(request.keys, search.step)
    return scores + jax.vmap(lambda key: jax.random.gumbel(key, scores.shape[1:]))(keys)
