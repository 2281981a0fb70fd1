"""Align a transcript with the decoded regions of a recording, to split it into training clips.

The transcript's words are partitioned among the regions so that they best match the regions'
hypotheses. The transcript's own times, if it has any, only decide between similar partitions.
"""

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import regex
from rapidfuzz.distance import Indel, Levenshtein

from agerouter.audio.segmentation import compute_pauses
from agerouter.corpus import Utterance
from agerouter.corpus.utterance import format_slice_suffix
from agerouter.scoring import normalize_text
from agerouter.training.reference_formatting import SENTENCE_END_PATTERN
from agerouter.types.age import AgeGroup
from agerouter.types.span import Span

TARGET_CLIP_SECONDS = 10.0  # a longer line is split again
MAX_CLIP_PAUSE_SECONDS = 3.0  # a longer pause ends a clip, even within a line
SEARCH_RADIUS_WORDS = 6  # by which a cut may differ from the initial word-level alignment
# The score of a cut, in matching letters, at the end of a line or sentence, and at a line's time.
LINE_END_BONUS = 1.5
TIMED_CUT_BONUS = 6.0
TIME_TOLERANCE_SECONDS = 0.4  # by which a line's time may miss the pause
UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}"
WORD_PATTERN = regex.compile(rf"\s*(?:[{UNSPACED_SCRIPTS}]\p{{P}}*|[^\s{UNSPACED_SCRIPTS}]+)")

type RecordingRows = Sequence[Utterance]  # the manifest rows of one file and channel, by time


class DecodedRegion(NamedTuple):
    """The speech between two pauses, with its hypothesis."""

    speech_span: Span
    padded_span: Span  # with its share of the adjacent pauses
    text: str
    predicted_group: AgeGroup | None  # the classifier's, for the region's turn


class AlignedUtterance(NamedTuple):
    """Consecutive regions of a recording, with the words of the transcript that they contain."""

    utterance: Utterance  # its text is None if the transcript has no words for it
    hypothesis_text: str
    predicted_group: AgeGroup | None
    similarity: float = 1.0  # fraction of letters that the text and the hypothesis share
    previous_end: float | None = None  # of the preceding utterance, with no other speech between

    @property
    def span(self) -> Span:
        return Span(self.utterance.start or 0.0, self.utterance.end or 0.0)


class TranscriptWord(NamedTuple):
    text: str  # with the whitespace before it, which has a newline at the start of a row
    row: Utterance


def align_transcript(
    rows: RecordingRows, regions: Sequence[DecodedRegion]
) -> list[AlignedUtterance]:
    """Split a recording and its transcript into utterances of about TARGET_CLIP_SECONDS at most.

    Args:
        rows: The transcript of the recording, with or without times.
        regions: The recording's decoded regions, in order.

    Returns:
        Utterances in order, such that each region and each word is in exactly one. The list is
        empty if there is no region or no word.
    """
    language = rows[0].language
    words: list[TranscriptWord] = []
    for row in rows:
        words += [TranscriptWord(text, row) for text in WORD_PATTERN.findall(f"\n{row.text or ''}")]
    if not regions or not words:
        return []
    reference = [extract_letters(word.text, language) for word in words]
    hypotheses = [_split_into_letter_strings(region.text, language) for region in regions]
    line_breaks = _find_line_breaks(words)
    timed_cuts = _find_timed_cuts(words, regions)

    def compute_cut_bonus(region_index: int, word_index: int) -> float:
        bonus = LINE_END_BONUS if word_index in line_breaks else 0.0
        if word_index in timed_cuts[region_index]:
            bonus += TIMED_CUT_BONUS
        return bonus

    cuts = _partition_words(reference, hypotheses, timed_cuts, compute_cut_bonus)
    pauses = [math.inf, *compute_pauses([region.speech_span for region in regions])]
    cut_confidences = {}
    for index in range(1, len(regions)):
        match_count = _count_boundary_matches(
            reference, cuts[index], hypotheses[index - 1], hypotheses[index]
        )
        cut_confidences[index] = (match_count, pauses[index])
    line_starts = [
        index
        for index in range(len(regions))
        if cuts[index] in line_breaks or pauses[index] > MAX_CLIP_PAUSE_SECONDS
    ]
    aligned_utterances = []
    for line_start, line_stop in itertools.pairwise([*line_starts, len(regions)]):
        for start, stop in _split_line(regions, line_start, line_stop, cut_confidences):
            clip_words = words[cuts[start] : cuts[stop]]
            row = _select_main_row(clip_words) if clip_words else rows[0]
            text = " ".join("".join(word.text for word in clip_words).split())
            aligned_utterances.append(merge_regions(row, regions[start:stop], text or None))
    return link_utterances(aligned_utterances)


def merge_regions(
    row: Utterance, regions: Sequence[DecodedRegion], text: str | None
) -> AlignedUtterance:
    """Return one utterance that covers consecutive `regions`, with `text` and `row`'s metadata."""
    start = round(regions[0].padded_span.start, 3)
    end = round(regions[-1].padded_span.end, 3)
    utterance_id = f"{row.audio.name}{format_slice_suffix(start, row.channel)}"
    utterance = replace(row, id=utterance_id, text=text, start=start, end=end)
    hypothesis_text = " ".join(region.text for region in regions).strip()
    longest_region = max(regions, key=lambda region: region.speech_span.duration)
    similarity = Indel.normalized_similarity(
        extract_letters(text or "", row.language), extract_letters(hypothesis_text, row.language)
    )
    return AlignedUtterance(utterance, hypothesis_text, longest_region.predicted_group, similarity)


def link_utterances(aligned_utterances: Iterable[AlignedUtterance]) -> list[AlignedUtterance]:
    """Set `previous_end` in each of the consecutive `aligned_utterances` of a recording."""
    linked_utterances = []
    previous_end = None
    for aligned in aligned_utterances:
        linked_utterances.append(aligned._replace(previous_end=previous_end))
        previous_end = aligned.span.end
    return linked_utterances


def extract_letters(text: str, language: str | None) -> str:
    """Return the normalised words of `text`, without spaces."""
    return "".join(normalize_text(text, language))


def _split_into_letter_strings(text: str, language: str | None) -> list[str]:
    return [extract_letters(word, language) for word in WORD_PATTERN.findall(text)]


def _select_main_row(words: Sequence[TranscriptWord]) -> Utterance:
    [(row, _)] = Counter(word.row for word in words).most_common(1)
    return row


def _find_line_breaks(words: Sequence[TranscriptWord]) -> set[int]:
    """Return the index of each word that starts a line or a sentence, and `len(words)`."""
    line_breaks = {0, len(words)}
    for index, (previous_word, word) in enumerate(itertools.pairwise(words), 1):
        if "\n" in word.text or SENTENCE_END_PATTERN.search(previous_word.text):
            line_breaks.add(index)
    return line_breaks


def _find_timed_cuts(
    words: Sequence[TranscriptWord], regions: Sequence[DecodedRegion]
) -> list[set[int]]:
    """Return, for each pause, the word indices at which the transcript's own times cut in it.

    Pause `n` precedes region `n`, and the last pause follows the last region.
    """
    pause_starts = [0.0, *(region.speech_span.end for region in regions)]
    pause_ends = [*(region.speech_span.start for region in regions), math.inf]
    timed_cuts: list[set[int]] = [set() for _ in pause_starts]
    word_rows = [None, *(word.row for word in words), None]
    for word_index, (previous_row, row) in enumerate(itertools.pairwise(word_rows)):
        if previous_row is row:
            continue
        previous_end = previous_row.end if previous_row else None
        start = row.start if row else None
        for time in filter(None, (previous_end, start)):
            pause_index = bisect.bisect(pause_ends, time - TIME_TOLERANCE_SECONDS)
            if time >= pause_starts[pause_index] - TIME_TOLERANCE_SECONDS:
                timed_cuts[pause_index].add(word_index)
    return timed_cuts


def _partition_words(
    reference: Sequence[str],
    hypotheses: Sequence[Sequence[str]],
    timed_cuts: Sequence[set[int]],
    compute_cut_bonus: Callable[[int, int], float],
) -> list[int]:
    """Partition the `reference` words among the regions, by dynamic programming.

    Args:
        reference: The letters of each word of the transcript.
        hypotheses: For each region, the letters of each decoded word.
        timed_cuts: For each region, word indices to try as its start, wherever they are.
        compute_cut_bonus: Scores starting a region at a word, given their indices.

    Returns:
        The index of each region's first word, followed by `len(reference)`.
    """
    initial_cuts = _estimate_cuts(reference, hypotheses)
    reference_letters = "".join(reference)
    letter_offsets = [0, *itertools.accumulate(map(len, reference))]
    best_scores = {0: 0.0}  # by the word index at which the regions so far end
    backpointers: list[dict[int, int]] = []
    for next_index, hypothesis in enumerate(hypotheses, 1):
        if next_index == len(hypotheses):
            ends = {len(reference)}
        else:
            ends = _list_candidate_cuts(
                initial_cuts[next_index], timed_cuts[next_index], min(best_scores), len(reference)
            )
        hypothesis_letters = "".join(hypothesis)
        next_scores = {}
        starts_by_end = {}
        for end in ends:
            candidates = []
            for start, score in best_scores.items():
                if start <= end:
                    letters = reference_letters[letter_offsets[start] : letter_offsets[end]]
                    candidates.append((score + _score_match(letters, hypothesis_letters), start))
            best_score, starts_by_end[end] = max(candidates)
            next_scores[end] = best_score + compute_cut_bonus(next_index, end)
        best_scores = next_scores
        backpointers.append(starts_by_end)
    cuts = [len(reference)]
    for starts_by_end in reversed(backpointers):
        cuts.append(starts_by_end[cuts[-1]])
    return cuts[::-1]


def _estimate_cuts(reference: Sequence[str], hypotheses: Sequence[Sequence[str]]) -> list[int]:
    """Return the index of each region's first word by a word-level Levenshtein alignment."""
    hypothesis_words = list(itertools.chain(*hypotheses))
    reference_indices = [len(reference)] * (len(hypothesis_words) + 1)
    for block in Levenshtein.opcodes(hypothesis_words, reference):
        for index in range(block.src_start, block.src_end):
            offset = index - block.src_start
            reference_indices[index] = min(block.dest_start + offset, block.dest_end)
    region_starts = itertools.accumulate(map(len, hypotheses), initial=0)
    return [reference_indices[start] for start in region_starts]


def _list_candidate_cuts(
    initial_cut: int, timed_cuts: set[int], min_cut: int, word_count: int
) -> set[int]:
    """Return the word indices to try as a cut. None is below `min_cut`, the earliest start."""
    first_cut = max(0, initial_cut - SEARCH_RADIUS_WORDS)
    last_cut = min(word_count, initial_cut + SEARCH_RADIUS_WORDS)
    cuts = {cut for cut in (*range(first_cut, last_cut + 1), *timed_cuts) if cut > min_cut}
    if min_cut >= first_cut:
        cuts.add(min_cut)
    return cuts


def _score_match(reference_letters: str, hypothesis_letters: str) -> float:
    """Score shared letters quadratically, so that no region gains from a few chance matches."""
    total_length = max(1, len(reference_letters) + len(hypothesis_letters))
    return Indel.similarity(reference_letters, hypothesis_letters) ** 2 / (2 * total_length)


def _count_boundary_matches(
    reference: list[str], cut: int, previous_hypothesis: list[str], next_hypothesis: list[str]
) -> int:
    """Count how many of the two `reference` words next to `cut` were decoded there."""
    match_count = 0
    if reference[cut - 1 : cut] == previous_hypothesis[-1:]:
        match_count += 1
    if reference[cut : cut + 1] == next_hypothesis[:1]:
        match_count += 1
    return match_count


def _split_line(
    regions: Sequence[DecodedRegion],
    line_start: int,
    line_stop: int,
    cut_confidences: dict[int, tuple[int, float]],
) -> Iterator[tuple[int, int]]:
    """Yield, in order, the index ranges of `regions` that each form a clip.

    A long range is split at its most confident cut, or on a tie at the most central one.
    `cut_confidences` has the boundary match count and the pause before each region.
    """
    pending_ranges = [(line_start, line_stop)]
    while pending_ranges:
        start, stop = pending_ranges.pop()
        duration = regions[stop - 1].padded_span.end - regions[start].padded_span.start
        if stop - start > 1 and duration > TARGET_CLIP_SECONDS:
            (match_count, _), _, middle = max(
                (cut_confidences[index], -abs(2 * index - start - stop), index)
                for index in range(start + 1, stop)
            )
            if match_count or duration > 2 * TARGET_CLIP_SECONDS:
                pending_ranges += [(middle, stop), (start, middle)]
                continue
        yield start, stop
