"""Interpretation of ambiguous columns like `start` and `end`.

They may be times in each audio file. But clips that are already cut often keep the times from
their source recording. The durations of the files distinguish the two cases.
"""

import logging
from collections.abc import Sequence
from pathlib import Path

from agerouter.audio import MAX_SLICE_OVERRUN_SECONDS
from agerouter.audio.files import read_declared_duration
from agerouter.corpus.columns import ManifestColumn, find_columns
from agerouter.corpus.rows import ManifestRow, build_utterance, choose_columns
from agerouter.corpus.utterance import Utterance
from agerouter.types.age import AgeLimits

MAX_PROBED_FILE_COUNT = 40

log = logging.getLogger(__name__)


def choose_timed_columns(row: ManifestRow) -> dict[str, ManifestColumn]:
    """Return `choose_columns(row)`, with ambiguous times as the slice if it has no others."""
    columns = choose_columns(row)
    if "ambiguous_start" in columns and columns.keys().isdisjoint({"start", "end"}):
        columns["start"] = columns["ambiguous_start"]
        if "ambiguous_end" in columns:
            columns["end"] = columns["ambiguous_end"]
        elif "duration" in columns:
            columns["length"] = columns["duration"]
    return columns


def has_slice_times(path: Path, rows: Sequence[ManifestRow], *, with_audio: bool) -> bool:
    """Return whether the ambiguous times of `rows` select slices of their files.

    Logs a warning if the decision is uncertain and affects which audio is read.

    Args:
        path: The manifest, for the warning.
        rows: All of its rows.
        with_audio: Whether the audio is required. This decides if no file's duration is readable.
    """
    ambiguous_rows = [row for row in rows if _has_ambiguous_times(row)]
    if not ambiguous_rows:
        return False
    utterances = []
    for row in ambiguous_rows:
        utterance, _ = build_utterance(row, choose_timed_columns(row), "", AgeLimits())
        utterances.append(utterance)
    slice_count = len({(utterance.audio, utterance.start) for utterance in utterances})
    file_count = len({utterance.audio for utterance in utterances})
    if slice_count > file_count:
        return True
    timed_utterances = [utterance for utterance in utterances if utterance.start is not None]
    votes = _collect_votes(timed_utterances)
    is_sliced = sum(votes) > 0 if votes else with_audio and bool(timed_utterances)
    heading = choose_timed_columns(ambiguous_rows[0])["start"].heading
    if is_sliced:
        log.warning(
            "%s: %r is taken as a time in each file, so only that part is read; "
            "rename the column to read whole files, or call it audio_start to confirm",
            path,
            heading,
        )
    elif any(votes) or not timed_utterances:
        log.warning(
            "%s: the times under %r do not fit the files, so these are read whole; "
            "for parts of files, give seconds under audio_start and audio_end",
            path,
            heading,
        )
    return is_sliced


def _has_ambiguous_times(row: ManifestRow) -> bool:
    if "ambiguous_start" not in find_columns(tuple(row.cells)):
        return False
    return choose_timed_columns(row) != choose_columns(row)


def _collect_votes(utterances: Sequence[Utterance]) -> list[int]:
    """Return a vote for each of an evenly spaced sample of `utterances` with a readable file."""
    step = len(utterances) // MAX_PROBED_FILE_COUNT + 1
    votes = []
    for utterance in utterances[::step]:
        file_duration = read_declared_duration(utterance.audio)
        if file_duration:
            votes.append(_compute_vote(utterance, file_duration))
    return votes


def _compute_vote(utterance: Utterance, file_duration: float) -> int:
    """Return 1 if the times are within the file, -1 if they cannot be, and 0 if they span it."""
    start = utterance.start or 0
    end = utterance.end or file_duration
    tolerance = min(MAX_SLICE_OVERRUN_SECONDS, max(start / 2, 0.1))
    if utterance.end and abs(end - start - file_duration) < tolerance:
        return -1 if start else 0
    is_within_file = start < file_duration and end <= file_duration + MAX_SLICE_OVERRUN_SECONDS
    return 1 if is_within_file else -1
