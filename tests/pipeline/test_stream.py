"""Live transcription through `Router.stream` and `transcribe --live`."""

import json
import subprocess
import sys

import numpy as np
import pytest
from audio_factories import SAMPLE_TEXT, make_conversation, make_speech
from servers import encode_wav

import agerouter
from agerouter.audio.samples import resample


def feed_blocks(stream, audio, block_size):
    segments = []
    for start in range(0, len(audio), block_size):
        segments += stream.feed(audio[start : start + block_size])
    return segments


def encode_pcm(samples):
    return (samples * 32767).astype("<i2").tobytes()


def test_feed_returns_partial_results_and_then_final_segments(base_router):
    samples, starts = make_conversation("adult", "child", pause=1.0)
    stream = base_router.stream()
    partial_segments = feed_blocks(stream, samples[:48000], 8000)
    assert len(partial_segments) > 3
    assert not any(segment.final for segment in partial_segments)
    assert partial_segments[-1].text.startswith("Our little dog")
    subsequent_segments = feed_blocks(stream, samples[48000:], 8000)
    final_segments = [segment for segment in subsequent_segments if segment.final]
    assert [segment.text for segment in final_segments] == [SAMPLE_TEXT, SAMPLE_TEXT]
    assert [segment.start for segment in final_segments] == pytest.approx(starts, abs=0.3)
    assert stream.close() == []
    with pytest.raises(agerouter.AgeRouterError, match="closed"):
        stream.feed(samples)


def test_feed_resampled_pcm_routes_each_speech_segment(router):
    samples, _ = make_conversation("adult", "child", pause=1.0)
    stream = router.stream(language="en", sample_rate=44100, guesses=False)
    pcm = encode_pcm(resample(samples, 16000, 44100))[: -2 * 44100]
    segments = feed_blocks(stream, pcm, 999) + stream.close()
    assert [segment.group for segment in segments] == ["adult", "child"]
    assert [segment.route for segment in segments] == ["baseline", "child"]
    assert [segment.text for segment in segments] == [SAMPLE_TEXT, SAMPLE_TEXT]


def test_feed_truncated_speech_gets_no_full_stop(base_router):
    stream = base_router.stream(language="en", guesses=False)
    segments = stream.feed(np.tile(make_speech("adult")[3000:-6000], 4))
    assert not segments[-1].text.endswith(".")
    assert stream.close()[-1].text.endswith(".")


def test_transcribe_live_responds_before_pipe_closes(enabled_route_bundle, cli, tmp_path):
    samples = np.pad(make_speech("child"), (0, 24000))
    options = ["--live", "--jsonl", "--language", "en", "--bundle", str(enabled_route_bundle)]
    command = [sys.executable, "-m", "agerouter", "transcribe", "-", *options]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(encode_wav(np.tile(samples, 2))[: 2 * len(samples)])
        process.stdin.flush()
        final_record = next(record for record in map(json.loads, process.stdout) if record["final"])
        process.stdin.close()
    assert final_record["text"] == SAMPLE_TEXT
    assert final_record["group"] == "child"
    assert process.returncode == 0
    (tmp_path / "raw").write_bytes(encode_pcm(samples))
    assert cli("transcribe", tmp_path / "raw", *options).records[-1]["text"] == SAMPLE_TEXT
    assert "--live takes one input" in cli("transcribe", "-", *options, "-o", tmp_path).err
