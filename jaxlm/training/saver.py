"""When checkpoints and model/ are written: in the background, and in order, while training goes on."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxlm.models.params import Params
from jaxlm.parallel import mesh as devices
from jaxlm.store.base_model import BaseModel, frozen_names
from jaxlm.store.checkpoints import Checkpoints
from jaxlm.store.workdir import Workdir
from jaxlm.training.plan import Plan
from jaxlm.training.provenance import run_record
from jaxlm.training.step import TrainState
from jaxlm.training.validate import History
from jaxlm.util.console import log
from jaxlm.weights import checksums
from jaxlm.weights import peft as lora
from jaxlm.weights.export import export, holds_weights, mend_model_card


class Save(NamedTuple):
    state: TrainState
    progress: dict[str, Any]  # a History's fields


class Saver:
    """A save that finds the disk busy waits as a copy on the devices, while there is room for `most_waiting` of those.

    One that would be pruned as soon as the later ones are written is dropped, so the disk's speed never changes which
    checkpoints a run ends with. All hosts must make the same calls.
    """

    def __init__(
        self,
        plan: Plan,
        workdir: Workdir,
        checkpoints: Checkpoints,
        abstract: TrainState,
        most_waiting: int,
        *,
        base: BaseModel | None = None,
        current: Callable[[], Params] = dict,
    ) -> None:
        """With a `base`, checkpoints leave its weights out, and exports take them from the `current` ones."""
        self._plan, self._card, self._options = plan, plan.card, plan.config.train
        self._workdir, self._checkpoints = workdir, checkpoints
        self._base, self._current = base, current
        self._frozen = frozenset() if base is None else frozen_names(plan)
        self._fetched: Params | None = None
        self._abstract = abstract.without(self._frozen)
        self._peft_base = base.for_peft if base is not None and lora.has_peft_form(plan.card) else None
        self._most_waiting = most_waiting
        self._waiting: list[Save] = []
        self._has_just_started = False

    def save(self, state: TrainState, history: History, *, may_wait: bool) -> None:
        """Returns once `state` may be donated. Unless it `may_wait`, the writing of all the saves has then begun."""
        save = Save(state.without(self._frozen), dataclasses.asdict(history))
        self._drop_superseded(save)
        if may_wait and self._most_waiting and (self._waiting or devices.highest(self._checkpoints.is_busy)):
            if len(self._waiting) == self._most_waiting:
                self._write(self._waiting.pop(0))
            self._waiting.append(save._replace(state=_copy(save.state)))
        else:
            self._write_waiting()
            self._write(save)

    def go_on(self, was_busy: bool) -> None:
        """Call it in every step, with whether any host's disk was busy, which may be the news of the step before."""
        is_free = not (was_busy or self._has_just_started)
        self._has_just_started = False
        self._checkpoints.check()
        if is_free and self._waiting:
            self._write(self._waiting.pop(0))

    def finish(self) -> None:
        self._write_waiting()
        self._checkpoints.wait()

    def mend_export(self, state: TrainState, history: History) -> None:
        """Brings model/ up to a checkpoint that has just been restored, and rebuilds it if it is damaged."""
        save = Save(state, dataclasses.asdict(history))
        is_damaged = devices.highest(devices.is_primary() and self._check_export())
        if (write := self._export_job(save)) is not None:
            write()
        was_written = devices.highest(write is not None)
        if is_damaged and not was_written:  # the best step's checkpoint is damaged too
            if (params := self._gathered(state.params)) is not None:
                self._export(params, history.step)
                log.warning(f"{self._workdir.model} now holds the latest step, {history.step}.")
        elif devices.highest(devices.is_primary() and not checksums.has_checksum(self._workdir.model)):
            self._compare_export(save)
        if devices.is_primary():
            mend_model_card(self._card, self._workdir.model)

    def _check_export(self) -> bool:
        """Whether model/ is missing or damaged. If it must be written again, its step is forgotten."""
        workdir = self._workdir
        damage = checksums.run_damage(workdir.path)
        if damage and workdir.model.exists():
            log.warning(f"{damage} Rebuilding {workdir.model} from the checkpoints.")
        lacks_list = (
            not damage and checksums.has_checksum(workdir.model) and not (workdir.model / checksums.LIST).exists()
        )
        lacks_adapter = self._peft_base is not None and not checksums.is_as_listed(workdir.adapter)
        if damage or lacks_list or lacks_adapter or not checksums.is_json(workdir.path / checksums.EXPORTED):
            workdir.note_export(None)
        return damage is not None

    def _compare_export(self, save: Save) -> None:
        """The first release stored no checksum, so only the checkpoint can show that its weights are sound."""
        step = self._wanted_step(save)
        params = self._params_at(step, save)
        if params is not None and not holds_weights(self._card, params, self._workdir.model):
            log.warning(f"{self._workdir.model} differs from the checkpoint of step {step}. Rebuilding it.")
            self._export(params, step)

    def _drop_superseded(self, new: Save) -> None:
        if self._options.keep:
            latest = [*self._waiting, new][-self._options.keep :]
            kept = {save.progress[key] for save in latest for key in ("step", "best_step")}
            self._waiting = [save for save in self._waiting if save.progress["step"] in kept]

    def _write_waiting(self) -> None:
        while self._waiting:
            self._write(self._waiting.pop(0))

    def _write(self, save: Save) -> None:
        self._checkpoints.wait()
        # The export follows the checkpoint, so a model/ with no checkpoint can only mean that they were deleted.
        self._checkpoints.save(save.progress["step"], save.state, save.progress, then=self._export_job(save))
        self._has_just_started = True

    def _export_job(self, save: Save) -> functools.partial[None] | None:
        """What makes model/ hold the step that it should, from memory or from that step's checkpoint."""
        wanted = self._wanted_step(save)
        if not devices.highest(devices.is_primary() and self._workdir.exported_step() != wanted):
            return None
        params = self._params_at(wanted, save)
        return None if params is None else functools.partial(self._export, params, wanted)

    def _wanted_step(self, save: Save) -> int:
        step, best_step = save.progress["step"], save.progress["best_step"]
        return step if self._options.export == "last" or best_step is None else best_step

    def _params_at(self, step: int, save: Save) -> Params | None:
        """None if that step's checkpoint is damaged, and on all hosts but the first."""
        if step == save.progress["step"]:
            return self._gathered(save.state.params)
        if self._checkpoints.verify(step) is None:
            log.warning(f"{self._workdir.model} may not hold the best step, {step}.")
            return None
        return self._gathered(self._checkpoints.restore(step, self._abstract).params)

    def _gathered(self, params: Params) -> Params | None:
        params = self._frozen_on_host() | jax.device_get(devices.gather(params))
        return params if devices.is_primary() else None

    def _frozen_on_host(self) -> Params:
        """Fetched from an accelerator only once. On a CPU fetching is free, and keeping would make a second copy."""
        if self._fetched is not None:
            return self._fetched
        frozen = jax.device_get(devices.gather({name: self._current()[name] for name in sorted(self._frozen)}))
        if jax.default_backend() != "cpu" or jax.process_count() > 1:
            self._fetched = frozen if devices.is_primary() else {}
        return frozen

    def _export(self, params: Params, step: int) -> None:
        self._workdir.note_export(None)
        usage = self._card.usage | {"run": run_record(self._plan, self._workdir.path, step)}
        card = dataclasses.replace(self._card, usage=usage)
        export(card, params, self._workdir.model, dtype=self._options.export_dtype)
        if self._base is not None and self._peft_base is not None:
            has_grown = card.blueprint.config.vocab_size > self._base.vocab_size
            lora.export_adapter(card, params, self._workdir.adapter, self._peft_base, with_tables=has_grown)
        self._workdir.note_export(step)


@jax.jit
def _copy(state: TrainState) -> TrainState:
    return jax.tree.map(jnp.copy, state)
