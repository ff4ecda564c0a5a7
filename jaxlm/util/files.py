"""Writing files so that a kill at any moment leaves the old version or the new one."""

import contextlib
import hashlib
import json
import math
import os
import re
import shutil
import tempfile
import uuid
import zlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxlm.errors import UserError, first_line

STAGING_PREFIX = ".staging-"


def cache_dir(name: str) -> Path:
    """A folder of things that can be made again. It need not exist yet."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxlm"
    return Path(os.environ.get("JAXLM_CACHE") or default).expanduser().absolute() / name


def local_path(name: str | os.PathLike[str]) -> Path:
    """A place to write to. A shell leaves the ~ of `--flag=~/name`, and Path accepts any URL."""
    text = os.fspath(name)
    if re.match(r"[A-Za-z][\w+.-]+:/", text):
        scheme = text.partition(":")[0]  # the rest may hold a password
        raise UserError(
            f"This must be a local path, not a URL ({scheme}://). Only a model, data and the "
            "workdirs of train and report can be in a bucket, at s3:// or gs://."
        )
    return Path(os.path.expanduser(text))


def why_unwritable(folder: Path) -> str | None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return first_line(error)
    return None


def digest(*parts: Any) -> str:
    """A short name for JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:20]


def file_checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            value = zlib.crc32(block, value)
    return value


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"Cannot read {path}: {error}") from error
    if not isinstance(value, dict):
        raise UserError(f"{path} should hold a JSON object.")
    return value


def describes_run(config: Collection[str]) -> bool:
    """Whether these are the keys of a workdir's config.json. Other programs use each alone."""
    return "format_version" in config and "resolved" in config


def finite(value: Any) -> Any:
    """A JSON-like value with None for each NaN and infinity, which JSON lacks."""
    if isinstance(value, Mapping):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def write_text(path: Path, text: str) -> None:
    staged = path.with_name(f"{STAGING_PREFIX}{path.name}")
    staged.write_text(text, encoding="utf-8")
    sync(staged)
    staged.replace(path)


def sync(path: Path) -> None:
    """Waits until a file is on the disk, so that no power cut keeps its rename and loses it."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())


@contextlib.contextmanager
def staged_folder(folder: Path) -> Iterator[Path]:
    """Yields a scratch folder whose content becomes `folder`'s if all goes well.

    A new folder appears whole. In an existing one each file is replaced whole, and others stay.
    """
    folder = folder.absolute()
    home = folder if folder.is_dir() else folder.parent  # renaming needs the same file system
    staged = home / f"{STAGING_PREFIX}{uuid.uuid4().hex[:12]}"
    staged.mkdir(parents=True)
    try:
        yield staged
        written = [path for path in sorted(staged.rglob("*")) if path.is_file()]
        for path in written:
            sync(path)
        if not folder.exists():
            try:
                staged.rename(folder)
                return
            except OSError:
                if not folder.is_dir():  # otherwise another process has just made it
                    raise
        for path in written:
            target = folder / path.relative_to(staged)
            target.parent.mkdir(exist_ok=True)
            path.replace(target)
    finally:
        remove(staged)


def remove_staged(folder: Path) -> None:
    """Clears what killed writers left in a folder. No other process may be writing there."""
    for path in folder.glob(f"{STAGING_PREFIX}*"):
        remove(path)


def remove(path: Path) -> None:
    """A file or a folder, if it is there."""
    with contextlib.suppress(FileNotFoundError):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
