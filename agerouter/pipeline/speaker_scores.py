"""Combine the classifier's scores for one speaker across recordings or a stream's segments."""

import math
import threading
from collections.abc import Iterable, Sequence

from agerouter.speakers.classifier import CHILD_PRIOR
from agerouter.types.age import AgeGroup
from agerouter.types.decision import Probabilities, SpeakerScores

MIN_POOLED_PROBABILITY = 1e-4  # so that no single recording rules out a group
CALIBRATION_SECONDS = 4.0  # about the speech duration that the classifier is calibrated on


def normalize_probabilities[Key](weights: dict[Key, float]) -> dict[Key, float]:
    """Scale `weights` to sum to 1, unless all are 0."""
    total = sum(weights.values()) or 1
    return {key: weight / total for key, weight in weights.items()}


def sharpen_probabilities(scores: SpeakerScores) -> Probabilities:
    """Return the group probabilities, with more confidence for speech longer than a sentence.

    On dev, half the variance of a sentence's log odds is due to the speaker, and half to the
    sentence. Duration averages out only the second half, so the odds are at most squared. The
    classifier's prior against a child offsets that half too, so it fades in the same measure.
    """
    exponent = 2 / (1 + CALIBRATION_SECONDS / max(scores.speech_seconds, CALIBRATION_SECONDS))
    weights = dict(scores.probabilities)
    if AgeGroup.CHILD in weights:
        weights[AgeGroup.CHILD] /= CHILD_PRIOR ** (exponent - 1)
    return normalize_probabilities({group: weight**exponent for group, weight in weights.items()})


def pool_scores(all_scores: Iterable[SpeakerScores]) -> SpeakerScores:
    """Return the geometric mean of `all_scores`, weighted by their speech duration."""
    parts = [scores for scores in all_scores if scores.speech_seconds]
    if len(parts) < 2:
        return parts[0] if parts else SpeakerScores()
    durations = [part.speech_seconds for part in parts]
    group_means = {}
    for group in parts[0].probabilities:
        probabilities = [part.probabilities[group] for part in parts]
        group_means[group] = _compute_geometric_mean(probabilities, durations)
    verification_scores = {}
    for route_name in parts[0].verification_scores:
        probabilities = [part.verification_scores[route_name] for part in parts]
        acceptance = _compute_geometric_mean(probabilities, durations)
        rejection = _compute_geometric_mean([1 - value for value in probabilities], durations)
        verification_scores[route_name] = acceptance / (acceptance + rejection)
    total_seconds = math.fsum(durations)
    return SpeakerScores(normalize_probabilities(group_means), total_seconds, verification_scores)


def _compute_geometric_mean(probabilities: Sequence[float], weights: Sequence[float]) -> float:
    weighted_logs = (
        weight * math.log(max(probability, MIN_POOLED_PROBABILITY))
        for weight, probability in zip(weights, probabilities, strict=True)
    )
    return math.exp(math.fsum(weighted_logs) / math.fsum(weights))


class Speaker:
    """One person's recordings, all of which count towards each decision.

    Pass the same object as `speaker=` with each recording, and use it with only one router. It
    stores a few numbers for each recording, and no audio. The router keeps the decoding context of
    their latest speech while this object exists. Threads may share it.
    """

    def __init__(self) -> None:
        self._scores_by_digest: dict[str, SpeakerScores] = {}
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[str, SpeakerScores]:
        return self._scores_by_digest

    def __setstate__(self, scores_by_digest: dict[str, SpeakerScores]) -> None:
        self._scores_by_digest = scores_by_digest
        self._lock = threading.Lock()

    def add_scores(self, audio_digest: str, scores: SpeakerScores) -> SpeakerScores:
        """Store the `scores` of a recording, and return those of all recordings, pooled.

        A recording whose `audio_digest` is repeated counts once.
        """
        with self._lock:
            self._scores_by_digest[audio_digest] = scores
            return pool_scores(self._scores_by_digest.values())
