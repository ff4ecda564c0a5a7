"""Copies in the cache of workdirs and models that are in a bucket, for commands that only read."""

import os
import re
from pathlib import Path

from jaxlm.errors import require
from jaxlm.store.metrics import METRICS
from jaxlm.store.mirror import SEALS, matching
from jaxlm.store.workdir import is_workdir
from jaxlm.util import buckets
from jaxlm.weights.checksums import EXPORTED
from jaxlm.weights.tensors import ADAPTER_CONFIG, ADAPTER_FILES, WEIGHT_FILES

_RECORD = r"config\.json"
_OUTLINE = rf"{_RECORD}|tokenizer/.+|{SEALS}|{EXPORTED}"
_PART_OF_RUN = r"(.+://.+)/(model|adapter|checkpoints(?:/\d+)?)"


def local_workdir(workdir: Path | str) -> Path:
    """Itself, or of a URL a copy with no weights: enough to plan a run or to report on it."""
    if not buckets.is_url(workdir):
        return Path(workdir)
    return _copy(str(workdir), rf"{_OUTLINE}|{METRICS}|adapter/{ADAPTER_CONFIG}")


def local_model(model: str | os.PathLike[str]) -> Path:
    """Any MODEL as a path. Of a workdir in a bucket, only the part that is named is downloaded."""
    if not buckets.is_url(model):
        return Path(model).expanduser()
    url = str(buckets.location(model))
    parent, _, name = url.rpartition("/")
    if name in (*WEIGHT_FILES, *ADAPTER_FILES, ADAPTER_CONFIG, "config.json"):
        return local_model(parent) / name  # it needs the files beside it
    if buckets.Bucket(url).head(""):
        return buckets.local_copy(url)
    if is_workdir(_copy(url, _RECORD)):
        return _copy(url, rf"{_OUTLINE}|model/.+")
    found = re.fullmatch(_PART_OF_RUN, url)
    if found and is_workdir(_copy(found[1], _RECORD)):
        run, part = found.groups()
        inside = {"checkpoints": SEALS}.get(part, f"{part}/.+")
        path = _copy(run, f"{_OUTLINE}|{inside}") / part
        require(path.exists() or part.startswith("checkpoints"), f"The run in {run} has no {part}/.")
        return path
    folder = _copy(url, r"(additional_chat_templates/)?[^/]+")
    require(any(folder.iterdir()), f"There is no model or workdir at {url}.")
    return folder


def _copy(url: str, pattern: str) -> Path:
    return buckets.copy_of(url, pattern, lambda bucket: matching(bucket.listing(), pattern))
