"""Let consecutive turns share their chunks, with a recognizer that always times its words.

A chunk is not cut where the speaker changes. It takes one route, and its words get turns later.
"""

import bisect
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from agerouter.audio import segmentation
from agerouter.audio.chunks import split_into_chunks
from agerouter.engines.sentences import join_words
from agerouter.pipeline.packs import GetRecognizer, SharedChunk
from agerouter.pipeline.policy import RoutingPolicy
from agerouter.pipeline.recording import AnalyzedRecording
from agerouter.pipeline.routing import RoutedTurn
from agerouter.pipeline.transcript import DecodedChunk
from agerouter.pipeline.words import (
    RoutedWord,
    capitalize_continuation,
    group_words,
    label_words,
    splice_words,
    split_pending_words,
)
from agerouter.types.chunking import ChunkingConfig
from agerouter.types.decision import BASELINE_ROUTE
from agerouter.types.hypothesis import Hypothesis, TokenizedWord
from agerouter.types.span import Span
from agerouter.types.transcript import Turn

# The narrow margins around speech were chosen on English. In other languages they change words
# without lowering the dev WER, so those get the audio that the stock model would.
TRIMMED_LANGUAGES = ("en",)


@dataclass(frozen=True)
class SharedChunkBuilder:
    """Builds and joins the shared chunks of one recording.

    With `separates_speakers`, a chunk ends at each change of speaker. That suits the user's own
    turns, between which no audio may be decoded.
    """

    recording: AnalyzedRecording
    policy: RoutingPolicy
    get_recognizer: GetRecognizer
    separates_speakers: bool

    def supports_turn(self, routed: RoutedTurn) -> bool:
        """Return whether the recognizer of the turn `routed` always times its words."""
        return self._get_chunking_config(routed.turn).always_times_words

    def group_turns(self, turns: Sequence[RoutedTurn]) -> list[list[RoutedTurn]]:
        """Group the consecutive `turns` that may share chunks. Any other turn is a run of one."""
        runs: list[list[RoutedTurn]] = []
        for routed in turns:
            if runs and self._can_share_chunk(runs[-1][-1].turn, routed.turn):
                runs[-1].append(routed)
            else:
                runs.append([routed])
        return runs

    def build_chunks(self, run: Sequence[RoutedTurn]) -> list[SharedChunk]:
        """Divide the speech and the other sounds of `run` into chunks, each with a route."""
        first_turn = run[0].turn
        config = self._get_chunking_config(first_turn)
        bounds = Span(run[0].bounds.start, run[-1].bounds.end)
        sounds = [span for routed in run for span in routed.sound_spans]
        trim_silence = first_turn.language in TRIMMED_LANGUAGES
        layouts = split_into_chunks(
            sounds, bounds, config.max_seconds, config.overlap_seconds, trim_silence=trim_silence
        )
        chunks = []
        for layout in layouts:
            turn_durations = []
            turns = select_turns(run, layout.bounds)
            for routed in turns:
                duration = segmentation.measure_overlap(routed.speech_segments, layout.bounds)
                turn_durations.append((routed.turn.decision, duration))
            route_name = self.policy.select_shared_route(turn_durations)
            speakers = {routed.turn.speaker for routed in turns}
            speaker = speakers.pop() if len(speakers) == 1 else None
            language = str(first_turn.language)
            chunks.append(SharedChunk(self.recording, layout, route_name, language, speaker))
        return chunks

    def join_chunks(
        self,
        run: Sequence[RoutedTurn],
        chunks: Sequence[SharedChunk],
        chunk_words: Iterator[list[TokenizedWord]],
        report_chunk: Callable[[str], None],
    ) -> list[DecodedChunk]:
        """Join the words of overlapping chunks, and divide them between the turns.

        Args:
            run: The turns that share the chunks.
            chunks: The chunks of `run`.
            chunk_words: The words of each chunk in turn. One item is consumed for each chunk.
            report_chunk: Called with each chunk's final text.

        Returns:
            At least one item for each turn, with an empty hypothesis if the turn has no words.
        """
        turns = [routed.turn for routed in run]
        overlap_starts = [*(chunk.layout.bounds.start for chunk in chunks[1:]), math.inf]
        words: list[RoutedWord] = []
        pending_words: list[RoutedWord] = []
        for chunk, overlap_start in zip(chunks, overlap_starts, strict=True):
            new_words = label_words(next(chunk_words), turns, chunk.route)
            new_words = splice_words(pending_words, new_words)
            new_words = capitalize_continuation(words[-1].word.word if words else ".", new_words)
            final_words, pending_words = split_pending_words(new_words, overlap_start)
            report_chunk(join_words(routed.word for routed in final_words))
            words += final_words
        speech_segments = [span for routed in run for span in routed.speech_segments]
        decoded_chunks = list(group_words(words, speech_segments))
        decoded_starts = {chunk.turn.start for chunk in decoded_chunks}
        return decoded_chunks + [
            DecodedChunk(turn, turn.decision.route, turn.start, (), Hypothesis("", []))
            for turn in turns
            if turn.start not in decoded_starts
        ]

    def build_draft_chunks(
        self, turns: Sequence[RoutedTurn], spans: Sequence[Span]
    ) -> list[SharedChunk]:
        """Return those chunks of `turns` that hold one of `spans`, in order."""
        runs = self.group_turns([self._ensure_word_times(routed) for routed in turns])
        chunks = [chunk for run in runs for chunk in self.build_chunks(run)]
        return [chunk for chunk in chunks if segmentation.clip_spans(spans, chunk.layout.bounds)]

    def _get_chunking_config(self, turn: Turn) -> ChunkingConfig:
        return self.get_recognizer(turn.decision.route).chunking_config

    def _can_share_chunk(self, previous_turn: Turn, next_turn: Turn) -> bool:
        config = self._get_chunking_config(previous_turn)
        return (
            config.always_times_words
            and config == self._get_chunking_config(next_turn)
            and previous_turn.language == next_turn.language
            and (previous_turn.speaker == next_turn.speaker or not self.separates_speakers)
            and next_turn.start - previous_turn.end <= config.max_pause_seconds
        )

    def _ensure_word_times(self, routed: RoutedTurn) -> RoutedTurn:
        """Move the turn `routed` to the baseline if its recognizer may give no word times."""
        if self.supports_turn(routed):
            return routed
        decision = replace(routed.turn.decision, route=BASELINE_ROUTE)
        return routed._replace(turn=replace(routed.turn, decision=decision))


def select_turns(run: Sequence[RoutedTurn], span: Span) -> Sequence[RoutedTurn]:
    """Return the turns of `run` whose bounds overlap `span`."""
    first_index = bisect.bisect(run, span.start, key=lambda routed: routed.bounds.end)
    end_index = bisect.bisect_left(run, span.end, key=lambda routed: routed.bounds.start)
    return run[first_index:end_index]
