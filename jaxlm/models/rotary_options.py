"""What the published families with rotary positions share: their options and their frame."""

import dataclasses
import math
from typing import Annotated, Any, ClassVar, Self

from flax import nnx

from jaxlm.models.base import STD, AttentionConfig, Size
from jaxlm.models.decoder import Decoder, untied_head
from jaxlm.models.layers import MLP, Attention, Block, Embed, Mixer, Norm
from jaxlm.models.layers.rotary import ScaledRotary, Yarn, yarn_amplitude
from jaxlm.util.markers import NOT_NEGATIVE, POSITIVE, Range

Blocks = tuple[int, ...]
RopeFraction = Annotated[float, "The part of each head that is rotated.", Range(above=0, at_most=1)]
Period = Annotated[int, "Every so many blocks, one has full attention. 0 means none.", NOT_NEGATIVE]


@dataclasses.dataclass(frozen=True, kw_only=True)
class RotaryConfig(AttentionConfig):
    max_positions: Annotated[
        Size, "Longest context. None means data.seq_len. Above a pretrained model's, it stretches that."
    ] = None
    rope_theta: Annotated[float, "The base of the rotary frequencies.", Range(above=1)] = 10_000.0
    rope_fraction: RopeFraction = 1.0
    rope_factor: Annotated[float, "Divides the rotary frequencies, to stretch the context.", POSITIVE] = 1.0
    rope_original_positions: Annotated[
        Size, "If set, frequencies are divided as in Llama 3, by how often they turn in this many positions."
    ] = None
    rope_low_turns: Annotated[float, "Up to this many turns, a frequency is divided in full.", POSITIVE] = 1.0
    rope_high_turns: Annotated[float, "From this many turns on, it is not divided."] = 4.0
    yarn: Annotated[bool, "Divide them as in YaRN instead. It needs rope_original_positions."] = False
    yarn_high_turns: Annotated[float, "YaRN's rope_high_turns.", POSITIVE] = 32.0
    yarn_truncate: Annotated[bool, "Round the ends of YaRN's blend to whole channels."] = True
    yarn_amplitude: Annotated[
        float | None, "Multiplies rotated channels. None means 1 + ln(rope_factor) / 10.", POSITIVE
    ] = None
    norm_eps: Annotated[float, "The norms' epsilon."] = 1e-5

    def __post_init__(self) -> None:
        self.require_even_heads("width of a head")
        if not int(self.head_dim * self.rope_fraction):
            raise ValueError(f"model.rope_fraction leaves none of a head's {self.head_dim} channels.")
        if self.rope_low_turns >= (self.yarn_high_turns if self.yarn else self.rope_high_turns):
            raise ValueError("model.rope_low_turns must be below the high turns.")
        if self.yarn and self.rope_original_positions is None:
            raise ValueError("model.yarn needs model.rope_original_positions.")
        for name, value in vars(self).items():
            lists_blocks = name.endswith("_blocks") and isinstance(value, tuple)
            if lists_blocks and not set(value) <= set(range(self.n_layers)):
                raise ValueError(f"model.{name} must hold numbers from 0 to {self.n_layers - 1}.")

    @property
    def rotary(self) -> ScaledRotary:
        options: dict[str, Any] = {
            "base": self.rope_theta,
            "fraction": self.rope_fraction,
            "factor": self.rope_factor,
            "original_positions": self.rope_original_positions,
            "low_turns": self.rope_low_turns,
        }
        if not self.yarn:
            return ScaledRotary(high_turns=self.rope_high_turns, **options)
        options["amplitude"] = self.yarn_amplitude or yarn_amplitude(self.rope_factor)
        return Yarn(high_turns=self.yarn_high_turns, truncate=self.yarn_truncate, **options)

    def stretched(self, positions: int) -> Self:
        """For a longer context: by YaRN, or else by more of the scaling that it already has."""
        assert self.max_positions is not None
        factor = self.rope_factor * positions / self.max_positions
        if self.yarn and self.rope_original_positions:  # its factor may reach beyond max_positions
            factor = max(self.rope_factor, positions / self.rope_original_positions)
        longer = dataclasses.replace(self, max_positions=positions, rope_factor=factor)
        if self.rope_factor != 1 or self.rope_original_positions:
            return longer
        return dataclasses.replace(longer, yarn=True, rope_original_positions=self.max_positions)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GroupedConfig(RotaryConfig):
    """With grouped key heads, RMSNorm and a gated MLP."""

    d_ff: Annotated[Size, "Width of the gated MLP. None means 8/3 x d_model, rounded up to 32."] = None
    n_kv_heads: Annotated[Size, "Heads of keys and values. None means n_heads."] = None
    d_head: Annotated[Size, "Width of a head. None means d_model / n_heads."] = None
    norm_offset: ClassVar[float] = 0.0  # what every norm adds to its stored scale

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.n_kv_heads:
            self.quotient("n_heads", "n_kv_heads")

    @property
    def head_dim(self) -> int:
        return self.d_head or super().head_dim

    @property
    def kv_heads(self) -> int:
        return self.n_kv_heads or self.n_heads

    @property
    def mlp_width(self) -> int:
        return self.d_ff or 32 * math.ceil(8 * self.d_model / 3 / 32)

    def make_norm(self) -> Norm:
        return Norm(self.d_model, eps=self.norm_eps, rms=True, offset=self.norm_offset)

    def make_mlp(self, rngs: nnx.Rngs, activation: str = "silu", bias: bool = False) -> MLP:
        sizes = self.d_model, self.mlp_width
        return MLP(*sizes, activation, std=STD, bias=bias, gated=True, rngs=rngs)

    def make_attention(self, rngs: nnx.Rngs, **options: Any) -> Attention:
        options = {"rotary": self.rotary, "norm_offset": self.norm_offset, **options}
        return super().make_attention(rngs, kv_heads=self.kv_heads, **options)

    def make_block(self, name: str, mixer: Mixer, mlp: MLP) -> Block:
        return Block(mixer, mlp, self.make_norm, dropout=self.dropout, name=name)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PatternConfig(GroupedConfig):
    """Some blocks have full attention, and the rest have a cheaper mixer."""

    full_every: Period = 4
    full_blocks: Annotated[Blocks, "If set, the blocks with full attention, counted from 0."] = ()

    def is_full(self, number: int) -> bool:
        if self.full_blocks or not self.full_every:
            return number in self.full_blocks
        return (number + 1) % self.full_every == 0


class RotaryDecoder(Decoder):
    """Its families differ in their blocks, and in the norm that their configs make."""

    def __init__(self, config: Any, *, rngs: nnx.Rngs) -> None:
        embed = Embed(config.vocab_size, config.d_model, std=STD, rngs=rngs)
        blocks = [self.block(config, number, rngs) for number in range(config.n_layers)]
        super().__init__(config, embed, blocks, config.make_norm(), untied_head(config, rngs=rngs))

    def block(self, config: Any, number: int, rngs: nnx.Rngs) -> Mixer:
        raise NotImplementedError
