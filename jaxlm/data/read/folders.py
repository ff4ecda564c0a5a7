"""The files that a path, folder or glob names, and their splits. What is left out is named."""

import glob
import os
import re
from pathlib import Path

from jaxlm.data.options import RULES
from jaxlm.data.read import readers
from jaxlm.errors import UserError, require
from jaxlm.util import cache, notices
from jaxlm.util.files import cache_dir, describes_run, read_json

VALIDATION_SPLITS = ("validation", "valid", "val", "dev", "test")  # in order of preference
_HUB_ID = re.compile(r"[\w-][\w.-]*(/[\w.-]+)?")
_FIRST_SPLIT_NAME = re.compile(rf"(?:^|/)(train|{'|'.join(VALIDATION_SPLITS)})[-_./]")
_OF_A_RUN = "config.json metrics.jsonl report.html checkpoints model adapter tokenizer profile tensorboard wandb"
_DESCRIPTIONS = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json")


def find_files(spec: str, rules: int = RULES) -> list[Path]:
    """The files that a path, folder or glob names. Empty if it can only be a Hub id."""
    path = Path(spec).expanduser()
    if path.is_file():
        return [path]
    if path.is_dir():
        return _data_files(path, spec, rules)
    require(not path.exists(), f"{spec} is not a regular file. Data is read more than once, so save it to a file.")
    if re.search(r"[*?\[]", spec):
        matches = sorted(Path(x) for x in glob.glob(str(path), recursive=True) if Path(x).is_file())
        paths = [match for match in matches if not any(map(_is_ours, (match, *match.parents[:-1])))] or matches
        _remark("jaxlm's own files", spec, sorted(set(matches) - set(paths)), Path())
        require(paths, f"No file matches {spec}.")
        return paths
    is_hub_id = _HUB_ID.fullmatch(spec) and readers.format_of(path) not in readers.READERS
    require(is_hub_id, f"There is no file or folder {spec}.")
    return []


def file_splits(spec: str, rules: int = RULES) -> dict[str, list[Path]]:
    """A folder's files by split, where their names give one. Any other files are all for training."""
    paths, root = find_files(spec, rules), Path(spec).expanduser()
    if len(paths) < 2:
        return {"train": paths} if paths else {}
    base = root if root.is_dir() else Path(os.path.commonpath(paths))
    names = {path: path.relative_to(base).as_posix().lower() for path in paths if path.stem.lower() != "readme"}
    if rules == 1:
        return (root.is_dir() and _first_splits(names)) or {"train": paths}

    splits = _named_splits(names)
    held = sorted({path for split, files in splits.items() if split != "train" for path in files})
    unnamed = sorted(names.keys() - {path for files in splits.values() for path in files})
    if not held or (len(splits) == 1 and not unnamed):
        return {"train": paths}
    # Among texts, test_run.txt is more likely a title than a split.
    is_doubtful = "train" not in splits and unnamed and all(map(readers.is_text, paths))
    if is_doubtful or not root.is_dir():
        notices.warn(
            f"{spec} is read as one split, with files whose names suggest another: {_listed(held, base)}. "
            "To keep them apart, give a folder that has train/ and test/."
        )
        return {"train": paths}

    for path in held:
        found = [split for split, files in splits.items() if path in files]
        require(len(found) == 1, f"{path} is named for the splits {' and '.join(found)}. Rename it.")
    _remark("a README", spec, sorted(set(paths) - names.keys()), base)
    if unnamed and "train" not in splits:
        return {"train": unnamed} | splits
    if unnamed:
        notices.warn(
            f"Left out of {spec}, since its other files are named after splits: {_listed(unnamed, base)}. "
            "Put train in a name to use the file."
        )
    return splits


def canonical_split(name: str) -> str:
    """validation for dev or val, and so on."""
    from datasets.data_files import SPLIT_KEYWORDS

    return next((str(split) for split, words in SPLIT_KEYWORDS.items() if name in words), name)


def _named_splits(names: dict[Path, str]) -> dict[str, list[Path]]:
    """The datasets library's rule, applied to our list of files."""
    from datasets.data_files import _get_data_files_patterns
    from fsspec.utils import glob_translate

    def matching(pattern: str) -> list[str]:
        return list(filter(re.compile(glob_translate(pattern)).match, names.values()))

    try:
        patterns = _get_data_files_patterns(matching)
    except FileNotFoundError:  # only READMEs
        return {}
    except ValueError as error:
        raise UserError(f"{os.path.commonpath(list(names))}: {error}") from error
    found = {str(split): {name for x in each for name in matching(x)} for split, each in patterns.items()}
    return {split: [path for path, name in names.items() if name in found[split]] for split in found}


def _first_splits(names: dict[Path, str]) -> dict[str, list[Path]]:
    """Under data.rules=1, every name must begin with a split."""
    splits: dict[str, list[Path]] = {}
    for path, name in names.items():
        found = _FIRST_SPLIT_NAME.search(name)
        splits.setdefault(found[1] if found else "", []).append(path)
    return splits if "train" in splits and "" not in splits else {}


def _data_files(root: Path, spec: str, rules: int) -> list[Path]:
    files = _walk(root, spec, follow_links=rules > 1)
    paths = [path for path in files if path.is_file() and readers.format_of(path) in readers.READERS]
    if rules == 1:
        paths = [path for path in paths if path.suffix.lower() not in (".zst", ".xz", ".bz2")]
    kinds = ", ".join(readers.READERS)
    require(paths, f"The folder {spec} holds no data files ({kinds}). To read others as text, give '{spec}/*'.")
    if unknown := sorted(set(files) - set(paths)):
        notices.warn(
            f"Left out of {spec}: {_listed(unknown, root)}. A folder gives its {kinds} files. "
            "A glob reads any other as text."
        )
    if all(map(readers.is_text, paths)):
        return paths
    # Beside tables, these describe the data and are not part of it.
    about = [path for path in paths if path.stem.lower() == "readme" or path.name in _DESCRIPTIONS]
    _remark("descriptions", spec, about, root)
    return sorted(set(paths) - set(about))


def _walk(root: Path, spec: str, follow_links: bool) -> list[Path]:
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
            elif not path.is_dir() or (path.is_symlink() and not follow_links):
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
    if path.name in _OF_A_RUN.split() and describes_run(_config_keys(path.parent)):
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
