"""Train the probe that separates English from other languages, on encoder features."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from agerouter.corpus import InputError, Utterance
from agerouter.corpus.splits import sample_evenly
from agerouter.languages import find_language_code
from agerouter.speakers.classifier import LogisticProbe
from agerouter.speakers.features import FeatureExtractor
from agerouter.training.classifier_augmentation import (
    CHANNEL_AUGMENTATION,
    CHILD_AUGMENTATION,
    UNAUGMENTED,
)
from agerouter.training.classifier_dataset import FeatureDataset, load_feature_dataset
from agerouter.types.age import CLASSES, AgeGroup

PROBE_L2_PENALTY = 300.0
MIN_LANGUAGE_COUNT = 10  # with fewer, an unseen language might be classified as English
MAX_ENGLISH_CLIPS_PER_CORPUS = 150
PROBE_AUGMENTATIONS = (UNAUGMENTED, CHANNEL_AUGMENTATION, CHILD_AUGMENTATION)
# The weight of a corpus with children, relative to another. If all children speak English, a
# child's voice would otherwise count as evidence of English.
CHILD_CORPUS_WEIGHT = 0.25
LOG_ODDS_SCALE = 1.3  # undoes the shrinkage that the penalty causes


def train_language_probe(
    extractor: FeatureExtractor,
    train: Sequence[Utterance],
    dev: Sequence[Utterance],
    problems: list[InputError],
) -> tuple[LogisticProbe, dict[str, float]] | None:
    """Fit a probe for the probability that speech is English.

    Args:
        extractor: The encoder classifier's feature extractor.
        train: The clips to fit on.
        dev: The clips to score it on.
        problems: Receives an error for each unreadable clip that it does not list yet.

    Returns:
        The probe, and the percentages of the `english` and the `other` dev clips that it
        classifies as English. None if `train` has fewer than MIN_LANGUAGE_COUNT languages, or
        either set lacks English or has nothing else.
    """
    train = _select_clips(train)
    dev = _select_clips(dev)
    if len({clip.language for clip in train}) < MIN_LANGUAGE_COUNT:
        return None
    if not (_has_both_classes(train) and _has_both_classes(dev)):
        return None

    child_corpora = {clip.corpus for clip in train if clip.group == AgeGroup.CHILD}
    train_set = _load_dataset(extractor, train, PROBE_AUGMENTATIONS, problems)
    sample_weights = [
        CHILD_CORPUS_WEIGHT if clip.corpus in child_corpora else 1 for clip in train_set.clips
    ]
    scaler = StandardScaler().fit(train_set.features)
    regression = LogisticRegression(alpha=PROBE_L2_PENALTY, class_weight="balanced", max_iter=1000)
    regression.fit(scaler.transform(train_set.features), _get_labels(train_set), sample_weights)
    slopes = regression.coef_[0] / scaler.scale_
    bias = regression.intercept_ - slopes @ scaler.mean_
    probe = LogisticProbe(LOG_ODDS_SCALE * slopes, LOG_ODDS_SCALE * bias)

    dev_set = _load_dataset(extractor, dev, [UNAUGMENTED], problems)
    is_english = _get_labels(dev_set)
    predictions = np.array([probe(row) > 0.5 for row in dev_set.features])
    return probe, {
        "english": 100 * predictions[is_english].mean(),
        "other": 100 * predictions[~is_english].mean(),
    }


def _select_clips(clips: Sequence[Utterance]) -> list[Utterance]:
    """Return every clip in another language, and a sample of each corpus's English."""
    selected_clips = []
    english_by_corpus = defaultdict(list)
    for clip in clips:
        if clip.group not in CLASSES:  # the age classifier skips these too
            continue
        code = find_language_code(clip.language) or clip.language
        if code == "en":
            english_by_corpus[clip.corpus].append(replace(clip, language=code))
        elif code:
            selected_clips.append(replace(clip, language=code))
    for english_clips in english_by_corpus.values():
        selected_clips += sample_evenly(english_clips, MAX_ENGLISH_CLIPS_PER_CORPUS)
    return selected_clips


def _has_both_classes(clips: Sequence[Utterance]) -> bool:
    return {clip.language == "en" for clip in clips} == {True, False}


def _load_dataset(
    extractor: FeatureExtractor,
    clips: Sequence[Utterance],
    augmentations: Sequence[str],
    problems: list[InputError],
) -> FeatureDataset:
    # CHILD_AUGMENTATION applies only to adult women, so every speaker is labelled as one.
    relabelled_clips = [replace(clip, group=AgeGroup.ADULT, sex="female") for clip in clips]
    new_problems: list[InputError] = []
    dataset = load_feature_dataset(extractor, relabelled_clips, augmentations, new_problems)
    problems += [problem for problem in new_problems if problem not in problems]
    return dataset


def _get_labels(dataset: FeatureDataset) -> NDArray[np.bool_]:
    return np.array([clip.language == "en" for clip in dataset.clips])
