"""The files that a path, folder or glob names, and their splits. What is left out is named."""

import glob
import hashlib
import os
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path

from jaxlm.data.read.readers import FORMATS, kind_of
from jaxlm.data.read.shards import SHARD_FORMATS, is_shard
from jaxlm.data.read.text_files import format_of, refuse_binary_format
from jaxlm.errors import UserError, require
from jaxlm.util import buckets, cache, notices
from jaxlm.util.files import cache_dir, describes_run, read_json

# The words that name a split, as in the datasets library.
SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_SHARD = re.compile(r"data/([^/]+)-\d{5}-of-\d{5}[^/]*\.[^/]*")
_BETWEEN_WORDS = re.compile(r"[-._ 0-9/]")
_HUB_ID = re.compile(r"[\w-][\w.-]*(/[\w.-]+)?")
_OF_A_RUN = {"config.json", "metrics.jsonl", "report.html", "checkpoints", "model", "adapter"}
_OF_A_RUN |= {"tokenizer", "profile", "tensorboard", "wandb"}
# The stems of files that describe token shards, or their tokenizer.
_ABOUT_SHARDS = {"readme", "meta", "metadata", "manifest", "index", "config", "dataset_info", "vocab"}
_ABOUT_SHARDS |= {"merges", "tokenizer", "tokenizer_config", "special_tokens_map", "added_tokens"}
_DESCRIPTIONS = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json")
_origins: dict[Path, str] = {}  # where in a bucket each local copy came from


def locate(spec: str) -> Path:
    """The path or pattern on this machine. For a bucket's URL, this updates its local copy."""
    return buckets.local_copy(spec) if buckets.is_url(spec) else Path(spec).expanduser()


def identity(path: Path) -> str:
    """It is the same for two names of a file, and for two copies of a bucket's object."""
    return _origins.get(path) or str(path.resolve())


def find_files(spec: str, path: Path) -> list[Path]:
    """Those of the file, folder or glob that `spec` locates. Empty if it can only be a Hub id."""
    if path.is_file():
        return [path]
    if path.is_dir():
        return _data_files(path, spec)
    cure = "Data is read more than once, so save it to a file."
    require(not path.exists(), f"{spec} is not a regular file. {cure}")
    if re.search(r"[*?\[]", spec):
        matches = sorted(filter(Path.is_file, map(Path, glob.glob(str(path), recursive=True))))
        paths = [x for x in matches if not any(map(_is_ours, (x, *x.parents[:-1])))] or matches
        _remark("jaxlm's own files", spec, sorted(set(matches) - set(paths)), Path())
        require(paths, f"No file matches {spec}.")
        return paths
    is_hub_id = _HUB_ID.fullmatch(spec) and format_of(path) not in (*FORMATS, *SHARD_FORMATS)
    require(is_hub_id, f"There is no file or folder {spec}.")
    return []


def file_splits(spec: str, located: Path | None = None) -> dict[str, list[Path]]:
    """A folder's files by split, where their names give one. Other files are all for training."""
    root = located or locate(spec)
    paths = find_files(spec, root)
    if buckets.is_url(spec):
        _origins.update({x: posixpath.normpath(f"{spec}/{os.path.relpath(x, root)}") for x in paths})
    if len(paths) < 2:
        return {"train": paths} if paths else {}
    base = root if root.is_dir() else Path(os.path.commonpath(paths))
    names = {x: x.relative_to(base).as_posix().lower() for x in paths if x.stem.lower() != "readme"}
    splits = _named_splits(names)
    held = sorted({path for split, files in splits.items() if split != "train" for path in files})
    unnamed = sorted(names.keys() - {path for files in splits.values() for path in files})
    if not held or (len(splits) == 1 and not unnamed):
        return {"train": paths}
    # Among texts, test_run.txt is more likely a title than a split.
    is_doubtful = "train" not in splits and unnamed and set(map(kind_of, paths)) == {"text"}
    if is_doubtful or not root.is_dir():
        notices.warn(
            f"{spec} is read as one split, with files whose names suggest another: "
            f"{_listed(held, base)}. To keep them apart, give a folder that has train/ and test/."
        )
        return {"train": paths}

    for path in held:
        found = [split for split, files in splits.items() if path in files]
        both = " and ".join(found)
        require(len(found) == 1, f"{path} is named for the splits {both}. Rename it.")
    _remark("a README", spec, sorted(set(paths) - names.keys()), base)
    if unnamed and "train" not in splits:
        return {"train": unnamed} | splits
    if unnamed:
        notices.warn(
            f"Left out of {spec}, since its other files are named after splits: "
            f"{_listed(unnamed, base)}. Put train in a name to use the file."
        )
    return splits


def canonical_split(name: str) -> str:
    """validation for dev or val, and so on."""
    return next((split for split, words in SPLIT_WORDS.items() if name in words), name)


def sampled_hash(paths: Sequence[Path]) -> str:
    """Of files' sizes and content. Of a file of over 4 MB, it reads evenly spread blocks.

    Token shards share 8 MB, since a start reads nothing else of them.
    """
    blocks, block = 64, 2**16
    if all(map(is_shard, paths)):
        blocks, block = max(512 // len(paths), 2), 2**14
    content = hashlib.sha256()
    for path in paths:
        size = path.stat().st_size
        content.update(f"{size} ".encode())
        with path.open("rb") as file:
            for start in range(0, size, max(size // blocks, block)):
                file.seek(start)
                content.update(file.read(block))
    return content.hexdigest()


def _named_splits(names: dict[Path, str]) -> dict[str, list[Path]]:
    """By the first of these to name any: data/SPLIT-00000-of-00001, folders, and file names."""
    shards = {path: found[1] for path, name in names.items() if (found := _SHARD.fullmatch(name))}
    if shards:
        present = set(shards.values())
        order = [x for x in SPLIT_WORDS if x in present] + sorted(present - SPLIT_WORDS.keys())
        return {split: [path for path in shards if shards[path] == split] for split in order}
    folder_words = {x: _BETWEEN_WORDS.split(os.path.dirname(name)) for x, name in names.items()}
    # The last word of a file's name is its extension.
    file_words = {x: _BETWEEN_WORDS.split(x.name.lower())[:-1] for x in names}
    for words in (folder_words, file_words):
        splits = {
            split: [path for path in names if set(words[path]) & set(keywords)]
            for split, keywords in SPLIT_WORDS.items()
        }
        if any(splits.values()):
            return {split: paths for split, paths in splits.items() if paths}
    return {"train": list(names)}


def _data_files(root: Path, spec: str) -> list[Path]:
    files = _walk(root, spec)
    paths = [x for x in files if x.is_file() and format_of(x) in FORMATS]
    shards = [x for x in files if x.is_file() and is_shard(x)]
    others = [x for x in paths if x.stem.lower() not in _ABOUT_SHARDS]
    is_nanogpts = root / "train.bin" in shards and others == [root / "input.txt"]
    if shards and (not others or is_nanogpts):
        if unread := sorted(set(files) - set(shards)):
            notices.warn(f"Left out of {spec}, beside its token shards: {_listed(unread, root)}.")
        return shards
    if _size(shards) > _size(others):  # smaller ones are taken for a table's labels or indices
        raise UserError(
            f"{spec} has both token shards, {_listed(shards, root)}, and other data, {_listed(others, root)}. "
            f"Choose with a glob, such as '{spec}/*{shards[0].suffix}', or move the rest away."
        )
    for path in () if paths else files:
        refuse_binary_format(path)
    kinds = ", ".join(FORMATS)
    cure = f"To read others as text, give '{spec}/*'."
    require(paths, f"The folder {spec} holds no data files ({kinds}). {cure}")
    if unknown := sorted(set(files) - set(paths)):
        notices.warn(
            f"Left out of {spec}: {_listed(unknown, root)}. A folder gives its {kinds} files. "
            "A glob reads any other as text, or as a token shard."
        )
    if set(map(kind_of, paths)) == {"text"}:
        return paths
    # Beside tables, these describe the data and are not part of it.
    about = [path for path in paths if path.stem.lower() == "readme" or path.name in _DESCRIPTIONS]
    _remark("descriptions", spec, about, root)
    return sorted(set(paths) - set(about))


def _size(paths: list[Path]) -> int:
    return sum(path.stat().st_size for path in paths)


def _walk(root: Path, spec: str) -> list[Path]:
    files: list[Path] = []
    hidden: list[Path] = []
    ours: list[Path] = []
    seen = {root.resolve()}
    folders = [root]
    while folders:
        # Links last, so that a folder that is also linked to keeps its own name.
        folders.sort(key=Path.is_symlink, reverse=True)
        for path in sorted(folders.pop().iterdir()):
            if _is_ours(path):
                ours.append(path)
            elif path.name.startswith("."):
                hidden.append(path)
            elif not path.is_dir():
                files.append(path)
            elif path.resolve() not in seen:
                seen.add(path.resolve())
                folders.append(path)
    _remark("hidden", spec, hidden, root)
    _remark("jaxlm's own files", spec, ours, root)
    return sorted(files)


def _is_ours(path: Path) -> bool:
    """Whether this is an export, a part of a workdir or a part of the cache."""
    if path.name in cache.KINDS and path.resolve() == cache_dir(path.name).resolve():
        return True
    if path.name in _OF_A_RUN and describes_run(_config_keys(path.parent)):
        return True
    return path.is_dir() and "jaxlm" in _config_keys(path)


def _config_keys(folder: Path) -> set[str]:
    try:
        return set(read_json(folder / "config.json"))
    except UserError:  # there is none, or it is someone else's
        return set()


def _remark(what: str, spec: str, paths: list[Path], root: Path) -> None:
    if paths:
        notices.remark(f"Not read from {spec} ({what}): {_listed(paths, root)}")


def _listed(paths: list[Path], root: Path) -> str:
    names = [os.path.relpath(path, root) for path in paths]
    return f"{notices.some(names)} ({len(paths):,} in all)"
