"""One trainer at a time in a bucket, which has no locks.

The lease is one object, changed only by conditional writes. Its holder keeps rewriting it, and
another may take it after seeing it unchanged for its whole term. So no two clocks need agree.
"""

import contextlib
import json
import os
import secrets
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

from jaxlm.errors import TrainingError, UserError, require
from jaxlm.util import schema
from jaxlm.util.buckets import Bucket, Changed, Meta, again_if_changed
from jaxlm.util.console import log
from jaxlm.util.markers import POSITIVE

LEASE = "lease.json"
DEFAULT_SECONDS = 30.0
_RENEWALS = 6  # in one term


class _State(NamedTuple):
    holder: str | None = None
    seconds: float = 0
    meta: Meta | None = None


class Lease:
    def __init__(self, url: str, patience: float = 0) -> None:
        """`check` retries for `patience` seconds. The rest give up soon, so as not to hold up an exit."""
        self._bucket = Bucket(url, timeout=30)
        self._patient = Bucket(url, timeout=30, patience=patience)
        self._holder = secrets.token_hex(8)
        seconds = os.environ.get("JAXLM_LEASE_SECONDS") or DEFAULT_SECONDS
        self._seconds = schema.convert(seconds, float, "JAXLM_LEASE_SECONDS", POSITIVE)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Waits for a dead trainer's lease to expire, and refuses a live one's."""
        self._take()
        is_over = threading.Event()
        renewing = threading.Thread(target=self._renew_until, args=(is_over,), daemon=True)
        renewing.start()
        try:
            yield
        finally:
            is_over.set()
            renewing.join()
            self._rewrite(None)

    def check(self) -> None:
        """Raises unless this trainer has held the lease ever since it took it."""
        if _read(self._patient).holder != self._holder:
            raise TrainingError(f"Another trainer has taken over {self._bucket.url}, so this one stops.")

    def _take(self) -> None:
        url = self._bucket.url
        in_use = f"Another trainer is using {url}. Stop it, or choose another workdir."
        first = found = _read(self._bucket)
        if first.holder:
            log.info(f"Waiting up to {first.seconds:g} s for the last trainer's lease to expire...")
        deadline = time.monotonic() + first.seconds
        while found.holder and time.monotonic() < deadline:
            time.sleep(first.seconds / _RENEWALS / 2)
            found = _read(self._bucket)
            require(found == first or not found.holder, in_use)
        try:
            self._write(self._holder, found.meta)
        except Changed:  # perhaps by this very write, which was retried as its answer was lost
            require(_read(self._bucket).holder == self._holder, in_use)
        with contextlib.suppress(Changed):
            self._write(self._holder, None)  # a server must refuse to create what exists
            raise UserError(f"The server of {url} ignores conditional writes, which a workdir needs.")

    def _renew_until(self, is_over: threading.Event) -> None:
        while not is_over.wait(self._seconds / _RENEWALS):
            self._rewrite(self._holder)

    def _rewrite(self, holder: str | None) -> None:
        """A failure is only a warning, since every upload checks the lease for itself."""

        def attempt() -> None:
            found = _read(self._bucket)
            if found.holder == self._holder:
                self._write(holder, found.meta)

        try:
            again_if_changed(attempt)
        except UserError as error:
            log.warning(f"The lease was not {'renewed' if holder else 'released'}. {error}")

    def _write(self, holder: str | None, old: Meta | None) -> None:
        # S3 tells versions apart by their content, so no two may be alike.
        lease = {"holder": holder, "seconds": self._seconds, "nonce": secrets.token_hex(8)}
        self._bucket.replace(LEASE, json.dumps(lease).encode(), old)


def _read(bucket: Bucket) -> _State:
    if (found := bucket.read(LEASE)) is None:
        return _State()
    content, meta = found
    try:
        lease = json.loads(content)
        return _State(lease["holder"], float(lease["seconds"]), meta)
    except (ValueError, KeyError, TypeError) as error:
        cure = "Delete it, if no trainer is running."
        raise UserError(f"{bucket.url}/{LEASE} is damaged. {cure}") from error
