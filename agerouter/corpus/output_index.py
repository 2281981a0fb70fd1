"""The output index, in which `transcribe` records the recording and checksum of each file."""

import os
from pathlib import Path

from agerouter.corpus.utterance import Utterance
from agerouter.storage import JsonlRecordStore, JsonRecord, compute_digest

OUTPUT_INDEX_FILENAME = ".agerouter.jsonl"


def read_output_index(directory: Path) -> list[JsonRecord]:
    """Return the records of the index in `directory`, oldest first; or none if it has no index."""
    return list(JsonlRecordStore(directory / OUTPUT_INDEX_FILENAME, read_only=True))


def compute_source_key(utterance: Utterance, output_directory: Path) -> str:
    """Return the key of `utterance` in the index of `output_directory`.

    It is a digest of the relative path, so that audio and transcripts can be moved together.
    """
    audio_path, *slice_fields = utterance.audio_key
    if audio_path.drive != output_directory.drive:
        return compute_digest(str(audio_path), slice_fields)
    return compute_digest(os.path.relpath(audio_path, output_directory), slice_fields)
