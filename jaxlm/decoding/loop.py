"""The compiled decoding loop: feed the model, choose tokens, repeat."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlm.decoding import search as searching
from jaxlm.decoding.search import Request, Search
from jaxlm.decoding.settings import Settings
from jaxlm.models import Model, Tokens
from jaxlm.models.base import State
from jaxlm.models.layers.state import EmptyCache, LayerCache, with_caches_as
from jaxlm.models.params import Blueprint, Params
from jaxlm.ops import kernels

# On a CPU each program takes many of a process's memory maps, and a few hundred crash it.
MOST_PROGRAMS = 96
_programs: list[str] = []  # a name for each that has been traced, and is still kept


def forget_programs_if_many() -> None:
    """For a process that meets very many shapes. Those that come again are compiled again."""
    if len(_programs) >= MOST_PROGRAMS:
        for function in (begin, run):
            function.clear_cache()  # type: ignore[attr-defined]
        _programs.clear()


@functools.partial(jax.jit, static_argnames=("blueprint", "room", "beams", "cache_room"))
def begin(
    blueprint: Blueprint,
    params: Params,
    request: Request,
    ngram_size: Array | None,
    *,
    room: int,
    beams: int,
    cache_room: int,
) -> tuple[Search, State, Any]:
    """Prefill: encodes the source, and caches each prompt but its last token, once for all beams.

    `room` is for new tokens in the text, and `cache_room` for those in the cache (0 for none).
    """
    _programs.append("begin")
    model, width = blueprint.build(params), request.prompts.shape[1]
    search, state = searching.start(request, room, beams, ngram_size), None
    with kernels.inference(model.product_dtype):
        memory = None if request.source is None else model.encode(request.source)
        if cache_room:
            state = model.initial_state(len(request.prompts) // beams, width + cache_room)
        if cache_room and width > 1:
            real = searching.real_slots(request, search)[::beams, : width - 1]
            tokens = _as_tokens(request.prompts[::beams, :-1], real)
            output = model(tokens, with_caches_as(EmptyCache, state), memory=memory)
            state = with_caches_as(LayerCache, output.state)
    return search, jax.tree.map(lambda x: x.repeat(beams, 0), state), memory


@functools.partial(jax.jit, static_argnames=("blueprint", "room"))
def initial_state(blueprint: Blueprint, params: Params, room: int) -> State:
    """Of one row. The weights decide its dtype."""
    return blueprint.build(params).initial_state(1, room)


@functools.partial(jax.jit, static_argnames="blueprint", donate_argnames="state")
def read(blueprint: Blueprint, params: Params, tokens: Tokens, state: State) -> State:
    """A decoder's state after more tokens."""
    model = blueprint.build(params)
    with kernels.inference(model.product_dtype):
        return model(tokens, state).state


@functools.partial(jax.jit, static_argnames="blueprint", donate_argnames=("search", "state"))
def run(
    blueprint: Blueprint,
    params: Params,
    settings: Settings,
    request: Request,
    search: Search,
    state: State,
    memory: Any,
    until: int,
) -> tuple[Search, State]:
    """Decodes until each row is done or has `until` new tokens. With no state, it rereads all."""
    _programs.append("run")
    model = blueprint.build(params)

    def goes_on(carry: tuple[Search, State]) -> Array:
        search, _ = carry
        return (search.step < until) & ~search.done.all()

    def step(carry: tuple[Search, State]) -> tuple[Search, State]:
        search, state = carry
        if state is None:
            hidden = _read_window(model, request, search, memory)
        else:
            slot = request.prompts.shape[1] + search.step - 1
            last = lax.dynamic_slice_in_dim(search.tokens, slot, 1, 1)
            positions = request.prompt_lengths[:, None] + search.step - 1
            output = model(Tokens(last, jnp.ones_like(last), positions), state, memory=memory)
            hidden, state = output.hidden[:, 0], output.state
        logits = model.next_logits(hidden)  # [rows, vocab]
        if settings.num_beams == 1:
            return searching.pick(logits, request, search, settings), state
        search, parents = searching.extend_beams(logits, request, search, settings)
        return search, jax.tree.map(lambda x: x[parents], state)

    with kernels.inference(model.product_dtype):
        return lax.while_loop(goes_on, step, (search, state))


def _read_window(model: Model, request: Request, search: Search, memory: Any) -> Array:
    """The last token's hidden state, [rows, width], from as much text as the model can read."""
    slots, end = search.tokens.shape[1], request.prompts.shape[1] + search.step
    size = min(slots, model.max_positions or slots)
    first = jnp.maximum(end - size, 0)
    ids = lax.dynamic_slice_in_dim(search.tokens, first, size, 1)
    real = lax.dynamic_slice_in_dim(searching.real_slots(request, search), first, size, 1)
    return model(_as_tokens(ids, real), memory=memory).hidden[:, end - 1 - first]


def _as_tokens(ids: Array, real: Array) -> Tokens:
    return Tokens(ids, real.astype(jnp.int32), jnp.where(real, jnp.cumsum(real, 1) - 1, 0))
