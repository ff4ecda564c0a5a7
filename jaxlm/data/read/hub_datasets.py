"""Data sets on the Hugging Face Hub. The datasets library downloads, caches and retries."""

import itertools
from typing import Any

from jaxlm.errors import UserError, first_line, require, suggest
from jaxlm.util import hub
from jaxlm.util.files import digest


def open_builder(
    name: str,
    subset: str,
    revision: str | None,
    subset_key: str,
    subset_is_optional: bool = False,
) -> Any:
    """What `load_dataset` starts with. It has fetched no rows, and its `hash` is the commit.

    `subset_key` is where the user sets the subset. An optional one is ignored if it is not there.
    """
    import datasets

    is_offline = datasets.config.HF_HUB_OFFLINE
    not_cached = f"{name} is neither a local path nor in the cache, and HF_HUB_OFFLINE is set."
    try:
        builder = datasets.load_dataset_builder(name, subset or None, revision=revision)
    except datasets.exceptions.DatasetNotFoundError as error:
        problem = f"{name} is not a local path, and is not found on the Hub: {first_line(error)}"
        raise UserError(f"{problem} If it is private, run `hf auth login`.") from error
    except ConnectionError:
        require(not is_offline, not_cached)
        raise
    except ValueError:
        choices = datasets.get_dataset_config_names(name, revision=revision)
        if subset in choices or (not subset and len(choices) == 1):
            raise
        listed = ", ".join(choices)
        require(subset, f"{name} has several subsets. Set {subset_key} to one of: {listed}.")
        problem = f"{name} has no subset {subset!r}, which {subset_key} names."
        if is_offline:
            require(subset_is_optional, f"{problem} Offline, only cached subsets are found.")
        require(subset_is_optional, f"{problem} {suggest(subset, choices)}")
        return open_builder(name, choices[0] if len(choices) == 1 else "", revision, subset_key)
    # When the Hub fails, datasets takes whichever commit is in its cache.
    if revision not in (None, builder.hash):
        require(not is_offline, f"Commit {revision[:7]} of {not_cached}")
        raise ConnectionError(f"the Hub is out of reach, and commit {revision[:7]} is not cached")
    return builder


def split_sizes(builder: Any) -> dict[str, int | None]:
    """Each split's rows, where the Hub states them."""
    stated = {str(name): x.num_examples for name, x in (builder.info.splits or {}).items()}
    names = builder.config.data_files or stated  # the cache knows no files
    return {str(name): stated.get(str(name)) or None for name in names}


def load_split(builder: Any, split: str, max_rows: int) -> Any:
    """A `datasets.Dataset` of the split, or of its first rows."""
    import datasets

    # datasets downloads all splits or none. A small one must not bring the training data along.
    training = [name for name in split_sizes(builder) if "train" in name]
    with hub.explained(f"{builder.repo_id} ({split})"):
        if not max_rows and (split in training or not training):
            builder.download_and_prepare()
            return builder.as_dataset(split)
        stream = builder.as_streaming_dataset(split)
        if stream.features:
            stream = stream.decode(False)  # other columns may hold images or sound
        # Rows are read several times, so they go into the cache.
        key = digest(builder.repo_id, builder.config.name, builder.hash, split, max_rows)
        return datasets.Dataset.from_generator(
            lambda: itertools.islice(stream, max_rows or None),  # `take` fetches one file more
            stream.features,
            fingerprint=key,
        )
