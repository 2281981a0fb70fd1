"""Decoded audio stays on a player's timeline, despite earlier gaps and corrupt data."""

import io
import tracemalloc
from fractions import Fraction

import av
import numpy as np
import pytest
import soundfile
from scipy.signal import correlate

from agerouter.audio import AudioSlice, load_audio, load_channels
from agerouter.audio.samples import get_duration, resample
from agerouter.errors import AudioError
from agerouter.types.span import SAMPLE_RATE, Span

# The source of every file is 12 s of band-limited noise.
SOURCE_SAMPLES = resample(np.random.default_rng(0).normal(0, 0.1, 4000 * 12).astype("f"), 4000)
CODECS_BY_SUFFIX = {
    "mp3": "libmp3lame", "aac": "aac", "ac3": "ac3", "m4a": "aac", "mka": "aac", "ts": "mp2",
    "webm": "libopus", "opus": "libopus", "flac": "flac",
}  # fmt: skip


def write_source(path, get_delay=lambda time: 0, *, has_video=False, codec=None):
    """Encode SOURCE_SAMPLES to `path`, with each packet delayed by `get_delay(time)` seconds."""
    with av.open(path, "w") as container:
        video_stream = container.add_stream("mpeg4", 5, width=32, height=32) if has_video else None
        codec = codec or CODECS_BY_SUFFIX[path.suffix[1:]]
        audio_stream = container.add_stream(codec, 48000, layout="mono")
        if video_stream:
            for _ in range(60):
                black_frame = av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8))
                container.mux(video_stream.encode(black_frame))
        frame = av.AudioFrame.from_ndarray(SOURCE_SAMPLES[None], format="flt", layout="mono")
        frame.sample_rate = SAMPLE_RATE
        frame.pts = 0
        frame.time_base = Fraction(1, SAMPLE_RATE)
        for packet in audio_stream.encode(frame) + audio_stream.encode(None):
            tick_seconds = float(packet.time_base)
            delay_ticks = round(get_delay(packet.pts * tick_seconds) / tick_seconds)
            packet.pts += delay_ticks
            packet.dts += delay_ticks
            container.mux(packet)
    return path


def load_with_corrupt_spans(audio):
    corrupt_spans = []
    samples = load_audio(audio, corrupt_spans=corrupt_spans)
    return samples, corrupt_spans


def find_source_time(samples, source_time):
    """Return the time in `samples` of the audio at `source_time` in SOURCE_SAMPLES."""
    excerpt = Span(source_time, source_time + 1).slice_samples(SOURCE_SAMPLES)
    return correlate(samples, excerpt, "valid").argmax() / SAMPLE_RATE


def match_time(seconds, tolerance=0.06):
    return pytest.approx(seconds, abs=tolerance)


@pytest.mark.parametrize("suffix", ["mkv", "mp4", "ts"])
@pytest.mark.parametrize(("gap_start", "expected_start"), [(-1, 5), (4, 0)], ids=["late", "gap"])
def test_load_audio_late_start_or_gap_inserts_silence(tmp_path, suffix, gap_start, expected_start):
    def get_delay(time):
        return 5 if time > gap_start else 0

    path = write_source(tmp_path / f"a.{suffix}", get_delay, has_video=True, codec="aac")
    recording, corrupt_spans = load_with_corrupt_spans(path)
    assert find_source_time(recording, 0) == match_time(expected_start)
    assert find_source_time(recording, 8) == match_time(13)
    if suffix != "ts":
        assert corrupt_spans == []
    for start in (0.5, 3, 4.5, 7, 11):
        samples = load_audio(AudioSlice(path, start, 15))
        assert get_duration(samples) == match_time(15 - start)
        assert find_source_time(samples, 8) == match_time(13 - start)
    assert not load_audio(AudioSlice(path, 4.3, 4.8)).any()


def test_load_audio_timestamp_jitter_changes_no_sample(tmp_path):
    jittered_path = write_source(tmp_path / "a.webm", lambda time: 0.04 * np.sin(time) ** 2)
    expected = load_audio(write_source(tmp_path / "b.webm"))
    np.testing.assert_array_equal(load_audio(jittered_path), expected)


def test_load_audio_huge_gap_raises_before_allocating(tmp_path):
    path = write_source(tmp_path / "a.mka", lambda time: 18000 if time > 4 else 0)
    tracemalloc.start()
    with pytest.raises(AudioError, match=r"a\.mka: its timestamps jump to 18004 s, past the limit"):
        load_audio(path)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 5e6


@pytest.mark.parametrize("suffix", CODECS_BY_SUFFIX)
@pytest.mark.parametrize("seed", range(3))
def test_load_audio_corrupt_data_is_reported_and_keeps_later_times(tmp_path, caplog, suffix, seed):
    path = write_source(tmp_path / f"a.{suffix}")
    load_audio(path)
    assert not caplog.records

    rng = np.random.default_rng(seed)
    content = bytearray(path.read_bytes())
    length = len(content) // 12
    offset = int(len(content) * rng.uniform(0.2, 0.25))
    content[offset : offset + length] = rng.bytes(length) if seed else bytes(length)
    path.write_bytes(content)
    recording, corrupt_spans = load_with_corrupt_spans(path)
    assert find_source_time(recording, 10) == match_time(10)
    assert recording[-SAMPLE_RATE:].std() == pytest.approx(SOURCE_SAMPLES.std(), rel=0.5)
    assert any(span.start < 3.3 < span.end for span in corrupt_spans)
    [warning] = caplog.messages
    assert f"{path}: damaged from {corrupt_spans[0].start:.2f} to" in warning

    for start in (2, 3.2, 4.3, 9):
        samples, slice_corrupt_spans = load_with_corrupt_spans(AudioSlice(path, start, 11.5))
        assert find_source_time(samples, 10) == match_time(10 - start)
        if start < 4:
            assert any(span.start < 3.3 - start < span.end for span in slice_corrupt_spans)
        elif start == 9:
            assert slice_corrupt_spans == []

    caplog.clear()
    channel_corrupt_spans = []
    list(load_channels(path, corrupt_spans=channel_corrupt_spans))
    assert channel_corrupt_spans == corrupt_spans
    assert len(caplog.messages) == 1


def test_load_audio_corrupt_start_keeps_later_times(tmp_path):
    content = bytearray(write_source(tmp_path / "a.opus").read_bytes())
    content[1000:1064] = bytes(64)
    samples, corrupt_spans = load_with_corrupt_spans(bytes(content))
    assert find_source_time(samples, 5) == match_time(5)
    assert corrupt_spans == [(0, match_time(1))]


@pytest.mark.parametrize("suffix", ["flac", "mka"])
def test_load_audio_truncated_file_reports_missing_end(tmp_path, suffix):
    content = write_source(tmp_path / f"a.{suffix}").read_bytes()
    _, corrupt_spans = load_with_corrupt_spans(content[: len(content) // 2])
    assert corrupt_spans == [(match_time(6, 0.3), match_time(12))]


@pytest.mark.parametrize("suffix", ["mp3", "aac"])
def test_load_audio_large_tag_between_concatenated_files_is_not_corrupt(tmp_path, suffix):
    content = write_source(tmp_path / f"a.{suffix}").read_bytes()
    tag = b"ID3\4\0\0\0\4\0\0" + np.random.default_rng(0).bytes(4 << 14)
    samples, corrupt_spans = load_with_corrupt_spans(content + tag + content)
    assert get_duration(samples) == match_time(24, 0.2)
    assert corrupt_spans == []


def test_load_audio_surround_sound_weights_center_and_keeps_channels(tmp_path):
    path = tmp_path / "a.flac"
    channels = np.random.default_rng(0).normal(0, 0.05, (SAMPLE_RATE, 6))
    soundfile.write(path, channels, SAMPLE_RATE)
    weights = np.linalg.lstsq(channels, load_audio(path))[0]
    np.testing.assert_allclose(weights, [0.707, 0.707, 1, 0, 0.5, 0.5], atol=0.01)
    loaded_channels = list(load_channels(AudioSlice(path, 0.5)))
    np.testing.assert_allclose(loaded_channels, channels[8000:].T, atol=1e-4)
    np.testing.assert_allclose(load_audio(AudioSlice(path, channel=3)), channels[:, 3], atol=1e-4)


@pytest.mark.parametrize("sample_rate", [1, 999, 10**9])
def test_load_audio_implausible_sample_rate_raises(tmp_path, sample_rate):
    soundfile.write(tmp_path / "a.wav", SOURCE_SAMPLES, sample_rate)
    with pytest.raises(AudioError, match=f"a.wav: a sample rate of {sample_rate} Hz"):
        load_audio(tmp_path / "a.wav")


def test_load_audio_non_utf8_tag_reads_all_samples():
    buffer = io.BytesIO()
    with soundfile.SoundFile(buffer, "w", SAMPLE_RATE, 1, format="WAV") as file:
        file.title = "XXXX"
        file.write(SOURCE_SAMPLES)
    content = buffer.getvalue().replace(b"XXXX", b"caf\xe9", 1)
    assert len(load_audio(content)) == len(SOURCE_SAMPLES)
