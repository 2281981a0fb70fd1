"""Audio loading, resampling, voice activity detection, segmentation and augmentation."""

from agerouter.audio.loading import (
    MAX_SLICE_OVERRUN_SECONDS,
    AudioSlice,
    AudioSource,
    add_filename_to_errors,
    get_audio_name,
    load_audio,
    load_channels,
)

__all__ = [
    "MAX_SLICE_OVERRUN_SECONDS",
    "AudioSlice",
    "AudioSource",
    "add_filename_to_errors",
    "get_audio_name",
    "load_audio",
    "load_channels",
]
