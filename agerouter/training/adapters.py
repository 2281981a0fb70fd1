"""Train an adapter into a bundle, as a route that is enabled only if it passes validation."""

import functools
import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from agerouter.bundle.routes import Route, RouteRole
from agerouter.bundle.store import Bundle
from agerouter.bundle.training_data import TrainingDataHashes, count_clips
from agerouter.corpus import InputError, Utterance
from agerouter.corpus.inputs import map_recordings
from agerouter.corpus.splits import require_disjoint, sample_evenly, sample_per_subset
from agerouter.engines.base import Engine, LocalRecognizer
from agerouter.errors import BundleError, NoDataError
from agerouter.languages import find_language_code, require_language_code
from agerouter.runtime.lora import Adapter
from agerouter.training.distillation import distill_adapter
from agerouter.training.finetune import finetune_adapter
from agerouter.training.recordings import split_long_utterances
from agerouter.training.validation import RouteValidator
from agerouter.types.age import CLASSES, AgeGroup
from agerouter.types.decision import CONTROL_ROUTES, GENERAL_ROUTE
from agerouter.types.lora import LoraConfig
from agerouter.types.span import Samples

log = logging.getLogger(__name__)

TRAINABLE_ROUTES = (*CLASSES, GENERAL_ROUTE, *CONTROL_ROUTES)
POOLED_ROUTE = "pooled"  # the control that trains on everyone
MATCHED_ROUTE = "matched"  # the control that trains on the adults of the children's corpora
# The base model must decode each of these clips before training, which is slow.
MAX_DISTILLATION_CLIPS = 2200
MAX_REPLAY_CLIPS = 600
DEV_CHECK_CLIPS = 5  # decoded before fine-tuning, to reject an unusable dev set early
LANGUAGE_SAMPLE_CLIPS = 20  # from which the language of rows without one is detected


class TrainedRoute(NamedTuple):
    adapter: Adapter
    route: Route  # without its weights
    training_set: list[Utterance]


def train_route(
    bundle: Bundle,
    route: str,
    train: Sequence[Utterance],
    dev: Sequence[Utterance],
    problems: list[InputError],
    *,
    tuning: LoraConfig,
    average: bool = False,
    language: str | None = None,
    base_model: str | None = None,
    device: str = "auto",
) -> Route:
    """Train and validate an adapter, add it to `bundle`, and save the bundle.

    Args:
        bundle: The bundle that gets the route.
        route: The route's name, one of TRAINABLE_ROUTES in any case.
        train: The training set, from which the route's own speakers are selected.
        dev: The validation set, which shares no speaker with `train`.
        problems: Receives an error for each unusable utterance.
        tuning: The training settings.
        average: Whether each epoch's adapter is averaged with the one that the route already has.
        language: The language of the rows that declare none, or None to detect it.
        base_model: The model of a new bundle, or a local copy of the bundle's model.
        device: The device to train on.

    Returns:
        The new route, with its dev results.

    Raises:
        BundleError: `route` cannot be trained, or has no adapter to `average` with.
        ManifestError: `train` and `dev` share a speaker, or one of them is unusable.
        NoDataError: `train` or `dev` has no clip for the route, or the engine needs no such route.
    """
    name = route.lower()
    language = require_language_code(language)
    if name not in TRAINABLE_ROUTES:
        raise BundleError(
            f"cannot train a route {route!r}; choose from {', '.join(TRAINABLE_ROUTES)}"
        )
    previous_adapter = _load_previous_adapter(bundle, name) if average else None
    require_disjoint(train, dev)
    dev = [utterance for utterance in dev if utterance.text]
    # Reject unsuitable data before the model is downloaded.
    _select_route_clips(name, train, train, "train")
    _select_route_clips(name, dev, train, "dev")

    engine = bundle.load_training_engine(base_model, device)
    if language and not find_language_code(language):
        engine.require_language(language)  # or its rows would be dropped silently
    language = language or _detect_default_language(engine, [*train, *dev])
    train = _select_languages(train, language, engine.capabilities.training_languages)
    route_clips = _select_route_clips(name, train, train, "train")
    dev = _select_languages(dev, language, {str(clip.language) for clip in route_clips})
    if Route.create(name).role is RouteRole.SHORT_CLIP:
        trained = RouteTrainer(engine, train, dev, tuning, problems).distill_route()
    else:
        train = split_long_utterances(bundle, base_model, device, train, problems)
        trainer = RouteTrainer(engine, train, dev, tuning, problems)
        trained = trainer.finetune_route(name, previous_adapter)

    new_route = trained.route
    new_route.weights = bundle.add_weights(name, trained.adapter.to_bytes())
    new_route.tuning = tuning
    new_route.trained_on = count_clips(trained.training_set)
    if average:
        previous_counts = Counter(bundle.settings.routes_by_name[name].trained_on)
        new_route.trained_on = dict(previous_counts | Counter(new_route.trained_on))
    bundle.settings.put_routes(new_route)
    bundle.training_data_hashes |= TrainingDataHashes.from_utterances(trained.training_set, dev)
    bundle.save()
    return new_route


def _load_previous_adapter(bundle: Bundle, name: str) -> Adapter:
    route = bundle.settings.routes_by_name.get(name)
    if not (route and route.weights) or route.role is RouteRole.SHORT_CLIP:
        raise BundleError(
            f"{bundle.directory}: has no fine-tuned {name} adapter to average with; "
            "train one without --average first"
        )
    return Adapter.from_bytes(bundle.file_contents[route.weights.file])


@dataclass(frozen=True)
class RouteTrainer:
    """Trains and validates one adapter. Every utterance has a language code."""

    engine: Engine
    train: Sequence[Utterance]
    dev: Sequence[Utterance]
    lora_config: LoraConfig
    problems: list[InputError]

    def distill_route(self) -> TrainedRoute:
        """Train the general route by distillation, and keep its last epoch."""
        self.engine.create_distiller()  # reject an engine without a fast path before decoding
        baseline = self.engine.create_recognizer()
        validator = RouteValidator(self.problems)
        dev_clips = self._sample_dev_clips(GENERAL_ROUTE)
        validator.compute_wer(baseline, dev_clips)  # reject an unusable dev set before training
        training_set = sample_evenly(self.train, MAX_DISTILLATION_CLIPS)
        epoch_wers = []
        # The last epoch is closest to the teacher. An earlier one can beat it only by chance.
        for adapter in distill_adapter(self.engine, training_set, self.lora_config, self.problems):
            recognizer = self.engine.create_distilled_recognizer(adapter)
            epoch_wers.append(validator.compute_wer(recognizer, dev_clips))
        route = validator.validate_general_route(baseline, recognizer, dev_clips)
        route.curve = epoch_wers
        return TrainedRoute(adapter, route, training_set)

    def finetune_route(self, name: str, previous_adapter: Adapter | None = None) -> TrainedRoute:
        """Fine-tune the group or control route `name`, and keep its best epoch.

        Each epoch's adapter is first averaged with any `previous_adapter`.
        """
        baseline = self.engine.create_recognizer()
        validator = RouteValidator(self.problems)
        dev_clips = self._sample_dev_clips(name)
        validator.compute_wer(baseline, dev_clips[:DEV_CHECK_CLIPS])
        clips, replay_clips = select_training_data(name, self.train, self.lora_config)
        target_group = AgeGroup(name) if name in (AgeGroup.CHILD, AgeGroup.ELDERLY) else None
        epoch_adapters = finetune_adapter(
            self.engine, clips, replay_clips, self.lora_config, self.problems, target_group
        )
        if previous_adapter:
            epoch_adapters = (adapter.average_with(previous_adapter) for adapter in epoch_adapters)
        create_recognizer = functools.partial(
            build_adapted_recognizer, self.engine, lora_config=self.lora_config
        )
        adapter, epoch_wers = validator.select_best_epoch(
            epoch_adapters, create_recognizer, dev_clips
        )
        recognizer = validator.validate_fast_path(create_recognizer(adapter), dev_clips)
        if Route.create(name).role is RouteRole.CONTROL:
            languages = sorted({str(clip.language) for clip in clips})
            route = Route.create(
                name, enabled=False, languages=languages, short_windows=recognizer.uses_fast_path
            )
        else:
            route = validator.validate_group_route(
                baseline, recognizer, AgeGroup(name), self.dev, self.lora_config.dev_clips
            )
        route.curve = epoch_wers
        return TrainedRoute(adapter, route, [*clips, *replay_clips])

    def _sample_dev_clips(self, name: str) -> list[Utterance]:
        clips = _select_route_clips(name, self.dev, self.train, "dev")
        return sample_per_subset(clips, self.lora_config.dev_clips)


def build_adapted_recognizer(
    engine: Engine, adapter: Adapter, lora_config: LoraConfig | None = None
) -> LocalRecognizer:
    """Return the recogniser of a newly trained adapter, with the engine's fast path if any."""
    return engine.create_recognizer(adapter, lora_config, use_fast_path=True)


def select_training_data(
    name: str, train: Sequence[Utterance], lora_config: LoraConfig
) -> tuple[list[Utterance], list[Utterance]]:
    """Select the clips that a route learns, and the other speakers' clips that it replays.

    Args:
        name: The route's name.
        train: The whole training set.
        lora_config: Its `epochs` and `replay` limit the replay clips to those that are drawn.

    Returns:
        The route's own clips, and the replay clips, which come evenly from their corpora.

    Raises:
        NoDataError: `train` has no clip for the route.
    """
    clips = _select_route_clips(name, train, train, "train")
    candidates = train
    if name == MATCHED_ROUTE:  # as many adult clips as there are child clips, and no child's voice
        child_clips = [clip for clip in train if clip.group == AgeGroup.CHILD]
        clips = sample_evenly(clips, len(child_clips))
        candidates = [clip for clip in train if clip.group not in (AgeGroup.CHILD, AgeGroup.TEEN)]
    if not lora_config.replay:
        return clips, []
    clip_set = set(clips)
    languages = {clip.language for clip in clips}
    candidates_by_corpus = defaultdict(list)
    for clip in candidates:
        if clip not in clip_set and clip.language in languages:
            candidates_by_corpus[clip.corpus].append(clip)
    draw_count = lora_config.epochs * len(clips) * lora_config.replay / (1 - lora_config.replay)
    replay_count = min(MAX_REPLAY_CLIPS, draw_count)
    replay_clips = []
    for pool in candidates_by_corpus.values():
        replay_clips += sample_evenly(pool, 1 + int(replay_count / len(candidates_by_corpus)))
    return clips, replay_clips


def _select_route_clips(
    name: str, clips: Sequence[Utterance], train: Sequence[Utterance], split_name: str
) -> list[Utterance]:
    """Return the `clips` of the speakers whom the route `name` is for, or raise NoDataError."""
    if name != GENERAL_ROUTE:
        clips = [clip for clip in clips if clip.text]
    description = "usable clip"
    if name == MATCHED_ROUTE:
        child_corpora = {clip.corpus for clip in train if clip.group == AgeGroup.CHILD}
        adult_clips = [clip for clip in clips if clip.group == AgeGroup.ADULT]
        selected_clips = [clip for clip in adult_clips if clip.corpus in child_corpora]
        description = "adult clip from a corpus that has children,"
    elif name in CLASSES:
        selected_clips = [clip for clip in clips if clip.group == name]
        description = f"{name} clip"
    elif name == POOLED_ROUTE or split_name == "train":
        selected_clips = list(clips)
    else:
        selected_clips = [clip for clip in clips if clip.group != AgeGroup.CHILD]
    if not selected_clips:
        raise NoDataError(
            f"the {split_name} set has no {description} with a text, in a language that the model "
            "and the train set have; `agerouter inspect` shows what was read"
        )
    return selected_clips


def _detect_default_language(engine: Engine, utterances: Sequence[Utterance]) -> str | None:
    """Return the language of the `utterances` that declare none, or None if there are none."""
    if not engine.capabilities.detects_languages:
        return "en"

    def detect_languages(_: Utterance, samples: Samples) -> dict[str, float]:
        return engine.detect_languages(samples)

    undeclared = [utterance for utterance in utterances if not utterance.language]
    sampled_clips = sample_evenly(undeclared, LANGUAGE_SAMPLE_CLIPS)
    total_probabilities: Counter[str] = Counter()
    for _, probabilities in map_recordings(detect_languages, sampled_clips, "language", [], 1):
        total_probabilities.update(probabilities)
    if not total_probabilities:
        return None
    [(language, _)] = total_probabilities.most_common(1)
    log.info("the detected language of rows without one is %s; --language overrides it", language)
    return language


def assign_languages(
    utterances: Sequence[Utterance], default_language: str | None
) -> list[Utterance]:
    """Give each utterance the code of its language or of `default_language`; drop any without."""
    coded_utterances = []
    for utterance in utterances:
        code = find_language_code(utterance.language or default_language)
        if code:
            coded_utterances.append(replace(utterance, language=code))
    return coded_utterances


def _select_languages(
    utterances: Sequence[Utterance], default_language: str | None, languages: Collection[str]
) -> list[Utterance]:
    coded_utterances = assign_languages(utterances, default_language)
    return [utterance for utterance in coded_utterances if utterance.language in languages]


def validate_attached_model(
    dev: Sequence[Utterance],
    problems: list[InputError],
    bundle: Bundle,
    baseline: LocalRecognizer,
    recognizer: LocalRecognizer,
    group: AgeGroup,
    languages: list[str],
) -> Route:
    """Validate a third-party model by the same criteria as a trained adapter.

    Args:
        dev: The validation set.
        problems: Receives an error for each unreadable clip.
        bundle: Records the hashes of the dev speakers.
        baseline: The bundle's base model.
        recognizer: The model to validate.
        group: The age group that it is for.
        languages: The codes of its languages, or none for any. The first is the default.

    Returns:
        A route with its languages and dev results, and without weights or a model.

    Raises:
        NoDataError: `dev` has no transcribed clip of `group` in `languages`.
    """
    clips = [clip for clip in dev if clip.text]
    if languages:
        clips = _select_languages(clips, languages[0], languages)
    else:
        clips = assign_languages(clips, None)
    if not any(clip.group == group for clip in clips):
        raise NoDataError(
            f"the dev set has no {group} clip with a text in the model's languages; "
            "`agerouter inspect` shows what was read"
        )
    bundle.training_data_hashes |= TrainingDataHashes.from_utterances([], clips)
    validator = RouteValidator(problems)
    max_subset_clips = LoraConfig().dev_clips
    return validator.validate_group_route(baseline, recognizer, group, clips, max_subset_clips)
