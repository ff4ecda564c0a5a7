"""Makes typed records from the JSON of any format.

Format 2 lets a LoRA run's checkpoints leave out its base. Format 3 holds the state of the
optimiser and of the data in forms of our own. Exports have stayed at format 1.
"""

from typing import Any, TypeVar

import pydantic

from jaxlm.errors import UserError, require
from jaxlm.store.migrate.streams import migrate_data_state
from jaxlm.store.record import FORMAT_VERSION, RunRecord
from jaxlm.util.schema import by_dotted_key
from jaxlm.weights.card import NATIVE, Usage

T = TypeVar("T")
Json = dict[str, Any]

# Keys that a release lacked, with the value that it behaved as.
_ADDED_KEYS = {
    "train.eval_carry_state": False,
    "model.lora_targets": [],
    "model.frozen": [],
    "model.frozen_dtype": "auto",
    "objective.name": "next_token",
    "data.validate_on_test": True,
    "data.shuffle_shards": 0,
    "data.max_validation_tokens": 0,
}
# Keys whose default has changed, here or in a recipe. A run keeps the value that it began with.
_ALWAYS_KEPT = ("train.eval_carry_state", "data.validate_on_test", "data.shuffle_shards")
_NOT_CONFIG = ("format_version", "run_id", "recipe", "kernels", "base", "resolved", "versions")


def run_record(saved: Json, where: object) -> RunRecord:
    """From a workdir's config.json."""
    version = _checked_version(saved["format_version"], where)
    try:
        fields = saved | saved["resolved"]
        fields["fingerprints"] = saved["resolved"]["data"]
        fields["model"] = fields["model"] | {"usage": _usage(fields["model"]["usage"])}
        config = {key: value for key, value in saved.items() if key not in _NOT_CONFIG}
        fields["config"] = _ADDED_KEYS | by_dotted_key(config)
        if version < 3:
            # The run's older checkpoints outlive this config.json, and still need its rules.
            fields["migrated_from"] = {"rules": fields["config"].pop("data.rules", 1)}
            if "optimizer" in fields:  # its digest was of optax's own field names
                fields["optimizer"] = fields["optimizer"] | {"state": None}
    except (KeyError, TypeError) as error:
        raise UserError(f"The config.json of {where} is damaged: {error!r}.") from error
    return _typed(RunRecord, fields, f"The config.json of {where}")


def keys_to_keep(then: Json, asked: Json) -> list[str]:
    """Those for which a resumed run ignores what is `asked`. Both are by dotted key."""
    fraction, limit = "data.validation_fraction", "data.max_validation_tokens"
    # These two once had a number as their default.
    kept = [key for key in (fraction, limit) if asked[key] is None]
    # Recipes once held out a fraction with no limit, and now set a limit.
    had_no_limit = then[fraction] is not None and then[limit] == 0
    if had_no_limit and asked[fraction] in (None, then[fraction]):
        kept.append(limit)
    return [*_ALWAYS_KEPT, *kept]


def usage(config: Json, where: object, base: Usage | None = None) -> Usage:
    """From our section of an export's config.json, or of an adapter's file over its `base`."""
    section = config.get(NATIVE) or {"format_version": 1}
    require(isinstance(section, dict), f"{where}: the config's `{NATIVE}` is not an object.")
    _checked_version(section.get("format_version"), where)
    saved = section.get("usage", {})
    require(isinstance(saved, dict), f"{where}: the config's `{NATIVE}.usage` is not an object.")
    inherited = {} if base is None else base.to_json()
    return _typed(Usage, inherited | _usage(saved), f"The record of training in {where}")


def progress(saved: Json, record: RunRecord) -> tuple[Json, int]:
    """From a checkpoint's seal: the run's progress, and the edition of the data that it was on."""
    values = dict(saved)
    version = _checked_version(values.pop("format_version", 2), "A checkpoint")
    data_edition = values.pop("data_edition", 0)
    if version < 3:
        values["data"] = migrate_data_state(values["data"], record.migrated_from)
        if "loss" in values["window"]:  # the only loss was the cross-entropy
            values["window"] = values["window"] | {"cross_entropy": values["window"]["loss"]}
    return values, data_edition


def _usage(saved: Json) -> Json:
    """The first release trained without the tokenizer's BOS, and did not say so."""
    return {"bos": False} | saved if "seq_len" in saved else saved


def _checked_version(version: Any, where: object) -> int:
    require(
        type(version) is int and 1 <= version <= FORMAT_VERSION,
        f"{where} has format version {version}, and this jaxlm reads up to {FORMAT_VERSION}. Upgrade jaxlm.",
    )
    return version


def _typed(cls: type[T], values: Json, what: str) -> T:
    try:
        return pydantic.TypeAdapter(cls).validate_python(values)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(map(str, fault["loc"]))
        raise UserError(f"{what} is damaged at `{key}`: {fault['msg']}.") from error
