"""Pure array functions. They need only JAX, so they can be lifted into other code."""

from jaxlm.ops.attention import attention
from jaxlm.ops.cross_entropy import linear_cross_entropy, token_log_probs
from jaxlm.ops.delta import gated_delta_rule
from jaxlm.ops.dropout import dropout
from jaxlm.ops.head import Head
from jaxlm.ops.mask import Mask
from jaxlm.ops.scan import linear_scan, mingru_scan

__all__ = [
    "Head",
    "Mask",
    "attention",
    "dropout",
    "gated_delta_rule",
    "linear_cross_entropy",
    "linear_scan",
    "mingru_scan",
    "token_log_probs",
]
