"""Times a cold process, from start to exit, that learns a text's characters: configs/shakespeare.py against a PyTorch
transformer with the settings of nanoGPT's CPU recipe.

Both are scored on all of the text's last 10% in windows of 64. Ours starts with empty caches, and with another seed in
each round. It must end at or below the peer's loss, and below `--target`.
"""

import argparse
import math
import tempfile
from pathlib import Path

import benchmarking
from benchmarking import Comparison, check, logged, run_python, train_flags

CONTEXT, WIDTH, LAYERS, ROWS, STEPS, WARMUP = 64, 128, 4, 12, 2000, 100


def train_peer(path: Path, seed: int) -> None:
    """Prints the targets scored and their mean loss."""
    import torch
    from torch_peers import Transformer

    torch.manual_seed(seed)
    text = path.read_text(encoding="utf-8")
    index = {character: i for i, character in enumerate(sorted(set(text)))}
    train, validation = torch.tensor([index[x] for x in text]).tensor_split([int(0.9 * len(text))])
    weights = {"embed.embedding": torch.randn(len(index), WIDTH), "positions.embedding": torch.randn(CONTEXT, WIDTH)}
    weights = {name: 0.02 * x for name, x in weights.items()} | {"final_norm.scale": torch.ones(WIDTH)}
    for at in (f"blocks.{i}" for i in range(LAYERS)):
        weights |= {f"{at}.{name}_norm.scale": torch.ones(WIDTH) for name in ("attention", "mlp")}
        for name, d_in, d_out in [("qkv", 1, 3), ("out", 1, 1), ("mlp.up", 1, 4), ("mlp.down", 4, 1)]:
            std = 0.02 / math.sqrt(2 * LAYERS) if d_out == 1 else 0.02
            weights[f"{at}.{name}.kernel"] = std * torch.randn(d_in * WIDTH, d_out * WIDTH)
    model = Transformer({"n_layers": LAYERS, "n_heads": 4, "dropout": 0.0, "tie_head": True}, weights)
    groups = [{"params": [x for x in model.parameters() if x.ndim == n], "weight_decay": (n - 1) / 10} for n in (1, 2)]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)

    for step in range(STEPS):
        cosine = (1 + math.cos(math.pi * (step - WARMUP) / (STEPS - WARMUP))) / 2
        for group in optimizer.param_groups:
            group["lr"] = 1e-3 * (step + 1) / WARMUP if step < WARMUP else 1e-4 + 9e-4 * cosine
        rows = train[torch.randint(len(train) - CONTEXT, (ROWS, 1)) + torch.arange(CONTEXT + 1)]
        model(rows[:, :-1], rows[:, 1:]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    spare = (0, -(len(validation) - 1) % CONTEXT)
    inputs = torch.nn.functional.pad(validation[:-1], spare).view(-1, CONTEXT)
    targets = torch.nn.functional.pad(validation[1:], spare, value=-100).view(-1, CONTEXT)
    with torch.no_grad():
        total = sum(model(x, y).item() * int((y >= 0).sum()) for x, y in zip(inputs.split(64), targets.split(64)))
    print(len(validation) - 1, total / (len(validation) - 1))


def main() -> None:
    flags = benchmarking.parser(__doc__, rounds=3)
    flags.add_argument("text", type=Path, help="Tiny Shakespeare, or another text of about a megabyte.")
    flags.add_argument("--target", type=float, default=1.88, help="[1.88]")
    flags.add_argument("--peer_seed", type=int, help=argparse.SUPPRESS)
    args = flags.parse_args()
    if args.peer_seed is not None:
        return train_peer(args.text, args.peer_seed)

    ours, theirs, losses = [], [], []
    for seed in range(args.rounds):
        with tempfile.TemporaryDirectory() as folder:
            workdir, settings = Path(folder) / "run", {"data.train": args.text, "seed": seed}
            cold = benchmarking.own_caches(Path(folder))
            ours.append(run_python(train_flags("shakespeare", workdir, settings), **cold).seconds)
            tokens, loss = (logged(workdir, key)[-1] for key in ("eval/tokens", "eval/loss"))
        peer = run_python([__file__, args.text, f"--peer_seed={seed}"])
        peer_tokens, peer_loss = map(float, peer.output.split()[-2:])
        check(tokens == peer_tokens, f"we scored {tokens} targets, and the peer {peer_tokens}")
        check(loss <= min(peer_loss, args.target), f"our loss is {loss:.3f}, and the peer's {peer_loss:.3f}")
        theirs.append(peer.seconds)
        losses.append(f"{loss:.3f} / {peer_loss:.3f}")
    note = f"losses, ours / theirs: {', '.join(losses)}"
    benchmarking.Results(args).add(Comparison(args.text.name, "nanoGPT's CPU recipe", ours, theirs, "s", note))


if __name__ == "__main__":
    main()
