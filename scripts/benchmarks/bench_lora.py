"""Times a LoRA step of SmolLM2, and measures peak memory, against PEFT. Both adapt every layer, in float32.

Each side has its own process and the same batch, and their first losses must agree. Steps take turns between a loss on
every token and, as in a chat, on the last quarter of every 128.
"""

import argparse
import itertools
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

import benchmarking
import numpy as np
from bench_step import Worker
from benchmarking import Comparison, check, in_turn

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Step = Callable[[np.ndarray], float]  # takes the targets, with -100 where there is no loss
RANK, ALPHA, RATE = 8, 16, 1e-4


def ours(ids: np.ndarray, side: str, facts: dict[str, float]) -> Step:
    """The sides "loop" and "layers" compile afresh, in that form. `facts` gets the time of that."""
    from jaxlm.util import process

    process.use_huge_pages()  # as the train command does
    process.reuse_freed_memory()
    if side == "ours":
        process.cache_compilations()
    import dataclasses

    import jax

    from jaxlm.data.batch import Piece, Shape, collate
    from jaxlm.parallel.mesh import Mesh
    from jaxlm.store.open_model import open_model
    from jaxlm.training.options import OptimConfig
    from jaxlm.training.step import Stepper, step_scalars

    stored, mesh = open_model(MODEL), Mesh()
    blueprint = dataclasses.replace(
        stored.card.blueprint, lora_rank=RANK, lora_scale=ALPHA / RANK, stacks_adapters=True
    )
    blueprint = blueprint.with_options(scan_layers=side == "loop")
    stepper = Stepper(blueprint, OptimConfig(), mesh, "float32")
    shape = (1, len(ids)), Shape(ids.shape[1])
    began = time.perf_counter()
    stepper.trace(collate([], *shape)).lower().compile()
    facts["compiling"] = time.perf_counter() - began
    state = stepper.initial_state(np.uint32(0), stored.read(blueprint, stepper.place_weight))
    jax.block_until_ready(state)
    process.release_freed_memory()

    def step(targets: np.ndarray) -> float:
        nonlocal state
        batch = collate([[Piece(*row)] for row in zip(ids, targets)], *shape)
        state, result = jax.block_until_ready(stepper.step(state, mesh.place_batch(batch), *step_scalars(rate=RATE)))
        total, count = result.sums["loss"]
        return float(total) / float(count)

    return step


def theirs(ids: np.ndarray) -> Step:
    import peft
    import torch
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear")).train()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, tokens = torch.optim.AdamW(trained, RATE, fused=True), torch.tensor(ids)

    def step(targets: np.ndarray) -> float:
        logits = model(input_ids=tokens, use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), torch.tensor(targets).flatten())
        del logits
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def serve(side: str, rows: int, length: int) -> None:
    if side == "tokenizer":  # converted once and cached, as after any first use of the model
        from jaxlm.store.open_model import open_model

        open_model(MODEL)
        return
    ids, every = np.random.default_rng(0).integers(20, 49152, (2, rows, length))
    replies = np.where(np.arange(length) % 128 >= 96, every, -100)
    facts: dict[str, float] = {}
    step = theirs(ids) if side == "peft" else ours(ids, side, facts)
    print(json.dumps(facts | {"loss": step(every)}), flush=True)
    for _, targets in zip(sys.stdin, itertools.cycle([every, every, replies])):
        step(targets)
        print("{}", flush=True)


def main() -> None:
    flags = benchmarking.parser(__doc__, rounds=7)
    flags.add_argument("--rows", type=int, default=2)
    flags.add_argument("--length", type=int, default=256)
    flags.add_argument("--against", type=Path, metavar="CHECKOUT", help="Time another jaxlm in place of PEFT.")
    flags.add_argument("--loop", action="store_true", help="Time the blocks as one loop against them unrolled.")
    flags.add_argument("--serve", nargs=3, help=argparse.SUPPRESS)
    args = flags.parse_args()
    if args.serve:
        return serve(args.serve[0], int(args.serve[1]), int(args.serve[2]))

    benchmarking.run_python([__file__, "--serve", "tokenizer", 0, 0])
    peer, side, script = "peft", "peft", __file__
    if args.against:
        peer, side, script = str(args.against), "ours", benchmarking.script_in(args.against, __file__)
    elif args.loop:
        peer = side = "layers"
    workers = {
        "ours": Worker("loop" if args.loop else "ours", args.rows, args.length, script=__file__),
        "peer": Worker(side, args.rows, args.length, script=script),
    }
    losses = [worker.facts["loss"] for worker in workers.values()]
    check(max(losses) - min(losses) < 1e-3, f"the losses differ: {losses}")
    # A turn's first step does not count: while a process waits, a virtual machine takes its freed memory away.
    kinds = "waking", "every token", "a quarter of the tokens"
    seconds = in_turn({f"{side} {x}": worker.step for side, worker in workers.items() for x in kinds}, args.rounds)
    peaks = {side: [worker.finish()] for side, worker in workers.items()}
    results, work = benchmarking.Results(args), f"LoRA, {args.rows} x {args.length}"
    for kind in kinds[1:]:
        results.add(Comparison(f"{work}, loss on {kind}", peer, seconds[f"ours {kind}"], seconds[f"peer {kind}"]))
    if args.loop and not args.against:
        looped, unrolled = (worker.facts["compiling"] for worker in workers.values())
        results.add(Comparison(f"{work}, tracing and compiling", peer, [looped], [unrolled]))
    results.add(Comparison(f"{work}, peak memory", peer, peaks["ours"], peaks["peer"], "GB"))


if __name__ == "__main__":
    main()
