"""LoRA over a stack that is compiled as one loop, whose adapters are held stacked too."""

import jax
import numpy as np
import pytest

from jaxlm.parallel.mesh import Mesh
from jaxlm.training.compilation.program import Program
from tests.helpers import curve, exported, plan, train

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("recipe", "changes"),
    [
        ("mingru", {"train__chunk_len": 8}),
        pytest.param("tiny", {"optim__name": "adafactor"}, marks=slow),
        pytest.param("hybrid", {"model__mixers": "mingru,window", "model__n_layers": 5}, marks=slow),
        pytest.param("pegasus", {"optim__name": "muon"}, marks=slow),
    ],
)
def test_a_run_may_pass_between_the_loop_and_layers_and_keeps_its_curve(recipe, changes, pairs_file, tmp_path):
    keys = {"model__lora_rank": 2, "model__n_layers": 2, "train__export": "last"} | changes
    train(recipe, tmp_path / "layers", pairs_file, **keys, model__scan_layers=False)
    for stop, loops in [(1, True), (2, False), (None, True)]:
        train(recipe, tmp_path / "both", pairs_file, stop, **keys, model__scan_layers=loops)
    for key in ("train/loss", "train/gradient_norm", "eval/loss"):
        assert curve(tmp_path / "both", key) == pytest.approx(curve(tmp_path / "layers", key), abs=1e-4)
    got, expected = exported(tmp_path / "both"), exported(tmp_path / "layers")
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-4), got, expected)


def test_the_steps_arguments_do_not_grow_with_depth(text_file):
    def arguments(layers):
        planned = plan("tiny", text_file, model__lora_rank=2, model__n_layers=layers, model__scan_layers=True)
        return len(jax.tree.leaves(Program(planned, Mesh()).stepper.abstract))

    assert arguments(6) == arguments(2)
