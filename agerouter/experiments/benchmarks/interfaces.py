"""Time agerouter through each of its interfaces, and as the number of files grows."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from agerouter.bundle.store import Bundle
from agerouter.corpus import Utterance
from agerouter.experiments.benchmarks.context import BenchmarkContext
from agerouter.experiments.benchmarks.processes import (
    create_router_job,
    run_timing_job,
    time_transcribe_command,
)
from agerouter.experiments.benchmarks.server import start_server_process
from agerouter.experiments.benchmarks.tables import MEMORY_HEADING, render_benchmark_table
from agerouter.experiments.benchmarks.timing_job import TimingResult
from agerouter.experiments.benchmarks.workloads import (
    Workload,
    build_short_workload,
    count_total_errors,
)
from agerouter.experiments.measurement import time_call
from agerouter.types.decision import BASELINE_ROUTE

CLIENT_COUNT = 8
CLIP_COUNT_PER_ROUTE = 16  # of the job that loads every route


def benchmark_interfaces(context: BenchmarkContext) -> str:
    """Report the throughput of the Python calls, the server and the command on the same clips."""
    workload = build_short_workload(context)._replace(latency_clips=())
    jobs = {
        "`transcribe_all`": create_router_job(context),
        "`transcribe`, one clip at a time": create_router_job(context, batched=False),
        "`evaluate`, with the baseline and the oracle": create_router_job(
            context, "agerouter-evaluate", manifest_path=str(context.manifest_path)
        ),
    }
    results = {name: run_timing_job(context, job, workload) for name, job in jobs.items()}
    results[f"The server, with {CLIENT_COUNT} clients"] = _time_server(context, workload)
    # The jobs above have filled every cache on which the command's start-up depends.
    startup = time_transcribe_command(context, workload.clips[:1])
    results["The command, with its start"] = time_transcribe_command(context, workload.clips)

    batched_seconds = results["`transcribe_all`"].seconds
    rows: list[list[object]] = []
    for name, result in results.items():
        speed = workload.duration / result.seconds
        relative_speed = 100 * batched_seconds / result.seconds
        wer = count_total_errors(workload.clips, result.texts).wer
        rows.append([name, result.seconds, speed, relative_speed, result.peak_megabytes, wer])
    name = "A second start of the command, on one clip"
    rows.append([name, startup.seconds, None, None, startup.peak_megabytes, None])
    header = ["Interface", "Seconds", "Times real time", "Of `transcribe_all` (%)"]
    header += [MEMORY_HEADING, "WER (%)"]
    title = f"{workload.describe_clips()}, through each interface, with no language given"
    return render_benchmark_table(context, title, header, rows)


def benchmark_scaling(context: BenchmarkContext) -> str:
    """Report the time and memory for the short clips, for ten times as many, and for all routes."""
    workload = build_short_workload(context)._replace(latency_clips=())

    def measure_job(
        clips: list[Utterance], label: str, job_routes: Sequence[str | None]
    ) -> list[object]:
        job = create_router_job(context, routes=job_routes)
        result = run_timing_job(context, job, workload._replace(clips=clips))
        return [f"{len(clips)} files, {label}", result.seconds, result.peak_megabytes]

    routes = [BASELINE_ROUTE, *Bundle.open(context.bundle).settings.routes_by_name]
    rows = [
        measure_job(workload.clips, "routed", [None]),
        measure_job(workload.clips * 10, "routed", [None]),
        measure_job(
            workload.clips[:CLIP_COUNT_PER_ROUTE], f"on each of {', '.join(routes)}", routes
        ),
    ]
    header = ["Job", "Seconds", MEMORY_HEADING]
    return render_benchmark_table(context, "agerouter as the job grows", header, rows)


def _time_server(context: BenchmarkContext, workload: Workload) -> TimingResult:
    """Time a new server on `workload`, with CLIENT_COUNT concurrent requests."""
    with start_server_process(context) as client, ThreadPoolExecutor(CLIENT_COUNT) as executor:

        def transcribe_clips(clips: list[Utterance]) -> list[str]:
            return list(executor.map(client.transcribe_clip, clips))

        transcribe_clips(workload.warm_up_clips)
        seconds, texts = time_call(transcribe_clips, workload.clips)
    return TimingResult(seconds, texts)
