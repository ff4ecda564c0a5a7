import math

import numpy as np
import pytest

from jaxlm.api import LanguageModel
from tests.helpers import char_tokenizer, sentences, small_card, small_lm, write_jsonl


@pytest.mark.parametrize("batch_size", [1, 4])
def test_every_target_weighs_the_same_at_any_batch_size(batch_size, tmp_path):
    card = small_card("transformer")
    params = {name: np.zeros(shape.shape, np.float32) for name, shape in card.blueprint.shapes.items()}
    probabilities = np.full(card.tokenizer.size, (1 - math.exp(-4) - math.exp(-1)) / (card.tokenizer.size - 2))
    probabilities[:2] = math.exp(-4), math.exp(-1)
    lm = LanguageModel(card, params | {"lm_head.bias": np.log(probabilities).astype(np.float32)})
    path = write_jsonl(tmp_path / "a.jsonl", [{"input_ids": [5, 0]}, {"input_ids": [5] + [1] * 9}])
    expected = {"loss": 1.3, "perplexity": 3.66930, "bits_per_byte": 1.3 / math.log(2), "tokens": 10, "examples": 2}
    expected["accuracy"] = 0.9
    assert lm.evaluate(path, seq_len=3, batch_size=batch_size) == pytest.approx(expected, rel=1e-5)


def test_the_loss_is_that_of_each_document_alone_in_windows(tmp_path):
    lm, texts, tokenizer, losses = small_lm("mingru"), sentences(7), char_tokenizer(), []
    for ids in (np.append(ids, tokenizer.eos_id) for ids in tokenizer.encode(texts)):
        for window in (ids[at : at + 17] for at in range(0, len(ids) - 1, 16)):
            logits = np.asarray(lm.logits([np.resize(window, 16)])[0, : len(window) - 1], np.float64)
            losses += list(np.log(np.exp(logits).sum(1)) - logits[np.arange(len(logits)), window[1:]])
    result = lm.evaluate(write_jsonl(tmp_path / "a.jsonl", texts), seq_len=16, batch_size=3)
    assert (result["tokens"], result["examples"]) == (len(losses), 7)
    assert result["loss"] == pytest.approx(np.mean(losses), rel=1e-6)
    assert result["bits_per_byte"] == pytest.approx(
        sum(losses) / math.log(2) / sum(len(x) - 1 for x in texts), rel=1e-6
    )
