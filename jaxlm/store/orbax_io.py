"""Writes and reads a flat dict of arrays. This is the only module that imports Orbax.

Orbax takes `[`, `*` and `?` in a path for a pattern, and a backslash for a slash. Under such a
path it saves without an error what it cannot restore, so it is given a link with a plain name.
Reading what the first release saved under such a path takes Orbax's file names and two of its
undocumented functions, which is why pyproject.toml bounds its version.
"""

import asyncio
import contextlib
import logging
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from jaxlm.errors import UserError, first_line, require
from jaxlm.parallel.hosts import is_primary
from jaxlm.util.console import log

# Each host writes an index of its arrays in a folder of its own, and Orbax then merges them.
_INDEX = "manifest.ocdbt"
_HOST_FOLDERS = "ocdbt.process_*"
# Orbax must have a deadline, and its own 20 minutes would fail a large save to a slow disk.
_SAVE_SECONDS = 7 * 24 * 3600


def checkpointer(*, is_alone: bool) -> ocp.AsyncCheckpointer:
    """With `is_alone`, this host saves without the others."""
    host = jax.process_index()
    writers = ocp.options.MultiprocessingOptions(host, {host}) if is_alone else ocp.options.MultiprocessingOptions()
    return ocp.AsyncCheckpointer(
        ocp.StandardCheckpointHandler(multiprocessing_options=writers),
        async_options=ocp.AsyncOptions(timeout_secs=_SAVE_SECONDS),
        multiprocessing_options=writers,
    )


def start_saving(orbax: ocp.AsyncCheckpointer, state: Path, arrays: dict[str, Any]) -> Callable[[], None]:
    """Copies the arrays. Returns a function that waits until they are written and can be opened."""
    names = set(arrays)
    with contextlib.ExitStack() as stack:
        logging.getLogger("absl").addFilter(_is_shown)
        stack.callback(logging.getLogger("absl").removeFilter, _is_shown)
        checkpoints = stack.enter_context(_plain(state.parent.parent))
        path = checkpoints / state.parent.name / state.name
        orbax.save(path, args=ocp.args.StandardSave(arrays))
        writing = stack.pop_all()

    def wait() -> None:
        with writing:
            orbax.wait_until_finished()
            if is_primary() and (missing := names - shapes(path).keys()):
                raise ValueError(f"what was written cannot be opened: it lacks {min(missing)}")

    return wait


def shapes(path: Path) -> dict[str, jax.ShapeDtypeStruct]:
    """Opens every array, without reading its values."""
    stored = ocp.PyTreeCheckpointHandler().metadata(epath.Path(path))
    opened = [name for name in stored if stored[name].shape is not None]
    return {name: jax.ShapeDtypeStruct(stored[name].shape, stored[name].dtype) for name in opened}


def read(path: Path, wanted: dict[str, Any], *, on_host: bool = False) -> dict[str, Any]:
    """Only the `wanted` arrays, each with the sharding that it has there, or else as NumPy."""
    if on_host:
        placing = dict.fromkeys(wanted, ocp.RestoreArgs(restore_type=np.ndarray))
    else:
        placing = ocp.checkpoint_utils.construct_restore_args(wanted)
    args = ocp.args.PyTreeRestore(wanted, placing, partial_restore=True)
    return ocp.PyTreeCheckpointHandler().restore(epath.Path(path), args=args)


@contextlib.contextmanager
def readable(state: Path) -> Iterator[Path]:
    """A checkpoint's `state` folder as Orbax can read it. The folder itself is never changed."""
    if (state / _INDEX).exists():
        with _plain(state) as path:
            yield path
        return
    # It was saved under an awkward path: the hosts' arrays are whole, but not merged.
    folders = _host_folders(state)
    if folders and (home := folders[0].parent) != state:
        log.warning(f"This checkpoint's arrays are outside the workdir, with no checksums, in {home}.")
    with _scratch() as view:
        for name, path in {x.name: x for x in [*state.iterdir(), *folders]}.items():
            (view / name).symlink_to(path)
        merge = ocp.type_handlers.merge_ocdbt_per_process_files(
            epath.Path(view), ocp.type_handlers.get_ts_context(), use_zarr3=False
        )
        try:
            with ThreadPoolExecutor(1) as thread:  # a notebook's thread already has an event loop
                thread.submit(asyncio.run, merge).result()
            yield view
        except Exception as error:  # Orbax raises a bare one for a file that is cut short
            raise UserError(
                f"Cannot read the arrays of {state.parent}: {first_line(error)}. "
                "Move that checkpoint away to use the one before."
            ) from error


def missing_arrays(state: Path) -> str | None:
    """Says so if a checkpoint was sealed without its arrays, and they cannot be found."""
    if (state / _INDEX).exists() or _host_folders(state):
        return None
    return (
        f"{state} has no arrays. If the workdir had a backslash in its path, they went to the "
        "same path with a slash in its place. Put both folders back where they were."
    )


def _host_folders(state: Path) -> list[Path]:
    written = state.parent.with_suffix(".partial") / "state.orbax-checkpoint-tmp"
    astray = Path(os.path.normpath(str(written).replace("\\", "/")))
    return list(state.glob(_HOST_FOLDERS)) or list(astray.glob(_HOST_FOLDERS))


@contextlib.contextmanager
def _plain(folder: Path) -> Iterator[Path]:
    """The folder itself, or a link to it that lasts as long as the context."""
    if _is_plain(folder):
        yield folder
        return
    with _scratch() as scratch:
        (scratch / "link").symlink_to(folder)
        yield scratch / "link"


def _is_plain(path: Path) -> bool:
    # TensorStore keeps the suffix `.__lock` for itself, and drops a `..` without regard to links.
    return all(re.fullmatch(r"[\w .,+=@~-]+", part) and not part.endswith(("..", ".__lock")) for part in path.parts[1:])


@contextlib.contextmanager
def _scratch() -> Iterator[Path]:
    home = Path(tempfile.gettempdir())
    require(
        _is_plain(home),
        f"Checkpoints need a temporary folder with a plainer name than {home}. Set TMPDIR.",
    )
    with tempfile.TemporaryDirectory(prefix="jaxlm-") as folder:
        yield Path(folder)


def _is_shown(record: logging.LogRecord) -> bool:
    """Orbax logs a failed save with pages of traceback, and then raises the same error."""
    return record.levelno < logging.ERROR or "orbax" not in record.pathname
