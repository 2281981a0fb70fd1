"""The registry of host backends, and the backends that need no real library."""

from types import SimpleNamespace

import pytest
from audio_factories import SAMPLE_TEXT, make_conversation

import agerouter
from agerouter.integrations import registry
from agerouter.integrations.base import HostBackend, HostCall, TimedResult
from agerouter.integrations.function import FunctionBackend
from agerouter.integrations.whisperx import WhisperXBackend


class ToyModel:
    """A model of a new library, which returns a list of (start, text) pairs."""

    def transcribe(self, audio, language=None):
        return [(0.0, f"toy text in {language}")]


class ToyBackend(HostBackend):
    """All that a new host's file has to define."""

    @classmethod
    def matches_model(cls, model):
        return isinstance(model, ToyModel)

    def convert_result(self, transcript, call):
        return [(0.0, transcript.text)]

    def merge_results(self, timed_results, duration):
        merged_result = []
        for offset, result in timed_results:
            merged_result += [(offset + start, text) for start, text in result]
        return merged_result


class FakeWhisperXPipeline:
    """Has the attributes that the backend reads from a pipeline that was loaded to translate."""

    __module__ = "whisperx.asr"
    preset_language = "de"
    tokenizer = SimpleNamespace(task=50358, translate=50358)
    options = SimpleNamespace(initial_prompt="Pets.", hotwords=None)
    model = SimpleNamespace(model=SimpleNamespace(is_multilingual=True))

    def transcribe(self, audio, batch_size=None, language=None, task=None):
        raise NotImplementedError


def test_wrap_registered_toy_host_converts_and_merges_results(
    router, enabled_route_bundle, monkeypatch
):
    monkeypatch.setattr(registry, "HOST_BACKENDS", (*registry.HOST_BACKENDS, ToyBackend))
    wrapped = agerouter.wrap(ToyModel(), child=router, bundle=enabled_route_bundle, turns=True)
    samples, turn_starts = make_conversation("adult", "child")
    result = wrapped.transcribe(samples, language="en")
    assert [text for _, text in result] == ["toy text in en", SAMPLE_TEXT]
    assert [start for start, _ in result] == pytest.approx(turn_starts, abs=0.5)


def test_create_host_backend_unregistered_host_returns_function_backend():
    assert isinstance(registry.create_host_backend(ToyModel()), FunctionBackend)


def test_whisperx_resolve_options_call_overrides_presets():
    backend = registry.create_host_backend(FakeWhisperXPipeline())
    assert isinstance(backend, WhisperXBackend)
    preset_call = HostCall(backend, ("a.wav",), {})
    assert preset_call.language == "de"
    assert preset_call.options["task"] == "translate"
    assert preset_call.options["initial_prompt"] == "Pets."
    assert HostCall(backend, ("a.wav", None, "fr"), {}).language == "fr"


def test_whisperx_merge_results_shifts_segments():
    backend = WhisperXBackend(FakeWhisperXPipeline())
    result = {"segments": [{"text": " Hi.", "start": 0.5, "end": 1.0}], "language": "en"}
    merged_result = backend.merge_results([TimedResult(0, result), TimedResult(2, result)], 4)
    shifted_segment = {"text": " Hi.", "start": 2.5, "end": 3.0}
    assert merged_result == {"segments": [*result["segments"], shifted_segment], "language": "en"}
