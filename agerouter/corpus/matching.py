"""Matching of hypotheses to a manifest's utterances."""

import filecmp
import os
import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from agerouter.audio.files import AUDIO_SUFFIXES
from agerouter.corpus.hypotheses import HypothesisRecord
from agerouter.corpus.output_index import OUTPUT_INDEX_FILENAME, compute_source_key
from agerouter.corpus.utterance import Utterance, format_slice_suffix, split_slice_suffix

type PathComponents = tuple[str, ...]  # without "." and "..", and without an audio suffix

# The bounds of the search for the original location of an output directory that was moved.
MAX_PROBED_UTTERANCE_COUNT = 100
MAX_OUTPUT_DEPTH = 7


def match_hypotheses(
    utterances: Sequence[Utterance],
    manifest_directory: Path,
    hypotheses: Sequence[HypothesisRecord],
    hypothesis_path: Path,
) -> list[HypothesisRecord | None]:
    """Match by the output index, then by id, and then by audio path.

    Args:
        utterances: The manifest's utterances.
        manifest_directory: The directory that their audio paths are relative to.
        hypotheses: One system's hypotheses.
        hypothesis_path: The file or directory that `hypotheses` were read from.

    Returns:
        For each utterance its hypothesis, or None if there is none or the match is ambiguous.
    """
    index_matches = _match_by_source_key(utterances, hypotheses, hypothesis_path)
    id_matches = _match_by_id(utterances, hypotheses, hypothesis_path)
    matches = _merge_matches(index_matches, id_matches)
    if None not in matches:
        return matches
    unmatched_hypotheses = _list_unmatched(hypotheses, matches)
    path_matches = _match_by_path(
        utterances, manifest_directory, unmatched_hypotheses, hypothesis_path
    )
    return _merge_matches(matches, path_matches)


def match_full_recordings(
    utterances: Sequence[Utterance],
    matches: Sequence[HypothesisRecord | None],
    manifest_directory: Path,
    hypotheses: Sequence[HypothesisRecord],
    hypothesis_path: Path,
) -> Iterator[tuple[list[int], HypothesisRecord]]:
    """Match hypotheses of full recordings to the utterances that are slices of them.

    Only recordings with no slice in `matches` are considered. A hypothesis of one channel is
    preferred to one of the mix. The other parameters are those of `match_hypotheses`, and
    `matches` is its result.

    Yields:
        The indices of a recording's utterances in order of time, and the recording's hypothesis.
    """
    unmatched_hypotheses = _list_unmatched(hypotheses, matches)
    matched_indices = {index for index, match in enumerate(matches) if match is not None}
    for by_channel in (True, False):
        indices_by_recording = {
            recording: indices
            for recording, indices in _group_slices(utterances, by_channel=by_channel).items()
            if matched_indices.isdisjoint(indices)
        }
        recording_matches = match_hypotheses(
            list(indices_by_recording), manifest_directory, unmatched_hypotheses, hypothesis_path
        )
        for indices, hypothesis in zip(
            indices_by_recording.values(), recording_matches, strict=True
        ):
            if hypothesis:
                matched_indices.update(indices)
                yield sorted(indices, key=lambda index: utterances[index].start or 0), hypothesis


def _group_slices(
    utterances: Sequence[Utterance], *, by_channel: bool
) -> dict[Utterance, list[int]]:
    """Return the indices of the slices of each recording, or of each channel of it."""
    indices_by_recording = defaultdict(list)
    for index, utterance in enumerate(utterances):
        if not utterance.is_slice or (by_channel and utterance.channel is None):
            continue
        channel = utterance.channel if by_channel else None
        name, slice_suffix = split_slice_suffix(utterance.id)
        if not slice_suffix:  # a custom id does not identify the recording
            name = str(utterance.audio)
        recording_id = name + format_slice_suffix(None, channel)
        indices_by_recording[Utterance(recording_id, utterance.audio, channel=channel)].append(
            index
        )
    return indices_by_recording


def _merge_matches(
    matches: Sequence[HypothesisRecord | None], fallbacks: Sequence[HypothesisRecord | None]
) -> list[HypothesisRecord | None]:
    return [match or fallback for match, fallback in zip(matches, fallbacks, strict=True)]


def _list_unmatched(
    hypotheses: Sequence[HypothesisRecord], matches: Sequence[HypothesisRecord | None]
) -> list[HypothesisRecord]:
    matched_hypotheses = set(matches)
    return [hypothesis for hypothesis in hypotheses if hypothesis not in matched_hypotheses]


def _match_by_source_key(
    utterances: Sequence[Utterance], hypotheses: Sequence[HypothesisRecord], hypothesis_path: Path
) -> list[HypothesisRecord | None]:
    hypotheses_by_key = {
        hypothesis.source_key: hypothesis for hypothesis in hypotheses if hypothesis.source_key
    }
    directory = None
    if hypotheses_by_key:
        directory = _infer_output_directory(utterances, hypotheses_by_key, hypothesis_path)
    if directory is None:
        return [None] * len(utterances)
    return [
        hypotheses_by_key.get(compute_source_key(utterance, directory)) for utterance in utterances
    ]


def _infer_output_directory(
    utterances: Sequence[Utterance], source_keys: Container[str], hypothesis_path: Path
) -> Path | None:
    """Return a directory equivalent to the one that `source_keys` were computed for, or None."""
    directory = hypothesis_path.resolve()
    if not directory.is_dir():
        directory = directory.parent
    if any(compute_source_key(utterance, directory) in source_keys for utterance in utterances):
        return directory
    # The outputs were moved. A relative path depends only on the common ancestor and the depth
    # below it, so any name that is not one of the audio's directories serves for each level.
    for utterance in utterances[:MAX_PROBED_UTTERANCE_COUNT]:
        for ancestor in utterance.audio.resolve().parents:
            for depth in range(MAX_OUTPUT_DEPTH + 1):
                directory = ancestor.joinpath(*[OUTPUT_INDEX_FILENAME] * depth)
                if compute_source_key(utterance, directory) in source_keys:
                    return directory
    return None


def _match_by_id(
    utterances: Sequence[Utterance], hypotheses: Sequence[HypothesisRecord], hypothesis_path: Path
) -> list[HypothesisRecord | None]:
    hypotheses_by_name: dict[str, HypothesisRecord | None] = {}
    for hypothesis in hypotheses:
        is_duplicate = hypothesis.name in hypotheses_by_name
        hypotheses_by_name[hypothesis.name] = None if is_duplicate else hypothesis
    matches = []
    for utterance in utterances:
        match = hypotheses_by_name.get(utterance.id)
        id_path, _ = split_slice_suffix(utterance.id)
        is_id_a_path = utterance.audio.name == os.path.basename(id_path)
        is_verifiable = match is not None and (is_id_a_path or bool(match.source_key))
        if match and is_verifiable and _is_other_recording(utterance, match, hypothesis_path):
            match = None
        matches.append(match)
    return matches


def _is_other_recording(
    utterance: Utterance, hypothesis: HypothesisRecord, hypothesis_path: Path
) -> bool:
    """Return whether the files on disk show that `hypothesis` is not of `utterance`."""
    if not (hypothesis.source_key or hypothesis.audio) or not os.path.isfile(utterance.audio):
        return False
    if hypothesis.source_key:
        return True  # otherwise the output index would have matched them
    audio, _ = split_slice_suffix(hypothesis.audio)
    paths = [path for path in (hypothesis_path.parent / audio, Path(audio)) if os.path.isfile(path)]
    return bool(paths) and not any(
        path.samefile(utterance.audio)
        or path.suffix != utterance.audio.suffix  # it may be a conversion
        or filecmp.cmp(path, utterance.audio, shallow=False)
        for path in paths
    )


class _PathCandidate(NamedTuple):
    rank: float  # lower is more reliable
    hypothesis: HypothesisRecord


class _PathIndex:
    """Hypotheses by their audio path and slice suffix.

    One path must be a suffix of the other, so that a/1.wav never matches b/1.wav.
    """

    def __init__(self, hypotheses: Sequence[HypothesisRecord], hypothesis_path: Path) -> None:
        self._by_real_path = defaultdict(list)
        self._by_components = defaultdict(list)
        self._by_trailing_components = defaultdict(list)
        for hypothesis in hypotheses:
            audio, slice_suffix = split_slice_suffix(hypothesis.audio or hypothesis.name)
            components = _split_path(audio)
            self._by_components[components, slice_suffix].append(hypothesis)
            for start in range(len(components)):
                self._by_trailing_components[components[start:], slice_suffix].append(hypothesis)
            possible_paths = (os.path.join(hypothesis_path.parent, audio), audio)
            for real_path in set(map(os.path.realpath, possible_paths)):
                self._by_real_path[real_path, slice_suffix].append(hypothesis)

    def find_candidates(
        self, utterance: Utterance, manifest_directory: Path
    ) -> list[_PathCandidate]:
        """Return the hypotheses that are the only match of `utterance` at some rank, best first."""
        has_audio = utterance.audio != manifest_directory
        if has_audio:
            audio = os.path.abspath(utterance.audio)
            slice_suffix = format_slice_suffix(utterance.start, utterance.channel)
        else:
            audio, slice_suffix = split_slice_suffix(utterance.id)
        components = _split_path(audio)
        root_components = _split_path(os.path.abspath(manifest_directory))
        is_under_root = has_audio and components[: len(root_components)] == root_components
        relative_components = components[len(root_components) :] if is_under_root else components
        # In order: the same file, the same path, a longer path, and ever shorter paths.
        lookups = [
            (0.0, self._by_real_path.get((os.path.realpath(audio), slice_suffix))),
            (1.0, self._by_components.get((relative_components, slice_suffix))),
            (2.0, self._by_trailing_components.get((relative_components, slice_suffix))),
        ]
        for length in range(len(components), 0, -1):
            hypotheses = self._by_components.get((components[-length:], slice_suffix))
            lookups.append((2 + 1 / length, hypotheses))
        if len(components) > 3 and not is_under_root:
            # Another machine's path may have a different root above the same two directories.
            lookups.append((4.0, self._by_trailing_components.get((components[-3:], slice_suffix))))
        return [
            _PathCandidate(rank, hypotheses[0])
            for rank, hypotheses in lookups
            if hypotheses and len(hypotheses) == 1
        ]


def _match_by_path(
    utterances: Sequence[Utterance],
    manifest_directory: Path,
    hypotheses: Sequence[HypothesisRecord],
    hypothesis_path: Path,
) -> list[HypothesisRecord | None]:
    """Match each utterance to its best candidate, unless another utterance matches that as well."""
    path_index = _PathIndex(hypotheses, hypothesis_path)
    best_candidates = []
    rank_counts: dict[HypothesisRecord, Counter[float]] = defaultdict(Counter)
    for utterance in utterances:
        candidates = path_index.find_candidates(utterance, manifest_directory)
        best_candidates.append(candidates[0] if candidates else None)
        for candidate in candidates:
            rank_counts[candidate.hypothesis][candidate.rank] += 1
    matches: list[HypothesisRecord | None] = [None] * len(utterances)
    for index, best_candidate in enumerate(best_candidates):
        if best_candidate is None:
            continue
        rank, hypothesis = best_candidate
        counts = rank_counts[hypothesis]
        is_unique_best = rank == min(counts) and counts[rank] == 1
        if is_unique_best and not _is_other_recording(
            utterances[index], hypothesis, hypothesis_path
        ):
            matches[index] = hypothesis
    return matches


def _split_path(path: str) -> PathComponents:
    stem, suffix = os.path.splitext(path)
    names = re.split(r"[/\\]", stem if suffix.lower() in AUDIO_SUFFIXES else path)
    return tuple(name for name in names if name not in ("", ".", ".."))
