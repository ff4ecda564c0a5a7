"""What a run recorded of its data, so that its model can be scored on the part that it held out."""

import dataclasses
import itertools
from pathlib import Path

from jaxlm.data.options import DataConfig
from jaxlm.data.read.documents import Documents
from jaxlm.data.read.sources import Source
from jaxlm.data.splits import DataSplits
from jaxlm.data.text.corpus import Corpus
from jaxlm.errors import UserError, require
from jaxlm.util.files import digest
from jaxlm.weights.card import Card

Splits = dict[str, Source]


@dataclasses.dataclass(frozen=True)
class RunData:
    config: DataConfig
    seed: int
    fingerprint: str  # of the validation tokens
    objective: str = "next_token"

    def held_out(self, spec: str, card: Card, given: Splits | None, max_rows: int) -> Documents:
        """The run's validation documents, from its training data, now at `spec` or `given`."""
        require(self.objective != "dpo", "Only the run scores its held-out preferences. See its metrics.jsonl.")
        config = self.config if self.config.mixture else dataclasses.replace(self.config, train=spec)
        refusal = f"{spec} has no split 'validation', and is not the data that this run held a part out of."
        require(not config.validation, f"{refusal} It was validated on {config.validation}.")
        pairs_only = card.blueprint.family.is_encoder_decoder
        splits = DataSplits(config, self.seed, pairs_only=pairs_only, given=given)
        limits = card.training_limits(config)
        try:
            corpora = [Corpus.of(x, card.tokenizer, limits) for x in splits.validation.values()]
        except UserError as error:
            raise UserError(f"{refusal} {error}") from error
        require(digest([corpus.fingerprint for corpus in corpora]) == self.fingerprint, refusal)
        for part in splits.parts:
            if part.validation and _same(part.config.train, spec):
                return _first_rows(part.validation, max_rows) if max_rows else part.validation
        raise UserError(refusal)

    def trained_on(self, spec: str, source: Source) -> bool:
        """Whether `source` is the training split of data that the run was given by this name."""
        names = [self.config.train, *(entry.source for entry in self.config.mixture)]
        is_training_split = source.name in (spec, f"{spec} (train)")
        return is_training_split and any(name and _same(name, spec) for name in names)


def _first_rows(documents: Documents, most: int) -> Documents:
    if documents.shards:
        return dataclasses.replace(documents, shards=dataclasses.replace(documents.shards, max_documents=most))
    refusal = f"{documents.name} is one continuous text, which max_rows cannot cut."
    require(not documents.is_continuous(), refusal)
    name = f"the first {most:,} rows of {documents.name}"
    return documents.part(name, most, lambda: itertools.islice(documents.read(), most))


def _same(first: str, second: str) -> bool:
    return Path(first).expanduser().resolve() == Path(second).expanduser().resolve()
