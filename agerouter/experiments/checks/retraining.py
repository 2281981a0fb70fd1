"""Retrain parts of the bundle: ablations of the SVM, and cross-validation of the elderly route."""

import functools
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from agerouter.bundle.entries import SvmEntry
from agerouter.corpus import InputError, Utterance
from agerouter.corpus.splits import sample_evenly, sample_per_subset, split_speakers
from agerouter.engines.base import Engine, LocalRecognizer
from agerouter.errors import NoDataError
from agerouter.experiments.checks.context import CheckContext
from agerouter.experiments.clips import get_overall_key, partition_clips
from agerouter.training.adapters import (
    assign_languages,
    build_adapted_recognizer,
    select_training_data,
)
from agerouter.training.classifier_augmentation import (
    CHANNEL_AUGMENTATION,
    UNAUGMENTED,
    list_augmentations,
)
from agerouter.training.classifier_dataset import FeatureDataset, load_feature_dataset
from agerouter.training.finetune import finetune_adapter
from agerouter.training.svm import SvmFitter, score_svm
from agerouter.training.validation import RouteValidator
from agerouter.types.age import AgeGroup
from agerouter.types.lora import LoraConfig

# These three are multiples of `--clips`.
CLASSIFIER_SIZE_FACTOR = 4  # per corpus and group: a rare error needs a large sample
SPEAKER_SIZE_FACTOR = 0.2  # the maximum for one elderly speaker
ANONYMOUS_SIZE_FACTOR = 5  # the maximum for all elderly clips without a speaker id
FOLD_COUNT = 3


def _replace_labels(dataset: FeatureDataset, **labels: Any) -> FeatureDataset:
    return replace(dataset, clips=[replace(clip, **labels) for clip in dataset.clips])


ABLATIONS: dict[str, Callable[[FeatureDataset], FeatureDataset]] = {
    "As shipped": lambda dataset: dataset,
    "No augmentation": lambda dataset: dataset.filter_augmentations(UNAUGMENTED),
    "No children made of women": lambda dataset: dataset.filter_augmentations(
        *list_augmentations(simulate_children=False)
    ),
    "No classes by sex and age": functools.partial(_replace_labels, sex=None, age=None),
    "No weights by corpus": functools.partial(_replace_labels, corpus=""),
}


def check_classifier_ablations(context: CheckContext) -> str:
    """Report the dev scores of the default SVM classifier, retrained under each of ABLATIONS.

    The dev set is only scored, because some of its corpora may never be trained on.
    """
    name = str(context.router.classifier)
    entry = context.router.bundle.settings.classifiers[name]
    if not isinstance(entry, SvmEntry):
        raise NoDataError(f"it retrains an SVM, and the default classifier, {name}, is a network")
    extractor = context.router.models.get_classifier(name).feature_extractor
    augmentations = list_augmentations(simulate_children=AgeGroup.CHILD in entry.classes)
    sample_size = CLASSIFIER_SIZE_FACTOR * context.clip_count
    train_clips = sample_per_subset(context.train_set, sample_size)
    train_set = load_feature_dataset(extractor, train_clips, augmentations, [])
    dev_clips = sample_per_subset(context.dev_set, sample_size)
    dev_set = load_feature_dataset(extractor, dev_clips, [UNAUGMENTED, CHANNEL_AUGMENTATION], [])
    child_corpora = sorted({clip.corpus for clip in dev_set.clips if clip.group == AgeGroup.CHILD})
    rows = []
    for ablation_name, apply_ablation in ABLATIONS.items():
        try:
            classifier = SvmFitter(apply_ablation(train_set)).fit(entry.c)
        except ValueError:  # none of the three calibration folds had every subclass of speaker
            context.omissions.append(f"{ablation_name}: too few training speakers")
            continue
        clean_report = score_svm(classifier, dev_set.filter_augmentations(UNAUGMENTED))
        channel_report = score_svm(classifier, dev_set.filter_augmentations(CHANNEL_AUGMENTATION))
        corpus_scores = clean_report.corpora
        women_error_rate = max(
            scores.women_taken_for_children or 0.0 for scores in corpus_scores.values()
        )
        recalls = [corpus_scores[corpus].recall[AgeGroup.CHILD] for corpus in child_corpora]
        rows.append(
            [ablation_name, clean_report.uar, channel_report.uar, women_error_rate, *recalls]
        )
    title = (
        f"What each part of the {name} classifier's training is worth (%): trained on a sample of "
        "train, and scored on dev, which chose its C. Women are those of the worst corpus"
    )
    header = ["Training", "UAR", "UAR, other lines", "Women taken for children"]
    header += [f"Children of {corpus}" for corpus in child_corpora]
    return context.render_table(title, header, rows)


def cross_validate_elderly_route(context: CheckContext) -> str:
    """Report the WER of the elderly route's settings, cross-validated over train and dev."""
    route = context.router.bundle.settings.group_routes.get(AgeGroup.ELDERLY)
    if not route or not route.tuning:
        raise NoDataError("the bundle has no elderly adapter whose settings could be tried")
    train_clips = _select_main_language(context.train_set, context.language)
    dev_clips = _select_main_language(context.dev_set, context.language)
    elderly_clips = [
        clip for clip in train_clips + dev_clips if clip.group == AgeGroup.ELDERLY and clip.text
    ]
    clips_by_speaker = partition_clips(elderly_clips, lambda clip: clip.speaker or "")
    anonymous_clips = sample_evenly(
        clips_by_speaker.pop("", []), ANONYMOUS_SIZE_FACTOR * context.clip_count
    )
    if len(clips_by_speaker) < FOLD_COUNT:
        raise NoDataError(
            f"train and dev have fewer than {FOLD_COUNT} elderly speakers with a text"
        )
    max_clips_per_speaker = max(1, round(SPEAKER_SIZE_FACTOR * context.clip_count))
    identified_clips = []
    for speaker_clips in clips_by_speaker.values():
        identified_clips += sample_evenly(speaker_clips, max_clips_per_speaker)
    other_group_clips = [
        clip
        for clip in train_clips
        if clip.group != AgeGroup.ELDERLY and clip.speaker not in clips_by_speaker
    ]

    engine = context.router.models.engine
    problems: list[InputError] = []
    paired_errors = []
    for test_clips in _split_into_folds(identified_clips):
        remaining_clips = [clip for clip in identified_clips if clip not in test_clips]
        fold_clips = other_group_clips + anonymous_clips + remaining_clips
        recognizer = _train_elderly_recognizer(engine, fold_clips, route.tuning, problems)
        validator = RouteValidator(problems)
        paired_errors += validator.compare_recognizers(
            LocalRecognizer(engine), recognizer, test_clips
        )
    context.omissions += [problem.error for problem in problems]
    title = (
        f"WER (%) under {FOLD_COUNT}-fold cross-validation by speaker, over the elderly of train "
        f"and dev, with at most {max_clips_per_speaker} clips of each. {len(anonymous_clips)} "
        f"clips without a speaker only train. The settings are {route.tuning}"
    )
    system_names = ["Baseline", "Elderly route"]
    return context.render_comparison(title, system_names, paired_errors, get_overall_key)


def _select_main_language(clips: list[Utterance], language: str) -> list[Utterance]:
    return [clip for clip in assign_languages(clips, language) if clip.language == language]


def _split_into_folds(clips: list[Utterance]) -> list[list[Utterance]]:
    """Split `clips` by speaker into FOLD_COUNT folds of about equal size."""
    fold_shares = {str(fold_index): 1 / FOLD_COUNT for fold_index in range(FOLD_COUNT)}
    speaker_folds = split_speakers(clips, fold_shares, get_overall_key)
    return list(partition_clips(clips, lambda clip: speaker_folds[str(clip.speaker)]).values())


def _train_elderly_recognizer(
    engine: Engine, clips: list[Utterance], lora_config: LoraConfig, problems: list[InputError]
) -> LocalRecognizer:
    """Train on `clips` and use the last epoch, so that nothing is selected on the test speakers."""
    target_clips, replay_clips = select_training_data(AgeGroup.ELDERLY, clips, lora_config)
    epoch_adapters = finetune_adapter(
        engine, target_clips, replay_clips, lora_config, problems, AgeGroup.ELDERLY
    )
    [last_adapter] = deque(epoch_adapters, maxlen=1)
    return build_adapted_recognizer(engine, last_adapter, lora_config)
