"""LaTeX tables for a paper, each in a separate file with a label, and sized to fit the page.

A table that is too wide or too long is split into several floats, so only booktabs is needed.
"""

import itertools
import re
import textwrap
from collections.abc import Container, Iterable, Iterator, Sequence
from pathlib import Path

from agerouter.errors import escape_unprintable
from agerouter.evaluation.reports.blocks import Block, Notes, Table

FILE_HEADER = "% Written by agerouter. Needs \\usepackage{booktabs}\n"
MAX_TABLE_WIDTH_POINTS = 340.0  # slightly less than the text width of the `article` class
COLUMN_GAP_POINTS = 6.0
MAX_TABLE_LINES = 40  # leaves space on the page for the caption
MAX_NAME_WORDS = 5
MAX_NAME_LENGTH = 60
# The characters in one line of a cell.
HEADING_LINE_LENGTH = 10
LABEL_LINE_LENGTH = 20
VALUE_LINE_LENGTH = 40
# The widths of \footnotesize characters in points, slightly overestimated.
CHARACTER_WIDTHS = {
    **dict.fromkeys(" .,:;!'|ijl", 2.9),
    **dict.fromkeys("()[]frstI", 3.4),
    **dict.fromkeys("0123456789acegoz/", 4.3),
    **dict.fromkeys("bdhknpquvxy", 4.8),
    **dict.fromkeys("MW", 8.8),
}
DEFAULT_CHARACTER_WIDTH = 7.1
LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    # Without braces, these would be read as an argument of the line break before them.
    | {character: f"{{{character}}}" for character in "[]*"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)

type WrappedRow = list[list[str]]  # the lines of each cell


def render_latex(
    blocks: Iterable[Block], path: Path, caption_suffix: str = ""
) -> dict[Path, str | None]:
    """Render `blocks` as one file, and each table also as a file in the directory `tables`.

    Args:
        blocks: The tables and notes.
        path: The file for all blocks. The directory `tables` is in the same directory.
        caption_suffix: Text that ends each table's caption.

    Returns:
        Each file's content. A table that only an earlier run wrote for `path` maps to None.
    """
    sections = []
    tables: dict[str, str] = {}
    for block in blocks:
        if isinstance(block, Notes):
            title = _escape_latex(block.title)
            text = _escape_latex(" ".join(block.lines))
            sections.append(f"{{\\raggedright\\paragraph{{{title}}} {text}\\par}}\n")
        else:
            name = _choose_table_name(block, path.stem, tables)
            lines = _render_floats(block, name, caption_suffix)
            tables[name] = "".join(f"{line}\n" for line in lines)
            sections.append(tables[name])

    tables_directory = path.with_name("tables")
    table_file_header = f"{FILE_HEADER}% {path.name}\n"
    contents: dict[Path, str | None] = {
        old_path: None
        for old_path in tables_directory.glob("*.tex")
        if old_path.read_bytes().startswith(table_file_header.encode())
    }
    for name, text in tables.items():
        contents[tables_directory / f"{name}.tex"] = table_file_header + text
    contents[path] = FILE_HEADER + "\n".join(sections)
    return contents


def _choose_table_name(table: Table, document_name: str, used_names: Container[str]) -> str:
    words = re.findall(r"[a-z0-9]+", (table.name or table.title).lower())
    base_name = "-".join(words[:MAX_NAME_WORDS])[:MAX_NAME_LENGTH]
    if document_name != "results":
        base_name = f"{document_name}-{base_name}"
    name = base_name
    suffixes = itertools.count(2)
    while name in used_names:
        name = f"{base_name}-{next(suffixes)}"
    return name


def _render_floats(table: Table, name: str, caption_suffix: str) -> Iterator[str]:
    """Yield the lines of the floats that `table` needs. Each repeats the label columns."""
    label_count = table.labels
    header = [_wrap_heading(heading) for heading in table.header]
    rows = [_wrap_row(row, label_count) for row in table.cells]

    full_rows = [row for row in (header, *rows) if len(row) == len(header)]  # no subheadings
    column_widths = [_estimate_column_width(column) for column in zip(*full_rows, strict=True)]
    available_width = MAX_TABLE_WIDTH_POINTS - sum(column_widths[:label_count])
    column_groups = _group_by_size(range(label_count, len(header)), column_widths, available_width)
    row_heights = [max(1, *map(len, row)) for row in rows]
    row_groups = _group_by_size(range(len(rows)), row_heights, MAX_TABLE_LINES)

    floats = itertools.product(column_groups, row_groups)
    for float_number, (value_columns, row_indices) in enumerate(floats, 1):
        if float_number == 1:
            caption = " ".join([table.title.rstrip(".") + ".", *table.notes, caption_suffix])
            caption = caption.strip()
            label = f"tab:{name}"
        else:
            caption = f"{table.title} (continued)"
            label = f"tab:{name}:{float_number}"
        columns = [*range(label_count), *value_columns]
        column_spec = "l" * label_count + "r" * len(value_columns)
        yield r"\begin{table}[tbp]"
        yield r"\centering"
        yield rf"\caption{{{_escape_latex(caption)}}}"
        yield rf"\label{{{label}}}"
        yield rf"\smallskip\footnotesize\setlength{{\tabcolsep}}{{{COLUMN_GAP_POINTS / 2:g}pt}}"
        yield rf"\begin{{tabular}}{{@{{}}{column_spec}@{{}}}}"
        yield r"\toprule"
        yield _render_row(header, columns, label_count)
        yield r"\midrule"
        for index in row_indices:
            yield _render_row(rows[index], columns, label_count)
        yield r"\bottomrule"
        yield r"\end{tabular}"
        yield r"\end{table}"


def _wrap_heading(heading: str) -> list[str]:
    """Wrap `heading` between words, and break only a word that is longer than a label's line."""
    text = escape_unprintable(heading)
    lines = []
    for line in textwrap.wrap(text, HEADING_LINE_LENGTH, break_long_words=False):
        lines += textwrap.wrap(line, LABEL_LINE_LENGTH)
    return lines


def _wrap_row(row: Sequence[str], label_count: int) -> WrappedRow:
    cells = []
    for index, text in enumerate(row):
        line_length = LABEL_LINE_LENGTH if index < label_count else VALUE_LINE_LENGTH
        cells.append(textwrap.wrap(escape_unprintable(text), line_length))
    return cells


def _estimate_column_width(cells: Iterable[list[str]]) -> float:
    lines = itertools.chain.from_iterable(cells)
    return COLUMN_GAP_POINTS + max(map(_estimate_text_width, lines), default=0)


def _estimate_text_width(text: str) -> float:
    return sum(CHARACTER_WIDTHS.get(character, DEFAULT_CHARACTER_WIDTH) for character in text)


def _group_by_size(
    indices: Iterable[int], sizes: Sequence[float], max_size: float
) -> list[list[int]]:
    """Split `indices` greedily into consecutive groups whose `sizes` sum to at most `max_size`."""
    groups: list[list[int]] = [[]]
    for index in indices:
        group_size = sum(sizes[member] for member in groups[-1])
        if groups[-1] and group_size + sizes[index] > max_size:
            groups.append([])
        groups[-1].append(index)
    return groups


def _render_row(row: WrappedRow, columns: Sequence[int], label_count: int) -> str:
    is_subheading = len(row) == 1 and len(columns) > 1
    if is_subheading:
        text = _render_cell(row[0], "l")
        return rf"\multicolumn{{{len(columns)}}}{{@{{}}l}}{{\itshape {text}}} \\"
    cells = [_render_cell(row[index], "l" if index < label_count else "r") for index in columns]
    return " & ".join(cells) + r" \\"


def _render_cell(lines: Sequence[str], alignment: str) -> str:
    # A hyphen that starts a number becomes a minus sign.
    escaped_lines = [re.sub(r"(?<![^\s(])-(?=\d)", "$-$", _escape_latex(line)) for line in lines]
    text = r"\\".join(escaped_lines)
    return rf"\shortstack[{alignment}]{{{text}}}" if len(lines) > 1 else text


def _escape_latex(text: str) -> str:
    """Escape LaTeX's special characters, and convert straight quotation marks to its own."""
    return re.sub(r'"([^"]*)"', r"``\1''", escape_unprintable(text).translate(LATEX_ESCAPES))
