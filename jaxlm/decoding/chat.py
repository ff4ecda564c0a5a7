"""Replies in a chat. The KV cache is kept from turn to turn, so only new tokens are read."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxlm.data.read.chats import Chat
from jaxlm.data.text.chat_format import ChatFormat
from jaxlm.data.text.encoding import Encoder, Limits
from jaxlm.decoding import loop
from jaxlm.decoding.generate import Generator, Report, Rows, Show, padded
from jaxlm.decoding.options import MAX_TOKENS
from jaxlm.decoding.search import Request
from jaxlm.errors import require
from jaxlm.models.base import State
from jaxlm.models.params import Blueprint, Params
from jaxlm.util.arithmetic import power_of_two_from
from jaxlm.weights.card import Card

REPLY_TOKENS = 512  # unless the user or the model gives another limit
CHUNK = 64  # tokens of a prompt that are read at once
LEAST_ROOM = 1024  # slots of a cache. When full it doubles, which compiles and reads again.


class ChatMemory:
    """The states before and after the last reply, which may come back as other tokens."""

    def __init__(self) -> None:
        self._kept: list[tuple[np.ndarray, State]] = []  # ids, and the state after them
        self._room = 0
        self._params: Params = {}

    def state_after(self, blueprint: Blueprint, params: Params, ids: np.ndarray, room: int) -> State:
        """It is the caller's, and may be donated."""
        is_same_model = all(self._params.get(name) is value for name, value in params.items())
        kept = self._kept if is_same_model and room == self._room else []
        usable = [(done, state) for done, state in kept if np.array_equal(ids[: len(done)], done)]
        self._kept = []  # an interrupt must leave no donated state here
        self._room, self._params = room, params
        done, state = usable[-1] if usable else ((), loop.initial_state(blueprint, params, room))
        for start in range(len(done), len(ids), CHUNK):
            chunk = padded([ids[start : start + CHUNK]], CHUNK, start)
            state = loop.read(blueprint, params, chunk, state)
        self.keep(ids, state)
        return jax.device_put(state, may_alias=False)

    def keep(self, ids: np.ndarray, state: State) -> None:
        self._kept.append((ids, state))


class ChatGenerator(Generator):
    """Its shapes depend only on the cache's room, so that a new turn seldom compiles anything."""

    def __init__(self, card: Card, params: Params, asked: Mapping[str, Any], memory: ChatMemory) -> None:
        require(not card.blueprint.family.is_encoder_decoder, "An encoder-decoder cannot chat. Use generate.")
        self._format = ChatFormat(card.tokenizer)
        generation = {"max_new_tokens": REPLY_TOKENS, **card.generation, "eos_token_id": ends_of_turn(card)}
        super().__init__(dataclasses.replace(card, generation=generation), params, asked)
        require(self.options.num_return_sequences == 1, "A chat takes one reply at a time: num_return_sequences=1.")
        self._memory = memory
        options = self.options
        self._is_remembered = options.num_beams == 1 and options.use_cache and self._model.is_causal

    def reply(self, chat: Chat, show: Show = None) -> str:
        form, where = self._format, "The chat"
        require(chat.turns, "There are no messages to reply to.")
        is_answered = chat.turns[-1].role == "assistant"
        require(not is_answered, "The last message is already the assistant's. Add one from the user.")
        encoder = Encoder(self._card.tokenizer, Limits(self._vocab_size, MAX_TOKENS))
        ids, _ = encoder.encode_chat(form, [form.prompt(form.escaped(chat), where)], where)
        encoder.report_lost_characters("the chat")
        return self._texts([ids], [self._reply_text], show)[0]

    def _reply_text(self, ids: np.ndarray) -> str:
        return self._format.reply_text(ids[~np.isin(ids, self.options.eos_token_id)])

    def _width(self, longest: int) -> int:
        if not self._is_remembered:
            return super()._width(longest)
        length = longest + self.options.new_token_range(longest)[1]
        cached = min(length, self._model.max_positions or length)
        return power_of_two_from(max(cached, longest, LEAST_ROOM))

    def _decode(self, request: Request, report: Report, state: State = None) -> tuple[list[Rows], State]:
        if not (self._is_remembered and self._cached_steps(request)):
            return super()._decode(request, report)
        ids = np.asarray(request.prompts)[0, -request.prompt_lengths[0] :]
        state = self._memory.state_after(*self._weights, ids[:-1], room=request.prompts.shape[1])
        results, state = super()._decode(request, report, state)
        if state is not None:  # it has not read the last token
            self._memory.keep(np.append(ids, results[0][0])[:-1], state)
        return results, state


def ends_of_turn(card: Card) -> list[int]:
    """The model's own EOS tokens, and the one that its template ends a reply with."""
    own = card.generation.get("eos_token_id", card.tokenizer.eos_id)
    ids = [] if own is None else np.ravel(own).tolist()
    return list(dict.fromkeys([*ids, ChatFormat(card.tokenizer).end_id]))
