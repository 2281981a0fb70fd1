"""Selection of the tiers that hold speech, for TextGrid and ELAN files."""

import bisect
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from agerouter.errors import ManifestError
from agerouter.formats.lines import TranscriptLine, TranscriptSource, complete_times

MAX_WORD_PAUSE = 0.3  # seconds, within a line that is joined from single words
MAX_LINE_SECONDS = 15.0
MIN_OVERLAP_RATIO = 0.8  # of two tiers' words or times, for one to repeat or to annotate the other
SILENCE_LABELS = ("", "sil", "sp", "<p:>", "<sil>", "<eps>")

# The tiers that `transcribe` writes are named by the speaker and one of these.
UTTERANCE_TIER_SUFFIX = " - utterances"
WORD_TIER_SUFFIX = " - word times"

SPEECH_NAME = re.compile(
    r"\b(?:words?|text|tx|utt|utterances?|sentences?|phrases?|transcript\w*|ort(?: mau)?|"
    r"ortho(?:graph\w*)?|speech|default|ipus?)\b",
    re.IGNORECASE,
)
SPEAKER_NAME = re.compile(r"speakers?|talker|who", re.IGNORECASE)
ANNOTATION_NAME = re.compile(
    r"\b(?:phones?|phonemes?|phonetics?|phonemic|phonology|syllables?|segments|tones?|gloss(?:es)?|"
    r"morph(?:s|emes?|ology)?|translations?|comments?|notes?|gestures?|gaze|events?|noises?|"
    r"silences?|emotions?|activit(?:y|ies)|actions?|codes?|coding|errors?|speech acts?|"
    r"word times)\b",
    re.IGNORECASE,
)
# Abbreviations of Toolbox, CHAT and MAUS. Capitalised, like "Mau" or "Kan", they are names.
ANNOTATION_CODES = (
    "mau", "kan", "mas", "pos", "ps", "ge", "gl", "mb", "mor", "gra", "ft", "fe", "ref", "ipa",
    "pho", "phon", "syll", "com", "act",
)  # fmt: skip


@dataclass(frozen=True, eq=False)
class Tier:
    """A named sequence of annotations. Only ELAN has participants and parent tiers."""

    name: str
    lines: list[TranscriptLine]
    participant: str = ""
    parent_name: str = ""

    @property
    def kind_name(self) -> str:
        """The part of the name that may say what the tier holds."""
        is_written_tier = self.name.endswith(UTTERANCE_TIER_SUFFIX)  # any word may be a name there
        return UTTERANCE_TIER_SUFFIX if is_written_tier else self.name

    @property
    def name_words(self) -> str:
        return " ".join(re.findall(r"[^\W_]+", self.kind_name))

    @property
    def has_speech_name(self) -> bool:
        return bool(SPEECH_NAME.search(self.name_words)) and not self.has_annotation_name

    @property
    def has_annotation_name(self) -> bool:
        name = self.name_words
        return bool(ANNOTATION_NAME.search(name) or SPEAKER_NAME.fullmatch(name))

    @property
    def has_code_name(self) -> bool:
        """Whether the name, before any "@speaker", has an abbreviation for annotations."""
        name = self.kind_name.partition("@")[0].replace("_", " ")
        words = re.findall(r"\w+", re.sub(r"(?i)\bort.mau\b", "", name))
        return any(word.lower() in ANNOTATION_CODES and not word.istitle() for word in words)

    @property
    def speaker(self) -> str:
        """The participant, or else the name without its word for speech."""
        if self.kind_name != self.name:
            return self.participant or self.name.removesuffix(self.kind_name)
        name = self.name.replace("_", " ")
        return self.participant or SPEECH_NAME.sub("", re.sub(r"(?i)-mau", "", name)).strip(" -@:.")


def select_speech(source: TranscriptSource, tiers: Sequence[Tier]) -> list[TranscriptLine]:
    """Return the lines of the speech tiers in order of time, each with its speaker.

    Args:
        source: The file, with the tier names that the user requested, if any. The names of
            `tiers` are added to its `seen_tier_names`.
        tiers: All tiers of the file.

    Raises:
        ManifestError: If no requested tier exists, or it is ambiguous which tiers hold speech.
    """
    tier_names = ", ".join(repr(tier.name) for tier in tiers)
    requested_names = {name.casefold() for name in source.tier_names}
    source.seen_tier_names.update(tier.name.strip().casefold() for tier in tiers)
    if requested_names and requested_names.isdisjoint(source.seen_tier_names):
        raise ManifestError(f"{source.path}: has none of the --tiers; its tiers are {tier_names}")
    tiers = [tier for tier in map(_remove_silences, tiers) if tier.lines]
    if requested_names:
        candidates = [tier for tier in tiers if tier.name.strip().casefold() in requested_names]
    else:
        candidates = _find_speech_tiers(source, tiers)
    if tiers and not candidates and not requested_names:
        raise ManifestError(
            f"{source.path}: none of the tiers {tier_names} is named as speech; "
            "name those that are with --tiers"
        )
    speaker_tier = next((tier for tier in tiers if SPEAKER_NAME.fullmatch(tier.name_words)), None)
    lines = []
    for speaker, speaker_tiers in _group_by_speaker(candidates).items():
        for tier in _remove_repeated_tiers(source, speaker_tiers):
            tier_lines = [replace(line, speaker=speaker or None) for line in tier.lines]
            if speaker_tier and not speaker:
                tier_lines = _copy_speakers(speaker_tier, tier_lines)
            lines += _join_words(tier_lines)
    return sorted(lines, key=lambda line: line.start or 0)


def _remove_silences(tier: Tier) -> Tier:
    lines = [line for line in tier.lines if line.text.strip() not in SILENCE_LABELS]
    return replace(tier, lines=complete_times(lines))


def _find_speech_tiers(source: TranscriptSource, tiers: Sequence[Tier]) -> list[Tier]:
    """Select by name, and by times where a name could be a speaker's or an annotation's."""
    candidates = [tier for tier in tiers if not tier.has_annotation_name]
    # A name like "MOR" or "ge" is an abbreviation only where there is speech to annotate.
    uncoded_tiers = [tier for tier in candidates if not tier.has_code_name]
    for tier in candidates:
        if tier.has_code_name and _measure_overlap(tier, uncoded_tiers) < 0.5:
            raise _create_ambiguity_error(source, tier, tiers)
    # A dependent tier annotates its parent, unless the parent only numbers the utterances.
    parent_names = {tier.name for tier in uncoded_tiers}
    candidates = [
        tier
        for tier in uncoded_tiers
        if tier.parent_name not in parent_names
        or (tier.has_speech_name and _has_multiword_line(tier.lines))
    ]
    named_tiers = [tier for tier in candidates if tier.has_speech_name]
    candidates = [
        tier
        for tier in candidates
        if tier.has_speech_name or not any(_is_annotation_of(tier, other) for other in named_tiers)
    ]
    has_shared_tier = any(not tier.speaker for tier in named_tiers)
    for tier in candidates:
        if tier.has_speech_name or tier.participant:
            continue
        other_tiers = [other for other in candidates if other.speaker != tier.speaker]
        is_simultaneous = _measure_overlap(tier, other_tiers) >= MIN_OVERLAP_RATIO or any(
            _measure_overlap(other, [tier]) >= MIN_OVERLAP_RATIO for other in other_tiers
        )
        if has_shared_tier or is_simultaneous:
            raise _create_ambiguity_error(source, tier, tiers)
    return candidates


def _is_annotation_of(tier: Tier, speech_tier: Tier) -> bool:
    """Return whether `tier`, whose name is uninformative, accompanies `speech_tier`."""
    if tier.participant and speech_tier.participant:
        return tier.participant == speech_tier.participant
    if tier.speaker == speech_tier.speaker:  # "Ann" may be the sentences of "Ann - words"
        return False
    spans = {(line.start, line.end) for line in speech_tier.lines}
    aligned_lines = [line for line in tier.lines if (line.start, line.end) in spans]
    return len(aligned_lines) >= MIN_OVERLAP_RATIO * len(tier.lines)


def _measure_overlap(tier: Tier, other_tiers: Sequence[Tier]) -> float:
    """Return the fraction of the tier's lines whose midpoint is within a line of `other_tiers`."""
    other_lines = itertools.chain.from_iterable(other.lines for other in other_tiers)
    spans = sorted((line.start or 0, line.end or 0) for line in other_lines)
    starts = [start for start, _ in spans]
    latest_ends = [-1.0, *itertools.accumulate((end for _, end in spans), max)]
    overlapping_count = 0
    for line in tier.lines:
        if latest_ends[bisect.bisect(starts, line.midpoint)] >= line.midpoint:
            overlapping_count += 1
    return overlapping_count / len(tier.lines)


def _group_by_speaker(tiers: Sequence[Tier]) -> dict[str, list[Tier]]:
    """Return the tiers by speaker. Tiers that share a name are different, numbered speakers."""
    name_counts = Counter(tier.name for tier in tiers)
    numbers: Counter[str] = Counter()
    tiers_by_speaker = defaultdict(list)
    for tier in tiers:
        speaker = tier.speaker
        if name_counts[tier.name] > 1 and not speaker:
            numbers[tier.name] += 1
            speaker = f"speaker {numbers[tier.name]}"
        tiers_by_speaker[speaker].append(tier)
    return tiers_by_speaker


def _remove_repeated_tiers(source: TranscriptSource, tiers: Sequence[Tier]) -> list[Tier]:
    """Among one speaker's tiers with the same words, keep the one with the longest lines."""
    from rapidfuzz.distance import Indel

    distinct_tiers: list[Tier] = []
    for tier in sorted(tiers, key=lambda tier: len(tier.lines)):
        words = _list_words(tier)
        similarities = (
            Indel.normalized_similarity(words, _list_words(other)) for other in distinct_tiers
        )
        if max(similarities, default=0) >= MIN_OVERLAP_RATIO:
            continue
        if distinct_tiers and not source.tier_names:
            raise _create_ambiguity_error(source, tier, tiers)
        distinct_tiers.append(tier)
    return distinct_tiers


def _list_words(tier: Tier) -> list[str]:
    text = " ".join(line.text for line in tier.lines)
    return re.findall(r"\w+", text.casefold())


def _create_ambiguity_error(
    source: TranscriptSource, tier: Tier, tiers: Sequence[Tier]
) -> ManifestError:
    other_names = ", ".join(repr(other.name) for other in tiers if other is not tier)
    return ManifestError(
        f"{source.path}: the tier {tier.name!r} could hold speech or annotations (others: "
        f"{other_names or 'none'}); name the tiers that hold speech with --tiers"
    )


def _copy_speakers(speaker_tier: Tier, lines: Sequence[TranscriptLine]) -> list[TranscriptLine]:
    """Give each line the name that `speaker_tier` has at its middle."""
    starts = [line.start or 0 for line in speaker_tier.lines]
    labelled_lines = []
    for line in lines:
        middle = line.midpoint
        turn = speaker_tier.lines[max(0, bisect.bisect(starts, middle) - 1)]
        is_inside = (turn.start or 0) <= middle <= (turn.end or 0)
        labelled_lines.append(replace(line, speaker=turn.text.strip() if is_inside else None))
    return labelled_lines


def _has_multiword_line(lines: Sequence[TranscriptLine]) -> bool:
    return any(" " in line.text.strip() for line in lines)


def _join_words(lines: list[TranscriptLine]) -> list[TranscriptLine]:
    """Join a tier of single words into lines, which end at a pause or a change of speaker."""
    if _has_multiword_line(lines):
        return lines
    joined_lines = lines[:1]
    for line in lines[1:]:
        previous = joined_lines[-1]
        pause = (line.start or 0) - (previous.end or 0)
        duration = (line.end or 0) - (previous.start or 0)
        is_continued = pause < MAX_WORD_PAUSE and duration < MAX_LINE_SECONDS
        if is_continued and line.speaker == previous.speaker:
            joined_lines[-1] = replace(previous, text=f"{previous.text} {line.text}", end=line.end)
        else:
            joined_lines.append(line)
    return joined_lines
