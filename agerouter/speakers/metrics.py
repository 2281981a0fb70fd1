"""Recall, unweighted average recall (UAR), precision and confusion. All rates are percentages."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from pydantic import BaseModel

from agerouter.corpus import Utterance
from agerouter.types.age import CLASSES, AgeGroup

NO_SPEECH = "no speech"  # the confusion matrix's column for clips without a prediction

type GroupPrediction = tuple[Utterance, AgeGroup | None]  # None if no speech was detected


class AgeGroupScores(BaseModel):
    """An age classifier's scores on one set of clips."""

    uar: float | None  # over the groups that have clips; None with fewer than two
    recall: dict[AgeGroup, float | None]
    confusion: dict[AgeGroup, dict[str, int]]  # clip counts, by true and then by predicted group
    women_taken_for_children: float | None


class ClassifierReport(AgeGroupScores):
    """An age classifier's scores on all clips, and on those of each corpus."""

    corpora: dict[str, AgeGroupScores]


class ClassScore(BaseModel):
    """The scores of one class."""

    precision: float | None  # None if the class was never predicted
    recall: float
    f1: float
    clips: int


class ClassReport(BaseModel):
    """A classifier's scores on arbitrary classes, such as age bands."""

    accuracy: float
    uar: float
    classes: dict[str, ClassScore]  # only the classes that have clips


def score_classes(labels: Sequence[object], predictions: Sequence[object]) -> ClassReport:
    """Score `predictions` against `labels`. The classes are in order of first occurrence."""
    prediction_counts = Counter(predictions)
    correct_counts = Counter(
        label for label, prediction in zip(labels, predictions, strict=True) if label == prediction
    )
    class_scores = {
        str(label): ClassScore(
            precision=_compute_percentage(correct_counts[label], prediction_counts[label]),
            recall=100 * correct_counts[label] / clip_count,
            f1=200 * correct_counts[label] / (clip_count + prediction_counts[label]),
            clips=clip_count,
        )
        for label, clip_count in Counter(labels).items()
    }
    return ClassReport(
        accuracy=100 * correct_counts.total() / len(labels),
        uar=fmean(score.recall for score in class_scores.values()),
        classes=class_scores,
    )


def score_classifier(predictions: Sequence[GroupPrediction]) -> ClassifierReport:
    """Score the predicted age groups, overall and by corpus.

    Args:
        predictions: Each clip with its predicted group. Teenagers and clips of unknown age are
            excluded. A prediction of None counts as an error.
    """
    labelled = [(clip, group) for clip, group in predictions if clip.group in CLASSES]
    corpus_scores = {}
    for corpus in sorted({clip.corpus for clip, _ in labelled}):
        corpus_predictions = [(clip, group) for clip, group in labelled if clip.corpus == corpus]
        corpus_scores[corpus] = _score_age_groups(corpus_predictions)
    return ClassifierReport(**dict(_score_age_groups(labelled)), corpora=corpus_scores)


def _score_age_groups(predictions: Sequence[GroupPrediction]) -> AgeGroupScores:
    counts = Counter((clip.group, group or NO_SPEECH) for clip, group in predictions)
    confusion = {}
    recall = {}
    for true_group in CLASSES:
        row = {str(column): counts[true_group, column] for column in (*CLASSES, NO_SPEECH)}
        confusion[true_group] = row
        recall[true_group] = _compute_percentage(row[true_group], sum(row.values()))
    defined_recalls = [value for value in recall.values() if value is not None]
    predictions_for_women = [
        group
        for clip, group in predictions
        if clip.sex == "female" and clip.group != AgeGroup.CHILD
    ]
    return AgeGroupScores(
        uar=fmean(defined_recalls) if len(defined_recalls) > 1 else None,
        recall=recall,
        confusion=confusion,
        women_taken_for_children=_compute_percentage(
            predictions_for_women.count(AgeGroup.CHILD), len(predictions_for_women)
        ),
    )


def _compute_percentage(count: int, total: int) -> float | None:
    return 100 * count / total if total else None
