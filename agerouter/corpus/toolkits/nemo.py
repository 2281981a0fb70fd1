"""NeMo manifests: JSON Lines with `audio_filepath`, `offset` and `duration`."""

from agerouter.corpus.columns import MISSING_VALUES
from agerouter.corpus.rows import ManifestRow, find_audio_root

NO_TRANSCRIPT_TEXTS = ("_", "-")  # NeMo's placeholders for a missing transcript


def convert_nemo_row(row: ManifestRow) -> ManifestRow:
    """Return `row` with NeMo's offset and duration as times in the file.

    A row without `audio_filepath` is returned unchanged.
    """
    audio = row.cells.get("audio_filepath")
    if not audio:
        return row
    cells = dict(row.cells)
    if cells.get("text") in NO_TRANSCRIPT_TEXTS:
        cells["text"] = ""
    if cells.get("offset"):
        cells["audio_start"] = cells.pop("offset")
        cells["audio_end"] = _compute_end(cells["audio_start"], cells.get("duration", ""))
    elif cells.get("duration") and cells.keys().isdisjoint({"audio_start", "audio_end", "start"}):
        cells["audio_end"] = _compute_end("0", cells["duration"])
    return row._replace(cells=cells, audio_root=find_audio_root(row.audio_root, audio))


def _compute_end(start: str, duration: str) -> str:
    """Return the cell for `audio_end`, which is empty if the slice extends to the file's end."""
    if start.lower() in MISSING_VALUES:
        return ""
    try:
        if float(duration) > 0:
            return str(round(float(start) + float(duration), 6))
    except ValueError:
        return duration  # `build_utterance` reports the invalid value
    return ""
