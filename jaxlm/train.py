"""Trains a model. The same command with the same workdir continues the run."""

import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from jaxlm import cli
from jaxlm.config import ConfigFile, config_path, freeze, keys, load_config, split_spec
from jaxlm.errors import Diverged, Interrupted, TrainingError, UserError, require
from jaxlm.util import process
from jaxlm.util.console import AS_IT_IS, log, printable, sample_text, set_apart

if TYPE_CHECKING:
    from jaxlm.training.run import Outcome

CONFIG_HELP = "A config file or a shipped config's name, with :quick or :full after it if you like."


def _parser() -> cli.Parser:
    parser = cli.Parser("train", __doc__, add_help=False)
    parser.add_argument("-h", "--help", action="store_true", help="Show this. With --config, also its model's keys.")
    parser.add_argument("--config", help=CONFIG_HELP)
    parser.add_argument("--workdir", type=cli.path_or_url, help="A folder or a bucket's URL. By default under runs/.")
    parser.add_switch("--dry_run", "Compile the step, say whether it fits, and show a batch. Touch nothing.")
    parser.add_argument("--target", metavar="GPU:N", help="With --dry_run, compile for such a machine, as in h100:8.")
    parser.add_switch("--json", "With --dry_run, print one JSON object.")
    parser.add_argument("--stop_after", type=int, metavar="STEP", help="Save and pause there. The schedule stays.")
    parser.add_switch("--new_data", "Resume although the data has changed. The best loss starts afresh.")
    hosts = parser.add_argument_group("several hosts")
    hosts.add_argument("--coordinator", metavar="HOST:PORT", help="Process 0's address, or auto (TPU pods, Slurm).")
    hosts.add_argument("--num_processes", type=int, metavar="N")
    hosts.add_argument("--process_id", type=int, metavar="I")
    return parser


def train(argv: Sequence[str]) -> None:
    parser = _parser()
    args, overrides = parser.parse(argv, "config", with_plugins=False)
    if args.help:
        cli.run_plugins(args)
        family = freeze(load_config(args.config), overrides).model.family if args.config else None
        print(parser.format_help() + _key_help(family))
        return
    require(args.config, "Give a config, as in --config=configs/mingru.py. See `jaxlm train --help`.")
    require(args.dry_run or not (args.target or args.json), "--target and --json go with --dry_run.")
    require(not (args.target and args.coordinator), "--target stands in for all the hosts. Leave out --coordinator.")
    name = config_path(args.config).stem
    process.reuse_freed_memory()
    with process.importing():
        from jaxlm.parallel import hosts
        from jaxlm.training.compilation import gpus

        target = None if args.target is None else gpus.Target.parse(args.target)
        if target is not None:
            gpus.stay_on_the_cpu()
        # Only the first host would write its cache, and after a restart the others would wait
        # for it in vain.
        if args.coordinator is None and target is None:
            process.cache_compilations()
        hosts.join(args.coordinator, args.num_processes, args.process_id)
        from jaxlm.api import new_workdir
        from jaxlm.reports.html import write_run_report
        from jaxlm.store.copies import local_workdir
        from jaxlm.store.record import Recipe
        from jaxlm.store.workdir import Workdir
        from jaxlm.training import run
        from jaxlm.training.compilation import dry_run

    cli.run_plugins(args)  # only now, since one may start JAX
    folder = None if args.workdir is None else Workdir(local_workdir(args.workdir))
    record = None if folder is None else folder.record()
    file = ConfigFile(args.config)
    kept = record.recipe.variant if record and record.recipe else None
    variant = choose_variant(args.config, kept, None if target is None else "gpu", file)
    try:
        config = freeze(file.config(variant), overrides)
    except UserError:
        if folder is not None:
            folder.require_plugins()
        raise
    if args.dry_run:
        forecast = dry_run.Forecast(config, folder, target, new_data=args.new_data)
        if args.json:
            cli.print_json(forecast.to_json())
        else:
            print(forecast.describe())
        return

    label = name if variant in ("quick", "full", "") else f"{name}-{variant}"
    path = args.workdir or new_workdir(label)
    again = _resume_command(argv, None if args.workdir else path)
    if not args.workdir:
        log.info(f"To resume it: {again}", extra=AS_IT_IS)
    try:
        outcome = run.run(
            config,
            path,
            write_report=write_run_report,
            stop_after=args.stop_after,
            recipe=Recipe(name, variant),
            new_data=args.new_data,
        )
    except (Interrupted, TrainingError) as error:
        if not isinstance(error, Diverged):
            log.info(f"The run is unfinished. To resume it: {again}", extra=AS_IT_IS)
        raise
    if hosts.is_primary():
        print(printable(_farewell(outcome, path, again, args.plugin)))


def choose_variant(
    spec: str, kept: str | None = None, platform: str | None = None, file: ConfigFile | None = None
) -> str:
    """The variant asked for, or the workdir's, or the file's own, or the one for the device."""
    import jax

    name, asked = split_spec(spec)
    if asked:
        log.info(f"Config: {spec}")
        return asked
    own = (file or ConfigFile(spec)).own_variant
    platform = (platform or jax.default_backend()).upper()
    if kept:
        variant, reason = kept, "as the workdir has"
    elif own is not None:
        variant, reason = own, "the file's default"
    else:
        variant, reason = "quick" if platform == "CPU" else "full", f"the default on a {platform}"
    message = f"Config: {name}:{variant}, {reason}." if variant else f"Config: {name}"
    if own is None:
        other = "quick" if variant == "full" else "full"
        message += f" For the {other} recipe, pass --config={name}:{other}"
    log.info(message)
    return variant


def _resume_command(argv: Sequence[str], generated_workdir: Path | str | None) -> str:
    flags, words = [], iter(argv)
    for word in words:
        if word == "--stop_after":
            next(words)  # its value
        elif not word.startswith("--stop_after="):
            flags.append(word)
    if generated_workdir:
        flags.append(f"--workdir={generated_workdir}")
    return shlex.join([*_program("train"), *flags])


def _program(command: str) -> list[str]:
    """A command as the user can type it, whether or not their environment is activated."""
    found, python = shutil.which("jaxlm"), Path(sys.executable)
    if found and Path(found).parent == python.parent:
        return ["jaxlm", command]
    if python.is_relative_to(Path.cwd()):
        python = python.relative_to(Path.cwd())
    return [str(python), "-m", f"jaxlm.{command}"]


def _farewell(outcome: "Outcome", path: Path | str, again: str, plugins: Sequence[Path]) -> str:
    from jaxlm.store.copies import local_workdir
    from jaxlm.store.metrics import read_metrics

    plan, history = outcome
    patience = plan.config.train.patience
    if history.step >= plan.steps:
        lines = [f"Finished {history.step:,} steps. The model is in {path}/model."]
    elif history.is_out_of_patience(patience):
        reason = f"no new best within train.patience={patience}"
        lines = [f"Finished early, at step {history.step:,}: {reason}."]
        lines.append(f"The model is in {path}/model.")
    else:
        return f"Paused at step {history.step} of {plan.steps}. To go on:\n  {again}"
    folder = local_workdir(path)
    if (folder / "adapter").exists():
        lines.append(f"Its adapter alone, for PEFT, is in {path}/adapter.")
    if history.best_step is not None:
        best = f"{history.best_loss:.4f}, at step {history.best_step}"
        lines.append(f"The best validation loss was {best}.")
    last = next((row for row in reversed(read_metrics(folder)) if "sample" in row), None)
    if last:
        lines += ["", "Sample (the prompt is in brackets):", set_apart(sample_text(last))]
    command, *flags = _next_step(outcome, last["sample_prompt"] if last else "Your text")
    plugin_flags = [f"--plugin={file}" for file in plugins]
    words = [*_program(command), f"--model={path}", *plugin_flags, *flags]
    return "\n".join([*lines, "", "Next, try:", f"  {shlex.join(words)}"])


def _next_step(outcome: "Outcome", prompt: str) -> list[str]:
    """A command that suits the model, and its flags."""
    data = outcome.plan.data
    if data.has_chats:
        return ["chat"]
    if data.is_generated:
        return ["evaluate", f"--data={data.splits.parts[0].config.train}", "--by_position"]
    if any(corpus.has_pairs for corpus in data.train.values()):
        return ["generate", f"--prompt={prompt}"]
    longest_line = max(prompt.splitlines() or [prompt], key=len)
    return ["generate", f"--prompt={longest_line.strip()[:40]}", "--do_sample"]


def _key_help(family: str | None) -> str:
    title = "config keys, each set by --config.KEY=VALUE (a config file changes these [defaults]):"
    lines = [f"  {key:<28}{x.help} [{x.default!r}]" for key, x in keys(family).items()]
    return "\n".join(["", title, *lines])


main = cli.command(train)

if __name__ == "__main__":
    process.use_huge_pages()
    process.end_with_parent()
    sys.exit(main())
