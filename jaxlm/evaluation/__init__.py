"""Measuring a model: loss, perplexity and bits per byte, and ROUGE."""

import importlib.util

from jaxlm.errors import require


def require_lm_eval() -> None:
    require(importlib.util.find_spec("lm_eval"), "Tasks need lm-eval. Install jaxlm's `eval` extra.")
