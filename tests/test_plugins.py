"""A user's own code, in a file of their own."""

import json
import re
from pathlib import Path

import pytest

import jaxlm
from jaxlm import generate, plugins, train
from jaxlm.config import freeze
from jaxlm.errors import UserError
from jaxlm.models import FAMILIES
from jaxlm.models.mixers import MIXERS
from jaxlm.objectives.own import REGISTERED
from jaxlm.testing import check_family
from tests.helpers import assert_same_run, train_flags

MANUAL = (Path(__file__).parent.parent / "docs/own-code.md").read_text()
MIXER, FAMILY, _ = re.findall(r"^```python file=\w+.py\n(.*?)^```", MANUAL, re.MULTILINE | re.DOTALL)


def forget():
    for name in list(plugins._records):
        for table in (plugins._records, FAMILIES, MIXERS, REGISTERED):
            table.pop(name, None)


@pytest.fixture
def plugin(tmp_path):
    def write(code, *changes):
        for old, new in changes:
            assert old in code
            code = code.replace(old, new)
        (tmp_path / "mine.py").write_text(code)
        plugins.run_file(tmp_path / "mine.py")
        return tmp_path / "mine.py"

    yield write
    forget()


@pytest.mark.slow
def test_the_manuals_mixer_trains_resumes_and_generates_and_is_missed_when_absent(plugin, text_file, tmp_path, capsys):
    file = plugin(MIXER)
    check_family("average")
    whole, paused = (
        train_flags("hybrid", tmp_path / name, text_file, model__mixers="average:expansion=1")
        for name in ("whole", "paused")
    )
    assert train.main([*paused, "--stop_after=2"]) == 0
    forget()
    asked = [f"--model={tmp_path / 'paused/model'}", "--prompt=the", "--max_new_tokens=5"]
    capsys.readouterr()
    assert [train.main(paused), generate.main(asked)] == [2, 2]
    assert capsys.readouterr().err.count("needs the plugin that registers 'average'. Pass --plugin=mine.py") == 2

    file.write_bytes(MIXER.replace("\n", "\r\n").encode())
    assert train.main([*paused, f"--plugin={file}"]) == train.main(whole) == 0
    assert_same_run(tmp_path / "whole", tmp_path / "paused")
    out, err = capsys.readouterr()
    assert f"--plugin={file}" in out and "Warning" not in err
    assert jaxlm.load(tmp_path / "whole").model.blocks[0].mixer.value.kernel.shape == (16, 16)

    file.write_text(MIXER + "# edited\n")
    assert generate.main([*asked, f"--plugin={file}"]) == 0
    out, err = capsys.readouterr()
    assert len(out) == 6 and "The plugin mine.py has changed" in err
    for _ in range(2):  # a finished run goes on naming the code that trained it
        assert train.main(whole) == 0 and "has changed" in capsys.readouterr().err


def test_the_manuals_family_takes_its_plain_fields_from_flags(plugin, text_file, tmp_path):
    plugin(FAMILY)
    check_family("bag")
    flags = [x for x in train_flags("tiny", tmp_path / "run", text_file, model__family="bag") if "n_heads" not in x]
    assert train.main([*flags, "--config.model.decay=0"]) == 0
    assert json.loads((tmp_path / "run/config.json").read_text())["model"]["decay"] == 0.0
    lm = jaxlm.load(tmp_path / "run")
    plugin(FAMILY)  # as when a notebook's cell is run again
    lm.save(tmp_path / "saved")
    assert type(jaxlm.load(tmp_path / "saved").model) is FAMILIES["bag"] is not type(lm.model)


@pytest.mark.parametrize(
    ("old", "new", "rule"),
    [
        ("self.out(h),", "self.out(h + jnp.roll(x, -1, 1).mean(-1, keepdims=True)),", "causality"),
        ("self.out(h),", "self.out(h - h.mean(0)),", "rows"),
        ("reset=starts", "reset=None", "packing"),
        ("state, reset", "None, reset", "cache"),
        ("jnp.where(context.real[..., None], keep, 1)", "keep", "padding"),
        ("h[:, -1]", "h[:, -1:]", "state"),
    ],
)
def test_check_family_names_the_rule_that_a_mixer_breaks(plugin, old, new, rule):
    plugin(MIXER, (old, new))
    with pytest.raises(AssertionError, match=f"breaks the rule of {rule}"):
        check_family("average", n_layers=1)


@pytest.mark.parametrize(
    ("code", "old", "new", "message"),
    [
        (MIXER, '"average"', '"delta"', r"mine.py, line \d+, failed: jaxlm has its own 'delta'"),
        (MIXER, "expansion=2", "expansion", "needs a default"),
        (MIXER, "def initial_state", "def start", "needs initial_state"),
        (MIXER, "import jaxlm", "import jaxlm_none", "ModuleNotFoundError"),
        (FAMILY, "@dataclasses.dataclass(frozen=True)", "", "put @dataclasses.dataclass"),
        (FAMILY, "decay: float = 0.5", "decay: dict = None", "must be an int, float"),
    ],
    ids=lambda value: value[:12],
)
def test_a_faulty_plugin_is_named(plugin, code, old, new, message):
    with pytest.raises(UserError, match=message):
        plugin(code, (old, new))


def test_fields_that_are_no_sizes_and_a_scalar_weight_arrive_as_they_were_given(plugin):
    fields = """
    gate: str = "sigmoid"
    window: int | None = 8
    order: Literal[1, 2] = 1
    special_layers: tuple[int, ...] = (0,)
    shift: int = 0"""
    scalar = "self.config, self.scale = config, nnx.Param(jnp.ones(()))"
    imports = "import dataclasses\nfrom typing import Literal"
    plugin(FAMILY, ("= 0.5", f"= 0.5{fields}"), ("self.config = config", scalar), ("import dataclasses", imports))
    check_family("bag")
    options = freeze({"model": {"family": "bag", "gate": "none", "window": "None", "order": "2"}}).model_options
    assert options == {"gate": "none", "window": None, "order": 2}


def test_a_layer_that_keeps_its_own_random_state_is_refused(plugin, text_file, tmp_path, capsys):
    plugin(MIXER, ("self.out =", "self.drop = nnx.Dropout(0.1, rngs=rngs)\n        self.out ="))
    assert train.main(train_flags("hybrid", tmp_path / "run", text_file, model__mixers="average")) == 2
    assert "rngs=context.key" in capsys.readouterr().err
