"""The tables and notes that reports consist of, and their Markdown rendering."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tabulate import tabulate

from agerouter.errors import escape_unprintable


@dataclass(frozen=True)
class Table:
    """A table of a report.

    Attributes:
        title: Its heading or caption.
        header: The columns' names.
        rows: The values. In LaTeX, a row with one value is a subheading.
        labels: The number of leading text columns. The others are numeric, and right-aligned.
        name: The name of its LaTeX file and label. By default it is derived from `title`.
        notes: Sentences that explain the columns.
    """

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    labels: int = 1
    name: str = ""
    notes: Sequence[str] = ()

    @property
    def cells(self) -> list[list[str]]:
        """The rows, with each value formatted."""
        return [list(map(format_value, row)) for row in self.rows]

    @property
    def alignments(self) -> list[str]:
        """The alignment of each column: "left" or "right"."""
        return ["left" if index < self.labels else "right" for index in range(len(self.header))]


@dataclass(frozen=True)
class Notes:
    """A list of sentences with a title."""

    title: str
    lines: Sequence[str]


type Block = Table | Notes


def format_value(value: object) -> str:
    """Format a table cell: None as "-", and a float with one decimal."""
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:.1f}"
    return str(value)


def format_with_published(measured: float | None, published: float | None) -> str:
    """Format `measured`, followed in brackets by a paper's `published` value if there is one."""
    if published is None:
        return format_value(measured)
    return f"{format_value(measured)} ({published:.1f})"


def describe_change(change: float, interval: tuple[float, float] | None) -> str:
    """Format a WER `change` with its `interval`, and say so if that includes zero."""
    if interval is None:
        return f"{change:+.1f} (too few speakers)"
    if interval == (0, 0):
        return "none"
    low, high = interval
    qualifier = ", within noise" if low <= 0 <= high else ""
    return f"{change:+.1f} ({low:+.1f} to {high:+.1f}{qualifier})"


def render_markdown(blocks: Iterable[Block]) -> str:
    """Render `blocks` as Markdown, without a final newline."""
    paragraphs = []
    for block in blocks:
        if block.title:
            paragraphs.append(_escape_markdown(block.title))
        if isinstance(block, Table):
            paragraphs.append(_render_pipe_table(block))
            if block.notes:
                paragraphs.append(_escape_markdown(" ".join(block.notes)))
        elif block.lines:
            paragraphs.append("\n".join(f"- {_escape_markdown(line)}" for line in block.lines))
    return "\n\n".join(paragraphs)


def render_markdown_table(
    header: Sequence[str], rows: Sequence[Sequence[object]], labels: int = 1
) -> str:
    """Render a table without a title. The arguments are the fields of `Table`."""
    return render_markdown([Table("", header, rows, labels)])


def _render_pipe_table(table: Table) -> str:
    header = list(map(_escape_markdown, table.header))
    rows = [list(map(_escape_markdown, row)) for row in table.cells]
    alignments = table.alignments if rows else None
    return tabulate(rows, header, "pipe", disable_numparse=True, colalign=alignments)


def _escape_markdown(text: str) -> str:
    """Escape Markdown and HTML markup, and a terminal's control characters."""
    return re.sub(r"[\\|<\[*&]", r"\\\g<0>", escape_unprintable(text))
