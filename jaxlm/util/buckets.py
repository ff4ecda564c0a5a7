"""Objects on S3 and GCS, and local copies of them. This is the only module that imports obstore.

obstore finds the credentials, in the environment or from the machine's role, and does the retrying.
"""

import contextlib
import fnmatch
import glob
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path, PurePosixPath
from typing import Any

import filelock

from jaxlm.errors import UserError, first_line, require
from jaxlm.util import cache, files
from jaxlm.util.console import log

PART_BYTES = 2**25  # of one request, where an object takes several
_THREADS = 8
_TRIES = 4  # of work that another writer has cut across
_SLOW_BYTES = 10**8  # a download that is worth a message

Meta = Mapping[str, Any]  # obstore's account of an object: `size`, `e_tag` and maybe `version`
Listing = dict[str, Meta]


class BucketError(UserError):
    """A request failed, after any retries."""


class Changed(BucketError):
    """The object is not the version that the request named."""


def is_url(text: object) -> bool:
    return isinstance(text, str) and text.startswith(("s3://", "gs://"))


def location(name: str | os.PathLike[str]) -> Path | str:
    """A local path, or a bucket's URL. That stays a string, since Path would drop a slash."""
    text = os.fspath(name)
    if not is_url(text):
        return files.local_path(text)
    _split(text)
    return text.rstrip("/")


class Bucket:
    """The objects under a URL, by their names from there. The name "" is the URL's own object."""

    def __init__(self, url: str, *, timeout: float = 900, patience: float = 10) -> None:
        """A request may take `timeout` seconds. One that fails is retried for `patience`."""
        root, self._prefix = _split(url)
        self.url = url.rstrip("/")
        try:
            import obstore
        except ImportError as error:
            cure = "Install it: in jaxlm's clone, run `pip install '.[buckets]'`."
            raise UserError(f"{url} needs jaxlm's `buckets` extra. {cure}") from error
        self._errors = obstore.exceptions
        with self._explained(""):
            self._store = obstore.store.from_url(
                root,
                # Only an endpoint that the user has named can be plain HTTP.
                client_options={"timeout": timedelta(seconds=timeout), "allow_http": True},
                retry_config={"max_retries": 1000, "retry_timeout": timedelta(seconds=patience)},
            )

    def listing(self) -> Listing:
        with self._explained(""):
            found = self._store.list(self._prefix).collect()
        by_name = {x["path"].removeprefix(self._prefix).lstrip("/"): x for x in found}
        # A console makes an empty object for each folder.
        folders = {str(folder) for name in by_name for folder in PurePosixPath(name).parents}
        return {name: x for name, x in by_name.items() if name and name not in folders}

    def head(self, name: str) -> Meta | None:
        """None if there is no such object."""
        with self._explained(name):
            try:
                return self._store.head(self._key(name)) if self._key(name) else None
            except FileNotFoundError:
                return None

    def read(self, name: str) -> tuple[bytes, Meta] | None:
        with self._explained(name):
            try:
                found = self._store.get(self._key(name))
            except FileNotFoundError:
                return None
            meta = found.meta
            return bytes(found.bytes()), meta

    def download(self, name: str, meta: Meta, target: Path) -> None:
        """That version, whole or not at all."""
        target.parent.mkdir(parents=True, exist_ok=True)
        staged = target.with_name(f"{files.STAGING_PREFIX}{target.name}")
        with staged.open("wb") as file:
            for start in range(0, meta["size"], PART_BYTES):
                part: Any = {"range": (start, start + PART_BYTES), "if_match": meta["e_tag"]}
                with self._explained(name, if_missing=Changed):
                    content = self._store.get(self._key(name), options=part).bytes()
                file.write(content)
        files.sync(staged)
        staged.replace(target)

    def replace(self, name: str, content: bytes, old: Meta | None) -> Meta:
        """A conditional write: the object must still be `old`, or with None must not exist."""
        mode: Any = "create" if old is None else {x: old[x] for x in ("e_tag", "version") if old[x]}
        with self._explained(name):
            return self._store.put(self._key(name), content, mode=mode)

    def write_parts(self, name: str, parts: Iterator[bytes]) -> Meta:
        """A multipart upload, which takes no condition. The object appears once `parts` ends."""
        import obstore

        with self._explained(name):
            writer = obstore.open_writer(self._store, self._key(name), buffer_size=PART_BYTES, max_concurrency=4)
            for part in parts:
                writer.write(part)
            writer.close()  # not by `with`, which would publish half an object after an error
            return self._store.head(self._key(name))

    def delete(self, names: Iterable[str]) -> None:
        with self._explained(""):
            self._store.delete([self._key(name) for name in names])

    def _key(self, name: str) -> str:
        return f"{self._prefix}/{name}".strip("/")

    @contextlib.contextmanager
    def _explained(self, name: str, if_missing: type[BucketError] = BucketError) -> Iterator[None]:
        errors, where = self._errors, f"{self.url}/{name}".rstrip("/")
        try:
            yield
        except (errors.PreconditionError, errors.AlreadyExistsError):
            raise Changed(f"{where} was changed by another writer. Try again.") from None
        except (errors.BaseError, FileNotFoundError) as error:
            kind = if_missing if isinstance(error, FileNotFoundError) else BucketError
            # Not chained, and without the server's XML, which may quote a session token.
            code = re.search(r"(?:<Code>|HTTP error: )([\w ]+)", str(error))
            reason = code[1] if code else first_line(error).partition("<")[0].rstrip(":. ")
            cure = "Check the URL, the credentials, the region and the network."
            raise kind(f"A request for {where} failed: {reason}. {cure}") from None


def in_parallel(work: Callable[[str], Any], names: Iterable[str]) -> list[Any]:
    with ThreadPoolExecutor(_THREADS, "bucket") as pool:
        return list(pool.map(work, names))


def again_if_changed(work: Callable[[], Any]) -> Any:
    for _ in range(_TRIES - 1):
        with contextlib.suppress(Changed):
            return work()
    return work()


def local_copy(url: str) -> Path:
    """A copy in the cache of an object, a prefix or a glob, of which it is again a pattern.

    Each call lists the objects, and downloads only those that are new or have changed.
    """
    root, key = _split(url)
    parts = key.split("/")
    if meta := Bucket(url).head(""):
        folder = f"{root}/{'/'.join(parts[:-1])}"
        return copy_of(folder, parts[-1], lambda x: {parts[-1]: x.head(parts[-1]) or meta}) / parts[-1]
    plain = list(itertools.takewhile(lambda part: not glob.has_magic(part), parts))
    pattern = "/".join(parts[len(plain) :])

    def choose(bucket: Bucket) -> Listing:
        chosen = {name: x for name, x in bucket.listing().items() if _may_match(name, pattern)}
        require(chosen, f"There is nothing at {url}.")
        return chosen

    return copy_of(f"{root}/{'/'.join(plain)}", pattern, choose) / pattern


def copy_of(url: str, label: str, choose: Callable[[Bucket], Listing]) -> Path:
    """A folder in the cache with just the chosen objects. `label` names that choice.

    The cache never trims these: a run's data may be over its limit, and is read all through the run.
    """
    bucket = Bucket(url)
    entry = cache.writable("buckets") / files.digest(bucket.url, label)
    folder = entry / "objects" / bucket.url.rpartition("/")[2]
    with filelock.FileLock(entry / ".lock"):
        again_if_changed(lambda: _update(bucket, choose(bucket), folder, entry / "versions"))
    return folder


def _update(bucket: Bucket, chosen: Listing, folder: Path, versions: Path) -> None:
    """`versions` has an empty file for each download, so a kill loses only the unfinished ones."""

    def receipt(name: str) -> Path:
        path = folder / name
        on_disk = (path.stat().st_size, path.stat().st_mtime_ns) if path.is_file() else None
        return versions / files.digest(name, chosen[name]["e_tag"], on_disk)

    def download(name: str) -> None:
        bucket.download(name, chosen[name], folder / name)
        receipt(name).touch()

    folder.mkdir(parents=True, exist_ok=True)
    versions.mkdir(exist_ok=True)
    wanted = {path for name in chosen for path in ((folder / name), *(folder / name).parents)}
    current = {receipt(name) for name in chosen}
    for path in {*folder.rglob("*"), *versions.iterdir()} - wanted - current:
        files.remove(path)
    stale = [name for name in chosen if not receipt(name).exists()]
    if (size := sum(chosen[name]["size"] for name in stale)) > _SLOW_BYTES:
        log.info(f"Downloading {size / 1e9:.1f} GB from {bucket.url}...")
    in_parallel(download, stale)


def _may_match(name: str, pattern: str) -> bool:
    """Under `**` it may take too much, which the glob of the local copy then leaves out."""
    if "**" in pattern:
        return fnmatch.fnmatchcase(name, pattern.replace("**/", "*"))
    return not pattern or (name.count("/") == pattern.count("/") and fnmatch.fnmatchcase(name, pattern))


def _split(url: str) -> tuple[str, str]:
    """The bucket's own URL, and the key in it."""
    scheme, _, rest = url.partition("://")
    bucket, _, key = rest.rstrip("/").partition("/")
    has_secret = "@" in rest and ":" in bucket
    require(not has_secret, "A bucket's URL must not hold credentials. Put them in the environment.")
    is_sound = re.fullmatch(r"[\w.-]+", bucket) and not (key and {"", ".", ".."} & {*key.split("/")})
    require(is_sound, f"{url} should have the form {scheme}://BUCKET/PATH.")
    return f"{scheme}://{bucket}", key
