"""A classifier's training data: the selected clips, their features, subclasses and weights."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from agerouter.corpus import InputError, Utterance
from agerouter.corpus.splits import sample_evenly
from agerouter.parallel import map_distributed, map_threaded
from agerouter.progress import track_progress
from agerouter.speakers.features import FeatureExtractor, Features
from agerouter.storage import compute_digest
from agerouter.training.classifier_augmentation import (
    SYNTHETIC_CHILD_AGES,
    UNAUGMENTED,
    CachedSpeech,
    cache_augmented_speech,
)
from agerouter.types.age import CLASSES, AgeGroup, get_completed_years
from agerouter.types.span import SAMPLE_RATE, Samples

# The SVM's kernel needs 12 bytes for each pair of rows: 2 GB at about three rows for each clip.
MAX_CLIP_COUNT = 4000
MAX_CLIPS_PER_SPEAKER = 12  # further clips add little information about one speaker
EXTRACTION_CONCURRENCY = 32  # enough to fill the encoder's batches
MIN_MIDDLE_AGE = 40
SYNTHETIC_CHILD_WEIGHT = 0.3  # relative to a real class of the same corpus

type VoiceSubclass = tuple[AgeGroup, str]


@dataclass(frozen=True)
class FeatureDataset:
    """Feature vectors, with one row for each augmentation of each clip.

    Attributes:
        clips: Each row's source, labelled as a child after one of SYNTHETIC_CHILD_AGES.
        augmentations: The name of each row's augmentation.
        features: A matrix of shape (rows, features).
    """

    clips: list[Utterance]
    augmentations: list[str]
    features: Features

    @classmethod
    def concatenate(cls, datasets: Sequence["FeatureDataset"]) -> "FeatureDataset":
        """Return the rows of all `datasets`, in order."""
        clips: list[Utterance] = []
        augmentations: list[str] = []
        for dataset in datasets:
            clips += dataset.clips
            augmentations += dataset.augmentations
        return cls(clips, augmentations, np.concatenate([dataset.features for dataset in datasets]))

    def compute_digest(self) -> str:
        """Return a hash of the labels and features, for cache keys."""
        labels = [
            (clip.id, clip.speaker, clip.group, clip.age, clip.sex, clip.corpus)
            for clip in self.clips
        ]
        feature_digest = hashlib.sha256(self.features.tobytes()).hexdigest()
        return compute_digest(labels, self.augmentations, feature_digest)

    def select_rows(self, mask: Sequence[bool] | NDArray[np.bool_]) -> "FeatureDataset":
        """Return the rows at which `mask` is true."""
        indices = np.flatnonzero(mask)
        return FeatureDataset(
            [self.clips[index] for index in indices],
            [self.augmentations[index] for index in indices],
            self.features[indices],
        )

    def filter_augmentations(self, *names: str) -> "FeatureDataset":
        """Return the rows whose augmentation is one of `names`."""
        return self.select_rows([augmentation in names for augmentation in self.augmentations])


def load_feature_dataset(
    extractor: FeatureExtractor,
    utterances: Sequence[Utterance],
    augmentations: Sequence[str],
    problems: list[InputError],
) -> FeatureDataset:
    """Select clips, augment their speech and extract its features, all through the cache.

    Args:
        extractor: Computes the features.
        utterances: The candidates for `select_training_clips`.
        augmentations: The names of the augmentations to apply.
        problems: Receives an error for each unreadable clip.
    """
    entries = cache_augmented_speech(select_training_clips(utterances), augmentations, problems)

    def extract_entry(entry: CachedSpeech) -> Features:
        speech = load_training_speech(entry, extractor.max_chunk_seconds)
        return extractor.extract_cached_features([speech])[0]

    vectors = map_distributed(
        lambda batch: map_threaded(extract_entry, batch, EXTRACTION_CONCURRENCY), entries
    )
    features = np.array(list(track_progress(vectors, "features", len(entries))))
    return FeatureDataset(
        [entry.clip for entry in entries], [entry.augmentation for entry in entries], features
    )


def load_training_speech(entry: CachedSpeech, max_chunk_seconds: float) -> Samples:
    """Return the samples of `entry`, or only its first `max_chunk_seconds` if it is augmented."""
    speech = entry.load_samples()
    if entry.augmentation == UNAUGMENTED:
        return speech
    # One chunk characterises a voice about as well as the full clip, in less time.
    return speech[: int(max_chunk_seconds * SAMPLE_RATE)]


def select_training_clips(utterances: Sequence[Utterance]) -> list[Utterance]:
    """Return at most MAX_CLIP_COUNT of `utterances`, and MAX_CLIPS_PER_SPEAKER of one speaker.

    Above the limit, the largest subsets by corpus and age group are reduced first.
    """
    subsets = defaultdict(list)
    speaker_clip_counts: Counter[str] = Counter()
    for utterance in sample_evenly(utterances, len(utterances)):
        speaker_clip_counts[utterance.speaker_key] += 1
        is_within_limit = speaker_clip_counts[utterance.speaker_key] <= MAX_CLIPS_PER_SPEAKER
        if utterance.group in CLASSES and is_within_limit:
            subsets[utterance.corpus, utterance.group].append(utterance)
    selected_clips: list[Utterance] = []
    for index, subset in enumerate(sorted(subsets.values(), key=len)):
        quota = (MAX_CLIP_COUNT - len(selected_clips)) // (len(subsets) - index)
        selected_clips += subset[:quota]
    return selected_clips


def get_voice_subclasses(dataset: FeatureDataset) -> list[VoiceSubclass]:
    """Return the subclass of each row of `dataset`.

    An age group is too varied for one hyperplane, so the SVM is fitted on subclasses, whose
    probabilities are then summed. The subclasses' sort order determines the rows of its weights.
    """
    return [
        _get_voice_subclass(clip, augmentation)
        for clip, augmentation in zip(dataset.clips, dataset.augmentations, strict=True)
    ]


def _get_voice_subclass(clip: Utterance, augmentation: str) -> VoiceSubclass:
    assert clip.group
    if clip.group == AgeGroup.CHILD:
        return clip.group, "childlike" if augmentation in SYNTHETIC_CHILD_AGES else "real"
    sex = "f" if clip.sex == "female" else "m"
    if clip.group == AgeGroup.ADULT and get_completed_years(clip.age or 0) >= MIN_MIDDLE_AGE:
        return clip.group, f"middle-aged {sex}"
    return clip.group, sex


def compute_sample_weights(
    clips: Sequence[Utterance], augmentations: Sequence[str], labels: Sequence[object] = ()
) -> NDArray[np.float64]:
    """Balance the classes within each corpus, so that its recording conditions favour none.

    Balancing the classes overall would instead reward predicting "child" for everyone in the only
    corpus that has children. A speaker's total weight is the square root of their row count.

    Args:
        clips: Each row's clip.
        augmentations: The name of each row's augmentation.
        labels: Each row's class. The default is the clip's age group.

    Returns:
        A weight for each row. Their mean is 1.
    """
    labels = labels or [clip.group for clip in clips]
    is_synthetic_child = np.isin(augmentations, list(SYNTHETIC_CHILD_AGES))
    speaker_keys = [(clip.speaker_key, label) for clip, label in zip(clips, labels, strict=True)]
    speaker_row_counts = Counter(speaker_keys)
    weights = np.array([speaker_row_counts[key] ** -0.5 for key in speaker_keys])
    subset_names = [
        f"{clip.corpus}/{label}/{is_synthetic}"
        for clip, label, is_synthetic in zip(clips, labels, is_synthetic_child, strict=True)
    ]
    _, subset_indices = np.unique(subset_names, return_inverse=True)
    subset_totals = np.bincount(subset_indices, weights)
    target_totals = np.where(is_synthetic_child, SYNTHETIC_CHILD_WEIGHT, 1)
    weights *= target_totals / subset_totals[subset_indices]
    return weights / weights.mean()
