"""Things that can be made again. Each is checked before use, and no command needs the cache."""

import contextlib
import functools
import os
import re
import tempfile
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from jaxlm.errors import UserError, first_line
from jaxlm.util import files, notices, schema
from jaxlm.util.console import log
from jaxlm.util.files import STAGING_PREFIX, cache_dir, digest, read_json, write_json
from jaxlm.util.markers import NOT_NEGATIVE

KINDS = ("kernels", "tokens", "tokenizers", "corpora", "programs")  # its folders; JAX manages the last
DEFAULT_GB = 20.0
_SEAL = ".seal.json"
# Only such names are deleted, in case JAXLM_CACHE names a folder that holds other things too.
_ENTRY = re.compile(r"[0-9a-f]{20}")
_in_use: set[Path] = set()


def cached(kind: str, key: str, build: Callable[[Path], None]) -> Path:
    """A folder that `build` has filled, now or earlier. What it noticed then is said again."""
    folder = cache_dir(kind) / key
    _in_use.add(folder)
    if _reuse(folder):
        return folder
    try:
        _make(folder, build)
    except OSError as error:
        warn_unwritable(first_line(error))
        return _without_cache(kind, key, build)
    _trim()
    return folder


def writable(kind: str) -> Path:
    """The cache's folder of that kind, or else a temporary one."""
    folder = cache_dir(kind)
    if reason := files.why_unwritable(folder):
        warn_unwritable(reason)
        return Path(_scratch().name) / kind
    return folder


@contextlib.contextmanager
def staging(parent: Path) -> Iterator[Path]:
    """A new folder for this long. If the process is killed, the next caller clears it."""
    parent.mkdir(parents=True, exist_ok=True)
    _sweep(parent)
    staged = parent / f"{STAGING_PREFIX}{uuid.uuid4().hex[:12]}"
    lock = staged.with_suffix(".lock")
    try:
        with filelock.FileLock(lock):
            staged.mkdir()
            yield staged
    finally:
        files.remove(staged)
        files.remove(lock)


def warn_unwritable(reason: str) -> None:
    notices.warn(
        f"The cache in {cache_dir('')} cannot be written ({reason}), so this work will be done "
        "again next time. Set JAXLM_CACHE to a folder with room."
    )


def size_limit() -> int:
    """In bytes."""
    gigabytes = os.environ.get("JAXLM_CACHE_GB") or DEFAULT_GB
    return int(1e9 * schema.convert(gigabytes, float, "JAXLM_CACHE_GB", NOT_NEGATIVE))


def _trim() -> None:
    """Deletes what was used longest ago, until the cache fits. This process's own entries stay."""
    limit = size_limit()
    entries = []
    for path in (path for kind in KINDS for path in cache_dir(kind).glob("*")):
        with contextlib.suppress(FileNotFoundError):  # another process is trimming too
            if _ENTRY.fullmatch(path.name):
                size = sum(file.stat().st_size for file in path.rglob("*"))
                entries.append((path.stat().st_mtime, size, path))
    total = sum(size for _, size, _ in entries)
    for _, size, path in sorted(entries):
        if total > limit and path not in _in_use and os.access(path.parent, os.W_OK):
            files.remove(path)
            total -= size


def _reuse(folder: Path) -> bool:
    if not os.path.exists(folder):
        return False
    try:
        seal = read_json(folder / _SEAL)
        is_whole = seal.pop("checksum", None) == digest(seal, _checksums(folder))
    except (UserError, OSError):
        is_whole = False
    if not is_whole:
        log.warning(f"{folder} was damaged, and is made again. JAXLM_CACHE places this cache.")
        return False
    with contextlib.suppress(OSError):  # a read-only cache serves all the same
        os.utime(folder)
    for message in seal["warnings"]:
        notices.warn(message)
    for message in seal["remarks"]:
        notices.remark(message)
    return True


def _make(folder: Path, build: Callable[[Path], None]) -> None:
    with staging(folder.parent) as staged:
        files.remove(folder)
        with notices.Notices() as heard:
            build(staged)
        seal = {"warnings": heard.warnings, "remarks": heard.remarks}
        write_json(staged / _SEAL, seal | {"checksum": digest(seal, _checksums(staged))})
        try:
            staged.rename(folder)
        except OSError:
            if not _reuse(folder):  # otherwise another process has just made it
                raise


def _without_cache(kind: str, key: str, build: Callable[[Path], None]) -> Path:
    try:
        folder = Path(_scratch().name) / kind / key
        if not _reuse(folder):
            _make(folder, build)
    except OSError as error:
        raise UserError(
            f"Neither the cache nor the temporary folder can be written ({first_line(error)}). "
            "Set JAXLM_CACHE to a folder with room."
        ) from error
    return folder


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    """Lasts as long as the process."""
    return tempfile.TemporaryDirectory(prefix="jaxlm-")


def _sweep(parent: Path) -> None:
    """Clears what killed writers left. A live one holds its lock."""
    for staged in {path.with_suffix("") for path in parent.glob(f"{STAGING_PREFIX}*")}:
        lock = staged.with_suffix(".lock")
        with contextlib.suppress(filelock.Timeout, PermissionError):  # or another user's
            with filelock.FileLock(lock, blocking=False):
                files.remove(staged)
            files.remove(lock)


def _checksums(folder: Path) -> dict[str, int]:
    paths = (path for path in folder.rglob("*") if path.is_file() and path.name != _SEAL)
    return {path.relative_to(folder).as_posix(): files.file_checksum(path) for path in paths}
