"""Finds what a SOURCE names: files, a saved or Hub data set, a built-in corpus or a task."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxlm.data.read import builtin, folders, hub_datasets, readers, tasks
from jaxlm.data.read.readers import Row
from jaxlm.data.read.shards import Shards, is_shard
from jaxlm.errors import UserError, first_line, require, suggest
from jaxlm.util import buckets, hub, notices
from jaxlm.util.files import digest, read_json

TOKENIZER_NOTE = "jaxlm.json"  # beside a prepared data set: which vocabulary made its ids
GIVEN_TEXT = "the given text"  # the name of a Python string, in messages and in config.json
SCORED_SPLITS = (*folders.SPLIT_WORDS["validation"], "test", "train")  # in order of preference


@dataclasses.dataclass(frozen=True)
class Source:
    """One split of a source. Making one reads none of its rows."""

    name: str
    signature: Any  # JSON that changes when the content does: the key of the token cache
    rows: Callable[[Collection[str]], Iterator[Row]]  # the wanted columns help to find a header
    blocks: Callable[[], Iterable[str]] | None = None  # if it is a single text
    vocabulary: str | None = None  # the fingerprint of the tokenizer that made its ids, if known
    size: int | None = None  # in rows, if known without reading them
    first: Callable[[int], "Source"] | None = None  # of a Hub split: fetches only so many rows
    generated: tasks.Generated | None = None
    files: Sequence[Path] = ()
    shards: Shards | None = None  # if so, it has no rows

    def content_hash(self) -> str:
        """Unlike the signature, it stays the same when files are copied or moved."""
        return folders.sampled_hash(self.files) if self.files else digest(self.signature)


def from_string(text: str) -> Source:
    def rows(wanted: Collection[str]) -> Iterator[Row]:
        return readers.split_documents([text], GIVEN_TEXT)

    return Source(GIVEN_TEXT, digest(text), rows, lambda: [text])


def open_splits(
    spec: str,
    subset: str = "",
    without: Collection[Path] = (),
    *,
    encoding: str = "",
    token_dtype: str = "auto",
    subset_key: str = "data.subset",
    subset_is_optional: bool = False,
    seed: int = 0,
    split_seed: int | None = None,
) -> dict[str, Source]:
    """A source's splits by name. Training leaves out the files in `without`, if it has others.

    The seeds are for a task's training and validation rows.
    """
    if tasks.is_task(spec):
        seeds = {"train": seed, "validation": split_seed or 0}
        splits = {split: _from_task(spec, split, seeds[split]) for split in seeds}
    elif spec.startswith(builtin.PREFIX):
        splits = {"train": _from_builtin(spec)}
    elif _is_saved(root := folders.locate(spec)):
        splits = _saved_splits(root)
    elif files := folders.file_splits(spec, root):
        splits = {}
        for split, paths in files.items():
            name = f"{spec} ({split})" if len(files) > 1 else spec
            kept = _leave_out(without, paths, spec) if split == "train" else paths
            splits[split] = _from_files(name, kept, encoding, token_dtype)
    else:
        with hub.explained(spec):
            builder = hub_datasets.open_builder(spec, subset, None, subset_key, subset_is_optional)
        sizes = hub_datasets.split_sizes(builder)
        return {split: _from_hub(builder, split, size) for split, size in sizes.items()}
    if subset and not subset_is_optional:
        reason = f"only a Hub data set has subsets, and {spec} is local"
        notices.warn(f"{subset_key}={subset} is not used: {reason}.")
    return splits


def choose_split(splits: Collection[str], spec: str, name: str, key: str, usual: Sequence[str] = ("train",)) -> str:
    """The named split, where "dev" may stand for "validation". `key` is where the user names it.

    By default it is the first of `usual` that exists, or the only one.
    """
    if name:
        found = name if name in splits else folders.canonical_split(name)
        require(found in splits, f"{spec} has no split {name!r}. {suggest(name, splits)}")
        return found
    present = [x for x in usual if x in splits]
    cure = f"Set {key} to one of: {', '.join(splits)}."
    require(present or len(splits) == 1, f"{spec} has no {usual[0]} split. {cure}")
    return (present or list(splits))[0]


def choose_for_scoring(splits: dict[str, Source], spec: str, split: str, key: str) -> Source:
    return splits[choose_split(splits, spec, split, key, SCORED_SPLITS)]


def scoring_split(spec: str, subset: str = "", split: str = "", **options: Any) -> Source:
    """Opens a source with `open_splits`' options, and chooses the split to score."""
    return choose_for_scoring(open_splits(spec, subset, **options), spec, split, "--split")


def local_files(spec: str) -> list[Path]:
    """The user's files that a source names, if it names any."""
    if spec.startswith((builtin.PREFIX, tasks.PREFIX)) or buckets.is_url(spec):
        return []
    return folders.find_files(spec, folders.locate(spec))


def _from_task(spec: str, split: str, seed: int) -> Source:
    task, name = tasks.parse(spec), f"{spec} ({split})"
    count = task.rows if split == "train" else task.validation_rows
    generated = tasks.Generated(task, split, seed, count)

    def rows(wanted: Collection[str]) -> Iterator[Row]:
        arrays = map(generated.row, range(count))
        cells = ({"input_ids": ids.tolist(), "labels": labels.tolist()} for ids, labels in arrays)
        return readers.numbered_rows(cells, name)

    return Source(name, generated.identity, rows, size=count, generated=generated)


def _from_builtin(spec: str) -> Source:
    name = spec.removeprefix(builtin.PREFIX)
    nearest = suggest(spec, (builtin.PREFIX + x for x in builtin.CORPORA))
    require(name in builtin.CORPORA, f"There is no corpus {spec}. {nearest}")
    signature = builtin.signature(name)
    return Source(spec, signature, lambda _: readers.numbered_rows(builtin.rows(name), spec))


def _leave_out(held: Collection[Path], paths: list[Path], spec: str) -> list[Path]:
    identities = set(map(folders.identity, held))
    kept = [path for path in paths if folders.identity(path) not in identities]
    if not kept:
        outcome = "so that loss says nothing about unseen text"
        notices.warn(f"{spec} is also the validation data, {outcome}.")
    return kept or paths


def _file_signature(paths: Iterable[Path]) -> str:
    stats = ((str(path.resolve()), path.stat()) for path in paths)
    return digest([(path, x.st_size, x.st_mtime_ns, x.st_ctime_ns) for path, x in stats])


def _from_files(name: str, paths: list[Path], encoding: str, token_dtype: str) -> Source:
    def rows(wanted: Collection[str]) -> Iterator[Row]:
        return (row for path in paths for row in readers.read_rows(path, wanted, encoding))

    kinds = {is_shard(path): path for path in paths}
    if len(kinds) > 1:
        problem = f"{name} matches a token shard, {kinds[True]}, and another kind of file, {kinds[False]}."
        raise UserError(f"{problem} Narrow the glob, or use data.mixture.")
    shards = Shards(paths, token_dtype) if True in kinds else None
    is_one_text = len(paths) == 1 and readers.kind_of(paths[0]) == "text"
    blocks = functools.partial(readers.text_blocks, paths[0], encoding) if is_one_text else None
    return Source(name, [name, _file_signature(paths), encoding], rows, blocks, files=paths, shards=shards)


def _is_saved(folder: Path) -> bool:
    return (folder / "dataset_dict.json").is_file() or (folder / "dataset_info.json").is_file()


def _saved_splits(folder: Path) -> dict[str, Source]:
    import datasets

    try:
        loaded = datasets.load_from_disk(str(folder))
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"Cannot load the data set in {folder}: {first_line(error)}") from error
    note = folder / TOKENIZER_NOTE
    vocabulary = read_json(note).get("vocabulary") if note.exists() else None
    if not isinstance(loaded, dict):
        return {"train": _from_saved(loaded, str(folder), vocabulary)}
    return {name: _from_saved(x, f"{folder} ({name})", vocabulary) for name, x in loaded.items()}


def _from_saved(dataset: Any, name: str, vocabulary: str | None) -> Source:
    files = [Path(entry["filename"]) for entry in dataset.cache_files]
    signature = [name, _file_signature(files)]
    source = Source(name, signature, lambda _: _dataset_rows(dataset, name), files=files)
    return dataclasses.replace(source, vocabulary=vocabulary, size=len(dataset))


def _from_hub(builder: Any, split: str, size: int | None, max_rows: int = 0) -> Source:
    name = f"{builder.repo_id} ({split})"
    load = functools.cache(lambda: hub_datasets.load_split(builder, split, max_rows))
    return Source(
        name,
        [name, builder.config.name, builder.hash, max_rows],
        lambda _: _dataset_rows(load(), name),
        size=size,
        first=functools.partial(_from_hub, builder, split, size),
    )


def _dataset_rows(dataset: Any, name: str) -> Iterator[Row]:
    # Columns of images or sound are not read, but keep their names for messages.
    names = dataset.column_names
    columns = [x.name for x in dataset.data.schema if "binary" not in str(x.type)] or names[:1]
    unread = dict.fromkeys(names, ...)
    batches = dataset.select_columns(columns).with_format("arrow").iter(256)
    cells = (unread | row for batch in batches for row in batch.to_pylist())
    return readers.numbered_rows(cells, name)
