"""Measure the time and memory of calls and processes, and describe the machine.

The process of a peer library imports this module, so it must not import torch.
"""

import os
import platform
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import NamedTuple

from agerouter.errors import AgeRouterError

# Each restricts one library to an older instruction set than the processor has.
INSTRUCTION_SET_VARIABLES = (
    "ONEDNN_MAX_CPU_ISA",
    "ATEN_CPU_CAPABILITY",
    "CT2_FORCE_CPU_ISA",
    "MKL_ENABLE_INSTRUCTIONS",
)
# A process inherits its parent's peak memory, so this small process starts the measured one.
LAUNCHER_CODE = (
    "import resource, subprocess, sys;"
    "status = subprocess.run(sys.argv[1:]).returncode;"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss);"
    "sys.exit(bool(status))"
)


class CallTiming[Result](NamedTuple):
    """The wall-clock time and the return value of a call."""

    seconds: float
    result: Result


class ProcessMeasurement(NamedTuple):
    """The standard output, wall-clock time and peak resident memory of a process."""

    output: str
    seconds: float
    peak_megabytes: int


def time_call[Argument, Result](
    function: Callable[[Argument], Result], argument: Argument
) -> CallTiming[Result]:
    """Call `function` with `argument`, and return the elapsed seconds and its result."""
    start_time = time.perf_counter()
    result = function(argument)
    return CallTiming(time.perf_counter() - start_time, result)


def measure_latency[Clip](
    process_batch: Callable[[Sequence[Clip]], object], clips: Sequence[Clip]
) -> int | None:
    """Return the median milliseconds of `process_batch` on one clip, or None without `clips`."""
    if not clips:
        return None
    durations = [time_call(process_batch, [clip]).seconds for clip in clips]
    return round(1000 * statistics.median(durations))


def measure_process(
    arguments: Sequence[object], environment: Mapping[str, str] | None = None
) -> ProcessMeasurement:
    """Run Python in a new process, and measure it.

    Args:
        arguments: The interpreter's arguments, each of which is converted to a string.
        environment: Variables to add to those of this process.

    Returns:
        The output, duration and peak memory of the process.

    Raises:
        AgeRouterError: If the process fails.
    """
    command_arguments = [str(argument) for argument in arguments]
    start_time = time.monotonic()
    process = subprocess.run(
        [sys.executable, "-c", LAUNCHER_CODE, sys.executable, *command_arguments],
        capture_output=True,
        encoding="utf-8",
        env={**os.environ, **(environment or {})},
    )
    if process.returncode:
        last_error_line = process.stderr.strip().rpartition("\n")[2]
        cause = last_error_line or "the process was killed, possibly for lack of memory"
        raise AgeRouterError(f"python {' '.join(command_arguments[:3])} failed: {cause}")
    output, _, max_rss = process.stdout.rstrip().rpartition("\n")
    bytes_per_rss_unit = 1 if sys.platform == "darwin" else 1024
    peak_megabytes = round(int(max_rss) * bytes_per_rss_unit / 1e6)
    return ProcessMeasurement(output, time.monotonic() - start_time, peak_megabytes)


def describe_machine(thread_count: int, device: str, *packages: str) -> str:
    """Return the sentence that ends a table's title.

    Args:
        thread_count: The number of CPU threads in use.
        device: The name of the device.
        *packages: Packages whose versions are listed, if installed, after agerouter's and torch's.

    Returns:
        The device, the processor, any limit on its instruction set, and the versions.
    """
    processor = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    limits = [
        f"{name}={os.environ[name]}" for name in INSTRUCTION_SET_VARIABLES if name in os.environ
    ]
    if limits:
        processor += f", limited by {' '.join(limits)}"
    versions = []
    for package in dict.fromkeys(("agerouter", "torch", *packages)):
        with suppress(PackageNotFoundError):
            versions.append(f"{package} {version(package)}")
    return f"Device {device}; {thread_count} threads of {processor}; {', '.join(versions)}."


def format_ratio(ratio: float) -> str:
    """Format `ratio` with two decimals, because a table's default of one is too coarse."""
    return f"{ratio:.2f}"
