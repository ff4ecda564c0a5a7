import contextlib
import itertools
import json

import pytest

from jaxlm.store.migrate.streams import migrate_data_state
from tests.data.released_batches import CASES, RECORD, STEPS, data_of, hash_of, write_sources

RECORDS = json.loads(RECORD.read_text())
DATA_CONFIGS = {"1b63900": {}, "1983598": {"rules": 2}}


def hashes_from(data, state, step):
    with contextlib.closing(data.batches(state)) as batches:
        return list(map(hash_of, itertools.islice(batches, STEPS - step)))


@pytest.mark.parametrize("case", CASES)
def test_stored_runs_get_the_batches_that_the_releases_gave(case, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_sources()
    data = data_of(case, data__shuffle_shards=0)
    assert hashes_from(data, None, 0) == RECORDS[f"1983598 {case}"]["batches"]
    for release, config in DATA_CONFIGS.items():
        record = RECORDS[f"{release} {case}"]
        assert data.fingerprints == record["fingerprints"]
        for step, old in record["states"].items():
            state = migrate_data_state(old, config)
            assert migrate_data_state(state, config) == state
            assert hashes_from(data, state, int(step)) == record["batches"][int(step) :]
