"""The first release's flags and keys keep working, and its recipes keep their results."""

import json
import shutil
from pathlib import Path

import pytest

from jaxlm.models import FAMILIES
from tests.release import record

RECORDS = Path(__file__).parent.parent / "fixtures/version-1"
# As the changelog says. A small run still gets the released values: see training/test_long_runs.py.
NOW_BY_SIZE = {"data.validation_fraction", "train.log_every", "train.eval_every", "train.save_every"}


def recorded(name, folder=RECORDS):
    return json.loads((folder / f"{name}.json").read_text())


def test_every_released_flag_and_key_is_there_with_its_default():
    interface = recorded("interface")
    for command, flags in interface.pop("flags").items():
        assert flags and set(flags) <= set(record.flags(command))
    for title, defaults in interface.items():
        defaults |= dict.fromkeys(defaults.keys() & NOW_BY_SIZE, "None")
        assert defaults.items() <= record.defaults(title.removeprefix("keys of ")).items()


@pytest.mark.parametrize(
    "name", [*record.OWN_FAMILIES, *(pytest.param(x, marks=pytest.mark.slow) for x in record.OWN_PARTS)]
)
def test_a_family_written_for_the_release_trains_and_decodes_as_it_did(name, tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, name, (record.OWN_FAMILIES | record.OWN_PARTS)[name])
    monkeypatch.chdir(tmp_path)
    for file in RECORDS.glob("*.jsonl"):
        shutil.copy(file, tmp_path)
    got, expected = record.own_family_run(name, "run"), recorded("own_families")[name]
    assert got["losses"] == pytest.approx(expected["losses"], abs=1e-4)
    assert got["logits"] == pytest.approx(expected["logits"], abs=1e-4)
    assert got["ids"] == expected["ids"]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", record.RECIPES)
def test_a_quick_recipe_keeps_its_loss_curve(recipe, tmp_path):
    # Routing is a hard choice that rounding can tip. On one core with AVX-512, the release itself takes a second curve.
    records = recorded("curves"), recorded("curves-one-core")
    curves = [pytest.approx(curves[recipe], abs=1e-4) for curves in records if recipe in curves]
    assert record.quick_curve(recipe, tmp_path) in curves
