import html.parser
import json
import shutil
from pathlib import Path

import pytest

import jaxlm
from jaxlm import report, sweep
from tests.helpers import curve, small_config, train


class Page(html.parser.HTMLParser):
    """What a browser would make of a report, before any script runs."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.rows, self.charts, self.text = [], [], [], [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]
        self.charts += [json.loads(value) for name, value in attributes if name == "data-traces"]
        if tag == "tr":
            self.rows.append([])

    def handle_data(self, data):
        if self.tags[-1] != "script":
            self.text += data
        if self.tags[-1] in ("td", "button"):
            self.rows[-1].append(data)


def variant(trained, folder, seed=0, rate=0.01, losses=(3.0, 2.0), validation="same"):
    """A run's description and metrics, changed."""
    folder.mkdir()
    config = json.loads((trained / "config.json").read_text()) | {"seed": seed}
    config["optim"]["learning_rate"], config["resolved"]["data"]["validation"] = rate, validation
    (folder / "config.json").write_text(json.dumps(config))
    rows = ({"step": i, "time": i, "tokens": 10 * i, "eval/loss": loss} for i, loss in enumerate(losses))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(folder)


@pytest.mark.slow
def test_a_run_writes_a_report_with_its_models_own_metrics(documents_file, tmp_path):
    train("recursive", tmp_path, documents_file, train__sample_every=6, train__sample_tokens=8)
    page = Page(tmp_path / "report.html")
    for title in ("Loss", "Accuracy", "Tokens per second", "Mean depth", "Depth histogram", "model.d_model"):
        assert title in page.text
    assert curve(tmp_path, "sample")[6] in page.text
    assert f"{min(curve(tmp_path, 'eval/loss').values()):.4f}" in page.text
    assert page.charts[0][0]["y"] == list(curve(tmp_path).values())
    assert len(page.charts) > 5 and not page.links


def test_seeds_are_averaged_under_the_keys_that_differ(trained, tmp_path, capsys):
    runs = [
        variant(trained, tmp_path / "a", seed=0, losses=(3.0, 2.0, 2.5)),
        variant(trained, tmp_path / "b", seed=1, losses=(5.0, 1.0)),
        variant(trained, tmp_path / "c", rate=0.5),
    ]
    assert report.main([*runs, f"--output={tmp_path / 'all.html'}"]) == 0
    page = Page(tmp_path / "all.html")
    assert [row[:3] for row in page.rows[:3]] == [
        ["optim.learning_rate", "seeds", "validation loss"],
        ["0.01", "2", "1.5000 ± 0.7071"],
        ["0.5", "1", "2.0000"],
    ]
    *_, lower, upper, mean, single = page.charts[0]
    assert (mean["name"], mean["y"], single["name"]) == ("learning_rate=0.01", [4.0, 1.5], "c")
    assert [lower["y"][0], upper["y"][0]] == pytest.approx([4 - 2**0.5, 4 + 2**0.5])
    assert "scored on" not in page.text + capsys.readouterr().err

    other = variant(trained, tmp_path / "d", seed=2, validation="other")
    assert report.main([*runs, other, f"--output={tmp_path / 'all.html'}"]) == 0
    for text in (Page(tmp_path / "all.html").text, capsys.readouterr().err):
        assert "scored on different validation data" in text


def test_only_a_model_that_carries_its_state_is_scored_with_more_context(trained, tmp_path, capsys):
    runs = [shutil.copytree(trained, tmp_path / name) for name in ("carries", "cannot")]
    for run, usage in zip(runs, ({"carry_state": True}, {})):
        config = json.loads((run / "config.json").read_text())
        config["train"]["eval_carry_state"] = True
        config["resolved"]["model"]["usage"] = usage
        (run / "config.json").write_text(json.dumps(config))
    assert report.main([*map(str, runs), f"--output={tmp_path / 'all.html'}"]) == 0
    assert "different context" in " ".join(capsys.readouterr().err.split())


def test_users_text_stays_text(trained, tmp_path):
    odd = '"><script>alert(1)<$x^$ & <b>'
    first, second = (shutil.copytree(trained, tmp_path / name) for name in ("plain", odd))
    with (second / "metrics.jsonl").open("a") as file:
        row = {"step": 7, "time": 1, "tokens": 500, "eval/loss": None, "sample_prompt": "</pre>", "sample": "<img>"}
        file.write(json.dumps(row) + "\n")
    assert report.main([str(first), str(second), f"--output={tmp_path / 'both.html'}"]) == 0
    page = Page(tmp_path / "both.html")
    assert odd in page.text and "</pre><img>" in page.text
    assert page.tags.count("script") == 2 and not {"b", "img"} & set(page.tags)
    assert page.charts[0][1]["name"] == '"&gt;&lt;script&gt;alert(1)&lt;$x^$ &amp; &lt;b&gt;'


def test_one_spike_or_dip_among_many_lines_shows(trained, tmp_path):
    losses = [2.0 + i % 7 / 10 for i in range(10_000)]
    losses[4321], losses[7777] = 900.0, 0.01
    run = variant(trained, tmp_path / "long", losses=losses)
    assert report.main([run, f"--output={tmp_path / 'long.html'}"]) == 0
    (line,) = Page(tmp_path / "long.html").charts[0]
    points = dict(zip(line["xs"]["step"], line["y"]))
    assert (points[4321], points[7777]) == (900.0, 0.01)
    assert list(points) == sorted(points) and {0, 9999} < set(points) and len(points) <= 1000


def test_a_report_names_no_local_folder_and_still_tells_files_apart(trained, tmp_path):
    runs = []
    for place in ("east", "west"):
        source = f"/home/secret/{place}/rows.jsonl"
        (name,) = sweep.combinations({"data.train": [source]})
        (tmp_path / "secret" / place).mkdir(parents=True)
        runs.append(variant(trained, tmp_path / "secret" / place / name))
        config = json.loads(Path(runs[-1], "config.json").read_text())
        config["data"] |= {"train": source, "mixture": [{"source": "~secret/*.txt"}], "prefix": "/ask "}
        config["model"]["pretrained"] = config["tokenizer"]["chat_template"] = "/home/secret/base"
        Path(runs[-1], "config.json").write_text(json.dumps(config))
    assert report.main([*runs, f"--output={tmp_path / 'all.html'}"]) == 0
    page = Page(tmp_path / "all.html")
    assert "secret" not in page.text + json.dumps(page.charts) and "/ask " in page.text
    first, second = (row[0] for row in page.rows[1:3])
    assert first != second and first.startswith("rows.jsonl")
    assert str(trained.parent.parent) not in (trained / "report.html").read_text()


def test_fit_warns_when_it_returns_the_initial_weights(text_file, tmp_path, capsys):
    for rate in (50.0, 0.01):
        jaxlm.fit(small_config("tiny", text_file, optim__learning_rate=rate).to_json(), tmp_path / str(rate))
        assert ("never improved on step 0" in capsys.readouterr().err) == (rate == 50.0)


def test_a_folder_that_is_no_run_is_named_and_nothing_is_written(trained, tmp_path, capsys):
    assert report.main([str(trained), str(tmp_path), f"--output={tmp_path / 'out.html'}"]) == 2
    assert f"{tmp_path} is not a workdir" in capsys.readouterr().err
    assert not any(tmp_path.iterdir())
