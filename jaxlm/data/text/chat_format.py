"""Chats as text, by the tokenizer's own template."""

import contextlib
import copy
import datetime
import functools
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxlm.data.read.chats import THOUGHTS, Chat, Turn
from jaxlm.data.read.text_files import open_text
from jaxlm.data.text.tokenizer import Tokenizer
from jaxlm.errors import UserError, first_line, require
from jaxlm.util import notices

PLAIN_NOTE = "The tokenizer has no chat template, so turns read 'User: ...' and 'Assistant: ...', and EOS ends a reply."
PLAIN_CHARACTERS = "System User Assistant Tool:\n"  # which a trained tokenizer needs for it
_PLAIN = r"""
{%- if tools %}{{ 'Tools: ' + tools | tojson + '\n\n' }}{% endif %}
{%- for message in messages %}
    {{- message.role | capitalize + ': ' }}
    {%- if message.reasoning_content %}
        {{- '<think>\n' + message.reasoning_content + '\n</think>\n\n' }}
    {%- endif %}
    {{- message.content or '' }}
    {%- for call in message.tool_calls or [] %}
        {{- '<tool_call>' + call.function | tojson + '</tool_call>' }}
    {%- endfor %}
    {{- eos_token if message.role == 'assistant' else '' }}
    {{- '\n\n' }}
{%- endfor %}
{%- if add_generation_prompt %}Assistant:{% endif %}"""
TRAINING_DAY = datetime.datetime(2025, 1, 1)  # a template's date, so that tokens never change
CURE = "Give another as tokenizer.chat_template."
QUESTION = Turn("user", "a")
# These two are in no real text, and pass unchanged through a template's tojson.
MARK = "zq0mark0qz"  # stands for a text, to find where the template puts it
ESCAPE = "zq0escape0qz"  # inside a token's spelling, it makes that ordinary text
_CLOCK = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_MARKUP = re.compile(r"think|thought|tool.(call|response)", re.I)  # tokens that belong in content
_ROLES = ("system", "user", "assistant", "tool")
# A ChatFormat is made for each reply, and these are slow to make.
_renderer = functools.lru_cache(4)(Tokenizer.to_chat_renderer)
_escaping = functools.lru_cache(2)(Tokenizer.with_escape)


class ChatFormat:
    def __init__(self, tokenizer: Tokenizer, today: datetime.datetime | None = None) -> None:
        """`today` is the date that a template may write. By default it is the real one."""
        self.tokenizer = tokenizer
        self.template = _template_of(tokenizer, None, today)
        self._tools_template = _template_of(tokenizer, [], today)
        self._source = self.template + self._tools_template
        self._warn = functools.cache(notices.warn)  # once, in a stream too
        self._shown: set[int] = set()  # hashes of the kinds of chat that are rendered whole
        exchange = self.render(Chat((QUESTION, Turn("assistant", MARK))))
        before, mark, after_reply = exchange.rpartition(MARK)
        ending = tokenizer.added_pattern.search(after_reply) if mark else None
        if ending is None:
            require(tokenizer.has_chat_template, "This model cannot chat: it has no chat template, and no EOS token.")
            raise UserError(f"The chat template ends a reply with no special token, so a model could not stop. {CURE}")
        self.ending, self.after_turn = ending[0], after_reply[ending.end() :]
        self.end_id = tokenizer.id_of(self.ending)
        self._has_think_block = "</think>" in before

        asked = self.render(Chat((QUESTION,)), True)
        self._header = ""  # of a reply, if the template writes it only along with the reply
        if asked == self.render(Chat((QUESTION,))) and before.startswith(asked):
            self._header = before.removeprefix(asked).rstrip(" ")
        gap = before.removeprefix(asked + self._header)
        self.gap = gap if gap.isspace() else ""  # between a prompt and its reply

    def prompt(self, chat: Chat, where: str = "The chat") -> str:
        """The text that the next reply goes on from."""
        return self.ask(self.shown(self.fitted(chat, where), where), where)

    def reply_text(self, ids: np.ndarray) -> str:
        """Without what delimits turns. Markup such as <think> stays, even if it is special."""
        hidden = {self.tokenizer.pad_id, *map(self.tokenizer.id_of, self.delimiters)}
        shown = [i for i in ids if i not in hidden]
        text = self.tokenizer.decode(shown, keep_special=True, goes_on=bool(self.gap))
        return text.removeprefix(self.gap)

    def ask(self, chat: Chat, where: str) -> str:
        """As `prompt`, for a chat that is already `fitted` and `shown`."""
        if not chat.turns:  # transformers renders no empty chat
            reply_alone = self.render(chat.with_turns(Turn("assistant", MARK)), False, where)
            return reply_alone.rpartition(MARK)[0].rstrip(" ")
        return self.render(chat, True, where) + self._header

    def render(self, chat: Chat, ask_for_reply: bool = False, where: str = "The chat") -> str:
        try:
            return _renderer(self.tokenizer).apply_chat_template(
                [{"role": turn.role, "content": turn.content, **turn.more} for turn in chat.turns],
                tools=chat.tools,
                chat_template=self._tools_template if chat.tools else self.template,
                add_generation_prompt=ask_for_reply,
                tokenize=False,
                **chat.options,
            )
        except Exception as error:  # a template raises whatever its expressions do
            raise UserError(f"{where}: the chat template fails with: {first_line(error)}") from error

    def fitted(self, chat: Chat, where: str) -> Chat:
        """With the roles and the keys for thoughts that this template knows."""
        for name in chat.options:
            if name not in self._source:
                self._warn(f"The chat template does not read the option {name!r}.")
        numbered = enumerate(chat.turns, 1)
        return chat.with_turns(*(self._fitted_turn(x, f"{where}, turn {n}") for n, x in numbered))

    def shown(self, chat: Chat, where: str) -> Chat:
        """In a form of which the template leaves nothing out. It is an error if there is none."""
        try:
            return self._checked(chat, where)
        except UserError:  # some templates take only what OpenAI's API does
            wrapped = chat._replace(tools=chat.tools and list(map(_wrapped, chat.tools)))
            for other in (wrapped, wrapped.with_turns(*map(_with_arguments_as_text, chat.turns))):
                with contextlib.suppress(UserError):
                    return self._checked(other, where)
            raise

    def escaped(self, chat: Chat) -> Chat:
        """So that no text in it can end a turn, or begin one."""
        spelling = re.compile("|".join(map(re.escape, self.delimiters)))

        def escape(value: Any) -> Any:
            if isinstance(value, str):
                return spelling.sub(lambda found: found[0][0] + ESCAPE + found[0][1:], value)
            if isinstance(value, Mapping):
                return {escape(key): escape(item) for key, item in value.items()}
            return list(map(escape, value)) if isinstance(value, list | tuple) else value

        turns = tuple(Turn(*escape(turn)) for turn in chat.turns)
        return Chat(turns, escape(chat.tools), escape(chat.options))

    @functools.cached_property
    def delimiters(self) -> frozenset[str]:
        """BOS, EOS and the tokens that the template writes around turns."""
        reply, result = Turn("assistant", "a"), Turn("tool", "a", more={"tool_call_id": "123456789"})
        ids = [i for i in (self.tokenizer.bos_id, self.tokenizer.eos_id) if i is not None]
        text = self.ending + self.tokenizer.decode(ids, keep_special=True)
        for turns in [(QUESTION, reply, QUESTION), (Turn("system", "a"), QUESTION), (QUESTION, reply, result)]:
            with contextlib.suppress(UserError):  # it need not know every role
                text += self.render(Chat(turns))
        tokens = self.tokenizer.added_pattern.findall(text)
        return frozenset(x for x in tokens if len(x.strip()) > 1 and not _MARKUP.search(x)) | {self.ending}

    @functools.cached_property
    def escaping_tokenizer(self) -> Tokenizer:
        return _escaping(self.tokenizer, ESCAPE, self.delimiters)

    def _fitted_turn(self, turn: Turn, where: str) -> Turn:
        template = self._source
        if turn.role not in _ROLES and not re.search(f"['\"]{re.escape(turn.role)}['\"]", template):
            role = {"developer": "system", "ipython": "tool"}.get(turn.role, "")
            require(role, f"{where} has the unknown role {turn.role!r}. Use system, user, assistant or tool.")
            turn = turn._replace(role=role)
        expected = ("name", "tool_call_id") if turn.role == "tool" else ("tool_calls", THOUGHTS)
        for key in turn.more:
            if key not in expected and key not in template:
                self._warn(f"The chat template does not read the key {key!r} of turns.")
        # A template that writes a think block of its own would put a second before the content's.
        inline = re.fullmatch(r"(?s)\s*<think>\n?(.*?)\n?</think>\n*(.*)", turn.content)
        if inline and self._has_think_block and THOUGHTS in template and turn.role == "assistant":
            return turn._replace(content=inline[2], more={THOUGHTS: inline[1], **turn.more})
        return turn

    def _checked(self, chat: Chat, where: str) -> Chat:
        """Renders the chat with a mark for each text, call and tool, and looks for the marks."""
        parts: list[str] = []

        def mark(part: str) -> str:
            parts.append(part)
            return f"{MARK}{len(parts)}{MARK}"

        def marked(item: dict[str, Any], part: str) -> dict[str, Any]:
            if "function" in item:
                return item | {"function": marked(item["function"], part)}
            return item | {"name": mark(part)}

        tools = chat.tools and [marked(x, ": the chat template cannot show tools") for x in chat.tools]
        turns = []
        for number, turn in enumerate(chat.turns, 1):
            start = f", turn {number}: the chat template"
            more = {key: value for key, value in turn.more.items() if key != THOUGHTS}
            if turn.calls:
                more["tool_calls"] = [marked(x, f"{start} cannot show its tool calls") for x in turn.calls]
            content = turn.content and mark(f"{start} leaves this {turn.role} turn's text out")
            turns.append(Turn(turn.role, content, more=more))
        probe = Chat(tuple(turns), tools, chat.options)
        if (kind := hash(repr(probe))) not in self._shown:
            is_answered = bool(turns) and turns[-1].role == "assistant"
            text = self.ask(probe.with_turns(*turns[:-1]) if is_answered else probe, where)
            text += self.render(probe, False, where) if is_answered else ""
            found = set(re.findall(rf"{MARK}(\d+){MARK}", text))
            for number, part in enumerate(parts, 1):
                require(str(number) in found, f"{where}{part}. {CURE}")
            self._shown.add(kind)
        return chat


def characters_of(chat: Chat) -> str:
    """What a trained tokenizer needs for a chat, beside its turns' content."""
    more = [*(chat.tools or ()), *(turn.more for turn in chat.turns if turn.more)]
    if not more:
        return PLAIN_CHARACTERS
    thoughts = "".join(turn.more.get(THOUGHTS, "") for turn in chat.turns)
    as_json = json.dumps(more, ensure_ascii=False, default=str)
    return f"{PLAIN_CHARACTERS}Tools <think></tool_call> {as_json} {thoughts}"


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


def _wrapped(tool: dict[str, Any]) -> dict[str, Any]:
    return tool if "function" in tool else {"type": "function", "function": tool}


def _with_arguments_as_text(turn: Turn) -> Turn:
    calls = copy.deepcopy(turn.calls)
    for function in (call["function"] for call in calls):
        function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False, default=str)
    return turn._replace(more={**turn.more, "tool_calls": calls}) if calls else turn


def _template_of(tokenizer: Tokenizer, tools: list[Any] | None, today: datetime.datetime | None) -> str:
    """A tokenizer may have a template of its own for chats with tools."""
    if not tokenizer.has_chat_template:
        return plain_template(tokenizer)
    try:
        template = str(_renderer(tokenizer).get_chat_template(None, tools))
    except ValueError as error:
        raise UserError(f"The tokenizer has several chat templates, and none is its default. {CURE}") from error
    if today is None:
        return template
    return _CLOCK.sub(lambda call: json.dumps(today.strftime(call[2])), template)  # transformers takes no clock
