"""The backend for a speech recognition pipeline of transformers 4 or 5."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import GeneratorType
from typing import Any

from agerouter.integrations.base import (
    HostBackend,
    HostCall,
    SpeakerLookup,
    TimedResult,
    is_from_package,
    select_classifier_device,
)
from agerouter.integrations.results import convert_to_whisper_dict, shift_time
from agerouter.languages import LANGUAGE_NAMES
from agerouter.types.span import SAMPLE_RATE, Samples
from agerouter.types.transcript import Transcript

# The keys of a dict input that describe its audio. The pipeline returns all other keys.
AUDIO_INPUT_KEYS = ("raw", "array", "sampling_rate", "stride", "path")
# The attributes of a generation config that are valid only for one model, or one vocabulary.
MODEL_SPECIFIC_PATTERN = re.compile(r"^_|alignment_heads|is_multilingual|_to_id$|version")
VOCABULARY_SPECIFIC_PATTERN = re.compile(r"_ids?$|suppress_tokens")


class TransformersBackend(HostBackend):
    """Serves a pipeline, which is called with one input, a list, a generator or a data set."""

    export_format = "transformers"

    @classmethod
    def matches_model(cls, model: Any) -> bool:
        return is_from_package(model, "transformers") and not hasattr(model, "transcribe")

    @property
    def device(self) -> str:
        return select_classifier_device(str(self.host.device))

    @property
    def is_english_only(self) -> bool:
        return self._is_multilingual is False

    @property
    def accepts_language(self) -> bool:
        return bool(self._is_multilingual)

    @property
    def _is_multilingual(self) -> bool | None:
        """The flag of a Whisper's generation config; None for another architecture."""
        return getattr(self.host.model.generation_config, "is_multilingual", None)

    def resolve_options(self, call: HostCall) -> dict[str, Any]:
        """Return the options of the model, the pipeline and the call, in rising precedence."""
        host = self.host
        default_config = getattr(host, "generation_config", host.model.generation_config)
        option_sources = (
            {"generation_config": default_config},
            host._postprocess_params,
            getattr(host, "_generate_kwargs", {}),
            getattr(host, "_forward_params", {}),
            call.kwargs,
            call.kwargs.get("generate_kwargs") or {},
        )
        options: dict[str, Any] = {}
        for source in option_sources:
            if source.get("generation_config"):
                options |= self._parse_options(vars(source["generation_config"]))
            options |= self._parse_options(source)
        if "prompt_ids" in options:
            options["initial_prompt"] = host.tokenizer.decode(options["prompt_ids"][1:])
        return options

    def replace_language(self, call: HostCall, language: str) -> HostCall:
        kwargs = dict(call.kwargs)
        kwargs.pop("language", None)
        kwargs["generate_kwargs"] = (kwargs.get("generate_kwargs") or {}) | {"language": language}
        return replace(call, kwargs=kwargs)

    def needs_word_timestamps(self, options: Mapping[str, Any]) -> bool:
        return options.get("return_timestamps") == "word"

    def create_input(self, samples: Samples) -> dict[str, Any]:
        return {"raw": samples, "sampling_rate": SAMPLE_RATE}

    def is_batch(self, host_input: Any) -> bool:
        return isinstance(host_input, list) and len(host_input) > 0

    def is_lazy_batch(self, host_input: Any) -> bool:
        is_dataset = any(base.__name__ == "Dataset" for base in type(host_input).__mro__)
        return is_dataset or isinstance(host_input, GeneratorType)

    def get_batch_size(self, call: HostCall) -> int:
        return call.kwargs.get("batch_size") or self.host._batch_size or 1

    def convert_result(self, transcript: Transcript, call: HostCall) -> dict[str, Any]:
        options = call.options
        include_words = self.needs_word_timestamps(options)
        whisper_result = convert_to_whisper_dict(transcript, include_words=include_words)
        result: dict[str, Any] = {"text": whisper_result["text"]}
        if options.get("return_timestamps"):
            result["chunks"] = _build_timed_chunks(whisper_result["segments"])
        if options.get("return_language"):
            for chunk in result.setdefault("chunks", [{"text": whisper_result["text"]}]):
                chunk["language"] = LANGUAGE_NAMES[whisper_result["language"]]
        if isinstance(call.input, dict):
            for key, value in call.input.items():
                if key not in AUDIO_INPUT_KEYS:
                    result[key] = [value]
        return result

    def merge_results(
        self, timed_results: Sequence[TimedResult], duration: float
    ) -> dict[str, Any]:
        text = ""
        chunks = []
        for start, result in timed_results:
            if result["text"].strip():
                text += f" {result['text'].strip()}"
            chunks += [_shift_chunk(chunk, start) for chunk in result.get("chunks", ())]
        if "chunks" in timed_results[0].result:
            return {"text": text, "chunks": chunks}
        return {"text": text}

    def label_speakers(self, result: dict[str, Any], find_speaker: SpeakerLookup) -> dict[str, Any]:
        for chunk in result.get("chunks", ()):
            # Whisper's last chunk may have no end.
            times = [seconds for seconds in chunk.get("timestamp") or () if seconds is not None]
            if times:
                chunk["speaker"] = find_speaker(times[0], times[-1])
        return result

    @classmethod
    def can_load_export(cls, model: Any) -> bool:
        return cls.matches_model(model) and getattr(model, "type", None) == "seq2seq_whisper"

    def get_encoder_width(self) -> int:
        return self.host.model.config.d_model

    def load_export(self, path: Path, loader_options: Mapping[str, Any]) -> Any:
        from transformers import pipeline

        host = self.host
        settings = {
            "device": host.device,
            "dtype": host.model.dtype,
            "batch_size": host._batch_size,
            **loader_options,
        }
        new_pipeline = pipeline("automatic-speech-recognition", str(path), **settings)
        # The arguments that the host was created with, such as chunk_length_s, affect its results.
        for name in ("_preprocess_params", "_forward_params", "_postprocess_params"):
            setattr(new_pipeline, name, getattr(host, name) | getattr(new_pipeline, name))
        if hasattr(host, "_generate_kwargs"):
            new_pipeline._generate_kwargs = host._generate_kwargs | new_pipeline._generate_kwargs
        self._copy_generation_configs(new_pipeline, loader_options)
        return new_pipeline

    def _copy_generation_configs(
        self, new_pipeline: Any, loader_options: Mapping[str, Any]
    ) -> None:
        """Copy the generation settings of the host and its model, except `loader_options`."""
        host = self.host
        has_same_vocabulary = host.model.config.vocab_size == new_pipeline.model.config.vocab_size
        for source, target in ((host, new_pipeline), (host.model, new_pipeline.model)):
            if not hasattr(source, "generation_config"):
                continue
            for name, value in vars(source.generation_config).items():
                if name in loader_options or MODEL_SPECIFIC_PATTERN.search(name):
                    continue
                if has_same_vocabulary or not VOCABULARY_SPECIFIC_PATTERN.search(name):
                    setattr(target.generation_config, name, value)

    def _parse_options(self, source: Mapping[str, Any]) -> dict[str, Any]:
        """Return the options that `source` sets, by name or through `forced_decoder_ids`."""
        forced_pairs = source.get("forced_decoder_ids") or ()
        forced_token_ids = [token_id for _, token_id in forced_pairs if token_id]
        options = {}
        for token in self.host.tokenizer.convert_ids_to_tokens(forced_token_ids):
            token_name = token.strip("<|>")
            if token_name in ("translate", "transcribe"):
                options["task"] = token_name
            elif token_name != "notimestamps":
                options["language"] = token_name
        return options | {name: value for name, value in source.items() if value is not None}


def _build_timed_chunks(segments: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Return a chunk for each word if the segments list their words, or else for each segment."""
    chunks = []
    for segment in segments:
        for item in segment.get("words", [segment]):
            text = item.get("word") or item["text"]
            chunks.append({"text": text, "timestamp": (item["start"], item["end"])})
    return chunks


def _shift_chunk(chunk: dict[str, Any], offset_seconds: float) -> dict[str, Any]:
    if not chunk.get("timestamp"):
        return chunk
    timestamp = tuple(
        None if seconds is None else shift_time(seconds, offset_seconds)
        for seconds in chunk["timestamp"]
    )
    return chunk | {"timestamp": timestamp}
