"""Conversion to the package's audio format (16 kHz mono float32 in [-1, 1]), and measurements."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import av
import numpy as np
from numpy.typing import ArrayLike, NDArray

from agerouter.errors import AudioError
from agerouter.parallel import check_preemption
from agerouter.types.span import SAMPLE_RATE, Samples

MIN_SAMPLE_RATE = 1_000  # Hz
MAX_SAMPLE_RATE = 768_000  # Hz
MAX_DURATION_HOURS = 6
MAX_CHANNEL_COUNT = 64
INPUT_FRAME_SECONDS = 10  # This is the length of the frames that are passed to FFmpeg.
POLARITY_BLOCK_SAMPLES = SAMPLE_RATE // 2
MAX_ANTIPHASE_CORRELATION = -0.5  # Two channels with a lower correlation cancel when added.
MIN_ACTIVE_POWER_RATIO = 1e-3  # A channel 30 dB below the loudest does not attenuate the mix.


def get_duration(samples: Samples) -> float:
    """Return the duration of `samples` in seconds."""
    return len(samples) / SAMPLE_RATE


def compute_rms(samples: Samples) -> float:
    """Return the root mean square of `samples`, or 0 if there are none."""
    if not samples.size:
        return 0.0
    return float(np.sqrt(np.mean(np.square(samples), dtype=np.float64)))


def compute_audio_digest(samples: Samples) -> str:
    """Return a digest that identifies a recording by its samples, whatever its file name."""
    return hashlib.sha256(np.ascontiguousarray(samples).data).hexdigest()


def limit_peak(samples: Samples) -> Samples:
    """Scale `samples` down if they exceed full scale, because clipping would distort them."""
    peak = max(samples.max(), -samples.min())
    return samples / peak if peak > 1 else samples


def check_duration(duration: float) -> None:
    """Raise AudioError if `duration`, in seconds, exceeds MAX_DURATION_HOURS."""
    if duration > MAX_DURATION_HOURS * 3600:
        raise AudioError(
            f"longer than the limit of {MAX_DURATION_HOURS} hours; split the recording"
        )


def check_sample_rate(sample_rate: float) -> None:
    """Raise AudioError if the caller's `sample_rate`, in Hz, is implausible."""
    if not MIN_SAMPLE_RATE <= sample_rate <= MAX_SAMPLE_RATE:
        raise AudioError(f"sample rate {sample_rate} is not plausible; give it in Hz, like 44100")


def resample(samples: Samples, sample_rate: int, target_rate: int = SAMPLE_RATE) -> Samples:
    """Convert mono `samples` from `sample_rate` to `target_rate`, both in Hz."""
    if sample_rate == target_rate:
        return samples
    blocks = resample_frames(convert_to_frames(samples, sample_rate), target_rate)
    return np.concatenate([samples[:0], *(block[:, 0] for block in blocks)])


def change_speed(samples: Samples, factor: float) -> Samples:
    """Multiply the tempo, pitch and formants by `factor`. Above 1, the vocal tract seems short."""
    return resample(samples, 100 * round(SAMPLE_RATE * factor / 100))


def resample_frames(
    frames: Iterable[av.AudioFrame], target_rate: int = SAMPLE_RATE, layout: str | None = None
) -> Iterator[Samples]:
    """Resample PyAV frames.

    Args:
        frames: Consecutive frames with the same sample rate, channel layout and sample format.
        target_rate: The output's sample rate in Hz.
        layout: The output's FFmpeg channel layout, or None to keep that of `frames`.

    Yields:
        Blocks of up to one second, shaped (samples, channels).
    """
    resampler = av.AudioResampler(
        format="flt", layout=layout, rate=target_rate, frame_size=target_rate
    )
    for frame in frames:
        frame.pts = None  # A corrupt timestamp must not stop the resampler.
        yield from map(_convert_to_block, resampler.resample(frame))
    yield from map(_convert_to_block, resampler.resample(None))


def _convert_to_block(frame: av.AudioFrame) -> Samples:
    return np.asarray(frame.to_ndarray(), np.float32).reshape(frame.samples, -1)


def convert_to_frames(samples: Samples, sample_rate: int) -> Iterator[av.AudioFrame]:
    """Yield mono `samples`, recorded at `sample_rate` Hz, as PyAV frames."""
    frame_length = INPUT_FRAME_SECONDS * sample_rate
    for start in range(0, len(samples), frame_length):
        block = np.ascontiguousarray(samples[None, start : start + frame_length])
        frame = av.AudioFrame.from_ndarray(block, format="flt", layout="mono")
        frame.sample_rate = sample_rate
        yield frame


def convert_array(audio: ArrayLike, sample_rate: float) -> Samples:
    """Convert a caller's array to float32 at SAMPLE_RATE.

    Args:
        audio: Integer or float samples. Of two axes, the shorter one is the channel axis.
        sample_rate: The sample rate of `audio` in Hz.

    Returns:
        The samples, shaped (samples, channels).

    Raises:
        AudioError: The type, shape, duration or sample rate is invalid.
    """
    try:
        array = np.asarray(audio)
    except (TypeError, ValueError):
        raise AudioError("is not an array; give a path, a file object or numbers") from None
    if array.dtype.kind not in "fiu":
        raise AudioError(f"contains {array.dtype} values; give a path, a file object or numbers")
    if not array.size:
        raise AudioError("contains no samples")
    if array.ndim not in (1, 2) or (array.ndim == 2 and min(array.shape) > MAX_CHANNEL_COUNT):
        raise AudioError(f"has shape {array.shape}; give (samples,) or (samples, channels)")
    check_sample_rate(sample_rate)
    channels = np.atleast_2d(array)
    if channels.shape[0] > channels.shape[1]:
        channels = channels.T
    integer_rate = round(sample_rate)
    check_duration(channels.shape[1] / integer_rate)
    resampled_channels = [resample(channel, integer_rate) for channel in convert_to_float(channels)]
    return np.stack(resampled_channels, axis=1)


def convert_to_float(array: NDArray[np.number]) -> Samples:
    """Convert `array` to float32, mapping the full scale of integer PCM to [-1, 1]."""
    values = array.astype(np.float32)
    if array.dtype.kind == "f":
        return values
    bit_depth = 8 * array.dtype.itemsize
    if array.dtype.kind == "u":
        return values / 2 ** (bit_depth - 1) - 1
    if bit_depth > 16:
        # Wide integers often hold narrow samples: a list of 16-bit values becomes int64.
        peak = np.abs(values).max()
        bit_depth = next((bits for bits in (16, 24, 32) if peak <= 2 ** (bits - 1)), bit_depth)
    return values / 2 ** (bit_depth - 1)


def is_antiphase(dot_product: Any, first_norm: Any, second_norm: Any) -> Any:
    """Return whether two signals with this dot product and these norms cancel when added.

    The arguments are scalars, or arrays that are compared elementwise.
    """
    return dot_product < MAX_ANTIPHASE_CORRELATION * first_norm * second_norm


def mix_down(blocks: Iterable[Samples]) -> Samples:
    """Average the active channels of consecutive blocks, with memory only for the result.

    Args:
        blocks: Blocks shaped (samples, channels). The channel count may change between blocks.

    Returns:
        The concatenated mono samples.
    """
    mono_buffer = bytearray()
    for _, same_layout_blocks in itertools.groupby(blocks, lambda block: block.shape[1]):
        start_offset = len(mono_buffer)
        channel_energies = np.zeros(1)
        for block in same_layout_blocks:
            check_preemption()
            mono_buffer += _sum_channels(block).tobytes()
            block_energies = np.array([channel @ channel for channel in block.T])
            channel_energies = channel_energies + block_energies
        is_active = channel_energies >= MIN_ACTIVE_POWER_RATIO * channel_energies.max()
        active_count = int(np.sum(is_active))
        # The view must stay a temporary, because a bytearray with a live view cannot grow.
        np.frombuffer(mono_buffer, np.float32, offset=start_offset)[:] /= max(1, active_count)
    return np.frombuffer(mono_buffer, np.float32)


def _sum_channels(block: Samples) -> Samples:
    """Sum the channels of `block`, inverting each one wherever it would cancel the partial sum."""
    mono = block[:, 0].copy()
    for start in range(0, len(block), POLARITY_BLOCK_SAMPLES):
        end = start + POLARITY_BLOCK_SAMPLES
        partial_sum = mono[start:end]
        for channel in block[start:end, 1:].T:
            dot_product = partial_sum @ channel
            if is_antiphase(dot_product, np.linalg.norm(partial_sum), np.linalg.norm(channel)):
                partial_sum -= channel
            else:
                partial_sum += channel
    return mono
