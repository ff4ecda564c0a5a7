"""The recursive model.

`:full` has 48M parameters and streams three web corpora; `:quick` runs offline in a minute.
"""

from typing import Any

from ml_collections import ConfigDict

from jaxlm.config import check_variant, default_config

DOCUMENTS = 50_000
WEB: tuple[dict[str, Any], ...] = (
    {"source": "HuggingFaceFW/fineweb-edu", "subset": "sample-10BT", "weight": 0.45},
    {"source": "HuggingFaceTB/cosmopedia", "subset": "web_samples_v1", "weight": 0.30},
    {"source": "Skylion007/openwebtext", "weight": 0.25},
)


def get_config(variant: str = "quick") -> ConfigDict:
    check_variant(variant, "quick", "full")
    config = default_config("recursive")
    config.seed = 42
    if variant == "full":
        config.model.update(d_model=512, n_layers=6, n_heads=8, d_ff=2048, max_positions=512, dropout=0.1)
        config.tokenizer.name = "gpt2"
        config.data.mixture = [{**x, "streaming": True, "max_rows": round(DOCUMENTS * x["weight"])} for x in WEB]
        config.data.update(seq_len=384, truncate=True, min_tokens=128, max_validation_rows=1000, batching="padded")
        config.optim.update(learning_rate=3e-4, schedule="linear", warmup_steps=500)
        config.train.update(steps=4686, batch_size=1, accumulation_steps=32)
        config.train.update(log_every=100, eval_every=1000, save_every=1000)
    else:
        config.model.update(d_model=64, n_layers=1, n_heads=2, d_ff=192, tie_head=False)
        config.data.mixture = [
            {"source": "builtin:prose", "weight": 0.7},
            {"source": "builtin:code", "weight": 0.3, "max_rows": 3000},
        ]
        config.data.seq_len = 128
        config.optim.update(name="muon", learning_rate=0.005, schedule="trapezoid", beta2=0.99, weight_decay=0.0)
        config.train.update(steps=450, batch_size=8, eval_every=150, eval_batches=20, sample_every=450)
        config.train.update(sample_prompt_tokens=24, sample_tokens=100)
    return config
