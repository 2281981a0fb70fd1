"""Train a route on one group of a user's speakers, and keep it if it lowers their test WER."""

import functools
import logging
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from agerouter.bundle.routes import DevResult, Route
from agerouter.bundle.store import Bundle
from agerouter.bundle.training_data import TrainingDataHashes
from agerouter.cache import ResultCache
from agerouter.corpus import Utterance
from agerouter.corpus.inputs import map_recordings
from agerouter.corpus.splits import sample_evenly
from agerouter.engines.base import Engine
from agerouter.errors import NoDataError
from agerouter.pipeline.router import Router
from agerouter.runtime.lora import Adapter
from agerouter.scoring import WordErrors
from agerouter.scoring.intervals import SpeakerBootstrap
from agerouter.training.adapt_splits import (
    HoldoutUnit,
    describe_test_set,
    identify_recording,
    merge_test_utterances,
    split_holdout,
    sum_minutes,
)
from agerouter.training.alignment import AlignedUtterance
from agerouter.training.finetune import finetune_adapter
from agerouter.training.pseudo_labels import Labeler, LabelingResult
from agerouter.training.speaker_verification import SpeakerVerifier
from agerouter.training.validation import DEV_CACHE_NAME, RouteValidator, count_router_errors
from agerouter.types.age import AgeGroup
from agerouter.types.lora import LoraConfig

log = logging.getLogger(__name__)

ADAPTER_RANK = 16
MAX_EPOCHS = 6  # more were worse on dev
ADAPTER_SELECTION_CLIPS = 60  # training clips on which the initial adapter is selected
MAX_CONCURRENT_TEST_CLIPS = 8
# For the one-sided test of a gain. A few minutes seldom show a real gain at 0.05, and a useless
# adapter costs little, because no other speaker is routed to it.
SIGNIFICANCE_LEVEL = 0.2


class GroupAdaptationResult(NamedTuple):
    """The result of adapting to one age group."""

    group: AgeGroup
    minutes: float  # of speech, including the test set
    test_description: str = ""
    test_result: DevResult | None = None  # None if there was too little speech to train on
    false_accept_percent: float = 0.0  # of other people's voices, which would take the new route
    is_accepted: bool = False  # the route was added to the bundle


@dataclass(frozen=True)
class AdaptedRouteTrainer:
    """Adds a route to `bundle` for each group whose adapted model is probably better."""

    router: Router  # of the initial bundle
    bundle: Bundle  # a copy of the initial bundle
    labeler: Labeler
    labels: LabelingResult
    utterances_by_group: Mapping[AgeGroup, Sequence[AlignedUtterance]]

    def adapt_group(self, group: AgeGroup) -> GroupAdaptationResult:
        """Train on part of the speech of `group`, test on the rest, and accept or reject the route.

        An accepted route is trained again, on all the speech.

        Raises:
            NoDataError: The initial bundle was trained on all of the group's recordings.
        """
        utterances = self.utterances_by_group[group]
        split = split_holdout(utterances, self.router.bundle.training_data_hashes)
        if split is None:
            raise NoDataError(
                f"{self.router.bundle.directory} was trained on all these {group} recordings, so "
                "none is left to test on; add new ones, or start from another --bundle"
            )
        test_clips = self.labeler.label_test_set(merge_test_utterances(split.test))
        log.info(
            "%s: training on %.1f minutes, with %.1f held out",
            group,
            sum_minutes(split.train),
            sum_minutes(split.test),
        )
        initial_errors = self._count_errors(self.router, test_clips)
        training_clips = [aligned.utterance for aligned in split.train]
        initial_adapter = self._select_initial_adapter(group, training_clips)
        trial_bundle = self.bundle.copy()
        trial_route = self._train_route(trial_bundle, group, split.train, initial_adapter)
        self._add_route(trial_bundle, group, trial_route, split.train)
        adapted_errors = self._count_errors(self.router.clone_with_bundle(trial_bundle), test_clips)

        test_result, p_value = _compare_errors(initial_errors, adapted_errors, split.unit)
        description = describe_test_set(split)
        result = GroupAdaptationResult(group, sum_minutes(utterances), description, test_result)
        if test_result.wer_change >= 0 or p_value is None or p_value / 2 > SIGNIFICANCE_LEVEL:
            return result

        log.info("%s: accepted; training again on all %.1f minutes", group, result.minutes)
        route = self._train_route(self.bundle, group, utterances, initial_adapter)
        if not self.labels.teacher:  # agreement with a model is not a WER
            route.dev = {route.languages[0]: test_result}
        false_accept_percent = self._add_route(self.bundle, group, route, utterances)
        # `evaluate` then refuses these recordings, but only warns about new ones of these speakers.
        clips = [aligned.utterance for aligned in utterances]
        new_hashes = TrainingDataHashes.from_utterances(map(identify_recording, clips), clips)
        self.bundle.training_data_hashes |= new_hashes
        return result._replace(is_accepted=True, false_accept_percent=false_accept_percent)

    def _count_errors(
        self, router: Router, clips: Sequence[Utterance]
    ) -> dict[Utterance, WordErrors]:
        count_clip_errors = functools.partial(
            count_router_errors, router, store=ResultCache(DEV_CACHE_NAME)
        )
        results = map_recordings(
            count_clip_errors, clips, "testing", self.labeler.problems, MAX_CONCURRENT_TEST_CLIPS
        )
        return dict(results)

    def _train_route(
        self,
        bundle: Bundle,
        group: AgeGroup,
        utterances: Sequence[AlignedUtterance],
        initial_adapter: Adapter | None,
    ) -> Route:
        """Fine-tune an adapter, add its weights to `bundle`, and return its route."""
        engine = self.router.models.engine
        clips = [aligned.utterance for aligned in utterances]
        lora_config = build_lora_config(engine, sum_minutes(utterances))
        epoch_adapters = finetune_adapter(
            engine, clips, [], lora_config, self.labels.excluded, initial_adapter=initial_adapter
        )
        [adapter] = deque(epoch_adapters, maxlen=1)
        if initial_adapter and engine.capabilities.adaptation.averages_with_initial_adapter:
            adapter = adapter.average_with(initial_adapter)
        bundle.settings.base_fingerprint = engine.fingerprint
        teacher = self.labels.teacher
        text_source = f"model-labelled by {teacher}" if teacher else "transcribed"
        return Route.create(
            group,
            weights=bundle.add_weights(group, adapter.to_bytes()),
            languages=[str(clips[0].language)],
            short_windows=engine.capabilities.fast_path is not None,
            tuning=lora_config,
            trained_on={f"own recordings, {text_source}, {group}": len(clips)},
        )

    def _select_initial_adapter(
        self, group: AgeGroup, clips: Sequence[Utterance]
    ) -> Adapter | None:
        """Return the adapter that now serves `group`, if there is one.

        Otherwise, if the engine allows it, return another group's adapter that lowers the WER of
        `clips`: one for children may also suit an accent or slow speech.
        """
        engine = self.router.models.engine
        settings = self.bundle.settings
        language = str(clips[0].language)
        current_routes = [settings.group_routes.get(group), settings.short_clip_route]
        current_adapters = self._load_adapters(filter(None, current_routes), language)
        if current_adapters:
            return current_adapters[0]
        if not engine.capabilities.adaptation.may_start_from_other_group:
            return None
        other_routes = [
            settings.default_routes.get(other_group, route)
            for other_group, route in settings.group_routes.items()
        ]
        validator = RouteValidator([])
        sampled_clips = sample_evenly(clips, ADAPTER_SELECTION_CLIPS)

        def compute_wer(adapter: Adapter | None) -> float:
            return validator.compute_wer(engine.create_recognizer(adapter), sampled_clips)

        return min([None, *self._load_adapters(other_routes, language)], key=compute_wer)

    def _load_adapters(self, routes: Iterable[Route], language: str) -> list[Adapter]:
        """Return the adapters of those `routes` that are enabled for `language`."""
        adapters = []
        for route in routes:
            has_language = not route.languages or language in route.languages
            if route.enabled and route.weights and has_language:
                adapters.append(Adapter.from_bytes(self.bundle.file_contents[route.weights.file]))
        return adapters

    def _add_route(
        self, bundle: Bundle, group: AgeGroup, route: Route, utterances: Sequence[AlignedUtterance]
    ) -> float:
        """Make `route` serve the speakers of `utterances`, and any that `group` enrolled before.

        Returns:
            The percentage of other people's voices that the new verifier accepts.
        """
        negative_examples: list[AlignedUtterance] = []
        for other_group, other_utterances in self.utterances_by_group.items():
            if other_group != group:
                negative_examples += other_utterances
        verifier = SpeakerVerifier.from_bundle(bundle).enroll_speakers(
            self.router, bundle, utterances, negative_examples
        )
        bundle.settings.put_adapted_route(route.model_copy(update={"verifiers": [verifier]}))
        return verifier.dev["strangers"]


def build_lora_config(engine: Engine, minutes: float) -> LoraConfig:
    """Return the settings with which `engine` is adapted on `minutes` of speech."""
    defaults = engine.capabilities.adaptation
    epoch_count = max(1, min(MAX_EPOCHS, round(defaults.training_minutes / minutes)))
    return LoraConfig(
        epochs=epoch_count, rank=ADAPTER_RANK, learning_rate=defaults.learning_rate, replay=0
    )


def _compare_errors(
    initial_errors: Mapping[Utterance, WordErrors],
    adapted_errors: Mapping[Utterance, WordErrors],
    unit: HoldoutUnit,
) -> tuple[DevResult, float | None]:
    """Return the WER before and after adapting, and the two-sided p-value of the change.

    The bootstrap resamples speakers if whole speakers were held out, and otherwise clips.
    """
    clips = list(initial_errors)
    resampling_keys = [
        str(clip.speaker if unit is HoldoutUnit.SPEAKER else clip.audio_key) for clip in clips
    ]
    word_counts = [initial_errors[clip].words for clip in clips]
    error_counts = [(initial_errors[clip].errors, adapted_errors[clip].errors) for clip in clips]
    bootstrap = SpeakerBootstrap(resampling_keys, word_counts, error_counts)
    initial_total = sum(initial_errors.values(), WordErrors())
    adapted_total = sum(adapted_errors.values(), WordErrors())
    result = DevResult(
        speakers=len({clip.speaker for clip in clips}),
        words=initial_total.words,
        baseline_wer=initial_total.wer or 0.0,
        wer=adapted_total.wer or 0.0,
        change_interval=bootstrap.compute_interval(1, reference_system=0),
    )
    return result, bootstrap.compute_p_value(1, reference_system=0)
