"""Lhotse manifests: cuts, or supervisions with their recordings."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from agerouter.corpus.columns import HEADINGS_BY_FIELD
from agerouter.corpus.json_lines import LocatedRecord, parse_json_lines
from agerouter.corpus.rows import (
    COMMAND_SOURCE_ERROR,
    ManifestRow,
    find_audio_root,
    find_blank_keys,
    format_cell,
)
from agerouter.errors import ManifestError
from agerouter.formats.text_files import read_lines
from agerouter.storage import JsonRecord

# A cut, a supervision, a recording and a mixed cut, in that order, each have one of these keys.
IDENTIFYING_KEYS = {"supervisions", "recording_id", "sources", "tracks"}
SUPERVISION_KEYS = ("id", "text", "speaker", "gender", "language")
CUSTOM_KEYS = {*HEADINGS_BY_FIELD["age"], "age_group", "corpus"}  # read from "custom"
NO_RECORDING_ERROR = (
    "it has no recording, so there is no audio; give a manifest that has recordings"
)


def find_lhotse_manifests(directory: Path) -> list[Path]:
    """Return the supervision manifests in `directory`, or else its cut manifests."""
    supervision_paths = sorted(directory.glob("*supervisions*.jsonl*"))
    return supervision_paths or sorted(directory.glob("*cuts*.jsonl*"))


def is_lhotse_manifest(path: Path) -> bool:
    """Return whether the first record of `path` has Lhotse's keys and no audio path of its own."""
    if not path.name.endswith((".jsonl", ".jsonl.gz")):
        return False
    record = _read_first_record(path)
    has_audio_path = any(
        key.lower() in HEADINGS_BY_FIELD["audio"] and isinstance(value, str)
        for key, value in record.items()
    )
    return not has_audio_path and not IDENTIFYING_KEYS.isdisjoint(record)


def read_lhotse(path: Path) -> Iterator[ManifestRow | str]:
    """Yield a row for each supervision, and an error message for each invalid record.

    Args:
        path: A manifest of cuts, of supervisions, or of recordings.

    Raises:
        ManifestError: If supervisions have no recordings in the same directory, or the reverse.
    """
    if "sources" in _read_first_record(path):
        path = _find_sibling(path, "recordings", "supervisions")
    recordings_by_id: dict[str, LocatedRecord] = {}
    if "recording_id" in _read_first_record(path):
        for item in _read_records(_find_sibling(path, "supervisions", "recordings")):
            if isinstance(item, str):
                yield item
            else:
                recordings_by_id[format_cell(item.record.get("id"))] = item
    for item in _read_records(path):
        if isinstance(item, str):
            yield item
            continue
        try:
            yield from _build_rows(path, item.location, item.record, recordings_by_id)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            yield (
                f"{item.location}: not a valid Lhotse record ({error!r}); "
                "write it again with Lhotse"
            )


def _build_rows(
    path: Path, location: str, record: JsonRecord, recordings_by_id: Mapping[str, LocatedRecord]
) -> Iterator[ManifestRow | str]:
    """Yield the row of a supervision, or the rows of a cut."""
    if "tracks" in record:
        yield f"{location}: a mixed cut has no single audio file; write it out with save_audios()"
    elif "supervisions" not in record:
        recording_location, recording = recordings_by_id.get(
            record["recording_id"], (location, None)
        )
        row = _build_row(path, location, record, offset=0.0)
        yield _add_audio(row, record, recording, recording_location)
    else:
        # A cut without supervisions is one untranscribed row.
        supervisions = record["supervisions"] or [record | {"start": 0.0}]
        for number, supervision in enumerate(supervisions, 1):
            row_location = f"{location} (supervision {number})" if number > 1 else location
            row = _build_row(path, row_location, supervision, offset=record["start"])
            yield _add_audio(row, supervision, record.get("recording"), row_location)


def _build_row(path: Path, location: str, supervision: JsonRecord, *, offset: float) -> ManifestRow:
    """Return a row without audio. `offset` is the start of the supervision's cut, in seconds."""
    labels = {key: supervision.get(key) for key in SUPERVISION_KEYS}
    custom_labels = {
        key: value
        for key, value in (supervision.get("custom") or {}).items()
        if key in CUSTOM_KEYS and value is not None
    }
    start = round(offset + supervision["start"], 6)
    times = {"audio_start": start, "audio_end": round(start + supervision["duration"], 6)}
    cells = {key: format_cell(value) for key, value in (labels | custom_labels | times).items()}
    return ManifestRow(location, cells, path.parent, blank_headings=find_blank_keys(labels))


def _add_audio(
    row: ManifestRow,
    supervision: JsonRecord,
    recording: JsonRecord | None,
    recording_location: str,
) -> ManifestRow:
    """Return `row` with the file and channel of `supervision`, or with an `audio_error`."""
    if recording is None:
        return row._replace(audio_error=f"{recording_location}: {NO_RECORDING_ERROR}")
    channel = supervision.get("channel", 0)
    channels = set(channel if isinstance(channel, list) else [channel])
    sources = (source for source in recording["sources"] if channels & set(source["channels"]))
    source = next(sources, None)
    error_message = _find_source_error(recording, source)
    if error_message:
        return row._replace(audio_error=f"{recording_location}: {error_message}")
    assert source is not None
    cells = row.cells | {"audio": source["source"]}
    if len(channels) == 1 and len(source["channels"]) > 1:
        cells["audio_channel"] = str(source["channels"].index(channels.pop()))
    return row._replace(cells=cells, audio_root=find_audio_root(row.audio_root, source["source"]))


def _find_source_error(recording: JsonRecord, source: JsonRecord | None) -> str | None:
    """Return why the audio `source` of `recording` is unusable, or None if it is usable."""
    if source is None:
        return "the recording lacks the supervision's channel; correct the manifest"
    if source["type"] == "command":
        return COMMAND_SOURCE_ERROR
    if source["type"] != "file":
        return f"audio of the type {source['type']!r} is not read; write it out with save_audios()"
    if any(transform["name"] != "Resample" for transform in recording.get("transforms") or []):
        return "the recording is transformed, so its times are not the file's; use save_audios()"
    return None


def _find_sibling(path: Path, kind: str, sibling_kind: str) -> Path:
    """Return the manifest whose name has `sibling_kind` where that of `path` has `kind`."""
    name = path.name.replace(kind, sibling_kind).removesuffix(".gz")
    for sibling_path in (path.with_name(name), path.with_name(f"{name}.gz")):
        if kind in path.name and sibling_path.is_file():
            return sibling_path
    raise ManifestError(
        f"{path}: Lhotse's {kind} need their {sibling_kind}; "
        f"put them in one directory, as {kind}.jsonl and {sibling_kind}.jsonl"
    )


def _read_records(path: Path) -> Iterator[LocatedRecord | str]:
    return parse_json_lines(path, read_lines(path))


def _read_first_record(path: Path) -> JsonRecord:
    return next((item.record for item in _read_records(path) if not isinstance(item, str)), {})
