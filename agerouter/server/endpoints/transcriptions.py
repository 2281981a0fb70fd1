"""`POST /v1/audio/transcriptions` and `/v1/audio/translations`, which differ only in the task."""

import asyncio
import functools
import json
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import CancelledError
from contextlib import asynccontextmanager
from typing import BinaryIO

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import BaseRoute, Route

from agerouter.errors import AudioError
from agerouter.pipeline.loading import estimate_duration
from agerouter.runtime.scheduler import Job, bind_job
from agerouter.server.authorization import check_authorization
from agerouter.server.context import ServerContext
from agerouter.server.errors import (
    HttpError,
    build_error_response,
    convert_to_http_error,
    create_invalid_value_error,
)
from agerouter.server.responses import (
    DIARIZED_FORMAT,
    NO_STORE_HEADERS,
    build_diarized_segments,
    build_text_fields,
    build_transcript_response,
)
from agerouter.server.upload import (
    TranscriptionFields,
    measure_upload,
    read_known_speakers,
    read_transcription_request,
)
from agerouter.types.decoding import Task
from agerouter.types.options import TranscribeOptions
from agerouter.types.transcript import Transcript

TASKS_BY_PATH: dict[str, Task] = {
    "/v1/audio/transcriptions": "transcribe",
    "/v1/audio/translations": "translate",
}
# The decoded audio in memory is limited to this many recordings of the maximum duration.
MAX_LONG_RECORDING_COUNT = 4

# A request's events are its text deltas, if it is streamed, and then its finished asyncio task.
type _RequestEvent = str | asyncio.Task[tuple[Transcript, TranscriptionFields]]


def create_http_routes(context: ServerContext) -> list[BaseRoute]:
    """Return the routes for transcription and translation, which share one queue."""
    endpoint = TranscriptionEndpoint(context)
    return [
        Route(path, functools.partial(endpoint.handle_request, task=task), methods=["POST"])
        for path, task in TASKS_BY_PATH.items()
    ]


class TranscriptionEndpoint:
    """The handler of uploads, which limits their number and the memory for their audio."""

    def __init__(self, context: ServerContext) -> None:
        self._context = context
        self._request_count = 0
        self._reserved_audio_seconds = 0.0
        self._memory_released = asyncio.Condition()

    async def handle_request(self, request: Request, task: Task) -> Response:
        """Perform `task` on the audio that `request` uploads.

        Returns:
            The transcript in the requested format, or a stream of server-sent events.

        Raises:
            HttpError: The request is unauthorized or invalid, or exceeds a limit.
            AgeRouterError: The pipeline failed before any text was sent.
        """
        check_authorization(request, self._context.api_key)
        max_queue_size = self._context.limits.max_queue_size
        if self._request_count >= max_queue_size:
            message = f"{max_queue_size} requests are already waiting; try again shortly"
            raise HttpError(429, "queue_full", message)
        self._request_count += 1
        events = asyncio.Queue[_RequestEvent]()
        request_task = asyncio.create_task(self._process_request(request, task, events.put_nowait))
        request_task.add_done_callback(events.put_nowait)
        request_task.add_done_callback(_mark_exception_retrieved)
        # The response starts only after the first event, so that an early error sets its status.
        try:
            first_event = await events.get()
        except asyncio.CancelledError:  # The shutdown timeout has expired.
            request_task.cancel()
            return build_error_response(HttpError(503, "shutting_down", "the server is stopping"))
        if not isinstance(first_event, str):
            transcript, fields = first_event.result()
            if not fields.stream:
                return build_transcript_response(transcript, fields.response_format, task)
        return StreamingResponse(
            _stream_events(first_event, events, task),
            media_type="text/event-stream",
            headers=NO_STORE_HEADERS,
        )

    async def _process_request(
        self, request: Request, task: Task, on_text: Callable[[str], None]
    ) -> tuple[Transcript, TranscriptionFields]:
        try:
            async with read_transcription_request(request, self._context.limits) as (file, fields):
                job = Job(estimate_duration(file))
                options = await self._run_in_job(job, lambda: self._parse_options(fields, task))
                if fields.stream:
                    loop = asyncio.get_running_loop()
                    job.on_text = lambda text: loop.call_soon_threadsafe(on_text, text)
                async with _cancel_on_disconnect(request, job):
                    transcript = await self._transcribe_file(file, options, job)
                return transcript, fields
        finally:
            self._request_count -= 1

    def _parse_options(self, fields: TranscriptionFields, task: Task) -> TranscribeOptions:
        try:
            return self._context.router.parse_options(
                **fields.build_router_arguments(self._context.route_names),
                enroll=read_known_speakers(fields),
                context=self._context.uses_context,
                task=task,
                temperature=fields.temperature,
                word_timestamps=fields.needs_word_timestamps,
            )
        except AudioError as error:
            raise create_invalid_value_error(str(error), "known_speaker_references") from None

    async def _transcribe_file(
        self, file: BinaryIO, options: TranscribeOptions, job: Job
    ) -> Transcript:
        router = self._context.router
        limits = self._context.limits
        audio_seconds, samples = await self._run_in_job(job, lambda: measure_upload(file, limits))
        job.audio_seconds = audio_seconds
        if samples is not None:
            return await self._run_in_job(job, lambda: router.run_pipeline(samples, options, job))
        async with self._reserve_memory(audio_seconds):
            return await self._run_in_job(job, lambda: router.run_pipeline(file, options, job))

    async def _run_in_job[Result](self, job: Job, function: Callable[[], Result]) -> Result:
        def call_function() -> Result:
            try:
                with bind_job(job):
                    return function()
            except CancelledError:
                raise ClientDisconnect from None

        return await self._context.run_in_thread(call_function)

    @asynccontextmanager
    async def _reserve_memory(self, audio_seconds: float) -> AsyncIterator[None]:
        """Wait until `audio_seconds` of decoded audio fit in memory, and reserve that memory."""
        # The extra second absorbs the rounding errors in the running total.
        capacity_seconds = (
            MAX_LONG_RECORDING_COUNT * 60 * self._context.limits.max_audio_minutes + 1
        )
        async with self._memory_released:
            await self._memory_released.wait_for(
                lambda: self._reserved_audio_seconds + audio_seconds <= capacity_seconds
            )
            self._reserved_audio_seconds += audio_seconds
        try:
            yield
        finally:
            async with self._memory_released:
                self._reserved_audio_seconds -= audio_seconds
                self._memory_released.notify_all()


@asynccontextmanager
async def _cancel_on_disconnect(request: Request, job: Job) -> AsyncIterator[None]:
    """Cancel `job` when the client disconnects, and in any case when the block ends."""

    async def wait_for_disconnect() -> None:
        await request.receive()  # After the body, the only possible message is the disconnect.
        job.is_cancelled = True

    disconnect_task = asyncio.create_task(wait_for_disconnect())
    try:
        yield
    finally:
        disconnect_task.cancel()
        job.is_cancelled = True  # At shutdown, the job's thread would keep the process alive.


def _mark_exception_retrieved(request_task: asyncio.Task[object]) -> None:
    """Prevent asyncio from logging an exception that nothing reads after a disconnect."""
    if not request_task.cancelled():
        request_task.exception()


async def _stream_events(
    first_event: _RequestEvent, events: asyncio.Queue[_RequestEvent], task: Task
) -> AsyncIterator[str]:
    """Yield each text delta as a server-sent event, and then the complete text or the error."""
    event = first_event
    separator = ""
    while isinstance(event, str):
        yield _format_event({"type": "transcript.text.delta", "delta": separator + event})
        event = await events.get()
        separator = " "
    error = event.exception()
    if error is None:
        transcript, fields = event.result()
        if fields.response_format == DIARIZED_FORMAT:
            for segment in build_diarized_segments(transcript):
                yield _format_event(segment)
        yield _format_event({"type": "transcript.text.done"} | build_text_fields(transcript, task))
        return
    http_error = convert_to_http_error(error)
    yield _format_event({"error": http_error.details})
    if http_error.status == 500:
        raise error  # The server logs it.


def _format_event(fields: Mapping[str, object]) -> str:
    return f"data: {json.dumps(fields)}\n\n"
