"""Endpointing: the division of live audio into speech segments as they end."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from agerouter.audio.activity import BACKGROUND_FRAME_COUNT, BACKGROUND_PERCENTILE
from agerouter.audio.vad import (
    HYSTERESIS_THRESHOLD,
    MAX_GAIN,
    MIN_SPEECH_FRAMES,
    SPEECH_THRESHOLD,
    TARGET_RMS,
    VAD_CONTEXT_SAMPLES,
    VAD_FRAME_SAMPLES,
    RumbleFilter,
    SileroVad,
    split_into_frames,
)
from agerouter.types.span import SAMPLE_RATE, Samples

# Audio is processed in fixed steps, so that the caller's block size does not affect the result.
STEP_SAMPLES = 2 * VAD_FRAME_SAMPLES
FRAMES_PER_SECOND = SAMPLE_RATE / VAD_FRAME_SAMPLES
LEAD_IN_SECONDS = 0.6  # A segment includes this much audio before the speech.
END_PAUSE_SECONDS = 0.8  # This pause ends a segment. A shorter one is common within a sentence.
# When speech resumes, a segment of each duration is split at a pause of the corresponding length.
SPLIT_SEGMENT_SECONDS = (3.0, 6.0, 9.0)
SPLIT_PAUSE_SECONDS = (0.8, 0.45, 0.1)
MAX_LIVE_SEGMENT_SECONDS = 11.0  # A longer segment is split at the frame least like speech.
# The VAD's input gain is averaged over a short time, so that it recovers soon after a loud noise.
GAIN_AVERAGING_SECONDS = 1.0
# Sound that the VAD does not detect, such as whispering, also forms a segment.
LOUD_POWER_RATIO = 8.0  # A loud frame is 9 dB above the background.
MIN_SOUND_SECONDS = 0.4  # Such a segment needs this duration of loud frames.
# After less detected speech than this, sound extends the segment by up to MAX_EXTENSION_SECONDS.
WEAK_DETECTION_SECONDS = 1.0
MAX_EXTENSION_SECONDS = 2.5


class LiveSpeechSegment(NamedTuple):
    """A speech segment of a live stream.

    Attributes:
        start: The start time in seconds of the stream.
        samples: The audio, including its lead-in.
        is_truncated: Whether only its duration ended it, so that the next segment continues it.
    """

    start: float
    samples: Samples
    is_truncated: bool = False


class Endpointer:
    """A detector of the ends of speech segments, which buffers only the current segment."""

    def __init__(self) -> None:
        self._score_block = SileroVad()
        self._remove_rumble = RumbleFilter()
        gain_step_count = round(GAIN_AVERAGING_SECONDS * SAMPLE_RATE / STEP_SAMPLES)
        self._step_powers = deque[float](maxlen=gain_step_count)
        self._frame_powers = deque[float](maxlen=BACKGROUND_FRAME_COUNT)
        self._previous_samples = np.zeros(VAD_CONTEXT_SAMPLES, np.float32)
        self._partial_step = np.zeros(0, np.float32)

        # These describe the buffer. Indices count frames from the start of the stream.
        self._frames: list[Samples] = []
        self._speech_probabilities: list[float] = []
        self._first_frame_index = 0
        self._onset_index: int | None = None  # It is None until the VAD detects speech.
        self._loud_frame_count = 0

        # These count the consecutive frames of each kind at the end of the stream.
        self._speech_run_length = 0
        self._pause_run_length = 0
        self._quiet_run_length = 0

    @property
    def pause_seconds(self) -> float:
        """The time since the last detected speech."""
        return self._pause_run_length / FRAMES_PER_SECOND

    @property
    def pending_segment(self) -> LiveSpeechSegment | None:
        """The segment that has started but not ended, if there is one."""
        if self._onset_index is None:
            return None
        return self._build_segment(len(self._frames))

    def add_samples(self, samples: Samples) -> Iterator[LiveSpeechSegment]:
        """Process the stream's next `samples`, and yield the segments that end in them."""
        new_samples = np.concatenate([self._partial_step, samples])
        complete_length = len(new_samples) // STEP_SAMPLES * STEP_SAMPLES
        self._partial_step = new_samples[complete_length:].copy()
        for step_samples in new_samples[:complete_length].reshape(-1, STEP_SAMPLES):
            yield from self._process_step(step_samples)

    def flush(self) -> Iterator[LiveSpeechSegment]:
        """End the current segment immediately, and yield the remaining segments."""
        padding_length = -len(self._partial_step) % STEP_SAMPLES
        yield from self.add_samples(np.zeros(padding_length, np.float32))
        if self._onset_index is not None or self._has_sound:
            yield self._build_segment(len(self._frames))
        self._reset_segment(retained_frame_count=0)

    @property
    def _has_sound(self) -> bool:
        return self._loud_frame_count >= MIN_SOUND_SECONDS * FRAMES_PER_SECOND

    @property
    def _is_buffer_full(self) -> bool:
        return len(self._frames) >= MAX_LIVE_SEGMENT_SECONDS * FRAMES_PER_SECOND

    def _process_step(self, step_samples: Samples) -> Iterator[LiveSpeechSegment]:
        block = np.concatenate([self._previous_samples, self._remove_rumble(step_samples)])
        self._previous_samples = block[-VAD_CONTEXT_SAMPLES:]
        self._step_powers.append(float(block.var()))
        recent_rms = np.sqrt(np.mean(self._step_powers))
        gain = TARGET_RMS / max(recent_rms, TARGET_RMS / MAX_GAIN)
        probabilities, _ = self._score_block(np.clip(block * np.float32(gain), -1, 1))
        powers = split_into_frames(block[VAD_CONTEXT_SAMPLES:]).var(axis=1)
        frames = split_into_frames(step_samples)
        for frame, probability, power in zip(frames, probabilities, powers, strict=True):
            self._update_loudness(float(power))
            yield from self._process_frame(frame.copy(), float(probability))

    def _update_loudness(self, power: float) -> None:
        self._frame_powers.append(power)
        background_rank = len(self._frame_powers) * BACKGROUND_PERCENTILE // 100
        background_power = sorted(self._frame_powers)[background_rank]
        if power > LOUD_POWER_RATIO * background_power:
            self._loud_frame_count += 1
            self._quiet_run_length = 0
        else:
            self._quiet_run_length += 1

    def _update_speech_state(self, probability: float) -> int:
        """Update the run lengths, and return the frame count of the pause that just ended, or 0."""
        if probability >= SPEECH_THRESHOLD:
            self._speech_run_length += 1
        else:
            self._speech_run_length = 0
        is_speech_continuing = not self._pause_run_length and probability >= HYSTERESIS_THRESHOLD
        if self._speech_run_length < MIN_SPEECH_FRAMES and not is_speech_continuing:
            self._pause_run_length += 1
            return 0
        ended_pause_length = self._pause_run_length
        self._pause_run_length = 0
        return ended_pause_length

    def _process_frame(self, frame: Samples, probability: float) -> Iterator[LiveSpeechSegment]:
        self._frames.append(frame)
        self._speech_probabilities.append(probability)
        ended_pause_length = self._update_speech_state(probability)
        end_index = self._first_frame_index + len(self._frames)
        if self._onset_index is None:
            if self._speech_run_length < MIN_SPEECH_FRAMES:
                yield from self._process_idle_frame()
                return
            self._onset_index = end_index - self._speech_run_length
            ended_pause_length = 0  # That pause precedes the segment.

        speech_frame_count = end_index - self._pause_run_length - self._onset_index
        speech_seconds = speech_frame_count / FRAMES_PER_SECOND
        if self._has_segment_ended(speech_seconds):
            yield self._build_segment(len(self._frames))
            self._reset_segment(min(self._pause_run_length // 2, self._quiet_run_length))
        elif _should_split_at_pause(ended_pause_length, speech_seconds):
            half_pause_length = (ended_pause_length - MIN_SPEECH_FRAMES) // 2
            yield self._split_segment(len(self._frames) - MIN_SPEECH_FRAMES - half_pause_length)
        elif self._is_buffer_full:
            yield self._split_segment(self._find_split_index())

    def _process_idle_frame(self) -> Iterator[LiveSpeechSegment]:
        """Buffer undetected sound until it ends, and otherwise only the next segment's lead-in."""
        has_sound_ended = self._quiet_run_length >= END_PAUSE_SECONDS * FRAMES_PER_SECOND
        if self._loud_frame_count and not (has_sound_ended or self._is_buffer_full):
            return
        if self._has_sound:
            yield self._build_segment(len(self._frames))
            self._reset_segment(retained_frame_count=0)
        else:
            self._reset_segment(round(LEAD_IN_SECONDS * FRAMES_PER_SECOND))

    def _has_segment_ended(self, speech_seconds: float) -> bool:
        if self._speech_run_length or self.pause_seconds < END_PAUSE_SECONDS:
            return False
        is_sound_recent = self._quiet_run_length < END_PAUSE_SECONDS * FRAMES_PER_SECOND / 2
        if speech_seconds < WEAK_DETECTION_SECONDS and self._has_sound and is_sound_recent:
            return self.pause_seconds >= MAX_EXTENSION_SECONDS
        return True

    def _find_split_index(self) -> int:
        """Return the index of the frame least like speech in the second half of the buffer."""
        middle_index = len(self._frames) // 2
        levels = np.std(self._frames[middle_index:], axis=1)
        relative_levels = levels / np.maximum(levels.max(), 1e-9)
        speech_scores = self._speech_probabilities[middle_index:] + relative_levels
        return middle_index + int(np.argmin(speech_scores))

    def _split_segment(self, frame_count: int) -> LiveSpeechSegment:
        """End the segment after `frame_count` frames, although the speech continues."""
        segment = self._build_segment(frame_count)._replace(is_truncated=True)
        self._drop_frames(frame_count)
        self._onset_index = self._first_frame_index
        return segment

    def _build_segment(self, frame_count: int) -> LiveSpeechSegment:
        samples = np.concatenate(self._frames[:frame_count])
        start = self._first_frame_index / FRAMES_PER_SECOND
        return LiveSpeechSegment(start, samples / max(1, np.abs(samples).max()))

    def _reset_segment(self, retained_frame_count: int) -> None:
        """Wait for a new segment, with at most the last `retained_frame_count` frames buffered."""
        self._drop_frames(max(0, len(self._frames) - retained_frame_count))
        self._onset_index = None
        self._loud_frame_count = 0

    def _drop_frames(self, frame_count: int) -> None:
        del self._frames[:frame_count]
        del self._speech_probabilities[:frame_count]
        self._first_frame_index += frame_count


def _should_split_at_pause(pause_frame_count: int, segment_seconds: float) -> bool:
    # The count includes the first frames of the speech that ended the pause.
    pause_seconds = (pause_frame_count - MIN_SPEECH_FRAMES + 1) / FRAMES_PER_SECOND
    min_pause_seconds = np.interp(segment_seconds, SPLIT_SEGMENT_SECONDS, SPLIT_PAUSE_SECONDS)
    return bool(min_pause_seconds <= pause_seconds < END_PAUSE_SECONDS)
