"""One file for each foreign checkpoint layout, and which of them a model is exported in."""

from jaxlm.models import Hybrid, MinGRU, MinLSTM, mixers
from jaxlm.models.hybridized import HYBRID_OF
from jaxlm.weights.card import NATIVE, Card
from jaxlm.weights.families import gemma3, gpt2, gpt_neox, lfm2, llama, pegasus, qwen3_5, t5
from jaxlm.weights.layout import OWN, Layout

LAYOUTS = {  # by model_type
    "gpt2": gpt2.GPT2,
    "llama": llama.LLAMA,
    "mistral": llama.MISTRAL,
    "qwen2": llama.QWEN2,
    "qwen3": llama.QWEN3,
    "smollm3": llama.SMOLLM3,
    "qwen3_5_text": qwen3_5.QWEN3_5,
    "gemma3_text": gemma3.GEMMA3,
    "lfm2": lfm2.LAYOUT,
    "gpt_neox": gpt_neox.GPT_NEOX,
    "pegasus": pegasus.PEGASUS,
    "bart": pegasus.BART,
    "t5": t5.T5,
    "mt5": t5.MT5,
}


def export_type(card: Card) -> str:
    """The model_type that it came in, or else the first that can hold it."""
    kinds = [kind for kind, layout in LAYOUTS.items() if layout.can_hold(card.blueprint)]
    came_in = card.foreign.get("model_type")
    return came_in if came_in in kinds else next(iter(kinds), NATIVE)


def export_layout(card: Card) -> Layout:
    return LAYOUTS.get(export_type(card), OWN)


def has_modeling_file(card: Card) -> bool:
    """Whether modeling_jaxlm.py has the model, so that its export carries that."""
    entries = getattr(card.blueprint.config, "mixers", ())
    is_shipped = card.blueprint.family in (MinGRU, MinLSTM, Hybrid, *HYBRID_OF.values())
    return is_shipped and all(x.builder in mixers.SHIPPED and x == x.builder.__name__ for x in entries)
