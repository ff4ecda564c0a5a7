"""A run's tokens as a DatasetDict of input_ids, attention_mask and unshifted labels."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxlm.data.pipeline import TrainingData
from jaxlm.data.read.sources import TOKENIZER_NOTE
from jaxlm.data.text.corpus import Corpus
from jaxlm.data.text.encoding import Example
from jaxlm.errors import UserError, require
from jaxlm.util.console import log
from jaxlm.util.files import staged_folder, write_json


def save_prepared(data: TrainingData, folder: Path) -> None:
    """The tokenizer is saved beside the splits, so `tokenizer.name` can be the same folder."""
    import datasets

    problem = "A mixture is drawn during training. Prepare its sources one at a time."
    require(not data.splits.config.mixture, problem)
    ids = datasets.List(datasets.Value("int32"))
    features = datasets.Features(dict.fromkeys(("input_ids", "attention_mask", "labels"), ids))
    with staged_folder(folder) as staged, tempfile.TemporaryDirectory() as scratch:
        splits = {
            name: datasets.Dataset.from_generator(
                lambda corpus=corpus: map(_row, _examples(corpus, data.shape.length)),
                features,
                cache_dir=scratch,
                fingerprint=name + corpus.fingerprint,  # or it would hash the whole corpus
            )
            for name, corpus in _splits(data).items()
        }
        datasets.DatasetDict(splits).save_to_disk(str(staged))
        data.tokenizer.save(staged)
        write_json(staged / TOKENIZER_NOTE, {"vocabulary": data.tokenizer.vocabulary_fingerprint})


def _splits(data: TrainingData) -> dict[str, Corpus]:
    splits, train = {"train": data.train[""]}, data.splits.parts[0].train
    if train and train.shards:  # training reads them by file, and here a row is a document
        splits["train"] = Corpus.of(train, data.tokenizer, data.limits)
    if data.validation:
        splits["validation"] = data.validation[""]
    for name, documents in data.splits.parts[0].others.items():
        if name not in splits:
            try:
                splits[name] = Corpus.of(documents, data.tokenizer, data.limits)
            except UserError as error:  # as when its answers are withheld
                log.warning(f"The {name} split is left out: {error}")
    return splits


def _examples(corpus: Corpus, length: int) -> Iterator[Example]:
    """A continuous text becomes windows that overlap by one token, so that every target stays."""
    if not corpus.is_continuous:
        return (corpus[i] for i in range(len(corpus)))
    ids = corpus[0].ids
    return (Example(ids[at : at + length + 1]) for at in range(0, len(ids) - 1, length))


def _row(example: Example) -> dict[str, Any]:
    labels = example.ids if example.labels is None else example.labels
    ids = example.ids
    if example.source is not None:
        ids, labels = example.source, labels[1:]
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "labels": labels}
