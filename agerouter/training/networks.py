"""Train a neural classifier, which has one network or three, and store it in a bundle."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from agerouter.bundle.entries import NetworkEntry
from agerouter.bundle.store import Bundle
from agerouter.bundle.training_data import TrainingDataHashes, count_clips
from agerouter.corpus import InputError, Utterance
from agerouter.corpus.splits import require_disjoint
from agerouter.runtime.backend import get_backend, select_backend
from agerouter.speakers.classifier import get_top_class
from agerouter.speakers.features import Features
from agerouter.speakers.metrics import score_classifier
from agerouter.speakers.neural.classes import (
    SEXES,
    LabelScheme,
    score_class_probabilities,
    sum_group_probabilities,
)
from agerouter.speakers.neural.classifier import SEX_NETWORK, SINGLE_NETWORK, NeuralClassifier
from agerouter.speakers.neural.config import ClassifierTrainingConfig, TrainingHistory
from agerouter.training.class_coverage import require_classes, warn_about_missing_classes
from agerouter.training.classifier_augmentation import (
    CHILD_AUGMENTATION,
    UNAUGMENTED,
    CachedSpeech,
    cache_augmented_speech,
    list_augmentations,
)
from agerouter.training.network_fitting import LabelledSpeech, fit_network
from agerouter.types.age import AgeGroup, AgeLimits

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class NeuralTrainingResult:
    """A trained classifier, with the data that it was trained and validated on."""

    classifier: NeuralClassifier
    label_scheme: LabelScheme
    histories: dict[str, TrainingHistory]  # by network name
    train_clips: list[Utterance]  # only those with a class and readable speech
    dev_clips: list[Utterance]
    dev_probabilities: Features  # a row for each of `dev_clips`


class _NetworkTask(NamedTuple):
    """The settings and data of one of a classifier's networks."""

    name: str
    config: ClassifierTrainingConfig
    train: list[CachedSpeech]
    dev: list[CachedSpeech]


def train_network(
    bundle: Bundle,
    train: Sequence[Utterance],
    dev: Sequence[Utterance],
    problems: list[InputError],
    *,
    training: ClassifierTrainingConfig,
    device: str = "auto",
) -> NetworkEntry:
    """Train a neural classifier, add it to `bundle`, and save the bundle.

    It becomes the default classifier, unless it predicts only sex and there is already a default.

    Args:
        bundle: Receives the weights and settings.
        train: The clips to train on.
        dev: The clips that select the epoch and calibrate the probabilities.
        problems: Receives an error for each unreadable clip.
        training: The architecture, the target and the hyperparameters.
        device: The name of the device to train on.

    Returns:
        The classifier's new entry in the bundle's settings.

    Raises:
        ManifestError: The sets overlap, or lack the target's classes.
    """
    require_disjoint(train, dev)
    settings = bundle.settings
    result = train_neural_classifier(
        training, train, dev, settings.age_limits, select_backend(device).device, problems
    )
    classes = result.classifier.classes
    age_report = None
    if training.predicts_age:
        predicted_groups = [
            get_top_class(sum_group_probabilities(classes, row)) for row in result.dev_probabilities
        ]
        age_report = score_classifier(list(zip(result.dev_clips, predicted_groups, strict=True)))
    dev_labels = [result.label_scheme(clip) for clip in result.dev_clips]
    entry = NetworkEntry(
        weights=bundle.add_weights(training.classifier_name, result.classifier.to_bytes()),
        training=training,
        classes=tuple(classes),
        decades=result.label_scheme.decades,
        histories=result.histories,
        dev=age_report,
        dev_classes=score_class_probabilities(classes, dev_labels, result.dev_probabilities),
        trained_on=count_clips(result.train_clips),
    )
    settings.classifiers[training.classifier_name] = entry
    if training.predicts_age or not settings.default_classifier:
        settings.default_classifier = training.classifier_name
    bundle.training_data_hashes |= TrainingDataHashes.from_utterances(
        result.train_clips, result.dev_clips
    )
    bundle.save()
    return entry


def train_neural_classifier(
    config: ClassifierTrainingConfig,
    train: Sequence[Utterance],
    dev: Sequence[Utterance],
    limits: AgeLimits,
    device: torch.device,
    problems: list[InputError],
) -> NeuralTrainingResult:
    """Train the networks of one classifier. The labels are checked before any audio is read.

    Args:
        config: The architecture, the target and the hyperparameters.
        train: The clips to train on. Those without a class are skipped.
        dev: The clips that select the epoch and calibrate the probabilities.
        limits: The ages at which the groups end.
        device: The device to train on.
        problems: Receives an error for each unreadable clip.

    Raises:
        ManifestError: The sets lack the target's classes.
    """
    scheme = LabelScheme.from_clips(config.target, limits, [*train, *dev])
    _require_labels(config, scheme, train, dev)

    def has_labels(clip: Utterance) -> bool:
        return scheme(clip) is not None and (bool(clip.sex) or not config.per_sex)

    train_clips = list(filter(has_labels, train))
    dev_clips = list(filter(has_labels, dev))
    skipped_count = len(train) + len(dev) - len(train_clips) - len(dev_clips)
    if skipped_count:
        log.info("leaving out %d row(s) whose age or sex puts them in no class", skipped_count)
    warn_about_missing_classes(scheme, train_clips, dev_clips)

    augmentations = select_augmentations(config, train_clips)
    train_entries = cache_augmented_speech(train_clips, augmentations, problems)
    dev_entries = cache_augmented_speech(dev_clips, [UNAUGMENTED], problems)
    train_clips = [entry.clip for entry in train_entries if entry.augmentation == UNAUGMENTED]
    dev_clips = [entry.clip for entry in dev_entries]
    # Check again, because all the files of one class may have been unreadable.
    _require_labels(config, scheme, train_clips, dev_clips)

    networks = {}
    histories = {}
    for task in _iterate_network_tasks(config, train_entries, dev_entries):
        task_scheme = replace(scheme, target=task.config.target)
        task_classes = task_scheme.list_classes(train_clips)
        networks[task.name], histories[task.name] = fit_network(
            task.config,
            LabelledSpeech.from_entries(task.train, task_scheme, task_classes),
            LabelledSpeech.from_entries(task.dev, task_scheme, task_classes),
            len(task_classes),
            get_backend(device),
        )
    classifier = NeuralClassifier(scheme.list_classes(train_clips), networks)
    dev_signals = (entry.load_samples() for entry in dev_entries)
    probabilities = classifier.predict_probabilities(dev_signals)
    return NeuralTrainingResult(
        classifier, scheme, histories, train_clips, dev_clips, probabilities
    )


def select_augmentations(
    config: ClassifierTrainingConfig, train: Sequence[Utterance]
) -> Sequence[str]:
    """Return the augmentations for `config`. Children are simulated only if `train` has some."""
    if not config.augment:
        return [UNAUGMENTED]
    has_children = any(clip.group == AgeGroup.CHILD for clip in train)
    return list_augmentations(simulate_children=config.predicts_age and has_children)


def _require_labels(
    config: ClassifierTrainingConfig,
    scheme: LabelScheme,
    train: Sequence[Utterance],
    dev: Sequence[Utterance],
) -> None:
    require_classes(scheme, train, dev)
    if config.per_sex:
        require_classes(replace(scheme, target="sex"), train, dev)
        for sex in SEXES:
            require_classes(scheme, train, dev, sex)


def _iterate_network_tasks(
    config: ClassifierTrainingConfig, train: list[CachedSpeech], dev: list[CachedSpeech]
) -> Iterator[_NetworkTask]:
    if not config.per_sex:
        yield _NetworkTask(SINGLE_NETWORK, config, train, dev)
        return
    real_voices = [entry for entry in train if entry.augmentation != CHILD_AUGMENTATION]
    yield _NetworkTask(SEX_NETWORK, config.sex_classifier_config, real_voices, dev)
    for sex in SEXES:
        train_of_sex = [entry for entry in train if entry.clip.sex == sex]
        dev_of_sex = [entry for entry in dev if entry.clip.sex == sex]
        yield _NetworkTask(sex, config, train_of_sex, dev_of_sex)
