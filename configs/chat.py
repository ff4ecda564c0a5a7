"""Fine-tunes a chat model with LoRA.

`:quick` teaches SmolLM2 to summarise docstrings, in a few minutes on a laptop.
"""

from ml_collections import ConfigDict

from jaxlm.config import check_variant, default_config


def get_config(variant: str = "quick") -> ConfigDict:
    check_variant(variant, "quick", "full")
    config = default_config("llama")
    config.data.chat = True
    config.optim.update(schedule="cosine", weight_decay=0.0)
    if variant == "full":  # needs data.train
        config.model.update(pretrained="HuggingFaceTB/SmolLM2-1.7B-Instruct", lora_rank=16, lora_alpha=32.0, remat=True)
        config.data.seq_len = 2048
        config.optim.update(learning_rate=2e-4, warmup_steps=20)
        config.train.update(epochs=2, batch_size=8, eval_every=100, eval_batches=20, save_every=100)
    else:
        config.model.update(pretrained="HuggingFaceTB/SmolLM2-135M-Instruct", lora_rank=8)
        config.data.update(train="builtin:docstrings", seq_len=256)
        config.optim.update(learning_rate=1e-3, warmup_steps=3)
        config.train.update(steps=20, batch_size=2, log_every=5, eval_every=20, eval_batches=4, keep=1)
        config.train.update(sample_every=20, sample_tokens=40)
    return config
