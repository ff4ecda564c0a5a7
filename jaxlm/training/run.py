"""A whole run: plan it, take the workdir, train."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from jaxlm.errors import Interrupted, TrainingError, UserError, require
from jaxlm.models import family_name
from jaxlm.parallel import hosts
from jaxlm.parallel.idle_gpu import warn_of_idle_gpu
from jaxlm.parallel.mesh import Mesh, compute_dtype
from jaxlm.store.mirror import mirrored
from jaxlm.store.record import Recipe
from jaxlm.store.workdir import Workdir
from jaxlm.training.compilation.program import explaining_lack_of_memory
from jaxlm.training.hooks import NOTHING, Given
from jaxlm.training.log import History
from jaxlm.training.loop import Trainer
from jaxlm.training.options import RunConfig
from jaxlm.training.plan import Plan, make_plan
from jaxlm.training.trackers import require_installed
from jaxlm.util.buckets import is_url
from jaxlm.util.console import log
from jaxlm.util.full_disk import explaining_full_disk, lack_of_room


class Outcome(NamedTuple):
    plan: Plan
    history: History


def run(
    config: RunConfig,
    path: Path | str,
    *,
    write_report: Callable[[Path], None],
    text: str | None = None,
    stop_after: int | None = None,
    recipe: Recipe | None = None,
    new_data: bool = False,
    given: Given = NOTHING,
) -> Outcome:
    """Starts or continues the run in `path`, which may be a bucket's URL.

    `write_report` is given the run's local folder at the end.
    """
    require(stop_after is None or stop_after >= 0, "stop_after must not be negative.")
    require_installed(config.tracking)
    hosts.require_joined()
    mesh = Mesh(config.parallel.fsdp)
    # On CPUs, hosts must first meet within 30 s of each other, and planning can take longer.
    hosts.barrier()
    with contextlib.ExitStack() as stack:
        if is_url(path):
            mirror = stack.enter_context(mirrored(str(path)))
            workdir = Workdir(mirror.folder, mirror)
        else:
            workdir = Workdir(Path(path))
            hosts.require_shared(workdir.path)
        stack.enter_context(explaining_full_disk(workdir.path))
        # An existing run is locked before it is planned. A new folder is made only once the
        # input is known to be good.
        has_begun = workdir.record() is not None
        if has_begun:
            _lock(workdir, stack)
        plan = make_plan(config, workdir, text, mesh, given, recipe=recipe, new_data=new_data)
        for line in summary(plan, mesh):
            log.info(line)
        warn_of_idle_gpu()
        trainer = Trainer(plan, workdir, mesh)
        if not has_begun:
            _lock(workdir, stack)
            is_free = workdir.record() is None
            require(is_free, f"Another trainer has just used {path}. Run the command again.")
        try:
            with explaining_lack_of_memory(mesh):
                history = trainer.train(stop_after)
        except (Interrupted, TrainingError) as error:
            if lack_of_room(error) is None:
                _conclude(workdir, write_report)
            raise
        with hosts.failing_together(TrainingError(f"The first host could not finish writing {path}.")):
            _conclude(workdir, write_report)
        if hosts.is_primary() and history.best_step == 0 < history.step and config.train.export == "best":
            result = "so model/ holds the initial weights. See train.export."
            log.warning(f"Training never improved on step 0, {result}")
        return Outcome(plan, history)


def summary(plan: Plan, mesh: Mesh) -> list[str]:
    blueprint, train, limits = plan.card.blueprint, plan.config.train, plan.data.limits
    trained = sum(blueprint.shapes[name].size for name in blueprint.trainable)
    model = family_name(blueprint.family)
    if plan.config.model.pretrained:
        model += f" from {plan.config.model.pretrained}"
    model += f", {blueprint.size:,} parameters"
    if trained != blueprint.size:
        model += f" ({trained:,} trained)"
    rows = str(train.batch_size)
    if train.accumulation_steps > 1:
        rows += f" x {train.accumulation_steps}"
    lengths = f"{limits.source_length} + {limits.length}" if limits.source_length else limits.length
    dtype = compute_dtype(train.precision, mesh.device)
    if plan.data.splits.has_sides:
        lengths = f"2 x {lengths}"
    objective = plan.record.config["objective.name"]
    if plan.teacher is not None:
        objective += f", from {plan.config.objective.teacher} ({plan.teacher.card.blueprint.size:,} parameters)"
    return [
        f"Devices: {mesh.describe()}, computing in {dtype}",
        f"Model: {model}, vocabulary {blueprint.config.vocab_size:,}",
        *([] if objective == "next_token" else [f"Objective: {objective}"]),
        *plan.data.describe(),
        f"Steps: {plan.steps:,}, each {rows} rows of {lengths} tokens ({plan.data.batching})",
    ]


def _lock(workdir: Workdir, stack: contextlib.ExitStack) -> None:
    """The first host takes the lock. If it cannot, all hosts stop."""
    with hosts.failing_together(UserError(f"Another trainer is using {workdir.path}.")):
        if hosts.is_primary():
            stack.enter_context(workdir.lock())


def _conclude(workdir: Workdir, write_report: Callable[[Path], None]) -> None:
    if hosts.is_primary():
        write_report(workdir.path)
        if workdir.mirror is not None:
            workdir.mirror.finish()
