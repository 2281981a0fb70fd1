"""The row that every manifest reader yields, and its conversion to an `Utterance`."""

import functools
import json
import os
import re
from collections.abc import Callable, Mapping
from datetime import timedelta
from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple

from agerouter.corpus.columns import (
    HEADINGS_BY_FIELD,
    MISSING_VALUES,
    ManifestColumn,
    find_columns,
    normalize_heading,
)
from agerouter.corpus.utterance import Utterance, format_slice_suffix
from agerouter.errors import ManifestError
from agerouter.formats.text_files import parse_time
from agerouter.types.age import GROUPS_BY_NAME, Age, AgeGroup, AgeLimits, parse_age, parse_group

FIELD_NAMES = (*HEADINGS_BY_FIELD, "length")  # "length" is for an ambiguous start without an end
SEXES_BY_NAME = {
    **dict.fromkeys(("f", "female", "woman", "girl"), "female"),
    **dict.fromkeys(("m", "male", "man", "boy"), "male"),
}
COMMAND_SOURCE_ERROR = (
    "commands are never run; run it yourself, save its output as a WAV file and list that path. "
    "If it only converts a file, list that file: any format is read"
)


class ManifestRow(NamedTuple):
    """One row of a manifest in any layout, before its cells are parsed."""

    location: str  # file and line, for messages
    cells: dict[str, str]  # by heading
    audio_root: Path  # the directory that the audio path is relative to
    audio_error: str | None = None  # why its audio is unavailable
    age_location: str | None = None  # set if another file holds the age
    blank_headings: frozenset[str] = frozenset()  # cells that are explicitly empty, not missing
    audio_heading: str | None = None  # set if the layout determines the audio column


def format_cell(value: object) -> str:
    """Return a typed value from JSON, Parquet or a workbook as the text of a cell."""
    if isinstance(value, timedelta):
        return str(value.total_seconds())
    if isinstance(value, dict | list | bool):
        return json.dumps(value)
    return "" if value is None else str(value)


def find_blank_keys(record: Mapping[str, object]) -> frozenset[str]:
    """Return the keys of `record` whose values are empty strings or whitespace."""
    return frozenset(
        key for key, value in record.items() if isinstance(value, str) and not value.strip()
    )


def find_audio_root(manifest_directory: Path, audio: str) -> Path:
    """Return the directory in which the relative path `audio` exists, or `manifest_directory`.

    A toolkit's paths are relative to where its scripts ran, so the two parents of
    `manifest_directory` and the working directory are also tried.
    """
    roots = [manifest_directory, *manifest_directory.resolve().parents[:2], Path.cwd()]
    return next((root for root in roots if os.path.exists(root / audio)), manifest_directory)


def choose_columns(row: ManifestRow) -> dict[str, ManifestColumn]:
    """Return the preferred column of `row` for each field that it has."""
    columns = {}
    for field_name, candidates in find_columns(tuple(row.cells)).items():
        if field_name == "group":
            candidates = [column for column in candidates if not _is_study_arm(row, column)]
        if candidates:
            columns[field_name] = candidates[0]
    if row.audio_heading:
        columns["audio"] = ManifestColumn(row.audio_heading)
    return columns


def _is_study_arm(row: ManifestRow, column: ManifestColumn) -> bool:
    """Return whether the cell is a label like "control", which stays in `Utterance.extra`."""
    if normalize_heading(column.heading) != "group":
        return False
    return not _is_similar_to_age_group(row.cells[column.heading].strip())


@functools.lru_cache
def _is_similar_to_age_group(value: str) -> bool:
    """Return whether `value` is the name of an age group, or a probable misspelling of one."""
    if not value.isalpha():
        return False
    return bool(get_close_matches(value.lower(), [*GROUPS_BY_NAME, "kid"], n=1, cutoff=0.8))


def build_utterance(
    row: ManifestRow, columns: Mapping[str, ManifestColumn], corpus: str, limits: AgeLimits
) -> tuple[Utterance, list[str]]:
    """Parse the cells of `row`.

    Args:
        row: The row to parse.
        columns: The column for each field.
        corpus: The corpus name to use if the row has none.
        limits: The limits that map an age to its group.

    Returns:
        The utterance, in which an invalid field is None, and a message for each invalid cell.
    """
    parser = _CellParser(row, columns)
    age, group = _parse_age_and_group(parser, limits, row.age_location)
    start = parser.parse_field("start", parse_time)
    end = parser.parse_field("end", parse_time)
    duration = parser.parse_field("length", parse_time)
    if duration is not None:
        end = round((start or 0) + duration, 6)
    if end is not None and end <= (start or 0):
        parser.error_messages.append(
            f"{row.location}: it ends at {end:g} s, not after its start; correct its times"
        )
    channel = parser.parse_field("channel", _parse_channel)
    values = parser.values
    text = " ".join(values["text"].split())
    is_explicitly_empty = "text" in columns and columns["text"].heading in row.blank_headings
    utterance = Utterance(
        id=values["id"] or values["audio"] + format_slice_suffix(start, channel),
        audio=row.audio_root / values["audio"].replace("\\", "/"),
        text=text if text or is_explicitly_empty else None,
        speaker=values["speaker"] or None,
        age=age,
        group=group,
        sex=SEXES_BY_NAME.get(values["sex"].lower().split("_")[0]),
        language=values["language"] or None,
        corpus=values["corpus"] or corpus,
        extra=parser.extra_cells,
        start=start,
        end=end,
        channel=channel,
    )
    return utterance, parser.error_messages


class _CellParser:
    """Parses the cells of one row by field name, and collects their error messages."""

    def __init__(self, row: ManifestRow, columns: Mapping[str, ManifestColumn]) -> None:
        self.values = dict.fromkeys(FIELD_NAMES, "")
        self.extra_cells = dict(row.cells)
        self.error_messages: list[str] = []
        self._location = row.location
        for field_name in columns.keys() & self.values.keys():
            column = columns[field_name]
            value = self.extra_cells.pop(column.heading).strip()
            if column.unit and re.fullmatch(r"[\d.,+ -]*\d\+?", value):
                value += f" {column.unit}"
            self.values[field_name] = value

    def parse_field[Value](
        self, field_name: str, parse_value: Callable[[str], Value], location: str | None = None
    ) -> Value | None:
        """Return the parsed value, or None if it is missing or invalid."""
        value = self.values[field_name]
        if value.lower() in MISSING_VALUES:
            return None
        try:
            return parse_value(value)
        except ManifestError as error:
            self.error_messages.append(f"{location or self._location}: {error}")
            return None


def _parse_age_and_group(
    parser: _CellParser, limits: AgeLimits, age_location: str | None
) -> tuple[Age | None, AgeGroup | None]:
    """Return a row's age and group. An explicit group takes precedence over that of the age."""

    def parse_group_or_range(value: str) -> AgeGroup:
        if re.search(r"\d[-+s ]", value):
            return limits.get_group(parse_age(value))
        return parse_group(value)

    group = parser.parse_field("group", parse_group_or_range)
    age_spelling = parser.values["age"].lower()
    if age_spelling in GROUPS_BY_NAME and age_spelling != "teens":  # "teens" is also a decade
        return None, group or GROUPS_BY_NAME[age_spelling]
    age = parser.parse_field("age", parse_age, age_location)
    if age is not None and group is None:
        group = parser.parse_field("age", lambda _: limits.get_group(age), age_location)
    return age, group


def _parse_channel(value: str) -> int:
    match = re.fullmatch(r"(\d{1,4})(?:[.,]0*)?", value)
    if match is None:
        raise ManifestError(f"cannot read {value!r} as a channel; give an integer from 0")
    return int(match[1])
