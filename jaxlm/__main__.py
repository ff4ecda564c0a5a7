"""`jaxlm COMMAND ...`, which is the same as `python -m jaxlm.COMMAND ...`."""

import argparse
import importlib
import sys

from jaxlm.util import process

COMMANDS = {
    "train": "Train a model, or continue a run.",
    "sweep": "Train one run for each combination of some keys' values, and compare them.",
    "hybridize": "Turn a transformer into a hybrid with a smaller cache.",
    "evaluate": "Score a model on some data, or on lm-eval's tasks.",
    "generate": "Write text with a model.",
    "chat": "Chat with a model.",
    "convert": "Save any model as a safetensors folder.",
    "prepare": "Write a config's data as token ids.",
    "report": "Draw one run, or several side by side, as an HTML file.",
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="jaxlm", description="Train language models in JAX.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary, add_help=False)
    command = parser.parse_args(sys.argv[1:2]).command
    if command in ("train", "hybridize"):
        process.use_huge_pages()
    return importlib.import_module(f"jaxlm.{command}").main(sys.argv[2:])


if __name__ == "__main__":
    sys.exit(main())
