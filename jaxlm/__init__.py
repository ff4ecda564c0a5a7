"""jaxlm: the small, fast, trustworthy way to train language models in JAX."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxlm.api import LanguageModel, fit, load
    from jaxlm.config import default_config, load_config
    from jaxlm.plugins import register

__version__ = "0.2.0"
__all__ = ["LanguageModel", "default_config", "fit", "load", "load_config", "register"]
_HOMES = {"default_config": "config", "load_config": "config", "register": "plugins"}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `jaxlm.ops` and `--help` do not pay for the rest."""
    import importlib

    if name in ("errors", "models", "objectives", "ops", "testing"):
        return importlib.import_module(f"jaxlm.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'jaxlm' has no attribute {name!r}")
    return getattr(importlib.import_module(f"jaxlm.{_HOMES.get(name, 'api')}"), name)
