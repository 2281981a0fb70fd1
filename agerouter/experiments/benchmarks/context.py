"""The settings and clips that the benchmarks of one command share."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from agerouter.audio.samples import get_duration
from agerouter.corpus import Utterance, read_manifest
from agerouter.corpus.splits import sample_evenly
from agerouter.errors import ManifestError
from agerouter.experiments.clips import LoadedClips, interleave_clips, load_readable_clips
from agerouter.languages import find_language_code
from agerouter.types.age import CLASSES

# The default clip counts, which fill the batches of each device.
CPU_CLIP_COUNT = 48
GPU_CLIP_COUNT = 1024
MAX_SHORT_CLIP_SECONDS = 11.5  # the limit of Whisper's short windows


@dataclass(frozen=True)
class BenchmarkContext:
    """The arguments of `run_benchmarks`, and a directory that is deleted after the last one."""

    manifest_path: Path
    bundle: str | None
    clip_count: int
    minutes: float
    thread_count: int
    device: str
    temporary_directory: Path

    @functools.cached_property
    def english_clips(self) -> list[Utterance]:
        """The manifest's complete English files that have a text, from each speaker in turn."""
        clips = [
            clip
            for clip in read_manifest(self.manifest_path).utterances
            if clip.text and not clip.is_slice and find_language_code(clip.language or "en") == "en"
        ]
        if not clips:
            raise ManifestError(
                f"{self.manifest_path}: no English recording with a text; add some to the manifest"
            )
        return sample_evenly(clips, len(clips))

    def load_short_clips(
        self, clip_count: int, groups: Sequence[str | None] = (*CLASSES, None)
    ) -> LoadedClips:
        """Load English clips of at most MAX_SHORT_CLIP_SECONDS.

        Args:
            clip_count: The maximum number of clips.
            groups: The age groups, from each of which a clip is drawn in turn. None stands for an
                unknown age.

        Returns:
            At least one clip.

        Raises:
            ManifestError: If the manifest has no such clip.
        """
        clips_by_group = []
        for group in groups:
            clips_by_group.append([clip for clip in self.english_clips if clip.group == group])
        short_clips: LoadedClips = {}
        for clip, samples in load_readable_clips(interleave_clips(clips_by_group)):
            if get_duration(samples) <= MAX_SHORT_CLIP_SECONDS:
                short_clips[clip] = samples
            if len(short_clips) == clip_count:
                break
        if not short_clips:
            group_names = ", ".join(group or "unknown" for group in groups)
            raise ManifestError(
                f"{self.manifest_path}: no short clip (at most {MAX_SHORT_CLIP_SECONDS:g} s) of "
                f"the age groups {group_names}; add some to the manifest"
            )
        return short_clips
