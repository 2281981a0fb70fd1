"""Load Whisper in other libraries, as systems that decode English greedily.

Each loader imports its library, so that a job's process contains no other.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from agerouter.audio import load_audio
from agerouter.errors import require_extra
from agerouter.experiments.benchmarks.timing_job import TimingJob, TranscribeFiles
from agerouter.types.span import SAMPLE_RATE, Samples

FASTER_WHISPER_OPTIONS = {"language": "en", "temperature": 0, "beam_size": 1}


def load_openai_whisper(job: TimingJob) -> TranscribeFiles:
    """Load the checkpoint `job.model` in openai-whisper."""
    import whisper

    model = whisper.load_model(job.model, job.device)
    options = {"language": "en", "temperature": 0, "fp16": job.device != "cpu"}

    def transcribe_files(paths: Sequence[str]) -> list[str]:
        return [model.transcribe(load_audio(path), **options)["text"] for path in paths]

    return transcribe_files


def load_transformers_whisper(job: TimingJob) -> TranscribeFiles:
    """Load the directory `job.model` in a transformers pipeline."""
    with require_extra("transformers"):
        import transformers

    pipeline = transformers.pipeline("automatic-speech-recognition", job.model, device=job.device)
    options = {"language": "en", "num_beams": 1}

    def transcribe_files(paths: Sequence[str]) -> list[str]:
        return [pipeline(load_audio(path), generate_kwargs=options)["text"] for path in paths]

    return transcribe_files


def load_faster_whisper(job: TimingJob, batched: bool = False) -> TranscribeFiles:
    """Load the directory `job.model` in faster-whisper, in its batched pipeline if `batched`."""
    model = load_faster_whisper_model(str(job.model), job.device, job.thread_count)
    if batched:
        from faster_whisper import BatchedInferencePipeline

        model = BatchedInferencePipeline(model)

    def transcribe_files(paths: Sequence[str]) -> list[str]:
        clips = [load_audio(path) for path in paths]
        if batched and len(clips) != 1:
            return _transcribe_concatenated(model, clips)
        texts = []
        for samples in clips:
            segments, _ = model.transcribe(samples, **FASTER_WHISPER_OPTIONS)
            texts.append("".join(segment.text for segment in segments))
        return texts

    return transcribe_files


def load_faster_whisper_model(model_directory: str, device: str, thread_count: int) -> Any:
    """Return faster-whisper's int8 model for the CTranslate2 files in `model_directory`."""
    with require_extra("faster-whisper"):
        from faster_whisper import WhisperModel

    device_type = device.partition(":")[0]
    return WhisperModel(model_directory, device_type, compute_type="int8", cpu_threads=thread_count)


def _transcribe_concatenated(pipeline: Any, clips: list[Samples]) -> list[str]:
    """Transcribe `clips` as one recording, because `pipeline` batches only within a recording."""
    boundaries = np.cumsum([0, *map(len, clips)]) / SAMPLE_RATE
    spans = [{"start": start, "end": end} for start, end in itertools.pairwise(boundaries)]
    segments, _ = pipeline.transcribe(
        np.concatenate(clips), clip_timestamps=spans, **FASTER_WHISPER_OPTIONS
    )
    texts = [""] * len(clips)
    for segment in segments:
        clip_index = np.searchsorted(boundaries[1:-1], segment.start + 0.01)
        texts[clip_index] += segment.text
    return texts
