"""Run each system of an evaluation on each utterance, through the router and a hypothesis store."""

import functools
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from agerouter.audio.samples import compute_audio_digest
from agerouter.bundle.routes import RouteRole
from agerouter.corpus import InputError, Utterance
from agerouter.engines.base import Engine
from agerouter.errors import AudioError
from agerouter.evaluation.batches import LoadedClip, map_utterances
from agerouter.evaluation.caching import CachingRecognizer
from agerouter.evaluation.results import FORCED_PREFIX, NO_CONTEXT, ORACLE, STOCK
from agerouter.languages import find_language_code, require_language_code
from agerouter.pipeline.concurrency import capture_error
from agerouter.pipeline.grouping import IndexGroup
from agerouter.pipeline.plan import PipelineResult
from agerouter.pipeline.recording import AnalyzedRecording
from agerouter.pipeline.router import Router
from agerouter.pipeline.runner import PipelineHooks
from agerouter.pipeline.speaker_recordings import PipelineInput, group_recordings, process_together
from agerouter.pipeline.speaker_scores import pool_scores
from agerouter.speakers.features import Features
from agerouter.speakers.metrics import ClassReport
from agerouter.speakers.neural.classes import LabelScheme, score_class_probabilities
from agerouter.storage import JsonlRecordStore, RecordStore, compute_digest
from agerouter.types.decision import BASELINE_ROUTE, Decision, SpeakerScores
from agerouter.types.decoding import DEFAULT_DECODING, DecodingOptions
from agerouter.types.options import TranscribeOptions
from agerouter.types.span import Samples
from agerouter.types.transcript import Transcript

type SpeakerDecisions = Mapping[str, Mapping[str, Decision]]  # by speaker key and classifier


@dataclass(frozen=True)
class EvaluationConfig:
    """Which systems are run, and how."""

    classifiers: Sequence[str | None]
    language: str | None = None  # overrides each row's; "auto", or none anywhere, detects it
    decoding: DecodingOptions = DEFAULT_DECODING
    pool_speakers: bool = False  # route each speaker once, on all their clips
    context: bool = False  # route and decode each speaker's clips together
    forced_routes: Collection[str] = ()  # each of these is also run on every clip
    stock: bool = False  # also run the base model as its own library does
    single_turn: bool = False  # make one decision for each recording, as a wrapped pipeline does


@dataclass(frozen=True)
class UtteranceResult:
    """The decisions and transcripts of one utterance."""

    utterance: Utterance
    duration: float  # seconds
    # By classifier: the clip's decision, its scores, and the decision on all its speaker's clips.
    decisions: dict[str, Decision]
    speaker_scores: dict[str, SpeakerScores]
    speaker_decisions: Mapping[str, Decision] = field(default_factory=dict)
    # By system. It is empty for an utterance without a text.
    transcripts: dict[str, Transcript] = field(default_factory=dict)
    stock_text: str | None = None
    # By system and by whether the chunk took the engine's fast path.
    chunk_counts: Counter[tuple[str, bool]] = field(default_factory=Counter)


def run_systems(
    router: Router,
    clips: Sequence[Utterance],
    hypotheses_path: Path,
    config: EvaluationConfig,
    problems: list[InputError],
) -> list[UtteranceResult]:
    """Classify each clip, and transcribe it with each system if it has a text.

    Each clip is read once, or twice if `config.pool_speakers` needs all scores before decoding.

    Args:
        router: The router to evaluate.
        clips: The test set.
        hypotheses_path: The JSON Lines file from which hypotheses are reused, and to which new
            ones are appended.
        config: Selects the systems.
        problems: Receives an error for each unreadable clip.

    Returns:
        A result for each readable clip, in order.
    """
    store = JsonlRecordStore(hypotheses_path)

    def run_pass(
        clips: Sequence[Utterance], runner: SystemRunner, index_groups: Sequence[IndexGroup] = ()
    ) -> list[UtteranceResult]:
        pairs = map_utterances(router, runner.run_group, clips, problems, store, index_groups)
        return [replace(result, utterance=clip) for clip, result in pairs]

    pooled_decisions: SpeakerDecisions = {}
    if config.pool_speakers:
        results = run_pass(clips, SystemRunner(router, config))
        pooled_decisions = _decide_by_speaker(router, results)
        clips = [result.utterance for result in results]
    index_groups = _group_clips(clips) if config.context else []
    has_context = any(len(indices) > 1 for indices in index_groups)
    runner = SystemRunner(router, config, store, pooled_decisions, adds_no_context=has_context)
    results = run_pass(clips, runner, index_groups)
    pooled_decisions = _decide_by_speaker(router, results)
    return [
        replace(result, speaker_decisions=pooled_decisions[result.utterance.speaker_key])
        for result in results
    ]


def _group_clips(clips: Sequence[Utterance]) -> list[IndexGroup]:
    """Return the indices of the clips to decode together. One without a text is not decoded."""
    keys = [
        (clip.speaker_key, clip.group, find_language_code(clip.language))
        if clip.speaker and clip.text is not None
        else None
        for clip in clips
    ]
    return group_recordings(keys, lambda index: clips[index].audio_source)


def _decide_by_speaker(router: Router, results: Sequence[UtteranceResult]) -> SpeakerDecisions:
    """Return each classifier's decision on the pooled scores of each speaker's clips."""
    results_by_speaker = defaultdict[str, list[UtteranceResult]](list)
    for result in results:
        results_by_speaker[result.utterance.speaker_key].append(result)
    decisions: dict[str, dict[str, Decision]] = {}
    for speaker, speaker_results in results_by_speaker.items():
        decisions[speaker] = {}
        for classifier in speaker_results[0].speaker_scores:
            scores = pool_scores([result.speaker_scores[classifier] for result in speaker_results])
            decisions[speaker][classifier] = router.policy.select_route(scores)
    return decisions


@dataclass(frozen=True)
class SystemRunner:
    """Runs the classifiers on utterances and, if it has a `store`, the systems too."""

    router: Router
    config: EvaluationConfig
    store: RecordStore | None = None
    pooled_decisions: SpeakerDecisions = field(default_factory=dict)
    adds_no_context: bool = False  # whether to run the system NO_CONTEXT

    def run_group(self, group: Sequence[LoadedClip]) -> list[UtteranceResult | AudioError]:
        """Return the result or the error of each clip. Either all or none of them have a text."""
        results = [
            capture_error(
                clip.audio_source, functools.partial(self._run_single_clip, clip, recording)
            )
            for clip, recording in group
        ]
        first_clip = group[0].clip
        if self.store is None or first_clip.text is None:
            return results
        hooks = replace(self._hooks, single_turn=self.config.single_turn)
        # The clips of a group have one speaker, age group and language, and so equal options.
        for system, options in self._build_system_options(first_clip).items():
            pipeline = self.router.create_pipeline(options, hooks=hooks)
            inputs = [
                PipelineInput(pipeline, clip.audio_source, recording) for clip, recording in group
            ]
            if options.context:
                outputs = process_together(inputs)
            else:
                outputs = [output for item in inputs for output in process_together([item])]
            results = list(map(functools.partial(_add_output, system), results, outputs))
        return results

    @property
    def _hooks(self) -> PipelineHooks:
        if self.store is None:
            return PipelineHooks()
        return PipelineHooks(wrap_recognizer=functools.partial(CachingRecognizer, store=self.store))

    def _run_single_clip(self, clip: Utterance, recording: AnalyzedRecording) -> UtteranceResult:
        """Run the classifiers and the stock model, which use no other clip."""
        router = self.router
        options = self._build_options(clip)
        decisions = {}
        speaker_scores = {}
        for classifier in self.config.classifiers:
            automatic = replace(options, classifier=classifier)
            decision = router.decide_recording(recording, automatic, hooks=self._hooks)
            decisions[str(classifier)] = decision
            speaker_scores[str(classifier)] = router.score_speaker(recording, classifier)
        result = UtteranceResult(clip, recording.span.end, decisions, speaker_scores)
        if self.store is None or clip.text is None or not self.config.stock:
            return result
        engine = router.models.engine
        stock_text = _transcribe_stock(engine, recording.samples, options.language, self.store)
        return replace(result, stock_text=stock_text)

    def _build_options(self, clip: Utterance) -> TranscribeOptions:
        return TranscribeOptions(
            language=self._select_language(clip),
            forced_decision=self.router.policy.get_forced_decision(),
            context=self.config.context,
            decoding=self.config.decoding,
        )

    def _select_language(self, clip: Utterance) -> str | None:
        """Return the language code to decode `clip` with, or None to detect it."""
        row_language = find_language_code(clip.language)
        if not self.config.language:
            return row_language
        language = require_language_code(self.config.language)
        if clip.text is None:  # it is only classified, so a declared language is not detected again
            return language or row_language
        return language

    def _build_system_options(self, clip: Utterance) -> dict[str, TranscribeOptions]:
        """Return the options with which each system transcribes `clip`."""
        options = self._build_options(clip)
        policy = self.router.policy

        def force_route(name: str) -> TranscribeOptions:
            return replace(options, forced_decision=policy.select_named_route(name))

        systems = {
            BASELINE_ROUTE: force_route(BASELINE_ROUTE),
            ORACLE: replace(options, forced_decision=policy.select_route_for_group(clip.group)),
        }
        pooled_decisions = self.pooled_decisions.get(clip.speaker_key, {})
        for classifier in self.config.classifiers:
            name = str(classifier)
            decision = options.forced_decision or pooled_decisions.get(name)
            systems[name] = replace(options, classifier=classifier, forced_decision=decision)
        for name, route in policy.settings.routes_by_name.items():
            if route.role is RouteRole.CONTROL:
                systems[name] = force_route(name)
            elif name in self.config.forced_routes:
                systems[FORCED_PREFIX + name] = force_route(name)
        if self.adds_no_context:
            systems[NO_CONTEXT] = replace(systems[str(self.config.classifiers[0])], context=False)
        return systems


def _add_output(
    system: str, result: UtteranceResult | AudioError, output: PipelineResult | AudioError
) -> UtteranceResult | AudioError:
    """Add the `output` of `system` to `result`, or return whichever of them is an error."""
    if isinstance(result, AudioError):
        return result
    if isinstance(output, AudioError):
        return output
    result.transcripts[system] = output.transcript
    for chunk in output.chunks:
        result.chunk_counts[system, chunk.hypothesis.used_fast_path] += 1
    return result


def _transcribe_stock(
    engine: Engine, samples: Samples, language: str | None, store: RecordStore
) -> str:
    key = compute_digest(STOCK, compute_audio_digest(samples), language, engine.settings)
    record = store.get_record(key)
    if record is None:
        record = {"text": engine.transcribe_stock(samples, language)}
        store.put_record(key, record)
    return record["text"]


def score_fine_grained_classes(
    router: Router, classifier: str, clips: Sequence[Utterance], problems: list[InputError]
) -> ClassReport | None:
    """Score a network on its own classes, such as age bands or sexes.

    Args:
        router: Has the classifier.
        classifier: The name of one of the bundle's fine-grained classifiers.
        clips: The test set.
        problems: Receives an error for each unreadable clip.

    Returns:
        The scores, or None if no readable clip has a label for these classes.
    """
    settings = router.bundle.settings
    entry = settings.fine_grained_classifiers[classifier]
    get_label = LabelScheme(entry.training.target, settings.age_limits, entry.decades)

    def predict_probabilities(group: Sequence[LoadedClip]) -> list[Features | AudioError | None]:
        [(_, recording)] = group
        feature_extractor = router.models.get_classifier(classifier).feature_extractor
        if not recording.speech_segments:
            return [None]
        return [recording.compute_mean_features(feature_extractor, recording.speech_segments)]

    labeled_clips = [clip for clip in clips if get_label(clip)]
    predictions = list(map_utterances(router, predict_probabilities, labeled_clips, problems))
    if not predictions:
        return None
    labels = [get_label(clip) for clip, _ in predictions]
    probabilities = [clip_probabilities for _, clip_probabilities in predictions]
    return score_class_probabilities(entry.classes, labels, probabilities)
