"""Reading and validation of an uploaded form, within the server's limits."""

import asyncio
import base64
import io
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import BinaryIO, Literal, NamedTuple

from pydantic import Field, ValidationError, field_validator
from starlette.datastructures import FormData, UploadFile
from starlette.requests import Request
from starlette.types import Message

from agerouter.audio.files import decode_file
from agerouter.audio.samples import mix_down
from agerouter.errors import AudioError
from agerouter.formats.registry import list_response_formats
from agerouter.parallel import check_preemption
from agerouter.runtime.scheduler import get_scheduler
from agerouter.server import ServerLimits
from agerouter.server.errors import HttpError, convert_validation_error, create_invalid_value_error
from agerouter.server.parameters import RecognitionParameters
from agerouter.server.responses import DIARIZED_FORMAT
from agerouter.types.span import SAMPLE_RATE, Samples

# A longer upload is decoded a second time, once memory is available for it.
MAX_BUFFERED_SAMPLES = 60 * SAMPLE_RATE
MAX_FORM_FIELD_COUNT = 1000
LIST_FIELD_NAMES = (
    "timestamp_granularities", "languages", "keywords",
    "known_speaker_names", "known_speaker_references",
)  # fmt: skip
STREAMABLE_FORMATS = ("json", "text", DIARIZED_FORMAT)
MAX_KNOWN_SPEAKER_COUNT = 10
MAX_REFERENCE_MINUTES = 1.0  # of one known speaker's sample
MAX_FIELD_BYTES = 4_000_000  # of a text field, like a data URL with 10 s of stereo WAV at 48 kHz


class TranscriptionFields(RecognitionParameters):
    """The text fields of a transcription or translation request."""

    temperature: float = Field(default=0, ge=0, le=1)
    response_format: str = "json"
    timestamp_granularities: list[Literal["word", "segment"]] = Field(default_factory=list)
    stream: bool = False
    known_speaker_names: list[str] = Field(default_factory=list, max_length=MAX_KNOWN_SPEAKER_COUNT)
    known_speaker_references: list[str] = Field(default_factory=list)

    @field_validator("response_format")
    @classmethod
    def _validate_response_format(cls, format_name: str) -> str:
        format_names = (*STREAMABLE_FORMATS, *list_response_formats(), "verbose_json")
        if format_name not in format_names:
            raise ValueError(f"choose from {', '.join(format_names)}")
        return format_name

    @property
    def needs_word_timestamps(self) -> bool:
        """Whether the response includes the time of each word."""
        return self.response_format == "verbose_json" and "word" in self.timestamp_granularities


class TranscriptionRequest(NamedTuple):
    """A validated form: the uploaded audio file, and the other fields."""

    file: BinaryIO
    fields: TranscriptionFields


@asynccontextmanager
async def read_transcription_request(
    request: Request, limits: ServerLimits
) -> AsyncIterator[TranscriptionRequest]:
    """Read the multipart form of `request`. The uploaded file is deleted when the block ends.

    Raises:
        HttpError: The form is invalid, or its size or upload time exceeds `limits`.
    """
    try:
        async with asyncio.timeout(limits.upload_timeout_seconds):
            limited_request = _limit_body_size(request, limits.max_upload_mb)
            form = await limited_request.form(
                max_files=1, max_fields=MAX_FORM_FIELD_COUNT, max_part_size=MAX_FIELD_BYTES
            )
    except TimeoutError:
        message = f"the upload took over {limits.upload_timeout_seconds:g} s; send a smaller file"
        raise HttpError(408, "upload_timeout", message) from None
    except ValueError:
        raise HttpError(400, "invalid_form", "the body is not a complete multipart form") from None
    try:
        fields = _parse_fields(form)
        upload = form.get("file")
        if not isinstance(upload, UploadFile):
            raise HttpError(400, "missing_file", "send the audio as the form's 'file'", "file")
        yield TranscriptionRequest(upload.file, fields)
    finally:
        await form.close()


def _limit_body_size(request: Request, max_upload_mb: float) -> Request:
    """Return `request` with its body counted as it arrives, because Content-Length is optional."""
    received_byte_count = 0

    def check_size(byte_count: int) -> None:
        if byte_count > max_upload_mb * 1e6:
            message = f"the upload is over {max_upload_mb:g} MB; compress or split the audio"
            raise HttpError(413, "file_too_large", message, "file")

    async def receive_message() -> Message:
        nonlocal received_byte_count
        message = await request.receive()
        received_byte_count += len(message.get("body", b""))
        check_size(received_byte_count)
        return message

    check_size(int(request.headers.get("content-length", 0)))
    return Request(request.scope, receive_message)


def _parse_fields(form: FormData) -> TranscriptionFields:
    values: dict[str, object] = {
        name: value for name, value in form.items() if isinstance(value, str) and value
    }
    for name in LIST_FIELD_NAMES:
        list_items = form.getlist(f"{name}[]") + form.getlist(name)
        values[name] = [item for item in list_items if item]
    try:
        fields = TranscriptionFields.model_validate(values)
    except ValidationError as error:
        raise convert_validation_error(error) from None
    if fields.stream and fields.response_format not in STREAMABLE_FORMATS:
        message = (
            f"response_format {fields.response_format} cannot be streamed; "
            f"use {', '.join(STREAMABLE_FORMATS)}"
        )
        raise create_invalid_value_error(message, "stream")
    name_count = len(set(fields.known_speaker_names))
    reference_count = len(fields.known_speaker_references)
    if not name_count == reference_count == len(fields.known_speaker_names):
        message = (
            f"{name_count} different known_speaker_names and {reference_count} "
            "known_speaker_references were given; give one name for each reference"
        )
        raise create_invalid_value_error(message, "known_speaker_names")
    return fields


def read_known_speakers(fields: TranscriptionFields) -> dict[str, Samples]:
    """Decode the sample of each known speaker, which is a base64 data URL. No URL is fetched.

    Raises:
        HttpError: A sample is no such URL, or its audio is invalid or too long.
    """
    limits = ServerLimits(max_audio_minutes=MAX_REFERENCE_MINUTES)
    samples_by_name = {}
    for name, url in zip(fields.known_speaker_names, fields.known_speaker_references, strict=True):
        try:
            content = base64.b64decode(url.partition(";base64,")[2], validate=True)
            _, samples = measure_upload(io.BytesIO(content), limits)
        except (ValueError, HttpError):
            samples = None
        if samples is None:
            message = (
                f"the reference of {name!r} is not a base64 data URL with at most "
                f"{60 * MAX_REFERENCE_MINUTES:g} s of audio"
            )
            raise create_invalid_value_error(message, "known_speaker_references")
        samples_by_name[name] = samples
    return samples_by_name


def measure_upload(file: BinaryIO, limits: ServerLimits) -> tuple[float, Samples | None]:
    """Decode `file` on the scheduler to measure its duration, which a header can misstate.

    Args:
        file: The uploaded audio file.
        limits: The limits, of which `max_audio_minutes` applies.

    Returns:
        The duration in seconds, and the mono samples unless they exceed MAX_BUFFERED_SAMPLES.

    Raises:
        HttpError: The audio is invalid or too long.
    """

    def decode_upload() -> tuple[float, Samples | None]:
        sample_count = 0
        blocks = []
        for block in decode_file(file):
            sample_count += len(block)
            if sample_count > limits.max_audio_minutes * 60 * SAMPLE_RATE:
                message = f"the audio is over {limits.max_audio_minutes:g} minutes; split it"
                raise HttpError(413, "audio_too_long", message, "file")
            if sample_count <= MAX_BUFFERED_SAMPLES:
                blocks.append(block)
            check_preemption()
        samples = mix_down(blocks) if sample_count <= MAX_BUFFERED_SAMPLES else None
        return sample_count / SAMPLE_RATE, samples

    try:
        return get_scheduler().run(decode_upload)
    except AudioError as error:
        raise HttpError(400, "invalid_audio", f"file: {error}", "file") from None
