"""The benchmarks that `agerouter benchmark` can run."""

import pkgutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from agerouter.errors import AgeRouterError
from agerouter.experiments.benchmarks.context import BenchmarkContext

# Each function takes a BenchmarkContext and returns a report. It is imported only when it runs.
BENCHMARKS = {
    "speed": "speed:benchmark_short_clips",
    "long": "speed:benchmark_long_recording",
    "interfaces": "interfaces:benchmark_interfaces",
    "server": "server:benchmark_server_latency",
    "scaling": "interfaces:benchmark_scaling",
    "exports": "hosts:benchmark_exports",
    "wrapping": "hosts:benchmark_wrapping",
    "turbo": "hosts:benchmark_wrapped_turbo",
    "live": "live:benchmark_stream_delay",
    "endurance": "live:benchmark_stream_memory",
    "cuda": "cuda:benchmark_random_models",
    "statistics": "statistics:benchmark_statistics",
}


def run_benchmarks(
    names: Sequence[str],
    manifest_path: Path,
    *,
    bundle: str | None,
    clip_count: int,
    minutes: float,
    thread_count: int,
    device: str,
) -> Iterator[str]:
    """Run benchmarks in order.

    Args:
        names: Keys of BENCHMARKS.
        manifest_path: A manifest of English recordings with texts.
        bundle: The name or directory of a bundle, or None for the default bundle.
        clip_count: The number of short clips to time.
        minutes: The duration of the long recording.
        thread_count: The number of CPU threads for each system.
        device: "cpu", "cuda" or "cuda:N".

    Yields:
        The Markdown report of each benchmark.

    Raises:
        AgeRouterError: If a name is unknown, the manifest lacks suitable clips, or a system fails.
    """
    unknown_names = set(names) - set(BENCHMARKS)
    if unknown_names:
        raise AgeRouterError(
            f"no benchmark {min(unknown_names)!r}; choose from {', '.join(BENCHMARKS)}"
        )
    with tempfile.TemporaryDirectory() as temporary_directory:
        context = BenchmarkContext(
            manifest_path=manifest_path,
            bundle=bundle,
            clip_count=clip_count,
            minutes=minutes,
            thread_count=thread_count,
            device=device,
            temporary_directory=Path(temporary_directory),
        )
        for name in names:
            run_benchmark = pkgutil.resolve_name(
                f"agerouter.experiments.benchmarks.{BENCHMARKS[name]}"
            )
            yield run_benchmark(context)
