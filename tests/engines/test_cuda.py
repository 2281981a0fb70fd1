"""Each backend against float32 on the CPU. It needs no download, no VAD and no conftest.py.

In float32 a batch must give exactly the result of each clip alone. In the backend's default
precision a near tie may be decided differently, so only scores are compared.
"""

import functools

import numpy as np
import pytest
import torch
from audio_factories import DEVICES, SAMPLE_PATH
from random_models import load_float32_engine, make_random_adapter, write_parakeet, write_whisper

from agerouter.audio import load_audio
from agerouter.engines.base import LocalRecognizer
from agerouter.engines.parakeet.loss import compute_transducer_loss
from agerouter.engines.parakeet.network import ParakeetNetwork
from agerouter.engines.parakeet.packing import encode_packs
from agerouter.engines.registry import load_engine
from agerouter.engines.whisper import decoder as whisper_decoder
from agerouter.engines.whisper.loss import TrainingWindow, compute_batch_loss
from agerouter.engines.whisper.network import WhisperNetwork
from agerouter.engines.whisper.search import SearchConfig, search_windows
from agerouter.engines.whisper.tokens import build_prompt, get_whisper_tokenizer
from agerouter.runtime.scheduler import get_scheduler
from agerouter.training.trainer import train_epochs
from agerouter.types.decoding import DecodingOptions
from agerouter.types.hypothesis import AudioChunk
from agerouter.types.lora import LoraConfig

pytestmark = pytest.mark.parametrize("device", DEVICES)

MODEL_WRITERS = {"whisper": write_whisper, "parakeet": write_parakeet}
SPEECH = load_audio(SAMPLE_PATH)
CLIPS = [SPEECH, SPEECH[20000:41234], np.tile(SPEECH[::-1], 2), SPEECH[:30000], SPEECH[9000:]]
CHUNKS = [AudioChunk(clip, "en") for clip in CLIPS]
# Whisper's windows have unequal lengths, and end after unequal numbers of tokens.
WINDOW_LENGTHS = [6, 6, 10, 2, 6]
TOKEN_LIMITS = [19, 16, 13, 10, 7]
SIX_SECOND_INDICES = [0, 1, 4]


@pytest.fixture(scope="module")
def get_engine(tmp_path_factory):
    sources = {
        family: write_model(tmp_path_factory.mktemp(family))
        for family, write_model in MODEL_WRITERS.items()
    }

    @functools.cache
    def load_once(family, device, use_float32):
        load_model = load_float32_engine if use_float32 else load_engine
        return load_model(sources[family], device)

    def get_engine(family, device="cpu", use_float32=True):
        return load_once(family, device, use_float32)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AGEROUTER_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setattr(torch.backends.cudnn, "allow_tf32", False)
        patch.setattr(whisper_decoder, "MAX_TOKEN_COUNT", 20)
        # The temperature fallback is disabled, as each device has a different random generator.
        patch.setattr(whisper_decoder.WhisperDecoder, "_is_repetitive", lambda *_: False)
        yield get_engine


@functools.cache
def get_attention_adapter(engine):
    shapes = {
        name: shape
        for name, shape in engine.weights.shapes.items()
        if "attn" in name and "relative" not in name
    }
    return make_random_adapter(shapes)


def search_clips(engine, config, indices):
    network = engine.get_network(get_attention_adapter(engine))
    prompt = build_prompt(engine.dims, "en", use_timestamps=config.use_timestamps)

    def run_search():
        clips = [CLIPS[index] for index in indices]
        encoded = network.encode_clips(clips, [WINDOW_LENGTHS[index] for index in indices])
        token_limits = [TOKEN_LIMITS[index] for index in indices]
        return search_windows(network, encoded, [prompt] * len(clips), token_limits, config)

    return get_scheduler(engine.device).run(run_search)


def transcribe_chunks(engine, chunks, **options):
    recognizer = LocalRecognizer(engine, get_attention_adapter(engine))
    return list(recognizer.transcribe_chunks(chunks, DecodingOptions(**options)))


def list_timed_words(hypothesis):
    words = [word for segment in hypothesis.segments for word in segment.words]
    return [(word.word, word.start, word.end) for word in words]


def compute_relative_error(actual, expected):
    actual = torch.as_tensor(actual).float().cpu()
    expected = torch.as_tensor(expected).float().cpu()
    return ((actual - expected).norm() / expected.norm()).item()


def compute_parakeet_loss(engine, weights):
    network = ParakeetNetwork(engine.dims, weights)
    targets = list(map(engine.vocabulary.encode_text, ["Our little dog ran.", "Garden."]))
    mels = list(map(network.compute_mel, CLIPS[:2]))
    return compute_transducer_loss(network, [mels], targets).sum()


def compute_whisper_loss(engine, weights):
    prompt = build_prompt(engine.dims, "en", use_timestamps=False)
    windows = [
        TrainingWindow(CLIPS[0], 6, prompt, [9, 99, 999]),
        TrainingWindow(CLIPS[1], 6, prompt, [99, 999]),
    ]
    network = WhisperNetwork(engine.dims, weights)
    return compute_batch_loss(network, windows, np.random.default_rng(0))


@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize("use_timestamps", [False, True])
def test_search_windows_batch_equals_single_windows(get_engine, device, use_timestamps, width):
    config = SearchConfig(use_timestamps, width=width)
    indices = range(len(CLIPS))
    batch_results = search_clips(get_engine("whisper", device), config, indices)
    single_results = [search_clips(get_engine("whisper"), config, [index])[0] for index in indices]
    assert len({tuple(result.tokens[:7]) for result in single_results}) > 1
    for actual, expected in zip(batch_results, single_results, strict=True):
        assert actual.tokens == expected.tokens
        assert actual.avg_logprob == pytest.approx(expected.avg_logprob, abs=2e-3)


def test_search_windows_sampling_is_reproducible_in_any_batch(get_engine, device):
    engine = get_engine("whisper", device)
    sampling_config = SearchConfig(use_timestamps=True, temperature=1.0, width=2)
    batch_results = search_clips(engine, sampling_config, SIX_SECOND_INDICES)
    [single_result] = search_clips(engine, sampling_config, [1])
    [greedy_result] = search_clips(engine, SearchConfig(use_timestamps=True), [1])
    assert batch_results[1].tokens == single_result.tokens
    assert single_result.tokens != greedy_result.tokens


@pytest.mark.parametrize("width", [1, 3])
def test_search_windows_default_precision_scores_match_float32(get_engine, device, width):
    reference_engine = get_engine("whisper")
    network = reference_engine.get_network(get_attention_adapter(reference_engine))
    prompt = build_prompt(network.dims, "en", use_timestamps=False)
    text_token_count = get_whisper_tokenizer(network.dims).eot
    engine = get_engine("whisper", device, use_float32=False)
    config = SearchConfig(use_timestamps=False, width=width)
    results = search_clips(engine, config, SIX_SECOND_INDICES)
    for index, result in zip(SIX_SECOND_INDICES, results, strict=True):
        encoded = network.encode_mels(network.compute_mel(CLIPS[index], 6)[None])
        inputs = torch.tensor([[*prompt, *result.tokens[:-1]]])
        states = network.run_teacher_forced(inputs, encoded)
        logits = network.compute_logits(states)[0, len(prompt) - 1 :, :text_token_count]
        logprobs = logits.log_softmax(dim=-1)[range(len(result.tokens)), result.tokens]
        assert logprobs.sum() / (len(logprobs) + 1) == pytest.approx(result.avg_logprob, abs=0.2)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("whisper", {"word_timestamps": True, "initial_prompt": "Dogs."}),
        ("parakeet", {}),
        ("parakeet", {"hotwords": "garden flower"}),
    ],
)
def test_transcribe_chunks_batch_has_words_of_single_chunks(get_engine, device, family, options):
    hypotheses = transcribe_chunks(get_engine(family, device), CHUNKS, **options)
    for chunk, actual in zip(CHUNKS, hypotheses, strict=True):
        [expected] = transcribe_chunks(get_engine(family), [chunk], **options)
        assert expected.text != ""
        assert list_timed_words(expected) != []
        assert actual.text == expected.text
        assert list_timed_words(actual) == list_timed_words(expected)


@pytest.mark.parametrize(("use_float32", "tolerance"), [(True, 1e-3), (False, 0.1)])
def test_encode_clips_parakeet_batch_equals_single_clips(
    get_engine, device, use_float32, tolerance
):
    def encode_batch(engine, clips):
        network = engine.get_network(get_attention_adapter(engine))
        scheduler = get_scheduler(engine.device)
        return scheduler.run(lambda: network.encode_clips(clips))

    batch_states = encode_batch(get_engine("parakeet", device, use_float32), CLIPS)
    for clip, actual in zip(CLIPS, batch_states, strict=True):
        [expected] = encode_batch(get_engine("parakeet"), [clip])
        assert compute_relative_error(actual, expected) < tolerance


@pytest.mark.parametrize(("use_float32", "tolerance"), [(True, 1e-2), (False, 0.1)])
def test_encode_packs_with_caches_matches_cpu(get_engine, device, use_float32, tolerance):
    def encode_twice(engine):
        packs = [CLIPS[:2], CLIPS[2:3], CLIPS[3:]]
        encode = functools.partial(encode_packs, engine.get_network(), packs, [{}, None, {}])
        scheduler = get_scheduler(engine.device)
        scheduler.run(encode)
        return scheduler.run(encode)

    actual_clips = encode_twice(get_engine("parakeet", device, use_float32))
    for actual, expected in zip(actual_clips, encode_twice(get_engine("parakeet")), strict=True):
        assert compute_relative_error(actual.frames, expected.frames) < tolerance


def test_transcribe_chunks_parakeet_default_precision_starts_like_float32(
    get_engine, device, monkeypatch
):
    # On random weights, a later difference can change the start of a beam search's result.
    monkeypatch.setattr("agerouter.engines.parakeet.decoder.BEAM_LANGUAGES", ())

    def list_text_prefixes(engine):
        return [hypothesis.text[:2] for hypothesis in transcribe_chunks(engine, CHUNKS)]

    actual = list_text_prefixes(get_engine("parakeet", device, use_float32=False))
    expected = list_text_prefixes(get_engine("parakeet"))
    assert np.count_nonzero(np.equal(actual, expected)) > len(CHUNKS) / 2


@pytest.mark.parametrize(("use_float32", "tolerance"), [(True, 1e-3), (False, 0.05)])
@pytest.mark.parametrize("family", MODEL_WRITERS)
def test_extract_features_matches_float32(get_engine, device, family, use_float32, tolerance):
    batch_features = get_engine(family, device, use_float32).extract_features(CLIPS[:2], (1, 2))
    for clip, actual in zip(CLIPS[:2], batch_features, strict=True):
        [expected] = get_engine(family).extract_features([clip], (1, 2))
        assert compute_relative_error(actual, expected) < tolerance


def test_detect_languages_matches_cpu(get_engine, device):
    expected = get_engine("whisper").detect_languages(SPEECH)
    actual = get_engine("whisper", device).detect_languages(SPEECH)
    assert actual == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("family", "compute_loss"),
    [("whisper", compute_whisper_loss), ("parakeet", compute_parakeet_loss)],
)
def test_train_epochs_losses_match_float32(get_engine, device, family, compute_loss, tmp_path):
    def record_losses(engine, checkpoint_directory):
        losses = []

        def compute_step_losses(weights, *_):
            loss = compute_loss(engine, weights)
            losses.append(loss.item())
            yield loss

        config = LoraConfig(epochs=1, rank=2, learning_rate=0.005)
        shapes = engine.create_loss().get_adapter_shapes()
        list(train_epochs(engine, shapes, config, 4, compute_step_losses, checkpoint_directory))
        return losses

    actual = record_losses(get_engine(family, device, use_float32=False), tmp_path / "default")
    expected = record_losses(get_engine(family), tmp_path / "float32")
    assert actual == pytest.approx(expected, rel=0.05)
    assert actual[-1] < actual[0]
