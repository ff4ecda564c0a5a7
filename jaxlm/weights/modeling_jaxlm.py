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
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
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
    """RMSNorm, or else LayerNorm."""

    def __init__(self, width: int, eps: float = 1e-5, rms: bool = True) -> None:
        super().__init__()
        self.scale, self.eps = weight(width), eps
        self.bias = None if rms else weight(width)

    def forward(self, x: Tensor) -> Tensor:
        if self.bias is not None:
            return functional.layer_norm(x, x.shape[-1:], self.scale, self.bias, self.eps)
        return functional.rms_norm(x, x.shape[-1:], eps=self.eps) * self.scale


class MLP(nn.Module):
    def __init__(self, options: Options, bias: bool, gated: bool = False) -> None:
        super().__init__()
        inner = options.d_ff or 4 * options.d_model
        self.up = Linear(options.d_model, inner, bias)
        self.gate = Linear(options.d_model, inner, bias) if gated else None
        self.down = Linear(inner, options.d_model, bias)
        self.activation = options.activation

    def forward(self, x: Tensor) -> Tensor:
        activate = ACTIVATIONS[self.activation]
        return self.down(activate(self.up(x)) if self.gate is None else activate(self.gate(x)) * self.up(x))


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


def running_average(layer: nn.Module, gates: Tensor, values: Tensor, context: Context) -> Tensor:
    """h = (1 - gate) h + gate value, for each token."""
    (h,), hidden = context.state.get(layer, [torch.zeros_like(gates[:, 0])]), []
    for z, new in zip(gates.unbind(1), values.unbind(1)):
        h = torch.lerp(h, new, z)
        hidden.append(h)
    context.state[layer] = (h,)
    return torch.stack(hidden, 1)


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
        return self.out(running_average(self, gates, candidate, context))


def attend(layer: nn.Module, heads: list[Tensor], context: Context, window: int | None = None) -> Tensor:
    """Queries, keys and values -> averages, each [batch, time, heads, head_dim]. It keeps the layer's cache."""
    queries, *new = heads
    seen = *new, context.real, context.positions  # each is [batch, time, ...]
    if layer in context.state:
        seen = tuple(torch.cat(pair, 1) for pair in zip(context.state[layer], seen))
    context.state[layer] = tuple(y[:, -window:] for y in seen) if window else seen
    keys, values, real, positions = seen
    behind = context.positions[:, :, None] - positions[:, None]  # [batch, queries, keys]
    allowed = real[:, None] & (behind >= 0) & (behind < (window or torch.inf))
    allowed |= ~context.real[..., None]  # padding must attend to something
    queries, keys, values = (y.transpose(1, 2) for y in (queries, keys, values))
    return functional.scaled_dot_product_attention(
        queries, keys, values, allowed[:, None], enable_gqa=keys.shape[1] < queries.shape[1]
    ).transpose(1, 2)


def rotated(x: Tensor, positions: Tensor, frequencies: list[float], amplitude: float = 1.0) -> Tensor:
    pairs, wide = len(frequencies), widened(x)
    first, second, still = wide.split([pairs, pairs, x.shape[-1] - 2 * pairs], -1)
    angles = positions[..., None, None] * wide.new_tensor(frequencies)
    cos, sin = amplitude * angles.cos(), amplitude * angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin, still], -1).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, options: Options, window: int | None = None, gated: bool = False) -> None:
        super().__init__()
        width, self.heads = options.d_model, options.n_heads
        self.query = Linear(width, 2 * width if gated else width)
        self.key, self.value, self.out = (Linear(width, width) for _ in range(3))
        if gated:
            self.query_norm, self.key_norm = (Norm(width // self.heads, 1e-6) for _ in range(2))
        self.window, self.gated = window, gated
        pairs = width // self.heads // 2 if options.rope_theta else 0
        self.frequencies = [options.rope_theta ** (-i / pairs) for i in range(pairs)]

    def forward(self, x: Tensor, context: Context) -> Tensor:
        layers = self.query, self.key, self.value
        queries, keys, values = (layer(x).unflatten(-1, (self.heads, -1)) for layer in layers)
        if self.gated:
            queries, gate = queries.chunk(2, -1)
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        queries, keys = (rotated(y, context.positions, self.frequencies) for y in (queries, keys))
        mixed = attend(self, [queries, keys, values], context, self.window)
        return self.out((mixed * gate.sigmoid() if self.gated else mixed).flatten(2))


def delta_rule(layer: nn.Module, heads: list[Tensor], decays: Tensor, strengths: Tensor, context: Context) -> Tensor:
    """Each head's memory fades, and is then corrected at the key. Shapes are as for `attend`."""
    queries, keys, values = heads
    empty = keys.new_zeros(len(keys), *keys.shape[2:], values.shape[-1])
    (memory,), recalled = context.state.get(layer, [empty]), []
    for t in range(keys.shape[1]):
        memory = decays[:, t, :, None, None] * memory
        error = values[:, t] - torch.einsum("bhk,bhkv->bhv", keys[:, t], memory)
        memory = memory + torch.einsum("bh,bhk,bhv->bhkv", strengths[:, t], keys[:, t], error)
        recalled.append(torch.einsum("bhk,bhkv->bhv", queries[:, t], memory))
    context.state[layer] = (memory,)
    return torch.stack(recalled, 1)


def unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, True) + 1e-6).rsqrt()


class Delta(nn.Module):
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
        queries, keys = unit(queries) * keys.shape[-1] ** -0.5, unit(keys)
        real = context.real[..., None]
        fading = self.fade_log_scale.exp() * functional.softplus(widened(self.fade(x)) + self.fade_bias)
        decays, strengths = (-fading * real).exp(), widened(self.strength(x)).sigmoid() * real
        recalled = delta_rule(self, [queries, keys, values], decays, strengths, context)
        return self.out((self.norm(recalled) * gate).flatten(2))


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


class Replacement(nn.Module):
    """What `jaxlm hybridize` puts in attention's place: a minGRU or a delta rule over its values."""

    def __init__(self, options: Options, head_dim: int) -> None:
        super().__init__()
        width, inner = options.d_model, options.n_heads * head_dim
        self.value, self.out_gate = Linear(width, inner, True), Linear(width, inner, True)
        self.conv, self.out = Conv(inner, 4, bias=False), Linear(inner, width, True)
        self.by_head, self.is_delta = (options.n_heads, head_dim), options.recurrent_mixer == "delta"
        if self.is_delta:
            self.query, self.key, self.pull = Linear(width, inner, True), Linear(width, inner, True), weight(inner)
            self.fade, self.strength = (Linear(width, options.n_heads, True) for _ in range(2))
        else:
            self.gate = Linear(width, inner, True)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        values, real = widened(self.conv(self.value(x), context)), context.real[..., None]
        if self.is_delta:
            projected = widened(self.query(x)), widened(self.key(x)), values, self.pull
            queries, keys, values, pull = (y.unflatten(-1, self.by_head) for y in projected)
            decays = (-functional.softplus(widened(self.fade(x))) * real).exp()
            strengths = widened(self.strength(x)).sigmoid() * real
            heads = [unit(unit(queries) + pull), unit(unit(keys) + pull), values]
            mixed = delta_rule(self, heads, decays, strengths, context).flatten(2)
        else:
            mixed = running_average(self, widened(self.gate(x)).sigmoid() * real, values, context)
        return self.out(mixed * self.out_gate(x).sigmoid())


class LlamaAttention(nn.Module):
    def __init__(self, options: Options, head_dim: int, number: int) -> None:
        super().__init__()
        width, inner = options.d_model, options.n_heads * head_dim
        shared = (options.n_kv_heads or options.n_heads) * head_dim
        self.query, self.key, self.value = (Linear(width, size, options.qkv_bias) for size in (inner, shared, shared))
        self.out = Linear(inner, width, options.out_bias)
        norms = (Norm(head_dim, options.norm_eps) if options.qk_norm else nn.Identity() for _ in range(2))
        self.query_norm, self.key_norm = norms
        self.window = None if number in options.unwindowed_blocks else options.window
        self.rotary = {"frequencies": []} if number in options.unrotated_blocks else options.rotary
        self.head_dim = head_dim

    def forward(self, x: Tensor, context: Context) -> Tensor:
        layers = self.query, self.key, self.value
        queries, keys, values = (layer(x).unflatten(-1, (-1, self.head_dim)) for layer in layers)
        queries = rotated(self.query_norm(queries), context.positions, **self.rotary)
        keys = rotated(self.key_norm(keys), context.positions, **self.rotary)
        return self.out(attend(self, [queries, keys, values], context, self.window).flatten(2))


class HybridizedBlock(nn.Module):
    """Llama's or GPT-2's, perhaps with a recurrence. GPT-2's holds attention's weights itself."""

    def __init__(self, options: Options, number: int, is_llama: bool) -> None:
        super().__init__()
        width, self.heads = options.d_model, options.n_heads
        head_dim = (is_llama and options.d_head) or width // self.heads
        norm, self.mlp_norm = (Norm(width, options.norm_eps, rms=is_llama) for _ in range(2))
        self.mlp = MLP(options, bias=not is_llama or options.mlp_bias, gated=is_llama)
        self.is_recurrent, self.is_llama = number in options.recurrent_blocks, is_llama
        if self.is_recurrent:
            self.recurrence, self.recurrence_norm = Replacement(options, head_dim), norm
        elif is_llama:
            self.attention, self.attention_norm = LlamaAttention(options, head_dim, number), norm
        else:
            self.qkv, self.out, self.attention_norm = Linear(width, 3 * width, True), Linear(width, width, True), norm

    def forward(self, x: Tensor, context: Context) -> Tensor:
        if self.is_recurrent:
            x = x + self.recurrence(self.recurrence_norm(x), context)
        elif self.is_llama:
            x = x + self.attention(self.attention_norm(x), context)
        else:
            heads = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1)).unbind(2)
            x = x + self.out(attend(self, list(heads), context).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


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
        is_llama, self.is_gpt = config.family == "hybrid_llama", config.family == "hybrid_transformer"
        if is_llama:
            options.rotary, options.d_ff = config.rotary, config.d_ff
        if self.is_gpt:
            self.positions = nn.ParameterDict({"embedding": weight(options.max_positions, options.d_model)})
        self.blocks = nn.ModuleList()
        for i in range(options.n_layers):
            if is_llama or self.is_gpt:
                self.blocks.append(HybridizedBlock(options, i, is_llama))
            elif config.family == "hybrid":
                self.blocks.append(HybridBlock(options, options.mixers[i % len(options.mixers)]))
            else:
                self.blocks.append(MinGRUBlock(options, config.family == "minlstm"))
        self.final_norm = Norm(options.d_model, getattr(options, "norm_eps", 1e-5), rms=not self.is_gpt)
        has_bias = self.is_gpt and options.head_bias
        self.lm_head = None if options.tie_head else Linear(options.d_model, options.vocab_size, has_bias)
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
        if self.is_gpt:
            x = x + self.positions.embedding[positions.clamp(min=0)]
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
