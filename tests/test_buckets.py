"""Local copies of objects, from an S3 server on 127.0.0.1."""

import glob
import sys
import traceback
from pathlib import Path

import pytest

from jaxlm.errors import UserError
from jaxlm.util import buckets
from tests.bucket_server import SECRET

NAMES = ["a.txt", "b c+é%20.txt", "c.bin", "deep/d.txt", "deep/er/e.txt"]


@pytest.fixture
def data(s3):
    for name in NAMES:
        s3.put(f"data/{name}", name.encode())
    for other in ("data/", "data/deep/", "data2/a.txt"):  # two folders as a console makes them
        s3.put(other, b"")
    return f"{s3.url}/data"


def contents(paths):
    return sorted(Path(path).read_text() for path in paths if Path(path).is_file())


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_an_object_and_a_prefix_are_copied_under_their_own_names(scheme, data, monkeypatch):
    monkeypatch.setattr(buckets, "PART_BYTES", 8)
    data = data.replace("s3", scheme, 1)
    file = buckets.local_copy(f"{data}/{NAMES[1]}")
    assert file.name == file.read_text() == NAMES[1]
    folder = buckets.local_copy(f"{data}/")
    assert folder.name == "data" and contents(folder.rglob("*")) == NAMES


@pytest.mark.parametrize("pattern", ["*.txt", "**/*.txt", "*/?.txt", "deep/**", "[ac].*"])
def test_a_glob_finds_what_it_would_on_a_disk(pattern, data, s3, tmp_path):
    for name in NAMES:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    expected = contents(glob.glob(f"{tmp_path}/{pattern}", recursive=True))
    assert contents(glob.glob(str(buckets.local_copy(f"{data}/{pattern}")), recursive=True)) == expected
    assert sum(method == "GET" and key != "" for method, key in s3.requests) == len(expected)


def test_only_what_has_changed_is_downloaded_again(data, s3):
    folder = buckets.local_copy(data)
    s3.put("data/a.txt", b"A.TXT")
    s3.delete("data/deep/er/e.txt")
    (folder / "c.bin").write_text("cut")
    s3.requests.clear()
    assert buckets.local_copy(data) == folder
    assert contents(folder.rglob("*")) == ["A.TXT", *NAMES[1:-1]]
    assert {key for method, key in s3.requests if method == "GET"} == {"", "data/a.txt", "data/c.bin"}


def test_an_object_that_is_replaced_during_its_download_is_not_spliced(s3, monkeypatch):
    monkeypatch.setattr(buckets, "PART_BYTES", 4)
    s3.put("file", b"old-old-")
    s3.after = lambda method, key: s3.put("file", b"new-new-") if method == "GET" else None
    assert buckets.local_copy(f"{s3.url}/file").read_text() == "new-new-"


def test_failures_are_explained_without_secrets(s3, monkeypatch):
    def refusal(url):
        with pytest.raises(UserError) as caught:
            buckets.local_copy(url)
        assert SECRET not in "".join(traceback.format_exception(caught.value))
        return str(caught.value)

    assert "There is nothing at" in refusal(f"{s3.url}/absent")
    assert "NoSuchBucket" in refusal("s3://absent/data")
    assert "must not hold credentials" in refusal(f"s3://key:{SECRET}@bucket/data")
    assert "s3://BUCKET/PATH" in refusal(f"{s3.url}/../data")
    s3.before = lambda method, key: 403 if method == "GET" else None
    assert "Injected. Check the URL, the credentials" in refusal(f"{s3.url}/data")
    monkeypatch.setitem(sys.modules, "obstore", None)
    assert "pip install '.[buckets]'" in refusal(f"{s3.url}/data")
