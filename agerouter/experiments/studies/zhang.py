"""Zhang et al.: CTPF-Net on decades, with joint age and sex labels against age labels."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from agerouter.evaluation.reports.blocks import Block, Table, format_with_published
from agerouter.evaluation.reports.sections import build_class_table
from agerouter.experiments.studies.study import (
    NetworkTrial,
    Study,
    build_data_notes,
    compute_majority_accuracy,
)
from agerouter.speakers.metrics import ClassReport
from agerouter.speakers.neural.classes import score_class_probabilities
from agerouter.types.age import get_completed_years

PUBLISHED_SETTINGS = {"epochs": 40, "learning_rate": 1e-4}
PUBLISHED_AGE_ACCURACY = 78.4
PUBLISHED_JOINT_ACCURACY = 84.5
AGE_RANGE = range(13, 70)  # the paper's teens to sixties
DATA_DIFFERENCES = (
    "The paper trains on 80 hours of English Common Voice, in its teens to sixties. It does not "
    "say that its test speakers are unseen.",
    "It does not say whether its 84.5 needs the sex to be right too, so both are shown.",
    "We draw each class equally often, which suits UAR and not accuracy.",
)


def replicate_zhang(study: Study) -> Iterator[Block]:
    """Yield the paper's table 2 and figure 7 for the data of `study`."""
    study = study.filter_clips(
        lambda clip: clip.sex and get_completed_years(clip.age or 0) in AGE_RANGE
    )
    age_trial = study.run_trial("ctpf", PUBLISHED_SETTINGS, target="age-bands")
    joint_trial = study.run_trial("ctpf", PUBLISHED_SETTINGS, target="age-sex")
    joint_report = joint_trial.score_test_set()
    rows = [
        _build_row("age", "age", age_trial.score_test_set(), PUBLISHED_AGE_ACCURACY),
        _build_row("age and sex", "age", _score_ages(joint_trial), PUBLISHED_JOINT_ACCURACY),
        _build_row("age and sex", "age and sex", joint_report, PUBLISHED_JOINT_ACCURACY),
    ]
    header = ["Trained on", "Scored on", "Accuracy", "Commonest class", "UAR", "Chance"]
    yield Table("Table 2, in per cent, with the published value in brackets", header, rows, 2)
    yield build_class_table("Figure 7. Age and sex", joint_report)
    yield build_data_notes(DATA_DIFFERENCES, joint_trial)


def _build_row(
    training_labels: str, test_labels: str, report: ClassReport, published_accuracy: float
) -> list[object]:
    return [
        training_labels,
        test_labels,
        format_with_published(report.accuracy, published_accuracy),
        compute_majority_accuracy(report),
        report.uar,
        100 / len(report.classes),
    ]


def _score_ages(joint_trial: NetworkTrial) -> ClassReport:
    """Score only the ages, by summing the probabilities of the two sexes of each age."""
    ages_by_class = [replace(joint_class, sex=None) for joint_class in joint_trial.classes]
    age_classes = list(dict.fromkeys(ages_by_class))
    membership_rows = []
    for class_age in ages_by_class:
        membership_rows.append([class_age == age_class for age_class in age_classes])
    membership = np.array(membership_rows)
    age_scheme = replace(joint_trial.training_result.label_scheme, target="age-bands")
    true_classes = map(age_scheme, joint_trial.test_probabilities)
    age_probabilities = [
        None if probabilities is None else probabilities @ membership
        for probabilities in joint_trial.test_probabilities.values()
    ]
    return score_class_probabilities(age_classes, true_classes, age_probabilities)
