"""The backend for faster-whisper."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from agerouter.integrations.base import (
    HostBackend,
    HostCall,
    SpeakerLookup,
    TimedResult,
    is_from_package,
    select_classifier_device,
)
from agerouter.integrations.results import convert_to_whisper_dict, shift_seek, shift_time
from agerouter.types.transcript import Transcript


class CTranslate2HostBackend(HostBackend):
    """The base for a host that is faster-whisper's `WhisperModel`, or a pipeline around one."""

    @property
    def whisper_model(self) -> Any:
        """The `WhisperModel`, whose attribute `model` is the CTranslate2 model."""
        return self.host if hasattr(self.host, "encode") else self.host.model

    @property
    def device(self) -> str:
        ctranslate2_model = self.whisper_model.model
        host_device = f"{ctranslate2_model.device}:{ctranslate2_model.device_index[0]}"
        return select_classifier_device(host_device)

    @property
    def is_english_only(self) -> bool:
        return not self.whisper_model.model.is_multilingual


class FasterWhisperBackend(CTranslate2HostBackend):
    """Serves a `WhisperModel` or `BatchedInferencePipeline`, which return (segments, info)."""

    export_format = "ctranslate2"

    @classmethod
    def matches_model(cls, model: Any) -> bool:
        return is_from_package(model, "faster_whisper")

    def convert_result(self, transcript: Transcript, call: HostCall) -> tuple[Iterator[Any], Any]:
        from faster_whisper.transcribe import TranscriptionInfo

        options = call.options
        include_words = self.needs_word_timestamps(options)
        result = convert_to_whisper_dict(transcript, include_words=include_words)
        segments = [self._convert_segment(segment) for segment in result["segments"]]
        info = TranscriptionInfo(
            language=result["language"],
            language_probability=1,
            duration=transcript.duration,
            duration_after_vad=transcript.duration,
            all_language_probs=None,
            transcription_options=_build_transcription_options(options),
            vad_options=options.get("vad_parameters"),
        )
        return (segment for segment in segments), info  # a generator, like the host's

    def merge_results(
        self, timed_results: Sequence[TimedResult], duration: float
    ) -> tuple[Iterator[Any], Any]:
        infos = [info for _, (_, info) in timed_results]
        duration_after_vad = sum(info.duration_after_vad for info in infos)
        merged_info = dataclasses.replace(
            infos[0], duration=duration, duration_after_vad=duration_after_vad
        )
        return _merge_segments(timed_results), merged_info

    def label_speakers(
        self, result: tuple[Iterator[Any], Any], find_speaker: SpeakerLookup
    ) -> tuple[Iterator[Any], Any]:
        def label_segment(segment: Any) -> Any:
            for item in (segment, *(segment.words or ())):
                item.speaker = find_speaker(item.start, item.end)
            return segment

        segments, info = result
        return (label_segment(segment) for segment in segments), info

    def get_encoder_width(self) -> int:
        # CTranslate2 does not expose the width, so encode one second of features.
        features = np.zeros((self.whisper_model.model.n_mels, 100), np.float32)
        return self.whisper_model.encode(features).shape[-1]

    def load_export(self, path: Path, loader_options: Mapping[str, Any]) -> Any:
        from faster_whisper import BatchedInferencePipeline, WhisperModel

        ctranslate2_model = self.whisper_model.model
        host_settings = {
            "device": ctranslate2_model.device,
            "device_index": ctranslate2_model.device_index,
            "compute_type": ctranslate2_model.compute_type,
            "num_workers": ctranslate2_model.num_workers // len(ctranslate2_model.device_index),
        }
        model = WhisperModel(str(path), **{**host_settings, **loader_options})
        if isinstance(self.host, BatchedInferencePipeline):
            return BatchedInferencePipeline(model)
        return model

    def _convert_segment(self, segment: Mapping[str, Any]) -> Any:
        from faster_whisper.transcribe import Segment, Word

        encoding = self.whisper_model.hf_tokenizer.encode(segment["text"], add_special_tokens=False)
        fields = dict(segment)
        fields["id"] += 1  # faster-whisper numbers its segments from 1
        fields["tokens"] = encoding.ids
        fields["words"] = None
        if "words" in segment:
            fields["words"] = [Word(**word) for word in segment["words"]]
        return Segment(**fields)


def _build_transcription_options(options: Mapping[str, Any]) -> Any:
    from faster_whisper.transcribe import TranscriptionOptions

    names = [field.name for field in dataclasses.fields(TranscriptionOptions)]
    fields = {name: options.get(name) for name in names}
    temperature = options.get("temperature")
    fields["temperatures"] = temperature if isinstance(temperature, Sequence) else [temperature]
    return TranscriptionOptions(**fields)


def _merge_segments(timed_results: Sequence[TimedResult]) -> Iterator[Any]:
    """Yield the segments lazily, as the host decodes each only when it is requested."""
    segment_id = 0
    for start, (segments, _) in timed_results:
        for segment in segments:
            segment_id += 1
            words = segment.words
            if words:
                words = [_shift_timestamps(word, start) for word in words]
            yield dataclasses.replace(
                _shift_timestamps(segment, start),
                id=segment_id,
                seek=shift_seek(segment.seek, start),
                words=words,
            )


def _shift_timestamps(segment_or_word: Any, offset_seconds: float) -> Any:
    return dataclasses.replace(
        segment_or_word,
        start=shift_time(segment_or_word.start, offset_seconds),
        end=shift_time(segment_or_word.end, offset_seconds),
    )
