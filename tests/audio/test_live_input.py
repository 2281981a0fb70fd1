"""The input of a stream: sample conversion, pipes and endpointing."""

import io
import tracemalloc

import av
import numpy as np
import pytest
from audio_factories import make_conversation, make_speech
from hypothesis import given, settings
from hypothesis import strategies as st

import agerouter
from agerouter.audio.augment import generate_noise
from agerouter.audio.endpointer import Endpointer
from agerouter.audio.live import LiveAudioConverter, read_pipe
from agerouter.audio.samples import compute_rms, get_duration
from agerouter.audio.vad import find_speech


@pytest.fixture(scope="module")
def conversation_audio():
    samples, _ = make_conversation("adult", "child", pause=1.0)
    return samples


def run_endpointer(samples, block_size):
    endpointer = Endpointer()
    segments = []
    for start in range(0, len(samples), block_size):
        segments += endpointer.add_samples(samples[start : start + block_size])
    return [*segments, *endpointer.flush()]


def encode_stereo(channels, container_format, codec):
    file = io.BytesIO()
    options = {"id3v2_version": "0"}
    with av.open(file, "w", container_format, container_options=options) as container:
        stream = container.add_stream(codec, 16000, layout="stereo")
        frame = av.AudioFrame.from_ndarray(np.stack(channels), format="fltp", layout="stereo")
        frame.sample_rate = 16000
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return io.BufferedReader(io.BytesIO(file.getvalue()))


@settings(max_examples=8)
@given(st.integers(50, 50_000))
def test_endpointer_block_size_does_not_change_segments(conversation_audio, block_size):
    actual_segments = run_endpointer(conversation_audio, block_size)
    expected_segments = run_endpointer(conversation_audio, len(conversation_audio))
    for actual, expected in zip(actual_segments, expected_segments, strict=True):
        assert actual.start == expected.start
        np.testing.assert_array_equal(actual.samples, expected.samples, strict=True)


def test_endpointer_continuous_speech_is_cut_without_loss():
    samples = np.tile(make_speech("adult")[3000:-6000], 8)
    segments = run_endpointer(samples, 4000)
    assert max(get_duration(segment.samples) for segment in segments) <= 11.1
    ends = [segment.start + get_duration(segment.samples) for segment in segments]
    assert [segment.start for segment in segments] == pytest.approx([0, *ends[:-1]], abs=0.25)
    assert ends[-1] >= get_duration(samples)


def test_endpointer_memory_does_not_grow(conversation_audio):
    endpointer = Endpointer()
    allocated_bytes = []
    tracemalloc.start()
    for samples in (conversation_audio, np.zeros(160_000, np.float32)) * 12:
        list(endpointer.add_samples(samples))
        allocated_bytes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert allocated_bytes[-1] < allocated_bytes[3] + 50_000


def test_endpointer_finds_quiet_speech_after_loud_noise(sample_audio):
    loud_noise = generate_noise(16000, np.random.default_rng(0)) / 4
    samples = np.concatenate([loud_noise, np.zeros(8000, np.float32), sample_audio / 300])
    segment = run_endpointer(samples, 4000)[-1]
    speech_end = 1.5 + find_speech(sample_audio).span.end
    assert segment.start < 1.7
    assert segment.start + get_duration(segment.samples) > speech_end - 0.1


@pytest.mark.parametrize(
    "block", [[16384], np.int16([[16384, 16384]]), np.int32([2**30]), [0.5], b"\x00\x40"]
)
def test_converter_scales_each_sample_type(block):
    assert LiveAudioConverter(16000)(block).tolist() == [0.5]


@pytest.mark.parametrize("block", [np.array([np.nan]), np.zeros((2, 2, 2)), "words"])
def test_converter_invalid_audio_raises(block):
    with pytest.raises(agerouter.AgeRouterError, match="live audio"):
        LiveAudioConverter(16000)(block)


def test_converter_keeps_speech_on_inverted_channels(sample_audio):
    convert_block = LiveAudioConverter(16000)
    blocks = np.array_split(np.stack([sample_audio, -sample_audio], axis=1), 50)
    samples = np.concatenate(list(map(convert_block, blocks)))
    np.testing.assert_allclose(samples, sample_audio, atol=1e-6)


@pytest.mark.parametrize(
    ("container_format", "codec"), [("adts", "aac"), ("mp3", "mp3"), ("wav", "pcm_s16le")]
)
def test_read_pipe_decodes_inverted_channels(sample_audio, container_format, codec):
    pipe = encode_stereo([sample_audio, -sample_audio], container_format, codec)
    samples = np.concatenate(list(read_pipe(pipe, 16000)))
    assert len(samples) == pytest.approx(len(sample_audio), abs=4000)
    assert compute_rms(samples) == pytest.approx(compute_rms(sample_audio), rel=0.2)


def test_read_pipe_mp4_raises(sample_audio):
    with pytest.raises(agerouter.AgeRouterError, match="MP4"):
        list(read_pipe(encode_stereo([sample_audio, sample_audio], "mp4", "aac"), 16000))


@pytest.mark.parametrize("first_bytes", [b"\xff\xff", b"\xff\xf1", b"\xff\xfb"])
def test_read_pipe_keeps_pcm_that_starts_with_sync_bytes(sample_audio, first_bytes):
    pcm = first_bytes + (sample_audio * 32767).astype("<i2").tobytes()
    samples = np.concatenate(list(read_pipe(io.BufferedReader(io.BytesIO(pcm)), 16000)))
    np.testing.assert_allclose(samples[1:], sample_audio, atol=1e-4)
