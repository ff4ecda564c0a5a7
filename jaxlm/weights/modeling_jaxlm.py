"""jaxlm's minGRU, minLSTM and hybrid models in PyTorch. jaxlm copies this file into its exports.

It needs only torch and transformers. The weights have jaxlm's names, and kernels are [in, out].
Recurrences go a token at a time, so it suits generating and scoring more than training. It has no
dropout. A row holds one text, padded on either side.
"""

import dataclasses
from collections.abc import Callable
from types import SimpleNamespace as Options
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "relu": functional.relu,
    "relu_squared": lambda x: functional.relu(x).square(),
    "silu": functional.silu,
}
State = dict[nn.Module, tuple[Tensor, ...]]  # what each layer remembers, with the batch first


class Context(NamedTuple):
    real: Tensor  # bool [batch, time], false for padding
    positions: Tensor  # [batch, time]
    state: State


def weight(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.zeros(shape))


class Linear(nn.Module):
    def __init__(self, d_in: int, d_out: int, bias: bool = False) -> None:
        super().__init__()
        self.kernel = weight(d_in, d_out)
        self.bias = weight(d_out) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x.to(self.kernel.dtype), self.kernel.T, self.bias)


class Norm(nn.Module):
    def __init__(self, width: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.scale, self.eps = weight(width), eps

    def forward(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], eps=self.eps) * self.scale


class MLP(nn.Module):
    def __init__(self, options: Options, bias: bool) -> None:
        super().__init__()
        inner = options.d_ff or 4 * options.d_model
        self.up = Linear(options.d_model, inner, bias)
        self.down = Linear(inner, options.d_model, bias)
        self.activation = options.activation

    def forward(self, x: Tensor) -> Tensor:
        return self.down(ACTIVATIONS[self.activation](self.up(x)))


class Conv(nn.Module):
    """Depthwise and causal. Tap j weighs the input j steps back."""

    def __init__(self, width: int, taps: int, bias: bool = True) -> None:
        super().__init__()
        self.taps = weight(taps, width)
        self.bias = weight(width) if bias else None

    def forward(self, x: Tensor, context: Context) -> Tensor:
        (batch, time, width), reach = x.shape, len(self.taps) - 1
        (history,) = context.state.get(self, [x.new_zeros(batch, reach, width)])
        inputs = torch.cat([history, x * context.real[..., None]], 1)
        context.state[self] = (inputs[:, time:],)
        y = sum(tap * inputs[:, reach - j : reach - j + time] for j, tap in enumerate(self.taps))
        return y if self.bias is None else y + self.bias


class Recurrence(nn.Module):
    """h = (1 - z) h + z g(candidate). minLSTM has a second gate that shapes z."""

    def __init__(self, width: int, inner: int, is_lstm: bool) -> None:
        super().__init__()
        names = ["candidate", "gate", "forget"] if is_lstm else ["candidate", "gate"]
        self.cell = nn.ModuleDict({name: Linear(width, inner) for name in names})
        self.out = Linear(inner, width)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        logits, candidate = self.cell.gate(x), self.cell.candidate(x)
        if "forget" in self.cell:
            logits = functional.logsigmoid(logits) - functional.logsigmoid(self.cell.forget(x))
        gates = widened(logits).sigmoid() * context.real[..., None]
        candidate = widened(torch.where(candidate >= 0, candidate + 0.5, candidate.sigmoid()))
        (h,) = context.state.get(self, [torch.zeros_like(gates[:, 0])])
        hidden = []
        for z, new in zip(gates.unbind(1), candidate.unbind(1)):
            h = torch.lerp(h, new, z)
            hidden.append(h)
        context.state[self] = (h,)
        return self.out(torch.stack(hidden, 1))


class Attention(nn.Module):
    def __init__(self, options: Options, window: int | None = None, gated: bool = False) -> None:
        super().__init__()
        width, self.heads = options.d_model, options.n_heads
        self.query = Linear(width, 2 * width if gated else width)
        self.key, self.value, self.out = (Linear(width, width) for _ in range(3))
        if gated:
            self.query_norm, self.key_norm = (Norm(width // self.heads, 1e-6) for _ in range(2))
        self.window, self.gated, self.theta = window, gated, options.rope_theta

    def forward(self, x: Tensor, context: Context) -> Tensor:
        layers = self.query, self.key, self.value
        queries, keys, values = (layer(x).unflatten(-1, (self.heads, -1)) for layer in layers)
        if self.gated:
            queries, gate = queries.chunk(2, -1)
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        if self.theta:
            queries, keys = (self.rotated(y, context.positions) for y in (queries, keys))

        seen = keys, values, context.real, context.positions  # each is [batch, time, ...]
        if self in context.state:
            seen = tuple(torch.cat(pair, 1) for pair in zip(context.state[self], seen))
        context.state[self] = tuple(y[:, -self.window :] for y in seen) if self.window else seen
        keys, values, real, positions = seen
        behind = context.positions[:, :, None] - positions[:, None]  # [batch, queries, keys]
        allowed = real[:, None] & (behind >= 0) & (behind < (self.window or torch.inf))
        allowed |= ~context.real[..., None]  # padding must attend to something
        queries, keys, values = (y.transpose(1, 2) for y in (queries, keys, values))
        mixed = functional.scaled_dot_product_attention(queries, keys, values, allowed[:, None])
        mixed = mixed.transpose(1, 2)
        return self.out((mixed * gate.sigmoid() if self.gated else mixed).flatten(2))

    def rotated(self, x: Tensor, positions: Tensor) -> Tensor:
        first, second = widened(x).chunk(2, -1)
        pairs = first.shape[-1]
        frequencies = self.theta ** (-torch.arange(pairs).to(first) / pairs)
        angles = positions[..., None, None] * frequencies
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


class Delta(nn.Module):
    """The gated delta rule: each head's memory fades, and is then corrected at the key."""

    def __init__(self, options: Options, convolved: bool) -> None:
        super().__init__()
        width, self.heads = options.d_model, options.n_heads
        value_dim = width // self.heads
        key_width = self.heads * max(value_dim // 2, 1)
        self.widths, self.convolved = [key_width, key_width, width], convolved
        if convolved:
            self.qkv = Linear(width, sum(self.widths))
            self.conv = Conv(sum(self.widths), 4, bias=False)
        else:
            self.query, self.key, self.value = (Linear(width, size) for size in self.widths)
        self.gate, self.out = Linear(width, width), Linear(width, width)
        self.strength, self.fade = Linear(width, self.heads), Linear(width, self.heads)
        self.fade_bias, self.fade_log_scale = weight(self.heads), weight(self.heads)
        self.norm = Norm(value_dim, 1e-6)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        if self.convolved:
            projected = self.conv(self.qkv(x), context).split(self.widths, -1)
        else:
            projected = self.query(x), self.key(x), self.value(x)
        queries, keys, values, gate = (
            functional.silu(widened(y)).unflatten(-1, (self.heads, -1)) for y in (*projected, self.gate(x))
        )
        queries, keys = (y * (y.square().sum(-1, True) + 1e-6).rsqrt() for y in (queries, keys))
        queries = queries * keys.shape[-1] ** -0.5
        real = context.real[..., None]
        fading = self.fade_log_scale.exp() * functional.softplus(widened(self.fade(x)) + self.fade_bias)
        decays, strengths = (-fading * real).exp(), widened(self.strength(x)).sigmoid() * real

        empty = keys.new_zeros(len(x), self.heads, keys.shape[-1], values.shape[-1])
        (memory,), recalled = context.state.get(self, [empty]), []
        for t in range(x.shape[1]):
            memory = decays[:, t, :, None, None] * memory
            error = values[:, t] - torch.einsum("bhk,bhkv->bhv", keys[:, t], memory)
            memory = memory + torch.einsum("bh,bhk,bhv->bhkv", strengths[:, t], keys[:, t], error)
            recalled.append(torch.einsum("bhk,bhkv->bhv", queries[:, t], memory))
        context.state[self] = (memory,)
        return self.out((self.norm(torch.stack(recalled, 1)) * gate).flatten(2))


class ShortConv(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gates_and_value, self.out = Linear(width, 3 * width), Linear(width, width)
        self.conv = Conv(width, 3, bias=False)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        before, after, value = self.gates_and_value(x).chunk(3, -1)
        return self.out(after * self.conv(before * value, context))


class Convolved(nn.Module):
    def __init__(self, conv: Conv, inner: nn.Module) -> None:
        super().__init__()
        self.conv, self.inner = conv, inner

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return self.inner(self.conv(x, context), context)


class HybridBlock(nn.Module):
    def __init__(self, options: Options, name: str) -> None:
        super().__init__()
        width, inner = options.d_model, options.d_inner
        mixers: dict[str, Callable[[], nn.Module]] = {
            "mingru": lambda: Recurrence(width, inner or 8 * max(round(width / 6), 1), False),
            "minlstm": lambda: Recurrence(width, inner or width, True),
            "attention": lambda: Attention(options),
            "window": lambda: Attention(options, window=options.window),
            "gated_attention": lambda: Attention(options, gated=True),
            "delta": lambda: Delta(options, convolved=False),
            "conv_delta": lambda: Delta(options, convolved=True),
            "short_conv": lambda: ShortConv(width),
        }
        self.mixer = mixers[name]()
        if options.conv_width:
            self.mixer = Convolved(Conv(width, options.conv_width), self.mixer)
        self.mixer_norm, self.mlp_norm = Norm(width), Norm(width)
        self.mlp = MLP(options, bias=False)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        x = x + self.mixer(self.mixer_norm(x), context)
        return x + self.mlp(self.mlp_norm(x))


class MinGRUBlock(Recurrence):
    def __init__(self, options: Options, is_lstm: bool) -> None:
        width = options.d_model
        super().__init__(width, options.d_inner or 2 * width, is_lstm)
        self.conv = Conv(width, options.conv_width) if options.conv_width else None
        self.cell_norm = Norm(width)
        self.mlp_norm = None if options.d_ff == 0 else Norm(width)
        self.mlp = None if options.d_ff == 0 else MLP(options, bias=True)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        if self.conv is not None:
            x = x + self.conv(x, context)
        x = x + super().forward(self.cell_norm(x), context)
        if self.mlp is not None and self.mlp_norm is not None:
            x = x + self.mlp(self.mlp_norm(x))
        return x


def widened(x: Tensor) -> Tensor:
    """A recurrent state is at least float32, or small updates to it would be lost."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


@dataclasses.dataclass
class RecurrentCache:
    state: State = dataclasses.field(default_factory=dict)
    length: int = 0  # slots read, padding included

    def get_seq_length(self) -> int:
        return self.length

    def reorder_cache(self, rows: Tensor) -> None:
        self.state = {layer: tuple(x[rows] for x in own) for layer, own in self.state.items()}


@dataclasses.dataclass
class Output(transformers.utils.ModelOutput):
    loss: Tensor | None = None
    logits: Tensor | None = None
    cache: RecurrentCache | None = None


class JaxlmConfig(transformers.PretrainedConfig):
    """`family` and `options` are jaxlm's."""

    model_type = "jaxlm"


class JaxlmForCausalLM(transformers.PreTrainedModel, transformers.GenerationMixin):
    config_class = JaxlmConfig

    def __init__(self, config: JaxlmConfig) -> None:
        super().__init__(config)
        options = Options(**config.options)
        self.embed = nn.ParameterDict({"embedding": weight(options.vocab_size, options.d_model)})
        self.blocks = nn.ModuleList()
        for i in range(options.n_layers):
            if config.family == "hybrid":
                self.blocks.append(HybridBlock(options, options.mixers[i % len(options.mixers)]))
            else:
                self.blocks.append(MinGRUBlock(options, config.family == "minlstm"))
        self.final_norm = Norm(options.d_model)
        self.lm_head = None if options.tie_head else Linear(options.d_model, options.vocab_size)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        cache: RecurrentCache | None = None,
        labels: Tensor | None = None,
        **unused: Any,
    ) -> Output:
        """`attention_mask` covers the cached tokens too. The cache is changed in place."""
        cache, (batch, time) = cache or RecurrentCache(), input_ids.shape
        cache.length += time
        if attention_mask is None:
            attention_mask = input_ids.new_ones(batch, cache.length)
        positions = attention_mask.long().cumsum(1)[:, -time:] - 1
        context = Context(attention_mask[:, -time:].bool(), positions, cache.state)
        x = self.embed.embedding[input_ids]
        for block in self.blocks:
            x = block(x, context)
        x = self.final_norm(x)
        logits = x @ self.embed.embedding.T if self.lm_head is None else self.lm_head(x)
        loss = None
        if labels is not None:
            loss = functional.cross_entropy(widened(logits[:, :-1]).mT, labels[:, 1:])
        return Output(loss=loss, logits=logits, cache=cache)

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, cache: Any = None, **options: Any
    ) -> dict[str, Any]:
        if not options.get("use_cache", True):
            cache = None
        unread = input_ids if cache is None else input_ids[:, cache.length :]
        return {"input_ids": unread, "attention_mask": attention_mask, "cache": cache}

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False
