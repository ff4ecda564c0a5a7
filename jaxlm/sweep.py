"""Trains and compares a run for each combination of values. The same command continues it."""

import itertools
import re
import shlex
import sys
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path

from jaxlm import cli
from jaxlm.config import freeze, keys, load_config
from jaxlm.errors import Interrupted, TrainingError, UserError, require
from jaxlm.train import CONFIG_HELP
from jaxlm.util import signals
from jaxlm.util.console import AS_IT_IS, WIDTH, log, table
from jaxlm.util.files import digest
from jaxlm.util.process import start_child

LONGEST_NAME = 100
Settings = dict[str, str]  # by config key, as typed


@cli.command
def main(argv: Sequence[str]) -> None:
    epilog = "--config.KEY=VALUE changes every run, as for `jaxlm train`."
    parser = cli.Parser("sweep", __doc__, epilog=epilog)
    parser.add_argument("--config", required=True, help=CONFIG_HELP)
    parser.add_argument("--workdir", required=True, type=cli.path, help="Gets a folder for each run.")
    parser.add_argument(
        "--vary",
        required=True,
        action="append",
        metavar="KEY=A,B",
        help="A key and its values. Repeat the flag for more keys. Write a list as mingru+attention.",
    )
    args, shared = parser.parse(argv, "config", with_plugins=False)
    axes = parse_axes(args.vary)
    for key in axes:
        require(key not in shared, f"{key} is both varied and set by --config.{key}.")
    folder = args.workdir
    require(not folder.is_file(), f"The workdir {folder} is a file, not a folder.")
    if (folder / "config.json").exists():
        raise UserError(f"{folder} holds a run or a model. Give another folder.")

    from jaxlm.training.compilation import gpus

    gpus.stay_on_the_cpu()  # the accelerator's memory is for the runs
    cli.run_plugins(args)
    runs = _planned(args.config, shared, axes)
    failed = []
    for number, (name, settings) in enumerate(runs.items(), 1):
        log.info(f"\nRun {number} of {len(runs)}: {name}", extra=AS_IT_IS)
        flags = [f"--config={args.config}", f"--workdir={folder / name}"]
        flags += [f"--plugin={file}" for file in args.plugin]
        flags += [f"--config.{x}={y}" for x, y in settings.items()]
        if status := _train(flags):
            failed.append(name)
            log.warning(f"{name} failed with status {status}. The sweep goes on. To try it alone:")
            log.info(f"  jaxlm train {shlex.join(flags)}", extra=AS_IT_IS)

    failures = f"{len(failed)} of {len(runs)} runs failed: {'; '.join(failed)}."
    if finished := [folder / name for name in runs if name not in failed]:
        warnings = [f"{failures} They are left out."] if failed else []
        _compare(finished, folder / "report.html", warnings)
    if failed:
        raise TrainingError(f"{failures} The same command tries them again.")


def parse_axes(flags: Sequence[str]) -> dict[str, list[str]]:
    """Each key's values, from flags of the form KEY=A,B."""
    axes: dict[str, list[str]] = {}
    for flag in flags:
        key, equals, listed = flag.partition("=")
        key = key.strip().removeprefix("config.")
        require(key and equals, f"--vary={flag} should be a key and its values, as in seed=0,1,2.")
        require(key not in axes, f"--vary names {key} twice. Give all its values in one flag.")
        axes[key] = values = _split(listed)
        require(all(values), f"--vary={flag} has an empty value.")
        require(len(set(values)) == len(values), f"--vary={flag} has a value twice.")
    return axes


def combinations(axes: Mapping[str, Sequence[str]]) -> dict[str, Settings]:
    """By folder name. Seeds change slowest, so that a sweep cut short has tried every setting."""
    keys = sorted(axes, key=lambda key: key != "seed")
    runs = (dict(zip(keys, values)) for values in itertools.product(*(axes[key] for key in keys)))
    return {_name(settings): settings for settings in runs}


def as_list(value: str) -> str:
    """A list as `train` takes it. In a sweep, its items have + between them or brackets around."""
    if not value.startswith(("[", "(")):
        return value.replace("+", ",")
    return value if re.search("[\"'{]", value) else value[1:-1].replace(" ", "")


def _split(listed: str) -> list[str]:
    """At the commas that are not within brackets."""
    values, depth = [""], 0
    for character in listed:
        if character in "[({":
            depth += 1
        elif character in "])}":
            depth -= 1
        if character == "," and depth == 0:
            values.append("")
        else:
            values[-1] += character
    require(depth == 0, f"The brackets in --vary's {listed} do not match.")
    return [value.strip() for value in values]


def _name(settings: Settings) -> str:
    short = [key.rpartition(".")[2] for key in settings]
    labels = short if len(set(short)) == len(short) else list(settings)
    name = ",".join(sorted(f"{label}={value}" for label, value in zip(labels, settings.values())))
    plain = re.sub(r"[^A-Za-z0-9_.,+=-]+", "_", name)[:LONGEST_NAME]
    return plain if plain == name else f"{plain}-{digest(name)[:6]}"


def _planned(spec: str, shared: Settings, axes: Mapping[str, Sequence[str]]) -> dict[str, Settings]:
    """Each run's overrides. A mistake that would fail them all is raised here."""
    config, runs, errors = load_config(spec), {}, []
    for name, varied in combinations(axes).items():
        runs[name] = settings = shared | varied
        try:
            own_family = config.get("model", {}).get("family", "transformer")
            family = settings.get("model.family") or own_family
            for key, option in keys(family).items():
                if key in varied and typing.get_origin(option.kind) is tuple:
                    settings[key] = as_list(varied[key])
            data = freeze(config, settings).data
        except UserError as error:
            errors.append(error)
            continue
        if "seed" in axes and data.split_seed is None:
            settings["data.split_seed"] = "0"
    if len(errors) == len(runs):
        raise errors[0]
    is_users_choice = "data.split_seed" in {*shared, *axes}
    if not is_users_choice and any("data.split_seed" in x for x in runs.values()):
        log.info("The runs get data.split_seed=0, so that every seed is validated on the same rows.")
    return runs


def _train(flags: Sequence[str]) -> int:
    """In a process of its own, so that a crash spares the sweep. A signal stops both."""
    received: list[int] = []
    with start_child([sys.executable, "-m", "jaxlm.train", *flags]) as process:

        def pass_on(number: int, frame: object) -> None:
            received.append(number)
            # Not SIGINT: a terminal has sent the run one too, and a second would end it unsaved.
            process.terminate()

        with signals.handled_by(pass_on):
            status = process.wait()
    if received:
        raise Interrupted("The sweep is unfinished. The same command continues it.", received[0])
    return status


def _compare(workdirs: Sequence[Path], output: Path, warnings: Sequence[str]) -> None:
    from jaxlm.reports import compare, html

    groups = compare.grouped(html.write_report(workdirs, output, warnings))
    rows = [[cell.text for cell in row] for row in compare.table(groups)]
    fewest = len(groups[0].keys) + 3  # with the seeds, the loss and the accuracy
    while len(rows[0]) > fewest and max(map(len, table(rows).splitlines())) > WIDTH:
        rows = [row[:-1] for row in rows]  # the report has every column
    log.info("")
    print(f"{table(rows)}\n\nThe report is {output}.")


if __name__ == "__main__":
    sys.exit(main())
