"""The recipes' models in plain PyTorch, as the benchmarks' peers. They read jaxlm's weights by jaxlm's names."""

from collections.abc import Mapping
from typing import Any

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
    """At its greatest depth, which is what training costs under every routing."""

    def body(self, x: Tensor) -> Tensor:
        half = x.shape[-1] // self.config["n_heads"] // 2
        angles = torch.arange(x.shape[1])[:, None] * 10_000.0 ** (-torch.arange(half) / half)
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
