"""A transcript as a Whisper result dictionary, and its rendering by Whisper's own writers."""

from __future__ import annotations

import io
import re
from collections.abc import Callable, Collection
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from agerouter.errors import escape_unprintable
from agerouter.formats.base import RenderOptions

if TYPE_CHECKING:
    from agerouter.types.transcript import Segment, Transcript

FRAMES_PER_SECOND = 100  # the unit of a segment's "seek"


def build_whisper_result(transcript: Transcript) -> dict[str, Any]:
    """Return what `whisper.transcribe` would, with each segment's route, group and speaker."""
    include_words = all(segment.words for segment in transcript.segments)
    segments = [
        _serialize_segment(index, segment, include_words=include_words)
        for index, segment in enumerate(transcript.segments)
    ]
    text = f" {transcript.text}" if transcript.text else ""
    return {"text": text, "segments": segments, "language": transcript.language}


def _serialize_segment(index: int, segment: Segment, *, include_words: bool) -> dict[str, Any]:
    fields = {
        "id": index,
        "seek": int(segment.start * FRAMES_PER_SECOND),
        "start": segment.start,
        "end": segment.end,
        "text": f" {segment.text}",
        "tokens": list(segment.tokens),
        "temperature": segment.temperature,
        "avg_logprob": segment.avg_logprob,
        "compression_ratio": segment.compression_ratio,
        "no_speech_prob": segment.no_speech_prob,
        "route": segment.route,
        "group": segment.group,
        "speaker": segment.speaker,
    }
    if segment.channel is not None:
        fields["channel"] = segment.channel
    if include_words:
        fields["words"] = [asdict(word) for word in segment.words]
    return fields


def format_speaker_label(segment: Segment, label_options: Collection[str] = ()) -> str:
    """Return a label like "Ann, channel 0, child", or "" if there is nothing to show.

    Args:
        segment: Its channel is shown if set, which it is only if the user separated the channels.
        label_options: The values of `--label`. "speaker" and "group" add those fields, and "none"
            suppresses the label.
    """
    if "none" in label_options:
        return ""
    labels = []
    if "speaker" in label_options and segment.speaker:
        labels.append(segment.speaker)
    if segment.channel is not None:
        labels.append(f"channel {segment.channel}")
    if "group" in label_options:
        labels.append(segment.group or "unknown")
    return escape_unprintable(", ".join(labels))


def render_with_whisper(
    format_name: str,
    transcript: Transcript,
    options: RenderOptions,
    escape_text: Callable[[str], str] | None = None,
) -> str:
    """Return what the `whisper` command would write, with a speaker label before each segment.

    Args:
        format_name: The name of one of Whisper's writers.
        transcript: The transcript to render.
        options: The options for that writer, and for `format_speaker_label`.
        escape_text: Escapes the text of a segment or word, once it is a single printable line.
    """
    from whisper.utils import get_writer

    def prepare_text(text: str) -> str:
        # The noncharacters are removed because subtitle writers use them as placeholders.
        text = escape_unprintable(re.sub(r"[\s\ufdd0-\ufdef]+", " ", text))
        return escape_text(text) if escape_text else text

    result = build_whisper_result(transcript)
    for fields, segment in zip(result["segments"], transcript.segments, strict=True):
        label = format_speaker_label(segment, options.labels)
        prefix = f" [{label}]" if label else ""
        fields["text"] = prepare_text(prefix + fields["text"])
        for word in fields.get("words", []):
            word["word"] = prepare_text(prefix + word["word"])
            prefix = ""
    buffer = io.StringIO()
    get_writer(format_name, "").write_result(result, buffer, options.subtitles._asdict())
    return buffer.getvalue()
