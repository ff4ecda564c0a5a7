"""A pattern of mixers, set by `model.mixers`.

`:quick` learns `task:recall` on a laptop; `:full` reads stories. `:qwen3_5` has that model's
layout, at a laptop's size, so transformers and llama.cpp open it with no code of ours.
"""

from ml_collections import ConfigDict

from jaxlm.config import check_variant, default_config


def get_config(variant: str = "quick") -> ConfigDict:
    check_variant(variant, "quick", "full", "qwen3_5")
    config = default_config("qwen3_5" if variant == "qwen3_5" else "hybrid")
    config.data.split_seed = 0  # so that every seed is validated on the same rows
    if variant == "full":
        config.model.update(d_model=512, n_layers=12, n_heads=8, window=256)
        config.tokenizer.name = "gpt2"
        config.data.update(train="flpelerin/tinystories-100k", max_validation_tokens=100_000, seq_len=1024)
        config.optim.update(learning_rate=6e-4, schedule="trapezoid", warmup_steps=100, beta2=0.95, weight_decay=0.1)
        config.train.update(epochs=3, batch_size=32, eval_every=200, sample_every=200)
    elif variant == "qwen3_5":  # three blocks of the delta rule, then one of attention
        config.model.update(d_model=128, n_layers=4, n_heads=2, n_kv_heads=1, max_positions=1024)
        config.tokenizer.name = "gpt2"  # llama.cpp converts only tokenizers that it knows
        config.data.update(train="builtin:prose", seq_len=128)
        config.optim.update(learning_rate=3e-3, schedule="trapezoid", warmup_steps=10, beta2=0.95)
        config.train.update(steps=150, batch_size=8, eval_every=50, eval_batches=4, sample_every=150)
    else:
        config.model.update(d_model=128, n_layers=2, n_heads=1, d_ff=128)
        config.data.update(train="task:recall", seq_len=64)
        config.optim.learning_rate = 1e-3
        config.train.update(steps=750, batch_size=64, eval_every=250, eval_batches=16)
    return config
