"""The backend for whisperX."""

from collections.abc import Mapping, Sequence
from typing import Any

from agerouter.integrations.base import HostCall, SpeakerLookup, TimedResult, is_from_package
from agerouter.integrations.faster_whisper import CTranslate2HostBackend
from agerouter.integrations.results import (
    convert_to_whisper_dict,
    label_whisper_dict,
    merge_whisper_dicts,
)
from agerouter.types.transcript import Transcript

WHISPERX_SEGMENT_KEYS = ("text", "start", "end", "avg_logprob")


class WhisperXBackend(CTranslate2HostBackend):
    """Serves the pipeline from `whisperx.load_model`, whose `transcribe` returns a dict."""

    @classmethod
    def matches_model(cls, model: Any) -> bool:
        return is_from_package(model, "whisperx")

    def resolve_options(self, call: HostCall) -> Mapping[str, Any]:
        arguments = call.bind_arguments()
        if arguments is None:
            return call.kwargs
        call_options = {name: value for name, value in arguments.items() if value is not None}
        return self._get_preset_options() | call_options

    def convert_result(self, transcript: Transcript, call: HostCall) -> dict[str, Any]:
        result = convert_to_whisper_dict(transcript, include_words=False)
        segments = []
        for segment in result["segments"]:
            segments.append({key: segment[key] for key in WHISPERX_SEGMENT_KEYS})
        return {"segments": segments, "language": result["language"]}

    def merge_results(
        self, timed_results: Sequence[TimedResult], duration: float
    ) -> dict[str, Any]:
        return merge_whisper_dicts(timed_results)

    def label_speakers(self, result: dict[str, Any], find_speaker: SpeakerLookup) -> dict[str, Any]:
        return label_whisper_dict(result, find_speaker)

    def _get_preset_options(self) -> dict[str, Any]:
        """Return the options that whisperX takes when it is loaded, and not with each call."""
        tokenizer = self.host.tokenizer if self.host.preset_language else None
        task = None
        if tokenizer and tokenizer.task == tokenizer.translate:
            task = "translate"
        return {
            "initial_prompt": self.host.options.initial_prompt,
            "hotwords": self.host.options.hotwords,
            "language": self.host.preset_language,
            "task": task,
        }
