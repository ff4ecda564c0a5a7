"""Writes one HTML file about a run, or about several side by side, even while they train."""

import sys
from collections.abc import Sequence

from jaxlm import cli
from jaxlm.errors import require


@cli.command
def main(argv: Sequence[str]) -> None:
    parser = cli.Parser("report", __doc__)
    parser.add_argument("workdirs", nargs="+", type=cli.path_or_url, metavar="WORKDIR")
    parser.add_argument("--output", type=cli.path, default="report.html", help="[report.html]")
    args, _ = parser.parse(argv)
    is_page = args.output.suffix.lower() in (".html", ".htm") and not args.output.is_dir()
    require(is_page, f"--output must name an .html file, not {args.output}.")
    require(args.output.parent.is_dir(), f"There is no folder {args.output.parent} to write in.")

    from jaxlm.reports import html

    html.write_report(args.workdirs, args.output)
    print(args.output)


if __name__ == "__main__":
    sys.exit(main())
