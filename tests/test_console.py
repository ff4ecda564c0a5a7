import sys

from jaxlm import train
from jaxlm.util.console import log, set_apart, table
from tests.helpers import train_flags


def test_a_run_says_when_it_compiles_keeps_to_80_columns_and_sets_its_samples_apart(documents_file, tmp_path, capsys):
    changes = {"train__sample_every": 3, "train__sample_tokens": 200, "train__eval_train": True}
    assert train.main(train_flags("tiny", tmp_path, documents_file, **changes)) == 0
    out, err = capsys.readouterr()
    progress = err[err.index("Compiling the step") :].splitlines()
    assert max(map(len, progress)) <= 80 and "accuracy" in progress[2]
    for text in (out, err):
        assert "):\n  | [" in text or "\n\nSample at step 3:\n  | [" in text


def test_messages_are_wrapped_only_on_a_terminal(capsys, monkeypatch):
    message = " ".join(["word"] * 30 + ["a-long/path" * 9])
    log.info(message)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    log.info(message)
    whole, *wrapped = capsys.readouterr().err.splitlines()
    assert whole == message == " ".join(map(str.strip, wrapped))
    assert [len(line) for line in wrapped] == [79, 71, 101]


def test_tables_and_samples_show_markup_and_escape_codes_as_text():
    rows = [["[bold]:smile:", "1"], ["漢字\x1b[2J", "100"]]
    assert table(rows, right=[1]) == "[bold]:smile:    1\n漢字\\x1b[2J    100"
    assert table([["a b " * 99 + "c"]]) == "a b " * 99 + "c"
    assert set_apart("[/red]\x07\n" + "漢" * 39) == "  | [/red]\\x07\n  | " + "漢" * 38 + "\n  | 漢"
