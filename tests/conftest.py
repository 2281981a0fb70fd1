"""Fixtures that all tests share."""

import functools
import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from audio_factories import (
    CORPORA_DIRECTORY,
    REPOSITORY_ROOT,
    SAMPLE_PATH,
    TINY_WHISPER,
    write_corpus,
    write_demographic_corpus,
)
from hypothesis import settings
from random_models import write_parakeet

import agerouter
from agerouter.audio import load_audio
from agerouter.bundle.export import export_route
from agerouter.bundle.store import Bundle
from agerouter.cli import main
from agerouter.corpus import read_manifest
from agerouter.engines.base import LocalRecognizer
from agerouter.engines.registry import load_engine
from agerouter.training.adapters import train_route
from agerouter.training.corpora import read_splits
from agerouter.training.svm import train_classifier
from agerouter.types.lora import LoraConfig

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def _isolate_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AGEROUTER_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))
        # On OpenMP, openai-whisper's word timing resets torch's thread count, and so its rounding.
        patch.setenv("NUMBA_THREADING_LAYER", "workqueue")
        # The examples of the docs name no bundle, and must not need Parakeet's weights.
        patch.setattr("agerouter.bundle.store.DEFAULT_BUNDLE", "base")
        yield


@pytest.fixture(autouse=True)
def _restore_thread_count():
    """Undo `--threads`, which is process-wide, because trained weights depend on it."""
    thread_count = torch.get_num_threads()
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture(scope="session")
def sample_audio():
    return load_audio(SAMPLE_PATH)


@pytest.fixture(scope="session")
def tiny_engine():
    return load_engine(TINY_WHISPER, "cpu")


@pytest.fixture(scope="session")
def base_router():
    return agerouter.load("base")


@pytest.fixture(scope="session")
def random_parakeet(tmp_path_factory):
    return write_parakeet(tmp_path_factory.mktemp("parakeet"))


@pytest.fixture(scope="session")
def manifests(tmp_path_factory):
    directory = tmp_path_factory.mktemp("corpus")
    return SimpleNamespace(
        train=write_corpus(directory, "train.jsonl", range(6)),
        dev=write_corpus(directory, "dev.jsonl", range(10, 13)),
        test=write_corpus(directory, "test.jsonl", [20], ["child", "adult"]),
    )


@pytest.fixture(scope="session")
def splits():
    return read_splits(CORPORA_DIRECTORY, REPOSITORY_ROOT / "data_manifests")


@pytest.fixture(scope="session")
def demographic_manifests(tmp_path_factory):
    directory = tmp_path_factory.mktemp("people")
    return SimpleNamespace(
        train=write_demographic_corpus(directory, "train.csv", range(2)),
        dev=write_demographic_corpus(directory, "dev.csv", [10]),
        test=write_demographic_corpus(directory, "test.csv", [20]),
    )


@pytest.fixture(scope="session")
def trained_bundle(manifests, tmp_path_factory):
    """Return the directory of a whisper-tiny bundle whose child route failed validation."""
    bundle = Bundle.open_or_create(tmp_path_factory.mktemp("trained"))
    train = read_manifest(manifests.train).utterances
    dev = read_manifest(manifests.dev).utterances
    train_classifier(bundle, train, dev, [], name="encoder", base_model=TINY_WHISPER)
    train_classifier(bundle, train, dev, [])
    tuning = LoraConfig(epochs=1, rank=2, dev_clips=2)
    train_route(bundle, "child", train, dev, [], tuning=tuning, base_model=TINY_WHISPER)
    return bundle.directory


@pytest.fixture(scope="session")
def enabled_route_bundle(trained_bundle, tmp_path_factory):
    """Return the directory of a copy of `trained_bundle` with the child route enabled."""
    directory = shutil.copytree(trained_bundle, tmp_path_factory.mktemp("on") / "bundle")
    bundle = Bundle.open(directory)
    bundle.settings.routes_by_name["child"].enabled = True
    bundle.save()
    return directory


@pytest.fixture(scope="session")
def random_parakeet_bundle(random_parakeet, manifests, tmp_path_factory):
    """Return the directory of a bundle on `random_parakeet`, with the child route enabled."""
    directory = tmp_path_factory.mktemp("bundle")
    data_options = manifests.train, "--dev", manifests.dev
    options = [*data_options, "--base-model", random_parakeet, "-o", directory]
    for command in ("classifier --classifier encoder", "adapter --route child --epochs 2 --rank 2"):
        with pytest.raises(SystemExit, match=r"^0$"):
            main(["train", *command.split(), *map(str, options)])
    bundle = Bundle.open(directory)
    assert bundle.settings.multilingual_model == "openai/whisper-base"
    assert bundle.settings.fallback_model == "openai/whisper-small"
    bundle.settings.multilingual_model = TINY_WHISPER
    bundle.settings.fallback_model = None
    bundle.settings.routes_by_name["child"].enabled = True
    bundle.save()
    return directory


@pytest.fixture(scope="session")
def router(enabled_route_bundle):
    return agerouter.load(enabled_route_bundle)


@pytest.fixture
def cli(capsys):
    """Return a function that runs the command line. An uncaught exception fails the test."""

    def run_command(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        records = []
        if "--jsonl" in arguments:
            records = [json.loads(line) for line in out.splitlines()]
        return SimpleNamespace(status=exit_info.value.code, out=out, err=err, records=records)

    return run_command


@pytest.fixture(scope="session")
def export_tiny_route(enabled_route_bundle, tmp_path_factory):
    """Return a function that exports a route of the tiny bundle once, and returns its path."""

    @functools.cache
    def export_once(route, export_format):
        directory = tmp_path_factory.mktemp("exported")
        export_route(Bundle.open(enabled_route_bundle), route, export_format, directory)
        return str(directory / "model.pt" if export_format == "openai" else directory)

    return export_once


@pytest.fixture
def decoded_chunks(monkeypatch):
    """Return a list that collects each chunk that reaches a local recogniser."""
    recorded_chunks = []
    transcribe_chunks = LocalRecognizer.transcribe_chunks

    def record_chunks(self, chunks, decoding):
        recorded_chunks.extend(chunks)
        return transcribe_chunks(self, chunks, decoding)

    monkeypatch.setattr(LocalRecognizer, "transcribe_chunks", record_chunks)
    return recorded_chunks
