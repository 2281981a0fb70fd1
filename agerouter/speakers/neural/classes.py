"""The output classes of a neural classifier, and the class that a clip's labels imply."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from agerouter.corpus import Utterance
from agerouter.speakers.features import Features
from agerouter.speakers.metrics import ClassReport, score_classes
from agerouter.speakers.neural.config import ClassifierTarget
from agerouter.types.age import CLASSES, Age, AgeGroup, AgeLimits, get_completed_years
from agerouter.types.decision import Probabilities

SEXES = ("female", "male")
AGE_BAND_YEARS = 5
DECADE_YEARS = 10


@dataclass(frozen=True)
class SpeakerClass:
    """One output class. A field is None if the classifier's target does not include it."""

    group: AgeGroup | None = None  # the group to which its probability is added
    years: tuple[int, int] | None = None  # the first and last age of its band
    sex: str | None = None

    def __str__(self) -> str:
        age = "-".join(map(str, self.years)) if self.years else self.group
        return " ".join(filter(None, (age, self.sex)))

    @property
    def sort_key(self) -> tuple[object, ...]:
        """The key that orders classes by group, then age band, then sex."""
        group_index = CLASSES.index(self.group) if self.group else None
        return group_index, self.years, self.sex


@dataclass(frozen=True)
class LabelScheme:
    """Maps a clip's age and sex to a class of `target`.

    Attributes:
        target: What the classifier predicts.
        limits: The ages at which the groups end. Age bands are cut there too.
        decades: The first year of each decade that is one band, because some age in it is known
            only as a decade.
    """

    target: ClassifierTarget
    limits: AgeLimits
    decades: tuple[int, ...] = ()

    @classmethod
    def from_clips(
        cls, target: ClassifierTarget, limits: AgeLimits, clips: Sequence[Utterance]
    ) -> Self:
        """Create the scheme with the narrowest age bands that the ages of `clips` allow."""
        decades = {
            _round_down(get_completed_years(clip.age), DECADE_YEARS)
            for clip in clips
            if isinstance(clip.age, str)
        }
        return cls(target, limits, tuple(sorted(decades)))

    def __call__(self, clip: Utterance) -> SpeakerClass | None:
        """Return the class of `clip`, or None if its labels do not determine one."""
        includes_sex = self.target.endswith("sex")
        sex = clip.sex if includes_sex else None
        if includes_sex and not sex:
            return None
        if self.target == "sex":
            return SpeakerClass(sex=sex)
        if "group" in self.target:
            return SpeakerClass(clip.group, sex=sex) if clip.group in CLASSES else None
        band = None if clip.age is None else self._find_age_band(clip.age)
        if band is None:
            return None
        group = self.limits.get_group(band[0])
        # Routing has no group for teenagers, and treats them as adults.
        return SpeakerClass(group if group in CLASSES else AgeGroup.ADULT, band, sex)

    def list_classes(self, clips: Iterable[Utterance]) -> list[SpeakerClass]:
        """Return the sorted, distinct classes of `clips`."""
        classes = set(filter(None, map(self, clips)))
        return sorted(classes, key=lambda speaker_class: speaker_class.sort_key)

    def _find_age_band(self, age: Age) -> tuple[int, int] | None:
        """Return the first and last year of the band, or None if `age` is too imprecise."""
        years = get_completed_years(age)
        is_decade_band = _round_down(years, DECADE_YEARS) in self.decades
        if isinstance(age, str) and not is_decade_band:
            return None
        width = DECADE_YEARS if is_decade_band else AGE_BAND_YEARS
        start = _round_down(years, width)
        # Bands also end where a group ends, so that their probabilities sum to the groups'.
        boundaries = (start, start + width, self.limits.child_max + 1, self.limits.elderly_min)
        first_year = max(boundary for boundary in boundaries if boundary <= years)
        next_first_year = min(boundary for boundary in boundaries if boundary > years)
        return first_year, next_first_year - 1


def _round_down(value: int, multiple: int) -> int:
    return value // multiple * multiple


def sum_group_probabilities(
    classes: Sequence[SpeakerClass], probabilities: Features
) -> Probabilities:
    """Sum the `probabilities` of `classes` by age group. A group without a class is omitted."""
    group_probabilities = {}
    for group in CLASSES:
        is_in_group = [speaker_class.group == group for speaker_class in classes]
        if any(is_in_group):
            group_probabilities[group] = min(1.0, float(probabilities[is_in_group].sum()))
    return group_probabilities


def score_class_probabilities(
    classes: Sequence[SpeakerClass],
    labels: Iterable[SpeakerClass | None],
    probabilities: Iterable[Features | None],
) -> ClassReport:
    """Score the most probable class of each clip.

    Args:
        classes: The classifier's output classes.
        labels: Each clip's true class. A clip with None is excluded.
        probabilities: Each clip's probability of each class. None means that the clip has no
            speech, and counts as an error.
    """
    labelled = [(label, row) for label, row in zip(labels, probabilities, strict=True) if label]
    labelled.sort(key=lambda pair: pair[0].sort_key)
    predictions = [None if row is None else classes[int(row.argmax())] for _, row in labelled]
    return score_classes([label for label, _ in labelled], predictions)
