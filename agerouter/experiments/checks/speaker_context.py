"""Measure what a speaker's earlier speech adds, in streams and through a `Speaker`."""

import functools
from collections.abc import Sequence

import numpy as np
from scipy.signal import resample_poly

from agerouter.audio.samples import get_duration
from agerouter.corpus import Utterance
from agerouter.corpus.splits import sample_evenly
from agerouter.errors import NoDataError
from agerouter.experiments.checks.context import CheckContext, transcribe_texts
from agerouter.experiments.checks.degradations import CALL_SNR, simulate_noisy_call
from agerouter.experiments.clips import (
    get_speaker_key,
    get_subset_name,
    load_readable_clips,
    partition_clips,
)
from agerouter.parallel import map_threaded
from agerouter.pipeline.router import Router
from agerouter.pipeline.speaker_scores import Speaker
from agerouter.scoring import WordErrors, count_utterance_errors
from agerouter.types.age import AgeGroup
from agerouter.types.span import SAMPLE_RATE, Samples

CALL_SAMPLE_RATE = 8000  # Hz
MIN_CALL_SECONDS = 15.0  # a shorter recording is hardly divided by a stream
BLOCK_SAMPLES = 800  # fed to a stream at once
CONCURRENT_SPEAKER_COUNT = 8
CLIPS_PER_SPEAKER = 8


def check_live_calls(context: CheckContext) -> str:
    """Compare streams with files, on long recordings of the elderly as noisy telephone calls."""
    clips = [clip for clip in context.list_verbatim_clips() if clip.group == AgeGroup.ELDERLY]
    calls: dict[Utterance, Samples] = {}
    for seed, (clip, samples) in enumerate(load_readable_clips(sample_evenly(clips, len(clips)))):
        if get_duration(samples) >= MIN_CALL_SECONDS and len(calls) < context.clip_count:
            samples = simulate_noisy_call(samples, np.random.default_rng(seed))
            calls[clip] = resample_poly(samples, CALL_SAMPLE_RATE, SAMPLE_RATE)
    if not calls:
        raise NoDataError(f"no elderly test clip with a text lasts {MIN_CALL_SECONDS:g} s")
    router = context.router
    texts = {"File": transcribe_texts(router, calls.values(), sample_rate=CALL_SAMPLE_RATE)}
    for name, uses_context in (("Live", True), ("Live, with `context=False`", False)):
        transcribe = functools.partial(_transcribe_live, router, uses_context)
        texts[name] = list(map_threaded(transcribe, calls.values(), CONCURRENT_SPEAKER_COUNT))
    rows = []
    for name, system_texts in texts.items():
        errors = WordErrors()
        for clip, text in zip(calls, system_texts, strict=True):
            errors += count_utterance_errors(clip, text, context.language)
        rows.append([name, len(calls), errors.words, errors.wer])
    title = (
        f"WER (%) of the elderly over a simulated telephone line at {CALL_SAMPLE_RATE} Hz, with "
        f"noise {CALL_SNR:g} dB below the speech"
    )
    return context.render_table(title, ["Input", "Calls", "Words", "WER"], rows)


def check_successive_clips(context: CheckContext) -> str:
    """Compare each clip alone with one call of `transcribe` after another, given a `Speaker`."""
    speakers: list[list[Utterance]] = []
    clips = context.list_verbatim_clips()
    for subset in partition_clips(clips, get_subset_name).values():
        subset_speakers = [
            speaker_clips[:CLIPS_PER_SPEAKER]
            for speaker_clips in partition_clips(subset, get_speaker_key).values()
            if len(speaker_clips) >= CLIPS_PER_SPEAKER
        ]
        speakers += subset_speakers[: max(1, context.clip_count // CLIPS_PER_SPEAKER)]
    router = context.router

    def transcribe_speaker(speaker_clips: Sequence[Utterance]) -> list[tuple[Utterance, str, str]]:
        speaker = Speaker()
        return [
            (
                clip,
                router.transcribe(samples).text,
                router.transcribe(samples, speaker=speaker).text,
            )
            for clip, samples in load_readable_clips(speaker_clips)
        ]

    paired_errors = []
    for results in filter(
        None, map_threaded(transcribe_speaker, speakers, CONCURRENT_SPEAKER_COUNT)
    ):
        paired_errors += context.count_paired_errors(*zip(*results, strict=True))
    title = f"WER (%) of {CLIPS_PER_SPEAKER} clips of each speaker, transcribed one at a time"
    system_names = ("Each alone", "With a `Speaker`")
    return context.render_comparison(title, system_names, paired_errors, get_subset_name)


def _transcribe_live(router: Router, uses_context: bool, samples: Samples) -> str:
    stream = router.stream(guesses=False, sample_rate=CALL_SAMPLE_RATE, context=uses_context)
    segments = []
    for start in range(0, len(samples), BLOCK_SAMPLES):
        segments += stream.feed(samples[start : start + BLOCK_SAMPLES])
    segments += stream.close()
    return " ".join(segment.text for segment in segments)
