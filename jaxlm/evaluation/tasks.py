"""Standard scores, from the tasks of lm-eval. Importing this needs the `eval` extra."""

import contextlib
import os
import random
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from lm_eval import defaults, evaluate
from lm_eval.tasks import TaskManager

from jaxlm.errors import UserError, first_line, require, suggest
from jaxlm.evaluation.lm_eval import Harness
from jaxlm.util import hub, notices

_NO_FORK = "DISABLE_MULTIPROC"


def run_tasks(
    model: Harness,
    names: Sequence[str],
    *,
    include_path: Path | None,
    num_fewshot: int | None,
    max_rows: int,
) -> dict[str, dict[str, Any]]:
    """Each task's metrics. A filter is part of a metric's name: `exact_match,strict-match`."""
    require(names, "No task is named.")
    require(min(max_rows, num_fewshot or 0) >= 0, "max_rows and num_fewshot must not be negative.")
    manager = _manager(names, include_path)
    try:
        with contextlib.redirect_stdout(sys.stderr), notices.Notices(), _process_for_lm_eval():
            loaded = manager.load(list(names))
            for task in loaded["tasks"].values():
                own = task.get_config("num_fewshot")
                keeps_own = num_fewshot is None or own == 0  # a task may forbid examples
                task.set_config("num_fewshot", (own or 0) if keeps_own else num_fewshot)
                task.set_fewshot_seed(defaults.DEFAULT_OTHER_SEED)
            # Not `simple_evaluate`, which runs git and lists the installed packages for its report.
            outcome = evaluate(
                lm=model,
                task_dict=loaded,
                limit=max_rows or None,
                apply_chat_template=model.is_chat,
                fewshot_as_multiturn=True,
                log_samples=False,
                bootstrap_iters=1000,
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
def _process_for_lm_eval() -> Iterator[None]:
    """Seeds the global generators as lm-eval does, since some tasks shuffle their choices.

    It also keeps the bootstrap from forking, which is unsafe beside JAX's threads.
    """
    plain, of_numpy = random.getstate(), np.random.get_state()
    random.seed(defaults.DEFAULT_RANDOM_SEED)
    np.random.seed(defaults.DEFAULT_OTHER_SEED)
    before = os.environ.get(_NO_FORK)
    os.environ[_NO_FORK] = before or "1"
    try:
        yield
    finally:
        random.setstate(plain)
        np.random.set_state(of_numpy)
        if not before:
            del os.environ[_NO_FORK]


def _manager(names: Sequence[str], include_path: Path | None) -> Any:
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
