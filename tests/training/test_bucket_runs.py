"""Workdirs in a bucket, on an S3 server on 127.0.0.1. The oracle is an unbroken run on a disk."""

import contextlib
import json
import os
import random
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import jaxlm
from jaxlm import convert, hybridize, report, sweep
from jaxlm import train as train_command
from jaxlm.errors import TrainingError, UserError
from jaxlm.store import mirror, orbax_io, seal
from jaxlm.store.lease import Lease
from jaxlm.store.metrics import read_metrics
from jaxlm.util import buckets
from jaxlm.util.files import cache_dir
from tests.bucket_server import SECRET
from tests.helpers import assert_same_run, finish, train, train_flags

slow = pytest.mark.slow
OFTEN = {"train__save_every": 1, "train__keep": 1}


@pytest.fixture(autouse=True)
def impatient(monkeypatch, tmp_path):
    monkeypatch.setenv("JAXLM_LEASE_SECONDS", "30")
    monkeypatch.setattr(mirror, "_PATIENCE", 0)
    monkeypatch.chdir(tmp_path)
    yield
    assert not [*tmp_path.glob("s3:*"), *tmp_path.glob("gs:*")]


def upload(s3, folder, prefix):
    for path in folder.rglob("*"):
        if path.is_file():
            s3.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())
    return f"{s3.url}/{prefix}"


def steps_in(objects, name=".+"):
    return {int(found[1]) for key in objects if (found := re.fullmatch(rf"checkpoints/(\d+)/{name}", key))}


def logits(model):
    return np.asarray(jaxlm.load(model).logits([[1, 2, 3]]))


def take_lease(s3):
    s3.put("run/lease.json", json.dumps({"holder": "successor", "seconds": 0.1}).encode())


@pytest.mark.parametrize("scheme", ["s3", pytest.param("gs", marks=slow)])
def test_a_run_pauses_and_resumes_in_a_bucket(scheme, s3, trained, text_file, tmp_path, capsys):
    url = f"{scheme}://{s3.name}/run"
    s3.put("run/notes.txt", b"the user's")
    flags = train_flags("tiny", url, text_file, **OFTEN)
    assert train_command.main([*flags, "--stop_after=2"]) == 0
    s3.put("run/checkpoints/3/state/left-by-a-kill", b"x")
    s3.put("run/checkpoints/3/state/manifest.ocdbt", b"x")
    assert train_command.main(flags) == 0
    out, err = capsys.readouterr()
    assert "Resuming from step 2" in err and "damaged" not in err and "Waiting" not in err
    assert f"The model is in {url}/model" in out

    copy, objects = s3.download("run", tmp_path / "copy"), s3.objects("run/")
    assert_same_run(trained, copy)
    assert steps_in(objects) == {6} and seal.damage(copy / "checkpoints/6") is None
    assert {"notes.txt", "report.html"} <= objects.keys()
    assert not any(SECRET.encode() in content for content in objects.values())
    assert not any(cache_dir("workdirs").glob(".staging*"))
    with pytest.raises(UserError, match=f"^{url} holds a different run"):
        train("tiny", url, text_file, seed=7)


def test_a_run_that_was_copied_to_a_bucket_opens_by_each_of_its_names(s3, trained, tmp_path):
    url, expected = upload(s3, trained, "run"), logits(trained)
    np.testing.assert_array_equal(logits(url), expected)
    assert not any("/state/" in key for _, key in s3.requests)
    export = upload(s3, trained / "model", "export")
    for model in (f"{url}/model/", f"{url}/checkpoints/6", export, f"{export}/model.safetensors"):
        np.testing.assert_array_equal(logits(model), expected)
    assert jaxlm.load(url)._run_data() == jaxlm.load(trained)._run_data() is not None
    assert report.main([url, str(trained)]) == 0 and "2 runs" in Path("report.html").read_text()
    for wrong, message in [("run/checkpoints/5", "no checkpoint 5"), ("absent", "no model or workdir at")]:
        with pytest.raises(UserError, match=message):
            jaxlm.load(f"{s3.url}/{wrong}")


def test_commands_that_take_no_url_refuse_one(s3, trained, capsys):
    url = f"{s3.url}/run"
    assert sweep.main(["--config=tiny", f"--workdir={url}"]) == 2
    assert hybridize.main([f"--model={trained}", "--data=x", f"--workdir={url}"]) == 2
    assert convert.main([f"--model={trained}", f"--output={url}"]) == 2
    assert train_command.main(["--config=tiny", "--workdir=az://bucket/run"]) == 2
    assert capsys.readouterr().err.count("not a URL") == 4 and not s3.objects()


def test_a_live_lease_refuses_and_a_dead_one_is_waited_out(s3, monkeypatch):
    monkeypatch.setenv("JAXLM_LEASE_SECONDS", "0.6")
    url = f"{s3.url}/run"
    with (first := Lease(url)).held():
        left_by_a_kill = s3.objects()["run/lease.json"]
        with pytest.raises(UserError, match="Another trainer is using"), Lease(url).held():
            pass
        first.check()
    s3.put("run/lease.json", left_by_a_kill)
    began = time.monotonic()
    with Lease(url).held():
        assert time.monotonic() - began > 0.6
        with pytest.raises(TrainingError, match="has taken over"):
            first.check()


def test_a_lease_is_taken_although_the_answer_was_lost_but_not_from_a_careless_server(s3):
    answers = [500]
    s3.after = lambda method, key: answers.pop() if method == "PUT" and answers else None
    with (lease := Lease(f"{s3.url}/run")).held():
        lease.check()
    s3.before = lambda method, key: s3.delete(key) if method == "PUT" else None  # so every creation succeeds
    with pytest.raises(UserError, match="ignores conditional writes"), Lease(f"{s3.url}/other").held():
        pass


@pytest.mark.parametrize("name", ["metrics.jsonl", "checkpoints/2/seal.json", "model/model.safetensors"])
def test_a_stalled_trainer_neither_overwrites_nor_prunes(name, s3, text_file):
    """It stalls in a write, after checking its lease. Meanwhile a successor writes that object."""
    seen = {}

    def stall(method, key):
        if (method, key) == ("PUT", f"run/{name}") and steps_in(s3.objects("run/"), "seal.json") - {0} and not seen:
            take_lease(s3)
            s3.put(key, b"the successor's")
            seen.update(s3.objects("run/"))

    s3.before = stall
    with pytest.raises(TrainingError, match=f"Another trainer has taken over {s3.url}/run"):
        train("tiny", f"{s3.url}/run", text_file, train__export="last", **OFTEN)
    after = s3.objects("run/")
    assert after[name] == b"the successor's" and after["lease.json"] == seen["lease.json"]
    assert after.keys() >= seen.keys()


@slow
def test_the_bucket_can_be_resumed_after_each_request(s3, trained, text_file, tmp_path, monkeypatch):
    """Every seal has its arrays and its metrics, and none goes before a newer one is there."""
    monkeypatch.setattr(mirror, "PART_BYTES", 5 * 2**10)  # so that some go by the multipart path
    states = []
    s3.after = lambda method, key: states.append(s3.objects("run/")) if method in ("PUT", "POST", "DELETE") else None
    train("tiny", f"{s3.url}/run", text_file, **OFTEN)
    s3.after = lambda method, key: None
    states = [x for x in states if steps_in(x)]
    newest = [max(steps_in(x, "seal.json"), default=-1) for x in states]
    assert newest == sorted(newest) and newest[-1] == 6
    for objects, latest in zip(states, newest):
        assert json.loads(objects["metrics.jsonl"].splitlines()[-1])["step"] >= latest
        for step in steps_in(objects, "seal.json"):
            sealed = json.loads(objects[f"checkpoints/{step}/seal.json"])
            assert {f"checkpoints/{step}/{name}" for name in sealed["files"]} <= objects.keys()
            assert sealed["progress"]["best_step"] in steps_in(objects, "seal.json") or step < latest
    for i, objects in enumerate(states[:: len(states) // 4]):
        for name, content in objects.items():
            if name != "lease.json":
                s3.put(f"{i}/{name}", content)
        train("tiny", f"{s3.url}/{i}", text_file, **OFTEN)
        assert_same_run(trained, s3.download(str(i), tmp_path / str(i)))


def test_a_multipart_upload_does_not_appear_once_the_lease_is_lost(s3, monkeypatch):
    monkeypatch.setattr(mirror, "_LARGEST_WRITE", 0)
    monkeypatch.setattr(buckets, "PART_BYTES", 5 * 2**20)  # the least that S3 takes
    content = np.random.default_rng(0).bytes(11 * 2**20)
    with mirror.mirrored(f"{s3.url}/run") as copy:
        (copy.folder / "report.html").write_bytes(content)
        copy.upload()
        assert s3.requests.count(("PUT", "run/report.html")) == 3
        (copy.folder / "report.html").write_bytes(content[::-1])
        s3.after = lambda method, key: take_lease(s3) if method == "POST" else None  # which begins the upload
        with pytest.raises(TrainingError, match="has taken over"):
            copy.upload()
    assert s3.objects()["run/report.html"] == content


def test_training_goes_on_through_an_outage(s3, trained, text_file, tmp_path, capsys):
    s3.before = lambda method, key: 503 if re.match(r"run/checkpoints/[234]/state", key) else None
    train("tiny", f"{s3.url}/run", text_file, **OFTEN)
    err = capsys.readouterr().err
    assert "An upload failed" in err and SECRET not in err
    assert_same_run(trained, s3.download("run", tmp_path / "copy"))


@slow
def test_an_outage_to_the_end_leaves_two_ways_to_go_on(s3, trained, text_file, tmp_path):
    url = f"{s3.url}/run"
    s3.before = lambda method, key: 503 if re.match(r"run/checkpoints/[345]/seal", key) else None
    with pytest.raises(TrainingError, match="The last upload failed") as caught:
        train("tiny", url, text_file, stop_after=5, **OFTEN)
    assert max(steps_in(s3.objects("run/"), "seal.json")) == 2
    kept = Path(re.search(r"kept in (\S+),", str(caught.value))[1])
    assert (kept / "checkpoints/5").exists()
    s3.before = lambda method, key: None
    for workdir in (kept, url):
        train("tiny", workdir, text_file, **OFTEN)
    assert_same_run(trained, kept)
    assert_same_run(trained, s3.download("run", tmp_path / "copy"))


def test_what_was_not_uploaded_is_kept_after_any_error(s3, capsys):
    s3.before = lambda method, key: 503 if key == "run/metrics.jsonl" else None
    with pytest.raises(ZeroDivisionError), mirror.mirrored(f"{s3.url}/run") as copy:
        (copy.folder / "metrics.jsonl").write_text("{}")
        copy.try_upload()
        raise ZeroDivisionError
    assert Path(re.search(r"kept in\s(\S+),", capsys.readouterr().err)[1], "metrics.jsonl").read_text() == "{}"


def test_another_tools_checkpoints_are_left_alone(s3, text_file):
    s3.put("run/checkpoints/1/theirs.pt", b"weights")
    with pytest.raises(UserError, match="has checkpoints but no config"):
        train("tiny", f"{s3.url}/run", text_file)
    assert s3.objects()["run/checkpoints/1/theirs.pt"] == b"weights"


@slow
def test_a_damaged_checkpoint_gives_way_to_the_one_before(s3, trained, text_file, tmp_path, capsys):
    url, changes = f"{s3.url}/run", {"train__save_every": 1, "train__keep": 3}
    train("tiny", url, text_file, stop_after=5, **changes)
    s3.put("run/checkpoints/5/state/manifest.ocdbt", b"flipped")
    s3.requests.clear()
    train("tiny", url, text_file, **changes)
    assert "Resuming from step 4" in capsys.readouterr().err
    assert not any(key.startswith("run/checkpoints/3/state") for method, key in s3.requests if method == "GET")
    copy = s3.download("run", tmp_path / "copy")
    assert_same_run(trained, copy)
    assert seal.damage(copy / "checkpoints/5") is None and (copy / "checkpoints/5.damaged").exists()


@slow
@pytest.mark.parametrize("key", ["model__pretrained", "objective__teacher"])
def test_a_base_or_a_teacher_in_a_bucket_is_found_again_from_another_machine(key, s3, pairs_file, tmp_path):
    more = {"model__lora_rank": 2} if key == "model__pretrained" else {"objective__name": "distill"}
    train("gpt2", tmp_path / "base", pairs_file, train__steps=1)
    base, url = upload(s3, tmp_path / "base", "base"), f"{s3.url}/run"
    train("gpt2", tmp_path / "whole", pairs_file, **{key: str(tmp_path / "base")}, **more)
    for stop in (3, None):
        train("gpt2", url, pairs_file, stop_after=stop, **{key: base}, **more)
        shutil.rmtree(cache_dir("buckets"))
    assert_same_run(tmp_path / "whole", s3.download("run", tmp_path / "copy"))
    published = [*tmp_path.glob("copy/model/*"), *tmp_path.glob("copy/adapter/*")]
    assert not [path for path in published if s3.name.encode() in path.read_bytes()]
    for part in ["checkpoints/6", *(["adapter"] if key == "model__pretrained" else [])]:
        np.testing.assert_array_equal(logits(f"{url}/{part}"), logits(tmp_path / "whole" / part))
        shutil.rmtree(cache_dir("buckets"))


@slow
def test_a_local_run_does_not_import_the_bucket_library():
    program = "import sys, jaxlm.train, jaxlm.store.mirror, jaxlm.store.copies; sys.exit('obstore' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], cwd=Path(jaxlm.__file__).parents[1]).returncode == 0


@contextlib.contextmanager
def two_hosts(flags, disks):
    """Each has a new, empty disk as its home, cache, temporary folder and working directory."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        joining = [f"--coordinator=127.0.0.1:{probe.getsockname()[1]}", "--num_processes=2"]
    hosts = []
    try:
        for i in range(2):
            (disk := disks / str(i)).mkdir(parents=True)
            env = os.environ | dict.fromkeys(("HOME", "JAXLM_CACHE", "TMPDIR"), str(disk))
            env["PYTHONPATH"] = str(Path(jaxlm.__file__).parents[1])
            del env["JAX_COMPILATION_CACHE_DIR"]
            command = [sys.executable, "-m", "jaxlm.train", *flags, *joining, f"--process_id={i}"]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            hosts.append(subprocess.Popen(command, env=env, cwd=disk, **pipes))
        yield hosts
    finally:
        for host in hosts:
            host.kill()
            print(host.communicate()[1] if sys.exception() else "", end="")
        shutil.rmtree(disks)


def arrays_of(checkpoint):
    return orbax_io.read(checkpoint / "state", orbax_io.shapes(checkpoint / "state"), on_host=True)


def kill_at(moment, hosts, s3, rng):
    """Kills one host, and the other a little later."""
    victim, has_come = rng.choice(hosts), threading.Event()
    counted = {"starting": ("GET", "run/"), "uploading": ("PUT", "run/checkpoints/"), "training": ("PUT", "run/check")}
    wanted, prefix = counted[moment]
    left = iter(range(rng.randrange(8 if moment == "starting" else 40), -1, -1))

    def watch(method, key):
        if method == wanted and key.startswith(prefix) and next(left, None) == 0:
            if moment == "uploading":  # before it has its answer
                hosts[0].kill()
            has_come.set()

    setattr(s3, rng.choice(["before", "after"]), watch)
    assert has_come.wait(120)
    if moment != "uploading":
        time.sleep(rng.random())
        victim.kill()
    time.sleep(rng.random() / 4)
    s3.before = s3.after = lambda method, key: None


@slow
@pytest.mark.usefixtures("unoptimised_subprocesses")
def test_two_hosts_with_separate_disks_survive_kills(s3, documents_file, tmp_path, monkeypatch):
    """With FSDP, so that each host holds shards that the other lacks. KILLS=20 is the long form."""
    kills, rng = int(os.environ.get("KILLS", 2)), random.Random(int(os.environ.get("SEED", 0)))
    monkeypatch.setenv("JAXLM_LEASE_SECONDS", "3")
    steps = 16 + 10 * kills
    changes = {"parallel__fsdp": 2, "train__steps": steps, "train__save_every": 2, "train__eval_every": 6}

    def complete(flags):
        with two_hosts(flags, tmp_path / "disks") as hosts:
            for host in hosts:
                finish(host, timeout=300)

    complete(train_flags("mingru", tmp_path / "unbroken", documents_file, **changes))
    s3.put("data/documents.jsonl", documents_file.read_bytes())
    flags = train_flags("mingru", f"{s3.url}/run", f"{s3.url}/data/*.jsonl", **changes)
    for i in range(kills):
        moment = ("uploading", "training", "uploading", "training", "starting")[i % 5]
        with two_hosts(flags, tmp_path / "disks") as hosts:
            kill_at(moment, hosts, s3, rng)
        objects = s3.objects("run/")
        sealed = steps_in(objects, "seal.json")
        print(f"Killed while {moment}: sealed {sorted(sealed)}, unsealed {sorted(steps_in(objects) - sealed)}")
        assert steps not in sealed
    complete(flags)

    copy = s3.download("run", tmp_path / "copy")
    assert_same_run(tmp_path / "unbroken", copy)
    assert len(read_metrics(copy)) == steps + 1
    np.testing.assert_equal(*(arrays_of(x / f"checkpoints/{steps}") for x in (tmp_path / "unbroken", copy)))
    assert steps_in(s3.objects("run/")) == {int(x.name) for x in (tmp_path / "unbroken/checkpoints").glob("[0-9]*")}


@slow
@pytest.mark.usefixtures("unoptimised_subprocesses")
def test_both_hosts_stop_when_the_lease_is_lost(s3, text_file, tmp_path):
    s3.after = lambda method, key: take_lease(s3) if (method, key) == ("PUT", "run/checkpoints/1/seal.json") else None
    with two_hosts(train_flags("tiny", f"{s3.url}/run", text_file, **OFTEN), tmp_path / "disks") as hosts:
        first, second = (finish(host, 1, timeout=120)[1] for host in hosts)
    assert "has taken over" in first and "The first host could not save" in second
