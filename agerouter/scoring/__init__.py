"""Text normalization and word error counting, for both fine-tuning and evaluation."""

from agerouter.scoring.counts import WordErrors, count_errors, count_utterance_errors
from agerouter.scoring.intervals import compute_change_interval
from agerouter.scoring.normalization import NORMALIZER_VERSION, normalize_text

__all__ = [
    "NORMALIZER_VERSION",
    "WordErrors",
    "compute_change_interval",
    "count_errors",
    "count_utterance_errors",
    "normalize_text",
]
