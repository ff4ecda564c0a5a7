"""Distils a pretrained transformer into a new minGRU.

`:quick` learns from distilgpt2 in a few minutes on a laptop; `:full` from GPT-2, on stories.
"""

from ml_collections import ConfigDict

from jaxlm.config import check_variant, default_config


def get_config(variant: str = "quick") -> ConfigDict:
    check_variant(variant, "quick", "full")
    config = default_config("mingru")
    config.objective.name = "distill"
    config.optim.update(schedule="trapezoid", beta2=0.95)
    if variant == "full":
        config.objective.teacher = "openai-community/gpt2"
        config.model.update(d_model=384, n_layers=6)
        config.data.update(train="flpelerin/tinystories-100k", max_validation_tokens=100_000, seq_len=1024)
        config.optim.update(learning_rate=1e-3, warmup_steps=100)
        config.train.update(epochs=1, batch_size=32, eval_every=200, sample_every=200)
    else:
        config.objective.teacher = "distilbert/distilgpt2"
        config.model.update(d_model=96, n_layers=2)
        config.data.update(train="builtin:prose", seq_len=64)
        config.optim.update(learning_rate=1e-2, warmup_steps=5)
        config.train.update(steps=100, batch_size=8, eval_every=50, eval_batches=8, sample_every=100)
    return config
