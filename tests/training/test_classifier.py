"""The SVM's training data, its folds and its sweep over C."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from agerouter.corpus import Utterance, read_manifest
from agerouter.speakers.classifier import SvmClassifier, get_top_class
from agerouter.speakers.features import FeatureExtractor
from agerouter.training.classifier_augmentation import AUGMENTATIONS, UNAUGMENTED
from agerouter.training.classifier_dataset import (
    FeatureDataset,
    compute_sample_weights,
    get_voice_subclasses,
    load_feature_dataset,
)
from agerouter.training.svm import iterate_speaker_folds, sweep_c_values
from agerouter.types.age import CLASSES

CHILD, ADULT, ELDERLY = CLASSES


def make_clip(group, corpus="one", index=0, **labels):
    return Utterance(str(index), Path(str(index)), group=group, corpus=corpus, **labels)


def make_dataset(clips, features=None):
    if features is None:
        features = np.zeros((len(clips), 1))
    return FeatureDataset(clips, [UNAUGMENTED] * len(clips), features.astype(np.float32))


def simulate_dataset(clip_counts, seed, corpus_shift=0.0):
    """Return Gaussian features for `clip_counts`, which is keyed by group and corpus.

    The group shifts four of the first features, and corpus "two" the last 30 by `corpus_shift`.
    """
    clips = []
    for (group, corpus), count in clip_counts.items():
        for _ in range(count):
            clips.append(make_clip(group, corpus, index=len(clips)))
    features = np.random.default_rng(seed).normal(size=(len(clips), 60))
    for row, clip in zip(features, clips, strict=True):
        start = 4 * CLASSES.index(clip.group)
        row[start : start + 4] += 0.9
        if clip.corpus == "two":
            row[30:] += corpus_shift
    return make_dataset(clips, features)


@pytest.mark.parametrize("groups", [CLASSES, (CHILD, ADULT), (ADULT, ELDERLY)])
def test_sweep_c_values_returns_best_classifier_calibrated_and_serializable(groups):
    clip_counts = {(group, "one"): 400 if group == ADULT else 150 for group in groups}
    result = sweep_c_values(simulate_dataset(clip_counts, 0), simulate_dataset(clip_counts, 1))
    assert len(result.curve) == 20
    assert (result.c, result.dev_report.uar) in result.curve
    assert result.dev_report.uar == max(uar for _, uar in result.curve)

    classifier = SvmClassifier.from_bytes(result.classifier.to_bytes(), result.classifier.classes)
    test_set = simulate_dataset(dict.fromkeys(clip_counts, 600), 2)
    is_correct = []
    confidences = []
    for clip, row in zip(test_set.clips, test_set.features, strict=True):
        probabilities = classifier.predict_probabilities(row)
        is_correct.append(get_top_class(probabilities) == clip.group)
        confidences.append(max(probabilities.values()))
    assert np.mean(is_correct) > 0.75
    assert np.mean(confidences) == pytest.approx(np.mean(is_correct), abs=0.05)


def test_sweep_c_values_with_tied_uars_selects_median_c():
    clip_counts = {(group, "one"): 9 for group in CLASSES}
    train = simulate_dataset(clip_counts, 0)
    dev = simulate_dataset(clip_counts, 1)
    group_offsets = 9 * np.repeat(np.eye(3), 20, axis=1).repeat(9, axis=0)
    train.features[:] += group_offsets
    dev.features[:] += group_offsets
    result = sweep_c_values(train, dev)
    perfect_c_values = [c for c, uar in result.curve if uar == 100]
    assert len(perfect_c_values) > 4
    assert result.c == perfect_c_values[(len(perfect_c_values) - 1) // 2]


def test_sweep_c_values_classifies_adults_of_the_child_corpus_as_adults():
    clip_counts = {(CHILD, "one"): 400, (ADULT, "one"): 100, (ADULT, "two"): 900}
    train = simulate_dataset(clip_counts, 0, corpus_shift=2.0)
    dev = simulate_dataset(clip_counts, 1, corpus_shift=2.0)
    classifier = sweep_c_values(train, dev).classifier
    adult_features = simulate_dataset({(ADULT, "one"): 300}, 2).features
    predictions = [get_top_class(classifier.predict_probabilities(row)) for row in adult_features]
    assert predictions.count(ADULT) / len(predictions) > 0.8


def test_compute_sample_weights_balances_classes_within_a_corpus():
    clips = [make_clip(CHILD, index=index) for index in range(9)]
    clips += [make_clip(ADULT), make_clip(ADULT, "two")]
    weights = compute_sample_weights(clips, [UNAUGMENTED] * len(clips))
    assert weights[:9].sum() == pytest.approx(weights[9])


def test_get_voice_subclasses_separates_adults_by_sex_and_age():
    clips = [
        make_clip(CHILD, sex="female"),
        make_clip(CHILD),
        make_clip(ADULT, sex="female"),
        make_clip(ADULT),
        make_clip(ADULT, age=39),
        make_clip(ADULT, age="fourties"),
    ]
    subclasses = get_voice_subclasses(make_dataset(clips))
    assert [subclasses.index(subclass) for subclass in subclasses] == [0, 0, 2, 3, 3, 5]


def test_iterate_speaker_folds_groups_by_speaker_and_excludes_clips_without_one():
    clips = [make_clip(ADULT, speaker=str(index // 3), index=index) for index in range(60)]
    clips.append(make_clip(ADULT))
    masks = np.array(list(iterate_speaker_folds(make_dataset(clips))))
    assert masks.sum(axis=0).tolist() == [1] * 60 + [0]
    folds_by_speaker = masks[:, :60].argmax(axis=0).reshape(-1, 3)
    assert np.ptp(folds_by_speaker, axis=1).max() == 0


def test_load_feature_dataset_augments_all_groups_and_simulates_children_from_women(manifests):
    clips = [replace(clip, sex="female") for clip in read_manifest(manifests.test).utterances]
    extractor = FeatureExtractor(
        "amplitudes", lambda chunks: [np.abs(chunk[:400:100]) for chunk in chunks]
    )
    dataset = load_feature_dataset(extractor, clips, list(AUGMENTATIONS), [])
    actual_groups = {
        (clip.speaker, augmentation): clip.group
        for clip, augmentation in zip(dataset.clips, dataset.augmentations, strict=True)
    }
    expected_groups = dict.fromkeys(
        [("adult-20", "childlike"), ("adult-20", "preteen"), ("child-20", "lowered")], CHILD
    )
    for clip in clips:
        for augmentation in ("plain", "line", "raised"):
            expected_groups[clip.speaker, augmentation] = clip.group
    assert actual_groups == expected_groups
