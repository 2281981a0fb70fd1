"""An OpenAI-compatible transcription server. This module needs none of the server's libraries."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ServerLimits:
    """The server's resource limits and timeouts.

    Attributes:
        max_upload_mb: The maximum size of a request's body.
        max_audio_minutes: The maximum audio duration of an upload or a realtime session.
        max_queue_size: The maximum number of requests that are being read, queued or transcribed.
        upload_timeout_seconds: The time allowed for sending a request's body.
        max_socket_count: The maximum number of realtime sessions.
        idle_timeout_seconds: The time for which a realtime client may send or accept nothing.
        max_message_mb: The maximum size of a WebSocket message.
        shutdown_timeout_seconds: The time that open requests get at shutdown. Docker sends SIGKILL
            after 10 s.
    """

    max_upload_mb: float = 100
    max_audio_minutes: float = 120
    max_queue_size: int = 64
    upload_timeout_seconds: float = 300
    max_socket_count: int = 24
    idle_timeout_seconds: float = 60
    max_message_mb: float = 15
    shutdown_timeout_seconds: int = 8
