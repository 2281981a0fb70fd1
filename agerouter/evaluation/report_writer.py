"""Write a results directory: `results.json`, `utterances.jsonl` and every report."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import distributions
from pathlib import Path

from agerouter.corpus.hypotheses import UTTERANCES_FILENAME
from agerouter.errors import AgeRouterError
from agerouter.evaluation.cautions import list_cautions
from agerouter.evaluation.compare import (
    compute_misrouting_costs,
    score_breakdowns,
    score_by_corpus,
    score_by_group,
)
from agerouter.evaluation.redaction import redact_input_error, shorten_absolute_ids
from agerouter.evaluation.reports.files import REPORT_FILENAMES, render_reports
from agerouter.evaluation.reports.terminal import render_terminal_summary
from agerouter.evaluation.reports.trn import name_trn_files, render_trn_files
from agerouter.evaluation.results import ALL, FORMAT_VERSION, UNKNOWN, Results, read_results
from agerouter.evaluation.utterances import (
    ScoredUtterance,
    read_scored_utterances,
    serialize_scored_utterances,
)
from agerouter.scoring import NORMALIZER_VERSION
from agerouter.scoring.intervals import BOOTSTRAP_SEED
from agerouter.scoring.normalization import infer_text_language
from agerouter.storage import format_json, lock_path, replace_files

RESULTS_FILENAME = "results.json"
HYPOTHESES_FILENAME = "hypotheses.jsonl"
# The distributions whose versions are recorded, if they are installed.
RECORDED_LIBRARIES = (
    "agerouter", "openai-whisper", "torch", "opensmile", "silero-vad", "av", "scikit-learn",
    "numpy", "jiwer",
)  # fmt: skip


class PrintableResults(Results):
    """Results whose string form is a summary that fits one terminal screen."""

    def __str__(self) -> str:
        return render_terminal_summary(self)


def protect_inputs(output_directory: Path, *input_paths: Path) -> None:
    """Check, before any work, that `write_results` will not overwrite one of `input_paths`.

    Raises:
        AgeRouterError: An input is one of the files that `output_directory` would receive.
    """
    filenames = (RESULTS_FILENAME, UTTERANCES_FILENAME, HYPOTHESES_FILENAME, *REPORT_FILENAMES)
    output_paths = [
        *(output_directory / filename for filename in filenames),
        *output_directory.glob("trn/*.trn"),
        *output_directory.glob("tables/*.tex"),
    ]
    existing_outputs = list(filter(Path.exists, output_paths))
    for path in input_paths:
        if path.is_dir() and (path / RESULTS_FILENAME).exists():
            path = path / UTTERANCES_FILENAME  # the file that is read from a results directory
        if path.exists() and any(map(path.samefile, existing_outputs)):
            raise AgeRouterError(
                f"{path}: the results would overwrite this input; give another output directory"
            )


def write_results(
    metadata: Results,
    utterances: Sequence[ScoredUtterance],
    output_directory: Path,
    *,
    source_directory: Path | None = None,
    summary_path: Path | None = None,
) -> Results:
    """Aggregate `utterances`, and write all the files, or after an error none of them.

    Args:
        metadata: The fields that `utterances` do not determine: the provenance, the input errors
            and the classifiers' scores.
        utterances: Every clip, including those without a reference.
        output_directory: Receives the results and the reports.
        source_directory: The results directory that `utterances` were read from, if any. If it is
            `output_directory`, only the reports are written.
        summary_path: Receives a copy of results.md.

    Returns:
        The complete results, which print as a summary.
    """
    results = _aggregate_results(metadata, utterances)
    redacted_problems = [redact_input_error(problem) for problem in results.problems]
    redacted_results = results.model_copy(update={"problems": redacted_problems})
    redacted_utterances = shorten_absolute_ids(utterances)
    scored_utterances = _select_scored(redacted_utterances)

    contents = render_reports(redacted_results, scored_utterances, output_directory)
    if summary_path:
        contents[summary_path] = contents[output_directory / "results.md"]
    results_path = output_directory / RESULTS_FILENAME
    overwrites_source = (
        source_directory is not None
        and output_directory.exists()
        and output_directory.samefile(source_directory)
    )
    if not overwrites_source:
        utterances_path = output_directory / UTTERANCES_FILENAME
        contents[utterances_path] = serialize_scored_utterances(redacted_utterances)
        contents[results_path] = format_json(redacted_results.model_dump(mode="json"))

    if source_directory and metadata.normaliser != NORMALIZER_VERSION:
        # Only the normaliser that produced the counts gives the words that they were counted on.
        stored_paths = filter(Path.is_file, _list_trn_paths(source_directory))
        trn_files = {path.name: path.read_text(encoding="utf-8") for path in stored_paths}
    else:
        trn_files = render_trn_files(scored_utterances)
    for filename, text in trn_files.items():
        contents[output_directory / "trn" / filename] = text

    with lock_path(results_path):
        deletions = dict.fromkeys(_list_trn_paths(output_directory))
        replace_files(deletions | contents)
    return PrintableResults(**dict(results))


def regenerate_reports(source_directory: Path, output_directory: Path) -> Results:
    """Write the reports of results that any release stored, without decoding or scoring again.

    Args:
        source_directory: Holds `results.json` and `utterances.jsonl`.
        output_directory: Receives the reports. It may be `source_directory`.

    Raises:
        AgeRouterError: One of the two files is damaged, or they are from different runs.
    """
    utterances_path = source_directory / UTTERANCES_FILENAME
    results = read_results(source_directory / RESULTS_FILENAME)
    utterances = read_scored_utterances(utterances_path)
    _require_matching_counts(results, utterances, utterances_path)
    if results.format_version == 1:  # this format does not record the language
        language = infer_text_language(utterance.text or "" for utterance in utterances)
        utterances = [replace(utterance, language=language) for utterance in utterances]
    return write_results(results, utterances, output_directory, source_directory=source_directory)


def _select_scored(utterances: Sequence[ScoredUtterance]) -> list[ScoredUtterance]:
    """Return the utterances that have a reference, and therefore system outputs."""
    return [utterance for utterance in utterances if utterance.systems]


def _aggregate_results(metadata: Results, utterances: Sequence[ScoredUtterance]) -> Results:
    scored = _select_scored(utterances)
    ignored_counts = Counter(item.corpus for item in scored if item.ignore_disfluencies)
    results = metadata.model_copy(
        update={
            "format_version": FORMAT_VERSION,
            "versions": metadata.versions or _get_library_versions(),
            "seeds": metadata.seeds | {"resampling": BOOTSTRAP_SEED},
            "disfluencies_ignored": dict(ignored_counts),
            "groups": score_by_group(scored),
            "corpora": score_by_corpus(scored),
            "breakdowns": score_breakdowns(scored),
            "misrouting": compute_misrouting_costs(scored),
            "clips": len(utterances),
            "clips_without_text": len(utterances) - len(scored),
        }
    )
    _count_excluded_clips(results, utterances)
    results.cautions = list(dict.fromkeys([*metadata.cautions, *list_cautions(results, scored)]))
    return results


def _get_library_versions() -> dict[str, str]:
    versions = {}
    for name in RECORDED_LIBRARIES:
        for distribution in distributions(name=name):
            versions[name] = distribution.version
    return versions


def _count_excluded_clips(results: Results, utterances: Sequence[ScoredUtterance]) -> None:
    """Add each clip that is unreadable or has no reference to `left_out` of its subsets."""
    excluded = [problem.cell for problem in results.problems if problem.cell]
    excluded += [(item.corpus, item.group) for item in utterances if not item.systems]
    for corpus, group in excluded:
        for scores_by_group in (results.groups, results.corpora.get(corpus, {})):
            for key in (group or UNKNOWN, ALL):
                scores = scores_by_group.get(key)
                if scores is not None:
                    scores.left_out += 1


def _list_trn_paths(directory: Path) -> list[Path]:
    """Return the trn files that belong to the results stored in `directory`."""
    try:
        utterances = read_scored_utterances(directory / UTTERANCES_FILENAME)
    except AgeRouterError:  # there are no results yet, or they are damaged
        return []
    return [directory / "trn" / name for name in name_trn_files(_select_scored(utterances))]


def _require_matching_counts(
    results: Results, utterances: Sequence[ScoredUtterance], utterances_path: Path
) -> None:
    total = results.groups.get(ALL)
    expected_word_count = total.words if total else 0
    expected_scored_count = total.clips if total else 0
    expected_clip_count = results.clips or expected_scored_count + results.clips_without_text
    word_count = 0
    for utterance in _select_scored(utterances):
        baseline_output = next(iter(utterance.systems.values()))
        word_count += baseline_output.errors.words
    if len(utterances) != expected_clip_count or word_count != expected_word_count:
        raise AgeRouterError(
            f"{utterances_path}: truncated, or from another run: it has {len(utterances)} clips "
            f"and {word_count} words, but {RESULTS_FILENAME} has {expected_clip_count} and "
            f"{expected_word_count}; copy it again, or evaluate again"
        )
