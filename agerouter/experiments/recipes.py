"""Run a recipe together with the study, paper tables or leaderboard that it asks for."""

from collections.abc import Iterator
from pathlib import Path

from agerouter.corpus import InputError
from agerouter.evaluation.reports.blocks import Block, render_markdown
from agerouter.evaluation.reports.latex import render_latex
from agerouter.evaluation.results import Results
from agerouter.experiments.leaderboard import build_leaderboard
from agerouter.experiments.studies.hamalainen import replicate_hamalainen
from agerouter.experiments.studies.registry import run_study
from agerouter.experiments.studies.study import Study
from agerouter.pipeline.router import load
from agerouter.storage import replace_files
from agerouter.training.corpora import prepare_splits
from agerouter.training.recipe import Recipe
from agerouter.training.recipe_runner import run_recipe, validate_recipe, write_splits


def run_experiment(
    recipe: Recipe, output_directory: Path, problems: list[InputError], device: str = "auto"
) -> Iterator[str | Results]:
    """Run `recipe` as `agerouter run` does.

    Args:
        recipe: With `study`, that study runs instead of training and evaluating a bundle.
        output_directory: Receives the splits, the bundles and the reports.
        problems: Receives an error for each input row that cannot be used.
        device: "auto", "cpu", "cuda" or "cuda:N".

    Yields:
        Each Markdown report when it is complete, and finally the results, which a study lacks.

    Raises:
        AgeRouterError: If a setting or an input file is invalid.
    """
    if recipe.study:
        validate_recipe(recipe, output_directory)
        splits = write_splits(recipe, output_directory, problems)
        blocks = run_study(recipe.study, Study(recipe, splits, device, problems))
        yield _write_report(output_directory, "paper", blocks)
        problems[:] = dict.fromkeys(problems)  # every trial reports the same unreadable files
        return
    results = yield from run_recipe(recipe, output_directory, problems, device)
    if recipe.paper:
        blocks = replicate_hamalainen(prepare_splits(recipe, []), output_directory)
        yield _write_report(output_directory, "paper", blocks)
    if recipe.leaderboard:
        router = load(output_directory / "compared", device=device)
        blocks = build_leaderboard(router, results, prepare_splits(recipe, [])["test"])
        yield _write_report(output_directory, "leaderboard", blocks)
    yield results


def _write_report(output_directory: Path, name: str, blocks: list[Block]) -> str:
    """Write `blocks` to NAME.md and NAME.tex, and return the Markdown."""
    latex_files = render_latex(blocks, output_directory / f"{name}.tex")
    markdown = render_markdown(blocks)
    replace_files(latex_files | {output_directory / f"{name}.md": markdown + "\n"})
    return markdown
