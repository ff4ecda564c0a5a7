import pytest

from jaxlm.config import freeze, load_config
from jaxlm.errors import UserError
from jaxlm.models.hybrid import Hybrid, HybridConfig
from jaxlm.models.mixers import MIXERS, MixerEntry
from jaxlm.models.params import Blueprint
from tests.helpers import assert_same_run, curve, plan, train

SHIPPED = ("mingru", "minlstm", "attention", "window", "delta")


def test_the_pattern_repeats_and_every_mixer_has_about_as_many_weights():
    blueprint = Blueprint(Hybrid, HybridConfig(mixers=SHIPPED, n_layers=7))
    mixers = [block.mixer for block in blueprint.abstract.blocks]
    assert [type(x).__name__[0] for x in mixers] == list("RRAAGRR")
    assert [mixers[2].window, mixers[3].window, hasattr(mixers[1].cell, "forget")] == [None, 32, True]
    for i in range(5):
        size = sum(x.size for name, x in blueprint.shapes.items() if name.startswith(f"blocks.{i}.mixer."))
        assert size == pytest.approx(4 * 128**2, rel=0.02)


@pytest.mark.slow
def test_a_pattern_without_attention_carries_its_state_and_resumes_exactly_under_lora(documents_file, tmp_path):
    changes = {"model__mixers": "delta,minlstm", "model__n_layers": 2, "data__batching": "streams"}
    changes |= {"model__lora_rank": 2, "model__conv_width": 2}
    train("hybrid", tmp_path / "whole", documents_file, **changes)
    train("hybrid", tmp_path / "paused", documents_file, stop_after=2, **changes)
    train("hybrid", tmp_path / "paused", documents_file, **changes)
    assert_same_run(tmp_path / "whole", tmp_path / "paused")
    losses = curve(tmp_path / "whole", "eval/loss")
    assert losses[6] < losses[0]
    with pytest.raises(UserError, match="needs a recurrent model"):
        plan("hybrid", documents_file, **changes | {"model__mixers": "delta,window"})


@pytest.mark.parametrize(
    ("mixers", "message"),
    [
        ("mingru,mamba", "'mamba', which is no mixer.*--plugin"),
        ("mingru,delta,attention", "3 entries.*n_layers"),
        ("window:size=3", "has no option 'size'"),
        ("", "0 entries"),
    ],
)
def test_a_pattern_that_cannot_be_built_is_refused(mixers, message):
    with pytest.raises(UserError, match=message):
        freeze(load_config("hybrid"), {"model.mixers": mixers})


def test_a_mixers_options_take_the_types_of_their_defaults(monkeypatch):
    def own(width, *, taps=3, gain=1.0, gated=True, rngs):
        return width, taps, gain, gated

    monkeypatch.setitem(MIXERS, "own", own)
    built = MixerEntry.of("own:taps=5:gain=2:gated=False").build(HybridConfig(), None)
    assert repr(built) == "(128, 5, 2.0, False)"
    with pytest.raises(ValueError, match="gated must be of type bool, not 'no'"):
        MixerEntry.of("own:gated=no")
