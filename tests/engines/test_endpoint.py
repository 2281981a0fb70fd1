"""An endpoint's requests to a local server whose responses each test sets."""

import json
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest

from agerouter import Endpoint
from agerouter.errors import EndpointError
from agerouter.types.decoding import DecodingOptions
from agerouter.types.hypothesis import AudioChunk

DEFAULT_RESPONSE = (200, {}, "Hello.")  # status, headers and text


class MockHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.requests.append((self.headers, body))
        responses = self.server.responses
        status, headers, text = responses.pop(0) if responses else DEFAULT_RESPONSE
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps({"text": text}).encode())


@pytest.fixture
def server():
    with HTTPServer(("127.0.0.1", 0), MockHandler) as server:
        server.requests = []
        server.responses = []
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def transcribe_silence(endpoint):
    chunk = AudioChunk(np.zeros(16000, np.float32), "en")
    return next(endpoint.transcribe_chunks([chunk], DecodingOptions()))


@pytest.mark.parametrize(("api_key", "expected_header"), [(None, None), ("key", "Bearer key")])
def test_transcribe_chunks_sends_no_credentials_from_environment(
    server, monkeypatch, tmp_path, api_key, expected_header
):
    (tmp_path / "netrc").write_text("default login me password secret")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: secret\nX-Team: secret")
    transcribe_silence(Endpoint(server.url, api_key=api_key))
    [(headers, _)] = server.requests
    assert headers["Authorization"] == expected_header
    assert "secret" not in str(headers)


@pytest.mark.parametrize("retry_after", ["1", "1.0", "date"])
def test_transcribe_chunks_retries_after_requested_delay(server, retry_after):
    start_time = time.time()
    if retry_after == "date":
        retry_after = formatdate(start_time + 2, usegmt=True)
    server.responses = [(429, {"Retry-After": retry_after}, "")]
    assert transcribe_silence(Endpoint(server.url)).text == "Hello."
    assert time.time() - start_time >= 1


@pytest.mark.parametrize(
    ("status", "headers"), [(503, {"Retry-After": "999"}), (429, {}), (307, {"Location": "/v2"})]
)
def test_transcribe_chunks_long_delay_or_redirect_raises_without_retry(server, status, headers):
    server.responses = [(status, headers, "")]
    with pytest.raises(EndpointError, match=f"status {status}"):
        transcribe_silence(Endpoint(server.url))
    assert len(server.requests) == 1


def test_transcribe_chunks_unsupported_verbose_json_is_requested_once(server):
    server.responses = [(400, {}, "response_format 'verbose_json' is not compatible")]
    endpoint = Endpoint(server.url)
    [segment] = transcribe_silence(endpoint).segments
    assert (segment.start, segment.end) == (0, 1)
    assert segment.text == "Hello."
    transcribe_silence(endpoint)
    assert [body.count(b"verbose_json") for _, body in server.requests] == [1, 0, 0]
