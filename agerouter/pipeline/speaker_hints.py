"""Validate the arguments that describe the speakers: `age`, `num_speakers` and `enroll`."""

import numbers
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress

from agerouter.audio import AudioSource, load_audio
from agerouter.errors import AgeRouterError, AudioError, ManifestError
from agerouter.pipeline.recording import AnalyzedRecording
from agerouter.speakers.embedder import SpeakerEmbedder
from agerouter.speakers.frames import average_frames
from agerouter.types.age import GROUPS_BY_NAME, AgeLimits, get_completed_years, parse_age
from agerouter.types.options import TranscribeOptions
from agerouter.types.speakers import (
    MAX_SPEAKER_COUNT,
    SpeakerCount,
    SpeakerEmbedding,
    SpeakerHints,
    SpecifiedAge,
    format_speaker_name,
)

type AgeValue = float | str  # years, or the name of a group
type AgeArgument = AgeValue | Iterable[AgeValue] | Mapping[str, AgeValue] | None

MIN_ENROLLMENT_SECONDS = 1.0  # of speech


def parse_speaker_hints(
    age: AgeArgument, num_speakers: int | None, age_limits: AgeLimits
) -> tuple[AgeValue | None, SpeakerHints]:
    """Parse the arguments `age` and `num_speakers` of `Router.transcribe`.

    Returns:
        The age of all the speech, if `age` is a single value; and the hints.

    Raises:
        AgeRouterError: A value is invalid, or there are more ages than speakers.
    """
    count = _parse_count(num_speakers)
    if isinstance(age, str):
        age = _split_ages(age)
    if isinstance(age, str) or not isinstance(age, Iterable):
        common_age = None if age is None else _parse_specified_age(age, age_limits)
        return age, SpeakerHints(count, common_age)
    values = list(age.values() if isinstance(age, Mapping) else age)
    if len(values) > count.maximum:
        limit = (
            f"num_speakers is {num_speakers}" if num_speakers else f"the limit is {count.maximum}"
        )
        raise AgeRouterError(f"{len(values)} ages were given, but {limit}; give at most one each")
    ages = tuple(_parse_specified_age(value, age_limits) for value in values)
    if isinstance(age, Mapping):
        return None, SpeakerHints(count, ages_by_name=dict(zip(map(str, age), ages, strict=True)))
    if ages and num_speakers is None:  # one of those present may stay silent
        count = SpeakerCount(maximum=len(ages), expected=len(ages))
    return None, SpeakerHints(count, ages=ages)


def _parse_count(num_speakers: int | None) -> SpeakerCount:
    if num_speakers is None:
        return SpeakerCount()
    is_integer = isinstance(num_speakers, numbers.Integral) and not isinstance(num_speakers, bool)
    if not (is_integer and 1 <= num_speakers <= MAX_SPEAKER_COUNT):
        raise AgeRouterError(
            f"num_speakers is {num_speakers!r}; give a whole number from 1 to {MAX_SPEAKER_COUNT}"
        )
    return SpeakerCount(*[int(num_speakers)] * 3)


def _split_ages(text: str) -> str | list[str] | dict[str, str]:
    """Split "7,adult" into a list, and "CHI=7,MOT=adult" into a dict."""
    items = [item.strip() for item in text.split(",") if item.strip()]
    if "=" in text.replace(">=", ""):
        pairs = [[part.strip() for part in item.split("=", 1)] for item in items]
        if not all(len(pair) == 2 and all(pair) for pair in pairs):
            raise AgeRouterError(f"cannot read the ages {text!r}; name all or none, like CHI=7")
        ages_by_name = {pair[0]: pair[1] for pair in pairs}
        if len(ages_by_name) < len(pairs):
            raise AgeRouterError(f"the ages {text!r} have a name twice; give one age for each")
        return ages_by_name
    if not re.search(r"\d,\d", text):  # "7,5" is two ages, but "7 years, 5 months" is one
        with suppress(ManifestError):
            parse_age(text)
            return text
    return items if len(items) > 1 else text


def _parse_specified_age(value: AgeValue, age_limits: AgeLimits) -> SpecifiedAge:
    group = age_limits.parse_age_or_group(value)
    spelling = str(value).strip().lower()
    if spelling in GROUPS_BY_NAME:
        return SpecifiedAge(group)
    age = parse_age(spelling)
    return SpecifiedAge(group, get_completed_years(age), None if isinstance(age, str) else age)


def embed_enrollments(
    enroll: Mapping[str, AudioSource], sample_rate: float, embedder: SpeakerEmbedder
) -> dict[str, SpeakerEmbedding]:
    """Return the embedding of each sample in `enroll`, by name. An array has `sample_rate`.

    Raises:
        AudioError: A sample cannot be read, or has too little speech.
        AgeRouterError: `enroll` is no mapping from names.
    """
    is_mapping = isinstance(enroll, Mapping)
    if not (is_mapping and all(isinstance(name, str) and name.strip() for name in enroll)):
        raise AgeRouterError("enroll must map each speaker's name to audio, like {'Ann': 'a.wav'}")
    embeddings = {}
    for name, audio in enroll.items():
        recording = AnalyzedRecording(load_audio(audio, sample_rate))
        speech_seconds = recording.speech_mask.duration
        if speech_seconds < MIN_ENROLLMENT_SECONDS:
            raise AudioError(
                f"the sample of {name!r} has {speech_seconds:.1f} s of speech; "
                f"give at least {MIN_ENROLLMENT_SECONDS:g} s, and 10 s if possible"
            )
        embeddings[name] = average_frames(recording.embed_speech(embedder))
    return embeddings


def require_known_names(options: TranscribeOptions) -> None:
    """Check the names that have an age in `options`. A speaker may be absent from a recording.

    Raises:
        AudioError: None of the names is in `options.turns`.
        AgeRouterError: Without turns, a name is neither enrolled nor like SPEAKER_00.
    """
    specified_names = list(options.hints.ages_by_name)
    if options.turns is not None:
        turn_names = sorted({name for _, _, name in options.turns})
        if specified_names and turn_names and not _filter_names(specified_names, turn_names):
            raise AudioError(
                f"age names {', '.join(specified_names)}, "
                f"but the turns name {', '.join(turn_names)}"
            )
        return
    if not specified_names:
        return
    valid_names = [*options.hints.enrollments, *map(format_speaker_name, range(MAX_SPEAKER_COUNT))]
    unknown_names = set(specified_names) - set(_filter_names(specified_names, valid_names))
    if unknown_names:
        raise AgeRouterError(
            f"age names {min(unknown_names)!r}, but no speaker has that name; name them with "
            "enroll or turns, or give the ages as a list, like 7,adult"
        )


def _filter_names(names: Iterable[str], valid_names: Iterable[str]) -> list[str]:
    folded_names = {name.casefold() for name in valid_names}
    return [name for name in names if name.casefold() in folded_names]
