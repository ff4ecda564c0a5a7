"""A Hub on 127.0.0.1 for the real `datasets` and `huggingface_hub`. Tests ask for the `hub` fixture."""

import dataclasses
import hashlib
import http.server
import io
import json
import re
import socket
import threading
import time
import types
import urllib.parse

import pytest

_API = re.compile(
    r"/api/(?P<kind>datasets|models)/(?P<name>[^/]+/[^/]+)(/(?P<verb>[^/]+)/(?P<revision>[^/]+))?/?(?P<path>.*)"
)
_FILE = re.compile(r"/((?P<kind>datasets)/)?(?P<name>[^/]+/[^/]+)/(?P<verb>resolve)/(?P<revision>[^/]+)/(?P<path>.+)")


def jsonl(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts)


def parquet(texts):
    import pyarrow
    import pyarrow.parquet

    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"text": pyarrow.array(texts, pyarrow.string())}), file)
    return file.getvalue()


def card(**metadata):
    """A README.md with this front matter. JSON is YAML."""
    return f"---\n{json.dumps(metadata)}\n---\n"


@dataclasses.dataclass
class Fault:
    pattern: str
    status: int
    times: float
    headers: dict


class StandInHub(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}  # (kind, name) -> revision -> (commit, files)
        self.gated = set()  # names
        self.faults = []
        self.requests = []  # each one's path
        self.downloads = []  # the path in its repository of each file whose content was sent
        self.waits = []  # seconds that the clients would have slept
        self.strays = []  # other hosts that a client tried to reach, and was kept from

    def publish(self, name, files, kind="datasets"):
        """Makes `files` (path -> text or bytes) the whole of a new commit on main, and returns the commit."""
        files = {path: data.encode() if isinstance(data, str) else data for path, data in files.items()}
        commit = hashlib.sha1(repr((name, files)).encode()).hexdigest()
        revisions = self.repositories.setdefault((kind, name), {})
        revisions["main"] = revisions[commit] = commit, files
        return commit

    def fail(self, status, times=float("inf"), pattern="", headers=None):
        """The next requests that match, as "GET /path", get this status. With 0, the connection is dropped."""
        self.faults.append(Fault(pattern, status, times, headers or {}))


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        url = urllib.parse.urlsplit(self.path)
        hub.requests.append(url.path)
        for fault in hub.faults:
            if fault.times > 0 and re.search(fault.pattern, f"{self.command} {url.path}"):
                fault.times -= 1
                return self._send(fault.status, headers=fault.headers) if fault.status else None
        asked = _API.fullmatch(url.path) or _FILE.fullmatch(url.path)
        revisions = asked and hub.repositories.get((asked["kind"] or "models", asked["name"]))
        if not revisions:
            return self._refuse(404, "RepoNotFound")
        if (asked["revision"] or "main") not in revisions:
            return self._refuse(404, "RevisionNotFound")
        commit, files = revisions[asked["revision"] or "main"]
        path = urllib.parse.unquote(asked["path"])
        if asked["verb"] == "resolve":
            if asked["name"] in hub.gated and path != "README.md":
                return self._refuse(401, "GatedRepo")
            return self._file(commit, files, path)
        entries = _entries(files)
        if asked["verb"] == "tree":
            return self._tree(entries, path, recursive="recursive=true" in url.query.lower())
        if asked["verb"] == "paths-info":
            return self._json([entries[x] for x in urllib.parse.parse_qs(body)["paths"] if x in entries])
        return self._json({"id": asked["name"], "sha": commit, "siblings": [{"rfilename": x} for x in files]})

    do_HEAD = do_POST = do_GET

    def _tree(self, entries, folder, recursive):
        if folder and entries.get(folder, {}).get("type") != "directory":
            return self._refuse(404, "EntryNotFound")
        prefix = f"{folder}/" if folder else ""
        inside = [path for path in entries if path.startswith(prefix)]
        return self._json([entries[path] for path in inside if recursive or "/" not in path.removeprefix(prefix)])

    def _file(self, commit, files, path):
        headers = {"X-Repo-Commit": commit}
        if path not in files:
            return self._send(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        data = files[path]
        headers["ETag"] = f'"{hashlib.sha1(data).hexdigest()}"'
        if self.command == "GET":
            self.server.downloads.append(path)
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if span is None:
            return self._send(200, data, headers)
        first = int(span[1])
        part = data[first : int(span[2] or len(data)) + 1]
        return self._send(206, part, headers | {"Content-Range": f"bytes {first}-{first + len(part) - 1}/{len(data)}"})

    def _json(self, value):
        self._send(200, json.dumps(value).encode(), {"Content-Type": "application/json"})

    def _refuse(self, status, code):
        self._send(status, headers={"X-Error-Code": code})

    def _send(self, status, data=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def log_message(self, *arguments):
        pass


def _entries(files):
    entries = {}
    for path, data in sorted(files.items()):
        for slash in re.finditer("/", path):
            folder = path[: slash.start()]
            entries[folder] = {"type": "directory", "path": folder, "oid": "0" * 40}
        entries[path] = {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
    return entries


def set_offline(monkeypatch, offline=True):
    """As HF_HUB_OFFLINE would, had it been set before the libraries were imported."""
    monkeypatch.setenv("HF_HUB_OFFLINE", str(int(offline)))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", offline)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", offline)


@pytest.fixture
def hub(offline, monkeypatch, tmp_path_factory):
    """An empty Hub, cold caches, no token, and retries that record their waits instead of sleeping."""
    import datasets
    import huggingface_hub
    from huggingface_hub import constants

    server = StandInHub()
    home = tmp_path_factory.mktemp("hf")
    _allow_only(server, monkeypatch)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(home / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", server.url)
    monkeypatch.setattr(datasets.config, "HF_ENDPOINT", server.url)
    monkeypatch.setattr(
        datasets.config, "HUB_DATASETS_URL", server.url + "/datasets/{repo_id}/resolve/{revision}/{path}"
    )
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", home / "datasets")
    monkeypatch.setattr(datasets.config, "DOWNLOADED_DATASETS_PATH", home / "datasets/downloads")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)  # counted on another host
    monkeypatch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)  # the dataset viewer is another host too
    clock = types.SimpleNamespace(**vars(time) | {"sleep": server.waits.append})
    for module in ("huggingface_hub.utils._http", "datasets.utils.file_utils"):
        monkeypatch.setattr(f"{module}.time", clock)
    set_offline(monkeypatch, False)

    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()
    huggingface_hub.HfFileSystem.clear_instance_cache()
    assert server.strays == []


def _allow_only(server, monkeypatch):
    """Any other address is refused before it is even looked up. The libraries may swallow that, so it is recorded."""
    import huggingface_hub

    look_up = socket.getaddrinfo

    def guarded(host, port, *arguments, **options):
        if (host, port) != server.server_address:
            server.strays.append((host, port))
            raise OSError(f"{host}:{port} is not the stand-in.")
        return look_up(host, port, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    huggingface_hub.close_session()  # its open connections need no look-up
