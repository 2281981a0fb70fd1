"""The `inspect`, `run`, `check` and `benchmark` commands."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from agerouter.cli import options
from agerouter.cli.output import (
    print_record,
    print_reports,
    report_evaluation,
    report_input_errors,
)

if TYPE_CHECKING:
    from agerouter.corpus import InputError, Manifest, Utterance


def inspect_manifest(
    manifest: options.ManifestPath,
    bundle: options.BundleName = None,
    jsonl: options.Jsonl = False,
    tiers: options.Tiers = None,
) -> None:
    """Show a manifest's age groups, its used and unused columns, and every error."""
    from agerouter.bundle.store import Bundle
    from agerouter.corpus import read_manifest

    age_limits = Bundle.open(bundle).settings.age_limits if bundle else None
    parsed_manifest = read_manifest(manifest, age_limits, tiers=tiers)
    if jsonl:
        _print_manifest_records(parsed_manifest)
    else:
        _print_manifest_tables(parsed_manifest)
    report_input_errors(parsed_manifest.problems)


def _print_manifest_records(manifest: Manifest) -> None:
    from agerouter.corpus import InputError
    from agerouter.corpus.manifest import serialize_utterance

    for entry in manifest.entries:
        if isinstance(entry, InputError):
            print_record({"audio": entry.audio, "error": entry.error})
        else:
            print_record(serialize_utterance(entry))


def _print_manifest_tables(manifest: Manifest) -> None:
    from agerouter.evaluation.reports.blocks import render_markdown_table
    from agerouter.types.age import AgeGroup

    utterances_by_group: dict[str, list[Utterance]] = {group: [] for group in AgeGroup}
    for utterance in manifest.utterances:
        utterances_by_group.setdefault(utterance.group or "unknown", []).append(utterance)
    group_rows = []
    for group, utterances in utterances_by_group.items():
        texts = [utterance.text for utterance in utterances if utterance.text is not None]
        speakers = {utterance.speaker for utterance in utterances} - {None}
        group_rows.append([group, len(utterances), len(texts), len(speakers)])
    column_rows = [
        [heading, field_name or "not used, but kept as a label"]
        for heading, field_name in manifest.columns.items()
    ]
    print(render_markdown_table(["Group", "Clips", "With text", "Speakers"], group_rows))
    print()
    print(render_markdown_table(["Column", "Read as"], column_rows, labels=2))


def run_recipe_file(
    output: options.OutputDirectory,
    recipe: Annotated[Path, Argument(help="A recipe's directory or file.")] = Path("template"),
    corpora: Annotated[Path | None, Option(help="The directory of the public corpora.")] = None,
    manifest: Annotated[Path | None, Option(help="Your own corpus, to split by speaker.")] = None,
    base_model: Annotated[
        str | None,
        Option(help="Overrides the recipe's base model: parakeet, small, an id or a directory."),
    ] = None,
    tiers: options.Tiers = None,
    device: options.Device = "auto",
) -> None:
    """Train and evaluate a recipe. A second run repeats only the stages that have changed."""
    from agerouter.experiments.recipes import run_experiment
    from agerouter.storage import write_atomically
    from agerouter.training.recipe import TEMPLATE_PATH, read_recipe

    settings = read_recipe(recipe, corpora, manifest, base_model)
    if tiers:
        settings.tiers = tiers
    editable_recipe_path = output / "recipe.toml"
    if not recipe.exists() and not editable_recipe_path.exists():
        write_atomically(editable_recipe_path, TEMPLATE_PATH.read_bytes())
    input_errors: list[InputError] = []
    for report in run_experiment(settings, output, input_errors, device):
        if not isinstance(report, str):  # the test results, which come last
            report_evaluation(report, output / "test")
            return
        print_reports([report])
    report_input_errors(input_errors)


def check_bundle(
    directory: Annotated[Path, Argument(help="The output directory of `agerouter run`.")],
    names: Annotated[
        list[str] | None,
        Argument(
            help="Any of ages, baseline, calls, conversations, cues, degraded, interviewees, "
            "interviews, language, live, long, memory, mixed, monologues, multilingual, precision, "
            "speakers, successive and verbatim; meeting, which is slow; adapt, adapt_texts, "
            "adapt_elderly, classifier and elderly, which train; stock, turbo and fallback, "
            "which download; or all.",
            show_default="those before meeting",
        ),
    ] = None,
    clips: Annotated[
        int, Option(min=1, help="The number of clips by which each check's sample is scaled.")
    ] = 60,
    device: options.Device = "auto",
) -> None:
    """Run further checks on a recipe's bundle, and store each report in DIRECTORY/checks."""
    from agerouter.experiments.checks.registry import run_checks

    print_reports(run_checks(directory, names or [], clips, device))


def benchmark_bundle(
    manifest: Annotated[
        Path, Argument(help="A manifest with English speech and texts; cuda needs none.")
    ],
    names: Annotated[
        list[str] | None,
        Argument(
            help="Any of speed, long, interfaces, server, scaling, exports, wrapping, turbo, "
            "live, endurance, statistics and cuda.",
            show_default="speed",
        ),
    ] = None,
    bundle: options.BundleName = None,
    clips: Annotated[
        int | None,
        Option(min=1, help="The number of short clips to time.", show_default="48; cuda 1024"),
    ] = None,
    minutes: Annotated[float, Option(min=0.01, help="The duration of the long recording.")] = 30,
    threads: Annotated[int, Option(min=1, help="The number of CPU threads.")] = 2,
    device: Annotated[
        str | None,
        Option(help="cpu, cuda or cuda:N.", show_default="cpu; cuda for the cuda benchmark"),
    ] = None,
) -> None:
    """Compare the speed of agerouter and of other libraries that run the same model."""
    from agerouter.experiments.benchmarks.context import CPU_CLIP_COUNT, GPU_CLIP_COUNT
    from agerouter.experiments.benchmarks.registry import run_benchmarks

    if not names:
        # In `agerouter benchmark cuda`, the only argument is a name and not a manifest.
        names = ["cuda"] if str(manifest) == "cuda" else ["speed"]
    if not device:
        device = "cuda" if "cuda" in names else "cpu"
    if not clips:
        clips = CPU_CLIP_COUNT if device == "cpu" else GPU_CLIP_COUNT
    reports = run_benchmarks(
        names,
        manifest,
        bundle=bundle,
        clip_count=clips,
        minutes=minutes,
        thread_count=threads,
        device=device,
    )
    print_reports(reports)
