"""jaxlm's minGRU, minLSTM and hybrid models in PyTorch. jaxlm copies this file into its exports.

It needs only torch and transformers. The weights have jaxlm's names, and kernels are [in, out].
Recurrences go a token at a time, so it suits generating and scoring more than training. It has no
dropout. A row holds one text, padded on either side.
"""

import dataclasses
from collections.abc import Callable, Sequence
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
# The options that only some families have, and what the others do.
USUAL = {"n_heads": 1, "n_kv_heads": None, "d_head": None, "norm_eps": 1e-5}
USUAL |= dict.fromkeys(("qk_norm", "qkv_bias", "out_bias", "head_bias"), False)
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

    def __init__(self, width: int, eps: float, rms: bool = True) -> None:
        super().__init__()
        self.scale, self.eps = weight(width), eps
        self.bias = None if rms else weight(width)

    def forward(self, x: Tensor) -> Tensor:
        if self.bias is not None:
            return functional.layer_norm(x, x.shape[-1:], self.scale, self.bias, self.eps)
        return functional.rms_norm(x, x.shape[-1:], eps=self.eps) * self.scale


def residual_norm(options: Options) -> Norm:
    return Norm(options.d_model, options.norm_eps, rms=not options.is_gpt)


class MLP(nn.Module):
    def __init__(self, options: Options) -> None:
        super().__init__()
        inner, bias = options.d_ff or 4 * options.d_model, options.mlp_bias
        self.up = Linear(options.d_model, inner, bias)
        self.gate = Linear(options.d_model, inner, bias) if options.is_llama else None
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


def running_average(layer: nn.Module, logits: Tensor, values: Tensor, context: Context) -> Tensor:
    """h = (1 - z) h + z value, for each token, where z = sigmoid(logit)."""
    gates = widened(logits).sigmoid() * context.real[..., None]
    (h,), hidden = context.state.get(layer, [torch.zeros_like(gates[:, 0])]), []
    for z, new in zip(gates.unbind(1), widened(values).unbind(1)):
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
        candidate = torch.where(candidate >= 0, candidate + 0.5, candidate.sigmoid())
        return self.out(running_average(self, logits, candidate, context))


def attend(layer: nn.Module, heads: Sequence[Tensor], context: Context, window: int | None = None) -> Tensor:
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
    """`rotary` holds the options of `rotated`."""

    def __init__(self, options: Options, rotary: dict, window: int | None = None, gated: bool = False) -> None:
        super().__init__()
        width, self.head_dim = options.d_model, options.head_dim
        inner = options.n_heads * self.head_dim
        shared = (options.n_kv_heads or options.n_heads) * self.head_dim
        self.query = Linear(width, 2 * inner if gated else inner, options.qkv_bias)
        self.key, self.value = (Linear(width, shared, options.qkv_bias) for _ in range(2))
        self.out = Linear(inner, width, options.out_bias)
        self.query_norm = self.key_norm = nn.Identity()
        if gated or options.qk_norm:
            eps = 1e-6 if gated else options.norm_eps
            self.query_norm, self.key_norm = Norm(self.head_dim, eps), Norm(self.head_dim, eps)
        self.rotary, self.window, self.gated = rotary, window, gated

    def forward(self, x: Tensor, context: Context) -> Tensor:
        queries = self.query(x).unflatten(-1, (-1, 2 * self.head_dim if self.gated else self.head_dim))
        keys, values = (layer(x).unflatten(-1, (-1, self.head_dim)) for layer in (self.key, self.value))
        if self.gated:
            queries, gate = queries.chunk(2, -1)
        queries = rotated(self.query_norm(queries), context.positions, **self.rotary)
        keys = rotated(self.key_norm(keys), context.positions, **self.rotary)
        mixed = attend(self, [queries, keys, values], context, self.window)
        return self.out((mixed * gate.sigmoid() if self.gated else mixed).flatten(2))


class GPTAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.qkv, self.out = Linear(width, 3 * width, True), Linear(width, width, True)
        self.heads = heads

    def forward(self, x: Tensor, context: Context) -> Tensor:
        heads = self.qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(2)
        return self.out(attend(self, heads, context).flatten(2))


def delta_rule(layer: nn.Module, heads: list[Tensor], fading: Tensor, logits: Tensor, context: Context) -> Tensor:
    """Each head's memory fades, and is then corrected at the key. Shapes are as for `attend`."""
    queries, keys, values = heads
    real = context.real[..., None]
    decays, strengths = (-fading * real).exp(), widened(logits).sigmoid() * real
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
        key_width = self.heads * max(options.head_dim // 2, 1)
        self.widths, self.convolved = [key_width, key_width, width], convolved
        if convolved:
            self.qkv = Linear(width, sum(self.widths))
            self.conv = Conv(sum(self.widths), 4, bias=False)
        else:
            self.query, self.key, self.value = (Linear(width, size) for size in self.widths)
        self.gate, self.out = Linear(width, width), Linear(width, width)
        self.strength, self.fade = Linear(width, self.heads), Linear(width, self.heads)
        self.fade_bias, self.fade_log_scale = weight(self.heads), weight(self.heads)
        self.norm = Norm(options.head_dim, 1e-6)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        if self.convolved:
            projected = self.conv(self.qkv(x), context).split(self.widths, -1)
        else:
            projected = self.query(x), self.key(x), self.value(x)
        queries, keys, values, gate = (
            functional.silu(widened(y)).unflatten(-1, (self.heads, -1)) for y in (*projected, self.gate(x))
        )
        queries, keys = unit(queries) * keys.shape[-1] ** -0.5, unit(keys)
        fading = self.fade_log_scale.exp() * functional.softplus(widened(self.fade(x)) + self.fade_bias)
        recalled = delta_rule(self, [queries, keys, values], fading, self.strength(x), context)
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


class Replacement(nn.Module):
    """What `jaxlm hybridize` puts in attention's place: a minGRU or a delta rule over its values."""

    def __init__(self, options: Options) -> None:
        super().__init__()
        width, inner = options.d_model, options.n_heads * options.head_dim
        self.value, self.out_gate = Linear(width, inner, True), Linear(width, inner, True)
        self.conv, self.out = Conv(inner, 4, bias=False), Linear(inner, width, True)
        self.by_head, self.is_delta = (options.n_heads, -1), options.recurrent_mixer == "delta"
        if self.is_delta:
            self.query, self.key, self.pull = Linear(width, inner, True), Linear(width, inner, True), weight(inner)
            self.fade, self.strength = (Linear(width, options.n_heads, True) for _ in range(2))
        else:
            self.gate = Linear(width, inner, True)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        values = widened(self.conv(self.value(x), context))
        if self.is_delta:
            projected = widened(self.query(x)), widened(self.key(x)), values, self.pull
            queries, keys, values, pull = (y.unflatten(-1, self.by_head) for y in projected)
            heads = [unit(unit(queries) + pull), unit(unit(keys) + pull), values]
            fading = functional.softplus(widened(self.fade(x)))
            mixed = delta_rule(self, heads, fading, self.strength(x), context).flatten(2)
        else:
            mixed = running_average(self, self.gate(x), values, context)
        return self.out(mixed * self.out_gate(x).sigmoid())


class Block(nn.Module):
    """Any convolution, a mixer, and any MLP. A flat block holds the mixer's layers as its own."""

    def __init__(self, options: Options, name: str, mixer: nn.Module, is_flat: bool = False, taps: int = 0) -> None:
        super().__init__()
        norm = residual_norm(options)
        layers = dict(mixer.named_children()) if is_flat else {name: mixer}
        for key, layer in (layers | {f"{name}_norm": norm}).items():
            self.add_module(key, layer)
        self.mixing = norm, mixer  # a tuple gives their weights no second name
        self.conv = Conv(options.d_model, taps) if taps else None
        if options.d_ff != 0:
            self.mlp_norm, self.mlp = residual_norm(options), MLP(options)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        norm, mixer = self.mixing
        if self.conv is not None:
            x = x + self.conv(x, context)
        x = x + mixer(norm(x), context)
        return x + self.mlp(self.mlp_norm(x)) if hasattr(self, "mlp") else x


def hybrid_mixer(options: Options, number: int) -> nn.Module:
    width, inner = options.d_model, options.d_inner
    pairs = options.head_dim // 2 if options.rope_theta else 0
    rotary = {"frequencies": [options.rope_theta ** (-i / pairs) for i in range(pairs)]}
    mixers: dict[str, Callable[[], nn.Module]] = {
        "mingru": lambda: Recurrence(width, inner or 8 * max(round(width / 6), 1), False),
        "minlstm": lambda: Recurrence(width, inner or width, True),
        "attention": lambda: Attention(options, rotary),
        "window": lambda: Attention(options, rotary, window=options.window),
        "gated_attention": lambda: Attention(options, rotary, gated=True),
        "delta": lambda: Delta(options, convolved=False),
        "conv_delta": lambda: Delta(options, convolved=True),
        "short_conv": lambda: ShortConv(width),
    }
    mixer = mixers[options.mixers[number % len(options.mixers)]]()
    return Convolved(Conv(width, options.conv_width), mixer) if options.conv_width else mixer


def make_block(family: str, options: Options, number: int) -> Block:
    if family in ("mingru", "minlstm"):
        cell = Recurrence(options.d_model, options.d_inner or 2 * options.d_model, family == "minlstm")
        return Block(options, "cell", cell, is_flat=True, taps=options.conv_width)
    if family == "hybrid":
        return Block(options, "mixer", hybrid_mixer(options, number))
    if number in options.recurrent_blocks:
        return Block(options, "recurrence", Replacement(options))
    if options.is_gpt:
        return Block(options, "attention", GPTAttention(options.d_model, options.n_heads), is_flat=True)
    window = None if number in options.unwindowed_blocks else options.window
    rotary = {"frequencies": []} if number in options.unrotated_blocks else options.rotary
    return Block(options, "attention", Attention(options, rotary, window))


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
        options = Options(**USUAL | {"mlp_bias": config.family != "hybrid"} | config.options)
        options.is_llama = config.family == "hybrid_llama"
        options.is_gpt = config.family == "hybrid_transformer"
        options.head_dim = options.d_head or options.d_model // options.n_heads
        if options.is_llama:
            options.rotary, options.d_ff = config.rotary, config.d_ff
        self.embed = nn.ParameterDict({"embedding": weight(options.vocab_size, options.d_model)})
        if options.is_gpt:
            self.positions = nn.ParameterDict({"embedding": weight(options.max_positions, options.d_model)})
        self.blocks = nn.ModuleList(make_block(config.family, options, i) for i in range(options.n_layers))
        self.final_norm = residual_norm(options)
        self.lm_head = None if options.tie_head else Linear(options.d_model, options.vocab_size, options.head_bias)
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
        if hasattr(self, "positions"):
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
