"""Word errors as additive counts. A rate is computed only from a total."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from agerouter.corpus import Utterance
from agerouter.corpus.columns import normalize_heading
from agerouter.corpus.rows import MISSING_VALUES
from agerouter.errors import ManifestError
from agerouter.scoring.normalization import normalize_text

DISFLUENCY_COLUMN = "ignore_disfluencies"
TRUE_VALUES = ("true", "yes", "y", "1", "1.0")
FALSE_VALUES = ("false", "no", "n", "0", "0.0", *MISSING_VALUES)


@dataclass(frozen=True, slots=True)
class WordErrors:
    """The error counts of one or more hypotheses. `words` is the number of reference words."""

    words: int = 0
    substitutions: int = 0
    deletions: int = 0
    insertions: int = 0

    def __add__(self, other: "WordErrors") -> "WordErrors":
        return WordErrors(
            self.words + other.words,
            self.substitutions + other.substitutions,
            self.deletions + other.deletions,
            self.insertions + other.insertions,
        )

    @property
    def errors(self) -> int:
        """The total number of errors."""
        return self.substitutions + self.deletions + self.insertions

    @property
    def wer(self) -> float | None:
        """The word error rate in percent, or None (not 0) if there are no reference words."""
        return 100 * self.errors / self.words if self.words else None


def count_errors(
    reference: str,
    hypothesis: str,
    language: str | None = "en",
    *,
    ignore_disfluencies: bool = False,
) -> WordErrors:
    """Normalize two texts, and count the word errors of their minimum-edit alignment.

    Args:
        reference: The correct text.
        hypothesis: The recognized text.
        language: The language whose normalization applies, or None for no language's rules.
        ignore_disfluencies: Whether to remove fillers, word fragments and immediate repetitions
            from both texts.

    Returns:
        The counts.
    """
    reference_words = normalize_text(reference, language, ignore_disfluencies=ignore_disfluencies)
    hypothesis_words = normalize_text(hypothesis, language, ignore_disfluencies=ignore_disfluencies)
    if reference_words == hypothesis_words:
        return WordErrors(len(reference_words))
    result = _run_jiwer(reference_words, hypothesis_words)
    return WordErrors(
        len(reference_words), result.substitutions, result.deletions, result.insertions
    )


def count_utterance_errors(
    utterance: Utterance,
    hypothesis: str,
    language: str | None = "en",
    *,
    ignore_disfluencies: bool = False,
) -> WordErrors:
    """Call `count_errors` with the text of `utterance`, whose row can also ignore disfluencies.

    Raises:
        ManifestError: The row's `ignore_disfluencies` cell is not a boolean.
    """
    return count_errors(
        utterance.text or "",
        hypothesis,
        language,
        ignore_disfluencies=should_ignore_disfluencies(utterance) or ignore_disfluencies,
    )


def should_ignore_disfluencies(utterance: Utterance) -> bool:
    """Return the value of the `ignore_disfluencies` column for `utterance`, by default False.

    Raises:
        ManifestError: The cell is not a boolean.
    """
    for heading, cell in utterance.extra.items():
        if normalize_heading(heading) != DISFLUENCY_COLUMN:
            continue
        value = cell.strip().lower()
        if value not in (*TRUE_VALUES, *FALSE_VALUES):
            raise ManifestError(
                f"the row {utterance.id!r} has {DISFLUENCY_COLUMN} = {cell!r}; write true or false"
            )
        return value in TRUE_VALUES
    return False


def align_words(
    reference_words: Sequence[str], hypothesis_words: Sequence[str]
) -> list[tuple[str, str]]:
    """Return aligned (reference, hypothesis) words, with "" opposite a deletion or insertion."""
    word_pairs: list[tuple[str, str]] = []
    for block in _run_jiwer(reference_words, hypothesis_words).alignments[0]:
        reference_part = reference_words[block.ref_start_idx : block.ref_end_idx]
        hypothesis_part = hypothesis_words[block.hyp_start_idx : block.hyp_end_idx]
        word_pairs.extend(zip_longest(reference_part, hypothesis_part, fillvalue=""))
    return word_pairs


def _run_jiwer(reference_words: Sequence[str], hypothesis_words: Sequence[str]) -> Any:
    import jiwer

    split_words = jiwer.ReduceToListOfListOfWords()
    return jiwer.process_words(
        [" ".join(reference_words)], [" ".join(hypothesis_words)], split_words, split_words
    )
