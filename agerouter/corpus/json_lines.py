"""JSON Lines, with the location of each record for error messages."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from agerouter.errors import ManifestError
from agerouter.storage import JsonRecord


class LocatedRecord(NamedTuple):
    """A JSON object with its file and line."""

    location: str
    record: JsonRecord


def parse_json_lines(path: Path, lines: Sequence[str]) -> Iterator[LocatedRecord | str]:
    """Yield the object on each of the `lines` of `path`, or an error message if there is none.

    Raises:
        ManifestError: If the file is a JSON array.
    """
    if lines and lines[0].lstrip().startswith("["):
        raise ManifestError(f"{path}: a JSON array; write each of its objects on a separate line")
    for line_number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        location = f"{path}:{line_number}"
        if isinstance(record, dict):
            yield LocatedRecord(location, record)
        else:
            yield f"{location}: not a JSON object; write one complete object on each line"
