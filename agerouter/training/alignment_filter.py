"""Reject aligned utterances whose transcript does not match their audio."""

import statistics
from collections.abc import Iterable, Sequence

from agerouter.corpus import InputError
from agerouter.training.alignment import AlignedUtterance, RecordingRows, extract_letters
from agerouter.training.examples import MAX_CLIP_SECONDS

# The fraction of letters that a text and its hypothesis must share. Unrelated sentences share about
# 0.35. For a poorly recognised voice, the threshold falls to a margin below the median.
DEFAULT_SIMILARITY_THRESHOLD = 0.55
MIN_SIMILARITY_THRESHOLD = 0.4
SIMILARITY_MARGIN = 0.2
MIN_UTTERANCES_FOR_MEDIAN = 5  # with fewer, a recording uses the median of all recordings
# A text and its hypothesis may differ in length by this many letters, plus this fraction.
LENGTH_TOLERANCE_LETTERS = 8
LENGTH_TOLERANCE_FRACTION = 0.3
MAX_QUOTED_CHARACTERS = 80


def select_matching_utterances(
    alignments: Sequence[tuple[RecordingRows, Sequence[AlignedUtterance]]],
    excluded: list[InputError],
) -> list[AlignedUtterance]:
    """Return the utterances whose text matches their hypothesis.

    Args:
        alignments: Each recording's rows, with the result of `align_transcript` for them.
        excluded: Receives an error for each rejected utterance that has a text, or one for a whole
            recording if no more than half of its text matches.

    Returns:
        The matching utterances of all recordings, in order.
    """
    all_utterances = [aligned for _, utterances in alignments for aligned in utterances]
    overall_median = _compute_median_similarity(all_utterances)
    selected = []
    for rows, aligned_utterances in alignments:
        audio = rows[0].audio
        threshold = _compute_threshold(aligned_utterances, overall_median)
        transcribed = [aligned for aligned in aligned_utterances if aligned.utterance.text]
        matching = [aligned for aligned in transcribed if _is_match(aligned, threshold)]
        if 2 * _count_characters(matching) <= _count_characters(transcribed):  # matches by chance
            cause = "no speech was found"
            if aligned_utterances:
                cause = "its transcript does not match the audio"
            message = f"{audio}: {cause}; check that the transcript belongs to this recording"
            excluded.append(InputError(str(audio), message))
            continue
        selected += matching
        for aligned in transcribed:
            if aligned not in matching:
                excluded.append(InputError(str(audio), f"{audio}, {_describe_mismatch(aligned)}"))
    return selected


def _compute_median_similarity(aligned_utterances: Iterable[AlignedUtterance]) -> float:
    similarities = [aligned.similarity for aligned in aligned_utterances if aligned.utterance.text]
    return statistics.median(similarities or [1.0])


def _compute_threshold(
    aligned_utterances: Sequence[AlignedUtterance], overall_median: float
) -> float:
    median = overall_median
    if len(aligned_utterances) >= MIN_UTTERANCES_FOR_MEDIAN:
        median = min(overall_median, _compute_median_similarity(aligned_utterances))
    threshold = min(DEFAULT_SIMILARITY_THRESHOLD, median - SIMILARITY_MARGIN)
    return max(MIN_SIMILARITY_THRESHOLD, threshold)


def _is_match(aligned: AlignedUtterance, threshold: float) -> bool:
    if aligned.similarity < threshold or aligned.span.duration > MAX_CLIP_SECONDS:
        return False
    # A similar text may still lack a sentence, or have one that was not spoken.
    language = aligned.utterance.language
    reference_length = len(extract_letters(aligned.utterance.text or "", language))
    hypothesis_length = len(extract_letters(aligned.hypothesis_text, language))
    max_length = max(reference_length, hypothesis_length)
    tolerance = LENGTH_TOLERANCE_LETTERS + LENGTH_TOLERANCE_FRACTION * max_length
    return abs(reference_length - hypothesis_length) <= tolerance


def _count_characters(aligned_utterances: Sequence[AlignedUtterance]) -> int:
    return sum(len(aligned.utterance.text or "") for aligned in aligned_utterances)


def _describe_mismatch(aligned: AlignedUtterance) -> str:
    time_range = " to ".join(f"{time // 60:.0f}:{time % 60:04.1f}" for time in aligned.span)
    reference = str(aligned.utterance.text)[:MAX_QUOTED_CHARACTERS]
    hypothesis = aligned.hypothesis_text[:MAX_QUOTED_CHARACTERS]
    return f"{time_range}: the text {reference!r} does not match the hypothesis {hypothesis!r}"
