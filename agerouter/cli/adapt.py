"""The `adapt` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from agerouter.cli import options
from agerouter.cli.output import print_note, print_result, report_input_errors
from agerouter.errors import ManifestError
from agerouter.languages import require_language_code


def adapt_to_speakers(
    recordings: Annotated[
        list[Path],
        Argument(help="Directories, manifests or files. A transcript may be stored next to each."),
    ],
    output: Annotated[Path, Option("--output", "-o", help="The directory for the new bundle.")],
    bundle: Annotated[
        str | None, Option(help="The bundle to start from.", show_default="parakeet, for English")
    ] = None,
    group: Annotated[
        str | None,
        Option("--group", "--age", help="The speakers: child, adult, elderly, or an age in years."),
    ] = None,
    language: options.Language = None,
    teacher: Annotated[
        str | None, Option(help="The bundle or Whisper that labels recordings with no transcript.")
    ] = None,
    tiers: options.Tiers = None,
    base_model: options.BaseModel = None,
    device: options.Device = "auto",
) -> None:
    """Train a bundle that recognises your own speakers better. Run it again to resume."""
    from agerouter.bundle.store import Bundle
    from agerouter.corpus import read_manifest
    from agerouter.training.adapt import AdaptationOptions, adapt_bundle
    from agerouter.training.reports import format_adaptation_report
    from agerouter.types.age import AgeGroup

    age_limits = Bundle.open(bundle).settings.age_limits
    age_group = age_limits.parse_age_or_group(group) if group else None
    if age_group == AgeGroup.TEEN:  # teenagers have no route
        age_group = AgeGroup.ADULT
    utterances_by_audio = {}
    input_errors = []
    for path in recordings:
        manifest = read_manifest(path, age_limits, tiers=tiers)
        input_errors += manifest.problems
        for utterance in manifest.utterances:
            utterances_by_audio[utterance.audio_key] = utterance
    if not utterances_by_audio:
        raise ManifestError(f"no recording can be used; the first error: {input_errors[0].error}")
    adaptation_options = AdaptationOptions(
        output_directory=output,
        bundle=bundle,
        group=age_group,
        language=require_language_code(language),
        teacher=teacher,
        base_model=base_model,
        device=device,
        problems=input_errors,
    )
    result = adapt_bundle(list(utterances_by_audio.values()), adaptation_options)
    for exclusion in result.labels.excluded:
        print_note(f"left out: {exclusion.error}")
    print_result(format_adaptation_report(result, output))
    report_input_errors(input_errors)
