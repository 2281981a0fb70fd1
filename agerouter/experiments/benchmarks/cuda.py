"""Time our engines against transformers on one GPU, with no download and no recordings.

`python -m` runs this module without the command line's libraries.
"""

import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch

from agerouter.errors import require_extra
from agerouter.evaluation.reports.blocks import Table, render_markdown
from agerouter.experiments.benchmarks.context import GPU_CLIP_COUNT, BenchmarkContext
from agerouter.experiments.benchmarks.random_models import (
    create_parakeet_searches,
    create_whisper_searches,
)
from agerouter.experiments.clips import TYPICAL_CLIP_SECONDS, compute_total_duration
from agerouter.experiments.measurement import (
    describe_machine,
    format_ratio,
    measure_latency,
    time_call,
)
from agerouter.runtime.backend import select_backend
from agerouter.types.span import SAMPLE_RATE, Samples

LATENCY_CLIP_COUNT = 21
SEARCH_FACTORIES = {"Parakeet": create_parakeet_searches, "whisper-base": create_whisper_searches}


def benchmark_random_models(context: BenchmarkContext) -> str:
    """Report the throughput and latency of models with random weights, on clips of noise."""
    return _compare_engines(context.clip_count, context.device)


def _compare_engines(clip_count: int, device_name: str) -> str:
    with require_extra("transformers"):
        import transformers  # noqa: F401

    backend = select_backend(device_name)
    rng = np.random.default_rng(0)
    warm_up_clips = _generate_clips(TYPICAL_CLIP_SECONDS * rng.uniform(0.5, 1.5, clip_count), rng)
    clips = _generate_clips(TYPICAL_CLIP_SECONDS * rng.uniform(0.5, 1.5, clip_count), rng)
    latency_durations = [TYPICAL_CLIP_SECONDS] * min(LATENCY_CLIP_COUNT, clip_count)
    latency_clips = _generate_clips(latency_durations, rng)
    audio_seconds = compute_total_duration(clips)

    rows = []
    for model_name, create_searches in SEARCH_FACTORIES.items():
        timings = {}
        latencies = {}
        with tempfile.TemporaryDirectory() as directory, torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            for name, search in create_searches(Path(directory), str(backend.device)):
                search(warm_up_clips)  # a GPU prepares its kernels for each input shape
                timings[name] = time_call(search, clips)
                latencies[name] = measure_latency(search, latency_clips)
        peer_seconds = min(
            timing.seconds for name, timing in timings.items() if name.startswith("transformers")
        )
        for name, (seconds, token_sequences) in timings.items():
            speed = audio_seconds / seconds
            speedup = format_ratio(peer_seconds / seconds)
            token_rate = sum(map(len, token_sequences)) / audio_seconds
            rows.append([model_name, name, speed, speedup, latencies[name], token_rate])

    machine = describe_machine(torch.get_num_threads(), backend.get_hardware_name(), "transformers")
    title = (
        f"Random weights of the true shapes, on {len(clips)} clips of noise of "
        f"{audio_seconds / len(clips):.1f} s on average: from samples to tokens, greedy, with no "
        f"routing, after one pass over other clips. transformers runs in {backend.float_dtype}. "
        f"{machine}"
    )
    header = ["Model", "Engine", "Times real time", "Times transformers"]
    header += [f"One clip of {TYPICAL_CLIP_SECONDS:g} s (ms)", "Tokens a second of audio"]
    return render_markdown([Table(title, header, rows, labels=2)])


def _generate_clips(durations: Iterable[float], rng: np.random.Generator) -> list[Samples]:
    """Return a clip of white noise for each of `durations`, which are in seconds."""
    return [
        0.1 * rng.standard_normal(int(duration * SAMPLE_RATE), np.float32) for duration in durations
    ]


if __name__ == "__main__":
    print(_compare_engines(GPU_CLIP_COUNT, "cuda"))
