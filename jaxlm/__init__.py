"""jaxlm: the small, fast, trustworthy way to train language models in JAX."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxlm.api import LanguageModel, fit, load
    from jaxlm.config import default_config, load_config

__all__ = ["LanguageModel", "default_config", "fit", "load", "load_config"]


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `jaxlm.ops` and `--help` do not pay for the rest."""
    import importlib

    if name in ("errors", "ops"):
        return importlib.import_module(f"jaxlm.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'jaxlm' has no attribute {name!r}")
    return getattr(importlib.import_module("jaxlm.config" if name.endswith("config") else "jaxlm.api"), name)
