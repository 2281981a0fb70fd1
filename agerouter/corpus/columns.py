"""Recognition of a table's header row, and of the field that each heading stands for."""

import functools
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from agerouter.errors import ManifestError
from agerouter.formats.text_files import SECONDS_PER_UNIT
from agerouter.types.age import MONTHS_PATTERN, YEARS_PATTERN

# Each field's headings, in order of preference. `write_manifest` uses the first.
HEADINGS_BY_FIELD = {
    "audio": (
        "audio", "path", "filename", "audio_filepath", "file_name", "audio_file", "audio_path",
        "file_path", "wav_filename", "wav_path", "sound_file", "file", "wav", "recording",
    ),
    "text": ("text", "sentence", "transcript", "transcription"),
    "speaker": (
        "speaker", "client_id", "speaker_id", "participant", "participant_id", "subject_id",
        "child_id", "subject", "talker",
    ),
    "age": ("age", "speaker_age", "participant_age", "child_age", "age_range"),
    "group": ("group", "age_group"),
    "sex": ("sex", "gender"),
    "language": ("language", "locale", "lang"),
    "corpus": ("corpus",),
    "id": ("id",),
    "start": ("audio_start",),
    "end": ("audio_end",),
    "channel": ("audio_channel",),
}  # fmt: skip
# These may be times in the file, or in a longer recording that the file was cut from.
AMBIGUOUS_TIME_HEADINGS = {
    "ambiguous_start": ("start", "start_time", "begin", "begin_time"),
    "ambiguous_end": ("end", "end_time", "stop", "stop_time"),
    "duration": ("duration",),
}
UNIT_PATTERNS = {
    "years": rf"{YEARS_PATTERN}|y\w*[;:] ?m\w*(?:\.d\w*)?",
    "months": MONTHS_PATTERN,
    "s": r"s|secs?|seconds?|(?:h+:)?m+:s+(?:[.,]\w+)?",
    "ms": r"ms|msecs?|milliseconds?",
    "min": r"mins?|minutes?",
}
# The units that a heading may name. A heading with any other suffix is a different column.
UNITS_BY_FIELD = {
    "age": ("years", "months"),
    **dict.fromkeys(("start", "end", *AMBIGUOUS_TIME_HEADINGS), tuple(SECONDS_PER_UNIT)),
    **dict.fromkeys(("group", "id", "channel"), ()),
}
HEADER_SEARCH_LINES = 50
MISSING_VALUES = {"", "na", "n/a", "nan", "null", "none", "unknown", "-", "?"}


class ManifestColumn(NamedTuple):
    """A heading as it is written, and the unit that it names, if any."""

    heading: str
    unit: str = ""


class TableHeader(NamedTuple):
    """A row that may be a table's header."""

    row_index: int
    headings: list[str]
    delimiter: str = ""  # of a text file
    sheet_title: str = ""  # of a workbook


def normalize_heading(heading: str) -> str:
    """Return `heading` in lower case, with underscores for spaces and hyphens."""
    return re.sub(r"[\s-]+", "_", unicodedata.normalize("NFKC", heading).strip().lower())


@functools.lru_cache
def find_columns(headings: tuple[str, ...]) -> dict[str, list[ManifestColumn]]:
    """Return the candidate columns among `headings` for each field, in order of preference."""
    candidates = []
    for heading in headings:
        key = normalize_heading(heading)
        for field_name, spellings in (HEADINGS_BY_FIELD | AMBIGUOUS_TIME_HEADINGS).items():
            for rank, spelling in enumerate(spellings):
                unit = _match_heading(key, field_name, spelling)
                if unit is not None:
                    sort_key = (key != spelling, rank, unit == "months")
                    candidates.append((sort_key, field_name, ManifestColumn(heading, unit)))
        if key.endswith("_file_name"):  # Hugging Face's convention, as a last resort
            sort_key = (True, 100, "audio" not in key)
            candidates.append((sort_key, "audio", ManifestColumn(heading)))
    columns_by_field: dict[str, list[ManifestColumn]] = {}
    for _, field_name, column in sorted(candidates, key=lambda candidate: candidate[0]):
        columns_by_field.setdefault(field_name, []).append(column)
    return columns_by_field


def _match_heading(key: str, field_name: str, spelling: str) -> str | None:
    """Return the unit in a normalised heading like "age_(years)" or "start_ms".

    Returns "" if `key` is `spelling` without a unit, and None if it is a different column.
    """
    spelling_pattern = spelling.replace("_", "[_.]?")
    match = re.fullmatch(rf"{spelling_pattern}(?:_?[(\[](.*)[)\]]|[_.]?(.*?))[:#]?", key)
    if match is None:
        return None
    bracketed_suffix, unbracketed_suffix = match.groups()
    suffix = bracketed_suffix or unbracketed_suffix or ""
    suffix = suffix.replace("_", " ").strip().removeprefix("in ")
    if not suffix or (bracketed_suffix and field_name not in UNITS_BY_FIELD):
        return ""
    for unit in UNITS_BY_FIELD.get(field_name, ()):
        if unit and re.fullmatch(UNIT_PATTERNS[unit], suffix):
            return unit
    return None


def has_key_column(headings: Sequence[str], key_headings: Sequence[str]) -> bool:
    """Return whether one of `headings` is a spelling of one of `key_headings`."""
    if "audio" in key_headings and "audio" in find_columns(tuple(headings)):
        return True
    return any(normalize_heading(heading) in key_headings for heading in headings)


def select_header(
    path: Path, candidates: Iterable[TableHeader], key_headings: Sequence[str]
) -> TableHeader:
    """Return the candidate with the most recognised columns, which skips any title above it.

    Args:
        path: The table's file, for messages.
        candidates: The first rows of the table.
        key_headings: The header must have one of these.

    Raises:
        ManifestError: If no candidate has a key column, or a column that is used appears twice.
    """
    headers = [header for header in candidates if has_key_column(header.headings, key_headings)]
    if not headers:
        key_names = "'audio' or 'id'" if "id" in key_headings else "'audio'"
        raise ManifestError(
            f"{path}: no header row with an {key_names} column; "
            "name the columns audio, text, speaker, and age or group"
        )
    header = max(headers, key=lambda header: len(find_columns(tuple(header.headings))))
    keys = [normalize_heading(heading) for heading in header.headings]
    for columns in find_columns(tuple(header.headings)).values():
        key = normalize_heading(columns[0].heading)
        if keys.count(key) > 1:
            raise ManifestError(
                f"{path}:{header.row_index + 1}: the column {key!r} appears twice; keep one"
            )
    return header


def map_cells_to_headings(headings: Sequence[str], cells: Sequence[str]) -> dict[str, str]:
    """Return `cells` by heading, without those whose heading is empty."""
    return {heading: cell for heading, cell in zip(headings, cells, strict=False) if heading}
