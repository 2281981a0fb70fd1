"""Tables in Excel workbooks."""

import logging
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from agerouter.corpus.columns import (
    HEADER_SEARCH_LINES,
    TableHeader,
    has_key_column,
    map_cells_to_headings,
    select_header,
)
from agerouter.corpus.rows import ManifestRow, format_cell
from agerouter.errors import ManifestError
from agerouter.formats.text_files import check_unpacked_size

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
MAX_WORKBOOK_MB = 64  # in memory, its cells take many times their decompressed size
MAX_CELL_COUNT = 20_000_000

log = logging.getLogger(__name__)


def read_workbook_rows(path: Path, key_headings: Sequence[str]) -> Iterator[ManifestRow]:
    """Yield the rows of the visible sheet with the most recognised headings.

    Logs a warning if another sheet also has one of `key_headings`.

    Raises:
        ManifestError: If the workbook is unreadable or too large, or no sheet has a header.
    """
    rows_by_sheet = _read_visible_sheets(path)
    candidates = []
    for title, rows in rows_by_sheet.items():
        for row_index, cells in enumerate(rows[:HEADER_SEARCH_LINES]):
            candidates.append(TableHeader(row_index, cells, sheet_title=title))
    header = select_header(path, candidates, key_headings)
    ignored_titles = {
        candidate.sheet_title
        for candidate in candidates
        if candidate.sheet_title != header.sheet_title
        and has_key_column(candidate.headings, key_headings)
    }
    if ignored_titles:
        log.warning(
            "%s: only the sheet %r is read; to use %s, save it separately",
            path,
            header.sheet_title,
            ", ".join(map(repr, sorted(ignored_titles))),
        )
    first_row_index = header.row_index + 1
    data_rows = rows_by_sheet[header.sheet_title][first_row_index:]
    for row_number, cells in enumerate(data_rows, first_row_index + 1):
        if "".join(cells).strip() and cells != header.headings:
            cells_by_heading = map_cells_to_headings(header.headings, cells)
            yield ManifestRow(f"{path}:{row_number}", cells_by_heading, path.parent)


def _read_visible_sheets(path: Path) -> dict[str, list[list[str]]]:
    """Return the rows of each visible sheet, by its title."""
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            members = [member for member in archive.infolist() if "/media/" not in member.filename]
        check_unpacked_size(path, sum(member.file_size for member in members), MAX_WORKBOOK_MB)
        with warnings.catch_warnings(action="ignore"):  # about styles that it could not write back
            workbook = openpyxl.load_workbook(path, data_only=True)
    except ManifestError:
        raise
    except Exception as error:  # openpyxl propagates any exception of its parsers
        raise ManifestError(
            f"{path}: cannot be read as a workbook ({error}); "
            "check the path, or save it again as .xlsx without a password"
        ) from None
    rows_by_sheet = {}
    for sheet in workbook.worksheets:
        if sheet.sheet_state != "visible":
            continue
        if sheet.max_row * sheet.max_column > MAX_CELL_COUNT:
            raise ManifestError(
                f"{path}: the sheet {sheet.title!r} spans {sheet.dimensions}, over the limit of "
                f"{MAX_CELL_COUNT:,} cells; delete the rows and columns that are not in use"
            )
        rows = [list(map(format_cell, row)) for row in sheet.values]
        for merged_range in sheet.merged_cells.ranges:  # its value applies to each of its rows
            column_index = merged_range.min_col - 1
            for row in rows[merged_range.min_row : merged_range.max_row]:
                row[column_index] = rows[merged_range.min_row - 1][column_index]
        rows_by_sheet[sheet.title] = rows
    return rows_by_sheet
