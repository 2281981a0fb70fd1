"""Measure who spoke when: in real calls, in interviews, and in a simulated room."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from agerouter.audio import load_audio
from agerouter.audio.augment import simulate_room
from agerouter.audio.vad import normalize_loudness
from agerouter.corpus import Utterance
from agerouter.corpus.splits import sample_evenly
from agerouter.errors import NoDataError
from agerouter.experiments.checks.concatenation import join_with_pauses
from agerouter.experiments.checks.context import CheckContext
from agerouter.experiments.checks.speaker_scoring import (
    COLLAR_SECONDS,
    SCORE_COLUMNS,
    Conversation,
    ReferenceTurn,
    score_conversations,
)
from agerouter.experiments.clips import (
    get_corpus_name,
    get_speaker_key,
    interleave_clips,
    load_readable_clips,
    partition_clips,
)
from agerouter.pipeline.recording import AnalyzedRecording
from agerouter.types.age import AgeGroup
from agerouter.types.span import Span
from agerouter.types.transcript import Transcript

TURN_PAUSE_RANGE = (0.1, 0.5)  # the minimum and maximum seconds between two speakers
MAX_TURNS_PER_SPEAKER = 4
METHOD = (
    "Speakers and groups are scored on the transcribed words outside overlaps. DER includes "
    f"overlaps, with a collar of {COLLAR_SECONDS} s. cpWER also counts a word of the wrong speaker"
)

type GetArguments = Callable[[Conversation], dict[str, Any]]  # of `Router.transcribe`

NO_HINTS: dict[str, GetArguments] = {"nothing": lambda _: {}}
COUNT_HINT: dict[str, GetArguments] = {
    "the count": lambda conversation: {"num_speakers": conversation.speaker_count}
}
GROUPS_HINT: dict[str, GetArguments] = {"child,adult": lambda _: {"age": ["child", "adult"]}}


def check_call_speakers(context: CheckContext) -> str:
    """Report the speakers of whole calls, whose channels are mixed."""
    conversations = []
    for rows in context.list_calls():
        turns = [
            ReferenceTurn(Span(row.start or 0, row.end or 0), row.speaker_key, row.group, row.text)
            for row in rows
        ]
        conversations.append(Conversation(load_audio(rows[0].audio), turns))
    table_rows = list(measure_conversations(context, conversations, NO_HINTS | COUNT_HINT))
    title = f"Calls with their channels mixed (%). {METHOD}"
    return context.render_table(title, ["Given", *SCORE_COLUMNS], table_rows)


def check_conversations(context: CheckContext) -> str:
    """Report the speakers and groups when a woman's and a child's clips alternate in one room."""
    clips = context.list_verbatim_clips()
    child_clips = [clip for clip in clips if clip.group == AgeGroup.CHILD]
    woman_clips = [clip for clip in clips if clip.group == AgeGroup.ADULT and clip.sex == "female"]
    if not child_clips or not woman_clips:
        raise NoDataError("it needs children in the test set, and adults whose sex is female")
    rng = np.random.default_rng(0)
    women = _select_speakers(woman_clips, context.clip_count)
    children = _select_speakers(child_clips, context.clip_count)
    conversations = [
        _simulate_conversation(woman_turns, child_turns, rng)
        for woman_turns, child_turns in zip(women, children, strict=False)
    ]
    table_rows = list(measure_conversations(context, conversations, NO_HINTS | GROUPS_HINT))
    min_pause, max_pause = TURN_PAUSE_RANGE
    title = (
        f"A woman's and a child's clips in turns, {min_pause} to {max_pause} s apart, in one "
        f"simulated room (%). {METHOD}"
    )
    return context.render_table(title, ["Given", *SCORE_COLUMNS], table_rows)


def measure_conversations(
    context: CheckContext, conversations: Sequence[Conversation], hints: dict[str, GetArguments]
) -> Iterator[list[object]]:
    """Yield a row for each of `hints`, with its name and the values of SCORE_COLUMNS."""
    router = context.router

    def transcribe_with_hints(conversation: Conversation, _: object) -> list[Transcript]:
        recording = AnalyzedRecording(conversation.samples)  # caches what the hints do not change
        parse_options = functools.partial(router.parse_options, word_timestamps=True)
        all_options = [parse_options(**get_hint(conversation)) for get_hint in hints.values()]
        return [router.process_recording(recording, options).transcript for options in all_options]

    results = router.map_recordings(transcribe_with_hints, conversations, lambda item: item.samples)
    transcript_lists = []
    for result in results:
        if isinstance(result, Exception):
            raise result
        transcript_lists.append(result)
    for name, transcripts in zip(hints, zip(*transcript_lists, strict=True), strict=False):
        yield [name, *score_conversations(conversations, transcripts, context.language)]


def _select_speakers(clips: Sequence[Utterance], speaker_count: int) -> list[list[Utterance]]:
    """Return the turns of up to `speaker_count` speakers, from each corpus in turn.

    Speakers with a single clip are used only if there are no others.
    """
    clips_by_speaker = partition_clips(clips, get_speaker_key)
    eligible_clips = [turns[0] for turns in clips_by_speaker.values() if len(turns) > 1]
    corpora = partition_clips(eligible_clips or clips, get_corpus_name).values()
    first_clips = interleave_clips(sample_evenly(corpus, len(corpus)) for corpus in corpora)
    return [
        sample_evenly(clips_by_speaker[clip.speaker_key], MAX_TURNS_PER_SPEAKER)
        for clip in itertools.islice(first_clips, speaker_count)
    ]


def _simulate_conversation(
    woman_clips: Sequence[Utterance], child_clips: Sequence[Utterance], rng: np.random.Generator
) -> Conversation:
    exchanges = zip(woman_clips, child_clips, strict=False)
    loaded_clips = dict(load_readable_clips(itertools.chain.from_iterable(exchanges)))
    clip_samples = map(normalize_loudness, loaded_clips.values())
    samples, speech_spans = join_with_pauses(clip_samples, TURN_PAUSE_RANGE, rng)
    turns = [
        ReferenceTurn(Span(spans[0].start, spans[-1].end), clip.speaker_key, clip.group, clip.text)
        for clip, spans in zip(loaded_clips, speech_spans, strict=True)
        if spans
    ]
    return Conversation(simulate_room(samples, rng), turns)
