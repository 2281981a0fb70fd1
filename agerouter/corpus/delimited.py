"""Tables in delimited text, such as CSV and TSV. A malformed row does not affect the others."""

import csv
from collections.abc import Iterator, Sequence
from pathlib import Path

from agerouter.audio.files import has_audio_suffix
from agerouter.corpus.columns import (
    HEADER_SEARCH_LINES,
    TableHeader,
    map_cells_to_headings,
    select_header,
)
from agerouter.corpus.rows import ManifestRow
from agerouter.corpus.toolkits.common_voice import (
    find_clip_directory,
    is_common_voice_header,
    split_common_voice_line,
)

DELIMITERS = "\t,;|"
MAX_CELL_CHARACTERS = 50_000_000
MAX_HEADER_CHARACTERS = 100_000


def read_delimited_rows(
    path: Path, lines: Sequence[str], key_headings: Sequence[str]
) -> Iterator[ManifestRow | str]:
    """Yield each row in the `lines` of `path`, or an error message for a malformed row.

    Raises:
        ManifestError: If no line is a header with one of `key_headings`.
    """
    # The limit is global to the process, and its default rejects the text of a few hours' speech.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    header = select_header(path, _generate_header_candidates(lines), key_headings)
    headings = header.headings
    is_common_voice = is_common_voice_header(headings)
    audio_root = find_clip_directory(path.parent) if is_common_voice else path.parent
    line_index = header.row_index + 1
    while line_index < len(lines):
        location = f"{path}:{line_index + 1}"
        line = lines[line_index]
        cells, line_count = _parse_row(lines, line_index, header, is_common_voice=is_common_voice)
        line_index += line_count
        if cells is None and len(line) > MAX_CELL_CHARACTERS:
            yield f"{location}: a cell is over the limit of {MAX_CELL_CHARACTERS:,} characters"
        elif cells is None:
            yield (
                f"{location}: unclosed or stray quotation mark; "
                "enclose the cell in quotation marks, and double each one inside it"
            )
        elif not "".join(cells).strip() or cells == headings:
            continue
        elif "".join(cells[len(headings) :]).strip():
            yield (
                f"{location}: {len(cells)} cells under {len(headings)} headings; "
                f"put quotation marks around a cell that contains {header.delimiter!r}"
            )
        else:
            yield ManifestRow(location, map_cells_to_headings(headings, cells), audio_root)


def _generate_header_candidates(lines: Sequence[str]) -> Iterator[TableHeader]:
    """Yield each of the first lines, split by each delimiter."""
    for line_index, line in enumerate(lines[:HEADER_SEARCH_LINES]):
        if len(line) >= MAX_HEADER_CHARACTERS:
            continue
        for delimiter in DELIMITERS:
            reader = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
            yield TableHeader(line_index, next(reader, []), delimiter=delimiter)


def _parse_row(
    lines: Sequence[str], line_index: int, header: TableHeader, *, is_common_voice: bool
) -> tuple[list[str] | None, int]:
    """Return the cells of the row at `line_index`, or None if it is malformed, and its line count.

    A tab-separated row with invalid quoting is read with literal quotation marks.
    """
    is_tab_separated = header.delimiter == "\t"
    if is_tab_separated and is_common_voice:
        return split_common_voice_line(lines[line_index]), 1
    quoted_row = _parse_quoted_row(lines, line_index, header)
    if quoted_row is not None:
        return quoted_row
    if is_tab_separated:
        return lines[line_index].rstrip("\n").split("\t"), 1
    return None, 1


def _parse_quoted_row(
    lines: Sequence[str], line_index: int, header: TableHeader
) -> tuple[list[str], int] | None:
    """Return the cells and line count of the row at `line_index`, or None for invalid quoting."""
    remaining_lines = (lines[index] for index in range(line_index, len(lines)))  # no copy
    reader = csv.reader(
        remaining_lines, delimiter=header.delimiter, skipinitialspace=True, strict=True
    )
    try:
        cells = next(reader)
    except csv.Error:
        return None
    row_lines = lines[line_index : line_index + reader.line_num]
    if len(row_lines) > 1 and _has_merged_rows(cells, row_lines, header):
        return None
    return cells, reader.line_num


def _has_merged_rows(cells: Sequence[str], lines: Sequence[str], header: TableHeader) -> bool:
    """Return whether `lines` are several rows that two stray quotation marks joined."""
    delimiter = header.delimiter
    if any(has_audio_suffix(cell) for cell in cells if "\n" not in cell):
        multiline_text = delimiter.join(cell for cell in cells if "\n" in cell)
        fragments = multiline_text.replace("\n", delimiter).split(delimiter)
        return any(map(has_audio_suffix, fragments))
    delimiters_per_row = len(header.headings) - 1
    return all(line.count(delimiter) >= delimiters_per_row for line in lines if line.strip())
