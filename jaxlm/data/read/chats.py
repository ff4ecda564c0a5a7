"""Chats in the shapes that people store them, as the turns and tools that a template takes."""

import ast
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxlm.errors import UserError, require

ROLES = {  # other names for system, user, assistant and tool
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
}
THOUGHTS = "reasoning_content"  # transformers gives it to templates under its other names too
WEIGHTS = ("weight", "loss_weight", "loss", "loss_mask", "train", "training")
_THOUGHT_KEYS = (THOUGHTS, "thinking", "reasoning")
_CALL_KEYS = ("tool_calls", "function_call")
_PART_TYPES = ("text", "input_text", "output_text", *_THOUGHT_KEYS)
_CALL_ROLES = ("function_call", "tool_call")  # whose content is the call, as JSON
_SPELLINGS = (("role", "content"), ("from", "value"))
_SHAPE = 'a chat should be a list of turns such as {"role": "user", "content": "Hello"}'
_ROLE_IN_TEXT = re.compile(r"""(?i)["'](role|from)["']\s*:\s*["'](user|human|assistant|gpt)["']""")
_CONTENT_IN_TEXT = re.compile(r"""["'](content|value|tool_calls)["']\s*:""")
_THINK_BLOCK = re.compile(r"(?s)(\s*<think>.*?</think>\s*)?(.*)")


class Turn(NamedTuple):
    role: str
    content: str
    weight: int = 1  # 0 keeps a reply out of the loss
    more: Mapping[str, Any] = {}  # its other keys, such as tool_calls

    @property
    def calls(self) -> list[dict[str, Any]]:
        return self.more.get("tool_calls", [])

    @property
    def is_empty(self) -> bool:
        return not (self.content.strip() or self.calls or THOUGHTS in self.more)

    @property
    def is_target(self) -> bool:
        return self.role == "assistant" and bool(self.weight) and not self.is_empty


class Chat(NamedTuple):
    turns: tuple[Turn, ...]
    tools: list[dict[str, Any]] | None = None
    options: Mapping[str, Any] = {}  # the template's own, such as enable_thinking

    def with_turns(self, *turns: Turn) -> "Chat":
        return self._replace(turns=turns)


def is_chat(value: Any) -> bool:
    """Whether a cell looks like a list of turns or, as in a CSV file, holds one as text."""
    if isinstance(value, str):
        is_list = re.match(r"\s*\[\s*\{", value) and value.rstrip().endswith("]")
        return bool(is_list and _ROLE_IN_TEXT.search(value) and _CONTENT_IN_TEXT.search(value))
    first = value[0] if isinstance(value, list | tuple) and value else None
    spellings = (*_SPELLINGS, ("role", "tool_calls"))
    return isinstance(first, Mapping) and any(first.keys() >= set(keys) for keys in spellings)


def holds_turns(value: Any) -> bool:
    """A list of them, or a single one."""
    return is_chat(value) or is_chat(f"[{value}]" if isinstance(value, str) else [value])


def read_chat(turns: Any, where: str, *, tools: Any = None, template_options: Any = None) -> Chat:
    """Each part may be an object or, as in a table's cell, its JSON."""
    turns = parsed(turns, f"{where}: {_SHAPE}") or ()
    is_list = isinstance(turns, list | tuple) and all(isinstance(x, Mapping) for x in turns)
    require(is_list, f"{where}: {_SHAPE}.")
    if len({frozenset(turn) for turn in turns}) == 1:
        # So it is in Arrow, which also gives each call the arguments of all others, as nulls.
        turns = [{**x, **_without_nulls({key: x.get(key) for key in _CALL_KEYS})} for x in turns]
    read = tuple(_turn(turn, f"{where}, turn {number}") for number, turn in enumerate(turns, 1))

    shape = f'{where}: the template\'s options should be an object such as {{"enable_thinking": false}}'
    options = parsed(template_options, shape) or {}
    require(isinstance(options, Mapping), f"{shape}.")
    chat = Chat(read, _tools(tools, where), _without_nulls(options))
    checked_text(json.dumps(chat, ensure_ascii=False, default=str), where)
    return chat


def answered(prompt: tuple[Turn, ...], answer: Any, where: str) -> tuple[Turn, ...]:
    """A prompt with no loss, and its answer: a text, a turn, or turns that may repeat it."""
    if isinstance(answer, str) and not holds_turns(answer):
        answer = {"role": "assistant", "content": answer}
    answer = parsed(answer, f"{where}: {_SHAPE}")
    reply = read_chat([answer] if isinstance(answer, Mapping) else answer, where).turns
    if reply[: len(prompt)] == prompt:
        reply = reply[len(prompt) :]
    elif len(prompt) == 1 and prompt[0] in reply:  # after a system turn, say
        prompt = ()
    return (*(turn._replace(weight=0) for turn in prompt), *reply)


def read_history(value: Any, where: str) -> tuple[Turn, ...]:
    """Earlier turns, from a list of them or, as in Alpaca's rows, of [question, reply]."""
    shape = f"{where}: 'history' should be a list of turns, or of [question, reply]"
    history = parsed(value, shape)
    if not is_chat(history):
        is_paired = isinstance(history, list) and all(isinstance(x, list | tuple) and len(x) == 2 for x in history)
        require(is_paired, f"{shape}.")
        history = [{"role": role, "content": x} for pair in history for role, x in zip(("user", "gpt"), pair)]
    return read_chat(history, where).turns


def exchange(prompt: str, reply: str) -> tuple[Turn, ...]:
    """A pair as a chat, without the white space that joined it. A reply's indentation stays."""
    if not reply.startswith("  "):
        reply = reply.removeprefix(" ")
    return Turn("user", prompt.rstrip()), Turn("assistant", reply)


def weight_of(value: Any, what: str) -> int:
    weight = parsed(value.lower(), f"{what} should be 0 or 1") if isinstance(value, str) else value
    require(weight in (0, 1), f"{what} should be 0 or 1, not {value!r}. If it is no loss weight, rename it.")
    return int(weight)


def parsed(value: Any, expected: str) -> Any:
    """What a text spells in JSON or, as pandas saves a list, in Python. Other values stay."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value, strict=False) if value.strip() else None
    except (ValueError, RecursionError):
        try:
            return ast.literal_eval(value.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise UserError(f"{expected}, and this is not valid JSON: {value[:60]!r}") from None


def checked_text(value: str, where: str) -> str:
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{where}: {value[error.start]!a} is half of a character.") from error
    return value


def _turn(given: Mapping[str, Any], where: str) -> Turn:
    more = {key: value for key, value in given.items() if value not in (None, "", [], {})}
    role_key, content_key = next((keys for keys in _SPELLINGS if keys[0] in more), _SPELLINGS[0])
    keys = ", ".join(map(repr, given))
    require(role_key in more, f"{where} has no role. Its keys are {keys}.")
    role = str(more.pop(role_key)).strip().lower()
    role = ROLES.get(role, role)
    content = more.pop(content_key, "")
    weights = [weight_of(more.pop(key), f"{where}: {key}") for key in WEIGHTS if key in more]
    if "masked" in more:  # as torchtune has it
        weights.append(1 - weight_of(more.pop("masked"), f"{where}: masked"))

    calls = [more.pop(key) for key in _CALL_KEYS if key in more]
    thoughts = [more.pop(key) for key in _THOUGHT_KEYS if key in more]
    has_content = content_key in given or calls or thoughts
    require(has_content, f"{where} has no {content_key!r}. Its keys are {keys}.")
    if role in _CALL_ROLES:
        role, calls, content = "assistant", [content], ""
        if isinstance(calls[0], str):  # thoughts may come first
            content, calls[0] = _THINK_BLOCK.findall(calls[0])[0]
    result = given.get(content_key) if role == "tool" else None
    if not (isinstance(result, str | None) or _are_parts(result)):  # it is data
        content = json.dumps(result, ensure_ascii=False, default=str)
    if _are_parts(content):
        thoughts += [_part(x, where) for x in content if x.get("type") in _THOUGHT_KEYS]
        content = "".join(_part(x, where) for x in content if x.get("type") not in _THOUGHT_KEYS)
    for text in (content, *thoughts):
        require(isinstance(text, str), f"{where}: its content should be text, not {str(text)[:60]}.")
    if thought := "".join(dict.fromkeys(thoughts)):
        more[THOUGHTS] = thought
    if found := [_call(call, where) for x in calls for call in _listed(x, f"{where}: a call")]:
        require(role == "assistant", f"{where} calls a tool, but its role is {role!r}, not 'assistant'.")
        more["tool_calls"] = found
    return Turn(role, content, int(all(weights)), more)


def _are_parts(content: Any) -> bool:
    if not (isinstance(content, list) and content and all(isinstance(x, Mapping) for x in content)):
        return False
    return all(part.get("type") in _PART_TYPES or list(part) == ["text"] for part in content)


def _part(part: Mapping[str, Any], where: str) -> str:
    problem = f"{where}: a part of its content has a weight. Only a whole turn can."
    require(all(part.get(key) in (None, 1) for key in WEIGHTS), problem)
    texts = (part.get(key) for key in ("text", "value", "content", *_THOUGHT_KEYS))
    text = next((x for x in texts if x is not None), None)
    require(isinstance(text, str), f"{where}: its content should be text, not {str(part)[:60]}.")
    return str(text)


def _call(given: dict[str, Any], where: str) -> dict[str, Any]:
    """In OpenAI's shape, but with its arguments as an object, as transformers' templates expect."""
    function = dict(given.get("function") or given)
    call = given if "function" in given else {key: function.pop(key) for key in ("id", "type") if key in given}
    require(isinstance(function.get("name"), str), f"{where}: a call has no name: {str(given)[:60]}")
    arguments = function.pop("arguments" if "arguments" in function else "parameters", None)
    arguments = parsed(arguments, f"{where}: a call's arguments should be an object")
    function["arguments"] = {} if arguments is None else arguments
    return call | {"type": "function", "function": function}


def _tools(value: Any, where: str) -> list[dict[str, Any]] | None:
    if isinstance(value, list | tuple) and any(map(callable, value)):
        from transformers.utils import get_json_schema

        value = [get_json_schema(tool) if callable(tool) else tool for tool in value]
    # A schema's default may really be null. A null anywhere else shows that Arrow filled it in.
    if isinstance(value, list) and _without_nulls(value, keep="default") != value:
        value = _without_nulls(value)
    return _listed(value, f"{where}: a tool") or None


def _listed(value: Any, what: str) -> list[dict[str, Any]]:
    """Objects, from one or a list of them."""
    shape = f'{what} should be an object such as {{"name": "get_time", ...}}'
    value = parsed(value, shape) or []
    items = [parsed(x, shape) for x in (value if isinstance(value, list | tuple) else [value])]
    for item in items:
        is_object = isinstance(item, Mapping) and isinstance(item.get("function", item), Mapping)
        require(is_object, f"{shape}, not {str(item)[:60]}.")
    return [dict(item) for item in items]


def _without_nulls(value: Any, keep: str = "") -> Any:
    if isinstance(value, Mapping):
        return {key: _without_nulls(x, keep) for key, x in value.items() if x is not None or key == keep}
    return [_without_nulls(x, keep) for x in value] if isinstance(value, list | tuple) else value
