import dataclasses
import json
from typing import Annotated

import pytest

from jaxlm.config import default_config, freeze, keys, load_config
from jaxlm.errors import UserError
from jaxlm.train import choose_variant
from jaxlm.training.plan import make_plan
from jaxlm.util import schema
from jaxlm.util.markers import ADJUSTABLE, COUNT, KERNEL, MAY_CHANGE, NOT_NEGATIVE, marked
from tests.helpers import ALPHABET

SHIPPED = [
    f"{name}:{variant}" for name in ("mingru", "tiny", "gpt2", "pegasus", "recursive") for variant in ("quick", "full")
]


@pytest.mark.parametrize("spec", [*SHIPPED, "pegasus:dev"])
def test_every_key_of_every_shipped_config_can_be_given_as_text(spec):
    config = load_config(spec)
    frozen = freeze(config)
    values = frozen.to_json()
    overrides = {}
    for key in keys(frozen.model.family):
        section, _, name = key.partition(".")
        value = values[section].get(name) if name else values[section]
        overrides[key] = json.dumps(value) if isinstance(value, tuple) else str(value)
    assert freeze(default_config(frozen.model.family), overrides) == frozen


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("train.steps", "1e6", 1_000_000),
        ("model.dropout", "0.01", 0.01),
        ("model.d_inner", "48", 48),
        ("optim.clip_norm", "None", None),
        ("model.remat", "true", True),
        ("parallel.fsdp", "True", True),
        ("tokenizer.special_tokens", "<a>,<b>", ("<a>", "<b>")),
        ("tokenizer.special_tokens", "[CLS],[SEP]", ("[CLS]", "[SEP]")),
        ("tokenizer.special_tokens", "('a,b', 'c')", ("a,b", "c")),
        ("data.prefix", "123", "123"),
    ],
)
def test_overrides_take_their_keys_type(key, text, expected):
    section, name = key.split(".")
    value = freeze(load_config("mingru:full"), {key: text}).to_json()[section][name]
    assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("key", "text", "message"),
    [
        ("optim.lerning_rate", "1", "Did you mean optim.learning_rate"),
        ("train.seq_len", "1", "Did you mean data.seq_len"),
        ("model.family", "mingur", "Did you mean mingru"),
        ("model.n_heads", "5", r"d_model \(96\) must be divisible by model.n_heads \(5\)"),
        ("model.n_layers", "0", "model.n_layers must be at least 1"),
        ("model.dropout", "1", "model.dropout must be at least 0 and less than 1"),
        ("train.steps", "1.5", "train.steps must be a whole number"),
        ("train.batch_size", "0", "train.batch_size must be at least 1"),
        ("optim.decay_fraction", "0", "optim.decay_fraction must be above 0 and at most 1, not 0"),
        ("parallel.fsdp", "-1", "parallel.fsdp must be at least 0"),
        ("train.batch_size", True, "train.batch_size must be a whole number"),
        ("seed", "4294967296", "seed must be at least 0 and at most 4,294,967,295"),
        ("optim.learning_rate", "nan", "must be a number"),
        ("optim.schedule", "step", "must be 'constant' or 'linear'"),
        ("data.mixture", '[{"source": "a", "wieght": 1}]', "Did you mean data.mixture.weight"),
    ],
)
def test_a_bad_override_is_named(key, text, message):
    with pytest.raises(UserError, match=message):
        freeze(load_config("tiny"), {key: text})


def test_a_key_that_is_declared_again_keeps_its_marks_and_its_range_unless_it_has_its_own():
    @dataclasses.dataclass(frozen=True)
    class Base:
        width: Annotated[int, "Help.", COUNT, ADJUSTABLE] = 1
        taps: Annotated[int, "Help.", COUNT, MAY_CHANGE] = 1
        scan: Annotated[str, "Help.", KERNEL] = "auto"

    @dataclasses.dataclass(frozen=True)
    class Own(Base):
        width: int = 2
        taps: Annotated[int, "Other help.", NOT_NEGATIVE] = 2

    assert [marked(Own, x) for x in (ADJUSTABLE, MAY_CHANGE, KERNEL)] == [
        ("width", "scan"),
        ("taps", "scan"),
        ("scan",),
    ]
    assert schema.build(Own, {"taps": "0"}).taps == 0
    with pytest.raises(UserError, match="width must be at least 1"):
        schema.build(Own, {"width": "0"})


def test_giving_data_replaces_the_recipes_own():
    recursive, tiny = load_config("recursive:full"), load_config("tiny")
    assert freeze(recursive, {"data.train": "a.txt"}).data.mixture == ()
    recursive.data.train, tiny.data.mixture = "a.txt", [{"source": "b.txt"}]
    assert (freeze(recursive).data.mixture, freeze(tiny).data.train) == ((), "")
    tiny.data.validation = "c.txt"
    assert freeze(tiny, {"data.train": "a.txt"}).data.validation == ""


def test_derived_values_follow_an_override():
    config = freeze(load_config("tiny"), {"model.d_model": "8", "data.seq_len": "9", "data.train": "text"})
    model = make_plan(config, text=ALPHABET * 3).card.blueprint.config
    assert (model.mlp_width, model.max_positions) == (32, 9)


def test_tiny_has_the_original_parameter_count_with_65_characters():
    text = "".join(map(chr, range(40, 105))) * 9
    assert make_plan(freeze(load_config("tiny:full")), text=text).card.blueprint.size == 826_433


def test_a_mistake_in_a_config_file_is_a_short_message(tmp_path):
    source = "import jaxlm\ndef get_config():\n    c = jaxlm.default_config()\n    c.train.stpes = 1\n"
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(UserError, match=r'mine\.py failed: .*Did you mean "steps"'):
        load_config(str(tmp_path / "mine.py"))


def test_a_config_file_has_its_own_default_variant_and_imports_its_neighbours(tmp_path):
    for steps in (7, 9):  # two folders, with modules of one name
        (folder := tmp_path / str(steps)).mkdir()
        (folder / "my_sizes.py").write_text(f"STEPS = {{'mine': {steps}, 'other': 1}}")
        (folder / "own.py").write_text(
            "import my_sizes\ndef get_config(variant='mine'):\n    return {'train': {'steps': my_sizes.STEPS[variant]}}"
        )
        assert load_config(str(folder / "own.py"))["train"]["steps"] == steps
        assert choose_variant(str(folder / "own.py"), platform="gpu") == "mine"
    assert load_config(f"{folder / 'own.py'}:other")["train"]["steps"] == 1
