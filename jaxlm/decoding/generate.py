"""From prompts to text: tokenising, batching, and driving the compiled loop."""

import dataclasses
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxlm.console import Progress, log
from jaxlm.data.batch import Piece, Shape, collate
from jaxlm.data.documents import cell_text
from jaxlm.data.encoding import check_ids, framed, with_prefix
from jaxlm.decoding import loop
from jaxlm.decoding.options import GenerationOptions
from jaxlm.decoding.search import Request, Search
from jaxlm.decoding.stop_strings import stop_table
from jaxlm.errors import UserError, require
from jaxlm.models import Tokens
from jaxlm.models.params import Params
from jaxlm.weights.card import Card

LINE_BREAK = "<n>"  # how Pegasus writes one


class Generator:
    """A model with its generation options."""

    def __init__(self, card: Card, params: Params, asked: Mapping[str, Any]) -> None:
        card = dataclasses.replace(card, blueprint=card.blueprint.with_default_kernels())
        self._card, self._params, self._model = card, params, card.blueprint.abstract
        self._vocab_size = card.blueprint.config.vocab_size
        self.options = options = GenerationOptions.resolve(
            {"eos_token_id": card.tokenizer.eos_id, **card.generation}, asked
        )
        forced = np.array([*options.forced_eos_token_id, options.forced_bos_token_id or 0])
        check_ids(forced, self._vocab_size, "Generation options", "forced token id")
        self._stops = stop_table(options.stop_strings, card.tokenizer, self._vocab_size)
        self._key = jax.random.key(secrets.randbits(32) if options.seed is None else options.seed)
        # Each sampled result is a search of its own. Beam search gives all of a prompt's results at once.
        self._searches = options.num_return_sequences if options.num_beams == 1 else 1
        most = self._model.max_positions
        if self._model.is_encoder_decoder and most and (wanted := options.new_token_range(1)[1]) > most:
            explicit = asked.get("max_new_tokens") or asked.get("max_length")
            require(not explicit, f"{wanted} new tokens were asked for, but the decoder has only {most} positions.")
            self.options = dataclasses.replace(options, max_new_tokens=most)

    def texts(self, prompts: Sequence[str], show: Callable[[str], None] | None = None) -> list[str]:
        """The new text for each prompt. `show` gets a single result's text bit by bit, as it is produced."""
        shown = ""

        def report(ids: np.ndarray) -> None:
            nonlocal shown
            text = self.text(ids).rstrip("\ufffd '")  # the next token may complete that character, or tidy these
            if show and text.startswith(shown):
                show(text[len(shown) :])
                shown = text

        streams = show and len(prompts) == self.options.num_beams == self.options.num_return_sequences == 1
        texts = [self.text(ids) for ids in self.ids(self.encode(prompts), report if streams else None)]
        if show and len(texts) == 1:
            show(texts[0][len(shown) :])
        return texts

    def encode(self, prompts: Sequence[str]) -> list[np.ndarray]:
        """Prompts as ids, the same as in training."""
        tokenizer, most = self._card.tokenizer, self._model.max_positions
        places = ["The prompt"] if len(prompts) == 1 else [f"Prompt {i + 1}" for i in range(len(prompts))]
        prompts = [cell_text({"": prompt}, "", place) for prompt, place in zip(prompts, places)]
        encoded = tokenizer.encode([with_prefix(x, self._card.usage.get("prefix", "")) for x in prompts], places)
        if self._model.is_encoder_decoder:
            sources = [framed(tokenizer, ids, most) for ids in encoded]
            if cut := sum(was_cut for _, was_cut in sources):
                log.warning(f"{cut} of {len(sources)} sources were cut to the model's {most} positions.")
            return [ids for ids, _ in sources]
        for place, ids in zip(places, encoded):
            if not len(ids) and tokenizer.bos_id is None:
                raise UserError(f"{place} is empty, and this model has no start token. Give at least one character.")
        return [ids if len(ids) else np.array([tokenizer.bos_id]) for ids in encoded]

    def text(self, ids: np.ndarray) -> str:
        text = self._card.tokenizer.decode(ids)
        return text.replace(LINE_BREAK, "\n") if self._model.is_encoder_decoder else text

    def ids(self, inputs: Sequence[np.ndarray], report: Callable[[np.ndarray], None] | None = None) -> list[np.ndarray]:
        """The new ids, EOS included, for each prompt (or source): `num_return_sequences` results in a row for each."""
        for i, ids in enumerate(inputs, 1):
            check_ids(ids, self._vocab_size, f"Prompt {i}")
        most, options = self._model.max_positions, self.options
        if most and not self._model.is_encoder_decoder:
            longest = max((len(ids) + options.new_token_range(len(ids))[1] - 1 for ids in inputs), default=0)
            if longest > most:
                log.info(
                    f"The text may outgrow the model's {most} positions. It then sees only its last {most} tokens."
                )
        order = sorted(range(len(inputs)), key=lambda i: -len(inputs[i]))  # little padding, and the most memory first
        size, results = min(options.batch_size, len(inputs)) or 1, dict[int, list[np.ndarray]]()
        with Progress("Generating", len(inputs), "prompts") as progress:
            for at in range(0, len(order), size):
                chosen = order[at : at + size]
                filled = chosen + chosen[-1:] * (size - len(chosen))  # one shape for every batch
                results.update(zip(chosen, self._batch([inputs[i] for i in filled], filled, report)))
                if report is None:
                    progress.advance(len(chosen))
        return [ids for i in range(len(inputs)) for ids in results[i]]

    def _batch(
        self, inputs: list[np.ndarray], numbers: list[int], report: Callable[[np.ndarray], None] | None
    ) -> list[list[np.ndarray]]:
        model, options, blueprint, source = self._model, self.options, self._card.blueprint, None
        prompts = inputs
        if model.is_encoder_decoder:
            shape = Shape(1, _bucket(max(map(len, inputs))))
            prompts = [np.array([self._card.generation.get("decoder_start_token_id", model.config.start_id)])] * len(
                inputs
            )
            source = Tokens(
                *collate([[Piece(x, x, ids)] for x, ids in zip(prompts, inputs)], (len(inputs),), shape).source
            )
        request, stop_states = self._request(prompts, numbers)
        steps = int(request.most.max())
        # The cache serves until the longest text fills the model's positions. From there the window slides.
        cached_steps = min(steps, (model.max_positions or 2**30) + 1 - max(map(len, prompts)))
        cached = options.use_cache and model.is_causal and cached_steps > 0
        search, state, memory = loop.begin(
            blueprint,
            self._params,
            request,
            stop_states,
            source,
            room=_bucket(steps),
            beams=options.num_beams,
            cache_room=_bucket(cached_steps) if cached else 0,
        )
        request, step, width = jax.device_put(request), 0, request.prompts.shape[1]
        while step < steps and not np.all(search.done):
            state = state if step < cached_steps else None
            step = step + 1 if report else steps if state is None else cached_steps
            search, state = loop.run(
                blueprint, self._params, options.for_compiling(), request, search, state, memory, step
            )
            if report:
                report(self._results(search, width)[0][0])
        return self._results(search, width)

    def _request(self, prompts: list[np.ndarray], numbers: list[int]) -> tuple[Request, np.ndarray]:
        copies, longest = self._searches * self.options.num_beams, max(map(len, prompts))
        width = 1 if longest == 1 else _bucket(longest - 1) + 1
        padded: Any = np.stack([np.pad(ids, (width - len(ids), 0)) for ids in prompts])
        columns = [(len(ids), *self.options.new_token_range(len(ids)), self._stops.state_after(ids)) for ids in prompts]
        lengths, fewest, most, stop_states = np.array(columns, np.int32).repeat(copies, 0).T
        # A row's key depends on its prompt's place in the whole list, so batching does not change what is sampled.
        rows = (np.array(numbers)[:, None] * copies + np.arange(copies)).ravel()
        keys = _row_keys(self._key, rows)
        return Request(padded.repeat(copies, 0).astype(np.int32), lengths, fewest, most, keys, self._stops), stop_states

    def _results(self, search: Search, width: int) -> list[list[np.ndarray]]:
        count = self.options.num_return_sequences
        ended = search.finished if self.options.num_beams > 1 else search
        per_prompt = max(count, self.options.num_beams)
        tokens = np.array(ended.tokens)[..., width:].reshape(-1, per_prompt, ended.tokens.shape[-1] - width)
        lengths = np.array(ended.lengths).reshape(-1, per_prompt)
        return [[ids[:length] for ids, length in zip(*prompt)][:count] for prompt in zip(tokens, lengths)]


_row_keys = jax.jit(jax.vmap(jax.random.fold_in, (None, 0)))


def _bucket(length: int) -> int:
    """The next of 16, 32, 48, 64, 96, 128, 192, ..., so that few shapes are compiled."""
    unit = max(16, 1 << max(int(length - 1).bit_length() - 2, 0))
    return max(-(-length // unit), 1) * unit
