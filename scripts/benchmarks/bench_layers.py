"""How a transformer's step grows: its scratch memory with the length, and its time to compile with the depth."""

import time
from typing import Any

import benchmarking
import jax
from benchmarking import Comparison

from jaxlm.data.batch import Shape, collate
from jaxlm.models.params import Blueprint
from jaxlm.models.transformer import Transformer, TransformerConfig
from jaxlm.parallel.mesh import Mesh
from jaxlm.training.options import OptimConfig
from jaxlm.training.step import Stepper

TOKENS = 16384  # in a step


def compiled_step(rows: int, length: int, **options: Any) -> Any:
    """Of the model of `tiny:full`."""
    blueprint = Blueprint(Transformer, TransformerConfig(vocab_size=65, max_positions=length, dropout=0.1, **options))
    stepper = Stepper(blueprint, OptimConfig(), Mesh(), "float32")
    return stepper.trace(collate([], (1, rows), Shape(length))).lower().compile()


def scratch_gb(length: int, attention: str) -> list[float]:
    return [compiled_step(TOKENS // length, length, attention=attention).memory_analysis().temp_size_in_bytes / 1e9]


def seconds_to_compile(layers: int, width: int) -> float:
    """Tracing included."""
    jax.clear_caches()
    began = time.perf_counter()
    compiled_step(8, 128, n_layers=layers, d_model=width)
    return time.perf_counter() - began


def main() -> None:
    args = benchmarking.parser(__doc__, rounds=3).parse_args()
    jax.config.update("jax_enable_compilation_cache", False)
    results = benchmarking.Results(args)
    for length in (1024, 8192):
        ours, plain = scratch_gb(length, "auto"), scratch_gb(length, "plain")
        results.add(Comparison(f"scratch memory at length {length:,}", "plain attention", ours, plain, "GB"))
    for width in (128, 768):
        rounds = [[seconds_to_compile(layers, width) for layers in (32, 8)] for _ in range(args.rounds)]
        deep, shallow = map(list, zip(*rounds))
        results.add(Comparison(f"compiling 32 layers of width {width}", "8 layers", deep, shallow))


if __name__ == "__main__":
    main()
