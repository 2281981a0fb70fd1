"""Write transcripts into a directory without replacing another recording's or a user's files."""

import hashlib
import os
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePath

from agerouter.corpus.inputs import InputRecording
from agerouter.corpus.output_index import OUTPUT_INDEX_FILENAME, compute_source_key
from agerouter.corpus.utterance import format_slice_suffix
from agerouter.errors import AgeRouterError
from agerouter.formats.base import RenderOptions, SubtitleOptions
from agerouter.formats.registry import render_transcript
from agerouter.storage import (
    JsonlRecordStore,
    JsonRecord,
    compute_digest,
    compute_file_digest,
    lock_path,
    write_atomically,
)
from agerouter.types.transcript import Transcript

MAX_FILENAME_BYTES = 255
MAX_TRUNCATED_STEM_BYTES = 229  # leaves space for a hash and the longest suffix
HASH_LENGTHS = (8, 16)  # characters


class TranscriptWriter:
    """Names and writes the transcript files of a batch, and records them in the output index.

    An output name is a path relative to the output directory, without the format's suffix.
    """

    def __init__(
        self,
        output_directory: Path,
        format_names: Sequence[str],
        subtitle_options: SubtitleOptions,
        settings: object,
        recordings: Sequence[InputRecording],
        input_paths: Sequence[str],
        label_options: Sequence[str] = (),
        *,
        overwrite: bool = False,
    ) -> None:
        """Read the output index of `output_directory`.

        Args:
            output_directory: The directory to write to.
            format_names: The formats to write for each recording.
            subtitle_options: The layout of subtitles.
            settings: Everything that a transcript depends on, except its audio.
            recordings: The whole batch. Its audio files are never replaced.
            input_paths: Other files that are never replaced, such as manifests.
            label_options: The speaker labels to show.
            overwrite: Whether to replace a file that `write_transcript` did not write, or that
                has changed since.
        """
        self._directory = output_directory.resolve()
        self._format_names = format_names
        self._subtitle_options = subtitle_options
        self._label_options = label_options
        self._overwrite = overwrite
        self._settings_digest = compute_digest(settings, subtitle_options, label_options)

        paths = [Path(path) for path in input_paths]
        paths += [recording.utterance.audio for recording in recordings]
        self._input_file_ids = {_get_file_id(path) for path in paths} - {None}

        self._index_path = self._directory / OUTPUT_INDEX_FILENAME
        with lock_path(self._index_path):
            self._index = JsonlRecordStore(self._index_path)
        self._names_by_source: dict[str, str] = {}
        self._used_names: set[str] = set()  # normalised
        self._add_index_records(self._index)
        self._ambiguous_names = self._find_ambiguous_names(recordings)

    def is_up_to_date(self, recording: InputRecording) -> bool:
        """Return whether each file of `recording` is up to date, or would not be replaced."""
        if recording.audio == "-":
            return False
        source_key = self._compute_source_key(recording)
        name = self._select_name(recording)
        for format_name in self._format_names:
            path = self._get_path(name, format_name)
            record = self._index.get_record(compute_digest(source_key, format_name))
            if self._is_protected(path, record):
                continue
            if record is None or not os.path.isfile(path):
                return False
            if record["made_from"] != self._compute_input_digest(recording):
                return False
        return True

    def write_transcript(self, recording: InputRecording, transcript: Transcript) -> list[Path]:
        """Write `transcript` in each format.

        Returns:
            The paths of protected files that were not replaced, and whose content differs.

        Raises:
            AgeRouterError: If the output index names a file outside the output directory.
        """
        source_key = self._compute_source_key(recording)
        input_digest = self._compute_input_digest(recording)
        conflicting_paths = []
        with lock_path(self._index_path):  # another process may be about to use the same name
            self._add_index_records(self._index.read_new_records())
            name = self._select_name(recording)
            for format_name in self._format_names:
                path = self._get_path(name, format_name)
                key = compute_digest(source_key, format_name)
                options = self._build_render_options(recording, path.parent)
                content = render_transcript(transcript, format_name, options).encode()
                checksum = hashlib.sha256(content).hexdigest()
                if not self._is_protected(path, self._index.get_record(key)):
                    write_atomically(path, content)
                    record = {
                        "source": source_key,
                        "name": name,
                        "made_from": input_digest,
                        "sha256": checksum,
                    }
                    self._index.put_record(key, record)
                elif _compute_checksum(path) != checksum:
                    conflicting_paths.append(path)
        return conflicting_paths

    def _build_render_options(self, recording: InputRecording, directory: Path) -> RenderOptions:
        """Return the options for a file of `recording` in the resolved `directory`."""
        media_path = None
        if recording.audio != "-":
            audio_path = recording.utterance.audio
            media_path = audio_path.parent.resolve() / audio_path.name
            if media_path.anchor == directory.anchor:  # Windows has no path between two drives
                media_path = media_path.relative_to(directory, walk_up=True)
        return RenderOptions(
            self._subtitle_options,
            self._label_options,
            recording.output_name.name,
            media_path,
            recording.utterance.start or 0.0,
            recording.utterance.channel,
        )

    def _is_protected(self, path: Path, record: JsonRecord | None) -> bool:
        """Return whether `path` exists with other content than its index `record` states."""
        if self._overwrite or not os.path.lexists(path):
            return False
        checksum = _compute_checksum(path)
        return checksum is None or record is None or checksum != record.get("sha256")

    def _add_index_records(self, records: Iterable[JsonRecord]) -> None:
        for record in records:
            self._names_by_source[record["source"]] = record["name"]
            self._used_names.add(_normalize_name(record["name"]))

    def _find_ambiguous_names(self, recordings: Sequence[InputRecording]) -> set[str]:
        """Return the normalised names that are candidates for more than one new recording."""
        new_recordings = {}
        for recording in recordings:
            source_key = self._compute_source_key(recording)
            if source_key not in self._names_by_source:
                new_recordings[source_key] = recording
        name_counts: Counter[str] = Counter()
        for recording in new_recordings.values():
            name_counts.update(map(_normalize_name, set(_generate_path_names(recording))))
        return {name for name, count in name_counts.items() if count > 1}

    def _select_name(self, recording: InputRecording) -> str:
        return next(filter(self._is_writable, self._generate_available_names(recording)))

    def _generate_available_names(self, recording: InputRecording) -> Iterator[str]:
        """Yield the recording's previous name, then unused names, then names with a hash."""
        source_key = self._compute_source_key(recording)
        if source_key in self._names_by_source:
            yield self._names_by_source[source_key]
        for name in _generate_path_names(recording):
            normalized_name = _normalize_name(name)
            is_used = normalized_name in self._used_names
            if not is_used and normalized_name not in self._ambiguous_names:
                yield name
        stem_bytes = os.fsencode(recording.output_name.name)[:MAX_TRUNCATED_STEM_BYTES]
        truncated_stem = stem_bytes.decode(errors="ignore")
        for hash_length in HASH_LENGTHS:
            yield f"{truncated_stem}.{source_key[:hash_length]}"

    def _is_writable(self, name: str) -> bool:
        """Return whether `name` is short enough, and none of its paths is a directory or input."""
        paths = [self._get_path(name, format_name) for format_name in self._format_names]
        if any(len(os.fsencode(path.name)) > MAX_FILENAME_BYTES for path in paths):
            return False
        return not any(
            os.path.isdir(path) or _get_file_id(path) in self._input_file_ids for path in paths
        )

    def _get_path(self, name: str, format_name: str) -> Path:
        path = self._directory / f"{name}.{format_name}"
        if not Path(os.path.normpath(path)).is_relative_to(self._directory):
            raise AgeRouterError(
                f"{self._index_path}: the name {name!r} is outside the output directory; "
                "delete this index file"
            )
        return path

    def _compute_source_key(self, recording: InputRecording) -> str:
        return compute_source_key(recording.utterance, self._directory)

    def _compute_input_digest(self, recording: InputRecording) -> str:
        """Hash the settings, the language, and the audio file's size and modification time."""
        utterance = recording.utterance
        file_version = None
        if os.path.isfile(utterance.audio):
            status = utterance.audio.stat()
            file_version = (status.st_size, status.st_mtime_ns)
        return compute_digest(self._settings_digest, utterance.language, file_version)


def _generate_path_names(recording: InputRecording) -> Iterator[str]:
    """Yield the name that `whisper` uses, then add parent directories, then the audio's suffix."""
    utterance = recording.utterance
    audio_path = utterance.audio.resolve()
    parent_names = audio_path.parent.parts[1:]
    stem = recording.output_name.name
    filename = audio_path.name + format_slice_suffix(utterance.start, utterance.channel)
    yield recording.output_name.as_posix()
    for basename in (stem, filename):
        min_depth = 1 if basename == stem else 0
        for depth in range(min_depth, len(parent_names) + 1):
            yield PurePath(*parent_names[len(parent_names) - depth :], basename).as_posix()


def _compute_checksum(path: Path) -> str | None:
    """Return the SHA-256 of a regular file, or None if `path` cannot be read as one."""
    try:
        return compute_file_digest(path) if path.is_file() else None
    except OSError:
        return None


def _get_file_id(path: Path) -> tuple[int, int] | None:
    """Return the device and inode, which all links to a file share, or None if it is missing."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def _normalize_name(name: str) -> str:
    """Return `name` as a file system compares it that ignores case and Unicode normal form."""
    return unicodedata.normalize("NFC", name.replace("\\", "/")).casefold()
