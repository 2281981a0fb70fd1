"""Transcribe short recordings of one known speaker together, as each other's context.

A recording in which several speakers are found is routed and decoded alone.
"""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from agerouter.audio import AudioSource
from agerouter.errors import AudioError
from agerouter.pipeline.concurrency import capture_error
from agerouter.pipeline.decoder import list_shared_chunks
from agerouter.pipeline.grouping import IndexGroup, group_indices
from agerouter.pipeline.loading import load_recordings, read_duration
from agerouter.pipeline.plan import DecodingPlan, PipelineResult
from agerouter.pipeline.recording import AnalyzedRecording
from agerouter.pipeline.rerouting import reroute_uncertain_speakers
from agerouter.pipeline.runner import Pipeline
from agerouter.pipeline.speaker_scores import pool_scores
from agerouter.types.span import Span
from agerouter.types.transcript import Transcript

MAX_RECORDING_SECONDS = 60.0  # a longer recording is context enough for itself
MAX_GROUP_SECONDS = 120.0  # of audio, which is in memory at once, and has one decision


class PipelineInput(NamedTuple):
    """A loaded `recording` of `audio`, and the `pipeline` that has its options."""

    pipeline: Pipeline
    audio: AudioSource
    recording: AnalyzedRecording


def group_recordings(
    speaker_keys: Sequence[Hashable | None], get_audio: Callable[[int], AudioSource]
) -> list[IndexGroup]:
    """Return the indices of the recordings to transcribe together, as `group_indices` does.

    Args:
        speaker_keys: Identifies each recording's speaker; None if they are unknown.
        get_audio: Returns the recording at an index.
    """

    def get_seconds(index: int) -> float:
        return read_duration(get_audio(index))

    return group_indices(speaker_keys, get_seconds, MAX_RECORDING_SECONDS, MAX_GROUP_SECONDS)


def transcribe_together(
    inputs: Sequence[tuple[Pipeline, AudioSource]],
) -> list[Transcript | AudioError]:
    """Run all stages on each audio of `inputs`, and return its transcript or its error."""
    if len(inputs) == 1:
        [(pipeline, audio)] = inputs
        return [capture_error(audio, lambda: pipeline.transcribe_audio(audio))]

    def load_input(pipeline: Pipeline, audio: AudioSource, spans: list[Span]) -> PipelineInput:
        [recording] = load_recordings(audio, pipeline.options, pipeline.job, spans)
        return PipelineInput(pipeline, audio, recording)

    corrupt_spans: list[list[Span]] = [[] for _ in inputs]
    loaded_inputs = [
        capture_error(audio, functools.partial(load_input, pipeline, audio, spans))
        for (pipeline, audio), spans in zip(inputs, corrupt_spans, strict=True)
    ]
    return [
        result if isinstance(result, AudioError) else replace(result.transcript, damage=spans)
        for result, spans in zip(process_together(loaded_inputs), corrupt_spans, strict=True)
    ]


def process_together(
    inputs: Sequence[PipelineInput | AudioError],
) -> list[PipelineResult | AudioError]:
    """Run stages 3 to 7 on `inputs`, and return each one's result or error.

    Their pipelines may differ only in the options for routing, such as the language.
    """
    plans = [
        item if isinstance(item, AudioError) else _plan_decoding(item)
        for item in _pool_decisions(inputs)
    ]
    monologues = [plan for plan in plans if isinstance(plan, DecodingPlan) and plan.has_one_speaker]
    monologue_results = _decode_together(monologues)
    results: list[PipelineResult | AudioError] = []
    for plan in plans:
        if isinstance(plan, AudioError):
            results.append(plan)
        elif plan.has_one_speaker:
            results.append(next(monologue_results))
        else:
            results += _decode_together([plan])
    return results


def _decode_together(plans: Sequence[DecodingPlan]) -> Iterator[PipelineResult]:
    """Yield the result of each of `plans`, of which there is one unless they have one speaker."""
    plans = reroute_uncertain_speakers(plans)
    chunks = [chunk for plan in plans for chunk in list_shared_chunks(plan.runs)]
    chunk_words = plans[0].decoder.pack_decoder.decode_chunks(chunks)
    for plan in plans:
        yield plan.decode(chunk_words)


def _plan_decoding(item: PipelineInput) -> DecodingPlan | AudioError:
    return capture_error(item.audio, lambda: item.pipeline.plan_decoding(item.recording))


def _pool_decisions(
    inputs: Sequence[PipelineInput | AudioError],
) -> list[PipelineInput | AudioError]:
    """Give one decision to those of `inputs` that have one speaker, whom the classifier judges."""
    scores_by_index = {}
    for index, item in enumerate(inputs):
        if len(inputs) > 1 and isinstance(item, PipelineInput):
            speaker_scores = item.pipeline.score_speakers(item.recording)
            if len(speaker_scores) == 1 and speaker_scores[0].speech_seconds:
                scores_by_index[index] = speaker_scores[0]
    pooled_scores = pool_scores(scores_by_index.values())
    pooled_inputs = []
    for index, item in enumerate(inputs):
        if index in scores_by_index and isinstance(item, PipelineInput):
            item = item._replace(pipeline=item.pipeline.assume_scores(pooled_scores))
        pooled_inputs.append(item)
    return pooled_inputs
