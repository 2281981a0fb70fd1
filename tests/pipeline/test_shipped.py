"""The shipped bundles: `base` on audio, and the stored adapter of `parakeet`."""

import os

import numpy as np
import pytest
from audio_factories import SAMPLE_PATH, SAMPLE_TEXT, make_speech, read_json_output, start_python

import agerouter
from agerouter.audio.augment import generate_noise
from agerouter.audio.vad import find_speech
from agerouter.bundle.store import Bundle
from agerouter.pipeline.configuration import configure_bundle
from agerouter.runtime.lora import Adapter
from agerouter.types.decoding import DEFAULT_DECODING
from agerouter.types.hypothesis import AudioChunk


def test_transcribe_short_clip_takes_general_route_with_speech_times(base_router, sample_audio):
    transcript = base_router.transcribe(np.pad(sample_audio, 32000))
    [segment] = transcript.segments
    assert transcript.text == SAMPLE_TEXT
    assert transcript.language == "en"
    assert segment.route == "general"
    assert segment.start == pytest.approx(2, abs=0.4)
    assert segment.end == pytest.approx(2 + len(sample_audio) / 16000, abs=0.4)
    assert base_router.decide(sample_audio).route == "general"


@pytest.mark.parametrize(
    "options", [{"route": "baseline"}, {"language": "de"}, {"beam_size": 2}, {"task": "translate"}]
)
def test_transcribe_options_outside_general_route_take_baseline(base_router, sample_audio, options):
    transcript = base_router.transcribe(sample_audio[:24000], **{"language": "en"} | options)
    assert transcript.decision.route == "baseline"


def test_load_without_short_windows_takes_baseline():
    assert agerouter.load("base", short_windows=False).decide(SAMPLE_PATH).route == "baseline"


def test_transcribe_chunks_looping_clip_retries_full_window(base_router, sample_audio, monkeypatch):
    def transcribe_on_route(route_name):
        recognizer = base_router.models.get_recognizer(route_name)
        return next(
            recognizer.transcribe_chunks([AudioChunk(sample_audio, "en")], DEFAULT_DECODING)
        )

    monkeypatch.setattr("agerouter.engines.whisper.decoder.MAX_TOKENS_PER_SECOND", 0)
    assert transcribe_on_route("general") == transcribe_on_route("baseline")


def test_transcribe_all_matches_single_calls_and_yields_errors(base_router):
    clips = [make_speech("adult", seed)[: 20000 + 4000 * seed] for seed in range(9)]
    *transcripts, error = base_router.transcribe_all([*clips, b"no sound"], language="en")
    expected_texts = [base_router.transcribe(clip, language="en").text for clip in clips]
    assert [transcript.text for transcript in transcripts] == expected_texts
    assert isinstance(error, agerouter.AgeRouterError)


@pytest.mark.parametrize(
    ("pause", "options"), [(6, {}), (1.5, {}), (1.5, {"word_timestamps": True})]
)
def test_transcribe_segments_start_and_end_with_speech(base_router, sample_audio, pause, options):
    start, end = find_speech(sample_audio).span
    samples = np.tile(np.pad(sample_audio, (int(pause * 16000), 0)), 3)
    samples += generate_noise(len(samples), np.random.default_rng(0)) / 1000
    offsets = pause + np.arange(3) * len(samples) / 3 / 16000
    segments = base_router.transcribe(samples, language="en", **options).segments
    assert [segment.text for segment in segments] == [SAMPLE_TEXT] * 3
    assert [segment.start for segment in segments] == pytest.approx(offsets + start, abs=0.5)
    assert [segment.end for segment in segments] == pytest.approx(offsets + end, abs=0.5)


def test_transcribe_quiet_sentence_after_loud_one_is_kept(base_router, sample_audio):
    sentences = [sample_audio, sample_audio[:40000] / 10]
    samples = np.concatenate([np.pad(sentence, (0, 4000)) for sentence in sentences])
    assert base_router.transcribe(samples, language="en").text.count("little dog") == 2


def test_transcribe_preserves_process_state_and_exits_cleanly(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("KMP_", "ORT_"))]:
        monkeypatch.delenv(name)  # libraries have set these in this process
    code = f"""
import json, os, random, numpy, torch
from concurrent.futures import ThreadPoolExecutor

def get_process_state():
    generators = random.getstate(), numpy.random.get_state(), torch.get_rng_state().tolist()
    threads = torch.get_num_threads(), ThreadPoolExecutor().submit(torch.get_num_threads).result()
    return dict(os.environ, generators=hash(str(generators)), threads=threads)

torch.set_num_threads(3)
state_before = get_process_state()
import agerouter
agerouter.load("base").transcribe({str(SAMPLE_PATH)!r}, language="en", temperature=0.3)
print(json.dumps([state_before, get_process_state()]))
"""
    state_before, state_after = read_json_output(start_python(code))
    assert state_after == state_before


def test_parakeet_child_adapter_skips_first_six_layers():
    bundle = Bundle.open("parakeet")
    weights = bundle.settings.routes_by_name["child"].weights
    adapter = Adapter.from_bytes(bundle.file_contents[weights.file])
    layer_indices = {int(name.split(".")[2]) for name in adapter.weights}
    assert layer_indices == set(range(6, 24))


def test_configure_bundle_external_baseline_keeps_other_groups():
    bundle = Bundle.open("parakeet")
    assert configure_bundle(bundle, [], True).settings.thresholds.min_cost is None
    assert configure_bundle(bundle, ["baseline"], True).settings.thresholds.min_cost == 2
    assert bundle.settings.thresholds.min_cost is None
