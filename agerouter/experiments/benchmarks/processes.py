"""Create timing jobs, and run them and agerouter's commands in processes of their own."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from agerouter.corpus import Utterance
from agerouter.experiments.benchmarks import timing_job
from agerouter.experiments.benchmarks.context import BenchmarkContext
from agerouter.experiments.benchmarks.timing_job import TimingJob, TimingResult
from agerouter.experiments.benchmarks.workloads import Workload, list_audio_paths
from agerouter.experiments.measurement import measure_process
from agerouter.storage import write_json


def create_router_job(
    context: BenchmarkContext, system: str = "agerouter", **options: Any
) -> TimingJob:
    """Return a job for the bundle of `context`. `options` go to the loader of `system`."""
    return TimingJob(system, context.bundle, context.thread_count, context.device, options)


def create_peer_job(
    context: BenchmarkContext, system: str, model_path: Path, **options: Any
) -> TimingJob:
    """Return a job for another library's model. `options` go to the loader of `system`."""
    return TimingJob(system, str(model_path), context.thread_count, context.device, options)


def run_timing_job(
    context: BenchmarkContext,
    job: TimingJob,
    workload: Workload,
    environment: Mapping[str, str] | None = None,
) -> TimingResult:
    """Run a job in a new process.

    Args:
        context: Gives the thread count, and the directory for the job's file.
        job: The system to time.
        workload: The clips to time it on.
        environment: Further environment variables for the process.

    Returns:
        The job's result, with the peak memory of the process.

    Raises:
        AgeRouterError: If the process fails.
    """
    job = replace(
        job,
        paths=list_audio_paths(workload.clips),
        warm_up_paths=list_audio_paths(workload.warm_up_clips),
        latency_paths=list_audio_paths(workload.latency_clips),
    )
    job_path = context.temporary_directory / "job.json"
    write_json(job_path, asdict(job))
    full_environment = {**build_environment(context), **(environment or {})}
    process = measure_process(["-m", timing_job.__name__, job_path], full_environment)
    last_line = process.output.rpartition("\n")[2]
    return TimingResult(**json.loads(last_line))._replace(peak_megabytes=process.peak_megabytes)


def time_transcribe_command(context: BenchmarkContext, clips: Sequence[Utterance]) -> TimingResult:
    """Time `agerouter transcribe` on `clips`, including its start-up."""
    arguments = build_command_arguments(context, "transcribe")
    arguments += ["--jsonl", *list_audio_paths(clips)]
    process = measure_process(arguments, build_environment(context))
    texts = [json.loads(line)["text"] for line in process.output.split("\n")]
    return TimingResult(process.seconds, texts, peak_megabytes=process.peak_megabytes)


def build_command_arguments(context: BenchmarkContext, command: str) -> list[str]:
    """Return Python's arguments for agerouter's `command`, on the context's device and bundle."""
    arguments = ["-m", "agerouter", command, "--device", context.device]
    if context.bundle:
        arguments += ["--bundle", context.bundle]
    return arguments


def build_environment(context: BenchmarkContext) -> dict[str, str]:
    """Return the variables that set the thread count, and disable onnxruntime's telemetry."""
    return {"OMP_NUM_THREADS": str(context.thread_count), "ORT_DISABLE_TELEMETRY": "1"}
