"""Kaldi data directories."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from agerouter.corpus.rows import COMMAND_SOURCE_ERROR, ManifestRow, find_audio_root
from agerouter.formats.text_files import read_lines

KALDI_MANIFEST_FILENAME = "wav.scp"
TABLE_NAMES = (
    "wav.scp", "segments", "text", "utt2spk", "spk2age", "spk2gender", "utt2age", "utt2lang",
)  # fmt: skip
SEGMENT_HEADINGS = ("audio_start", "audio_end", "audio_channel")
END_OF_FILE_TIMES = ("-1", "-1.0")


class KaldiEntry(NamedTuple):
    """The text after the key on one line of a Kaldi table."""

    value: str = ""
    location: str = ""  # file and line, for messages


def read_kaldi(directory: Path) -> Iterator[ManifestRow | str]:
    """Yield a row for each utterance in `directory`, and an error message for each invalid line."""
    error_messages: list[str] = []
    tables = {name: _read_table(directory / name, error_messages) for name in TABLE_NAMES}
    yield from error_messages
    has_segments = (directory / "segments").exists()
    utterance_table_name = "segments" if has_segments else "wav.scp"
    for utterance_id, entry in tables[utterance_table_name].items():
        recording_id = utterance_id
        segment_values: list[str] = []
        if has_segments:
            recording_id, *segment_values = entry.value.split() or [""]
        if has_segments and len(segment_values) not in (2, 3):
            yield f"{entry.location}: cannot read {entry.value!r}; write 'id recording start end'"
        elif recording_id not in tables["wav.scp"]:
            yield f"{entry.location}: wav.scp has no recording {recording_id!r}; add it there"
        else:
            yield _build_row(
                directory, tables, utterance_id, entry.location, recording_id, segment_values
            )
    for utterance_id, entry in tables["text"].items():
        if utterance_id not in tables[utterance_table_name]:
            yield (
                f"{entry.location}: {utterance_table_name} has no {utterance_id!r}; "
                "add it there, or remove this line"
            )


def _build_row(
    directory: Path,
    tables: dict[str, dict[str, KaldiEntry]],
    utterance_id: str,
    location: str,
    recording_id: str,
    segment_values: Sequence[str],
) -> ManifestRow:
    def get_entry(table_name: str, key: str) -> KaldiEntry:
        return tables[table_name].get(key, KaldiEntry())

    audio_entry = get_entry("wav.scp", recording_id)
    speaker = get_entry("utt2spk", utterance_id).value
    age_entry = tables["utt2age"].get(utterance_id) or get_entry("spk2age", speaker)
    cells = {
        "id": utterance_id,
        "audio": audio_entry.value,
        "text": get_entry("text", utterance_id).value,
        "speaker": speaker,
        "age": age_entry.value,
        "sex": get_entry("spk2gender", speaker).value,
        "language": get_entry("utt2lang", utterance_id).value,
    }
    for heading, value in zip(SEGMENT_HEADINGS, segment_values, strict=False):
        cells[heading] = "" if value in END_OF_FILE_TIMES else value
    is_command = audio_entry.value.endswith("|")
    return ManifestRow(
        location,
        cells,
        find_audio_root(directory, audio_entry.value),
        audio_error=f"{audio_entry.location}: {COMMAND_SOURCE_ERROR}" if is_command else None,
        age_location=age_entry.location,
        blank_headings=frozenset({"text"} if utterance_id in tables["text"] else ()),
    )


def _read_table(path: Path, error_messages: list[str]) -> dict[str, KaldiEntry]:
    """Return the entries by key. A missing file is an empty table.

    A key with conflicting values is omitted, and reported in `error_messages`.
    """
    if not path.exists():
        return {}
    entries: dict[str, KaldiEntry] = {}
    conflicting_keys = set()
    for line_number, line in enumerate(read_lines(path), 1):
        if not line.strip():
            continue
        key, *remainder = line.strip().split(maxsplit=1)
        entry = KaldiEntry("".join(remainder), f"{path}:{line_number}")
        first_entry = entries.setdefault(key, entry)
        if first_entry.value != entry.value:
            error_messages.append(f"{entry.location}: {key!r} has two different entries; keep one")
            conflicting_keys.add(key)
    return {key: entry for key, entry in entries.items() if key not in conflicting_keys}
