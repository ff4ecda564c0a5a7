"""Tokens a second and memory against the context's length, in training and decoding, for minGRU, attention and a
hybrid of the two. PyTorch's `nn.GRU`, in the same blocks, stands beside them.

Training is a forward and backward pass over at least 4,096 tokens. Its memory is XLA's scratch space or, for PyTorch,
the tensors kept for the backward pass. Decoding is at batch 1, and its memory is the state's.
"""

import argparse
import functools
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import benchmarking
import jax
import numpy as np
import torch
from full_models import random_weights

from jaxlm.data.batch import Piece, Shape, collate
from jaxlm.models import Tokens
from jaxlm.models.hybrid import Hybrid, HybridConfig
from jaxlm.models.params import Blueprint, Params
from jaxlm.objectives.base import score
from jaxlm.objectives.next_token import NextToken

WIDTH, LAYERS, VOCAB = 128, 2, 256
LEAST_TOKENS, NEW_TOKENS = 4096, 256
PATTERNS = {"minGRU": ("mingru",), "hybrid": ("mingru", "attention"), "attention": ("attention",)}
GRU, CHUNKED = "torch.nn.GRU", "minGRU in chunks"


class Work(NamedTuple):
    run: Callable[[], object]
    tokens: int
    memory: int  # bytes


def model_of(mixers: tuple[str, ...]) -> tuple[Blueprint, Params]:
    blueprint = Blueprint(Hybrid, HybridConfig(mixers=mixers, d_model=WIDTH, n_layers=LAYERS, n_heads=2))
    return blueprint, jax.device_put(random_weights(blueprint))


def random_ids(length: int) -> np.ndarray:
    return np.random.default_rng(0).integers(VOCAB, size=(max(LEAST_TOKENS // length, 1), length))


def our_training(blueprint: Blueprint, params: Params, ids: np.ndarray, chunk_len: int = 0) -> Work:
    batch = collate([[Piece(row, row)] for row in ids], (len(ids),), Shape(ids.shape[1]))
    objective = NextToken(chunk_len=chunk_len)
    gradient = jax.grad(lambda params, batch: score(objective, blueprint, params, batch, "float32").terms["targets"])
    compiled: Any = jax.jit(gradient).lower(params, batch).compile()
    scratch = compiled.memory_analysis().temp_size_in_bytes
    return Work(lambda: jax.block_until_ready(compiled(params, batch)), ids.size, scratch)


def our_decoding(blueprint: Blueprint, params: Params, length: int) -> Work:
    """A token costs the same however much of the cache is filled, so it starts empty."""

    @jax.jit
    def decode(params: Params, state: Any) -> jax.Array:
        model = blueprint.build(params)

        def step(position: Any, carry: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
            output = model(Tokens.whole(carry[0], position), carry[1])
            return model.next_logits(output.hidden[:, 0]).argmax(-1)[:, None], output.state

        return jax.lax.fori_loop(0, NEW_TOKENS, step, (np.zeros((1, 1), np.int32), state))[0]

    state = blueprint.abstract.initial_state(1, length)
    size = sum(x.nbytes for x in jax.tree.leaves(state))
    return Work(lambda: decode(params, state).block_until_ready(), NEW_TOKENS, size)


class GruModel(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        nn = torch.nn
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.grus = nn.ModuleList(nn.GRU(WIDTH, WIDTH, batch_first=True) for _ in range(LAYERS))
        self.mlps = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH, bias=False), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH, bias=False))
            for _ in range(LAYERS)
        )

    def forward(self, ids: Any, states: list[Any]) -> Any:
        """The logits. `states` are brought up to date."""
        x, norm = self.embed(ids), functools.partial(torch.nn.functional.rms_norm, normalized_shape=(WIDTH,))
        for i, (gru, mlp) in enumerate(zip(self.grus, self.mlps)):
            mixed, states[i] = gru(norm(x), states[i])
            x = x + mixed
            x = x + mlp(norm(x))
        return norm(x) @ self.embed.weight.T


def gru_training(ids: np.ndarray) -> Work:
    model, tokens, kept = GruModel(), torch.tensor(ids), {}

    def loss() -> Any:
        return torch.nn.functional.cross_entropy(model(tokens, [None] * LAYERS).flatten(0, 1), tokens.flatten())

    def note(tensor: Any) -> Any:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss()
    return Work(lambda: loss().backward(), ids.size, sum(kept.values()))


def gru_decoding() -> Work:
    model = GruModel()

    @torch.inference_mode()
    def decode() -> None:
        ids, states = torch.zeros(1, 1, dtype=torch.long), [None] * LAYERS
        for _ in range(NEW_TOKENS):
            ids = model(ids, states).argmax(-1)

    return Work(decode, NEW_TOKENS, 4 * LAYERS * WIDTH)


def draw(lengths: list[int], found: dict[tuple[str, str], list[tuple[float, float]]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 6), layout="constrained")
    for row, phase in zip(figure.subplots(2, 2, sharex=True), ("training", "decoding")):
        for column, (axes, unit) in enumerate(zip(row, ("tokens a second", "MB"))):
            for name in (name for name in (*PATTERNS, GRU, CHUNKED) if (phase, name) in found):
                axes.loglog(lengths, [pair[column] for pair in found[phase, name]], marker=".", label=name)
            axes.set_title(f"{phase.capitalize()}: {unit}")
            axes.set_xticks(lengths, [f"{length:,}" for length in lengths], rotation=30)
            axes.xaxis.minorticks_off()
    figure.axes[0].legend()
    figure.supxlabel("context, in tokens")
    figure.savefig(path, dpi=90)


def time_mingru(args: argparse.Namespace) -> None:
    """Each rate is also given against the first, which was timed in the same rounds."""
    works = {
        f"{length:,} tokens, chunk_len {chunk_len}": our_training(*model_of(("mingru",)), random_ids(length), chunk_len)
        for length in args.lengths
        for chunk_len in (0, args.chunk_len)
        if chunk_len < length
    }
    seconds = benchmarking.in_turn({name: work.run for name, work in works.items()}, args.rounds + 1)
    rates = {name: work.tokens / statistics.median(seconds[name][1:]) for name, work in works.items()}
    first = next(iter(rates.values()))
    for name, rate in rates.items():
        print(f"{name}: {rate:,.0f} tokens/s, {rate / first:.2f} of the first, {works[name].memory / 1e6:.0f} MB")


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--lengths", type=int, nargs="+", default=[256, 1024, 4096, 16384, 32768])
    flags.add_argument("--rounds", type=int, default=3, help="Timed ones, after one that warms up. [3]")
    flags.add_argument("--chunk_len", type=int, default=1024, help="train.chunk_len, for minGRU in chunks. [1024]")
    flags.add_argument("--mingru", action="store_true", help="Time only minGRU's training, at all lengths in turn.")
    flags.add_argument("--plot", type=benchmarking.plot_file, metavar="FILE")
    args = flags.parse_args()
    if args.mingru:
        time_mingru(args)
        return
    print(f"{benchmarking.machine()}\n\n| phase | context | model | tokens/s | MB |\n{'|---' * 5}|")
    found: dict[tuple[str, str], list[tuple[float, float]]] = {}
    for length in args.lengths:
        ids = random_ids(length)
        works = {("training", GRU): gru_training(ids), ("decoding", GRU): gru_decoding()}
        for name, mixers in PATTERNS.items():
            blueprint, params = model_of(mixers)
            works["training", name] = our_training(blueprint, params, ids)
            works["decoding", name] = our_decoding(blueprint, params, length)
            if name == "minGRU":
                works["training", CHUNKED] = our_training(blueprint, params, ids, args.chunk_len)
        seconds = benchmarking.in_turn({" ".join(key): work.run for key, work in works.items()}, args.rounds + 1)
        for (phase, name), work in sorted(works.items()):
            rate = work.tokens / statistics.median(seconds[f"{phase} {name}"][1:])
            found.setdefault((phase, name), []).append((rate, work.memory / 1e6))
            print(f"| {phase} | {length:,} | {name} | {rate:,.0f} | {work.memory / 1e6:.4g} |", flush=True)
    if args.plot:
        draw(args.lengths, found, args.plot)


if __name__ == "__main__":
    main()
