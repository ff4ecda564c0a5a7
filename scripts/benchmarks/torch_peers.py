"""The recipes' models in plain PyTorch, as the benchmarks' peers. They read jaxlm's weights by jaxlm's names."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor


def log_space_scan(gate_logits: Tensor, candidate: Tensor) -> Tensor:
    """minGRU as its paper computes it: two cumulative sums over logarithms. All are [batch, time, width]."""
    log_g = torch.where(candidate >= 0, torch.log(F.relu(candidate) + 0.5), F.logsigmoid(candidate))
    log_decay = F.logsigmoid(-gate_logits).cumsum(1)
    return torch.exp(log_decay + torch.logcumsumexp(F.logsigmoid(gate_logits) + log_g - log_decay, 1))


class Peer(torch.nn.Module):
    """Maps ids and targets, both [batch, time], to the mean loss. A target of -100 does not count."""

    def __init__(self, config: Mapping[str, Any], weights: Mapping[str, Any]) -> None:
        super().__init__()
        self.config, self.weights = config, {}
        for name, value in weights.items():
            tensor = torch.as_tensor(value)
            self.weights[name] = torch.nn.Parameter(tensor.T.contiguous() if name.endswith("kernel") else tensor)
        self.registered = torch.nn.ParameterList(self.weights.values())

    def forward(self, ids: Tensor, targets: Tensor) -> Tensor:
        x = self.norm("final_norm", self.body(F.embedding(ids, self.weights["embed.embedding"])))
        logits = F.linear(x, self.weights["embed.embedding"]) if self.config["tie_head"] else self.linear("lm_head", x)
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())

    def body(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def linear(self, name: str, x: Tensor) -> Tensor:
        return F.linear(x, self.weights[f"{name}.kernel"], self.weights.get(f"{name}.bias"))

    def norm(self, name: str, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], self.weights[f"{name}.scale"], self.weights.get(f"{name}.bias"))

    def drop(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.config["dropout"], self.training)

    def heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.config["n_heads"], -1)).transpose(1, 2)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        rate = self.config["dropout"] * self.training
        return F.scaled_dot_product_attention(q, k, v, dropout_p=rate, is_causal=True).transpose(1, 2).flatten(2)


class MinGRU(Peer):
    def norm(self, name: str, x: Tensor) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], self.weights[f"{name}.scale"], 1e-5)

    def body(self, x: Tensor) -> Tensor:
        for at in (f"blocks.{i}" for i in range(self.config["n_layers"])):
            taps = self.weights[f"{at}.conv.taps"].flip(0).T[:, None]  # [width, 1, taps]
            padded = F.pad(x.transpose(1, 2), (taps.shape[2] - 1, 0))
            x = x + F.conv1d(padded, taps, self.weights[f"{at}.conv.bias"], groups=len(taps)).transpose(1, 2)
            y = self.norm(f"{at}.cell_norm", x)
            h = log_space_scan(self.linear(f"{at}.cell.gate", y), self.linear(f"{at}.cell.candidate", y))
            x = x + self.linear(f"{at}.out", h)
            x = x + self.linear(f"{at}.mlp.down", F.gelu(self.linear(f"{at}.mlp.up", self.norm(f"{at}.mlp_norm", x))))
        return x


class Transformer(Peer):
    def body(self, x: Tensor) -> Tensor:
        x = self.drop(x + self.weights["positions.embedding"][: x.shape[1]])
        for at in (f"blocks.{i}" for i in range(self.config["n_layers"])):
            qkv = self.linear(f"{at}.qkv", self.norm(f"{at}.attention_norm", x)).chunk(3, -1)
            x = x + self.drop(self.linear(f"{at}.out", self.attend(*map(self.heads, qkv))))
            inner = F.gelu(self.linear(f"{at}.mlp.up", self.norm(f"{at}.mlp_norm", x)))
            x = x + self.drop(self.linear(f"{at}.mlp.down", inner))
        return x


class Recursive(Peer):
    """At its greatest depth, which is what training costs under every routing but `expert`."""

    def body(self, x: Tensor) -> Tensor:
        half = x.shape[-1] // self.config["n_heads"] // 2
        angles = torch.arange(x.shape[1], device=x.device)[:, None] * 10_000.0 ** (
            -torch.arange(half, device=x.device) / half
        )
        cos, sin = angles.cos(), angles.sin()

        def rotate(x: Tensor) -> Tensor:
            first, second = x.chunk(2, -1)
            return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

        for at in [f"blocks.{i}" for i in range(self.config["n_layers"])] + ["shared"] * self.config["depths"][-1]:
            y = self.norm(f"{at}.attention_norm", x)
            q, k, v = (self.heads(self.linear(f"{at}.attention.{part}", y)) for part in ("query", "key", "value"))
            x = x + self.linear(f"{at}.attention.out", self.attend(rotate(q), rotate(k), v))
            inner = self.drop(F.gelu(self.linear(f"{at}.mlp.up", self.norm(f"{at}.mlp_norm", x))))
            x = x + self.drop(self.linear(f"{at}.mlp.down", inner))
        return x


PEERS = {"mingru": MinGRU, "transformer": Transformer, "recursive": Recursive}


def training_step(
    folder: Path,
    optim: Mapping[str, Any],
    token_ids: np.ndarray,
    source_ids: np.ndarray,
    *,
    device: str = "cpu",
    dtype: str = "float32",
    compiled: bool = False,
) -> tuple[float, Callable[[], None]]:
    """For an exported model: the first micro-batch's loss without dropout, and a function that takes a step.

    The ids are [micro-batches, rows, time], and the tokens have one more than a row holds.
    """
    config = json.loads((folder / "config.json").read_text())
    ids, sources = torch.tensor(token_ids, device=device), torch.tensor(source_ids, device=device)
    is_native = config["model_type"] == "jaxlm"
    if is_native:
        model = PEERS[config["family"]](config["options"], safetensors.torch.load_file(folder / "model.safetensors"))
    else:
        import transformers

        auto = transformers.AutoModelForSeq2SeqLM if sources.numel() else transformers.AutoModelForCausalLM
        model = auto.from_pretrained(folder)
    model.to(device)

    @torch.autocast(device, torch.bfloat16, enabled=dtype == "bfloat16")
    def loss_of(call: Any, part: int) -> Tensor:
        inputs, targets = ids[part, :, :-1], ids[part, :, 1:]
        if is_native:
            return call(inputs, targets)
        given = {"input_ids": sources[part], "decoder_input_ids": inputs} if sources.numel() else {"input_ids": inputs}
        return F.cross_entropy(call(**given, use_cache=False).logits.flatten(0, 1), targets.flatten())

    with torch.no_grad():
        first = loss_of(model.eval(), 0).item()
    rates = {"lr": optim["learning_rate"], "weight_decay": optim["weight_decay"]}
    if optim["name"] == "adafactor":
        optimizer = transformers.Adafactor(model.parameters(), scale_parameter=False, relative_step=False, **rates)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), fused=True, **rates)
    call = torch.compile(model.train()) if compiled else model.train()

    def step() -> None:
        for part in range(len(ids)):
            (loss_of(call, part) / len(ids)).backward()
        if optim["clip_norm"]:
            torch.nn.utils.clip_grad_norm_(model.parameters(), optim["clip_norm"])
        optimizer.step()
        optimizer.zero_grad()
        _wait_for(device)

    return first, step


def gru_pass(shape: tuple[int, ...], device: str) -> Callable[[], None]:
    """A GRU layer, forward and backward. On a GPU it takes float16, which cuDNN's has always had."""
    dtype = torch.float32 if device == "cpu" else torch.float16
    layer = torch.nn.GRU(shape[2], shape[2], batch_first=True, device=device, dtype=dtype)
    x = torch.randn(shape, device=device, dtype=dtype, requires_grad=True)

    def run() -> None:
        layer(x)[0].float().sum().backward()
        _wait_for(device)

    return run


def _wait_for(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()
