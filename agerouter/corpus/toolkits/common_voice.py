"""Common Voice's tables, for both scripted and spontaneous speech."""

import re
from collections.abc import Iterable
from pathlib import Path

from agerouter.corpus.columns import normalize_heading

COMMON_VOICE_MANIFEST_PATTERNS = ("validated.tsv", "ss-corpus-*.tsv")
AUDIO_DIRECTORY_NAMES = ("clips", "audios")


def is_common_voice_header(headings: Iterable[str]) -> bool:
    """Return whether `headings` include Common Voice's speaker column."""
    return "client_id" in map(normalize_heading, headings)


def find_clip_directory(manifest_directory: Path) -> Path:
    """Return the subdirectory that holds the audio, or else `manifest_directory` itself."""
    for name in AUDIO_DIRECTORY_NAMES:
        if (manifest_directory / name).is_dir():
            return manifest_directory / name
    return manifest_directory


def split_common_voice_line(line: str) -> list[str]:
    """Split `line` at tabs. An unclosed quotation mark is part of the sentence."""
    return [_unquote_cell(cell) for cell in line.rstrip("\n").split("\t")]


def _unquote_cell(cell: str) -> str:
    """Undo the quoting of older releases, which enclose a cell and double its quotation marks."""
    if '""' not in cell:
        return cell
    match = re.fullmatch(r'"((?:[^"]|"")*)"', cell)
    return match[1].replace('""', '"') if match else cell
