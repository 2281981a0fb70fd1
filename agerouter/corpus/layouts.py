"""Detection of a manifest's layout: a table, a toolkit's files, or a directory of recordings."""

from collections.abc import Container, Iterable
from pathlib import Path

from agerouter.audio.files import AUDIO_SUFFIXES, has_audio_suffix
from agerouter.corpus.columns import HEADINGS_BY_FIELD
from agerouter.corpus.rows import ManifestRow
from agerouter.corpus.tables import TABLE_SUFFIXES, read_table
from agerouter.corpus.toolkits.common_voice import COMMON_VOICE_MANIFEST_PATTERNS
from agerouter.corpus.toolkits.hugging_face import HUGGING_FACE_MANIFEST_FILENAMES
from agerouter.corpus.toolkits.kaldi import KALDI_MANIFEST_FILENAME, read_kaldi
from agerouter.corpus.toolkits.lhotse import find_lhotse_manifests, is_lhotse_manifest, read_lhotse
from agerouter.corpus.transcripts import LANGUAGE_SUFFIX, is_transcript
from agerouter.errors import ManifestError
from agerouter.formats.registry import list_reference_suffixes

# The manifests that a directory may hold, in order of preference.
MANIFEST_PATTERNS = (
    KALDI_MANIFEST_FILENAME,
    *COMMON_VOICE_MANIFEST_PATTERNS,
    *HUGGING_FACE_MANIFEST_FILENAMES,
)


def is_manifest(path: Path) -> bool:
    """Return whether `path` is named like a manifest, or is a directory with a toolkit's one."""
    if path.is_dir():
        return bool(_glob_manifests(path) or find_lhotse_manifests(path))
    name = path.name.lower().removesuffix(".gz")
    return name.endswith((*TABLE_SUFFIXES, KALDI_MANIFEST_FILENAME))


def list_recordings(directory: Path) -> list[Path]:
    """Return the sorted relative paths of the audio files in `directory`, at any depth."""
    return _list_files(directory, AUDIO_SUFFIXES)


def read_rows(path: Path, *, with_audio: bool) -> Iterable[ManifestRow | str]:
    """Return each row of a manifest in any layout, or an error message for a malformed row.

    Args:
        path: A manifest, a directory, or one recording.
        with_audio: If false, rows need only an id, and `path` may hold only transcripts.

    Raises:
        ManifestError: If `path` is unreadable, or holds no manifest or several.
    """
    suffix = path.suffix.lower()
    # A .txt file may be a table.
    if not with_audio and is_transcript(path.name) and suffix != ".txt" and path.is_file():
        return [_create_transcript_row(path.parent, Path(path.name), text=path.name)]
    if suffix in AUDIO_SUFFIXES and not path.is_dir():
        return [ManifestRow(str(path), {"audio": path.name}, path.parent)]
    if path.is_dir():
        manifest_path = _find_manifest(path)
        if manifest_path is None:
            return _create_directory_rows(path, with_audio=with_audio)
        path = manifest_path
    if path.name == KALDI_MANIFEST_FILENAME:
        return read_kaldi(path.parent)
    if is_lhotse_manifest(path):
        return read_lhotse(path)
    if with_audio:
        return read_table(path)
    return read_table(path, (*HEADINGS_BY_FIELD["audio"], "id"))


def _list_files(directory: Path, suffixes: Container[str]) -> list[Path]:
    """Return relative paths at any depth, without hidden files like those that macOS leaves."""
    relative_paths = []
    for path in directory.rglob("*"):
        if path.suffix.lower() not in suffixes or path.is_dir():
            continue
        relative_path = path.relative_to(directory)
        if not any(name.startswith(".") for name in relative_path.parts):
            relative_paths.append(relative_path)
    return sorted(relative_paths)


def _glob_manifests(directory: Path, prefix: str = "") -> list[Path]:
    paths = []
    for pattern in MANIFEST_PATTERNS:
        paths += sorted(directory.glob(prefix + pattern))
    return [path for path in paths if path.is_file()]


def _find_manifest(directory: Path) -> Path | None:
    """Return the preferred manifest in `directory`, or else the only one in a subdirectory."""
    paths = _glob_manifests(directory)
    if paths:
        return paths[0]
    paths = find_lhotse_manifests(directory) or sorted(_glob_manifests(directory, "*/"))
    if len(paths) > 1:
        raise ManifestError(f"{directory}: holds several manifests; name one, like {paths[0]}")
    return paths[0] if paths else None


def _create_directory_rows(directory: Path, *, with_audio: bool) -> list[ManifestRow]:
    """Return a row for each recording, or, if audio is optional and absent, for each transcript."""
    rows = [
        ManifestRow(str(directory / path), {"audio": path.as_posix()}, directory)
        for path in list_recordings(directory)
    ]
    if not rows and not with_audio:
        transcript_paths = _list_files(directory, list_reference_suffixes())
        transcript_rows = [_create_transcript_row(directory, path) for path in transcript_paths]
        rows_by_id = {row.cells["id"]: row for row in transcript_rows}
        rows = list(rows_by_id.values())
    if not rows:
        raise ManifestError(
            f"{directory}: has no recording, and no wav.scp (Kaldi), validated.tsv (Common Voice), "
            "metadata.csv (Hugging Face) or supervisions.jsonl (Lhotse); name the manifest itself"
        )
    return rows


def _create_transcript_row(directory: Path, relative_path: Path, **cells: str) -> ManifestRow:
    """Return a row for the absent recording of the transcript at `relative_path`."""
    name = LANGUAGE_SUFFIX.sub("", relative_path.with_suffix("").as_posix())
    audio = name if has_audio_suffix(name) else f"{name}.wav"
    return ManifestRow(
        str(directory / relative_path), {"id": name, "audio": audio, **cells}, directory
    )
