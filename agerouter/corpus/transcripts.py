"""Lookup of a recording's reference transcript, and its conversion to utterances."""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from agerouter.corpus.output_index import read_output_index
from agerouter.corpus.rows import SEXES_BY_NAME, ManifestRow
from agerouter.corpus.utterance import Utterance, format_slice_suffix
from agerouter.errors import ManifestError
from agerouter.formats.lines import TranscriptLine, TranscriptSource, complete_times
from agerouter.formats.markup import UNCLEAR, remove_markup
from agerouter.formats.registry import list_reference_suffixes, read_reference
from agerouter.formats.speaker_labels import NUMBERED_SPEAKER
from agerouter.storage import compute_file_digest
from agerouter.types.age import GROUPS_BY_NAME, AgeLimits, parse_age

MAX_SIZE_MB = 50
MAX_UNCLEAR_WORDS = 50  # a longer untimed text is kept in spite of marks for unclear speech
ID_RESOLUTION_SECONDS = 0.01  # of the start time in an utterance's id
LANGUAGE_SUFFIX = re.compile(r"\.[a-z]{2}(?:-[a-z]{2,4})?$", re.IGNORECASE)
UNSUPPORTED_TRANSCRIPT_SUFFIXES = (
    ".doc", ".docx", ".odt", ".rtf", ".pdf", ".json", ".xml", ".csv", ".tsv", ".trs", ".stm",
    ".ctm", ".lab", ".slt", ".ass", ".sbv", ".cex",
)  # fmt: skip
# Speech may end in a file name with one of these, as in "Open the file notes.txt".
SUFFIXES_IN_SPEECH = (".txt", ".doc", ".docx", ".pdf", ".json", ".xml", ".csv")


def is_transcript(filename: str) -> bool:
    """Return whether `filename` has the suffix of a readable reference transcript."""
    return os.path.splitext(filename)[1].lower() in list_reference_suffixes()


def find_named_transcript(utterance: Utterance, row: ManifestRow) -> Path | None:
    """Return the file that the text of `utterance` names, or None if the text is speech.

    Raises:
        ManifestError: If it names a file that is missing or in an unsupported format.
    """
    name = str(utterance.text).replace("\\", "/")
    suffix = os.path.splitext(name)[1].lower()
    is_supported = is_transcript(name)
    if not is_supported and suffix not in UNSUPPORTED_TRANSCRIPT_SUFFIXES:
        return None
    path = row.audio_root / name
    if not os.path.isfile(path):
        is_sentence = len(name.split()) > 2 and "/" not in name
        if is_sentence and path.stem != utterance.audio.stem and suffix in SUFFIXES_IN_SPEECH:
            return None
        raise ManifestError(
            f"{row.location}: no transcript {path}; "
            "relative paths start at the manifest's directory"
        )
    if not is_supported:
        raise ManifestError(
            f"{row.location}: {path.name} is in a format that is not read; "
            f"save it as one of {', '.join(list_reference_suffixes())}"
        )
    return path


class TranscriptLoader:
    """Finds and reads each recording's transcript, listing each directory only once.

    Args:
        limits: The limits that map an age in a transcript to its group.
        tier_names: The tiers of TextGrid and ELAN files that hold speech. By default they are
            detected.

    Attributes:
        paths: The resolved path of every transcript that was read.
    """

    def __init__(self, limits: AgeLimits, tier_names: Sequence[str] = ()) -> None:
        self.paths: set[Path] = set()
        self._limits = limits
        self._tier_names = tier_names
        self._seen_tier_names: set[str] = set()
        self._list_transcripts = functools.cache(_list_transcripts)
        self._read_output_checksums = functools.cache(_read_output_checksums)

    def find_transcript(self, audio: Path) -> Path | None:
        """Return the transcript next to `audio`, like `call.srt`, `call.wav.srt` or `call.en.srt`.

        Unedited output of `transcribe` is ignored.

        Raises:
            ManifestError: If there are several transcripts, and their words differ.
        """
        paths_by_name = self._list_transcripts(audio.parent)
        candidates = {*paths_by_name[audio.stem.casefold()], *paths_by_name[audio.name.casefold()]}
        paths = [path for path in candidates if not self._is_unedited_output(path)]
        paths.sort(key=lambda path: (list_reference_suffixes().index(path.suffix.lower()), path))
        if len(paths) > 1 and len({self._read_words(audio, path) for path in paths}) > 1:
            raise ManifestError(
                f"{audio}: its transcripts {', '.join(path.name for path in paths)} differ; "
                "keep only the correct one next to it"
            )
        return paths[0] if paths else None

    def read_utterances(self, recording: Utterance, path: Path) -> list[Utterance]:
        """Read the transcript at `path`.

        Args:
            recording: The manifest's row, which supplies default labels. If it is a slice of its
                file, only the lines within that slice are returned.
            path: The transcript.

        Returns:
            A slice of `recording` for each timed line, or one utterance if no line has times.

        Raises:
            ManifestError: If the file is malformed or ambiguous, or has no line in `recording`.
        """
        self.paths.add(path.resolve())
        source = TranscriptSource(path, recording.audio.name, self._tier_names)
        lines = _read_speech_lines(source)
        self._seen_tier_names |= source.seen_tier_names
        if all(line.start is None for line in lines):
            return [self._join_untimed_lines(recording, path, lines)]
        slice_suffix = format_slice_suffix(recording.start, recording.channel)
        template = replace(recording, id=recording.id.removesuffix(slice_suffix))
        utterances = []
        for line in lines:
            if not _is_within_recording(line, recording):
                continue
            utterance = self._add_labels(template, path, line)
            text = None if UNCLEAR.search(line.text) else remove_markup(line.text)
            end = line.end or recording.end
            utterances.append(replace(utterance, text=text, start=line.start, end=end))
        if not utterances:
            raise ManifestError(f"{path}: no line lies within {recording.id}; check its times")
        return _assign_slice_ids(utterances)

    def list_missing_tiers(self) -> list[str]:
        """Return the requested tier names that no transcript read so far has."""
        return [name for name in self._tier_names if name.casefold() not in self._seen_tier_names]

    def _is_unedited_output(self, path: Path) -> bool:
        """Return whether an output index in a parent directory has the checksum of `path`."""
        for directory in path.resolve().parents:
            checksums = self._read_output_checksums(directory)
            if checksums and compute_file_digest(path) in checksums:
                return True
        return False

    def _join_untimed_lines(
        self, recording: Utterance, path: Path, lines: Sequence[TranscriptLine]
    ) -> Utterance:
        """Return `recording` with all the text. Line breaks are kept, as alignment cuts at them."""
        languages = {line.default_language for line in lines}
        labels = TranscriptLine(
            "", default_language=languages.pop() if len(languages) == 1 else None
        )
        if len({(line.speaker, line.group, line.channel) for line in lines}) == 1:
            labels = replace(lines[0], language=None) if len(lines) > 1 else lines[0]
        line_texts = [remove_markup(line.text) for line in lines]
        text = "\n".join(filter(None, line_texts))
        has_clear_line = any(not UNCLEAR.search(line.text) for line in lines)
        is_transcribed = has_clear_line or len(text.split()) > MAX_UNCLEAR_WORDS
        utterance = self._add_labels(recording, path, labels)
        return replace(utterance, text=text if is_transcribed else None)

    def _add_labels(self, recording: Utterance, path: Path, line: TranscriptLine) -> Utterance:
        """Return `recording` with the speaker, age, sex, channel and language of `line`."""
        if not line.is_subject:
            recording = replace(recording, age=None, group=None, sex=None)
        speaker = line.speaker or recording.speaker
        group = line.group or recording.group or line.default_group
        if line.speaker and line.speaker.lower() in GROUPS_BY_NAME:
            group = GROUPS_BY_NAME[line.speaker.lower()]
            speaker = recording.speaker or f"{recording.id}/{line.speaker}"
        elif line.speaker and NUMBERED_SPEAKER.fullmatch(line.speaker):
            speaker = f"{recording.id}/{line.speaker}"
        age = recording.age
        if line.age:
            try:
                age = parse_age(line.age)
            except ManifestError as error:
                raise ManifestError(f"{path}: {error}") from None
            group = self._limits.get_group(age)
        return replace(
            recording,
            speaker=speaker,
            age=age,
            group=group,
            sex=SEXES_BY_NAME.get((line.sex or "").lower(), recording.sex),
            language=line.language or recording.language or line.default_language,
            channel=recording.channel if line.channel is None else line.channel,
        )

    def _read_words(self, audio: Path, path: Path) -> tuple[str, ...]:
        utterances = self.read_utterances(Utterance("", audio), path)
        text = " ".join(utterance.text or "" for utterance in utterances)
        return tuple(re.findall(r"\w+", text.casefold()))


def _read_speech_lines(source: TranscriptSource) -> list[TranscriptLine]:
    """Return the lines that have speech. Either all of them have a start time, or none."""
    path = source.path
    if path.stat().st_size > MAX_SIZE_MB * 1e6:
        raise ManifestError(
            f"{path}: over the limit of {MAX_SIZE_MB} MB for a transcript; split it"
        )
    try:
        lines = read_reference(source)
    except (ValueError, LookupError, SyntaxError, OSError) as error:
        cause = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        raise ManifestError(
            f"{path}: not a valid {path.suffix} file ({cause}); save it again from its program"
        ) from None
    speech_lines = []
    for line in lines:
        if not remove_markup(line.text) and not UNCLEAR.search(line.text):
            continue
        if line.start is not None and line.end is not None and line.end <= line.start:
            if line.end < line.start:
                location = f"{path}:{line.line_number}" if line.line_number else path
                raise ManifestError(
                    f"{location}: {line.text[:40]!r} ends at {line.end:g} s, before it starts; "
                    "correct its times"
                )
            line = replace(line, start=None, end=None)
        speech_lines.append(line)
    if not speech_lines and path.suffix.lower() != ".txt":  # an empty text file: not transcribed
        raise ManifestError(
            f"{path}: no line of speech was found in it; correct or remove the file"
        )
    return complete_times(speech_lines)


def _is_within_recording(line: TranscriptLine, recording: Utterance) -> bool:
    has_channels = line.channel is not None and recording.channel is not None
    if has_channels and line.channel != recording.channel:
        return False
    return (recording.start or 0) <= line.midpoint <= (recording.end or line.midpoint)


def _assign_slice_ids(utterances: Sequence[Utterance]) -> list[Utterance]:
    """Append each utterance's start to its id, and delay a start that would duplicate an id."""
    utterances_by_id: dict[str, Utterance] = {}
    latest_starts: dict[str, float] = {}  # by the id before any delay
    for utterance in dict.fromkeys(utterances):
        start = utterance.start or 0.0
        requested_id = utterance.id + format_slice_suffix(start, utterance.channel)
        start = max(start, latest_starts.get(requested_id, start))
        slice_id = utterance.id + format_slice_suffix(start, utterance.channel)
        while slice_id in utterances_by_id:
            start = round(start + ID_RESOLUTION_SECONDS, 3)
            slice_id = utterance.id + format_slice_suffix(start, utterance.channel)
        latest_starts[requested_id] = start
        end = utterance.end
        if end is not None and end <= start:
            end = start + ID_RESOLUTION_SECONDS
        utterances_by_id[slice_id] = replace(utterance, id=slice_id, start=start, end=end)
    return list(utterances_by_id.values())


def _list_transcripts(directory: Path) -> dict[str, list[Path]]:
    """Return the transcripts in `directory`, by each recording name that they could belong to."""
    paths_by_name = defaultdict(list)
    with suppress(FileNotFoundError, NotADirectoryError):  # `score` does not need the audio
        for filename in filter(is_transcript, os.listdir(directory)):
            path = directory / filename
            stem = path.stem.casefold()
            for name in {stem, LANGUAGE_SUFFIX.sub("", stem)}:
                paths_by_name[name].append(path)
    return paths_by_name


def _read_output_checksums(directory: Path) -> set[str]:
    return {record.get("sha256", "") for record in read_output_index(directory)}
