"""`evaluate`: compare the systems on a manifest, and assemble the results."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from agerouter.bundle.entries import ClassifierEntry, SvmEntry
from agerouter.bundle.training_data import find_seen_speakers
from agerouter.corpus import Manifest, Utterance, read_manifest
from agerouter.corpus.splits import compute_data_digest
from agerouter.errors import AgeRouterError, ManifestError
from agerouter.evaluation.decode import (
    EvaluationConfig,
    UtteranceResult,
    run_systems,
    score_fine_grained_classes,
)
from agerouter.evaluation.report_writer import HYPOTHESES_FILENAME, protect_inputs, write_results
from agerouter.evaluation.results import (
    FORCED_PREFIX,
    NO_CONTEXT,
    ORACLE,
    STOCK,
    ClassifierEvaluation,
    Results,
)
from agerouter.evaluation.score import hash_hypotheses, read_system_texts
from agerouter.evaluation.utterances import ScoredUtterance
from agerouter.languages import AUTO_DETECT, parse_language_code, require_language_code
from agerouter.pipeline.router import Router
from agerouter.runtime.model_files import get_repository_id, is_hub_id
from agerouter.scoring.counts import should_ignore_disfluencies
from agerouter.speakers.features import is_classifier_available
from agerouter.speakers.metrics import score_classifier
from agerouter.types.decision import BASELINE_ROUTE, CONTROL_ROUTES
from agerouter.types.decoding import SAMPLING_SEED, parse_decoding_options
from agerouter.types.options import TranscribeOptions


class EvaluationRun(NamedTuple):
    """The arguments of `write_results`, and the details that `pool_folds` needs."""

    results: Results
    rows: list[ScoredUtterance]
    utterance_results: list[UtteranceResult]


def evaluate(
    system: Any,
    manifest: str | os.PathLike[str] | Manifest,
    output: str | os.PathLike[str],
    **options: Any,
) -> Results:
    """Compare baseline, oracle and automatic routing, and write the reports.

    Args:
        system: A router from `load`, or a pipeline from `wrap`.
        manifest: The test set.
        output: The results directory. A router's hypotheses that are already there are reused,
            so an interrupted run resumes.
        **options: The keyword arguments of `evaluate_systems`.

    Returns:
        The figures of results.json.

    Raises:
        AgeRouterError: `system` or an option is invalid.
        ManifestError: No row is usable, or the bundle was trained on a test speaker.
    """
    run = evaluate_systems(system, manifest, Path(output), **options)
    return write_results(run.results, run.rows, Path(output))


def evaluate_systems(
    system: Any,
    manifest: str | os.PathLike[str] | Manifest,
    output_directory: Path,
    *,
    language: str | None = None,
    pool_speakers: bool = False,
    context: bool = True,
    every_classifier: bool = True,
    matrix: bool | Sequence[str] = True,
    stock: bool = True,
    allow_seen: bool = False,
    ignore_disfluencies: bool = False,
    tiers: str | Sequence[str] | None = None,
    beside: Mapping[str, str | os.PathLike[str]] | None = None,
    options: Mapping[str, Any] | None = None,
    data: Mapping[str, str] | None = None,
    **decoding: Any,
) -> EvaluationRun:
    """Run and score the systems. Only hypotheses.jsonl is written.

    Args:
        system: A router from `load`, or a pipeline from `wrap`.
        manifest: The test set.
        output_directory: The directory of hypotheses.jsonl.
        language: Overrides each row's language; "auto" detects it.
        pool_speakers: Whether to route each speaker once, on all their clips.
        context: Whether each speaker's clips are routed and decoded together, if the base model
            takes context. If any are, the system `no-context` is added.
        every_classifier: Whether to compare all available classifiers, or only the router's.
        matrix: Whether to force every route on every clip; or the names of the routes to force.
        stock: Whether to add the system `stock`. It is not added if `beside` has one, or if the
            baseline is not the bundle's own model.
        allow_seen: Whether to score speakers that the bundle was trained on.
        ignore_disfluencies: Whether to drop fillers, fragments and repeats before scoring.
        tiers: The tiers of TextGrid and ELAN files that hold speech.
        beside: Files of other recognisers' hypotheses, by name.
        options: The arguments for each call of a wrapped pipeline, or a router's decoding options.
        data: More dataset hashes for results.json.
        **decoding: Further entries of `options`.

    Returns:
        The results without their WER figures, and the scored rows from which those are computed.

    Raises:
        AgeRouterError: `system` or an option is invalid.
        ManifestError: No row is usable, or the bundle was trained on a test speaker.
    """
    require_language_code(language)
    router, transcribe_options = _convert_to_router(system, {**(options or {}), **decoding})
    settings = router.bundle.settings
    external_paths = {name: Path(path) for name, path in (beside or {}).items()}
    protect_inputs(output_directory, *external_paths.values())
    if not isinstance(manifest, Manifest):
        protect_inputs(output_directory, Path(manifest))
        manifest = read_manifest(Path(manifest), settings.age_limits, tiers=tiers)
    for clip in manifest.utterances:
        should_ignore_disfluencies(clip)  # reject an invalid cell before anything is decoded
    problems = manifest.problems
    cautions = _check_data_leakage(router, manifest, allow_seen)
    external_texts = read_system_texts(
        manifest,
        external_paths,
        problems,
        language=parse_language_code(language),
        ignore_disfluencies=ignore_disfluencies,
    )
    _require_unreserved_names(router, list(external_texts))
    output_directory.mkdir(parents=True, exist_ok=True)

    config = EvaluationConfig(
        classifiers=_select_age_classifiers(router, every_classifier),
        language=transcribe_options.language or language,
        decoding=transcribe_options.decoding,
        pool_speakers=pool_speakers,
        context=context and router.takes_context,
        forced_routes=_select_forced_routes(router, matrix),
        stock=stock and router.runs_base_model and STOCK not in external_texts,
        single_turn=router is not system,
    )
    utterance_results = []
    clips = manifest.utterances
    if config.classifiers:
        hypotheses_path = output_directory / HYPOTHESES_FILENAME
        utterance_results = run_systems(router, clips, hypotheses_path, config, problems)
        if not utterance_results:
            raise ManifestError(f"no row is usable; the first error: {problems[0].error}")
        clips = [result.utterance for result in utterance_results]
    texts_by_clip = {}
    for index, clip in enumerate(manifest.utterances):
        texts_by_clip[clip] = {name: texts[index] for name, texts in external_texts.items()}
    rows = _score_utterances(utterance_results, texts_by_clip, config.language, ignore_disfluencies)

    class_reports = {}
    for name in settings.fine_grained_classifiers:
        if every_classifier or name == router.classifier:
            report = score_fine_grained_classes(router, name, clips, problems)
            if report:
                class_reports[name] = report
    if not utterance_results and not class_reports:
        raise ManifestError("the bundle predicts only sex; give a 'sex' column with female or male")

    routes = settings.routes_by_name
    training_seeds = {name: route.tuning.seed for name, route in routes.items() if route.tuning}
    routing_hints = {"groups": router.policy.expected_groups, "pool_speakers": pool_speakers}
    decoding_record = None
    if any(row.systems for row in rows):
        decoding_record = _describe_decoding(system, router, config, utterance_results)
    results = Results(
        seeds={"decoding": SAMPLING_SEED, **training_seeds},
        data={
            **(data or {}),
            **hash_hypotheses(external_texts),
            "test": compute_data_digest(clips),
        },
        weights=[weights.file for weights in settings.weights_files],
        routes={str(group): route.enabled for group, route in settings.group_routes.items()},
        routing=settings.thresholds.model_dump(mode="json") | routing_hints,
        decoding=decoding_record,
        classifiers={
            name: _evaluate_classifier(utterance_results, name, settings.classifiers[name])
            for name in map(str, config.classifiers)
        },
        classes=class_reports,
        cautions=cautions,
        problems=problems,
    )
    return EvaluationRun(results, rows, utterance_results)


def pool_folds(folds: Sequence[EvaluationRun]) -> tuple[Results, list[ScoredUtterance]]:
    """Combine the folds of a cross-validation, which share no test speaker, into one test set.

    Returns:
        The arguments of `write_results`. The rows of `folds` are changed in place, so that they
        have only the systems and classifiers that all folds share.
    """
    first_results = folds[0].results
    rows = [row for fold in folds for row in fold.rows]
    _drop_unshared_systems(rows)
    for row in rows:
        row.decisions = {name: row.decisions[name] for name in first_results.classifiers}

    data = {}
    weights = []
    routes: dict[str, bool] = {}
    enabled_counts: Counter[str] = Counter()
    utterance_results = []
    fold_cautions = []
    problems = []
    for number, fold in enumerate(folds, 1):
        for name, data_digest in fold.results.data.items():
            data[f"{name}, fold {number}"] = data_digest
        for route, is_enabled in fold.results.routes.items():
            routes[route] = routes.get(route, False) or is_enabled
            if is_enabled:
                enabled_counts[route] += 1
        weights += fold.results.weights
        utterance_results += fold.utterance_results
        fold_cautions += fold.results.cautions
        problems += fold.results.problems

    notes = [
        f"Cross-validated in {len(folds)} folds: each speaker is tested once, "
        "by a bundle that never heard them."
    ]
    for route, count in enabled_counts.items():
        notes.append(f"The {route} route was on in {count} of the folds.")
    decoding_record = first_results.decoding
    if decoding_record:
        decoding_record = {key: value for key, value in decoding_record.items() if key != "windows"}
    pooled_fields = {
        "data": data,
        "weights": weights,
        "routes": routes,
        "decoding": decoding_record,
        "classifiers": {
            name: _evaluate_classifier(utterance_results, name)
            for name in first_results.classifiers
        },
        "classes": {},
        "cautions": notes + fold_cautions,
        "problems": list(dict.fromkeys(problems)),
    }
    return first_results.model_copy(update=pooled_fields), rows


def _drop_unshared_systems(rows: Sequence[ScoredUtterance]) -> None:
    scored_rows = [row for row in rows if row.systems]
    if not scored_rows:
        return
    shared_names = [
        name for name in scored_rows[0].systems if all(name in row.systems for row in scored_rows)
    ]
    for row in scored_rows:
        row.systems = {name: row.systems[name] for name in shared_names}


def _convert_to_router(system: Any, options: Mapping[str, Any]) -> tuple[Router, TranscribeOptions]:
    if hasattr(system, "as_router"):
        return system.as_router(options)
    if not isinstance(system, Router):
        raise AgeRouterError(
            "evaluate takes what agerouter.load or agerouter.wrap returns, "
            f"but `system` is a {type(system).__name__}"
        )
    return system, system.parse_options(**parse_decoding_options(options).model_dump())


def _check_data_leakage(router: Router, manifest: Manifest, allow_seen: bool) -> list[str]:
    """Return a caution if the bundle was trained or tuned on a speaker of `manifest`.

    Raises:
        ManifestError: It was trained on one, and `allow_seen` is false.
    """
    hashes = router.bundle.training_data_hashes
    training_speakers = find_seen_speakers(hashes.train, manifest.utterances)
    if training_speakers:
        overlap = f"bundle was trained on {len(training_speakers)} of these speakers"
        if not allow_seen:
            raise ManifestError(
                f"the {overlap}, such as {training_speakers[0]!r}, so its scores would be too "
                "good; leave them out, give different people different ids, or pass --allow-seen"
            )
        return [f"The {overlap}, so these figures flatter it."]
    dev_speakers = find_seen_speakers(hashes.dev, manifest.utterances)
    if dev_speakers:
        return [
            f"The bundle was tuned on {len(dev_speakers)} of these speakers, which flatters it."
        ]
    return []


def _require_unreserved_names(router: Router, system_names: Sequence[str]) -> None:
    reserved_names = {BASELINE_ROUTE, ORACLE, NO_CONTEXT, *CONTROL_ROUTES}
    reserved_names.update(router.bundle.settings.classifiers)
    for name in system_names:
        if name in reserved_names or name.startswith(FORCED_PREFIX):
            raise AgeRouterError(
                f"{name!r} is one of our own systems; give that file another name in --beside"
            )


def _select_forced_routes(router: Router, matrix: bool | Sequence[str]) -> list[str]:
    """Return the names of the routes that `matrix` selects; an unknown one raises BundleError."""
    if isinstance(matrix, bool):
        return list(router.policy.settings.routes_by_name) if matrix else []
    return [router.policy.select_named_route(name).route for name in matrix]


def _select_age_classifiers(router: Router, every_classifier: bool) -> list[str | None]:
    """Return the classifiers to compare that can route, the router's own first."""
    settings = router.bundle.settings
    names = [router.classifier]
    if every_classifier:
        names += [name for name in settings.classifiers if is_classifier_available(name)]
    return [name for name in dict.fromkeys(names) if settings.predicts_age(name)]


def _describe_decoding(
    system: Any,
    router: Router,
    config: EvaluationConfig,
    utterance_results: Sequence[UtteranceResult],
) -> dict[str, Any]:
    """Return `decoding` of results.json: the model, the options and each system's windows."""
    language = config.language or "each row's"
    if config.single_turn:
        return {"by": f"a wrapped {system.__class__.__name__}", "language": language}
    chunk_counts: Counter[tuple[str, bool]] = Counter()
    for result in utterance_results:
        chunk_counts.update(result.chunk_counts)
    windows = {
        name: {"short": chunk_counts[name, True], "full": chunk_counts[name, False]}
        for name, _ in chunk_counts
    }
    settings = router.bundle.settings
    base_model = get_repository_id(settings.base_model)
    general_route = settings.short_clip_route
    return {
        "base_model": base_model if is_hub_id(base_model) else Path(base_model).name,
        **router.models.engine.settings,
        "general_route": bool(general_route and general_route.enabled),
        **config.decoding.model_dump(),
        "language": language,
        "context": config.context if router.takes_context else None,
        "windows": windows,
    }


def _score_utterances(
    utterance_results: Sequence[UtteranceResult],
    external_texts: Mapping[Utterance, Mapping[str, str | None]],
    language: str | None,
    ignore_disfluencies: bool,
) -> list[ScoredUtterance]:
    """Score every system's text, in `language` or else in each row's own."""
    forced_code = None
    if language is not None and language.lower() != AUTO_DETECT:
        forced_code = parse_language_code(language)
    default_code = _find_majority_language(utterance_results)
    rows = []
    for result in utterance_results:
        clip = result.utterance
        texts: dict[str, str | None] = {}
        routes = {}
        for name, transcript in result.transcripts.items():
            texts[name] = transcript.text
            routes[name] = transcript.decision.route
        if result.stock_text is not None:
            texts[STOCK] = result.stock_text
        if result.transcripts:
            texts |= external_texts[clip]
        code = forced_code or parse_language_code(clip.language) or default_code
        row = ScoredUtterance.from_hypotheses(
            clip, code, texts, routes, ignore_disfluencies=ignore_disfluencies
        )
        row.seconds = round(result.duration, 3)
        row.decisions = {name: asdict(decision) for name, decision in result.decisions.items()}
        rows.append(row)
    return rows


def _find_majority_language(utterance_results: Sequence[UtteranceResult]) -> str | None:
    """Return the commonest detected language of the rows that declare none.

    All those rows are scored in it, because detection on a single clip is too unreliable.
    """
    counts: Counter[str] = Counter()
    for result in utterance_results:
        if not result.utterance.language:
            for transcript in result.transcripts.values():
                if transcript.language:
                    counts[transcript.language] += 1
    return max(counts, key=counts.__getitem__, default=None)


def _evaluate_classifier(
    utterance_results: Sequence[UtteranceResult],
    classifier: str,
    entry: ClassifierEntry | None = None,
) -> ClassifierEvaluation:
    """Score the decisions of `classifier` by utterance and by speaker."""
    utterance_predictions = []
    speaker_predictions = {}
    for result in utterance_results:
        clip = result.utterance
        utterance_predictions.append((clip, result.decisions[classifier].group))
        speaker_group = result.speaker_decisions[classifier].group
        speaker_predictions[clip.speaker_key, clip.group] = (clip, speaker_group)
    return ClassifierEvaluation(
        utterances=score_classifier(utterance_predictions),
        speakers=score_classifier(list(speaker_predictions.values())),
        curve=entry.curve if isinstance(entry, SvmEntry) else [],
    )
