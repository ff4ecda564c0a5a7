"""From prompts to text: tokenising, batching, and driving the compiled loop."""

import dataclasses
import functools
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxlm.data.batch import Piece, Shape, collate
from jaxlm.data.text.encoding import Encoder, Limits, check_ids
from jaxlm.decoding import loop, ngrams
from jaxlm.decoding.as_trained import encode_prompts, generation_defaults
from jaxlm.decoding.live_text import LiveText
from jaxlm.decoding.options import MAX_TOKENS, GenerationOptions
from jaxlm.decoding.search import Request, Search
from jaxlm.decoding.settings import Settings
from jaxlm.decoding.stop_strings import stop_table
from jaxlm.errors import require
from jaxlm.models import Tokens
from jaxlm.models.base import State
from jaxlm.models.params import Params
from jaxlm.util.arithmetic import bucket
from jaxlm.util.console import Progress, log
from jaxlm.weights.card import Card

LINE_BREAK = "<n>"  # how Pegasus writes one
# The compiled loop cannot be interrupted, so it returns this often: for Ctrl-C, or to show text.
TURN_SECONDS = 0.5
SHOWN_TURN_SECONDS = 0.05
LONG_TEXT = 2048  # slots. Beyond this, a table of n-grams is quicker than reading the text.
WIDE_ROOMS = (2**10, 2**14, 2**18, 2**21, MAX_TOKENS)
Rows = list[np.ndarray]  # of token ids
Decode = Callable[[np.ndarray], str]
Show = Callable[[str], None] | None
Report = Callable[[np.ndarray], None] | None


class Generator:
    """A model with its generation options."""

    stops_may_begin_in_prompt = True  # as in transformers

    def __init__(self, card: Card, params: Params, asked: Mapping[str, Any]) -> None:
        blueprint = card.blueprint.with_default_kernels()
        self._card, self._model = card, blueprint.abstract
        self._weights = blueprint, params
        self._vocab_size = card.blueprint.config.vocab_size
        if asked.get("seq_len"):
            require(self._model.is_encoder_decoder, "seq_len needs an encoder-decoder.")
        defaults = {"eos_token_id": card.tokenizer.eos_id, **generation_defaults(card)}
        self._has_asked_length = any(asked.get(name) is not None for name in ("max_new_tokens", "max_length"))
        self.options = options = self._within_positions(GenerationOptions.resolve(defaults, asked))
        forced = np.array([*options.forced_eos_token_id, options.forced_bos_token_id or 0])
        check_ids(forced, self._vocab_size, "Generation options", "forced token id")
        self._settings = jax.device_put(Settings.of(options))
        self._stops = stop_table(options.stop_strings, card.tokenizer, self._vocab_size)
        self._key = jax.random.key(secrets.randbits(32) if options.seed is None else options.seed)
        # A prompt has a row for each beam or, if it has none, for each sampled result.
        self._copies = max(options.num_beams, options.num_return_sequences)

    def texts(self, prompts: Sequence[str], show: Show = None) -> list[str]:
        """The new text for each prompt. `show` gets a single result bit by bit."""
        decoders = [functools.partial(self.text, goes_on=self._goes_on(x)) for x in prompts]
        return self._texts(self.encode(prompts), decoders, show)

    def encode(self, prompts: Sequence[str]) -> Rows:
        """Prompts as ids, the same as in training."""
        tokenizer = self._card.tokenizer
        places = ["The prompt"] if len(prompts) == 1 else [f"Prompt {i + 1}" for i in range(len(prompts))]
        encoder = Encoder(tokenizer, Limits(tokenizer.size, MAX_TOKENS))
        encoded = encode_prompts(self._card, encoder, prompts, places, self.options.seq_len)
        encoder.report_lost_characters("the prompt" if len(prompts) == 1 else "the prompts")
        if self._model.is_encoder_decoder:
            return encoded
        for place, ids in zip(places, encoded):
            refusal = f"{place} is empty, and this model has no start token. Give at least one character."
            require(len(ids) or tokenizer.bos_id is not None, refusal)
        return [ids if len(ids) else np.array([tokenizer.bos_id]) for ids in encoded]

    def text(self, ids: np.ndarray, goes_on: bool = False) -> str:
        """`goes_on` keeps the space, if there is one, that joins the text to its prompt."""
        text = self._card.tokenizer.decode(ids, goes_on=goes_on)
        return text.replace(LINE_BREAK, "\n") if self._model.is_encoder_decoder else text

    def ids(self, inputs: Sequence[np.ndarray]) -> Rows:
        """The new ids, EOS included: `num_return_sequences` in a row for each prompt or source."""
        results = self._search(inputs, None)
        self._note_cuts(inputs, results)
        return results

    def _texts(self, inputs: Rows, decoders: Sequence[Decode], show: Show) -> list[str]:
        count = self.options.num_return_sequences
        is_single = len(inputs) == count == 1
        live = LiveText(decoders[0], show) if show is not None and is_single else None
        report = live.update if live is not None and self.options.num_beams == 1 else None
        results = self._search(inputs, report)
        texts = [decoders[i // count](ids) for i, ids in enumerate(results)]
        if live is not None:
            live.finish(texts[0])
        self._note_cuts(inputs, results)
        return texts

    def _goes_on(self, prompt: str) -> bool:
        if self._model.is_encoder_decoder or not prompt:
            return False
        return not self._card.tokenizer.drops_at_end(prompt[-1])

    def _search(self, inputs: Sequence[np.ndarray], report: Report) -> Rows:
        """`report` gets the first result's ids so far, after each new one."""
        for i, ids in enumerate(inputs, 1):
            check_ids(ids, self._vocab_size, f"Prompt {i}")
        self._note_sliding(inputs)
        # Longest first: there is little padding, and a lack of memory shows at once.
        order = sorted(range(len(inputs)), key=lambda i: -len(inputs[i]))
        size = max(min(self.options.batch_size, len(inputs)), 1)
        results: dict[int, Rows] = {}
        with Progress("Generating", len(inputs), "prompts") as progress:
            for at in range(0, len(order), size):
                chosen = order[at : at + size]
                filled = chosen + [chosen[-1]] * (size - len(chosen))  # one shape for every batch
                request = self._request([inputs[i] for i in filled], filled)
                results.update(zip(chosen, self._decode(request, report)[0]))
                if report is None:
                    progress.advance(len(chosen))
        return [ids for i in range(len(inputs)) for ids in results[i]]

    def _within_positions(self, options: GenerationOptions) -> GenerationOptions:
        """An encoder-decoder's window cannot slide, so a default that is too long is cut."""
        most = self._model.max_positions
        _, wanted = options.new_token_range(1)
        if not self._model.is_encoder_decoder or most is None or wanted <= most:
            return options
        refusal = f"{wanted} new tokens were asked for, but the decoder has only {most} positions."
        require(not self._has_asked_length, refusal)
        return dataclasses.replace(options, max_new_tokens=most)

    def _note_sliding(self, prompts: Sequence[np.ndarray]) -> None:
        most = self._model.max_positions
        if most is None or self._model.is_encoder_decoder:
            return
        lengths = (len(ids) + self.options.new_token_range(len(ids))[1] for ids in prompts)
        if max(lengths, default=0) - 1 > most:  # the last token is never read
            log.info(f"The text may outgrow the model's {most} positions. It then sees only its last {most} tokens.")

    def _note_cuts(self, inputs: Sequence[np.ndarray], results: Rows) -> None:
        options = self.options
        if self._has_asked_length and not (options.eos_token_id or options.stop_strings):
            return  # nothing else could have ended them
        by_result = [ids for ids in inputs for _ in range(options.num_return_sequences)]
        cut = [len(new) for given, new in zip(by_result, results) if self._was_cut(given, new)]
        if cut:
            which = "The text was" if len(results) == 1 else f"{len(cut)} of {len(results)} texts were"
            is_at_most = self._model.is_encoder_decoder and max(cut) == self._model.max_positions
            cure = "The decoder has no more positions." if is_at_most else "For more, raise max_new_tokens."
            log.info(f"{which} cut at the limit of {max(cut):,} new tokens. {cure}")

    def _was_cut(self, given: np.ndarray, new: np.ndarray) -> bool:
        """Whether the length limit ended a text that was free to end before it."""
        prompt = self._prompt(given)
        fewest, most = self.options.new_token_range(len(prompt))
        if not max(fewest, 0) < most == len(new):
            return False
        if new[-1] in self.options.eos_token_id:
            return new[-1] in self.options.forced_eos_token_id
        if not self.options.stop_strings:
            return True
        state = self._stops.state_after(np.append(prompt, new[:-1]))
        return not self._stops.completes[state, new[-1]]

    def _decode(self, request: Request, report: Report, state: State = None) -> tuple[list[Rows], State]:
        """Each prompt's results, and the last state. A given `state` spares the prefill."""
        steps, cached_steps = int(request.most.max()), self._cached_steps(request)
        width, request = request.prompts.shape[1], jax.device_put(request)
        if state is None:
            search, state, memory = self._begin(request, steps, cached_steps)
        else:
            search, _, memory = self._begin(request, steps, cached_steps=0)
        step, turn, reported = 0, 1, 0
        while step < steps and not np.array(search.done).all():
            if step == cached_steps:  # steps are slower from here on
                state, turn = None, 1
            until = min(step + turn, steps if state is None else cached_steps)
            began = time.perf_counter()
            search, state = loop.run(*self._weights, self._settings, request, search, state, memory, until)
            if until < steps:
                search.done.block_until_ready()
                rate = (until - step) / (time.perf_counter() - began)
                turn = max(int(rate * (TURN_SECONDS if report is None else SHOWN_TURN_SECONDS)), 1)
            step = until
            if report is not None:
                new = self._results(search, width)[0][0]
                for length in range(reported + 1, len(new) + 1):
                    report(new[:length])
                reported = len(new)
        return self._results(search, width), state

    def _width(self, longest: int) -> int:
        """The slots for prompts. All but the last are read before the loop."""
        return 1 if longest == 1 else _bucket(longest - 1) + 1

    def _begin(self, request: Request, steps: int, cached_steps: int) -> tuple[Search, State, Any]:
        """Chooses the shapes, from few enough that most calls compile nothing."""
        size, beams = self.options.no_repeat_ngram_size, self.options.num_beams
        room = _bucket(steps)
        cache_room = _bucket(cached_steps) if cached_steps else 0
        is_long = request.prompts.shape[1] + room > LONG_TEXT
        has_table = is_long and beams == 1 and 0 < size <= ngrams.LONGEST
        reads_text = beams > 1 or cached_steps < steps or (size and not has_table)
        if self._model.is_recurrent and not reads_text:  # spare room then costs a step nothing
            room = cache_room = next(x for x in WIDE_ROOMS if x >= steps)
        loop.forget_programs_if_many()
        ngram_size = self._settings.ngram_size if has_table else None
        return loop.begin(*self._weights, request, ngram_size, room=room, beams=beams, cache_room=cache_room)

    def _cached_steps(self, request: Request) -> int:
        """The cache serves until the longest text fills the positions. Then the window slides."""
        steps, positions = int(request.most.max()), self._model.max_positions
        if not (self.options.use_cache and self._model.is_causal):
            return 0
        if positions is None:
            return steps
        return max(min(steps, positions + 1 - int(request.prompt_lengths.max())), 0)

    def _prompt(self, ids: np.ndarray) -> np.ndarray:
        """An encoder-decoder's input is its source, and its prompt is the start token."""
        if not self._model.is_encoder_decoder:
            return ids
        start = self._card.generation.get("decoder_start_token_id", self._model.config.start_id)
        return np.array([start])

    def _request(self, inputs: Rows, numbers: list[int]) -> Request:
        """A row's key depends on its input's number in the whole list, and not on the batching."""

        def per_row(values: list[Any]) -> Any:
            return np.array(values, np.int32).repeat(self._copies, 0)

        prompts = list(map(self._prompt, inputs))
        width, source_length = self._width(max(map(len, prompts))), _bucket(max(map(len, inputs)))
        fewest, most = per_row([self.options.new_token_range(len(ids)) for ids in prompts]).T
        matched = prompts if self.stops_may_begin_in_prompt else [ids[:0] for ids in prompts]
        rows = np.array(numbers)[:, None] * self._copies + np.arange(self._copies)
        return Request(
            prompts=per_row([np.pad(ids, (width - len(ids), 0)) for ids in prompts]),
            prompt_lengths=per_row([len(ids) for ids in prompts]),
            fewest=fewest,
            most=most,
            keys=_row_keys(self._key, rows.ravel()),
            stops=self._stops,
            stop_states=per_row([self._stops.state_after(ids) for ids in matched]),
            source=padded(inputs, source_length) if self._model.is_encoder_decoder else None,
        )

    def _results(self, search: Search, width: int) -> list[Rows]:
        count = self.options.num_return_sequences
        ended = search.finished if self.options.num_beams > 1 else search
        lengths = np.array(ended.lengths).reshape(-1, self._copies)
        tokens = np.array(ended.tokens).reshape(*lengths.shape, -1)[..., width:]
        return [[tokens[i, j, : lengths[i, j]] for j in range(count)] for i in range(len(lengths))]


def padded(rows: Rows, length: int, first_position: int = 0) -> Tokens:
    """One text a row, padded on the right."""
    pieces = [[Piece(ids, ids, None, first_position)] for ids in rows]
    batch = collate(pieces, (len(rows),), Shape(length))
    return Tokens(batch.inputs, batch.segments, batch.positions)


_row_keys = jax.jit(jax.vmap(jax.random.fold_in, (None, 0)))
_bucket = functools.partial(bucket, step=16)
