"""Where a run starts: from new or pretrained weights, or from its latest checkpoint."""

import dataclasses
import math
from typing import Any

import numpy as np

from jaxlm.errors import TrainingError, require
from jaxlm.models.params import TEACHER, Params
from jaxlm.parallel import hosts
from jaxlm.store.bases import reference_to
from jaxlm.store.checkpoints import Checkpoints
from jaxlm.store.metrics import read_metrics
from jaxlm.store.open_model import START_ROLE, TEACHER_ROLE, open_model, read_reference
from jaxlm.store.record import Reference
from jaxlm.store.workdir import Workdir
from jaxlm.training.optimizers import UsersOptimizer
from jaxlm.training.plan import Plan
from jaxlm.training.step import Stepper, TrainState
from jaxlm.training.trackers import Trackers
from jaxlm.util.console import log


@dataclasses.dataclass
class History:
    """All that a checkpoint holds beside the arrays. It is JSON."""

    step: int = 0
    data: dict[str, Any] | None = None  # the state of the batches' iterator
    best_step: int | None = None
    best_loss: float | None = None
    tokens: int = 0  # targets trained on
    flops: int | None = None  # None until a step has counted them
    seconds: float = 0.0
    skipped: int = 0  # updates, for their non-finite gradients
    skipped_in_a_row: int = 0
    window: dict[str, Any] = dataclasses.field(default_factory=dict)  # sums since the last line
    since_best: int = 0  # evaluations

    def note_loss(self, loss: float | None, tries_patience: bool) -> None:
        """Takes this step's validation loss. A NaN is never the best."""
        best = math.inf if self.best_loss is None else self.best_loss
        if loss is not None and loss < best:
            self.best_step, self.best_loss, self.since_best = self.step, loss, 0
        elif tries_patience:
            self.since_best += 1

    def is_out_of_patience(self, patience: int) -> bool:
        return 0 < patience <= self.since_best

    def is_finished(self, plan: Plan) -> bool:
        return self.step >= plan.steps or self.is_out_of_patience(plan.config.train.patience)


class Start:
    """Finds the latest undamaged checkpoint. Nothing is written until `rewind`."""

    def __init__(self, plan: Plan, workdir: Workdir) -> None:
        self._plan, self._workdir = plan, workdir
        self._has_metrics = bool(read_metrics(workdir.path))
        self.checkpoints = Checkpoints(workdir, plan.config.train.keep, plan.record)
        latest: tuple[int | None, Any] = self.checkpoints.latest() or (None, {})
        self.step, progress = latest  # the step is None for a new run
        self.history = History(**progress)
        # The model that has the frozen weights. Without one, the checkpoints have them.
        self.base = None if self.step is None else plan.record.base
        self.teacher = None if self.step is None else plan.record.teacher

    def restore(self, stepper: Stepper) -> TrainState:
        return self._initial(stepper) if self.step is None else self._saved(stepper, self.step)

    def rewind(self, kernels: dict[str, Any] | None, trackers: Trackers) -> None:
        """Makes the workdir that of the run at this step, with nothing from later ones."""
        plan, workdir = self._plan, self._workdir
        step = -1 if self.step is None else self.step
        is_finished = self.history.is_finished(plan)
        hosts.barrier()  # every host has now read what the first is about to change
        record = plan.record_at_start(kernels=kernels, base=self.base, teacher=self.teacher, is_finished=is_finished)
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
                self.base = reference_to(name, stored, plan.card.blueprint)
        return stepper.initial_state(np.uint32(plan.config.seed), weights, self._read_teacher(stepper))

    def _saved(self, stepper: Stepper, step: int) -> TrainState:
        plan, abstract, blueprint = self._plan, stepper.abstract, self._plan.card.blueprint
        if plan.earlier is not None:
            plan.earlier.require_steps_ahead(step, plan.record)
        if self.base is None:
            own = blueprint.by_layer(blueprint.without_teachers(abstract.params))
            params, wanted = {}, stepper.placed_shapes(own)
        else:
            params, wanted = self._read_base(self.base, stepper), abstract.trainable
        starts_data = self.history.data is None  # then no row has a state to go on from
        if starts_data:
            abstract = abstract._replace(carried=None)
        paths = None
        if isinstance(stepper.optimizer, UsersOptimizer):
            paths = stepper.optimizer.paths(abstract.trainable)

        arrays = self.checkpoints.restore(step, stored_arrays(wanted, abstract), paths)
        params |= arrays["params"] | self._read_teacher(stepper)
        trainable = {name: params.pop(name) for name in abstract.trainable}
        carried = stepper.initial_carried() if starts_data else arrays["carried"]
        if not self.history.is_finished(plan):
            log.info(f"Resuming from step {step}.")
        return TrainState(trainable, stepper.stacked(params), arrays["optimizer"], carried)

    def _read_base(self, base: Reference, stepper: Stepper) -> Params:
        """It may have moved, so the reference is renewed."""
        config = self._plan.config
        self.base, weights = read_reference(
            base,
            config.model.pretrained or base.name,
            self._plan.card.blueprint,
            config.tokenizer.name,
            stepper.place_weight,
            stepper.frozen_dtype,
        )
        return weights

    def _read_teacher(self, stepper: Stepper) -> Params:
        """objective.teacher, or the starting model. Either may have moved, as a base may."""
        plan, whole = self._plan, self._plan.card.blueprint
        if whole.teacher is None:
            return {}
        name, tokenizer = plan.config.objective.teacher or plan.config.model.pretrained, plan.config.tokenizer.name

        def place(weight: str, value: np.ndarray) -> Any:
            held = whole.held(TEACHER + weight, value, stepper.frozen_dtype)
            return stepper.place_weight(TEACHER + weight, held)

        if self.teacher is None:
            assert name is not None
            stored = (plan.teacher and plan.teacher.stored) or open_model(name, tokenizer)
            weights = stored.read(whole.teacher, place)
            self.teacher = reference_to(name, stored, whole.teacher)
        else:
            role = TEACHER_ROLE if plan.teacher else START_ROLE
            found = self.teacher, name or self.teacher.name, whole.teacher, tokenizer
            self.teacher, weights = read_reference(*found, place, "float32", role)
        return {TEACHER + weight: value for weight, value in weights.items()}


def stored_arrays(params: Params, state: TrainState) -> dict[str, Any]:
    """A checkpoint's arrays. Each is named by its path in this tree, such as `optimizer.count`."""
    return {"params": params, "optimizer": state.optimizer, "carried": state.carried}
