"""Conversions of results that several host libraries share."""

import bisect
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from agerouter.errors import AgeRouterError
from agerouter.formats.whisper_result import FRAMES_PER_SECOND, build_whisper_result
from agerouter.integrations.base import SpeakerLookup, TimedResult
from agerouter.types.hypothesis import SEGMENT_SCORE_NAMES
from agerouter.types.transcript import Transcript, Turn

WHISPER_SEGMENT_KEYS = ("id", "seek", "start", "end", "text", "tokens", *SEGMENT_SCORE_NAMES)
WHISPER_WORD_KEYS = ("word", "start", "end", "probability")


def extract_text(result: Any) -> str:
    """Return the text of any host's `result`, without surrounding whitespace.

    Raises:
        AgeRouterError: If `result` is no string, and has neither text nor segments.
    """
    if isinstance(result, tuple) and result:
        # faster-whisper returns (segments, info), and a user's function may return (text, ...).
        result = result[0] if isinstance(result[0], str) else {"segments": result[0]}
    if not isinstance(result, Mapping):
        text = getattr(result, "text", result)
    elif "text" not in result and "segments" in result:
        return " ".join(extract_text(segment) for segment in result["segments"])
    else:
        text = result.get("text")
    if not isinstance(text, str):
        raise AgeRouterError(
            f"the pipeline returned a {type(result).__name__} with no text; "
            "return a string, or an object with 'text' or 'segments'"
        )
    return text.strip()


def convert_to_whisper_dict(transcript: Transcript, *, include_words: bool) -> dict[str, Any]:
    """Return `transcript` as openai-whisper's result, without agerouter's additional keys."""
    result = build_whisper_result(transcript)
    segments = []
    for full_segment in result["segments"]:
        segment = {key: full_segment[key] for key in WHISPER_SEGMENT_KEYS}
        if include_words:
            words = full_segment.get("words", [])
            segment["words"] = [{key: word[key] for key in WHISPER_WORD_KEYS} for word in words]
        segments.append(segment)
    return result | {"segments": segments, "language": result["language"] or "en"}


def merge_whisper_dicts(timed_results: Sequence[TimedResult]) -> dict[str, Any]:
    """Merge results that have openai-whisper's keys, or a subset, onto the recording's timeline."""
    segments: list[dict[str, Any]] = []
    for start, result in timed_results:
        for segment in result["segments"]:
            shifted_segment = _shift_timestamps(segment, start)
            if "id" in shifted_segment:
                shifted_segment["id"] = len(segments)
            segments.append(shifted_segment)
    merged_result = timed_results[0].result | {"segments": segments}
    if "text" in merged_result:
        merged_result["text"] = "".join(result["text"] for _, result in timed_results)
    return merged_result


def find_speaker(turns: Sequence[Turn], start: float, end: float) -> str:
    """Return the speaker whose `turns` overlap most of `start` to `end`, or else lie nearest."""
    first_index = bisect.bisect(turns, start, key=lambda turn: turn.end)
    end_index = bisect.bisect(turns, end, key=lambda turn: turn.start)
    nearby_turns = turns[max(0, first_index - 1) : end_index + 1]
    overlaps = [min(end, turn.end) - max(start, turn.start) for turn in nearby_turns]
    seconds_by_speaker: dict[str, float] = defaultdict(float)
    for turn, overlap in zip(nearby_turns, overlaps, strict=True):
        if overlap > 0 or overlap == max(overlaps):
            seconds_by_speaker[str(turn.speaker)] += overlap
    return max(seconds_by_speaker, key=seconds_by_speaker.__getitem__)


def label_whisper_dict(result: dict[str, Any], find_speaker: SpeakerLookup) -> dict[str, Any]:
    """Return `result` with the key "speaker" in each segment and word, as whisperX has it."""

    def label_item(segment_or_word: dict[str, Any]) -> dict[str, Any]:
        speaker = find_speaker(segment_or_word["start"], segment_or_word["end"])
        labelled_item: dict[str, Any] = segment_or_word | {"speaker": speaker}
        if "words" in labelled_item:
            labelled_item["words"] = list(map(label_item, labelled_item["words"]))
        return labelled_item

    return result | {"segments": list(map(label_item, result["segments"]))}


def shift_time(seconds: float, offset_seconds: float) -> float:
    """Return `seconds` plus `offset_seconds`, rounded to a millisecond."""
    return round(seconds + offset_seconds, 3)


def shift_seek(frame_index: int, offset_seconds: float) -> int:
    """Return a segment's `seek`, which counts spectrogram frames, plus `offset_seconds`."""
    return frame_index + round(offset_seconds * FRAMES_PER_SECOND)


def _shift_timestamps(segment_or_word: Mapping[str, Any], offset_seconds: float) -> dict[str, Any]:
    shifted = dict(segment_or_word)
    shifted["start"] = shift_time(shifted["start"], offset_seconds)
    shifted["end"] = shift_time(shifted["end"], offset_seconds)
    if "seek" in shifted:
        shifted["seek"] = shift_seek(shifted["seek"], offset_seconds)
    if "words" in shifted:
        shifted["words"] = [_shift_timestamps(word, offset_seconds) for word in shifted["words"]]
    return shifted
