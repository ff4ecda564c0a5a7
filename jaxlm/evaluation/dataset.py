"""Scores a model on a source: its loss and, for an encoder-decoder, ROUGE."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxlm.data.batch import Shape
from jaxlm.data.layouts import evaluation_batches
from jaxlm.data.options import DataConfig
from jaxlm.data.read import sources
from jaxlm.data.read.documents import Columns, Documents
from jaxlm.data.read.folders import canonical_split
from jaxlm.data.text import chat_format
from jaxlm.data.text.corpus import Corpus
from jaxlm.evaluation import held_out, predictions, rouge
from jaxlm.evaluation.carried import measure_carried
from jaxlm.evaluation.measure import measure
from jaxlm.evaluation.positions import ByPosition
from jaxlm.models.params import Params
from jaxlm.util import notices
from jaxlm.util.arithmetic import ceil_div
from jaxlm.util.console import log
from jaxlm.weights.card import Card

DEFAULT_SEQ_LEN = 512  # for a model that has neither a limit nor a record of its training
LONGEST_DEFAULT = 4096  # however many positions it has
Splits = dict[str, sources.Source]


def usual_length(card: Card) -> int:
    return card.usage.get("seq_len") or min(card.blueprint.abstract.max_positions or DEFAULT_SEQ_LEN, LONGEST_DEFAULT)


def evaluate_source(
    card: Card,
    params: Params,
    config: DataConfig,
    columns: Columns,
    *,
    origin: Path | None,
    batch_size: int,
    carry_state: bool,
    options: Mapping[str, Any],
    by_position: bool = False,
    with_predictions: bool = False,
    splits: Splits | None = None,
) -> dict[str, Any]:
    """Scores `config.train`, or `splits`. `origin` is where the model is from, and `options` are for generating."""
    model = card.blueprint.build(params)
    limits = card.limits(config.seq_len, config.target_len, skip_unseen=True)
    with notices.Notices() as heard:
        documents = _documents(card, config, columns, origin, splits)
        corpus = Corpus.of(documents, card.tokenizer, limits)
    if corpus.has_chats and not card.tokenizer.has_chat_template:
        heard.remarks.append(chat_format.PLAIN_NOTE)
    for line in (f"Evaluating on {corpus.name}: {corpus.describe()}", *heard.remarks):
        log.info(line)

    summaries: dict[str, Any] = {}
    if model.is_encoder_decoder:
        with heard:
            rows = rouge.predict(card, params, documents, limits, {"batch_size": batch_size, **options})
        summaries = rouge.rouge(rows) | {"predictions": rows}
    shape = Shape(limits.length, limits.source_length)
    if with_predictions and not model.is_encoder_decoder:
        summaries = {"predictions": predictions.predict(card, params, corpus, shape, batch_size, options)}
    scored = card.blueprint, params, card.tokenizer
    dtype = model.product_dtype.name
    if carry_state and not (by_position or corpus.is_generated):
        log.info("The state is carried through each document, as in training. A seq_len would restart it.")
        totals = measure_carried(*scored, corpus, batch_size * limits.length, dtype=dtype)
    else:
        rows_needed = ceil_div(int(corpus.lengths.sum()), limits.length) + len(corpus)  # at most
        batches = evaluation_batches(corpus, shape, min(batch_size, rows_needed), pack=model.is_causal)
        positions = ByPosition(limits.length) if by_position else None
        sums = None if positions is None else positions.sums
        totals = measure(*scored, batches, targets=int(corpus.lengths.sum()), dtype=dtype, sums=sums)
        summaries |= {} if positions is None else positions.results()
    means = totals.means()
    result = {name: means[name] for name in ("loss", "perplexity", "bits_per_byte", "accuracy")}
    result |= {"tokens": totals.tokens, "examples": len(corpus)} | means | summaries
    if corpus.unseen_characters:
        result["unseen_characters"] = corpus.unseen_characters
    return result if model.is_causal else result | {"non_causal": True}


def _documents(
    card: Card, config: DataConfig, columns: Columns, origin: Path | None, given: Splits | None
) -> Documents:
    spec = config.train
    seeds = {} if origin is None else held_out.seeds(origin)
    splits = given or sources.open_splits(spec, config.subset, reading=config.reading, subset_key="--subset", **seeds)
    wants_held_out = config.split and canonical_split(config.split) == "validation"
    if wants_held_out and not {config.split, "validation"} & splits.keys() and origin is not None:
        return held_out.first_rows(held_out.RunData.of(origin).held_out(spec, card, given), config.max_rows)
    source = sources.choose_for_scoring(splits, spec, config.split, "--split")
    if not (config.split or given) and origin is not None and held_out.was_trained_on(origin, spec, source):
        notices.warn(f"The model was trained on {spec}. --split=validation scores only the part that was held out.")
    return Documents.of(source, columns, config.max_rows)
