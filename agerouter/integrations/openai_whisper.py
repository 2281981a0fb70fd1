"""The backend for openai-whisper."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from agerouter.integrations.base import (
    HostBackend,
    HostCall,
    SpeakerLookup,
    TimedResult,
    is_from_package,
    select_classifier_device,
)
from agerouter.integrations.results import (
    convert_to_whisper_dict,
    label_whisper_dict,
    merge_whisper_dicts,
)
from agerouter.types.transcript import Transcript


class OpenAIWhisperBackend(HostBackend):
    """Serves a `whisper.Whisper`, whose `transcribe` returns a dict."""

    export_format = "openai"

    @classmethod
    def matches_model(cls, model: Any) -> bool:
        return is_from_package(model, "whisper")

    @property
    def device(self) -> str:
        return select_classifier_device(str(self.host.device))

    @property
    def is_english_only(self) -> bool:
        return not self.host.is_multilingual

    @property
    def accepts_language(self) -> bool:
        return True  # among **decode_options, so the signature does not show it

    def convert_result(self, transcript: Transcript, call: HostCall) -> dict[str, Any]:
        from whisper.tokenizer import get_tokenizer

        include_words = self.needs_word_timestamps(call.options)
        result = convert_to_whisper_dict(transcript, include_words=include_words)
        tokenizer = get_tokenizer(self.host.is_multilingual, num_languages=self.host.num_languages)
        for segment in result["segments"]:
            segment["tokens"] = tokenizer.encode(segment["text"], disallowed_special=())
        return result

    def merge_results(
        self, timed_results: Sequence[TimedResult], duration: float
    ) -> dict[str, Any]:
        return merge_whisper_dicts(timed_results)

    def label_speakers(self, result: dict[str, Any], find_speaker: SpeakerLookup) -> dict[str, Any]:
        return label_whisper_dict(result, find_speaker)

    def get_encoder_width(self) -> int:
        return self.host.dims.n_audio_state

    def load_export(self, path: Path, loader_options: Mapping[str, Any]) -> Any:
        import torch
        import whisper

        model = whisper.load_model(str(path), **{"device": "cpu", **loader_options})
        # `load_model` ignores this key. With mmap, the weights are not read a second time.
        alignment_heads = torch.load(path, mmap=True, weights_only=True)["alignment_heads"]
        if alignment_heads:
            model.set_alignment_heads(alignment_heads.encode())
        return model.to(loader_options.get("device", self.host.device))
