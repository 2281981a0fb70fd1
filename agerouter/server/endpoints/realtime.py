"""`/v1/realtime`: live audio over a WebSocket, with OpenAI's realtime transcription events."""

import asyncio
import functools
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

from pydantic import ValidationError
from starlette.routing import BaseRoute, WebSocketRoute
from starlette.websockets import WebSocket, WebSocketDisconnect

from agerouter.errors import LanguageError
from agerouter.pipeline.stream import Stream
from agerouter.server.authorization import check_authorization
from agerouter.server.context import ServerContext
from agerouter.server.errors import (
    HttpError,
    build_error_response,
    convert_to_http_error,
    convert_validation_error,
)
from agerouter.server.parameters import RecognitionParameters
from agerouter.server.realtime_items import RealtimeItemPublisher
from agerouter.server.realtime_protocol import (
    RealtimeEvent,
    RealtimeEventSender,
    RealtimeSettings,
    extract_audio,
    parse_event,
)
from agerouter.types.transcript import Segment

log = logging.getLogger(__name__)

APPEND_EVENT_TYPE = "input_audio_buffer.append"
MAX_BUFFERED_BYTES = 1 << 20  # With more unprocessed data than this, the client has to wait.
MESSAGE_OVERHEAD_BYTES = 100  # Every message counts for this much more, even an empty one.
FEED_SECONDS = 2.0  # The events for this much audio are sent before more audio is processed.
POLICY_VIOLATION_CLOSE_CODE = 1008
INTERNAL_ERROR_CLOSE_CODE = 1011

type _EventHandler = Callable[[RealtimeEvent], Awaitable[None]]


def create_http_routes(context: ServerContext) -> list[BaseRoute]:
    """Return the route of realtime sessions."""
    return [WebSocketRoute("/v1/realtime", RealtimeEndpoint(context).handle_connection)]


class RealtimeEndpoint:
    """The handler of WebSocket connections, which limits their number."""

    def __init__(self, context: ServerContext) -> None:
        self._context = context
        self._session_count = 0

    async def handle_connection(self, socket: WebSocket) -> None:
        """Run a session on `socket`, or deny its handshake with an error response."""
        try:
            check_authorization(socket, self._context.api_key)
            self._check_session_limit()
        except HttpError as error:
            await socket.send_denial_response(build_error_response(error))
            return
        self._session_count += 1
        try:
            await RealtimeSession(socket, self._context).run_until_closed()
        finally:
            self._session_count -= 1

    def _check_session_limit(self) -> None:
        max_socket_count = self._context.limits.max_socket_count
        if self._session_count >= max_socket_count:
            message = f"{max_socket_count} live sessions are already open; try again shortly"
            raise HttpError(429, "too_many_sessions", message)


class RealtimeSession:
    """One client's connection, whose audio is fed to a `Stream`.

    Args:
        socket: A connection that is authorized but not yet accepted.
        context: The server's shared state.
    """

    def __init__(self, socket: WebSocket, context: ServerContext) -> None:
        self._socket = socket
        self._context = context
        self._sender = RealtimeEventSender(socket, context.limits.idle_timeout_seconds)
        self._publisher = RealtimeItemPublisher(self._sender)
        self._messages = asyncio.Queue[str]()
        self._queued_byte_count = 0
        self._message_dequeued = asyncio.Event()
        self._settings = RealtimeSettings()
        self._stream = self._open_stream(self._settings)

    async def run_until_closed(self) -> None:
        """Serve the client until it disconnects or exceeds a limit, or the pipeline fails."""
        await self._socket.accept()
        tasks = [
            asyncio.create_task(self._receive_messages()),
            asyncio.create_task(self._process_messages()),
        ]
        try:
            finished_tasks, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._stream.job.is_cancelled = True
            for task in tasks:
                task.cancel()
        errors = [task.exception() for task in finished_tasks if not task.cancelled()]
        error = next(filter(None, errors), None)
        if error is not None and not isinstance(error, WebSocketDisconnect):
            await self._close_with_error(error)

    async def _close_with_error(self, error: BaseException) -> None:
        http_error = convert_to_http_error(error)
        if http_error.status == 500:
            log.error("a live session failed", exc_info=error)
        is_server_error = http_error.status >= 500
        close_code = INTERNAL_ERROR_CLOSE_CODE if is_server_error else POLICY_VIOLATION_CLOSE_CODE
        with suppress(WebSocketDisconnect, RuntimeError):
            await self._sender.send_event("error", error=http_error.details)
            await self._socket.close(close_code, http_error.details["code"])

    async def _receive_messages(self) -> None:
        """Queue the client's messages until it disconnects, with backpressure."""
        while True:
            message = await self._socket.receive()
            if message["type"] != "websocket.receive":
                return
            text = message.get("text") or ""
            self._messages.put_nowait(text)
            self._queued_byte_count += len(text) + MESSAGE_OVERHEAD_BYTES
            while self._queued_byte_count > MAX_BUFFERED_BYTES:
                self._message_dequeued.clear()
                await self._message_dequeued.wait()

    async def _dequeue_message(self) -> str:
        timeout_seconds = self._context.limits.idle_timeout_seconds
        try:
            text = await asyncio.wait_for(self._messages.get(), timeout_seconds)
        except TimeoutError:
            message = f"no event arrived for {timeout_seconds:g} s; connect again"
            raise HttpError(408, "idle_timeout", message) from None
        self._queued_byte_count -= len(text) + MESSAGE_OVERHEAD_BYTES
        self._message_dequeued.set()
        return text

    async def _process_messages(self) -> None:
        session_object = self._settings.build_session_object()
        await self._sender.send_event("session.created", session=session_object)
        pending_audio = bytearray()
        while True:
            text = await self._dequeue_message()
            event: RealtimeEvent = {}
            handle_event = None
            try:
                event = parse_event(text)
                if event["type"] == APPEND_EVENT_TYPE:
                    pending_audio += extract_audio(event)
                else:
                    handle_event = self._get_handler(event["type"])
            except HttpError as error:
                await self._send_error(error, event)
            # All queued audio is fed together, so a busy server decodes fewer partial results.
            if handle_event or self._messages.empty() or len(pending_audio) > MAX_BUFFERED_BYTES:
                await self._feed_audio(bytes(pending_audio))
                pending_audio.clear()
            if handle_event:
                await handle_event(event)

    def _get_handler(self, event_type: str) -> _EventHandler:
        handlers: dict[str, _EventHandler] = {
            "session.update": self._update_session,
            "input_audio_buffer.commit": self._commit_buffer,
            "input_audio_buffer.clear": self._clear_buffer,
        }
        if event_type not in handlers:
            supported_types = ", ".join([APPEND_EVENT_TYPE, *handlers])
            message = f"this server only transcribes; send {supported_types}"
            raise HttpError(400, "invalid_event", message, "type")
        return handlers[event_type]

    async def _feed_audio(self, content: bytes) -> None:
        audio_format = self._settings.format
        max_minutes = self._context.limits.max_audio_minutes
        block_size = round(FEED_SECONDS * audio_format.byte_rate)
        for start in range(0, len(content), block_size):
            block = content[start : start + block_size]
            self._publisher.session_seconds += len(block) / audio_format.byte_rate
            if self._publisher.session_seconds > 60 * max_minutes:
                await self._publish_result(self._stream.flush)
                message = f"the audio is over {max_minutes:g} minutes; open a new session"
                raise HttpError(413, "audio_too_long", message)
            is_last_block = start + block_size >= len(content)
            self._stream.guesses = is_last_block and self._messages.empty()
            audio = audio_format.decode_audio(block)
            await self._publish_result(functools.partial(self._stream.feed, audio))

    async def _publish_result(self, get_segments: Callable[[], list[Segment]]) -> None:
        """Call a blocking method of the stream, and send the events for its segments."""
        segments = await self._context.run_in_thread(get_segments)
        detects_turns = bool(self._settings.turn_detection)
        await self._publisher.publish_segments(segments, detects_turns=detects_turns)

    async def _commit_buffer(self, _event: RealtimeEvent) -> None:
        """Complete the item even if it is empty, so that no client waits indefinitely."""
        segments = await self._context.run_in_thread(self._stream.flush)
        await self._publisher.complete_item(segments)

    async def _clear_buffer(self, _event: RealtimeEvent) -> None:
        self._stream = self._open_stream(self._settings)
        self._publisher.mark_stream_start()
        self._publisher.reset_item()
        await self._sender.send_event("input_audio_buffer.cleared")

    async def _update_session(self, event: RealtimeEvent) -> None:
        try:
            settings = self._settings.merge_update(event.get("session"))
            stream = self._open_stream(settings)
        except ValidationError as error:
            await self._send_error(convert_validation_error(error), event)
            return
        except (HttpError, LanguageError) as error:
            await self._send_error(convert_to_http_error(error), event)
            return
        await self._publish_result(self._stream.close)
        self._settings = settings
        self._stream = stream
        self._publisher.mark_stream_start()
        await self._sender.send_event("session.updated", session=settings.build_session_object())

    def _open_stream(self, settings: RealtimeSettings) -> Stream:
        parameters = settings.transcription or RecognitionParameters()
        arguments = parameters.build_router_arguments(self._context.route_names)
        return self._context.router.stream(
            sample_rate=settings.format.sample_rate, context=self._context.uses_context, **arguments
        )

    async def _send_error(self, error: HttpError, event: RealtimeEvent) -> None:
        """Report that `event` is invalid. The session continues."""
        event_id = event.get("event_id")
        if not isinstance(event_id, str):
            event_id = None
        await self._sender.send_event("error", error=error.details | {"event_id": event_id})
