"""Start `agerouter serve`, and time short requests while it processes long ones."""

import http.client
import json
import os
import re
import select
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from urllib3 import encode_multipart_formdata

from agerouter.corpus import Utterance
from agerouter.errors import AgeRouterError
from agerouter.experiments.benchmarks.context import BenchmarkContext
from agerouter.experiments.benchmarks.processes import build_command_arguments, build_environment
from agerouter.experiments.benchmarks.tables import render_benchmark_table
from agerouter.experiments.benchmarks.workloads import build_long_workload, build_short_workload
from agerouter.experiments.clips import TYPICAL_CLIP_SECONDS
from agerouter.experiments.measurement import format_ratio, time_call

LONG_REQUEST_COUNT = 4  # concurrent requests
MAX_LONG_REQUEST_MINUTES = 5


@dataclass(frozen=True)
class BenchmarkClient:
    """Sends transcription requests to the local server on `port`."""

    port: int

    def transcribe_clip(self, clip: Utterance) -> str:
        """Return the server's text for `clip`, or raise AgeRouterError if it returns an error."""
        with closing(self._send_request(clip)) as connection:
            response = json.load(connection.getresponse())
        if "error" in response:
            raise AgeRouterError(f"the server refused {clip.audio}: {response['error']['message']}")
        return response["text"]

    def measure_latency(self, clip: Utterance) -> float:
        """Return the milliseconds from the request for `clip` to its response."""
        return 1000 * time_call(self.transcribe_clip, clip).seconds

    @contextmanager
    def open_requests(self, clips: Sequence[Utterance]) -> Iterator[list[socket.socket]]:
        """Upload `clips` and yield their sockets, which are closed without reading a response."""
        with ExitStack() as stack:
            yield [stack.enter_context(closing(self._send_request(clip))).sock for clip in clips]

    def _send_request(self, clip: Utterance) -> http.client.HTTPConnection:
        form = {"model": "agerouter", "file": (clip.audio.name, clip.audio.read_bytes())}
        body, content_type = encode_multipart_formdata(form)  # type: ignore[arg-type]
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        connection.request("POST", "/v1/audio/transcriptions", body, {"Content-Type": content_type})
        return connection


@contextmanager
def start_server_process(context: BenchmarkContext) -> Iterator[BenchmarkClient]:
    """Run `agerouter serve` on a free port, until the block ends.

    Args:
        context: Gives the bundle, the device and the thread count.

    Yields:
        A client of the server, once it accepts requests.

    Raises:
        AgeRouterError: If the server exits before that.
    """
    command = [sys.executable, *build_command_arguments(context, "serve"), "--port", "0"]
    environment = os.environ | build_environment(context) | {"AGEROUTER_API_KEY": ""}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            log_line = ""
            for log_line in process.stderr or []:
                address_match = re.search(r"serving at \S+:(\d+)", log_line)
                if address_match:
                    yield BenchmarkClient(port=int(address_match[1]))
                    return
            raise AgeRouterError(f"the server did not start: {log_line.strip()}")
        finally:
            process.kill()


def benchmark_server_latency(context: BenchmarkContext) -> str:
    """Report a short request's latency when idle, during long requests, and after aborted ones."""
    long_workload = build_long_workload(context, min(context.minutes, MAX_LONG_REQUEST_MINUTES))
    long_clips = long_workload.clips * LONG_REQUEST_COUNT
    short_clips = build_short_workload(context).latency_clips
    # This interval spreads the short requests over the processing stages of a long one.
    interval_seconds = long_workload.duration / 300
    with start_server_process(context) as client:
        for clip in short_clips:
            client.transcribe_clip(clip)  # the warm-up
        idle_latencies = [client.measure_latency(clip) for clip in short_clips]

        busy_latencies = []
        with client.open_requests(long_clips) as sockets:
            for clip in short_clips:
                finished_sockets, _, _ = select.select(sockets, [], [], interval_seconds)
                if not finished_sockets:
                    busy_latencies.append(client.measure_latency(clip))

        with client.open_requests(long_clips):
            time.sleep(interval_seconds)
        recovery_latencies = [client.measure_latency(clip) for clip in short_clips]

    latencies_by_condition = {
        "Alone": idle_latencies,
        f"Beside {LONG_REQUEST_COUNT} long requests": busy_latencies,
        f"After {LONG_REQUEST_COUNT} abandoned uploads": recovery_latencies,
    }
    idle_median = statistics.median(idle_latencies)
    rows = []
    for condition, latencies in latencies_by_condition.items():
        if latencies:
            median = statistics.median(latencies)
            slowdown = format_ratio(median / idle_median)
            rows.append([condition, len(latencies), round(median), round(max(latencies)), slowdown])
    title = (
        f"The server's answer to a clip of about {TYPICAL_CLIP_SECONDS:g} s, with no language "
        f"given. A long request is of {long_workload.duration / 60:.1f} minutes"
    )
    header = ["A short request", "Requests", "Median (ms)", "Slowest (ms)", "Median, times alone"]
    return render_benchmark_table(context, title, header, rows)
