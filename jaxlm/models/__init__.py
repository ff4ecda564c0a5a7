"""The model families. They need only JAX, Flax and NumPy."""

from jaxlm.models.base import Model, ModelConfig, Output, Tokens
from jaxlm.models.decoder import Decoder
from jaxlm.models.gemma3 import Gemma3
from jaxlm.models.gpt_neox import NeoX
from jaxlm.models.hybrid import Hybrid
from jaxlm.models.hybridized import HybridLlama, HybridTransformer
from jaxlm.models.lfm2 import LFM2
from jaxlm.models.llama import Llama
from jaxlm.models.mingru import MinGRU, MinLSTM
from jaxlm.models.pegasus import Bart, Pegasus
from jaxlm.models.qwen3_5 import Qwen35
from jaxlm.models.recursive import Recursive
from jaxlm.models.t5 import T5
from jaxlm.models.transformer import Transformer

# The values of `model.family`.
FAMILIES: dict[str, type[Model]] = {
    "mingru": MinGRU,
    "minlstm": MinLSTM,
    "transformer": Transformer,
    "llama": Llama,
    "qwen3_5": Qwen35,
    "gemma3": Gemma3,
    "lfm2": LFM2,
    "gpt_neox": NeoX,
    "pegasus": Pegasus,
    "bart": Bart,
    "t5": T5,
    "recursive": Recursive,
    "hybrid": Hybrid,
    "hybrid_llama": HybridLlama,
    "hybrid_transformer": HybridTransformer,
}
REPLACED: dict[type[Model], str] = {}  # those whose name was registered again, for older models


def family_name(family: type[Model]) -> str:
    return (REPLACED | {cls: name for name, cls in FAMILIES.items()})[family]


__all__ = ["FAMILIES", "Decoder", "Model", "ModelConfig", "Output", "Tokens", "family_name"]
