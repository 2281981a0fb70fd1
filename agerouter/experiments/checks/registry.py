"""The checks that `agerouter check` can run."""

import pkgutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from agerouter.errors import AgeRouterError, NoDataError
from agerouter.experiments.checks.context import CheckContext
from agerouter.storage import write_atomically

# Each function takes a CheckContext and returns a report. It is imported only when it runs.
DEFAULT_CHECKS = {
    "ages": "routing:check_child_recall_by_age",
    "calls": "routing:check_telephone_calls",
    "language": "languages:check_language_detection",
    "degraded": "against_stock:check_degraded_speech",
    "mixed": "against_stock:check_mixed_channels",
    "multilingual": "against_stock:check_other_languages",
    "baseline": "recognition:check_baseline_against_openai",
    "precision": "recognition:check_reduced_precision",
    "verbatim": "verbatim:check_verbatim_transcription",
    "cues": "recordings:check_cue_times",
    "long": "recordings:check_long_recordings",
    "conversations": "conversations:check_conversations",
    "speakers": "conversations:check_call_speakers",
    "interviews": "interviews:check_interview_speakers",
    "interviewees": "interviews:check_interviewee_groups",
    "monologues": "monologues:check_single_speakers",
    "live": "speaker_context:check_live_calls",
    "successive": "speaker_context:check_successive_clips",
    "memory": "recordings:check_peak_memory",
}
# These are slow, or train or download models, so they run only when they are named.
OPTIONAL_CHECKS = {
    "classifier": "retraining:check_classifier_ablations",
    "meeting": "monologues:check_diarization_time",
    "stock": "recognition:check_stock_models",
    "turbo": "against_turbo:check_children_against_turbo",
    "elderly": "retraining:cross_validate_elderly_route",
    "fallback": "languages:check_fallback_models",
    "adapt": "adaptation:check_adaptation_with_subtitles",
    "adapt_texts": "adaptation:check_adaptation_with_other_texts",
    "adapt_elderly": "adaptation:check_elderly_adaptation",
}
CHECKS = DEFAULT_CHECKS | OPTIONAL_CHECKS


def run_checks(
    run_directory: Path, names: Sequence[str], clip_count: int, device: str
) -> Iterator[str]:
    """Run checks in order, and write each report to `run_directory`/checks/NAME.md.

    Args:
        run_directory: The output directory of `agerouter run`.
        names: Keys of CHECKS, or "all". If it is empty, DEFAULT_CHECKS run.
        clip_count: The size to which each check's sample is proportional.
        device: "auto", "cpu", "cuda" or "cuda:N".

    Yields:
        The Markdown report of each check, or the reason why it is skipped.

    Raises:
        AgeRouterError: If a name is unknown, or the run's bundle or splits cannot be read.
    """
    unknown_names = set(names) - {*CHECKS, "all"}
    if unknown_names:
        raise AgeRouterError(f"no check {min(unknown_names)!r}; choose from {', '.join(CHECKS)}")
    if "all" in names:
        names = list(CHECKS)
    context = CheckContext(run_directory, clip_count, device)
    for name in names or DEFAULT_CHECKS:
        run_check = pkgutil.resolve_name(f"agerouter.experiments.checks.{CHECKS[name]}")
        try:
            report = run_check(context)
        except NoDataError as error:
            report = f"The {name} check is skipped: {error}."
            context.omissions.clear()
        write_atomically(run_directory / "checks" / f"{name}.md", f"{report}\n")
        yield report
