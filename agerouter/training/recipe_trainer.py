"""Train the classifiers and routes of a recipe on one fold, each as a cached stage."""

import functools
from collections.abc import Iterator
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from statistics import fmean

from agerouter.bundle.routes import Route, RouteRole
from agerouter.bundle.schema import BundleSettings, Thresholds
from agerouter.bundle.store import Bundle
from agerouter.corpus import InputError
from agerouter.corpus.splits import compute_data_digest
from agerouter.errors import NoDataError
from agerouter.scoring import NORMALIZER_VERSION
from agerouter.speakers.features import ENCODER
from agerouter.speakers.neural.config import NETWORK_NAMES
from agerouter.training import distillation, finetune, network_fitting, networks, svm
from agerouter.training.adapters import train_route
from agerouter.training.classifier_augmentation import AUGMENTATION_CACHE_VERSION
from agerouter.training.corpora import Splits
from agerouter.training.recipe import Recipe, TrainableRoute
from agerouter.training.reports import format_classifier_report, format_route_report
from agerouter.training.stages import StageRunner

DEFAULT_CLASSIFIER_MARGIN = 3.0  # points of UAR that another classifier must gain to replace it


class RecipeTrainer:
    """Builds a recipe's bundle from stages, each of which trains one classifier or route.

    Args:
        recipe: Lists the classifiers and routes.
        splits: Its train and dev sets are used.
        output_directory: The stages are stored in its subdirectory `stages`.
        problems: Receives an error for each utterance that a stage cannot use.
        device: "auto", "cpu", "cuda" or "cuda:N".

    Attributes:
        bundle: The classifiers and routes so far, without the control routes. It is not saved.
        control_bundles: One bundle for each control route so far.
    """

    def __init__(
        self,
        recipe: Recipe,
        splits: Splits,
        output_directory: Path,
        problems: list[InputError],
        device: str,
    ) -> None:
        self._recipe = recipe
        self._device = device
        self._train_set = splits["train"]
        self._dev_set = splits["dev"]
        empty_settings = BundleSettings(
            age_limits=recipe.age_limits, thresholds=Thresholds(min_cost=recipe.min_cost)
        )
        empty_bundle = Bundle(output_directory, empty_settings, {})
        engine = empty_bundle.load_training_engine(recipe.base_model, device)
        self._engine_settings = engine.settings
        self._stage_runner = StageRunner(output_directory / "stages", empty_settings, problems)
        self.bundle = Bundle(output_directory / "bundle", empty_settings.model_copy(deep=True), {})
        self.control_bundles: list[Bundle] = []

    def run_stages(self) -> Iterator[str]:
        """Train or reuse each classifier and route, and yield its Markdown report."""
        if self._recipe.classifiers_of:
            self.bundle.copy_classifiers_from(Bundle.open(self._recipe.classifiers_of))
        if self._recipe.routes_of:
            self._copy_routes_from(Bundle.open(self._recipe.routes_of))
        yield from self._run_classifier_stages()
        yield from self._run_route_stages()

    def _copy_routes_from(self, source: Bundle) -> None:
        source.require_base_model(self._recipe.base_model, self._engine_settings["weights"])
        source.settings.classifiers = {}
        self.bundle = self.bundle.combine_with(source)

    def _run_classifier_stages(self) -> Iterator[str]:
        # A classifier reads no text, so a changed transcript must not retrain it.
        data_digests = []
        for split in (self._train_set, self._dev_set):
            data_digests.append(compute_data_digest([replace(clip, text=None) for clip in split]))
        for name in self._recipe.classifiers:
            settings, cache_version = self._get_classifier_dependencies(name)
            stage_inputs = data_digests, settings, cache_version, AUGMENTATION_CACHE_VERSION
            train = functools.partial(self._train_classifier, name)
            stage_bundle = self._stage_runner.run_stage(name, stage_inputs, train)
            self.bundle = self.bundle.combine_with(stage_bundle)
            [(stored_name, entry)] = stage_bundle.settings.classifiers.items()
            yield format_classifier_report(stored_name, entry)
        self.bundle.settings.default_classifier = _select_default_classifier(self.bundle.settings)

    def _get_classifier_dependencies(self, name: str) -> tuple[object, int]:
        """Return the settings and the cache version on which the classifier `name` depends."""
        if name in NETWORK_NAMES:
            config = self._recipe.build_training_config(name)
            settings = config.model_dump(), asdict(self._recipe.age_limits)
            return settings, network_fitting.CACHE_VERSION
        if name == ENCODER:
            return self._engine_settings, svm.CACHE_VERSION
        return version("opensmile"), svm.CACHE_VERSION

    def _train_classifier(self, name: str, bundle: Bundle, problems: list[InputError]) -> None:
        arguments = bundle, self._train_set, self._dev_set, problems
        if name in NETWORK_NAMES:
            config = self._recipe.build_training_config(name)
            networks.train_network(*arguments, training=config, device=self._device)
        else:
            svm.train_classifier(*arguments, name=name, device=self._device)

    def _run_route_stages(self) -> Iterator[str]:
        for name, lora_config in self._recipe.routes.items():
            role = Route.create(name).role
            is_distilled = role is RouteRole.SHORT_CLIP
            stage_inputs = (
                [compute_data_digest(self._train_set), compute_data_digest(self._dev_set)],
                self._engine_settings,
                lora_config.model_dump(),
                distillation.CACHE_VERSION if is_distilled else finetune.CACHE_VERSION,
                NORMALIZER_VERSION,
            )
            train = functools.partial(self._train_route, name)
            try:
                stage_bundle = self._stage_runner.run_stage(name, stage_inputs, train)
            except NoDataError as error:
                yield f"The {name} adapter was not trained: {error}."
                continue
            if role is RouteRole.CONTROL:
                self.control_bundles.append(stage_bundle)
            else:
                self.bundle = self.bundle.combine_with(stage_bundle)
            yield format_route_report(name, stage_bundle.settings.routes_by_name[name])

    def _train_route(
        self, name: TrainableRoute, bundle: Bundle, problems: list[InputError]
    ) -> None:
        train_route(
            bundle,
            name,
            self._train_set,
            self._dev_set,
            problems,
            tuning=self._recipe.routes[name],
            device=self._device,
        )


def _select_default_classifier(settings: BundleSettings) -> str:
    """Return the classifier with the highest mean UAR within the dev corpora.

    The current default, or else the first classifier, gets DEFAULT_CLASSIFIER_MARGIN added.
    """
    mean_uars = {}
    for name, entry in settings.classifiers.items():
        if entry.dev:
            uars = [scores.uar for scores in entry.dev.corpora.values() if scores.uar is not None]
            mean_uars[name] = fmean(uars or [0])
    preferred_name = settings.default_classifier or next(iter(mean_uars))
    if preferred_name in mean_uars:
        mean_uars[preferred_name] += DEFAULT_CLASSIFIER_MARGIN
    return max(mean_uars, key=mean_uars.__getitem__)
