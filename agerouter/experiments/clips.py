"""Load, group and join the clips on which checks and benchmarks run."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from agerouter.audio.samples import get_duration
from agerouter.corpus import Utterance
from agerouter.errors import AudioError
from agerouter.scoring.counts import should_ignore_disfluencies
from agerouter.storage import compute_digest
from agerouter.types.span import Samples

TYPICAL_CLIP_SECONDS = 4.0

type LoadedClips = dict[Utterance, Samples]
type ClipKey = Callable[[Utterance], str]


def load_readable_clips(clips: Iterable[Utterance]) -> Iterator[tuple[Utterance, Samples]]:
    """Yield each of `clips` with its samples, skipping those whose audio cannot be read."""
    for clip in clips:
        with suppress(AudioError):
            yield clip, clip.load_audio()


def load_up_to_duration(clips: Iterable[Utterance], target_seconds: float) -> LoadedClips:
    """Load the readable `clips` in order, until their total duration reaches `target_seconds`."""
    loaded_clips: LoadedClips = {}
    remaining_seconds = target_seconds
    for clip, samples in load_readable_clips(clips):
        loaded_clips[clip] = samples
        remaining_seconds -= get_duration(samples)
        if remaining_seconds <= 0:
            break
    return loaded_clips


def compute_total_duration(recordings: Iterable[Samples]) -> float:
    """Return the total duration of `recordings` in seconds."""
    return sum(map(get_duration, recordings))


def join_clips(clips: LoadedClips) -> tuple[Utterance, Samples]:
    """Return the first of `clips` with the texts of them all, and their concatenated samples."""
    text = " ".join(str(clip.text) for clip in clips)
    return replace(next(iter(clips)), text=text), np.concatenate(list(clips.values()))


def sort_by_speaker(clips: Iterable[Utterance]) -> list[Utterance]:
    """Put each speaker's `clips` together, as in a meeting, with speakers in a fixed shuffle."""
    return sorted(clips, key=lambda clip: compute_digest(clip.speaker or clip.id))


def interleave_clips(clip_lists: Iterable[Iterable[Utterance]]) -> Iterator[Utterance]:
    """Yield a clip from each of `clip_lists` in turn, until all are exhausted."""
    return filter(None, itertools.chain.from_iterable(itertools.zip_longest(*clip_lists)))


def partition_clips(clips: Iterable[Utterance], get_key: ClipKey) -> dict[str, list[Utterance]]:
    """Return the `clips` for each value of `get_key`, sorted by that value."""
    clips_by_key = defaultdict(list)
    for clip in clips:
        clips_by_key[get_key(clip)].append(clip)
    return dict(sorted(clips_by_key.items()))


def get_corpus_name(clip: Utterance) -> str:
    return clip.corpus


def get_group_name(clip: Utterance) -> str:
    return str(clip.group)


def get_subset_name(clip: Utterance) -> str:
    return f"{clip.corpus}, {clip.group}"


def get_speaker_key(clip: Utterance) -> str:
    return clip.speaker_key


def get_overall_key(clip: Utterance) -> str:
    """Return the same key for every `clip`, which names a table's row of totals."""
    return "all"


def has_verbatim_text(clip: Utterance) -> bool:
    """Return whether the reference text of `clip` is scored with its disfluencies."""
    return not should_ignore_disfluencies(clip)
