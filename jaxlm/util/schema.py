"""Options are frozen dataclasses whose fields read `name: Annotated[type, "help", ...] = default`.

A user's may leave out `Annotated` and the help. This module lists such fields, and has pydantic
check and convert the values that come from flags, JSON or Python.
"""

import ast
import contextlib
import dataclasses
import json
import os
import types
import typing
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, TypeVar

from jaxlm.errors import UserError, require, suggest
from jaxlm.util.markers import Range, notes_of

T = TypeVar("T")
_ANY_NUMBER = Range()
_UNIONS = (typing.Union, types.UnionType)
_TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_NAMES = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    types.NoneType: "None",
}


class Option(NamedTuple):
    kind: Any
    default: Any
    help: str
    range: Range = _ANY_NUMBER


def options_of(cls: Any) -> dict[str, Option]:
    kinds = typing.get_type_hints(cls)
    options = {}
    for field in dataclasses.fields(cls):
        factory = field.default_factory
        default = field.default if factory is dataclasses.MISSING else factory()
        notes = notes_of(cls)[field.name]
        help = next((note for note in notes if isinstance(note, str)), "")
        allowed = next((note for note in notes if isinstance(note, Range)), _ANY_NUMBER)
        options[field.name] = Option(kinds[field.name], default, help, allowed)
    return options


def by_dotted_key(config: Any) -> dict[str, Any]:
    """From a ConfigDict or a dict of sections to names such as `train.steps`."""
    flat: dict[str, Any] = {}
    for name, value in config.items():
        if hasattr(value, "items"):
            flat |= {f"{name}.{key}": item for key, item in value.items()}
        else:
            flat[name] = value
    return flat


def is_supported(kind: Any) -> bool:
    """Whether a model's option can have that type: it must be hashable, and survive JSON."""
    origin, args = typing.get_origin(kind), typing.get_args(kind)
    if origin in _UNIONS:
        return all(map(is_supported, args))
    if origin is tuple:
        return len(set(args) - {...}) == 1 and is_supported(args[0])
    return origin is Literal or kind in _NAMES


def describe(kind: Any) -> str:
    origin, args = typing.get_origin(kind), typing.get_args(kind)
    if origin is Literal:
        return " or ".join(map(repr, args))
    if origin in _UNIONS:
        return " or ".join(map(describe, args))
    if origin is tuple:
        return f"a list, each item {describe(args[0])}"
    return _NAMES.get(kind, "a dict")


def build(cls: type[T], values: Mapping[str, Any], prefix: str = "") -> T:
    """An instance of an options class. Messages put `prefix` before each name."""
    options = {prefix + name: option for name, option in options_of(cls).items()}
    checked = {}
    for name, value in values.items():
        key = prefix + name
        if key not in options:
            raise UserError(f"Unknown option {key}. {suggest(key, options)}")
        checked[name] = convert(value, options[key].kind, key, options[key].range)
    try:
        return cls(**checked)
    except ValueError as error:  # a model's config raises no error of ours
        raise UserError(str(error)) from None


def convert(value: Any, kind: Any, name: str, allowed: Range = _ANY_NUMBER) -> Any:
    """`value` as the type `kind`. Text is parsed unless text is wanted."""
    # pydantic's engine alone starts in a seventh of the time that its `TypeAdapter` takes.
    from pydantic_core import SchemaValidator, ValidationError

    try:
        return SchemaValidator(_schema(kind, name, allowed)).validate_python(value)
    except ValidationError as error:
        faults = error.errors()
    for fault in faults:
        cause = fault.get("ctx", {}).get("error")
        if isinstance(cause, UserError):  # from an options class inside this one
            raise cause
        is_out_of_range = fault["type"].startswith(("greater_than", "less_than"))
        require(not is_out_of_range, f"{name} must be {allowed}, not {value}.")
    raise UserError(f"{name} must be {describe(kind)}, not {value!r}.")


def _schema(kind: Any, name: str, allowed: Range) -> Any:
    """pydantic's schema for a type, each behind a function that reads the text of a flag."""
    from pydantic_core import core_schema as core

    parsed = core.no_info_before_validator_function
    origin, args = typing.get_origin(kind), typing.get_args(kind)
    if origin in _UNIONS:
        none_first = sorted(args, key=lambda x: x is not types.NoneType)  # "none" is text too
        choices = [_schema(choice, name, allowed) for choice in none_first]
        return core.union_schema(choices, mode="left_to_right")
    if origin is Literal:
        by_text = {str(choice): choice for choice in args}
        return parsed(lambda x: by_text.get(str(x), x), core.literal_schema(list(args)))
    if origin is tuple:
        item = _schema(args[0], name, allowed)
        return parsed(_items, core.tuple_schema([item], variadic_item_index=0))
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return parsed(lambda x: _nested(x, kind, name), core.is_instance_schema(kind))
    if kind is types.NoneType:
        return parsed(lambda x: None if str(x).lower() in ("none", "null") else x, core.none_schema())
    if kind is bool:
        return parsed(lambda x: _TRUTHS.get(str(x).lower()), core.bool_schema())
    if kind is str:  # not `str_schema`, which would turn a subclass into plain text
        return parsed(_path_as_text, core.is_instance_schema(str))
    bounds: Any = dict(zip(("ge", "gt", "le", "lt"), dataclasses.astuple(allowed)))
    if kind is int:
        return parsed(_number, core.int_schema(**bounds))
    return parsed(_number, core.float_schema(allow_inf_nan=False, **bounds))


def _nested(value: Any, cls: type, name: str) -> Any:
    return build(cls, dict(value.items()), f"{name}.") if hasattr(value, "items") else value


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _number(value: Any) -> Any:
    """pydantic would take True for 1, and would refuse "1e6" as a whole number."""
    if str(value) in ("True", "False"):  # NumPy's too
        raise ValueError("not a number")
    return float(value) if isinstance(value, str) and not value.isdecimal() else value


def _items(value: Any) -> list[Any]:
    """A list's items, from a list, one item, JSON, a Python literal or `a,b,c`."""
    if isinstance(value, list | tuple):
        return list(value)
    if not isinstance(value, str):
        return [] if value is None else [value]
    if value.startswith(("[", "(", "{")):
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError):  # "[CLS],[SEP]" is neither
                return _items(parse(value))
    return value.split(",") if value else []
