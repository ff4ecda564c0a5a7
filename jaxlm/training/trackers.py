"""Copies the metrics to TensorBoard and Weights & Biases. A tracker that fails is dropped."""

import contextlib
import dataclasses
import importlib.util
import shlex
import textwrap
from collections.abc import Iterator, Mapping
from html import escape
from pathlib import Path
from typing import Any

from jaxlm.errors import UserError, first_line
from jaxlm.training.options import TrackingConfig
from jaxlm.util.console import log, sample_text

FINISH_TIMEOUT = 60.0  # seconds that W&B may go on uploading, unless WANDB_FINISH_TIMEOUT is set
_KILLED = 255  # W&B's exit code for a run that was interrupted
Json = Mapping[str, Any]


class TensorBoard:
    library = "tensorboardX"

    def __init__(self, config: TrackingConfig, workdir: Path, saved: Json, first_step: int) -> None:
        from tensorboardX import SummaryWriter

        folder = workdir / "tensorboard" / config.project / config.run_name
        # A file is otherwise named by the second and the host, which a quick restart would share.
        suffix = f".{len(list(folder.glob('*'))):05}"
        self._writer = SummaryWriter(str(folder), purge_step=first_step, filename_suffix=suffix)

    def log(self, step: int, scalars: Mapping[str, float], sample: str) -> None:
        for name, value in scalars.items():
            self._writer.add_scalar(name, value, step)
        if sample:  # indented, or it would be shown as Markdown
            self._writer.add_text("sample", textwrap.indent(sample, "    "), step)
        self._writer.flush()

    def close(self, exit_code: int) -> None:
        self._writer.close()


class WeightsAndBiases:
    library = "wandb"

    def __init__(self, config: TrackingConfig, workdir: Path, saved: Json, first_step: int) -> None:
        import wandb

        chosen = wandb.setup().settings  # by the environment, or by `wandb offline`
        mode: Any = chosen.mode
        self._folder = shlex.quote(str(workdir / "wandb"))
        # Beside a run of the caller's own, `login` does not answer.
        if mode == "online" and wandb.run is None and not wandb.login(prompt=False, verify=False):
            log.warning(
                "Weights & Biases logs offline, as you have neither run `wandb login` nor set "
                f"WANDB_API_KEY. Upload later with `wandb sync {self._folder}`."
            )
            mode = "offline"
        self._html = wandb.Html
        self._run = wandb.init(
            dir=workdir,
            project=config.project,
            name=config.run_name,
            id=saved["run_id"],
            resume="allow",  # offline too, or `wandb sync` starts each part from step 0
            config=dict(saved),
            allow_val_change=True,
            mode=mode,
            reinit="create_new",
            settings=wandb.Settings(
                console="off",
                silent=True,
                finish_timeout=chosen.finish_timeout or FINISH_TIMEOUT,
                finish_timeout_raises=True,
            ),
        )
        # Its own step may only grow, and ours goes back to the last checkpoint after a kill.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, scalars: Mapping[str, float], sample: str) -> None:
        text = {"sample": self._html(f"<pre>{escape(sample)}</pre>", inject=False)} if sample else {}
        self._run.log({"step": step, **scalars, **text})

    def close(self, exit_code: int) -> None:
        try:
            self._run.finish(exit_code)
        except TimeoutError:
            log.warning(
                "Weights & Biases did not finish uploading in time. "
                f"Send the rest with `wandb sync --include-online {self._folder}`."
            )


TRACKERS: dict[str, Any] = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases}


def require_installed(config: TrackingConfig) -> None:
    for name in config.trackers:
        found = importlib.util.find_spec(TRACKERS[name].library)
        # A folder named wandb, where a script once logged, looks like a package with no origin.
        if not (found and found.origin):
            raise UserError(f"tracking.trackers={name} needs jaxlm's `{name}` extra. Install it.")


class Trackers(contextlib.AbstractContextManager):
    """A run's trackers, none until `open`. Leaving the `with` block tells them how it ended."""

    def __init__(self) -> None:
        self._open: dict[str, Any] = {}

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        exit_code = 0 if error is None else 1
        if isinstance(error, KeyboardInterrupt):
            exit_code = _KILLED
        for name in list(self._open):
            with self._guarded(name):
                self._open.pop(name).close(exit_code)

    def open(self, config: TrackingConfig, workdir: Path, saved: Json, first_step: int) -> None:
        """`saved` is the run's config.json. What was logged from `first_step` on is replaced."""
        config = dataclasses.replace(config, run_name=config.run_name or workdir.resolve().name)
        for name in dict.fromkeys(config.trackers):
            with self._guarded(name):
                self._open[name] = TRACKERS[name](config, workdir, saved, first_step)

    def log(self, row: Json) -> None:
        scalars: dict[str, float] = {}
        for key, value in row.items():
            if isinstance(value, list):
                scalars |= {f"{key}/{i}": x for i, x in enumerate(value, 1)}
            elif isinstance(value, int | float) and key != "step":
                scalars[key] = value
        sample = sample_text(row) if "sample" in row else ""
        for name, tracker in list(self._open.items()):
            with self._guarded(name):
                tracker.log(row["step"], scalars, sample)

    @contextlib.contextmanager
    def _guarded(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the run is worth more, and metrics.jsonl has everything
            self._open.pop(name, None)
            log.warning(f"The {name} tracker failed, and training goes on without it: {first_line(error)}")
