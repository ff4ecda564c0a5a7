"""Blocks and mixers of one family, in another."""

import pytest

from jaxlm.models import FAMILIES
from jaxlm.models.hybrid import Hybrid
from jaxlm.models.layers import GatedDelta, Recurrence
from jaxlm.models.llama import Llama, LlamaConfig, llama_attention, llama_block
from jaxlm.models.transformer import Transformer
from jaxlm.testing import check_family


class RecurrentLlama(Llama):
    def block(self, config, number, rngs):
        if number == 0:
            return llama_block(config, Recurrence(config.d_model, 24, out_std=0.1, rngs=rngs), rngs)
        if number == 1:
            return llama_block(config, GatedDelta(config.d_model, 2, 4, 8, std=0.1, rngs=rngs), rngs)
        return super().block(config, number, rngs)


class PartlyLlama(Hybrid):
    def block(self, config, number, rngs):
        if number == 0:
            return super().block(config, number, rngs)
        llama = LlamaConfig(d_model=config.d_model, n_kv_heads=2, window=3)
        return llama_block(llama, llama_attention(llama, number, rngs), rngs)


class RecurrentGPT(Transformer):
    def block(self, config, number, rngs):
        if number == 0:
            return super().block(config, number, rngs)
        mixer = Recurrence(config.d_model, 24, out_std=0.1, rngs=rngs)
        return llama_block(LlamaConfig(d_model=config.d_model), mixer, rngs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layers"), [(RecurrentLlama, 3), (PartlyLlama, 2), pytest.param(RecurrentGPT, 2, marks=pytest.mark.slow)]
)
def test_a_mixed_decoder_keeps_the_rules(family, layers, monkeypatch):
    monkeypatch.setitem(FAMILIES, "mixed", family)
    check_family("mixed", n_layers=layers)
