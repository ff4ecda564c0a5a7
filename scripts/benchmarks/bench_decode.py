"""Times decoding against transformers: decoders greedily and t5-small by beam search. The tokens must be the same.

With `--gguf`, SmolLM2 also meets llama.cpp, whose `llama-bench` times itself on as many tokens, and chooses none.
`--int8` instead times SmolLM2 in int8, against our own float32 and that file. It needs no PyTorch.
"""

import argparse
import functools
import json
import os
import statistics
import subprocess
from collections.abc import Callable
from typing import Any

import benchmarking
from benchmarking import Comparison, check, in_turn

import jaxlm

NEW_TOKENS = 64
PROMPTS = [f"In the year {1900 + 7 * i} the old lighthouse keeper climbed the stairs and" for i in range(8)]
ARTICLE = (
    "summarize: The town council voted on Tuesday to close the old bridge for eighteen months. Engineers had found "
    "cracks in two of its piers. Buses will be diverted through the market square, and a ferry will carry walkers and "
    "cyclists across the river free of charge. Shopkeepers fear that they will lose a third of their trade, and have "
    "asked for lower rents until the work is done. The council will answer them next month."
)
# name: (model, prompts, options)
CASES: dict[str, tuple[str, list[str], dict[str, int]]] = {
    "gpt2, greedy, batch 1": ("gpt2", PROMPTS[:1], {}),
    "gpt2, greedy, batch 8": ("gpt2", PROMPTS, {}),
    "SmolLM2-135M, greedy, batch 1": ("HuggingFaceTB/SmolLM2-135M", PROMPTS[:1], {}),
    "t5-small, 4 beams, batch 1": ("google-t5/t5-small", [ARTICLE], {"num_beams": 4}),
}


def transformers_ids(model: Any, prompts: list[list[int]], **options: int) -> list[list[int]]:
    import torch

    width = max(map(len, prompts))
    ids, mask = (
        torch.tensor([[0] * (width - len(row)) + row for row in rows])
        for rows in (prompts, [[1] * len(row) for row in prompts])
    )
    with torch.inference_mode():
        return model.generate(ids, attention_mask=mask, **options)[:, -NEW_TOKENS:].tolist()


def against_llama_cpp(work: str, ours: Callable[[], object], gguf: str, prompt: int, rounds: int) -> Comparison:
    command = f"llama-bench -p 0 -n 0 -pg {prompt},{NEW_TOKENS} -r 1 -t {os.cpu_count()} -o json -m".split()
    theirs = []

    def run_theirs() -> None:
        (result,) = json.loads(subprocess.run([*command, gguf], capture_output=True, check=True).stdout)
        theirs.append(result["avg_ns"] / 1e9)

    return Comparison(work, "llama.cpp", in_turn({"ours": ours, "theirs": run_theirs}, rounds)["ours"], theirs)


def time_int8(args: argparse.Namespace) -> None:
    work, results = "SmolLM2-135M, greedy, batch 1", benchmarking.Results(args)
    name, texts, _ = CASES[work]
    models = {dtype: jaxlm.load(name, dtype=dtype) for dtype in ("int8", "float32")}
    prompts = models["int8"].tokenizer(texts).input_ids
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    sides = {dtype: functools.partial(lm.generate_ids, prompts, **lengths) for dtype, lm in models.items()}
    in_turn(sides, 1)  # compiles
    seconds = in_turn(sides, args.rounds)
    note = f"{NEW_TOKENS / statistics.median(seconds['int8']):.1f} tokens/s"
    results.add(Comparison(work, "our float32", seconds["int8"], seconds["float32"], "s", note))
    if args.gguf:
        results.add(against_llama_cpp(work, sides["int8"], args.gguf, len(prompts[0]), args.rounds))


def main() -> None:
    flags = benchmarking.parser(__doc__, rounds=5)
    flags.add_argument("--alone", action="store_true", help="Time only jaxlm, where PyTorch is not installed.")
    flags.add_argument("--only", default="", metavar="WORD", help="Time only the cases that have it in their name.")
    flags.add_argument("--gguf", metavar="FILE", help="SmolLM2-135M, converted for llama.cpp.")
    flags.add_argument("--int8", action="store_true", help="Time 8-bit weights against float32.")
    args = flags.parse_args()
    if args.int8:
        time_int8(args)
        return
    results = None if args.alone else benchmarking.Results(args)
    for work, (name, texts, own) in ((work, case) for work, case in CASES.items() if args.only in work):
        lm, options = jaxlm.load(name), own | {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        prompts = lm.tokenizer(texts).input_ids
        sides = {"ours": functools.partial(lm.generate_ids, prompts, **options)}
        if results:
            import transformers

            transformers.logging.set_verbosity_error()
            transformers.logging.disable_progress_bar()
            seq2seq = lm.model.is_encoder_decoder
            auto = transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM
            model = auto.from_pretrained(name, dtype="float32")
            sides["theirs"] = functools.partial(transformers_ids, model, prompts, **options)
        tokens = [side() for side in sides.values()]
        check(tokens[0] == tokens[-1], f"{work}: the tokens differ")
        seconds = in_turn(sides, args.rounds)
        note = f"{len(prompts) * NEW_TOKENS / statistics.median(seconds['ours']):.1f} tokens/s"
        if results:
            results.add(Comparison(work, "transformers", seconds["ours"], seconds["theirs"], "s", note))
            if args.gguf and "SmolLM2" in work:
                results.add(against_llama_cpp(work, sides["ours"], args.gguf, len(prompts[0]), args.rounds))
        else:
            print(f"{work}: {note}")


if __name__ == "__main__":
    main()
