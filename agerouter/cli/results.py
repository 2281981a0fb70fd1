"""The `evaluate`, `score` and `report` commands."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

import agerouter
from agerouter.cli import options
from agerouter.cli.output import print_report_path, print_result, report_evaluation
from agerouter.cli.whisper_options import add_decoding_options
from agerouter.parallel import cluster

IgnoreDisfluencies = Annotated[
    bool,
    Option(
        "--ignore-disfluencies",
        help="Remove fillers, fragments and immediate repeats from references and hypotheses.",
    ),
]


@add_decoding_options
def evaluate_bundle(
    manifest: options.ManifestPath,
    output: options.OutputDirectory,
    bundle: options.BundleName = None,
    language: Annotated[
        str | None,
        Option(help="A language like en, or auto to detect it. By default each row's, or auto."),
    ] = None,
    classifier: Annotated[
        str | None, Option(help="Evaluate only this one of the bundle's classifiers.")
    ] = None,
    groups: options.Groups = None,
    pool_speakers: Annotated[
        bool, Option("--pool-speakers", help="Route each speaker on all their clips.")
    ] = False,
    context: options.Context = True,
    matrix: Annotated[bool, Option(help="Also run every route on every group.")] = True,
    stock: Annotated[bool, Option(help="Also run the base model as its own library does.")] = True,
    allow_seen: Annotated[
        bool, Option("--allow-seen", help="Score even speakers that the bundle was trained on.")
    ] = False,
    base_model: options.BaseModel = None,
    fallback_model: options.FallbackModel = None,
    device: options.Device = "auto",
    full_window: options.FullWindow = False,
    scheduler: options.SchedulerAddress = None,
    ignore_disfluencies: IgnoreDisfluencies = False,
    tiers: options.Tiers = None,
    other_systems: Annotated[
        list[str] | None,
        Option(
            "--beside",
            metavar="NAME=FILE",
            help="Another recogniser's hypotheses, to compare with.",
        ),
    ] = None,
    **decoding: Any,
) -> None:
    """Compare baseline, oracle and automatic routing by WER. Run it again to resume."""
    router = agerouter.load(
        bundle,
        device=device,
        classifier=classifier,
        base_model=base_model,
        groups=groups,
        short_windows=not full_window,
        fallback_model=fallback_model,
    )
    with cluster(scheduler):
        results = agerouter.evaluate(
            router,
            manifest,
            output,
            language=language,
            pool_speakers=pool_speakers,
            context=context,
            every_classifier=not classifier,
            matrix=matrix,
            allow_seen=allow_seen,
            ignore_disfluencies=ignore_disfluencies,
            beside=_parse_hypothesis_paths(other_systems or []),
            tiers=tiers,
            stock=stock,
            **decoding,
        )
    report_evaluation(results, output)


def score_hypotheses(
    manifest: options.ManifestPath,
    hypotheses: Annotated[
        list[str], Argument(help="A file or NAME=FILE for each system. The first is the baseline.")
    ],
    output: options.OutputDirectory,
    language: Annotated[str | None, Option(help="Overrides each row's language.")] = None,
    bundle: Annotated[str | None, Option(help="Take the age limits from this bundle.")] = None,
    ignore_disfluencies: IgnoreDisfluencies = False,
    tiers: options.Tiers = None,
) -> None:
    """Score any recogniser's hypotheses by age group, with no model and no audio."""
    from agerouter.bundle.store import Bundle
    from agerouter.evaluation.score import score_files

    age_limits = Bundle.open(bundle).settings.age_limits if bundle else None
    results = score_files(
        manifest,
        _parse_hypothesis_paths(hypotheses),
        output,
        language,
        limits=age_limits,
        ignore_disfluencies=ignore_disfluencies,
        tiers=tiers,
    )
    report_evaluation(results, output)


def write_reports(
    results: Annotated[
        Path, Argument(help="The output directory of `run`, `evaluate` or `score`.")
    ],
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="The directory to write to.", show_default="the same"),
    ] = None,
) -> None:
    """Write every report again from stored results."""
    from agerouter.evaluation.report_writer import RESULTS_FILENAME, regenerate_reports

    results_directory = results.parent if results.is_file() else results
    test_directory = results_directory / "test"  # where `run` stores its results
    has_results = (results_directory / RESULTS_FILENAME).exists()
    if not has_results and (test_directory / RESULTS_FILENAME).exists():
        results_directory = test_directory
    output_directory = output or results_directory
    print_result(regenerate_reports(results_directory, output_directory))
    print_report_path(output_directory)


def _parse_hypothesis_paths(arguments: Sequence[str]) -> dict[str, Path]:
    """Map each system's name to its path, from arguments of the form NAME=FILE or FILE."""
    paths: dict[str, Path] = {}
    for argument in arguments:
        name, separator, path = argument.partition("=")
        if not separator or os.path.exists(argument):
            name = Path(argument).resolve().stem
            path = argument
        if name in paths:
            raise BadParameter(f"two systems are called {name!r}; name each, as NAME=FILE")
        paths[name] = Path(path)
    return paths
