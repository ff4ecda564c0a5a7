"""Gives Orbax paths that it can use, whatever the workdir is called.

Orbax takes `[`, `*` and `?` in a path for a pattern, and a backslash for a slash. Under such a path it saves without
an error what it cannot restore. So it is given a link with a plain name.
"""

import asyncio
import contextlib
import os
import re
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import orbax.checkpoint as ocp
from etils import epath

from jaxlm.errors import UserError, first_line, require
from jaxlm.util.console import log

_INDEX = "manifest.ocdbt"  # of the arrays. Each host writes its own in a folder, and Orbax then merges them.
_HOST_FOLDERS = "ocdbt.process_*"


@contextlib.contextmanager
def plain(folder: Path) -> Iterator[Path]:
    """The folder itself, or a link to it that lasts as long as the context."""
    if _is_plain(folder):
        yield folder
        return
    with _scratch() as scratch:
        (scratch / "link").symlink_to(folder)
        yield scratch / "link"


@contextlib.contextmanager
def readable(state: Path) -> Iterator[Path]:
    """A checkpoint's `state` folder as Orbax can restore it. The folder itself is never changed."""
    if (state / _INDEX).exists():
        with plain(state) as path:
            yield path
        return
    # An earlier release saved it under such a path: the hosts' arrays are whole, but not merged.
    hosts = _host_folders(state)
    if hosts and hosts[0].parent != state:
        log.warning(f"This checkpoint's arrays are outside the workdir, with no checksums, in {hosts[0].parent}.")
    with _scratch() as view:
        for name, path in {x.name: x for x in [*state.iterdir(), *hosts]}.items():
            (view / name).symlink_to(path)
        context = ocp.type_handlers.get_ts_context()
        merge = ocp.type_handlers.merge_ocdbt_per_process_files(epath.Path(view), context, use_zarr3=False)
        try:
            with ThreadPoolExecutor(1) as thread:  # a notebook's own thread already has an event loop
                thread.submit(asyncio.run, merge).result()
            yield view
        except Exception as error:  # Orbax raises a bare one for a file that is cut short
            cure = "Move that checkpoint away to use the one before."
            raise UserError(f"Cannot read the arrays of {state.parent}: {first_line(error)}. {cure}") from error


def missing_arrays(state: Path) -> str | None:
    """Says so if a checkpoint was sealed without its arrays, and they are not where they went instead."""
    if (state / _INDEX).exists() or _host_folders(state):
        return None
    return (
        f"{state} has no arrays. If the workdir had a backslash in its path, they went to the same path with a slash "
        "in its place. Put both folders back where they were."
    )


def _host_folders(state: Path) -> list[Path]:
    written = state.parent.with_suffix(".partial") / "state.orbax-checkpoint-tmp"
    astray = Path(os.path.normpath(str(written).replace("\\", "/")))
    return list(state.glob(_HOST_FOLDERS)) or list(astray.glob(_HOST_FOLDERS))


def _is_plain(path: Path) -> bool:
    # TensorStore keeps the suffix `.__lock` for itself, and drops a `..` without regard to links.
    return all(re.fullmatch(r"[\w .,+=@~-]+", x) and not x.endswith(("..", ".__lock")) for x in path.parts[1:])


@contextlib.contextmanager
def _scratch() -> Iterator[Path]:
    home = Path(tempfile.gettempdir())
    require(_is_plain(home), f"Checkpoints need a temporary folder with a plainer name than {home}. Set TMPDIR.")
    with tempfile.TemporaryDirectory(prefix="jaxlm-") as folder:
        yield Path(folder)
