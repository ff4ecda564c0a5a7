"""Times an optimiser step, and measures peak memory, at five `:full` recipes' model sizes, against PyTorch.

Each side has its own process and the same weights and batch. With dropout off, their losses must agree. The rate of
large products is measured in every round too.
`--bfloat16` times that precision, against PyTorch's autocast and our own float32.
`--stories` also compares real tokens per second for minGRU: ours packed, against PyTorch padded and packed.
"""

import argparse
import collections
import dataclasses
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import benchmarking
import full_models
import numpy as np
from benchmarking import Comparison, check, in_turn

# recipe: ((micro-batches, rows, tokens, source tokens), options beside those of `full_models`)
RECIPES: dict[str, tuple[tuple[int, int, int, int], dict[str, Any]]] = {
    "mingru": ((1, 4, 1024, 0), {}),
    "tiny": ((1, 32, 128, 0), {"max_positions": 128}),
    "gpt2": ((1, 16, 64, 0), {}),
    "recursive": ((4, 1, 384, 0), {"routing": "fixed"}),
    "pegasus": ((1, 1, 128, 512), {}),
}
PRODUCTS = 4
IN_BFLOAT16 = " in bfloat16"  # ends a side's name
Step = Callable[[], object]


def recipe_model(recipe: str) -> tuple[Any, Any]:
    """Its blueprint and its optimiser's options."""
    from jaxlm.config import freeze, load_config
    from jaxlm.models import FAMILIES
    from jaxlm.models.params import Blueprint

    vocabulary, settings = full_models.RECIPES[recipe]
    config = freeze(load_config(f"{recipe}:full"), settings)
    family = FAMILIES[config.model.family]
    options: dict[str, Any] = config.model_options | {"vocab_size": vocabulary} | RECIPES[recipe][1]
    return Blueprint(family, family.Config(**options)), config.optim


def save_random_model(recipe: str, folder: Path) -> None:
    from jaxlm.data.text.tokenizer import EOS, PAD, Tokenizer
    from jaxlm.data.text.vocabulary import from_merges
    from jaxlm.weights.card import Card
    from jaxlm.weights.export import export

    blueprint, optim = recipe_model(recipe)
    tokenizer = Tokenizer.from_backend(from_merges({PAD: 0, EOS: 1, "a": 2}, []), [PAD, EOS])
    export(Card(blueprint, tokenizer), full_models.random_weights(blueprint), folder)
    (folder / "optim.json").write_text(json.dumps(dataclasses.asdict(optim)))


def random_ids(recipe: str) -> tuple[np.ndarray, np.ndarray]:
    """Tokens, one more than a row holds, and sources."""
    parts, rows, length, source_length = RECIPES[recipe][0]
    vocabulary = full_models.RECIPES[recipe][0]
    rng = np.random.default_rng(0)
    ids, source = (rng.integers(2, vocabulary, (parts, rows, n)) for n in (length + 1, source_length))
    return ids, source


def ours(recipe: str, folder: Path, dtype: str) -> tuple[dict[str, float], Step]:
    from jaxlm.util import process

    process.use_huge_pages()  # as the train command does
    process.reuse_freed_memory()
    process.cache_compilations()
    import jax

    from jaxlm.data.batch import Piece, Shape, collate
    from jaxlm.evaluation.measure import measure, scorer
    from jaxlm.objectives.next_token import NextToken
    from jaxlm.parallel.mesh import Mesh
    from jaxlm.store.open_model import open_model
    from jaxlm.training.flops import step_flops
    from jaxlm.training.step import Stepper, step_scalars

    (parts, rows, *lengths), (blueprint, optim) = RECIPES[recipe][0], recipe_model(recipe)
    ids, sources = (x.reshape(parts * rows, -1) for x in random_ids(recipe))
    pieces = [[Piece(x[:-1], x[1:], source if len(source) else None)] for x, source in zip(ids, sources)]
    batch, mesh, stored = collate(pieces, (parts, rows), Shape(*lengths)), Mesh(), open_model(folder)
    stepper = Stepper(blueprint, optim, mesh, dtype)
    state = stepper.initial_state(np.uint32(0), stored.read(blueprint, stepper.place_weight))
    first_part = jax.tree.map(lambda x: x[0], batch)
    first = measure(scorer(NextToken(), blueprint, state.params, dtype), [first_part], stored.card.tokenizer)

    def step() -> None:
        nonlocal state
        scalars = step_scalars(rate=optim.learning_rate)
        state, _ = jax.block_until_ready(stepper.step(state, mesh.place_batch(batch), *scalars))

    return {"loss": first.means()["loss"], "flops": step_flops(blueprint, batch)}, step


def theirs(recipe: str, folder: Path, dtype: str, compiled: bool) -> tuple[dict[str, float], Step]:
    from torch_peers import training_step

    optim = json.loads((folder / "optim.json").read_text())
    first, step = training_step(folder, optim, *random_ids(recipe), dtype=dtype, compiled=compiled)
    return {"loss": first}, step


def serve(side: str, recipe: str, folder: Path) -> None:
    """A worker: says what it found at first, then takes a step for each line that it is sent."""
    if side == "weights":
        return save_random_model(recipe, folder)
    dtype = "bfloat16" if side.endswith(IN_BFLOAT16) else "float32"
    side = side.removesuffix(IN_BFLOAT16)
    if side == "ours":
        facts, step = ours(recipe, folder, dtype)
    else:
        facts, step = theirs(recipe, folder, dtype, compiled=side == "torch.compile")
    step()
    print(json.dumps(facts), flush=True)
    for _ in sys.stdin:
        step()
        print("{}", flush=True)


class Worker:
    def __init__(
        self, side: str, recipe: str, folder: str, python: str = sys.executable, script: str = __file__
    ) -> None:
        arguments = [script, "--serve", side, recipe, folder]
        quiet = {"HF_HUB_DISABLE_PROGRESS_BARS": 1}
        self._process: Any = benchmarking.start_python(
            arguments, quiet, python, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self.facts = self._answer()
        self.answers = [self.facts]

    def step(self) -> None:
        print(file=self._process.stdin, flush=True)
        self.answers.append(self._answer())

    def finish(self) -> float:
        """Returns its peak memory."""
        self._process.stdin.close()
        return benchmarking.wait(self._process)

    def _answer(self) -> dict[str, float]:
        line = self._process.stdout.readline()
        check(bool(line), "a worker has stopped")
        return json.loads(line)


def large_products() -> int:
    """Takes a few float32 products in NumPy, and returns their FLOPs."""
    x = np.ones((2048, 2048), np.float32)
    for _ in range(PRODUCTS):
        x @ x
    return PRODUCTS * 2 * len(x) ** 3


def timed(workers: dict[str, Worker], rounds: int) -> dict[str, list[float]]:
    """The side that follows the large products runs slower, so the sides take turns at going first."""
    seconds: dict[str, list[float]] = {side: [] for side in [*workers, "products"]}
    order = collections.deque(workers)
    for _ in range(rounds):
        turns: dict[str, Step] = {side: workers[side].step for side in order}
        for side, taken in in_turn(turns | {"products": large_products}, 1).items():
            seconds[side] += taken
        order.rotate()
    return seconds


def real_shares(stories: str) -> tuple[float, float]:
    """The share of a batch's slots that hold a target: in our batches, and with one story to a row."""
    from jaxlm.config import freeze, load_config
    from jaxlm.training.plan import make_plan

    data = make_plan(freeze(load_config("mingru:full"), {"data.train": stories})).data
    batches = data.batches()
    packed = np.mean([next(batches).weights.mean() for _ in range(data.steps_per_epoch or 0)])
    return float(packed), float(np.minimum(data.train[""].lengths, data.shape.length).mean() / data.shape.length)


def main() -> None:
    flags = benchmarking.parser(__doc__, rounds=5)
    flags.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    flags.add_argument("--compile", action="store_true", help="Also time torch.compile, which takes minutes to start.")
    flags.add_argument("--bfloat16", action="store_true", help="For a CPU that has such instructions.")
    flags.add_argument("--python", metavar="FILE", help="Also time jaxlm under this interpreter, with its own JAX.")
    flags.add_argument("--against", type=Path, metavar="CHECKOUT", help="Time an earlier jaxlm in place of PyTorch.")
    flags.add_argument("--stories", metavar="FILE", help="TinyStories, or any documents of a usual length.")
    flags.add_argument("--serve", nargs=3, help=argparse.SUPPRESS)
    args = flags.parse_args()
    if args.serve:
        return serve(args.serve[0], args.serve[1], Path(args.serve[2]))

    product_flops = large_products()
    suffix = IN_BFLOAT16 * args.bfloat16
    peers = [name + suffix for name in ("PyTorch eager", *["torch.compile"] * args.compile)]
    peers += ["ours"] * args.bfloat16
    script = __file__
    if args.against:  # its weights, which every later version opens
        peers, script = [str(args.against)], benchmarking.script_in(args.against, __file__)
    results, kept = benchmarking.Results(args), {}
    for recipe in args.recipes:
        with tempfile.TemporaryDirectory() as folder:
            benchmarking.run_python([script, "--serve", "weights", recipe, folder])
            workers = {"timed": Worker("ours" + suffix, recipe, folder)}
            workers |= {x: Worker("ours" if args.against else x, recipe, folder, script=script) for x in peers}
            workers |= {"other": Worker("ours" + suffix, recipe, folder, args.python)} if args.python else {}
            losses = [worker.facts["loss"] for worker in workers.values()]
            tolerance = 1e-2 if args.bfloat16 else 1e-3
            check(max(losses) - min(losses) < tolerance, f"the losses of {recipe} differ: {losses}")
            seconds = kept[recipe] = timed(workers, args.rounds)
            peaks = {side: [worker.finish()] for side, worker in workers.items()}
        rate = product_flops / statistics.median(seconds["products"])
        share = workers["timed"].facts["flops"] / statistics.median(seconds["timed"]) / rate
        note = f"{share:.0%} of a matmul rate of {rate / 1e9:.0f} GFLOP/s"
        for peer in peers:
            results.add(Comparison(f"{recipe} step", peer, seconds["timed"], seconds[peer], "s", note))
            if args.python:
                results.add(Comparison(f"{recipe} step, {args.python}", peer, seconds["other"], seconds[peer]))
        results.add(Comparison(f"{recipe} peak memory", peers[0], peaks["timed"], peaks[peers[0]], "GB"))

    if args.stories and "mingru" in kept:  # a padded step does the work of a packed one, so it takes as long
        (packed, padded), slots = real_shares(args.stories), np.prod(RECIPES["mingru"][0][:3])
        own = [1e3 * x / (slots * packed) for x in kept["mingru"]["timed"]]
        for peer in peers:
            for layout, share in (("padded", padded), ("packed", packed)):
                other = [1e3 * x / (slots * share) for x in kept["mingru"][peer]]
                results.add(
                    Comparison("mingru, a real token", f"{peer}, {layout}", own, other, "ms", f"{share:.0%} real")
                )


if __name__ == "__main__":
    main()
