"""Writes a config's data, tokenised, as a `save_to_disk` DatasetDict that `data.train` accepts."""

import sys
from collections.abc import Sequence

from jaxlm import cli
from jaxlm.config import freeze, load_config
from jaxlm.errors import require
from jaxlm.train import CONFIG_HELP, choose_variant


@cli.command
def main(argv: Sequence[str]) -> None:
    parser = cli.Parser("prepare", __doc__, epilog="--config.KEY=VALUE changes the config, as for `jaxlm train`.")
    parser.add_argument("--config", required=True, help=CONFIG_HELP)
    parser.add_argument("--output", required=True, type=cli.path, metavar="DIR", help="A new or empty folder.")
    args, overrides = parser.parse(argv, "config")
    is_free = not args.output.exists() or (args.output.is_dir() and not any(args.output.iterdir()))
    require(is_free, f"{args.output} exists already. Give a new or empty folder.")

    from jaxlm.data.prepared import save_prepared
    from jaxlm.training.plan import make_plan

    data = make_plan(freeze(load_config(args.config, choose_variant(args.config)), overrides)).data
    require(not data.splits.has_sides, "Preference pairs cannot be prepared. Train on them as they are.")
    save_prepared(data, args.output)
    print("\n".join([*data.describe(), f"Wrote {args.output}"]))


if __name__ == "__main__":
    sys.exit(main())
