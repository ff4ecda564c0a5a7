"""Summarisation.

`:full` is Pegasus on SAMSum, `:dev` t5-small on a part of it, `:quick` a small Pegasus, offline.
"""

from ml_collections import ConfigDict

from jaxlm.config import check_variant, default_config


def get_config(variant: str = "quick") -> ConfigDict:
    check_variant(variant, "quick", "dev", "full")
    config = default_config("pegasus")
    config.seed = 42
    if variant == "quick":
        config.model.update(d_model=96, n_layers=2, n_heads=4, d_ff=256, dropout=0.1)
        config.tokenizer.update(name="bpe", vocab_size=1024)
        config.data.update(train="builtin:docstrings", seq_len=64, target_len=32, length_buckets=1)
        config.optim.update(name="muon", learning_rate=0.003, schedule="trapezoid", beta2=0.99, warmup_steps=10)
        config.train.update(steps=350, batch_size=32, eval_every=100, sample_every=350)
        return config

    config.model.update(pretrained="google/pegasus-cnn_dailymail", dropout=None)
    config.data.update(train="knkarthick/samsum", input_column="dialogue", target_column="summary")
    config.data.update(seq_len=512, target_len=128)
    config.optim.update(name="adafactor", learning_rate=5e-5, schedule="linear", warmup_steps=500)
    config.train.update(epochs=1, batch_size=1, accumulation_steps=16, eval_every=500, keep=1, export="last")
    if variant == "dev":
        config.model.pretrained = "google-t5/t5-small"
        config.data.update(prefix="summarize: ", max_rows=400, max_validation_rows=100)
        config.optim.update(learning_rate=5e-4, warmup_steps=5)
        config.train.update(accumulation_steps=4, eval_every=50, sample_every=100, sample_tokens=64)
    return config
