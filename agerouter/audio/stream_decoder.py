"""Decoding of a container's audio stream onto a player's timeline, despite gaps and corruption."""

import itertools
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import BinaryIO, NamedTuple

import av
import numpy as np

from agerouter.audio.packets import MAX_FRAME_BYTES, estimate_timestamps, mark_skipped_data
from agerouter.audio.samples import (
    MAX_SAMPLE_RATE,
    MIN_SAMPLE_RATE,
    check_duration,
    resample_frames,
)
from agerouter.errors import AudioError
from agerouter.types.span import SAMPLE_RATE, Samples, Span

# This much is decoded before the requested span, so that the codec and the resampler settle.
PREROLL_SECONDS = 1.0
# In an intact file, the timestamps may differ from the sample count by this much.
MAX_JITTER_SECONDS = 0.1
# A timestamp that jumps back by more than this marks the start of a concatenated file.
MIN_TIMESTAMP_RESET_SECONDS = 1.0
# The total silence that is inserted for gaps is limited, because a tiny file can declare any gap.
MAX_GAP_MINUTES = 60
# This is shorter than any packet, and longer than the rounding error of a timestamp.
MIN_CORRUPT_SECONDS = 0.005
# Lossy codecs overshoot full scale, but only corrupt data decodes to more than this.
MAX_VALID_AMPLITUDE = 8.0
MAX_DEMUX_ATTEMPTS = 1000
# In these formats timestamps count samples from zero, so they jump only where data is lost.
SAMPLE_COUNTING_FORMATS = ("flac", "ogg")
# Such a stream that starts later than this was cut from a broadcast, and has lost no data.
MAX_LOST_START_SECONDS = 10.0
MPEGTS_TIMESTAMP_PERIOD = 2**33  # ticks
REEXPORT_ADVICE = "export it again as WAV, FLAC or MP3"
ENTIRE_FILE = Span(0.0, math.inf)


@dataclass
class AudioReadOptions:
    """The parameters of one read of a file, and the corruption that it finds.

    Attributes:
        span: The part to decode, in seconds of the file.
        downmix_surround: Whether surround sound is decoded as one channel.
        corrupt_spans: The decoder appends the corrupt parts here, in seconds of the file.
    """

    span: Span = ENTIRE_FILE
    downmix_surround: bool = True
    corrupt_spans: list[Span] = field(default_factory=list)


class _DecodedFrame(NamedTuple):
    time: float  # The frame's timestamp in seconds, or NaN if it has none.
    frame: av.AudioFrame | None  # None marks the end of the stream.
    follows_corruption: bool


class _PositionedFrame(NamedTuple):
    run_start: float  # The time at which the run of contiguous frames that includes it starts.
    frame: av.AudioFrame


class AudioStreamDecoder:
    """A decoder of the default audio stream, which yields silence for missing or corrupt data.

    Args:
        file: The seekable file that `container` reads.
        container: An open container with at least one audio stream.
        options: The span to decode, and the list that receives the corrupt spans.
    """

    def __init__(
        self, file: BinaryIO, container: av.container.InputContainer, options: AudioReadOptions
    ) -> None:
        self._file = file
        self._container = container
        self._options = options
        self._format_name = container.format.name.split(",")[0]
        self._stream = _select_default_stream(container)
        self._tick_seconds = float(self._stream.time_base or 1)
        self._preroll_start = max(0.0, options.span.start - PREROLL_SECONDS)

        # The origin is the timestamp that a player shows as 0:00.
        self._origin_ticks = round((container.start_time or 0) / av.time_base / self._tick_seconds)
        is_early_origin = self._origin_ticks * self._tick_seconds < MAX_LOST_START_SECONDS
        if self._format_name in SAMPLE_COUNTING_FORMATS and is_early_origin:
            self._origin_ticks = 0
        start_delay = self._convert_to_seconds(self._stream.start_time)
        if start_delay <= MAX_JITTER_SECONDS:
            self._origin_ticks += round(start_delay / self._tick_seconds)

    def decode_blocks(self) -> Iterator[Samples]:
        """Yield the requested span as blocks at SAMPLE_RATE, shaped (samples, channels).

        Raises:
            AudioError: The stream has no decodable frame, or exceeds a limit.
        """
        # Adding half a sample makes the truncation below round to the nearest sample.
        start_position = self._options.span.start * SAMPLE_RATE + 0.5
        end_position = self._options.span.end * SAMPLE_RATE + 0.5
        for position, block in self._generate_positioned_blocks():
            start_index = int(max(0, start_position - position))
            end_index = int(min(end_position - position, len(block)))
            selected_samples = block[start_index:end_index]
            if len(selected_samples):
                yield selected_samples
            if end_position - position - len(block) < 1:
                return

    def _generate_positioned_blocks(self) -> Iterator[tuple[float, Samples]]:
        """Yield each block's position, in samples from the start of the file, and the block."""
        span = self._options.span
        position = None
        total_gap_length = 0
        # A run ends at a gap, and where a concatenated file changes its rate, layout or format.
        for run_key, run in itertools.groupby(self._generate_positioned_frames(), _get_run_key):
            run_start, sample_rate, layout, _ = run_key
            if not MIN_SAMPLE_RATE <= sample_rate <= MAX_SAMPLE_RATE:
                raise AudioError(
                    f"a sample rate of {sample_rate} Hz is not plausible; {REEXPORT_ADVICE}"
                )
            if position is None:
                position = min(run_start, span.start) * SAMPLE_RATE
            gap_end = min(run_start, span.end + PREROLL_SECONDS)
            gap_length = max(0, round(gap_end * SAMPLE_RATE - position))
            total_gap_length += gap_length
            if total_gap_length > MAX_GAP_MINUTES * 60 * SAMPLE_RATE:
                raise AudioError(
                    f"its timestamps jump to {run_start:.0f} s, past the limit of "
                    f"{MAX_GAP_MINUTES} minutes without audio; {REEXPORT_ADVICE}"
                )
            for block in self._generate_run_blocks(run, layout, gap_length):
                check_duration((position + len(block)) / SAMPLE_RATE - self._preroll_start)
                self._sanitize_samples(block, position)
                yield position, block
                position += len(block)
        if position is None and not self._preroll_start:
            raise AudioError("the file contains no readable sound; record or copy it again")

    def _generate_run_blocks(
        self, run: Iterable[_PositionedFrame], layout: av.AudioLayout, gap_length: int
    ) -> Iterator[Samples]:
        """Yield `gap_length` samples of silence, and then the resampled frames of `run`."""
        channel_names = [channel.name for channel in layout.channels]
        is_surround = len(channel_names) > 2 and "FL" in channel_names
        is_downmixed = self._options.downmix_surround and is_surround
        channel_count = 1 if is_downmixed else len(channel_names)
        silent_second = np.zeros((SAMPLE_RATE, channel_count), np.float32)
        for remaining_length in range(gap_length, 0, -SAMPLE_RATE):
            yield silent_second[:remaining_length]
        frames = (positioned_frame.frame for positioned_frame in run)
        yield from resample_frames(frames, layout="mono" if is_downmixed else None)

    def _sanitize_samples(self, block: Samples, position: float) -> None:
        """Zero a corrupt burst in place, because peak scaling would attenuate the recording."""
        codec = self._stream.codec_context.codec
        # Both comparisons with an amplitude are false for NaN, which thus counts as corrupt.
        if not codec.lossy or codec.lossless or np.abs(block).max() <= MAX_VALID_AMPLITUDE:
            return
        is_in_range = (np.abs(block) <= 1).all(axis=1)
        first_index, last_index = np.flatnonzero(~is_in_range)[[0, -1]].tolist()
        block[first_index : last_index + 1] = 0
        start = (position + first_index) / SAMPLE_RATE
        end = (position + last_index) / SAMPLE_RATE
        self._options.corrupt_spans.append(Span(start, end))

    def _generate_positioned_frames(self) -> Iterator[_PositionedFrame]:
        """Compare the timestamps with the sample count, and start a new run after each gap."""
        run_start = self._preroll_start
        expected_time = self._preroll_start
        timestamp_offset = 0.0  # This compensates for the timestamp resets of concatenated files.
        end_time = 0.0
        is_first_after_seek = bool(self._preroll_start)
        for current, following in itertools.pairwise(self._decode_frames()):
            time, frame, follows_corruption = current
            assert frame is not None
            end_time = following.time
            # A timestamp that exceeds the next frame's is itself corrupt, and is ignored.
            is_time_corrupt = following.frame is not None and following.time < time
            if is_first_after_seek and time <= self._options.span.start:
                run_start = time
                expected_time = time
            elif abs(time - expected_time) <= MAX_JITTER_SECONDS and not follows_corruption:
                timestamp_offset = 0.0
            elif not is_time_corrupt:
                delay = time + timestamp_offset - expected_time
                min_gap = MIN_CORRUPT_SECONDS if follows_corruption else MAX_JITTER_SECONDS
                if delay < -MIN_TIMESTAMP_RESET_SECONDS:
                    timestamp_offset -= delay
                elif delay > min_gap:
                    gap = Span(expected_time, expected_time + delay)
                    if follows_corruption or self._is_data_loss(gap):
                        self._options.corrupt_spans.append(gap)
                    run_start = gap.end
                    expected_time = gap.end
            is_first_after_seek = False
            expected_time += frame.samples / frame.sample_rate
            yield _PositionedFrame(run_start, frame)
        if end_time + timestamp_offset - expected_time > MAX_JITTER_SECONDS:
            self._options.corrupt_spans.append(Span(expected_time, end_time + timestamp_offset))

    def _is_data_loss(self, gap: Span) -> bool:
        """Return whether the format cannot represent `gap` in an intact file."""
        if self._format_name in SAMPLE_COUNTING_FORMATS:
            return True
        return self._format_name == "mpegts" and gap.start != 0

    def _decode_frames(self) -> Iterator[_DecodedFrame]:
        """Yield each decodable frame, and then an end marker with the expected end time, or 0."""
        end_time = self._get_declared_end_time()
        follows_corruption = False
        for packet in self._seek_packets():
            try:
                frames = packet.decode()
            except av.FFmpegError:  # PyAV's own frame iterator would stop here.
                frames = []
                follows_corruption = True
            if packet.is_corrupt:
                follows_corruption = True
            if follows_corruption:
                packet_end = self._convert_to_seconds(packet.pts) + self._get_duration(packet)
                end_time = max(end_time, packet_end)
            for frame in frames:
                assert isinstance(frame, av.AudioFrame)
                yield _DecodedFrame(self._convert_to_seconds(frame.pts), frame, follows_corruption)
                follows_corruption = False
        yield _DecodedFrame(end_time, None, False)

    def _get_declared_end_time(self) -> float:
        """Return the end time in the header, or 0 for a format in which it is unreliable."""
        if self._format_name in ("flac", "mov", "ogg"):
            return (self._stream.duration or 0) * self._tick_seconds
        if self._format_name == "matroska" and len(self._container.streams) == 1:
            container_seconds = (self._container.duration or 0) / av.time_base
            return container_seconds - self._origin_ticks * self._tick_seconds
        return 0.0

    def _get_duration(self, packet: av.Packet) -> float:
        return (packet.duration or 0) * self._tick_seconds

    def _convert_to_seconds(self, timestamp: int | None) -> float:
        if timestamp is None:
            return math.nan
        ticks = timestamp - self._origin_ticks
        if self._format_name == "mpegts":  # Its 33-bit timestamps wrap around.
            half_period = MPEGTS_TIMESTAMP_PERIOD // 2
            ticks = (ticks + half_period) % MPEGTS_TIMESTAMP_PERIOD - half_period
        return ticks * self._tick_seconds

    def _seek_packets(self) -> Iterator[av.Packet]:
        """Return the packets from the start of the preroll, by seeking or else by scanning."""
        packets = self._read_packets()
        if not self._preroll_start:
            return packets
        head_packet = next(packets)
        packets = itertools.chain([head_packet], packets)
        bit_rate = self._stream.codec_context.bit_rate or 0
        expected_size = self._get_duration(head_packet) * bit_rate / 8
        is_constant_rate = self._format_name == "mp3" and abs(expected_size - head_packet.size) < 2
        # In a raw bitstream, a seek loses the duration of any corrupt data that it passes. Only
        # with a constant bit rate does the byte offset reveal that loss.
        if self._format_name in MAX_FRAME_BYTES and not is_constant_rate:
            return self._skip_to_preroll(packets)

        with suppress(av.FFmpegError):
            target_ticks = self._origin_ticks + int(self._preroll_start / self._tick_seconds)
            self._container.seek(target_ticks, stream=self._stream)
            packets = self._read_packets()
            first_packet = next(packets)
            time = self._convert_to_seconds(first_packet.pts)
            has_lost_time = False
            if is_constant_rate:
                byte_offset = (first_packet.pos or 0) - (head_packet.pos or 0)
                has_lost_time = byte_offset * 8 / bit_rate - time > MAX_JITTER_SECONDS
            # Near corrupt data, a seek can overshoot its target.
            if time <= self._options.span.start and not has_lost_time:
                return itertools.chain([first_packet], packets)
        self._container.seek(self._origin_ticks, stream=self._stream)
        return self._skip_to_preroll(self._read_packets())

    def _skip_to_preroll(self, packets: Iterator[av.Packet]) -> Iterator[av.Packet]:
        """Discard the `packets` before the one that contains the start of the preroll."""
        previous_packets: list[av.Packet] = []
        for packet in packets:
            if self._convert_to_seconds(packet.pts) > self._preroll_start:
                return itertools.chain(previous_packets, [packet], packets)
            previous_packets = [packet]
        return iter(previous_packets)

    def _read_packets(self) -> Iterator[av.Packet]:
        """Return the stream's packets from the current position, with corruption marked."""
        if self._format_name == "matroska":
            return mark_skipped_data(self._demux_streams(), self._stream)
        packets = self._demux_streams(self._stream)
        if self._format_name not in MAX_FRAME_BYTES:
            return packets
        file_content = None
        if self._format_name == "aac":  # Its demuxer silently drops corrupt data.
            file_offset = self._file.tell()
            self._file.seek(0)
            file_content = self._file.read()
            self._file.seek(file_offset)
        return estimate_timestamps(packets, MAX_FRAME_BYTES[self._format_name], file_content)

    def _demux_streams(self, *streams: av.AudioStream) -> Iterator[av.Packet]:
        """Yield the packets of `streams`, or of all streams, and resume after invalid data."""
        for _ in range(MAX_DEMUX_ATTEMPTS):
            with suppress(av.InvalidDataError):
                yield from self._container.demux(*streams)
                return
        raise AudioError(f"too damaged to read; {REEXPORT_ADVICE}")


def _select_default_stream(container: av.container.InputContainer) -> av.AudioStream:
    for stream in container.streams.audio:
        if stream.disposition & av.stream.Disposition.default:
            return stream
    return container.streams.audio[0]


def _get_run_key(positioned_frame: _PositionedFrame) -> tuple[float, int, av.AudioLayout, str]:
    run_start, frame = positioned_frame
    return run_start, frame.sample_rate, frame.layout, frame.format.name
