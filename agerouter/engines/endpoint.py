"""A recogniser that sends its chunks to an OpenAI-compatible transcription server."""

import io
import math
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import soundfile
from requests import HTTPError, PreparedRequest, ReadTimeout, RequestException, Response, Session
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from agerouter.audio.samples import get_duration
from agerouter.errors import EndpointError
from agerouter.languages import find_language_code
from agerouter.types.chunking import ChunkingConfig
from agerouter.types.decoding import DecodingOptions
from agerouter.types.hypothesis import AudioChunk, Hypothesis, parse_whisper_result
from agerouter.types.span import SAMPLE_RATE

CONNECT_TIMEOUT_SECONDS = 5.0
MAX_ATTEMPT_COUNT = 5  # for a request to which the server responds with Retry-After
OVERLOAD_STATUSES = (429, 503)
UNSUPPORTED_FORMAT_STATUSES = (400, 415, 422, 501)  # with which servers reject a response format
VERBOSE_FORMAT = "verbose_json"


@dataclass(frozen=True)
class Endpoint:
    """An OpenAI-compatible server that runs a route.

    Attributes:
        url: The openai client's `base_url`, like http://127.0.0.1:8001/v1.
        model: The model name that is sent with each request.
        api_key: The bearer token, if the server needs one.
        timeout: The seconds to wait for a response, and the limit of the waits for retries.

    Raises:
        EndpointError: `url` is no HTTP address, or contains credentials.
    """

    url: str
    model: str = "whisper-1"
    api_key: str | None = field(default=None, repr=False)
    timeout: float = 120.0
    _unsupported_formats: set[str] = field(
        default_factory=set, init=False, repr=False, compare=False
    )
    # The limits are high because the server divides long audio itself.
    chunking_config = ChunkingConfig(max_seconds=300.0, max_pause_seconds=10.0)

    def __post_init__(self) -> None:
        url_parts = urlsplit(self.url)
        is_http = url_parts.scheme in ("http", "https")
        if not is_http or not url_parts.hostname or url_parts.username:
            raise EndpointError(
                "an endpoint is an address like http://127.0.0.1:8001/v1, with no key in it"
            )

    def get_cache_key(self, chunk: AudioChunk) -> object:
        """Return the address, the model, and whether the server detects the language of `chunk`."""
        return self.url, self.model, chunk.is_language_detected

    def transcribe_chunks(
        self, chunks: Sequence[AudioChunk], options: DecodingOptions
    ) -> Iterator[Hypothesis]:
        """Send one request for each of `chunks`, and return the hypotheses in order.

        Raises:
            EndpointError: The server is unreachable, times out, or returns no transcription.
        """
        try:
            with Session() as session:
                session.auth = self._add_authorization
                return iter([self._transcribe_chunk(session, chunk, options) for chunk in chunks])
        except ReadTimeout:
            problem = f"did not respond in {self.timeout:g} s; check it, or increase the timeout"
        except HTTPError as error:
            problem = str(error)
        except (AttributeError, LookupError, TypeError, ValueError):
            problem = "did not respond with a transcription; check that its address ends in /v1"
        except RequestException:
            problem = "cannot be reached; start it, or check its address"
        raise EndpointError(f"the endpoint {self.url} {problem}")

    def _add_authorization(self, request: PreparedRequest) -> PreparedRequest:
        """Add the API key. Without this hook, `requests` would send a password from .netrc."""
        if self.api_key:
            request.headers["Authorization"] = f"Bearer {self.api_key}"
        return request

    def _transcribe_chunk(
        self, session: Session, chunk: AudioChunk, options: DecodingOptions
    ) -> Hypothesis:
        result = self._request_transcription(session, chunk, options)
        duration = get_duration(chunk.samples)
        segments = result.get("segments") or [{"start": 0, "end": duration, "text": result["text"]}]
        for word in result.get("words") or []:
            open_segments = (segment for segment in segments if word["start"] < segment["end"])
            segment = next(open_segments, segments[-1])
            spaced_word = word | {"word": f" {word['word'].strip()}"}
            segment["words"] = [*(segment.get("words") or []), spaced_word]
        hypothesis = parse_whisper_result(result["text"], segments, duration)
        return hypothesis._replace(language=find_language_code(result.get("language")))

    def _request_transcription(
        self, session: Session, chunk: AudioChunk, options: DecodingOptions
    ) -> dict[str, Any]:
        """Request verbose_json, or json, which has no times, if the server rejects that."""
        audio_buffer = io.BytesIO()
        soundfile.write(audio_buffer, chunk.samples, SAMPLE_RATE, format="FLAC")
        flac = audio_buffer.getvalue()
        is_transcription = options.task == "transcribe"
        resource = "transcriptions" if is_transcription else "translations"
        url = f"{self.url.rstrip('/')}/audio/{resource}"
        sends_language = is_transcription and not chunk.is_language_detected
        fields: dict[str, Any] = {
            "model": self.model,
            "language": chunk.language if sends_language else None,
            "prompt": options.prompt or None,
            "temperature": options.temperature or None,
        }
        if VERBOSE_FORMAT not in self._unsupported_formats:
            verbose_fields = fields | {"response_format": VERBOSE_FORMAT}
            if is_transcription and options.word_timestamps:
                verbose_fields["timestamp_granularities[]"] = ["segment", "word"]
            response = self._post_with_retries(session, url, verbose_fields, flac)
            if response.status_code not in UNSUPPORTED_FORMAT_STATUSES:
                return _parse_response(response)
            if VERBOSE_FORMAT in response.text:
                self._unsupported_formats.add(VERBOSE_FORMAT)
        response = self._post_with_retries(session, url, fields | {"response_format": "json"}, flac)
        return _parse_response(response)

    def _post_with_retries(
        self, session: Session, url: str, fields: dict[str, Any], flac: bytes
    ) -> Response:
        """Retry after the delay that the server requests, if it ends within the timeout."""
        deadline = time.monotonic() + self.timeout
        attempt_count = 0
        while True:
            response = session.post(
                url,
                fields,
                files={"file": ("audio.flac", flac, "audio/flac")},
                timeout=(min(self.timeout, CONNECT_TIMEOUT_SECONDS), self.timeout),
                allow_redirects=False,  # the audio goes only to the address that the user gave
            )
            attempt_count += 1
            delay = _parse_retry_after(response)
            exceeds_deadline = time.monotonic() + delay > deadline
            if response.ok or attempt_count == MAX_ATTEMPT_COUNT or exceeds_deadline:
                return response
            time.sleep(delay)


def _parse_response(response: Response) -> dict[str, Any]:
    """Return the JSON body, or raise HTTPError for a redirect or an error status."""
    status = response.status_code
    if status < 300:
        return response.json()
    if status in OVERLOAD_STATUSES:
        advice = "try again later"
    else:
        advice = "check its address, model and key"
    raise HTTPError(f"refused the request with status {status}; {advice}")


def _parse_retry_after(response: Response) -> float:
    """Return the seconds that Retry-After gives as a number or a date, or infinity without it."""
    header_value = response.headers.get("Retry-After", "")
    if re.fullmatch(r"\d+\.\d+", header_value):  # the standard forbids it, but some servers send it
        return float(header_value)
    try:
        return Retry().parse_retry_after(header_value)
    except InvalidHeader:
        return math.inf
