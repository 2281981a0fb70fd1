"""The stages of the pipeline, in order. Every caller of a router runs them through `Pipeline`.

1. Load the audio (`loading`).
2. Find the speech segments (`recording`).
3. Find the speakers (`diarizers`) and their age groups (`speaker_turns`).
4. Detect the languages (`language`).
5. Select the routes (`routing`, by the `policy`).
6. Build the chunks (`decoder`), and again if the baseline is uncertain of a speaker (`rerouting`).
7. Decode them (`decoder`), with their speaker's context (`packs`).
8. Assemble the transcript (`transcript`).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from agerouter.audio import AudioSource, add_filename_to_errors
from agerouter.pipeline.contexts import ContextScope
from agerouter.pipeline.decoder import RecordingDecoder
from agerouter.pipeline.language import DraftModel, LanguageDetector, LanguageProbabilities
from agerouter.pipeline.loading import load_recordings
from agerouter.pipeline.models import ModelLoader
from agerouter.pipeline.plan import DecodingPlan, PipelineResult
from agerouter.pipeline.policy import RoutingPolicy
from agerouter.pipeline.recording import AnalyzedRecording
from agerouter.pipeline.rerouting import reroute_uncertain_speakers
from agerouter.pipeline.routing import RoutedTurn, TurnBuilder
from agerouter.pipeline.session import SpeakerSession
from agerouter.pipeline.speaker_ages import match_ages
from agerouter.pipeline.speaker_turns import SpeakerClassifier
from agerouter.pipeline.transcript import DecodedChunk, assemble_transcript, select_main_turn
from agerouter.runtime.scheduler import Job, bind_job
from agerouter.types.decision import SpeakerScores
from agerouter.types.hypothesis import Recognizer, Words
from agerouter.types.options import TranscribeOptions
from agerouter.types.span import Span
from agerouter.types.speakers import format_speaker_name
from agerouter.types.transcript import Transcript


@dataclass(frozen=True)
class PipelineHooks:
    """The ways in which evaluation and training vary the pipeline.

    Attributes:
        wrap_recognizer: Returns the recognizer to use instead of a route's own, such as a cache
            around it. It also applies to the drafts of language detection.
        turn_filter: Returns whether a routed turn is decoded.
        single_turn: Whether the full recording is decoded as one turn, on the route of its main
            turn, as by a wrapped host.
    """

    wrap_recognizer: Callable[[Recognizer], Recognizer] | None = None
    turn_filter: Callable[[RoutedTurn], bool] | None = None
    single_turn: bool = False


NO_HOOKS = PipelineHooks()


@dataclass(frozen=True)
class Pipeline:
    """The stages, bound to a router's policy and models and to one call's options and job.

    With `contexts`, each speaker's chunks continue their speech in earlier calls.
    """

    policy: RoutingPolicy
    models: ModelLoader
    options: TranscribeOptions
    hooks: PipelineHooks = NO_HOOKS
    job: Job = field(default_factory=Job)
    contexts: ContextScope | None = None

    def transcribe_audio(self, audio: AudioSource) -> Transcript:
        """Run all stages on `audio`, as part of this pipeline's job."""
        chunks: list[DecodedChunk] = []
        corrupt_spans: list[Span] = []
        duration = 0.0
        with bind_job(self.job):
            pipeline = self
            recordings = load_recordings(audio, self.options, self.job, corrupt_spans)
            if self.options.channels and self.options.hints.ages:
                channel_recordings = list(recordings)
                pipeline = self._match_channel_ages(channel_recordings)
                recordings = iter(channel_recordings)
            for recording in recordings:
                with add_filename_to_errors(audio):
                    chunks += pipeline.process_recording(recording).chunks
                duration = recording.span.end
                del recording  # free it before the next channel is read
        return assemble_transcript(chunks, self.options.language, duration, corrupt_spans)

    def process_recording(self, recording: AnalyzedRecording) -> PipelineResult:
        """Run stages 3 to 7 on `recording`."""
        [plan] = reroute_uncertain_speakers([self.plan_decoding(recording)])
        return plan.decode()

    def plan_decoding(self, recording: AnalyzedRecording) -> DecodingPlan:
        """Run stages 3 to 6 on `recording`."""
        turns = self.route_recording(recording, always_detect_language=not self.hooks.single_turn)
        if self.hooks.single_turn:
            span = recording.span
            main_turn = select_main_turn([routed.turn for routed in turns])
            main_turn = replace(main_turn, start=span.start, end=span.end)
            turns = [RoutedTurn(main_turn, [span], [span], span)]
        if self.hooks.turn_filter:
            turns = list(filter(self.hooks.turn_filter, turns))
        decoder = self._create_decoder(recording)
        return DecodingPlan(decoder, decoder.build_chunks(turns), self.job)

    def score_speakers(self, recording: AnalyzedRecording) -> list[SpeakerScores]:
        """Run stage 3, and return the scores of each speaker. A given age or route has none."""
        session = SpeakerSession()
        SpeakerClassifier(recording, self.policy, self.models).label_segments(self.options, session)
        return list(session.pool_scores().values())

    def assume_scores(self, scores: SpeakerScores) -> Self:
        """Return a pipeline that routes by `scores`, unless the options have ages or a history."""
        if self.options.hints.ages or self.options.speaker:
            return self
        options = replace(self.options, forced_decision=self.policy.select_route(scores))
        return replace(self, options=options)

    def route_recording(
        self,
        recording: AnalyzedRecording,
        *,
        always_detect_language: bool = True,
        session: SpeakerSession | None = None,
    ) -> list[RoutedTurn]:
        """Run stages 3 to 5 on `recording`.

        Args:
            recording: The recording, or a stream's latest speech.
            always_detect_language: If False, the language is detected only if a route depends on
                it, and the turns may not be fit for decoding.
            session: A stream's speakers so far, to which this speech is added.
        """
        session = session or SpeakerSession()
        classifier = SpeakerClassifier(recording, self.policy, self.models)
        segments = classifier.label_segments(self.options, session)
        turn_builder = TurnBuilder(recording, segments, self.policy, self.options)
        languages = self._detect_languages(turn_builder, always_detect_language, session)
        return turn_builder.select_routes(languages)

    def decode_turns(
        self, recording: AnalyzedRecording, turns: Sequence[RoutedTurn]
    ) -> list[DecodedChunk]:
        """Run stages 6 and 7 on the `turns` of `recording`."""
        decoder = self._create_decoder(recording)
        chunks = decoder.build_chunks(turns)
        return decoder.decode_chunks(chunks, self.job)

    def _match_channel_ages(self, recordings: Sequence[AnalyzedRecording]) -> Self:
        """Return a pipeline that has the given ages by the names of the channels' speakers."""
        scores = {}
        for recording in recordings:
            classifier = SpeakerClassifier(recording, self.policy, self.models)
            name = format_speaker_name(recording.channel or 0)
            scores[name] = classifier.score_speaker(
                recording.speech_segments, self.options.classifier
            )
        hints = self.options.hints
        hints = replace(hints, ages=(), ages_by_name=match_ages(scores, hints.ages))
        return replace(self, options=replace(self.options, hints=hints))

    def _detect_languages(
        self, turn_builder: TurnBuilder, always_detect: bool, session: SpeakerSession
    ) -> list[LanguageProbabilities]:
        segments = turn_builder.segments
        if self.options.language:
            return [{self.options.language: 1.0}] * len(segments)
        decisions = (segment.decision for segment in segments)
        is_needed = always_detect or any(map(self.policy.needs_language, decisions))
        if not segments or not is_needed:
            return [{}] * len(segments)
        detector = LanguageDetector(
            turn_builder.recording,
            [segment.span for segment in segments],
            [segment.speaker for segment in segments],
            self.models,
            self.options.languages,
            self._create_draft_model(turn_builder),
        )
        return detector.detect_languages(session)

    def _create_draft_model(self, turn_builder: TurnBuilder) -> DraftModel | None:
        """Return stages 5 to 7 as a draft model, if the base model's drafts show the language."""
        capabilities = self.policy.capabilities
        if capabilities is None or not capabilities.language_scripts:
            return None
        decoder = self._create_decoder(turn_builder.recording)

        def transcribe_draft(language: str, region: Sequence[Span], spans: Sequence[Span]) -> Words:
            turns = turn_builder.select_draft_routes(language, region)
            return decoder.transcribe_draft(turns, spans)

        return DraftModel(capabilities.language_scripts, transcribe_draft)

    def _create_decoder(self, recording: AnalyzedRecording) -> RecordingDecoder:
        return RecordingDecoder(
            recording, self.policy, self.options, self._get_recognizer, self.contexts
        )

    def _get_recognizer(self, route_name: str) -> Recognizer:
        recognizer = self.models.get_recognizer(route_name)
        return self.hooks.wrap_recognizer(recognizer) if self.hooks.wrap_recognizer else recognizer
