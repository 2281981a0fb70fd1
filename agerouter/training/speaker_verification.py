"""Train the verifier that restricts an adapted route to the speakers it was adapted to.

The negative examples are an impostor cohort: one row of encoder features for each of several
hundred speakers of the public corpora. It ships with the package; `scripts/strangers` makes it.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from agerouter.bundle.entries import SvmEntry, VerifierEntry
from agerouter.bundle.store import SHIPPED_BUNDLES_DIRECTORY, Bundle, get_shipped_bundle_directory
from agerouter.corpus import Utterance
from agerouter.corpus.inputs import map_recordings
from agerouter.corpus.splits import sample_evenly
from agerouter.pipeline.concurrency import MAX_CONCURRENT_RECORDINGS
from agerouter.pipeline.recording import AnalyzedRecording
from agerouter.pipeline.router import Router
from agerouter.speakers.classifier import LogisticProbe
from agerouter.speakers.features import ENCODER, FeatureExtractor, Features
from agerouter.training.alignment import AlignedUtterance
from agerouter.types.age import AgeGroup
from agerouter.types.span import Samples

IMPOSTOR_COHORT_DIRECTORY = SHIPPED_BUNDLES_DIRECTORY / "strangers"
MIN_FALSE_ACCEPT_RATE = 0.03
MAX_FALSE_ACCEPT_RATE = 0.12
TARGET_FALSE_REJECT_RATE = 0.02
VERIFIER_L2_PENALTY = 1 / 0.003  # strong, so that another day or microphone is still accepted
FOLD_COUNT = 4
MAX_ENROLLMENT_CLIPS = 1500
# A group that is predicted for no more than this fraction of the clips is another speaker's.
MIN_GROUP_FRACTION = 0.2


class SpeakerVerifier(NamedTuple):
    """An impostor cohort, and the source of its features, against which speakers are enrolled.

    Attributes:
        feature_model: The model that computes the features, or None for the bundle's base model.
        layers: The first and last encoder layer of the features.
        impostor_cohort: A feature vector for each impostor.
    """

    feature_model: str | None
    layers: tuple[int, int]
    impostor_cohort: Features

    @classmethod
    def from_bundle(cls, bundle: Bundle) -> "SpeakerVerifier":
        """Load the shipped cohort for the model family of `bundle`."""
        shipped_bundle = Bundle.open(get_shipped_bundle_directory(bundle.settings.base_model))
        shipped_settings = shipped_bundle.settings
        entry = shipped_settings.classifiers[ENCODER]
        assert isinstance(entry, SvmEntry)
        assert entry.layers
        is_same_model = shipped_settings.base_fingerprint == bundle.settings.base_fingerprint
        feature_model = None if is_same_model else shipped_settings.base_model
        return cls(feature_model, entry.layers, _load_cohort(shipped_bundle.directory.name))

    def enroll_speakers(
        self,
        router: Router,
        bundle: Bundle,
        utterances: Sequence[AlignedUtterance],
        negative_utterances: Sequence[AlignedUtterance],
    ) -> VerifierEntry:
        """Fit a probe that accepts the speakers of `utterances`.

        Args:
            router: Loads the model that computes the features.
            bundle: Receives the probe's weights.
            utterances: The speech of the speakers to enroll.
            negative_utterances: The speech of other age groups in the same recordings.

        Returns:
            The verifier's entry for the adapted route.
        """
        extractor = router.models.get_encoder_extractor(self.feature_model, self.layers)
        enrolled_features = _extract_sample_features(extractor, utterances)
        negative_features = _extract_sample_features(extractor, negative_utterances)
        probe, false_accept_percentage = fit_verification_probe(
            np.array(list(enrolled_features.values())),
            [clip.speaker or clip.audio for clip in enrolled_features],
            self.impostor_cohort,
            list(negative_features.values()),
        )
        return VerifierEntry(
            weights=bundle.add_weights("voices", probe.to_bytes()),
            own_model=self.feature_model,
            layers=self.layers,
            dev={"strangers": false_accept_percentage},
            heard_as=_list_frequent_groups(utterances),
        )


def _extract_sample_features(
    extractor: FeatureExtractor, utterances: Sequence[AlignedUtterance]
) -> dict[Utterance, Features]:
    clips = sample_evenly([aligned.utterance for aligned in utterances], MAX_ENROLLMENT_CLIPS)
    return extract_clip_features(extractor, clips)


def _list_frequent_groups(utterances: Sequence[AlignedUtterance]) -> list[AgeGroup]:
    counts = Counter(aligned.predicted_group for aligned in utterances)
    min_count = MIN_GROUP_FRACTION * len(utterances)
    return sorted(group for group, count in counts.items() if group and count > min_count)


def fit_verification_probe(
    enrolled_features: Features,
    sources: Sequence[object],
    impostor_cohort: Features,
    negative_features: Sequence[Features] = (),
) -> tuple[LogisticProbe, float]:
    """Fit a logistic regression, and set its threshold by cross-validation.

    The threshold is low enough to accept a held-out source, within the limits on the false accept
    rate. Half of the impostors set it, and the other half measure that rate.

    Args:
        enrolled_features: A row for each clip of the speakers to accept.
        sources: The speaker or recording of each of those rows.
        impostor_cohort: A row for each impostor.
        negative_features: The rows of other age groups in the same recordings.

    Returns:
        The probe, and the percentage of held-out impostors that it accepts.
    """
    scaler = StandardScaler().fit(impostor_cohort)
    rows = scaler.transform(np.array([*enrolled_features, *impostor_cohort, *negative_features]))
    is_enrolled = np.arange(len(rows)) < len(enrolled_features)
    impostor_rows = slice(len(enrolled_features), len(enrolled_features) + len(impostor_cohort))
    negative_rows = slice(impostor_rows.stop, None)

    # Impostors with the same accent and microphone would make the probe too specific.
    similarities = rows[impostor_rows] @ rows[is_enrolled].mean(axis=0)
    is_training_row = np.ones(len(rows), bool)
    max_similarity = np.quantile(similarities, 1 - MAX_FALSE_ACCEPT_RATE)
    is_training_row[impostor_rows] = similarities < max_similarity

    fold_indices = np.arange(len(rows)) // 2 % FOLD_COUNT
    source_names, source_indices = np.unique(list(map(str, sources)), return_inverse=True)
    if len(source_names) > 1:
        fold_indices[is_enrolled] = source_indices % FOLD_COUNT

    def fit_regression(mask: NDArray[np.bool_]) -> LogisticRegression:
        regression = LogisticRegression(alpha=VERIFIER_L2_PENALTY, class_weight="balanced")
        return regression.fit(rows[mask], is_enrolled[mask])

    scores = np.zeros(len(rows))
    for fold_index in range(FOLD_COUNT):
        is_held_out = fold_indices == fold_index
        fold_regression = fit_regression(is_training_row & ~is_held_out)
        scores[is_held_out] = fold_regression.decision_function(rows[is_held_out])
    impostor_scores = scores[impostor_rows]
    threshold = _select_threshold(scores[is_enrolled], impostor_scores[::2], scores[negative_rows])

    regression = fit_regression(is_training_row)
    weights = regression.coef_[0] / scaler.scale_
    probe = LogisticProbe(weights, regression.intercept_ - weights @ scaler.mean_ - threshold)
    return probe, 100 * float(np.mean(impostor_scores[1::2] > threshold))


def _select_threshold(
    enrolled_scores: np.ndarray, impostor_scores: np.ndarray, negative_scores: np.ndarray
) -> np.float64:
    min_threshold = np.quantile(impostor_scores, 1 - MAX_FALSE_ACCEPT_RATE)
    max_threshold = np.quantile(impostor_scores, 1 - MIN_FALSE_ACCEPT_RATE)
    target_threshold = np.quantile(enrolled_scores, TARGET_FALSE_REJECT_RATE)
    threshold = np.clip(target_threshold, min_threshold, max_threshold)
    if len(negative_scores):
        midpoint = (np.median(enrolled_scores) + np.median(negative_scores)) / 2
        threshold = max(threshold, midpoint)
    return threshold


def extract_clip_features(
    extractor: FeatureExtractor, clips: Sequence[Utterance]
) -> dict[Utterance, Features]:
    """Return the features that routing would compute for each readable clip that has speech."""

    def extract_clip(_: Utterance, samples: Samples) -> Features | None:
        recording = AnalyzedRecording(samples, cache_features=True)
        if not recording.speech_segments:
            return None
        return recording.compute_mean_features(extractor, recording.speech_segments)

    results = map_recordings(extract_clip, clips, "voices", [], MAX_CONCURRENT_RECORDINGS // 2)
    return {clip: features for clip, features in results if features is not None}


def serialize_cohort(cohort: Features) -> bytes:
    """Quantise the rows of `cohort` to int8, and return them in the safetensors format."""
    means = cohort.mean(axis=0)
    scales = np.abs(cohort - means).max(axis=0) / 127
    quantized = np.rint((cohort - means) / scales).astype(np.int8)
    return safetensors.numpy.save({"rows": quantized, "scales": scales, "means": means})


def _load_cohort(bundle_name: str) -> Features:
    arrays = safetensors.numpy.load_file(IMPOSTOR_COHORT_DIRECTORY / f"{bundle_name}.safetensors")
    return arrays["rows"] * arrays["scales"] + arrays["means"]
