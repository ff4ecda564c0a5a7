"""The config as users hold it, a ConfigDict: its defaults, its files, its overrides, and its freezing for a run."""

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

from jaxlm.data.options import DataConfig, TokenizerConfig
from jaxlm.errors import UserError, require, suggest
from jaxlm.training.options import ModelChoice, OptimConfig, ParallelConfig, RunConfig, TrackingConfig, TrainConfig
from jaxlm.util import schema
from jaxlm.util.console import log

SECTIONS: dict[str, Any] = {
    "tokenizer": TokenizerConfig,
    "data": DataConfig,
    "optim": OptimConfig,
    "train": TrainConfig,
    "parallel": ParallelConfig,
    "tracking": TrackingConfig,
}
SEED = schema.Option(int, 0, "Decides the initial weights, the order of the data, dropout and, by default, the split.")
_RECIPE_SOURCES = tuple(
    f"data.{key}"
    for key in ("train", "validation", "mixture", "subset", "split", "validation_subset", "validation_split")
)
_FROM_TOKENIZER = ("vocab_size", "start_id", "pad_id")  # model options that are no keys of the config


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
        config[section] = (_DataSection if section == "data" else ConfigDict)(values, type_safe=False)
    config.model.family = family
    return config.lock()


def keys(family: str | None) -> dict[str, schema.Option]:
    """Every key by its dotted name. Without a family, its keys are left out, and JAX is not imported."""
    sections = _sections(family).items()
    return {"seed": SEED} | {
        f"{section}.{name}": option for section, options in sections for name, option in options.items()
    }


def load_config(spec: str, variant: str | None = None) -> ConfigDict:
    """Runs a config file: `path.py` or a shipped config's name, with `:variant` in place of the given one.

    With neither, the variant is the file's own default, or else "quick".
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
        require(callable(self._get_config), f"{self._path} should define get_config(), as the shipped configs do.")
        self._parameter = next(iter(inspect.signature(self._get_config).parameters.values()), None)

    @property
    def own_variant(self) -> str | None:
        """Its default, or "" if that has no name. None if it leaves the choice to the device, as "quick" does."""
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
            raise UserError(f"{self._path} failed: {type(error).__name__}: {' '.join(str(error).split())}") from error
        finally:
            if not was_importable:
                self._neighbours.update(name for name in set(sys.modules) - before if _is_from(folder, name))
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
    package = Path(__file__).parent  # an installed package holds the configs; a checkout has them beside it
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    shipped = {x.stem: x for x in sorted(folder.glob("*.py"))}
    is_shipped = path.stem in shipped and path.parent in (Path(), Path("configs"))
    require(is_shipped, f"There is no config file {name}. {suggest(path.stem, shipped)}")
    return shipped[path.stem]


def freeze(config: Any, overrides: Mapping[str, Any] | None = None) -> RunConfig:
    """Checks a ConfigDict or a dict of sections, with overrides by dotted name. Keys left out get their defaults."""
    values, overrides = _flatten(config), dict(overrides or {})
    if overrides.get("data.train") or overrides.get("data.mixture"):
        values = {key: value for key, value in values.items() if key not in _RECIPE_SOURCES}
    if "train.epochs" in overrides and "train.steps" not in overrides:  # the recipe's steps would hide it
        values.pop("train.steps", None)
    family = str((values | overrides).get("model.family", ModelChoice.family))
    known = keys(family)
    if "model.family" in overrides:  # keys that only the recipe's family has fall away
        values = {key: value for key, value in values.items() if key in known or not key.startswith("model.")}
    values |= overrides
    for key in values:
        require(key in known, f"Unknown config key {key}. {_suggest_key(key, known)}")

    def section(name: str) -> dict[str, Any]:
        return {key.removeprefix(f"{name}."): value for key, value in values.items() if key.startswith(f"{name}.")}

    model, shared = section("model"), schema.options_of(ModelChoice)
    choice = schema.build(ModelChoice, {name: value for name, value in model.items() if name in shared}, "model.")
    options = {}
    for name in (name for name in model if name not in shared):
        option = known[f"model.{name}"]
        value = _model_option(model[name], option.kind, f"model.{name}")
        # None leaves an option to the pretrained checkpoint or to its default, unless it is a value of its own.
        is_chosen = types.NoneType in typing.get_args(option.kind) and option.default is not None
        if value is not None or (is_chosen and not choice.pretrained):
            options[name] = value
    if not choice.pretrained:
        schema.build(_family(family).Config, options, "model.")
    return RunConfig(
        seed=schema.convert(values.get("seed", SEED.default), int, "seed"),
        model=dataclasses.replace(choice, pretrained=choice.pretrained or None),
        model_options=options,
        **{name: schema.build(cls, section(name), f"{name}.") for name, cls in SECTIONS.items()},
    )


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
        require(name not in MIXERS, f"{name} is a mixer. Use model.family=hybrid with model.mixers={name}.")
        own = "For one of your own, give the file that registers it with --plugin."
        raise UserError(f"Unknown model.family {name!r}. {suggest(name, FAMILIES)} {own}")
    return FAMILIES[name]


def _sections(family: str | None) -> dict[str, dict[str, schema.Option]]:
    own = schema.options_of(_family(family).Config) if family is not None else {}
    model = schema.options_of(ModelChoice) | {x: option for x, option in own.items() if x not in _FROM_TOKENIZER}
    return {"model": model} | {name: schema.options_of(cls) for name, cls in SECTIONS.items()}


def _flatten(config: Any) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in config.items():
        flat |= {f"{name}.{key}": item for key, item in value.items()} if hasattr(value, "items") else {name: value}
    return flat


def _suggest_key(key: str, known: Mapping[str, Any]) -> str:
    elsewhere = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
    return f"Did you mean {elsewhere[0]}?" if elsewhere else suggest(key, known)
