"""Scores a model: loss, perplexity, bits per byte, accuracy and ROUGE, or lm-eval's tasks."""

import argparse
import itertools
import json
import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxlm import cli
from jaxlm.data.read import sources
from jaxlm.errors import require
from jaxlm.evaluation import require_lm_eval
from jaxlm.util import notices, process
from jaxlm.util.console import log, table
from jaxlm.util.files import finite, write_text

if TYPE_CHECKING:
    from jaxlm.api import LanguageModel

MOST_POSITIONS_SHOWN = 24
_DATA_FLAGS = {
    "seq_len": (int, "Tokens scored at once, or the longest source. By default, as in training."),
    "target_len": (int, "An encoder-decoder's longest target."),
    "batch_size": (int, "Rows at once. It does not change the results."),
    "text_column": (str, "The column of plain text. By default, as in training."),
    "input_column": (str, "The column of prompts or sources."),
    "target_column": (str, "The column of completions or targets. Repeat it for more references of ROUGE."),
    "prefix": (str, "Put before each prompt or source. By default, as in training."),
    "subset": (str, "The configuration of a Hub data set."),
    "split": (str, "By default validation, test or train. A run's validation is what it held out."),
    "encoding": (str, "Of the files, such as cp1251. By default it is detected."),
    "token_dtype": (str, "Of a .bin file with no header, such as uint32. By default, as in training."),
    "max_rows": (int, "Score only the first rows."),
}
_TASK_FLAGS = ("include_path", "num_fewshot", "think_end_token")
_SHARED_FLAGS = ("seq_len", "max_rows", "batch_size")


def _parser() -> cli.Parser:
    parser = cli.Parser("evaluate", __doc__)
    add = parser.add_argument
    parser.add_model()
    parser.add_loading_options()
    add("--data", help="A file, glob, folder, saved or Hub data set, built-in corpus or task.")
    for name, (kind, meaning) in _DATA_FLAGS.items():
        action = "append" if name == "target_column" else "store"
        add(f"--{name}", action=action, type=kind, metavar="N" if kind is int else "X", help=meaning)
    add("--predictions", type=cli.path, metavar="FILE", help="Write the model's answers as JSONL.")
    parser.add_switch("--by_position", "Also score each position. With --seq_len, beyond the trained length too.")
    add("--tasks", metavar="A,B", help="Tasks of lm-eval, in place of --data. Needs the `eval` extra.")
    add("--include_path", metavar="DIR", help="A folder of task files of your own.")
    add("--num_fewshot", type=int, metavar="N", help="Solved examples before each prompt of a task.")
    add("--think_end_token", metavar="X", help="A task scores what is written after it. By default </think>.")
    parser.add_template_option()
    parser.add_switch("--chat", "Put pairs, or a task's prompts, in the chat template.")
    parser.set_defaults(chat=None)
    parser.add_switch("--json", "Print one JSON object.")
    parser.add_generation_options(without=_DATA_FLAGS)
    return parser


@cli.command
def main(argv: Sequence[str]) -> None:
    args, model_options = _parser().parse(argv, "model")
    flags = {name: vars(args).pop(name) for name in (*_DATA_FLAGS, *_TASK_FLAGS, "chat")}
    given = {name: value for name, value in flags.items() if value is not None}
    require((args.data is None) != (args.tasks is None), "Give either --data or --tasks.")
    if args.tasks is None:
        _check_data_flags(args, given)
    else:
        _check_task_flags(args, given)
    given |= cli.generation_options(args)
    given["template_options"] = dict(args.template_option)
    process.cache_compilations()
    lm = _load(args, model_options)
    result: dict[str, Any]
    if args.tasks is not None:
        result = lm.evaluate_tasks(args.tasks, **given)
    else:
        given |= {"by_position": args.by_position, "predictions": bool(args.predictions)}
        result = lm.evaluate(args.data, **given)
        rows = finite(result.pop("predictions", []))
        if args.predictions:
            lines = (json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows)
            write_text(args.predictions, "".join(lines))
    if args.json:
        cli.print_json(result)
    elif args.tasks is None:
        columns: list[Any] = [result.pop(f"{x}_by_position", []) for x in ("tokens", "loss", "accuracy")]
        _print_table(result)
        if args.by_position:
            _print_positions(*columns)
    else:
        _print_table({f"{task} {name}": x for task in result for name, x in result[task].items()})


def _check_data_flags(args: argparse.Namespace, given: Collection[str]) -> None:
    for name in _TASK_FLAGS:
        require(name not in given, f"--{name} needs --tasks.")
    if file := args.predictions:
        require(file.parent.is_dir() and not file.is_dir(), f"Cannot write {file}.")
        with notices.Notices(quiet=True):
            data = map(Path.resolve, sources.local_files(args.data))
        require(file.resolve() not in data, "--predictions would replace the data.")


def _check_task_flags(args: argparse.Namespace, given: Collection[str]) -> None:
    require(not args.predictions, "--predictions needs --data.")
    require(not args.by_position, "--by_position needs --data.")
    for name in (name for name in _DATA_FLAGS if name not in _SHARED_FLAGS):
        require(name not in given, f"--{name} needs --data. A task has its own.")
    require_lm_eval()


def _load(args: argparse.Namespace, options: dict[str, Any]) -> "LanguageModel":
    """By default in the precision that training would take here. It says which."""
    from jaxlm.api import load
    from jaxlm.ops import kernels
    from jaxlm.parallel.mesh import compute_dtype

    is_left_open = args.dtype == "auto" and not kernels.matmul_precision()
    dtype = compute_dtype("auto") if is_left_open else args.dtype
    lm = load(args.model, tokenizer=args.tokenizer, dtype=dtype, **options)
    precision = lm.model.product_dtype.name
    with kernels.inference(precision):
        if precision == "float32" and kernels.may_round_to_bfloat16():
            precision = "float32 weights, TF32 products and attention in bfloat16"
    log.info(f"Precision: {precision}" + (", from int8 weights" if dtype == "int8" else ""))
    return lm


def _print_table(result: dict[str, Any]) -> None:
    note = " (non-causal: the router reads ahead)" if result.pop("non_causal", False) else ""
    rows = []
    for name, value in result.items():
        values = value if isinstance(value, list) else [value]
        shown = " ".join(f"{x:.4f}" if isinstance(x, float) else f"{x:,}" for x in values)
        rows.append((name, shown + note if name == "perplexity" else shown))
    print(table(rows))


def _print_positions(counts: list[int], losses: list[float], accuracies: list[float]) -> None:
    """Each position that has targets or, if those are many, spans that double in length."""
    scored = [i for i, count in enumerate(counts) if count]
    span_of = int.bit_length if len(scored) > MOST_POSITIONS_SHOWN else None
    rows = [("tokens read", "targets", "loss", "accuracy")]
    for span in (list(group) for _, group in itertools.groupby(scored, span_of)):
        label = f"{span[0] + 1:,}" if len(span) == 1 else f"{span[0] + 1:,} to {span[-1] + 1:,}"
        targets = sum(counts[i] for i in span)
        loss = sum(losses[i] * counts[i] for i in span) / targets
        accuracy = sum(accuracies[i] * counts[i] for i in span) / targets
        rows.append((label, f"{targets:,}", f"{loss:.4f}", f"{accuracy:.4f}"))
    print("\n" + table(rows, right=(1, 2, 3)))


if __name__ == "__main__":
    sys.exit(main())
