"""Tunes a chat model on preferences, by DPO with LoRA. It needs data.train.

A row has `chosen` and `rejected`, and a batch counts such pairs.
"""

from ml_collections import ConfigDict

from jaxlm.config import check_variant, default_config


def get_config(variant: str = "quick") -> ConfigDict:
    check_variant(variant, "quick", "full")
    config = default_config("llama")
    config.objective.name = "dpo"
    config.optim.update(schedule="cosine", weight_decay=0.0)
    if variant == "full":
        config.model.update(pretrained="HuggingFaceTB/SmolLM2-1.7B-Instruct", lora_rank=16, remat=True)
        config.data.seq_len = 1024
        config.optim.update(learning_rate=2e-5, warmup_steps=20)
        config.train.update(epochs=1, batch_size=8, eval_every=100, eval_batches=20, save_every=100)
    else:
        config.model.update(pretrained="HuggingFaceTB/SmolLM2-135M-Instruct", lora_rank=8)
        config.data.update(seq_len=256, length_buckets=1)
        config.optim.update(learning_rate=2e-4, warmup_steps=3)
        config.train.update(steps=30, batch_size=2, log_every=5, eval_every=30, keep=1)
    return config
