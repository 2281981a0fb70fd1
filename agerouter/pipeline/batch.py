"""Transcribe or route a batch of input recordings, locally or on a cluster's worker."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

from agerouter.audio import AudioSource
from agerouter.corpus.inputs import InputRecording
from agerouter.errors import AudioError, LanguageError
from agerouter.formats.rttm import RttmFile
from agerouter.languages import find_language_code
from agerouter.parallel import map_distributed
from agerouter.pipeline.grouping import restore_order
from agerouter.pipeline.router import Router
from agerouter.pipeline.speaker_recordings import group_recordings, transcribe_together
from agerouter.pipeline.speaker_scores import Speaker
from agerouter.runtime.scheduler import Job
from agerouter.types.decision import Decision
from agerouter.types.options import TranscribeOptions
from agerouter.types.span import Span
from agerouter.types.speaker_turn import SpeakerTurn
from agerouter.types.transcript import Transcript


@dataclass(frozen=True)
class BatchTranscriber:
    """Runs `router` on recordings, each with its own language and speaker turns.

    Attributes:
        router: The router.
        options: The options that all recordings share.
        rttm: The speaker turns of the recordings, if the user supplies them.
        has_single_input: Whether the batch has one audio file, whose id in `rttm` may be any.
        stdin_audio: The content of the input "-".
        on_progress: Called with the decoded fraction of a recording.
    """

    router: Router
    options: TranscribeOptions
    rttm: RttmFile | None = None
    has_single_input: bool = False
    stdin_audio: bytes = b""
    on_progress: Callable[[float], object] | None = None

    @property
    def settings(self) -> object:
        """Everything that the transcripts depend on, except the audio."""
        routing_settings = (
            self.router.bundle.settings.model_dump(mode="json"),
            self.router.classifier,
            self.router.policy.expected_groups,
        )
        hints = self.options.hints
        user_options = [
            self.options.language,
            str(self.options.forced_decision),
            bool(self.options.speaker),
            self.options.channels,
            self.options.context,
            str(self.options.clip_spans),
            repr(replace(hints, enrollments={})),
            {name: embedding.vector.tolist() for name, embedding in hints.enrollments.items()},
        ]
        turns = self.rttm.turns_by_recording if self.rttm else None
        return routing_settings, user_options, self.options.decoding.model_dump(), turns

    def transcribe_recordings(
        self, recordings: Sequence[InputRecording]
    ) -> Iterator[Transcript | AudioError]:
        """Yield the transcript or the error of each recording, in order, from any cluster.

        Raises:
            LanguageError: If the model lacks the language in `options`. If it lacks that of one
                manifest row, only that row fails.
        """
        index_groups = group_recordings(
            self._list_speaker_keys(recordings), lambda index: self.get_audio(recordings[index])
        )
        groups = [[recordings[index] for index in indices] for indices in index_groups]
        return restore_order(index_groups, map_distributed(self._transcribe_groups, groups))

    def decide_routes(
        self, recordings: Sequence[InputRecording]
    ) -> Iterator[Decision | AudioError]:
        """Yield the decision or the error of each recording, in order, without decoding."""
        return self.router.map_recordings(self._decide_route, recordings, self.get_audio)

    def pool_speaker(self, recordings: Sequence[InputRecording]) -> Self:
        """Return a copy that treats all `recordings` as one speaker's.

        They are all scored first, so that the first has as much evidence as the last.
        """
        transcriber = replace(self, options=replace(self.options, speaker=Speaker()))
        if self.options.forced_decision:
            return transcriber
        for _ in transcriber.decide_routes(recordings):  # an error recurs in the second pass
            pass
        return transcriber

    def get_audio(self, recording: InputRecording) -> AudioSource:
        """Return the file, slice or bytes that hold the audio of `recording`."""
        if recording.audio == "-":
            return self.stdin_audio
        return recording.utterance.audio_source

    def _list_speaker_keys(self, recordings: Sequence[InputRecording]) -> list[Hashable | None]:
        """Return a key that recordings share if they are each other's context, or else None."""
        has_own_speakers = self.rttm or self.options.channels
        if has_own_speakers or not (self.options.context and self.router.takes_context):
            return [None] * len(recordings)
        keys: list[Hashable | None] = []
        for recording in recordings:
            speaker = self.options.speaker or recording.speaker_key
            keys.append((speaker, self._select_language(recording)) if speaker else None)
        return keys

    def _transcribe_groups(
        self, groups: Sequence[Sequence[InputRecording]]
    ) -> Iterator[list[Transcript | AudioError]]:
        return self.router.map_groups(self._transcribe_group, groups, self.get_audio)

    def _transcribe_group(
        self, recordings: Sequence[InputRecording], job: Job
    ) -> list[Transcript | AudioError]:
        if len(recordings) == 1:
            job.on_progress = self.on_progress
        try:
            inputs = [
                (
                    self.router.create_pipeline(self._build_options(recording), job=job),
                    self.get_audio(recording),
                )
                for recording in recordings
            ]
            return transcribe_together(inputs)
        except AudioError as error:  # `rttm` lacks the recording
            return [error] * len(recordings)
        except LanguageError as error:
            if self.options.language:
                raise
            return [AudioError(f"{recording.display_name}: {error}") for recording in recordings]

    def _decide_route(self, recording: InputRecording, job: Job) -> Decision:
        options = self._build_options(recording)
        audio = self.get_audio(recording)
        [analyzed_recording] = self.router.load_recordings(audio, options, job, [])
        return self.router.decide_recording(analyzed_recording, options)

    def _select_language(self, recording: InputRecording) -> str | None:
        return self.options.language or find_language_code(recording.utterance.language)

    def _build_options(self, recording: InputRecording) -> TranscribeOptions:
        utterance = recording.utterance
        language = self._select_language(recording)
        if not self.rttm:
            return replace(self.options, language=language)
        turns = self.rttm.get_turns(recording.audio, is_only_input=self.has_single_input)
        if utterance.is_slice:
            turns = _slice_turns(turns, Span(utterance.start or 0.0, utterance.end or math.inf))
        return replace(self.options, language=language, turns=turns)


def _slice_turns(turns: Sequence[SpeakerTurn], span: Span) -> list[SpeakerTurn]:
    """Return the `turns` of a whole file that overlap `span`, timed from the span's start."""
    return [
        SpeakerTurn(max(0.0, start - span.start), end - span.start, speaker)
        for start, end, speaker in turns
        if span.start < end and start < span.end
    ]
