"""The HTTP endpoints of real servers on 127.0.0.1, through the official OpenAI client."""

import base64
import http.client
import json
import re
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor

import numpy as np
import openai
import pytest
import requests
from audio_factories import (
    REPOSITORY_ROOT,
    SAMPLE_PATH,
    SAMPLE_TEXT,
    make_conversation,
    make_speech,
    read_python_examples,
)
from servers import create_client, encode_wav, request_error, request_transcription, start_server

import agerouter
from agerouter.engines.whisper.engine import WhisperEngine
from agerouter.parallel import check_preemption
from agerouter.server import ServerLimits
from agerouter.server.app import make_server

SAMPLE_BYTES = SAMPLE_PATH.read_bytes()
WORD_TIMESTAMP_FIELDS = {"response_format": "verbose_json", "timestamp_granularities": ["word"]}


@pytest.fixture(scope="module")
def client(router):
    with start_server(router, max_upload_mb=1, max_audio_minutes=1) as client:
        yield client


def start_proxy_server(bundle_directory, url, **endpoint_options):
    """Start a server whose child route is the baseline of the server at `url`."""
    routes = {"child": agerouter.Endpoint(str(url), "baseline", **endpoint_options)}
    return start_server(agerouter.load(bundle_directory, routes=routes))


def read_server_url(process):
    for line in process.stdout:
        match = re.search(r"http://127\S+/v1", line)
        if match:
            return match[0]
    pytest.fail("the server exited without printing its address")


def test_transcriptions_json_format_returns_text(client):
    assert request_transcription(client, SAMPLE_BYTES).text == SAMPLE_TEXT


@pytest.mark.parametrize(
    ("response_format", "expected_pattern"),
    [
        ("text", rf"{re.escape(SAMPLE_TEXT)}\n\Z"),
        ("srt", r"1\n00:00:00,\d+ --> "),
        ("vtt", r"WEBVTT\n\n00:00\."),
    ],
)
def test_transcriptions_plain_text_format_matches(client, response_format, expected_pattern):
    body = request_transcription(client, SAMPLE_BYTES, response_format=response_format)
    assert re.match(expected_pattern, body)


def test_transcriptions_verbose_json_returns_language_and_words(client):
    response = request_transcription(client, SAMPLE_BYTES, **WORD_TIMESTAMP_FIELDS)
    type(response).model_validate(response.to_dict())
    assert response.language == "english"
    assert [word.word for word in response.words] == SAMPLE_TEXT.split()


def test_transcriptions_languages_and_keywords_returns_usage_and_language(client):
    response = request_transcription(
        client, SAMPLE_BYTES, language=openai.omit, languages=["de", "en"], keywords=["Rex"]
    )
    assert response.usage.seconds == 5
    assert [language.code for language in response.languages] == ["en"]


def test_transcriptions_languages_restricts_detection(client):
    response = request_transcription(
        client, SAMPLE_BYTES, language=openai.omit, languages=["de", "fr"]
    )
    assert response.languages[0].code in ("de", "fr")


def test_transcriptions_stream_sends_deltas_and_then_text(client):
    samples, _ = make_conversation("adult", "child", "adult", pause=3)
    *delta_events, done_event = request_transcription(client, encode_wav(samples), stream=True)
    expected_deltas = [SAMPLE_TEXT, f" {SAMPLE_TEXT}", f" {SAMPLE_TEXT}"]
    assert [event.delta for event in delta_events] == expected_deltas
    assert done_event.type == "transcript.text.done"
    assert done_event.text == "".join(expected_deltas)


def test_transcriptions_stream_of_silence_sends_empty_text(client):
    [event] = request_transcription(client, encode_wav(np.zeros(16000)), stream=True)
    assert event.text == ""


def test_models_lists_automatic_model_and_routes(client):
    assert {"whisper-1", "child"} <= {model.id for model in client.models.list()}


def test_models_name_returns_only_existing_model(client):
    assert client.models.retrieve("baseline").id == "baseline"
    with pytest.raises(openai.NotFoundError, match="choose from agerouter, whisper-1"):
        client.models.retrieve("missing")


INVALID_REQUESTS = {
    "empty_file": (b"", {}, (400, "invalid_audio")),
    "not_audio": (b"words", {}, (400, "invalid_audio")),
    "streamed_not_audio": (b"words", {"stream": True}, (400, "invalid_audio")),
    "large_file": (b"x" * 1_100_000, {}, (413, "file_too_large")),
    "long_audio": (encode_wav(np.zeros(61 * 16000), "FLAC"), {}, (413, "audio_too_long")),
    "invalid_language": (b"x", {"language": "klingon"}, (400, "invalid_value")),
    "invalid_languages": (SAMPLE_BYTES, {"languages": ["klingon"]}, (400, "invalid_value")),
    "language_outside_model": (SAMPLE_BYTES, {"language": "yue"}, (400, "invalid_value")),
    "language_outside_engine": (SAMPLE_BYTES, {"language": "zu"}, (400, "invalid_value")),
    "invalid_format": (b"x", {"response_format": "doc"}, (400, "invalid_value")),
    "streamed_srt": (
        SAMPLE_BYTES,
        {"stream": True, "response_format": "srt"},
        (400, "invalid_value"),
    ),
    "invalid_temperature": (b"x", {"temperature": 7}, (400, "invalid_value")),
    "remote_origin": (
        b"x",
        {"extra_headers": {"Origin": "https://example.org"}},
        (403, "not_local"),
    ),
}


@pytest.mark.parametrize("case_name", INVALID_REQUESTS)
def test_transcriptions_invalid_request_returns_openai_error(client, case_name):
    content, fields, expected_error = INVALID_REQUESTS[case_name]
    assert request_error(client, content, **fields) == expected_error


def test_transcriptions_playlist_opens_no_file_or_url(client):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for target in (SAMPLE_PATH, f"http://127.0.0.1:{listener.getsockname()[1]}/a.flac"):
            hls_list = f"#EXTM3U\n#EXT-X-TARGETDURATION:5\n#EXTINF:5,\n{target}\n#EXT-X-ENDLIST\n"
            concat_list = f"ffconcat version 1.0\nfile '{target}'\n"
            for playlist in (hls_list, concat_list):
                assert request_error(client, playlist.encode()) == (400, "invalid_audio")
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_server_wrong_key_or_full_queue_rejects_request_but_not_health_check(router):
    with start_server(router, api_key="secret", max_queue_size=1) as client:
        unauthorized_client = client.with_options(api_key="wrong")
        assert request_error(unauthorized_client, b"x") == (401, "invalid_api_key")

        stalled_connection = http.client.HTTPConnection("127.0.0.1", client.base_url.port)
        headers = {
            "Authorization": "Bearer secret",
            "Content-Length": "99",
            "Content-Type": "multipart/form-data; boundary=b",
        }
        stalled_connection.request("POST", "/v1/audio/transcriptions", b"--b", headers)
        health_connection = http.client.HTTPConnection("127.0.0.1", client.base_url.port)
        health_connection.request("GET", "/health")
        assert json.load(health_connection.getresponse()) == {"status": "ok"}
        assert request_error(client, b"x") == (429, "queue_full")
        stalled_connection.close()


def test_serve_public_host_without_key_fails_before_listening(cli, monkeypatch):
    monkeypatch.delenv("AGEROUTER_API_KEY", raising=False)
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("opened a socket"))
    result = cli("serve", "--host", "0.0.0.0", "--bundle", "base")
    assert result.status == 1
    [error_line] = result.err.splitlines()
    assert "needs a key" in error_line


def test_transcriptions_client_disconnect_cancels_job(client, monkeypatch):
    decoding_started = threading.Event()
    decoding_cancelled = threading.Event()

    def wait_for_cancellation(*_args):
        decoding_started.set()
        try:
            for _ in range(3000):
                check_preemption()
                time.sleep(0.01)
        except CancelledError:
            decoding_cancelled.set()
            raise

    url = f"{client.base_url}audio/transcriptions"
    request = requests.Request("POST", url, files={"file": SAMPLE_BYTES}, data={"language": "en"})
    upload = request.prepare()
    with monkeypatch.context() as patch:
        patch.setattr(WhisperEngine, "_decode_full_windows", wait_for_cancellation)
        connection = http.client.HTTPConnection("127.0.0.1", client.base_url.port)
        connection.request("POST", upload.path_url, upload.body, upload.headers)
        assert decoding_started.wait(30)
        connection.close()
        assert decoding_cancelled.wait(30)
    assert request_transcription(client, SAMPLE_BYTES).text == SAMPLE_TEXT


def test_remote_route_returns_remote_transcript(client, enabled_route_bundle):
    content = encode_wav(make_speech("child"))
    with start_proxy_server(enabled_route_bundle, client.base_url) as proxy_client:
        response = request_transcription(proxy_client, content, **WORD_TIMESTAMP_FIELDS)
    expected = request_transcription(client, content, model="baseline", **WORD_TIMESTAMP_FIELDS)
    assert response.segments[0].route == "child"
    assert response.text == expected.text
    assert response.words == expected.words


def test_remote_route_unavailable_fails_only_its_requests(enabled_route_bundle):
    child_content = encode_wav(make_speech("child"))
    adult_content = encode_wav(make_speech("adult"))
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_listener:
        url = create_client(unresponsive_listener).base_url
        with start_proxy_server(enabled_route_bundle, url, timeout=0.3) as proxy_client:
            with pytest.raises(openai.InternalServerError, match=r"did not respond in 0\.3 s"):
                request_transcription(proxy_client, child_content)
            unresponsive_listener.close()
            with pytest.raises(openai.InternalServerError, match="cannot be reached"):
                request_transcription(proxy_client, child_content)
            assert request_transcription(proxy_client, adult_content).text == SAMPLE_TEXT


@pytest.mark.slow
def test_serve_concurrent_clients_get_sequential_results_and_nothing_is_logged(capsys, monkeypatch):
    invalid_content = b"invalid"
    contents = [encode_wav(make_speech("adult", seed)[: 20000 + 5000 * seed]) for seed in range(7)]
    contents.append(invalid_content)
    command = [sys.executable, "-m", "agerouter", "serve", "--port", "0", "--bundle", "base"]
    command += ["--shutdown-timeout", "1"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        try:
            url = read_server_url(process)
            client = openai.OpenAI(base_url=url, api_key="none", max_retries=0)

            def request_result(content):
                if content == invalid_content:
                    return request_error(client, content)
                return request_transcription(client, content).text

            with ThreadPoolExecutor(8) as executor:
                concurrent_results = list(executor.map(request_result, contents * 3))
            assert concurrent_results == list(map(request_result, contents)) * 3
            monkeypatch.chdir(REPOSITORY_ROOT)
            for example in read_python_examples("docs/server.md"):
                exec(example.replace("http://127.0.0.1:8000/v1", url), {})
            assert SAMPLE_TEXT in capsys.readouterr().out
        finally:
            process.terminate()
        assert process.stdout.read() == ""


def test_shutdown_stalled_upload_gets_503_after_timeout(router):
    server = make_server(router, ServerLimits(shutdown_timeout_seconds=1))
    request_head = (
        "POST /v1/audio/transcriptions HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: 9000\r\n"
        "Content-Type: multipart/form-data; boundary=b\r\nExpect: 100-continue\r\n\r\n"
    )
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname(), timeout=60) as connection,
    ):
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        connection.sendall(request_head.encode())
        assert b"100 Continue" in connection.recv(100)  # The server now waits for the body.
        server.should_exit = True  # Its SIGTERM handler does the same.
        thread.join(60)
        assert not thread.is_alive()
        assert b" 503 " in connection.recv(100)


def test_transcriptions_diarized_json_names_known_speaker(client):
    samples, _ = make_conversation("adult", "child", "adult")
    reference = base64.b64encode(encode_wav(make_speech("child", 7))).decode()
    fields = {
        "response_format": "diarized_json",
        "chunking_strategy": "auto",
        "known_speaker_names": ["pupil"],
        "known_speaker_references": [f"data:audio/wav;base64,{reference}"],
    }
    result = request_transcription(client, encode_wav(samples), **fields)
    openai.types.audio.TranscriptionDiarized.model_validate(result.model_dump())
    assert [segment.speaker for segment in result.segments] == ["SPEAKER_00", "pupil", "SPEAKER_00"]
    events = list(request_transcription(client, encode_wav(samples), stream=True, **fields))
    event_speakers = [event.speaker for event in events if event.type == "transcript.text.segment"]
    assert event_speakers == [segment.speaker for segment in result.segments]
    assert events[-1].text == result.text


@pytest.mark.parametrize(
    ("references", "message"),
    [([], "one name for each reference"), (["ann.wav"], "not a base64 data URL")],
)
def test_transcriptions_invalid_known_speaker_is_rejected(client, references, message):
    fields = {"known_speaker_names": ["Ann"], "known_speaker_references": references}
    with pytest.raises(openai.BadRequestError, match=message):
        request_transcription(client, SAMPLE_BYTES, **fields)
