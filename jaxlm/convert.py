"""Saves any model as safetensors, which transformers opens too if it has the architecture."""

import sys
from collections.abc import Sequence

from jaxlm import cli


@cli.command
def main(argv: Sequence[str]) -> None:
    parser = cli.Parser("convert", __doc__)
    parser.add_model()
    parser.add_argument("--output", required=True, type=cli.path, metavar="DIR", help="The folder to write.")
    parser.add_argument("--tokenizer", metavar="NAME", help="A Hub id or a folder, for a model that has no tokenizer.")
    parser.add_argument(
        "--dtype",
        default="float32",
        choices=("float32", "bfloat16", "float16", "source"),
        help="To store the weights in. source is the one that they have now.",
    )
    args, model_options = parser.parse(argv, "model")

    from jaxlm.api import load
    from jaxlm.weights.export import check_destination

    check_destination(args.output)
    lm = load(args.model, tokenizer=args.tokenizer, dtype="float32", **model_options)
    lm.save(args.output, for_transformers=True, dtype=args.dtype)
    print(f"Wrote {args.output}")


if __name__ == "__main__":
    sys.exit(main())
