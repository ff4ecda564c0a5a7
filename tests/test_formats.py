"""What releases stored: runs paused part-way. Never rewrite a fixture: add a new version."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxlm
from jaxlm.errors import UserError
from jaxlm.models import FAMILIES
from tests.helpers import curve, snapshot
from tests.release.record import OWN_FAMILIES, last_logits, own_optimizer

FIXTURES = Path(__file__).parent / "fixtures"
# minGRU has Muon, carried state and a streamed mixture. Pegasus has Adafactor and transformers'
# layout. `bos` was trained without its tokenizer's BOS. From version 2, `lora` leaves out its base.
VERSIONS = {
    "version-1": "mingru pegasus transformer minlstm recursive bart t5 lora near bos",
    "version-2": "lora hybrid mixture own-optimizer",
}
RUNS = [f"{version}/{run}" for version, runs in VERSIONS.items() for run in runs.split()]


@pytest.fixture
def copy_of(tmp_path, monkeypatch):
    """Goes to a copy of a fixture's folder. Returns the run's path, and what its release gave."""
    monkeypatch.setitem(FAMILIES, "near", OWN_FAMILIES["near"])

    def copy(name):
        version, run = name.split("/")
        monkeypatch.chdir(shutil.copytree(FIXTURES / version, tmp_path / version))
        expected = {}
        for file in ("expected.json", "runs.json"):
            expected |= json.loads(Path(file).read_text()) if Path(file).exists() else {}
        return Path(run), expected.get(run, expected)

    return copy


def continued(run, **options):
    saved = json.loads((run / "config.json").read_text())
    config = {x: saved[x] for x in ("seed", "model", "tokenizer", "data", "optim", "train")}
    for key in ("vocab_size", "start_id", "pad_id"):
        config["model"].pop(key, None)
    config["data"].pop("rules", None)
    if run.name == "own-optimizer":
        options["optimizer"] = own_optimizer()
    return jaxlm.fit(config, run, **options)


def checkpoints(run):
    return sorted((run / "checkpoints").glob("[0-9]*"), key=lambda path: int(path.name))


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_opens_and_continues_on_its_curve(name, copy_of, capsys):
    run, expected = copy_of(name)
    (checkpoint,) = checkpoints(run)
    for model in (run, checkpoint, *run.glob("adapter")):
        np.testing.assert_allclose(last_logits(jaxlm.load(model)), expected["logits"], atol=1e-5)

    finished = continued(run)
    assert f"Resuming from step {checkpoint.name}" in capsys.readouterr().err
    assert list(curve(run).values()) == pytest.approx(expected["losses"], abs=1e-4)
    if "last" in expected:
        np.testing.assert_allclose(last_logits(finished), expected["last"], atol=1e-4)
    assert json.loads((run / "config.json").read_text())["format_version"] == 3


def test_a_run_whose_file_now_gives_other_tokens_goes_on_with_new_data(copy_of):
    """The first release took the header that is repeated in this file for a row."""
    run, expected = copy_of("version-1/csv")
    for model in (run, run / "checkpoints/2"):
        np.testing.assert_allclose(last_logits(jaxlm.load(model)), expected["logits"], atol=1e-5)
    with pytest.raises(UserError, match=r"either .* has changed, or .* other tokens.*--new_data"):
        continued(run)
    continued(run, new_data=True)
    losses = list(curve(run).values())
    assert losses[:2] == expected["losses"][:2] and len(losses) == 4
    assert losses[2:] != pytest.approx(expected["losses"][2:], abs=1e-4)


def test_an_old_checkpoint_is_resumed_after_the_workdir_has_been_upgraded(copy_of, capsys):
    run, expected = copy_of("version-1/mingru")
    old = shutil.copytree(run / "checkpoints/2", "old")
    continued(run, stop_after=3)
    shutil.copytree(old, run / "checkpoints/2", dirs_exist_ok=True)
    (run / "checkpoints/3/seal.json").write_text("{}")
    capsys.readouterr()
    continued(run)
    assert "Resuming from step 2" in capsys.readouterr().err
    assert list(curve(run).values()) == pytest.approx(expected["losses"], abs=1e-4)


def test_a_model_trained_without_bos_generates_as_it_did(copy_of):
    run, expected = copy_of("version-1/bos")
    jaxlm.load(run).save("saved")
    for model in (run, run / "checkpoints/2", "saved"):
        texts = jaxlm.load(model).generate(expected["prompts"], max_new_tokens=5)
        assert [text.lstrip() for text in texts] == expected["generated"]


@pytest.mark.parametrize("file", ["config.json", "model/config.json"])
def test_a_later_version_is_refused(file, copy_of):
    run, _ = copy_of("version-1/mingru")
    path = run / file
    path.write_text(path.read_text().replace('"format_version": 1', '"format_version": 99'))
    with pytest.raises(UserError, match=r"format version 99.*Upgrade jaxlm"):
        jaxlm.load(run) if "model" in file else continued(run)


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [('"total_steps": 4', '"total_steps": "x"', "total_steps"), ('"usage"', '"use"', "usage")],
)
def test_a_damaged_record_is_named_and_nothing_changes(old, new, named, copy_of):
    run, _ = copy_of("version-1/mingru")
    (run / "config.json").write_text((run / "config.json").read_text().replace(old, new))
    before = snapshot(run)
    with pytest.raises(UserError, match=f"config.json of mingru is damaged.*{named}"):
        continued(run)
    assert snapshot(run) == before


def test_a_model_with_a_format_version_of_its_own_is_not_taken_for_a_workdir(copy_of):
    run, expected = copy_of("version-1/mingru")
    jaxlm.load(run).save("exported")
    path = Path("exported/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": "2.1"}))
    np.testing.assert_allclose(last_logits(jaxlm.load("exported")), expected["logits"], atol=1e-5)
