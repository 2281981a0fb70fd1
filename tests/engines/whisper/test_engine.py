import numpy as np
import pytest
import torch
import whisper
from audio_factories import SAMPLE_TEXT, TINY_WHISPER, make_speech, transcribe_samples
from random_models import load_float32_engine, make_random_adapter

from agerouter.engines.base import LocalRecognizer
from agerouter.engines.whisper import decoder
from agerouter.engines.whisper.alignment import remove_hallucinations
from agerouter.engines.whisper.weights import load_whisper
from agerouter.errors import LanguageError
from agerouter.scoring import count_errors
from agerouter.types.decoding import DecodingOptions
from agerouter.types.hypothesis import AudioChunk


@pytest.fixture(scope="module")
def float32_engine():
    return load_float32_engine(TINY_WHISPER)


@pytest.fixture(scope="module")
def stock_model():
    return load_whisper(TINY_WHISPER)


def transcribe_with_library(model, samples, **options):
    result = whisper.transcribe(model, samples, language="en", temperature=0, fp16=False, **options)
    return result["segments"]


def make_sentences(*groups):
    return np.concatenate([np.pad(make_speech(group), (0, 9000)) for group in groups])


def test_transcribe_chunks_any_precision_returns_sample_text(
    tiny_engine, float32_engine, sample_audio
):
    assert float32_engine.settings["precision"] == "float32"
    assert transcribe_samples(float32_engine, sample_audio).text == SAMPLE_TEXT
    assert transcribe_samples(tiny_engine, sample_audio).text == SAMPLE_TEXT


def test_detect_languages_sample_is_english(tiny_engine, sample_audio):
    assert tiny_engine.detect_languages(sample_audio)["en"] > 0.9


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"beam_size": 3},
        {"initial_prompt": "Dogs."},
        {"word_timestamps": True},
        {"task": "translate"},
    ],
)
def test_transcribe_chunks_options_match_openai_whisper(
    float32_engine, stock_model, sample_audio, options
):
    [expected] = transcribe_with_library(stock_model, sample_audio, **options)
    [actual] = transcribe_samples(float32_engine, sample_audio, **options).segments
    assert list(actual.tokens) == expected["tokens"]
    assert actual.avg_logprob == pytest.approx(expected["avg_logprob"], abs=1e-3)
    assert actual.no_speech_prob == pytest.approx(expected["no_speech_prob"], abs=1e-3)
    expected_starts = [word["start"] for word in expected.get("words", [])]
    assert [word.start for word in actual.words] == pytest.approx(expected_starts)


def test_transcribe_chunks_several_segments_match_openai_whisper(float32_engine, stock_model):
    samples = make_sentences("adult", "child")
    expected = [segment["tokens"] for segment in transcribe_with_library(stock_model, samples)]
    segments = transcribe_samples(float32_engine, samples).segments
    assert len(segments) > 1
    assert [list(segment.tokens) for segment in segments] == expected


def test_compute_mel_matches_openai_whisper(tiny_engine, sample_audio):
    expected = whisper.log_mel_spectrogram(sample_audio, padding=480_000)[:, :-3000]
    actual = tiny_engine.get_network().compute_mel(sample_audio, 30)
    torch.testing.assert_close(actual, whisper.pad_or_trim(expected, 3000), atol=1e-4, rtol=0)


def test_get_network_adapter_equals_merged_weights_and_keeps_base(float32_engine, sample_audio):
    adapter = make_random_adapter(float32_engine.create_loss().get_adapter_shapes())
    mel = float32_engine.get_network().compute_mel(sample_audio, 30)[None]
    tokens = torch.tensor([[50258, 50259, 50359]])

    def compute_logits(network):
        return network.compute_logits(network.run_teacher_forced(tokens, network.encode_mels(mel)))

    base_logits = compute_logits(float32_engine.get_network())
    adapted_logits = compute_logits(float32_engine.get_network(adapter))
    assert not torch.allclose(adapted_logits, base_logits, atol=0.1)
    assert torch.equal(compute_logits(float32_engine.get_network()), base_logits)
    merged_model = load_whisper(TINY_WHISPER)
    adapter.merge_into(merged_model.state_dict())
    torch.testing.assert_close(merged_model(mel, tokens), adapted_logits, atol=2e-3, rtol=0)


@pytest.mark.parametrize("options", [{}, {"beam_size": 2}, {"temperature": 0.4, "best_of": 2}])
def test_transcribe_chunks_batch_equals_single_chunks(tiny_engine, sample_audio, options):
    clips = [sample_audio[:20000], make_speech("child"), sample_audio[30000:]]
    chunks = [AudioChunk(clip, "en") for clip in clips]

    def list_texts(batch):
        recognizer = LocalRecognizer(tiny_engine)
        hypotheses = recognizer.transcribe_chunks(batch, DecodingOptions(**options))
        return [hypothesis.text for hypothesis in hypotheses]

    assert list_texts(chunks) == [list_texts([chunk])[0] for chunk in chunks]


def test_transcribe_chunks_token_limit_continues_in_next_window(tiny_engine, monkeypatch):
    monkeypatch.setattr(decoder, "MAX_TOKEN_COUNT", 20)
    samples = make_sentences("adult", "elderly")
    hypothesis = transcribe_samples(tiny_engine, samples)
    times = [time for segment in hypothesis.segments for time in (segment.start, segment.end)]
    assert times == sorted(times)
    assert 8 < times[-1] <= len(samples) / 16000
    assert count_errors(f"{SAMPLE_TEXT} {SAMPLE_TEXT}", hypothesis.text).deletions == 0


def test_transcribe_chunks_fallback_sampling_is_independent_of_global_rng(
    tiny_engine, sample_audio
):
    options = {"compression_ratio_threshold": 0.01, "temperature_increment_on_fallback": 1}
    rng_state = torch.get_rng_state()
    hypothesis = transcribe_samples(tiny_engine, sample_audio[:20000], **options)
    assert hypothesis.is_sampled
    assert torch.equal(torch.get_rng_state(), rng_state)
    torch.manual_seed(5)
    assert transcribe_samples(tiny_engine, sample_audio[:20000], **options) == hypothesis


def test_transcribe_chunks_tiny_temperature_is_greedy(tiny_engine, sample_audio):
    assert transcribe_samples(tiny_engine, sample_audio, temperature=1e-300).text == SAMPLE_TEXT


def test_transcribe_chunks_control_token_in_prompt_is_text(tiny_engine, sample_audio):
    hypothesis = transcribe_samples(tiny_engine, sample_audio, initial_prompt="<|de|>", best_of=2)
    assert "yellow flower" in hypothesis.text


def test_transcribe_chunks_hotwords_change_spelling(tiny_engine, sample_audio):
    assert "Yello flower" in transcribe_samples(tiny_engine, sample_audio, hotwords="Yello").text


@pytest.mark.parametrize("language", ["yue", "zu"])  # only large-v3 has the first
def test_transcribe_chunks_unsupported_language_raises(tiny_engine, sample_audio, language):
    with pytest.raises(LanguageError, match=f"whisper-tiny has no language '{language}'"):
        LocalRecognizer(tiny_engine).transcribe_chunks([AudioChunk(sample_audio, language)])


def test_remove_hallucinations_removes_only_isolated_improbable_segments():
    def make_segment(start, probability):
        words = [
            {"start": word_start, "end": word_start + 0.5, "probability": probability}
            for word_start in range(start, start + 3)
        ]
        return {"start": start, "end": start + 2.5, "words": words}

    segments = [
        make_segment(0, 0.9),
        make_segment(3, 0.05),
        make_segment(12, 0.05),
        make_segment(20, 0.9),
    ]
    assert [segment["start"] for segment in remove_hallucinations(segments, 2)] == [0, 3, 20]
