"""The data's state in checkpoints of formats 1 and 2, which was that of grain and datasets."""

from collections.abc import Mapping
from typing import Any

Json = dict[str, Any]
_PIECE_FIELDS = ("inputs", "targets", "source", "first_position")


def migrate_data_state(state: Json | None, data_config: Mapping[str, Any]) -> Json | None:
    """Today's form of a checkpoint's data state. One that has it already is returned as it is.

    `data_config` is the `data` section of the run's config.json, as its release wrote it.
    """
    if state is None or not {"next_index", "documents"} & state.keys():
        return state
    if "next_index" in state:
        return {"step": state["next_index"]}
    # grain's counters (the mixture's, each source's and each window's) all follow from `drawn`.
    return {
        "drawn": state["drawn"],
        "streams": [_stream_position(source) for source in state["documents"]["parents"]],
        "rests": [rest and dict(zip(_PIECE_FIELDS, rest)) for rest in state["rests"]],
        # A run begun by the first release draws its documents whole, however long they are.
        "longest_piece": 2**15 if data_config.get("rules", 1) > 1 else None,
    }


def _stream_position(source: Json) -> Json | None:
    """None for a source that is not streamed."""
    if "next_index" in source:
        return None
    reader = source.get("parent_window_start_state", source)  # there is no window if not shuffled
    shard, skipped = _place_in_shards(reader["dataset"]) if reader["rows"] else (0, 0)
    return {
        "revision": reader.get("revision"),
        "file_sizes": None if reader.get("revision") else reader.get("sizes"),
        "row": reader["rows"],
        "shard": shard,
        "shard_start": reader["rows"] - skipped,
        "shards": None,
    }


def _place_in_shards(dataset: Json) -> tuple[int, int]:
    """A shard, and the rows read since its start, which may go on into the shards after it."""
    node = dataset["examples_iterable"]
    since = 0
    while "shard_idx" not in node:
        # Rows that came from Arrow tables were counted from the start of an earlier table.
        if node.get("previous_state"):
            since += node["num_chunks_since_previous_state"]
            node = node["previous_state"]
        else:
            node = node["examples_iterable"]
    return node["shard_idx"], node["shard_example_idx"] + since
