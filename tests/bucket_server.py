"""moto's S3 server on 127.0.0.1, behind a layer that records requests and can fail them.

The layer also gives moto the two headers of GCS's conditional writes, so that gs:// can be tried.
"""

import contextlib
import io
import logging
import threading
import urllib.parse
import urllib.request
import uuid

import pytest

SECRET = "dummy-secret-that-no-file-may-hold"


def environment(port):
    """Dummy credentials, and every address that a client might ask is that port of 127.0.0.1."""
    host = f"127.0.0.1:{port}"
    urls = ("AWS_ENDPOINT_URL", "AWS_METADATA_ENDPOINT", "GOOGLE_BASE_URL")
    return {
        **dict.fromkeys(urls, f"http://{host}"),
        **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_IP", "GCE_METADATA_ROOT"), host),
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_EC2_METADATA_DISABLED": "true",
        "GOOGLE_BEARER_TOKEN": SECRET,
        "NO_PROXY": "127.0.0.1",
    }


NO_CLOUD = {name: value for name, value in environment(0).items() if name != "NO_PROXY"}  # none can listen on 0


class Server:
    def __init__(self):
        from moto.server import create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._moto, self._lock = create_backend_app("s3"), threading.Lock()
        self._http = make_server("127.0.0.1", 0, self._answer, threaded=True)
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        self.env = environment(self._http.port)
        self.requests = []  # (method, key)
        # Each is called with those two. A status that `before` or `after` returns is the answer.
        self.before = self.after = lambda method, key: None
        self.name = f"bucket-{uuid.uuid4().hex[:8]}"
        self.url = f"s3://{self.name}"
        request = urllib.request.Request(f"{self.env['AWS_ENDPOINT_URL']}/{self.name}", method="PUT")
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).close()

    def put(self, key, content):
        self._backend.put_object(self.name, key, content)

    def delete(self, key):
        self._backend.delete_object(self.name, key)

    def objects(self, prefix=""):
        """Read from moto itself, not through jaxlm."""
        with self._lock:
            keys = self._backend.get_bucket(self.name).keys
            return {key.removeprefix(prefix): keys[key].value for key in list(keys) if key.startswith(prefix)}

    def download(self, prefix, folder):
        for name, content in self.objects(f"{prefix}/").items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        return folder

    def close(self):
        self._http.shutdown()
        self._http.server_close()

    @property
    def _backend(self):
        from moto.s3.models import s3_backends

        return s3_backends["123456789012"]["aws"]

    def _answer(self, environ, start_response):
        from werkzeug.wrappers import Request, Response

        request = Request(environ)
        body = request.get_data()  # raises if the client was killed while it sent
        call = request.method, request.path.removeprefix(f"/{self.name}").lstrip("/")
        self.requests.append(call)
        environ["wsgi.input"] = io.BytesIO(body)
        environ["RAW_URI"] = urllib.parse.quote(request.path)  # GCS's client escapes more than moto expects
        if generation := request.headers.get("x-goog-if-generation-match"):
            environ |= {"HTTP_IF_NONE_MATCH": "*"} if generation == "0" else {"HTTP_IF_MATCH": f'"{generation}"'}
        if not (status := self.before(*call)):
            with self._lock:  # moto checks a condition and writes in two steps
                response = Response.from_app(self._moto, environ, buffered=True)
            if tag := response.headers.get("ETag"):
                response.headers["x-goog-generation"] = tag.strip('"')
            status = self.after(*call)
        if status:
            response = Response(f"<Error><Code>Injected</Code><Token>{SECRET}</Token></Error>", status)
        return response(environ, start_response)


@pytest.fixture
def s3(monkeypatch):
    """A server with one empty bucket, to which s3:// and gs:// both lead."""
    pytest.importorskip("obstore")
    pytest.importorskip("moto")
    with contextlib.closing(Server()) as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        yield server
