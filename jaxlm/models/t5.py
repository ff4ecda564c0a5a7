"""T5 and its kin (Raffel et al., 2020): RMS norms, unscaled attention, relative positions."""

import dataclasses
from typing import Annotated, Any, Literal

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxlm import ops
from jaxlm.models.base import Count, Size, State
from jaxlm.models.layers import MLP, Attention, Block, Context, Embed, Norm, Role, keys_from
from jaxlm.models.seq2seq import EncoderDecoder, Seq2SeqConfig, Side


@dataclasses.dataclass(frozen=True, kw_only=True)
class T5Config(Seq2SeqConfig):
    d_head: Annotated[Size, "Width of a head. None means d_model / n_heads."] = None
    activation: Annotated[Literal["gelu", "gelu_tanh", "relu", "silu"], "The MLP's activation."] = "relu"
    gated: Annotated[bool, "Gate the MLP, as Flan-T5 does."] = False
    scale_output: Annotated[bool, "Divide the decoder's output by sqrt(d_model)."] = True
    position_buckets: Annotated[Count, "Classes of relative distance."] = 32
    max_distance: Annotated[Count, "Distances from this one on share a class."] = 128
    norm_eps: Annotated[float, "RMSNorm's epsilon."] = 1e-6

    @property
    def head_dim(self) -> int:
        return super().head_dim if self.d_head is None else self.d_head


def distance_classes(buckets: int, max_distance: int) -> np.ndarray:
    """The class of each distance 0..max_distance: its own if short, then logarithmically wider."""
    distance, exact = np.arange(max_distance + 1), buckets // 2
    # In float32 and on the host, so that distances on a boundary fall as they did in training.
    logarithm = np.log(np.maximum(distance, exact).astype(np.float32) / exact)
    ratio = logarithm / np.float32(np.log(max_distance / exact))
    wide = np.minimum(exact + (ratio * (buckets - exact)).astype(int), buckets - 1)
    return np.where(distance < exact, distance, wide)


class T5Side(Side):
    def __init__(self, config: T5Config, *, decoder: bool, rngs: nnx.Rngs) -> None:
        width, d_ff, std = config.d_model, config.mlp_width, config.d_model**-0.5

        def attention(causal: bool) -> Attention:
            return config.make_attention(rngs, std=std, causal=causal, bias=False, scale=1.0)

        def norm() -> Norm:
            return Norm(width, eps=config.norm_eps, rms=True)

        def block() -> Block:
            mlp = MLP(
                width,
                d_ff,
                config.activation,
                std=std,
                down_std=d_ff**-0.5,
                bias=False,
                gated=config.gated,
                dropout=config.dropout,
                rngs=rngs,
            )
            own = attention(causal=decoder)
            cross = attention(causal=False) if decoder else None
            return Block(own, mlp, norm, cross=cross, dropout=config.dropout, name="attention")

        depth = config.decoder_depth if decoder else config.n_layers
        self.blocks = nnx.List(block() for _ in range(depth))
        shape = config.position_buckets, config.n_heads
        self.position_bias = Embed(*shape, std=std, index="position", role=Role.VECTOR, rngs=rngs)
        self.norm = norm()
        self.config, self.is_decoder = config, decoder

    def relative_bias(self, mask: ops.Mask) -> Array:
        """[batch or 1, heads, time, span]. Distances are measured in the mask's slots."""
        config = self.config
        behind = mask.distances()  # [batch or 1, time, span]
        # The encoder also looks ahead, and spends half of its classes on that.
        buckets = config.position_buckets if self.is_decoder else config.position_buckets // 2
        table = jnp.asarray(distance_classes(buckets, config.max_distance))
        classes = table[jnp.minimum(jnp.abs(behind), config.max_distance)]
        if not self.is_decoder:
            classes = jnp.where(behind < 0, classes + buckets, classes)
        return self.position_bias(classes).transpose(0, 3, 1, 2)

    def __call__(self, x: Array, cache: State, memory: Any, context: Context) -> tuple[Array, State]:
        config, keys = self.config, keys_from(context.key)
        x = ops.dropout(x, config.dropout, next(keys))
        bias = self.relative_bias(context.mask(cache and cache[0], causal=self.is_decoder))
        x, cache = self.run(x, cache, memory, context._replace(key=next(keys), bias=bias))
        x = ops.dropout(self.norm(x), config.dropout, next(keys))
        if self.is_decoder and config.scale_output:
            x *= config.d_model**-0.5
        return x, cache


class T5(EncoderDecoder):
    Config = T5Config

    def __init__(self, config: T5Config, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, T5Side, std=1.0, head_std=config.d_model**-0.5, rngs=rngs)
