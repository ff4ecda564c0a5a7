"""The commands and the Python interface, called as a user would but in this process."""

import io
import json
import shlex
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm import convert, evaluate, generate, prepare, report
from jaxlm import train as train_command
from jaxlm.errors import UserError
from tests.helpers import curve, sentences, small_lm, train, train_flags, write_jsonl


@pytest.mark.slow
def test_a_run_names_its_workdir_and_the_commands_that_it_prints_work(text_file, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    flags = train_flags("tiny", None, text_file, train__sample_every=6)[2:]
    assert train_command.main(["--config=configs/tiny.py", *flags, "--stop_after", "2"]) == 0
    out, err = capsys.readouterr()
    assert "tiny.py:quick, the default on a CPU" in err.splitlines()[0] and "tiny.py:full" in err.splitlines()[0]
    assert "Paused at step 2 of 6" in out and list(tmp_path.glob("runs/*/report.html"))

    def flags_of(text):
        return [word for word in shlex.split(text.splitlines()[-1]) if word.startswith("--")]

    assert train_command.main(flags_of(out)) == 0
    out = capsys.readouterr().out
    (workdir,) = (tmp_path / "runs").glob("tiny-????")
    assert "".join(curve(workdir, "sample")[6].split()) in "".join(out.replace("|", "").split())
    assert generate.main(flags_of(out)) == 0
    assert len(capsys.readouterr().out) > 5


def test_an_existing_workdir_keeps_its_variant(text_file, tmp_path, capsys):
    flags = train_flags("tiny", tmp_path, text_file, train__steps=1)[1:]
    assert train_command.main(["--config=tiny:full", *flags]) == 0
    capsys.readouterr()
    assert train_command.main(["--config=tiny", *flags]) == 0
    assert "tiny:full, as the workdir has" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content", "changes", "message"),
    [
        ("a.txt", None, {}, "There is no file or folder"),
        ("a.txt", "", {}, "a.txt is empty"),
        ("a.jsonl", "", {}, "a.jsonl is empty"),
        ("a.csv", "text\n", {}, "a.csv is empty"),
        ("a.jsonl", '{"body": "x"}', {}, "no column 'text'. Its columns are 'body'"),
        ("a.jsonl", '{"text": "x"}', {"data__text_column": "txet"}, "no column 'txet'"),
        ("a.txt", "too short", {}, "data.seq_len=16"),
        ("a.txt", "text " * 50, {"train__stpes": 1}, "Did you mean train.steps"),
        ("a.txt", "text " * 50, {"model__n_heads": 3}, "divisible"),
        ("a.txt", "text " * 50, {"data__batching": "streams"}, "needs a recurrent model"),
        ("a.txt", "text " * 50, {"model__attention": "cudnn"}, "Set model.attention=auto"),
        ("a.txt", "text " * 50, {"model__n_layers": 10**6}, "at most 1,000"),
        ("a.txt", "text " * 50, {"parallel__fsdp": 2}, "must divide the 1 devices"),
        ("a.txt", "text " * 50, {"model__pretrained": "./nowhere"}, "no model at ./nowhere"),
        (
            "a.jsonl",
            '{"input_ids": [1, 2]}\n{"input_ids": [1, 99]}',
            {"tokenizer__name": "trained"},
            "line 2: token id 99",
        ),
    ],
    ids=lambda value: str(value)[:16],
)
def test_bad_input_is_a_short_message_before_compiling(
    name, content, changes, message, trained, tmp_path, capsys, monkeypatch
):
    if content is not None:
        (tmp_path / name).write_text(content)
    changes = {key: trained / "model" if value == "trained" else value for key, value in changes.items()}
    monkeypatch.delattr("jaxlm.training.run.Trainer")
    assert train_command.main(train_flags("tiny", tmp_path / "run", tmp_path / name, **changes)) == 2
    out, err = capsys.readouterr()
    assert message in err.splitlines()[-1] and not out
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--modle=x", "Did you mean --model?"),
        ("--top_kk=1", "Did you mean --top_k?"),
        ("--json=maybe", "--json: it must be true or false, not 'maybe'"),
    ],
)
def test_a_bad_flag_is_named_before_a_missing_one(flag, message, capsys):
    assert generate.main([flag]) == 2
    assert message in capsys.readouterr().err


def test_a_model_too_big_for_memory_is_refused(text_file, tmp_path, capsys):
    assert train_command.main(train_flags("tiny", tmp_path / "run", text_file, model__d_model=2**20)) == 2
    assert "GB of memory, and there is" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_a_dry_run_shows_the_loss_mask_and_touches_nothing(tmp_path, capsys):
    data = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "Q: a ", "completion": "yes"}])
    assert (
        train_command.main([*train_flags("gpt2", tmp_path / "run", data, data__validation_fraction=0), "--dry_run"])
        == 0
    )
    assert "'Q: a «yes<|endoftext|>»'" in capsys.readouterr().out
    assert not (tmp_path / "run").exists()


def test_output_that_the_terminal_cannot_show_is_escaped(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", out := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    data = write_jsonl(tmp_path / "a.jsonl", ["café", "thé"])
    assert train_command.main([*train_flags("tiny", tmp_path / "run", data), "--dry_run"]) == 0
    assert rb"\xe9" in out.buffer.getvalue()


def test_evaluate_gives_the_runs_best_validation_loss_before_and_after_convert(trained, text_file, tmp_path, capsys):
    text = text_file.read_text()
    (tmp_path / "end.txt").write_text(end := text[int(0.9 * len(text)) :])
    assert convert.main([f"--model={trained}", f"--output={tmp_path / 'out'}"]) == 0
    for model in (trained, trained / "model", tmp_path / "out"):
        capsys.readouterr()
        assert evaluate.main([f"--model={model}", f"--data={tmp_path / 'end.txt'}", "--json"]) == 0
        result = json.loads(capsys.readouterr().out)
        assert result["loss"] == pytest.approx(min(curve(trained, "eval/loss").values()), abs=1e-5)
        assert (result["tokens"], result["examples"]) == (len(end) - 1, 1)


def test_evaluate_writes_predictions(pairs_file, tmp_path, capsys):
    small_lm("pegasus").save(tmp_path / "model")
    flags = [f"--model={tmp_path / 'model'}", f"--data={pairs_file}", f"--predictions={tmp_path / 'out.jsonl'}"]
    assert evaluate.main([*flags, "--max_rows=2", "--max_new_tokens=12"]) == 0
    assert "rougeLsum" in capsys.readouterr().out
    rows = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [row["input"] for row in rows] == sentences(2, most=4)


def test_predictions_cannot_replace_a_file_of_the_data(pairs_file, tmp_path, capsys):
    small_lm("pegasus").save(tmp_path / "model")
    (tmp_path / "a.jsonl").write_text(pairs_file.read_text())
    flags = [f"--model={tmp_path / 'model'}", f"--data={tmp_path / '*.jsonl'}", f"--predictions={tmp_path / 'a.jsonl'}"]
    assert evaluate.main([*flags, "--max_rows=2", "--max_new_tokens=12"]) == 2
    assert "would replace the data" in capsys.readouterr().err


def test_a_column_that_is_named_wins_over_the_one_that_was_trained_on(tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", [{"text": "a", "body": text} for text in ("the cat", "the dog")])
    train("tiny", tmp_path / "run", data, stop_after=0, data__text_column="body")
    lm = jaxlm.load(tmp_path / "run")
    assert (lm.evaluate(data)["tokens"], lm.evaluate(data, text_column="text")["tokens"]) == (14, 2)


def test_a_tilde_that_the_shell_leaves_alone_means_the_home_folder(text_file, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    config, workdir, *flags = train_flags("tiny", "~/run", text_file)
    assert prepare.main([config, *flags, "--output=~/ids"]) == 0
    assert train_command.main([config, workdir, *flags, "--config.tokenizer.name=~/ids", "--stop_after=0"]) == 0
    assert report.main(["~/run", "--output=~/a.html"]) == 0
    assert all((tmp_path / name).exists() for name in ("ids", "run", "a.html")) and not (tmp_path / "~").exists()


def test_a_run_that_diverged_is_not_told_to_resume(text_file, tmp_path, capsys):
    assert train_command.main(train_flags("tiny", tmp_path, text_file, optim__learning_rate=1e30, train__steps=20)) == 1
    err = capsys.readouterr().err
    assert "in a new workdir" in err and "To resume" not in err
    assert (tmp_path / "report.html").exists()


def test_the_errors_need_no_import_of_their_own():
    program = "import jaxlm; print(jaxlm.errors.UserError.__name__)"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "UserError\n"


def test_generate_reads_standard_input_and_prints_json(trained, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"the\r\na cat \r\n")))
    flags = ["--do_sample", "--seed=3", "--top_k", "5", "--num_return_sequences=2", "--stop_strings", ".", "t"]
    assert generate.main([f"--model={trained}", "--input=-", "--json", *flags]) == 0
    options = {"do_sample": True, "seed": 3, "top_k": 5, "num_return_sequences": 2, "stop_strings": [".", "t"]}
    texts = jaxlm.load(trained).generate(["the", "a cat "], **options)
    rows = [{"row": 1, "prompt": "the"}] * 2 + [{"row": 2, "prompt": "a cat "}] * 2
    expected = [row | {"text": text} for row, text in zip(rows, texts)]
    assert [json.loads(line) for line in capsys.readouterr().out.splitlines()] == expected


def test_the_halting_threshold_can_be_changed_when_evaluating(documents_file, tmp_path, capsys):
    small_lm("recursive").save(tmp_path)
    depths = []
    for threshold in (0, 1):
        assert (
            evaluate.main(
                [f"--model={tmp_path}", f"--data={documents_file}", "--json", f"--model.halt_threshold={threshold}"]
            )
            == 0
        )
        depths.append(json.loads(capsys.readouterr().out)["mean_depth"])
    assert depths[0] == 1 < depths[1]


def test_fit_trains_on_a_string_and_the_result_survives_saving(tmp_path):
    config = jaxlm.load_config("mingru")
    config.model.update(d_model=16, n_layers=1, d_ff=24)
    config.data.seq_len = 16
    config.train.update(steps=40, batch_size=4, sample_every=0)
    lm = jaxlm.fit(config, tmp_path / "run", text="abc, déf\r\n" * 100)
    assert lm.generate(["abc"], max_new_tokens=10) == [", déf\r\nabc"]
    assert (tmp_path / "run/report.html").exists()
    lm.save(tmp_path / "saved")
    ids = [lm.tokenizer("abc").input_ids]
    np.testing.assert_array_equal(jaxlm.load(tmp_path / "saved").logits(ids), lm.logits(ids))
    assert (lm.logits(ids).shape, lm.logits(ids).dtype) == ((1, 3, 10), jax.numpy.float32)


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([[1], [34]], "Row 1: token id 34"),
        ([[-1]], "token id -1"),
        ([1], "shape"),
        ([[0.5]], "integers"),
        ([[1] * 49], "48 positions"),
    ],
)
def test_logits_refuse_bad_ids(ids, message):
    with pytest.raises(UserError, match=message):
        small_lm("transformer").logits(ids)


@pytest.mark.parametrize("command", ["train", "evaluate", "generate", "chat", "convert", "prepare", "report"])
def test_help_does_not_import_jax(command):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "jaxlm", command, "--help"], capture_output=True, text=True
    )
    assert done.returncode == 0 and f"usage: jaxlm {command}" in done.stdout
    assert " jax\n" not in done.stderr
