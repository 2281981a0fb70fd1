"""Time agerouter against other libraries, with the same model, audio and threads, all greedy."""

from collections.abc import Mapping

from agerouter.experiments.benchmarks.context import BenchmarkContext
from agerouter.experiments.benchmarks.peers import PEER_PACKAGES, create_peer_jobs
from agerouter.experiments.benchmarks.processes import create_router_job, run_timing_job
from agerouter.experiments.benchmarks.tables import MEMORY_HEADING, render_benchmark_table
from agerouter.experiments.benchmarks.timing_job import TimingResult
from agerouter.experiments.benchmarks.workloads import (
    Workload,
    build_long_workload,
    build_short_workload,
    count_total_errors,
)
from agerouter.experiments.clips import TYPICAL_CLIP_SECONDS
from agerouter.experiments.measurement import format_ratio

FLOAT32_ENVIRONMENT = {"AGEROUTER_FLOAT32": "1"}


def benchmark_short_clips(context: BenchmarkContext) -> str:
    """Report each library's throughput, latency, memory and WER on short clips."""
    workload = build_short_workload(context)
    peer_results = _time_peers(context, workload, is_long=False)
    job = create_router_job(context)
    router_results = {
        "agerouter": run_timing_job(context, job, workload),
        "agerouter, float32": run_timing_job(context, job, workload, FLOAT32_ENVIRONMENT),
    }
    title = workload.describe_clips()
    return _render_comparison(context, title, workload, peer_results, router_results)


def benchmark_long_recording(context: BenchmarkContext) -> str:
    """Report each library's throughput, memory and WER on one recording of `context.minutes`."""
    workload = build_long_workload(context, context.minutes)
    peer_results = _time_peers(context, workload, is_long=True)
    router_results = {"agerouter": run_timing_job(context, create_router_job(context), workload)}
    title = f"One recording of {workload.duration / 60:.1f} minutes, made of joined clips"
    return _render_comparison(context, title, workload, peer_results, router_results)


def _time_peers(
    context: BenchmarkContext, workload: Workload, *, is_long: bool
) -> dict[str, TimingResult]:
    jobs = create_peer_jobs(context, is_long=is_long)
    return {name: run_timing_job(context, job, workload) for name, job in jobs.items()}


def _render_comparison(
    context: BenchmarkContext,
    title: str,
    workload: Workload,
    peer_results: Mapping[str, TimingResult],
    router_results: Mapping[str, TimingResult],
) -> str:
    header = ["Engine", "Times real time", "Times the fastest peer"]
    if workload.latency_clips:
        header.append(f"One clip of about {TYPICAL_CLIP_SECONDS:g} s (median ms)")
    header += [MEMORY_HEADING, "WER (%)"]

    fastest_peer_seconds = min(result.seconds for result in peer_results.values())
    rows = []
    for name, result in {**peer_results, **router_results}.items():
        speedup = format_ratio(fastest_peer_seconds / result.seconds)
        row: list[object] = [name, workload.duration / result.seconds, speedup]
        if workload.latency_clips:
            row.append(result.latency_ms)
        row += [result.peak_megabytes, count_total_errors(workload.clips, result.texts).wer]
        rows.append(row)

    title += (
        ": from file to text, greedy, each engine loaded in a process of its own. agerouter "
        "routes and is given no language; a peer that takes one is given English"
    )
    packages = []
    for package in PEER_PACKAGES:
        if any(name.startswith(package) for name in peer_results):
            packages.append(package)
    if "faster-whisper" in packages:
        packages.append("ctranslate2")
    else:
        packages.append("onnxruntime")
        title += ". onnx-asr is timed where it is installed, and obeys no limit on instructions"
    return render_benchmark_table(context, title, header, rows, packages)
