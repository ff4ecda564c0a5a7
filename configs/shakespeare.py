"""The quickest way that we know to learn a megabyte of characters on a CPU.

Give the text as `data.train`. `:paper` is the minGRU paper's run on Tiny Shakespeare instead.
"""

from ml_collections import ConfigDict

from jaxlm.config import check_variant, default_config


def get_config(variant: str = "quick") -> ConfigDict:
    check_variant(variant, "quick", "full", "paper")  # the first two are the same
    config = default_config("mingru")
    if variant == "paper":
        config.model.update(d_model=384, d_inner=768, n_layers=3, dropout=0.2)
        config.data.update(seq_len=256, batching="windows")
        config.optim.update(learning_rate=1e-3, decay_all=True, clip_norm=0.25)
        config.train.update(steps=600, eval_every=50, save_every=50)
        config.train.update(batch_size=4, accumulation_steps=16)  # 64 rows, in parts that suit a CPU
        return config
    config.model.update(d_model=96, d_inner=96, n_layers=1, d_ff=288, activation="relu_squared")
    config.model.update(zero_init=True, tie_head=False, embedding_std=1.0)
    config.data.update(seq_len=64, batching="windows")
    config.optim.update(name="muon", learning_rate=0.03, schedule="trapezoid", beta2=0.99, weight_decay=0.0)
    config.train.update(steps=150, batch_size=32, eval_every=0, export="last")
    return config
