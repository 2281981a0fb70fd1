"""Train the SVM age classifier: fit and calibrate it for each C, and select by dev UAR."""

import base64
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median_low

import numpy as np
from numpy.typing import NDArray
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from agerouter.bundle.entries import ProbeEntry, SvmEntry
from agerouter.bundle.store import Bundle
from agerouter.bundle.training_data import TrainingDataHashes, count_clips
from agerouter.cache import ResultCache
from agerouter.corpus import InputError, Utterance
from agerouter.corpus.splits import require_disjoint
from agerouter.errors import ManifestError
from agerouter.progress import track_progress
from agerouter.speakers.classifier import FeatureScaler, SvmClassifier, get_top_class
from agerouter.speakers.features import (
    ENCODER,
    create_encoder_extractor,
    create_opensmile_extractor,
)
from agerouter.speakers.metrics import ClassifierReport, score_classifier
from agerouter.storage import compute_digest
from agerouter.training.calibration import Float64Array, calibrate_scores
from agerouter.training.classifier_augmentation import UNAUGMENTED, list_augmentations
from agerouter.training.classifier_dataset import (
    FeatureDataset,
    compute_sample_weights,
    get_voice_subclasses,
    load_feature_dataset,
)
from agerouter.training.language_probe import train_language_probe
from agerouter.types.age import CLASSES, AgeGroup

CACHE_VERSION = 5  # increment it with any change to how an SVM is fitted or selected
# Each is divided by the feature count. Any larger C gives nearly the same hard margin.
C_VALUES = np.logspace(-2, 1.5, 20).tolist()
FOLD_COUNT = 3

type RowMask = NDArray[np.bool_]


def train_classifier(
    bundle: Bundle,
    train: Sequence[Utterance],
    dev: Sequence[Utterance],
    problems: list[InputError],
    *,
    name: str = "opensmile",
    base_model: str | None = None,
    device: str = "auto",
) -> SvmEntry:
    """Train an SVM, make it the default classifier of `bundle`, and save the bundle.

    The encoder classifier's features also train the language probe, if the data allow it.

    Args:
        bundle: Receives the weights and settings.
        train: The clips to fit on.
        dev: The clips that calibrate the SVM and select its C.
        problems: Receives an error for each unreadable clip.
        name: The classifier, which determines the features.
        base_model: The model of the encoder classifier. The default is the bundle's.
        device: The device that runs that model.

    Returns:
        The classifier's new entry in the bundle's settings.

    Raises:
        ManifestError: The sets overlap, `train` has fewer than two groups, or `dev` lacks one.
    """
    require_disjoint(train, dev)
    _require_groups(train, dev)
    if name == ENCODER:
        engine = bundle.load_training_engine(base_model, device)
        layers = engine.feature_layers
        extractor = create_encoder_extractor(engine, layers)
    else:
        layers = None
        extractor = create_opensmile_extractor(name)

    groups = {clip.group for clip in train}
    augmentations = list_augmentations(simulate_children=AgeGroup.CHILD in groups)
    dev_of_groups = [clip for clip in dev if clip.group in groups]
    train_set = load_feature_dataset(extractor, train, augmentations, problems)
    dev_set = load_feature_dataset(extractor, dev_of_groups, augmentations, problems)
    train_clips = train_set.filter_augmentations(UNAUGMENTED).clips
    # Check again, because all the files of one group may have been unreadable.
    _require_groups(train_clips, dev_set.filter_augmentations(UNAUGMENTED).clips)

    result = sweep_c_values(train_set, dev_set)
    entry = SvmEntry(
        weights=bundle.add_weights(name, result.classifier.to_bytes()),
        classes=result.classifier.classes,
        features=extractor.cache_key,
        layers=layers,
        c=result.c,
        curve=result.curve,
        dev=result.dev_report,
        trained_on=count_clips(train_clips),
    )
    bundle.settings.default_classifier = name
    bundle.settings.classifiers[name] = entry
    if layers is not None:
        probe_result = train_language_probe(extractor, train, dev, problems)
        if probe_result is not None:
            probe, dev_percentages = probe_result
            bundle.settings.language_probe = ProbeEntry(
                weights=bundle.add_weights("language", probe.to_bytes()),
                layers=layers,
                dev=dev_percentages,
            )
    bundle.training_data_hashes |= TrainingDataHashes.from_utterances(train_clips, dev_set.clips)
    bundle.save()
    return entry


def _require_groups(train: Sequence[Utterance], dev: Sequence[Utterance]) -> None:
    present_groups = {clip.group for clip in train}
    train_groups = [group for group in CLASSES if group in present_groups]
    if len(train_groups) < 2:
        raise ManifestError(
            f"the train set has usable speech of {''.join(train_groups) or 'no group'} only; give "
            f"at least two of {', '.join(CLASSES)} in an 'age' or 'group' column"
        )
    dev_groups = {clip.group for clip in dev}
    for group in train_groups:
        if group not in dev_groups:
            raise ManifestError(
                f"the dev set has no {group} clip with usable speech; "
                "move some speakers of every group from train to dev"
            )


@dataclass(frozen=True)
class SweepResult:
    """The selected classifier, with its C and its scores on the dev set."""

    classifier: SvmClassifier
    c: float
    dev_report: ClassifierReport
    curve: list[tuple[float, float]]  # each C, with the UAR of the worst dev corpus


def sweep_c_values(train: FeatureDataset, dev: FeatureDataset) -> SweepResult:
    """Fit an SVM on `train` for each of C_VALUES, and return the best on `dev`.

    Both sets must have the same age groups. Each fit is cached, so an interrupted sweep resumes.
    """
    # A corpus that only `dev` has shows whether the classifier generalises, so is not fitted on.
    is_training_corpus = np.isin(
        [clip.corpus for clip in dev.clips], [clip.corpus for clip in train.clips]
    )
    calibration_set = dev.select_rows(is_training_corpus) if is_training_corpus.any() else dev
    selection_set = dev.filter_augmentations(UNAUGMENTED)
    get_fitter = functools.cache(lambda: SvmFitter(train))  # not needed if every fit is cached
    cache = ResultCache("sweeps")
    data_key = compute_digest(CACHE_VERSION, train.compute_digest(), dev.compute_digest())

    def load_or_fit(c: float) -> SvmClassifier:
        key = compute_digest(data_key, repr(c))
        record = cache.get_record(key)
        if record is None:
            classifier = get_fitter().fit(c, calibration_set)
            encoded_weights = base64.b64encode(classifier.to_bytes()).decode()
            record = {"classes": list(classifier.classes), "weights": encoded_weights}
            cache.put_record(key, record)
        classes = tuple(map(AgeGroup, record["classes"]))
        return SvmClassifier.from_bytes(base64.b64decode(record["weights"]), classes)

    c_values = [c / train.features.shape[1] for c in C_VALUES]
    classifiers = [load_or_fit(c) for c in track_progress(c_values, "values of C")]
    reports = [score_svm(classifier, selection_set) for classifier in classifiers]
    uars = [_get_worst_corpus_uar(report) for report in reports]
    # On a small dev set many values tie. The smallest is close to underfitting, and underconfident.
    best_index = median_low(index for index, uar in enumerate(uars) if uar == max(uars))
    curve = list(zip(c_values, uars, strict=True))
    return SweepResult(classifiers[best_index], c_values[best_index], reports[best_index], curve)


def score_svm(classifier: SvmClassifier, dataset: FeatureDataset) -> ClassifierReport:
    """Score the age group that `classifier` predicts for each row of `dataset`."""
    groups = [get_top_class(classifier.predict_probabilities(row)) for row in dataset.features]
    return score_classifier(list(zip(dataset.clips, groups, strict=True)))


def _get_worst_corpus_uar(report: ClassifierReport) -> float:
    """Return the lowest UAR within one corpus, where the recording cannot reveal the group."""
    corpus_uars = [scores.uar for scores in report.corpora.values() if scores.uar is not None]
    return min(corpus_uars, default=report.uar or 0)


def iterate_speaker_folds(dataset: FeatureDataset) -> Iterator[RowMask]:
    """Yield the held-out rows of each of FOLD_COUNT folds, which share no speaker.

    Clips without a speaker id may share a speaker, so they are held out only if no clip of their
    group has one.
    """
    groups_with_speakers = {clip.group for clip in dataset.clips if clip.speaker}
    fold_indices = np.full(len(dataset.clips), -1)
    for row_index, clip in enumerate(dataset.clips):
        if clip.speaker or clip.group not in groups_with_speakers:
            fold_indices[row_index] = int(compute_digest(clip.speaker or clip.id), 16) % FOLD_COUNT
    for fold_index in range(FOLD_COUNT):
        yield fold_indices == fold_index


class SvmFitter:
    """Fits linear SVMs on `train`, and holds the scaler and the kernel that every C shares."""

    def __init__(self, train: FeatureDataset) -> None:
        scaler = StandardScaler().fit(train.features)
        self._train = train
        self._scaler = FeatureScaler(
            scaler.mean_.astype(np.float32), scaler.scale_.astype(np.float32)
        )
        self._scaled_features = self._scaler(train.features)
        self._kernel = (self._scaled_features @ self._scaled_features.T).astype(np.float64)
        self._sample_weights = compute_sample_weights(train.clips, train.augmentations)
        subclasses, self._labels = np.unique(
            get_voice_subclasses(train), axis=0, return_inverse=True
        )
        self._subclass_count = len(subclasses)

    def fit(self, c: float, *dev_sets: FeatureDataset) -> SvmClassifier:
        """Fit an SVM with penalty `c`, and calibrate it on `dev_sets` and by cross-validation.

        Raises:
            ValueError: There is no dev set, and no fold leaves every subclass to train on.
        """
        hyperplanes, offsets = self._fit_hyperplanes(c, np.ones(len(self._labels), bool))
        calibration_sets = list(dev_sets)
        scores = [self._scaler(dev.features) @ hyperplanes.T + offsets for dev in dev_sets]
        for is_held_out in iterate_speaker_folds(self._train):
            has_every_subclass = len(set(self._labels[~is_held_out])) == self._subclass_count
            if not (is_held_out.any() and has_every_subclass):
                continue
            # The same total penalty keeps the scores on one scale.
            fold_c = c / (1 - is_held_out.mean())
            fold_hyperplanes, fold_offsets = self._fit_hyperplanes(fold_c, ~is_held_out)
            calibration_sets.append(self._train.select_rows(is_held_out))
            scores.append(self._scaled_features[is_held_out] @ fold_hyperplanes.T + fold_offsets)
        calibration = calibrate_scores(
            np.concatenate(scores), FeatureDataset.concatenate(calibration_sets)
        )
        weights = calibration.slopes @ hyperplanes
        bias = calibration.slopes @ offsets + calibration.intercepts
        return SvmClassifier(
            calibration.groups, self._scaler, weights.astype(np.float32), bias.astype(np.float32)
        )

    def _fit_hyperplanes(self, c: float, mask: RowMask) -> tuple[Float64Array, Float64Array]:
        """Return the weights and the offset for each pair of subclasses, fitted on rows `mask`."""
        kernel = self._kernel if mask.all() else self._kernel[np.ix_(mask, mask)]
        svm = SVC(C=c, kernel="precomputed")
        svm.fit(kernel, self._labels[mask], self._sample_weights[mask])
        # With a precomputed kernel, scikit-learn gives only the dual coefficients.
        boundaries = np.cumsum(svm.n_support_)[:-1]
        duals = np.split(svm.dual_coef_.astype(np.float32), boundaries, axis=1)
        support_indices = np.flatnonzero(mask)[svm.support_]
        support_vectors = np.split(self._scaled_features[support_indices], boundaries)
        hyperplanes = [
            duals[first][second - 1] @ support_vectors[first]
            + duals[second][first] @ support_vectors[second]
            for first, second in itertools.combinations(range(self._subclass_count), 2)
        ]
        return np.array(hyperplanes, np.float64), svm.intercept_
