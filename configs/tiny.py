"""A character transformer.

`:full` has 0.8M parameters; `:quick` takes about a minute on a laptop.
"""

from ml_collections import ConfigDict

from jaxlm.config import check_variant, default_config


def get_config(variant: str = "quick") -> ConfigDict:
    check_variant(variant, "quick", "full")
    config = default_config("transformer")
    config.seed = 1337
    config.data.update(train="builtin:prose", batching="windows")
    config.train.update(batch_size=32, eval_batches=20)
    if variant == "full":
        config.model.update(d_model=128, n_layers=4, n_heads=4, dropout=0.1)
        config.data.seq_len = 128
        config.optim.update(learning_rate=3e-4, decay_all=True, clip_norm=0.0)
        config.train.update(steps=1000, eval_every=100, eval_train=True, sample_every=1000, export="last")
    else:
        config.model.update(d_model=96, n_layers=2, n_heads=4, activation="relu_squared")
        config.data.seq_len = 64
        config.optim.update(name="muon", learning_rate=0.004, schedule="trapezoid", beta2=0.99, weight_decay=0.0)
        config.train.update(steps=600, eval_every=200, sample_every=300)
    return config
