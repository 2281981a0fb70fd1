"""Ku et al. (2025): four features by four networks, for the age bands of each sex."""

import itertools
import random
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from agerouter.evaluation.reports.blocks import Block, Table, format_with_published
from agerouter.evaluation.reports.sections import build_class_table
from agerouter.experiments.studies.study import (
    NetworkTrial,
    Study,
    build_data_notes,
    compute_majority_accuracy,
)
from agerouter.speakers.metrics import ClassReport
from agerouter.speakers.neural.classes import SEXES
from agerouter.speakers.neural.config import NetworkName

GRID_FEATURES = ("mel", "log-mel", "mfcc", "mfcc-delta")
GRID_NETWORKS: tuple[NetworkName, ...] = ("resnet50", "cnn1d", "cnn2d", "vit")
# The paper's best combination.
BEST_NETWORK: NetworkName = "cnn1d"
BEST_FEATURE = "mfcc-delta"
BEST_MODEL_NAME = f"{BEST_NETWORK} on {BEST_FEATURE}"
# For each of GRID_FEATURES: the accuracy (tables 3 and 4), and then the learning rate, batch size
# and epoch count (tables A1 and A2).
PUBLISHED_RESULTS = {
    ("male", "resnet50"): ((66.05, 1e-4, 128, 100), (85.73, 1e-4, 64, 100),
                           (87.00, 7e-4, 128, 70), (87.23, 5e-4, 128, 100)),
    ("male", "cnn1d"): ((65.83, 1e-3, 128, 100), (82.02, 1e-4, 128, 70),
                        (87.05, 5e-4, 128, 50), (88.16, 5e-4, 64, 50)),
    ("male", "cnn2d"): ((61.11, 1e-4, 128, 100), (85.44, 1e-4, 64, 100),
                        (86.80, 5e-4, 64, 70), (85.89, 1e-3, 128, 100)),
    ("male", "vit"): ((78.84, 1e-3, 128, 100), (86.36, 7e-4, 128, 100),
                      (85.15, 5e-4, 128, 150), (85.55, 5e-4, 128, 150)),
    ("female", "resnet50"): ((55.31, 1e-4, 64, 100), (78.45, 5e-4, 128, 70),
                             (79.64, 7e-4, 64, 100), (78.19, 2e-3, 128, 50)),
    ("female", "cnn1d"): ((48.47, 1e-3, 64, 100), (70.89, 1e-4, 128, 100),
                          (80.78, 7e-4, 64, 50), (81.95, 5e-4, 128, 50)),
    ("female", "cnn2d"): ((32.15, 1e-3, 128, 100), (77.91, 1e-4, 128, 100),
                          (81.07, 5e-4, 64, 70), (79.33, 1e-3, 128, 70)),
    ("female", "vit"): ((66.20, 7e-4, 128, 100), (74.74, 1e-3, 128, 100),
                        (78.43, 1e-3, 128, 100), (77.75, 7e-4, 128, 70)),
}  # fmt: skip
DATA_DIFFERENCES = (
    "The paper trains on 174,000 clips of 2,547 Korean speakers aged 11 to 59, in ten five-year "
    "classes of equal size. It does not say that its test speakers are unseen.",
    "Our classes are of very unequal size, so read accuracy beside UAR. They are five years wide "
    "where every age is exact, and decades elsewhere. Where one corpus has all the children, its "
    "sound helps to tell the class.",
    "The paper drops clips of under 3 s and hears only the first 3 s. We repeat the short ones and "
    "hear all of the long ones.",
)

type GridReports = dict[tuple[str, NetworkName, str], ClassReport]  # by sex, network and feature


def replicate_ku(study: Study) -> Iterator[Block]:
    """Yield the paper's tables 3 to 6 for the data of `study`, and two further comparisons."""
    study = study.filter_clips(lambda clip: clip.sex and clip.age is not None)
    grid: GridReports = {}
    for sex, network, feature in itertools.product(SEXES, GRID_NETWORKS, GRID_FEATURES):
        trial = _run_age_trial(_filter_by_sex(study, sex), network, feature, sex)
        grid[sex, network, feature] = trial.score_test_set()
    for sex in SEXES:
        yield from _build_grid_tables(grid, sex)
    for sex in SEXES:
        title = f"Tables 5 and 6. {BEST_MODEL_NAME}, {sex} speakers"
        yield build_class_table(title, grid[sex, BEST_NETWORK, BEST_FEATURE])
    shared_trial = _run_age_trial(study, BEST_NETWORK, BEST_FEATURE)
    per_sex_trial = _run_age_trial(study, BEST_NETWORK, BEST_FEATURE, per_sex=True)
    yield _build_per_sex_table(grid, shared_trial, per_sex_trial)
    yield _build_split_table(study)
    yield build_data_notes(DATA_DIFFERENCES, shared_trial)


def _filter_by_sex(study: Study, sex: str) -> Study:
    return study.filter_clips(lambda clip: clip.sex == sex)


def _run_age_trial(
    study: Study, network: NetworkName, feature: str, sex: str = "male", **overrides: Any
) -> NetworkTrial:
    """Train `network` on age bands. `sex` only selects the paper's training settings."""
    published_result = PUBLISHED_RESULTS[sex, network][GRID_FEATURES.index(feature)]
    _, learning_rate, batch_size, epoch_count = published_result
    settings = {"learning_rate": learning_rate, "batch_size": batch_size, "epochs": epoch_count}
    return study.run_trial(network, settings, features=feature, target="age-bands", **overrides)


def _build_grid_tables(grid: GridReports, sex: str) -> Iterator[Table]:
    """Yield the accuracy and the UAR of each network and feature, for speakers of `sex`."""
    accuracy_rows = []
    uar_rows = []
    for network in GRID_NETWORKS:
        reports = [grid[sex, network, feature] for feature in GRID_FEATURES]
        accuracies = [
            format_with_published(report.accuracy, published_result[0])
            for report, published_result in zip(
                reports, PUBLISHED_RESULTS[sex, network], strict=True
            )
        ]
        accuracy_rows.append([network, *accuracies])
        uar_rows.append([network, *(report.uar for report in reports)])
    best_report = grid[sex, BEST_NETWORK, BEST_FEATURE]
    header = ["Network", *GRID_FEATURES]
    title = (
        f"Tables 3 and 4. Accuracy (%) on {sex} speakers, with the published value in brackets. "
        f"The commonest class is {compute_majority_accuracy(best_report):.1f}."
    )
    yield Table(title, header, accuracy_rows)
    title = f"The same as UAR (%). Chance is {100 / len(best_report.classes):.1f}."
    yield Table(title, header, uar_rows)


def _build_per_sex_table(
    grid: GridReports, shared_trial: NetworkTrial, per_sex_trial: NetworkTrial
) -> Table:
    """Compare one model for both sexes with one for each, selected by true or predicted sex."""
    reports_by_model = {
        "One for both": [shared_trial.score_test_set(sex=sex) for sex in SEXES],
        "One for each, by the known sex": [grid[sex, BEST_NETWORK, BEST_FEATURE] for sex in SEXES],
        "One for each, picked by pca-cnn": [per_sex_trial.score_test_set(sex=sex) for sex in SEXES],
    }
    rows = []
    for name, reports in reports_by_model.items():
        row: list[object] = [name]
        for report in reports:
            row += [report.accuracy, report.uar]
        rows.append(row)
    header = ["Models"]
    for sex in SEXES:
        header += [f"Accuracy, {sex}", f"UAR, {sex}"]
    return Table(f"One model for each sex (%), with {BEST_MODEL_NAME}", header, rows)


def _build_split_table(study: Study) -> Table:
    """Compare a split by speaker with a split by clip."""
    subsets = {"all": study}
    exact_age_study = study.filter_clips(lambda clip: not isinstance(clip.age, str))
    if all(exact_age_study.splits.values()) and exact_age_study.splits != study.splits:
        subsets["exact ages, in five-year classes"] = exact_age_study
    rows = []
    for subset_name, subset in subsets.items():
        studies_by_split = {"by speaker": subset, "by random clip": _resplit_by_clip(subset)}
        for split_name, split_study in studies_by_split.items():
            report = _run_age_trial(split_study, BEST_NETWORK, BEST_FEATURE).score_test_set()
            rows.append([subset_name, split_name, len(report.classes), report.accuracy, report.uar])
    title = (
        f"What a split by clip is worth (%), with {BEST_MODEL_NAME} for both sexes. "
        "It lets a network know the test speakers, so it says nothing of strangers."
    )
    return Table(title, ["Clips", "Split", "Classes", "Accuracy", "UAR"], rows, labels=2)


def _resplit_by_clip(study: Study) -> Study:
    """Return `study` with splits of the same sizes, drawn at random regardless of speaker."""
    clips = list(itertools.chain(*study.splits.values()))
    shuffled_clips = iter(random.Random(study.recipe.seed).sample(clips, len(clips)))
    splits = {
        name: list(itertools.islice(shuffled_clips, len(split)))
        for name, split in study.splits.items()
    }
    return replace(study, splits=splits)
