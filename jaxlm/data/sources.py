"""Finds what a SOURCE names: files, a saved or Hub data set, or a built-in corpus."""

import dataclasses
import glob
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from jaxlm.console import log
from jaxlm.data import corpora, readers
from jaxlm.data.corpora import CORPORA
from jaxlm.data.readers import Row
from jaxlm.errors import UserError, first_line, require, suggest
from jaxlm.files import digest, read_json

VALIDATION_SPLITS = ("validation", "valid", "val", "dev", "test")  # in order of preference
TOKENIZER_NOTE = "jaxlm.json"  # beside a prepared data set: which vocabulary made its ids
GIVEN_TEXT = "the given text"  # the name of a Python string, in messages and in config.json
_HUB_ID = re.compile(r"[\w-][\w.-]*(/[\w.-]+)?")
_SPLIT_NAME = re.compile(rf"(?:^|/)(train|{'|'.join(VALIDATION_SPLITS)})[-_./]")


@dataclasses.dataclass(frozen=True)
class Source:
    """One split of a source. Making one reads none of its rows."""

    name: str
    signature: Any  # JSON that changes when the content does: the key of the token cache
    rows: Callable[[Collection[str]], Iterator[Row]]  # takes the wanted columns, which help to find a header
    blocks: Callable[[], Iterable[str]] | None = None  # if it is a single text
    vocabulary: str | None = None  # the fingerprint of the tokenizer that made its ids, if known


def from_string(text: str) -> Source:
    return Source(GIVEN_TEXT, digest(text), lambda _: readers.split_documents([text], GIVEN_TEXT), lambda: [text])


def open_splits(spec: str, subset: str = "", without: Collection[Path] = ()) -> dict[str, Source]:
    """A source's splits by name. Training leaves out the files in `without`, unless it has no others."""
    if spec.startswith("builtin:"):
        name = spec.removeprefix("builtin:")
        require(name in CORPORA, f"There is no corpus {spec}. {suggest(spec, (f'builtin:{x}' for x in CORPORA))}")
        return {
            "train": Source(spec, corpora.signature(name), lambda _: readers.numbered_rows(corpora.rows(name), spec))
        }
    path = Path(spec).expanduser()
    if (path / "dataset_dict.json").is_file() or (path / "dataset_info.json").is_file():
        return _saved_dataset(path)
    if files := file_splits(spec):
        held = set(map(Path.resolve, without))
        if kept := [path for path in files["train"] if path.resolve() not in held]:
            files["train"] = kept
        else:
            log.warning(f"{spec} is also the validation data, so that loss says nothing about unseen text.")
        return {x: _from_files(f"{spec} ({x})" if len(files) > 1 else spec, paths) for x, paths in files.items()}
    try:
        splits = import_datasets().load_dataset(spec, subset or None)
    except Exception as error:  # datasets and its HTTP client share no narrower base class
        raise UserError(f"Cannot load {spec}, as a local path or from the Hub: {first_line(error)}") from error
    return {name: _from_dataset(dataset, f"{spec} ({name})") for name, dataset in splits.items()}


def training_split(splits: dict[str, Source], spec: str) -> Source:
    require("train" in splits or len(splits) == 1, f"{spec} has no train split, only {', '.join(splits)}.")
    return splits.get("train") or next(iter(splits.values()))


def validation_split(splits: dict[str, Source], spec: str) -> Source | None:
    """The split to validate on, if the source has one beside its training split."""
    name = next((name for name in VALIDATION_SPLITS if name in splits and len(splits) > 1), None)
    if name == "test":
        log.warning(f"{spec} has no validation split, so its test split is used. Do not report it as unseen data.")
    return None if name is None else splits[name]


def scoring_split(spec: str, subset: str = "", split: str = "") -> Source:
    """The named split. By default the one for validation, or the only one."""
    splits = open_splits(spec, subset)
    if split:
        require(split in splits, f"{spec} has no split {split!r}. {suggest(split, splits)}")
        return splits[split]
    return next((splits[name] for name in VALIDATION_SPLITS if name in splits), None) or training_split(splits, spec)


def local_files(spec: str) -> list[Path]:
    """The user's files that a source names, if it names any."""
    return [] if spec.startswith("builtin:") else find_files(spec)


def scoring_files(spec: str) -> list[Path]:
    """Those of `local_files` that `scoring_split` reads."""
    splits = file_splits(spec) if local_files(spec) else {}
    return next((splits[name] for name in (*VALIDATION_SPLITS, "train") if name in splits), [])


def file_splits(spec: str) -> dict[str, list[Path]]:
    """Files are all for training, unless each one in a folder is named after its split, or lies in a folder that is."""
    paths, root = find_files(spec), Path(spec).expanduser()
    splits: dict[str, list[Path]] = {}
    for path in (x for x in paths if root.is_dir() and x.stem.lower() != "readme"):
        found = _SPLIT_NAME.search(path.relative_to(root).as_posix().lower())
        splits.setdefault(found[1] if found else "", []).append(path)
    return splits if not paths or ("train" in splits and "" not in splits) else {"train": paths}


def find_files(spec: str) -> list[Path]:
    """The files that a path, folder or glob names. Empty if it can only be a Hub id."""
    path = Path(spec).expanduser()
    if path.is_file():
        return [path]
    if path.is_dir():
        visible = (x for x in path.rglob("*") if not any(part.startswith(".") for part in x.relative_to(path).parts))
        paths = sorted(x for x in visible if x.is_file() and readers.format_of(x) in readers.READERS)
        require(paths, f"The folder {spec} holds no data files ({', '.join(readers.READERS)}).")
        if not all(map(readers.is_text, paths)):  # beside tables, a README describes the data and is not part of it
            paths = [x for x in paths if x.stem.lower() != "readme"]
        return paths
    require(not path.exists(), f"{spec} is not a regular file. Data is read more than once, so save it to a file.")
    if re.search(r"[*?\[]", spec):
        paths = sorted(Path(x) for x in glob.glob(str(path), recursive=True) if Path(x).is_file())
        require(paths, f"No file matches {spec}.")
        return paths
    is_hub_id = _HUB_ID.fullmatch(spec) and readers.format_of(path) not in readers.READERS
    require(is_hub_id, f"There is no file or folder {spec}.")
    return []


def import_datasets() -> Any:
    import datasets

    if not sys.stderr.isatty():
        datasets.disable_progress_bars()
    return datasets


def _file_signature(paths: Iterable[Path]) -> str:
    stats = ((path.resolve(), path.stat()) for path in paths)
    return digest([(str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats])


def _from_files(spec: str, paths: list[Path]) -> Source:
    def rows(wanted: Collection[str]) -> Iterator[Row]:
        return (row for path in paths for row in readers.read_rows(path, wanted))

    single_text = len(paths) == 1 and readers.is_text(paths[0])
    return Source(spec, _file_signature(paths), rows, (lambda: readers.text_blocks(paths[0])) if single_text else None)


def _saved_dataset(path: Path) -> dict[str, Source]:
    try:
        loaded = import_datasets().load_from_disk(str(path))
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"Cannot load the data set in {path}: {first_line(error)}") from error
    vocabulary = read_json(path / TOKENIZER_NOTE).get("vocabulary") if (path / TOKENIZER_NOTE).exists() else None
    if not isinstance(loaded, dict):
        return {"train": _from_dataset(loaded, str(path), vocabulary)}
    return {name: _from_dataset(dataset, f"{path} ({name})", vocabulary) for name, dataset in loaded.items()}


def _from_dataset(dataset: Any, name: str, vocabulary: str | None = None) -> Source:
    def rows(wanted: Collection[str]) -> Iterator[Row]:
        # Other columns may hold images or sound, which would be decoded. With no wanted one, all show in the error.
        columns = [x for x in dataset.column_names if readers.column_key(x) in wanted] or dataset.column_names
        batches = dataset.select_columns(columns).with_format("arrow").iter(256)
        return readers.numbered_rows((row for batch in batches for row in batch.to_pylist()), name)

    signature = [name, _file_signature(Path(entry["filename"]) for entry in dataset.cache_files)]
    return Source(name, signature, rows, vocabulary=vocabulary)
