"""Saves any model as a folder of safetensors, which transformers opens too if it has the architecture."""

import sys
from collections.abc import Sequence

from jaxlm import cli


@cli.command
def main(argv: Sequence[str]) -> None:
    parser = cli.Parser("convert", __doc__)
    parser.add_model()
    parser.add_argument("--output", required=True, type=cli.path, metavar="DIR", help="The folder to write.")
    args, model_options = parser.parse(argv, "model")

    from jaxlm.api import load
    from jaxlm.weights.export import check_destination

    check_destination(args.output)
    load(args.model, **model_options).save(args.output, for_transformers=True)
    print(f"Wrote {args.output}")


if __name__ == "__main__":
    sys.exit(main())
