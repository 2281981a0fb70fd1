"""Division of an entire recording's hypothesis among the lines of its reference."""

import bisect
import functools
import itertools
from collections.abc import Sequence

import regex
from rapidfuzz.distance import Levenshtein

from agerouter.scoring.normalization import TAG_PATTERN, UNSPACED_PATTERN, normalize_text

# A boundary may move by this many tokens, which is about the length of a number in words.
SEARCH_RADIUS_TOKENS = 3
# This radius applies next to a line without a reference, whose length is unknown.
UNTRANSCRIBED_SEARCH_RADIUS_TOKENS = 30
# A token keeps its leading white space, so that joining tokens restores the text.
TOKEN_PATTERN = regex.compile(
    rf"\s*(?:{UNSPACED_PATTERN.pattern}|(?:(?!{UNSPACED_PATTERN.pattern})\S)+)"
)


def split_hypothesis(
    references: Sequence[str | None],
    hypothesis: str,
    language: str | None,
    *,
    ignore_disfluencies: bool = False,
) -> list[str]:
    """Split `hypothesis` into consecutive parts, with the fewest word errors in total.

    Args:
        references: The text of each line. None is untranscribed speech, where words cost nothing.
        hypothesis: The recognized text of all the lines.
        language: The language whose normalization applies, or None for no language's rules.
        ignore_disfluencies: Whether disfluencies are removed before errors are counted.

    Returns:
        One part of `hypothesis` for each of `references`.
    """
    normalize_words = functools.partial(
        normalize_text, language=language, ignore_disfluencies=ignore_disfluencies
    )
    untagged_hypothesis = TAG_PATTERN.sub(" ", hypothesis).rstrip()
    tokens = [match[0] for match in TOKEN_PATTERN.finditer(untagged_hypothesis)]
    reference_words = [normalize_words(reference or "") for reference in references]
    boundaries = _find_boundaries(reference_words, [normalize_words(token) for token in tokens])

    def count_line_errors(line_index: int, start: int, stop: int) -> int:
        if references[line_index] is None:
            return 0
        hypothesis_words = normalize_words("".join(tokens[start:stop]))
        return Levenshtein.distance(reference_words[line_index], hypothesis_words)

    def count_boundary_errors(line_index: int, boundary: int) -> int:
        errors_before = count_line_errors(line_index - 1, boundaries[line_index - 1], boundary)
        errors_after = count_line_errors(line_index, boundary, boundaries[line_index + 1])
        return errors_before + errors_after

    def find_best_boundary(line_index: int) -> int:
        boundary = boundaries[line_index]
        if not count_boundary_errors(line_index, boundary):
            return boundary
        is_transcribed = None not in references[line_index - 1 : line_index + 1]
        radius = SEARCH_RADIUS_TOKENS if is_transcribed else UNTRANSCRIBED_SEARCH_RADIUS_TOKENS
        min_boundary = max(boundaries[line_index - 1], boundary - radius)
        max_boundary = min(boundaries[line_index + 1], boundary + radius)

        def compute_cost(candidate: int) -> tuple[int, int]:
            return count_boundary_errors(line_index, candidate), abs(candidate - boundary)

        return min(range(min_boundary, max_boundary + 1), key=compute_cost)

    # A number normalizes differently token by token, so each boundary is refined in context.
    line_indices = range(1, len(references))
    for line_index in (*line_indices, *reversed(line_indices)):
        boundaries[line_index] = find_best_boundary(line_index)
    return ["".join(tokens[start:stop]).strip() for start, stop in itertools.pairwise(boundaries)]


def _find_boundaries(
    reference_words: Sequence[Sequence[str]], token_words: Sequence[Sequence[str]]
) -> list[int]:
    """Return the token index at which each line starts, and then the token count."""
    reference = list(itertools.chain.from_iterable(reference_words))
    hypothesis = list(itertools.chain.from_iterable(token_words))
    # Each reference word maps to the index of the hypothesis word aligned with it or following it.
    aligned_indices = [len(hypothesis)] * (len(reference) + 1)
    for block in Levenshtein.opcodes(reference, hypothesis):
        for offset, index in enumerate(range(block.src_start, block.src_end)):
            aligned_indices[index] = min(block.dest_start + offset, block.dest_end)
    token_starts = [0, *itertools.accumulate(map(len, token_words))]
    line_starts = itertools.accumulate(map(len, reference_words[:-1]))
    inner_boundaries = [
        bisect.bisect_left(token_starts, aligned_indices[line_start]) for line_start in line_starts
    ]
    return [0, *inner_boundaries, len(token_words)]
