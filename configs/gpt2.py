"""Fine-tunes GPT-2 on prompts and completions.

`:quick` is distilgpt2 on docstrings, in a few minutes on a laptop.
"""

from ml_collections import ConfigDict

from jaxlm.config import check_variant, default_config


def get_config(variant: str = "quick") -> ConfigDict:
    check_variant(variant, "quick", "full")
    config = default_config("transformer")
    config.seed = 42
    # These sizes apply only if you clear model.pretrained, to train from scratch.
    config.model.update(d_model=768, n_layers=12, n_heads=12, activation="gelu_tanh", tie_head=True, dropout=0.1)
    config.tokenizer.name = "gpt2"
    config.optim.schedule = "cosine"
    if variant == "full":  # needs data.train
        config.model.pretrained = "gpt2"
        config.tokenizer.special_tokens = ("<|startoftext|>", "<pad>")
        config.data.update(seq_len=64, validate_on_test=True)  # as the original script does
        config.optim.update(learning_rate=2e-3, warmup_steps=100)
        config.train.update(epochs=1, batch_size=256, eval_every=10, save_every=100, keep=3)
    else:
        config.model.pretrained = "distilbert/distilgpt2"
        config.data.update(train="builtin:docstrings", seq_len=64, length_buckets=1)
        config.optim.update(learning_rate=1e-4, warmup_steps=5)
        config.train.update(steps=40, batch_size=8, log_every=5, eval_every=20, eval_batches=4, keep=1)
        config.train.update(sample_every=40, sample_tokens=30)
    return config
