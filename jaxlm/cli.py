"""What the commands share: parsing flags, and ending with a short message and the right status."""

import argparse
import ast
import contextlib
import functools
import io
import json
import os
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from jaxlm.decoding.options import GenerationOptions
from jaxlm.errors import Interrupted, TrainingError, UserError, suggest
from jaxlm.util import buckets, process, schema
from jaxlm.util.console import Terminal, end_line, fitted, printable, unless_unread
from jaxlm.util.files import finite, local_path

MODEL_HELP = "A workdir or a checkpoint in it, an export, a PEFT adapter, a Hub id or a PyTorch file. It may be a URL."
_WRONG_PATH = (FileNotFoundError, NotADirectoryError, IsADirectoryError, FileExistsError)


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str | None, **more: Any) -> None:
        super().__init__(f"jaxlm {command}", description=description, allow_abbrev=False, **more)
        self.color = False  # Python 3.14 would colour the help, with codes that `Terminal` escapes
        self.add_argument(
            "--plugin",
            action="append",
            default=[],
            type=path,
            metavar="FILE.py",
            help="Run a file that registers your own families or mixers. It can be repeated.",
        )

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")

    def add_switch(self, flag: str, help: str) -> None:
        """A flag that may stand alone or take true or false."""
        style: Any = {"nargs": "?", "const": True, "default": False, "metavar": "BOOL"}
        self.add_argument(flag, type=_truth, help=help, **style)

    def add_model(self) -> None:
        self.add_argument("--model", required=True, help=MODEL_HELP)
        self.epilog = "--model.KEY=VALUE sets an adjustable option, as in --model.halt_threshold=0.8."

    def add_loading_options(self) -> None:
        self.add_argument("--tokenizer", metavar="NAME", help="A Hub id or a folder, if the model has none.")
        self.add_argument(
            "--dtype",
            default="auto",
            choices=("auto", "float32", "bfloat16", "bf16", "int8"),
            help="To hold the weights in. auto keeps a bfloat16 checkpoint so on an accelerator.",
        )

    def add_template_option(self) -> None:
        self.add_argument(
            "--template_option",
            action="append",
            default=[],
            type=_template_option,
            metavar="KEY=VALUE",
            help="A variable of the chat template, as in enable_thinking=false. It can be repeated.",
        )

    def add_generation_options(self, without: Collection[str] = ()) -> None:
        group = self.add_argument_group("generation options (by default, the model's own)")
        for name, option in schema.options_of(GenerationOptions).items():
            if name in without:
                continue
            style: dict[str, Any] = {"default": argparse.SUPPRESS, "metavar": "X"}
            if isinstance(option.default, bool):
                style |= {"nargs": "?", "const": True}
            elif name == "stop_strings":
                style |= {"nargs": "+", "action": "extend"}
            group.add_argument(f"--{name}", help=option.help, **style)

    def parse(
        self, argv: Sequence[str], dotted: str = "", *, with_plugins: bool = True
    ) -> tuple[argparse.Namespace, dict[str, str]]:
        """The flags, and those like `--DOTTED.KEY=VALUE` by key. It also runs the plugins."""
        known = ["--help", *re.findall(r"--\w+", self.format_usage())]
        plain, overrides, rest = [], {}, list(argv)
        while rest:
            flag = rest.pop(0)
            name, equals, value = flag.partition("=")
            if dotted and name.startswith(f"--{dotted}."):
                if not equals:
                    value = rest.pop(0) if rest and not rest[0].startswith("--") else "true"
                overrides[name.removeprefix(f"--{dotted}.")] = value
            elif name.startswith("--") and " " not in flag and name not in known:
                raise UserError(f"Unknown flag {name}. {suggest(name, known)}")
            else:
                plain.append(flag)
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
    return _flag_value(local_path, text)


def path_or_url(text: str) -> Path | str:
    """The type of a flag that may name a bucket."""
    return _flag_value(buckets.location, text)


def _truth(text: str) -> bool:
    return _flag_value(schema.convert, text, bool, "it")


def _template_option(text: str) -> tuple[str, Any]:
    """The value is JSON where it parses, and otherwise a string."""
    name, equals, value = text.partition("=")
    if not (equals and name.isidentifier()):
        raise argparse.ArgumentTypeError(f"give KEY=VALUE, as in enable_thinking=false, not {text!r}")
    if value in ("True", "False", "None"):  # as a string, "False" would be true to the template
        return name, ast.literal_eval(value)
    try:
        return name, json.loads(value)
    except json.JSONDecodeError:
        return name, value


def _flag_value(parse: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return parse(*arguments)
    except UserError as error:  # argparse would replace the message of a ValueError
        raise argparse.ArgumentTypeError(str(error).rstrip(".")) from error


def generation_options(args: argparse.Namespace) -> dict[str, Any]:
    """Those that the user gave, as typed values."""
    known = schema.options_of(GenerationOptions)
    given = {name: value for name, value in vars(args).items() if name in known}
    stops = given.get("stop_strings", ())
    if len(stops) == 1 and stops[0].startswith(('["', "['")):
        given["stop_strings"] = stops[0]  # a whole list in one flag
    return {name: schema.convert(x, known[name].kind, f"--{name}") for name, x in given.items()}


def print_json(values: Mapping[str, Any]) -> None:
    print(json.dumps(finite(values), default=str), flush=True)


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
        process.set_library_defaults()
        if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack a model's characters
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            with _guarding_terminal():
                body(sys.argv[1:] if argv is None else argv)
        except BrokenPipeError:  # as in `jaxlm generate ... | head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        except (UserError, TrainingError, OSError) as error:
            with unless_unread():
                print(fitted(printable(f"Error: {error}")), file=sys.stderr)
            return 2 if isinstance(error, (UserError, PermissionError, *_WRONG_PATH)) else 1
        except KeyboardInterrupt as interrupt:
            with unless_unread():
                print(str(interrupt) or "Interrupted.", file=sys.stderr)
            return 128 + (interrupt.signal_number if isinstance(interrupt, Interrupted) else 2)
        return 0

    return main
