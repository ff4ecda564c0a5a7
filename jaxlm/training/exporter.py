"""Keeps a run's model/ and adapter/ at the step that they should hold."""

import functools
from collections.abc import Callable
from pathlib import Path

import jax

from jaxlm.models.params import Params
from jaxlm.parallel import hosts
from jaxlm.store.bases import base_of, name_for_peft
from jaxlm.store.checkpoints import Checkpoints
from jaxlm.store.open_model import saved_usage
from jaxlm.store.record import Reference
from jaxlm.store.workdir import Workdir
from jaxlm.training.log import History
from jaxlm.training.plan import Plan
from jaxlm.training.provenance import with_training_summary
from jaxlm.training.step import TrainState
from jaxlm.util.console import log
from jaxlm.util.files import read_json
from jaxlm.weights import checksums, peft
from jaxlm.weights.export import export, holds_weights, mend_readme
from jaxlm.weights.tensors import ADAPTER_CONFIG


class Exporter:
    """All hosts make the same calls, and the first writes. `state` is at `history.step`."""

    def __init__(
        self, plan: Plan, workdir: Workdir, checkpoints: Checkpoints, history: History, base: Reference | None
    ) -> None:
        self._plan, self._card, self._workdir = plan, plan.card, workdir
        self._checkpoints, self._history, self._base = checkpoints, history, base
        self._fetched: Params | None = None
        dtype = plan.config.train.export_dtype
        self._dtype = plan.card.dtype if dtype == "source" else dtype
        self._peft_base = None
        if base is not None and peft.has_peft_form(plan.card):
            self._peft_base = name_for_peft(base, workdir)

    def job(self, state: TrainState) -> Callable[[], None] | None:
        """What makes model/ hold the step that it should, if it does not. It outlives `state`."""
        step = self._wanted_step()
        if hosts.first_host_says(lambda: self._workdir.exported_step() == step):
            return None
        params = self._params_at(step, state)
        return None if params is None else functools.partial(self._export, params, step)

    def mend(self, state: TrainState) -> None:
        """Brings model/ up to a checkpoint that has just been restored, or rebuilds it."""
        step, folder = self._history.step, self._workdir.model
        is_damaged = hosts.first_host_says(self._check_export)
        if (write := self.job(state)) is not None:
            write()
        was_written = hosts.any_host(write is not None)
        if is_damaged and not was_written:  # the best step's checkpoint is damaged too
            if (params := self._params_at(step, state)) is not None:
                self._export(params, step)
                log.warning(f"{folder} now holds the latest step, {step}.")
        elif not hosts.first_host_says(lambda: checksums.has_checksum(folder)):
            self._compare_export(state)
        if hosts.is_primary():
            mend_readme(self._card, folder, saved_usage(folder, folder))

    def _check_export(self) -> bool:
        """Whether model/ is missing or damaged. If it must be rewritten, its step is forgotten."""
        workdir, model = self._workdir, self._workdir.model
        damage = checksums.run_damage(workdir.path)
        if damage and model.exists():
            log.warning(f"{damage} Rebuilding {model} from the checkpoints.")
        if (
            damage
            or (checksums.has_checksum(model) and not (model / checksums.LIST).exists())
            or (self._peft_base is not None and not self._is_adapter_current())
            or read_json(model / "config.json").get("dtype", "float32") != self._dtype
            or not checksums.is_json(workdir.path / checksums.EXPORTED)
        ):
            workdir.note_export(None)
        return damage is not None

    def _is_adapter_current(self) -> bool:
        """Whether it is whole and names its base's place. A Hub id that a user gave it may stay."""
        folder = self._workdir.adapter
        if not (checksums.is_as_listed(folder) and checksums.is_json(folder / ADAPTER_CONFIG)):
            return False
        name = str(read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path"))
        is_path = name.startswith(".") or Path(name).is_absolute()
        return name == self._peft_base or (self._base == self._plan.record.base and not is_path)

    def _compare_export(self, state: TrainState) -> None:
        """Where model/ has no checksum, only the checkpoint can show that its weights are sound."""
        step, folder = self._wanted_step(), self._workdir.model
        params = self._params_at(step, state)
        if params is not None and not holds_weights(self._card, params, folder):
            log.warning(f"{folder} differs from the checkpoint of step {step}. Rebuilding it.")
            self._export(params, step)

    def _wanted_step(self) -> int:
        history = self._history
        if self._plan.config.train.export == "last" or history.best_step is None:
            return history.step
        return history.best_step

    def _params_at(self, step: int, state: TrainState) -> Params | None:
        """On the first host. None on the others, and if that step's checkpoint is damaged."""
        trainable, by_layer = state.trainable, self._card.blueprint.by_layer
        if step != self._history.step:
            if self._checkpoints.verify(step) is None:
                log.warning(f"{self._workdir.model} may not hold the best step, {step}.")
                return None
            trainable = self._checkpoints.restore(step, {"params": by_layer(trainable)})["params"]
        params = self._frozen_on_host(state) | by_layer(jax.device_get(hosts.gather(trainable)))
        return params if hosts.is_primary() else None

    def _frozen_on_host(self, state: TrainState) -> Params:
        """Fetched only once. But on a CPU fetching is free, and keeping would make a second copy."""
        if self._fetched is not None:
            return self._fetched
        blueprint = self._card.blueprint
        frozen = blueprint.by_layer(jax.device_get(hosts.gather(blueprint.without_teachers(state.frozen))))
        if jax.default_backend() != "cpu" or jax.process_count() > 1:
            self._fetched = frozen if hosts.is_primary() else {}
        return frozen

    def _export(self, params: Params, step: int) -> None:
        workdir = self._workdir
        workdir.note_export(None)
        card = with_training_summary(self._plan, workdir.path, step)
        export(card, params, workdir.model, dtype=self._dtype, is_scored=True)
        if self._base is not None and self._peft_base is not None:
            card = card.with_usage(adapts=base_of(self._base, card.blueprint))
            is_rounded = self._plan.config.model.frozen_dtype not in ("auto", "float32", card.dtype)
            base = self._peft_base, self._base.commit
            peft.export_adapter(card, params, workdir.adapter, *base, is_rounded=is_rounded)
        workdir.note_export(step)
