"""Finds what a SOURCE names: files, a saved or Hub data set, a built-in corpus or a generated task."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from jaxlm.data.options import AS_USUAL, RULES, Reading
from jaxlm.data.read import corpora, probes, readers
from jaxlm.data.read.corpora import CORPORA
from jaxlm.data.read.folders import VALIDATION_SPLITS as VALIDATION_SPLITS
from jaxlm.data.read.folders import canonical_split
from jaxlm.data.read.folders import file_splits as file_splits
from jaxlm.data.read.folders import find_files as find_files
from jaxlm.data.read.readers import Row
from jaxlm.errors import UserError, first_line, require, suggest
from jaxlm.util import notices
from jaxlm.util.files import digest, read_json
from jaxlm.util.hub import HubData
from jaxlm.util.hub import import_datasets as import_datasets

TOKENIZER_NOTE = "jaxlm.json"  # beside a prepared data set: which vocabulary made its ids
GIVEN_TEXT = "the given text"  # the name of a Python string, in messages and in config.json
_NO_FILES = ("builtin:", probes.PREFIX)


@dataclasses.dataclass(frozen=True)
class Source:
    """One split of a source. Making one reads none of its rows."""

    name: str
    signature: Any  # JSON that changes when the content does: the key of the token cache
    rows: Callable[[Collection[str]], Iterator[Row]]  # takes the wanted columns, which help to find a header
    blocks: Callable[[], Iterable[str]] | None = None  # if it is a single text
    vocabulary: str | None = None  # the fingerprint of the tokenizer that made its ids, if known
    size: int | None = None  # in rows, if known without reading them
    first: Callable[[int], "Source"] | None = None  # of a Hub split: the same, but fetching only so many rows
    generated: probes.Generated | None = None  # of a task


def from_string(text: str) -> Source:
    return Source(GIVEN_TEXT, digest(text), lambda _: readers.split_documents([text], GIVEN_TEXT), lambda: [text])


def open_splits(
    spec: str,
    subset: str = "",
    without: Collection[Path] = (),
    *,
    reading: Reading = AS_USUAL,
    subset_key: str = "data.subset",
    subset_is_optional: bool = False,
    seed: int = 0,
    split_seed: int | None = None,
) -> dict[str, Source]:
    """A source's splits by name. Training leaves out the files in `without`, unless it has no others.

    The seeds are for a task's training and validation rows.
    """
    splits = (
        _task_splits(spec, seed, split_seed or 0) if probes.is_task(spec) else _local_splits(spec, without, reading)
    )
    if splits:
        if subset and not subset_is_optional:
            notices.warn(f"{subset_key}={subset} is not used: only a Hub data set has subsets, and {spec} is local.")
        return splits
    data = HubData(spec, subset, key=subset_key, subset_is_optional=subset_is_optional)
    return {split: _from_hub(data, subset, split) for split in data.splits}


def named_split(splits: dict[str, Source], spec: str, name: str) -> Source:
    return splits[split_named(splits, spec, name)]


def split_named(splits: Collection[str], spec: str, name: str) -> str:
    """The split that a user's name stands for, as "dev" does for "validation"."""
    found = name if name in splits else canonical_split(name)
    require(found in splits, f"{spec} has no split {name!r}. {suggest(name, splits)}")
    return found


def training_split(splits: dict[str, Source], spec: str, name: str = "") -> Source:
    if name:
        return named_split(splits, spec, name)
    require("train" in splits or len(splits) == 1, f"{spec} has no train split. Set data.split: {', '.join(splits)}.")
    return splits.get("train") or next(iter(splits.values()))


def validation_split(splits: dict[str, Source], spec: str, trained: Source | None = None) -> Source | None:
    """The split to validate on, if the source has one beside the one that is `trained` on."""
    others = [name for name, source in splits.items() if source is not trained and len(splits) > 1]
    name = next((name for name in VALIDATION_SPLITS if name in others), None)
    if name == "test":
        notices.warn(f"{spec} has no validation split, so its test split is used. Do not report it as unseen data.")
    return None if name is None else splits[name]


def scoring_split(spec: str, subset: str = "", split: str = "", *, key: str = "--split", **options: Any) -> Source:
    """The named split. By default the one for validation, or the only one. `options` are those of `open_splits`."""
    return choose_for_scoring(open_splits(spec, subset, **options), spec, split, key)


def choose_for_scoring(splits: dict[str, Source], spec: str, split: str, key: str) -> Source:
    if split:
        return named_split(splits, spec, split)
    usual = [name for name in (*VALIDATION_SPLITS, "train") if name in splits]
    require(usual or len(splits) == 1, f"{spec} has no validation split. Set {key}: {', '.join(splits)}.")
    return splits[(usual or list(splits))[0]]


def local_files(spec: str) -> list[Path]:
    """The user's files that a source names, if it names any."""
    return [] if spec.startswith(_NO_FILES) else find_files(spec)


def scoring_files(spec: str, split: str = "", rules: int = RULES) -> list[Path]:
    """Those of `local_files` that `scoring_split` reads."""
    is_files = not spec.startswith(_NO_FILES) and not _is_saved(Path(spec).expanduser())
    splits = file_splits(spec, rules) if is_files else {}
    names = (split, canonical_split(split)) if split else (*VALIDATION_SPLITS, "train")
    return next((splits[name] for name in names if name in splits), [])


def _is_saved(path: Path) -> bool:
    return (path / "dataset_dict.json").is_file() or (path / "dataset_info.json").is_file()


def _task_splits(spec: str, seed: int, split_seed: int) -> dict[str, Source]:
    task = probes.parse(spec)
    splits = (
        probes.Generated(task, "train", seed, task.rows),
        probes.Generated(task, "validation", split_seed, task.validation_rows),
    )
    return {split.split: _from_task(split, f"{spec} ({split.split})") for split in splits}


def _from_task(split: probes.Generated, name: str) -> Source:
    def rows(wanted: Collection[str]) -> Iterator[Row]:
        arrays = map(split.row, range(split.count))
        return readers.numbered_rows(({"input_ids": x.tolist(), "labels": y.tolist()} for x, y in arrays), name)

    vocabulary = split.tokenizer.vocabulary_fingerprint
    return Source(name, split.identity, rows, vocabulary=vocabulary, size=split.count, generated=split)


def _local_splits(spec: str, without: Collection[Path], reading: Reading) -> dict[str, Source]:
    if spec.startswith("builtin:"):
        name = spec.removeprefix("builtin:")
        require(name in CORPORA, f"There is no corpus {spec}. {suggest(spec, (f'builtin:{x}' for x in CORPORA))}")
        source = Source(spec, corpora.signature(name), lambda _: readers.numbered_rows(corpora.rows(name), spec))
        return {"train": source}
    if _is_saved(path := Path(spec).expanduser()):
        return _saved_dataset(path)
    files = file_splits(spec, reading.rules)
    held = set(map(Path.resolve, without))
    if kept := [path for path in files.get("train", []) if path.resolve() not in held]:
        files["train"] = kept
    elif "train" in files:
        notices.warn(f"{spec} is also the validation data, so that loss says nothing about unseen text.")
    names = {split: f"{spec} ({split})" if len(files) > 1 else spec for split in files}
    return {split: _from_files(names[split], paths, reading) for split, paths in files.items()}


def _file_signature(paths: Iterable[Path]) -> str:
    stats = ((path.resolve(), path.stat()) for path in paths)
    return digest([(str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats])


def _from_files(spec: str, paths: list[Path], reading: Reading) -> Source:
    def rows(wanted: Collection[str]) -> Iterator[Row]:
        return (row for path in paths for row in readers.read_rows(path, wanted, reading))

    is_one_text = len(paths) == 1 and readers.is_text(paths[0])
    blocks = functools.partial(readers.text_blocks, paths[0], reading) if is_one_text else None
    return Source(spec, [spec, _file_signature(paths), reading], rows, blocks)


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
    signature = [name, _file_signature(Path(entry["filename"]) for entry in dataset.cache_files)]
    rows = functools.partial(_dataset_rows, dataset, name)
    return Source(name, signature, rows, vocabulary=vocabulary, size=len(dataset))


def _from_hub(data: HubData, subset: str, split: str, most: int = 0) -> Source:
    name = f"{data.name} ({split})"
    load = functools.cache(lambda: data.load(split, most))
    return Source(
        name,
        [name, subset, data.revision, most],
        lambda wanted: _dataset_rows(load(), name, wanted),
        size=data.rows_in(split),
        first=functools.partial(_from_hub, data, subset, split),
    )


def _dataset_rows(dataset: Any, name: str, wanted: Collection[str]) -> Iterator[Row]:
    # Other columns may hold images or sound, which would be decoded. They stay as names, for messages.
    columns = [x for x in dataset.column_names if readers.column_key(x) in wanted] or dataset.column_names[:1]
    unread = dict.fromkeys(dataset.column_names, ...)
    batches = dataset.select_columns(columns).with_format("arrow").iter(256)
    return readers.numbered_rows((unread | row for batch in batches for row in batch.to_pylist()), name)
