"""What a resumed run must share with the run that its workdir holds, and what --new_data lifts."""

import dataclasses
from pathlib import Path
from typing import Any, Self

from jaxlm.data.options import Ingredient
from jaxlm.data.pipeline import TrainingData
from jaxlm.data.text.chat_format import with_template_file
from jaxlm.data.text.tokenizer import Tokenizer
from jaxlm.errors import UserError, require
from jaxlm.models import FAMILIES
from jaxlm.store.migrate.records import KEPT_AS_BEGUN, KEPT_IF_NONE
from jaxlm.store.open_model import find_reference
from jaxlm.store.record import RunRecord, by_dotted_key
from jaxlm.store.workdir import Workdir
from jaxlm.training.hooks import optimizer_change
from jaxlm.training.options import RunConfig
from jaxlm.util.console import log
from jaxlm.util.markers import MAY_CHANGE, marked
from jaxlm.weights.load import Stored

_MOST_NAMED = 6  # changed keys in one message


@dataclasses.dataclass(frozen=True)
class EarlierRun:
    workdir: Workdir
    record: RunRecord
    allows_new_data: bool

    @classmethod
    def find(cls, workdir: Workdir | None, allows_new_data: bool) -> Self | None:
        """None if there is nothing to resume."""
        record = None if workdir is None else workdir.record()
        if workdir is None or record is None or not workdir.has_progress:
            return None
        return cls(workdir, record, allows_new_data)

    def tokenizer(self) -> Tokenizer:
        return Tokenizer.read(self.workdir.tokenizer)

    def base(self, config: RunConfig) -> Stored | None:
        """The model that has the frozen weights, unless the checkpoints do."""
        if (base := self.record.base) is None:
            return None
        return find_reference(base, config.model.pretrained or base.name, config.tokenizer.name)

    def as_begun(self, config: RunConfig) -> RunConfig:
        """Where a default has changed since, the run keeps the value that it began with."""
        asked = by_dotted_key(config.to_json())
        left_open = [key for key in KEPT_IF_NONE if asked[key] is None]
        # Recipes once held out a fraction with no limit, and now set a limit.
        fraction, limit = (self.record.config[f"data.{x}"] for x in ("validation_fraction", "max_validation_tokens"))
        if fraction is not None and limit == 0 and asked["data.validation_fraction"] in (None, fraction):
            left_open.append("data.max_validation_tokens")
        if config.train.eval_unit != self.record.config.get("train.eval_unit", "steps"):
            left_open = [key for key in left_open if key != "train.eval_every"]
        for key in (*KEPT_AS_BEGUN, *left_open):
            section, _, name = key.partition(".")
            options, value = getattr(config, section), self.record.config[key]
            if getattr(options, name) != value:
                log.info(f"The run keeps {key}={value}, as it began.")
                options = dataclasses.replace(options, **{name: value})
                config = dataclasses.replace(config, **{section: options})
        still_open = tuple(x for x in config.open_intervals if f"train.{x}" not in left_open)
        return dataclasses.replace(config, open_intervals=still_open)

    def require_same_keys(self, config: RunConfig, values: dict[str, Any], only: str = "") -> None:
        """Compares `values` with the record's, for the dotted keys that begin with `only`."""
        changes = {x: change for x, change in self._changes(config, values).items() if x.startswith(only)}
        if self.allows_new_data:
            changes = {key: change for key, change in changes.items() if not _is_of_data(key)}
        if not changes:
            return
        named = list(changes.values())
        if len(named) > _MOST_NAMED:
            named[_MOST_NAMED:] = [f"and {len(named) - _MOST_NAMED} more"]
        raise self.refusal("; ".join(named), offers_new_data=all(map(_is_of_data, changes)))

    def is_on_new_data(self, config: RunConfig, values: dict[str, Any], data: TrainingData) -> bool:
        """Whether the tokens or the data's keys have changed, which takes --new_data."""
        then = self.record.fingerprints
        split = next((x for x, now in data.fingerprints.items() if now != then[x]), None)
        if split is None and self._has_changed_stream(data):
            if not self.allows_new_data:
                raise self.refusal("the files of data.mixture have changed", offers_new_data=True)
            return True
        if split is None:
            return any(map(_is_of_data, self._changes(config, values)))
        if not self.workdir.has_tokenizer:
            raise UserError(
                f"{self.workdir.tokenizer} is missing or damaged, and making it again does not give "
                "the run's tokens. Restore that folder, or the data that the run last had."
            )
        if not self.allows_new_data:
            raise self.refusal(self._why_tokens_differ(split, config, data), offers_new_data=True)
        return True

    def require_same_template(self, config: RunConfig, tokenizer: Tokenizer) -> None:
        """`tokenizer` is the workdir's. It has the template, so the file may since have gone."""
        path = config.tokenizer.chat_template
        is_there = path and tokenizer.has_chat_template and Path(path).expanduser().is_file()
        if is_there and with_template_file(tokenizer, path).fingerprint != tokenizer.fingerprint:
            raise self.refusal(f"tokenizer.chat_template ({path}) has been edited")

    def require_same_optimizer(self, optimizer: Any) -> None:
        if change := optimizer_change(self.record.optimizer, optimizer):
            raise self.refusal(change)

    def require_steps_ahead(self, step: int, now: RunRecord) -> None:
        """`step` is that of the checkpoint. A finished run may be run again only as it was."""
        if step < now.total_steps:
            return
        then, where = self.record, f"The run in {self.workdir.path} is at step {step}"
        require(
            now.data_edition == then.data_edition,
            f"{where}, with no steps left for the new data. Set train.steps above {step}.",
        )
        require(
            now.total_steps == then.total_steps,
            f"{where} of {then.total_steps}, and now has {now.total_steps}. "
            f"Set train.steps to {then.total_steps}, or to a number above {step}.",
        )

    def refusal(self, difference: str, *, offers_new_data: bool = False) -> UserError:
        message = f"{self.workdir.path} holds a different run: {difference}."
        message += " Undo that, or choose another workdir."
        if offers_new_data:
            message += " To go on with the data as it now is, pass --new_data (new_data=True to fit)."
        return UserError(message)

    def _changes(self, config: RunConfig, values: dict[str, Any]) -> dict[str, str]:
        """By key. One that the record lacks was added since, and is not compared."""
        then, now = _with_mixture_spread(self.record.config), _with_mixture_spread(values)
        free = _free_keys(config, self.record.model.family)
        if self.record.base is not None and config.model.pretrained:
            free.add("model.pretrained")  # it may move, as it is compared by its weights
        if self.record.teacher is not None:
            free.add("objective.teacher" if self.record.config["objective.teacher"] else "model.pretrained")
        if self.allows_new_data:
            free.add("model.vocab_size")  # new characters add to it
        return {
            key: f"{key} was {then[key]!r} and is now {now[key]!r}"
            for key in now
            if key in then and key not in free and then[key] != now[key]
        }

    def _has_changed_stream(self, data: TrainingData) -> bool:
        """A stream's tokens are never all known, so its files stand for them."""
        then = self.record.file_hashes
        return data.has_streams and then is not None and then["train"] != data.file_hashes()["train"]

    def _why_tokens_differ(self, split: str, config: RunConfig, data: TrainingData) -> str:
        source = self._source_of(split, config)
        files = f"the text of {source} has changed"
        rules = "this jaxlm turns it into other tokens than the one that began the run"
        if self.record.file_hashes is None:
            return f"either {files}, or {rules}"
        is_read_alike = config.data.encoding == self.record.config["data.encoding"]
        if is_read_alike and self.record.file_hashes == data.file_hashes():
            return f"the text of {source} seems unchanged, but {rules}"
        return files

    def _source_of(self, split: str, config: RunConfig) -> str:
        has_own_source = getattr(config.data, split) or self.record.config[f"data.{split}"]
        key = split if has_own_source else "train"
        then, now = self.record.config[f"data.{key}"], getattr(config.data, key)
        if not (then or now):
            return "data.mixture"
        return f"data.{key} ({now})" if then == now else f"data.{key} (then {then!r}, now {now!r})"


def _is_of_data(key: str) -> bool:
    return key.startswith("data.")


def _free_keys(config: RunConfig, family: str) -> set[str]:
    """Those that may differ on resuming."""
    sections = [(name, type(x)) for name, x in vars(config).items() if dataclasses.is_dataclass(x)]
    if family in FAMILIES:
        sections.append(("model", FAMILIES[family].Config))
    return {f"{section}.{key}" for section, cls in sections for key in marked(cls, MAY_CHANGE)}


def _with_mixture_spread(values: dict[str, Any]) -> dict[str, Any]:
    """With a key for each option that identifies an entry of data.mixture."""
    spread = dict(values)
    mixture = spread.pop("data.mixture")
    spread["data.mixture's number of sources"] = len(mixture)
    for i, entry in enumerate(mixture):
        for key, value in entry.items():
            if key not in marked(Ingredient, MAY_CHANGE):
                spread[f"data.mixture[{i}].{key}"] = value
    return spread
