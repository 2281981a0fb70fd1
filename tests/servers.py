"""The package's server on 127.0.0.1, and requests to it through the official OpenAI client."""

import io
import socket
import threading
from contextlib import contextmanager

import openai
import pytest
import soundfile

from agerouter.server import ServerLimits
from agerouter.server.app import make_server
from agerouter.types.span import SAMPLE_RATE


def encode_wav(samples, container_format="WAV"):
    """Return the content of an audio file that holds `samples`."""
    file = io.BytesIO()
    soundfile.write(file, samples, SAMPLE_RATE, format=container_format)
    return file.getvalue()


def create_client(listener, api_key="none"):
    """Return a client of the listening socket `listener`, which never retries."""
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
    return openai.OpenAI(base_url=url, api_key=api_key, max_retries=0)


@contextmanager
def start_server(router, api_key=None, **limits):
    """Run a server on a thread, with the `ServerLimits` fields `limits`, and yield its client."""
    server = make_server(router, ServerLimits(**limits), api_key)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield create_client(listener, api_key or "none")
        finally:
            server.should_exit = True
            thread.join()


def request_transcription(client, content, **fields):
    """Upload the audio file `content`, by default as English, and return the parsed response."""
    fields = {"model": "whisper-1", "language": "en"} | fields
    return client.audio.transcriptions.create(file=("a.wav", content), **fields)


def request_error(client, content, **fields):
    """Make a request that must fail in OpenAI's error format, and return its status and code."""
    with pytest.raises(openai.APIStatusError) as error_info:
        request_transcription(client, content, **fields)
    assert set(error_info.value.body) == {"message", "type", "param", "code"}
    return error_info.value.status_code, error_info.value.code
