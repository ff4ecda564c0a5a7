"""Fine-tunes GPT-2 with the flags of the PyTorch script that this replaces. It is `jaxlm train --config=gpt2:full`.

Any --config.KEY=VALUE is passed on, and wins over these flags.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

from jaxlm import cli, train
from jaxlm.util import process

# flag: (config key, default)
FLAGS = {
    "model": ("model.pretrained", "gpt2"),
    "lr": ("optim.learning_rate", "2e-3"),
    "warmup": ("optim.warmup_steps", "100"),
    "wd": ("optim.weight_decay", "0.01"),
    "lr_scheduler": ("optim.schedule", "cosine"),
    "epochs": ("train.epochs", "1"),
    "logstep": ("train.log_every", "10"),
    "savestep": ("train.save_every", "100"),
    "evalstep": ("train.eval_every", "10"),
}


@cli.command
def main(argv: Sequence[str]) -> None:
    parser = cli.Parser("", __doc__)
    parser.prog = "finetune_gpt2.py"
    parser.add_argument("--data", help="A save_to_disk DatasetDict of input_ids and labels, or a file of pairs.")
    for flag, (key, default) in FLAGS.items():
        parser.add_argument(f"--{flag}", default=default, help=f"{key} [{default}]")
    parser.add_argument("--bs", type=int, default=256, help="Rows on each device [256]")
    parser.add_argument("--eval_strategy", choices=["steps", "epoch", "no"], default="steps")
    parser.add_argument("--local_rank", "--local-rank", type=int, default=-1, help="One process drives every device.")
    parser.add_argument("--project_name", default="GPT2_COCO")
    parser.add_argument("--run_name", default="gpt2_coco")
    parser.add_argument("--workdir", type=cli.path, help="[outputs/PROJECT_RUN]")
    args, overrides = parser.parse(argv, "config")
    if args.local_rank > 0:
        print(f"Rank {args.local_rank} has nothing to do: rank 0 drives every device.", file=sys.stderr)
        return

    process.reuse_freed_memory()
    import jax

    keys = {key: getattr(args, flag) for flag, (key, _) in FLAGS.items()}
    keys["optim.schedule"] = args.lr_scheduler.removesuffix("_with_warmup")
    keys["train.batch_size"] = args.bs * jax.device_count()
    keys |= {"tracking.project": args.project_name, "tracking.run_name": args.run_name}
    if args.lr_scheduler == "constant":  # Trainer's has no warm-up
        keys["optim.warmup_steps"] = 0
    if args.eval_strategy == "epoch":
        keys |= {"train.eval_every": 1, "train.eval_unit": "epochs"}
    elif args.eval_strategy == "no":
        keys |= {"train.eval_every": 0, "train.export": "last"}
    if args.data:
        keys["data.train"] = args.data
    workdir = args.workdir or Path("outputs") / f"{args.project_name}_{args.run_name}"
    flags = [f"--config.{key}={value}" for key, value in (keys | overrides).items()]
    train.train(["--config=gpt2:full", f"--workdir={workdir}", *flags])


if __name__ == "__main__":
    process.use_huge_pages()
    sys.exit(main())
