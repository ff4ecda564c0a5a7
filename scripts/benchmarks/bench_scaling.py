"""How starting, resuming and memory grow with the data. Linux only.

By default it compares 200 MB of token shards with 20 GB, and times their batches on one core. The shards are written
under $TMPDIR and deleted afterwards. "Cold" means that they have been dropped from the page cache, as they are before
each run. Given a text, it instead compares two corpora of documents drawn from its words, and shows whether memory
creeps in a long run. Private memory leaves out mapped files, which the system can drop at any time.
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import re
import resource
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import benchmarking
import numpy as np
from benchmarking import Comparison, Results, check, logged, train_flags

SMALL = {"model.d_model": 32, "model.d_ff": 64, "train.batch_size": 8, "train.sample_every": 0}
SHARD_TOKENS = 10**8  # as llm.c writes them: 200 MB each
VOCABULARY = 512  # a real one would hide the data's cost behind the model's
DOCUMENT_TOKENS = 700  # on average, about as in FineWeb
TIMED_TOKENS = 2**24
Found = dict[tuple[str, str], float]  # by work and unit


def watch(flags: list[str], folder: Path) -> Iterator[float]:
    """Runs the train command, and yields its private memory in MB as it goes."""
    silent: dict = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = benchmarking.start_python(flags, benchmarking.own_caches(folder), **silent)
    while process.poll() is None:
        if found := re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
            yield int(found[1]) * 1024 / 1e6
        time.sleep(0.02)
    check(process.returncode == 0, " ".join(flags))


def measure(work: str, flags: list[str], folder: Path) -> Found:
    def cpu_seconds() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    began, cpu_began = time.perf_counter(), cpu_seconds()
    memory = max(watch(flags, folder))
    return {
        (f"time, {work}", "s"): time.perf_counter() - began,
        (f"CPU time, {work}", "s"): cpu_seconds() - cpu_began,
        (f"private memory, {work}", "MB"): memory,
    }


def report(results: Results, found: dict[int, list[Found]]) -> None:
    """`found` has each round's measurements, by the megabytes of data."""
    (small, few), (large, many) = found.items()
    for key in few[0]:
        sides = [x[key] for x in few], [x[key] for x in many]
        results.add(Comparison(f"{key[0]}, {small:,} MB", f"the same, {large:,} MB", *sides, key[1]))


def write_shards(folder: Path, count: int) -> None:
    """In llm.c's format. Each has the same random documents, from another place on."""
    rng = np.random.default_rng(0)
    ids = rng.integers(VOCABULARY - 1, size=SHARD_TOKENS, dtype=np.uint16)
    ids[rng.integers(SHARD_TOKENS, size=SHARD_TOKENS // DOCUMENT_TOKENS)] = VOCABULARY - 1
    header = np.array([20240520, 1, SHARD_TOKENS] + [0] * 253, np.int32)
    folder.mkdir()
    for i in range(count):
        with (folder / f"train_{i:06}.bin").open("wb") as file:
            for part in (header, ids[i * 1000 :], ids[: i * 1000]):
                file.write(part.data)
            file.flush()
            os.fsync(file.fileno())  # pages that are not yet written cannot be dropped


def drop_from_page_cache(folder: Path) -> None:
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def batch_rates(shards: Path, settings: dict, length: int) -> Found:
    """The same batches twice: first from the disk, and then from the page cache."""
    from jaxlm.config import freeze, load_config
    from jaxlm.training.plan import make_plan

    config = freeze(load_config("tiny"), settings | {"data.seq_len": length, "train.batch_size": 64})
    data, found = make_plan(config).data, Found()
    drop_from_page_cache(shards)
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})  # the thread that makes the batches inherits this
    for cache in ("cold", "warm"):
        began, cpu_began = time.perf_counter(), time.process_time()
        with contextlib.closing(data.batches()) as batches:
            tokens = sum(x.inputs.size for x in itertools.islice(batches, TIMED_TOKENS // (64 * length)))
        work = f"{cache} batches, rows of {length:,}"
        found[work, "M tokens/s"] = tokens / 1e6 / (time.perf_counter() - began)
        found[work, "M tokens/CPU s"] = tokens / 1e6 / (time.process_time() - cpu_began)
    os.sched_setaffinity(0, cores)
    return found


def on_shards(args: argparse.Namespace, folder: Path) -> None:
    from jaxlm.data.text.tokenizer import EOS, Tokenizer
    from jaxlm.data.text.vocabulary import from_merges

    counts = 1, max(round(args.gigabytes * 1e9 / (2 * SHARD_TOKENS)), 2)
    needed = 1.1 * sum(counts) * 2 * SHARD_TOKENS
    check(shutil.disk_usage(folder).free > needed, f"{folder} needs {needed / 1e9:.0f} GB free")
    alphabet = {chr(0x4E00 + i): i for i in range(VOCABULARY - 1)}
    Tokenizer.from_backend(from_merges(alphabet, []), [EOS]).save(folder / "tokenizer")
    shared = SMALL | {"tokenizer.name": str(folder / "tokenizer"), "data.batching": "auto", "train.epochs": 1}
    settings = {count: shared | {"data.train": str(folder / f"{count}-shards")} for count in counts}
    for count in counts:
        write_shards(folder / f"{count}-shards", count)
    measure("compiling", [*train_flags("tiny:quick", folder / "first", settings[1]), "--stop_after=1"], folder)

    found = {200 * count: list[Found]() for count in counts}
    for turn, count in itertools.product(range(args.rounds), counts):
        flags = train_flags("tiny:quick", folder / f"run-{turn}-{count}", settings[count])
        found[200 * count].append(row := Found())
        for work, last_step in (("starting", 10), ("resuming", 20)):
            drop_from_page_cache(folder / f"{count}-shards")
            row |= measure(work, [*flags, f"--stop_after={last_step}"], folder)
    os.environ["JAXLM_CACHE"] = str(folder / "cache")
    for turn, count, length in itertools.product(range(args.rounds), counts, (1024, 256)):
        found[200 * count][turn] |= batch_rates(folder / f"{count}-shards", settings[count], length)
    report(Results(args), found)


def write_corpus(path: Path, words: list[str], megabytes: int) -> None:
    rng = random.Random(0)
    with path.open("w") as file:
        while file.tell() < megabytes * 1e6:
            file.write(json.dumps({"text": " ".join(rng.choices(words, k=rng.randint(50, 400)))}) + "\n")


def on_text(args: argparse.Namespace, root: Path) -> None:
    words, sizes = args.text.read_text(encoding="utf-8").split(), (args.megabytes, 10 * args.megabytes)
    found = {size: list[Found]() for size in sizes}
    early, late = [], []
    for turn in range(args.rounds):
        (folder := root / str(turn)).mkdir()
        for size in sizes:
            write_corpus(corpus := folder / f"{size}.jsonl", words, size)
            workdir = folder / f"run-{size}"
            flags = train_flags("mingru:quick", workdir, SMALL | {"data.train": corpus, "train.steps": 5000})
            preparing = measure("preparing", [*flags, "--dry_run"], folder)
            measure("compiling", [*flags, "--stop_after=200"], folder)
            found[size].append(preparing | measure("resuming", [*flags, "--stop_after=201"], folder))
        trace = [(logged(workdir, "step")[-1], memory) for memory in watch(flags, folder)]
        early.append(max(memory for step, memory in trace if 500 <= step < 1500))
        late.append(max(memory for step, memory in trace if 3900 <= step < 4900))
    report(results := Results(args), found)
    results.add(Comparison("private memory, steps 500 to 1,500", "steps 3,900 to 4,900", early, late, "MB"))


def main() -> None:
    flags = benchmarking.parser(__doc__, rounds=1)
    flags.add_argument("text", type=Path, nargs="?")
    flags.add_argument("--megabytes", type=int, default=20, help="The smaller corpus. The other is ten times it [20]")
    flags.add_argument("--gigabytes", type=float, default=20, help="The larger set of shards [20]")
    args = flags.parse_args()
    with tempfile.TemporaryDirectory() as name:
        (on_text if args.text else on_shards)(args, Path(name))


if __name__ == "__main__":
    main()
