"""Stage 3: find the speakers, and make one decision for each from all their speech."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from agerouter.audio import segmentation
from agerouter.audio.samples import compute_audio_digest
from agerouter.errors import BundleError
from agerouter.pipeline.diarizers import (
    ClusteringDiarizer,
    Diarization,
    Diarizer,
    SingleSpeakerDiarizer,
    TurnDiarizer,
)
from agerouter.pipeline.models import ModelLoader
from agerouter.pipeline.policy import RoutingPolicy
from agerouter.pipeline.recording import AnalyzedRecording
from agerouter.pipeline.session import SpeakerProfile, SpeakerSession
from agerouter.pipeline.speaker_ages import compare_voices, find_named_age, match_ages
from agerouter.pipeline.speaker_hints import require_known_names
from agerouter.speakers.classifier import AgeClassifier
from agerouter.types.decision import UNCLEAR_SPEECH_DECISION, Decision, SpeakerScores
from agerouter.types.options import TranscribeOptions
from agerouter.types.span import Span
from agerouter.types.speakers import SpecifiedAge

# The engine checks sound in which the VAD found no speech, in chunks of up to this duration.
SPEECH_CHECK_SECONDS = 20.0
SPEECH_CHECK_PAUSE_SECONDS = 2.0  # a longer silence ends a chunk, if shorter chunks cost less


class LabelledSegment(NamedTuple):
    """A speech segment or a part of one, with its speaker's decision, name and given age."""

    span: Span
    decision: Decision
    speaker: str
    age: float | None = None


@dataclass(frozen=True)
class SpeakerClassifier:
    """Finds and classifies the speakers of one recording."""

    recording: AnalyzedRecording
    policy: RoutingPolicy
    models: ModelLoader

    def label_segments(
        self, options: TranscribeOptions, session: SpeakerSession
    ) -> list[LabelledSegment]:
        """Return all the speech with its speakers' decisions, in order.

        Args:
            options: The user's arguments.
            session: The speakers so far. This recording's speech is added to it.

        Raises:
            AudioError: One of `options.turns` starts after the recording's end.
            BundleError: The classifier is needed, and is missing or does not predict age.
        """
        require_known_names(options)
        diarizer = self._select_diarizer(options, session)
        diarization = diarizer.assign_speakers(self.recording)
        decisions, matched_ages = self._decide_speakers(diarization, options, session)

        def label_segment(span: Span, decision: Decision, name: str) -> LabelledSegment:
            hints = options.hints
            age = find_named_age(name, hints) or matched_ages.get(name) or hints.common_age
            return LabelledSegment(span, decision, name, age.exact_years if age else None)

        segments = []
        for name, spans in diarization.spans_by_speaker.items():
            segments += [label_segment(span, decisions[name], name) for span in spans]
        # The VAD misses some voices, so text is withheld only if the engine finds no speech either.
        for gap, name in diarization.gaps:
            decision = decisions.get(name) or self._get_specified_decision(name, options)
            find_speech = functools.partial(self._find_missed_speech, gap)
            for span in self.recording.get_or_compute(("missed speech", gap), find_speech):
                segments.append(label_segment(span, decision or UNCLEAR_SPEECH_DECISION, name))
        return sorted(segments, key=lambda segment: segment.span)

    def score_speaker(self, spans: Sequence[Span], classifier_name: str | None) -> SpeakerScores:
        """Run a classifier and the verifiers on the speech segments `spans` of one speaker."""
        if not spans:
            return SpeakerScores()
        classifier = self._get_age_classifier(classifier_name)
        speech_seconds = math.fsum(map(self.recording.speech_mask.measure_duration_in, spans))
        verification_scores: dict[str, float] = {}
        for route in self.policy.routes.values():
            probabilities = []
            for probe in map(self.models.get_probe, route.verifiers):
                features = self.recording.compute_mean_features(probe.feature_extractor, spans)
                probabilities.append(probe.predict_probability(features))
            if probabilities:
                verification_scores[route.name] = max(probabilities)
        features = self.recording.compute_mean_features(classifier.feature_extractor, spans)
        group_probabilities = classifier.predict_probabilities(features)
        return SpeakerScores(group_probabilities, speech_seconds, verification_scores)

    def _get_age_classifier(self, name: str | None) -> AgeClassifier:
        if not self.policy.settings.predicts_age(name):
            raise BundleError(
                f"{name} tells sex and not age, so it cannot route; "
                "choose another --classifier, or train one with another --target"
            )
        return self.models.get_classifier(name)

    def _select_diarizer(self, options: TranscribeOptions, session: SpeakerSession) -> Diarizer:
        if options.turns is not None:
            return TurnDiarizer(options.turns)
        hints = options.hints
        if options.speaker or options.channels:
            return SingleSpeakerDiarizer()
        # A given route or age must not need the classifier's own model or library, unless asked.
        needs_extra_model = options.forced_decision and not self.models.classifier_reads_base_model
        is_requested = hints.count.minimum > 1 or hints.ages_by_name
        is_single = hints.count.maximum == 1 or (needs_extra_model and not is_requested)
        if is_single and not hints.enrollments:
            return SingleSpeakerDiarizer()
        return ClusteringDiarizer(self.models.speaker_embedder, hints, session)

    def _get_specified_decision(self, name: str, options: TranscribeOptions) -> Decision | None:
        """Return the decision that the user's arguments imply for the speaker `name`, if any."""
        age = find_named_age(name, options.hints)
        return self.policy.select_route_for_group(age.group) if age else options.forced_decision

    def _decide_speakers(
        self, diarization: Diarization, options: TranscribeOptions, session: SpeakerSession
    ) -> tuple[dict[str, Decision], dict[str, SpecifiedAge]]:
        """Add each speaker of `diarization` to `session`.

        Returns:
            By name, their decisions, and those of the user's unnamed ages that were matched.
        """
        decisions = {}
        for name, spans in diarization.spans_by_speaker.items():
            decision = self._get_specified_decision(name, options)
            if decision:
                decisions[name] = decision
            scores = SpeakerScores() if decision else self._score_with_history(spans, options)
            session.add_profile(SpeakerProfile(name, diarization.embeddings.get(name), scores))
        scores_by_name = session.pool_scores()
        is_count_estimated = bool(diarization.embeddings) and options.hints.count.minimum == 1
        matched_ages = match_ages(scores_by_name, options.hints.ages, is_count_estimated)
        compared_scores = compare_voices(scores_by_name)
        for name in diarization.spans_by_speaker.keys() - decisions.keys():
            if name in matched_ages:
                decisions[name] = self.policy.select_route_for_group(matched_ages[name].group)
            else:
                decisions[name] = self.policy.select_route(compared_scores[name])
        return decisions, matched_ages

    def _score_with_history(
        self, spans: Sequence[Span], options: TranscribeOptions
    ) -> SpeakerScores:
        scores = self.score_speaker(spans, options.classifier)
        if options.speaker is None:
            return scores
        return options.speaker.add_scores(compute_audio_digest(self.recording.samples), scores)

    def _find_missed_speech(self, gap: Span) -> list[Span]:
        """Return the parts of `gap`, which has no speech segment, where the engine finds speech."""
        sounds = segmentation.clip_spans(self.recording.sound_spans, gap)
        max_pause = SPEECH_CHECK_SECONDS
        if self.policy.capabilities and self.policy.capabilities.cost_follows_duration:
            max_pause = SPEECH_CHECK_PAUSE_SECONDS
        chunks = segmentation.group_into_chunks(sounds, gap, SPEECH_CHECK_SECONDS, max_pause)
        return [
            Span(chunk_sounds[0].start, chunk_sounds[-1].end)
            for chunk_span, chunk_sounds in chunks
            if self.models.engine.contains_speech(chunk_span.slice_samples(self.recording.samples))
        ]
