"""What the configs of transformers' rotary models share: sizes, positions and kinds of layer."""

from typing import Any

from jaxlm.errors import UserError, require
from jaxlm.models.layers.rotary import yarn_amplitude
from jaxlm.models.rotary_options import PatternConfig, RotaryConfig
from jaxlm.util import schema
from jaxlm.weights.layout import Json, Options, with_defaults

FULL, SLIDING = "full_attention", "sliding_attention"
ROPE_KEYS = ("rope_parameters", "rope_scaling", "original_max_position_embeddings")
_ORIGINAL = "original_max_position_embeddings"
# By rope_type: our options, and their keys.
_SCALINGS = {
    "default": {},
    "linear": {"rope_factor": "factor"},
    "llama3": {
        "rope_factor": "factor",
        "rope_original_positions": _ORIGINAL,
        "rope_low_turns": "low_freq_factor",
        "rope_high_turns": "high_freq_factor",
    },
    "yarn": {
        "rope_factor": "factor",
        "rope_original_positions": _ORIGINAL,
        "rope_low_turns": "beta_slow",
        "yarn_high_turns": "beta_fast",
        "yarn_truncate": "truncate",
        "yarn_amplitude": "attention_factor",
    },
}
_YARN_DEFAULTS = {"beta_slow": 1.0, "beta_fast": 32.0, "truncate": True, "attention_factor": None}


def sizes(*absent: str, **defaults: Any) -> Options:
    """`Layout.options` for Llama's keys, with another model type's defaults."""
    options: Options = {
        "vocab_size": ("vocab_size", 32000),
        "d_model": ("hidden_size", 4096),
        "d_ff": ("intermediate_size", 11008),
        "n_layers": ("num_hidden_layers", 32),
        "n_heads": ("num_attention_heads", 32),
        "n_kv_heads": ("num_key_value_heads", None),
        "d_head": ("head_dim", None),
        "max_positions": ("max_position_embeddings", 2048),
        "activation": ("hidden_act", "silu"),
        "attention_dropout": ("attention_dropout", 0.0),
        "norm_eps": ("rms_norm_eps", 1e-6),
        "tie_head": ("tie_word_embeddings", False),
    }
    return with_defaults({ours: x for ours, x in options.items() if ours not in absent}, **defaults)


def read_rope(theirs: Json, theta: float = 10_000.0, fraction: float | None = None) -> Json:
    """`fraction` is the default for a model type that can rotate part of a head."""
    key = "rope_scaling" if theirs.get("rope_scaling") else "rope_parameters"
    rope = theirs.get(key) or {}
    is_flat = isinstance(rope, dict) and not rope.keys() & {FULL, SLIDING}
    require(is_flat, f"{key}={rope!r} is not supported.")
    kind = rope.get("rope_type", rope.get("type", "default"))
    known = ", ".join(_SCALINGS)
    require(kind in _SCALINGS, f"{key} has rope_type={kind!r}, which is not supported, only {known}.")
    part = rope.get("partial_rotary_factor", theirs.get("partial_rotary_factor")) or fraction or 1
    # transformers ignores it for the other types, though their authors' code may not.
    require(fraction or part == 1, f"partial_rotary_factor={part!r} is not supported for this model_type.")

    rope = {name: value for name, value in rope.items() if value is not None}
    original = theirs.get(_ORIGINAL) or rope.get(_ORIGINAL) or theirs.get("max_position_embeddings")
    rope[_ORIGINAL] = original
    if kind == "yarn":
        rope = _completed_yarn(rope, theirs.get("max_position_embeddings"))
    try:
        options = {ours: rope[name] for ours, name in _SCALINGS[kind].items()}
    except KeyError as error:
        raise UserError(f"{key} lacks {error}.") from None
    options["rope_theta"] = rope.get("rope_theta", theirs.get("rope_theta", theta))
    return options | {"rope_fraction": part, "yarn": kind == "yarn"}


def _completed_yarn(rope: Json, positions: int | None) -> Json:
    rope = _YARN_DEFAULTS | rope
    if "factor" not in rope and positions:
        rope["factor"] = positions / rope[_ORIGINAL]
    weights = [rope.get(name) for name in ("mscale", "mscale_all_dim")]
    if rope["attention_factor"] is None and "factor" in rope and all(weights):
        above, below = (yarn_amplitude(rope["factor"], weight or 0) for weight in weights)
        rope["attention_factor"] = above / below
    return rope


def write_rope(ours: RotaryConfig) -> Json:
    """Under the older keys, which every reader knows."""
    kind = "llama3" if ours.rope_original_positions else "linear"
    kind = "yarn" if ours.yarn else kind
    values = {name: getattr(ours, option) for option, name in _SCALINGS[kind].items()}
    scaling = {"rope_type": kind} | {name: x for name, x in values.items() if x is not None}
    is_plain = kind == "linear" and ours.rope_factor == 1
    return {"rope_theta": ours.rope_theta, "rope_scaling": None if is_plain else scaling}


def depth(theirs: Json) -> int:
    return schema.convert(theirs["num_hidden_layers"], int, "num_hidden_layers")


def full_blocks(theirs: Json, other: str) -> list[int] | None:
    """Those with full attention, if layer_types lists them. `other` is the type of the rest."""
    kinds = theirs.get("layer_types")
    if kinds is None:
        return None
    fits = len(kinds) == depth(theirs) and set(kinds) <= {FULL, other}
    require(fits, f"layer_types={kinds!r} is not supported.")
    return [i for i, kind in enumerate(kinds) if kind == FULL]


def read_pattern(theirs: Json, other: str, every: Any, listed: Any = None) -> Json:
    """Without layer_types, those with full attention are `listed`, or else have a period."""
    full = listed if theirs.get("layer_types") is None else full_blocks(theirs, other)
    return {"full_every": every} if full is None else {"full_every": 0, "full_blocks": full}


def write_pattern(ours: PatternConfig, other: str, period_key: str = "") -> Json:
    """Some readers know only the period, so a regular pattern has that too."""
    kinds = [FULL if ours.is_full(i) else other for i in range(ours.n_layers)]
    period = [*kinds, FULL].index(FULL) + 1
    is_regular = all(ours.is_full(i) == ((i + 1) % period == 0) for i in range(ours.n_layers))
    return {"layer_types": kinds} | ({period_key: period} if period_key and is_regular else {})
