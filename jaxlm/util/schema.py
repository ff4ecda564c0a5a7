"""Options are frozen dataclasses whose fields read `name: Annotated[type, "help"] = default`.

A user's may leave out `Annotated` and the help.

This module lists such fields, and turns typed text, JSON or Python values into them.
"""

import ast
import dataclasses
import json
import math
import numbers
import operator
import os
import types
import typing
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, TypeVar

from jaxlm.errors import UserError, suggest
from jaxlm.util.markers import Range, notes_of

T = TypeVar("T")
_WORDS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text", types.NoneType: "None"}


class Option(NamedTuple):
    kind: Any
    default: Any
    help: str


def options_of(cls: Any) -> dict[str, Option]:
    hints = typing.get_type_hints(cls, include_extras=True)
    options = {}
    for field in dataclasses.fields(cls):
        hint = hints[field.name]
        kind, help, *_ = typing.get_args(hint) if typing.get_origin(hint) is typing.Annotated else (hint, "")
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        options[field.name] = Option(kind, default, help)
    return options


def is_supported(kind: Any) -> bool:
    """Whether a model's option can have that type: it must be hashable, and pass through flags and JSON."""
    origin, args = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return all(map(is_supported, args))
    if origin is tuple:
        return len(set(args) - {...}) == 1 and is_supported(args[0])
    return origin is Literal or kind in _NAMES


def build(cls: type[T], values: Mapping[str, Any], prefix: str = "") -> T:
    """An instance of an options class. Messages put `prefix` before each name."""
    options = options_of(cls)
    for name in values:
        if name not in options:
            raise UserError(f"Unknown option {prefix}{name}. {suggest(prefix + name, (prefix + x for x in options))}")
    checked = {name: convert(value, options[name].kind, prefix + name) for name, value in values.items()}
    for name, value in checked.items():
        _check_range(value, next((x for x in notes_of(cls)[name] if isinstance(x, Range)), Range()), prefix + name)
    try:
        return cls(**checked)
    except ValueError as error:  # models/ cannot import UserError
        raise UserError(str(error)) from None


def _check_range(value: Any, allowed: Range, name: str) -> None:
    if not isinstance(value, int | float):
        return
    tests = zip(dataclasses.astuple(allowed), (operator.ge, operator.gt, operator.le, operator.lt), strict=True)
    if not all(test(value, bound) for bound, test in tests if bound is not None):
        raise UserError(f"{name} must be {allowed}, not {value!r}.")


def convert(value: Any, kind: Any, name: str) -> Any:
    """`value` as the type `kind`. Text is parsed unless text is wanted."""
    try:
        return _convert(value, kind, name)
    except _Mismatch:
        raise UserError(f"{name} must be {describe(kind)}, not {value!r}.") from None


def describe(kind: Any) -> str:
    origin, args = typing.get_origin(kind), typing.get_args(kind)
    if origin is Literal:
        return " or ".join(map(repr, args))
    if origin in (typing.Union, types.UnionType):
        return " or ".join(map(describe, args))
    if origin is tuple:
        return f"a list, each item {describe(args[0])}"
    return _NAMES.get(kind, "a dict")


class _Mismatch(Exception):
    """A value is not of the type tried."""


def _convert(value: Any, kind: Any, name: str) -> Any:
    origin, args = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        for alternative in sorted(args, key=lambda x: x is not types.NoneType):
            try:
                return _convert(value, alternative, name)
            except _Mismatch:
                continue
    elif origin is Literal:
        for choice in args:
            if value in (choice, str(choice)):
                return choice
    elif origin is tuple:
        return tuple(_convert(item, args[0], name) for item in _items(value, args[0]))
    elif isinstance(kind, type) and dataclasses.is_dataclass(kind):
        if isinstance(value, kind):
            return value
        if hasattr(value, "items"):
            return build(kind, dict(value.items()), f"{name}.")
    elif kind is types.NoneType:
        if value is None or (isinstance(value, str) and value.lower() in ("none", "null")):
            return None
    elif kind is str:
        if isinstance(value, str | os.PathLike):
            return os.fspath(value)
    elif kind is bool:
        if str(value).lower() in _WORDS:
            return _WORDS[str(value).lower()]
    elif isinstance(value, str | numbers.Real) and not isinstance(value, bool):
        return _number(value, kind)
    raise _Mismatch


def _number(value: Any, kind: type) -> int | float:
    if kind is int and str(value).isdecimal():
        return int(value)  # exactly, however large
    try:
        number = float(value)
    except ValueError:
        raise _Mismatch from None
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        raise _Mismatch
    return kind(number)


def _items(value: Any, item_kind: Any) -> list[Any]:
    """A list's items, from a list, one item, JSON, a Python literal or `a,b,c`."""
    if not isinstance(value, str):
        return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]
    if value.startswith(("[", "(", "{")):
        for parse in (json.loads, ast.literal_eval):
            try:
                return _items(parse(value), item_kind)
            except (ValueError, SyntaxError):
                continue  # "[CLS],[SEP]" is neither
    return value.split(",") if value else []
