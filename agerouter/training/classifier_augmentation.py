"""Augmented versions of the speech that classifiers are trained on, and their cache."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from agerouter.audio.augment import CODECS, apply_codec, shift_voice, simulate_channel
from agerouter.audio.samples import compute_audio_digest
from agerouter.audio.vad import find_speech, normalize_loudness
from agerouter.cache import (
    get_cache_directory,
    get_cached_size,
    read_cached,
    require_cached,
    write_cached,
)
from agerouter.corpus import InputError, Utterance
from agerouter.corpus.inputs import map_recordings
from agerouter.storage import compute_digest
from agerouter.types.age import AgeGroup
from agerouter.types.span import SAMPLE_RATE, Samples

log = logging.getLogger(__name__)

# Increment it with any change to an augmentation. It is part of the random seed, as is the
# augmentation's name, so a change to either also changes the trained weights.
AUGMENTATION_CACHE_VERSION = 1
UNAUGMENTED = "plain"
CHANNEL_AUGMENTATION = "line"
PITCH_AUGMENTATION = "raised"
CHILD_AUGMENTATION = "childlike"
PRETEEN_AUGMENTATION = "preteen"
LOW_VOICE_AUGMENTATION = "lowered"

MAX_SPEECH_SECONDS = 20  # of one clip
# The augmentations that turn a woman into a child, with the age that labels the result.
SYNTHETIC_CHILD_AGES = {CHILD_AUGMENTATION: 8, PRETEEN_AUGMENTATION: 11}
CACHED_SAMPLE_DTYPE = np.dtype("<f2")


def _augment_channel(speech: Samples, rng: np.random.Generator) -> Samples:
    """Simulate another room, microphone and codec, and sometimes crop to a word or two."""
    if rng.random() < 0.4:
        sample_count = min(len(speech), int(rng.uniform(0.5, 2) * SAMPLE_RATE))
        start = rng.integers(len(speech) - sample_count + 1)
        speech = speech[start : start + sample_count]
    if rng.random() < 0.7:
        speech = simulate_channel(speech, rng)
    codec = str(rng.choice(list(CODECS), p=(0.45, 0.15, 0.2, 0.2)))
    return apply_codec(speech, codec)


def _raise_pitch(speech: Samples, rng: np.random.Generator) -> Samples:
    """Simulate an excited speaker, whose pitch rises while their formants do not."""
    return _perturb_voice(speech, rng, pitch_range=(1.05, 1.5), formant_range=(0.97, 1.05))


def _simulate_child(speech: Samples, rng: np.random.Generator) -> Samples:
    """Give a woman's speech about the pitch and formants of a child of 6 to 10."""
    return _perturb_voice(speech, rng, pitch_range=(1.15, 1.45), formant_range=(1.17, 1.33))


def _simulate_preteen(speech: Samples, rng: np.random.Generator) -> Samples:
    """Give a woman's speech the formants of a child of 10 to 12, whose pitch is about hers."""
    return _perturb_voice(speech, rng, pitch_range=(0.95, 1.2), formant_range=(1.11, 1.2))


def _lower_voice(speech: Samples, rng: np.random.Generator) -> Samples:
    """Give a child's speech the low pitch of a calm boy."""
    return _perturb_voice(speech, rng, pitch_range=(0.72, 0.95), formant_range=(0.94, 1.0))


def _perturb_voice(
    speech: Samples,
    rng: np.random.Generator,
    pitch_range: tuple[float, float],
    formant_range: tuple[float, float],
) -> Samples:
    """Scale pitch and formants by random factors, and augment the channel half of the time."""
    pitch_factor = rng.uniform(*pitch_range)
    formant_factor = rng.uniform(*formant_range)
    speech = shift_voice(speech, pitch_factor, formant_factor)
    return _augment_channel(speech, rng) if rng.random() < 0.5 else speech


AUGMENTATIONS: dict[str, Callable[[Samples, np.random.Generator], Samples]] = {
    UNAUGMENTED: lambda speech, _rng: speech,
    CHANNEL_AUGMENTATION: _augment_channel,
    PITCH_AUGMENTATION: _raise_pitch,
    CHILD_AUGMENTATION: _simulate_child,
    PRETEEN_AUGMENTATION: _simulate_preteen,
    LOW_VOICE_AUGMENTATION: _lower_voice,
}


def list_augmentations(*, simulate_children: bool) -> list[str]:
    """Return a classifier's augmentations, with CHILD_AUGMENTATION if `simulate_children`.

    PRETEEN_AUGMENTATION only gives the speaker embedder further voices: on dev, it made a
    classifier take more adults on the telephone for children.
    """
    names = [UNAUGMENTED, CHANNEL_AUGMENTATION, PITCH_AUGMENTATION, LOW_VOICE_AUGMENTATION]
    return [*names, CHILD_AUGMENTATION] if simulate_children else names


@dataclass(frozen=True)
class CachedSpeech:
    """One augmentation of one clip's speech, stored in the cache.

    Attributes:
        clip: The source, labelled as a child after one of SYNTHETIC_CHILD_AGES.
        augmentation: A key of AUGMENTATIONS.
        path: The cache entry.
    """

    clip: Utterance
    augmentation: str
    path: Path

    @property
    def sample_count(self) -> int:
        """The number of samples, which is known without reading them."""
        return get_cached_size(self.path) // CACHED_SAMPLE_DTYPE.itemsize

    def load_samples(self) -> Samples:
        """Read the samples, or raise AgeRouterError if the cache has lost them."""
        return np.frombuffer(require_cached(self.path), CACHED_SAMPLE_DTYPE).astype(np.float32)


def cache_augmented_speech(
    clips: Sequence[Utterance], augmentations: Sequence[str], problems: list[InputError]
) -> list[CachedSpeech]:
    """Augment the speech of `clips`. A clip is read only if the cache lacks one of its entries.

    Args:
        clips: The source clips.
        augmentations: Keys of AUGMENTATIONS. Some apply only to adult women, or to children.
        problems: Receives an error for each unreadable clip.

    Returns:
        The entries of each readable clip that has speech, in the order of `clips`.
    """
    cache_directory = get_cache_directory("speech")

    def augment_clip(clip: Utterance, samples: Samples) -> list[bytes]:
        speech = find_speech(samples).remove_silence(samples)[: MAX_SPEECH_SECONDS * SAMPLE_RATE]
        names = _filter_applicable(clip, augmentations)
        if not len(speech):
            log.info("%s: no speech was found, so it is left out", clip.audio)
            return [b""] * len(names)
        return [_apply_augmentation(name, speech).tobytes() for name in names]

    entries_by_clip = {clip: _list_entries(clip, augmentations, cache_directory) for clip in clips}
    cached_clips = set()
    for clip, entries in entries_by_clip.items():
        if all(read_cached(entry.path) is not None for entry in entries):
            cached_clips.add(clip)
    uncached_clips = [clip for clip in clips if clip not in cached_clips]
    for clip, contents in map_recordings(augment_clip, uncached_clips, "speech", problems):
        for entry, content in zip(entries_by_clip[clip], contents, strict=True):
            write_cached(entry.path, content)
        cached_clips.add(clip)

    nonempty_entries = []
    for clip in clips:
        if clip in cached_clips:
            nonempty_entries += [entry for entry in entries_by_clip[clip] if entry.sample_count]
    return nonempty_entries


def _filter_applicable(clip: Utterance, augmentations: Sequence[str]) -> list[str]:
    is_adult_woman = clip.group == AgeGroup.ADULT and clip.sex == "female"
    is_applicable = dict.fromkeys(SYNTHETIC_CHILD_AGES, is_adult_woman)
    is_applicable[LOW_VOICE_AUGMENTATION] = clip.group == AgeGroup.CHILD
    return [name for name in augmentations if is_applicable.get(name, True)]


def _list_entries(
    clip: Utterance, augmentations: Sequence[str], cache_directory: Path
) -> list[CachedSpeech]:
    entries = []
    for name in _filter_applicable(clip, augmentations):
        labelled_clip = clip
        if name in SYNTHETIC_CHILD_AGES:
            labelled_clip = replace(clip, group=AgeGroup.CHILD, age=SYNTHETIC_CHILD_AGES[name])
        key = compute_digest(clip.audio_digest, name, AUGMENTATION_CACHE_VERSION)
        entries.append(CachedSpeech(labelled_clip, name, cache_directory / f"{key}.f16"))
    return entries


def _apply_augmentation(name: str, speech: Samples) -> np.ndarray:
    """Return `speech` augmented, as it is cached. The seed depends only on `name` and `speech`."""
    seed = int(compute_digest(compute_audio_digest(speech), name, AUGMENTATION_CACHE_VERSION), 16)
    augmented = AUGMENTATIONS[name](speech, np.random.default_rng(seed))
    return normalize_loudness(augmented).astype(CACHED_SAMPLE_DTYPE)
