"""Any pattern of mixers in one neutral frame: the blocks differ in nothing else, so that they compare fairly."""

import dataclasses
import functools
from typing import Annotated, Any, Literal

import jax
from flax import nnx
from jax import Array

from jaxlm.models.base import AttentionConfig, Model, Output, Tokens
from jaxlm.models.layers import MLP, Block, CausalConv, Context, Embed, Linear, Mixer, Norm, run_stack
from jaxlm.models.layers.roles import initial_std
from jaxlm.models.mixers import MixerEntry


@dataclasses.dataclass(frozen=True, kw_only=True)
class HybridConfig(AttentionConfig):
    ADJUSTABLE = (*AttentionConfig.ADJUSTABLE, "scan")
    KERNELS = ("attention", "scan")
    MAY_BE_ZERO = ("conv_width", "rope_theta")

    mixers: Annotated[
        tuple[str, ...],
        "The pattern that repeats over n_layers: mingru, minlstm, attention, window, delta or your own.",
    ] = ("mingru", "attention")
    n_heads: Annotated[int, "Heads of attention and of the delta rule."] = 4
    attention_dropout: Annotated[float | None, "Dropout on attention weights. None means model.dropout."] = 0.0
    window: Annotated[int, "Tokens that a `window` mixer attends to, itself included."] = 32
    rope_theta: Annotated[float, "The base of attention's rotary frequencies. 0 gives it no positions."] = 10_000.0
    d_inner: Annotated[int | None, "Width of minGRU and minLSTM. None gives them as many weights as attention."] = None
    conv_width: Annotated[int, "Taps of a causal convolution before every mixer. 0 leaves it out."] = 0
    activation: Annotated[Literal["gelu", "relu", "relu_squared", "silu"], "The MLP's activation."] = "gelu"
    scan: Annotated[
        Literal["auto", "associative", "sequential", "pallas", "pallas_mosaic"], "The kernel of minGRU and minLSTM."
    ] = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "mixers", tuple(map(MixerEntry.of, self.mixers)))
        if not 0 < len(self.mixers) <= self.n_layers:
            raise ValueError(
                f"model.mixers has {len(self.mixers)} entries. It needs from 1 to model.n_layers ({self.n_layers})."
            )
        if self.rope_theta < 0:
            raise ValueError(f"model.rope_theta must not be negative, as {self.rope_theta} is.")
        if self.rope_theta and self.head_dim % 2 and {"attention", "window"} & set(self.mixers):
            raise ValueError(f"Rotary positions need an even model.d_model / model.n_heads, not {self.head_dim}.")


class Convolved(nnx.Module):
    """A mixer that reads through a short convolution. Its state is a pair of theirs."""

    def __init__(self, conv: CausalConv, inner: Mixer) -> None:
        self.conv = conv
        self.inner = inner

    def initial_state(self, batch: int, length: int) -> tuple[Array, Any]:
        return self.conv.initial_state(batch, length), self.inner.initial_state(batch, length)

    def __call__(self, x: Array, state: Any, context: Context) -> tuple[Array, Any]:
        history, state = (None, None) if state is None else state
        x, history = self.conv(x, history, context)
        y, state = self.inner(x, state, context)
        return y, (history, state)


def _block(config: HybridConfig, number: int, rngs: nnx.Rngs) -> Block:
    width, d_ff = config.d_model, config.mlp_width
    mixer = MixerEntry.of(config.mixers[number % len(config.mixers)]).build(config, rngs)
    if config.conv_width:
        mixer = Convolved(CausalConv(width, config.conv_width, rngs=rngs), mixer)
    mlp = MLP(width, d_ff, config.activation, std=initial_std(width), down_std=initial_std(d_ff), bias=False, rngs=rngs)
    return Block(mixer, mlp, functools.partial(Norm, width, rms=True), dropout=config.dropout)


class Hybrid(Model):
    Config = HybridConfig
    block_lists = ("blocks",)

    def __init__(self, config: HybridConfig, *, rngs: nnx.Rngs) -> None:
        width, vocab = config.d_model, config.vocab_size
        self.config = config
        # Rows of length 1. With the usual 0.02, the first mixer's output drowns the token, and recall is learnt late.
        self.embed = Embed(vocab, width, std=width**-0.5, rngs=rngs)
        self.blocks = nnx.List(_block(config, number, rngs) for number in range(config.n_layers))
        self.final_norm = Norm(width, rms=True)
        self.lm_head = None if config.tie_head else Linear(width, vocab, std=0.02, bias=False, rngs=rngs)
        short, long = (jax.eval_shape(functools.partial(self.initial_state, 1, length)) for length in (0, 2**20))
        self.is_recurrent = jax.tree.leaves(short) == jax.tree.leaves(long)

    def initial_state(self, batch: int, length: int) -> list[Any]:
        return [block.initial_state(batch, length) for block in self.blocks]

    def __call__(
        self, tokens: Tokens, state: list[Any] | None = None, *, memory: Any = None, key: Array | None = None
    ) -> Output:
        x = self.embed(tokens.ids)  # [batch, time, d_model]
        context = Context(tokens.segments, tokens.positions, key)
        x, states = run_stack(self.blocks, x, state, context, **self.config.stack_options())
        return Output(self.final_norm(x), None if state is None else states, {}, {})
