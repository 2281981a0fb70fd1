"""whisperX pins its own torch, so `scripts/test-whisperx` runs this in another environment."""

import pytest
from audio_factories import SAMPLE_TEXT, make_conversation, make_speech

import agerouter

whisperx = pytest.importorskip("whisperx", reason="needs whisperX: run scripts/test-whisperx")


def test_wrap_whisperx_child_and_conversation_return_host_result_type(
    export_tiny_route, router, enabled_route_bundle
):
    model_path = export_tiny_route("baseline", "ctranslate2")
    host = whisperx.load_model(model_path, "cpu", compute_type="int8")
    wrapped = agerouter.wrap(host, child=router, bundle=enabled_route_bundle, turns=True)
    host_result = host.transcribe(make_speech("adult"), batch_size=2)
    for segment in host_result["segments"]:
        segment["speaker"] = "SPEAKER_00"
    assert wrapped.transcribe(make_speech("adult"), batch_size=2) == host_result

    child_result = wrapped.transcribe(make_speech("child"), batch_size=2)
    assert child_result.keys() == host_result.keys()
    assert child_result["segments"][0].keys() == host_result["segments"][0].keys()
    assert child_result["segments"][0]["text"].strip() == SAMPLE_TEXT
    assert wrapped.last_decision.route == "child"

    samples, turn_starts = make_conversation("adult", "child", "adult")
    segments = wrapped.transcribe(samples, language="en")["segments"]
    assert [segment["start"] for segment in segments] == pytest.approx(turn_starts, abs=0.5)
    routes = [decision.route for decision in wrapped.last_decisions]
    assert routes == ["baseline", "child", "baseline"]

    wrapped.transcribe(make_speech("child"), task="translate")
    assert wrapped.last_decision.route == "baseline"
