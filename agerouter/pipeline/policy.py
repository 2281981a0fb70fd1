"""The routing policy: from speaker scores, a language and a task to a route. It loads no model."""

import math
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

from agerouter.bundle.routes import DevResult, Route, RouteRole
from agerouter.bundle.schema import BundleSettings
from agerouter.errors import BundleError
from agerouter.pipeline.speaker_scores import (
    normalize_probabilities,
    sharpen_probabilities,
)
from agerouter.speakers.classifier import get_top_class
from agerouter.types.age import CLASSES, AgeGroup, parse_group
from agerouter.types.capabilities import EngineCapabilities
from agerouter.types.decision import (
    BASELINE_ROUTE,
    NO_SPEECH_DECISION,
    Decision,
    Probabilities,
    SpeakerScores,
)
from agerouter.types.decoding import DEFAULT_DECODING, DecodingOptions, Task

MIN_VERIFICATION_SCORE = 0.5
# The points of WER that an enabled route gains on its own group, even without dev results.
MIN_GAIN = 2.0
# The most points that another group's gain counts for unless it is significant. On dev, a larger
# value loses more on the adults who are taken for that group than it gains on the group.
MAX_UNPROVEN_GAIN = 0.05
# The probability of another language from which even a route that the user named is overridden.
MIN_OVERRIDE_PROBABILITY = 0.9
# The baseline is uncertain of a speaker if their words' probabilities imply more errors than fluent
# speech has, by a margin that one rare name does not reach. Both were chosen on dev.
FLUENT_ERROR_RATE = 0.015
MAX_EXCESS_ERRORS = 1.0


def parse_expected_groups(groups: str | Iterable[str] | None) -> tuple[AgeGroup, ...]:
    """Return the classifier's classes that cover `groups`.

    Args:
        groups: Group names, as an iterable or one string like "adult,elderly"; None for all.

    Raises:
        AgeRouterError: `groups` is empty, or has an unknown name.
    """
    if groups is None:
        return CLASSES
    names = re.findall(r"[^,;\s]+", groups) if isinstance(groups, str) else groups
    named_groups = {parse_group(name) for name in names}
    if not named_groups:
        raise BundleError(f"groups is empty; choose from {', '.join(CLASSES)}")
    if AgeGroup.TEEN in named_groups:  # teens have no class, and the base model serves them
        named_groups.add(AgeGroup.ADULT)
    return tuple(group for group in CLASSES if group in named_groups)


@dataclass(frozen=True, eq=False)
class RoutingPolicy:
    """Pure functions that select routes.

    Attributes:
        settings: The bundle's settings.
        expected_groups: The only age groups that will speak.
        capabilities: Those of the base model's engine, if the fallback route or the short-clip
            route depends on them. With None, the baseline takes all that no group route takes.
    """

    settings: BundleSettings
    expected_groups: tuple[AgeGroup, ...] = CLASSES
    capabilities: EngineCapabilities | None = None

    @cached_property
    def routes(self) -> dict[str, Route]:
        """Every route that a decision can have, by name."""
        needs_fallback = self.capabilities is not None and self.capabilities.needs_fallback_model
        return {
            name: route
            for name, route in self.settings.all_routes.items()
            if needs_fallback or route.role is not RouteRole.FALLBACK
        }

    @property
    def enabled_group_routes(self) -> list[Route]:
        """The main route of each expected group, if it is enabled."""
        return self._filter_enabled(self.settings.group_routes)

    def get_forced_decision(
        self, route: str | None = None, age: float | str | None = None
    ) -> Decision | None:
        """Return the decision that the user's arguments imply, or None if the classifier decides.

        Args:
            route: The name of a route.
            age: Years, or the name of a group.

        Raises:
            AgeRouterError: Both are given, or one is invalid.
        """
        if route and age is not None:
            raise BundleError(f"both the route {route!r} and the age {age} were given; give one")
        if route:
            return self.select_named_route(route)
        if age is not None:
            return self.select_route_for_group(self.settings.age_limits.parse_age_or_group(age))
        if len(self.expected_groups) == 1:
            return self.select_route_for_group(self.expected_groups[0])
        return None

    def compute_group_probabilities(self, scores: SpeakerScores) -> Probabilities:
        """Return the probability of each class in `scores`, which is 0 for an unexpected group."""
        probabilities = sharpen_probabilities(scores)
        if self.expected_groups == CLASSES:
            return probabilities
        weights = dict.fromkeys(probabilities, 0.0)
        for group, probability in probabilities.items():
            if group in self.expected_groups:
                weights[group] = max(probability, sys.float_info.min)
        return normalize_probabilities(weights)

    def select_route(self, scores: SpeakerScores) -> Decision:
        """Select the route with the fewest expected errors for the speaker with these `scores`."""
        probabilities = self.compute_group_probabilities(scores)
        group = get_top_class(probabilities)
        if group is None:
            return NO_SPEECH_DECISION
        if scores.speech_seconds < self.settings.thresholds.min_speech_seconds:
            reason = f"too short to judge ({scores.speech_seconds:.1f} s of speech)"
            return Decision(group, probabilities, BASELINE_ROUTE, reason)
        adapted_route = self._find_adapted_route(scores, group)
        if adapted_route:
            route_group = _get_likeliest_group(adapted_route, probabilities)
            reason = f"{route_group}, and like your own recordings"
            return Decision(route_group, probabilities, adapted_route.name, reason)
        candidates = self._filter_enabled(self.settings.default_routes)
        wer_changes = {BASELINE_ROUTE: 0.0}
        for candidate in candidates:
            weighted_changes = self._weigh_wer_changes(candidate, probabilities)
            wer_changes[candidate.name] = sum(weighted_changes.values())
        route = self.routes[min(wer_changes, key=wer_changes.__getitem__)]
        reason = f"{group} ({probabilities[group]:.0%})"
        if route.role is RouteRole.BASELINE:
            reason += self._explain_baseline(group, candidates)
        elif group not in route.groups:
            reason += self._explain_other_route(route, group, probabilities)
        return Decision(group, probabilities, route.name, reason)

    def select_route_for_group(self, group: AgeGroup | None) -> Decision:
        """Select the route for a speaker whose `group` is known, or the baseline for None."""
        reason = f"{group}, as given"
        if group is None:
            return Decision(None, {}, BASELINE_ROUTE, reason)
        route = self.settings.group_routes.get(group)
        if route and route.enabled:
            return Decision(group, {group: 1.0}, route.name, reason)
        return Decision(group, {group: 1.0}, BASELINE_ROUTE, reason + self._explain_baseline(group))

    def select_named_route(self, route_name: str) -> Decision:
        """Select the route that the user named, even if it is disabled.

        Raises:
            BundleError: No route is called `route_name`.
        """
        if route_name.lower() not in self.routes:
            raise BundleError(
                f"the bundle has no route {route_name!r}; choose from {', '.join(self.routes)}"
            )
        return Decision(None, {}, route_name.lower(), "as asked")

    def needs_language(self, decision: Decision) -> bool:
        """Return whether the final route of `decision` depends on the language."""
        if self._fallback_route or self.routes[decision.route].languages:
            return True
        return self.select_short_clip_route(decision, None, [], DEFAULT_DECODING) != decision

    def apply_language_constraint(
        self,
        decision: Decision,
        language_probabilities: Mapping[str, float],
        task: Task = "transcribe",
    ) -> tuple[Decision, str | None]:
        """Change the route of `decision` if it does not take the language or the task.

        Args:
            decision: The decision for the speaker.
            language_probabilities: The probability of each language code; empty if the language
                was neither given nor detected.
            task: The decoding task.

        Returns:
            The decision, and the code of the language to decode in, if there is one.
        """
        if not self.routes[decision.route].supports_task(task):
            reason = f"{decision.reason}, but the {decision.route} model cannot {task}"
            decision = replace(decision, route=BASELINE_ROUTE, reason=reason)
        if not language_probabilities:
            return decision, None
        decision, language = self._match_route_language(decision, language_probabilities)
        return self._apply_fallback(decision, language, task), language

    def find_alternative_route(
        self, decision: Decision, language: str | None, task: Task
    ) -> Route | None:
        """Return the route that takes the speaker of `decision` if the baseline is uncertain.

        On dev, it gains significantly in a corpus of a group that it is not for, and loses
        significantly in no corpus. A baseline that the user named has no alternative.
        """
        is_baseline = self.routes[decision.route].role is RouteRole.BASELINE
        if not is_baseline or not decision.group or self.settings.thresholds.min_cost is not None:
            return None
        for route in self._filter_enabled(self.settings.default_routes):
            other_groups = [group for group in route.table if group not in route.groups]
            results = [result for group in other_groups for result in route.table[group].values()]
            if (
                language in route.languages
                and route.supports_task(task)
                and any(result.beats_baseline for result in results)
                and not any(result.loses_to_baseline for result in results)
            ):
                return route
        return None

    def apply_word_probabilities(
        self, decision: Decision, probabilities: Sequence[float], language: str | None, task: Task
    ) -> Decision:
        """Change the route of `decision` if the baseline is uncertain of its speaker.

        Args:
            decision: The decision for the speaker.
            probabilities: That of each word that the baseline gave for a sample of their speech.
            language: The code of that speech's language.
            task: The decoding task.
        """
        route = self.find_alternative_route(decision, language, task)
        expected_errors = len(probabilities) - math.fsum(probabilities)
        excess_errors = expected_errors - FLUENT_ERROR_RATE * len(probabilities)
        if route is None or excess_errors <= MAX_EXCESS_ERRORS:
            return decision
        reason = f"{decision.reason}; the baseline is uncertain of their words"
        return replace(decision, route=route.name, reason=reason)

    def select_short_clip_route(
        self,
        decision: Decision,
        language: str | None,
        chunk_durations: Sequence[float],
        decoding: DecodingOptions,
    ) -> Decision:
        """Let the engine's fast path, if it has one, change the route of `decision`.

        Args:
            decision: The decision for a turn.
            language: The turn's language code, if it is known.
            chunk_durations: The duration in seconds of each chunk that the decision is for.
            decoding: The options for the recognizer.
        """
        if self.capabilities is None or self.capabilities.fast_path is None:
            return decision
        route_languages = {
            name: route.languages for name, route in self.routes.items() if route.enabled
        }
        return self.capabilities.fast_path.select_route(
            decision, language, chunk_durations, decoding, route_languages
        )

    def select_shared_route(self, turn_durations: Sequence[tuple[Decision, float]]) -> str:
        """Return the name of the route with the fewest expected errors on a multi-turn chunk.

        Args:
            turn_durations: The decision of each turn, and its seconds of speech in the chunk.
        """

        def estimate_error_change(route_name: str) -> float:
            return math.fsum(
                duration * self._estimate_turn_wer_change(self.routes[route_name], decision)
                for decision, duration in turn_durations
            )

        route_names = dict.fromkeys(decision.route for decision, _ in turn_durations)
        return min(route_names, key=estimate_error_change)

    @property
    def _fallback_route(self) -> Route | None:
        routes = self.routes.values()
        return next((route for route in routes if route.role is RouteRole.FALLBACK), None)

    def _filter_enabled(self, routes_by_group: Mapping[AgeGroup, Route]) -> list[Route]:
        """Return the enabled routes of the expected groups."""
        routes = (routes_by_group.get(group) for group in self.expected_groups)
        return [route for route in routes if route and route.enabled]

    def _find_adapted_route(self, scores: SpeakerScores, group: AgeGroup) -> Route | None:
        """Return the route whose verifiers accept the speaker with the highest score, if any.

        A teacher who uses a pupil's microphone also scores high, so `group` must match as well.
        """
        accepted_routes = [
            route
            for route in self.enabled_group_routes
            if scores.verification_scores.get(route.name, 0) > MIN_VERIFICATION_SCORE
            and any(group in (*route.groups, *verifier.heard_as) for verifier in route.verifiers)
        ]
        return max(
            accepted_routes, key=lambda route: scores.verification_scores[route.name], default=None
        )

    def _explain_baseline(self, group: AgeGroup, candidates: Sequence[Route] = ()) -> str:
        """Return the clause that says why the baseline was preferred to the route of `group`."""
        route = self.settings.group_routes.get(group)
        if route is None:
            return ""
        if not route.enabled:
            return f", but the {route.name} model is switched off"
        if any(group in candidate.groups for candidate in candidates):
            return ", which is too uncertain"
        return ", but unlike your recordings"

    def _explain_other_route(
        self, route: Route, group: AgeGroup, probabilities: Probabilities
    ) -> str:
        """Return the clause that says why `route`, which is not for `group`, was selected."""
        changes = self._weigh_wer_changes(route, probabilities)
        helped_group = min(changes, key=changes.__getitem__)
        if helped_group == group:
            return f", whom the {route.name} model also helps"
        return f", but perhaps {helped_group} ({probabilities[helped_group]:.0%})"

    def _estimate_gain(self, route: Route) -> float:
        """Return the mean reduction in WER, in points, for the groups that `route` is for."""
        results = [result for group in route.groups for result in _list_dev_results(route, group)]
        changes = [result.wer_change for result in results]
        min_gain = self.settings.thresholds.min_cost or MIN_GAIN
        return max(min_gain, -fmean(changes or [0]))

    def _find_worst_change(self, route: Route, group: AgeGroup) -> float:
        """Return the conservative change in WER, in points, of the worst dev corpus of `group`.

        Fluent speakers then pay neither for the gain of accented ones, nor for one that is chance.
        A group that dev lacks loses as much as the route's own group gains.
        """
        changes = []
        for result in _list_dev_results(route, group):
            max_gain = math.inf if result.beats_baseline else MAX_UNPROVEN_GAIN
            changes.append(max(result.conservative_wer_change, -max_gain))
        return max(changes, default=self._estimate_gain(route))

    def _estimate_other_group_change(self, route: Route, group: AgeGroup) -> float:
        """Return the change in WER, in points, for a `group` that `route` is not for."""
        change = self._find_worst_change(route, group)
        min_cost = self.settings.thresholds.min_cost
        return change if min_cost is None else max(min_cost, change)

    def _weigh_wer_changes(
        self, route: Route, probabilities: Probabilities
    ) -> dict[AgeGroup, float]:
        """Return each group's term of one speaker's expected change in WER, in points."""
        weighted_changes = {}
        for group, probability in probabilities.items():
            if group in route.groups:
                change = -self._estimate_gain(route)
            else:
                change = self._estimate_other_group_change(route, group)
            weighted_changes[group] = probability * change
        return weighted_changes

    def _estimate_turn_wer_change(self, route: Route, decision: Decision) -> float:
        """Return the change in WER, in points, if `route` decodes a turn that has `decision`."""
        if route.role is RouteRole.BASELINE:
            return 0.0
        gain = self._estimate_gain(route)
        if decision.route == route.name:
            return -gain
        if decision.group is None or decision.group in route.groups:
            return gain
        return max(0.0, self._find_worst_change(route, decision.group))

    def _match_route_language(
        self, decision: Decision, probabilities: Mapping[str, float]
    ) -> tuple[Decision, str]:
        """Keep the route only if one of its languages is plausible, and choose the language.

        Language detection is least confident for the very speakers that routes serve, so a route's
        language need not be the most probable one.
        """
        top_language = max(probabilities, key=probabilities.__getitem__)
        route = self.routes[decision.route]
        if not route.languages:
            return decision, top_language
        route_language = max(route.languages, key=lambda code: probabilities.get(code, 0))
        probability = probabilities.get(route_language, 0)
        if probability > 0 and probability >= self.settings.thresholds.min_language_probability:
            return decision, route_language
        # Any other decision without a group has the baseline, which has no `languages`.
        is_named_by_user = decision.group is None
        if is_named_by_user and probabilities[top_language] < MIN_OVERRIDE_PROBABILITY:
            return decision, route_language
        reason = (
            f"{decision.reason}, but the language is {top_language} "
            f"and the {route.name} model is for {', '.join(route.languages)}"
        )
        return replace(decision, route=BASELINE_ROUTE, reason=reason), top_language

    def _apply_fallback(self, decision: Decision, language: str, task: Task) -> Decision:
        """Replace the baseline by the fallback route if it lacks `language` or `task`."""
        fallback_route = self._fallback_route
        if fallback_route is None or self.capabilities is None:
            return decision
        if self.routes[decision.route].role is not RouteRole.BASELINE:
            return decision
        if language not in self.capabilities.languages:
            limitation = f"lacks the language {language}"
        elif task not in self.capabilities.tasks and language != "en":  # the translation's target
            limitation = f"cannot {task}"
        else:
            return decision
        reason = f"{decision.reason}; {self.capabilities.name} {limitation}"
        return replace(decision, route=fallback_route.name, reason=reason)


def _list_dev_results(route: Route, group: AgeGroup) -> list[DevResult]:
    """Return the result of `route` for `group` in each dev corpus."""
    return list(route.table.get(group, {}).values())


def _get_likeliest_group(route: Route, probabilities: Probabilities) -> AgeGroup:
    return max(route.groups, key=lambda group: probabilities.get(group, 0))
