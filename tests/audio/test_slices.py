"""Loading of a time range or a channel of a file."""

import av
import numpy as np
import pytest
import soundfile

from agerouter.audio import AudioSlice, load_audio
from agerouter.audio.samples import convert_to_frames
from agerouter.errors import AudioError
from agerouter.types.span import Span

CODECS_BY_SUFFIX = {
    "wav": "pcm_s16le", "flac": "flac", "mp3": "libmp3lame", "opus": "libopus", "m4a": "aac",
}  # fmt: skip


@pytest.fixture(scope="module", params=CODECS_BY_SUFFIX)
def long_audio_path(request, tmp_path_factory, sample_audio):
    path = tmp_path_factory.mktemp("slices") / f"long.{request.param}"
    with av.open(path, "w") as container:
        stream = container.add_stream(CODECS_BY_SUFFIX[request.param], rate=48000, layout="mono")
        for frame in convert_to_frames(np.tile(sample_audio, 4), 16000):
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def test_load_audio_slice_matches_entire_file(long_audio_path):
    recording = load_audio(long_audio_path)
    for span in (Span(0, 1.5), Span(0.5, 2), Span(9.25, 12)):
        samples = load_audio(AudioSlice(long_audio_path, *span))
        # Resampling that starts at another frame can shift the audio by a fraction of a sample.
        assert np.corrcoef(samples, span.slice_samples(recording))[0, 1] > 0.97
    final_samples = load_audio(AudioSlice(long_audio_path, start=12))
    assert len(final_samples) == pytest.approx(len(recording) - 12 * 16000, abs=2)
    np.testing.assert_array_equal(load_audio(AudioSlice(long_audio_path, end=900)), recording)


def test_load_audio_slice_past_end_raises(long_audio_path):
    for span in (Span(900, 901), Span(12, 900)):
        with pytest.raises(AudioError, match=r"long.*give the row's times in seconds"):
            load_audio(AudioSlice(long_audio_path, *span))


def test_load_audio_slice_with_channel_selects_only_existing_channel(tmp_path, sample_audio):
    path = tmp_path / "call.wav"
    soundfile.write(path, np.stack([np.zeros_like(sample_audio), sample_audio], axis=1), 16000)
    samples = load_audio(AudioSlice(path, 2, 3, channel=1))
    np.testing.assert_allclose(samples, sample_audio[32000:48000], atol=1e-4)
    with pytest.raises(AudioError, match="no channel 2"):
        load_audio(AudioSlice(path, 2, 3, channel=2))
