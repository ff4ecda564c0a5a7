import errno
import os
import subprocess
import sys

import filelock
import pytest

from jaxlm.errors import UserError
from jaxlm.util import cache
from tests.helpers import plan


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


# A command that compiles, and prints its result and where XLA would keep its autotuning results.
COMPILING = """
import sys
from jaxlm import cli
from jaxlm.util import process

def body(argv):
    import jax
    from jax.extend.backend import get_compile_options

    getattr(process, argv[0])()
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    print([int(jax.jit(lambda x: x * i)(7)) for i in range(int(argv[1]))])
    options = get_compile_options(1, 1)  # its parts do not keep it alive
    print(options.executable_build_options.debug_options.xla_gpu_per_fusion_autotune_cache_dir or "nowhere")

(cli.command(body) if sys.argv[1] == "cache_compilations" else body)(sys.argv[1:])
"""


def compiling(setup="cache_compilations", programs=3, **settings):
    """XLA's folder and standard error, from a process whose results were right."""
    env = {name: value for name, value in os.environ.items() if "CACHE" not in name or name == "JAXLM_CACHE"}
    command = [sys.executable, "-c", COMPILING, setup, str(programs)]
    done = subprocess.run(command, env=env | settings, capture_output=True, text=True, check=True)
    results, folder = done.stdout.splitlines()
    assert results == str(list(range(0, 7 * programs, 7)))
    return folder, done.stderr


@pytest.mark.slow
def test_compiled_programs_keep_to_their_limit_and_damaged_ones_are_not_used(root):
    compiling(programs=20, JAXLM_CACHE_GB="2e-4")
    programs = list(root.glob("programs/*-cache"))
    assert 0 < len(programs) < 20 and sum(path.stat().st_size for path in programs) <= 20_000
    for path in programs:
        DAMAGE["cut"](path)
    assert "Error reading" in compiling(programs=20)[1]


def test_programs_that_cannot_be_kept_cost_one_warning(root):
    root.write_text("a file in its place")
    folder, said = compiling()
    assert folder == "nowhere" and said.count("Warning") == said.count("JAXLM_CACHE") == 1


@pytest.mark.parametrize("setup", ["cache_compilations", "avoid_unwritable_xla_caches"])
def test_xla_is_not_given_a_users_cache_that_it_cannot_write(setup, root):
    root.write_text("a file in its place")
    assert compiling(setup, JAX_COMPILATION_CACHE_DIR=str(root / "own"))[0] == "nowhere"


def test_the_python_interface_leaves_xla_a_cache_that_it_can_write(root):
    assert compiling("avoid_unwritable_xla_caches", JAX_COMPILATION_CACHE_DIR=str(root))[0].startswith(str(root))
