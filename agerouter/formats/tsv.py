"""Whisper's tab-separated format: start and end in milliseconds, and text."""

import functools
from pathlib import Path

from agerouter.escaping import escape_tsv_cell, unescape_tsv_cell
from agerouter.formats.base import TranscriptFormat
from agerouter.formats.text_files import read_lines
from agerouter.formats.whisper_result import render_with_whisper

TSV_HEADER = "start\tend\ttext\n"


def read_tsv_text(path: Path) -> str | None:
    """Return the text of all rows, or None if `path` is another table, such as a manifest."""
    lines = read_lines(path)
    if not lines or lines[0] != TSV_HEADER:
        return None
    text_cells = [line.rstrip("\n").split("\t")[-1] for line in lines[1:]]
    return " ".join(map(unescape_tsv_cell, text_cells))


def _escape_text(text: str) -> str:
    return escape_tsv_cell(text.strip())


TSV_FORMAT = TranscriptFormat(
    "tsv",
    render=functools.partial(render_with_whisper, "tsv", escape_text=_escape_text),
    read_hypothesis=read_tsv_text,
    hypothesis_priority=30,
    is_response_format=False,  # OpenAI's API has no such format
)
