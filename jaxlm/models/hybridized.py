"""Llama and GPT-2 with a recurrence in place of attention in some blocks, as `jaxlm hybridize` makes them."""

import dataclasses
from typing import Annotated, Any, Literal

from flax import nnx

from jaxlm.models.base import STD, AttentionConfig, Model
from jaxlm.models.layers import MLP, Block, Mixer
from jaxlm.models.layers.replacement import REPLACEMENTS
from jaxlm.models.llama import Llama, LlamaConfig, llama_block
from jaxlm.models.transformer import Transformer, TransformerConfig

RECURRENCE = "recurrence"  # what such a mixer's weights are stored under


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Replaced(AttentionConfig):
    recurrent_blocks: Annotated[tuple[int, ...], "Blocks with a recurrence in place of attention, from 0."] = ()
    recurrent_mixer: Annotated[Literal["mingru", "delta"], "That recurrence."] = "mingru"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not set(self.recurrent_blocks) <= set(range(self.n_layers)):
            raise ValueError(f"model.recurrent_blocks must hold numbers from 0 to {self.n_layers - 1}.")

    def make_recurrence(self, rngs: nnx.Rngs) -> Mixer:
        return REPLACEMENTS[self.recurrent_mixer](self.d_model, self.n_heads, self.head_dim, rngs=rngs)


@dataclasses.dataclass(frozen=True, kw_only=True)
class HybridLlamaConfig(LlamaConfig, _Replaced):
    pass


@dataclasses.dataclass(frozen=True, kw_only=True)
class HybridTransformerConfig(TransformerConfig, _Replaced):
    pass


class HybridLlama(Llama):
    Config = HybridLlamaConfig

    def block(self, config: Any, number: int, rngs: nnx.Rngs) -> Mixer:
        if number not in config.recurrent_blocks:
            return super().block(config, number, rngs)
        return llama_block(config, config.make_recurrence(rngs), rngs, name=RECURRENCE)


class HybridTransformer(Transformer):
    Config = HybridTransformerConfig

    def __init__(self, config: HybridTransformerConfig, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs=rngs)
        self.is_recurrent = False  # even with no attention left, its table of positions ends

    def block(self, config: Any, number: int, rngs: nnx.Rngs) -> Mixer:
        if number not in config.recurrent_blocks:
            return super().block(config, number, rngs)
        mlp = MLP(config.d_model, config.mlp_width, config.activation, std=STD, rngs=rngs)
        mixer = config.make_recurrence(rngs)
        return Block(mixer, mlp, config.make_norm, dropout=config.dropout, name=RECURRENCE)


HYBRID_OF: dict[type[Model], type[Model]] = {Llama: HybridLlama, Transformer: HybridTransformer}
