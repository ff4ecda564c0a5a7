"""The parts that the families are built from."""

from jaxlm.models.layers.attention import Attention, join_heads, split_heads
from jaxlm.models.layers.basic import ACTIVATIONS, MLP, Adapter, Embed, Linear, Norm
from jaxlm.models.layers.block import Block
from jaxlm.models.layers.delta import ConvolvedDelta, GatedDelta
from jaxlm.models.layers.mixer import Context, Mixer, Source, keys_from
from jaxlm.models.layers.recurrent import CausalConv, MinGRUCell, MinLSTMCell, Recurrence, ShortConv
from jaxlm.models.layers.roles import Role, normal, weight
from jaxlm.models.layers.rotary import Rotary, ScaledRotary
from jaxlm.models.layers.stack import run_stack
from jaxlm.models.layers.state import KeysValues, LayerCache

__all__ = [
    "ACTIVATIONS",
    "MLP",
    "Adapter",
    "Attention",
    "Block",
    "CausalConv",
    "Context",
    "ConvolvedDelta",
    "Embed",
    "GatedDelta",
    "KeysValues",
    "LayerCache",
    "Linear",
    "MinGRUCell",
    "MinLSTMCell",
    "Mixer",
    "Norm",
    "Recurrence",
    "Role",
    "Rotary",
    "ScaledRotary",
    "ShortConv",
    "Source",
    "join_heads",
    "keys_from",
    "normal",
    "run_stack",
    "split_heads",
    "weight",
]
