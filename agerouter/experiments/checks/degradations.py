"""Seeded degradations of real speech, of the kinds on which voice activity detection fails.

Each function takes samples and a random number generator, and returns the degraded samples.
"""

from collections.abc import Callable

import numpy as np
from scipy import signal
from scipy.ndimage import uniform_filter1d

from agerouter.audio.augment import (
    TELEPHONE_BAND_FILTER,
    apply_codec,
    change_tempo,
    generate_noise,
    shift_voice,
)
from agerouter.audio.samples import compute_rms, limit_peak
from agerouter.audio.vad import VAD_FRAME_SAMPLES, find_speech
from agerouter.types.span import SAMPLE_RATE, Samples

type Degradation = Callable[[Samples, np.random.Generator], Samples]

# Signal-to-noise ratios in dB.
NOISE_SNR = 3.0
RUMBLE_SNR = -18.0
MUSIC_SNR = 3.0
CALL_SNR = 10.0
RUMBLE_FILTER = signal.butter(4, 80, fs=SAMPLE_RATE, output="sos")
WHISPERING_FILTER = signal.butter(2, 400, "highpass", fs=SAMPLE_RATE, output="sos")
CHORD_SECONDS = 0.5
LOW_LEVEL = 10 ** (-55 / 20)  # RMS
PAUSE_RANGE = (2.0, 5.0)  # seconds
SECONDS_BETWEEN_PAUSES = 6.0


def add_noise(samples: Samples, rng: np.random.Generator) -> Samples:
    """Add noise at NOISE_SNR."""
    return _mix_background(samples, generate_noise(len(samples), rng), NOISE_SNR)


def add_rumble(samples: Samples, rng: np.random.Generator) -> Samples:
    """Add noise below 80 Hz at RUMBLE_SNR."""
    rumble = signal.sosfilt(RUMBLE_FILTER, rng.standard_normal(len(samples)))
    return _mix_background(samples, rumble, RUMBLE_SNR)


def add_music(samples: Samples, rng: np.random.Generator) -> Samples:
    """Add major chords of decaying harmonic notes."""
    times = np.arange(round(CHORD_SECONDS * SAMPLE_RATE)) / SAMPLE_RATE
    harmonics = np.arange(1, 7)[:, None]
    chords = []
    for root in rng.integers(-12, 8, len(samples) // len(times) + 1):
        frequencies = 330 * 2 ** ((root + np.array([0, 4, 7]))[:, None, None] / 12) * harmonics
        partials = np.sin(2 * np.pi * frequencies * times) / harmonics
        chords.append(partials.sum(axis=(0, 1)) * np.exp(-3 * times))
    return _mix_background(samples, np.concatenate(chords)[: len(samples)], MUSIC_SNR)


def simulate_whispering(samples: Samples, rng: np.random.Generator) -> Samples:
    """Keep the spectral envelope, and replace the voice's harmonics with noise."""
    transform = signal.ShortTimeFFT.from_window(
        "hann", SAMPLE_RATE, VAD_FRAME_SAMPLES, 3 * VAD_FRAME_SAMPLES // 4
    )
    powers = uniform_filter1d(transform.spectrogram(samples), 9, axis=0)
    excitation = transform.stft(rng.standard_normal(len(samples)))
    whispered = transform.istft(np.sqrt(np.abs(powers)) * excitation, k1=len(samples))
    whispered = signal.sosfilt(WHISPERING_FILTER, whispered).astype(np.float32)
    return limit_peak(whispered * (compute_rms(samples) / compute_rms(whispered)))


def simulate_singing(samples: Samples, rng: np.random.Generator) -> Samples:
    """Make the speech slower and higher, with vibrato."""
    slow_samples = change_tempo(shift_voice(samples, pitch_factor=1.5, formant_factor=1.05), 1.8)
    indices = np.arange(len(slow_samples))
    vibrato_hertz = rng.uniform(5, 6)
    offsets = 0.001 * SAMPLE_RATE * np.sin(2 * np.pi * vibrato_hertz * indices / SAMPLE_RATE)
    return np.interp(indices + offsets, indices, slow_samples).astype(np.float32)


def limit_to_telephone_band(samples: Samples, rng: np.random.Generator) -> Samples:
    """Apply the band-pass filter and the mu-law codec of a telephone line."""
    return apply_codec(signal.sosfilt(TELEPHONE_BAND_FILTER, samples).astype(np.float32), "ULAW")


def simulate_noisy_call(samples: Samples, rng: np.random.Generator) -> Samples:
    """Add noise at CALL_SNR, and send the result through a telephone line."""
    noisy_samples = _mix_background(samples, generate_noise(len(samples), rng), CALL_SNR)
    return limit_to_telephone_band(noisy_samples, rng)


def lower_level(samples: Samples, rng: np.random.Generator) -> Samples:
    """Attenuate to LOW_LEVEL, and round to 16 bits."""
    attenuated_samples = samples * (LOW_LEVEL / compute_rms(samples))
    return (np.round(attenuated_samples * 2**15) / 2**15).astype(np.float32)


def insert_pauses(samples: Samples, rng: np.random.Generator) -> Samples:
    """Insert long pauses at quiet frames within the speech, filled with faint noise."""
    speech = find_speech(samples)
    if not speech.duration:
        return samples
    first_frame = round(speech.span.start * SAMPLE_RATE / VAD_FRAME_SAMPLES)
    end_frame = round(speech.span.end * SAMPLE_RATE / VAD_FRAME_SAMPLES)
    frame_count = len(samples) // VAD_FRAME_SAMPLES
    frames = samples[: frame_count * VAD_FRAME_SAMPLES].reshape(-1, VAD_FRAME_SAMPLES)
    frame_levels = frames.std(axis=1)
    speech_frame_indices = np.arange(first_frame, min(end_frame, frame_count))
    pause_count = 1 + int(speech.duration / SECONDS_BETWEEN_PAUSES)
    split_indices = []
    for frame_indices in np.array_split(speech_frame_indices, pause_count):
        middle_indices = frame_indices[len(frame_indices) // 4 : 3 * len(frame_indices) // 4 + 1]
        quietest_frame = middle_indices[frame_levels[middle_indices].argmin()]
        split_indices.append(VAD_FRAME_SAMPLES * quietest_frame + VAD_FRAME_SAMPLES // 2)
    first_chunk, *other_chunks = np.split(samples, split_indices)
    chunks = [first_chunk]
    for chunk in other_chunks:
        pause_length = round(rng.uniform(*PAUSE_RANGE) * SAMPLE_RATE)
        chunks += [generate_noise(pause_length, rng) * np.percentile(frame_levels, 5), chunk]
    return limit_peak(np.concatenate(chunks).astype(np.float32))


def _mix_background(samples: Samples, background: np.ndarray, snr: float) -> Samples:
    gain = compute_rms(samples) / compute_rms(background) * 10 ** (-snr / 20)
    return limit_peak((samples + gain * background).astype(np.float32))


DEGRADATIONS: dict[str, Degradation] = {
    "clean": lambda samples, rng: samples,
    "noise": add_noise,
    "rumble": add_rumble,
    "music": add_music,
    "whispering": simulate_whispering,
    "singing": simulate_singing,
    "telephone band": limit_to_telephone_band,
    "low level": lower_level,
    "long pauses": insert_pauses,
}
