"""Measure real interviews, in which a child and an adult share one microphone."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from agerouter.audio import load_audio
from agerouter.corpus import Utterance
from agerouter.errors import NoDataError
from agerouter.experiments.checks.context import CheckContext, compute_percentage
from agerouter.experiments.checks.conversations import (
    GROUPS_HINT,
    METHOD,
    NO_HINTS,
    measure_conversations,
)
from agerouter.experiments.checks.speaker_scoring import SCORE_COLUMNS, Conversation, ReferenceTurn
from agerouter.experiments.clips import has_verbatim_text, partition_clips
from agerouter.formats.rttm import read_rttm
from agerouter.pipeline.recording import AnalyzedRecording
from agerouter.pipeline.routing import RoutedTurn
from agerouter.types.age import AgeGroup
from agerouter.types.span import Span, sum_durations

# Model-labelled, from the text of each interview. A speaker's name is their group.
INTERVIEW_TURNS_PATH = Path(__file__).with_name("interviews.rttm")


def check_interviewee_groups(context: CheckContext) -> str:
    """Report how often the speaker with the most speech in an interview gets the true group."""
    router = context.router

    def find_groups(clip: Utterance, _: object) -> list[AgeGroup | None]:
        recording = AnalyzedRecording(load_audio(clip.audio))
        groups = []
        for age in (None, [clip.age or str(clip.group), "adult"]):
            options = router.parse_options(language=context.language, age=age)
            groups.append(_find_main_group(router.route_recording(recording, options)))
        return groups

    rows = []
    for group, clips in partition_clips(
        _list_interviews(context), lambda clip: str(clip.group)
    ).items():
        results = router.map_recordings(find_groups, clips, lambda clip: clip.audio)
        group_lists = [result for result in results if isinstance(result, list)]
        recalls = [
            compute_percentage(predicted_group == group for predicted_group in column)
            for column in zip(*group_lists, strict=True)
        ]
        rows.append([group, len(group_lists), *recalls])
    title = "Whole interviews in which the speaker with the most speech gets the true group (%)"
    header = ["Interviewee", "Interviews", "Nothing given", "Given --age AGE,adult"]
    return context.render_table(title, header, rows)


def check_interview_speakers(context: CheckContext) -> str:
    """Report the speakers of the interviews that have model-labelled turns."""
    turns_by_recording = read_rttm(INTERVIEW_TURNS_PATH).turns_by_recording
    conversations = []
    for clip in _list_interviews(context):
        turns = [
            ReferenceTurn(Span(start, end), speaker, AgeGroup(speaker))
            for start, end, speaker in turns_by_recording.get(clip.audio.stem, ())
        ]
        if turns:
            conversations.append(Conversation(load_audio(clip.audio), turns))
    rows = list(measure_conversations(context, conversations, NO_HINTS | GROUPS_HINT))
    title = f"Interviews with children (%). The turns are model-labelled, from the text. {METHOD}"
    return context.render_table(title, ["Given", *SCORE_COLUMNS], rows)


def _list_interviews(context: CheckContext) -> list[Utterance]:
    """Return a test clip of each interview: of each file whose text is not verbatim."""
    clips = {clip.audio: clip for clip in context.test_set if not has_verbatim_text(clip)}
    if not clips:
        raise NoDataError("the test set has no interview, which `ignore_disfluencies` marks")
    return list(clips.values())


def _find_main_group(turns: Sequence[RoutedTurn]) -> AgeGroup | None:
    milliseconds: Counter[tuple[str | None, AgeGroup | None]] = Counter()
    for turn, speech_segments, *_ in turns:
        duration = sum_durations(speech_segments)
        milliseconds[turn.speaker, turn.decision.group] += round(1000 * duration)
    return milliseconds.most_common(1)[0][0][1] if milliseconds else None
