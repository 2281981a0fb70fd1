"""Bootstrap confidence intervals for a WER, and for the difference between two.

One speaker's utterances are correlated, so the unit of resampling is the speaker.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import ndtr, ndtri, stdtr, stdtrit

from agerouter.scoring.counts import WordErrors

RESAMPLE_COUNT = 2000
RESAMPLE_BATCH_SIZE = 100
BOOTSTRAP_SEED = 0
MIN_SPEAKER_COUNT = 5  # Resampling fewer speakers gives intervals that are far too narrow.
TAIL_PROBABILITY = 0.025  # A 95% interval excludes this much on each side.

type Interval = tuple[float, float]


class SpeakerBootstrap:
    """The WERs of several systems on the same bootstrap resamples of speakers.

    Percentile intervals are too narrow with few speakers, so they are widened as Student's t widens
    the normal interval (Hesterberg's expanded percentiles, arXiv 1411.5279).

    Args:
        speakers: The speaker of each utterance.
        word_counts: The number of reference words in each utterance.
        error_counts: The errors, shaped (utterances, systems). A system is a column index.
    """

    def __init__(
        self, speakers: Sequence[str], word_counts: ArrayLike, error_counts: ArrayLike
    ) -> None:
        speaker_totals = _sum_by_speaker(speakers, np.column_stack([word_counts, error_counts]))
        # A speaker without reference words can still have insertions.
        speaker_totals = speaker_totals[speaker_totals.any(axis=1)]
        speaker_word_counts = speaker_totals[:, 0]
        self._has_enough_speakers = np.count_nonzero(speaker_word_counts) >= MIN_SPEAKER_COUNT
        if not self._has_enough_speakers:
            return
        # Speakers with unequal word counts are worth fewer equal ones (Kish's effective size).
        effective_size = speaker_word_counts.sum() ** 2 / np.square(speaker_word_counts).sum()
        self._degrees_of_freedom = max(1.0, effective_size - 1)
        self._expansion_factor = math.sqrt(1 + 1 / self._degrees_of_freedom)
        resampled_totals = _resample_totals(speaker_totals)
        self._wers = 100 * resampled_totals[:, 1:] / np.maximum(1, resampled_totals[:, :1])

    def compute_interval(self, system: int, reference_system: int | None = None) -> Interval | None:
        """Return a 95% confidence interval in percentage points.

        Args:
            system: The system whose WER is estimated.
            reference_system: A system whose WER is subtracted, to estimate a paired difference.

        Returns:
            The lower and upper bound, or None with fewer than MIN_SPEAKER_COUNT speakers.
        """
        if not self._has_enough_speakers:
            return None
        t_quantile = stdtrit(self._degrees_of_freedom, TAIL_PROBABILITY)
        expanded_tail = ndtr(t_quantile * self._expansion_factor)
        estimates = self._compute_estimates(system, reference_system)
        lower_bound, upper_bound = np.quantile(estimates, [expanded_tail, 1 - expanded_tail])
        return float(lower_bound), float(upper_bound)

    def compute_p_value(self, system: int, reference_system: int) -> float | None:
        """Return the p-value of the paired, two-sided test that matches `compute_interval`.

        The result is None with fewer than MIN_SPEAKER_COUNT speakers.
        """
        if not self._has_enough_speakers:
            return None
        differences = self._compute_estimates(system, reference_system)
        tail_count = min(np.sum(differences >= 0), np.sum(differences <= 0))
        tail_probability = (tail_count + 0.5) / (RESAMPLE_COUNT + 1)
        t_statistic = ndtri(tail_probability) / self._expansion_factor
        return min(1.0, 2 * float(stdtr(self._degrees_of_freedom, t_statistic)))

    def _compute_estimates(self, system: int, reference_system: int | None) -> NDArray[np.float64]:
        if reference_system is None:
            return self._wers[:, system]
        return self._wers[:, system] - self._wers[:, reference_system]


def _sum_by_speaker(speakers: Sequence[str], counts: NDArray[np.number]) -> NDArray[np.float64]:
    """Sum the rows of `counts` that have the same speaker."""
    unique_speakers, speaker_indices = np.unique(speakers, return_inverse=True)
    column_totals = [
        np.bincount(speaker_indices, column, len(unique_speakers))
        for column in counts.astype(float).T
    ]
    return np.column_stack(column_totals)


def _resample_totals(speaker_totals: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the column sums of each resample of the rows of `speaker_totals`."""
    speaker_count = len(speaker_totals)
    # Speakers with equal totals form one multinomial category, which is fast for any number.
    unique_totals, multiplicities = np.unique(speaker_totals, axis=0, return_counts=True)
    probabilities = multiplicities / speaker_count
    rng = np.random.default_rng(BOOTSTRAP_SEED)
    batches = []
    for _ in range(RESAMPLE_COUNT // RESAMPLE_BATCH_SIZE):
        category_counts = rng.multinomial(speaker_count, probabilities, RESAMPLE_BATCH_SIZE)
        batches.append(category_counts @ unique_totals)
    return np.concatenate(batches)


def compute_change_interval(
    speakers: Sequence[str], errors_before: Sequence[WordErrors], errors_after: Sequence[WordErrors]
) -> Interval | None:
    """Return the 95% confidence interval of the WER after a change minus the WER before it.

    Args:
        speakers: The speaker of each utterance.
        errors_before: Each utterance's errors before the change.
        errors_after: Each utterance's errors after the change.

    Returns:
        The bounds in percentage points, or None with fewer than MIN_SPEAKER_COUNT speakers.
    """
    word_counts = [counts.words for counts in errors_before]
    error_counts = [
        (before.errors, after.errors)
        for before, after in zip(errors_before, errors_after, strict=True)
    ]
    bootstrap = SpeakerBootstrap(speakers, word_counts, error_counts)
    return bootstrap.compute_interval(1, reference_system=0)
