"""Records the batches and the data states of a release, into released_batches.json.

Run it with that release's checkout as the working folder and PYTHONPATH:
python PATH/TO/released_batches.py RELEASE
"""

import contextlib
import hashlib
import itertools
import json
import sys
import tempfile
from pathlib import Path

import jax
import pyarrow
import pyarrow.parquet

from tests.helpers import plan, sentences, write_jsonl

RECORD = Path(__file__).with_suffix(".json")
STEPS = 24
STREAMS = [
    {"source": "json/*", "name": "json", "weight": 3, "streaming": True},
    {"source": "parquet/*", "name": "parquet", "weight": 1.7, "streaming": True},
    {"source": "documents.jsonl"},
]
CAPPED = [STREAMS[0] | {"max_rows": 19}, {"source": "pairs.jsonl"}]
# name -> (recipe, the steps after which the state is kept, config keys)
CASES = {
    "windows": ("tiny", [5], {"data__train": "text.txt"}),
    "packed": ("tiny", [5], {"data__train": "documents.jsonl"}),
    "files": ("mingru", [7], {"data__mixture": [{"source": "text.txt"}, STREAMS[2]]}),
    "pairs": ("pegasus", [3], {"data__mixture": [{"source": "pairs.jsonl"}], "data__batching": "packed"}),
    "streams": ("tiny", [1, 6, 8, 13, 21], {"data__mixture": STREAMS, "data__batching": "padded"}),
    "in order": ("tiny", [2, 7, 9], {"data__mixture": STREAMS, "data__shuffle": False}),
    "capped": ("tiny", [4, 11], {"data__mixture": CAPPED}),
    "long": (
        "tiny",
        [1],
        {
            "data__mixture": [{"source": "long.jsonl"}, STREAMS[2]],
            "data__shuffle": False,
            "data__seq_len": 12_000,
            "data__batching": "padded",
            "data__validation_fraction": 0,
        },
    ),
}


def write_sources():
    """Into the working folder, since a stream's name is part of the fingerprint."""
    Path("text.txt").write_text("\n".join(sentences(40)))
    write_jsonl(Path("documents.jsonl"), sentences(30))
    write_jsonl(Path("pairs.jsonl"), [{"prompt": x, "completion": x.split()[1]} for x in sentences(30, most=4)])
    write_jsonl(Path("long.jsonl"), [*sentences(3), "the cat " * 5000])
    for folder in ("json", "parquet"):
        Path(folder).mkdir()
    for i, size in enumerate([9, 1, 14]):
        write_jsonl(Path(f"json/{i}.jsonl"), sentences(size, seed=i + 1))
        table = pyarrow.table({"text": sentences(size, seed=i + 4)})
        pyarrow.parquet.write_table(table, f"parquet/{i}.parquet", row_group_size=4)


def data_of(case, **more):
    recipe, _, keys = CASES[case]
    return plan(recipe, None, **{"data__seq_len": 48, "data__shuffle_window": 5} | keys | more).data


def hash_of(batch):
    content = repr([array.tolist() for array in jax.tree.leaves(batch)])
    return hashlib.sha256(content.encode()).hexdigest()[:8]


def record(case):
    data = data_of(case)
    hashes, states = [], {}
    with contextlib.closing(data.batches()) as batches:
        for step, batch in enumerate(itertools.islice(batches, STEPS), 1):
            hashes.append(hash_of(batch))
            if step in CASES[case][1]:
                states[step] = json.loads(json.dumps(batches.get_state()))
    return {"fingerprints": data.fingerprints, "batches": hashes, "states": states}


if __name__ == "__main__":
    records = json.loads(RECORD.read_text()) if RECORD.exists() else {}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_sources()
        records |= {f"{sys.argv[1]} {case}": record(case) for case in CASES}
    lines = (f"{json.dumps(key)}: {json.dumps(x, separators=',:')}" for key, x in records.items())
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
