"""Conversion of live audio, from a caller or a pipe, to 16 kHz mono."""

import io
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import av
import numpy as np
from numpy.typing import ArrayLike, NDArray

from agerouter.audio.files import open_container
from agerouter.audio.samples import (
    MAX_CHANNEL_COUNT,
    check_sample_rate,
    convert_to_float,
    convert_to_frames,
    is_antiphase,
)
from agerouter.errors import AudioError
from agerouter.types.span import SAMPLE_RATE, Samples

CONTAINER_SIGNATURES = (
    b"RIFF", b"RF64", b"OggS", b"fLaC", b"ID3", b"\x1aE\xdf\xa3", b"FORM", b".snd", b"#!AMR",
)  # fmt: skip
PROBE_BYTES = 4096  # This is 0.13 s of 16 kHz PCM, and several frames of AAC or MP3.
PROBE_PACKET_COUNT = 3
PIPE_READ_BYTES = 1 << 15
# Without these options, FFmpeg would buffer seconds of audio before it returns a frame.
LOW_LATENCY_OPTIONS = {"probesize": "32", "analyzeduration": "1", "max_probe_packets": "1"}
# One quiet block does not reveal its bit depth, so the type sets it. A list of integers is 16-bit.
FULL_SCALE_BY_DTYPE = {np.dtype(np.int32): 2**31, np.dtype(np.int64): 2**15}


class LiveAudioConverter:
    """A stateful converter of consecutive audio blocks to 16 kHz mono float32.

    Args:
        sample_rate: The sample rate of the blocks in Hz.

    Raises:
        AudioError: `sample_rate` is implausible.
    """

    def __init__(self, sample_rate: float) -> None:
        check_sample_rate(sample_rate)
        self._sample_rate = round(sample_rate)
        self._partial_sample = b""
        self._resampler = av.AudioResampler(format="flt", layout="mono", rate=SAMPLE_RATE)
        # The covariance of the channels decays with a time constant of one second.
        self._covariance = np.zeros((0, 0))

    def __call__(self, block: ArrayLike | bytes) -> Samples:
        """Convert the next block.

        Args:
            block: Bytes of 16-bit mono PCM, or an array shaped (samples,) or (samples, channels).

        Returns:
            The converted samples that are available so far, which may be none.

        Raises:
            AudioError: `block` has an invalid type or shape, or non-finite samples.
        """
        if isinstance(block, bytes | bytearray | memoryview):
            block = self._decode_pcm(bytes(block))
        array = np.asarray(block)
        if array.dtype.kind not in "fiu" or array.ndim not in (1, 2):
            raise AudioError(
                "live audio must be 16-bit bytes, or numbers shaped (samples, channels)"
            )
        if not array.size:
            return np.zeros(0, np.float32)
        if array.dtype in FULL_SCALE_BY_DTYPE:
            array = array / FULL_SCALE_BY_DTYPE[array.dtype]
        samples = convert_to_float(array)
        if samples.ndim == 2:
            if samples.shape[1] > MAX_CHANNEL_COUNT:
                samples = samples.T
            samples = self._mix_channels(samples)
        if not np.isfinite(samples).all():
            raise AudioError(
                "live audio contains NaN or infinite samples; fix the step that produced it"
            )
        if self._sample_rate == SAMPLE_RATE:
            return samples
        return self._resample_block(samples)

    def _decode_pcm(self, content: bytes) -> NDArray[np.int16]:
        """Decode the complete samples, and keep an odd last byte for the next block."""
        content = self._partial_sample + content
        sample_count = len(content) // 2
        self._partial_sample = content[2 * sample_count :]
        return np.frombuffer(content, "<i2", sample_count)

    def _mix_channels(self, block: Samples) -> Samples:
        """Average the channels of `block`, inverting any that would cancel the loudest.

        `mix_down` cannot be used, because a live block may be too short to show a correlation, and
        the number of active channels is known only at the end of a recording.
        """
        covariance = np.nan_to_num(block.T.astype(np.float64) @ block)
        if covariance.shape == self._covariance.shape:
            covariance += self._covariance * np.exp(-len(block) / self._sample_rate)
        self._covariance = covariance
        norms = np.sqrt(covariance.diagonal())
        loudest_channel = norms.argmax()
        is_inverted = is_antiphase(covariance[loudest_channel], norms[loudest_channel], norms)
        # The first channel always keeps its polarity.
        signs = np.where(is_inverted == is_inverted[0], 1, -1).astype(np.float32)
        return (block * signs).mean(axis=1)

    def _resample_block(self, samples: Samples) -> Samples:
        output_blocks: list[NDArray[Any]] = [np.zeros(0, np.float32)]
        for input_frame in convert_to_frames(samples, self._sample_rate):
            for output_frame in self._resampler.resample(input_frame):
                output_blocks.append(output_frame.to_ndarray()[0])
        return np.concatenate(output_blocks)


def read_pipe(pipe: io.BufferedReader, sample_rate: int) -> Iterator[Samples]:
    """Yield 16 kHz mono blocks as soon as their data arrives on `pipe`.

    Args:
        pipe: A stream in a streamable container, a raw AAC or MP3 bitstream, or 16-bit mono PCM.
        sample_rate: The sample rate in Hz, which applies only to headerless PCM.

    Raises:
        AudioError: The stream is MP4, or cannot be decoded.
    """
    head = pipe.read(PROBE_BYTES)
    unread_head = io.BytesIO(head)

    def read_bytes(size: int = PIPE_READ_BYTES) -> bytes:
        return unread_head.read(size) or pipe.read1(size)

    if head[4:8] == b"ftyp":
        raise AudioError("the live audio is MP4, which cannot be streamed; send it as WAV")
    bitstream_format = _detect_bitstream_format(head)
    if not bitstream_format and not head.startswith(CONTAINER_SIGNATURES):
        yield from map(LiveAudioConverter(sample_rate), iter(read_bytes, b""))
        return
    file: Any = SimpleNamespace(read=read_bytes)
    try:
        with open_container(file, bitstream_format, **LOW_LATENCY_OPTIONS) as container:
            resampler = av.AudioResampler(format="flt", rate=SAMPLE_RATE)
            convert_block = LiveAudioConverter(SAMPLE_RATE)
            for input_frame in container.decode(audio=0):
                input_frame.pts = None
                for frame in resampler.resample(input_frame):
                    yield convert_block(frame.to_ndarray().reshape(frame.samples, -1))
    except (av.FFmpegError, IndexError) as error:
        raise AudioError(f"the live audio cannot be decoded ({error}); send it as WAV") from None


def _detect_bitstream_format(head: bytes) -> str | None:
    """Return "aac" or "mp3" if `head` starts with frames of that codec, which have no container.

    PCM can begin with the same sync bytes, so the frames must be consecutive and decodable.
    """
    if len(head) < 2 or head[0] != 0xFF or head[1] < 0xE0:
        return None
    layer_bits = head[1] & 0x06
    codec_name = "mp3" if layer_bits else "aac"
    codec: Any = av.CodecContext.create(codec_name, "r")
    packets = codec.parse(head)[:PROBE_PACKET_COUNT]
    try:
        is_valid = len(packets) > 1 and all(codec.decode(packet) for packet in packets)
    except av.FFmpegError:
        return None
    return codec_name if is_valid else None
