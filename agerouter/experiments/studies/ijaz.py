"""Ijaz et al. (2025): adults' sex from MFCCs by PCA and a CNN, with baselines and ablations."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

from agerouter.evaluation.reports.blocks import (
    Block,
    Notes,
    Table,
    format_value,
    format_with_published,
)
from agerouter.experiments.studies.study import NetworkTrial, Study, build_data_notes
from agerouter.speakers.metrics import ClassReport, score_classes
from agerouter.speakers.neural.classifier import PCA_VARIANCE_RATIO
from agerouter.speakers.neural.spectral import SPECTRAL_FEATURES, extract_windows
from agerouter.training.classifier_augmentation import UNAUGMENTED, cache_augmented_speech
from agerouter.training.networks import select_augmentations
from agerouter.types.age import AgeGroup

SEEDS = range(3)
C_VALUES = (0.001, 0.01, 0.1, 1.0)
NEIGHBOR_COUNTS = (1, 5, 15, 45)
# A speaker is consistently misclassified with at least this many clips and this error rate.
MIN_SPEAKER_CLIP_COUNT = 5
MIN_SPEAKER_ERROR_RATE = 0.8
DATA_DIFFERENCES = (
    "The paper has 3,497 Urdu clips from YouTube, as many of men as of women, and tests on a "
    "fifth of them. It does not say that its test speakers are unseen.",
    "It has no augmentation. Ours, unless it is switched off, also trains every classifier on "
    "each clip through another line, and with its pitch raised.",
    "It does not say how its baselines are given a clip, or what its PCA has without MFCCs. Ours "
    "get each feature's mean and deviation over time, with C or k chosen on dev, and have no seed. "
    "Without MFCCs, the features are log-mel.",
)


class MfccStatistics(NamedTuple):
    """The input of the baseline classifiers for one split.

    Attributes:
        features: For each clip with speech, the mean and standard deviation of each MFCC.
        sexes: The label of each row of `features`.
        silent_clip_sexes: The labels of the clips without speech.
    """

    features: np.ndarray
    sexes: list[str | None]
    silent_clip_sexes: list[str | None]


def replicate_ijaz(study: Study) -> Iterator[Block]:
    """Yield the paper's table 3 and ablations for the data of `study`, and an error analysis."""
    study = study.filter_clips(
        lambda clip: clip.sex and clip.group in (AgeGroup.ADULT, AgeGroup.ELDERLY)
    )
    config = study.build_training_config("pca-cnn", {}, target="sex")
    augmentations = select_augmentations(config, study.splits["train"])
    train_set = _compute_mfcc_statistics(study, "train", augmentations)
    dev_set = _compute_mfcc_statistics(study, "dev", [UNAUGMENTED])
    test_set = _compute_mfcc_statistics(study, "test", [UNAUGMENTED])

    def run_trials(**overrides: Any) -> list[NetworkTrial]:
        return [
            study.run_trial("pca-cnn", {}, target="sex", seed=seed, **overrides) for seed in SEEDS
        ]

    def score_ablation(**overrides: Any) -> list[ClassReport]:
        return [trial.score_test_set() for trial in run_trials(**overrides)]

    def score_baseline(candidates: Sequence[Any]) -> list[ClassReport]:
        return [_score_best_candidate(candidates, train_set, dev_set, test_set)]

    cnn_trials = run_trials()
    cnn_reports = [trial.score_test_set() for trial in cnn_trials]
    svms = [LinearSVC(C=c, dual=False, class_weight="balanced") for c in C_VALUES]
    logistic_models = [
        LogisticRegression(alpha=1 / c, max_iter=1000, class_weight="balanced") for c in C_VALUES
    ]
    knn_models = [KNeighborsClassifier(k) for k in NEIGHBOR_COUNTS if k <= len(train_set.features)]
    comparison_rows = [
        _build_row("Linear SVM", score_baseline(svms), 96.3, 96.1, 96.5, 96.3),
        _build_row("k nearest neighbours", score_baseline(knn_models), 97.5, 97.3, 97.7, 97.5),
        _build_row("Logistic regression", score_baseline(logistic_models), 96.5, 96.0, 96.9, 96.4),
        _build_row("MFCC, PCA and CNN", cnn_reports, 98.4, 98.2, 98.5, 98.3),
    ]
    pca_svms = [make_pipeline(PCA(PCA_VARIANCE_RATIO), svm) for svm in svms]
    ablation_rows = [
        _build_row("No PCA", score_ablation(pca=False), 97.2),
        _build_row("No MFCCs", score_ablation(features="log-mel"), 94.6),
        _build_row("An SVM for the CNN", score_baseline(pca_svms), 96.1),
        _build_row("No augmentation", score_ablation(augment=False)),
    ]
    header = ["Classifier", "Accuracy", "Precision", "Recall", "F1", "Accuracy by seed"]
    title = (
        f"Table 3, in per cent, as the mean of {len(SEEDS)} seeds, with published values in "
        "brackets. Precision, recall and F1 average the sexes."
    )
    yield Table(title, header, comparison_rows)
    yield Table("Section 4.3. Ablations, likewise", header, ablation_rows)
    yield _build_corpus_table(cnn_trials)
    yield _describe_misclassified_speakers(cnn_trials)
    yield build_data_notes(DATA_DIFFERENCES, cnn_trials[0])


def _compute_mfcc_statistics(
    study: Study, split_name: str, augmentations: Sequence[str]
) -> MfccStatistics:
    clips = study.splits[split_name]
    feature = SPECTRAL_FEATURES["mfcc-delta2"]
    cached_speech = cache_augmented_speech(clips, augmentations, study.problems)
    rows = []
    for speech in cached_speech:
        windows = extract_windows(speech.load_samples(), feature)
        frames = feature(windows).mT.flatten(0, 1).numpy()
        rows.append(np.concatenate([frames.mean(axis=0), frames.std(axis=0)]))
    clips_with_speech = {speech.clip for speech in cached_speech}
    return MfccStatistics(
        features=np.array(rows, np.float64),
        sexes=[speech.clip.sex for speech in cached_speech],
        silent_clip_sexes=[clip.sex for clip in clips if clip not in clips_with_speech],
    )


def _score_best_candidate(
    candidates: Sequence[Any],
    train_set: MfccStatistics,
    dev_set: MfccStatistics,
    test_set: MfccStatistics,
) -> ClassReport:
    """Fit each scikit-learn estimator in `candidates`, and test the one with the best dev UAR."""
    models = (
        make_pipeline(StandardScaler(), candidate).fit(train_set.features, train_set.sexes)
        for candidate in candidates
    )
    best_model = max(models, key=lambda model: _score_model(model, dev_set).uar)
    return _score_model(best_model, test_set)


def _score_model(model: Any, split: MfccStatistics) -> ClassReport:
    """Score `model` on `split`, counting each clip without speech as an error."""
    predictions = list(model.predict(split.features))
    predictions += [None] * len(split.silent_clip_sexes)
    return score_classes(split.sexes + split.silent_clip_sexes, predictions)


def _build_row(name: str, seed_reports: list[ClassReport], *published: float) -> list[object]:
    """Return the mean accuracy, precision, recall and F1, each with any `published` value."""
    class_scores = [score for report in seed_reports for score in report.classes.values()]
    accuracies = [report.accuracy for report in seed_reports]
    means = [
        fmean(accuracies),
        fmean(score.precision or 0 for score in class_scores),
        fmean(score.recall for score in class_scores),
        fmean(score.f1 for score in class_scores),
    ]
    cells = itertools.starmap(format_with_published, itertools.zip_longest(means, published))
    seed_accuracies = ", ".join(map(format_value, accuracies)) if len(seed_reports) > 1 else None
    return [name, *cells, seed_accuracies]


def _describe_misclassified_speakers(trials: Sequence[NetworkTrial]) -> Notes:
    """Count the speakers whose sex is consistently misclassified, and the accuracy they cost."""
    errors_by_speaker = defaultdict(list)
    for trial in trials:
        for clip, probabilities in trial.test_probabilities.items():
            is_error = (
                probabilities is None or trial.classes[int(probabilities.argmax())].sex != clip.sex
            )
            errors_by_speaker[clip.speaker_key].append(is_error)
    min_prediction_count = MIN_SPEAKER_CLIP_COUNT * len(trials)
    eligible_speakers = [
        errors for errors in errors_by_speaker.values() if len(errors) >= min_prediction_count
    ]
    misclassified_speakers = [
        errors for errors in eligible_speakers if fmean(errors) >= MIN_SPEAKER_ERROR_RATE
    ]
    error_count = sum(errors.count(True) for errors in misclassified_speakers)
    prediction_count = sum(map(len, errors_by_speaker.values()))
    description = (
        f"Of the {len(eligible_speakers)} test speakers with {MIN_SPEAKER_CLIP_COUNT} clips or "
        f"more, {len(misclassified_speakers)} are taken for the other sex in "
        f"{MIN_SPEAKER_ERROR_RATE:.0%} of their clips or more. They cost "
        f"{100 * error_count / prediction_count:.1f} points of accuracy, and are counted as their "
        "corpus labels them."
    )
    return Notes("Where the errors lie", [description])


def _build_corpus_table(trials: Sequence[NetworkTrial]) -> Table:
    rows = []
    for corpus in sorted({clip.corpus for clip in trials[0].test_probabilities}):
        reports = [trial.score_test_set(corpus=corpus) for trial in trials]
        clip_count = sum(score.clips for score in reports[0].classes.values())
        mean_accuracy = fmean(report.accuracy for report in reports)
        mean_uar = fmean(report.uar for report in reports)
        rows.append([corpus, clip_count, mean_accuracy, mean_uar])
    return Table("MFCC, PCA and CNN by corpus (%)", ["Corpus", "Clips", "Accuracy", "UAR"], rows)
