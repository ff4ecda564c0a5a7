"""A checkpoint's seal.json: its files' checksums, and all that it holds that is not an array.

Orbax alone would restore flipped bits as wrong weights.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxlm.errors import UserError
from jaxlm.store import orbax_io
from jaxlm.util.files import digest, file_checksum, read_json, sync, write_json

SEAL = "seal.json"


def write(folder: Path, progress: Mapping[str, Any]) -> None:
    checksums = {}
    for path in folder.rglob("*"):
        if path.is_file():
            sync(path)
            checksums[path.relative_to(folder).as_posix()] = file_checksum(path)
    seal = {"progress": progress, "files": checksums, "digest": digest(progress, checksums)}
    write_json(folder / SEAL, seal)


def progress(folder: Path) -> dict[str, Any]:
    return read_json(folder / SEAL)["progress"]


def damage(folder: Path) -> str | None:
    """What is wrong with a checkpoint, if anything."""
    try:
        seal = read_json(folder / SEAL)
        if seal.get("digest") != digest(seal.get("progress"), seal.get("files")):
            return f"{folder / SEAL} has been altered."
        for name, checksum in seal["files"].items():
            if file_checksum(folder / name) != checksum:
                return f"{folder / name} has been cut short or altered."
        return orbax_io.missing_arrays(folder / "state")
    except (UserError, OSError) as error:
        return str(error)
