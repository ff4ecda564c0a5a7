"""A plan's step, compiled for its devices: which kernels it has, and whether it fits."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import jax

from jaxlm.data.batch import Batch, Shape, collate
from jaxlm.errors import TrainingError, UserError, first_line, require
from jaxlm.ops import kernels
from jaxlm.ops.attention import portable_form
from jaxlm.ops.kernels import Call
from jaxlm.parallel import hosts
from jaxlm.parallel.fsdp import Division
from jaxlm.parallel.mesh import Mesh, compute_dtype
from jaxlm.training.compilation import autotune
from jaxlm.training.compilation.gpus import Target
from jaxlm.training.compilation.roofline import Rates
from jaxlm.training.plan import Plan
from jaxlm.training.step import Stepper, compiler_options
from jaxlm.util.console import log
from jaxlm.util.memory import device_memory, is_out_of_memory

# Up to this share of a device's memory for whole weights, FSDP gathers and reduces once a step.
SHARE_FOR_WHOLE_WEIGHTS = 0.25


class Program:
    """`earlier` is the `kernel_record` of an earlier start. A `target` stands in for this machine.

    All hosts must make it and `prepare` it together.
    """

    def __init__(
        self,
        plan: Plan,
        mesh: Mesh,
        earlier: dict[str, Any] | None = None,
        target: Target | None = None,
    ) -> None:
        self._plan, self._mesh, self._target = plan, mesh, target
        train = plan.config.train
        self._leading = train.accumulation_steps, train.batch_size
        self.division = Division.of(*self._leading, mesh.size)
        self.dtype = compute_dtype(train.precision, mesh.device)
        self.room = self._room()
        self.blueprint = plan.card.blueprint
        self._hardware = f"{mesh.size} x {mesh.device.device_kind}, JAX {jax.__version__}"
        self.choices: dict[str, str] = {}  # the kernel that "auto" takes, by the name of the call
        if earlier and earlier["hardware"] == self._hardware:
            self.choices = earlier["choices"]
        accumulates = self.division.parts > 1
        self._gather_once = mesh.splits_weights and accumulates and self._whole_weights_are_small()
        self.stepper = self._stepper()
        self.compiled: Any = None  # for the largest batch
        # On one device. Once the step is compiled, that includes the activations.
        self.peak_bytes = sum(self.stepper.memory().values())

    @property
    def largest_batch(self) -> Batch:
        return abstract_batch(self._leading, self._plan.data.shapes[0])

    @property
    def scratch_bytes(self) -> int | None:
        return None if self.compiled is None else self.compiled.memory_analysis().temp_size_in_bytes

    @property
    def fits(self) -> bool:
        return self.room is None or self.peak_bytes <= self.room

    @property
    def kernel_record(self) -> dict[str, Any] | None:
        """For config.json, so that a run resumed on the same hardware computes in the same way."""
        return {"hardware": self._hardware, "choices": self.choices} if self.choices else None

    def prepare(self) -> None:
        """Picks the kernels and compiles."""
        self._warn_of_idle_devices()
        if not self.fits and self._target is None:  # not even the weights do
            return
        log.info("Compiling the step...")
        self._pick_kernels()
        self._compile()

    def require_fit(self) -> None:
        room = self.room or 0
        need = f"{self.peak_bytes / 1e9:,.1f} GB of memory, and there is {room / 1e9:,.1f} GB"
        if self.compiled is None:
            require(
                self.fits,
                f"The weights, their gradient and the optimiser need {need} on a device. "
                "Try a smaller model, optim.name=adafactor, model.lora_rank or parallel.fsdp.",
            )
        require(self.fits, f"A step needs {need} on a device. {cures(self._mesh)}")

    def kernel_names(self) -> dict[str, str]:
        """By operation."""
        names: dict[str, set[str]] = {}
        for call, asked in self._calls.items():
            name = self.choices.get(call.name, "auto") if asked == "auto" else asked
            names.setdefault(call.op, set()).add(self._portable(call) if name == "auto" else name)
        return {op: ", ".join(sorted(used)) for op, used in names.items()}

    def _room(self) -> int | None:
        if self._target is not None:
            return self._target.usable_memory
        room = device_memory()
        if room is None:
            return None
        if self._mesh.platform == "cpu":  # its devices share it
            room //= jax.local_device_count()
        return hosts.min_over_hosts(room >> 20) << 20  # all hosts must decide alike

    def _whole_weights_are_small(self) -> bool:
        shapes = self.blueprint.shapes
        weights = sum(x.size for x in shapes.values())
        gradient = sum(shapes[name].size for name in self.blueprint.trainable)
        size = 4 * (weights + 2 * gradient)  # a micro-batch's gradient, and the running sum
        return self.room is None or size <= SHARE_FOR_WHOLE_WEIGHTS * self.room

    def _warn_of_idle_devices(self) -> None:
        parts, rows = self._leading
        slots, devices = self.division.slots, self._mesh.size
        if empty := slots - parts * rows:
            log.warning(
                f"{empty} of the {slots} rows that the {devices} devices compute in a step are "
                f"padding. Make train.batch_size or train.accumulation_steps a multiple of {devices}."
            )

    def _stepper(self) -> Stepper:
        plan = self._plan
        return Stepper(
            self.blueprint,
            plan.config.optim,
            self._mesh,
            self.dtype,
            objective=plan.objective,
            carried_shape=self._leading if plan.data.batching == "streams" else None,
            deterministic=plan.config.train.deterministic,
            choices=self.choices,
            gather_once=self._gather_once,
            optimizer=plan.given.optimizer,
            frozen_dtype=plan.frozen_dtype(self.dtype),
        )

    def _compile(self) -> None:
        """Falls back to FSDP's leaner layout for lack of memory, and to the portable forms."""
        failure = self._try_to_compile()
        # A TPU's compiler raises where a step does not fit. A GPU's reports the size.
        lacks_memory = not self.fits if failure is None else is_out_of_memory(failure)
        if self._gather_once and hosts.any_host(lacks_memory):
            self._gather_once = False
            failure = self._try_to_compile()
        is_fused = any(name != "auto" for name in self.choices.values())
        if is_fused and hosts.any_host(failure is not None):
            reason = "" if failure is None else f": {first_line(failure)}"
            log.info(f"Not using the fused kernels, as the step does not compile with them{reason}")
            self.choices = dict.fromkeys(self.choices, "auto")
            failure = self._try_to_compile()
        if failure is None:
            return
        if is_out_of_memory(failure):
            reason = first_line(failure)
            raise UserError(f"The step does not fit ({reason}). {cures(self._mesh)}") from failure
        raise failure

    def _try_to_compile(self) -> Exception | None:
        self.stepper = self._stepper()
        failure, peak = None, 0
        try:
            self.compiled = self.stepper.trace(self.largest_batch).lower().compile()
        except Exception as error:  # a kernel's compiler may raise anything
            failure = error
        else:
            memory = self.compiled.memory_analysis()
            new_outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
            peak = memory.argument_size_in_bytes + memory.temp_size_in_bytes + new_outputs
        self.peak_bytes = peak if self._mesh.is_local else hosts.max_over_hosts(peak >> 20) << 20
        return failure

    @functools.cached_property
    def _calls(self) -> dict[Call, str]:
        objective = self._plan.objective
        calls: dict[Call, str] = {}
        for shape in self._plan.data.shapes:
            batch = abstract_batch((self.division.rows,), shape)
            with self._mesh.tracing():
                calls |= autotune.calls_of(objective, self.blueprint, batch, self.dtype)
        return calls

    def _pick_kernels(self) -> None:
        plan, platform = self._plan, self._mesh.platform
        every_kernel = (kernel for table in kernels.TABLE.values() for kernel in table.values())
        if not any(kernel.tried_on == platform for kernel in every_kernel):
            return
        # A user's own family may attend by other segments than the batch's.
        is_ours = self.blueprint.family.__module__.startswith("jaxlm.")
        single_documents = is_ours and not plan.card.usage.plugins and plan.data.has_single_documents
        chooser: autotune.ByTiming | autotune.ByCompiling
        if self._target is None:
            options = compiler_options(self._mesh, plan.config.train.deterministic)
            chooser = autotune.ByTiming(single_documents, options)
        else:
            chooser = autotune.ByCompiling(self._mesh, Rates.of(self._target.gpu, self.dtype))
            self._replace_kernels_that_need_a_device()

        choices = {}
        for call in (call for call, asked in self._calls.items() if asked == "auto"):
            fused = kernels.candidates(call, platform, single_documents)
            names = ["auto", *fused]
            if self.choices.get(call.name) in names:
                chosen = self.choices[call.name]
                log.info(f"Kernel for {call.name}: {autotune.label(chosen)}, as before")
            else:
                chosen = autotune.choose(chooser, call, fused) if hosts.is_primary() else "auto"
                chosen = names[hosts.broadcast(names.index(chosen))]
            choices[call.name] = chosen
        self.choices = choices

    def _replace_kernels_that_need_a_device(self) -> None:
        for call, asked in self._calls.items():
            if kernels.TABLE[call.op][asked].needs_device:
                log.info(f"{asked} cannot be compiled without its GPU. The figures are those of model.{call.op}=auto.")
                self.blueprint = self.blueprint.with_default_kernels()
                del self._calls
                return

    def _portable(self, call: Call) -> str:
        if call.op == "delta":
            return "chunked"
        if call.op == "scan":
            return "sequential" if self._mesh.platform == "cpu" else "associative"
        queries, keys, _, mask, bias, _ = call.shapes
        return portable_form(queries, keys, mask, bias)


def cures(mesh: Mesh) -> str:
    text = (
        "Lower train.batch_size (and raise train.accumulation_steps to match) or data.seq_len, "
        "or set model.remat=true. "
        "If the weights are what is large, try parallel.fsdp, model.lora_rank or optim.name=adafactor."
    )
    if mesh.platform == "gpu":
        text += " JAX takes 75% of a GPU's memory, or the share in XLA_PYTHON_CLIENT_MEM_FRACTION."
    return text


@contextlib.contextmanager
def explaining_lack_of_memory(mesh: Mesh) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError, ValueError) as error:
        if isinstance(error, UserError) or not is_out_of_memory(error):
            raise
        limit = "Once there is a checkpoint, all but remat and fsdp need a new workdir."
        message = f"Out of memory ({first_line(error)}). {cures(mesh)} {limit}"
        raise TrainingError(message) from error


def abstract_batch(leading: tuple[int, ...], shape: Shape) -> Batch:
    """Shapes alone, since a batch that is far too large must not be made just to be refused."""
    row = collate([], (1,), shape)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((*leading, x.shape[-1]), x.dtype), row)
