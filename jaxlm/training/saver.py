"""Starts a run, from new or pretrained weights or from its latest checkpoint, and saves it."""

import dataclasses
from typing import Any

import numpy as np

from jaxlm.errors import TrainingError, require
from jaxlm.models.params import TEACHER, Params
from jaxlm.parallel import hosts
from jaxlm.store.bases import reference_to
from jaxlm.store.checkpoints import Checkpoints
from jaxlm.store.metrics import read_metrics
from jaxlm.store.open_model import Needed, Role, open_model
from jaxlm.store.workdir import Workdir
from jaxlm.training.compilation.program import Program
from jaxlm.training.exporter import Exporter
from jaxlm.training.log import History
from jaxlm.training.optimizers import UsersOptimizer, map_slots
from jaxlm.training.plan import Plan
from jaxlm.training.step import Stepper, TrainState
from jaxlm.training.trackers import Trackers
from jaxlm.util.console import log


class Saver:
    """A save goes on in the background, and the next waits for it. All hosts make the same calls."""

    def __init__(self, plan: Plan, workdir: Workdir) -> None:
        """Finds the latest undamaged checkpoint. It writes nothing."""
        self._plan, self._workdir = plan, workdir
        self._has_metrics = bool(read_metrics(workdir.path))
        self.checkpoints = Checkpoints(workdir, plan.config.train.keep, plan.record)
        latest: tuple[int | None, Any] = self.checkpoints.latest() or (None, {})
        self.step, progress = latest  # the step is None until there is a checkpoint
        self.history = History(**progress)
        # The model that has the frozen weights. Without one, the checkpoints have them.
        self._base = None if self.step is None else plan.record.base
        self._teacher = None if self.step is None else plan.record.teacher

    def start(self, program: Program, trackers: Trackers) -> TrainState:
        """The state to train on. The workdir is changed only once that has been read."""
        stepper = program.stepper
        state = self._initial(stepper) if self.step is None else self._saved(stepper, self.step)
        self._rewind(program.kernel_record, trackers)
        self._exporter = Exporter(self._plan, self._workdir, self.checkpoints, self.history, self._base)
        if self.step is not None:
            self._exporter.mend(state)
        return state

    def save(self, state: TrainState) -> None:
        """Saves the history's step, unless that is done. On return, `state` may be donated."""
        step = self.history.step
        if step == self.step:
            return
        self.checkpoints.wait()
        # The export comes second, so a model/ with no checkpoint means that they were deleted.
        then = self._exporter.job(state)
        self.checkpoints.save(step, self._arrays(state), dataclasses.asdict(self.history), then)
        self.step = step

    def _arrays(self, state: TrainState) -> dict[str, Any]:
        """A checkpoint's. Each is named by its path in this tree, such as `optimizer.count`."""
        blueprint = self._plan.card.blueprint
        params = state.trainable if self._base else blueprint.without_teachers(state.params)
        slots = map_slots(blueprint.by_layer, state.optimizer)
        return {"params": blueprint.by_layer(params), "optimizer": slots, "carried": state.carried}

    def _rewind(self, kernels: dict[str, Any] | None, trackers: Trackers) -> None:
        """Makes the workdir that of the run at this step, with nothing from later ones."""
        plan, workdir = self._plan, self._workdir
        step = -1 if self.step is None else self.step
        is_finished = self.history.is_finished(plan)
        hosts.barrier()  # every host has now read what the first is about to change
        kernels = kernels or plan.record.kernels
        record = dataclasses.replace(plan.record, kernels=kernels, base=self._base, teacher=self._teacher)
        if is_finished and plan.earlier is not None:
            # Its record is of the code that trained it, whatever that has since become.
            then = plan.earlier.record
            record = dataclasses.replace(record, model=then.model, optimizer=then.optimizer)
        with hosts.failing_together(TrainingError(f"The first host could not write to {workdir.path}.")):
            if not hosts.is_primary():
                return
            workdir.start(record, plan.card.tokenizer, step)
            self.checkpoints.rewind(step)
            if workdir.mirror is not None:
                workdir.mirror.upload()
            if not is_finished:
                trackers.open(plan.config.tracking, workdir.path, record.to_json(), step + 1)

    def _initial(self, stepper: Stepper) -> TrainState:
        plan, workdir = self._plan, self._workdir
        require(
            not workdir.model.exists(),
            f"{workdir.path} has a model but no checkpoint, so it cannot be continued. Choose "
            f"another workdir, with model.pretrained={workdir.model} to start from those weights.",
        )
        if self._has_metrics:
            log.warning("This run was stopped before its first checkpoint, so it starts again from step 0.")
        weights = {}
        if name := plan.config.model.pretrained:
            stored = plan.pretrained or open_model(name, plan.config.tokenizer.name)
            weights = stored.read(plan.card.blueprint, stepper.place_weight, stepper.frozen_dtype)
            if plan.has_base:
                self._base = reference_to(name, stored, plan.card.blueprint)
        return stepper.initial_state(np.uint32(plan.config.seed), weights, self._read_teacher(stepper))

    def _saved(self, stepper: Stepper, step: int) -> TrainState:
        plan, config, abstract = self._plan, self._plan.config, stepper.abstract
        if plan.earlier is not None:
            plan.earlier.require_steps_ahead(step, plan.record)
        params: Params = {}
        if self._base is not None:  # it may have moved, so the reference is renewed
            base = Needed("base", self._base, config.model.pretrained, config.tokenizer.name)
            self._base, params = base.read(plan.card.blueprint, stepper.place_weight, stepper.frozen_dtype)
        starts_data = self.history.data is None  # then no row has a state to go on from
        if starts_data:
            abstract = abstract._replace(carried=None)
        paths = None
        if isinstance(stepper.optimizer, UsersOptimizer):
            paths = stepper.optimizer.paths(abstract.trainable)

        wanted = self._arrays(abstract)
        wanted["params"] = stepper.placed_shapes(wanted["params"])
        wanted["optimizer"] = map_slots(stepper.placed_shapes, wanted["optimizer"])
        arrays = self.checkpoints.restore(step, wanted, paths)
        params = stepper.stacked(params | arrays["params"] | self._read_teacher(stepper))
        trainable = {name: params.pop(name) for name in abstract.trainable}
        carried = stepper.initial_carried() if starts_data else arrays["carried"]
        if not self.history.is_finished(plan):
            log.info(f"Resuming from step {step}.")
        return TrainState(trainable, params, map_slots(stepper.stacked, arrays["optimizer"]), carried)

    def _read_teacher(self, stepper: Stepper) -> Params:
        """objective.teacher, or the starting model. Either may have moved, as a base may."""
        plan, whole = self._plan, self._plan.card.blueprint
        if whole.teacher is None:
            return {}
        name, tokenizer = plan.config.objective.teacher or plan.config.model.pretrained, plan.config.tokenizer.name

        def place(weight: str, value: np.ndarray) -> Any:
            held = whole.held(TEACHER + weight, value, stepper.frozen_dtype)
            return stepper.place_weight(TEACHER + weight, held)

        if self._teacher is None:
            assert name is not None
            stored = (plan.teacher and plan.teacher.stored) or open_model(name, tokenizer)
            weights = stored.read(whole.teacher, place)
            self._teacher = reference_to(name, stored, whole.teacher)
        else:
            role: Role = "teacher" if plan.teacher else "starting model"
            teacher = Needed(role, self._teacher, name, tokenizer)
            self._teacher, weights = teacher.read(whole.teacher, place)
        return {TEACHER + weight: value for weight, value in weights.items()}
