"""Voice activity detection (VAD) with the Silero model."""

import functools
import os
from dataclasses import dataclass
from importlib.metadata import distribution
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import binary_opening, binary_propagation, maximum_filter1d, minimum_filter1d

from agerouter.audio.samples import compute_rms
from agerouter.parallel import check_preemption
from agerouter.types.span import SAMPLE_RATE, Samples, Span

TELEMETRY_VARIABLE = "ORT_DISABLE_TELEMETRY"
VAD_FRAME_SAMPLES = 512  # 32 ms
VAD_CONTEXT_SAMPLES = 64  # The model's input includes this many samples before each frame.
LSTM_STATE_SHAPE = (1, 1, 128)
FRAMES_PER_BLOCK = 512  # One call of the model processes a block.
# A speech region reaches SPEECH_THRESHOLD. It extends in both directions while the probability of
# speech is at least HYSTERESIS_THRESHOLD.
SPEECH_THRESHOLD = 0.5
HYSTERESIS_THRESHOLD = 0.3
MIN_SPEECH_FRAMES = 3  # A shorter detection is a click.
# A sound is stationary if its level varies by less than this ratio over this many frames.
MAX_STATIONARY_LEVEL_RATIO = 1.1
STATIONARITY_FRAME_COUNT = 5
MARGIN_FRAMES = 3  # This many frames are kept on each side of speech, for weak consonants.
TARGET_RMS = 0.05  # about -26 dBFS
MAX_GAIN = 1000.0
RUMBLE_CUTOFF_HZ = 150
RUMBLE_FILTER_TAPS = 401  # The filter delays the audio by 12.5 ms.
MAX_INT16_AMPLITUDE = 32767 / 32768  # A greater sample overflows in openSMILE.


@dataclass(frozen=True)
class SpeechMask:
    """The result of voice activity detection.

    Attributes:
        frames: Whether each frame of VAD_FRAME_SAMPLES samples contains speech.
    """

    frames: NDArray[np.bool_]

    @property
    def duration(self) -> float:
        """The total duration of speech in seconds."""
        return float(self.frames.sum()) * VAD_FRAME_SAMPLES / SAMPLE_RATE

    @property
    def span(self) -> Span:
        """The span from the first speech to the last. Without speech, this raises IndexError."""
        speech_indices = np.flatnonzero(self.frames)
        start = speech_indices[0] * VAD_FRAME_SAMPLES / SAMPLE_RATE
        end = (speech_indices[-1] + 1) * VAD_FRAME_SAMPLES / SAMPLE_RATE
        return Span(start, end)

    @property
    def regions(self) -> list[Span]:
        """The runs of consecutive speech frames."""
        edge_indices = np.flatnonzero(np.diff(self.frames, prepend=False, append=False))
        edge_times = edge_indices * VAD_FRAME_SAMPLES / SAMPLE_RATE
        return [Span(start, end) for start, end in edge_times.reshape(-1, 2).tolist()]

    def measure_duration_in(self, span: Span) -> float:
        """Return the duration of speech within `span`, in seconds."""
        start_index = round(span.start * SAMPLE_RATE / VAD_FRAME_SAMPLES)
        end_index = round(span.end * SAMPLE_RATE / VAD_FRAME_SAMPLES)
        return SpeechMask(self.frames[start_index:end_index]).duration

    def remove_silence(self, samples: Samples) -> Samples:
        """Return the speech in `samples`, with MARGIN_FRAMES on each side of every region."""
        frame_mask = maximum_filter1d(self.frames, 2 * MARGIN_FRAMES + 1)
        sample_mask = np.repeat(frame_mask, VAD_FRAME_SAMPLES)
        return samples[sample_mask[: len(samples)]]


class SileroVad:
    """The Silero model, with its recurrent state for consecutive blocks of one recording."""

    def __init__(self) -> None:
        self._hidden_state = np.zeros(LSTM_STATE_SHAPE, np.float32)
        self._cell_state = np.zeros(LSTM_STATE_SHAPE, np.float32)

    def __call__(self, block: Samples) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Score the next block.

        Args:
            block: VAD_CONTEXT_SAMPLES samples of the previous block, and then complete frames.

        Returns:
            Each frame's probability of speech, and each frame's standard deviation.
        """
        input_length = VAD_CONTEXT_SAMPLES + VAD_FRAME_SAMPLES
        frames = np.lib.stride_tricks.sliding_window_view(block, input_length)[::VAD_FRAME_SAMPLES]
        inputs = {
            "input": np.ascontiguousarray(frames),
            "h": self._hidden_state,
            "c": self._cell_state,
        }
        probabilities, self._hidden_state, self._cell_state = _load_session().run(None, inputs)
        return probabilities.ravel(), frames.std(axis=1)


class RumbleFilter:
    """A high-pass filter for consecutive blocks. Rumble would mask speech from the VAD."""

    def __init__(self) -> None:
        self._history = np.zeros(RUMBLE_FILTER_TAPS - 1, np.float32)

    def __call__(self, block: Samples) -> Samples:
        """Return the filtered `block`, which has the same length."""
        extended_block = np.concatenate([self._history, block])
        self._history = extended_block[-len(self._history) :].copy()
        return np.convolve(extended_block, _design_rumble_filter(), "valid")


@functools.cache
def _design_rumble_filter() -> Samples:
    """Return a windowed sinc. `scipy.signal` would add half a second to every command's start."""
    offsets = np.arange(RUMBLE_FILTER_TAPS) - RUMBLE_FILTER_TAPS // 2
    sinc = np.sinc(2 * RUMBLE_CUTOFF_HZ / SAMPLE_RATE * offsets)
    low_pass = sinc * np.hamming(RUMBLE_FILTER_TAPS)
    unit_impulse = np.where(offsets == 0, 1.0, 0.0)
    return (unit_impulse - low_pass / low_pass.sum()).astype(np.float32)


def find_speech(samples: Samples) -> SpeechMask:
    """Return which frames of the non-empty recording `samples` contain speech."""
    probabilities, levels = _score_frames(samples)
    # The model can mistake the onset of a hum for a vowel, but no voice has so constant a level.
    max_levels = maximum_filter1d(levels, STATIONARITY_FRAME_COUNT)
    min_levels = minimum_filter1d(levels, STATIONARITY_FRAME_COUNT)
    is_stationary = max_levels < MAX_STATIONARY_LEVEL_RATIO * min_levels
    is_confident = (probabilities >= SPEECH_THRESHOLD) & ~is_stationary
    is_seed = binary_opening(is_confident, np.ones(MIN_SPEECH_FRAMES, bool))
    return SpeechMask(binary_propagation(is_seed, mask=probabilities >= HYSTERESIS_THRESHOLD))


def _score_frames(samples: Samples) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Return each frame's probability of speech and its level, after loudness normalization."""
    score_block = SileroVad()
    remove_rumble = RumbleFilter()
    block_length = FRAMES_PER_BLOCK * VAD_FRAME_SAMPLES
    previous_samples = np.zeros(VAD_CONTEXT_SAMPLES, np.float32)
    probability_blocks = []
    level_blocks = []
    for start in range(0, len(samples), block_length):
        block = normalize_loudness(remove_rumble(samples[start : start + block_length]))
        padding_length = -len(block) % VAD_FRAME_SAMPLES
        model_input = np.pad(np.concatenate([previous_samples, block]), (0, padding_length))
        probabilities, levels = score_block(model_input)
        probability_blocks.append(probabilities)
        level_blocks.append(levels)
        previous_samples = block[-VAD_CONTEXT_SAMPLES:]
        check_preemption()
    return np.concatenate(probability_blocks), np.concatenate(level_blocks)


def normalize_loudness(samples: Samples) -> Samples:
    """Center `samples` and scale them to TARGET_RMS, so that gain does not reveal their source."""
    centered_samples = samples - samples.mean()
    gain = TARGET_RMS / max(compute_rms(centered_samples), TARGET_RMS / MAX_GAIN)
    return np.clip(centered_samples * gain, -1, MAX_INT16_AMPLITUDE)


def split_into_frames(samples: Samples) -> Samples:
    """Return a view of the complete frames of `samples`, shaped (frames, VAD_FRAME_SAMPLES)."""
    frame_count = len(samples) // VAD_FRAME_SAMPLES
    return samples[: frame_count * VAD_FRAME_SAMPLES].reshape(-1, VAD_FRAME_SAMPLES)


@functools.cache
def _load_session() -> Any:
    # ONNX Runtime sends telemetry unless this variable is set when it is imported.
    was_unset = TELEMETRY_VARIABLE not in os.environ
    os.environ.setdefault(TELEMETRY_VARIABLE, "1")
    try:
        import onnxruntime
    finally:
        if was_unset:
            os.environ.pop(TELEMETRY_VARIABLE, None)

    onnxruntime.disable_telemetry_events()
    # Only the package's model file is used: importing silero_vad limits torch to one thread.
    package = distribution("silero-vad")
    model_path = str(package.locate_file("silero_vad/data/silero_vad_16k_sequence.onnx"))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.inter_op_num_threads = 1
    return onnxruntime.InferenceSession(model_path, options, providers=["CPUExecutionProvider"])
