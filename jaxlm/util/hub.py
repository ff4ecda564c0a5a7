"""Asks the Hugging Face Hub: which of its failures to wait out, and how to get a data set's rows at one commit."""

import dataclasses
import email.utils
import itertools
import logging
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from jaxlm.errors import UserError, first_line, require, suggest
from jaxlm.util import borrowed
from jaxlm.util.console import log
from jaxlm.util.files import digest, read_json, write_json

RETRIES = 5
FIRST_PAUSE = 1.0  # seconds before the first retry; doubled each time
ANSWER_TIMEOUT = 30.0  # seconds
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)

T = TypeVar("T")


def patiently(what: str, call: Callable[[], T]) -> T:
    """Returns `call()`, retrying failures that may pass. `what` completes "Cannot load ...", as a name does."""
    _pass_on_waits()
    for attempt in itertools.count():
        try:
            return call()
        except UserError:
            raise
        except Exception as error:  # the libraries and their HTTP client share no narrower base class
            if not may_pass(error) or _is_forbidden(error):
                raise UserError(f"Cannot load {what}: {explain(error)}") from error
            if attempt == RETRIES:
                raise UserError(f"Cannot load {what}: {explain(error)} Try again later.") from error
            pause = max(asked_wait(error), FIRST_PAUSE * 2**attempt)
            log.warning(f"Loading {what}: {explain(error)} Retry {attempt + 1} of {RETRIES} in {pause:.0f} s.")
        time.sleep(pause)
    raise AssertionError


def may_pass(error: BaseException) -> bool:
    """Whether the Hub was busy or out of reach. The libraries often report that as a missing file."""
    cause = network_cause(error)
    if cause is None:
        return False
    response = getattr(cause, "response", None)
    return response is None or response.status_code in _PASSING_STATUSES


def network_cause(error: BaseException) -> BaseException | None:
    """The nearest failed request that led to an error."""
    from huggingface_hub import errors
    from huggingface_hub.utils import httpx

    kinds = (errors.HfHubHTTPError, httpx.HTTPStatusError, httpx.TransportError, ConnectionError, TimeoutError)
    cause = next((cause for cause in _causes(error) if isinstance(cause, kinds)), None)
    if isinstance(cause, ConnectionError) and isinstance(cause.__cause__, errors.HfHubHTTPError):
        return cause.__cause__  # datasets turns a run of 429s into a ConnectionError
    return cause


def asked_wait(error: BaseException) -> float:
    """The seconds that the Hub asked us to stay away, or 0."""
    from huggingface_hub.utils import parse_ratelimit_headers

    response = getattr(network_cause(error), "response", None)
    if response is None:
        return 0
    limit = parse_ratelimit_headers(response.headers)
    if limit is not None and limit.remaining == 0:  # any answer may have this header
        return limit.reset_in_seconds + 1  # it is rounded down
    retry_after = response.headers.get("Retry-After", "").strip()
    if retry_after.isdecimal():
        return int(retry_after)
    date = email.utils.parsedate_tz(retry_after)
    return 0 if date is None else max(email.utils.mktime_tz(date) - time.time(), 0)


def explain(error: BaseException) -> str:
    """A failure's cause, and its cure if there is one. The first line of an HTTP error has neither."""
    from huggingface_hub import errors

    cause = network_cause(error)
    response = getattr(cause, "response", None)
    if isinstance(cause, errors.OfflineModeIsEnabled):
        return "it is neither a local path nor in the cache, and HF_HUB_OFFLINE is set."
    if isinstance(cause, errors.GatedRepoError):
        return "it is gated. Ask for access on its page on the Hub, then run `hf auth login`."
    if isinstance(cause, errors.RepositoryNotFoundError):
        return "it is not a local path, and is not found on the Hub. If it is private, run `hf auth login`."
    if isinstance(cause, errors.RevisionNotFoundError):
        return f"the Hub does not have that revision ({cause.response.url})."
    if response is not None and (cause is error or may_pass(error)):
        return f"the Hub answered {response.status_code} {response.reason_phrase}."
    if cause is not None and response is None:
        return f"the connection failed ({first_line(cause).rstrip('.')})."
    if type(error).__name__ == "DatasetGenerationError" and error.__cause__ is not None:  # it says nothing itself
        error = error.__cause__
    if "scripts are no longer supported" in str(error):
        return f"{first_line(error)}. Choose a copy of the data set that is stored as parquet or JSON."
    return f"{first_line(error).rstrip('.')}."


def is_offline() -> bool:
    """Whether data sets must come from the cache, as HF_HUB_OFFLINE or HF_DATASETS_OFFLINE asks."""
    from huggingface_hub import constants

    return constants.HF_HUB_OFFLINE or import_datasets().config.HF_HUB_OFFLINE


def import_datasets() -> Any:
    import datasets

    borrowed.no_bars_unless_terminal("datasets")
    return datasets


def _is_forbidden(error: BaseException) -> bool:
    """Whether offline mode stopped the request. datasets reports that as a plain ConnectionError."""
    from huggingface_hub import constants, errors

    return constants.HF_HUB_OFFLINE or isinstance(network_cause(error), errors.OfflineModeIsEnabled)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """An error and those behind it, even where `from None` hides them."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _pass_on_waits() -> None:
    """huggingface_hub waits out some 429s by itself. Minutes of that must be said, whatever its verbosity."""
    name = "huggingface_hub.utils._http"
    borrowed.log_level(name, min(logging.getLogger(name).getEffectiveLevel(), logging.WARNING))
    borrowed.log_filter(name, _say_wait)


def _say_wait(record: logging.LogRecord) -> bool:
    if record.getMessage().startswith("Rate limited"):
        log.warning(f"The Hub asks us to wait. {record.getMessage()}")
        return False
    return logging.getLogger("huggingface_hub").isEnabledFor(record.levelno)


def commit_of(name: str, revision: str | None = None) -> str:
    """The commit that a data set's branch or tag now names. It asks once: see `patiently`."""
    import huggingface_hub

    if is_offline():
        raise huggingface_hub.errors.OfflineModeIsEnabled("Offline mode is on.")
    return str(huggingface_hub.HfApi().dataset_info(name, revision=revision, timeout=ANSWER_TIMEOUT).sha)


def open_builder(name: str, subset: str | None, commit: str, *, key: str, subset_is_optional: bool = False) -> Any:
    """The `datasets` builder of a subset at a commit. It knows the files, and has fetched none. It asks once."""
    _pass_on_waits()
    datasets = import_datasets()
    # After any failure `load_dataset` takes whichever commit is in its cache. Given our folder, it finds none there.
    module = datasets.load.dataset_module_factory(name, revision=commit, cache_dir=str(_own_cache()))
    parameters = module.builder_configs_parameters
    choices = [config.name for config in parameters.builder_configs]
    if subset and subset not in choices:
        require(subset_is_optional, f"{name} has no subset {subset!r}, which {key} names. {suggest(subset, choices)}")
        subset = None
    subset = subset or parameters.default_config_name
    require(subset or len(choices) == 1, f"{name} has several subsets. Set {key} to one of: {', '.join(choices)}.")
    subset = subset or choices[0]
    builder_class = datasets.load.get_dataset_builder_class(module)
    return builder_class(
        config_name=subset, hash=commit, info=module.dataset_infos.get(subset), **module.builder_kwargs
    )


def cached_builder(name: str, subset: str | None, commit: str | None) -> Any:
    """A builder of what `load_dataset` last cached, for anyone. None unless it is of this commit."""
    from datasets.packaged_modules.cache.cache import Cache

    try:
        builder = Cache(
            repo_id=name, dataset_name=name.split("/")[-1], config_name=subset or None, version="auto", hash="auto"
        )
    except (ValueError, OSError):  # it has no such subset, or several to choose from
        return None
    return builder if commit in (None, builder.hash) else None


@dataclasses.dataclass(frozen=True)
class _Listing:
    """What is known of a subset before its rows are fetched. It is kept, for when the Hub is out of reach."""

    commit: str
    subset: str
    rows: dict[str, int | None]  # by split, where stated
    shards: dict[str, int]  # by split
    whole: str  # where in its cache `load_dataset` keeps all the splits, if anyone has called it

    @classmethod
    def of(cls, builder: Any) -> "_Listing":
        stated = {str(name): split.num_examples or None for name, split in (builder.info.splits or {}).items()}
        files = builder.config.data_files or dict.fromkeys(stated, ())  # a builder of the cache knows no files
        shards = {str(split): len(paths) for split, paths in files.items()}
        whole = Path(builder.cache_dir).relative_to(_own_cache().parent).as_posix()
        return cls(builder.hash, builder.config.name, {split: stated.get(split) for split in shards}, shards, whole)


class HubData:
    """One subset of a Hub data set, at one commit. Only the files that are asked for are downloaded."""

    def __init__(
        self,
        name: str,
        subset: str | None = None,
        revision: str | None = None,
        *,
        key: str = "data.subset",
        subset_is_optional: bool = False,
    ) -> None:
        """`key` is where the user sets the subset. An optional subset is ignored if the repository lacks it."""
        self.name = name
        self._key = key
        self._subset = subset or None
        self._subset_is_optional = subset_is_optional
        self._builder: Any = None
        self._listing = patiently(name, lambda: self._list(revision or None))
        self.revision = self._listing.commit
        self.splits = list(self._listing.shards)

    def rows_in(self, split: str) -> int | None:
        """The split's size, if the Hub states it."""
        self._require_split(split)
        return self._listing.rows[split]

    def load(self, split: str, max_rows: int | None = None) -> Any:
        """A `datasets.Dataset` of the split, or of its first rows. None and 0 mean all."""
        self._require_split(split)
        dataset = patiently(f"{self.name} ({split})", lambda: self._load(split, max_rows))
        return dataset.select(range(max_rows)) if max_rows and max_rows < len(dataset) else dataset

    def _require_split(self, split: str) -> None:
        require(split in self.splits, f"{self.name} has no split {split!r}. {suggest(split, self.splits)}")

    def _list(self, revision: str | None) -> _Listing:
        try:
            commit = commit_of(self.name, revision)
            self._builder = open_builder(
                self.name, self._subset, commit, key=self._key, subset_is_optional=self._subset_is_optional
            )
        except Exception as error:
            cached = (self._noted(revision) or self._left_by_datasets(revision)) if may_pass(error) else None
            if cached is None:
                raise
            log.warning(f"The Hub is out of reach, so {self.name} is read as cached, at commit {cached.commit[:7]}.")
            return cached
        listing = _Listing.of(self._builder)
        _own_cache().mkdir(exist_ok=True)
        for subset, asked in itertools.product({self._subset, listing.subset}, {revision, commit}):
            self._note(listing, self._note_path(subset, asked))
        return listing

    def _note_path(self, subset: str | None, revision: str | None) -> Path:
        return _own_cache() / f"{digest(self.name, subset, revision)}.json"

    def _note(self, listing: _Listing, path: Path) -> None:
        import filelock

        with filelock.FileLock(path.with_suffix(".lock")):  # hosts may share the cache
            write_json(path, dataclasses.asdict(listing))

    def _noted(self, revision: str | None) -> _Listing | None:
        try:
            listing = _Listing(**read_json(self._note_path(self._subset, revision)))
        except (UserError, TypeError):  # missing or damaged; the next answer of the Hub replaces it
            return None
        return listing if self._subset in (None, listing.subset) or self._subset_is_optional else None

    def _left_by_datasets(self, revision: str | None) -> _Listing | None:
        builder = cached_builder(self.name, self._subset, revision)
        if builder is None and self._subset_is_optional:
            builder = cached_builder(self.name, "default", revision)
        return None if builder is None else _Listing.of(builder)

    def _load(self, split: str, max_rows: int | None) -> Any:
        whole = _read_prepared(_own_cache().parent / self._listing.whole, split)
        if whole is not None:
            return whole
        shards: list[Any] = []
        for index in range(self._listing.shards[split] or len(self._files(split))):
            shard = self._shard(split, index, shards[0].features if shards else None)
            if len(shard):
                shards.append(shard)
            if max_rows and sum(map(len, shards)) >= max_rows:
                break
        require(shards, f"{self.name} ({split}) is empty.")
        return import_datasets().concatenate_datasets(shards)

    def _files(self, split: str) -> Any:
        if self._builder is None:  # the listing came from the cache
            commit = commit_of(self.name, self.revision)
            self._builder = open_builder(self.name, self._listing.subset, commit, key=self._key)
        return self._builder.config.data_files[split]

    def _shard(self, split: str, index: int, features: Any) -> Any:
        """One file's rows. Later files take the first one's types, as in `load_dataset`."""
        datasets = import_datasets()
        folder = _own_cache() / digest(self.name, self._listing.subset, self.revision, split) / str(index)
        shard = _read_prepared(folder, split)
        if shard is None:
            files = self._files(split)
            one_file = type(files)([files[index]], [files.origin_metadata[index]])
            builder = type(self._builder)(
                config_name=self._listing.subset,
                data_files=datasets.data_files.DataFilesDict({split: one_file}),
                info=datasets.DatasetInfo(features=features or self._builder.info.features),
                dataset_name=self._builder.dataset_name,
            )
            if (folder / "dataset_info.json").exists():  # whole, yet unreadable
                shutil.rmtree(folder)
            try:
                builder.download_and_prepare(str(folder))
            except StopIteration:  # how datasets says that a JSON file has no row to take the types from
                return datasets.Dataset.from_dict({})
            shard = _read_prepared(folder, split)
        return shard


def _own_cache() -> Path:
    """It lies in the cache of `datasets`, so that a copy of HF_HOME is all that an offline machine needs."""
    return Path(import_datasets().config.HF_DATASETS_CACHE).expanduser() / "jaxlm"


def _read_prepared(folder: Path, split: str) -> Any:
    """A split from a folder that a `datasets` builder wrote. None if it is missing or damaged."""
    datasets = import_datasets()
    try:
        info = datasets.DatasetInfo.from_directory(str(folder))
        if not info.splits[split].num_examples:  # which its reader refuses
            return datasets.Dataset.from_dict({})
        reader = datasets.arrow_reader.ArrowReader(str(folder), info)
        dataset = datasets.Dataset(**reader.read(info.dataset_name, split, info.splits.values()))
    except (OSError, ValueError, KeyError):
        return None
    return dataset if len(dataset) == info.splits[split].num_examples else None
