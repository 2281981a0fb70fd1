"""Escaping that prevents a spreadsheet from evaluating users' text as a formula."""

import csv
import re

from agerouter.errors import escape_unprintable

FORMULA_START_PATTERN = re.compile(r"\s*[=+@-]")


def escape_formula(text: str) -> str:
    """Escape control characters, and prefix an apostrophe if `text` would be evaluated."""
    text = escape_unprintable(text)
    return f"'{text}" if FORMULA_START_PATTERN.match(text) else text


def escape_tsv_cell(text: str) -> str:
    """Escape `text` for a cell of a tab-separated file.

    Text that starts with a quotation mark is quoted, because it could otherwise hide a formula or
    the following rows. Any other text passes through `escape_formula`.
    """
    if text.startswith('"'):
        return '"' + text.replace('"', '""') + '"'
    return escape_formula(text)


def unescape_tsv_cell(cell: str) -> str:
    """Invert `escape_tsv_cell`."""
    if re.fullmatch(r'"""(?:[^"]|"")*+"', cell):
        return next(csv.reader([cell]))[0]
    if cell.startswith("'") and FORMULA_START_PATTERN.match(cell, 1):
        return cell[1:]
    return cell
