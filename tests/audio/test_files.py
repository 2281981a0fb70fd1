"""Loading of files: formats, file objects, invalid files and limits."""

import io
import os
import tracemalloc
from fractions import Fraction

import av
import numpy as np
import pytest
import soundfile
from audio_factories import SAMPLE_PATH
from scipy.signal import correlate

from agerouter.audio import load_audio
from agerouter.audio.samples import resample
from agerouter.errors import AudioError


def compute_similarity(samples, expected_samples):
    """Return the peak of the normalized cross-correlation."""
    peak = np.abs(correlate(samples, expected_samples)).max()
    return peak / np.linalg.norm(samples) / np.linalg.norm(expected_samples)


def write_media_file(
    path, samples, codec, sample_rate, *, layout="mono", has_video=False, **options
):
    """Encode `samples` to `path`, and return `path`. With no `codec`, there is no audio stream."""
    with av.open(str(path), "w", **options) as container:
        video_stream = container.add_stream("mpeg4", 5, width=32, height=32) if has_video else None
        audio_stream = container.add_stream(codec, sample_rate, layout=layout) if codec else None
        if codec == "libmp3lame":  # In PyAV 19, flushing it fails at the default stereo bit rate.
            audio_stream.codec_context.bit_rate = 64_000
        if video_stream:
            black_frame = av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8))
            container.mux(video_stream.encode(black_frame) + video_stream.encode(None))
        if audio_stream:
            frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
            frame.sample_rate = 16000
            frame.pts = 0
            frame.time_base = Fraction(1, 16000)
            container.mux(audio_stream.encode(frame) + audio_stream.encode(None))
    return path


@pytest.mark.parametrize(
    ("filename", "codec", "sample_rate", "options"),
    [
        ("a.wav", "pcm_s24le", 44100, {"layout": "stereo"}),
        ("a.wav", "pcm_s16le", 48000, {"layout": "7.1"}),
        ("a.wav", "pcm_u8", 16000, {}),
        ("a.wav", "pcm_mulaw", 8000, {}),
        ("a.ulaw", "pcm_mulaw", 8000, {"format": "mulaw"}),
        ("a.flac", "flac", 22050, {}),
        ("a.mp3", "libmp3lame", 44100, {"layout": "stereo"}),
        ("a.opus", "libopus", 48000, {}),
        ("a.m4a", "aac", 44100, {}),
        ("a.webm", "libopus", 48000, {}),
        ("a.mp4", "aac", 48000, {"has_video": True}),
        ("m4a named.mp3", "aac", 44100, {"format": "ipod"}),
    ],
)
def test_load_audio_any_format_returns_same_speech(
    tmp_path, sample_audio, filename, codec, sample_rate, options
):
    path = write_media_file(tmp_path / filename, sample_audio, codec, sample_rate, **options)
    samples = load_audio(path)
    assert samples.dtype == np.float32
    assert len(samples) == pytest.approx(len(sample_audio), abs=2000)
    assert compute_similarity(samples, sample_audio) > 0.9


@pytest.mark.parametrize("subtype", ["PCM_16", "ULAW"])
def test_load_audio_sphere_file_returns_same_speech(tmp_path, sample_audio, subtype):
    soundfile.write(tmp_path / "a.sph", sample_audio, 16000, subtype, format="NIST")
    assert compute_similarity(load_audio(tmp_path / "a.sph"), sample_audio) > 0.99


@pytest.mark.parametrize(("suffix", "codec"), [("mp3", "libmp3lame"), ("opus", "libopus")])
def test_load_audio_concatenated_files_keeps_both(tmp_path, sample_audio, suffix, codec):
    first_path = write_media_file(tmp_path / f"1.{suffix}", sample_audio, codec, 48000)
    second_path = write_media_file(tmp_path / f"2.{suffix}", sample_audio, codec, 24000)
    samples = load_audio(first_path.read_bytes() + second_path.read_bytes())
    assert len(samples) == pytest.approx(2 * len(sample_audio), abs=6000)


def test_load_audio_corrupt_region_keeps_remaining_audio(tmp_path, sample_audio):
    path = write_media_file(tmp_path / "a.mp3", sample_audio, "libmp3lame", 44100)
    content = bytearray(path.read_bytes())
    offset = len(content) // 3
    content[offset : offset + 900] = np.random.default_rng(0).bytes(900)
    assert len(load_audio(bytes(content))) > 0.9 * len(sample_audio)


def test_load_audio_wav_with_zero_data_size_reads_all_samples(sample_audio):
    buffer = io.BytesIO()
    soundfile.write(buffer, sample_audio, 16000, format="WAV")
    content = bytearray(buffer.getvalue())
    content[40:44] = bytes(4)
    assert len(load_audio(bytes(content))) == len(sample_audio)


def test_load_audio_file_equals_its_array(tmp_path, sample_audio):
    channel = resample(sample_audio, 16000, 44100)
    stereo = np.stack([channel, channel], axis=1)
    soundfile.write(tmp_path / "a.wav", stereo, 44100, "FLOAT")
    np.testing.assert_allclose(load_audio(tmp_path / "a.wav"), load_audio(stereo, 44100), atol=1e-4)


def test_load_audio_file_object_reads_from_position_and_restores_it(sample_audio):
    file = io.BytesIO(b"skip" + SAMPLE_PATH.read_bytes())
    file.seek(4)
    np.testing.assert_array_equal(load_audio(file), sample_audio)
    assert file.tell() == 4


def test_load_audio_pipe_reads_all_samples(sample_audio):
    buffer = io.BytesIO()
    soundfile.write(buffer, sample_audio[:8000], 16000, format="WAV")
    read_descriptor, write_descriptor = os.pipe()
    os.write(write_descriptor, buffer.getvalue())
    os.close(write_descriptor)
    with open(read_descriptor, "rb") as pipe:
        assert len(load_audio(pipe)) == 8000


def test_load_audio_invalid_file_raises_with_name_and_cause(tmp_path):
    (tmp_path / "empty.wav").touch()
    (tmp_path / "text.mp3").write_text("not a recording\n" * 50)
    soundfile.write(tmp_path / "header.wav", np.zeros(0), 16000)
    soundfile.write(tmp_path / "nan.wav", np.full(99, np.nan), 16000, "FLOAT")
    write_media_file(tmp_path / "video.mp4", None, None, 0, has_video=True)
    expected_causes = {
        "missing.wav": "no such file",
        "empty.wav": "empty",
        "text.mp3": "not audio|no readable sound",
        "header.wav": "no readable sound",
        "nan.wav": "NaN",
        "video.mp4": "no sound track",
    }
    for filename, cause in expected_causes.items():
        with pytest.raises(AudioError, match=f"{filename}: .*({cause})"):
            load_audio(tmp_path / filename)


def test_load_audio_directory_raises(tmp_path):
    with pytest.raises(AudioError, match="this is a directory"):
        load_audio(tmp_path)


def test_load_audio_playlist_does_not_open_other_file(tmp_path, sample_audio):
    soundfile.write(tmp_path / "private.wav", sample_audio, 16000)
    (tmp_path / "list.wav").write_text("ffconcat version 1.0\nfile private.wav\n")
    with pytest.raises(AudioError):
        load_audio(tmp_path / "list.wav")


def test_load_audio_over_duration_limit_raises(monkeypatch, sample_audio):
    monkeypatch.setattr("agerouter.audio.samples.MAX_DURATION_HOURS", 1 / 3600)
    for audio in (SAMPLE_PATH, sample_audio):
        with pytest.raises(AudioError, match="longer than the limit"):
            load_audio(audio)


def test_load_audio_long_stereo_file_allocates_little_beyond_result(tmp_path):
    soundfile.write(tmp_path / "long.flac", np.full((16000 * 300, 2), 0.1), 16000)
    tracemalloc.start()
    samples = load_audio(tmp_path / "long.flac")
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 1.25 * samples.nbytes
