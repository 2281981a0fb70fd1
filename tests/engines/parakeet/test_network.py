"""Parakeet against transformers' implementation, with random and with the pretrained weights."""

import numpy as np
import pytest
import torch
from audio_factories import needs_parakeet
from random_models import load_float32_engine
from transformers import ParakeetFeatureExtractor, ParakeetForTDT

from agerouter.engines.base import LocalRecognizer
from agerouter.engines.parakeet import loss as parakeet_loss
from agerouter.engines.parakeet.network import (
    CACHED_POSITION_FRAMES,
    FRAME_SECONDS,
    ParakeetNetwork,
)
from agerouter.engines.parakeet.weights import REVISION
from agerouter.runtime.lora import Adapter
from agerouter.runtime.model_files import PARAKEET_MODEL_ID
from agerouter.types.hypothesis import AudioChunk


@pytest.fixture(scope="module", params=["random", pytest.param("real", marks=needs_parakeet)])
def models(request, random_parakeet):
    """Return our engine and transformers' model, with the same weights."""
    if request.param == "real":
        return load_model_pair(PARAKEET_MODEL_ID, REVISION)
    return load_model_pair(random_parakeet)


@pytest.fixture(scope="module")
def clips(sample_audio):
    return [sample_audio[:33333], sample_audio[45000:]]


def load_model_pair(source, revision=None):
    reference_model = ParakeetForTDT.from_pretrained(source, revision=revision)
    return load_float32_engine(source), reference_model.eval().requires_grad_(False)


def build_reference_inputs(clip):
    extract_features = ParakeetFeatureExtractor(feature_size=128)
    return extract_features([clip], sampling_rate=16000, return_tensors="pt")


def encode_with_reference(reference_model, clip):
    inputs = build_reference_inputs(clip)
    output = reference_model.get_audio_features(**inputs, output_attention_mask=True)
    return output.pooler_output[output.attention_mask.bool()]


def compute_reference_loss(reference_model, clip, target):
    """Return the total loss, which transformers divides by the number of tokens."""
    output = reference_model(
        **build_reference_inputs(clip),
        decoder_input_ids=torch.tensor([[reference_model.config.blank_token_id, *target]]),
        labels=torch.tensor([target]),
    )
    return len(target) * output.loss


def test_compute_mel_equals_transformers(models, clips):
    engine, _ = models
    for clip in clips:
        mel = engine.get_network().compute_mel(clip)
        expected = build_reference_inputs(clip).input_features[0, : len(mel)]
        torch.testing.assert_close(mel, expected, atol=2e-3, rtol=0)


def test_encode_clips_equals_transformers(models, clips):
    engine, reference_model = models
    for clip, actual in zip(clips, engine.get_network().encode_clips(clips), strict=True):
        expected = encode_with_reference(reference_model, clip)
        torch.testing.assert_close(actual, expected, atol=2e-3, rtol=1e-3)


def test_encode_clips_beyond_cached_positions_equals_transformers(random_parakeet, sample_audio):
    clip = np.tile(sample_audio, 8)
    assert len(clip) > CACHED_POSITION_FRAMES * FRAME_SECONDS * 16000
    engine, reference_model = load_model_pair(random_parakeet)
    [actual] = engine.get_network().encode_clips([clip])
    expected = encode_with_reference(reference_model, clip)
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=1e-3)


def test_transcribe_chunks_greedy_tokens_and_times_equal_transformers(models, clips, monkeypatch):
    monkeypatch.setattr("agerouter.engines.parakeet.decoder.BEAM_LANGUAGES", ())
    engine, reference_model = models
    chunks = [AudioChunk(clip, "en") for clip in clips]
    hypotheses = LocalRecognizer(engine).transcribe_chunks(chunks)
    for clip, hypothesis in zip(clips, hypotheses, strict=True):
        output = reference_model.generate(**build_reference_inputs(clip))
        is_emitted = output.sequences[0] != engine.dims.blank_id
        expected_tokens = output.sequences[0][is_emitted].tolist()
        tokens = [token for segment in hypothesis.segments for token in segment.tokens]
        assert expected_tokens != []
        assert expected_tokens in (tokens, tokens[:-1])  # the engine may add a final mark

        durations = output.durations[0]
        start_frames = (durations.cumsum(0) - durations)[is_emitted].tolist()
        token_starts = {round(0.08 * frame, 3) for frame in start_frames}
        words = [word for segment in hypothesis.segments for word in segment.words]
        assert {round(word.start, 3) for word in words} <= token_starts


def test_transcribe_stock_equals_transformers(models, clips):
    engine, reference_model = models
    tokens = reference_model.generate(**build_reference_inputs(clips[0])).sequences[0]
    token_ids = tokens[tokens != engine.dims.blank_id].tolist()
    expected_text = engine.vocabulary.tokenizer.decode(token_ids).strip()
    assert expected_text != ""
    assert engine.transcribe_stock(clips[0], None) == expected_text


def test_compute_transducer_loss_value_and_gradient_equal_transformers(models, clips, monkeypatch):
    engine, reference_model = models
    monkeypatch.setattr(parakeet_loss, "MAX_JOINT_ROWS", 100)  # divides the lattice into blocks
    all_shapes = engine.create_loss().get_adapter_shapes()
    first_layer = ".".join(next(iter(all_shapes)).split(".")[:3])
    shapes = {name: shape for name, shape in all_shapes.items() if f"{first_layer}." in name}
    adapter = Adapter.create_untrained(shapes, 2, 0, engine.device)
    up_matrices = [adapter.weights[f"{name}.up"].requires_grad_() for name in shapes]
    network = ParakeetNetwork(engine.dims, engine.weights.apply_adapter(adapter))
    targets = list(map(engine.vocabulary.encode_text, ["Our big dog ran", "a purple flower."]))
    pack_mels = [[network.compute_mel(clip)] for clip in clips]
    actual = parakeet_loss.compute_transducer_loss(network, pack_mels, targets)

    weights = [reference_model.get_parameter(f"{name}.weight").requires_grad_() for name in shapes]
    reference_losses = [
        compute_reference_loss(reference_model, clip, target)
        for clip, target in zip(clips, targets, strict=True)
    ]
    expected = torch.stack(reference_losses)
    torch.testing.assert_close(actual, expected, atol=0, rtol=1e-3)

    up_gradients = torch.autograd.grad(actual.sum(), up_matrices)
    weight_gradients = torch.autograd.grad(expected.sum(), weights)
    for name, up_gradient, weight_gradient in zip(
        shapes, up_gradients, weight_gradients, strict=True
    ):
        expected_gradient = weight_gradient.flatten(1) @ adapter.weights[f"{name}.down"].T
        assert (up_gradient - expected_gradient).norm() < 0.01 * expected_gradient.norm()
