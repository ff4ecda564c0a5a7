"""Standard scores, from the tasks of lm-eval."""

import contextlib
import importlib.util
import random
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxlm.errors import UserError, first_line, require, suggest
from jaxlm.models.params import Params
from jaxlm.util import hub, notices
from jaxlm.weights.card import Card


def require_installed() -> None:
    require(importlib.util.find_spec("lm_eval"), "Tasks need lm-eval. Install jaxlm's `eval` extra.")


def run_tasks(
    card: Card,
    params: Params,
    names: Sequence[str],
    *,
    window: int,
    include_path: Path | None,
    num_fewshot: int | None,
    max_rows: int,
    chat: bool,
    options: Mapping[str, Any],
) -> dict[str, dict[str, Any]]:
    """Each task's metrics. A filter is part of a metric's name: `exact_match,strict-match`."""
    if card.blueprint.family.is_encoder_decoder:
        raise UserError("Tasks are for decoders, and this is an encoder-decoder.")
    require(names, "No task is named.")
    require(min(max_rows, num_fewshot or 0) >= 0, "max_rows and num_fewshot must not be negative.")
    require_installed()
    from lm_eval import simple_evaluate

    from jaxlm.evaluation.lm_eval import Harness

    manager = _manager(names, include_path)
    model = Harness(card, params, window, chat=chat, options=options)
    try:
        with contextlib.redirect_stdout(sys.stderr), notices.Notices(), _restoring_generators():
            outcome = simple_evaluate(
                model,
                tasks=list(names),
                task_manager=manager,
                num_fewshot=num_fewshot,
                limit=max_rows or None,
                apply_chat_template=chat,
                log_samples=False,
                bootstrap_iters=1000,
                torch_random_seed=None,
            )
    except UserError:
        raise
    except Exception as error:  # a task is a user's file, a download and templates
        reason = f"{type(error).__name__}: {first_line(error)}"
        if hub.network_cause(error):
            reason = hub.explain(error)
        raise UserError(f"lm-eval could not run {', '.join(names)}: {reason}") from error
    model.encoder.report_lost_characters("the tasks")
    return {task: _metrics(values) for task, values in outcome["results"].items()}


@contextlib.contextmanager
def _restoring_generators() -> Iterator[None]:
    """lm-eval seeds the process's own, since some tasks shuffle their choices with them."""
    plain, of_numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(plain)
        np.random.set_state(of_numpy)


def _manager(names: Sequence[str], include_path: Path | None) -> Any:
    from lm_eval.tasks import TaskManager

    folder = None if include_path is None else str(include_path)
    if include_path is not None:  # listing lm-eval's own thousands of tasks takes many seconds
        require(include_path.is_dir(), f"There is no folder of tasks at {folder}.")
        manager = TaskManager(include_path=folder, include_defaults=False)
        if set(names) <= set(manager.all_subtasks):
            return manager
    manager = TaskManager(include_path=folder)
    for name in names:
        if name not in (known := manager.all_tasks):
            raise UserError(f"lm-eval has no task {name!r}. {suggest(name, known)[:200]}")
    return manager


def _metrics(values: Mapping[str, Any]) -> dict[str, Any]:
    numbers = {name: x for name, x in values.items() if "," in name and not isinstance(x, str)}
    return {name.removesuffix(",none"): x for name, x in numbers.items()}
