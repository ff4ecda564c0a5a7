"""Trains one run for each combination of some keys' values, and compares them. The same command continues it."""

import shlex
import subprocess
import sys
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path

from jaxlm import cli
from jaxlm.config import freeze, keys, load_config
from jaxlm.errors import Interrupted, TrainingError, UserError, require
from jaxlm.reports import grid
from jaxlm.reports.grid import Settings
from jaxlm.train import CONFIG_HELP
from jaxlm.util import signals
from jaxlm.util.console import AS_IT_IS, WIDTH, log


@cli.command
def main(argv: Sequence[str]) -> None:
    parser = cli.Parser("sweep", __doc__, epilog="--config.KEY=VALUE changes every run, as for `jaxlm train`.")
    parser.add_argument("--config", required=True, help=CONFIG_HELP)
    parser.add_argument("--workdir", required=True, type=cli.path, metavar="DIR", help="Gets a workdir for each run.")
    parser.add_argument(
        "--vary",
        required=True,
        action="append",
        metavar="KEY=A,B",
        help="A key and its values. Repeat the flag for more keys. Write a list as mingru+attention.",
    )
    args, shared = parser.parse(argv, "config", with_plugins=False)
    axes = grid.parse(args.vary)
    for key in axes:
        require(key not in shared, f"{key} is both varied and set by --config.{key}.")
    require(not args.workdir.is_file(), f"The workdir {args.workdir} is a file, not a folder.")
    require(not (args.workdir / "config.json").exists(), f"{args.workdir} holds a run or a model. Give another folder.")

    from jaxlm.training.compilation import gpus as targets

    targets.stay_on_the_cpu()  # the accelerator's memory is for the runs
    cli.run_plugins(args)
    runs = _planned(args.config, shared, axes)
    failed = []
    for number, (name, settings) in enumerate(runs.items(), 1):
        log.info(f"\nRun {number} of {len(runs)}: {name}", extra=AS_IT_IS)
        flags = [f"--config={args.config}", f"--workdir={args.workdir / name}"]
        flags += [f"--plugin={file}" for file in args.plugin] + [f"--config.{x}={y}" for x, y in settings.items()]
        if status := _train(flags):
            failed.append(name)
            log.warning(f"{name} failed with status {status}. The sweep goes on. To try it alone:")
            log.info(f"  jaxlm train {shlex.join(flags)}", extra=AS_IT_IS)

    failures = f"{len(failed)} of {len(runs)} runs failed: {'; '.join(failed)}."
    if finished := [args.workdir / name for name in runs if name not in failed]:
        _compare(finished, args.workdir / "report.html", [f"{failures} They are left out."] if failed else [])
    if failed:
        raise TrainingError(f"{failures} The same command tries them again.")


def _planned(spec: str, shared: Settings, axes: Mapping[str, Sequence[str]]) -> dict[str, Settings]:
    """Each run's overrides. A mistake that would fail them all is raised here."""
    config, runs, errors = load_config(spec), {}, []
    for name, varied in grid.combinations(axes).items():
        runs[name] = settings = shared | varied
        try:
            family = settings.get("model.family") or config.get("model", {}).get("family", "transformer")
            lists = [key for key, x in keys(family).items() if key in varied and typing.get_origin(x.kind) is tuple]
            settings |= {key: grid.as_list(varied[key]) for key in lists}
            data = freeze(config, settings).data
        except UserError as error:
            errors.append(error)
            continue
        if "seed" in axes and data.split_seed is None:
            settings["data.split_seed"] = "0"
    if len(errors) == len(runs):
        raise errors[0]
    if "data.split_seed" not in {*shared, *axes} and any("data.split_seed" in x for x in runs.values()):
        log.info("The runs get data.split_seed=0, so that every seed is validated on the same rows.")
    return runs


def _train(flags: Sequence[str]) -> int:
    """In a process of its own, so that a crash spares the sweep. A signal stops both, once the run is saved."""
    received: list[int] = []
    with subprocess.Popen([sys.executable, "-m", "jaxlm.train", *flags], stdout=subprocess.DEVNULL) as process:

        def pass_on(number: int, frame: object) -> None:
            received.append(number)
            process.terminate()  # not SIGINT: a terminal has sent it one too, and a second would end it unsaved

        with signals.handled_by(pass_on):
            status = process.wait()
    if received:
        raise Interrupted("The sweep is unfinished. The same command continues it.", received[0])
    return status


def _compare(workdirs: Sequence[Path], output: Path, warnings: Sequence[str]) -> None:
    from jaxlm.reports import compare as comparison
    from jaxlm.reports import html as report

    runs = report.write_report(workdirs, output, warnings=warnings)
    if warning := comparison.scoring_warning(runs):
        log.warning(warning)
    groups = comparison.grouped(runs)
    rows = [[cell.text for cell in row] for row in comparison.table(groups)]
    widths = [max(map(len, column)) for column in zip(*rows)]
    while len("  ".join(map(str.ljust, rows[0], widths))) > WIDTH and len(widths) > len(groups[0].keys) + 3:
        widths.pop()  # down to the keys, the seeds, the loss and the accuracy. The report has every column.
    log.info("")
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    print(f"\nThe report is {output}.")


if __name__ == "__main__":
    sys.exit(main())
