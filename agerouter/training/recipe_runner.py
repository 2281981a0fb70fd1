"""Run a recipe: split its data, then train and evaluate a bundle for each seed and fold."""

from collections.abc import Generator, Sequence
from dataclasses import replace
from pathlib import Path

from agerouter.bundle.store import Bundle
from agerouter.corpus import InputError, Manifest, Utterance, write_manifest
from agerouter.corpus.hypotheses import read_hypotheses
from agerouter.corpus.splits import compute_data_digest
from agerouter.errors import AgeRouterError
from agerouter.evaluation.compare import score_by_group
from agerouter.evaluation.harness import EvaluationRun, evaluate_systems, pool_folds
from agerouter.evaluation.report_writer import protect_inputs, write_results
from agerouter.evaluation.results import FORCED_PREFIX, Results
from agerouter.evaluation.utterances import ScoredUtterance
from agerouter.languages import require_language_code
from agerouter.pipeline.router import Router
from agerouter.speakers.features import require_classifier
from agerouter.storage import write_atomically
from agerouter.training.corpora import SPLIT_NAMES, Splits, prepare_splits
from agerouter.training.recipe import Recipe
from agerouter.training.recipe_trainer import RecipeTrainer
from agerouter.types.decision import BASELINE_ROUTE


def run_recipe(
    recipe: Recipe, output_directory: Path, problems: list[InputError], device: str = "auto"
) -> Generator[str, None, Results]:
    """Train and evaluate the bundle that `recipe` describes, reusing every unchanged stage.

    Args:
        recipe: The data, classifiers and routes.
        output_directory: Receives the splits, the bundles and the reports.
        problems: Its content is replaced with the input errors of the first seed's run.
        device: "auto", "cpu", "cuda" or "cuda:N".

    Yields:
        The Markdown report of each training stage, when the stage ends.

    Returns:
        The test results of the first seed, pooled over its folds.

    Raises:
        AgeRouterError: If a setting or an input file is invalid.
    """
    validate_recipe(recipe, output_directory)
    wers_by_seed = {}
    # The first seed runs last, because its results summarize those of the other seeds.
    for seed in reversed(dict.fromkeys(recipe.seeds) or [None]):
        is_first_seed = seed is None or seed == recipe.seeds[0]
        seeded_recipe = recipe if seed is None else recipe.copy_with_seed(seed)
        seed_directory = output_directory if is_first_seed else output_directory / f"seed-{seed}"
        results, utterances = yield from _run_folds(seeded_recipe, seed_directory, device)
        if seed is not None:
            wers_by_seed[str(seed)] = _compute_group_wers(utterances)
            results.repeats = dict(reversed(wers_by_seed.items())) if is_first_seed else {}
        results = write_results(
            results, utterances, seed_directory / "test", summary_path=seed_directory / "results.md"
        )
    problems[:] = results.problems
    return results


def validate_recipe(recipe: Recipe, output_directory: Path) -> None:
    """Check the language, classifiers and hypothesis files of `recipe`, before any training.

    Raises:
        AgeRouterError: If one is invalid, or a report in `output_directory` would overwrite it.
    """
    require_language_code(recipe.language)
    for classifier_name in recipe.classifiers:
        require_classifier(classifier_name)
    protect_inputs(output_directory / "test", *recipe.beside.values())
    for path in recipe.beside.values():
        read_hypotheses(path)


def write_splits(
    recipe: Recipe, output_directory: Path, problems: list[InputError], fold_index: int = 0
) -> Splits:
    """Split the data of `recipe`, and write a manifest of each split.

    Args:
        recipe: Names the data, and how to split it.
        output_directory: Receives train.jsonl, dev.jsonl and test.jsonl.
        problems: Receives an error for each row that cannot be used.
        fold_index: The fold that is the test set, if the recipe cross-validates.

    Returns:
        The utterances of each split.

    Raises:
        AgeRouterError: If one of these manifests would overwrite an input.
    """
    split_paths = {(output_directory / f"{name}.jsonl").resolve() for name in SPLIT_NAMES}
    for path in (recipe.manifest, recipe.train, recipe.dev, recipe.test):
        if path and path.resolve() in split_paths:
            raise AgeRouterError(
                f"{path}: a split would overwrite this input; give another output directory"
            )
    splits = prepare_splits(recipe, problems, fold_index)
    for name, utterances in splits.items():
        write_manifest(output_directory / f"{name}.jsonl", utterances)
    return splits


def _run_folds(
    recipe: Recipe, output_directory: Path, device: str
) -> Generator[str, None, tuple[Results, list[ScoredUtterance]]]:
    """Run every fold of one seed, and return the pooled results and scored utterances."""
    if not recipe.folds:
        evaluation = yield from _run_fold(recipe, output_directory, 0, device)
        return evaluation.results, evaluation.rows
    evaluations = []
    for fold_index in range(recipe.folds):
        fold_directory = output_directory / f"fold-{fold_index + 1}"
        evaluation = yield from _run_fold(recipe, fold_directory, fold_index, device)
        evaluations.append(evaluation)
    return pool_folds(evaluations)


def _run_fold(
    recipe: Recipe, output_directory: Path, fold_index: int, device: str
) -> Generator[str, None, EvaluationRun]:
    """Train on one fold, save its bundles, and evaluate them on its test set."""
    problems: list[InputError] = []
    splits = write_splits(recipe, output_directory, problems, fold_index)
    trainer = RecipeTrainer(recipe, splits, output_directory, problems, device)
    reports = []
    for report in trainer.run_stages():
        reports.append(report)
        yield report
    write_atomically(output_directory / "training.md", "\n\n".join(reports) + "\n")
    _save_bundle(trainer.bundle, output_directory / "bundle")
    bundle_with_controls = _save_bundle(
        trainer.bundle.combine_with(*trainer.control_bundles), output_directory / "compared"
    )
    # An invalid row is not in the test split, so it must not count against any test subset.
    entries: list[Utterance | InputError] = [replace(problem, cell=None) for problem in problems]
    entries += splits["test"]
    return evaluate_systems(
        Router(bundle_with_controls, device=device),
        Manifest(entries, path=recipe.manifest or recipe.test or Path()),
        output_directory / "test",
        language="auto" if recipe.detect_language else None,
        matrix=recipe.matrix,
        stock=recipe.stock,
        beside=recipe.beside,
        data={name: compute_data_digest(splits[name]) for name in ("train", "dev")},
    )


def _save_bundle(bundle: Bundle, directory: Path) -> Bundle:
    """Save `bundle` over any previous run's bundle in `directory`, deleting unused weights."""
    saved_bundle = Bundle.open_or_create(directory)
    saved_bundle.settings = bundle.settings
    saved_bundle.file_contents = saved_bundle.file_contents | bundle.file_contents
    saved_bundle.save()
    return saved_bundle


def _compute_group_wers(utterances: Sequence[ScoredUtterance]) -> dict[str, dict[str, float]]:
    """Return the WER by age group and system, without the forced routes."""
    decoded_utterances = [utterance for utterance in utterances if utterance.systems]
    wers = {}
    for group, subset in score_by_group(decoded_utterances).items():
        if subset:
            wers[group] = {
                system: score.wer
                for system, score in subset.get_system_scores(BASELINE_ROUTE).items()
                if not system.startswith(FORCED_PREFIX)
            }
    return wers
