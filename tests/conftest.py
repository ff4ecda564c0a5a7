import importlib.metadata
import os
import tempfile

import pytest

from tests.bucket_server import NO_CLOUD
from tests.bucket_server import s3 as s3
from tests.stand_in_hub import hub as hub

# Before JAX and the Hugging Face libraries are imported. Subprocesses inherit it all.
_CACHE = tempfile.TemporaryDirectory(prefix="jaxlm-tests-")
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAXLM_CACHE"] = _CACHE.name
os.environ["HF_DATASETS_CACHE"] = f"{_CACHE.name}/datasets"
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", f"{_CACHE.name}/compiled")
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"
os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
# No test may reach a real bucket, or ask a cloud's metadata address for credentials.
for _name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "GCE_"))]:
    del os.environ[_name]
os.environ |= NO_CLOUD


_HAS_OLD_EMITTERS = importlib.metadata.version("jax").startswith("0.10.")  # a later XLA aborts on their flag
# Tests of tiny models spend most of their time compiling, unless they skip LLVM's optimiser.
UNOPTIMISED = "--xla_backend_optimization_level=0" + " --xla_cpu_use_fusion_emitters=false" * _HAS_OLD_EMITTERS


def pytest_configure(config):
    if config.option.markexpr == "not slow":  # the slow tests compile as a user's run does
        os.environ.setdefault("XLA_FLAGS", UNOPTIMISED)
    if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
        # Idle threads spin, and would starve the other workers. So each worker gets cores of its own.
        cores, count = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
        os.sched_setaffinity(0, cores[int(worker.removeprefix("gw")) % count :: count] or cores)


def pytest_runtest_setup(item):
    from jaxlm.parallel.idle_gpu import installed_cuda

    if item.get_closest_marker("gpu_compiler") and not installed_cuda():
        pytest.skip("needs the gpu extra, but no GPU")


@pytest.fixture
def unoptimised_subprocesses(monkeypatch):
    import jax

    jax.devices()  # this process reads its own flags now
    monkeypatch.setenv("XLA_FLAGS", UNOPTIMISED)


@pytest.fixture(autouse=True)
def offline(request, monkeypatch):
    """Only slow tests may reach the Hub."""
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    from tests.helpers import sentences

    path = tmp_path_factory.mktemp("data") / "text.txt"
    path.write_text("\n".join(sentences(150)))
    return path


@pytest.fixture(scope="session")
def documents_file(tmp_path_factory):
    from tests.helpers import sentences, write_jsonl

    return write_jsonl(tmp_path_factory.mktemp("data") / "documents.jsonl", sentences(60))


@pytest.fixture(scope="session")
def pairs_file(tmp_path_factory):
    from tests.helpers import sentences, write_jsonl

    rows = [{"prompt": text, "completion": text.split()[1]} for text in sentences(60, most=4)]
    return write_jsonl(tmp_path_factory.mktemp("data") / "pairs.jsonl", rows)


@pytest.fixture(scope="session")
def trained(text_file, tmp_path_factory):
    """The workdir of a finished run. Do not change it."""
    from tests.helpers import train

    workdir = tmp_path_factory.mktemp("trained") / "run"
    train("tiny", workdir, text_file)
    return workdir


@pytest.fixture(params=["cpu", "gpu"])
def platform(request, monkeypatch):
    """Operations take the form that they have there. It all runs on this CPU."""
    monkeypatch.setattr("jax.default_backend", lambda: request.param)
    return request.param
