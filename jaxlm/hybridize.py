"""Turns a transformer into a hybrid with a smaller cache. The same command continues it."""

import sys
from collections.abc import Sequence

from jaxlm import cli
from jaxlm.errors import require
from jaxlm.util import files, process
from jaxlm.util.console import log, printable, table


@cli.command
def main(argv: Sequence[str]) -> None:
    epilog = "--config.KEY=VALUE changes the distillation, as for `jaxlm train`. Keys of the data change every stage."
    parser = cli.Parser("hybridize", __doc__, epilog=epilog)
    parser.add_argument("--model", required=True, help=cli.MODEL_HELP)
    parser.add_argument("--data", help="Any source, as for data.train. It is needed unless data.mixture is set.")
    parser.add_argument("--workdir", required=True, type=cli.path, help="The run's folder, which is then a model.")
    parser.add_argument("--mixer", default="mingru", choices=("mingru", "delta"), help="What replaces attention.")
    parser.add_argument("--keep", default=0.5, type=float, help="The share of attention layers that stay.")
    parser.add_argument("--tokens", type=int, help="To train on. By default 160,000 on a CPU, and else 100 million.")
    parser.add_switch("--new_data", "Resume although the data has changed.")
    args, overrides = parser.parse(argv, "config")
    if args.data:
        overrides["data.train"] = args.data
    require(overrides.keys() & {"data.train", "data.mixture"}, "Give the text to train on, as in --data=text.txt.")
    process.reuse_freed_memory()
    with process.importing():
        process.cache_compilations()
        from jaxlm.conversion.compare import figures
        from jaxlm.conversion.stages import Conversion
        from jaxlm.store.open_model import open_model

    conversion = Conversion(args.model, args.workdir, args.mixer, args.keep, args.tokens, overrides)
    data = conversion.run(new_data=args.new_data).plan.data
    log.info("\nComparing the hybrid with its teacher...")
    models = {"teacher": conversion.open_teacher(), "hybrid": open_model(args.workdir)}
    positions = models["teacher"].card.blueprint.abstract.max_positions
    found = {side: figures(x.card.blueprint, x.read(), data, positions) for side, x in models.items()}
    files.write_json(args.workdir / "comparison.json", found)
    rows = [[name, *(f"{side[name]:,.2f}" for side in found.values())] for name in found["hybrid"]]
    print(table([["", *found], *rows], right=(1, 2)))
    print(printable(f"\nThe model is in {args.workdir / 'model'}."))


if __name__ == "__main__":
    process.use_huge_pages()
    sys.exit(main())
