"""A decoder as lm-eval's model, by the rules of its `HFLM`. Importing this needs the `eval` extra."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
import numpy as np
from lm_eval import utils
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import DEFAULT_MAX_LENGTH, normalize_gen_kwargs, postprocess_generated_text

from jaxlm.data.text.chat_format import plain_template
from jaxlm.data.text.encoding import Encoder, Limits
from jaxlm.decoding.generate import Generator
from jaxlm.evaluation.scoring import score_ids, start_id
from jaxlm.models.params import Params
from jaxlm.util import notices
from jaxlm.weights.card import Card

THINK_START, THINK_END = "<think>", "</think>"


class Harness(TemplateLM):
    def __init__(
        self,
        card: Card,
        params: Params,
        *,
        seq_len: int | None,
        chat: bool,
        template_options: Mapping[str, Any],
        think_end_token: str | None,
        options: Mapping[str, Any],
    ) -> None:
        """`options` override a task's for generating."""
        super().__init__()
        self._card, self._params, self._options = card, params, options
        self._max_length = seq_len or card.blueprint.abstract.max_positions
        self._window = card.limits(self._max_length or DEFAULT_MAX_LENGTH).length
        limits = Limits(card.blueprint.config.vocab_size, self._window, skip_unseen=True)
        self.encoder = Encoder(card.tokenizer, limits)
        self.is_chat, self._template_options = chat, template_options
        self._think_end = think_end_token
        self._gap = ""  # between a prompt and its reply
        if chat:
            self._renderer = card.tokenizer.to_chat_renderer()
            self._renderer.chat_template = self._renderer.chat_template or plain_template(card.tokenizer)
            template = self._renderer.get_chat_template()
            if template.endswith("%}Assistant:{% endif %}"):  # jaxlm's default, as any model stores it
                self._gap = " "
            elif THINK_END in template:
                self._think_end = think_end_token or THINK_END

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
        """With no generation prompt, the last turn is a task's `gen_prefix`, and is left open."""
        try:
            text = self._renderer.apply_chat_template(
                chat_history,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=not add_generation_prompt,
                **self._template_options,
            )
        except jinja2.TemplateError:
            if chat_history[0]["role"] != "system":
                raise
            notices.warn("The chat template refuses a task's description as a system turn, so it is left out.")
            return self.apply_chat_template(chat_history[1:], add_generation_prompt)
        # lm-eval moves the gap to the answer, where training had it.
        return text + self._gap if add_generation_prompt else text

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        (ids,) = self.encoder.encode_texts([string], ["A task's text"])
        adds_bos = add_special_tokens is not False and self._card.usage.bos
        return (self._card.tokenizer.with_bos(ids) if adds_bos else ids).tolist()

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        # An answer's last token is never read, so it needs no position.
        pairs = [(self._fitted(ids, len(answer) - 1), np.array(answer, int)) for _, ids, answer in requests]
        return score_ids(self._card.blueprint, self._params, pairs)

    def loglikelihood_rolling(self, requests: Sequence[Any], **_: Any) -> list[float]:
        owners, windows = [], []
        for i, request in enumerate(requests):
            ids = self.tok_encode(request.args[0])
            for window in utils.get_rolling_token_windows(ids, self.prefix_token_id, self._window, 1):
                owners.append(i)
                windows.append((None, *utils.make_disjoint_window(window)))
        logs = [log for log, _ in self._loglikelihood_tokens(windows)]
        return np.bincount(np.array(owners, int), logs, len(requests)).tolist()

    def generate_until(self, requests: Sequence[Any], **_: Any) -> list[str]:
        groups = defaultdict(list)  # the requests that have the same options are decoded together
        for i, request in enumerate(requests):
            groups[repr(request.args[1])].append(i)
        answers: dict[int, str] = {}
        for chosen in groups.values():
            contexts = [requests[i].args[0].removesuffix(self._gap) for i in chosen]
            options = self._generation_options(requests[chosen[0]].args[1])
            answers.update(zip(chosen, self._answers(contexts, options)))
        return [answers[i] for i in range(len(requests))]

    def _answers(self, contexts: list[str], options: dict[str, Any]) -> list[str]:
        generator = Generator(self._card, self._params, options)
        generator.stops_may_begin_in_prompt = False
        most, stops = generator.options.new_token_range(0)[1], list(generator.options.stop_strings)
        prompts = [self._fitted(self.tok_encode(context), most) for context in contexts]
        written = generator.ids(prompts)

        # Stop strings are meant for the answer. Where one ended the thoughts, the model starts again.
        stopped = [i for i, ids in enumerate(written) if len(ids) < most and self._is_thinking(contexts[i], ids)]
        if stops and stopped:
            generator = Generator(self._card, self._params, options | {"stop_strings": []})
            for i, ids in zip(stopped, generator.ids([prompts[i] for i in stopped])):
                written[i] = ids
        return [self._answer(ids, stops) for ids in written]

    def _is_thinking(self, context: str, ids: np.ndarray) -> bool:
        text = self._card.tokenizer.decode(ids, keep_special=True)
        end = self._think_end or THINK_END
        if end in text:
            return not text.rpartition(end)[2].strip()
        has_begun = THINK_START in text or context.rstrip().endswith(THINK_START)
        return has_begun or end != THINK_END  # of other marks, only the end is known

    def _answer(self, ids: np.ndarray, stops: list[str]) -> str:
        tokenizer, end = self._card.tokenizer, self._think_end or THINK_END
        has_thoughts = end in tokenizer.decode(ids, keep_special=True)
        if has_thoughts and end not in tokenizer.decode(ids):  # it is a special token
            ids = ids[np.flatnonzero(ids == tokenizer.id_of(end))[-1] :]
        text = tokenizer.decode(ids).removeprefix(self._gap)
        return postprocess_generated_text(text, stops, end if has_thoughts else self._think_end)

    def _fitted(self, prompt: list[int], reserved: int) -> np.ndarray:
        """A prompt's end, beside `reserved` tokens. If those leave no room, the window slides."""
        room = (self._max_length or 0) - reserved
        if self._max_length and 0 < room < len(prompt):
            notices.warn(f"Some prompts lose their start, to fit {self._max_length:,} tokens with the answer.")
            prompt = prompt[-room:]
        return np.array(prompt or [self.prefix_token_id])

    def _generation_options(self, task: dict[str, Any]) -> dict[str, Any]:
        options = dict(normalize_gen_kwargs(task))
        options["stop_strings"] = list(filter(None, options.pop("until")))
        options["max_new_tokens"] = options.pop("max_gen_toks")
        if not options["do_sample"] or options.get("temperature") == 0:
            for name in ("temperature", "top_k", "top_p"):
                options.pop(name, None)
            options["do_sample"] = False
        ends = np.ravel(self._card.generation.get("eos_token_id", [])).tolist()
        options["eos_token_id"] = [x for x in {*ends, self._card.tokenizer.eos_id} if x is not None]
        return {"seed": 0} | options | dict(self._options)
