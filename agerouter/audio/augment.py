"""Augmentation of the channel, codec and voice, so that training cannot overfit one microphone."""

import io
from typing import Any

import av
import numpy as np
import soundfile
from scipy import fft, signal

from agerouter.audio.samples import (
    change_speed,
    compute_rms,
    convert_to_frames,
    limit_peak,
    resample,
    resample_frames,
)
from agerouter.types.span import SAMPLE_RATE, Samples

REVERBERATION_PROBABILITY = 0.3
NOISE_PROBABILITY = 0.6
TELEPHONE_PROBABILITY = 0.25
SNR_RANGE_DB = (12, 35)
RT60_RANGE_SECONDS = (0.15, 0.6)  # The reverberation decays by 60 dB in this time.
EQUALIZER_FREQUENCIES_HZ = (0, 150, 300, 600, 1200, 2400, 4800, SAMPLE_RATE / 2)
EQUALIZER_GAIN_RANGE_DB = (-8, 8)
EQUALIZER_TAPS = 257
NOISE_FFT_MULTIPLE = 4096  # The FFT is fast for a length that is a multiple of this.

TELEPHONE_SAMPLE_RATE = 8000  # Hz
TELEPHONE_BAND_FILTER = signal.butter(4, (300, 3400), "bandpass", fs=SAMPLE_RATE, output="sos")
# The container format and sample rate of each codec, under libsndfile's names.
CODECS = {
    "ULAW": ("WAV", TELEPHONE_SAMPLE_RATE),
    "GSM610": ("WAV", TELEPHONE_SAMPLE_RATE),
    "OPUS": ("OGG", SAMPLE_RATE),
    "MPEG_LAYER_III": ("MP3", SAMPLE_RATE),
}
COMPRESSION_LEVEL = 0.95  # On the lossy codecs' scale from 0 to 1, this is about 16 kbit/s.

BABBLE_SNR_RANGE_DB = (6, 22)
BABBLE_VOICE_COUNT = 4
CLIPPING_PROBABILITY = 0.3
CLIPPING_LEVEL_RANGE = (0.15, 0.6)  # of the peak
FIELD_CODECS = ("OPUS", "OPUS", "GSM610")  # one in three is narrow-band

STFT_FRAME_SAMPLES = 512
STFT_OVERLAP_SAMPLES = 384
# The spectral envelope keeps quefrencies under 1.6 ms, which is shorter than any pitch period.
ENVELOPE_CUTOFF_SAMPLES = 26
MAX_ENVELOPE_CORRECTION_NEPERS = 3.0  # A correction above 26 dB would only amplify noise.


def simulate_channel(samples: Samples, rng: np.random.Generator) -> Samples:
    """Simulate a random microphone, room, noise floor and telephone line.

    Args:
        samples: The speech.
        rng: The source of all random choices.

    Returns:
        The degraded speech, with the RMS of `samples` unless its peak would exceed full scale.
    """
    degraded_samples = _apply_equalizer(samples, rng)
    if rng.random() < REVERBERATION_PROBABILITY:
        degraded_samples = _add_reverberation(degraded_samples, rng)
    if rng.random() < NOISE_PROBABILITY:
        degraded_samples = _add_noise(degraded_samples, rng)
    if rng.random() < TELEPHONE_PROBABILITY:
        degraded_samples = _apply_telephone_band(degraded_samples)
    gain = compute_rms(samples) / max(compute_rms(degraded_samples), 1e-9)
    return limit_peak((degraded_samples * gain).astype(np.float32))


def simulate_field_recording(samples: Samples, rng: np.random.Generator) -> Samples:
    """Simulate a phone in a crowded room: babble, perhaps an overloaded microphone, and a codec."""
    snr_db = rng.uniform(*BABBLE_SNR_RANGE_DB)
    babble = _generate_babble(samples, rng)
    noisy_samples = _mix_noise(samples, babble, snr_db)
    if rng.random() < CLIPPING_PROBABILITY:
        max_amplitude = np.abs(noisy_samples).max() * rng.uniform(*CLIPPING_LEVEL_RANGE)
        noisy_samples = np.clip(noisy_samples, -max_amplitude, max_amplitude)
    codec = str(rng.choice(FIELD_CODECS))
    return apply_codec(noisy_samples.astype(np.float32), codec)[: len(samples)]


def simulate_room(samples: Samples, rng: np.random.Generator) -> Samples:
    """Apply one random room, microphone and noise floor to all of `samples`."""
    reverberant_samples = _add_reverberation(samples, rng)
    return limit_peak(_apply_equalizer(_add_noise(reverberant_samples, rng), rng))


def generate_noise(length: int, rng: np.random.Generator) -> Samples:
    """Return `length` samples of noise with an RMS of 1, and a random color from white to brown."""
    padding_length = -length % NOISE_FFT_MULTIPLE
    spectrum = np.fft.rfft(rng.standard_normal(length + padding_length))
    frequencies = np.linspace(50, SAMPLE_RATE / 2, len(spectrum))
    spectral_slope = rng.random()
    noise = np.fft.irfft(spectrum / frequencies**spectral_slope)[:length].astype(np.float32)
    return noise / compute_rms(noise)


def _generate_babble(samples: Samples, rng: np.random.Generator) -> Samples:
    """Return distant voices with an RMS of 1. They are `samples` reversed, and so have no words."""
    babble = np.zeros_like(samples)
    for _ in range(BABBLE_VOICE_COUNT):
        voice = change_speed(samples[::-1].copy(), rng.uniform(0.7, 1.2))
        babble += np.roll(np.resize(voice, len(samples)), rng.integers(len(samples)))
    babble = _apply_equalizer(_add_reverberation(babble, rng), rng)
    return babble / max(compute_rms(babble), 1e-9)


def _apply_equalizer(samples: Samples, rng: np.random.Generator) -> Samples:
    gains_db = rng.uniform(*EQUALIZER_GAIN_RANGE_DB, len(EQUALIZER_FREQUENCIES_HZ))
    gains = 10 ** (gains_db / 20)
    taps = signal.firwin2(EQUALIZER_TAPS, EQUALIZER_FREQUENCIES_HZ, gains, fs=SAMPLE_RATE)
    return signal.fftconvolve(samples, taps, "same").astype(np.float32)


def _add_reverberation(samples: Samples, rng: np.random.Generator) -> Samples:
    length = int(rng.uniform(*RT60_RANGE_SECONDS) * SAMPLE_RATE)
    impulse_response = rng.standard_normal(length) * np.logspace(0, -3, length)
    reverberation_level = rng.uniform(0.2, 0.7)
    impulse_response *= reverberation_level / np.linalg.norm(impulse_response)
    impulse_response[0] = 1  # This is the direct path.
    return signal.fftconvolve(samples, impulse_response)[: len(samples)].astype(np.float32)


def _add_noise(samples: Samples, rng: np.random.Generator) -> Samples:
    snr_db = rng.uniform(*SNR_RANGE_DB)
    return _mix_noise(samples, generate_noise(len(samples), rng), snr_db)


def _mix_noise(samples: Samples, noise: Samples, snr_db: float) -> Samples:
    """Add `noise`, which has an RMS of 1, `snr_db` below `samples`."""
    return samples + noise * compute_rms(samples) * 10 ** (-snr_db / 20)


def _apply_telephone_band(samples: Samples) -> Samples:
    filtered_samples = signal.sosfilt(TELEPHONE_BAND_FILTER, samples).astype(np.float32)
    narrowband_samples = resample(filtered_samples, SAMPLE_RATE, TELEPHONE_SAMPLE_RATE)
    return resample(narrowband_samples, TELEPHONE_SAMPLE_RATE)


def encode_audio(samples: Samples, codec: str) -> bytes:
    """Return the content of an audio file that holds `samples` in `codec`, a key of CODECS."""
    container_format, sample_rate = CODECS[codec]
    file = io.BytesIO()
    soundfile.write(
        file,
        limit_peak(resample(samples, SAMPLE_RATE, sample_rate)),
        sample_rate,
        codec,
        format=container_format,
        compression_level=None if container_format == "WAV" else COMPRESSION_LEVEL,
    )
    return file.getvalue()


def apply_codec(samples: Samples, codec: str) -> Samples:
    """Return `samples` after encoding and decoding with `codec`, a key of CODECS."""
    file = io.BytesIO(encode_audio(samples, codec))
    decoded_samples, sample_rate = soundfile.read(file, dtype="float32")
    return limit_peak(resample(np.asarray(decoded_samples, np.float32), sample_rate))


def change_tempo(samples: Samples, duration_factor: float) -> Samples:
    """Multiply the duration of `samples` by `duration_factor`, without changing the pitch."""
    graph = av.filter.Graph()
    graph.link_nodes(
        graph.add_abuffer(sample_rate=SAMPLE_RATE, format="flt", layout="mono"),
        graph.add("atempo", str(1 / duration_factor)),
        graph.add("abuffersink"),
    )
    graph.configure()
    for frame in convert_to_frames(samples, SAMPLE_RATE):
        graph.push(frame)
    graph.push(None)
    output_frames: list[Any] = []
    while True:
        try:
            output_frames.append(graph.pull())
        except av.EOFError:
            return np.concatenate(list(resample_frames(output_frames)))[:, 0]


def shift_voice(samples: Samples, pitch_factor: float, formant_factor: float) -> Samples:
    """Scale the pitch and the formants independently, without changing the tempo.

    Raising both imitates a shorter vocal tract. Raising only the pitch imitates a raised voice.

    Args:
        samples: The speech.
        pitch_factor: The factor for the fundamental frequency.
        formant_factor: The factor for the formant frequencies.

    Returns:
        The shifted speech, with approximately the length of `samples`.
    """
    shifted_samples = change_tempo(change_speed(samples, pitch_factor), pitch_factor)
    return limit_peak(_shift_formants(shifted_samples, formant_factor / pitch_factor))


def _shift_formants(samples: Samples, factor: float) -> Samples:
    """Warp the cepstral spectral envelope by `factor`, and keep the harmonics."""
    _, _, spectra = signal.stft(samples, nperseg=STFT_FRAME_SAMPLES, noverlap=STFT_OVERLAP_SAMPLES)
    cepstra = fft.irfft(np.log(np.abs(spectra) + 1e-7), axis=0)
    cepstra[ENVELOPE_CUTOFF_SAMPLES : 1 - ENVELOPE_CUTOFF_SAMPLES] = 0
    log_envelopes = fft.rfft(cepstra, axis=0).real
    bins = np.arange(len(log_envelopes))
    source_bins = np.minimum(np.rint(bins / factor).astype(int), bins[-1])
    log_gains = np.clip(
        log_envelopes[source_bins] - log_envelopes,
        -MAX_ENVELOPE_CORRECTION_NEPERS,
        MAX_ENVELOPE_CORRECTION_NEPERS,
    )
    gains = np.exp(log_gains)
    _, shifted_samples = signal.istft(spectra * gains, noverlap=STFT_OVERLAP_SAMPLES)
    return shifted_samples[: len(samples)].astype(np.float32)
