"""Realtime sessions on 127.0.0.1, through the official OpenAI client."""

import base64
import io
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soundfile
from audio_factories import SAMPLE_TEXT, make_speech
from openai.types.realtime import RealtimeServerEvent
from pydantic import TypeAdapter
from servers import start_server
from websockets.exceptions import ConnectionClosed, InvalidStatus

from agerouter.audio.samples import resample

COMPLETED_EVENT_TYPE = "conversation.item.input_audio_transcription.completed"
EVENT_VALIDATOR = TypeAdapter(RealtimeServerEvent)


@pytest.fixture(scope="module")
def client(router):
    with start_server(router, max_audio_minutes=0.5) as client:
        yield client


def configure_session(connection, **settings):
    settings = {"transcription": {"model": "whisper-1", "language": "en"}} | settings
    connection.session.update(session={"type": "transcription", "audio": {"input": settings}})


def send_audio(connection, samples, message_bytes=9601):
    """Send `samples` as 24 kHz PCM. The default message size splits samples between messages."""
    content = (resample(samples, 16000, 24000) * 32767).astype("<i2").tobytes()
    for offset in range(0, len(content), message_bytes):
        encoded_audio = base64.b64encode(content[offset : offset + message_bytes]).decode()
        connection.input_audio_buffer.append(audio=encoded_audio)


def receive_until(connection, event_type):
    """Return the next events, up to and including the first one of `event_type`."""
    events = [connection.recv()]
    while events[-1].type != event_type:
        events.append(connection.recv())
    return events


def receive_error(connection):
    return receive_until(connection, "error")[-1].error


def get_denial_status(client, **options):
    with pytest.raises(InvalidStatus) as error_info:
        client.realtime.connect(model="x", **options).enter()
    return error_info.value.response.status_code


def test_session_turn_detection_completes_item_for_each_segment(client):
    with client.realtime.connect(model="gpt-4o-transcribe") as connection:
        configure_session(connection)
        for group in ("child", "adult"):
            send_audio(connection, np.pad(make_speech(group), (0, 16000)))
            events = receive_until(connection, COMPLETED_EVENT_TYPE)
            for event in events:
                EVENT_VALIDATOR.validate_python(event.to_dict())
            assert events[-1].transcript == SAMPLE_TEXT
            assert events[-1].group == group
            delta_text = "".join(getattr(event, "delta", "") for event in events)
            assert len(delta_text.split()) == len(SAMPLE_TEXT.split())
            item_ids = {event.item_id for event in events if hasattr(event, "item_id")}
            assert len(item_ids) == 1


def test_session_after_invalid_events_transcribes_committed_g711_audio(client):
    file = io.BytesIO()
    telephone_samples = resample(make_speech("adult"), 16000, 8000)
    soundfile.write(file, telephone_samples, 8000, format="RAW", subtype="ULAW")
    invalid_events = [
        {"type": "response.create"},
        {"type": "input_audio_buffer.append", "audio": "!"},
    ]
    with client.realtime.connect(model="x") as connection:
        for event in invalid_events:
            connection.send(event | {"event_id": "client_event"})
            assert receive_error(connection).event_id == "client_event"
        for language in ("klingon", "zu"):
            configure_session(connection, transcription={"language": language})
            assert repr(language) in receive_error(connection).message

        configure_session(connection, format={"type": "audio/pcmu"}, turn_detection=None)
        connection.input_audio_buffer.append(audio=base64.b64encode(file.getvalue()).decode())
        connection.input_audio_buffer.commit()
        assert receive_until(connection, COMPLETED_EVENT_TYPE)[-1].transcript == SAMPLE_TEXT


def test_session_over_duration_limit_sends_error(client):
    with client.realtime.connect(model="x") as connection:
        send_audio(connection, np.zeros(31 * 16000, np.float32), message_bytes=10**7)
        assert receive_error(connection).code == "audio_too_long"


def test_handshake_remote_origin_is_denied(client):
    assert get_denial_status(client, extra_headers={"Origin": "https://example.org"}) == 403


def test_handshake_enforces_key_and_session_limit_until_idle_timeout(router):
    with start_server(router, "secret", max_socket_count=1, idle_timeout_seconds=1) as client:
        assert get_denial_status(client.with_options(api_key="wrong")) == 401
        with client.realtime.connect(model="x") as idle_connection:
            assert get_denial_status(client) == 429
            assert receive_error(idle_connection).code == "idle_timeout"
            with pytest.raises(ConnectionClosed):
                idle_connection.recv()
        time.sleep(0.2)
        with client.realtime.connect(model="x") as connection:
            assert connection.recv().type == "session.created"


def test_concurrent_sessions_with_failing_clients_return_correct_transcripts(client):
    groups = ["child", "adult"] * 10
    behaviors = ["complete", "complete", "disconnect", "stall", "stall"] * 4

    def run_session(group, behavior):
        with client.realtime.connect(model="x") as connection:
            configure_session(connection)
            if behavior == "complete":
                send_audio(connection, np.pad(make_speech(group), (0, 16000)), message_bytes=10**6)
                return receive_until(connection, COMPLETED_EVENT_TYPE)[-1]
            send_audio(connection, make_speech(group)[:12000])
            if behavior == "disconnect":
                connection._connection.socket.shutdown(socket.SHUT_RDWR)
            time.sleep(1)
            return None

    with ThreadPoolExecutor(len(groups)) as executor:
        events = list(executor.map(run_session, groups, behaviors))
    for group, behavior, event in zip(groups, behaviors, events, strict=True):
        if behavior == "complete":
            assert event.transcript == SAMPLE_TEXT
            assert event.group == group
