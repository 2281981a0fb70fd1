"""Say who spoke when: by clustering the voices, or from what the user gave."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from agerouter.audio import segmentation
from agerouter.errors import AudioError
from agerouter.pipeline.recording import AnalyzedRecording
from agerouter.pipeline.session import SpeakerSession
from agerouter.speakers.clustering import SpeakerCluster, cluster_speakers
from agerouter.speakers.embedder import SpeakerEmbedder
from agerouter.speakers.similarity import compute_similarities, match_enrollments
from agerouter.types.span import Span
from agerouter.types.speaker_turn import SpeakerTurn
from agerouter.types.speakers import SpeakerEmbedding, SpeakerHints, format_speaker_name

MAX_TURN_PAUSE_SECONDS = 10.0  # a longer pause ends a turn
MAX_REPLY_PAUSE_SECONDS = 1.5  # in a longer pause on one side of a call, the other side may speak
USER_TURN_MARGIN_SECONDS = 0.2  # diarizers cut close to the words
MIN_USER_TURN_SECONDS = 0.05  # no word is shorter


class Diarization(NamedTuple):
    """The speakers of one recording.

    Attributes:
        spans_by_speaker: The speech of each speaker in order, by name. No list is empty.
        gaps: The spans in which the VAD may have missed speech, each with a speaker's name.
        embeddings: The voice of each speaker by name, if they were told apart by it.
    """

    spans_by_speaker: dict[str, list[Span]]
    gaps: list[tuple[Span, str]]
    embeddings: dict[str, SpeakerEmbedding]


class Diarizer(Protocol):
    """Anything that divides a recording's speech between speakers."""

    def assign_speakers(self, recording: AnalyzedRecording) -> Diarization:
        """Return the speakers of `recording`."""


class SingleSpeakerDiarizer:
    """Gives all the speech of a recording, or of one channel, to one speaker."""

    def assign_speakers(self, recording: AnalyzedRecording) -> Diarization:
        name = format_speaker_name(recording.channel or 0)
        spans_by_speaker = {name: recording.speech_segments} if recording.speech_segments else {}
        return Diarization(spans_by_speaker, _find_gaps(spans_by_speaker, recording, name), {})


@dataclass(frozen=True)
class TurnDiarizer:
    """Follows the `turns` that the user gave, and leaves out all other speech."""

    turns: Sequence[SpeakerTurn]

    def assign_speakers(self, recording: AnalyzedRecording) -> Diarization:
        spans_by_speaker: dict[str, list[Span]] = defaultdict(list)
        gaps = []
        for turn_span, name in resolve_turn_overlaps(self.turns, recording.span.end):
            spans = segmentation.clip_spans(recording.speech_segments, turn_span)
            if spans:
                spans_by_speaker[name] += spans
            else:
                gaps.append((turn_span, name))
        return Diarization(dict(spans_by_speaker), gaps, {})


@dataclass(frozen=True)
class ClusteringDiarizer:
    """Tells the speakers apart by their voices, together with those that `session` has."""

    embedder: SpeakerEmbedder
    hints: SpeakerHints
    session: SpeakerSession

    def assign_speakers(self, recording: AnalyzedRecording) -> Diarization:
        profiles = self.session.profiles
        previous_voices = [profile.embedding for profile in profiles if profile.embedding]

        def find_clusters() -> list[SpeakerCluster]:
            segments = recording.embed_speech(self.embedder)
            return cluster_speakers(segments, self.hints.count, previous_voices)

        cache_key = ("speakers", self.embedder, self.hints.count, *map(id, previous_voices))
        clusters = recording.get_or_compute(cache_key, find_clusters)
        spans_by_speaker: dict[str, list[Span]] = {}
        embeddings: dict[str, SpeakerEmbedding] = {}
        names = self._name_clusters(clusters, previous_voices)
        for name, cluster in zip(names, clusters, strict=True):
            spans_by_speaker[name] = sorted([*spans_by_speaker.get(name, ()), *cluster.spans])
            embeddings[name] = cluster.embedding
        # Without speech, any that the engine finds goes to a stream's latest speaker.
        default_name = profiles[-1].name if profiles else format_speaker_name(0)
        gaps = _find_gaps(spans_by_speaker, recording, default_name)
        return Diarization(spans_by_speaker, gaps, embeddings)

    def _name_clusters(
        self, clusters: Sequence[SpeakerCluster], previous_voices: Sequence[SpeakerEmbedding]
    ) -> list[str]:
        """Return each cluster's name: that of a stream's earlier speech, or else a new one."""
        previous_names = [profile.name for profile in self.session.profiles]
        names = [_inherit_name(cluster, previous_names, previous_voices) for cluster in clusters]
        new_indices = [index for index, name in enumerate(names) if name is None]
        new_voices = [clusters[index].embedding for index in new_indices]
        used_names = set(previous_names)
        new_names = self._create_names(new_voices, used_names)
        for index, name in zip(new_indices, new_names, strict=True):
            if len(used_names) < self.hints.count.maximum:
                used_names.add(name)
                self.session.rename_profiles(clusters[index].previous_indices, name)
                names[index] = name
            else:
                similarities = compute_similarities([clusters[index].embedding], previous_voices)
                names[index] = previous_names[int(similarities.argmax())]
        return list(map(str, names))

    def _create_names(self, voices: Sequence[SpeakerEmbedding], used_names: Set[str]) -> list[str]:
        """Return the enrolled name of each of `voices`, or else the next unused number."""
        enrollments = self.hints.enrollments
        free_names = [name for name in enrollments if name not in used_names]
        is_closed_set = len(enrollments) >= self.hints.count.maximum
        matches = match_enrollments(
            voices, [enrollments[name] for name in free_names], is_closed_set
        )
        numbered_names = (
            name
            for name in map(format_speaker_name, itertools.count())
            if name not in used_names and name not in enrollments
        )
        return [
            free_names[matches[index]] if index in matches else next(numbered_names)
            for index in range(len(voices))
        ]


def _inherit_name(
    cluster: SpeakerCluster,
    previous_names: Sequence[str],
    previous_voices: Sequence[SpeakerEmbedding],
) -> str | None:
    """Return the name of the speaker who has most of their earlier speech in `cluster`, if any."""
    seconds_inside: dict[str, float] = defaultdict(float)
    seconds_outside: dict[str, float] = defaultdict(float)
    for index, (name, voice) in enumerate(zip(previous_names, previous_voices, strict=True)):
        totals = seconds_inside if index in cluster.previous_indices else seconds_outside
        totals[name] += voice.seconds
    names = [name for name, seconds in seconds_inside.items() if seconds > seconds_outside[name]]
    return max(names, key=seconds_inside.__getitem__, default=None)


def _find_gaps(
    spans_by_speaker: Mapping[str, list[Span]], recording: AnalyzedRecording, default_name: str
) -> list[tuple[Span, str]]:
    """Return each long gap in the speech with the speaker before it, or else the one after it."""
    speech = sorted((span, name) for name, spans in spans_by_speaker.items() for span in spans)
    if not speech:
        return [(recording.span, default_name)]
    gaps = segmentation.find_gaps([span for span, _ in speech], recording.span)
    names = [name for _, name in (speech[0], *speech)]
    named_gaps = zip(gaps, names, strict=True)
    return [(gap, name) for gap, name in named_gaps if gap.duration > MAX_TURN_PAUSE_SECONDS]


def resolve_turn_overlaps(
    user_turns: Sequence[SpeakerTurn], duration: float
) -> Iterator[tuple[Span, str]]:
    """Assign overlapping speech to the turn that started first, so that no word is written twice.

    Args:
        user_turns: The turns that the user gave, in any order.
        duration: The duration of the recording in seconds.

    Returns:
        The padded span and the speaker's name of each remaining turn, in order.

    Raises:
        AudioError: A turn starts after the recording's end.
    """
    turns: list[SpeakerTurn] = []
    for start, end, speaker in sorted(user_turns):
        if start >= duration:
            raise AudioError(
                f"a turn of {speaker} starts at {start:g} s, but the recording ends at "
                f"{duration:.1f} s; give this recording's turns, in seconds"
            )
        previous_end = turns[-1].end if turns else 0
        start = max(start, previous_end)
        end = min(end, duration)
        has_same_speaker = turns and turns[-1].speaker == speaker
        if has_same_speaker and start - previous_end < MAX_REPLY_PAUSE_SECONDS:
            turns[-1] = turns[-1]._replace(end=max(end, previous_end))
        elif end - start >= MIN_USER_TURN_SECONDS:
            turns.append(SpeakerTurn(start, end, speaker))
    spans = [Span(turn.start, turn.end) for turn in turns]
    padded_spans = segmentation.pad_spans(spans, USER_TURN_MARGIN_SECONDS, Span(0.0, duration))
    return zip(padded_spans, (turn.speaker for turn in turns), strict=True)
