"""`:full` recipes as runs that need no download: random weights, made-up text, and a tokenizer of their size."""

import json
import random
from pathlib import Path
from typing import Any

import numpy as np

LETTERS = "abcdefghijklmnopqrstuvwxyz "
# recipe: (its vocabulary, and what it otherwise takes from its checkpoint)
RECIPES: dict[str, tuple[int, dict[str, Any]]] = {
    "mingru": (50257, {}),
    "tiny": (65, {}),
    "gpt2": (50259, {"model.pretrained": None, "model.max_positions": 1024, "tokenizer.special_tokens": ""}),
    "recursive": (50257, {}),
    "pegasus": (
        96103,
        {"model.pretrained": None, "model.d_model": 1024, "model.n_layers": 16, "model.n_heads": 16}
        | {"model.max_positions": 1024, "model.dropout": 0.1},
    ),
}


def offline_settings(recipe: str, folder: Path, vocabulary: int | None = None) -> dict[str, Any]:
    """Writes the text and the tokenizer to `folder`, and returns the overrides that use them."""
    from jaxlm.data.text.tokenizer import EOS, PAD, Tokenizer
    from jaxlm.data.text.vocabulary import from_merges

    size, settings = RECIPES.get(recipe, (50257, {}))
    tokens = [PAD, EOS, *LETTERS]
    tokens += [f"<{i}>" for i in range(len(tokens), vocabulary or size)]
    (folder / "tokenizer").mkdir()
    ids = {token: i for i, token in enumerate(tokens)}
    Tokenizer.from_backend(from_merges(ids, []), [PAD, EOS]).save(folder / "tokenizer")

    rng = random.Random(0)
    texts = ["".join(rng.choices(LETTERS, k=1024)) for _ in range(300)]
    if recipe == "pegasus":
        rows = [{"dialogue": text[:511], "summary": text[:127]} for text in texts]
    else:
        rows = [{"text": text} for text in texts]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return settings | {"tokenizer.name": str(folder / "tokenizer"), "data.train": str(folder / "rows.jsonl")}


def random_weights(blueprint: Any) -> dict[str, np.ndarray]:
    """Drawn on the host, which needs no compiling."""
    rng = np.random.default_rng(0)
    weights = {
        name: np.float32(0.02) * rng.standard_normal(x.shape, np.float32) for name, x in blueprint.shapes.items()
    }
    return {name: 1 + value if name.endswith("scale") else value for name, value in weights.items()}
