"""Writes text with a model. Only the new text is printed."""

import sys
from collections.abc import Sequence

from jaxlm import cli
from jaxlm.errors import require
from jaxlm.util import process as runtime


@cli.command
def main(argv: Sequence[str]) -> None:
    parser = cli.Parser("generate", __doc__)
    parser.add_model()
    parser.add_loading_options()
    parser.add_argument("--prompt", action="append", help="A prompt. Repeat the flag for several.")
    parser.add_argument("--input", metavar="FILE", help="Prompts: a text file's lines, a table's rows, or - for stdin.")
    parser.add_argument("--encoding", default="", help="Of the input, such as cp1251. By default it is detected.")
    parser.add_argument(
        "--input_column", "--text_column", default="", metavar="C", help="The table's column of prompts."
    )
    parser.add_switch("--json", 'Print one {"prompt": ..., "text": ...} a line.')
    parser.add_generation_options()
    args, model_options = parser.parse(argv, "model")
    require((args.prompt is None) != (args.input is None), "Give either --prompt or --input.")
    options = cli.generation_options(args)
    runtime.cache_compilations()

    from jaxlm.api import load
    from jaxlm.data.text.prompts import read_prompts

    prompts = args.prompt or read_prompts(args.input, args.input_column, args.encoding)
    lm = load(args.model, tokenizer=args.tokenizer, dtype=args.dtype, **model_options)
    shown = []

    def show(part: str) -> None:
        shown.append(part)
        print(part, end="", flush=True)

    is_live = sys.stdout.isatty() and not args.json
    texts = lm.generate(prompts, show=show if is_live else None, **options)
    for i, text in enumerate(texts):
        if args.json:
            cli.print_json({"prompt": prompts[i * len(prompts) // len(texts)], "text": text})
        elif not any(shown):
            print(text)


if __name__ == "__main__":
    sys.exit(main())
