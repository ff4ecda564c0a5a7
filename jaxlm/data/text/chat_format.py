"""Chats as text, by the tokenizer's own template, and where in that text the replies are.

Few templates mark their replies. So a reply is the text that rendering it adds to its prompt.
"""

import datetime
import functools
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxlm.data.read.chats import Chat, Turn
from jaxlm.data.read.text_files import open_text
from jaxlm.data.text.tokenizer import Tokenizer
from jaxlm.errors import UserError, first_line, require

PLAIN_NOTE = "The tokenizer has no chat template, so turns read 'User: ...' and 'Assistant: ...', and EOS ends a reply."
PLAIN_CHARACTERS = "System User Assistant Tool:\n"  # which a trained tokenizer needs for it
_PLAIN = (
    "{% for message in messages %}"
    "{{ message['role'] | capitalize }}: {{ message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
TRAINING_DAY = datetime.datetime(2025, 1, 1)  # a template's date, so that tokens never change
_CLOCK = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_MARK = "\ue001"  # stands for a reply. It is a character for private use.
_QUESTION = (Turn("user", "a"),)
_CURE = "Give another as tokenizer.chat_template."


class Rendered(NamedTuple):
    text: str  # up to the token that ends its last reply
    replies: list[tuple[int, int]]  # (start, stop) in the text, each with the token that ends it


class ChatFormat:
    def __init__(self, tokenizer: Tokenizer, today: datetime.datetime | None = None) -> None:
        """`today` is the date that a template may write. By default it is the real one."""
        self._tokenizer = tokenizer
        self._template = _template_of(tokenizer)
        if today is not None:  # transformers takes no other clock
            self._template = _CLOCK.sub(lambda call: json.dumps(today.strftime(call[2])), self._template)
        self._shown: set[tuple[str, ...]] = set()  # sequences of roles that are rendered whole
        exchange = self._render((*_QUESTION, Turn("assistant", _MARK)))
        before, mark, self._after_reply = exchange.rpartition(_MARK)
        ending = tokenizer.first_added_token(self._after_reply) if mark else None
        if ending is None:
            require(tokenizer.has_chat_template, "This model cannot chat: it has no chat template, and no EOS token.")
            raise UserError(f"The chat template ends a reply with no special token, so a model could not stop. {_CURE}")
        self.end_id = tokenizer.id_of(ending[0])
        self._ending, self._after_turn = ending[0], self._after_reply[ending.end() :]

        asked = self._render(_QUESTION, True)
        self._header = ""  # of a reply, if the template writes it only along with the reply
        if asked == self._render(_QUESTION, False) and before.startswith(asked):
            self._header = before.removeprefix(asked).rstrip(" ")
        self._probe = self.prompt(_QUESTION)
        gap = before.removeprefix(self._probe)
        self.gap = gap if gap.isspace() else ""  # between a prompt and its reply

    def prompt(self, chat: Chat, where: str = "The chat") -> str:
        """The text that the next reply goes on from."""
        if not chat:  # transformers renders no empty chat
            reply_alone = self._render((Turn("assistant", _MARK),), False, where)
            return reply_alone.rpartition(_MARK)[0].rstrip(" ")
        self._require_shown(chat, where)
        return self._render(chat, True, where) + self._header

    def for_training(self, chat: Chat, where: str) -> list[Rendered]:
        """One text with every reply. Or several, if the template rewrites earlier turns."""
        chat = tuple(map(self._unended, chat))
        texts: list[Rendered] = []
        for i in (i for i, turn in enumerate(chat) if turn.is_target):
            prompt = self.prompt(chat[:i], where)
            text = prompt + self._reply_after(prompt, chat[: i + 1], where)
            earlier = texts.pop().replies if texts and prompt.startswith(texts[-1].text) else []
            texts.append(Rendered(text, [*earlier, (len(prompt), len(text))]))
        return texts

    def _reply_after(self, prompt: str, chat: Chat, where: str) -> str:
        """The last turn's text, up to the token that ends it."""
        whole = self._render(chat, False, where)
        if not whole.startswith(prompt):  # some templates move the system turn to the last question
            prompt, whole = self._probe, self._render((*_QUESTION, chat[-1]), False, where)
        require(
            whole.startswith(prompt) and whole.endswith(self._after_reply),
            f"{where}, turn {len(chat)}: the chat template's prompt is not the start of the text "
            f"that it writes with the reply, so the reply cannot be told apart. {_CURE}",
        )
        return whole.removeprefix(prompt).removesuffix(self._after_turn)

    def _require_shown(self, chat: Chat, where: str) -> None:
        """Some templates skip a role that they do not know."""
        roles = tuple(turn.role for turn in chat)
        if roles not in self._shown:
            marked = tuple(Turn(role, f"{_MARK}{i}{_MARK}") for i, role in enumerate(roles))
            text = self._render(marked, True, where)
            for number, (role, mark, _) in enumerate(marked, 1):
                require(mark in text, f"{where}, turn {number}: the chat template leaves this {role} turn out.")
            self._shown.add(roles)

    def _unended(self, turn: Turn) -> Turn:
        """A reply without the ending that was typed after it."""
        if turn.role != "assistant" or not turn.content.rstrip().endswith(self._ending):
            return turn
        return turn._replace(content=turn.content.rstrip().removesuffix(self._ending))

    def _render(self, chat: Chat, ask_for_reply: bool = False, where: str = "The chat") -> str:
        try:
            return _renderer(self._tokenizer).apply_chat_template(
                [{"role": turn.role, "content": turn.content} for turn in chat],
                chat_template=self._template,
                add_generation_prompt=ask_for_reply,
                tokenize=False,
            )
        except Exception as error:  # a template raises whatever its expressions do
            raise UserError(f"{where}: the chat template fails with: {first_line(error)}") from error


def reply_mask(tokenizer: Tokenizer, rendered: Rendered) -> np.ndarray:
    """bool [tokens]: those of the replies, with one that joins a reply to the space before."""
    ids, starts, stops = tokenizer.spans(tokenizer.without_unseen(rendered.text))
    is_special = np.isin(ids, list(tokenizer.special_ids))
    mask = np.zeros(len(ids), bool)
    for reply in rendered.replies:
        start, stop = (len(tokenizer.without_unseen(rendered.text[:at])) for at in reply)
        mask |= (stops > start) & (starts < stop) & ~(is_special & (starts < start))
    return mask


def plain_template(tokenizer: Tokenizer) -> str:
    starts_with_bos = tokenizer.frame[0] == [tokenizer.bos_id]
    return "{{ bos_token }}" + _PLAIN if starts_with_bos else _PLAIN


def with_template_file(tokenizer: Tokenizer, path: str) -> Tokenizer:
    return tokenizer.with_chat_template(read_template(path)) if path else tokenizer


def read_template(path: str) -> str:
    file = Path(path).expanduser()
    require(file.is_file(), f"tokenizer.chat_template should name a Jinja file, and there is none at {path[:80]}.")
    with open_text(file) as text:
        return text.read()


def _template_of(tokenizer: Tokenizer) -> str:
    if not tokenizer.has_chat_template:
        return plain_template(tokenizer)
    try:
        return str(_renderer(tokenizer).get_chat_template())
    except ValueError as error:
        raise UserError(f"The tokenizer has several chat templates, and none is its default. {_CURE}") from error


@functools.lru_cache(maxsize=4)
def _renderer(tokenizer: Tokenizer) -> Any:
    return tokenizer.to_chat_renderer()
