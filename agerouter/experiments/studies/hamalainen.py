"""The experiment of Hämäläinen et al. on a recipe's data, with the published values."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.preprocessing import MinMaxScaler
from sklearn.svm import SVC

from agerouter.audio.vad import find_speech
from agerouter.corpus import Utterance
from agerouter.corpus.inputs import map_recordings
from agerouter.evaluation.reports.blocks import Block, Notes, Table, format_with_published
from agerouter.evaluation.reports.plots import plot_c_curves
from agerouter.evaluation.results import FORCED_PREFIX
from agerouter.evaluation.utterances import ScoredUtterance, read_scored_utterances
from agerouter.experiments.studies.feature_selection import select_features
from agerouter.experiments.studies.study import format_corpus_names
from agerouter.progress import track_progress
from agerouter.scoring import WordErrors
from agerouter.speakers.features import Features, create_opensmile_extractor
from agerouter.speakers.metrics import ClassifierReport, score_classifier
from agerouter.storage import write_atomically
from agerouter.training.classifier_augmentation import UNAUGMENTED
from agerouter.training.classifier_dataset import load_feature_dataset
from agerouter.training.corpora import Splits
from agerouter.types.age import CLASSES, AgeGroup
from agerouter.types.decision import BASELINE_ROUTE
from agerouter.types.span import Samples

C_VALUES = [float(f"{step}e{exponent}") for exponent in range(-5, 2) for step in (1, 2, 5)][:20]
# By feature set: the feature count, C, dev UAR and test UAR.
PUBLISHED_TABLE_6 = {"all": (6015, 0.05, 97.13, 95.24), "selected": (221, 0.5, 95.00, 89.33)}
# For each of CLASSES: the percentage of its clips that is predicted as each of CLASSES.
PUBLISHED_TABLE_7 = ((98.6, 0.8, 0.6), (0.8, 92.0, 7.2), (1.8, 3.2, 95.0))
# For each of CLASSES: the WER of the standard, child, elderly and automatically selected model.
PUBLISHED_TABLE_8 = ((78.3, 46.1, None, 47.8), (56.4, None, None, 56.3), (55.9, None, 48.2, 48.9))
DATA_DIFFERENCES = (
    "The paper trains on 72,717 utterances of 1,332 speakers of European Portuguese. "
    "Each of its groups has corpora of its own, and nobody in its test set is aged 11 to 24. "
    "Both make its groups easier to tell apart.",
    "Its recogniser is an HMM system with a word-loop grammar, and ours is Whisper with adapters, "
    "so only the directions of the changes in WER can be compared.",
    "Its 6,015 features are an earlier form of our ComParE 2016 set. It does not list its 20 "
    "values of C; ours run from 0.00001 to 20.",
)


class FeatureSplit(NamedTuple):
    """The clips of one split, and a row of openSMILE features for each."""

    clips: list[Utterance]
    features: Features


class SvmTrial(NamedTuple):
    """The results of the SVM for one value of C."""

    c: float
    dev_report: ClassifierReport
    test_report: ClassifierReport
    test_predictions: dict[str, AgeGroup]  # by clip id


def replicate_hamalainen(splits: Splits, output_directory: Path) -> list[Block]:
    """Build the paper's tables 6 to 8, and write the plot uar-by-c.svg.

    Args:
        splits: The train, dev and test sets.
        output_directory: The recipe's output, whose evaluation has each route's transcript of each
            test clip. It receives the plot.

    Returns:
        The three tables, and notes on how the data differ from the paper's.
    """
    train_set, dev_set, test_set = _extract_split_features(splits)
    train_groups = np.array([clip.group for clip in train_set.clips])
    feature_sets = {
        "all": np.arange(train_set.features.shape[1]),
        "selected": np.array(select_features(train_set.features, train_groups)),
    }
    sweeps = {}
    best_trials = {}
    for name, columns in feature_sets.items():
        sweeps[name] = _sweep_c_values(train_set, dev_set, test_set, columns)
        best_trials[name] = max(sweeps[name], key=lambda trial: trial.dev_report.uar or 0)
    best_set_name = max(best_trials, key=lambda name: best_trials[name].dev_report.uar or 0)
    best_trial = best_trials[best_set_name]
    speaker_count = len({clip.speaker for clip in train_set.clips} - {None})
    data_description = (
        f"Ours has {len(train_set.clips)} training clips, of {speaker_count} named speakers, from "
        f"{format_corpus_names(train_set.clips)}. The set {best_set_name!r} did "
        "better on dev, and gives tables 7 and 8. Test clips without speech count as adult."
    )
    utterances = read_scored_utterances(output_directory / "test" / "utterances.jsonl")
    blocks: list[Block] = [
        _build_uar_table(best_trials, feature_sets),
        _build_confusion_table(best_trial.test_report),
        _build_wer_table(utterances, best_trial.test_predictions),
        Notes("How the data differ", [*DATA_DIFFERENCES, data_description]),
    ]
    write_atomically(output_directory / "uar-by-c.svg", _plot_sweeps(sweeps))
    return blocks


def _extract_split_features(splits: Splits) -> tuple[FeatureSplit, FeatureSplit, FeatureSplit]:
    """Return the features of the train, dev and test clips that have speech and an age group."""
    extractor = create_opensmile_extractor("opensmile")

    def extract_clip_features(_: Utterance, samples: Samples) -> Features | None:
        speech = find_speech(samples).remove_silence(samples)
        return extractor.extract_cached_features([speech])[0] if len(speech) else None

    train_set = load_feature_dataset(extractor, splits["train"], [UNAUGMENTED], [])
    dev_set = load_feature_dataset(extractor, splits["dev"], [UNAUGMENTED], [])
    test_clips = [clip for clip in splits["test"] if clip.group in CLASSES]
    test_features = {
        clip: features
        for clip, features in map_recordings(extract_clip_features, test_clips, "features", [])
        if features is not None
    }
    return (
        FeatureSplit(train_set.clips, train_set.features),
        FeatureSplit(dev_set.clips, dev_set.features),
        FeatureSplit(list(test_features), np.array(list(test_features.values()))),
    )


def _sweep_c_values(
    train_set: FeatureSplit, dev_set: FeatureSplit, test_set: FeatureSplit, columns: np.ndarray
) -> list[SvmTrial]:
    """Fit a linear SVM on the feature `columns` for each of C_VALUES.

    The features are scaled to [0, 1] on `train_set`. As in the paper, there are no class weights,
    augmentation or calibration.
    """
    scaler = MinMaxScaler().fit(train_set.features[:, columns])
    scaled_features = [
        scaler.transform(split.features[:, columns]) for split in (train_set, dev_set, test_set)
    ]
    train_gram, dev_gram, test_gram = [
        (features @ scaled_features[0].T).astype(np.float64) for features in scaled_features
    ]
    train_groups = [str(clip.group) for clip in train_set.clips]
    trials = []
    for c in track_progress(C_VALUES, "values of C"):
        svm = SVC(C=c, kernel="precomputed").fit(train_gram, train_groups)
        dev_predictions = _predict_groups(svm, dev_set.clips, dev_gram)
        test_predictions = _predict_groups(svm, test_set.clips, test_gram)
        trial = SvmTrial(
            c,
            score_classifier(dev_predictions),
            score_classifier(test_predictions),
            {clip.id: group for clip, group in test_predictions},
        )
        trials.append(trial)
    return trials


def _predict_groups(
    svm: SVC, clips: list[Utterance], gram_matrix: np.ndarray
) -> list[tuple[Utterance, AgeGroup]]:
    return list(zip(clips, map(AgeGroup, svm.predict(gram_matrix)), strict=True))


def _plot_sweeps(sweeps: dict[str, list[SvmTrial]]) -> str | bytes:
    """Return an SVG plot of the dev and test UAR against C, for each feature set."""
    curves = {}
    for name, trials in sweeps.items():
        curves[f"{name} features, dev"] = [(trial.c, trial.dev_report.uar or 0) for trial in trials]
        curves[f"{name} features, test"] = [
            (trial.c, trial.test_report.uar or 0) for trial in trials
        ]
    return plot_c_curves(curves, "UAR (%)")


def _build_uar_table(
    best_trials: dict[str, SvmTrial], feature_sets: dict[str, np.ndarray]
) -> Table:
    rows = []
    for name, trial in best_trials.items():
        published_count, published_c, published_dev, published_test = PUBLISHED_TABLE_6[name]
        row = [
            name,
            f"{len(feature_sets[name])} ({published_count})",
            f"{trial.c:g} ({published_c:g})",
            format_with_published(trial.dev_report.uar, published_dev),
            format_with_published(trial.test_report.uar, published_test),
        ]
        rows.append(row)
    title = "Table 6. UAR (%), with the published value in brackets"
    return Table(title, ["Features", "Count", "C", "Dev", "Test"], rows)


def _build_confusion_table(report: ClassifierReport) -> Table:
    rows = []
    for group, published_row in zip(CLASSES, PUBLISHED_TABLE_7, strict=True):
        counts = report.confusion[group]
        total = sum(counts.values())
        percentages = [100 * counts[predicted] / total if total else None for predicted in CLASSES]
        rows.append([group, *map(format_with_published, percentages, published_row)])
    title = "Table 7. Test utterances (%) by true and automatic group"
    return Table(title, ["Clips of, taken for", *CLASSES], rows)


def _build_wer_table(
    utterances: Sequence[ScoredUtterance], predictions: dict[str, AgeGroup]
) -> Table:
    rows = []
    for group, published_row in zip(CLASSES, PUBLISHED_TABLE_8, strict=True):
        group_utterances = [
            utterance for utterance in utterances if utterance.group == group and utterance.systems
        ]
        wers = [
            _compute_wer(group_utterances, predictions, forced_group)
            for forced_group in (AgeGroup.ADULT, AgeGroup.CHILD, AgeGroup.ELDERLY, None)
        ]
        rows.append([group, *map(format_with_published, wers, published_row)])
    header = ["Test speakers", "Standard (SAM)", "Child (CAM)", "Elderly (EAM)", "Automatic"]
    return Table("Table 8. WER (%) by model", header, rows)


def _compute_wer(
    utterances: Sequence[ScoredUtterance],
    predictions: dict[str, AgeGroup],
    forced_group: AgeGroup | None,
) -> float | None:
    """Return the WER with the model of `forced_group`, or else of each clip's predicted group.

    The result is None if `forced_group` has no model. A predicted group without a model gets the
    baseline.
    """
    total_errors = WordErrors()
    for utterance in utterances:
        group = forced_group or predictions.get(utterance.id, AgeGroup.ADULT)
        system = BASELINE_ROUTE if group == AgeGroup.ADULT else FORCED_PREFIX + group
        if forced_group and system not in utterance.systems:
            return None
        total_errors += utterance.systems.get(system, utterance.systems[BASELINE_ROUTE]).errors
    return total_errors.wer
