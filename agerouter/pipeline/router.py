"""The public API: `load` and `Router`."""

import functools
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from agerouter.audio import AudioSource, load_audio
from agerouter.bundle.routes import Route
from agerouter.bundle.schema import BundleSettings
from agerouter.bundle.store import Bundle, get_shipped_bundle_directory
from agerouter.engines.base import LocalRecognizer
from agerouter.engines.registry import get_capabilities, require_engine_language
from agerouter.errors import AudioError, BundleError
from agerouter.formats.rttm import read_rttm
from agerouter.languages import require_language_code
from agerouter.pipeline.concurrency import MAX_CONCURRENT_RECORDINGS, capture_error, map_jobs
from agerouter.pipeline.configuration import configure_bundle
from agerouter.pipeline.contexts import ContextCache, ContextScope
from agerouter.pipeline.grouping import restore_order
from agerouter.pipeline.loading import estimate_duration, load_recordings, parse_clip_timestamps
from agerouter.pipeline.models import ModelLoader
from agerouter.pipeline.plan import PipelineResult
from agerouter.pipeline.policy import RoutingPolicy, parse_expected_groups
from agerouter.pipeline.recording import AnalyzedRecording
from agerouter.pipeline.routing import RoutedTurn
from agerouter.pipeline.runner import NO_HOOKS, Pipeline, PipelineHooks
from agerouter.pipeline.speaker_hints import AgeArgument, embed_enrollments, parse_speaker_hints
from agerouter.pipeline.speaker_recordings import group_recordings, transcribe_together
from agerouter.pipeline.speaker_scores import Speaker
from agerouter.pipeline.speaker_turns import SpeakerClassifier
from agerouter.pipeline.stream import Stream
from agerouter.pipeline.transcript import select_main_turn
from agerouter.runtime.backend import select_backend
from agerouter.runtime.scheduler import Job, bind_job
from agerouter.storage import resolve_if_path
from agerouter.types.capabilities import EngineCapabilities
from agerouter.types.decision import BASELINE_ROUTE, Decision, SpeakerScores
from agerouter.types.decoding import DecodingOptions, parse_decoding_options
from agerouter.types.hypothesis import Recognizer
from agerouter.types.options import TranscribeOptions
from agerouter.types.span import SAMPLE_RATE, Span
from agerouter.types.speaker_turn import SpeakerTurn
from agerouter.types.transcript import Transcript

log = logging.getLogger(__name__)

type TurnsArgument = str | os.PathLike[str] | Sequence[SpeakerTurn] | None


class Router:
    """Selects a route for each speaker, and transcribes with it.

    Threads may share one router. Each model is loaded when it is first needed. `load` creates one,
    and describes the arguments.

    Attributes:
        bundle: The router's own copy of the bundle.
        classifier: The name of the age classifier, if the bundle has one.
        policy: The routing policy.
        models: The recognizers and classifiers.
        context_cache: The decoding contexts of its streams and of each `Speaker`.
    """

    def __init__(
        self,
        bundle: Bundle,
        *,
        device: str = "auto",
        classifier: str | None = None,
        base_model: str | Path | None = None,
        groups: str | Iterable[str] | None = None,
        short_windows: bool = True,
        routes: Mapping[str, Recognizer] | None = None,
    ) -> None:
        self._device = device
        self._external_recognizers = dict(routes or {})
        self.bundle = configure_bundle(bundle, self._external_recognizers, short_windows)
        settings = self.bundle.settings
        expected_groups = parse_expected_groups(groups)
        self.classifier = classifier or settings.default_classifier
        if self.classifier and self.classifier not in settings.classifiers:
            raise BundleError(
                f"{bundle.directory}: no classifier {self.classifier!r}; "
                f"it has: {', '.join(settings.classifiers) or 'none'}"
            )
        self._base_model = str(base_model or settings.base_model)
        concurrency_factor = select_backend(device).concurrency_factor
        self._max_concurrency = MAX_CONCURRENT_RECORDINGS * concurrency_factor
        self.policy = RoutingPolicy(settings, expected_groups, self._get_base_capabilities())
        self.models = ModelLoader(
            self.bundle, self._base_model, device, self._external_recognizers, self.classifier
        )
        self.context_cache = ContextCache()
        self._warn_once = functools.cache(log.warning)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the router for a worker, which opens the same directory and reuses the result."""
        arguments = self._get_arguments() | {"base_model": resolve_if_path(self._base_model)}
        return _load_for_worker, (
            self.bundle.directory.absolute(),
            self.bundle.settings.model_dump_json(),
            tuple(arguments.items()),
            tuple(self._external_recognizers.items()),
        )

    @property
    def runs_base_model(self) -> bool:
        """Whether the baseline is the bundle's base model, and not an endpoint or a host."""
        return BASELINE_ROUTE not in self._external_recognizers

    @property
    def takes_context(self) -> bool:
        """Whether the baseline decodes a speaker's chunks with their other speech."""
        return self.runs_base_model and get_capabilities(self._base_model).chunking.takes_context

    def transcribe(
        self,
        audio: AudioSource,
        *,
        sample_rate: float = SAMPLE_RATE,
        language: str | None = None,
        route: str | None = None,
        age: AgeArgument = None,
        speaker: Speaker | None = None,
        turns: TurnsArgument = None,
        channels: bool = False,
        num_speakers: int | None = None,
        enroll: Mapping[str, AudioSource] | None = None,
        context: bool = True,
        **options: Any,
    ) -> Transcript:
        """Transcribe a recording, with a route for each speaker.

        At most one of `speaker`, `turns` and `channels` may be given.

        Args:
            audio: A path, bytes, an open file or an array.
            sample_rate: The sample rate of an array.
            language: A language's code or name; None to detect it.
            route: The name of the route to use, which skips the classifier.
            age: Years or a group: one for all the speech, a list for the people present in any
                order, or a dict by a speaker's name.
            speaker: Treats all speech as this person's, and pools it with their other recordings.
            turns: An RTTM file, or (start, end, speaker) triples in seconds.
            channels: Treats each channel as one person.
            num_speakers: The number of people who speak; None to estimate it.
            enroll: A sample of each named speaker's voice. An array has `sample_rate`.
            context: If False, each chunk is decoded alone, without its speaker's other speech.
            **options: `languages`, `clip_timestamps`, and Whisper's decoding options, like
                `word_timestamps`.

        Raises:
            AudioError: The recording cannot be read.
            AgeRouterError: An argument is invalid, or a model cannot be loaded.
        """
        parsed_options = self.parse_options(
            sample_rate=sample_rate,
            language=language,
            route=route,
            age=age,
            speaker=speaker,
            turns=_read_turns(audio, turns),
            channels=channels,
            num_speakers=num_speakers,
            enroll=enroll,
            context=context,
            **options,
        )
        job = Job(estimate_duration(audio))
        return self._create_user_pipeline(parsed_options, job).transcribe_audio(audio)

    def transcribe_all(
        self, recordings: Iterable[AudioSource], *, turns: TurnsArgument = None, **arguments: Any
    ) -> Iterator[Transcript | AudioError]:
        """Transcribe `recordings` concurrently, with the `turns` and `arguments` of `transcribe`.

        Returns:
            In order, each recording's transcript, or its error if it cannot be transcribed.
        """
        options = self.parse_options(**arguments)

        def transcribe_group(
            group: Sequence[AudioSource], job: Job
        ) -> list[Transcript | AudioError]:
            pipeline = self._create_user_pipeline(options, job)
            return transcribe_together([(pipeline, audio) for audio in group])

        def transcribe_recording(audio: AudioSource, job: Job) -> Transcript:
            recording_options = replace(options, turns=_read_turns(audio, turns))
            return self._create_user_pipeline(recording_options, job).transcribe_audio(audio)

        # A speaker's scores and context grow with each recording, so the order matters.
        concurrent = not options.speaker
        is_groupable = isinstance(recordings, Sequence) and turns is None
        if concurrent or not (is_groupable and options.context and self.takes_context):
            return self.map_recordings(
                transcribe_recording, recordings, lambda audio: audio, concurrent=concurrent
            )
        sources = list(recordings)
        index_groups = group_recordings([True] * len(sources), sources.__getitem__)
        groups = [[sources[index] for index in indices] for indices in index_groups]
        results = self.map_groups(transcribe_group, groups, lambda audio: audio, concurrent=False)
        return restore_order(index_groups, results)

    def decide(
        self,
        audio: AudioSource,
        *,
        sample_rate: float = SAMPLE_RATE,
        language: str | None = None,
        age: AgeArgument = None,
        speaker: Speaker | None = None,
    ) -> Decision:
        """Return the decision that `transcribe` starts with, for the same arguments.

        `transcribe` may then move a speaker of whose words the baseline is uncertain.
        """
        options = self.parse_options(
            sample_rate=sample_rate, language=language, age=age, speaker=speaker
        )
        job = Job(estimate_duration(audio))
        with bind_job(job):
            [recording] = load_recordings(audio, options, job, [])
            return self.decide_recording(recording, options)

    def describe(self, audio: AudioSource, *, sample_rate: float = SAMPLE_RATE) -> dict[str, float]:
        """Return the probability of each of the classifier's classes, like "60-69" or "female".

        All the speech in `audio` is treated as one person's. Without speech, the result is empty.
        """
        recording = AnalyzedRecording(load_audio(audio, sample_rate))
        entry = self.bundle.settings.fine_grained_classifiers.get(str(self.classifier))
        if entry is None or not recording.speech_segments:
            scores = self.score_speaker(recording, self.classifier)
            return {str(group): probability for group, probability in scores.probabilities.items()}
        extractor = self.models.get_classifier(self.classifier).feature_extractor
        probabilities = recording.compute_mean_features(extractor, recording.speech_segments)
        return dict(zip(map(str, entry.classes), probabilities.tolist(), strict=True))

    def stream(self, *, guesses: bool = True, **arguments: Any) -> Stream:
        """Open a stream for live audio.

        Args:
            guesses: Whether the stream also returns partial results.
            **arguments: Arguments of `transcribe`, like `language` and `sample_rate`.
        """
        pipeline = self.create_pipeline(self.parse_options(**arguments))
        stream = Stream(pipeline, self.context_cache, guesses=guesses)
        self.preload()
        return stream

    def preload(self) -> None:
        """Load the baseline, the enabled group routes and the classifier, ahead of first use."""
        self.models.get_recognizer(BASELINE_ROUTE)
        for route in self.policy.enabled_group_routes:
            self.models.get_recognizer(route.name)
        if self.classifier:
            self.models.get_classifier(self.classifier)

    # The rest is for the package's own server, integrations, evaluation and training.

    @classmethod
    def from_recognizer(cls, recognizer: LocalRecognizer) -> "Router":
        """Create a router whose only route, the baseline, is a loaded `recognizer`.

        It has no classifier, so each call must name that route.
        """
        engine = recognizer.engine
        bundle = Bundle(Path(), BundleSettings(base_model=engine.source), {})
        router = cls(bundle, device=str(engine.device), routes={BASELINE_ROUTE: recognizer})
        router.policy = replace(router.policy, capabilities=engine.capabilities)
        router.models.use_engine(engine)
        return router

    def parse_options(
        self,
        *,
        sample_rate: float = SAMPLE_RATE,
        language: str | None = None,
        languages: Sequence[str] = (),
        route: str | None = None,
        age: AgeArgument = None,
        speaker: Speaker | None = None,
        turns: Sequence[SpeakerTurn] | None = None,
        channels: bool = False,
        num_speakers: int | None = None,
        enroll: Mapping[str, AudioSource] | None = None,
        context: bool = True,
        clip_timestamps: str | Sequence[float] = (),
        **decoding_arguments: Any,
    ) -> TranscribeOptions:
        """Validate the arguments of `transcribe`, and raise AgeRouterError if one is invalid."""
        decoding = parse_decoding_options(decoding_arguments)
        common_age, hints = parse_speaker_hints(age, num_speakers, self.policy.settings.age_limits)
        has_ages = hints.ages or hints.ages_by_name
        if route and has_ages:
            raise BundleError(f"both the route {route!r} and the ages {age} were given; give one")
        forced_decision = None if hints.ages else self.policy.get_forced_decision(route, common_age)
        if enroll:
            embedder = self.models.speaker_embedder
            hints = replace(hints, enrollments=embed_enrollments(enroll, sample_rate, embedder))
        ignored_options = self.list_ignored_options(decoding)
        if ignored_options and self.policy.capabilities:
            self._warn_once(
                f"only Whisper uses {', '.join(ignored_options)}; "
                f"{self.policy.capabilities.name}'s text is unchanged"
            )
        allowed_languages = tuple(
            dict.fromkeys(filter(None, map(require_language_code, languages)))
        )
        language = require_language_code(language)
        if language is None and len(allowed_languages) == 1:
            language = allowed_languages[0]
        if language is not None and self.runs_base_model:
            require_engine_language(language)
        return TranscribeOptions(
            sample_rate=sample_rate,
            language=language,
            languages=allowed_languages,
            classifier=self.classifier,
            forced_decision=forced_decision,
            speaker=speaker,
            turns=turns,
            channels=channels,
            hints=hints,
            context=context,
            decoding=decoding,
            clip_spans=parse_clip_timestamps(clip_timestamps),
        )

    def list_ignored_options(self, decoding: DecodingOptions) -> list[str]:
        """Return the names of the options set in `decoding` that the base model ignores."""
        capabilities = self.policy.capabilities
        return capabilities.get_ignored_options(decoding) if capabilities else []

    def create_pipeline(
        self, options: TranscribeOptions, *, hooks: PipelineHooks = NO_HOOKS, job: Job | None = None
    ) -> Pipeline:
        """Return the stages, with this router's policy and models, and with no earlier context."""
        return Pipeline(self.policy, self.models, options, hooks, job or Job())

    def run_pipeline(
        self, audio: AudioSource, options: TranscribeOptions, job: Job | None = None
    ) -> Transcript:
        """Transcribe `audio` with parsed `options`. `job` can cancel it, and has the callbacks."""
        job = job or Job(estimate_duration(audio))
        return self.create_pipeline(options, job=job).transcribe_audio(audio)

    def load_recordings(
        self, audio: AudioSource, options: TranscribeOptions, job: Job, corrupt_spans: list[Span]
    ) -> Iterator[AnalyzedRecording]:
        """Load and segment `audio`, as `loading.load_recordings` describes."""
        return load_recordings(audio, options, job, corrupt_spans)

    def process_recording(
        self,
        recording: AnalyzedRecording,
        options: TranscribeOptions,
        *,
        hooks: PipelineHooks = NO_HOOKS,
    ) -> PipelineResult:
        """Route and decode a loaded `recording` as `transcribe` does, with any `hooks`."""
        return self.create_pipeline(options, hooks=hooks).process_recording(recording)

    def route_recording(
        self,
        recording: AnalyzedRecording,
        options: TranscribeOptions,
        *,
        hooks: PipelineHooks = NO_HOOKS,
        always_detect_language: bool = False,
    ) -> list[RoutedTurn]:
        """Return the turns of a loaded `recording`, without decoding them.

        Unless `always_detect_language` is set, they have a language only if a route depends on it.
        """
        pipeline = self.create_pipeline(options, hooks=hooks)
        return pipeline.route_recording(recording, always_detect_language=always_detect_language)

    def decide_recording(
        self,
        recording: AnalyzedRecording,
        options: TranscribeOptions,
        *,
        hooks: PipelineHooks = NO_HOOKS,
    ) -> Decision:
        """Return the decision for the main turn of a loaded `recording`."""
        turns = self.route_recording(recording, options, hooks=hooks)
        return select_main_turn([routed.turn for routed in turns]).decision

    def score_speaker(self, recording: AnalyzedRecording, classifier: str | None) -> SpeakerScores:
        """Run `classifier` and the verifiers on all the speech of `recording`, as one speaker's."""
        speaker_classifier = SpeakerClassifier(recording, self.policy, self.models)
        return speaker_classifier.score_speaker(recording.speech_segments, classifier)

    def map_recordings[Item, Result](
        self,
        process: Callable[[Item, Job], Result],
        items: Iterable[Item],
        get_audio: Callable[[Item], AudioSource],
        *,
        concurrent: bool = True,
    ) -> Iterator[Result | AudioError]:
        """Process many recordings on threads, so that they share the scheduler's batches.

        Args:
            process: Called with each item and its job.
            items: The items, each of which stands for a recording.
            get_audio: Returns an item's audio, for its estimated duration and its name.
            concurrent: If False, the items are processed one at a time.

        Returns:
            In order, each item's result, or its AudioError. Closing the iterator cancels the rest.
        """

        def process_group(group: Sequence[Item], job: Job) -> Result | AudioError:
            [item] = group
            return capture_error(get_audio(item), lambda: process(item, job))

        groups = ([item] for item in items)
        return self.map_groups(process_group, groups, get_audio, concurrent=concurrent)

    def map_groups[Item, Result](
        self,
        process: Callable[[Sequence[Item], Job], Result],
        groups: Iterable[Sequence[Item]],
        get_audio: Callable[[Item], AudioSource],
        *,
        concurrent: bool = True,
    ) -> Iterator[Result]:
        """Like `map_recordings`, but with one call and one job for each of `groups` of items."""

        def estimate_seconds(group: Sequence[Item]) -> float:
            return sum(estimate_duration(get_audio(item)) for item in group)

        max_concurrency = self._max_concurrency if concurrent else 1
        return map_jobs(process, groups, estimate_seconds, max_concurrency)

    def clone_with_bundle(self, bundle: Bundle) -> "Router":
        """Return a router for a `bundle` on the same base model, which is not loaded again."""
        router = Router(bundle, device=self._device, base_model=self._base_model)
        router.models.share_engine_of(self.models)
        return router

    def clone_with_routes(
        self, routes: Sequence[Route], recognizers: Mapping[str, Recognizer]
    ) -> "Router":
        """Return a router with other routes, which shares this one's classifiers and engines.

        Args:
            routes: The routes that replace all those of the bundle.
            recognizers: The recognizer of each of them, and of the baseline, by route name.
        """
        bundle = self.bundle.copy()
        bundle.settings.routes = list(routes)
        router = Router(bundle, **self._get_arguments(), routes=recognizers)
        router.models.share_models_of(self.models)
        return router

    def _create_user_pipeline(self, options: TranscribeOptions, job: Job) -> Pipeline:
        """Return a pipeline that continues the context of the user's `Speaker`, if one is given."""
        contexts = ContextScope(self.context_cache, options.speaker) if options.speaker else None
        return replace(self.create_pipeline(options, job=job), contexts=contexts)

    def _get_arguments(self) -> dict[str, Any]:
        """Return the arguments of `__init__` that are not reflected in the bundle's settings."""
        return {
            "device": self._device,
            "classifier": self.classifier,
            "base_model": self._base_model,
            "groups": self.policy.expected_groups,
        }

    def _get_base_capabilities(self) -> EngineCapabilities | None:
        """Return the base model's capabilities, which may need a download, if a route uses them."""
        settings = self.bundle.settings
        if self.runs_base_model and (settings.multilingual_model or settings.short_clip_route):
            return get_capabilities(self._base_model)
        return None


def load(
    bundle: str | Path | None = None,
    *,
    device: str = "auto",
    classifier: str | None = None,
    base_model: str | Path | None = None,
    groups: str | Iterable[str] | None = None,
    short_windows: bool = True,
    routes: Mapping[str, Recognizer] | None = None,
    fallback_model: str | Path | None = None,
) -> Router:
    """Create a router from a bundle. Its models are loaded when they are first needed.

    Args:
        bundle: A shipped bundle's name, a stock Whisper's name, or a directory. None selects the
            default bundle, or the shipped one for `base_model`.
        device: "auto", "cpu", "cuda" or "cuda:N".
        classifier: The name of one of the bundle's age classifiers; None for its default.
        base_model: A local copy of the bundle's base model, to use instead of the download.
        groups: The only age groups that will speak, like ["adult", "elderly"].
        short_windows: If False, every clip takes Whisper's 30 s window, which is much slower.
        routes: An `Endpoint` by route name, to replace the baseline or a group's model.
        fallback_model: The Whisper that translates, and takes the languages that Parakeet lacks.

    Raises:
        AgeRouterError: The bundle cannot be read, or an argument does not fit it.
    """
    if base_model and not bundle:
        bundle = get_shipped_bundle_directory(base_model)
    opened_bundle = Bundle.open(bundle)
    if fallback_model:
        opened_bundle.set_fallback_model(str(fallback_model))
    return Router(
        opened_bundle,
        device=device,
        classifier=classifier,
        base_model=base_model,
        groups=groups,
        short_windows=short_windows,
        routes=routes,
    )


@functools.lru_cache(maxsize=1)
def _load_for_worker(
    directory: Path,
    settings_json: str,
    arguments: tuple[tuple[str, Any], ...],
    recognizers: tuple[tuple[str, Recognizer], ...],
) -> Router:
    bundle = Bundle.open(directory)
    bundle.settings = bundle.settings.model_validate_json(settings_json)
    if any(weights.file not in bundle.file_contents for weights in bundle.settings.weights_files):
        raise BundleError(
            f"{directory} holds other weights on a worker; give every worker the same bundle"
        )
    return Router(bundle, **dict(arguments), routes=dict(recognizers))


def _read_turns(audio: AudioSource, turns: TurnsArgument) -> Sequence[SpeakerTurn] | None:
    """Return `turns`, or if that is the path of an RTTM file, its turns for `audio`."""
    if not isinstance(turns, str | os.PathLike):
        return turns
    audio_path = os.fspath(audio) if isinstance(audio, str | os.PathLike) else None
    return read_rttm(Path(turns)).get_turns(audio_path)
