import itertools
import json
import shutil

import numpy as np
import pytest
from audio_factories import (
    SAMPLE_PATH,
    SAMPLE_TEXT,
    make_speech,
    needs_parakeet,
    read_json_output,
    start_python,
    transcribe_samples,
)
from random_models import NON_ENGLISH_SUBWORDS, write_parakeet

from agerouter.audio.augment import generate_noise
from agerouter.audio.vad import find_speech
from agerouter.engines.base import LocalRecognizer
from agerouter.engines.registry import load_engine
from agerouter.errors import ModelError
from agerouter.runtime.int8 import get_int8_weight_limit
from agerouter.runtime.model_files import PARAKEET_MODEL_ID
from agerouter.types.hypothesis import AudioChunk


@pytest.fixture(scope="module")
def pretrained_engine():
    return load_engine(PARAKEET_MODEL_ID, "cpu")


@pytest.fixture
def model_copy(random_parakeet, tmp_path):
    return shutil.copytree(random_parakeet, tmp_path / "model")


def test_transcribe_chunks_english_suppresses_other_scripts_and_controls(sample_audio, tmp_path):
    engine = load_engine(write_parakeet(tmp_path, non_english_bias=30.0), "cpu")
    segments = transcribe_samples(engine, sample_audio).segments
    token_ids = [token_id for segment in segments for token_id in segment.tokens]
    assert min(token_ids) >= len(NON_ENGLISH_SUBWORDS)


def test_transcribe_chunks_batch_of_any_lengths_equals_single_chunks(random_parakeet, sample_audio):
    recognizer = LocalRecognizer(load_engine(random_parakeet, "cpu"))
    samples = np.tile(sample_audio, 5)
    chunks = [AudioChunk(samples[:length], "en") for length in (70000, 1, 320000, 900)]
    batch_texts = [hypothesis.text for hypothesis in recognizer.transcribe_chunks(chunks)]
    assert batch_texts == [next(recognizer.transcribe_chunks([chunk])).text for chunk in chunks]


@pytest.mark.skipif(not get_int8_weight_limit(), reason="needs a processor with AVX2")
def test_load_engine_int8_cache_is_written_once_and_rebuilt_if_corrupt(
    random_parakeet, sample_audio, tmp_path, monkeypatch
):
    monkeypatch.setenv("AGEROUTER_CACHE", str(tmp_path))
    code = f"""
import json, pathlib, time
from agerouter.audio import load_audio
from agerouter.engines.base import LocalRecognizer
from agerouter.engines.parakeet.engine import ParakeetEngine
from agerouter.engines.parakeet.weights import ParakeetCheckpoint
from agerouter.types.hypothesis import AudioChunk

written_directories = []
write_int8 = ParakeetCheckpoint._write_int8

def write_slowly(checkpoint, directory):
    written_directories.append(directory)
    time.sleep(0.5)
    write_int8(checkpoint, directory)

ParakeetCheckpoint._write_int8 = write_slowly
cache_directory = pathlib.Path({str(tmp_path)!r})
(cache_directory / f"ready-{{time.time_ns()}}").touch()
while len(list(cache_directory.glob("ready-*"))) < 2:
    time.sleep(0.01)
recognizer = LocalRecognizer(ParakeetEngine({random_parakeet!r}, "cpu"))
[hypothesis] = recognizer.transcribe_chunks([AudioChunk(load_audio({str(SAMPLE_PATH)!r}), "en")])
print(json.dumps(dict(write_count=len(written_directories), text=hypothesis.text)))
"""
    processes = [start_python(code), start_python(code)]
    outputs = list(map(read_json_output, processes))
    assert sorted(output["write_count"] for output in outputs) == [0, 1]

    [shard_path] = tmp_path.glob("int8/*/rest.safetensors")
    corrupt_bytes = b"\x7f" * 3000
    shard_path.write_bytes(shard_path.read_bytes()[: -len(corrupt_bytes)] + corrupt_bytes)
    text = transcribe_samples(load_engine(random_parakeet, "cpu"), sample_audio).text
    assert [output["text"] for output in outputs] == [text, text]
    assert not shard_path.read_bytes().endswith(corrupt_bytes)


def test_load_engine_truncated_weights_raises(model_copy):
    (model_copy / "model.safetensors").write_bytes(b"cut")
    with pytest.raises(ModelError, match="cannot be read as a Parakeet model"):
        load_engine(str(model_copy))


def test_load_engine_unsupported_architecture_raises(model_copy):
    config = json.loads((model_copy / "config.json").read_text())
    config["encoder_config"]["scale_input"] = True
    (model_copy / "config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match="scale_input is True"):
        load_engine(str(model_copy))


@needs_parakeet
def test_transcribe_chunks_returns_sentences_with_timed_words(pretrained_engine, sample_audio):
    samples = np.concatenate([np.pad(sample_audio, 12000), make_speech("elderly")])
    first, second = transcribe_samples(pretrained_engine, samples).segments
    assert [word.word.strip() for word in first.words] == SAMPLE_TEXT.split()
    assert second.text == SAMPLE_TEXT
    start, end = find_speech(sample_audio).span
    # Float32 ends 0.39 s late here, and int8 may differ from it by a frame of 0.08 s.
    assert (first.start, first.end) == pytest.approx((start + 0.75, end + 0.75), abs=0.48)
    words = first.words + second.words
    for word, next_word in itertools.pairwise(words):
        assert word.start < word.end <= next_word.start
    for word in words:
        assert 0.5 < word.probability <= 1


@needs_parakeet
@pytest.mark.parametrize("noise_gain", [0, 1 / 9])
def test_engine_silence_or_noise_has_no_text_and_no_speech(pretrained_engine, noise_gain):
    samples = generate_noise(48000, np.random.default_rng(0)) * noise_gain
    assert transcribe_samples(pretrained_engine, samples).text == ""
    assert not pretrained_engine.contains_speech(samples)


@needs_parakeet
def test_contains_speech_sample_returns_true(pretrained_engine, sample_audio):
    assert pretrained_engine.contains_speech(sample_audio)


@needs_parakeet
@pytest.mark.parametrize("option_name", ["hotwords", "initial_prompt"])
def test_transcribe_chunks_boosts_unclear_hotwords_and_inserts_none(
    pretrained_engine, sample_audio, option_name
):
    noise = np.random.default_rng(0).normal(0, 3 * sample_audio.std(), len(sample_audio))
    samples = sample_audio + noise.astype(np.float32)
    options = {option_name: "little garden yellow flower Kubernetes"}
    assert "flower" not in transcribe_samples(pretrained_engine, samples).text
    assert transcribe_samples(pretrained_engine, samples, **options).text == SAMPLE_TEXT
