"""The windows and spectral features of the neural classifiers, and the networks that read them."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import savgol_filter
from sklearn.decomposition import PCA
from sklearn.preprocessing import scale

from agerouter.speakers.neural.classifier import ClassifierNetwork
from agerouter.speakers.neural.config import NETWORK_NAMES, ClassifierTrainingConfig
from agerouter.speakers.neural.spectral import (
    FRAMES_PER_WINDOW,
    SPECTRAL_FEATURES,
    compute_deltas,
    extract_windows,
)

ROW_COUNTS = {
    "mel": 64,
    "log-mel": 64,
    "mfcc": 40,
    "mfcc-delta": 80,
    "mfcc-delta2": 120,
    "spectrogram": 257,
}


def convert_to_mel(frequency):
    return 2595 * np.log10(1 + frequency / 700)


@pytest.mark.parametrize("name", SPECTRAL_FEATURES)
def test_spectral_feature_has_its_shape_and_ignores_gain(sample_audio, name):
    feature = SPECTRAL_FEATURES[name]
    windows = extract_windows(sample_audio, feature)
    feature_maps = feature(windows)
    assert feature_maps.shape[1:] == (ROW_COUNTS[name], FRAMES_PER_WINDOW)
    torch.testing.assert_close(feature_maps, feature(windows / 64))
    assert feature(0 * windows).isfinite().all()


@pytest.mark.parametrize("frequency", [200, 1000, 5000])
def test_spectral_feature_of_a_tone_peaks_at_its_frequency(frequency):
    tone = torch.sin(2 * torch.pi * frequency * torch.arange(48000) / 16000)[None]
    mel_range = convert_to_mel(8000) - convert_to_mel(50)
    expected_band = round(65 * (convert_to_mel(frequency) - convert_to_mel(50)) / mel_range) - 1
    assert SPECTRAL_FEATURES["log-mel"](tone)[0, :, 9].argmax() == expected_band
    assert SPECTRAL_FEATURES["spectrogram"](tone)[0, :, 9].argmax() == round(frequency / 31.25)


def test_compute_deltas_equals_least_squares_slope():
    rows = np.random.default_rng(0).normal(size=(1, 3, 20))
    expected = savgol_filter(rows, 5, 1, deriv=1, mode="nearest")
    np.testing.assert_allclose(compute_deltas(torch.tensor(rows)), expected, atol=1e-9)


def test_compute_window_starts_for_spectrogram_hops_half_a_second():
    assert SPECTRAL_FEATURES["spectrogram"].compute_window_starts(48000) == [0, 8000, 16000, 24000]


@given(st.integers(1, 400_000), st.sampled_from(["mfcc", "spectrogram"]))
def test_extract_windows_of_any_length_returns_full_windows(sample_count, name):
    feature = SPECTRAL_FEATURES[name]
    windows = extract_windows(np.arange(1, sample_count + 1, dtype=np.float32), feature)
    assert 1 <= len(windows) <= 16
    assert windows.shape[1] == feature.window_samples
    assert windows.min() == 1
    assert sample_count - windows.max() <= feature.hop_samples / 2


def test_from_windows_with_pca_keeps_fewest_components_for_95_percent_variance(sample_audio):
    feature = SPECTRAL_FEATURES["mfcc-delta2"]
    offsets = range(0, 9000, 999)
    windows = torch.cat([extract_windows(sample_audio[offset:], feature) for offset in offsets])
    config = ClassifierTrainingConfig(network="pca-cnn")
    projected = ClassifierNetwork.from_windows(config, windows, 2).compute_feature_maps(windows)
    component_count = projected.shape[1]
    frames = scale(feature(windows).mT.flatten(0, 1).double())
    cumulative_ratios = PCA().fit(frames).explained_variance_ratio_.cumsum()
    assert cumulative_ratios[component_count - 2] < 0.95 <= cumulative_ratios[component_count - 1]
    assert projected.var(dim=(0, 2)).sum() / 120 == pytest.approx(0.95, abs=0.01)


@pytest.mark.parametrize("network_name", NETWORK_NAMES)
def test_classifier_network_accepts_every_feature(sample_audio, network_name):
    for feature_name, feature in SPECTRAL_FEATURES.items():
        config = ClassifierTrainingConfig(network=network_name, features=feature_name)
        windows = extract_windows(sample_audio, feature)
        network = ClassifierNetwork.from_windows(config, windows, 5).eval()
        probabilities = network.predict_log_probabilities([sample_audio, sample_audio[:800]]).exp()
        assert probabilities.shape == (2, 5)
        assert probabilities.sum(dim=1).tolist() == pytest.approx([1, 1], abs=1e-5)
        if network_name == "resnet50":
            parameter_count = sum(parameter.numel() for parameter in network.parameters())
            assert 23_500_000 <= parameter_count < 23_600_000
