from dataclasses import replace

import numpy as np
import pytest
import torch
from audio_factories import SAMPLE_TEXT, make_speech
from hypothesis import given, settings
from hypothesis import strategies as st
from whisper.tokenizer import get_tokenizer

import agerouter
from agerouter.audio.samples import get_duration
from agerouter.bundle.store import Bundle
from agerouter.corpus import read_manifest
from agerouter.engines.training import mask_spectrum
from agerouter.errors import BundleError
from agerouter.runtime.lora import Adapter
from agerouter.training.adapters import train_route
from agerouter.training.distillation import distill_adapter
from agerouter.training.examples import load_training_clips
from agerouter.training.reference_formatting import TimedWord
from agerouter.training.word_editing import splice_word
from agerouter.types.lora import LoraConfig

TOKENIZER = get_tokenizer(True, language="en", task="transcribe")
SECONDS_PER_TIMESTAMP_TOKEN = 0.02
MAX_DECODER_TOKENS = 448


@pytest.fixture(scope="module")
def clips(tiny_engine, manifests):
    return load_training_clips(tiny_engine, read_manifest(manifests.train).utterances[::3], [])


def decode_timestamps(tokens):
    offsets = [token - TOKENIZER.timestamp_begin for token in tokens]
    return [SECONDS_PER_TIMESTAMP_TOKEN * offset for offset in offsets if offset >= 0]


@settings(max_examples=12)
@given(st.integers(0, 9999), st.sampled_from([9, 15]))
def test_build_windows_gives_one_full_window_and_ordered_timestamps(
    tiny_engine, clips, seed, clip_count
):
    examples = (clips * 3)[:clip_count]
    windows = tiny_engine.create_loss().build_windows(examples, np.random.default_rng(seed))
    assert [window.window_seconds for window in windows].count(30) == 1
    for window in windows:
        timestamps = decode_timestamps(window.target_tokens)
        assert timestamps == sorted(timestamps)
        assert max(timestamps, default=0) <= window.window_seconds
        assert get_duration(window.samples) <= window.window_seconds
        assert len(window.prompt) + len(window.target_tokens) <= MAX_DECODER_TOKENS
        assert window.target_tokens[-1] == TOKENIZER.eot


def test_build_windows_text_that_spells_control_token_stays_text(tiny_engine, clips):
    clip = replace(clips[0], words=[TimedWord("<|endoftext|>")])
    window, *_ = tiny_engine.create_loss().build_windows([clip], np.random.default_rng(0))
    text_tokens = window.target_tokens[:-1]
    assert TOKENIZER.decode(text_tokens) == " <|endoftext|>"
    assert TOKENIZER.eot not in text_tokens


@given(st.integers(0, 9999), st.booleans())
def test_splice_word_repeats_or_deletes_one_word_in_audio_and_text(clips, seed, repeat):
    samples = clips[0].utterance.load_audio()
    words = clips[0].words
    rng = np.random.default_rng(seed)
    spliced_samples, spliced_words, index = splice_word(samples, words, rng, repeat=repeat)
    word = words[index]
    replacement = [word, word] if repeat else []
    assert spliced_words == [*words[:index], *replacement, *words[index + 1 :]]
    expected_change = word.span.duration if repeat else -word.span.duration
    actual_change = get_duration(spliced_samples) - get_duration(samples)
    assert -0.12 < actual_change - expected_change < 0.62  # the pause, and the cuts' tolerance


@pytest.mark.slow
def test_train_route_adapter_that_learns_new_word_is_enabled(trained_bundle, manifests, tmp_path):
    target_text = SAMPLE_TEXT.replace("yellow", "purple")

    def read_relabeled_clips(path):
        utterances = read_manifest(path).utterances
        return [replace(clip, text=target_text.upper(), group="child") for clip in utterances]

    train = read_relabeled_clips(manifests.train)
    dev = read_relabeled_clips(manifests.dev)
    tuning = LoraConfig(epochs=3, rank=4, learning_rate=3e-3, dev_clips=5)
    bundle = Bundle.open(trained_bundle).copy(tmp_path)
    route = train_route(bundle, "child", train, dev, [], tuning=tuning)
    assert route.enabled
    assert route.languages == ["en"]
    router = agerouter.load(tmp_path)
    assert router.transcribe(make_speech("child", 30), language="en").text == target_text
    assert router.transcribe(make_speech("adult", 30), language="en").text == SAMPLE_TEXT


@pytest.mark.slow
def test_train_route_average_keeps_mean_of_both_adapters(trained_bundle, manifests, tmp_path):
    train = read_manifest(manifests.train).utterances
    dev = read_manifest(manifests.dev).utterances
    bundle = Bundle.open(trained_bundle).copy(tmp_path)

    def train_adapter(seed, average):
        tuning = LoraConfig(epochs=1, rank=2, replay=0, dev_clips=1, seed=seed)
        route = train_route(bundle, "child", train, dev, [], tuning=tuning, average=average)
        return Adapter.from_bytes(bundle.file_contents[route.weights.file])

    first = train_adapter(1, average=False)
    second = train_adapter(2, average=False)
    assert train_adapter(1, average=True).digest == first.average_with(second).digest


def test_train_route_average_without_adapter_is_refused(manifests, tmp_path):
    train = read_manifest(manifests.train).utterances
    dev = read_manifest(manifests.dev).utterances
    bundle = Bundle.open_or_create(tmp_path)
    with pytest.raises(BundleError, match="no fine-tuned child adapter to average with"):
        train_route(bundle, "child", train, dev, [], tuning=LoraConfig(), average=True)


@pytest.mark.slow
def test_distill_adapter_moves_short_window_states_towards_full_window(
    tiny_engine, manifests, sample_audio
):
    def encode_sample(window_seconds, adapter=None):
        network = tiny_engine.get_network(adapter)
        mel = network.compute_mel(sample_audio, window_seconds)
        return network.encode_mels(mel[None])[0, :200]

    clips = [replace(clip, text=None) for clip in read_manifest(manifests.dev).utterances[:4]]
    lora_config = LoraConfig(epochs=6, rank=4, learning_rate=2e-3)
    *_, adapter = distill_adapter(tiny_engine, clips, lora_config, [])
    expected = encode_sample(30)
    initial_distance = (encode_sample(6) - expected).abs().mean()
    distilled_distance = (encode_sample(6, adapter) - expected).abs().mean()
    assert distilled_distance < 0.95 * initial_distance


@given(st.integers(0, 9999))
def test_mask_spectrum_leaves_most_values_unchanged(seed):
    mel = torch.rand(80, 300, generator=torch.Generator().manual_seed(0))
    masked_mel = mel.clone()
    mask_spectrum(masked_mel, np.random.default_rng(seed))
    assert (masked_mel == mel).float().mean() > 0.5
