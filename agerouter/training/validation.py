"""Validate a route on the dev set: whether it is enabled, and for which languages."""

import functools
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from agerouter.bundle.routes import DevResult, Route
from agerouter.cache import ResultCache
from agerouter.corpus import InputError, Utterance
from agerouter.corpus.inputs import map_recordings
from agerouter.corpus.splits import sample_per_subset
from agerouter.engines.base import LocalRecognizer
from agerouter.errors import ManifestError
from agerouter.evaluation.caching import CachingRecognizer
from agerouter.pipeline.concurrency import MAX_CONCURRENT_RECORDINGS
from agerouter.pipeline.recording import AnalyzedRecording
from agerouter.pipeline.router import Router
from agerouter.pipeline.runner import PipelineHooks
from agerouter.runtime.lora import Adapter
from agerouter.scoring import WordErrors, compute_change_interval, count_utterance_errors
from agerouter.storage import RecordStore
from agerouter.types.age import CLASSES, AgeGroup
from agerouter.types.decision import BASELINE_ROUTE, GENERAL_ROUTE
from agerouter.types.span import Samples

log = logging.getLogger(__name__)

DEV_CACHE_NAME = "training/dev"
MAX_WER_INCREASE = 0.5  # points that a route may appear to lose in a corpus, as dev is small


class PairedErrorCounts(NamedTuple):
    """The word errors of two recognisers on one clip."""

    clip: Utterance
    before: WordErrors
    after: WordErrors


def count_router_errors(
    router: Router,
    utterance: Utterance,
    samples: Samples,
    store: RecordStore,
    route: str | None = None,
) -> WordErrors:
    """Transcribe a clip as `Router.transcribe` does, and count its word errors.

    Args:
        router: Routes and decodes the clip.
        utterance: Has the reference text and the language code.
        samples: The audio of `utterance`.
        store: Caches the hypotheses.
        route: The route to force, or None to route by the speaker.
    """
    recording = AnalyzedRecording(samples, cache_features=True)
    options = router.parse_options(language=utterance.language, route=route, num_speakers=1)
    hooks = PipelineHooks(wrap_recognizer=functools.partial(CachingRecognizer, store=store))
    transcript = router.process_recording(recording, options, hooks=hooks).transcript
    return count_utterance_errors(utterance, transcript.text, utterance.language)


class RouteValidator:
    """Scores recognisers on clips that have a text and a language code, with cached hypotheses.

    Args:
        problems: Receives one error for each unreadable clip.
    """

    def __init__(self, problems: list[InputError]) -> None:
        self._cache = ResultCache(DEV_CACHE_NAME)
        self._problems = problems

    def count_errors(
        self, recognizer: LocalRecognizer, clips: Sequence[Utterance]
    ) -> dict[Utterance, WordErrors]:
        """Return the word errors of `recognizer` on each readable clip."""

        def count_clip_errors(clip: Utterance, samples: Samples) -> WordErrors:
            # A Dask worker can receive the recogniser, but not a router without a saved bundle.
            router = Router.from_recognizer(recognizer)
            return count_router_errors(router, clip, samples, self._cache, BASELINE_ROUTE)

        new_problems: list[InputError] = []
        max_concurrency = MAX_CONCURRENT_RECORDINGS // 2
        errors = dict(
            map_recordings(count_clip_errors, clips, "dev", new_problems, max_concurrency)
        )
        self._problems += [problem for problem in new_problems if problem not in self._problems]
        return errors

    def compute_wer(self, recognizer: LocalRecognizer, clips: Sequence[Utterance]) -> float:
        """Return the WER of `recognizer` on `clips`, in per cent.

        Raises:
            ManifestError: No clip has both readable audio and reference words.
        """
        wer = sum(self.count_errors(recognizer, clips).values(), WordErrors()).wer
        if wer is None:
            raise ManifestError("no dev clip has readable audio and words; check the dev set")
        return wer

    def compare_recognizers(
        self, baseline: LocalRecognizer, candidate: LocalRecognizer, clips: Sequence[Utterance]
    ) -> list[PairedErrorCounts]:
        """Return the word errors of `baseline` and of `candidate` on each readable clip."""
        baseline_errors = self.count_errors(baseline, clips)
        candidate_errors = self.count_errors(candidate, clips)
        return [
            PairedErrorCounts(clip, errors, candidate_errors[clip])
            for clip, errors in baseline_errors.items()
        ]

    def select_best_epoch(
        self,
        epoch_adapters: Iterable[Adapter],
        create_recognizer: Callable[[Adapter], LocalRecognizer],
        clips: Sequence[Utterance],
    ) -> tuple[Adapter, list[float]]:
        """Return the first adapter with the lowest WER on `clips`, and the WER of each epoch."""
        epoch_wers: list[float] = []
        for epoch, adapter in enumerate(epoch_adapters, 1):
            wer = self.compute_wer(create_recognizer(adapter), clips)
            log.info("epoch %d: dev WER %.1f", epoch, wer)
            if not epoch_wers or wer < min(epoch_wers):
                best_adapter = adapter
            epoch_wers.append(wer)
        return best_adapter, epoch_wers

    def validate_fast_path(
        self, recognizer: LocalRecognizer, clips: Sequence[Utterance]
    ) -> LocalRecognizer:
        """Return `recognizer`, without its fast path if that is significantly worse or untestable.

        An adapter is trained both with and without the fast path, so it is enabled by default.
        """
        if not recognizer.uses_fast_path:
            return recognizer
        standard_recognizer = recognizer.disable_fast_path()
        pairs = self.compare_recognizers(standard_recognizer, recognizer, clips)
        for result in compute_dev_results(pairs, _get_language).values():
            if result.change_interval is None or result.loses_to_baseline:
                return standard_recognizer
        return recognizer

    def validate_group_route(
        self,
        baseline: LocalRecognizer,
        candidate: LocalRecognizer,
        group: AgeGroup,
        clips: Sequence[Utterance],
        max_subset_clips: int,
    ) -> Route:
        """Describe the route of `group`, enabled where it significantly beats the baseline.

        Args:
            baseline: The base model.
            candidate: The route's recogniser.
            group: The age group that the route is for.
            clips: The dev set. Other groups' clips measure the cost of misrouting.
            max_subset_clips: The most clips to decode of each group in each corpus.

        Returns:
            A route with its languages and dev results, and without weights or a model.
        """

        def compare_on_sample(group_clips: Sequence[Utterance]) -> list[PairedErrorCounts]:
            sampled_clips = sample_per_subset(group_clips, max_subset_clips)
            return self.compare_recognizers(baseline, candidate, sampled_clips)

        pairs = compare_on_sample([clip for clip in clips if clip.group == group])
        results = compute_dev_results(pairs, _get_language)
        improved_languages = [code for code, result in results.items() if result.beats_baseline]
        languages = improved_languages or list(results)
        route_pairs = [pair for pair in pairs if pair.clip.language in languages]
        table = {group: compute_dev_results(route_pairs, _get_corpus)}
        improved_clips = [clip for clip in clips if clip.language in improved_languages]
        for other_group in CLASSES:
            if other_group != group:
                other_clips = [clip for clip in improved_clips if clip.group == other_group]
                table[other_group] = compute_dev_results(
                    compare_on_sample(other_clips), _get_corpus
                )
        has_regression = any(
            result.change_interval and result.wer_change > MAX_WER_INCREASE
            for result in table[group].values()
        )
        return Route.create(
            group,
            enabled=bool(improved_languages) and not has_regression,
            languages=languages,
            short_windows=candidate.uses_fast_path,
            dev=results,
            table=_drop_empty_groups(table),
        )

    def validate_general_route(
        self, baseline: LocalRecognizer, candidate: LocalRecognizer, clips: Sequence[Utterance]
    ) -> Route:
        """Describe the general route, enabled where `candidate` is as good as `baseline`.

        It is disabled if it is significantly worse for any group in any corpus of `clips`.

        Returns:
            A route with its languages and dev results, and without weights.
        """
        pairs = self.compare_recognizers(baseline, candidate, clips)
        results = compute_dev_results(pairs, _get_language)
        accepted_languages = [
            code
            for code, result in results.items()
            if result.change_interval and result.wer_change <= MAX_WER_INCREASE
        ]
        languages = accepted_languages or list(results)
        route_pairs = [pair for pair in pairs if pair.clip.language in languages]
        table = {}
        has_regression = False
        for group in AgeGroup:
            group_pairs = [pair for pair in route_pairs if pair.clip.group == group]
            table[group] = compute_dev_results(group_pairs, _get_corpus)
            if any(result.loses_to_baseline for result in table[group].values()):
                has_regression = True
        return Route.create(
            GENERAL_ROUTE,
            enabled=bool(accepted_languages) and not has_regression,
            languages=languages,
            short_windows=True,
            dev=results,
            table=_drop_empty_groups(table),
        )


def compute_dev_results(
    pairs: Sequence[PairedErrorCounts], get_subset_name: Callable[[Utterance], str]
) -> dict[str, DevResult]:
    """Sum the errors of each subset of `pairs`, with a confidence interval over its speakers.

    Args:
        pairs: The errors of the baseline and of a candidate on each clip.
        get_subset_name: Returns the name of a clip's subset, such as its language.

    Returns:
        A result for each subset that has reference words, sorted by name.
    """
    results = {}
    for name in sorted({get_subset_name(pair.clip) for pair in pairs}):
        subset = [pair for pair in pairs if get_subset_name(pair.clip) == name]
        clips, baseline_errors, candidate_errors = zip(*subset, strict=True)
        speakers = [clip.speaker_key for clip in clips]
        baseline_total = sum(baseline_errors, WordErrors())
        candidate_total = sum(candidate_errors, WordErrors())
        if baseline_total.wer is not None and candidate_total.wer is not None:
            interval = compute_change_interval(speakers, baseline_errors, candidate_errors)
            results[name] = DevResult(
                speakers=len(set(speakers)),
                words=baseline_total.words,
                baseline_wer=baseline_total.wer,
                wer=candidate_total.wer,
                change_interval=interval,
            )
    return results


def _drop_empty_groups(
    table: Mapping[AgeGroup, dict[str, DevResult]],
) -> dict[AgeGroup, dict[str, DevResult]]:
    return {group: results for group, results in table.items() if results}


def _get_language(clip: Utterance) -> str:
    return str(clip.language)


def _get_corpus(clip: Utterance) -> str:
    return clip.corpus
