import csv
import gzip
import io
import json

import datasets
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxlm.data.options import DataConfig
from jaxlm.data.read import builtin, sources
from jaxlm.data.read.columns import Columns
from jaxlm.data.read.documents import Documents
from jaxlm.data.text.prompts import read_prompts
from jaxlm.errors import UserError
from tests.data.reading import read

TEXTS = ['say "hi", then; go', "NA", "007", " two\nlines ", "café – naïve", "2024-01-02"]


def table(texts, delimiter=",", header=("id", "text")):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows([header, *enumerate(texts)])
    return out.getvalue()


def json_lines(texts):
    return "".join(json.dumps({"id": i, "text": text}, ensure_ascii=False) + "\n" for i, text in enumerate(texts))


FILES = {
    "a.csv": table(TEXTS),
    "semicolons.csv": table(TEXTS, ";"),
    "TITLED.CSV": "My export\n\n" + table(TEXTS, header=("id", " Text ")) + ",\n\n",
    "a.tsv": table(TEXTS, "\t"),
    "a.jsonl": json_lines(TEXTS) + '\n{"text": null}\n',
    "lines.json": json_lines(TEXTS),
    "list.json": json.dumps([{"text": text} for text in TEXTS], indent=1),
    "list.jsonl": json.dumps([{"text": text} for text in TEXTS], indent=1),
    "wrapped.json": json.dumps({"version": 1, "data": [{"text": text} for text in TEXTS]}),
    "a.txt": "\n<|endoftext|>\n".join(TEXTS) + "\n",
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252", "crlf", "gzip"])
def test_text_arrives_as_typed_however_it_was_saved(name, encoding, tmp_path):
    path, text = tmp_path / (name + ".gz" * (encoding == "gzip")), FILES[name]
    special = {"crlf": text.replace("\n", "\r\n").encode(), "gzip": gzip.compress(text.encode())}
    path.write_bytes(special.get(encoding) or text.encode(encoding))
    assert read(path) == TEXTS


def test_columnar_files_saved_data_sets_folders_and_globs(tmp_path):
    data = pa.table({"text": TEXTS, "other": range(6)})
    (tmp_path / "files").mkdir()
    pa.parquet.write_table(data, tmp_path / "files/a.parquet")
    pa.feather.write_feather(data, tmp_path / "files/b.arrow")
    (tmp_path / "files/README.md").write_text("About the data.")
    datasets.Dataset(data).save_to_disk(tmp_path / "saved")
    assert read(tmp_path / "files/a.parquet") == read(tmp_path / "files/*.arrow") == read(tmp_path / "saved") == TEXTS
    assert read(tmp_path / "files") == TEXTS * 2


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\r\0"), min_size=1).filter(str.strip), min_size=1)
)
def test_any_cells_survive_csv_and_jsonl(tmp_path_factory, texts):
    folder = tmp_path_factory.mktemp("cells")
    for name, content in [("a.csv", table(texts)), ("a.jsonl", json_lines(texts))]:
        (folder / name).write_bytes(content.encode())
        assert read(folder / name) == texts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"text": \n', r"a\.jsonl, line 2: not valid JSON"),
        ("a.jsonl", b'{"body": "a"}\n', "line 1: no column 'text'. Its columns are 'body'"),
        ("a.jsonl", b'{"text": 3}\n', "line 1: 'text' should hold text"),
        ("a.jsonl", b'{"text": "\\ud83d"}\n', "line 1: .* half of a character"),
        ("a.jsonl", b"[" * 10**5, "line 1: JSON that is nested too deeply"),
        ("a.csv", b"id,text\n1,a\n2,b,c\n", r"a\.csv, line 3: more cells"),
        ("a.csv", b'id,text\n1,"a\n2,b\n', "line 2: broken quoting"),
        ("a.csv", b"text,Text\na,b\n", "two columns are named 'text'"),
        ("a.txt", "é\n\n".encode() + b"\xe9", "line 3: bytes that are not UTF-8"),
        ("a.txt", bytes(range(256)), "binary data"),
        ("a.txt.gz", gzip.compress(b"text" * 99, mtime=0)[:-9], "Cannot read"),
        ("a.parquet", b"not parquet", r"Cannot read .*a\.parquet"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",  # parallel workers must agree on the names
)
def test_a_broken_file_is_reported_by_place(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        read(tmp_path / name)


def test_prompts_come_from_lines_or_a_column(tmp_path):
    (tmp_path / "a.txt").write_text("Query: \n\nsecond\n")
    (tmp_path / "a.csv").write_text(table(TEXTS, header=("id", "question")))
    assert [x.text for x in read_prompts(str(tmp_path / "a.txt"))] == ["Query: ", "", "second"]
    assert [x.text for x in read_prompts(str(tmp_path / "a.csv"), "question")] == TEXTS


@pytest.mark.parametrize(("name", "least"), [("prose", 1_500_000), ("code", 5_000_000), ("docstrings", 400_000)])
def test_built_in_corpora_are_large_and_have_no_repeats(name, least):
    texts = [next(iter(row.values())) for row in builtin.rows(name)]
    assert len(set(texts)) == len(texts) > 2000
    assert sum(map(len, texts)) > least


def test_prompts_are_the_text_and_not_a_note_of_its_source(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"source": "wiki", "text": "the cat"}')
    assert [x.text for x in read_prompts(str(tmp_path / "a.jsonl"))] == ["the cat"]


@pytest.mark.parametrize(("name", "rows"), [("a.jsonl", [*TEXTS, ""]), ("a.csv", TEXTS)])
def test_standard_input_is_a_table_if_a_column_is_named(name, rows, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(FILES[name].encode())))
    assert [x.text for x in read_prompts("-", "text")] == rows


def test_options_that_plain_text_cannot_honour_are_not_passed_over(tmp_path, capsys):
    (path := tmp_path / "a.data").write_text(json_lines(TEXTS))
    with pytest.raises(UserError, match="plain text, which has no column 'q'"):
        read_prompts(str(path), "q")
    Documents.of(sources.scoring_split(str(path)), Columns.of(DataConfig(text_column="q"), False), max_rows=2)
    assert [
        word in line for word, line in zip(["no columns", "cap on rows"], capsys.readouterr().err.splitlines())
    ] == [
        1,
        1,
    ]


def test_two_stray_quotes_do_not_join_the_rows_of_a_tsv_file(tmp_path):
    texts = ['"Stop right there', "middle", 'he is 5 ft 11"']
    (tmp_path / "a.tsv").write_text("id\ttext\n" + "".join(f"{i}\t{text}\n" for i, text in enumerate(texts)))
    assert read(tmp_path / "a.tsv") == texts


def test_rows_may_be_wrapped_in_a_key_that_is_also_a_columns_name(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"content": [{"text": text} for text in TEXTS], "total": 6}))
    assert read(tmp_path / "a.json") == TEXTS


def test_a_readme_does_not_hide_a_folders_splits(tmp_path):
    for name in ("train.txt", "valid.txt", "README.md"):
        (tmp_path / name).write_text(name)
    assert read(tmp_path) == ["valid.txt"]


def test_a_content_column_stands_in_for_text(tmp_path):
    (tmp_path / "a.csv").write_text(table(TEXTS, header=("id", "content")))
    assert read(tmp_path / "a.csv") == TEXTS


def test_a_column_that_only_later_rows_leave_unread_is_named(tmp_path, capsys):
    path = tmp_path / "rows.jsonl"
    path.write_text('{"input": "a", "target": "b"}\n{"text": "c", "target": "d"}\n')
    read(path)
    assert "the column 'target'" in capsys.readouterr().err
