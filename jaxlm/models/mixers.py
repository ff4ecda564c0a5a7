"""What each name in `model.mixers` builds. Ours have 4 to 5 x d_model^2 weights."""

import inspect
from collections.abc import Callable
from typing import Any

from flax import nnx

from jaxlm.models.layers import ConvolvedDelta, GatedDelta, Mixer, Recurrence, Rotary, ShortConv
from jaxlm.models.layers.recurrent import MinGRUCell, MinLSTMCell
from jaxlm.models.layers.roles import initial_std

_TRUTHS = {"true": True, "false": False}


def mingru(config: Any, *, rngs: nnx.Rngs) -> Mixer:
    inner = 8 * max(round(config.d_model / 6), 1)  # 4/3 of the width, for its three matrices
    return _recurrence(config, MinGRUCell, config.d_inner or inner, rngs)


def minlstm(config: Any, *, rngs: nnx.Rngs) -> Mixer:
    return _recurrence(config, MinLSTMCell, config.d_inner or config.d_model, rngs)


def attention(config: Any, *, rngs: nnx.Rngs, **options: Any) -> Mixer:
    rotary = Rotary(config.rope_theta) if config.rope_theta else None
    std = initial_std(config.d_model)
    return config.make_attention(rngs, std=std, rotary=rotary, bias=False, **options)


def window(config: Any, *, rngs: nnx.Rngs) -> Mixer:
    return attention(config, window=config.window, rngs=rngs)


def gated_attention(config: Any, *, rngs: nnx.Rngs) -> Mixer:
    return attention(config, gated=True, qk_norm_eps=1e-6, rngs=rngs)


def delta(config: Any, *, rngs: nnx.Rngs) -> Mixer:
    width, key_dim = config.d_model, max(config.head_dim // 2, 1)
    std = initial_std(width)
    return GatedDelta(width, config.n_heads, key_dim, config.head_dim, std=std, rngs=rngs)


def conv_delta(config: Any, *, rngs: nnx.Rngs) -> Mixer:
    width, heads, key_dim = config.d_model, config.n_heads, max(config.head_dim // 2, 1)
    sizes = width, heads, key_dim, config.head_dim
    return ConvolvedDelta(*sizes, key_heads=heads, taps=4, std=initial_std(width), rngs=rngs)


def short_conv(config: Any, *, rngs: nnx.Rngs) -> Mixer:
    return ShortConv(config.d_model, 3, std=initial_std(config.d_model), rngs=rngs)


def _recurrence(config: Any, cell: type[MinGRUCell], inner: int, rngs: nnx.Rngs) -> Mixer:
    std = initial_std(inner)
    return Recurrence(config.d_model, inner, cell, out_std=std, impl=config.scan, rngs=rngs)


SHIPPED = (mingru, minlstm, attention, window, gated_attention, delta, conv_delta, short_conv)
# `jaxlm.register` adds to it. Each takes the width (or the hybrid's options, if it calls them
# `config`), `rngs`, and any options of its own as keywords.
MIXERS: dict[str, Callable[..., Mixer]] = {x.__name__: x for x in SHIPPED}


class MixerEntry(str):
    """An entry of `model.mixers`, such as "average:taps=3", bound to the code then registered.

    So a model outlives a notebook's registering the name again, and JAX's caches tell them apart.
    """

    name: str
    builder: Callable[..., Mixer]
    options: dict[str, Any]

    @classmethod
    def of(cls, text: str) -> "MixerEntry":
        if isinstance(text, cls):
            return text
        entry = cls(text.strip())
        entry.name, *settings = str(entry).split(":")
        if entry.name not in MIXERS:
            known = f"Choose from {', '.join(MIXERS)}, or give the file that registers it with --plugin."
            raise ValueError(f"model.mixers has {entry.name!r}, which is no mixer. {known}")
        entry.builder = MIXERS[entry.name]
        entry.options = dict(map(entry._option, settings))
        return entry

    def _option(self, setting: str) -> tuple[str, Any]:
        """Reads "taps=3". The value takes the type of its default."""
        key, _, text = setting.partition("=")
        own = parameters_of(self.builder)[1:]
        defaults = {x.name: x.default for x in own if isinstance(x.default, int | float | str)}
        if key not in defaults:
            known = ", ".join(defaults) or "none"
            raise ValueError(f"model.mixers: {self.name} has no option {key!r}. It has {known}.")
        kind = type(defaults[key])
        try:
            return key, _TRUTHS[text.lower()] if kind is bool else kind(text)
        except (KeyError, ValueError):
            raise ValueError(f"model.mixers: {key} must be of type {kind.__name__}, not {text!r}.") from None

    def build(self, config: Any, rngs: nnx.Rngs) -> Mixer:
        first = parameters_of(self.builder)[0]
        width_or_config = config if first.name == "config" else config.d_model
        return self.builder(width_or_config, rngs=rngs, **self.options)

    def __eq__(self, other: object) -> bool:
        has_same_code = getattr(other, "builder", self.builder) is self.builder
        return str.__eq__(self, other) is True and has_same_code

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


def parameters_of(builder: Any) -> list[inspect.Parameter]:
    if isinstance(builder, type):  # Flax's metaclass hides a module's signature
        return list(inspect.signature(builder.__init__).parameters.values())[1:]  # type: ignore[misc]
    return list(inspect.signature(builder).parameters.values())
