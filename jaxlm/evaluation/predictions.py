"""What a decoder answers on each example of a corpus, beside what was expected."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxlm.data.batch import Batch, Shape
from jaxlm.data.layouts import evaluation_batches
from jaxlm.data.text.corpus import Corpus
from jaxlm.data.text.encoding import IGNORED
from jaxlm.decoding.chat import ends_of_turn
from jaxlm.decoding.generate import Generator
from jaxlm.errors import require
from jaxlm.evaluation.scoring import final_hidden
from jaxlm.models.params import Blueprint, Params
from jaxlm.weights.card import Card

TOKENS_AT_ONCE = 512  # whose logits are held


def predict(
    card: Card, params: Params, corpus: Corpus, shape: Shape, batch_size: int, options: Mapping[str, Any]
) -> list[dict[str, str]]:
    """For a pair or a chat, the model writes the last reply. Otherwise it gives its top token at each target."""
    if corpus.has_pairs and not corpus.is_generated:
        ends = {"eos_token_id": ends_of_turn(card)} if corpus.has_chats else {}
        return _written(card, params, corpus, {"batch_size": batch_size, **ends, **options})
    require(not options, f"Only replies to prompts are generated, so this data has no use for {', '.join(options)}.")
    rows = []
    for batch in evaluation_batches(corpus, shape, min(batch_size, len(corpus)), pack=False):
        tops = np.asarray(_top_tokens(card.blueprint, params, batch))
        for i in np.flatnonzero(batch.weights.any(1)):
            real, scored = batch.segments[i] > 0, batch.weights[i] > 0
            ids = {"input": batch.inputs[i, real], "reference": batch.targets[i, scored], "prediction": tops[i, scored]}
            rows.append({name: card.tokenizer.decode(x, keep_special=True) for name, x in ids.items()})
    return rows


def _written(card: Card, params: Params, corpus: Corpus, options: Mapping[str, Any]) -> list[dict[str, str]]:
    generator = Generator(card, params, options)
    require(generator.options.num_return_sequences == 1, "There is one prediction a row: num_return_sequences=1.")
    prompts, references = [], []
    for example in (corpus[i] for i in range(len(corpus))):
        assert example.labels is not None
        end = np.flatnonzero(example.labels != IGNORED).max(initial=0) + 1  # a chat may be cut in a later user's turn
        start = np.flatnonzero(example.labels[:end] == IGNORED).max(initial=0) + 1  # of the last reply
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


@functools.partial(jax.jit, static_argnames="blueprint")
@jax.default_matmul_precision("float32")
def _top_tokens(blueprint: Blueprint, params: Params, batch: Batch) -> jax.Array:
    """int [rows, time]."""
    head = blueprint.build(params).head()
    tops = lax.map(lambda x: head(x).argmax(), final_hidden(blueprint, params, batch), batch_size=TOKENS_AT_ONCE)
    return tops.reshape(batch.inputs.shape)
