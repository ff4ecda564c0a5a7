"""A user's family. The first release recorded its runs, which this port of it must repeat."""

import dataclasses
from typing import Annotated

from flax import nnx

from jaxlm import ops
from jaxlm.models.base import AttentionConfig, Model, Output
from jaxlm.models.layers import MLP, Attention, Context, Embed, Linear, Norm, Rotary, keys_from, normal, run_stack


@dataclasses.dataclass(frozen=True, kw_only=True)
class NearConfig(AttentionConfig):
    reach: Annotated[int, "Tokens that each token sees."] = 4


class NearBlock(nnx.Module):
    def __init__(self, config, *, rngs):
        width = config.d_model
        options = config.attention_options() | {"window": config.reach, "rotary": Rotary()}
        self.norm = Norm(width)
        self.attention = Attention(width, config.n_heads, config.head_dim, std=0.2, rngs=rngs, **options)
        self.mlp = MLP(width, config.mlp_width, "silu", std=0.2, gated=True, rngs=rngs)
        self.blend = normal(rngs, 0.2, width, width)
        self.stock = nnx.Linear(width, width, rngs=rngs)
        self.dropout = config.dropout

    def __call__(self, x, state, context):
        keys = keys_from(context.key)
        mixed, state = self.attention(self.norm(x), state, context.with_key(next(keys)))
        x += mixed
        update = self.stock(self.mlp(x) @ self.blend[...])
        return x + ops.dropout(update, self.dropout, next(keys)), state


class Near(Model):
    """Attends within a window, and has weights that declare nothing."""

    Config = NearConfig

    def __init__(self, config, *, rngs):
        self.config = config
        self.embed = Embed(config.vocab_size, config.d_model, std=0.2, rngs=rngs)
        self.blocks = nnx.List(NearBlock(config, rngs=rngs) for _ in range(config.n_layers))
        self.router = Linear(config.d_model, 2, std=0.2, rngs=rngs)
        self.lm_head = Linear(config.d_model, config.vocab_size, std=0.2, rngs=rngs)

    def initial_state(self, batch, length):
        return [block.attention.initial_state(batch, length) for block in self.blocks]

    def __call__(self, tokens, state=None, *, memory=None, key=None):
        context = Context(tokens.segments, tokens.positions, key)
        x, states = run_stack(self.blocks, self.embed(tokens.ids), state, context, remat=self.config.remat)
        return Output(x * nnx.softmax(self.router(x))[..., :1], state and states, {}, {})


FAMILIES = {"near": Near}
