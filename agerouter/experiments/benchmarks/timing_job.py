"""Time one system from file paths to texts. `python -m` runs the job in a given JSON file.

Only the libraries of the job's system are imported, so that the process's memory is that system's.
"""

import json
import pkgutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from agerouter.experiments.measurement import measure_latency, time_call

type TranscribeFiles = Callable[[Sequence[str]], list[str]]

# Each function takes a TimingJob and its options, and returns a TranscribeFiles.
SYSTEM_LOADERS = {
    "agerouter": "router_systems:load_router_system",
    "agerouter-evaluate": "router_systems:load_evaluation_system",
    "openai-whisper": "whisper_peers:load_openai_whisper",
    "faster-whisper": "whisper_peers:load_faster_whisper",
    "transformers-whisper": "whisper_peers:load_transformers_whisper",
    "transformers-parakeet": "parakeet_peers:load_transformers_parakeet",
    "onnx-parakeet": "parakeet_peers:load_onnx_parakeet",
}


class TimingResult(NamedTuple):
    """The time that a system took to transcribe a workload, and its texts."""

    seconds: float
    texts: list[str]
    latency_ms: int | None = None
    peak_megabytes: int | None = None


@dataclass(frozen=True)
class TimingJob:
    """A system and the files on which to time it.

    Attributes:
        system: A key of SYSTEM_LOADERS.
        model: The path of a peer library's model, or agerouter's bundle.
        thread_count: The number of CPU threads.
        device: "cpu", "cuda" or "cuda:N".
        options: Keyword arguments of the system's loader.
        paths: These files are transcribed in one timed call.
        warm_up_paths: These files are transcribed first, and not timed.
        latency_paths: These files are timed one at a time.
    """

    system: str
    model: str | None
    thread_count: int
    device: str
    options: dict[str, Any] = field(default_factory=dict)
    paths: Sequence[str] = ()
    warm_up_paths: Sequence[str] = ()
    latency_paths: Sequence[str] = ()

    def load_system(self) -> TranscribeFiles:
        """Load the model, and return a function from audio file paths to texts."""
        loader = pkgutil.resolve_name(
            f"agerouter.experiments.benchmarks.{SYSTEM_LOADERS[self.system]}"
        )
        return loader(self, **self.options)

    def time_system(self) -> TimingResult:
        """Load the system in this process, warm it up, and time it."""
        transcribe_files = self.load_system()
        transcribe_files(self.warm_up_paths)
        seconds, texts = time_call(transcribe_files, self.paths)
        return TimingResult(seconds, texts, measure_latency(transcribe_files, self.latency_paths))


def run_job_file(path: Path) -> str:
    """Run the TimingJob in the JSON file at `path`, and return its TimingResult as JSON."""
    job = TimingJob(**json.loads(path.read_bytes()))
    return json.dumps(job.time_system()._asdict())


if __name__ == "__main__":
    print(run_job_file(Path(sys.argv[1])))
