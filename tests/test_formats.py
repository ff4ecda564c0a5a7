"""What earlier releases stored. Each fixture is a run paused at step 2 of 4. Never rewrite one: add a new version."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxlm
from jaxlm.errors import UserError
from jaxlm.models import FAMILIES
from tests.helpers import curve
from tests.release.record import OWN_FAMILIES, PAUSED, last_logits


@pytest.fixture(autouse=True)
def version_1(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "fixtures/version-1", tmp_path / "copy"))


def continued(run):
    saved = json.loads(Path(run, "config.json").read_text())
    config = {section: saved[section] for section in ("seed", "model", "tokenizer", "data", "optim", "train")}
    config["model"] = {x: value for x, value in saved["model"].items() if x not in ("vocab_size", "start_id", "pad_id")}
    return jaxlm.fit(config, run)


@pytest.mark.parametrize("run", ["mingru", "pegasus", *PAUSED])
def test_a_version_1_workdir_opens_and_continues(run, capsys, monkeypatch):
    """minGRU has Muon, carried state and a streamed mixture. Pegasus has Adafactor and transformers' layout."""
    monkeypatch.setitem(FAMILIES, "near", OWN_FAMILIES["near"])
    expected = json.loads(Path("expected.json").read_text())[run]
    np.testing.assert_allclose(last_logits(jaxlm.load(run)), expected["logits"], atol=1e-5)

    finished = continued(run)
    assert "Resuming from step 2" in capsys.readouterr().err
    assert list(curve(Path(run)).values()) == pytest.approx(expected["losses"], abs=1e-4)
    if run in PAUSED:
        np.testing.assert_allclose(last_logits(finished), expected["last"], atol=1e-4)


def test_a_version_2_workdir_finds_its_base_and_continues(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "fixtures/version-2", tmp_path / "second"))
    expected = json.loads(Path("expected.json").read_text())
    for model in ("lora", "lora/adapter"):
        np.testing.assert_allclose(jaxlm.load(model).logits([[1, 2, 3]])[0, -1], expected["logits"], atol=1e-5)
    np.testing.assert_allclose(continued("lora").logits([[1, 2, 3]])[0, -1], expected["last"], atol=1e-4)
    assert list(curve(Path("lora")).values()) == pytest.approx(expected["losses"], abs=1e-4)


def test_a_later_version_is_refused():
    path = Path("mingru/model/config.json")
    path.write_text(path.read_text().replace('"format_version": 1', '"format_version": 99'))
    with pytest.raises(UserError, match=r"format version 99.*Upgrade jaxlm"):
        jaxlm.load("mingru")


def test_a_model_whose_config_has_a_format_version_of_its_own_is_not_taken_for_a_workdir():
    expected = jaxlm.load("mingru").logits([[1, 2, 3]])
    jaxlm.load("mingru").save("exported")
    path = Path("exported/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": "2.1"}))
    np.testing.assert_array_equal(jaxlm.load("exported").logits([[1, 2, 3]]), expected)
