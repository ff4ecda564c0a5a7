import html.parser
import json
import shutil

from jaxlm import report
from tests.helpers import curve, train


class Page(html.parser.HTMLParser):
    """What a browser would make of a report."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href", "xlink:href")]

    def handle_data(self, data):
        self.text += data


def test_a_run_writes_a_report_with_its_models_own_metrics(documents_file, tmp_path):
    train("recursive", tmp_path, documents_file, train__sample_every=6, train__sample_tokens=8)
    page = Page(tmp_path / "report.html")
    for title in ("Loss", "Learning rate", "Tokens per second", "Mean depth", "Depth histogram", "model.d_model"):
        assert title in page.text
    assert curve(tmp_path, "sample")[6] in page.text
    assert f"{min(curve(tmp_path, 'eval/loss').values()):.4f}" in page.text
    assert page.tags.count("svg") == page.tags.count("figure") > 5
    assert all(link.startswith("#") for link in page.links)


def test_runs_lie_side_by_side_and_users_text_stays_text(trained, tmp_path):
    odd = "<script>alert(1)<$x^$ & <b>"
    first, second = (shutil.copytree(trained, tmp_path / name) for name in ("plain", odd))
    with (second / "metrics.jsonl").open("a") as file:
        row = {"step": 7, "time": 1, "tokens": 500, "eval/loss": None, "sample_prompt": "</pre>", "sample": "<img>"}
        file.write(json.dumps(row) + "\n")
    assert report.main([str(first), str(second), f"--output={tmp_path / 'both.html'}"]) == 0
    page = Page(tmp_path / "both.html")
    assert all(text in page.text for text in (odd, "</pre><img>", "bits per byte, by tokens", "bits per byte, by time"))
    assert not {"script", "img"} & set(page.tags)


def test_a_folder_that_is_no_run_is_named_and_nothing_is_written(trained, tmp_path, capsys):
    assert report.main([str(trained), str(tmp_path), f"--output={tmp_path / 'out.html'}"]) == 2
    assert f"{tmp_path} is not a workdir" in capsys.readouterr().err
    assert not any(tmp_path.iterdir())
