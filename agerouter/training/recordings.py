"""Decode long recordings region by region, and split the transcribed ones into training clips."""

import bisect
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from agerouter.audio.files import read_declared_duration
from agerouter.audio.segmentation import CHUNK_MARGIN_SECONDS, pad_spans
from agerouter.bundle.store import Bundle
from agerouter.cache import ResultCache
from agerouter.corpus import InputError, Utterance
from agerouter.errors import AudioError
from agerouter.evaluation.batches import analyze_utterance
from agerouter.evaluation.caching import CachingRecognizer
from agerouter.pipeline.router import Router
from agerouter.pipeline.runner import PipelineHooks
from agerouter.progress import track_progress
from agerouter.runtime.scheduler import Job
from agerouter.training.alignment import (
    AlignedUtterance,
    DecodedRegion,
    RecordingRows,
    align_transcript,
)
from agerouter.training.alignment_filter import select_matching_utterances
from agerouter.training.examples import exceeds_clip_limits
from agerouter.types.chunking import ChunkingConfig
from agerouter.types.decision import BASELINE_ROUTE
from agerouter.types.span import Span

ALIGNMENT_CHUNKING = ChunkingConfig(max_seconds=10.0, max_pause_seconds=0.15)  # cuts at any pause
SEARCH_MARGIN_SECONDS = 10.0  # around a timed row, in which its words are searched for


def group_by_recording(rows: Sequence[Utterance]) -> list[RecordingRows]:
    """Group `rows` by audio file and channel, and sort each group by start time."""
    rows_by_recording = defaultdict(list)
    for row in rows:
        rows_by_recording[row.audio.resolve(), row.channel].append(row)
    return [sorted(group, key=lambda row: row.start or 0) for group in rows_by_recording.values()]


def remove_time_range(utterance: Utterance) -> Utterance:
    """Return a copy of `utterance` that covers its whole recording."""
    return replace(utterance, start=None, end=None)


def decode_regions(
    router: Router,
    recordings: Sequence[RecordingRows],
    problems: list[InputError],
    chunking_config: ChunkingConfig = ALIGNMENT_CHUNKING,
    route: str | None = None,
) -> Iterator[tuple[RecordingRows, list[DecodedRegion]]]:
    """Decode the speech near the rows of each recording. Hypotheses are cached across runs.

    Args:
        router: Routes and decodes the speech.
        recordings: The rows of each recording, each with a language code.
        problems: Receives an error for each unreadable recording.
        chunking_config: Defines the regions, in place of the recogniser's own chunking.
        route: The route for all speech, or None to route each turn by its speaker.

    Yields:
        The rows of each readable recording, with its regions in order.
    """
    add_cache = functools.partial(
        CachingRecognizer, store=ResultCache("training/regions"), chunking_override=chunking_config
    )

    def decode_recording(rows: RecordingRows, job: Job) -> list[DecodedRegion]:
        recording = analyze_utterance(remove_time_range(rows[0]), job)
        recording.speech_segments = _select_transcribed_spans(rows, recording.speech_segments)
        hooks = PipelineHooks(
            wrap_recognizer=add_cache,
            turn_filter=lambda turn: bool(_select_transcribed_spans(rows, turn.speech_segments)),
        )
        options = router.parse_options(language=rows[0].language, route=route, num_speakers=1)
        chunks = router.process_recording(recording, options, hooks=hooks).chunks
        speech_spans = [
            Span(chunk.start + chunk.speech[0].start, chunk.start + chunk.speech[-1].end)
            for chunk in chunks
        ]
        padded_spans = pad_spans(speech_spans, CHUNK_MARGIN_SECONDS, recording.span)
        return [
            DecodedRegion(span, padded_span, chunk.hypothesis.text, chunk.turn.decision.group)
            for span, padded_span, chunk in zip(speech_spans, padded_spans, chunks, strict=True)
        ]

    results = router.map_recordings(decode_recording, recordings, lambda rows: rows[0].audio)
    tracked_results = track_progress(results, "decoding", len(recordings))
    for result, rows in zip(tracked_results, recordings, strict=True):
        if isinstance(result, AudioError):
            problems.append(InputError(str(rows[0].audio), str(result)))
        else:
            yield rows, result


def _select_transcribed_spans(rows: RecordingRows, spans: Sequence[Span]) -> list[Span]:
    """Return the `spans` that are near a row, as a transcript may cover part of a recording."""
    starts = [(row.start or 0) - SEARCH_MARGIN_SECONDS for row in rows]
    ends = [(row.end or math.inf) + SEARCH_MARGIN_SECONDS for row in rows]
    cumulative_ends = list(itertools.accumulate(ends, max))
    selected_spans = []
    for span in spans:
        row_count = bisect.bisect(starts, span.end)
        if row_count and span.start < cumulative_ends[row_count - 1]:
            selected_spans.append(span)
    return selected_spans


def align_recordings(
    router: Router,
    recordings: Sequence[RecordingRows],
    problems: list[InputError],
    excluded: list[InputError],
    route: str | None = None,
) -> list[AlignedUtterance]:
    """Split transcribed recordings into utterances whose text matches their audio.

    Args:
        router: Routes and decodes the speech.
        recordings: The rows of each recording, each with a language code.
        problems: Receives an error for each unreadable recording.
        excluded: Receives an error for each text that does not match its audio.
        route: The route for all speech, or None to route each turn by its speaker.

    Returns:
        The matching utterances of all recordings, in order.
    """
    alignments = [
        (rows, align_transcript(rows, regions))
        for rows, regions in decode_regions(router, recordings, problems, route=route)
    ]
    return select_matching_utterances(alignments, excluded)


def split_long_utterances(
    bundle: Bundle,
    base_model: str | None,
    device: str,
    utterances: Sequence[Utterance],
    problems: list[InputError],
) -> list[Utterance]:
    """Replace each transcribed utterance that is too long to train on with aligned clips.

    Args:
        bundle: Its baseline decodes the long utterances.
        base_model: A local copy of the bundle's model, if any.
        device: The device to decode on.
        utterances: The training set, each with a language code.
        problems: Receives an error for each unreadable recording and each mismatched text.

    Returns:
        The other utterances, followed by the new clips.
    """
    long_utterances = dict.fromkeys(filter(_needs_splitting, utterances))
    if not long_utterances:
        return list(utterances)
    router = Router(bundle, base_model=base_model, device=device)
    recordings = group_by_recording(list(long_utterances))
    aligned_utterances = align_recordings(router, recordings, problems, problems, BASELINE_ROUTE)
    short_utterances = [utterance for utterance in utterances if utterance not in long_utterances]
    return short_utterances + [aligned.utterance for aligned in aligned_utterances]


def _needs_splitting(utterance: Utterance) -> bool:
    if not utterance.text:
        return False
    duration = utterance.declared_duration
    if not duration:
        duration = (read_declared_duration(utterance.audio) or 0) - (utterance.start or 0)
    return exceeds_clip_limits(duration, utterance.text)
