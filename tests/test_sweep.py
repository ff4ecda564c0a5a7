import signal
import statistics
import time

import pytest

from jaxlm import sweep, train
from jaxlm.store.workdir import Workdir
from tests.helpers import assert_same_run, curve, finish, snapshot, start, train_flags


def flags(folder, data, *varied):
    keys = [flag.partition("=")[0] for flag in varied]
    own = [x for x in train_flags("tiny", folder, data) if x.removeprefix("--config.").partition("=")[0] not in keys]
    return [*own, *(f"--vary={flag}" for flag in varied)]


def test_a_sweep_goes_on_past_a_failure_and_compares_seeds_on_one_split(documents_file, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sweep, "_train", train.main)
    assert sweep.main(flags(tmp_path, documents_file, "model.n_heads=3,2", "seed=1,2")) == 1
    out, err = capsys.readouterr()
    assert "2 of 4 runs failed: n_heads=3,seed=1; n_heads=3,seed=2" in err and "must be divisible" in err
    runs = [tmp_path / f"n_heads=2,seed={seed}" for seed in (1, 2)]
    losses = [min(curve(run, "eval/loss").values()) for run in runs]
    summary = f"{statistics.mean(losses):.4f} ± {statistics.stdev(losses):.4f}"
    assert summary in out and summary in (tmp_path / "report.html").read_text()
    assert len({Workdir(run).record().fingerprints["validation"] for run in runs}) == 1


def test_lists_and_odd_values_get_names_of_their_own():
    axes = sweep.parse_axes(
        ["model.mixers=delta+window,[mingru, attention],['a'],mingru", "data.train=a/b,a_b", "seed=0"]
    )
    assert list(map(sweep.as_list, axes["model.mixers"])) == ["delta,window", "mingru,attention", "['a']", "mingru"]
    names = list(sweep.combinations(axes))
    assert len(names) == 8 and names[1] == "mixers=delta+window,seed=0,train=a_b" and "/" not in "".join(names)


@pytest.mark.parametrize(
    ("varied", "message"),
    [
        (["optim.learning_rat=1,2"], "Did you mean optim.learning_rate"),
        (["seed"], "a key and its values"),
        (["seed=1,,2"], "empty value"),
        (["seed=1,1"], "a value twice"),
        (["seed=1", "seed=2"], "names seed twice"),
    ],
)
def test_a_mistake_in_every_run_is_refused_before_any(varied, message, text_file, tmp_path, capsys):
    assert sweep.main(flags(tmp_path, text_file, *varied)) == 2
    assert message in capsys.readouterr().err and not any(tmp_path.iterdir())


@pytest.mark.slow
def test_killing_a_sweep_ends_its_trainer(text_file, tmp_path):
    """The plugin holds the trainer still, at a known place, for longer than the test waits."""
    plugin = tmp_path / "waits.py"
    plugin.write_text(
        "import sys, time\n"
        "if sys.argv[0].endswith('train.py'):\n"
        "    print('waiting', file=sys.stderr, flush=True)\n"
        "    time.sleep(40)\n"
    )
    process = start("sweep", [*flags(tmp_path / "sweep", text_file, "seed=0"), f"--plugin={plugin}"])
    assert "waiting\n" in process.stderr
    process.kill()
    finish(process, -signal.SIGKILL, timeout=20)  # the trainer holds the pipe open while it lives


@pytest.mark.slow
def test_a_signal_saves_the_run_and_the_same_command_finishes_the_sweep(text_file, tmp_path, unoptimised_subprocesses):
    command = flags(tmp_path / "sweep", text_file, "seed=0,1", "train.steps=300")
    first, second = (tmp_path / f"sweep/seed={seed},steps=300" for seed in (0, 1))
    process = start("sweep", command)
    while process.poll() is None and not curve(second):
        time.sleep(0.01)
    process.send_signal(signal.SIGINT)
    assert "SIGTERM: saved at step" in finish(process, 130)[1]
    before = snapshot(first / "checkpoints")
    assert "Resuming from step" in finish(start("sweep", command))[1]
    assert snapshot(first / "checkpoints") == before
    whole = train_flags("tiny", tmp_path / "whole", text_file, seed=1, train__steps=300, data__split_seed=0)
    finish(start("train", whole))
    assert_same_run(tmp_path / "whole", second)
