"""Times a training step of the recursive recipes with expert routing, against a fixed step of the same depth."""

import benchmarking
import jax
import numpy as np
from benchmarking import Comparison, in_turn
from full_models import random_weights

from jaxlm.config import freeze, load_config
from jaxlm.data.batch import Piece, Shape, collate
from jaxlm.models.params import Blueprint
from jaxlm.models.recursive import Recursive, RecursiveConfig
from jaxlm.parallel.mesh import Mesh
from jaxlm.training.step import Stepper, step_scalars
from jaxlm.util import process

# name: (config, vocabulary, what is changed)
CASES: dict[str, tuple[str, int, dict[str, int]]] = {
    "recursive:quick": ("recursive:quick", 128, {}),
    "recursive:full, 1 base block, characters": ("recursive:full", 128, {"model.n_layers": 1}),
    "recursive:full": ("recursive:full", 50257, {}),
}


class Side:
    def __init__(self, case: str, routing: str) -> None:
        spec, vocab, changes = CASES[case]
        config = freeze(load_config(spec), {"model.routing": routing, **changes})
        blueprint = Blueprint(Recursive, RecursiveConfig(vocab_size=vocab, **config.model_options))
        mesh, rows, length = Mesh(config.parallel.fsdp), config.train.batch_size, config.data.seq_len
        ids = np.random.default_rng(0).integers(vocab, size=(rows, length + 1))
        self._batch = mesh.place_batch(collate([[Piece(x[:-1], x[1:])] for x in ids], (1, rows), Shape(length)))
        self._stepper = Stepper(blueprint, config.optim, mesh, "float32")
        self._state = self._stepper.initial_state(np.uint32(0), jax.device_put(random_weights(blueprint)))

    def step(self) -> None:
        self._state, _ = jax.block_until_ready(self._stepper.step(self._state, self._batch, *step_scalars(rate=1e-4)))


def main() -> None:
    process.reuse_freed_memory()  # as the train command does
    flags = benchmarking.parser(__doc__, rounds=15)
    flags.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    args = flags.parse_args()
    results = benchmarking.Results(args)
    for case in args.cases:
        seconds = in_turn({routing: Side(case, routing).step for routing in ("expert", "fixed")}, args.rounds + 2)
        results.add(Comparison(f"{case}, expert", "fixed", seconds["expert"][2:], seconds["fixed"][2:]))


if __name__ == "__main__":
    main()
