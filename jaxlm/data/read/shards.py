"""Token shards: files of ids, which are memory-mapped where they lie.

They are raw `.bin` files (nanoGPT's), `.bin` files with llm.c's header, and `.npy` files.
"""

import dataclasses
import functools
import mmap
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from jaxlm.data.options import DataConfig
from jaxlm.errors import UserError, first_line, require

SHARD_FORMATS = (".bin", ".npy")
# llm.c's header is 256 int32s: a magic number, a version, the number of tokens, and zeros.
_HEADER_BYTES = 1024
_DTYPES_BY_HEADER = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_MOST_OPEN = 128  # each memory map holds a file handle, and macOS allows only 256
_TEXT_KEYS = ("encoding", "text_column", "input_column", "target_column", "truncate", "min_tokens")


def is_shard(path: Path) -> bool:
    return path.suffix.lower() in SHARD_FORMATS


def keys_for_text(config: DataConfig) -> list[str]:
    """Those that the config sets, and that cannot apply to shards."""
    return [key for key in _TEXT_KEYS if getattr(config, key) != getattr(DataConfig, key)]


@dataclasses.dataclass(frozen=True, eq=False)
class Shard:
    path: Path
    dtype: np.dtype
    offset: int  # in bytes: the size of its header
    count: int  # of tokens

    def ids(self) -> np.ndarray:
        """[count]. No page is read until it is used."""
        return _mapped(self)[1]

    def prefetch(self, start: int, stop: int) -> None:
        """Has the system begin to read these ids. Unasked, it would read far around them."""
        first, last = (self.offset + x * self.dtype.itemsize for x in (start, stop))
        first -= first % mmap.PAGESIZE
        if hasattr(mmap, "MADV_WILLNEED"):  # Windows lacks it
            _mapped(self)[0].madvise(mmap.MADV_WILLNEED, first, last - first)


@dataclasses.dataclass(frozen=True)
class Shards:
    """The files of one split. Making this reads none of them."""

    paths: Sequence[Path]
    raw_dtype: str  # data.token_dtype
    # From the number of tokens in all the files, the range of them that is used.
    chosen: Callable[[int], range] = range
    max_documents: int = 0

    def open(self, vocab_size: int) -> list[Shard]:
        """Reads only the headers."""
        raw_dtype = self.raw_dtype
        if raw_dtype == "auto":
            raw_dtype = "uint16" if vocab_size <= 2**16 else "uint32"
        return [_open(path, np.dtype(raw_dtype)) for path in self.paths]


def _open(path: Path, raw_dtype: np.dtype) -> Shard:
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            is_npy = path.suffix.lower() == ".npy"
            shard = _npy(path, file) if is_npy else _bin(path, file, size, raw_dtype)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}") from error
    expected = shard.offset + shard.count * shard.dtype.itemsize
    fault = "is truncated" if size < expected else "is too long"
    promise = f"its header's {shard.count:,} tokens take {expected:,}"
    require(size == expected, f"{path} {fault}: it has {size:,} bytes, and {promise}.")
    require(shard.count, f"{path} is empty.")
    return shard


def _npy(path: Path, file: BinaryIO) -> Shard:
    """Only the header is parsed, so no pickle is ever loaded."""
    if np.lib.format.read_magic(file) == (1, 0):
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
    else:
        shape, _, dtype = np.lib.format.read_array_header_2_0(file)
    require(dtype.kind in "iu", f"{path} has the dtype {dtype}, and token ids are integers.")
    cure = "Save the ids end to end, with EOS after each document and no padding."
    require(len(shape) == 1, f"{path} has the shape {shape}, not one dimension. {cure}")
    return Shard(path, dtype, file.tell(), shape[0])


def _bin(path: Path, file: BinaryIO, size: int, raw_dtype: np.dtype) -> Shard:
    start = file.read(_HEADER_BYTES)
    magic, version, count = np.frombuffer(start[:12].ljust(12, b"\0"), "<i4").tolist()
    if any(magic == known for known, _ in _DTYPES_BY_HEADER):
        problem = f"{path} has llm.c's header, but of an unknown version, {version}."
        require((magic, version) in _DTYPES_BY_HEADER, problem)
        return Shard(path, np.dtype(_DTYPES_BY_HEADER[magic, version]), _HEADER_BYTES, count)

    require(not start.startswith(b"\x93NUMPY"), f"{path} is a NumPy file. Rename it to .npy.")
    cure = "Set data.token_dtype to the type that it was written in."
    problem = f"{path} is truncated, or is not {raw_dtype}: it has {size:,} bytes."
    require(size % raw_dtype.itemsize == 0, f"{problem} {cure}")
    # Read as a narrower type, ids would all be valid. But their upper halves show as zeros.
    first = np.frombuffer(start, raw_dtype)
    is_wider = len(first) >= 32 and first.any() and not first[1::2].any()
    require(not is_wider, f"{path} is not {raw_dtype}: every second id would be 0. {cure}")
    return Shard(path, raw_dtype, 0, size // raw_dtype.itemsize)


@functools.lru_cache(_MOST_OPEN)
def _mapped(shard: Shard) -> tuple[mmap.mmap, np.ndarray]:
    try:
        with shard.path.open("rb") as file:
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return content, np.frombuffer(content, shard.dtype, shard.count, shard.offset)
    except (OSError, ValueError) as error:  # it has gone or shrunk since the run began
        raise UserError(f"Cannot read {shard.path}: {first_line(error)}") from error
