"""`agerouter adapt`: from a user's recordings to a bundle with routes for their speakers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from agerouter.bundle.store import (
    SETTINGS_FILENAME,
    SHIPPED_BUNDLES_DIRECTORY,
    Bundle,
    get_shipped_bundle_directory,
)
from agerouter.bundle.training_data import TrainingDataHashes
from agerouter.corpus import InputError, Utterance
from agerouter.errors import BundleError, NoDataError
from agerouter.pipeline.router import Router
from agerouter.training.adapt_routes import AdaptedRouteTrainer, GroupAdaptationResult
from agerouter.training.adapt_splits import identify_recording, split_by_group, sum_minutes
from agerouter.training.pseudo_labels import Labeler, LabelingResult, select_language_rows
from agerouter.types.age import AgeGroup

# Of one group's speech: to train at all, and for a gain to be significant.
MIN_TRAINING_MINUTES = 2
RECOMMENDED_TRAINING_MINUTES = 20


@dataclass(frozen=True)
class AdaptationOptions:
    """The options of `agerouter adapt`."""

    output_directory: Path
    bundle: str | None = None  # the bundle to start from
    group: AgeGroup | None = None  # of all speakers, if the user gives it
    language: str | None = None  # a code
    teacher: str | None = None
    base_model: str | None = None
    device: str = "auto"
    problems: list[InputError] = field(default_factory=list)  # receives unreadable recordings


class AdaptationResult(NamedTuple):
    group_results: list[GroupAdaptationResult]
    labels: LabelingResult


def adapt_bundle(rows: Sequence[Utterance], options: AdaptationOptions) -> AdaptationResult:
    """Train and test a route for each age group in `rows`, and save those that lower the WER.

    The bundle is saved once, at the end. Every step before that resumes from the cache.

    Args:
        rows: The user's recordings, with or without transcripts.
        options: The output directory, the starting bundle and the other options.

    Returns:
        The test result of each group, and the source of the texts.

    Raises:
        BundleError: The output directory holds a bundle that must not be replaced.
        LanguageError: The base model cannot be trained on the recordings' language.
        NoDataError: No group has MIN_TRAINING_MINUTES of usable speech.
    """
    output_directory = options.output_directory
    router = _load_initial_router(options, options.language, rows)
    rows = select_language_rows(router, rows, options.language)
    language = str(rows[0].language)
    if language not in router.models.engine.capabilities.training_languages:
        router = _load_initial_router(options, language, rows)
        router.models.engine.require_language(language)

    labeler = Labeler(options.teacher, options.device, options.problems)
    labels = labeler.label_recordings(router, rows, MIN_TRAINING_MINUTES)
    utterances_by_group = split_by_group(labels.utterances, options.group, MIN_TRAINING_MINUTES)
    minutes_by_group = {
        group: sum_minutes(utterances) for group, utterances in utterances_by_group.items()
    }
    max_minutes = max(minutes_by_group.values(), default=0)
    _require_enough_speech(max_minutes, [*labels.excluded, *options.problems])

    bundle = router.bundle.copy(output_directory)
    trainer = AdaptedRouteTrainer(router, bundle, labeler, labels, utterances_by_group)
    group_results = []
    for group, minutes in minutes_by_group.items():
        if minutes < MIN_TRAINING_MINUTES:
            group_results.append(GroupAdaptationResult(group, minutes))
        else:
            group_results.append(trainer.adapt_group(group))
    has_new_route = any(result.is_accepted for result in group_results)
    if has_new_route or not (output_directory / SETTINGS_FILENAME).exists():
        bundle.save()
    return AdaptationResult(group_results, labels)


def _load_initial_router(
    options: AdaptationOptions, language: str | None, rows: Sequence[Utterance]
) -> Router:
    """Return a router for the bundle to start from, once the output is known to be writable."""
    if options.bundle or options.base_model:
        bundle = Bundle.open(options.bundle or get_shipped_bundle_directory(options.base_model))
    elif language in (None, "en"):
        bundle = Bundle.open(None)
    else:
        bundle = Bundle.open(SHIPPED_BUNDLES_DIRECTORY / "base")
    if not bundle.settings.classifiers:
        shipped_directory = get_shipped_bundle_directory(bundle.settings.base_model)
        bundle.copy_classifiers_from(Bundle.open(shipped_directory))
    router = Router(bundle, device=options.device, base_model=options.base_model)
    require_replaceable_output(options.output_directory, router.bundle, rows)
    return router


def _require_enough_speech(minutes: float, errors: Sequence[InputError]) -> None:
    if minutes >= MIN_TRAINING_MINUTES:
        return
    message = (
        f"too little speech: {minutes:.1f} minutes can be used, and a group needs at least "
        f"{MIN_TRAINING_MINUTES}; about {RECOMMENDED_TRAINING_MINUTES} minutes show a clear gain"
    )
    if errors:
        message += f". Some speech was left out; the first error: {errors[0].error}"
    raise NoDataError(message)


def require_replaceable_output(
    output_directory: Path, initial_bundle: Bundle, rows: Sequence[Utterance]
) -> None:
    """Check that adapting `initial_bundle` on `rows` loses nothing in `output_directory`.

    Raises:
        BundleError: `output_directory` is a file or a shipped bundle, or it holds a bundle that
            was made from recordings or models that `initial_bundle` and `rows` lack.
    """
    is_shipped = output_directory.resolve().is_relative_to(SHIPPED_BUNDLES_DIRECTORY.resolve())
    if output_directory.is_file() or is_shipped:
        raise BundleError(
            f"{output_directory}: a bundle cannot be saved here; give a new output directory"
        )
    if not (output_directory / SETTINGS_FILENAME).exists():
        return
    stored_bundle = Bundle.open(output_directory)
    stored_routes = stored_bundle.settings.routes_by_name.values()
    stored_hashes = stored_bundle.training_data_hashes.train
    initial_hashes = initial_bundle.training_data_hashes.train
    initial_files = {weights.file for weights in initial_bundle.settings.weights_files}
    advice = f"add `--bundle {output_directory}` to build on it, or give another output directory"

    verifiers = [verifier for route in stored_routes for verifier in route.verifiers]
    has_new_verifier = any(verifier.weights.file not in initial_files for verifier in verifiers)
    # Adapting adds its recordings' hashes to the initial bundle's. Without both, `seen` was reset.
    if has_new_verifier and not stored_hashes > initial_hashes:
        raise BundleError(
            f"{output_directory}: holds an adapted bundle that may have been made from other "
            f"recordings, as its `seen` does not match; {advice}"
        )

    row_hashes = TrainingDataHashes.from_utterances(map(identify_recording, rows), []).train
    unadapted_routes = [route for route in stored_routes if not route.verifiers]
    stored_files = {route.weights.file for route in unadapted_routes if route.weights}
    stored_files |= {entry.weights.file for entry in stored_bundle.settings.classifiers.values()}
    stored_models = {route.model for route in unadapted_routes if route.model}
    initial_models = {route.model for route in initial_bundle.settings.routes_by_name.values()}
    if not (
        stored_hashes <= row_hashes | initial_hashes
        and stored_files <= initial_files
        and stored_models <= initial_models
    ):
        raise BundleError(
            f"{output_directory}: holds a bundle that was made from other recordings or models; "
            f"{advice}"
        )
