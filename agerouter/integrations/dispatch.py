"""Select the model for each call to a wrapped pipeline, or for each turn of its audio."""

import functools
import logging
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

from agerouter.audio.samples import get_duration
from agerouter.audio.segmentation import pad_spans
from agerouter.bundle.routes import Route
from agerouter.bundle.store import Bundle, get_shipped_bundle_directory
from agerouter.errors import AudioError, BundleError
from agerouter.integrations.base import HostCall, TimedResult
from agerouter.integrations.function import create_result_type_error
from agerouter.integrations.models import ROUTE_ATTRIBUTE, HostRecognizer, LazyModel
from agerouter.integrations.registry import create_host_backend
from agerouter.integrations.results import find_speaker
from agerouter.languages import require_language_code
from agerouter.pipeline.recording import AnalyzedRecording
from agerouter.pipeline.router import Router
from agerouter.pipeline.transcript import select_main_turn
from agerouter.runtime.scheduler import Job, bind_job
from agerouter.types.age import AgeGroup
from agerouter.types.decision import BASELINE_ROUTE, Decision
from agerouter.types.decoding import DecodingOptions, Task
from agerouter.types.options import TranscribeOptions
from agerouter.types.span import Samples, Span
from agerouter.types.transcript import Turn

log = logging.getLogger(__name__)

# Below this probability of a child, no dev table selects the child route, so its loader can wait.
MIN_CHILD_PROBABILITY = 0.02
# The fields of a `Route` that decide which speech its model receives.
ROUTING_FIELD_NAMES = ("enabled", "languages", "tasks", "table")


class WrapOptions(NamedTuple):
    """The arguments of `wrap`, except the host."""

    models: dict[AgeGroup, Any]
    turns: bool
    languages: list[str]
    on_decision: Callable[[Decision], object] | None
    sample_rate: float
    bundle: str | Path | None
    classifier_options: dict[str, Any]


class RoutedCall(NamedTuple):
    """A call for a whole recording or a part of it, and the decision that selects its model."""

    decision: Decision
    call: HostCall
    samples: Samples | None = None  # None if the audio could not be read
    start: float = 0.0  # seconds
    turns: Sequence[Turn] = ()  # in seconds of the whole recording


class Dispatcher:
    """Routes the calls to one host between the host and the models of `wrap_options`.

    Threads may share a dispatcher.
    """

    def __init__(self, host: Any, wrap_options: WrapOptions) -> None:
        self.wrap_options = wrap_options
        self.backend = create_host_backend(host)
        self._thread_state = threading.local()
        self._host_model = LazyModel(host, is_host=True)
        self._group_models = {
            group: LazyModel(model) for group, model in wrap_options.models.items()
        }
        routers = [model for model in wrap_options.models.values() if isinstance(model, Router)]
        if (routers or wrap_options.turns) and not self.backend.can_convert_results:
            raise create_result_type_error(host)
        self._adapted_router = next(filter(_has_verifiers, routers), None)
        self._empty_call = HostCall(self.backend, (), {})  # for routers that only select routes
        self._bundle_router = self._create_bundle_router()

        codes = [code for code in map(require_language_code, wrap_options.languages) if code]
        self._routes_by_group = {
            group: self._describe_routes(group, model) or [Route.create(group, languages=codes)]
            for group, model in wrap_options.models.items()
        }
        self._routes_lock = threading.Lock()
        self._router = self._create_router(self._empty_call)

    @property
    def last_decisions(self) -> list[Decision]:
        """The decisions of the current thread's latest call."""
        return getattr(self._thread_state, "decisions", [])

    def dispatch_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Route a call with these arguments, and return a result of the host's type."""
        call = HostCall(self.backend, args, kwargs)
        if self.backend.is_batch(call.input):
            return self._dispatch_batch(call, call.input)
        if self.backend.is_lazy_batch(call.input):
            return self._dispatch_lazy_batch(call)
        routed_calls = self._route_call(call.buffer_input())
        self._report_decisions([routed_call.decision for routed_call in routed_calls])
        return self._run_calls(routed_calls)

    def create_evaluation_router(self, kwargs: dict[str, Any]) -> tuple[Router, TranscribeOptions]:
        """Return a router that calls the models with `kwargs`, and the options to run it with."""
        call = HostCall(self.backend, (None,), kwargs)
        self._load_models(self._group_models)
        with self._routes_lock:
            router = self._create_router(call)
        return router, self._build_routing_options(call)

    def _create_bundle_router(self) -> Router:
        """Return a router for the bundle that supplies the classifier and the probes."""
        options = {"device": self.backend.device, **self.wrap_options.classifier_options}
        # With the host as its baseline, the router does not look up the bundle's base model.
        baseline = HostRecognizer(self._empty_call, self._host_model, BASELINE_ROUTE)
        options["routes"] = {BASELINE_ROUTE: baseline}
        if self._adapted_router:  # only its bundle has the verifiers of its enrolled speakers
            router = Router(self._adapted_router.bundle, **options)
            router.models.share_engine_of(self._adapted_router.models)
            return router
        name = self.wrap_options.bundle or get_shipped_bundle_directory(options.get("base_model"))
        return Router(Bundle.open(name), **options)

    def _create_router(self, call: HostCall) -> Router:
        """Return a router whose routes are the wrapped models, called with `call`'s options."""
        routes = []
        recognizers = {BASELINE_ROUTE: HostRecognizer(call, self._host_model, BASELINE_ROUTE)}
        for group, group_routes in self._routes_by_group.items():
            routes += group_routes
            for route in group_routes:
                model = self._group_models[group]
                recognizers[route.name] = HostRecognizer(call, model, route.name)
        return self._bundle_router.clone_with_routes(routes, recognizers)

    def _describe_routes(self, group: AgeGroup, model: Any) -> list[Route]:
        """Return the languages and dev results of an agerouter model, as the routes of `group`.

        The list is empty for a user's model or a loader.
        """
        if not isinstance(model, Router):
            route = getattr(model, ROUTE_ATTRIBUTE, None)
            if route is None:
                return []
            # The model may be given for another group than the one that it was trained for.
            fields = {name: getattr(route, name) for name in ROUTING_FIELD_NAMES}
            return [Route.create(group, **fields)]
        settings = model.bundle.settings
        group_route = settings.group_routes.get(group)
        if group_route is None or not group_route.enabled:
            raise BundleError(
                f"{model.bundle.directory}: no {group} route is enabled; "
                "create one with `agerouter adapt`, or load another bundle"
            )
        return settings.describe_group_routes(group, keep_verifiers=model is self._adapted_router)

    def _load_models(self, groups: Iterable[AgeGroup]) -> None:
        """Load the models of `groups`, and from now on route by the routes that they describe."""
        for group in groups:
            routes = self._describe_routes(group, self._group_models[group].load_model())
            with self._routes_lock:
                if routes and routes != self._routes_by_group[group]:
                    self._routes_by_group[group] = routes
                    self._router = self._create_router(self._empty_call)

    def _get_model(self, route_name: str) -> LazyModel:
        for group, routes in self._routes_by_group.items():
            if any(route.name == route_name for route in routes):
                return self._group_models[group]
        return self._host_model

    def _build_routing_options(self, call: HostCall) -> TranscribeOptions:
        """Return the options of `call` that affect its route: the language and the task."""
        task: Task = "translate" if call.options.get("task") == "translate" else "transcribe"
        default_options = self._router.parse_options()
        return replace(default_options, language=call.language, decoding=DecodingOptions(task=task))

    def _route_call(self, call: HostCall) -> list[RoutedCall]:
        """Return one routed call; or with `turns`, one for each run of turns on the same route."""
        audio, sample_rate = call.extract_audio(self.wrap_options.sample_rate)
        options = replace(self._build_routing_options(call), sample_rate=sample_rate)
        job = Job()
        with bind_job(job):
            try:
                [recording] = self._router.load_recordings(audio, options, job, [])
            except AudioError as error:
                # The host may be able to read it, and otherwise raises its own error.
                log.warning("%s; it is passed to the wrapped model without routing", error)
                reason = f"the audio was not judged: {error}"
                return [RoutedCall(Decision(None, {}, BASELINE_ROUTE, reason), call)]
            turns = self._route_turns(recording, options)
        runs = [list(run) for _, run in groupby(turns, lambda turn: turn.decision.route)]
        # Clip timestamps refer to the whole recording, so it cannot be split.
        has_clips = call.options.get("clip_timestamps") not in (None, "0")
        if self.wrap_options.turns and len(runs) > 1 and not has_clips:
            return self._split_call(call, recording, runs)
        main_turn = select_main_turn(turns)
        call = self._add_turn_language(call, main_turn)
        return [RoutedCall(main_turn.decision, call, recording.samples, turns=turns)]

    def _route_turns(self, recording: AnalyzedRecording, options: TranscribeOptions) -> list[Turn]:
        """Route the turns; and again if a child may speak and its loader supplies a route."""
        router = self._router
        turns = [routed_turn.turn for routed_turn in router.route_recording(recording, options)]
        may_have_child = any(
            turn.decision.probabilities.get(AgeGroup.CHILD, 0) >= MIN_CHILD_PROBABILITY
            for turn in turns
        )
        if may_have_child and AgeGroup.CHILD in self._group_models:
            self._load_models([AgeGroup.CHILD])
            if self._router is not router:
                routed_turns = self._router.route_recording(recording, options)
                return [routed_turn.turn for routed_turn in routed_turns]
        return turns

    def _split_call(
        self, call: HostCall, recording: AnalyzedRecording, runs: Sequence[Sequence[Turn]]
    ) -> list[RoutedCall]:
        """Return a call for each run of turns. Together they cover the whole recording."""
        run_spans = [Span(run[0].start, run[-1].end) for run in runs]
        padded_spans = pad_spans(run_spans, math.inf, recording.span)
        routed_calls = []
        for run, span in zip(runs, padded_spans, strict=True):
            main_turn = select_main_turn(run)
            samples = span.slice_samples(recording.samples)
            part_call = call.replace_input(self.backend.create_input(samples))
            # Any model may detect the wrong language in a short turn.
            part_call = self._add_turn_language(
                part_call, main_turn, for_any_model=self.backend.accepts_language
            )
            routed_calls.append(RoutedCall(main_turn.decision, part_call, samples, span.start, run))
        return routed_calls

    def _add_turn_language(
        self, call: HostCall, turn: Turn, *, for_any_model: bool = False
    ) -> HostCall:
        """Pass the language of `turn` if `call` has none, and the turn's model needs it."""
        model = self._get_model(turn.decision.route)
        if (for_any_model or model.needs_explicit_language()) and turn.language:
            return call.apply_default_language(turn.language)
        return call

    def _run_calls(self, routed_calls: Sequence[RoutedCall]) -> Any:
        """Run the calls for the parts of one recording, and merge their results."""
        timed_results = []
        for decision, call, samples, start, _ in routed_calls:
            result = self._get_model(decision.route).run_call(call, decision.route, samples)
            timed_results.append(TimedResult(start, result))
        if len(timed_results) > 1:
            last_call = routed_calls[-1]
            assert last_call.samples is not None
            duration = last_call.start + get_duration(last_call.samples)
            result = self.backend.merge_results(timed_results, duration)
        turns = [turn for routed_call in routed_calls for turn in routed_call.turns]
        return self._label_speakers(result, turns)

    def _label_speakers(self, result: Any, turns: Sequence[Turn]) -> Any:
        if not (self.wrap_options.turns and turns):
            return result
        return self.backend.label_speakers(result, functools.partial(find_speaker, turns))

    def _report_decisions(self, decisions: list[Decision]) -> None:
        self._thread_state.decisions = decisions
        if self.wrap_options.on_decision:
            for decision in decisions:
                self.wrap_options.on_decision(decision)

    def _dispatch_batch(self, call: HostCall, inputs: Sequence[Any]) -> list[Any]:
        """Route each input. Those for the same user's model and language remain one batch."""
        decisions = []
        results: dict[int, Any] = {}
        batches: dict[tuple[str, str | None], dict[int, RoutedCall]] = defaultdict(dict)
        for index, host_input in enumerate(inputs):
            routed_calls = self._route_call(call.replace_input(host_input))
            decisions += [routed_call.decision for routed_call in routed_calls]
            route = routed_calls[0].decision.route
            if len(routed_calls) > 1 or isinstance(self._get_model(route).load_model(), Router):
                results[index] = self._run_calls(routed_calls)
            else:
                batches[route, routed_calls[0].call.language][index] = routed_calls[0]
        self._report_decisions(decisions)
        for (route, _), calls_by_index in batches.items():
            first_call = next(iter(calls_by_index.values())).call
            batch_call = first_call.replace_input([inputs[index] for index in calls_by_index])
            batch_results = batch_call.call_model(self._get_model(route).load_model())
            for index, result in zip(calls_by_index, batch_results, strict=True):
                results[index] = self._label_speakers(result, calls_by_index[index].turns)
        return [results[index] for index in range(len(inputs))]

    def _dispatch_lazy_batch(self, call: HostCall) -> Iterator[Any]:
        """Yield the results for a generator or a data set, reading one batch at a time."""
        batch_size = self.backend.get_batch_size(call)
        inputs = call.input
        if hasattr(inputs, "__len__"):
            iterator: Iterator[Any] = (inputs[index] for index in range(len(inputs)))
        else:
            iterator = iter(inputs)
        while batch := list(islice(iterator, batch_size)):
            yield from self._dispatch_batch(call, batch)


def _has_verifiers(router: Router) -> bool:
    """Return whether `agerouter adapt` has enrolled speakers in the router's bundle."""
    return any(route.verifiers for route in router.bundle.settings.group_routes.values())
