"""The events and session settings of OpenAI's realtime transcription protocol."""

import asyncio
import base64
import io
import itertools
import json
from contextlib import suppress
from typing import Any, Literal

import soundfile
from pydantic import AliasChoices, AliasPath, BaseModel, Field
from starlette.websockets import WebSocket, WebSocketDisconnect

from agerouter.audio.samples import MIN_SAMPLE_RATE
from agerouter.server.errors import HttpError, create_invalid_value_error
from agerouter.server.parameters import RecognitionParameters

G711_SUBTYPES = {"audio/pcmu": "ULAW", "audio/pcma": "ALAW"}  # These are libsndfile's names.
G711_SAMPLE_RATE = 8000  # Hz, with one byte for each sample

type RealtimeEvent = dict[str, Any]


class RealtimeAudioFormat(BaseModel):
    """The encoding of a session's audio. `rate`, in Hz, applies only to 16-bit PCM."""

    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: int = Field(default=24_000, ge=MIN_SAMPLE_RATE, le=96_000)

    @property
    def sample_rate(self) -> int:
        """The number of samples in a second."""
        return G711_SAMPLE_RATE if self.type in G711_SUBTYPES else self.rate

    @property
    def byte_rate(self) -> int:
        """The number of bytes in a second."""
        return G711_SAMPLE_RATE if self.type in G711_SUBTYPES else 2 * self.rate

    def decode_audio(self, content: bytes) -> Any:
        """Return `content` as `Stream.feed` takes it: PCM unchanged, and G.711 as an array."""
        if self.type not in G711_SUBTYPES:
            return content
        samples, _ = soundfile.read(
            io.BytesIO(content),
            dtype="float32",
            samplerate=G711_SAMPLE_RATE,
            channels=1,
            format="RAW",
            subtype=G711_SUBTYPES[self.type],
        )
        return samples


def _create_input_alias(name: str) -> AliasChoices:
    return AliasChoices(AliasPath("audio", "input", name))


class RealtimeSettings(BaseModel):
    """A session's settings. Without `turn_detection`, only a commit completes an item."""

    format: RealtimeAudioFormat = Field(
        default=RealtimeAudioFormat(), validation_alias=_create_input_alias("format")
    )
    transcription: RecognitionParameters | None = Field(
        default=None, validation_alias=_create_input_alias("transcription")
    )
    turn_detection: dict[str, Any] | None = Field(
        default={"type": "server_vad"}, validation_alias=_create_input_alias("turn_detection")
    )

    def merge_update(self, session: object) -> "RealtimeSettings":
        """Return a copy with the fields that the `session` of a `session.update` event sets.

        Raises:
            pydantic.ValidationError: `session` is invalid.
        """
        update = RealtimeSettings.model_validate(session)
        changed_fields = {name: getattr(update, name) for name in update.model_fields_set}
        return self.model_copy(update=changed_fields)

    def build_session_object(self) -> dict[str, Any]:
        """Return the `session` field of the server's events."""
        return {"type": "transcription", "audio": {"input": self.model_dump(exclude_none=True)}}


class RealtimeEventSender:
    """The sender of a session's events.

    Args:
        socket: The session's connection.
        timeout_seconds: The time for which the client may accept no data.
    """

    def __init__(self, socket: WebSocket, timeout_seconds: float) -> None:
        self._socket = socket
        self._timeout_seconds = timeout_seconds
        self._id_counter = itertools.count(1)

    def create_id(self, prefix: str) -> str:
        """Return an identifier that starts with `prefix`, and is unique in the session."""
        return f"{prefix}_{next(self._id_counter)}"

    async def send_event(self, event_type: str, **fields: Any) -> None:
        """Send an event of `event_type` with `fields`.

        Raises:
            WebSocketDisconnect: The client disconnected, or accepted nothing before the timeout.
        """
        event = {"type": event_type, "event_id": self.create_id("event"), **fields}
        try:
            await asyncio.wait_for(self._socket.send_text(json.dumps(event)), self._timeout_seconds)
        except TimeoutError:  # No error event can reach a client that does not read.
            raise WebSocketDisconnect from None


def parse_event(text: str) -> RealtimeEvent:
    """Parse a client's message, or raise HttpError if it is not a JSON object with a `type`."""
    with suppress(ValueError, RecursionError):
        event = json.loads(text)
        if isinstance(event, dict) and isinstance(event.get("type"), str):
            return event
    raise HttpError(400, "invalid_event", "send each event as JSON text with a 'type'")


def extract_audio(event: RealtimeEvent) -> bytes:
    """Return the bytes in the `audio` field of `event`, or raise HttpError if it is not base64."""
    try:
        return base64.b64decode(event["audio"], validate=True)
    except (KeyError, TypeError, ValueError):
        raise create_invalid_value_error("send the audio in base64", "audio") from None
