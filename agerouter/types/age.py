"""Ages and age groups: the limits between groups, and the parsing of their spellings."""

import math
import re
from dataclasses import dataclass
from enum import StrEnum
from unicodedata import normalize

from agerouter.errors import BundleError, ManifestError

type Age = float | str  # years, the name of a decade, or a range like "6-8" or "60+"

MAX_AGE = 120
# A decade counts as its middle year. "fourties" is Common Voice's spelling.
DECADE_MIDPOINTS = {
    "teens": 15, "twenties": 25, "thirties": 35, "forties": 45, "fourties": 45, "fifties": 55,
    "sixties": 65, "seventies": 75, "eighties": 85, "nineties": 95,
}  # fmt: skip
NUMBER_PATTERN = r"(\d+(?:\.\d+)?(?:e\+\d+)?)"
YEARS_PATTERN = r"(?:y|yrs?|years?|y[./]?o)\.?"
MONTHS_PATTERN = r"(?:m|mos?|mths?|months?)\.?"
# Each pattern captures years, months and days. The first is the notation of child language
# research, like 7;06.15.
EXACT_AGE_PATTERNS = (
    r"(\d+)[;:] ?(0?\d|1[01])?(?:\.([0-2]?\d|3[01])?)?",
    rf"{NUMBER_PATTERN} ?(?:{YEARS_PATTERN})?()()",
    rf"(?:{NUMBER_PATTERN} ?{YEARS_PATTERN},? ?(?:and )?)?{NUMBER_PATTERN} ?{MONTHS_PATTERN}"
    r"(?:,? ?(\d+) ?d(?:ays?)?)?",
)


class AgeGroup(StrEnum):
    """The age group of a speaker."""

    CHILD = "child"
    TEEN = "teen"
    ADULT = "adult"
    ELDERLY = "elderly"


# The classifier's classes. Teenagers' voices lie between two of them, so it neither learns nor
# predicts that group.
CLASSES = (AgeGroup.CHILD, AgeGroup.ADULT, AgeGroup.ELDERLY)
GROUPS_BY_NAME = {group.value: group for group in AgeGroup} | {
    "children": AgeGroup.CHILD,
    "teenager": AgeGroup.TEEN,
    "teens": AgeGroup.TEEN,
    "adults": AgeGroup.ADULT,
    "senior": AgeGroup.ELDERLY,
}


@dataclass(frozen=True)
class AgeLimits:
    """The limits of the age groups, in completed years: a speaker aged 12.9 counts as 12.

    Raises:
        BundleError: If the limits are not in increasing order.
    """

    child_max: int = 12
    adult_min: int = 18
    elderly_min: int = 60

    def __post_init__(self) -> None:
        if not self.child_max < self.adult_min < self.elderly_min:
            raise BundleError(f"{self} must rise from left to right, like 12 18 60")

    def get_group(self, age: Age) -> AgeGroup:
        """Return the group that contains `age`.

        Raises:
            ManifestError: If `age` is a range that spans several groups.
        """
        min_years, max_years = _get_bounds(age)
        youngest_group = self._get_group_for_years(min_years)
        oldest_group = self._get_group_for_years(max_years)
        if youngest_group != oldest_group:
            raise ManifestError(
                f"the age {age!r} spans the groups {youngest_group} to {oldest_group}; "
                "give the speaker's exact age, or an age group"
            )
        return youngest_group

    def parse_age_or_group(self, value: object) -> AgeGroup:
        """Return the group for `value`, which is an age or the name of a group.

        Raises:
            ManifestError: If `value` is neither, or is a range that spans several groups.
        """
        spelling = str(value).strip().lower()
        if spelling in GROUPS_BY_NAME:
            return GROUPS_BY_NAME[spelling]
        return self.get_group(parse_age(spelling))

    def _get_group_for_years(self, years: int) -> AgeGroup:
        if years <= self.child_max:
            return AgeGroup.CHILD
        if years < self.adult_min:
            return AgeGroup.TEEN
        if years < self.elderly_min:
            return AgeGroup.ADULT
        return AgeGroup.ELDERLY


def get_completed_years(age: Age) -> int:
    """Return `age` in completed years: a range's midpoint, or an open range's lower bound."""
    min_years, max_years = _get_bounds(age)
    if max_years == MAX_AGE:
        return min_years
    return (min_years + max_years) // 2


def _get_bounds(age: Age) -> tuple[int, int]:
    """Return the lower and upper bound of `age`, in completed years."""
    if isinstance(age, str) and age not in DECADE_MIDPOINTS:
        lower_bound, upper_bound = re.split("[-+]", age)
        return int(lower_bound), int(upper_bound or MAX_AGE)
    years = DECADE_MIDPOINTS[age] if isinstance(age, str) else int(age)
    return years, years


def parse_group(value: str) -> AgeGroup:
    """Return the group named `value`, in any case.

    Raises:
        ManifestError: If no group has that name.
    """
    if value.lower() not in GROUPS_BY_NAME:
        raise ManifestError(f"unknown age group {value!r}; choose from {', '.join(AgeGroup)}")
    return GROUPS_BY_NAME[value.lower()]


def parse_age(value: str) -> Age:
    """Parse an age in any spelling that docs/manifests.md lists.

    Args:
        value: Years, years and months, months, a decade or a range.

    Returns:
        A number of years, the name of a decade, or a range like "6-8" or "60+".

    Raises:
        ManifestError: If `value` is not an age from 0 to `MAX_AGE`.
    """
    spelling = _normalize_spelling(value)
    for parse_spelling in (_parse_decade, _parse_exact_age, _parse_range):
        age = parse_spelling(spelling)
        if age is not None:
            return age
    raise ManifestError(
        f"cannot read the age {value!r}; give years up to {MAX_AGE}, like 7 or 7;6, "
        "months, like 72 months, or a range, like 6-8, 60+ or sixties"
    )


def _normalize_spelling(value: str) -> str:
    spelling = " ".join(normalize("NFKC", value).lower().split())
    spelling = re.sub(r"(?<=\d),(?=\d)", ".", spelling)  # a decimal comma
    spelling = re.sub(r"[ -]old$|(?<=\d)-(?=[ym])", "", spelling)  # as in "7-year-old"
    return spelling.replace("\u2013", "-")


def _parse_decade(spelling: str) -> str | None:
    """Return the decade's name for "sixties", "60s" or "60-69", or else None."""
    if spelling in DECADE_MIDPOINTS:
        return spelling
    match = re.fullmatch(r"([2-9])0(?:['\u2019]?s| ?- ?\1[9])", spelling)
    if match is None:
        return None
    decade = int(match[1])
    return next(name for name, midpoint in DECADE_MIDPOINTS.items() if midpoint // 10 == decade)


def _parse_exact_age(spelling: str) -> float | None:
    """Return the years for "7.5", "7;6" or "90 months", or else None."""
    matches = (re.fullmatch(pattern, spelling) for pattern in EXACT_AGE_PATTERNS)
    match = next(filter(None, matches), None)
    if match is None:
        return None
    years, months, days = (float(number or 0) for number in match.groups())
    age = years + months / 12 + days / 366
    if age > MAX_AGE:
        return None
    if months or days:
        age = math.floor(age * 1000) / 1000  # rounding up could pass a birthday
    return int(age) if age.is_integer() else age


def _parse_range(spelling: str) -> str | None:
    """Return a range of years in its canonical form, like "6-8" or "60+", or else None."""
    bounds = _parse_range_bounds(spelling)
    if bounds is None:
        return None
    min_years, max_years = bounds
    if not 0 <= min_years <= max_years <= MAX_AGE:
        return None
    return f"{min_years}+" if max_years == MAX_AGE else f"{min_years}-{max_years}"


def _parse_range_bounds(spelling: str) -> tuple[int, int] | None:
    """Return the bounds in completed years, or None if `spelling` is not a range."""
    is_in_months = re.search(rf"\d\+? ?{MONTHS_PATTERN}$", spelling) is not None
    units_per_year = 12 if is_in_months else 1
    unit_pattern = MONTHS_PATTERN if is_in_months else YEARS_PATTERN
    text = re.sub(rf"(?<=[\d+]) ?(?:{unit_pattern})(?!\w)", "", spelling)
    closed_range = re.fullmatch(r"(\d{1,4}) ?(?:-|to) ?(\d{1,4})", text)
    if closed_range:
        return int(closed_range[1]) // units_per_year, int(closed_range[2]) // units_per_year
    lower_bound = re.fullmatch(
        r"(?:>=?|\u2265|over) ?(\d{1,4})|(\d{1,4}) ?(?:\+|plus|(?:and|or) (?:over|older|above|up))",
        text,
    )
    if lower_bound:
        return int(lower_bound[1] or lower_bound[2]) // units_per_year, MAX_AGE
    upper_bound = re.fullmatch(r"(?:<|under) ?(\d{1,4})", text)
    if upper_bound:
        return 0, (int(upper_bound[1]) - 1) // units_per_year
    return None
