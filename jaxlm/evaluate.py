"""Scores a model: loss, perplexity, bits per byte, accuracy and an encoder-decoder's ROUGE. Or on lm-eval's tasks."""

import argparse
import itertools
import json
import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from jaxlm import cli
from jaxlm.data.read import sources
from jaxlm.errors import require
from jaxlm.util import notices
from jaxlm.util import process as runtime
from jaxlm.util.files import write_text

MOST_POSITIONS_SHOWN = 24
_DATA_FLAGS = {
    "seq_len": (int, "Tokens scored at once, or the longest source. By default, as in training."),
    "target_len": (int, "An encoder-decoder's longest target."),
    "batch_size": (int, "Rows at once. It does not change the results."),
    "text_column": (str, "The column of plain text. By default, as in training."),
    "input_column": (str, "The column of prompts or sources."),
    "target_column": (str, "The column of completions or targets."),
    "prefix": (str, "Put before each prompt or source. By default, as in training."),
    "subset": (str, "The configuration of a Hub data set."),
    "split": (str, "By default validation, test or train. Of a run's training data, validation is what it held out."),
    "encoding": (str, "Of the files, such as cp1251. By default it is detected."),
    "max_rows": (int, "Score only the first rows."),
}
_TASK_FLAGS = ("include_path", "num_fewshot")
_SHARED_FLAGS = ("seq_len", "max_rows", "batch_size")


def _parser() -> cli.Parser:
    parser = cli.Parser("evaluate", __doc__)
    parser.add_model()
    parser.add_loading_options()
    parser.add_argument("--data", help="A file, glob, folder, saved or Hub data set, built-in corpus or task.")
    for name, (kind, meaning) in _DATA_FLAGS.items():
        parser.add_argument(f"--{name}", type=kind, metavar="N" if kind is int else "X", help=meaning)
    parser.add_argument("--predictions", type=cli.path, metavar="FILE", help="Write the model's answers as JSONL.")
    parser.add_switch("--by_position", "Also score each position. With --seq_len, beyond the trained length too.")
    parser.add_argument("--tasks", metavar="A,B", help="Tasks of lm-eval, in place of --data. Needs the `eval` extra.")
    parser.add_argument("--include_path", metavar="DIR", help="A folder of task files of your own.")
    parser.add_argument("--num_fewshot", type=int, metavar="N", help="Solved examples before each of a task's prompts.")
    parser.add_switch("--chat", "Put pairs, or a task's prompts, in the chat template.")
    parser.set_defaults(chat=None)
    parser.add_switch("--json", "Print one JSON object.")
    parser.add_generation_options(without=_DATA_FLAGS)
    return parser


@cli.command
def main(argv: Sequence[str]) -> None:
    args, model_options = _parser().parse(argv, "model")
    given = {name: x for name in (*_DATA_FLAGS, *_TASK_FLAGS, "chat") if (x := vars(args).pop(name)) is not None}
    require((args.data is None) != (args.tasks is None), "Give either --data or --tasks.")
    if args.tasks is None:
        _check_data_flags(args, given)
    else:
        _check_task_flags(args, given)
    given |= cli.generation_options(args)
    runtime.cache_compilations()

    from jaxlm.api import load

    lm = load(args.model, tokenizer=args.tokenizer, dtype=args.dtype, **model_options)
    result: dict[str, Any]
    if args.tasks is not None:
        result = lm.evaluate_tasks(args.tasks, **given)
    else:
        result = lm.evaluate(args.data, by_position=args.by_position, predictions=bool(args.predictions), **given)
        rows: Any = result.pop("predictions", [])
        if args.predictions:
            write_text(args.predictions, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
    if args.json:
        cli.print_json(result)
    elif args.tasks is None:
        columns: list[Any] = [result.pop(f"{name}_by_position", []) for name in ("tokens", "loss", "accuracy")]
        _print_table(result)
        if args.by_position:
            _print_positions(*columns)
    else:
        _print_table({f"{task} {name}": value for task in result for name, value in result[task].items()})


def _check_data_flags(args: argparse.Namespace, given: Collection[str]) -> None:
    for name in _TASK_FLAGS:
        require(name not in given, f"--{name} needs --tasks.")
    if args.predictions:
        require(args.predictions.parent.is_dir() and not args.predictions.is_dir(), f"Cannot write {args.predictions}.")
        with notices.Notices(quiet=True):
            data = map(Path.resolve, sources.local_files(args.data))
        require(args.predictions.resolve() not in data, "--predictions would replace the data.")


def _check_task_flags(args: argparse.Namespace, given: Collection[str]) -> None:
    require(not args.predictions, "--predictions needs --data.")
    require(not args.by_position, "--by_position needs --data.")
    for name in _DATA_FLAGS:
        require(name not in given or name in _SHARED_FLAGS, f"--{name} needs --data. A task has its own.")
    from jaxlm.evaluation.tasks import require_installed

    require_installed()


def _print_table(result: dict[str, Any]) -> None:
    note = " (non-causal: the router reads ahead)" if result.pop("non_causal", False) else ""
    width = max([16, *map(len, result)])
    for name, value in result.items():
        values = value if isinstance(value, list) else [value]
        shown = " ".join(f"{x:.4f}" if isinstance(x, float) else f"{x:,}" for x in values)
        print(f"{name:<{width}} {shown}{note if name == 'perplexity' else ''}")


def _print_positions(counts: list[int], losses: list[float], accuracies: list[float]) -> None:
    """Each position that has targets or, if those are many, spans that double in length. They count from 1."""
    scored = [i for i, count in enumerate(counts) if count]
    spans = itertools.groupby(scored, int.bit_length if len(scored) > MOST_POSITIONS_SHOWN else None)
    print(f"\n{'tokens read':<16}{'targets':>12}{'loss':>10}{'accuracy':>10}")
    for span in (list(group) for _, group in spans):
        label = f"{span[0] + 1:,}" if len(span) == 1 else f"{span[0] + 1:,} to {span[-1] + 1:,}"
        targets = sum(counts[i] for i in span)
        loss, accuracy = (sum(means[i] * counts[i] for i in span) / targets for means in (losses, accuracies))
        print(f"{label:<16}{targets:>12,}{loss:>10.4f}{accuracy:>10.4f}")


if __name__ == "__main__":
    sys.exit(main())
