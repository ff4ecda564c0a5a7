"""The one table of kernels, and the one rule that picks from it.

An operation checks its arguments and passes them to `run`. A kernel asked for by name runs or
raises. "auto" takes what `preferring` has put in force for that very call; under `inference`, a
fused kernel that passes its self-check; and otherwise a form that runs anywhere.
"""

import contextlib
import dataclasses
import importlib.util
import pkgutil
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
from jax import Array


class KernelUnavailable(ValueError):
    """The kernel that was asked for by name cannot run here. Only "auto" ever falls back."""


class Kernel(NamedTuple):
    function: str  # "module:name", under jaxlm.ops. It is imported on first use, as Pallas is slow to import.
    settings: tuple[Any, ...] = ()  # its first arguments. Next comes a tuple of the call's arrays.
    tried_on: str = ""  # the platform where a run tries it in place of "auto"
    single_documents: bool = False  # it is right only if no row holds two documents
    needs_device: bool = False  # even to be compiled
    package: str = "jax"  # without which it is not tried

    def __call__(self, *arrays: Any, **options: Any) -> Array:
        return pkgutil.resolve_name(f"jaxlm.ops.{self.function}")(*self.settings, arrays, **options)


TABLE: dict[str, dict[str, Kernel]] = {
    "attention": {
        "auto": Kernel("attention:plain_or_blockwise"),
        "plain": Kernel("attention:plain"),
        "blockwise": Kernel("attention_blockwise:blockwise"),
        "tokamax": Kernel("attention_fused:tokamax", tried_on="gpu", package="tokamax"),
        "cudnn": Kernel("attention_fused:cudnn_masked", tried_on="gpu", needs_device=True),
        "cudnn_lengths": Kernel(
            "attention_fused:cudnn_lengths", tried_on="gpu", single_documents=True, needs_device=True
        ),
        "splash": Kernel("attention_fused:splash", (False,), tried_on="tpu"),
        "splash_interpreted": Kernel("attention_fused:splash", (True,)),
    },
    "scan": {
        "auto": Kernel("scan:unfused", ("auto",)),
        "sequential": Kernel("scan:unfused", ("sequential",)),
        "associative": Kernel("scan:unfused", ("associative",)),
        "pallas": Kernel("scan:fused", (None, False)),
        "pallas_mosaic": Kernel("scan:fused", ("mosaic", False), tried_on="gpu"),
        "pallas_gpu": Kernel("scan:fused", ("gpu", False), tried_on="gpu"),  # by Triton
        "pallas_tpu": Kernel("scan:fused", ("tpu", False), tried_on="tpu"),
        "pallas_mosaic_interpreted": Kernel("scan:fused", ("mosaic", True)),
        "pallas_gpu_interpreted": Kernel("scan:fused", ("gpu", True)),
        "pallas_tpu_interpreted": Kernel("scan:fused", ("tpu", True)),
    },
    "delta": {
        "auto": Kernel("delta:chunked_or_sequential"),
        "chunked": Kernel("delta:chunked"),
        "sequential": Kernel("delta:sequential"),
        "pallas_gpu": Kernel("delta.triton:fused", (False,), tried_on="gpu"),
        "pallas_gpu_interpreted": Kernel("delta.triton:fused", (True,)),
    },
}
FEW_TOKENS = 16  # in a row, as in decoding, where no fused kernel pays
REFERENCES = {"attention": "plain", "scan": "sequential", "delta": "sequential"}


@dataclasses.dataclass(frozen=True)
class Call:
    """One use of an operation, with shapes in place of its arrays."""

    op: str
    name: str  # tells it from every call that another kernel might suit
    shapes: tuple[Any, ...] = dataclasses.field(compare=False)
    options: Mapping[str, Any] = dataclasses.field(compare=False)


class _Rule(NamedTuple):
    """How "auto" is settled. JAX's caches are keyed by it, so a function is traced anew for each."""

    preferred: frozenset[tuple[str, str]] = frozenset()  # (a call's name, a kernel's)
    listener: Callable[[Call, str], None] | None = None
    only_references: bool = False
    is_inference: bool = False


_rule = jax.make_user_context(_Rule())


def run(op: str, impl: str, name: str, *arrays: Any, **options: Any) -> Any:
    """Runs the kernel `impl` of an operation. `name` describes the call's shapes and options."""
    rule = _rule.value
    if impl not in TABLE[op]:
        raise ValueError(f"Unknown {op} impl {impl!r}. Choose from {', '.join(TABLE[op])}.")
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arrays)
    call = Call(op, name, shapes, options)
    if rule.listener is not None:
        rule.listener(call, impl)
    preferred = dict(rule.preferred)
    length = arrays[0].shape[-2]  # every operation's first array is [..., time, channels]
    if rule.only_references:
        impl = REFERENCES[op]
    elif impl == "auto" and name in preferred:
        impl = preferred[name]
    elif impl == "auto" and rule.is_inference and length > FEW_TOKENS:
        impl = pkgutil.resolve_name("jaxlm.ops.self_check:first_right")(call)
    with jax.named_scope(f"{op}_{impl}"):
        return TABLE[op][impl](*arrays, **options)


def candidates(call: Call, platform: str, single_documents: bool = False) -> list[str]:
    """The fused kernels that are worth trying for a call, the likeliest winner first."""
    return [
        name
        for name, kernel in TABLE[call.op].items()
        if kernel.tried_on == platform
        and (single_documents or not kernel.single_documents)
        and importlib.util.find_spec(kernel.package) is not None
    ]


@contextlib.contextmanager
def inference(dtype: Any) -> Iterator[None]:
    """For tracing a forward pass with matrices in `dtype`: evaluating, scoring, reading a prompt.

    A CPU computes in full float32. An accelerator uses its fused kernels and tensor cores: float32
    products become TF32, and attention over many queries takes bfloat16 operands. JAX's own
    setting, such as JAX_DEFAULT_MATMUL_PRECISION=highest, wins over that precision.
    """
    if platform() == "cpu":
        with jax.default_matmul_precision("float32"):
            yield
        return
    precision = matmul_precision()
    if precision is None and dtype == "float32":
        precision = "tensorfloat32"
    with jax.default_matmul_precision(precision), _rule(_rule.value._replace(is_inference=True)):
        yield


def may_round_to_bfloat16() -> bool:
    """Whether `inference` lets attention round float32 operands, as its fused kernels need."""
    if not _rule.value.is_inference or matmul_precision() in ("float32", "highest"):
        return False
    return platform() == "tpu" or capability() >= (8, 0)


def matmul_precision() -> str | None:
    return jax.config.values["jax_default_matmul_precision"]


def preferring(choices: Mapping[str, str]) -> contextlib.AbstractContextManager:
    """While tracing under it, "auto" takes these kernels, listed by the name of the call."""
    return _rule(_rule.value._replace(preferred=frozenset(choices.items())))


def only_references() -> contextlib.AbstractContextManager:
    """While tracing under it, every operation is its plain reference, whose work can be counted."""
    return _rule(_Rule(only_references=True))


@contextlib.contextmanager
def recording() -> Iterator[dict[Call, str]]:
    """Yields a dict that gains each call traced, with the kernel that it asked for."""
    calls: dict[Call, str] = {}
    with _rule(_Rule(listener=lambda call, impl: calls.update({call: impl}), only_references=True)):
        yield calls


def platform() -> str:
    """What is being traced for: "cpu", "gpu" or "tpu". Under a mesh it need not be this machine."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    name = jax.default_backend() if device is None else device.platform
    return "gpu" if name in ("cuda", "rocm") else name


def capability() -> tuple[int, int]:
    """The CUDA compute capability of the GPU being traced for, or (0, 0) if it is not known."""
    from jax.extend import backend

    stated = str(getattr(backend.get_default_device(), "compute_capability", ""))
    if version := re.fullmatch(r"(\d+)\.(\d+)", stated):
        return int(version[1]), int(version[2])
    absent = jax.sharding.get_abstract_mesh().abstract_device
    is_hopper = absent is not None and re.search("H[12]00", absent.device_kind)
    return (9, 0) if is_hopper else (0, 0)


def require_gpu(kernel: str, oldest: tuple[int, int]) -> None:
    """Some compilers end the process on a GPU that they lack, so it must not come to compiling."""
    if platform() != "gpu" or capability() < oldest:
        raise KernelUnavailable(
            f"{kernel} needs a GPU of CUDA compute capability {oldest[0]}.{oldest[1]} or later "
            f"under JAX {jax.__version__}."
        )


def compose(earlier: tuple[Array, Array], later: tuple[Array, Array]) -> tuple[Array, Array]:
    """Two steps of a scan, h -> a * h + b, as one."""
    return later[0] * earlier[0], later[0] * earlier[1] + later[1]
