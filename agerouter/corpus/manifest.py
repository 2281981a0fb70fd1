"""Reading of manifests in any supported layout, and writing of our JSON Lines format."""

import json
import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from agerouter.corpus.columns import HEADINGS_BY_FIELD, MISSING_VALUES
from agerouter.corpus.layouts import read_rows
from agerouter.corpus.rows import (
    FIELD_NAMES,
    ManifestRow,
    build_utterance,
    choose_columns,
)
from agerouter.corpus.time_columns import choose_timed_columns, has_slice_times
from agerouter.corpus.transcripts import TranscriptLoader, find_named_transcript
from agerouter.corpus.utterance import Utterance
from agerouter.errors import ManifestError
from agerouter.storage import JsonRecord, write_atomically
from agerouter.types.age import AgeLimits

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class InputError:
    """The record of an input that was skipped. It is collected and reported, not raised.

    Attributes:
        audio: The input's audio path, if it has one.
        error: The error message.
        cell: The row's corpus and age group, if known, under which a report counts it.
    """

    audio: str | None
    error: str
    cell: tuple[str, str | None] | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class Manifest:
    """The result of `read_manifest`.

    Attributes:
        entries: The utterances and errors, in the order of the file.
        columns: The field that each heading was read as, or None if the column is only kept in
            `Utterance.extra`.
        path: The manifest's file or directory.
        transcript_paths: The resolved paths of the transcripts that were read.
    """

    entries: list[Utterance | InputError]
    columns: dict[str, str | None] = field(default_factory=dict, compare=False)
    path: Path = field(default=Path(), compare=False)
    transcript_paths: frozenset[Path] = field(default=frozenset(), compare=False)

    @property
    def utterances(self) -> list[Utterance]:
        """The valid entries."""
        return [entry for entry in self.entries if isinstance(entry, Utterance)]

    @property
    def problems(self) -> list[InputError]:
        """The errors of the rows that were skipped."""
        return [entry for entry in self.entries if isinstance(entry, InputError)]


def read_manifest(
    path: str | Path,
    limits: AgeLimits | None = None,
    *,
    with_audio: bool = True,
    with_transcripts: bool = True,
    tiers: str | Sequence[str] | None = None,
) -> Manifest:
    """Read a manifest in any layout that docs/manifests.md lists.

    Args:
        path: A manifest, a directory, or one recording.
        limits: The limits of the age groups. By default, those of `AgeLimits()`.
        with_audio: If false, rows need only an id, and their audio files need not exist.
        with_transcripts: Whether a row takes its text from the transcript that it names, or from
            the one next to its audio file.
        tiers: The tiers of TextGrid and ELAN files that hold speech, as a list or with commas.

    Returns:
        The manifest. An invalid row becomes one `InputError` that lists all of its errors.

    Raises:
        ManifestError: If the manifest itself is unreadable, or has no rows.
    """
    path = Path(path)
    limits = limits or AgeLimits()
    corpus = path.resolve().name if path.is_dir() else path.stem
    rows = list(read_rows(path, with_audio=with_audio))
    valid_rows = [row for row in rows if isinstance(row, ManifestRow)]
    is_sliced = has_slice_times(path, valid_rows, with_audio=with_audio)
    find_row_error = _find_audio_error if with_audio else _find_id_error
    transcript_loader = TranscriptLoader(limits, _parse_tier_names(tiers))
    entries: list[Utterance | InputError] = []
    fields_by_heading: dict[str, str | None] = {}
    first_locations: dict[object, str] = {}  # by audio key or id, to detect duplicates
    for row in rows:
        if isinstance(row, str):
            entries.append(InputError(None, row))
            continue
        columns = choose_timed_columns(row) if is_sliced else choose_columns(row)
        fields_by_heading = dict.fromkeys(row.cells) | fields_by_heading
        for field_name, column in columns.items():
            if field_name in FIELD_NAMES:
                fields_by_heading[column.heading] = field_name
        utterance, error_messages = build_utterance(row, columns, corpus, limits)
        row_error = find_row_error(utterance, row, first_locations)
        if row_error:
            error_messages.insert(0, row_error)
        if error_messages:
            has_audio = _has_audio_path(utterance, row) and not row.audio_error
            audio = str(utterance.audio) if has_audio else None
            subset = (utterance.corpus, utterance.group)
            entries.append(InputError(audio, ". ".join(error_messages), subset))
        elif with_transcripts:
            entries += _apply_transcript(utterance, row, transcript_loader)
        else:
            entries.append(utterance)
    if not entries:
        raise ManifestError(f"{path}: no rows; list at least one recording")
    for tier_name in transcript_loader.list_missing_tiers():
        log.warning("%s: no transcript has the tier %r; check --tiers", path, tier_name)
    return Manifest(entries, fields_by_heading, path, frozenset(transcript_loader.paths))


def _parse_tier_names(tiers: str | Sequence[str] | None) -> list[str]:
    names = tiers.split(",") if isinstance(tiers, str) else tiers or ()
    return [name.strip() for name in names if name.strip()]


def _has_audio_path(utterance: Utterance, row: ManifestRow) -> bool:
    return utterance.audio != row.audio_root  # an empty cell yields the root itself


def _apply_transcript(
    utterance: Utterance, row: ManifestRow, transcript_loader: TranscriptLoader
) -> Sequence[Utterance | InputError]:
    """Return the utterances of the row's transcript, or `utterance` itself if it has none."""
    try:
        if utterance.text is not None:
            path = find_named_transcript(utterance, row)
        elif _has_audio_path(utterance, row) and not utterance.is_slice:
            path = transcript_loader.find_transcript(utterance.audio)
        else:
            path = None
        if path is None:
            return [utterance]
        return transcript_loader.read_utterances(replace(utterance, text=None), path)
    except ManifestError as error:
        return [InputError(str(utterance.audio), str(error), (utterance.corpus, utterance.group))]


def _find_audio_error(
    utterance: Utterance, row: ManifestRow, first_locations: dict[object, str]
) -> str | None:
    """Return a message if the audio is missing or a duplicate. Updates `first_locations`."""
    if row.audio_error:
        return row.audio_error
    if not _has_audio_path(utterance, row):
        return f"{row.location}: no audio path; fill in 'audio' or remove the row"
    if not os.path.isfile(utterance.audio):
        return (
            f"{row.location}: no audio file {utterance.audio}; "
            "relative paths start at the manifest's directory"
        )
    first_location = first_locations.setdefault(utterance.audio_key, row.location)
    if first_location != row.location:
        return (
            f"{row.location}: {utterance.audio} is already listed at {first_location}; "
            "keep one row for each clip"
        )
    return None


def _find_id_error(
    utterance: Utterance, row: ManifestRow, first_locations: dict[object, str]
) -> str | None:
    """Return a message if the id is missing or a duplicate. Updates `first_locations`."""
    if not utterance.id:
        return f"{row.location}: no id or audio path; fill one in or remove the row"
    first_location = first_locations.setdefault(utterance.id, row.location)
    if first_location != row.location:
        return (
            f"{row.location}: {utterance.id!r} is already listed at {first_location}; "
            "give each row a unique id"
        )
    return None


def serialize_utterance(utterance: Utterance) -> JsonRecord:
    """Return `utterance` as a record of our JSON Lines format, with an absolute audio path."""
    fields = {
        headings[0]: getattr(utterance, field_name)
        for field_name, headings in HEADINGS_BY_FIELD.items()
    }
    has_study_arm = utterance.extra.get("group", "").strip().lower() not in MISSING_VALUES
    if has_study_arm:
        fields["age_group"] = fields.pop("group")
    record: JsonRecord = dict(utterance.extra)
    for heading, value in fields.items():
        is_unset_slice_field = value is None and heading.startswith("audio_")
        if not is_unset_slice_field:
            record[heading] = value
    record["audio"] = str(utterance.audio.absolute())
    return record


def write_manifest(path: Path, utterances: Iterable[Utterance]) -> None:
    """Write `utterances` to `path` as JSON Lines, atomically."""
    records = map(serialize_utterance, utterances)
    lines = [json.dumps(record, ensure_ascii=False) + "\n" for record in records]
    write_atomically(path, "".join(lines))
