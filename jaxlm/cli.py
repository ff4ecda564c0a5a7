"""What the commands share: parsing flags, and ending with a short message and the right status."""

import argparse
import contextlib
import functools
import io
import json
import os
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from jaxlm.decoding.options import GenerationOptions
from jaxlm.errors import Interrupted, TrainingError, UserError, require, suggest
from jaxlm.util import borrowed, schema
from jaxlm.util.console import Terminal, end_line, fitted, printable, unless_unread
from jaxlm.util.files import finite, local_path

MODEL_HELP = "A workdir or a checkpoint in it, an exported folder, a PEFT adapter, a Hugging Face id or a PyTorch file."


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str | None, **more: Any) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(
            f"jaxlm {command}", description=description, allow_abbrev=False, formatter_class=formatter, **more
        )
        self.color = False  # Python 3.14 would colour the help, with codes that a `Terminal` spells out
        self.add_argument(
            "--plugin",
            action="append",
            default=[],
            type=path,
            metavar="FILE.py",
            help="Run a file that registers your own families or mixers. Repeat the flag for several.",
        )

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")

    def add_switch(self, flag: str, help: str) -> None:
        """A flag that may stand alone or take true or false."""
        self.add_argument(
            flag,
            nargs="?",
            const=True,
            default=False,
            type=lambda x: schema.convert(x, bool, flag),
            metavar="BOOL",
            help=help,
        )

    def add_model(self) -> None:
        self.add_argument("--model", required=True, help=MODEL_HELP)
        self.epilog = "--model.KEY=VALUE changes a model option that is no weight, such as --model.halt_threshold=0.8."

    def add_loading_options(self) -> None:
        self.add_argument(
            "--tokenizer", metavar="NAME", help="A Hub id or a folder, for a model that has no tokenizer."
        )
        self.add_argument(
            "--dtype",
            default="auto",
            choices=("auto", "float32", "bfloat16", "bf16"),
            help="To hold the weights in. auto keeps a bfloat16 checkpoint so on an accelerator.",
        )

    def add_generation_options(self, without: Collection[str] = ()) -> None:
        group = self.add_argument_group("generation options (by default, the model's own)")
        for name, option in schema.options_of(GenerationOptions).items():
            style: dict[str, Any] = {"nargs": "?", "const": True} if isinstance(option.default, bool) else {}
            style |= {"nargs": "+", "action": "extend"} if name == "stop_strings" else {}
            if name not in without:
                group.add_argument(f"--{name}", default=argparse.SUPPRESS, metavar="X", help=option.help, **style)

    def parse(
        self, argv: Sequence[str], dotted: str = "", *, with_plugins: bool = True
    ) -> tuple[argparse.Namespace, dict[str, str]]:
        """The flags, and those of the form `--DOTTED.KEY=VALUE` as a dict by key. It also runs the plugins."""
        plain, overrides, rest = [], {}, list(argv)
        while rest:
            flag = rest.pop(0)
            if not (dotted and flag.startswith(f"--{dotted}.")):
                plain.append(flag)
                continue
            key, equals, value = flag.removeprefix(f"--{dotted}.").partition("=")
            overrides[key] = value if equals else rest.pop(0) if rest and not rest[0].startswith("--") else "true"
        for name in (flag.partition("=")[0] for flag in plain if flag.startswith("--") and " " not in flag):
            require(
                name in self._option_string_actions,
                f"Unknown flag {name}. {suggest(name, self._option_string_actions)}",
            )
        args = self.parse_args(plain)
        if with_plugins:
            run_plugins(args)
        return args, overrides


def run_plugins(args: argparse.Namespace) -> None:
    for file in args.plugin:
        from jaxlm.plugins import run_file  # which imports JAX

        run_file(file)


def path(text: str) -> Path:
    """A flag's type."""
    try:
        return local_path(text)
    except UserError as error:  # argparse would replace the message of a ValueError
        raise argparse.ArgumentTypeError(str(error).rstrip(".")) from error


def generation_options(args: argparse.Namespace) -> dict[str, Any]:
    """Those that the user gave, as typed values."""
    known, given = schema.options_of(GenerationOptions), dict(vars(args))
    if len(stops := given.get("stop_strings", ())) == 1 and stops[0].startswith(('["', "['")):
        given["stop_strings"] = stops[0]  # a whole list in one flag
    return {
        name: schema.convert(value, known[name].kind, f"--{name}") for name, value in given.items() if name in known
    }


def print_json(values: Mapping[str, Any]) -> None:
    print(json.dumps(finite(values)), flush=True)


@contextlib.contextmanager
def _guarding_terminal() -> Iterator[None]:
    """A pipe or a file gets results exactly as they are."""
    if sys.stdout is None or not sys.stdout.isatty():
        yield
        return
    with contextlib.redirect_stdout(Terminal(sys.stdout)):
        try:
            yield
        finally:
            end_line()


def command(body: Callable[[Sequence[str]], None]) -> Callable[..., int]:
    """Makes a `main(argv)` that returns the exit status."""

    @functools.wraps(body)
    def main(argv: Sequence[str] | None = None) -> int:
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # or it says that it misses PyTorch
        if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal may not have every character that a model writes
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            with _guarding_terminal(), borrowed.returning():
                body(sys.argv[1:] if argv is None else argv)
        except BrokenPipeError:  # as in `jaxlm generate ... | head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        except (UserError, TrainingError, OSError) as error:
            with unless_unread():
                print(fitted(printable(f"Error: {error}")), file=sys.stderr)
            wrong_path = isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError | FileExistsError)
            return 2 if wrong_path or isinstance(error, UserError | PermissionError) else 1
        except KeyboardInterrupt as interrupt:
            with unless_unread():
                print(str(interrupt) or "Interrupted.", file=sys.stderr)
            return 128 + (interrupt.signal_number if isinstance(interrupt, Interrupted) else 2)
        return 0

    return main
