"""The cache's files: corrupt entries, and directories that cannot be written."""

import errno
import os
import resource
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from audio_factories import SAMPLE_TEXT, TINY_WHISPER, make_speech, transcribe_samples

import agerouter
from agerouter import cache, storage
from agerouter.engines.parakeet.weights import ParakeetCheckpoint
from agerouter.engines.registry import load_engine
from agerouter.errors import AgeRouterError
from agerouter.runtime.int8 import get_int8_weight_limit

needs_int8 = pytest.mark.skipif(not get_int8_weight_limit(), reason="needs a processor with AVX2")


@pytest.fixture
def uncreatable_cache(tmp_path, monkeypatch):
    """Put the cache below a regular file, where not even root can create it."""
    (tmp_path / "file").touch()
    monkeypatch.setenv("AGEROUTER_CACHE", str(tmp_path / "file/cache"))


def load_and_transcribe(model_source, samples):
    return transcribe_samples(load_engine(model_source, "cpu"), samples).text


def test_read_cached_any_corruption_returns_none(tmp_path):
    path = tmp_path / "entry"
    other_path = tmp_path / "other"
    cache.write_cached(path, b"content")
    cache.write_cached(other_path, b"content")
    assert cache.require_cached(path) == b"content"

    stored_bytes = path.read_bytes()
    corrupt_contents = [bytes(len(stored_bytes)), other_path.read_bytes()]
    for index in range(len(stored_bytes)):
        flipped_bytes = bytearray(stored_bytes)
        flipped_bytes[index] ^= 1
        corrupt_contents += [flipped_bytes, stored_bytes[:index]]
    for content in corrupt_contents:
        path.write_bytes(content)
        assert cache.read_cached(path) is None
        with pytest.raises(AgeRouterError, match="run again"):
            cache.require_cached(path)


def test_ensure_directory_writes_once_and_again_after_corruption(tmp_path):
    weights_path = tmp_path / "model" / "weights"

    def write_weights():
        storage.write_atomically(weights_path, "valid")

    def ensure_weights():
        return cache.ensure_directory(weights_path.parent, write_weights)

    with ThreadPoolExecutor(3) as executor:
        futures = [executor.submit(ensure_weights) for _ in range(3)]
    assert sorted(future.result() for future in futures) == [False, True, True]
    for corrupt_weights in (lambda: weights_path.write_text("invalid"), weights_path.unlink):
        corrupt_weights()
        assert not ensure_weights()
        assert weights_path.read_text() == "valid"


@needs_int8
def test_load_engine_read_only_cache_reuses_int8_weights(
    random_parakeet, sample_audio, monkeypatch
):
    expected_text = load_and_transcribe(random_parakeet, sample_audio)

    def raise_read_only_error(*_args, **_kwargs):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(Path, "mkdir", raise_read_only_error)
    monkeypatch.setattr(storage.filelock, "FileLock", raise_read_only_error)
    monkeypatch.setattr(
        ParakeetCheckpoint, "_convert_to_int8", lambda *_: pytest.fail("converted again")
    )
    assert load_and_transcribe(random_parakeet, sample_audio) == expected_text


@needs_int8
def test_load_engine_uncreatable_cache_converts_in_memory(random_parakeet, sample_audio, request):
    expected_text = load_and_transcribe(random_parakeet, sample_audio)
    request.getfixturevalue("uncreatable_cache")
    assert load_and_transcribe(random_parakeet, sample_audio) == expected_text


@needs_int8
def test_load_engine_full_cache_converts_in_memory_and_leaves_no_file(
    random_parakeet, sample_audio, tmp_path, monkeypatch
):
    expected_text = load_and_transcribe(random_parakeet, sample_audio)
    monkeypatch.setenv("AGEROUTER_CACHE", str(tmp_path))
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, hard_limit))
    try:
        engine = load_engine(random_parakeet, "cpu")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    assert transcribe_samples(engine, sample_audio).text == expected_text
    assert os.listdir(tmp_path / "int8") == []


@pytest.mark.usefixtures("uncreatable_cache")
@pytest.mark.parametrize(
    "command",
    [
        "classifier --classifier cnn1d --epochs 1 --no-augment",
        "adapter --route child --epochs 1 --rank 1 --dev-clips 1 --replay 0",
    ],
)
@pytest.mark.slow
def test_train_uncreatable_cache_succeeds_with_one_warning(
    cli, demographic_manifests, tmp_path, command
):
    result = cli(
        "train", *command.split(), demographic_manifests.test, "--dev", demographic_manifests.dev,
        "--base-model", TINY_WHISPER, "-o", tmp_path / "bundle",
    )  # fmt: skip
    assert result.status == 0, result.err
    assert result.err.count("cannot write to the cache") == 1


@pytest.mark.usefixtures("uncreatable_cache")
def test_child_model_uncreatable_cache_transcribes(export_tiny_route, enabled_route_bundle):
    import faster_whisper

    host_model = faster_whisper.WhisperModel(export_tiny_route("baseline", "ctranslate2"), "cpu")
    child_model = agerouter.child_model(host_model, enabled_route_bundle)
    segments, _ = child_model.transcribe(make_speech("adult"), language="en", beam_size=1)
    assert next(segments).text.strip() == SAMPLE_TEXT
