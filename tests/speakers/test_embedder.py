"""The shipped speaker embedders, and their training."""

import numpy as np
import pytest

from agerouter.pipeline.recording import AnalyzedRecording
from agerouter.speakers import acoustics
from agerouter.speakers.embedder import AcousticEmbedder, EncoderEmbedder
from agerouter.training.embedder import fit_projection


@pytest.mark.parametrize("pitch", [90, 220, 400])
def test_compute_acoustic_features_histogram_peaks_at_pitch(pitch):
    pulses = np.diff(np.arange(16001) * pitch // 16000).astype(np.float32)
    features = acoustics.compute_acoustic_features(np.convolve(pulses, np.hanning(8), "same") / 4)
    histogram = features.mean(axis=0)[3 * acoustics.BAND_COUNT : -2]
    bin_pitches = np.geomspace(*acoustics.PITCH_RANGE_HZ, acoustics.PITCH_BIN_COUNT)
    assert features.shape == (13, acoustics.ACOUSTIC_FEATURE_COUNT)
    assert bin_pitches[histogram.argmax()] == pytest.approx(pitch, rel=0.07)


def test_speaker_embedder_reads_encoder_only_if_shipped_for_it(base_router, router):
    assert isinstance(base_router.models.speaker_embedder, EncoderEmbedder)
    assert isinstance(router.models.speaker_embedder, AcousticEmbedder)


def test_transcribe_runs_classifier_layers_once(base_router, sample_audio, monkeypatch):
    engine = base_router.models.engine
    compute_layer_states = engine.compute_layer_states
    clip_counts = []

    def count_clips(clips, layer_count):
        clip_counts.append(len(clips))
        return compute_layer_states(clips, layer_count)

    monkeypatch.setattr(engine, "compute_layer_states", count_clips)
    base_router.transcribe(sample_audio)
    assert sum(clip_counts) == len(AnalyzedRecording(sample_audio).speech_segments)


def test_embed_speech_caches_the_features_of_the_classifier(base_router, sample_audio):
    extractor = base_router.models.get_classifier("encoder").feature_extractor
    recordings = [AnalyzedRecording(sample_audio) for _ in range(2)]
    recordings[0].embed_speech(base_router.models.speaker_embedder)
    shared, separate = (
        item.compute_features(extractor, item.speech_segments) for item in recordings
    )
    np.testing.assert_allclose(shared, separate, atol=1e-4)


def test_fit_projection_finds_the_features_that_separate_speakers():
    rng = np.random.default_rng(0)
    feature_count = acoustics.ACOUSTIC_FEATURE_COUNT + 20
    means = np.zeros((60, 1, feature_count))
    means[:, 0, [3, -1]] = 3 * rng.standard_normal((60, 2))
    speakers = list((means + rng.standard_normal((60, 30, feature_count))).astype(np.float32))
    projection = fit_projection(speakers, 2)
    weights = np.vstack([projection.acoustic_weights, projection.encoder_weights])
    assert set(np.linalg.norm(weights, axis=1).argsort()[-2:]) == {3, feature_count - 1}
    embeddings = np.concatenate(speakers) @ weights + projection.bias
    assert embeddings.mean(axis=0) == pytest.approx(0, abs=1e-3)
