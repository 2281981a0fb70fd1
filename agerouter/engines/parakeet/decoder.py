"""Decode a batch of packs with Parakeet, with further passes over the speech that got no words."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, stack

from agerouter.audio.packing import unpack_chunk
from agerouter.audio.samples import get_duration
from agerouter.engines.parakeet.alignment import WordBuilder
from agerouter.engines.parakeet.beam import revise_results
from agerouter.engines.parakeet.hotwords import HotwordTrie
from agerouter.engines.parakeet.network import FRAME_SECONDS, AttentionCache, ParakeetNetwork
from agerouter.engines.parakeet.packing import EncodedClip, encode_packs
from agerouter.engines.parakeet.recovery import (
    find_context_errors,
    find_missed_spans,
    insert_words,
    remove_noise_words,
)
from agerouter.engines.parakeet.search import SearchResult, search_greedily
from agerouter.engines.parakeet.vocabulary import LANGUAGE_SCRIPTS
from agerouter.engines.sentences import build_hypothesis, capitalize_sentences, omits_repeat
from agerouter.types.context import DecodingContext
from agerouter.types.hypothesis import AudioChunk, Hypothesis, Words
from agerouter.types.span import Span

BEAM_LANGUAGES = ("en",)  # no other was measured


class _GreedySearch(NamedTuple):
    """The `result` of the greedy search over the frames of `clip`."""

    clip: EncodedClip
    result: SearchResult


class _ChunkPart(NamedTuple):
    """The `span` of a `chunk` that one search covers."""

    chunk: AudioChunk
    span: Span

    @property
    def draft_search(self) -> _GreedySearch | None:
        """The search that a draft of this part has stored, if any."""
        return (self.chunk.draft_searches or {}).get(self.span)


@dataclass(frozen=True)
class ParakeetDecoder:
    """Decodes with one route's `network`.

    Attributes:
        network: The model, with the route's adapter.
        word_builder: Groups its tokens into words.
        get_biases: Returns the logit bias of each token, for a script's name.
        hotword_trie: The words to boost, if any.
    """

    network: ParakeetNetwork
    word_builder: WordBuilder
    get_biases: Callable[[str], Tensor]
    hotword_trie: HotwordTrie | None

    def decode_packs(self, packs: Sequence[AudioChunk]) -> list[Hypothesis]:
        """Encode each of `packs` after its context, and search each chunk in it separately."""
        caches = [dict(pack.context.tensors) if pack.context else None for pack in packs]
        pack_contents = list(map(unpack_chunk, packs))
        pack_clips = []
        pack_caches = []
        for pack, content, cache in zip(packs, pack_contents, caches, strict=True):
            if not _select_all(pack).draft_search:
                pack_clips.append([chunk.samples for _, chunk in content])
                pack_caches.append(cache)
        parts = [_select_all(chunk) for content in pack_contents for _, chunk in content]
        chunk_words = self._search_parts(parts, encode_packs(self.network, pack_clips, pack_caches))
        retry_indices = []
        start_index = 0
        for pack, content in zip(packs, pack_contents, strict=True):
            if pack.packed_spans or (pack.context and pack.context.tensors):
                pack_words = chunk_words[start_index : start_index + len(content)]
                retry_indices += [start_index + index for index in find_context_errors(pack_words)]
            start_index += len(content)
        retried_words = self._decode_parts([parts[index] for index in retry_indices])
        for index, words in zip(retry_indices, retried_words, strict=True):
            chunk_words[index] = words
        results = iter(self._recover_missed_words([part.chunk for part in parts], chunk_words))
        return [
            _join_chunks(content, [next(results) for _ in content], cache)
            for content, cache in zip(pack_contents, caches, strict=True)
        ]

    def _recover_missed_words(
        self, chunks: Sequence[AudioChunk], chunk_words: Sequence[Words]
    ) -> list[Words]:
        """Decode separately each part of `chunks` that got no words, and add the result."""
        indices = []
        parts = []
        for index, (chunk, words) in enumerate(zip(chunks, chunk_words, strict=True)):
            for span in find_missed_spans(chunk, words):
                indices.append(index)
                parts.append(_ChunkPart(chunk, span))
        results = list(chunk_words)
        for index, recovered in zip(indices, self._decode_parts(parts), strict=True):
            results[index] = insert_words(results[index], recovered)
        return results

    def _decode_parts(self, parts: Sequence[_ChunkPart]) -> list[Words]:
        new_parts = [part for part in parts if not part.draft_search]
        clips = [span.slice_samples(chunk.samples) for chunk, span in new_parts]
        return self._search_parts(parts, list(map(EncodedClip, self.network.encode_clips(clips))))

    def _search_parts(
        self, parts: Sequence[_ChunkPart], new_clips: Sequence[EncodedClip]
    ) -> list[Words]:
        """Return the words of each of `parts`, timed in its chunk.

        `new_clips` has the frames of each part that has no `draft_search`.
        """
        if not parts:
            return []
        new_parts = [part for part in parts if not part.draft_search]
        new_searches = iter(self._search_greedily(new_parts, new_clips))
        searches = [part.draft_search or next(new_searches) for part in parts]
        for (chunk, span), search in zip(parts, searches, strict=True):
            if chunk.is_draft and chunk.draft_searches is not None:
                chunk.draft_searches[span] = search
        frames = [search.clip.frames for search in searches]
        greedy_results = [search.result for search in searches]
        indices = [index for index, (chunk, _) in enumerate(parts) if self._may_use_beams(chunk)]
        biases = self._stack_biases(parts)
        revisions = revise_results(self.network, frames, biases, greedy_results, indices)
        return list(map(self._select_words, parts, searches, revisions))

    def _search_greedily(
        self, parts: Sequence[_ChunkPart], clips: Sequence[EncodedClip]
    ) -> list[_GreedySearch]:
        if not parts:
            return []
        frames = [clip.frames for clip in clips]
        biases = self._stack_biases(parts)
        results = search_greedily(self.network, frames, biases, self.hotword_trie)
        return list(map(_GreedySearch, clips, results))

    def _stack_biases(self, parts: Sequence[_ChunkPart]) -> Tensor:
        return stack([self.get_biases(LANGUAGE_SCRIPTS[chunk.language]) for chunk, _ in parts])

    def _select_words(
        self, part: _ChunkPart, greedy: _GreedySearch, revision: SearchResult
    ) -> Words:
        """Return the words of `revision`, unless it omits a repeated word of `greedy`."""
        greedy_words = self._build_words(part, greedy.clip, greedy.result)
        if revision is greedy.result:
            return greedy_words
        revised_words = self._build_words(part, greedy.clip, revision)
        return greedy_words if omits_repeat(greedy_words, revised_words) else revised_words

    def _may_use_beams(self, chunk: AudioChunk) -> bool:
        """Return whether `chunk` may have a beam search, which cannot boost words."""
        return chunk.language in BEAM_LANGUAGES and not (chunk.is_draft or self.hotword_trie)

    def _build_words(self, part: _ChunkPart, clip: EncodedClip, result: SearchResult) -> Words:
        chunk, span = part
        result = _remove_lead(result, clip.lead_seconds)
        words = self.word_builder.build_words(result, span.duration)
        return remove_noise_words(chunk, [word.shift(span.start) for word in words])


def _remove_lead(result: SearchResult, lead_seconds: float) -> SearchResult:
    """Time the tokens from the clip's start. One in the silence before it gets the first frame."""
    if not lead_seconds:
        return result
    tokens = []
    for token in result.tokens:
        start = max(0.0, token.start - lead_seconds)
        end = max(FRAME_SECONDS, token.end - lead_seconds)
        tokens.append(token._replace(start=start, end=end))
    return result._replace(tokens=tokens)


def _select_all(chunk: AudioChunk) -> _ChunkPart:
    return _ChunkPart(chunk, Span(0.0, get_duration(chunk.samples)))


def _join_chunks(
    content: Sequence[tuple[float, AudioChunk]],
    chunk_words: Sequence[Words],
    cache: AttentionCache | None,
) -> Hypothesis:
    """Return the hypothesis of a pack, whose `content` is the result of `unpack_chunk`."""
    pack_words = []
    for (start, chunk), words in zip(content, chunk_words, strict=True):
        pack_words += [word.shift(start) for word in capitalize_sentences(words, chunk.language)]
    context = None if cache is None else DecodingContext(cache)
    return build_hypothesis(pack_words)._replace(context=context)
