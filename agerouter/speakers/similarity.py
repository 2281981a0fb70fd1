"""How similar two voices are, and how similar they must be to count as one speaker's.

An embedding's last value is the log odds of a child, and the rest is the voice. The constants were
chosen on dev.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from agerouter.types.speakers import SpeakerEmbedding

# A reply of a word or two is too short for its voice to stand out, but its age may be clear. Two
# voices lose this much similarity for each nat by which their log odds differ beyond the limit.
AGE_PENALTY = 0.15
MAX_LOG_ODDS_DIFFERENCE = 5.0
# The threshold falls with the standard error of the two means, which their durations determine.
BASE_THRESHOLD = 0.84
STANDARD_ERROR_WEIGHT = 0.48
MAX_THRESHOLD = 0.7
# A voice with a small share of the speech is more often a laugh or a mumble than a further person.
RARE_VOICE_WEIGHT = 0.25
TYPICAL_SPEAKER_SECONDS = 10.0
MIN_ENROLLMENT_SIMILARITY = 0.45  # the sample may be from another microphone


def compute_directions(voices: Sequence[SpeakerEmbedding]) -> NDArray[np.float64]:
    """Return the voice of each of `voices` with a norm of 1, so that products are cosines."""
    vectors = np.array([voice.vector[:-1] for voice in voices], np.float64)
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-9)


def compute_similarities(
    rows: Sequence[SpeakerEmbedding], columns: Sequence[SpeakerEmbedding]
) -> NDArray[np.float64]:
    """Return the cosine of each of `rows` and each of `columns`, less any penalty for age."""
    cosines = compute_directions(rows) @ compute_directions(columns).T
    row_log_odds = [voice.vector[-1] for voice in rows]
    column_log_odds = [voice.vector[-1] for voice in columns]
    differences = np.abs(np.subtract.outer(row_log_odds, column_log_odds))
    return cosines - AGE_PENALTY * np.maximum(0, differences - MAX_LOG_ODDS_DIFFERENCE)


def compute_thresholds(seconds: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return, for each two of a recording's voices, the similarity above which they are one.

    Args:
        seconds: The duration of each voice.
    """
    standard_errors = np.sqrt(np.add.outer(1 / seconds, 1 / seconds))
    typical_seconds = min(TYPICAL_SPEAKER_SECONDS, seconds.sum() / 2)
    rarities = np.log(np.maximum(1, typical_seconds / seconds)) / seconds
    thresholds = BASE_THRESHOLD - STANDARD_ERROR_WEIGHT * standard_errors
    thresholds -= RARE_VOICE_WEIGHT * np.maximum.outer(rarities, rarities)
    return np.minimum(thresholds, MAX_THRESHOLD)


def match_enrollments(
    voices: Sequence[SpeakerEmbedding], enrollments: Sequence[SpeakerEmbedding], is_closed_set: bool
) -> dict[int, int]:
    """Pair `voices` with `enrollments`, and return the index of the latter by that of the former.

    Unless every speaker is enrolled (`is_closed_set`), a pair must be similar enough.
    """
    if not voices or not enrollments:
        return {}
    similarities = compute_similarities(voices, enrollments)
    if not is_closed_set:
        similarities[similarities < MIN_ENROLLMENT_SIMILARITY] = 0
    pairs = zip(*linear_sum_assignment(similarities, maximize=True), strict=True)
    return {
        int(row): int(column) for row, column in pairs if is_closed_set or similarities[row, column]
    }
