"""minGRU.

`:full` is 6 layers on TinyStories with carried state; `:quick` takes about a minute on a laptop.
"""

from ml_collections import ConfigDict

from jaxlm.config import check_variant, default_config


def get_config(variant: str = "quick") -> ConfigDict:
    check_variant(variant, "quick", "full")
    config = default_config("mingru")
    if variant == "full":
        config.model.update(d_model=384, d_inner=768, n_layers=6)
        config.tokenizer.name = "gpt2"
        config.data.update(train="flpelerin/tinystories-100k", max_validation_tokens=100_000, seq_len=1024)
        config.data.batching = "streams"
        config.optim.update(learning_rate=1e-4, decay_all=True, clip_norm=0.0)
        config.train.update(epochs=1, batch_size=4, reset_state_every=16, export="last")
        config.train.update(eval_every=200, sample_every=200, save_every=500)
    else:
        config.model.update(d_model=96, n_layers=2, d_ff=288, activation="relu_squared")
        config.model.update(zero_init=True, tie_head=False, embedding_std=1.0)
        config.data.update(train="builtin:prose", seq_len=64, batching="streams")
        config.optim.update(name="muon", learning_rate=0.01, schedule="trapezoid", beta2=0.99, weight_decay=0.0)
        config.train.update(steps=600, batch_size=32, eval_every=200, eval_batches=20, sample_every=300)
        config.train.eval_carry_state = True
    return config
