"""Reading of text files and time values, for both transcripts and manifests."""

import gzip
import math
import re
import zlib
from contextlib import suppress
from pathlib import Path

from agerouter.errors import ManifestError

MAX_UNPACKED_MB = 256
SECONDS_PER_UNIT = {"": 1, "s": 1, "ms": 0.001, "min": 60}


def read_lines(path: Path) -> list[str]:
    """Return the lines of a UTF-8 file, with their line ends. A .gz file is decompressed.

    Raises:
        ManifestError: If the file is unreadable, is not UTF-8, or exceeds `MAX_UNPACKED_MB` when
            decompressed.
    """
    is_compressed = path.suffix.lower() == ".gz"
    open_file = gzip.open if is_compressed else open
    try:
        if is_compressed:
            with gzip.open(path) as compressed_file:
                # Seeking decompresses without keeping the data in memory.
                byte_count = compressed_file.seek(MAX_UNPACKED_MB * 10**6 + 1)
            check_unpacked_size(path, byte_count, MAX_UNPACKED_MB)
        with open_file(path, "rt", encoding="utf-8-sig") as file:
            return list(file)
    except UnicodeDecodeError:
        raise ManifestError(
            f"{path}: not UTF-8 text; save it as UTF-8 (in a spreadsheet, as 'CSV UTF-8')"
        ) from None
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise ManifestError(f"{path}: not a valid gzip file; copy it again") from None
    except OSError as error:
        raise ManifestError(f"{path}: {error.strerror}; check the path") from None


def check_unpacked_size(path: Path, byte_count: int, limit_mb: int) -> None:
    """Raise `ManifestError` if `byte_count`, the decompressed size of `path`, exceeds the limit."""
    if byte_count > limit_mb * 10**6:
        raise ManifestError(
            f"{path}: unpacks to more than the limit of {limit_mb} MB; "
            "give it as a plain CSV or JSON Lines file, or split it"
        )


def parse_time(text: str) -> float:
    """Return the seconds in `text`: a number with an optional unit, or [h:]m:s.

    Raises:
        ManifestError: If `text` is neither, or is negative or infinite.
    """
    spelling = text.lower().replace(",", ".")
    clock = re.fullmatch(r"(?:(\d{1,4}):(?=[0-5]?\d:))?(\d{1,4}):([0-5]?\d(?:\.\d*)?)", spelling)
    if clock:
        hours, minutes, seconds = clock.groups(default="0")
        return round(3600 * int(hours) + 60 * int(minutes) + float(seconds), 6)
    with suppress(ValueError):
        number, unit = re.split(r" ?(ms|s|min|)$", spelling, maxsplit=1)[:2]
        value = float(number)
        if 0 <= value < math.inf:
            scale = SECONDS_PER_UNIT[unit]
            return value if scale == 1 else round(value * scale, 6)
    raise ManifestError(f"cannot read {text!r} as a time; give seconds, like 12.5, or 0:01:02.5")
