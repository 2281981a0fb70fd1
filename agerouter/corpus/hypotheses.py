"""Readers for any recogniser's output: tables, trn files, Kaldi text files and transcripts."""

import json
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from agerouter.corpus.columns import HEADINGS_BY_FIELD, normalize_heading
from agerouter.corpus.layouts import is_manifest
from agerouter.corpus.output_index import read_output_index
from agerouter.corpus.rows import ManifestRow
from agerouter.corpus.tables import read_table
from agerouter.corpus.utterance import format_slice_suffix, split_slice_suffix
from agerouter.errors import ManifestError
from agerouter.formats.registry import list_hypothesis_suffixes, read_hypothesis
from agerouter.formats.text_files import read_lines

UTTERANCES_FILENAME = "utterances.jsonl"  # written by `evaluate` and `score`
KEY_HEADINGS = ("id", *HEADINGS_BY_FIELD["audio"])
HYPOTHESIS_HEADING = re.compile(
    r"(?:asr_|model_)?(?:hyp|hypothes[ie]s|pred|predict(?:ion|ed)s?|recogni[sz]ed|decoded|asr|output)"
    r"(?:_text|_str|_transcript|_transcription)?"
)
REFERENCE_HEADING = re.compile(
    r"(?:ref|reference|(?:ground_)?truth|gold|target)(?:_text|_transcript)?"
)
# The keys that `transcribe --jsonl` writes in addition to the text.
TRANSCRIBE_OUTPUT_KEYS = {
    "group", "probabilities", "route", "reason", "segments", "turns", "language", "error",
}  # fmt: skip


class HypothesisRecord(NamedTuple):
    """One hypothesis from a file, with what identifies its utterance.

    Attributes:
        location: The file and line, for messages.
        name: The utterance's id, or else its path with any slice suffix.
        text: The hypothesis.
        audio: The audio path with any slice suffix, if a table has one.
        source_key: The utterance's key in the output index, if there is one.
        is_from_generic_column: Whether its heading could also be a reference's, like "text".
        is_from_manifest_like_table: Whether, in addition, the table has labels or other text.
    """

    location: str
    name: str
    text: str
    audio: str = ""
    source_key: str = ""
    is_from_generic_column: bool = False
    is_from_manifest_like_table: bool = False


def read_hypotheses(
    path: Path, reference_paths: Container[Path] = ()
) -> dict[str, list[HypothesisRecord]]:
    """Read a recogniser's output.

    Args:
        path: A table, a trn file, a Kaldi text file, one recording's transcript, or a directory
            of transcripts or of evaluation results.
        reference_paths: The resolved paths of reference transcripts, which are never hypotheses.

    Returns:
        The hypotheses by system name. Only evaluation results name their systems; the one system
        of any other input is "".

    Raises:
        ManifestError: If `path` is malformed, is a reference, has no hypotheses, or has two
            different ones for an utterance.
    """
    if path.resolve() in reference_paths:
        raise ManifestError(f"{path}: this is a reference transcript; name the recogniser's file")
    if path.is_dir() and (path / UTTERANCES_FILENAME).is_file() and not any(path.glob("*.txt")):
        path /= UTTERANCES_FILENAME
    if path.is_dir():
        transcript_paths = _list_hypothesis_files(path, reference_paths)
        hypotheses_by_system = {"": _read_transcripts(path, transcript_paths)}
    elif _is_single_transcript(path):
        hypotheses_by_system = {"": _read_transcripts(path.parent, [path])}
    elif is_manifest(path):
        hypotheses_by_system = _read_hypothesis_table(path)
    elif ".trn" in map(str.lower, path.suffixes[-2:]):
        hypotheses_by_system = {"": list(_read_trn(path))}
    else:
        hypotheses_by_system = {"": list(_read_kaldi_text(path))}
    if not any(hypotheses_by_system.values()):
        raise ManifestError(
            f"{path}: no hypotheses; write a line for each, as 'id text', "
            "or name the directory that `transcribe` wrote to"
        )
    return {
        system: _remove_duplicates(hypotheses)
        for system, hypotheses in hypotheses_by_system.items()
    }


def _remove_duplicates(hypotheses: Iterable[HypothesisRecord]) -> list[HypothesisRecord]:
    unique_hypotheses: dict[tuple[str, str], HypothesisRecord] = {}
    for hypothesis in hypotheses:
        first = unique_hypotheses.setdefault((hypothesis.name, hypothesis.audio), hypothesis)
        if first.text != hypothesis.text:
            raise ManifestError(
                f"{hypothesis.location}: {hypothesis.name!r} has two different hypotheses; keep one"
            )
    return list(unique_hypotheses.values())


def _list_hypothesis_files(directory: Path, reference_paths: Container[Path]) -> list[Path]:
    """Return the transcripts in `directory` that are not references, by format priority."""
    paths = []
    for suffix in list_hypothesis_suffixes():
        paths += sorted(directory.rglob(f"[!.]*{suffix}"))
    hypothesis_paths = [path for path in paths if path.resolve() not in reference_paths]
    excluded_paths = set(paths).difference(hypothesis_paths)
    hypothesis_stems = {path.with_suffix("") for path in hypothesis_paths}
    excluded_stems = {path.with_suffix("") for path in excluded_paths}
    if excluded_stems and hypothesis_stems.isdisjoint(excluded_stems):
        raise ManifestError(
            f"{directory}: holds references, like {min(excluded_paths).name}, but no hypothesis "
            "beside them; transcribe into another directory, and name that"
        )
    return hypothesis_paths


def _is_single_transcript(path: Path) -> bool:
    """Return whether `path` is one recording's transcript, and not a list of hypotheses."""
    if path.suffix == ".txt":  # Kaldi text files have this suffix too
        return any(record.get("name") == path.stem for record in read_output_index(path.parent))
    if read_hypothesis(path) is None:
        return False
    if path.suffix == ".json":  # a JSON Lines table with one row has a key that names its recording
        record = json.loads("".join(read_lines(path)))
        return record.keys().isdisjoint(KEY_HEADINGS)
    return True


def _read_transcripts(directory: Path, paths: Iterable[Path]) -> list[HypothesisRecord]:
    """Return each recording's hypothesis from the first of its `paths` under `directory`."""
    source_keys_by_name = {
        record.get("name"): record.get("source", "") for record in read_output_index(directory)
    }
    hypotheses_by_name = {}
    for path in paths:
        name = path.relative_to(directory).with_suffix("").as_posix()
        if name in hypotheses_by_name or not path.is_file():
            continue
        text = read_hypothesis(path)
        if text is not None:
            hypotheses_by_name[name] = HypothesisRecord(
                str(path),
                name,
                " ".join(text.split()),
                source_key=source_keys_by_name.get(name, ""),
            )
    return list(hypotheses_by_name.values())


def _read_hypothesis_table(path: Path) -> dict[str, list[HypothesisRecord]]:
    """Return the hypotheses of a table by system name."""
    if path.name == "hypotheses.jsonl" and "".join(read_lines(path)[:1]).startswith('{"key"'):
        raise ManifestError(
            f"{path}: a cache that names no recording; give the {UTTERANCES_FILENAME} next to it"
        )
    rows = list(_read_successful_rows(path))
    if not rows:
        return {}
    if all(row.cells.get("systems", "").startswith("{") for row in rows):
        return _parse_evaluation_rows(rows)
    heading = _select_hypothesis_heading(rows)
    is_generic = heading in HEADINGS_BY_FIELD["text"] and not HYPOTHESIS_HEADING.fullmatch(heading)
    is_manifest_like = is_generic and _is_manifest_like(rows, heading)
    hypotheses = []
    for row in rows:
        name, audio = _get_name_and_audio(row)
        if heading in row.cells:
            hypothesis = HypothesisRecord(
                row.location,
                name,
                row.cells[heading],
                audio,
                is_from_generic_column=is_generic,
                is_from_manifest_like_table=is_manifest_like,
            )
            hypotheses.append(hypothesis)
    return {"": hypotheses}


def _read_successful_rows(path: Path) -> Iterator[ManifestRow]:
    """Yield rows with normalised headings, except those of failed or skipped recordings."""
    for row in read_table(path, KEY_HEADINGS):
        if isinstance(row, str):
            raise ManifestError(row)
        cells = {normalize_heading(heading): cell.strip() for heading, cell in row.cells.items()}
        if not cells.get("error") and cells.get("skipped") != "true":
            yield row._replace(cells=cells)


def _get_name_and_audio(row: ManifestRow) -> tuple[str, str]:
    """Return the values for `HypothesisRecord.name` and `HypothesisRecord.audio`."""
    audio = _get_cell(row.cells, "audio")
    start = _get_cell(row.cells, "start")
    channel = _get_cell(row.cells, "channel")
    slice_suffix = format_slice_suffix(
        float(start.replace(",", ".")) if re.fullmatch(r"\d+([.,]\d*)?", start) else None,
        int(channel) if channel.isdecimal() else None,
    )
    name = _get_cell(row.cells, "id") or audio + slice_suffix
    if not name:
        raise ManifestError(f"{row.location}: no 'id' or 'audio'; name the recording")
    if audio:
        _, id_suffix = split_slice_suffix(name)
        audio += slice_suffix or id_suffix
    return name, audio


def _get_cell(cells: Mapping[str, str], field_name: str) -> str:
    """Return the first non-empty cell under a heading for `field_name`, or ""."""
    for heading in HEADINGS_BY_FIELD[field_name]:
        if cells.get(heading):
            return cells[heading]
    return ""


def _list_headings(rows: Iterable[ManifestRow]) -> list[str]:
    headings: dict[str, None] = {}
    for row in rows:
        headings |= dict.fromkeys(row.cells)
    return list(headings)


def _select_hypothesis_heading(rows: Sequence[ManifestRow]) -> str:
    headings = _list_headings(rows)
    for preferred_heading in ("pred_text", "hypothesis"):
        if preferred_heading in headings:
            return preferred_heading
    candidates = [heading for heading in headings if HYPOTHESIS_HEADING.fullmatch(heading)]
    if not candidates:
        candidates = [heading for heading in headings if heading in HEADINGS_BY_FIELD["text"]]
    location = rows[0].location
    if not candidates:
        raise ManifestError(f"{location}: no 'text'; put the hypothesis under that name")
    if len(candidates) > 1:
        raise ManifestError(
            f"{location}: both {candidates[0]!r} and {candidates[1]!r} may be the hypothesis; "
            "name the right column 'hypothesis'"
        )
    return candidates[0]


def _is_manifest_like(rows: Sequence[ManifestRow], hypothesis_heading: str) -> bool:
    """Return whether the table has ages or other text, and no explicit reference column."""
    headings = set(_list_headings(rows)) - {hypothesis_heading, *KEY_HEADINGS}
    if "segments" in headings or any(map(REFERENCE_HEADING.fullmatch, headings)):
        return False
    if "age" in headings:
        return True
    for heading in headings - TRANSCRIBE_OUTPUT_KEYS:
        if any(re.search(r"[^\W\d]", row.cells.get(heading, "")) for row in rows):
            return True
    return False


def _parse_evaluation_rows(rows: Iterable[ManifestRow]) -> dict[str, list[HypothesisRecord]]:
    """Return each system's hypotheses from utterances.jsonl, whose "text" is the reference."""
    hypotheses_by_system = defaultdict(list)
    for row in rows:
        try:
            for system, output in json.loads(row.cells["systems"]).items():
                hypothesis = HypothesisRecord(row.location, row.cells["id"], output["text"].strip())
                hypotheses_by_system[system].append(hypothesis)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ManifestError(f"{row.location}: damaged ({error!r}); evaluate again") from None
    return hypotheses_by_system


def _read_located_lines(path: Path) -> Iterator[tuple[str, str]]:
    """Yield the location and the stripped text of each non-empty line."""
    for line_number, line in enumerate(read_lines(path), 1):
        if line.strip():
            yield f"{path}:{line_number}", line.strip()


def _read_kaldi_text(path: Path) -> Iterator[HypothesisRecord]:
    for location, line in _read_located_lines(path):
        name, *words = line.split()
        yield HypothesisRecord(location, name, " ".join(words))


def _read_trn(path: Path) -> Iterator[HypothesisRecord]:
    ids_by_number = _read_trn_ids(path.resolve().parent)
    for location, line in _read_located_lines(path):
        match = re.fullmatch(r"(.*)\(([^()]+)\)", line)
        if match is None:
            raise ManifestError(f"{location}: cannot read {line!r}; write 'the words (id)'")
        name = match[2].strip()
        numbered_id = re.fullmatch(r"s\d+-(\d+)", name)
        if numbered_id:
            name = ids_by_number.get(int(numbered_id[1]), name)
        yield HypothesisRecord(location, name, match[1].strip())


def _read_trn_ids(trn_directory: Path) -> dict[int, str]:
    """Return the utterance ids by row number, if `trn_directory` belongs to evaluation results.

    Our trn files number the scored rows, because sclite restricts the characters of an id.
    """
    utterances_path = trn_directory.parent / UTTERANCES_FILENAME
    if trn_directory.name != "trn" or not utterances_path.is_file():
        return {}
    hypotheses = next(iter(_read_hypothesis_table(utterances_path).values()), [])
    return {number: hypothesis.name for number, hypothesis in enumerate(hypotheses, 1)}
