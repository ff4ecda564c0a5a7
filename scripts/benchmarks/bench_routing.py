"""Trains the quick recursive model on a text at fixed depth 1, at fixed depth 5 and with token routing.

Each is scored on the text's last 10%, and timed decoding at batch 1: the routed one at several halting thresholds.
"""

import functools
import tempfile
from pathlib import Path
from typing import Any

import benchmarking
from benchmarking import Comparison, in_turn, run_python, train_flags

import jaxlm

MODELS: dict[str, dict[str, object]] = {
    "fixed 5": {"model.routing": "fixed"},
    "fixed 1": {"model.routing": "fixed", "model.depths": 1},
    "routed": {"model.routing": "token"},
}
THRESHOLDS = (1.0, 0.95, 0.8, 0.6, 0.0)
PROMPTS, PROMPT_LENGTH, NEW_TOKENS = 10, 16, 96


def main() -> None:
    flags = benchmarking.parser(__doc__, rounds=7)
    flags.add_argument("text", type=Path)
    args = flags.parse_args()
    text = args.text.read_text(encoding="utf-8")
    end = text[int(0.9 * len(text)) :]
    prompts = [end[at : at + PROMPT_LENGTH] for at in range(0, len(end) - PROMPT_LENGTH, len(end) // PROMPTS)]
    with tempfile.TemporaryDirectory() as name:
        folder, settings = Path(name), {"data.train": args.text, "train.sample_every": 0}
        for label, own in MODELS.items():
            run_python(train_flags("recursive:quick", folder / label, settings | own))
        models = {label: jaxlm.load(folder / label) for label in MODELS if label != "routed"}
        models |= {f"routed, threshold {x}": jaxlm.load(folder / "routed", halt_threshold=x) for x in THRESHOLDS}
        (folder / "end.txt").write_text(end, encoding="utf-8")
        scores = {label: lm.evaluate(folder / "end.txt") for label, lm in models.items()}

    options: dict[str, Any] = {"batch_size": 1, "max_new_tokens": NEW_TOKENS, "do_sample": True, "seed": 0}
    sides = {label: functools.partial(lm.generate, prompts, **options) for label, lm in models.items()}
    seconds, results = in_turn(sides, args.rounds + 1), benchmarking.Results(args)
    per_token = {label: [1e6 * x / (len(prompts) * NEW_TOKENS) for x in seconds[label][1:]] for label in sides}
    for label, score in scores.items():
        note = f"loss {score['loss']:.3f}, mean depth {score['mean_depth']:.2f}"
        results.add(Comparison(label, "fixed 5", per_token[label], per_token["fixed 5"], "µs a token", note))


if __name__ == "__main__":
    main()
