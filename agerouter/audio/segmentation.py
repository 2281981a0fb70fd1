"""Division of a recording at pauses, into speech segments to classify and chunks to decode."""

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from agerouter.audio.samples import compute_rms, get_duration, limit_peak
from agerouter.audio.vad import MARGIN_FRAMES, VAD_FRAME_SAMPLES, SpeechMask, split_into_frames
from agerouter.types.span import SAMPLE_RATE, Samples, Span

MIN_PAUSE_SECONDS = 0.12  # A shorter gap is part of a word.
MIN_TURN_PAUSE_SECONDS = 0.24  # After this pause, even a single word may be another speaker's.
MIN_SEGMENT_SECONDS = 1.0
MAX_SEGMENT_SECONDS = 4.0
# A speech segment includes this margin on each side, for weak consonants.
SEGMENT_MARGIN_SECONDS = MARGIN_FRAMES * VAD_FRAME_SAMPLES / SAMPLE_RATE
CHUNK_MARGIN_SECONDS = 0.4  # A chunk has this further margin, in case the VAD was late.
MIN_CHUNK_FILL_FRACTION = 0.6  # A chunk that must be cut is cut after this part of its maximum.
QUIET_LEVEL_RATIO = 0.25  # Whisper may skip a segment more than 12 dB below the loudest one.
# A recognizer's timestamps may extend this far into the previous or next speech segment.
TIMESTAMP_TOLERANCE_SECONDS = 0.6
# This tolerance applies without word timestamps, when Whisper often rounds to seconds.
COARSE_TIMESTAMP_TOLERANCE_SECONDS = 1.0
MIN_WORD_SECONDS = 0.02


def find_speech_segments(samples: Samples, speech: SpeechMask) -> list[Span]:
    """Divide speech into segments that have one speaker and, if possible, suffice to classify.

    Args:
        samples: The recording.
        speech: Its voice activity.

    Returns:
        Sorted, disjoint spans of at most MAX_SEGMENT_SECONDS that cover all the speech.
    """
    merged_regions: list[Span] = []
    for region in speech.regions:
        if merged_regions and _should_merge_regions(merged_regions[-1], region):
            merged_regions[-1] = Span(merged_regions[-1].start, region.end)
        else:
            merged_regions.append(region)
    recording_span = Span(0.0, get_duration(samples))
    segments: list[Span] = []
    for region in pad_spans(merged_regions, SEGMENT_MARGIN_SECONDS, recording_span):
        segments.extend(_split_long_span(samples, region))
    return segments


def _should_merge_regions(previous_region: Span, next_region: Span) -> bool:
    pause_seconds = next_region.start - previous_region.end
    if min(next_region.duration, previous_region.duration) < MIN_SEGMENT_SECONDS:
        return pause_seconds < MIN_TURN_PAUSE_SECONDS
    return pause_seconds < MIN_PAUSE_SECONDS


def add_sounds(
    samples: Samples, speech_segments: Sequence[Span], sounds: Sequence[Span]
) -> list[Span]:
    """Combine speech segments with the sounds that the VAD did not detect.

    Args:
        samples: The recording.
        speech_segments: Its sorted speech segments.
        sounds: Its sorted sounds, from `find_sounds`.

    Returns:
        `speech_segments` and the parts of `sounds` between them, sorted. Each part lasts at most
        MAX_SEGMENT_SECONDS.
    """
    spans = list(speech_segments)
    for gap in find_gaps(speech_segments, Span(0.0, get_duration(samples))):
        for sound in clip_spans(sounds, gap):
            spans.extend(_split_long_span(samples, sound))
    return sorted(spans)


def _split_long_span(samples: Samples, span: Span) -> Iterator[Span]:
    """Split `span` recursively at quiet frames, until no part exceeds MAX_SEGMENT_SECONDS."""
    if span.duration <= MAX_SEGMENT_SECONDS:
        yield span
        return
    # Only a bounded range at the midpoint is searched, so that the total cost is linear.
    search_radius = min(span.duration / 4, MAX_SEGMENT_SECONDS / 2)
    midpoint = (span.start + span.end) / 2
    search_span = Span(midpoint - search_radius, midpoint + search_radius)
    frame_levels = split_into_frames(search_span.slice_samples(samples)).std(axis=1)
    quietest_index = int(np.argmin(frame_levels))
    split_time = search_span.start + (quietest_index + 0.5) * VAD_FRAME_SAMPLES / SAMPLE_RATE
    yield from _split_long_span(samples, Span(span.start, split_time))
    yield from _split_long_span(samples, Span(split_time, span.end))


def find_gaps(spans: Sequence[Span], bounds: Span) -> list[Span]:
    """Return the gap before each of the sorted `spans`, and the last gap, within `bounds`."""
    starts = [bounds.start, *(span.end for span in spans)]
    ends = [*(span.start for span in spans), bounds.end]
    return [Span(start, end) for start, end in zip(starts, ends, strict=True)]


def compute_pauses(spans: Sequence[Span]) -> list[float]:
    """Return the time in seconds between each two consecutive `spans`."""
    return [following.start - previous.end for previous, following in itertools.pairwise(spans)]


def pad_spans(spans: Sequence[Span], margin_seconds: float, bounds: Span) -> list[Span]:
    """Extend each span on both sides, but at most to the midpoint of an adjacent pause.

    Args:
        spans: Sorted, disjoint spans.
        margin_seconds: The maximum extension on each side.
        bounds: The span beyond which no result extends.

    Returns:
        One span for each of `spans`.
    """
    boundaries = [bounds.start]
    for previous, following in itertools.pairwise(spans):
        boundaries.append((previous.end + following.start) / 2)
    boundaries.append(bounds.end)
    padded_spans = []
    for index, span in enumerate(spans):
        start = max(boundaries[index], span.start - margin_seconds)
        end = min(boundaries[index + 1], span.end + margin_seconds)
        padded_spans.append(Span(start, end))
    return padded_spans


def clip_spans(spans: Sequence[Span], bounds: Span) -> list[Span]:
    """Return the parts of the sorted `spans` within `bounds` that exceed SEGMENT_MARGIN_SECONDS."""
    start_index = bisect.bisect(spans, bounds.start, key=lambda span: span.end)
    end_index = bisect.bisect(spans, bounds.end, key=lambda span: span.start)
    clipped_spans = (_intersect_spans(span, bounds) for span in spans[start_index:end_index])
    return [span for span in clipped_spans if span.duration > SEGMENT_MARGIN_SECONDS]


def _intersect_spans(span: Span, bounds: Span) -> Span:
    """Return the intersection, whose duration is negative if the two spans are disjoint."""
    return Span(max(span.start, bounds.start), min(span.end, bounds.end))


def merge_spans(spans: Iterable[Span]) -> list[Span]:
    """Return the union of `spans`, sorted."""
    merged_spans: list[Span] = []
    for span in sorted(spans):
        if merged_spans and span.start <= merged_spans[-1].end:
            previous_span = merged_spans[-1]
            merged_spans[-1] = Span(previous_span.start, max(previous_span.end, span.end))
        else:
            merged_spans.append(span)
    return merged_spans


def measure_overlap(spans: Iterable[Span], bounds: Span) -> float:
    """Return the total duration in seconds of the parts of `spans` within `bounds`."""
    overlaps = (min(end, bounds.end) - max(start, bounds.start) for start, end in spans)
    return math.fsum(overlap for overlap in overlaps if overlap > 0)


def group_into_chunks(
    spans: Sequence[Span],
    bounds: Span,
    max_seconds: float,
    max_pause_seconds: float,
    margin_seconds: float = CHUNK_MARGIN_SECONDS,
) -> Iterator[tuple[Span, Sequence[Span]]]:
    """Group consecutive speech segments into chunks for a recognizer.

    A chunk that would exceed `max_seconds` ends at the longest pause near its end.

    Args:
        spans: The sorted speech segments.
        bounds: The span beyond which no chunk's margin extends.
        max_seconds: The maximum duration of a chunk with several segments, including its margins.
        max_pause_seconds: A longer pause always ends a chunk.
        margin_seconds: The maximum margin on each side of a chunk.

    Yields:
        Each chunk's span, and the segments in it.
    """
    padded_spans = pad_spans(spans, margin_seconds, bounds)
    following_pauses = [*compute_pauses(spans), math.inf]
    first_index = 0
    while first_index < len(spans):
        chunk_start = padded_spans[first_index].start
        last_index = first_index
        while (
            following_pauses[last_index] <= max_pause_seconds
            and padded_spans[last_index + 1].end - chunk_start <= max_seconds
        ):
            last_index += 1
        if following_pauses[last_index] <= max_pause_seconds:
            earliest_end = chunk_start + MIN_CHUNK_FILL_FRACTION * max_seconds
            # The candidates are in descending order, so that the latest of equal pauses wins.
            candidate_indices = [last_index]
            for index in reversed(range(first_index, last_index)):
                if padded_spans[index].end >= earliest_end:
                    candidate_indices.append(index)
            last_index = max(candidate_indices, key=following_pauses.__getitem__)
        yield Span(chunk_start, padded_spans[last_index].end), spans[first_index : last_index + 1]
        first_index = last_index + 1


def amplify_quiet_segments(samples: Samples, speech_segments: Sequence[Span]) -> Samples:
    """Raise each segment that is far quieter than the loudest one to half the loudest one's RMS.

    Args:
        samples: The audio, which is not modified.
        speech_segments: Its speech segments. One under MIN_SEGMENT_SECONDS is not amplified.

    Returns:
        The adjusted samples, or `samples` itself if no segment is quiet.
    """
    levels = [compute_rms(segment.slice_samples(samples)) for segment in speech_segments]
    if not levels:
        return samples
    min_level = QUIET_LEVEL_RATIO * max(levels)
    if min(levels) >= min_level:
        return samples
    amplified_samples = samples.copy()
    for segment, level in zip(speech_segments, levels, strict=True):
        if 0 < level < min_level and segment.duration >= MIN_SEGMENT_SECONDS:
            segment_samples = segment.slice_samples(amplified_samples)
            # The gain fades in and out over the segment's margins.
            indices = np.arange(len(segment_samples))
            edge_distances = np.minimum(indices, indices[::-1])
            ramp = np.minimum(1, edge_distances / (SEGMENT_MARGIN_SECONDS * SAMPLE_RATE))
            gain = 2 * min_level / level
            segment_samples *= gain**ramp
    return limit_peak(amplified_samples)


def snap_to_speech(
    span: Span,
    speech_segments: Sequence[Span],
    earliest_start: float = math.inf,
    tolerance_seconds: float = TIMESTAMP_TOLERANCE_SECONDS,
) -> Span:
    """Move the ends of a recognizer's span onto the detected speech.

    Leading and trailing silence is removed, and so is a slight overlap with a first or last
    segment that lies mostly outside `span`.

    Args:
        span: The span to adjust.
        speech_segments: The sorted speech segments.
        earliest_start: The start may move back to that of the first segment, if that is not before
            this time and at most twice TIMESTAMP_TOLERANCE_SECONDS before `span`.
        tolerance_seconds: Only a shorter overlap is slight.

    Returns:
        The adjusted span, or `span` itself if it overlaps no speech.
    """
    segments = [
        segment
        for segment in speech_segments
        if segment.start < span.end and segment.end > span.start
    ]
    if not segments:
        return span

    def is_overlap_slight(segment: Span) -> bool:
        overlap_seconds = _intersect_spans(segment, span).duration
        return overlap_seconds < min(tolerance_seconds, segment.duration / 2)

    if len(segments) > 1 and segments[1].start > segments[0].end and is_overlap_slight(segments[0]):
        del segments[0]
    if (
        len(segments) > 1
        and segments[-1].start > segments[-2].end
        and is_overlap_slight(segments[-1])
    ):
        del segments[-1]
    start = segments[0].start
    if start < max(earliest_start, span.start - 2 * TIMESTAMP_TOLERANCE_SECONDS):
        start = max(span.start, start)
    return Span(start, min(span.end, segments[-1].end))


def separate_words(spans: Sequence[Span], bounds: Span) -> list[Span]:
    """Fit the spans of words into `bounds`, in order and each at least MIN_WORD_SECONDS long.

    Args:
        spans: The words' spans, which may overlap or be empty.
        bounds: The available time. The last words extend past it if it is too short for them all.

    Returns:
        One span for each of `spans`.
    """
    separated_spans: list[Span] = []
    previous_end = bounds.start
    for index, span in enumerate(spans):
        remaining_word_count = len(spans) - 1 - index
        latest_end = bounds.end - remaining_word_count * MIN_WORD_SECONDS
        start = max(previous_end, min(span.start, latest_end - MIN_WORD_SECONDS))
        end = max(start + MIN_WORD_SECONDS, min(span.end, latest_end))
        separated_spans.append(Span(start, end))
        previous_end = end
    return separated_spans
