"""Measure how often a recording of one speaker gets a second one, and what diarization costs."""

import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from agerouter.audio.samples import get_duration
from agerouter.corpus import Utterance
from agerouter.experiments.checks.context import CheckContext, compute_percentage
from agerouter.experiments.clips import (
    get_corpus_name,
    get_speaker_key,
    has_verbatim_text,
    interleave_clips,
    load_up_to_duration,
    partition_clips,
)
from agerouter.pipeline.recording import AnalyzedRecording
from agerouter.types.span import Samples

MONOLOGUE_SECONDS = 40.0
MIN_MONOLOGUE_CLIP_COUNT = 3
CLIPS_PER_MONOLOGUE = 8  # each corpus gives one monologue for every 8 of `--clips`
MEETING_SPEAKER_COUNT = 10
MEETING_SECONDS_PER_CLIP = 60  # of `--clips`


def check_single_speakers(context: CheckContext) -> str:
    """Report the share of clips, and of one speaker's joined clips, that get a second speaker."""
    rows = []
    all_results: list[bool] = []
    for corpus, clips in partition_clips(_list_single_clips(context), get_corpus_name).items():
        monologue_count = max(1, context.clip_count // CLIPS_PER_MONOLOGUE)
        recordings_by_kind = {
            "clips": list(context.load_sample(clips).values()),
            "joined": list(itertools.islice(_join_monologues(clips), monologue_count)),
        }
        for kind, recordings in recordings_by_kind.items():
            all_turns = context.route_recordings(recordings, language=context.language)
            results = [len({turn.speaker for turn in turns}) > 1 for turns in all_turns]
            all_results += results
            if results:
                rows.append([f"{corpus}, {kind}", len(results), compute_percentage(results)])
    rows.append(["all", len(all_results), compute_percentage(all_results)])
    title = (
        f"Test clips, and up to {MONOLOGUE_SECONDS:g} s of one speaker's joined clips, in which "
        "a second speaker is found"
    )
    return context.render_table(title, ["Speech", "Recordings", "With a second (%)"], rows)


def check_diarization_time(context: CheckContext) -> str:
    """Report the processor time that finding the speakers adds to a long meeting."""
    router = context.router
    samples, speaker_count = _join_meeting(context)
    router.preload()
    options = router.parse_options(language=context.language)
    single_options = router.parse_options(language=context.language, num_speakers=1)
    router.route_recording(AnalyzedRecording(samples[: len(samples) // 100]), options)  # a warm-up
    routing_seconds = []
    for variant in (single_options, options):
        start_time = time.process_time()
        recording = AnalyzedRecording(samples)
        router.route_recording(recording, variant)
        routing_seconds.append(time.process_time() - start_time)
    start_time = time.process_time()
    transcript = router.process_recording(recording, replace(options, language=None)).transcript
    decoding_seconds = time.process_time() - start_time
    single_seconds, default_seconds = (seconds + decoding_seconds for seconds in routing_seconds)
    row = [
        get_duration(samples) / 60,
        speaker_count,
        len(transcript.speakers),
        single_seconds,
        default_seconds,
        100 * (default_seconds / single_seconds - 1),
    ]
    title = (
        "Processor time for a meeting of joined test clips, with num_speakers=1 and by default. "
        "Decoding is timed once, and counted in both"
    )
    header = ["Minutes", "Speakers", "Found", "As one (s)", "By default (s)", "Added (%)"]
    return context.render_table(title, header, [row], label_column_count=0)


def _list_single_clips(context: CheckContext) -> list[Utterance]:
    """Return the test clips but those of interviews, whose text is not verbatim."""
    return [clip for clip in context.test_set if has_verbatim_text(clip)]


def _join_monologues(clips: Sequence[Utterance]) -> Iterator[Samples]:
    for speaker_clips in partition_clips(clips, get_speaker_key).values():
        if len(speaker_clips) >= MIN_MONOLOGUE_CLIP_COUNT:
            loaded_clips = load_up_to_duration(speaker_clips, MONOLOGUE_SECONDS)
            if loaded_clips:
                yield np.concatenate(list(loaded_clips.values()))


def _join_meeting(context: CheckContext) -> tuple[Samples, int]:
    """Return the speakers with the most clips in turns, repeated if need be, and their number."""
    clips = filter(context.is_in_main_language, _list_single_clips(context))
    speakers_by_corpus = [
        sorted(partition_clips(corpus, get_speaker_key).values(), key=len, reverse=True)
        for corpus in partition_clips(clips, get_corpus_name).values()
    ]
    speakers = sorted(
        (speaker for corpus in speakers_by_corpus for speaker in corpus[:4]), key=len, reverse=True
    )[:MEETING_SPEAKER_COUNT]
    target_seconds = MEETING_SECONDS_PER_CLIP * context.clip_count
    loaded_clips = load_up_to_duration(interleave_clips(speakers), target_seconds)
    samples = np.concatenate(list(loaded_clips.values()))
    sample_count = round(len(samples) * target_seconds / get_duration(samples))
    return np.resize(samples, sample_count), len({clip.speaker_key for clip in loaded_clips})
