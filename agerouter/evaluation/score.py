"""Score any recogniser's hypothesis files against a manifest. No model is loaded."""

import os
import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from agerouter.corpus import InputError, Manifest, Utterance, read_manifest
from agerouter.corpus.hypotheses import HypothesisRecord, read_hypotheses
from agerouter.corpus.matching import match_full_recordings, match_hypotheses
from agerouter.corpus.output_index import OUTPUT_INDEX_FILENAME
from agerouter.errors import AgeRouterError, ManifestError
from agerouter.evaluation.report_writer import protect_inputs, write_results
from agerouter.evaluation.results import Results
from agerouter.evaluation.utterances import ScoredUtterance
from agerouter.languages import AUTO_DETECT, parse_language_code
from agerouter.scoring.counts import should_ignore_disfluencies
from agerouter.scoring.normalization import infer_text_language
from agerouter.scoring.segmentation import split_hypothesis
from agerouter.storage import compute_digest
from agerouter.types.age import AgeLimits

# A column that equals this fraction of the references, word for word, may be a copy of them.
MIN_COPIED_FRACTION = 0.9
MIN_UNCOVERED_WORDS = 30  # this many insertions in one line suggest speech outside the reference
HASH_LENGTH = 16  # in hexadecimal digits

type SystemTexts = dict[str, list[str | None]]  # by system, each clip's hypothesis or None
type HypothesisMatch = tuple[Utterance, HypothesisRecord]


def score_files(
    manifest_path: Path,
    hypothesis_paths: Mapping[str, Path],
    output_directory: Path,
    language: str | None = None,
    *,
    limits: AgeLimits | None = None,
    ignore_disfluencies: bool = False,
    tiers: str | None = None,
) -> Results:
    """Score hypothesis files, and write the results and reports.

    Args:
        manifest_path: The manifest, transcript or directory that has the references.
        hypothesis_paths: Each system's file or directory, by name. The first is the baseline.
            If one lacks a clip, that clip's words count as deleted.
        output_directory: Receives the results and the reports.
        language: The language to normalise all texts by. By default it is each row's, or else is
            inferred from the references.
        limits: The ages at which the groups end.
        ignore_disfluencies: Ignore fillers, fragments and repeats in every row.
        tiers: The tiers of a TextGrid or ELAN reference that hold speech.

    Raises:
        AgeRouterError: `language` is unknown, or an output would overwrite an input.
        ManifestError: No row has a reference, or a hypothesis file is unusable.
    """
    protect_inputs(output_directory, manifest_path, *hypothesis_paths.values())
    language_code = parse_language_code(language)
    if language and not language_code and language.lower() != AUTO_DETECT:
        raise AgeRouterError(
            f"unknown language {language!r}; give a code or name, like en or German"
        )
    manifest = read_manifest(manifest_path, limits, with_audio=False, tiers=tiers)
    clips = manifest.utterances
    problems = manifest.problems
    if all(clip.text is None for clip in clips):
        cause = problems[0].error if problems else "`agerouter inspect` shows why"
        raise ManifestError(f"{manifest_path}: no row has a text; {cause}")

    inferred_language = infer_text_language(
        clip.text or "" for clip in clips if not parse_language_code(clip.language)
    )
    system_texts = read_system_texts(
        manifest,
        hypothesis_paths,
        problems,
        language=language_code,
        ignore_disfluencies=ignore_disfluencies,
    )
    utterances = []
    for index, clip in enumerate(clips):
        hypotheses = {}
        if clip.text is not None:
            hypotheses = {system: texts[index] for system, texts in system_texts.items()}
        clip_language = language_code or parse_language_code(clip.language) or inferred_language
        utterance = ScoredUtterance.from_hypotheses(
            clip, clip_language, hypotheses, {}, ignore_disfluencies=ignore_disfluencies
        )
        utterance.seconds = clip.declared_duration
        utterances.append(utterance)

    hashes = hash_hypotheses(system_texts)
    references = [(clip.text, clip.speaker, clip.group) for clip in clips]
    hashes["references"] = compute_digest(references)[:HASH_LENGTH]
    metadata = Results(baseline=next(iter(system_texts)), data=hashes, problems=problems)
    return write_results(metadata, utterances, output_directory)


def read_system_texts(
    manifest: Manifest,
    hypothesis_paths: Mapping[str, Path],
    problems: list[InputError],
    *,
    language: str | None = None,
    ignore_disfluencies: bool = False,
) -> SystemTexts:
    """Return each system's hypothesis for each utterance of `manifest`.

    The hypothesis of a full recording is divided among that recording's reference lines.

    Args:
        manifest: The references.
        hypothesis_paths: Each system's file or directory, by name.
        problems: Receives an error about missing hypotheses, or speech that no reference covers.
        language: The language whose normaliser is used to divide a hypothesis.
        ignore_disfluencies: Whether that normaliser removes fillers, fragments and repeats.

    Raises:
        ManifestError: A file matches no row, or appears to be a copy of the references.
    """
    clips = manifest.utterances
    root = manifest.path if manifest.path.is_dir() else manifest.path.parent
    system_texts = {}
    for system, path, records in _iterate_systems(hypothesis_paths, manifest.transcript_paths):
        matched_records = match_hypotheses(clips, root, records, path)
        for indices, record in match_full_recordings(clips, matched_records, root, records, path):
            lines = [clips[index] for index in indices]
            line_texts = _split_recording_hypothesis(
                lines, record, language, ignore_disfluencies, problems
            )
            for index, text in zip(indices, line_texts, strict=True):
                matched_records[index] = record._replace(text=text)

        matches = []
        unmatched_clips = []
        for clip, matched_record in zip(clips, matched_records, strict=True):
            if clip.text is None:
                continue
            if matched_record is None:
                unmatched_clips.append(clip)
            else:
                matches.append((clip, matched_record))
        if not matches:
            raise ManifestError(_describe_mismatch(path, records[0], unmatched_clips[0]))
        _reject_reference_column(matches, records[0], path, manifest.path)
        if unmatched_clips:
            message = (
                f"{path}: no hypothesis for {len(unmatched_clips)} row(s), such as "
                f"{unmatched_clips[0].id!r}, so their words count as deleted; add them, or remove "
                "them from the manifest"
            )
            problems.append(InputError(None, message))
        _reject_converted_references(matches, manifest.transcript_paths)
        system_texts[system] = [record.text if record else None for record in matched_records]
    return system_texts


def hash_hypotheses(system_texts: SystemTexts) -> dict[str, str]:
    """Return a hash of each system's hypotheses, for the `data` field of the results."""
    hashes = {}
    for system, texts in system_texts.items():
        digest = compute_digest([text or "" for text in texts])
        hashes[f"hypotheses of {system}"] = digest[:HASH_LENGTH]
    return hashes


def _iterate_systems(
    hypothesis_paths: Mapping[str, Path], reference_paths: Container[Path]
) -> Iterator[tuple[str, Path, list[HypothesisRecord]]]:
    """Yield each system's name, path and records.

    A results directory holds several systems. They keep their names, prefixed by the directory's
    name if there are other paths.
    """
    for path_name, path in hypothesis_paths.items():
        records_by_system = read_hypotheses(path, reference_paths)
        for system, records in records_by_system.items():
            if len(records_by_system) == 1:
                yield path_name, path, records
            elif len(hypothesis_paths) == 1:
                yield system, path, records
            else:
                yield f"{path_name}: {system}", path, records


def _split_recording_hypothesis(
    lines: Sequence[Utterance],
    record: HypothesisRecord,
    language: str | None,
    ignore_disfluencies: bool,
    problems: list[InputError],
) -> list[str]:
    """Divide the text of `record` among `lines`, and report speech that they do not cover."""
    references = [line.text for line in lines]
    language = language or parse_language_code(lines[0].language)
    language = language or infer_text_language(filter(None, references))
    ignore_disfluencies = ignore_disfluencies or should_ignore_disfluencies(lines[0])
    line_texts = split_hypothesis(
        references, record.text, language, ignore_disfluencies=ignore_disfluencies
    )
    for line, text in zip(lines, line_texts, strict=True):
        extra_word_count = len(_split_words(text)) - len(_split_words(line.text))
        if line.text is not None and extra_word_count >= MIN_UNCOVERED_WORDS:
            message = (
                f"{record.location}: {extra_word_count} words next to {line.id!r} are in no line "
                "of the reference, and count as insertions; if that speech is not transcribed, "
                "add a line '[inaudible]' for it"
            )
            problems.append(InputError(None, message))
    return line_texts


def _describe_mismatch(path: Path, record: HypothesisRecord, clip: Utterance) -> str:
    """Return the error for a file that matches no row, with `record` and `clip` as examples."""
    remedy = "name each hypothesis by its row's id or audio path"
    if record.source_key:
        remedy = (
            f"{OUTPUT_INDEX_FILENAME} there says that they are of other recordings: "
            "delete it if they are not"
        )
    return (
        f"{path}: none of its names, like {record.audio or record.name!r}, is clearly a row of "
        f"the manifest, like {clip.id!r}; {remedy}"
    )


def _reject_reference_column(
    matches: Sequence[HypothesisMatch],
    first_record: HypothesisRecord,
    path: Path,
    manifest_path: Path,
) -> None:
    """Raise ManifestError if the hypotheses were read from an ambiguous column of references."""
    is_ambiguous = first_record.is_from_manifest_like_table or (
        first_record.is_from_generic_column and path.samefile(manifest_path)
    )
    if not is_ambiguous:
        return
    identical_matches = list(filter(_has_identical_words, matches))
    if len(identical_matches) >= MIN_COPIED_FRACTION * len(matches):
        raise ManifestError(
            f"{path}: its text is the reference's; name the recogniser's column 'hypothesis'"
        )


def _reject_converted_references(
    matches: Sequence[HypothesisMatch], reference_paths: Iterable[Path]
) -> None:
    """Raise ManifestError if a reference is a hypothesis file of the same stem, reformatted."""
    reference_stems = {path.with_suffix("") for path in reference_paths}
    if not reference_stems:
        return
    matches_by_location: dict[str, list[HypothesisMatch]] = {}
    for clip, record in matches:
        # The output index already distinguishes our uncorrected transcripts from references.
        if clip.text and not record.source_key:
            matches_by_location.setdefault(record.location, []).append((clip, record))
    for location, file_matches in matches_by_location.items():
        if not all(map(_has_identical_words, file_matches)):
            continue
        if os.path.isfile(location) and Path(location).resolve().with_suffix("") in reference_stems:
            raise ManifestError(
                f"{location}: the transcript beside it has the same words, so it may be the "
                "recogniser's too; move the hypotheses into another directory"
            )


def _has_identical_words(match: HypothesisMatch) -> bool:
    clip, record = match
    return _split_words(clip.text) == _split_words(record.text)


def _split_words(text: str | None) -> list[str]:
    return re.findall(r"\w+", (text or "").casefold())
