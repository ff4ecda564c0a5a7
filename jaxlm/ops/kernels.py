"""The one table of kernels, and the one rule that picks from it.

An operation checks its arguments and passes them to `run`. A kernel asked for by name runs or raises. "auto" takes what
`preferring` has put in force for that very call, and otherwise a form that runs anywhere.
"""

import contextlib
import dataclasses
import importlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
from jax import Array


class KernelUnavailable(ValueError):
    """The kernel that was asked for by name cannot run here. Only "auto" ever falls back."""


class Kernel(NamedTuple):
    module: str  # under jaxlm.ops. It is imported on first use, as Pallas is slow to import.
    function: str
    settings: tuple[Any, ...] = ()  # its first arguments
    tried_on: str = ""  # the platform where a run tries it in place of "auto"
    single_documents: bool = False  # it is right only if no row holds two documents
    needs_device: bool = False  # even to be compiled

    def __call__(self, *arrays: Any, **options: Any) -> Array:
        function = getattr(importlib.import_module(f"jaxlm.ops.{self.module}"), self.function)
        return function(*self.settings, *arrays, **options)


TABLE: dict[str, dict[str, Kernel]] = {
    "attention": {
        "auto": Kernel("attention", "plain_or_blockwise"),
        "plain": Kernel("attention", "plain"),
        "blockwise": Kernel("attention_blockwise", "blockwise"),
        "cudnn": Kernel("attention_fused", "cudnn_masked", tried_on="gpu", needs_device=True),
        "cudnn_lengths": Kernel(
            "attention_fused", "cudnn_lengths", tried_on="gpu", single_documents=True, needs_device=True
        ),
        "splash": Kernel("attention_fused", "splash", (False,), tried_on="tpu"),
        "splash_interpreted": Kernel("attention_fused", "splash", (True,)),
    },
    "scan": {
        "auto": Kernel("scan", "unfused", ("auto",)),
        "sequential": Kernel("scan", "unfused", ("sequential",)),
        "associative": Kernel("scan", "unfused", ("associative",)),
        "pallas": Kernel("scan", "fused_for_device"),
        "pallas_mosaic": Kernel("scan", "fused", ("mosaic", False), tried_on="gpu"),
        "pallas_gpu": Kernel("scan", "fused", ("gpu", False), tried_on="gpu"),  # by Triton
        "pallas_tpu": Kernel("scan", "fused", ("tpu", False), tried_on="tpu"),
        "pallas_mosaic_interpreted": Kernel("scan", "fused", ("mosaic", True)),
        "pallas_gpu_interpreted": Kernel("scan", "fused", ("gpu", True)),
        "pallas_tpu_interpreted": Kernel("scan", "fused", ("tpu", True)),
    },
    "delta": {
        "auto": Kernel("delta", "chunked_or_sequential"),
        "chunked": Kernel("delta", "chunked"),
        "sequential": Kernel("delta", "sequential"),
    },
}
REFERENCES = {"attention": "plain", "scan": "sequential", "delta": "sequential"}


@dataclasses.dataclass(frozen=True)
class Call:
    """One use of an operation, with shapes in place of its arrays."""

    op: str
    name: str  # tells it from every call that another kernel might suit
    shapes: tuple[Any, ...] = dataclasses.field(compare=False)
    options: Mapping[str, Any] = dataclasses.field(compare=False)


class _Rule(NamedTuple):
    """How "auto" is settled. It is part of the key of JAX's caches, so a function is traced anew for each."""

    preferred: frozenset[tuple[str, str]] = frozenset()  # (a call's name, a kernel's)
    listener: Callable[[Call, str], None] | None = None
    only_references: bool = False


_rule = jax.make_user_context(_Rule())


def run(op: str, impl: str, name: str, *arrays: Any, **options: Any) -> Any:
    """Runs the kernel `impl` of an operation. `name` describes the call's shapes and options."""
    rule = _rule.value
    if impl not in TABLE[op]:
        raise ValueError(f"Unknown {op} impl {impl!r}. Choose from {', '.join(TABLE[op])}.")
    if rule.listener is not None:
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arrays)
        rule.listener(Call(op, name, shapes, options), impl)
    if rule.only_references:
        impl = REFERENCES[op]
    elif impl == "auto":
        impl = dict(rule.preferred).get(name, "auto")
    with jax.named_scope(f"{op}_{impl}"):
        return TABLE[op][impl](*arrays, **options)


def preferring(choices: Mapping[str, str]) -> contextlib.AbstractContextManager:
    """While tracing under it, "auto" takes these kernels. They are listed by the name of the call."""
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
    """What the code being traced is for: "cpu", "gpu" or "tpu". Under a mesh, that need not be this machine."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    name = jax.default_backend() if device is None else device.platform
    return "gpu" if name in ("cuda", "rocm") else name


def compose(earlier: tuple[Array, Array], later: tuple[Array, Array]) -> tuple[Array, Array]:
    """Two steps of a scan, h -> a * h + b, as one."""
    return later[0] * earlier[0], later[0] * earlier[1] + later[1]
