import errno
import os

import filelock
import pytest

from jaxlm.errors import UserError
from jaxlm.util import cache
from tests.helpers import finish, plan, start


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXLM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def entry(number):
    return cache.cached("tokens", f"{number:020x}", lambda folder: (folder / "ids").write_bytes(b"1" * 1000))


DAMAGE = {
    "overwritten": lambda path: path.write_bytes(b"\1" * (path.stat().st_size or 8)),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-4] or b"x"),
    "deleted": lambda path: path.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_to_any_file_is_noticed_and_mended(damage, root, documents_file, capsys):
    def tokens():
        data = plan("tiny", documents_file).data
        return [
            [corpus[i].ids.tolist() for i in range(len(corpus))] for corpus in (data.train[""], data.validation[""])
        ]

    expected = tokens()
    for path in {path.name: path for path in root.glob("*/*/*")}.values():
        DAMAGE[damage](path)
        assert tokens() == expected
        assert "JAXLM_CACHE" in capsys.readouterr().err


def test_a_cache_that_cannot_be_written_is_done_without(root, documents_file, capsys):
    root.write_text("a file in its place")
    assert len(plan("tiny", documents_file).data.train[""]) == 54
    assert capsys.readouterr().err.count("JAXLM_CACHE") in (1, 2)


def test_a_full_disk_leaves_nothing_behind(root):
    def build(folder, full=(root,)):
        (folder / "ids").write_text("half")
        if any(place in folder.parents for place in full):
            raise OSError(errno.ENOSPC, "No space left on device")

    assert (cache.cached("tokens", "a" * 20, build) / "ids").exists()
    assert list(root.glob("tokens/*")) == []
    with pytest.raises(UserError, match=r"No space left.*JAXLM_CACHE"):
        cache.cached("tokens", "b" * 20, lambda folder: build(folder, folder.parents))


def test_only_dead_writers_folders_are_swept(root):
    for name in (".staging-dead", ".staging-live"):
        (root / "tokens" / name).mkdir(parents=True)
    with filelock.FileLock(root / "tokens/.staging-live.lock"):
        entry(1)
    assert [path.name for path in root.glob("tokens/.staging-*") if path.is_dir()] == [".staging-live"]


def test_what_was_used_longest_ago_makes_room(root, monkeypatch):
    monkeypatch.setenv("JAXLM_CACHE_GB", "3.5e-6")
    for age, folder in enumerate([entry(1), entry(2), entry(3)]):
        os.utime(folder, (age, age))
    (root / "tokens/mine").write_bytes(bytes(9999))
    entry(1)
    monkeypatch.setattr(cache, "_in_use", set())
    entry(4)
    assert sorted(path.name.lstrip("0") for path in root.glob("tokens/*")) == ["1", "3", "4", "mine"]


@pytest.mark.slow
def test_damaged_programs_are_compiled_once_more_and_not_for_ever(root, trained, monkeypatch):
    def generate():
        return finish(start("generate", [f"--model={trained}", "--prompt=the", "--max_new_tokens=4"]))

    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    expected = generate()
    for path in root.glob("compiled/*"):
        DAMAGE["cut"](path)
    out, said = generate()
    assert out == expected[0] and "JAXLM_CACHE" in said and "UserWarning" not in said
    assert generate() == expected
