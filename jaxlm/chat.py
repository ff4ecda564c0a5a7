"""Chats with a model. Each line of standard input is a turn, and replies appear as written."""

import io
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxlm import cli
from jaxlm.errors import UserError
from jaxlm.util import process as runtime
from jaxlm.util.console import log

RESULT = "/tool "  # with --tools, a line that begins so is a call's result


def _lines() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.isatty():
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape")
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.rstrip("\r\n")


def _show(part: str) -> None:
    print(part, end="", flush=True)


@cli.command
def main(argv: Sequence[str]) -> None:
    parser = cli.Parser("chat", __doc__)
    parser.add_model()
    parser.add_loading_options()
    parser.add_argument("--system", metavar="TEXT", help="A system turn to begin with.")
    result = f"A line that begins with {RESULT!r} then gives a call's result."
    parser.add_argument("--tools", metavar="FILE", help=f"A JSON list of tools to offer. {result}")
    parser.add_template_option()
    parser.add_switch("--json", 'Print one {"prompt": ..., "text": ...} a line.')
    parser.add_generation_options(without=("num_return_sequences", "batch_size", "seq_len"))
    args, model_options = parser.parse(argv, "model")
    options = cli.generation_options(args)
    options["template_options"] = dict(args.template_option)
    runtime.cache_compilations()

    from jaxlm.api import load
    from jaxlm.data.read.chats import read_chat
    from jaxlm.data.read.text_files import open_text

    if args.tools:
        with open_text(Path(args.tools).expanduser()) as file:
            options["tools"] = read_chat((), args.tools, tools=file.read()).tools
    lm = load(args.model, tokenizer=args.tokenizer, dtype=args.dtype, **model_options)
    messages = [] if args.system is None else [{"role": "system", "content": args.system}]
    if sys.stdin.isatty():
        log.info("Type a line. Ctrl-D ends the chat.")
    for line in _lines():
        turn = {"role": "user", "content": line}
        if args.tools and line.startswith(RESULT):
            turn = {"role": "tool", "content": line.removeprefix(RESULT)}
        asked = [*messages, turn]
        try:
            reply = lm.chat(asked, show=None if args.json else _show, **options)
        except UserError as error:
            if not sys.stdin.isatty():
                raise
            log.warning(str(error))  # a typo must not cost the chat so far
            continue
        if args.json:
            cli.print_json({"prompt": line, "text": reply})
        else:
            _show("\n")
        messages = [*asked, {"role": "assistant", "content": reply}]


if __name__ == "__main__":
    sys.exit(main())
