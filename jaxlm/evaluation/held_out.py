"""What a workdir knows of its data, so that a model can be scored on the part that its run held out."""

import dataclasses
import itertools
from pathlib import Path
from typing import Any

from jaxlm.data.options import DataConfig
from jaxlm.data.read import sources
from jaxlm.data.read.documents import Documents
from jaxlm.data.text.corpus import Corpus
from jaxlm.data.texts import Texts
from jaxlm.errors import UserError, require
from jaxlm.util import schema
from jaxlm.util.files import digest, run_description
from jaxlm.weights.card import Card


@dataclasses.dataclass(frozen=True)
class RunData:
    config: DataConfig
    seed: int
    fingerprint: str  # of the validation tokens

    @classmethod
    def of(cls, model: Path) -> "RunData":
        """`model` is a workdir, or the model folder in one."""
        saved = _description(model)
        require(saved, "Only a workdir knows which part its run held out. Give the workdir as the model.")
        config = schema.build(DataConfig, {"rules": 1} | saved["data"], "data.")
        return cls(config, saved["seed"], saved["resolved"]["data"]["validation"])

    def held_out(self, spec: str, card: Card, splits: dict[str, sources.Source] | None = None) -> Documents:
        """The run's validation documents, taken from its training data, which is now at `spec` or in `splits`."""
        config = self.config if self.config.mixture else dataclasses.replace(self.config, train=spec)
        refusal = f"{spec} has no split 'validation', and is not the data that this run held a part out of."
        require(not config.validation, f"{refusal} It was validated on {config.validation}.")
        texts = Texts(config, self.seed, pairs_only=card.blueprint.family.is_encoder_decoder, splits=splits)
        limits = card.training_limits(config)
        try:
            tokens = [Corpus.of(x, card.tokenizer, limits).fingerprint for x in texts.validation.values()]
        except UserError as error:
            raise UserError(f"{refusal} {error}") from error
        require(digest(tokens) == self.fingerprint, refusal)
        held = [part.validation for part in texts.parts if _same(part.config.train, spec) and part.validation]
        require(held, refusal)
        return held[0]


def first_rows(documents: Documents, most: int) -> Documents:
    if not most:
        return documents
    require(not documents.is_continuous(), f"{documents.name} is one continuous text, which max_rows cannot cut.")
    name = f"the first {most:,} rows of {documents.name}"
    return documents.part(name, most, lambda: itertools.islice(documents.read(), most))


def was_trained_on(model: Path, spec: str, source: sources.Source) -> bool:
    """Whether the run in a workdir was given this source by this name, and has no split of it to validate on."""
    data = _description(model).get("data", {})
    trained = [data.get("train", ""), *(entry["source"] for entry in data.get("mixture", ()))]
    return source.name in (spec, f"{spec} (train)") and any(name and _same(name, spec) for name in trained)


def seeds(model: Path) -> dict[str, Any]:
    """Those from which the run drew a task's rows."""
    saved = _description(model)
    return {"seed": saved["seed"], "split_seed": saved["data"].get("split_seed")} if saved else {}


def _description(model: Path) -> dict[str, Any]:
    """The config.json of the run that made a model. Empty if it is not beside it."""
    folder = model.resolve()
    if folder.parent.name == "checkpoints" and folder.name.isdecimal():
        folder = folder.parent.parent
    return run_description(folder.parent if folder.name in ("model", "adapter") else folder)


def _same(first: str, second: str) -> bool:
    return Path(first).expanduser().resolve() == Path(second).expanduser().resolve()
