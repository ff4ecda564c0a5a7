"""Registers a user's families, mixers and objectives, and records which of that code a model needs.

The record is only ever compared. No code is imported because a workdir or an export names it.
"""

import dataclasses
import hashlib
import importlib.util
import inspect
import re
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from flax import nnx

from jaxlm import models
from jaxlm.errors import UserError, first_line, require
from jaxlm.models.mixers import MIXERS, MixerEntry, parameters_of
from jaxlm.models.params import Blueprint
from jaxlm.objectives import own
from jaxlm.util import schema
from jaxlm.util.console import log

Code = TypeVar("Code")
Records = dict[str, dict[str, str | None]]  # by name: "file" and "sha256", None in a notebook

_SHIPPED = frozenset({*models.FAMILIES, *MIXERS, "next_token", "dpo", "distill"})
_records: Records = {}


def register(name: str, family_or_mixer: Code) -> Code:
    """Makes a `Model` class a value of `model.family`, or any other module one of `model.mixers`.

    An objective, or its class, becomes a value of `objective.name`.
    A name of your own may be registered again, as when a notebook's cell is run twice.
    """
    is_plain = isinstance(name, str) and re.fullmatch(r"[A-Za-z][\w-]*", name)
    require(is_plain, f"register takes a name of letters, digits, _ and -, and then a class. {name!r} is no such name.")
    require(name not in _SHIPPED, f"jaxlm has its own {name!r}. Register yours under another name.")
    cls: Any = family_or_mixer
    caller = Path(sys._getframe(1).f_code.co_filename)
    if own.is_objective(cls):
        own.REGISTERED[name] = cls
        _records[name] = code_record(cls if isinstance(cls, type) else type(cls), caller)
        return family_or_mixer
    is_module = isinstance(cls, type) and issubclass(cls, nnx.Module)
    require(is_module, f"{name} must be a subclass of nnx.Module, or an objective with `counts` and `__call__`.")
    is_family = issubclass(cls, models.Model)
    (_check_family if is_family else _check_mixer)(cls)
    if name in models.FAMILIES:
        models.REPLACED[models.FAMILIES.pop(name)] = name
    MIXERS.pop(name, None)
    (models.FAMILIES if is_family else MIXERS)[name] = cls
    _records[name] = code_record(cls, caller)
    return family_or_mixer


def run_file(path: Path) -> None:
    """Imports a file named with --plugin. Like a script, it can import the modules beside it."""
    require(path.is_file() and path.suffix == ".py", f"--plugin must name a Python file, and {path} is none.")
    path = path.resolve()
    name = f"jaxlm_plugin_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module  # where dataclasses look up their annotations
    before = dict(_records)
    sys.path.insert(0, str(path.parent))
    try:
        # Compiled afresh: cached bytecode misses an edit of the same length in the same second.
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except Exception as error:  # the file is the user's own code
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path)]
        where = f"{path}, line {lines[-1]}," if lines else path
        kind = "" if isinstance(error, UserError) else f"{type(error).__name__}: "
        raise UserError(f"{where} failed: {kind}{first_line(error)}") from error
    finally:
        sys.path.remove(str(path.parent))
    if all(before.get(name) is record for name, record in _records.items()):
        log.warning(f"{path} registers nothing. It should call jaxlm.register(name, family_or_mixer).")


def records_for(blueprint: Blueprint) -> Records:
    """Of the registered code that a model is built from."""
    mixers = getattr(blueprint.config, "mixers", ())
    names = [models.family_name(blueprint.family)]
    names += [entry.name for entry in mixers if isinstance(entry, MixerEntry)]
    return {name: _records[name] for name in names if name in _records}


def record_of(name: str) -> Records:
    return {name: _records[name]}


def require_present(recorded: Mapping[str, Any], where: object) -> None:
    for name, record in recorded.items():
        if name not in models.FAMILIES and name not in MIXERS:
            cure = "Run the code that registers it first, or put that in a file for --plugin."
            if record["file"]:
                cure = f"Pass --plugin={record['file']} with that file's path, or import it first in Python."
            raise UserError(f"{where} needs the plugin that registers {name!r}. {cure}")


def check(recorded: Mapping[str, Any], where: object) -> None:
    """Refuses a model whose code is missing, and warns if that has changed."""
    require_present(recorded, where)
    warn_of_changes(recorded, _records, where)


def warn_of_changes(recorded: Mapping[str, Any], present: Records, where: object) -> None:
    for name, record in recorded.items():
        now = present.get(name, record)
        if record["sha256"] and now["sha256"] and record["sha256"] != now["sha256"]:
            log.warning(f"The plugin {now['file'] or 'code'} has changed since {where} used it for {name!r}.")


def code_record(cls: type, registering_file: Path = Path()) -> dict[str, str | None]:
    """The hash covers the files that register and define a class, whatever their line endings."""
    defining_file = Path(getattr(sys.modules.get(cls.__module__), "__file__", None) or "")
    files = [path for path in dict.fromkeys([registering_file, defining_file]) if path.is_file()]
    if not files:
        return {"file": None, "sha256": _hash_of_methods(cls)}
    contents = b"".join(dict.fromkeys(path.read_bytes().replace(b"\r\n", b"\n") for path in files))
    return {"file": files[0].name, "sha256": hashlib.sha256(contents).hexdigest()}


def _hash_of_methods(cls: type) -> str | None:
    """A notebook keeps its cells' source, which a plain prompt does not."""
    try:
        source = "".join(map(inspect.getsource, filter(inspect.isfunction, vars(cls).values())))
    except OSError:
        return None
    return hashlib.sha256(source.encode()).hexdigest()


def _check_mixer(cls: type) -> None:
    name, parameters = cls.__name__, parameters_of(cls)
    for method in ("initial_state", "__call__"):
        has_it = any(method in vars(base) for base in cls.__mro__)
        require(has_it, f"A mixer needs {method}, and {name} has none.")
    named = [x for x in parameters[1:] if x.kind is not x.VAR_KEYWORD]
    needed = [x.name for x in named if x.default is inspect.Parameter.empty]
    require(
        "rngs" in [x.name for x in parameters[1:]] and set(needed) <= {"rngs"},
        f"A mixer is made as {name}(width, rngs=rngs), so any other argument needs a default.",
    )


def _check_family(cls: Any) -> None:
    from jaxlm.config import keys

    config = getattr(cls, "Config", None)
    require(
        isinstance(config, type) and issubclass(config, models.ModelConfig),
        f"{cls.__name__}.Config must be jaxlm.models.ModelConfig or a subclass of it.",
    )
    assert config is not None
    require(
        "__dataclass_fields__" in vars(config) or not inspect.get_annotations(config),
        f"{config.__name__} has fields, so put @dataclasses.dataclass(frozen=True) above it.",
    )
    for name, option in schema.options_of(config).items():
        field = f"{config.__name__}.{name}"
        require(f"model.{name}" not in keys(None), f"{field} has the name of one of jaxlm's own keys.")
        require(option.default is not dataclasses.MISSING, f"{field} needs a default.")
        require(
            schema.is_supported(option.kind),
            f"{field} must be an int, float, bool, str, Literal or tuple[X, ...], or a union of those and None.",
        )
