"""A decoder as lm-eval's model. Importing this needs the `eval` extra."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from lm_eval import utils
from lm_eval.api.model import TemplateLM

from jaxlm.data.read.chats import read_chat
from jaxlm.data.text.chat_format import ChatFormat
from jaxlm.data.text.encoding import Encoder, Limits
from jaxlm.decoding.chat import ends_of_turn
from jaxlm.decoding.generate import Generator
from jaxlm.evaluation.scoring import score_ids, start_id
from jaxlm.models.params import Params
from jaxlm.util import notices
from jaxlm.weights.card import Card

NEW_TOKENS = 256  # lm-eval's default


class Harness(TemplateLM):
    """lm-eval cuts the texts by its own rules, so that scores compare with published ones."""

    def __init__(self, card: Card, params: Params, window: int, *, chat: bool, options: Mapping[str, Any]) -> None:
        """`window` is for scoring whole documents. `options` override a task's for generating."""
        super().__init__()
        self._card, self._params = card, params
        self._window, self._chat, self._options = window, chat, options
        limits = Limits(card.blueprint.config.vocab_size, window, skip_unseen=True)
        self.encoder = Encoder(card.tokenizer, limits)

    @property
    def eot_token_id(self) -> int:
        tokenizer = self._card.tokenizer
        if tokenizer.bos_id is None and tokenizer.eos_id is None:  # as after one continuous text
            notices.warn("The model has no start token, so its first token, a line break in most, stands in.")
            return 0
        return start_id(self._card)

    @property
    def tokenizer_name(self) -> str:
        return self._card.tokenizer.fingerprint

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        chat, form = read_chat(chat_history, "A task's chat"), self._format
        if add_generation_prompt:  # lm-eval moves the gap to the answer, where training had it
            return form.prompt(chat) + form.gap
        return form.prompt(chat[:-1]) + form.gap + chat[-1].content

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        (ids,) = self.encoder.encode_texts([string], ["A task's text"])
        adds_bos = add_special_tokens is not False and self._card.usage.bos and not self._chat
        return (self._card.tokenizer.with_bos(ids) if adds_bos else ids).tolist()

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        pairs = [(self._started(context), np.array(rest, int)) for _, context, rest in requests]
        return list(score_ids(self._card.blueprint, self._params, pairs))

    def loglikelihood_rolling(self, requests: Sequence[Any], **_: Any) -> list[float]:
        owners, windows = [], []
        for i, request in enumerate(requests):
            ids = self.tok_encode(request.args[0], add_special_tokens=False)
            for window in utils.get_rolling_token_windows(ids, self.prefix_token_id, self._window, 1):
                owners.append(i)
                windows.append((None, *utils.make_disjoint_window(window)))
        logs = [log for log, _ in self._loglikelihood_tokens(windows)]
        return np.bincount(np.array(owners, int), logs, len(requests)).tolist()

    def generate_until(self, requests: Sequence[Any], **_: Any) -> list[str]:
        groups = defaultdict(list)  # the requests that have the same options are decoded together
        for i, request in enumerate(requests):
            groups[repr(request.args[1])].append(i)
        texts = {}
        for chosen in groups.values():
            options = self._generation_options(requests[chosen[0]].args[1])
            generator = Generator(self._card, self._params, options)
            generator.stops_may_begin_in_prompt = False
            gap = self._format.gap if self._chat else ""
            contexts = [requests[i].args[0].removesuffix(gap) for i in chosen]
            prompts = [self._started(self.tok_encode(context)) for context in contexts]
            for i, ids in zip(chosen, generator.ids(prompts)):
                text = generator.text(ids, goes_on=True).removeprefix(gap)
                for stop in generator.options.stop_strings:
                    text = text.partition(stop)[0]
                texts[i] = text
        return [texts[i] for i in range(len(requests))]

    @functools.cached_property
    def _format(self) -> ChatFormat:
        return ChatFormat(self._card.tokenizer)

    def _started(self, ids: list[int]) -> np.ndarray:
        return np.array(ids or [self.prefix_token_id])

    def _generation_options(self, task: Mapping[str, Any]) -> dict[str, Any]:
        options = dict(task)
        stops = options.pop("until", None) or []
        options["stop_strings"] = [stops] if isinstance(stops, str) else list(filter(None, stops))
        options.setdefault("max_new_tokens", options.pop("max_gen_toks", NEW_TOKENS))
        options.setdefault("do_sample", bool(options.get("temperature")))
        if not options["do_sample"] or not options.get("temperature", 1):
            for name in ("temperature", "top_k", "top_p"):
                options.pop(name, None)
            options["do_sample"] = False
        if self._chat:
            options["eos_token_id"] = ends_of_turn(self._card)
        return {"seed": 0} | options | dict(self._options)
