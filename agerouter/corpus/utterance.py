"""An utterance: a recording or a slice of one, with its reference text and labels."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from agerouter.storage import compute_digest, compute_file_digest
from agerouter.types.age import Age, AgeGroup

if TYPE_CHECKING:
    from agerouter.audio import AudioSlice
    from agerouter.types.span import Samples

SLICE_NAME_PATTERN = re.compile(r"(.*?)((?:@\d+\.\d\d)?(?:#\d+)?)", re.DOTALL)


@dataclass(frozen=True)
class Utterance:
    """A recording or a slice of one, with the labels from its manifest or transcript.

    Attributes:
        id: Its name in results.
        audio: The path of the audio file.
        text: The reference text: "" if there is no speech, and None if it is not transcribed.
        speaker: The speaker's identifier within the corpus.
        age: The speaker's age.
        group: The speaker's age group.
        sex: "female" or "male".
        language: The language, as the manifest spells it.
        corpus: The name of its source.
        extra: The manifest's other cells, by heading.
        start: The start of the slice, in seconds.
        end: The end of the slice, in seconds.
        channel: The channel of the slice, from 0.
    """

    id: str
    audio: Path
    text: str | None = None
    speaker: str | None = None
    age: Age | None = None
    group: AgeGroup | None = None
    sex: str | None = None
    language: str | None = None
    corpus: str = ""
    extra: dict[str, str] = field(default_factory=dict, compare=False)
    start: float | None = None
    end: float | None = None
    channel: int | None = None

    @property
    def is_slice(self) -> bool:
        """Whether a start, an end or a channel is set."""
        return self.start is not None or self.end is not None or self.channel is not None

    @property
    def audio_key(self) -> tuple[Path, float | None, float | None, int | None]:
        """A key that is equal for utterances with the same file and slice."""
        return self.audio.resolve(), self.start, self.end, self.channel

    @property
    def audio_digest(self) -> str:
        """A digest of the file's content and the slice, independent of the file's path."""
        return compute_digest(compute_file_digest(self.audio), self.start, self.end, self.channel)

    @property
    def declared_duration(self) -> float | None:
        """The duration in seconds according to the manifest, without reading the audio."""
        if self.end is not None:
            return self.end - (self.start or 0)
        duration = self.extra.get("duration", "").replace(",", ".")
        return float(duration) if re.fullmatch(r"\d+(\.\d*)?", duration) else None

    @property
    def speaker_key(self) -> str:
        """The unit of resampling and weighting. An utterance without a speaker has a unique key."""
        if self.speaker:
            return f"{self.corpus}/{self.speaker}"
        return f"{self.corpus}/{self.audio}{format_slice_suffix(self.start, self.channel)}"

    @property
    def audio_source(self) -> Path | AudioSlice:
        """The argument for `audio.load_audio` and `audio.load_channels`."""
        from agerouter.audio import AudioSlice

        if self.is_slice:
            return AudioSlice(self.audio, self.start, self.end, self.channel)
        return self.audio

    def load_audio(self) -> Samples:
        """Return the samples of the file or slice, as 16 kHz mono.

        Raises:
            AudioError: If the audio cannot be read.
        """
        from agerouter.audio import load_audio

        return load_audio(self.audio_source)

    def __getstate__(self) -> dict[str, object]:
        """Pickle an absolute path, because a worker has a different working directory."""
        return vars(self) | {"audio": self.audio.absolute()}


def format_slice_suffix(start: float | None, channel: int | None) -> str:
    """Return the suffix that identifies a slice in an id, like "@1.50#0"."""
    start_suffix = "" if start is None else f"@{start:.2f}"
    channel_suffix = "" if channel is None else f"#{channel}"
    return start_suffix + channel_suffix


def split_slice_suffix(name: str) -> tuple[str, str]:
    """Split `name` into a path with forward slashes and a slice suffix, which may be empty."""
    match = SLICE_NAME_PATTERN.fullmatch(name.replace("\\", "/").replace("\0", ""))
    return (match[1], match[2]) if match else (name, "")
