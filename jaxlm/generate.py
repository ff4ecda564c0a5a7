"""Writes text with a model. Only the new text is printed."""

import sys
from collections.abc import Sequence

from jaxlm import cli
from jaxlm.errors import require
from jaxlm.util import process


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
    parser.add_switch("--chat", "Put each prompt in the chat template. A template option implies it.")
    parser.add_template_option()
    parser.add_switch("--json", 'Print one {"prompt": ..., "text": ...} a line, with the rest of its row.')
    parser.add_generation_options()
    args, model_options = parser.parse(argv, "model")
    require((args.prompt is None) != (args.input is None), "Give either --prompt or --input.")
    options = cli.generation_options(args)
    process.cache_compilations()

    from jaxlm.api import load
    from jaxlm.data.text.prompts import Prompt, read_prompts, with_row

    if args.input is None:
        prompts = [Prompt(text, {}) for text in args.prompt]
    else:
        prompts = read_prompts(args.input, args.input_column, args.encoding)
    lm = load(args.model, tokenizer=args.tokenizer, dtype=args.dtype, **model_options)
    shown = []

    def show(part: str) -> None:
        shown.append(part)
        print(part, end="", flush=True)

    if sys.stdout.isatty() and not args.json and len(prompts) == 1:
        options["show"] = show
    # An empty --prompt asks for a text from the start token. An empty row asks for nothing.
    asked = {i: x.text for i, x in enumerate(prompts) if args.prompt or x.text.strip()}
    template_options = dict(args.template_option)
    if args.chat or template_options:
        texts = [lm.chat(x, template_options=template_options, **options) for x in asked.values()]
    else:
        texts = lm.generate(list(asked.values()), **options)

    written, count = iter(texts), len(texts) // len(asked)
    for i, prompt in enumerate(prompts):
        for _ in range(count):
            text = next(written) if i in asked else ""
            line = {"prompt": prompt.text, "text": text}
            if args.json:
                cli.print_json(line if args.prompt else with_row(line, i + 1, prompt.others))
            elif not any(shown):
                print(text)


if __name__ == "__main__":
    sys.exit(main())
