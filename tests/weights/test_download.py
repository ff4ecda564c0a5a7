import json
import sys

import huggingface_hub
import pytest

import jaxlm
from jaxlm.errors import UserError, require
from jaxlm.weights.download import download
from tests.stand_in_hub import set_offline

NAME = "harbour/pilot"
MODEL = {"config.json": "{}", "model.safetensors": "weights"}
ADAPTER = {"adapter_config.json": '{"r": 2}', "adapter_model.safetensors": "low rank"}
TOKENIZER = [
    "tokenizer_config.json",
    "vocab.txt",
    "merges.txt",
    "bpe.codes",
    "spiece.model",
    "source.spm",
    "chat_template.jinja",
    "additional_chat_templates/tools.jinja",
]


def publish(hub, files, extra=()):
    return hub.publish(NAME, files | {path: path for path in extra}, kind="models")


def fetched(check=lambda folder: None):
    folder = download(NAME, check)
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def index(*shards):
    return json.dumps({"weight_map": {f"layer{i}": shard for i, shard in enumerate(shards)}})


def test_every_tokenizer_file_comes_and_one_format_of_weights(hub):
    unwanted = ["pytorch_model.bin", "predictions.txt", "onnx/config.json", "checkpoint-5/model.safetensors"]
    publish(hub, MODEL, TOKENIZER + unwanted)
    assert fetched() == {*MODEL, *TOKENIZER}


def test_an_exported_model_opens_from_the_hub(hub, trained):
    publish(hub, {path.name: path.read_bytes() for path in (trained / "model").iterdir()})
    assert (jaxlm.load(NAME).logits([[1, 2]]) == jaxlm.load(trained).logits([[1, 2]])).all()


@pytest.mark.parametrize("base", [{}, MODEL, {"config.json": "{}"}])
def test_an_adapter_comes_with_or_without_its_base(base, hub):
    publish(hub, base | ADAPTER, ["adapter_model.bin", "vocab.txt"])
    assert fetched() == {*base, *ADAPTER, "vocab.txt"}


def test_shards_come_from_the_commit_that_was_checked(hub):
    files = {"config.json": "{}", "model.safetensors.index.json": index("a[1].safetensors", "b.safetensors")}
    publish(hub, files, ["a[1].safetensors", "b.safetensors", "unlisted.safetensors"])
    assert fetched(lambda _: publish(hub, MODEL)) == {*files, "a[1].safetensors", "b.safetensors"}


@pytest.mark.parametrize(
    "files",
    [
        {"config.json": "{}"},
        {"config.json": "{}", "pytorch_model.bin.index.json": index("part.bin")},
        {"adapter_config.json": "{}"},
    ],
)
def test_weights_that_need_torch_are_refused_before_they_are_downloaded(files, hub, monkeypatch):
    weights = ["part.bin"] if len(files) > 1 else ["pytorch_model.bin", "adapter_model.bin"]
    publish(hub, files, weights)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(UserError, match="`torch` extra"):
        fetched()
    assert set(hub.downloads) == set(files)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: True)
    assert fetched() & set(weights)


def test_what_is_no_model_is_refused_at_once(hub):
    with pytest.raises(UserError, match="not found on the Hub"):
        fetched()
    publish(hub, {}, ["README.md", "model.safetensors"])
    with pytest.raises(UserError, match=r"no config\.json"):
        fetched()
    publish(hub, {"config.json": "{}"}, ["model.onnx"])
    with pytest.raises(UserError, match="has no weights"):
        fetched()
    publish(hub, MODEL)
    with pytest.raises(UserError, match="unsupported"):
        fetched(lambda _: require(False, "unsupported"))
    hub.gated.add(NAME)
    with pytest.raises(UserError, match=r"gated.*hf auth login"):
        fetched()
    assert hub.waits == [] and "model.safetensors" not in hub.downloads


@pytest.mark.parametrize("pattern", ["/tree/", "config.json", "GET .*safetensors"])
def test_the_client_waits_for_a_busy_hub(pattern, hub):
    publish(hub, MODEL)
    hub.fail(429, 2, pattern, {"Retry-After": "240"})
    assert fetched() == set(MODEL)
    assert max(hub.waits) >= 240


def test_a_hub_that_stays_down_is_named_as_the_cause(hub):
    publish(hub, MODEL)
    hub.fail(503)
    with pytest.raises(UserError, match=r"answered 503.*Try again later"):
        fetched()


@pytest.mark.parametrize("outage", ["offline", "down"])
def test_a_cache_with_the_weights_needs_no_hub(outage, hub, monkeypatch, capsys):
    publish(hub, MODEL, ["vocab.txt"])
    huggingface_hub.snapshot_download(NAME, allow_patterns=list(MODEL))  # as jaxlm 0.1 left it
    hub.fail(503)
    set_offline(monkeypatch, outage == "offline")
    assert fetched() == set(MODEL)
    assert "vocab.txt" in capsys.readouterr().err and hub.waits == []
