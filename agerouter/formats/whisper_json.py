"""Whisper's JSON result, with the routing decision and the speakers added."""

from __future__ import annotations

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from agerouter.formats.base import RenderOptions, TranscriptFormat
from agerouter.formats.text_files import read_lines
from agerouter.formats.whisper_result import build_whisper_result

if TYPE_CHECKING:
    from agerouter.types.transcript import Transcript


def render_json(transcript: Transcript, options: RenderOptions) -> str:
    """Return `transcript` as JSON. The options have no effect: labels are separate fields."""
    result = build_whisper_result(transcript)
    result["decision"] = asdict(transcript.decision)
    result["speakers"] = {name: asdict(summary) for name, summary in transcript.speakers.items()}
    return json.dumps(result, ensure_ascii=False)


def read_json_text(path: Path) -> str | None:
    """Return the value of "text", or None if `path` is another JSON file, such as a manifest."""
    content = "".join(read_lines(path))
    try:
        return json.loads(content)["text"].strip()
    except (ValueError, LookupError, TypeError, AttributeError):
        return None


JSON_FORMAT = TranscriptFormat(
    "json",
    render=render_json,
    read_hypothesis=read_json_text,
    hypothesis_priority=50,
    is_response_format=False,  # the server's "json" follows OpenAI's schema instead
)
