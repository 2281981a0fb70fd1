"""Hugging Face's AudioFolder layout: audio files with a metadata table."""

import os
import re
from pathlib import Path

from agerouter.audio.files import AUDIO_SUFFIXES
from agerouter.corpus.rows import ManifestRow

HUGGING_FACE_MANIFEST_FILENAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")


def is_hugging_face_manifest(path: Path) -> bool:
    """Return whether `path` is named like a metadata table, whatever its suffix."""
    return path.stem == "metadata"


def select_audio_heading(row: ManifestRow) -> ManifestRow:
    """Return `row` with `file_name` or `*_file_name` as its audio column, if that is an audio file.

    That column takes precedence over others, such as `path`.
    """
    for heading, cell in row.cells.items():
        if not re.fullmatch(r"(.+_)?file_name", heading):
            continue
        if Path(cell).suffix.lower() in AUDIO_SUFFIXES and os.path.isfile(row.audio_root / cell):
            return row._replace(audio_heading=heading)
    return row
