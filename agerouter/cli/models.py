"""The `export` and `attach` commands, which move models out of and into a bundle."""

import functools
import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from agerouter.cli import options
from agerouter.cli.output import print_result, report_input_errors


def export_model(
    output: options.OutputDirectory,
    export_format: Annotated[str, Option("--format", help="ctranslate2, transformers or openai.")],
    route: Annotated[str, Option(help="baseline, or a route of the bundle.")] = "child",
    bundle: Annotated[
        str | None, Option(help="A bundle directory or a shipped bundle.", show_default="base")
    ] = None,
    base_model: options.BaseModel = None,
) -> None:
    """Write a route as a model that another library loads offline."""
    from agerouter.bundle.export import export_route
    from agerouter.bundle.store import Bundle, get_shipped_bundle_directory
    from agerouter.engines.export import get_export_path

    source_bundle = Bundle.open(bundle or get_shipped_bundle_directory(base_model))
    export_route(source_bundle, route, export_format, output, base_model)
    print_result(get_export_path(output, export_format.lower()))


def attach_model_to_bundle(
    model: Annotated[
        str, Argument(help="A Hugging Face id or directory, a .pt file, or a PEFT LoRA directory.")
    ],
    route: Annotated[str, Option(help="child, adult or elderly.")],
    output: options.OutputDirectory,
    bundle: Annotated[
        str | None, Option(help="The bundle that a new bundle is copied from.", show_default="base")
    ] = None,
    language: Annotated[
        str, Option(help="The model's languages, like en,de; or auto for any.")
    ] = "en",
    dev: Annotated[
        Path | None, Option(help="A manifest on which it must beat the baseline to be enabled.")
    ] = None,
    base_model: Annotated[
        str | None, Option(help="Another Whisper for a new bundle, such as the adapter's base.")
    ] = None,
    tiers: options.Tiers = None,
    device: options.Device = "auto",
) -> None:
    """Add a published fine-tuned model, or your own, to a bundle as a route."""
    from agerouter.bundle.attach import attach_model, open_for_attaching
    from agerouter.corpus import read_manifest
    from agerouter.training.adapters import validate_attached_model
    from agerouter.training.reports import format_route_report

    target_bundle = open_for_attaching(output, bundle, base_model)
    input_errors = []
    validate_route = None
    if dev:
        manifest = read_manifest(dev, target_bundle.settings.age_limits, tiers=tiers)
        input_errors = manifest.problems
        validate_route = functools.partial(
            validate_attached_model, manifest.utterances, input_errors
        )
    languages = re.findall(r"[^,;\s]+", language)
    attached_route = attach_model(
        target_bundle,
        route,
        model,
        languages,
        validate_route=validate_route,
        base_model=base_model,
        device=device,
    )
    print_result(format_route_report(route.lower(), attached_route))
    report_input_errors(input_errors)
