"""Decode chunks with their speaker's context: after earlier speech, or packed if uncertain."""

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from agerouter.audio.chunks import ChunkLayout
from agerouter.audio.packing import pack_chunks, unpack_words
from agerouter.engines.sentences import get_words
from agerouter.pipeline import retries
from agerouter.pipeline.contexts import ContextKey, ContextScope
from agerouter.pipeline.grouping import IndexGroup, group_indices
from agerouter.pipeline.policy import RoutingPolicy
from agerouter.pipeline.recording import AnalyzedRecording
from agerouter.types.decoding import DecodingOptions
from agerouter.types.hypothesis import AudioChunk, Hypothesis, Recognizer, TokenizedWord, Words
from agerouter.types.span import Span, sum_durations

MAX_QUEUED_CHUNKS = 64  # each holds a copy of its audio

type GetRecognizer = Callable[[str], Recognizer]  # by route name


class SharedChunk(NamedTuple):
    """A chunk that may hold several turns.

    Attributes:
        recording: The recording that it is a part of.
        layout: Its spans in `recording`.
        route: The name of its route.
        language: The code of its language.
        speaker: The name of its speaker; None if it has several.
    """

    recording: AnalyzedRecording
    layout: ChunkLayout
    route: str
    language: str
    speaker: str | None

    @property
    def duration(self) -> float:
        """The seconds of audio in it."""
        return sum_durations(self.layout.spans)

    def extract_audio(self) -> AudioChunk:
        """Return the chunk as a recognizer takes it."""
        return AudioChunk(
            self.layout.extract_samples(self.recording.samples),
            self.language,
            speech_spans=self.layout.select_spans(self.recording.speech_segments),
            sound_spans=self.layout.select_spans(self.recording.sound_spans),
        )

    def convert_to_recording_time(self, word: TokenizedWord) -> TokenizedWord:
        """Return `word`, which is timed in this chunk, in seconds of the recording."""
        start, end = self.layout.convert_to_recording_time(Span(word.start, word.end))
        return replace(word, start=start, end=end)


class _Pack(NamedTuple):
    """Chunks of one route, which are decoded as one. With a `context_key`, they continue it."""

    chunks: Sequence[SharedChunk]
    context_key: ContextKey | None = None
    is_slowed: bool = False
    is_draft: bool = False


@dataclass(frozen=True)
class PackDecoder:
    """Decodes shared chunks, which may be of several recordings of one speaker.

    Attributes:
        policy: The policy whose routes the chunks name.
        decoding: The options for the recognizers.
        get_recognizer: Returns the recognizer of a route.
        uses_context: If False, no chunk is decoded with another.
        contexts: The speakers' earlier speech, in a stream or for a `Speaker`.
    """

    policy: RoutingPolicy
    decoding: DecodingOptions
    get_recognizer: GetRecognizer
    uses_context: bool
    contexts: ContextScope | None = None

    def decode_chunks(self, chunks: Sequence[SharedChunk]) -> Iterator[Words]:
        """Yield the words of each of `chunks` in order, timed in seconds of its recording."""
        for batch in itertools.batched(chunks, MAX_QUEUED_CHUNKS):
            yield from self._decode_batch(batch)

    def decode_alone(
        self, chunks: Sequence[SharedChunk], *, is_draft: bool = False
    ) -> Iterator[Words]:
        """Yield the words of each of `chunks` as `decode_chunks` does, but with one attempt each.

        `decode_chunks` reuses that attempt, or with `is_draft`, its frames and its greedy search.
        """
        for batch in itertools.batched(chunks, MAX_QUEUED_CHUNKS):
            packs = [_Pack([chunk], is_draft=is_draft) for chunk in batch]
            for [words] in self._decode_packs(packs):
                yield words

    def _decode_batch(self, chunks: Sequence[SharedChunk]) -> Iterator[Words]:
        """Decode each of `chunks` alone, and the uncertain ones again; keep the more confident.

        A speaker's only chunk, as in a stream, continues their stored context and is decoded once.
        """
        keys = list(map(self._get_context_key, chunks))
        key_counts = Counter(keys)
        first_packs = [
            _Pack([chunk], key if self.contexts and key_counts[key] == 1 else None)
            for chunk, key in zip(chunks, keys, strict=True)
        ]
        pending_words: dict[int, Words] = {}
        retried_indices = []
        for index, [words] in enumerate(self._decode_packs(first_packs)):
            if self._may_retry(first_packs[index]) and retries.needs_packing(words):
                retried_indices.append(index)
            if retried_indices:
                pending_words[index] = words
            else:
                yield words
        retries_by_indices = {}
        for indices in self._group_chunks(chunks, keys, retried_indices):
            members = [chunks[index] for index in indices]
            retry = self._plan_retry(members, pending_words[indices[0]])
            if retry:
                retries_by_indices[tuple(indices)] = retry
        retried_words = itertools.chain(*self._decode_packs(list(retries_by_indices.values())))
        for index, words in zip(itertools.chain(*retries_by_indices), retried_words, strict=True):
            pending_words[index] = retries.select_attempt(pending_words[index], words)
        yield from pending_words.values()

    def _plan_retry(self, chunks: Sequence[SharedChunk], first_words: Words) -> _Pack | None:
        """Return the second attempt at one speaker's uncertain `chunks`, if they get one.

        `first_words` is the result of the first attempt at the first of them.
        """
        first_chunk = chunks[0]
        pack = _Pack(chunks, self.contexts and self._get_context_key(first_chunk))
        if len(chunks) > 1 or pack.context_key:
            return pack
        if retries.needs_slowing(first_words, first_chunk.duration, first_chunk.language):
            return pack._replace(is_slowed=True)
        return None

    def _may_retry(self, pack: _Pack) -> bool:
        [chunk] = pack.chunks
        config = self.get_recognizer(chunk.route).chunking_config
        return not pack.context_key and chunk.duration <= config.max_pack_seconds

    def _get_context_key(self, chunk: SharedChunk) -> ContextKey | None:
        config = self.get_recognizer(chunk.route).chunking_config
        if self.uses_context and config.takes_context and chunk.speaker is not None:
            return ContextKey(chunk.speaker, chunk.route, chunk.language)
        return None

    def _group_chunks(
        self,
        chunks: Sequence[SharedChunk],
        keys: Sequence[ContextKey | None],
        indices: Sequence[int],
    ) -> list[IndexGroup]:
        """Divide `indices`, which select from `chunks` and their `keys`, into packs."""
        configs = [self.get_recognizer(key.route).chunking_config for key in keys if key]
        max_seconds = min((config.max_pack_seconds for config in configs), default=1.0)
        selected_keys = [keys[index] for index in indices]
        durations = [chunks[index].duration for index in indices]
        groups = group_indices(selected_keys, durations.__getitem__, max_seconds, max_seconds)
        return [[indices[position] for position in group] for group in groups]

    def _decode_packs(self, packs: Sequence[_Pack]) -> Iterator[list[Words]]:
        """Queue all `packs`, and yield the words of each one's chunks."""
        memos = list(map(self._get_memo, packs))
        queued_audio = {}
        for index, (pack, memo) in enumerate(zip(packs, memos, strict=True)):
            if not memo:
                queued_audio[index] = self._extract_audio(pack)
        results_by_route = {}
        for route_name in {packs[index].chunks[0].route for index in queued_audio}:
            audio_chunks = [
                audio
                for index, audio in queued_audio.items()
                if packs[index].chunks[0].route == route_name
            ]
            recognizer = self.get_recognizer(route_name)
            results_by_route[route_name] = recognizer.transcribe_chunks(audio_chunks, self.decoding)
        for index, (pack, memo) in enumerate(zip(packs, memos, strict=True)):
            if index in queued_audio:
                hypothesis = next(results_by_route[pack.chunks[0].route])
                memo[:] = self._collect_words(pack, queued_audio.pop(index), hypothesis)
            yield memo

    def _get_memo(self, pack: _Pack) -> list[Words]:
        """Return the list that receives the words of `pack`, and has them if it was decoded before.

        A recording keeps the words of each chunk that was decoded alone, as language detection
        reads a draft several times.
        """
        if len(pack.chunks) > 1 or pack.context_key:
            return []
        [chunk] = pack.chunks
        key = ("words", pack.is_slowed, pack.is_draft, *self._get_decoding_key(chunk))
        return chunk.recording.get_or_compute(key, list[Words])

    def _get_decoding_key(self, chunk: SharedChunk) -> tuple[Hashable, ...]:
        """Return what the search of `chunk` depends on, within its recording."""
        # It has the policy, as another router's routes may have the same names.
        return self.policy, self.decoding, chunk.layout, chunk.route, chunk.language

    def _extract_audio(self, pack: _Pack) -> AudioChunk:
        audio = pack_chunks([chunk.extract_audio() for chunk in pack.chunks])
        audio = audio._replace(is_draft=pack.is_draft)
        if pack.is_slowed:
            return retries.slow_chunk(audio)
        if self.contexts and pack.context_key:
            return audio._replace(context=self.contexts.get_context(pack.context_key))
        if len(pack.chunks) > 1:
            return audio
        [chunk] = pack.chunks
        key = ("draft searches", *self._get_decoding_key(chunk))
        return audio._replace(draft_searches=chunk.recording.get_or_compute(key, dict[Span, Any]))

    def _collect_words(self, pack: _Pack, audio: AudioChunk, hypothesis: Hypothesis) -> list[Words]:
        """Store the context that `hypothesis` ends with, and return the words of each chunk."""
        if self.contexts and pack.context_key and hypothesis.context:
            self.contexts.put_context(pack.context_key, hypothesis.context)
        chunk_words = unpack_words(get_words(hypothesis), audio.packed_spans)
        if pack.is_slowed:
            chunk_words = list(map(retries.restore_word_times, chunk_words))
        return [
            list(map(chunk.convert_to_recording_time, words))
            for chunk, words in zip(pack.chunks, chunk_words, strict=True)
        ]
