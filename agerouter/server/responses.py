"""The response bodies of transcription and translation requests."""

from starlette.responses import JSONResponse, PlainTextResponse, Response

from agerouter.formats.registry import render_transcript
from agerouter.formats.whisper_result import build_whisper_result
from agerouter.languages import LANGUAGE_NAMES
from agerouter.server.parameters import format_usage
from agerouter.types.decoding import Task
from agerouter.types.transcript import Transcript

NO_STORE_HEADERS = {"Cache-Control": "no-store"}
TRANSLATION_LANGUAGE = "en"
DIARIZED_FORMAT = "diarized_json"


def build_transcript_response(transcript: Transcript, response_format: str, task: Task) -> Response:
    """Return the response to a request that is not streamed.

    Args:
        transcript: The result.
        response_format: "json", "verbose_json", "diarized_json", "text", or one of
            `list_response_formats`.
        task: The task that produced `transcript`.
    """
    headers = {"X-Agerouter-Route": transcript.decision.route} | NO_STORE_HEADERS
    if response_format == "json":
        body = build_text_fields(transcript, task) | {"usage": format_usage(transcript.duration)}
        return JSONResponse(body, headers=headers)
    if response_format == "verbose_json":
        return JSONResponse(_build_verbose_body(transcript, task), headers=headers)
    if response_format == DIARIZED_FORMAT:
        return JSONResponse(_build_diarized_body(transcript, task), headers=headers)
    if response_format == "text":
        return PlainTextResponse(f"{transcript.text}\n", headers=headers)
    return PlainTextResponse(render_transcript(transcript, response_format), headers=headers)


def build_text_fields(transcript: Transcript, task: Task) -> dict[str, object]:
    """Return the JSON fields `text` and `languages`, which lists the languages of that text."""
    language_codes = dict.fromkeys(
        TRANSLATION_LANGUAGE if task == "translate" else turn.language for turn in transcript.turns
    )
    languages = [{"code": code} for code in language_codes if code]
    return {"text": transcript.text, "languages": languages}


def build_diarized_segments(transcript: Transcript) -> list[dict[str, object]]:
    """Return the segments of `diarized_json`, which are also the events of its stream."""
    return [
        {
            "type": "transcript.text.segment",
            "id": f"seg_{index}",
            "start": segment.start,
            "end": segment.end,
            "text": segment.text,
            "speaker": segment.speaker,
            "group": segment.group,
        }
        for index, segment in enumerate(transcript.segments)
    ]


def _build_diarized_body(transcript: Transcript, task: Task) -> dict[str, object]:
    return {
        "task": task,
        "duration": round(transcript.duration, 3),
        "text": transcript.text,
        "segments": build_diarized_segments(transcript),
        "usage": format_usage(transcript.duration),
    }


def _build_verbose_body(transcript: Transcript, task: Task) -> dict[str, object]:
    segments = build_whisper_result(transcript)["segments"]
    words = []
    for segment in segments:
        for word in segment.pop("words", []):
            fields = {key: word[key] for key in ("start", "end", "speaker")}
            words.append({"word": word["word"].strip(), **fields})
    language_code = TRANSLATION_LANGUAGE if task == "translate" else transcript.language
    body = {
        "task": task,
        "language": LANGUAGE_NAMES.get(language_code or "", "unknown"),
        "duration": round(transcript.duration, 3),
        "text": transcript.text,
        "segments": segments,
        "usage": format_usage(transcript.duration),
    }
    if words:
        body["words"] = words
    return body
