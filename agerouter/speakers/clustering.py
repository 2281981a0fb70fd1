"""Divide embedded speech between speakers, in time and memory that are linear in its duration.

Short windows are merged while their voices are too alike to be two people's. A Viterbi search then
gives each frame to one of the resulting voices, so that a speaker may change within a segment.
The constants were chosen on dev: on calls, interviews, simulated rooms and single speakers.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from agerouter.speakers.frames import EmbeddedSegment, average_frames
from agerouter.speakers.similarity import (
    compute_directions,
    compute_similarities,
    compute_thresholds,
)
from agerouter.speakers.viterbi import decode_viterbi
from agerouter.types.span import Span
from agerouter.types.speakers import MAX_SPEAKER_COUNT, SpeakerCount, SpeakerEmbedding

MAX_WINDOW_FRAMES = 18
WINDOWS_PER_BLOCK = 150  # merging costs the cube of their number
REFINEMENT_COUNT = 2  # rounds of merging and of reassigning the frames
# Of a pair's threshold, in the order of merging, so that short windows join a speaker early.
THRESHOLD_ORDER_WEIGHT = 0.3
# Only the same words said alike exceed this. Their content does not average out of a mean.
MIN_REPEAT_SIMILARITY = 0.9
EXPECTED_SPEAKER_BONUS = 0.1  # added to the threshold for a speaker whom the user expects
# Attention mixes the frames of one segment, so their deviations from its mean are amplified.
CONTRAST_GAIN = 3.0
# The costs of a change of speaker, in seconds times similarity. Within a segment it is interpolated
# by the relative level, so that it falls between words, and between segments by the pause.
CHANGE_LEVELS = (0.0, 1.0)
CHANGE_COSTS_BY_LEVEL = (0.11, 0.35)
CHANGE_PAUSE_SECONDS = (0.0, 0.3)
CHANGE_COSTS_BY_PAUSE = (0.08, 0.03)
CHANGE_COST_SCALES = (1.0, 0.1, 0.001)
MIN_RUN_FRAMES = 6  # at either end of a segment, of which the margin takes one


class SpeakerCluster(NamedTuple):
    """One speaker's speech.

    Attributes:
        spans: Their speech segments, or parts of them, in order.
        embedding: The voice in `spans`.
        previous_indices: The indices of the earlier voices that are also theirs.
    """

    spans: list[Span]
    embedding: SpeakerEmbedding
    previous_indices: frozenset[int]


class _Voice(NamedTuple):
    embedding: SpeakerEmbedding
    previous_indices: frozenset[int] = frozenset()
    repeated_seconds: float = 0.0  # of the embedding's, which add no evidence

    def merge_with(self, other: "_Voice", similarity: float) -> "_Voice":
        """Return both as one voice. The more alike they are, the less the shorter one adds."""
        repeated_fraction = np.interp(similarity, (MIN_REPEAT_SIMILARITY, 1), (0, 1))
        shorter_seconds = min(self.evidence_seconds, other.evidence_seconds)
        return _Voice(
            self.embedding.merge_with(other.embedding),
            self.previous_indices | other.previous_indices,
            self.repeated_seconds + other.repeated_seconds + repeated_fraction * shorter_seconds,
        )

    @property
    def evidence_seconds(self) -> float:
        return self.embedding.seconds - self.repeated_seconds


def cluster_speakers(
    segments: Sequence[EmbeddedSegment],
    count: SpeakerCount,
    previous_voices: Sequence[SpeakerEmbedding] = (),
) -> list[SpeakerCluster]:
    """Return the speakers of `segments`, in order of appearance.

    Args:
        segments: All the speech of a recording, or of a stream's latest utterance, in order.
        count: The limits on the number of speakers.
        previous_voices: A stream's earlier speech, which is clustered too.
    """
    if not segments:
        return []
    previous = [_Voice(voice, frozenset([index])) for index, voice in enumerate(previous_voices)]
    voices = previous
    block_count = count._replace(maximum=MAX_SPEAKER_COUNT)
    for windows in itertools.batched(_split_windows(segments), WINDOWS_PER_BLOCK):
        new_voices = [_Voice(average_frames([window])) for window in windows]
        voices = _merge_voices([*voices, *new_voices], block_count)
    clusters: list[SpeakerCluster] = []
    for _ in range(REFINEMENT_COUNT):
        voices = _merge_voices(voices, count)
        parts_by_label = _assign_frames(
            segments, [voice.embedding for voice in voices], count.minimum
        )
        if len(parts_by_label) < min(count.minimum, len(clusters)):
            break
        clusters = [
            SpeakerCluster(
                [part.span for part in parts], average_frames(parts), voices[label].previous_indices
            )
            for label, parts in parts_by_label.items()
        ]
        if previous or len(clusters) == 1:  # one utterance would hardly move a stream's voices
            break
        voices = [_Voice(cluster.embedding) for cluster in clusters]
    return clusters


def _split_windows(segments: Sequence[EmbeddedSegment]) -> Iterator[EmbeddedSegment]:
    for segment in segments:
        frame_count = len(segment.seconds)
        window_count = math.ceil(frame_count / MAX_WINDOW_FRAMES)
        boundaries = [index * frame_count // window_count for index in range(window_count + 1)]
        yield from itertools.starmap(segment.slice_frames, itertools.pairwise(boundaries))


def _merge_voices(voices: Sequence[_Voice], count: SpeakerCount) -> list[_Voice]:
    """Merge pairs of `voices` until the rest are distinct, within the limits of `count`."""
    voices = list(voices)
    while len(voices) > count.minimum:
        embeddings = [voice.embedding for voice in voices]
        similarities = compute_similarities(embeddings, embeddings)
        np.fill_diagonal(similarities, -np.inf)
        thresholds = compute_thresholds(np.array([voice.evidence_seconds for voice in voices]))
        if len(voices) <= count.expected:
            thresholds += EXPECTED_SPEAKER_BONUS
        is_same = similarities > thresholds
        if is_same.any():
            ranks = np.where(is_same, similarities - THRESHOLD_ORDER_WEIGHT * thresholds, -np.inf)
        elif len(voices) > count.maximum:
            ranks = similarities - thresholds
        else:
            break
        first_index, second_index = sorted(divmod(int(ranks.argmax()), len(voices)))
        second = voices.pop(second_index)
        similarity = similarities[first_index, second_index]
        voices[first_index] = voices[first_index].merge_with(second, similarity)
    return voices


def _assign_frames(
    segments: Sequence[EmbeddedSegment], voices: Sequence[SpeakerEmbedding], min_count: int
) -> dict[int, list[EmbeddedSegment]]:
    """Return the parts of `segments` by the index of their voice, in order of appearance.

    Changes of speaker become cheaper until `min_count` voices have a part.
    """
    if len(voices) == 1:
        return {0: list(segments)}
    directions = compute_directions(voices)
    costs = np.concatenate([_compute_frame_costs(segment, directions) for segment in segments])
    change_costs = _compute_change_costs(segments)
    for scale in CHANGE_COST_SCALES:
        path = decode_viterbi(costs, [scale * cost for cost in change_costs])
        if len(set(path)) >= min_count:
            break
    labels = iter(path)
    parts_by_label: dict[int, list[EmbeddedSegment]] = {}
    for segment in segments:
        start_index = 0
        for label, run in itertools.groupby(list(itertools.islice(labels, len(segment.seconds)))):
            end_index = start_index + len(list(run))
            parts_by_label.setdefault(label, []).append(
                segment.slice_frames(start_index, end_index)
            )
            start_index = end_index
    return parts_by_label


def _compute_frame_costs(segment: EmbeddedSegment, directions: np.ndarray) -> NDArray[np.float64]:
    mean = average_frames([segment]).vector[:-1]
    frames = mean + CONTRAST_GAIN * (segment.embeddings[:, :-1] - mean)
    similarities = frames @ directions.T / max(float(np.linalg.norm(mean)), 1e-9)
    return -segment.seconds[:, None] * similarities


def _compute_change_costs(segments: Sequence[EmbeddedSegment]) -> list[float]:
    """Return the cost of a change of speaker before each frame but the first."""
    change_costs: list[float] = []
    previous_end = 0.0
    for segment in segments:
        costs = np.interp(segment.levels, CHANGE_LEVELS, CHANGE_COSTS_BY_LEVEL)
        costs[:MIN_RUN_FRAMES] = costs[-MIN_RUN_FRAMES:] = np.inf
        pause_seconds = segment.span.start - previous_end
        costs[0] = np.interp(pause_seconds, CHANGE_PAUSE_SECONDS, CHANGE_COSTS_BY_PAUSE)
        change_costs += costs.tolist()
        previous_end = segment.span.end
    return change_costs[1:]
