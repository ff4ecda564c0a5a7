"""A plan's step, compiled for its devices: which kernels it has, and whether it fits."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax

from jaxlm.data.batch import Batch, Shape, collate
from jaxlm.errors import TrainingError, UserError, first_line, require
from jaxlm.ops import kernels
from jaxlm.ops.attention import portable_form
from jaxlm.ops.kernels import Call
from jaxlm.parallel import mesh as devices
from jaxlm.parallel.fsdp import Division
from jaxlm.store.base_model import frozen_dtype
from jaxlm.training.compilation import autotune as tuning
from jaxlm.training.compilation.gpus import Target
from jaxlm.training.plan import Plan
from jaxlm.training.step import Stepper, compiler_options
from jaxlm.util.console import log
from jaxlm.util.memory import device_memory, is_out_of_memory

SHARE_FOR_WHOLE_WEIGHTS = 0.25  # of a device's memory: up to this, FSDP gathers and reduces once a step
SHARE_FOR_WAITING_SAVES = 0.1
MOST_WAITING_SAVES = 8


class Program:
    """`kept` is what `notes` gave at an earlier start. A `target` stands in for this machine.

    All hosts must make it and `prepare` it together.
    """

    def __init__(
        self, plan: Plan, mesh: devices.Mesh, kept: dict[str, Any] | None = None, target: Target | None = None
    ) -> None:
        self._plan, self._mesh, self._target = plan, mesh, target
        train = plan.config.train
        self._leading = train.accumulation_steps, train.batch_size
        self.division = Division.of(*self._leading, mesh.size)
        self.dtype = devices.compute_dtype(train.precision, mesh.device)
        self.room = self._room()
        self._hardware = f"{mesh.size} x {mesh.device.device_kind}, JAX {jax.__version__}"
        self._blueprint = plan.card.blueprint
        self._calls: dict[Call, str] = {}
        self._choices: dict[str, str] = kept["choices"] if kept and kept["hardware"] == self._hardware else {}
        self._gather_once = mesh.splits_weights and self.division.parts > 1 and self._whole_weights_are_small()
        self.stepper = self._stepper()
        self.compiled: Any = None  # for the largest batch
        self.peak_bytes = sum(self.stepper.memory().values())  # on a device; with activations once it is compiled

    @property
    def largest_batch(self) -> Batch:
        return _abstract_batch(self._leading, self._plan.data.shapes[0])

    @property
    def scratch_bytes(self) -> int | None:
        return None if self.compiled is None else self.compiled.memory_analysis().temp_size_in_bytes

    @property
    def fits(self) -> bool:
        return self.room is None or self.peak_bytes <= self.room

    def prepare(self) -> None:
        """Picks the kernels and compiles."""
        self._warn_of_idle_devices()
        if not self.fits and self._target is None:  # not even the weights do
            return
        log.info("Compiling the step...")
        self._pick_kernels()
        self._compile()
        if self._gather_once and not self.fits:
            self._gather_once = False
            self._compile()

    def require_fit(self) -> None:
        need = f"{self.peak_bytes / 1e9:,.1f} GB of memory, and there is {(self.room or 0) / 1e9:,.1f} GB on a device"
        if self.compiled is None:
            cure = "Try a smaller model, optim.name=adafactor, model.lora_rank or parallel.fsdp."
            require(self.fits, f"The weights, their gradient and the optimiser need {need}. {cure}")
        require(self.fits, f"A step needs {need}. {cures(self._mesh)}")

    def kernel_names(self) -> dict[str, str]:
        """By operation."""
        names: dict[str, set[str]] = {}
        for call, asked in self._recorded_calls().items():
            name = self._choices.get(call.name, "auto") if asked == "auto" else asked
            names.setdefault(call.op, set()).add(self._portable(call) if name == "auto" else name)
        return {op: ", ".join(sorted(used)) for op, used in names.items()}

    def notes(self) -> dict[str, Any]:
        """For config.json, so that a run resumed on the same hardware computes in the same way."""
        return {"kernels": {"hardware": self._hardware, "choices": self._choices}} if self._choices else {}

    def spare_states(self) -> int:
        """How many copies of the training state the devices have room for."""
        memory, room = self.stepper.memory(), self.room or 0
        spare = min((room - self.peak_bytes) // 2, int(SHARE_FOR_WAITING_SAVES * room))
        return min(max(spare, 0) // (memory["weights"] + memory["optimiser"]), MOST_WAITING_SAVES)

    def _room(self) -> int | None:
        if self._target is not None:
            return self._target.usable_memory
        room = device_memory()
        if room is None:
            return None
        if self._mesh.platform == "cpu":  # its devices share it
            room //= jax.local_device_count()
        return devices.lowest(room >> 20) << 20  # all hosts must decide alike

    def _whole_weights_are_small(self) -> bool:
        shapes = self._blueprint.shapes
        gradient = sum(shapes[name].size for name in self._blueprint.trainable)
        size = 4 * (sum(x.size for x in shapes.values()) + 2 * gradient)  # a micro-batch's, and the running sum
        return self.room is None or size <= SHARE_FOR_WHOLE_WEIGHTS * self.room

    def _warn_of_idle_devices(self) -> None:
        parts, rows = self._leading
        empty = self.division.slots - parts * rows
        if empty:
            log.warning(
                f"{empty} of the {self.division.slots} rows that the {self._mesh.size} devices compute in a step are "
                f"padding. Make train.batch_size or train.accumulation_steps a multiple of {self._mesh.size}."
            )

    def _stepper(self) -> Stepper:
        config = self._plan.config
        return Stepper(
            self._blueprint,
            config.optim,
            self._mesh,
            self.dtype,
            carried_shape=self._leading if self._plan.data.batching == "streams" else None,
            deterministic=config.train.deterministic,
            choices=self._choices,
            gather_once=self._gather_once,
            optimizer=self._plan.given.optimizer,
            frozen_dtype=frozen_dtype(self._plan, self.dtype),
        )

    def _compile(self) -> None:
        self.stepper = self._stepper()
        failure = None
        try:
            self.compiled = self.stepper.trace(self.largest_batch).lower().compile()
        except Exception as error:  # a kernel's compiler may raise anything
            failure = error
        if set(self._choices.values()) - {"auto"} and devices.highest(failure is not None):
            reason = "" if failure is None else f": {first_line(failure)}"
            log.info(f"Not using the fused kernels, as the step does not compile with them{reason}")
            self._choices = dict.fromkeys(self._choices, "auto")
            return self._compile()
        if failure is not None:
            if is_out_of_memory(failure):
                raise UserError(f"The step does not fit ({first_line(failure)}). {cures(self._mesh)}") from failure
            raise failure
        memory = self.compiled.memory_analysis()
        new_outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
        peak = memory.argument_size_in_bytes + memory.temp_size_in_bytes + new_outputs
        self.peak_bytes = peak if self._mesh.is_local else devices.highest(peak >> 20) << 20

    def _recorded_calls(self) -> dict[Call, str]:
        if not self._calls:
            for shape in self._plan.data.shapes:
                batch = _abstract_batch((self.division.rows,), shape)
                self._calls |= tuning.calls_of(self._blueprint, batch, self.dtype)
        return self._calls

    def _pick_kernels(self) -> None:
        platform = self._mesh.platform
        if not any(kernel.tried_on == platform for table in kernels.TABLE.values() for kernel in table.values()):
            return
        if self._target is not None:
            self._replace_kernels_that_need_a_device()
        # A user's own family may attend by other segments than the batch's.
        is_ours = self._blueprint.family.__module__.startswith("jaxlm.") and "plugins" not in self._plan.card.usage
        single_documents = is_ours and self._plan.data.has_single_documents
        options = compiler_options(self._mesh, self._plan.config.train.deterministic)
        choices = {}
        for call in (call for call, asked in self._recorded_calls().items() if asked == "auto"):
            names = ["auto", *tuning.candidates(call, platform, single_documents)]
            if self._target is not None:
                chosen = self._first_that_compiles(call, names[1:])
            elif self._choices.get(call.name) in names:
                chosen = self._choices[call.name]
                log.info(f"Kernel for {call.name}: {tuning.label(chosen)}, as before")
            else:  # the first host decides for all
                chosen = tuning.choose(call, names[1:], single_documents, options) if devices.is_primary() else "auto"
                chosen = names[devices.highest(names.index(chosen))]
            choices[call.name] = chosen
        self._choices = choices

    def _replace_kernels_that_need_a_device(self) -> None:
        for call, asked in self._recorded_calls().items():
            if kernels.TABLE[call.op][asked].needs_device:
                log.info(f"{asked} cannot be compiled without its GPU. The figures are those of model.{call.op}=auto.")
                self._blueprint, self._calls = self._blueprint.with_default_kernels(), {}
                return

    def _first_that_compiles(self, call: Call, names: list[str]) -> str:
        """On a target nothing can be timed, so a fused kernel is taken to win."""
        shapes = jax.tree.map(lambda x: x.update(sharding=self._mesh.replicated), (call.shapes, call.shapes[0]))
        whole = jax.sharding.PartitionSpec()
        for name in names:
            if kernels.TABLE[call.op][name].needs_device:
                tuning.note_unused(name, call, "it cannot be compiled without its GPU. The real run will try it.")
                continue
            function = tuning.both_ways(call, name)
            function = jax.shard_map(function, mesh=self._mesh.grid, in_specs=whole, out_specs=whole, check_vma=False)
            try:
                jax.jit(function).lower(*shapes).compile()
                return name
            except Exception as error:  # a kernel's compiler may raise anything
                tuning.note_unused(name, call, first_line(error))
        return "auto"

    def _portable(self, call: Call) -> str:
        if call.op == "delta":
            return "chunked"
        if call.op == "scan":
            return "sequential" if self._mesh.platform == "cpu" else "associative"
        queries, keys, _, mask, bias, _ = call.shapes
        return portable_form(queries, keys, mask, bias)


def cures(mesh: devices.Mesh) -> str:
    text = (
        "Lower train.batch_size (and raise train.accumulation_steps to match) or data.seq_len, "
        "or set model.remat=true. "
        "If the weights are what is large, try parallel.fsdp, model.lora_rank or optim.name=adafactor."
    )
    if mesh.platform == "gpu":
        text += " JAX takes 75% of a GPU's memory unless XLA_PYTHON_CLIENT_MEM_FRACTION gives another share."
    return text


@contextlib.contextmanager
def explaining_lack_of_memory(mesh: devices.Mesh) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError, ValueError) as error:
        if isinstance(error, UserError) or not is_out_of_memory(error):
            raise
        limit = "Once there is a checkpoint, all but remat and fsdp need a new workdir."
        raise TrainingError(f"Out of memory ({first_line(error)}). {cures(mesh)} {limit}") from error


def _abstract_batch(leading: tuple[int, ...], shape: Shape) -> Batch:
    """Shapes alone, since a batch that is far too large must not be made just to be refused."""
    row = collate([], (1,), shape)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((*leading, x.shape[-1]), x.dtype), row)
