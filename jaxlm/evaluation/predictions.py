"""What a decoder answers on each example of a corpus, beside what was expected."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxlm.data.batch import Shape
from jaxlm.data.options import IGNORED
from jaxlm.data.packing import evaluation_batches
from jaxlm.data.text.corpus import Corpus
from jaxlm.decoding.chat import ends_of_turn
from jaxlm.decoding.generate import Generator
from jaxlm.errors import require
from jaxlm.evaluation.scoring import TargetScores, target_scores
from jaxlm.models.params import Params
from jaxlm.weights.card import Card


def predict(
    card: Card,
    params: Params,
    corpus: Corpus,
    shape: Shape,
    batch_size: int,
    options: Mapping[str, Any],
) -> list[dict[str, str]]:
    """For a pair or a chat, the last reply as the model writes it. Otherwise its top tokens."""
    if corpus.has_pairs and not corpus.is_generated:
        ends = {"eos_token_id": ends_of_turn(card)} if corpus.has_chats else {}
        return _written(card, params, corpus, {"batch_size": batch_size, **ends, **options})
    unused = f"this data has no use for {', '.join(options)}"
    require(not options, f"Only replies to prompts are generated, so {unused}.")
    rows = []
    for batch in evaluation_batches(corpus, shape, min(batch_size, len(corpus)), pack=False):
        is_target, tops = batch.weights > 0, np.zeros_like(batch.targets)
        if not is_target.any():
            continue
        chunks = target_scores(card.blueprint, params, batch)
        tops[is_target] = TargetScores.read(chunks, is_target.sum()).top
        for i in np.flatnonzero(is_target.any(1)):
            ids = {
                "input": batch.inputs[i, batch.segments[i] > 0],
                "reference": batch.targets[i, is_target[i]],
                "prediction": tops[i, is_target[i]],
            }
            rows.append({key: card.tokenizer.decode(x, keep_special=True) for key, x in ids.items()})
    return rows


def _written(card: Card, params: Params, corpus: Corpus, options: Mapping[str, Any]) -> list[dict[str, str]]:
    generator = Generator(card, params, options)
    is_single = generator.options.num_return_sequences == 1
    require(is_single, "There is one prediction a row: num_return_sequences=1.")
    prompts, references = [], []
    for example in (corpus[i] for i in range(len(corpus))):
        assert example.labels is not None
        # The last reply is the last run of targets. A chat may be cut in a user's turn after it.
        end = np.flatnonzero(example.labels != IGNORED).max(initial=0) + 1
        start = np.flatnonzero(example.labels[:end] == IGNORED).max(initial=0) + 1
        prompts.append(example.ids[:start])
        references.append(example.labels[start:end])
    return [
        {
            "input": card.tokenizer.decode(prompt, keep_special=corpus.has_chats),
            "reference": generator.text(reference),
            "prediction": generator.text(written),
        }
        for prompt, reference, written in zip(prompts, references, generator.ids(prompts))
    ]
