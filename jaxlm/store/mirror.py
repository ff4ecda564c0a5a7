"""A workdir in a bucket. Each host trains in a local mirror, and the first uploads its changes.

The bucket has a workdir's usual layout. Uploads go in the order in which a local run writes, so a
kill leaves what it might leave on a disk. A checkpoint counts once its seal is there.

A trainer may stall and lose its lease at any moment. So each write names the version that it
replaces, as seen before the lease was last checked, and fails if a successor has written since.
Deletes take no condition, so they spare the steps that a successor might save.
"""

import contextlib
import itertools
import re
import secrets
from collections.abc import Collection, Iterator
from pathlib import Path

from jaxlm.errors import TrainingError, UserError, require
from jaxlm.parallel import hosts
from jaxlm.store.lease import Lease
from jaxlm.store.metrics import METRICS
from jaxlm.util import buckets, cache, files
from jaxlm.util.buckets import PART_BYTES, Bucket, BucketError, Listing, Meta
from jaxlm.util.console import log
from jaxlm.weights.checksums import EXPORTED

SEALS = r"checkpoints/\d+/seal\.json"
_ARRAYS = r"checkpoints/\d+(\.damaged_*)?/.+"
_EXPORTS = r"(model|adapter)/.+"
# In the order of uploading. A name belongs to the last pattern that it matches.
_STAGES = (
    r"config\.json",
    rf"{METRICS}|tokenizer/.+",
    _ARRAYS,
    SEALS,
    _EXPORTS,
    EXPORTED,
    r"report\.html|(tensorboard|profile)/.+",
)
_NEEDED_AT_START = rf"config\.json|{METRICS}|tokenizer/.+|{SEALS}|{_EXPORTS}|{EXPORTED}"
_PATIENCE = 180  # seconds of retries: a request's signature lasts little longer
_LARGEST_WRITE = 2**30  # bytes that are sent in one request, and so can be sent on a condition


class Mirror:
    def __init__(self, url: str, folder: Path, lease: Lease) -> None:
        self.folder = folder
        self.is_ahead = False  # it has a checkpoint that could not be uploaded
        self._bucket = Bucket(url, patience=_PATIENCE)
        self._lease = lease
        self._synced: dict[str, tuple[int, ...]] = {}  # each file's stamp, when the bucket got it
        self._uploaded: dict[str, str] = {}  # ETags

    def download(self) -> Listing:
        """All that a start needs, which it returns. Of a checkpoint, that is only the seal."""
        listing = self._bucket.listing()
        is_foreign = "config.json" not in listing and matching(listing, "checkpoints/.+")
        require(not is_foreign, f"{self._bucket.url} has checkpoints but no config.json. Choose another workdir.")
        self.folder.mkdir()
        return self._download(listing, _NEEDED_AT_START)

    def download_checkpoint(self, step: int) -> None:
        self._download(self._bucket.listing(), rf"checkpoints/{step}/.+")

    def upload(self) -> None:
        """Brings the bucket up to the mirror. Only the first host calls it, one call at a time."""
        buckets.again_if_changed(self._upload)
        self.is_ahead = False

    def try_upload(self) -> None:
        """Training goes on through an outage, and the next upload makes up for this one."""
        try:
            self.upload()
        except BucketError as error:
            self.is_ahead = True
            log.warning(f"An upload failed, and is tried again with the next checkpoint. {error}")

    def finish(self) -> None:
        """The last upload. If it fails, the mirror is kept."""
        try:
            self.upload()
        except BucketError as error:
            raise TrainingError(f"The last upload failed. {error} {self.keep()}") from error

    def keep(self) -> str:
        """Moves the mirror to where it will not be deleted, and says so."""
        kept = cache.writable("workdirs") / f"unsent-{secrets.token_hex(4)}"
        self.folder.rename(kept)
        self.is_ahead = False
        return (
            "The same command resumes from the bucket's last checkpoint. "
            f"What it lacks is kept in {kept}, which is a workdir too."
        )

    def _download(self, listing: Listing, pattern: str) -> Listing:
        chosen = matching(listing, pattern)

        def download(name: str) -> None:
            if not (self.folder / name).exists():
                self._bucket.download(name, chosen[name], self.folder / name)
                self._synced[name] = self._stamp(name)

        buckets.in_parallel(download, chosen)
        return chosen

    def _upload(self) -> None:
        listing = self._bucket.listing()
        paths = (path for path in self.folder.rglob("*") if path.is_file())
        names = {path.relative_to(self.folder).as_posix() for path in paths}
        names = {x for x in names if _stage(x) and files.STAGING_PREFIX not in x}
        changed = {name for name in names if self._has_changed(name, listing)}
        if EXPORTED in names and any(re.fullmatch(_EXPORTS, name) for name in changed):
            changed.add(EXPORTED)
        for (stage, _), group in itertools.groupby(sorted(changed, key=_turn), _turn):
            if _STAGES[stage] == _EXPORTS:  # as on a disk, it says that model/ is being replaced
                self._synced.pop(EXPORTED, None)
                self._bucket.replace(EXPORTED, b'{"step": null}', self._versions([EXPORTED])[EXPORTED])
            self._write(list(group))
        self._prune(listing.keys() - names, names)

    def _has_changed(self, name: str, listing: Listing) -> bool:
        """Here, or in the bucket since this trainer wrote it."""
        if name in self._uploaded and (name not in listing or _tag(listing[name]) != self._uploaded[name]):
            return True
        return self._synced.get(name) != self._stamp(name)

    def _versions(self, names: Collection[str]) -> dict[str, Meta | None]:
        """As they were while this trainer held the lease."""
        versions = dict(zip(names, buckets.in_parallel(self._bucket.head, names)))
        self._lease.check()
        return versions

    def _write(self, names: Collection[str]) -> None:
        versions = self._versions(names)

        def write(name: str) -> None:
            path, stamp = self.folder / name, self._stamp(name)
            # Orbax gives its large files random names, so no other trainer writes to those.
            most = PART_BYTES if re.fullmatch(_ARRAYS, name) else _LARGEST_WRITE
            if path.stat().st_size > most:
                meta = self._bucket.write_parts(name, self._parts(path))
            else:
                meta = self._bucket.replace(name, path.read_bytes(), versions[name])
            self._synced[name], self._uploaded[name] = stamp, _tag(meta)

        buckets.in_parallel(write, names)

    def _parts(self, path: Path) -> Iterator[bytes]:
        with path.open("rb") as file:
            while part := file.read(PART_BYTES):
                yield part
        self._lease.check()  # the last chance to keep the object from appearing

    def _prune(self, only_there: Collection[str], names: Collection[str]) -> None:
        """Deletes old checkpoints, what killed uploads left, and another config's tokenizer."""
        seals = {_step(name): name for name in names if re.fullmatch(SEALS, name)}

        def is_spent(name: str) -> bool:
            if (step := _step(name)) is None:
                return name.startswith("tokenizer/")
            if step in seals:  # a checkpoint that this trainer did not save may not be all here
                return seals[step] in self._uploaded
            return any(step < kept for kept in seals if kept is not None)

        spent = set(filter(is_spent, only_there))
        unsealing = {name for name in spent if re.fullmatch(SEALS, name)}
        for group in (unsealing, spent - unsealing):  # a half-deleted one must not look whole
            if group:
                self._lease.check()
                self._bucket.delete(group)

    def _stamp(self, name: str) -> tuple[int, ...]:
        stat = (self.folder / name).stat()
        return stat.st_ino, stat.st_size, stat.st_mtime_ns


@contextlib.contextmanager
def mirrored(url: str) -> Iterator[Mirror]:
    """Takes the lease, and gives each host a new mirror for that long. All hosts call it."""
    with contextlib.ExitStack() as stack:
        with hosts.failing_together(UserError(f"Another host could not take {url}. See its error.")):
            lease = Lease(url, _PATIENCE)
            home = stack.enter_context(cache.staging(cache.writable("workdirs")))
            mirror = Mirror(url, home / url.rpartition("/")[2], lease)
            if hosts.is_primary():
                stack.enter_context(lease.held())
        with hosts.failing_together(UserError(f"Another host could not read {url}. See its error.")):
            found = {name: _tag(meta) for name, meta in mirror.download().items()}
        seen = int(files.digest(url, found)[:7], 16)
        is_alike = hosts.min_over_hosts(seen) == hosts.max_over_hosts(seen)
        require(is_alike, f"Not every host sees the same {url}.")
        try:
            yield mirror
        except (UserError, TrainingError) as error:  # the user knows the run by its URL
            error.args = (str(error).replace(str(mirror.folder), url),)
            raise
        finally:
            if mirror.is_ahead:
                log.warning(mirror.keep())


def matching(listing: Listing, pattern: str) -> Listing:
    return {name: meta for name, meta in listing.items() if re.fullmatch(pattern, name)}


def _stage(name: str) -> str | None:
    """None for a file that is not uploaded."""
    return next((x for x in reversed(_STAGES) if re.fullmatch(x, name)), None)


def _turn(name: str) -> tuple[int, int]:
    """Older checkpoints go first, since a newer one may name them as its best."""
    return _STAGES.index(_stage(name)), _step(name) or 0


def _step(name: str) -> int | None:
    found = re.match(r"checkpoints/(\d+)/", name)
    return int(found[1]) if found else None


def _tag(meta: Meta) -> str:
    return meta["e_tag"].strip('"')
