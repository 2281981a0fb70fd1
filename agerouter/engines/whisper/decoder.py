"""Decoding of chunks in Whisper's windows, with temperature fallback and segmentation."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor
from whisper.tokenizer import Tokenizer
from whisper.utils import compression_ratio

from agerouter.audio.samples import get_duration
from agerouter.engines.whisper.alignment import (
    AlignmentHeads,
    SegmentDict,
    add_word_times,
    remove_hallucinations,
)
from agerouter.engines.whisper.network import WhisperNetwork
from agerouter.engines.whisper.search import SearchConfig, WindowResult, search_windows
from agerouter.engines.whisper.tokens import (
    MAX_TOKEN_COUNT,
    build_prompt,
    decode_timestamp,
    get_whisper_tokenizer,
)
from agerouter.engines.whisper.windows import FULL_WINDOW_SECONDS, get_short_window_seconds
from agerouter.types.decoding import DecodingOptions
from agerouter.types.hypothesis import AudioChunk, Hypothesis, parse_whisper_result
from agerouter.types.span import Span

MAX_TOKENS_PER_SECOND = 7  # of a short window: twice the rate of fast English
EXTRA_TOKEN_COUNT = 8  # added to the limit of a short window
MIN_REMAINING_SECONDS = 1.0  # of speech after the last timestamp, for which decoding continues


@dataclass(frozen=True)
class WhisperDecoder:
    """Decodes batches of chunks with one network and one set of options."""

    network: WhisperNetwork
    alignment_heads: AlignmentHeads
    options: DecodingOptions

    def decode_short_windows(self, chunks: Sequence[AudioChunk]) -> list[Hypothesis | None]:
        """Decode each chunk in a short window, without timestamps.

        Returns:
            The hypothesis of each chunk, or None if it needs the full window because its text is
            truncated or repetitive, or because it may contain no speech.
        """
        durations = [get_duration(chunk.samples) for chunk in chunks]
        window_lengths = [get_short_window_seconds(duration) for duration in durations]
        encoded = self.network.encode_clips([chunk.samples for chunk in chunks], window_lengths)
        token_limits = [
            MAX_TOKENS_PER_SECOND * length + EXTRA_TOKEN_COUNT for length in window_lengths
        ]
        config = SearchConfig.from_options(self.options, 0.0, use_timestamps=False)
        results = self._search_chunks(chunks, encoded, token_limits, config)
        hypotheses: list[Hypothesis | None] = []
        for duration, result in zip(durations, results, strict=True):
            if not result.has_ended or self._is_repetitive(result) or self._may_be_silent(result):
                hypotheses.append(None)
                continue
            segment = self._build_segment(Span(0.0, duration), result.tokens, result, 0.0)
            hypothesis = parse_whisper_result(segment["text"], [segment], duration)
            hypotheses.append(hypothesis._replace(used_fast_path=True))
        return hypotheses

    def decode_full_windows(self, chunks: Sequence[AudioChunk]) -> list[Hypothesis]:
        """Decode each chunk in a full window, and any speech after its text in further windows."""
        chunk_segments: list[list[SegmentDict]] = [[] for _ in chunks]
        offsets = dict.fromkeys(range(len(chunks)), 0.0)  # seconds, by unfinished chunk's index
        while offsets:
            remainders = [_slice_chunk(chunks[index], offset) for index, offset in offsets.items()]
            next_offsets = {}
            for (index, offset), remainder, (segments, decoded_seconds) in zip(
                offsets.items(), remainders, self._decode_segments(remainders), strict=True
            ):
                _shift_segments(segments, offset)
                chunk_segments[index] += segments
                remaining_seconds = _measure_speech_after(remainder, decoded_seconds)
                if decoded_seconds > 0 and remaining_seconds >= MIN_REMAINING_SECONDS:
                    next_offsets[index] = offset + decoded_seconds
            offsets = next_offsets
        hypotheses = []
        for chunk, segments in zip(chunks, chunk_segments, strict=True):
            text = "".join(segment["text"] for segment in segments)
            hypotheses.append(parse_whisper_result(text, segments, get_duration(chunk.samples)))
        return hypotheses

    @property
    def _tokenizer(self) -> Tokenizer:
        return get_whisper_tokenizer(self.network.dims)

    def _decode_segments(
        self, chunks: Sequence[AudioChunk]
    ) -> Iterator[tuple[list[SegmentDict], float]]:
        """Yield the segments of one full window for each chunk, and the seconds that they cover."""
        options = self.options
        clips = [chunk.samples for chunk in chunks]
        encoded = self.network.encode_clips(clips, [FULL_WINDOW_SECONDS] * len(clips))
        attempts = self._search_with_fallback(chunks, encoded)
        for chunk, states, (result, temperature) in zip(chunks, encoded, attempts, strict=True):
            duration = get_duration(chunk.samples)
            if self._is_silent(result):
                yield [], duration
                continue
            timed_tokens = _split_at_timestamps(self._tokenizer, result, duration)
            segments = [
                self._build_segment(span, tokens, result, temperature)
                for span, tokens in timed_tokens
            ]
            decoded_seconds = segments[-1]["end"] if segments else duration
            if options.word_timestamps:
                add_word_times(
                    self.network, self.alignment_heads, states, chunk, options.task, segments
                )
            if options.hallucination_silence_threshold is not None:
                segments = remove_hallucinations(segments, options.hallucination_silence_threshold)
            yield segments, decoded_seconds

    def _search_with_fallback(
        self, chunks: Sequence[AudioChunk], encoded: Sequence[Tensor]
    ) -> list[tuple[WindowResult, float]]:
        """Return each chunk's result and its temperature, which rises only for repetitive text.

        openai-whisper also samples after a low log probability, which makes the text of difficult
        speech worse.
        """
        attempts: dict[int, tuple[WindowResult, float]] = {}
        pending_indices = list(range(len(chunks)))
        for temperature in self.options.temperatures:
            results = self._search_chunks(
                [chunks[index] for index in pending_indices],
                [encoded[index] for index in pending_indices],
                [MAX_TOKEN_COUNT] * len(pending_indices),
                SearchConfig.from_options(self.options, temperature, use_timestamps=True),
            )
            repetitive_indices = []
            for index, result in zip(pending_indices, results, strict=True):
                attempts[index] = (result, temperature)
                if self._is_repetitive(result):
                    repetitive_indices.append(index)
            pending_indices = repetitive_indices
            if not pending_indices:
                break
        return [attempts[index] for index in range(len(chunks))]

    def _search_chunks(
        self,
        chunks: Sequence[AudioChunk],
        encoded: Sequence[Tensor],
        token_limits: Sequence[int],
        config: SearchConfig,
    ) -> list[WindowResult]:
        prompts = [
            build_prompt(
                self.network.dims,
                chunk.language,
                use_timestamps=config.use_timestamps,
                task=self.options.task,
                prompt_text=self.options.prompt,
                previous_text=chunk.previous_text,
            )
            for chunk in chunks
        ]
        return search_windows(self.network, encoded, prompts, token_limits, config)

    def _build_segment(
        self, span: Span, tokens: list[int], result: WindowResult, temperature: float
    ) -> SegmentDict:
        return {
            "start": span.start,
            "end": span.end,
            "text": self._tokenizer.decode(tokens),
            "tokens": tokens,
            "temperature": temperature,
            "avg_logprob": result.avg_logprob,
            "compression_ratio": self._compute_compression_ratio(result),
            "no_speech_prob": result.no_speech_prob,
        }

    def _compute_compression_ratio(self, result: WindowResult) -> float:
        return compression_ratio(self._tokenizer.decode(result.tokens).strip())

    def _is_repetitive(self, result: WindowResult) -> bool:
        threshold = self.options.compression_ratio_threshold or math.inf
        return self._compute_compression_ratio(result) > threshold

    def _may_be_silent(self, result: WindowResult) -> bool:
        threshold = self.options.no_speech_threshold
        return threshold is not None and result.no_speech_prob > threshold

    def _is_silent(self, result: WindowResult) -> bool:
        """Apply Whisper's test, in which a probable text overrides a high no-speech probability."""
        threshold = self.options.logprob_threshold
        is_improbable = threshold is None or result.avg_logprob <= threshold
        return self._may_be_silent(result) and is_improbable


def _slice_chunk(chunk: AudioChunk, offset: float) -> AudioChunk:
    """Return the part of `chunk` from `offset` seconds to the end of its full window."""
    speech_spans = [
        Span(max(0, start - offset), end - offset)
        for start, end in chunk.speech_spans
        if end > offset
    ]
    samples = Span(offset, FULL_WINDOW_SECONDS).slice_samples(chunk.samples)
    return chunk._replace(samples=samples, speech_spans=speech_spans)


def _measure_speech_after(chunk: AudioChunk, time: float) -> float:
    """Return the seconds of speech in `chunk` after the second `time`."""
    return sum(max(0.0, span.end - max(span.start, time)) for span in chunk.speech_spans)


def _shift_segments(segments: Sequence[SegmentDict], offset: float) -> None:
    """Add `offset` seconds to the times of `segments` and of their words, in place."""
    for segment in segments:
        for record in (segment, *segment.get("words", ())):
            record["start"] += offset
            record["end"] += offset


def _split_at_timestamps(
    tokenizer: Tokenizer, result: WindowResult, duration: float
) -> list[tuple[Span, list[int]]]:
    """Return the span and the tokens of each segment of `result`."""
    segments = []
    tokens: list[int] = []
    for token in result.tokens:
        tokens.append(token)
        if token >= tokenizer.timestamp_begin and len(tokens) > 1:
            start = decode_timestamp(tokenizer, tokens[0])
            segments.append((Span(start, decode_timestamp(tokenizer, token)), tokens))
            tokens = []
    # Text without a closing timestamp is kept unless it is truncated and can be decoded again.
    if len(tokens) > 1 and (result.has_ended or not segments):
        segments.append((Span(decode_timestamp(tokenizer, tokens[0]), duration), tokens))
    return segments
