"""Scores a model on a source: its loss and, for an encoder-decoder, ROUGE."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxlm.data.batch import Shape
from jaxlm.data.options import DataConfig
from jaxlm.data.packing import evaluation_batches
from jaxlm.data.read import shards, sources
from jaxlm.data.read.columns import Columns, Document
from jaxlm.data.read.documents import Documents
from jaxlm.data.read.folders import canonical_split
from jaxlm.data.text import chat_format
from jaxlm.data.text.corpus import Corpus
from jaxlm.errors import UserError, require
from jaxlm.evaluation import predictions, rouge
from jaxlm.evaluation.held_out import RunData, Splits
from jaxlm.evaluation.measure import ACCELERATOR_BATCH_TOKENS, carried_batches, measure, scorer
from jaxlm.models.params import Params
from jaxlm.objectives.next_token import NextToken
from jaxlm.ops import kernels
from jaxlm.util import notices
from jaxlm.util.arithmetic import ceil_div
from jaxlm.util.console import log
from jaxlm.weights.card import Card

DEFAULT_SEQ_LEN = 512  # for a model that has neither a limit nor a record of its training
LONGEST_DEFAULT = 4096  # however many positions it has
DEFAULT_ROWS = 8  # in a batch: on a CPU, and wherever text is generated


def usual_length(card: Card) -> int:
    positions = card.blueprint.abstract.max_positions
    return card.usage.seq_len or min(positions or DEFAULT_SEQ_LEN, LONGEST_DEFAULT)


def stretched(card: Card, length: int) -> Card:
    """The card with room for `length` tokens, unless a table of positions stands in the way."""
    blueprint, most = card.blueprint, card.blueprint.abstract.max_positions
    if most is None or length <= most or not hasattr(blueprint.config, "max_positions"):
        return card
    longer = blueprint.with_options(max_positions=length)
    if longer.shapes != blueprint.shapes:
        return card
    log.info(f"Reading {length:,} tokens at once, though the model was made for {most:,}.")
    return dataclasses.replace(card, blueprint=longer)


def evaluate_source(
    card: Card,
    params: Params,
    config: DataConfig,
    columns: Columns,
    *,
    run: RunData | None = None,
    batch_size: int | None,
    carry_state: bool,
    options: Mapping[str, Any],
    by_position: bool,
    with_predictions: bool,
    splits: Splits | None,
    template_options: Mapping[str, Any] | None,
) -> dict[str, Any]:
    """Scores `config.train`, or `splits`. `run` made the model, and `options` are for generating.

    `columns.also` hold more references, for ROUGE.
    """
    model = card.blueprint.abstract
    limits = card.limits(config.seq_len, config.target_len, skip_unseen=True)
    with notices.Notices() as heard:
        documents = _documents(card, config, columns, run, splits)
        if documents.shards and (keys := ", ".join(shards.keys_for_text(config))):
            raise UserError(f"{documents.name} holds token shards, which these cannot apply to: {keys}.")
        if template_options:
            documents = _with_options(documents, template_options)
        corpus = Corpus.of(documents, card.tokenizer, limits)
    require(corpus.has_chats or not template_options, f"{corpus.name} has no chats to give a template's options to.")
    if corpus.has_chats and not card.tokenizer.has_chat_template:
        heard.remarks.append(chat_format.PLAIN_NOTE)
    for line in (f"Evaluating on {corpus.name}: {corpus.describe()}", *heard.remarks):
        log.info(line)

    shape = Shape(limits.length, limits.source_length)
    written: dict[str, Any] = {}
    rows = batch_size or DEFAULT_ROWS
    has_rouge = model.is_encoder_decoder or bool(columns.also)
    generates = has_rouge or (with_predictions and corpus.has_pairs and not corpus.is_generated)
    unused = f"{', '.join(options)} would have no use: only predictions for pairs and chats are generated."
    require(generates or not options, unused)
    with heard:
        if generates:
            options = {"batch_size": rows, **options}
            lines = predictions.written(card, params, documents.read(), limits, options, columns.also)
            written = (rouge.rouge(lines) if has_rouge else {}) | {"predictions": lines}
        elif with_predictions:
            written = {"predictions": predictions.top_tokens(card, params, documents, corpus, limits)}

    if batch_size is None and kernels.platform() != "cpu":
        rows = max(ACCELERATOR_BATCH_TOKENS // (shape.length + shape.source_length), 1)
    result = _scores(card, params, corpus, shape, rows, carry_state, by_position) | written
    if corpus.unseen_characters:
        result["unseen_characters"] = corpus.unseen_characters
    return result if model.is_causal else result | {"non_causal": True}


def _with_options(documents: Documents, options: Mapping[str, Any]) -> Documents:
    """The template's options win over those of a row."""

    def changed(document: Document) -> Document:
        if (chat := document.chat) is None:
            return document
        return document._replace(chat=chat._replace(options={**chat.options, **options}))

    return documents.part(documents.name, repr(options), lambda: map(changed, documents.read()))


def _scores(
    card: Card,
    params: Params,
    corpus: Corpus,
    shape: Shape,
    rows: int,
    carry_state: bool,
    by_position: bool,
) -> dict[str, Any]:
    model, targets = card.blueprint.build(params), int(corpus.lengths.sum())
    if carry_state and not (by_position or corpus.is_generated):
        log.info("The hidden state is carried through each document. With --seq_len=N it is reset every N tokens.")
        batches, state = carried_batches(corpus, rows * shape.length), model.initial_state(1, 0)
    else:
        rows = min(rows, ceil_div(targets, shape.length) + len(corpus))  # no more can be filled
        batches, state = evaluation_batches(corpus, shape, rows, pack=model.is_causal), None
    objective = NextToken(positions=shape.length if by_position else 0)
    sums = scorer(objective, card.blueprint, params, model.product_dtype.name)
    totals = measure(sums, batches, card.tokenizer, targets, state)
    positions = _by_position(*totals.sums.pop("by_position")[0]) if by_position else {}
    means = totals.means()
    first = {name: means[name] for name in ("loss", "perplexity", "bits_per_byte", "accuracy")}
    return first | {"tokens": totals.tokens, "examples": len(corpus)} | means | positions


def _by_position(counts: list[float], losses: list[float], hits: list[float]) -> dict[str, Any]:
    """Entry i is of the targets that follow i + 1 tokens. Where there are none, a mean is None."""
    counts = np.trim_zeros(counts, "b")
    return {
        "loss_by_position": [total / n if n else None for total, n in zip(losses, counts)],
        "accuracy_by_position": [total / n if n else None for total, n in zip(hits, counts)],
        "tokens_by_position": list(map(round, counts)),
    }


def _documents(
    card: Card,
    config: DataConfig,
    columns: Columns,
    run: RunData | None,
    given: Splits | None,
) -> Documents:
    spec, split = config.train, config.split
    options: dict[str, Any] = {"encoding": config.encoding, "token_dtype": config.token_dtype}
    if run:
        options |= {"seed": run.seed, "split_seed": run.config.split_seed}
        if config.token_dtype == "auto":
            options["token_dtype"] = run.config.token_dtype
    splits = given or sources.open_splits(spec, config.subset, subset_key="--subset", **options)
    if split and canonical_split(split) == "validation" and not {split, "validation"} & splits.keys():
        if run is None:
            raise UserError(
                f"{spec} has no split {split!r}. Only a workdir knows which part its run held out: "
                "give the workdir as the model."
            )
        own = Columns.of(run.config, columns.pairs_only)
        is_own = columns.text in ("text", own.text) and columns.target in ("", own.target)
        require(is_own and columns.input in ("", own.input), "The part that a run held out is read from its columns.")
        return run.held_out(spec, card, given, config.max_rows)
    source = sources.choose_for_scoring(splits, spec, split, "--split")
    if run and not (split or given) and run.trained_on(spec, source):
        cure = "--split=validation scores only the part that was held out."
        notices.warn(f"The model was trained on {spec}. {cure}")
    return Documents.of(source, columns, config.max_rows)
