"""Compare a stream with the same audio as a file: its WER, its delay and its memory."""

import os
import statistics
from pathlib import Path
from typing import NamedTuple

import torch

from agerouter.experiments.benchmarks.context import BenchmarkContext
from agerouter.experiments.benchmarks.tables import render_benchmark_table
from agerouter.experiments.benchmarks.workloads import build_long_workload, count_total_errors
from agerouter.experiments.measurement import format_ratio, time_call
from agerouter.pipeline.router import Router, load
from agerouter.pipeline.stream import Stream
from agerouter.types.span import SAMPLE_RATE, Samples

CHUNK_DURATIONS = (0.02, 0.5, 7.0)  # seconds of audio in each call of `Stream.feed`
MAX_LOOP_MINUTES = 5  # of the recording that is repeated to measure memory


class PlaybackResult(NamedTuple):
    """The output and timing of a stream.

    Attributes:
        texts: The text of each final segment.
        processing_seconds: The total time spent in `Stream.feed`.
        delays: For each call that returned final segments, the seconds since the last one's end.
    """

    texts: list[str]
    processing_seconds: float
    delays: list[float]


def benchmark_stream_delay(context: BenchmarkContext) -> str:
    """Report the WER, processing time and delay of a stream for each of CHUNK_DURATIONS."""
    router = _load_router(context)
    workload = build_long_workload(context, context.minutes)
    samples = workload.clips[0].load_audio()
    router.transcribe(samples[: 60 * SAMPLE_RATE])  # the warm-up loads the models
    file_seconds, transcript = time_call(router.transcribe, samples)
    file_wer = count_total_errors(workload.clips, [transcript.text]).wer
    rows: list[list[object]] = [
        ["As a file", file_wer, format_ratio(file_seconds / workload.duration), None]
    ]
    for chunk_seconds in CHUNK_DURATIONS:
        stream = router.stream()
        playback = _simulate_playback(stream, samples, chunk_seconds)
        texts = playback.texts + [segment.text for segment in stream.close()]
        wer = count_total_errors(workload.clips, [" ".join(texts)]).wer
        real_time_factor = format_ratio(playback.processing_seconds / workload.duration)
        median_delay = None
        if playback.delays and chunk_seconds < 1:
            median_delay = format_ratio(statistics.median(playback.delays))
        name = f"Live, in pieces of {chunk_seconds:g} s"
        rows.append([name, wer, real_time_factor, median_delay])
    title = (
        f"{workload.duration / 60:.1f} minutes of joined clips, with no language given and with "
        "guesses. The wait runs from the end of a phrase's speech to its final segment, on a clock "
        "by which each piece comes when it has been spoken"
    )
    header = ["Audio", "WER (%)", "Share of real time", "Median wait (s)"]
    return render_benchmark_table(context, title, header, rows)


def benchmark_stream_memory(context: BenchmarkContext) -> str:
    """Report the resident memory of one stream, while a recording repeats for `context.minutes`."""
    workload = build_long_workload(context, min(context.minutes, MAX_LOOP_MINUTES))
    stream = _load_router(context).stream()
    samples = workload.clips[0].load_audio()
    loop_count = max(1, round(60 * context.minutes / workload.duration))
    rows = []
    for loop_number in range(1, loop_count + 1):
        _simulate_playback(stream, samples, CHUNK_DURATIONS[-1])
        rows.append([round(loop_number * workload.duration / 60), _read_resident_megabytes()])
    header = ["Minutes heard", "Memory (MB)"]
    return render_benchmark_table(context, "One long stream", header, rows)


def _simulate_playback(stream: Stream, samples: Samples, chunk_seconds: float) -> PlaybackResult:
    """Feed `samples` to `stream`, on a simulated clock by which they arrive in real time."""
    chunk_length = round(chunk_seconds * SAMPLE_RATE)
    texts = []
    delays = []
    clock_seconds = 0.0
    processing_seconds = 0.0
    for start in range(0, len(samples), chunk_length):
        end = start + chunk_length
        elapsed_seconds, segments = time_call(stream.feed, samples[start:end])
        clock_seconds = max(clock_seconds, end / SAMPLE_RATE) + elapsed_seconds
        processing_seconds += elapsed_seconds
        final_segments = [segment for segment in segments if segment.final]
        if final_segments:
            texts += [segment.text for segment in final_segments]
            delays.append(clock_seconds - final_segments[-1].end)
    return PlaybackResult(texts, processing_seconds, delays)


def _read_resident_megabytes() -> int:
    page_count = int(Path("/proc/self/statm").read_text().split()[1])
    return round(page_count * os.sysconf("SC_PAGE_SIZE") / 1e6)


def _load_router(context: BenchmarkContext) -> Router:
    torch.set_num_threads(context.thread_count)
    return load(context.bundle, device=context.device)
