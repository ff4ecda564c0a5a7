"""What a resumed run must share with the run that its workdir holds, and what --new_data lifts."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from jaxlm.data.options import Ingredient
from jaxlm.data.pipeline import TrainingData
from jaxlm.data.text.chat_format import with_template_file
from jaxlm.data.text.tokenizer import Tokenizer
from jaxlm.errors import UserError, require
from jaxlm.models import FAMILIES, family_name
from jaxlm.store.migrate.records import keys_to_keep
from jaxlm.store.open_model import Needed
from jaxlm.store.record import RunRecord
from jaxlm.store.workdir import Workdir
from jaxlm.training.options import USUAL_INTERVALS, RunConfig
from jaxlm.util.console import log
from jaxlm.util.markers import MAY_CHANGE, marked
from jaxlm.util.schema import by_dotted_key
from jaxlm.weights.card import Card
from jaxlm.weights.load import Stored

_MOST_NAMED = 6  # changed keys in one message
# The fields of a run's record that planning it again does not decide.
_INHERITED = ("run_id", "base", "teacher", "kernels", "data_edition", "file_hashes", "migrated_from")


def recorded_keys(config: RunConfig, card: Card | None = None) -> dict[str, Any]:
    """By dotted key, and with lists for tuples, as a record that has been read has them.

    The model's are those that `card` really has. Without one, they are only those that choose it.
    """
    model = {"pretrained": config.model.pretrained}
    if card is not None:
        model = dataclasses.asdict(config.model) | dataclasses.asdict(card.blueprint.config)
        model["family"] = family_name(card.blueprint.family)
    elif not config.model.pretrained:
        model["family"] = config.model.family
    return by_dotted_key(json.loads(json.dumps(config.to_json() | {"model": model})))


class EarlierRun:
    def __init__(self, workdir: Workdir, record: RunRecord, config: RunConfig, allows_new_data: bool) -> None:
        self.workdir, self.record, self.allows_new_data = workdir, record, allows_new_data
        self.config = _as_begun(config, record.config)  # the one to go on with

    def tokenizer(self) -> Tokenizer:
        return Tokenizer.read(self.workdir.tokenizer)

    def card(self) -> Card | None:
        """From the workdir, so that resuming needs no Hub and trains no tokenizer."""
        if not self.workdir.has_tokenizer:
            log.warning(f"{self.workdir.tokenizer} is missing or damaged, and is made again.")
            return None
        tokenizer, path = self.tokenizer(), self.config.tokenizer.chat_template
        card = self.record.model.card(tokenizer, self.workdir.path)
        # The workdir has the template, so the file may since have gone.
        is_there = path and tokenizer.has_chat_template and Path(path).expanduser().is_file()
        if is_there and with_template_file(tokenizer, path).fingerprint != tokenizer.fingerprint:
            raise self.refusal(f"tokenizer.chat_template ({path}) has been edited")
        return card

    def base(self) -> Stored | None:
        """The model that has the frozen weights, unless the checkpoints do."""
        if self.record.base is None:
            return None
        name, tokenizer = self.config.model.pretrained, self.config.tokenizer.name
        return Needed("base", self.record.base, name, tokenizer).open()

    def require_same_keys(self, values: dict[str, Any]) -> None:
        changes = self._changes(values)
        if self.allows_new_data:
            changes = {key: change for key, change in changes.items() if not _is_of_data(key)}
        if not changes:
            return
        # The objective comes first, since another recipe differs in many keys.
        keys = sorted(changes, key=lambda key: not key.startswith("objective."))
        named = [changes[key] for key in keys]
        if len(named) > _MOST_NAMED:
            named[_MOST_NAMED:] = [f"and {len(named) - _MOST_NAMED} more"]
        raise self.refusal("; ".join(named), offers_new_data=all(map(_is_of_data, changes)))

    def is_on_new_data(self, data: TrainingData) -> bool:
        """Whether the tokens or the data's keys have changed, which takes --new_data."""
        then = self.record.fingerprints
        split = next((x for x, now in data.fingerprints.items() if now != then[x]), None)
        if split is None and not self._has_changed_stream(data):
            return any(map(_is_of_data, self._changes(recorded_keys(self.config))))
        require(
            split is None or self.workdir.has_tokenizer,
            f"{self.workdir.tokenizer} is missing or damaged, and making it again does not give "
            "the run's tokens. Restore that folder, or the data that the run last had.",
        )
        if not self.allows_new_data:
            raise self.refusal(self._why_data_differs(split, data), offers_new_data=True)
        return True

    def continued(self, now: RunRecord, is_on_new_data: bool) -> RunRecord:
        """Each checkpoint notes its edition of the data, so a kill cannot lose or repeat the change."""
        then = self.record
        self._require_same_optimizer(now.optimizer)
        if is_on_new_data:
            log.info("The run goes on with new data, from its start. Its best loss starts afresh.")
            then = dataclasses.replace(then, data_edition=then.data_edition + 1, file_hashes=None)
        inherited = {name: getattr(then, name) for name in _INHERITED}
        return dataclasses.replace(now, recipe=now.recipe or then.recipe, **inherited)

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

    def _require_same_optimizer(self, now: dict[str, Any] | None) -> None:
        then = self.record.optimizer
        if then is None and now is None:
            return
        if then is None:
            raise self.refusal("it began with the config's optimiser, and now has one of its own")
        if now is None:
            raise self.refusal("it began with an optimizer that was given to `fit`, and now has none")
        if then["state"] not in (None, now["state"]):  # without one, restoring checks the arrays' names
            raise self.refusal("its optimizer had a state of another form")
        if then.get("settings") not in (None, now["settings"]):
            raise self.refusal("its optimizer had other values in its state, such as an injected learning rate")
        if then["update"] != now["update"]:
            log.warning("The optimizer's settings differ from those that the run last had, or JAX's version does.")

    def _changes(self, values: dict[str, Any]) -> dict[str, str]:
        """By key. One that the record lacks was added since, and is not compared."""
        then, now = _with_mixture_spread(self.record.config), _with_mixture_spread(values)
        free = _free_keys(self.config, self.record.model.family)
        if self.record.base is not None and self.config.model.pretrained:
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
        if then is None or not data.has_streams:
            return False
        key = "streams" if "streams" in then else "train"  # which covers the other sources too
        return then[key] != data.file_hashes()[key]

    def _why_data_differs(self, split: str | None, data: TrainingData) -> str:
        """`split` is the one with other tokens, if that is known."""
        if split is None:
            return "the files of data.mixture have changed"
        source = self._source_of(split)
        files = f"the text of {source} has changed"
        rules = "this jaxlm turns it into other tokens than the one that began the run"
        if self.record.file_hashes is None:
            return f"either {files}, or {rules}"
        is_read_alike = self.config.data.encoding == self.record.config["data.encoding"]
        if is_read_alike and self.record.file_hashes.items() <= data.file_hashes().items():
            return f"the text of {source} seems unchanged, but {rules}"
        return files

    def _source_of(self, split: str) -> str:
        has_own_source = getattr(self.config.data, split) or self.record.config[f"data.{split}"]
        key = split if has_own_source else "train"
        then, now = self.record.config[f"data.{key}"], getattr(self.config.data, key)
        if not (then or now):
            return "data.mixture"
        return f"data.{key} ({now})" if then == now else f"data.{key} (then {then!r}, now {now!r})"


def _as_begun(config: RunConfig, then: dict[str, Any]) -> RunConfig:
    """A run keeps the intervals that were chosen for it, and any default since changed."""
    asked = recorded_keys(config)
    intervals = [f"train.{name}" for name in USUAL_INTERVALS]
    if config.train.eval_unit != then.get("train.eval_unit", "steps"):
        intervals.remove("train.eval_every")
    for key in keys_to_keep(then, asked) + [key for key in intervals if asked[key] is None]:
        section, _, name = key.partition(".")
        options = getattr(config, section)
        if then[key] not in (getattr(options, name), USUAL_INTERVALS.get(name)):
            log.info(f"The run keeps {key}={then[key]}, as it began.")
        options = dataclasses.replace(options, **{name: then[key]})
        config = dataclasses.replace(config, **{section: options})
    return config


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
