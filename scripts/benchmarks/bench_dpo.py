"""Times DPO on SmolLM2 against TRL's trainer, in float32, and compares their losses. It needs `pip install trl`.

Each side has its own process, and takes the same text pairs in the same order. Each draws its own adapters, so the
losses must agree only with `--rank=0`, which trains all the weights.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import benchmarking
from bench_step import Worker
from benchmarking import Comparison, check, in_turn

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAIRS, ALPHA, BETA = 2, 16, 0.1


def report(loss: float) -> None:
    """Tells the parent of a step, and waits for its word."""
    print(json.dumps({"loss": loss}), file=sys.__stdout__, flush=True)
    if not sys.stdin.readline():
        sys.exit()


def ours(rows: list[dict[str, str]], rank: int, length: int, rate: float, folder: str) -> None:
    from jaxlm.util import process

    process.reuse_freed_memory()  # as the train command does
    import jaxlm

    config = jaxlm.load_config("dpo:quick")
    config.model.update(lora_rank=rank, lora_alpha=ALPHA)
    config.objective.beta = BETA
    config.data.update(seq_len=length, shuffle=False, validation_fraction=0)
    config.optim.update(learning_rate=rate, schedule="constant", warmup_steps=0)
    config.train.update(steps=len(rows), batch_size=PAIRS, log_every=1, save_every=0, eval_every=0)

    def after_step(line: dict[str, Any]) -> None:
        if line["step"]:
            report(line["train/loss"])

    jaxlm.fit(config, folder, data=rows, callbacks=[after_step])


def theirs(rows: list[dict[str, str]], rank: int, length: int, rate: float, folder: str) -> None:
    import datasets
    import peft
    import torch
    import transformers
    import trl

    class InOrder(trl.DPOTrainer):
        def _get_train_sampler(self, *_: Any) -> Any:
            return torch.utils.data.SequentialSampler(self.train_dataset)

        def log(self, logs: dict[str, float], *_: Any, **__: Any) -> None:
            report(logs["loss"])

    options: dict[str, Any] = {"beta": BETA, "max_length": length, "max_steps": len(rows)}
    options |= {"per_device_train_batch_size": PAIRS}
    options |= {"learning_rate": rate, "lr_scheduler_type": "constant", "logging_steps": 1, "save_strategy": "no"}
    options |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": [], "disable_tqdm": True}

    def model() -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    InOrder(
        model(),
        ref_model=None if rank else model(),
        args=trl.DPOConfig(folder, **options),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=transformers.AutoTokenizer.from_pretrained(MODEL),
        peft_config=peft.LoraConfig(r=rank, lora_alpha=ALPHA, target_modules="all-linear") if rank else None,
    ).train()


def serve(side: str, file: str, sizes: str) -> None:
    rank, length = map(int, sizes.split())
    rows = []
    for row in json.loads(Path(file).read_text()):
        asked, *later = row["conversations"]
        if not later and len(asked["value"]) < length:  # so that no pair is left without a reply
            replies = {side: row[side]["value"].strip() for side in ("chosen", "rejected")}
            rows.append({"prompt": f"{asked['value'].strip()}\n"} | replies)
    if side == "ours":
        from jaxlm.util import process

        process.use_huge_pages()
    sys.stdout = sys.stderr
    with tempfile.TemporaryDirectory() as folder:
        (ours if side == "ours" else theirs)(rows, rank, length, 1e-4 if rank else 1e-6, folder)


def main() -> None:
    flags = benchmarking.parser(__doc__, rounds=7)
    flags.add_argument("file", nargs="?", help="preferences.json")
    flags.add_argument("--rank", type=int, default=8)
    flags.add_argument("--length", type=int, default=256)
    flags.add_argument("--serve", nargs=3, help=argparse.SUPPRESS)
    args = flags.parse_args()
    if args.serve:
        return serve(*args.serve)

    sizes = f"{args.rank} {args.length}"
    workers = {side: Worker(side, args.file, sizes, script=__file__) for side in ("ours", "trl")}
    seconds = in_turn({side: worker.step for side, worker in workers.items()}, args.rounds)
    peaks = {side: [worker.finish()] for side, worker in workers.items()}
    results, work = benchmarking.Results(args), f"DPO, rank {args.rank}, {PAIRS} pairs of {args.length}"
    results.add(Comparison(work, "TRL", seconds["ours"], seconds["trl"]))
    results.add(Comparison(f"{work}, peak memory", "TRL", peaks["ours"], peaks["trl"], "GB"))
    losses = [[answer["loss"] for answer in worker.answers] for worker in workers.values()]
    gap = max(abs(ours - theirs) for ours, theirs in zip(*losses))
    span = f"from {min(losses[0]):.3f} to {max(losses[0]):.3f}"
    print(f"\nOver {len(losses[0])} steps, {span}, the losses differ by {gap:.1e}.")
    check(args.rank > 0 or gap < 1e-3, f"the losses differ: {losses}")


if __name__ == "__main__":
    main()
