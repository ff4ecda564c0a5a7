"""The config as users hold it, a ConfigDict: its defaults, files, overrides and freezing."""

import collections
import contextlib
import dataclasses
import importlib
import inspect
import runpy
import sys
import types
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

from ml_collections import ConfigDict

from jaxlm.errors import UserError, require, suggest
from jaxlm.training.options import ModelChoice, RunConfig
from jaxlm.util import markers, schema
from jaxlm.util.console import log

# The options classes by section, but for `model`, whose keys depend on the family.
SECTIONS: dict[str, Any] = {
    name: cls
    for name, cls in typing.get_type_hints(RunConfig).items()
    if name not in ("seed", "model", "model_options")
}
_SEED_HELP = "Decides the initial weights, the order of the data, dropout and, by default, the split."
SEED = schema.Option(int, 0, _SEED_HELP, markers.SEED)
_PARTS = ("subset", "split", "validation_subset", "validation_split")
_FROM_TOKENIZER = ("vocab_size", "start_id", "pad_id")  # model options that are not keys


class _DataSection(ConfigDict):
    """Giving data replaces the recipe's own, whether that is one source or a mixture."""

    def __setitem__(self, key: str, value: Any) -> None:
        if value and key == "train" and "mixture" in self:
            super().__setitem__("mixture", ())
        elif value and key == "mixture" and "train" in self:
            super().__setitem__("train", "")
        super().__setitem__(key, value)


def default_config(family: str = "transformer") -> ConfigDict:
    """Every key at its default, for a config file to change. A misspelt key is an error."""
    config = ConfigDict({"seed": SEED.default}, type_safe=False)
    for section, options in _sections(family).items():
        values = {name: option.default for name, option in options.items()}
        kind = _DataSection if section == "data" else ConfigDict
        config[section] = kind(values, type_safe=False)
    config.model.family = family
    return config.lock()


def keys(family: str | None) -> dict[str, schema.Option]:
    """Every key by its dotted name. Without a family, JAX is not imported."""
    known = {"seed": SEED}
    for section, options in _sections(family).items():
        known |= {f"{section}.{name}": option for name, option in options.items()}
    return known


def load_config(spec: str, variant: str | None = None) -> ConfigDict:
    """Runs a config file: `path.py` or a shipped config's name.

    A `:variant` after it wins over `variant`. With neither, it is the file's default, or "quick".
    """
    return ConfigFile(spec).config(variant)


class ConfigFile:
    """A config file that has been run. It can import the modules beside it, as a script can."""

    _neighbours: ClassVar[set[str]] = set()  # modules that the last one imported so

    def __init__(self, spec: str) -> None:
        self._path, self._asked = config_path(spec), split_spec(spec)[1]
        while self._neighbours:  # this file may have others of the same names
            sys.modules.pop(self._neighbours.pop(), None)
        with self._running():
            names = runpy.run_path(str(self._path))
        self._get_config = names.get("get_config", "")
        if not callable(self._get_config):
            raise UserError(f"{self._path} should define get_config(), as the shipped configs do.")
        self._parameter = next(iter(inspect.signature(self._get_config).parameters.values()), None)

    @property
    def own_variant(self) -> str | None:
        """Its default variant: "" if that has no name, None if it is left to the device."""
        if self._parameter is None:
            return ""
        default = self._parameter.default
        if default is inspect.Parameter.empty or default == "quick":
            return None
        return default if isinstance(default, str) else ""

    def config(self, variant: str | None = None) -> ConfigDict:
        if self._asked and self._parameter is None:
            log.warning(f"get_config() in {self._path} takes no variant, so :{self._asked} changes nothing.")
        variant = self._asked or variant or ("quick" if self.own_variant is None else "")
        with self._running():
            if self._parameter is None or not variant:
                config = self._get_config()
            elif self._parameter.kind is inspect.Parameter.KEYWORD_ONLY:
                config = self._get_config(**{self._parameter.name: variant})
            else:
                config = self._get_config(variant)
        require(hasattr(config, "items"), f"get_config() in {self._path} should return a ConfigDict.")
        return config

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        folder = self._path.resolve().parent
        was_importable = any(Path(entry).resolve() == folder for entry in sys.path)
        before = set(sys.modules)
        sys.path.insert(0, str(folder))
        importlib.invalidate_caches()
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # the file is the user's own code
            reason = " ".join(str(error).split())
            raise UserError(f"{self._path} failed: {type(error).__name__}: {reason}") from error
        finally:
            if not was_importable:
                imported = set(sys.modules) - before
                self._neighbours.update(name for name in imported if _is_from(folder, name))
            sys.path.remove(str(folder))


def _is_from(folder: Path, module: str) -> bool:
    """Whether an imported module was found in that very folder, or in a package there."""
    top = module.partition(".")[0]
    spec = getattr(sys.modules.get(top), "__spec__", None)
    if spec is None or top == __package__:
        return False
    places = spec.submodule_search_locations or [spec.origin or ""]
    return any(Path(place).parent == folder for place in places)


def check_variant(variant: str, *known: str) -> None:
    """For config files."""
    require(variant in known, f"This config has no variant :{variant}. {suggest(variant, known)}")


def split_spec(spec: str) -> tuple[str, str]:
    """(file or name, variant or "")."""
    name, colon, variant = spec.rpartition(":")
    return (name, variant) if colon and not {"/", "\\"} & set(variant) else (spec, "")


def config_path(spec: str) -> Path:
    name = split_spec(spec)[0]
    if (path := Path(name).expanduser()).is_file():
        return path
    folder = Path(__file__).parent / "configs"
    if not folder.is_dir():  # a checkout has them beside the package, not in it
        folder = Path(__file__).parent.parent / "configs"
    shipped = {x.stem: x for x in sorted(folder.glob("*.py"))}
    is_shipped = path.stem in shipped and path.parent in (Path(), Path("configs"))
    require(is_shipped, f"There is no config file {name}. {suggest(path.stem, shipped)}")
    return shipped[path.stem]


def freeze(config: Any, overrides: Mapping[str, Any] | None = None) -> RunConfig:
    """Checks a ConfigDict or a dict of sections, with overrides by dotted name."""
    values = _overridden(schema.by_dotted_key(config), overrides or {})
    known = keys(str(values.get("model.family", ModelChoice.family)))
    given: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    for key, value in values.items():
        if key not in known:
            raise UserError(f"Unknown config key {key}. {_suggest_key(key, known)}")
        section, _, name = key.partition(".")
        given[section][name] = value
    choice, options = _model_section(given["model"], known)
    return RunConfig(
        seed=schema.convert(values.get("seed", SEED.default), int, "seed", SEED.range),
        model=choice,
        model_options=options,
        **{name: schema.build(cls, given[name], f"{name}.") for name, cls in SECTIONS.items()},
    )


def _overridden(recipe: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Some overrides also remove keys of the recipe, which would hide or contradict them."""
    dropped = []
    if overrides.get("data.train") or overrides.get("data.mixture"):
        dropped += [f"data.{name}" for name in ("train", "validation", "mixture", *_PARTS)]
    if "train.epochs" in overrides:
        dropped.append("train.steps")
    if "model.family" in overrides:
        known = keys(str(overrides["model.family"]))
        dropped += [key for key in recipe if key.startswith("model.") and key not in known]
    return {key: value for key, value in recipe.items() if key not in dropped} | dict(overrides)


def _model_section(given: dict[str, Any], known: dict[str, Any]) -> tuple[ModelChoice, dict]:
    """The keys that belong to no family, and the family's own."""
    shared = {name: given[name] for name in schema.options_of(ModelChoice) if name in given}
    choice = schema.build(ModelChoice, shared, "model.")
    options = {}
    for name in (name for name in given if name not in shared):
        option = known[f"model.{name}"]
        value = _model_option(given[name], option.kind, f"model.{name}")
        # None leaves an option to the checkpoint or the default, unless it is a value of its own.
        is_chosen = types.NoneType in typing.get_args(option.kind) and option.default is not None
        if value is not None or (is_chosen and not choice.pretrained):
            options[name] = value
    if not choice.pretrained:
        schema.build(_family(choice.family).Config, options, "model.")
    return dataclasses.replace(choice, pretrained=choice.pretrained or None), options


def _model_option(value: Any, kind: Any, name: str) -> Any:
    """The word "none" is text to an option that takes it as such."""
    try:
        return schema.convert(value, kind, name)
    except UserError:
        return schema.convert(value, kind | None, name)


def _family(name: str) -> Any:
    from jaxlm.models import FAMILIES
    from jaxlm.models.mixers import MIXERS

    if name not in FAMILIES:
        if name in MIXERS:
            raise UserError(f"{name} is a mixer. Use model.family=hybrid with model.mixers={name}.")
        own = "For one of your own, give the file that registers it with --plugin."
        raise UserError(f"Unknown model.family {name!r}. {suggest(name, FAMILIES)} {own}")
    return FAMILIES[name]


def _sections(family: str | None) -> dict[str, dict[str, schema.Option]]:
    own = schema.options_of(_family(family).Config) if family is not None else {}
    model = schema.options_of(ModelChoice)
    model |= {name: option for name, option in own.items() if name not in _FROM_TOKENIZER}
    return {"model": model} | {name: schema.options_of(cls) for name, cls in SECTIONS.items()}


def _suggest_key(key: str, known: Mapping[str, Any]) -> str:
    elsewhere = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
    return f"Did you mean {elsewhere[0]}?" if elsewhere else suggest(key, known)
