"""Chats in the shapes that people store them, as lists of turns."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxlm.errors import UserError, require
from jaxlm.util import notices

ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model"), "assistant"),
}
_SPELLINGS = (("role", "content"), ("from", "value"))
_WEIGHTS = ("weight", "loss", "train")  # as other trainers spell it
_CALLS = ("tool_calls", "function_call")


class Turn(NamedTuple):
    role: str
    content: str
    weight: int = 1  # 0 keeps a reply out of the loss

    @property
    def is_target(self) -> bool:
        return self.role == "assistant" and bool(self.weight and self.content.strip())


Chat = tuple[Turn, ...]


def is_chat(value: Any) -> bool:
    """Whether a cell looks like a list of turns."""
    first = value[0] if isinstance(value, list | tuple) and value else None
    return isinstance(first, Mapping) and any(role in first and content in first for role, content in _SPELLINGS)


def read_chat(value: Any, where: str) -> Chat:
    """From a list of turns or, as in a table's cell, its JSON."""
    shape = 'a chat should be a list of turns such as {"role": "user", "content": "Hello"}'
    if isinstance(value, str):
        try:
            value = json.loads(value, strict=False) if value.strip() else None
        except (ValueError, RecursionError) as error:
            raise UserError(f"{where}: {shape}, and this is not valid JSON.") from error
    require(value is None or isinstance(value, list | tuple), f"{where}: {shape}.")
    for number, turn in enumerate(value or (), 1):
        require(isinstance(turn, Mapping), f"{where}, turn {number}: {shape}.")
    return tuple(_turn(turn, f"{where}, turn {number}") for number, turn in enumerate(value or (), 1))


def exchange(prompt: str, reply: str) -> Chat:
    """A pair as a chat, without the white space that joined it. A reply's indentation stays."""
    if not reply.startswith("  "):
        reply = reply.removeprefix(" ")
    return Turn("user", prompt.rstrip()), Turn("assistant", reply)


def with_system(chat: Chat, system: str, where: str) -> Chat:
    """For a row that has its system turn in a column of its own."""
    if not system.strip() or chat[:1] == (Turn("system", system),):
        return chat
    require(not chat or chat[0].role != "system", f"{where} has both a system column and another system turn.")
    return Turn("system", system), *chat


def checked_text(value: str, where: str) -> str:
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{where}: {value[error.start]!a} is half of a character.") from error
    return value


def _turn(given: Mapping[str, Any], where: str) -> Turn:
    values = {key: x for key, x in given.items() if x is not None}  # Arrow fills in absent keys
    role_key, content_key = next((keys for keys in _SPELLINGS if keys[0] in values), _SPELLINGS[0])
    role = values.pop(role_key, None)
    keys = ", ".join(map(repr, given))
    require(role is not None, f"{where} has no role. Its keys are {keys}.")
    known = ROLES.get(str(role).strip().lower())
    require(known, f"{where} has the unknown role {role!r}. Use system, user, assistant or tool.")
    for key in _CALLS:
        require(not values.get(key), f"{where} has {key}, which is not supported. Write the call in its content.")
    require(content_key in given, f"{where} has no {content_key!r}. Its keys are {keys}.")
    content = _content(values.pop(content_key, ""), where)
    weights = {key: values.pop(key) for key in _WEIGHTS if key in values}
    for key, weight in weights.items():
        require(weight in (0, 1), f"{where}: {key} should be 0 or 1, not {weight!r}.")
    for key in (key for key, value in values.items() if value not in ("", [], {})):
        notices.warn(f"The key {key!r} of chats' turns is not used.")
    return Turn(str(known), checked_text(content, where), int(all(weights.values())))


def _content(value: Any, where: str) -> str:
    """Text, or a list of parts that are all text."""
    if isinstance(value, list) and all(isinstance(x, Mapping) and isinstance(x.get("text"), str) for x in value):
        return "".join(part["text"] for part in value)
    require(isinstance(value, str), f"{where}: its content should be text, not {str(value)[:60]}.")
    return value
