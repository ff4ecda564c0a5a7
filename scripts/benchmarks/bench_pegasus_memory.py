"""The peak memory of a whole Pegasus run, against transformers' Trainer.

Both open the same 570M random weights, take two Adafactor steps of two rows of 512 + 128 tokens, and save.
Dropout is on, as in the recipe, so the two first losses agree only roughly.
"""

import argparse
import json
import tempfile
from pathlib import Path

import benchmarking
import numpy as np
from benchmarking import Comparison, check, logged, run_python, train_flags

EOS = 1


def train_peer(folder: Path) -> None:
    """Prints the first step's loss."""
    import transformers

    rows = [json.loads(line) for line in (folder / "rows.jsonl").read_text().splitlines()]
    steps = {"max_steps": 2, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "logging_steps": 1}
    optim = {"optim": "adafactor", "learning_rate": 5e-5, "warmup_steps": 500, "weight_decay": 0.01}
    arguments = transformers.TrainingArguments(folder / "theirs", use_cpu=True, report_to=[], **steps, **optim)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder / "base")
    losses: list[float] = []  # Trainer's own log has their sum
    model.register_forward_hook(lambda _, inputs, output: losses.append(output.loss.item()))
    transformers.Trainer(model, arguments, train_dataset=rows).train()  # it saves its last step
    print("\nloss", np.mean(losses[:2]))


def main() -> None:
    flags = benchmarking.parser(__doc__, rounds=1)
    flags.add_argument("--peer", type=Path, help=argparse.SUPPRESS)
    args = flags.parse_args()
    if args.peer:
        return train_peer(args.peer)

    ours, theirs, rng = [], [], np.random.default_rng(0)
    for _ in range(args.rounds):
        with tempfile.TemporaryDirectory() as name:
            folder, lengths = Path(name), {"input_ids": 512, "labels": 128}
            run_python([Path(__file__).with_name("bench_step.py"), "--serve", "weights", "pegasus", folder / "base"])
            rows = [{x: [*rng.integers(2, 96103, n - 1).tolist(), EOS] for x, n in lengths.items()} for _ in range(4)]
            (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
            settings = {"model.pretrained": folder / "base", "data.train": folder / "rows.jsonl", "train.steps": 2}
            settings |= {"data.validation_fraction": 0, "train.accumulation_steps": 2, "train.log_every": 1}
            ours.append(run_python(train_flags("pegasus:full", folder / "ours", settings)))
            theirs.append(run_python([__file__, f"--peer={folder}"]))
            losses = (
                logged(folder / "ours", "train/loss")[0],
                float(theirs[-1].output.rpartition("loss ")[2].split()[0]),
            )
            check(abs(losses[0] - losses[1]) < 0.2, f"the first losses differ: {losses}")
            check(any(folder.glob("theirs/*/model.safetensors")), "Trainer saved nothing")
    results = benchmarking.Results(args)
    results.add(Comparison("peak memory", "Trainer", [x.peak_gb for x in ours], [x.peak_gb for x in theirs], "GB"))


if __name__ == "__main__":
    main()
