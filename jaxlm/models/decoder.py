"""The frame of every decoder-only family: embed, run the blocks, normalise."""

from collections.abc import Iterable
from typing import Any, ClassVar

import jax
from flax import nnx
from jax import Array

from jaxlm.models.base import STD, Model, ModelConfig, Output, State, Tokens
from jaxlm.models.layers import Context, Linear, Mixer, run_stack


class Decoder(Model):
    """Any block may hold any mixer. The state is a list, with each block's own."""

    block_lists = ("blocks",)
    first_key: ClassVar[int] = 0  # the number of the first block's dropout key

    def __init__(self, config: ModelConfig, embed: Any, blocks: Iterable[Mixer], norm: Any, head: Any) -> None:
        """A head of None is tied to the embedding."""
        self.config = config
        self.embed = embed
        self.blocks = nnx.List(blocks)
        self.final_norm = norm
        self.lm_head = head
        self.is_recurrent = all(map(_is_recurrent, self.blocks))

    def initial_state(self, batch: int, length: int) -> State:
        return [block.initial_state(batch, length) for block in self.blocks]

    def embedded(self, tokens: Tokens, key: Array | None) -> Array:
        """The first block's input, [batch, time, d_model]."""
        return self.embed(tokens.ids)

    def __call__(self, tokens: Tokens, state: State = None, *, memory: Any = None, key: Array | None = None) -> Output:
        x = self.embedded(tokens, key)
        context = Context(tokens.segments, tokens.positions, key)
        options = self.config.stack_options()
        x, states = run_stack(self.blocks, x, state, context, first_key=self.first_key, **options)
        return Output(self.final_norm(x), None if state is None else states, {}, {})


def untied_head(config: ModelConfig, *, std: float = STD, bias: bool = False, rngs: nnx.Rngs) -> Linear | None:
    if config.tie_head:
        return None
    return Linear(config.d_model, config.vocab_size, std=std, bias=bias, rngs=rngs)


def _is_recurrent(block: Mixer) -> bool:
    """Whether its state has one size, however long the text. A window's is shorter at first."""
    short = jax.eval_shape(lambda: block.initial_state(1, 0))
    long = jax.eval_shape(lambda: block.initial_state(1, 2**20))
    return jax.tree.leaves(short) == jax.tree.leaves(long)
