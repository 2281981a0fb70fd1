"""`transcribe --live`: print the speech from a pipe while it is spoken."""

import queue
import shutil
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict

import numpy as np

from agerouter.audio.live import read_pipe
from agerouter.cli.output import print_record, print_result
from agerouter.errors import escape_unprintable
from agerouter.formats.whisper_result import format_speaker_label
from agerouter.pipeline.stream import Stream
from agerouter.types.span import Samples
from agerouter.types.transcript import Segment

MAX_QUEUED_BLOCK_COUNT = 64  # blocks of audio that are read ahead
ERASE_LINE = "\r\x1b[K"


def transcribe_live(
    stream: Stream, source: str, sample_rate: int, jsonl: bool, label_options: Sequence[str]
) -> None:
    """Feed `stream` from a pipe and print its segments, until the pipe ends or Ctrl-C is pressed.

    Args:
        stream: The open stream.
        source: The path of the pipe, or "-" for standard input.
        sample_rate: The rate in Hz of audio that has no header.
        jsonl: Whether to print each segment as JSON.
        label_options: The speaker labels to show.
    """
    with suppress(KeyboardInterrupt):  # the usual way to stop a microphone
        for samples in _read_available_audio(source, sample_rate):
            _print_segments(stream.feed(samples), jsonl, label_options)
    _print_segments(stream.close(), jsonl, label_options)


def _print_segments(segments: Sequence[Segment], jsonl: bool, label_options: Sequence[str]) -> None:
    """Print the final segments, and replace the previous partial result on standard error."""
    if jsonl:
        for segment in segments:
            print_record(asdict(segment))
        return
    if segments and sys.stderr.isatty():
        print(ERASE_LINE, end="", file=sys.stderr, flush=True)
    for segment in segments:
        if segment.final:
            label = format_speaker_label(segment, label_options)
            print_result(f"{label}: {segment.text}" if label else segment.text)
    partial_result = " ".join(segment.text for segment in segments if not segment.final)
    if partial_result:
        width = shutil.get_terminal_size().columns - 1
        print(escape_unprintable(partial_result)[-width:], end="", file=sys.stderr, flush=True)


def _read_available_audio(source: str, sample_rate: int) -> Iterator[Samples]:
    """Yield all the audio that has arrived since the previous yield.

    A slow machine thus decodes fewer partial results, and keeps up with real time.
    """
    # The last item is None at the end of the pipe, or the reader thread's exception.
    block_queue = queue.Queue[Samples | Exception | None](MAX_QUEUED_BLOCK_COUNT)

    def read_blocks() -> None:
        try:
            is_stdin = source == "-"
            file = sys.stdin.fileno() if is_stdin else source
            with open(file, "rb", closefd=not is_stdin) as pipe:
                for samples in read_pipe(pipe, sample_rate):
                    block_queue.put(samples)
            block_queue.put(None)
        except Exception as error:
            block_queue.put(error)

    threading.Thread(target=read_blocks, daemon=True).start()
    while True:
        item_count = max(1, block_queue.qsize())
        items = [block_queue.get() for _ in range(item_count)]
        blocks = [item for item in items if isinstance(item, np.ndarray)]
        if blocks:
            yield np.concatenate(blocks)
        if isinstance(items[-1], Exception):
            raise items[-1]
        if items[-1] is None:
            return
