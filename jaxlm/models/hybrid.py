"""Any pattern of mixers, in blocks that differ in nothing else, so that they compare fairly."""

import dataclasses
import functools
from typing import Annotated, Any, Literal

from flax import nnx
from jax import Array

from jaxlm.models.base import AttentionConfig, Count, Rate, ScanKernel, Size
from jaxlm.models.decoder import Decoder, untied_head
from jaxlm.models.layers import MLP, Block, CausalConv, Context, Embed, Mixer, Norm
from jaxlm.models.layers.roles import initial_std
from jaxlm.models.mixers import MixerEntry
from jaxlm.util.markers import NOT_NEGATIVE


@dataclasses.dataclass(frozen=True, kw_only=True)
class HybridConfig(AttentionConfig):
    mixers: Annotated[
        tuple[str, ...],
        "The pattern that repeats over n_layers: mingru, minlstm, attention, window, gated_attention, "
        "delta, conv_delta, short_conv or your own.",
    ] = ("mingru", "attention")
    n_heads: Annotated[Count, "Heads of attention and of the delta rule."] = 4
    attention_dropout: Annotated[Rate, "Dropout on attention weights. None means model.dropout."] = 0.0
    window: Annotated[Count, "Tokens that a `window` mixer attends to, itself included."] = 32
    rope_theta: Annotated[
        float, "The base of attention's rotary frequencies. 0 gives it no positions.", NOT_NEGATIVE
    ] = 10_000.0
    d_inner: Annotated[Size, "Width of minGRU and minLSTM. None gives them as many weights as attention."] = None
    conv_width: Annotated[int, "Taps of a causal convolution before every mixer. 0 leaves it out.", NOT_NEGATIVE] = 0
    activation: Annotated[Literal["gelu", "relu", "relu_squared", "silu"], "The MLP's activation."] = "gelu"
    scan: Annotated[ScanKernel, "The kernel of minGRU and minLSTM."] = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "mixers", tuple(map(MixerEntry.of, self.mixers)))
        if not 0 < len(self.mixers) <= self.n_layers:
            allowed = f"It needs from 1 to model.n_layers ({self.n_layers})."
            raise ValueError(f"model.mixers has {len(self.mixers)} entries. {allowed}")
        if self.rope_theta and {"attention", "window", "gated_attention"} & set(self.mixers):
            self.require_even_heads()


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


class Hybrid(Decoder):
    Config = HybridConfig

    def __init__(self, config: HybridConfig, *, rngs: nnx.Rngs) -> None:
        width = config.d_model
        # Rows of length 1. At 0.02, the first mixer drowns the token, and recall is learnt late.
        embed = Embed(config.vocab_size, width, std=width**-0.5, rngs=rngs)
        blocks = [self.block(config, number, rngs) for number in range(config.n_layers)]
        head = untied_head(config, rngs=rngs)
        super().__init__(config, embed, blocks, Norm(width, rms=True), head)

    def block(self, config: HybridConfig, number: int, rngs: nnx.Rngs) -> Mixer:
        width, d_ff = config.d_model, config.mlp_width
        mixer = MixerEntry.of(config.mixers[number % len(config.mixers)]).build(config, rngs)
        if config.conv_width:
            mixer = Convolved(CausalConv(width, config.conv_width, rngs=rngs), mixer)
        std, down_std = initial_std(width), initial_std(d_ff)
        mlp = MLP(width, d_ff, config.activation, std=std, down_std=down_std, bias=False, rngs=rngs)
        return Block(mixer, mlp, functools.partial(Norm, width, rms=True), dropout=config.dropout)
