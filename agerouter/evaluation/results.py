"""The aggregate results of an evaluation, and their file `results.json`.

The fields' names are stored keys, which docs/evaluation.md describes.
"""

import json
from pathlib import Path
from typing import Any, Final, Literal

from pydantic import BaseModel, ValidationError

from agerouter.corpus import InputError
from agerouter.errors import AgeRouterError, format_validation_error
from agerouter.scoring import NORMALIZER_VERSION
from agerouter.speakers.metrics import ClassifierReport, ClassReport

FORMAT_VERSION: Final = 2

# The names of systems, other than the baseline and the classifiers.
ORACLE = "oracle"  # routing by the true age
NO_CONTEXT = "no-context"  # automatic routing, with each clip routed and decoded alone
STOCK = "stock"  # the base model as its own library runs it
FORCED_PREFIX = "forced-"  # before a route's name: the system that sends every clip to that route

ALL = "all"  # the key of the total over groups or corpora
UNKNOWN = "unknown"  # the key of the clips without an age group


class WerScore(BaseModel):
    """A system's word error rate in per cent, with its 95% interval over speakers."""

    wer: float
    substitutions: int
    deletions: int
    insertions: int
    interval: tuple[float, float] | None = None  # None with too few speakers


class WerChange(BaseModel):
    """The paired difference between two systems' WERs, in percentage points."""

    change: float = 0.0
    change_interval: tuple[float, float] | None = None
    p_value: float | None = None

    @property
    def is_significant(self) -> bool:
        """Whether there is an interval, and it excludes zero."""
        low, high = self.change_interval or (0, 0)
        return low > 0 or high < 0


class ScoreComparison(WerChange, WerScore):
    """A system's WER, with its change from the baseline's."""


class RoutingScore(ScoreComparison):
    """The comparison for automatic routing with one classifier."""

    oracle_gain_kept: float | None  # in per cent; None if the oracle gains nothing
    routes: dict[str, int]  # the clip count of each route


class SubsetScores(BaseModel):
    """Every system's scores on one subset of the clips, such as the children of one corpus."""

    clips: int
    speakers: int
    words: int
    unit: Literal["word", "character"] = "word"
    baseline: WerScore
    oracle: ScoreComparison | None
    automatic: dict[str, RoutingScore]  # by classifier
    others: dict[str, ScoreComparison] = {}  # controls, forced routes and other recognisers
    contrasts: dict[str, WerChange] = {}  # by a key such as "encoder - pooled"
    best: float | None = None  # the WER if each speaker had taken their best route
    unrouted: list[str] = []  # the systems that sent every clip to the baseline
    missing: dict[str, int] = {}  # by system, the number of clips without a hypothesis
    left_out: int = 0  # the number of clips that had no reference, or could not be read

    @property
    def comparisons(self) -> dict[str, ScoreComparison]:
        """The scores of every system other than the baseline, by name."""
        oracle = {ORACLE: self.oracle} if self.oracle else {}
        return oracle | self.automatic | self.others

    def get_system_scores(self, baseline_name: str) -> dict[str, WerScore]:
        """Return every system's scores by name, the baseline's first under `baseline_name`."""
        return {baseline_name: self.baseline, **self.comparisons}


type ScoresByGroup = dict[str, SubsetScores | None]  # None for a group without reference words


class MisroutingCost(BaseModel):
    """The errors added by the clips of one group that took one wrong route."""

    classifier: str
    group: str
    due: str  # the oracle's route
    taken: str  # the classifier's route
    clips: int
    words: int
    extra_errors: int  # relative to the oracle
    points: float  # of the entire group's WER


class ClassifierEvaluation(BaseModel):
    """An age classifier's scores on the test set."""

    utterances: ClassifierReport
    speakers: ClassifierReport  # with one prediction from all of a speaker's utterances
    curve: list[tuple[float, float]] = []  # each C of an SVM, with its dev UAR


class Results(BaseModel):
    """The content of `results.json`: the scores, and the configuration that produced them."""

    format_version: Literal[1, 2] = FORMAT_VERSION
    normaliser: str = NORMALIZER_VERSION
    disfluencies_ignored: dict[str, int] = {}  # by corpus, the number of clips scored that way
    versions: dict[str, str] = {}
    seeds: dict[str, int] = {}
    data: dict[str, str] = {}  # a hash of each set's audio, texts and labels
    weights: list[str] = []
    routes: dict[str, bool] = {}  # whether each is enabled
    routing: dict[str, Any] = {}
    decoding: dict[str, Any] | None = None
    baseline: str = "baseline"  # the name of the system that the others are compared with
    groups: ScoresByGroup = {}
    corpora: dict[str, ScoresByGroup] = {}
    breakdowns: dict[str, dict[str, ScoresByGroup]] = {}  # by age, sex or length; then by value
    misrouting: list[MisroutingCost] = []
    classifiers: dict[str, ClassifierEvaluation] = {}  # the router's classifier is first
    classes: dict[str, ClassReport] = {}  # by network whose classes are not the age groups
    # By seed, group and system: the WER of each repeat of a recipe.
    repeats: dict[str, dict[str, dict[str, float]]] = {}
    cautions: list[str] = []
    clips: int | None = None  # the line count of `utterances.jsonl`; None from earlier releases
    clips_without_text: int = 0
    problems: list[InputError] = []


def read_results(path: Path) -> Results:
    """Read the `results.json` at `path`.

    Raises:
        AgeRouterError: The file is damaged, or its format is newer than this release.
    """
    try:
        record = json.loads(path.read_bytes())
        format_version = record["format_version"]
        if format_version > FORMAT_VERSION:
            raise AgeRouterError(
                f"{path}: format {format_version} is newer than this release; upgrade it"
            )
        return Results.model_validate(record)
    except ValidationError as error:
        raise AgeRouterError(f"{path}: {format_validation_error(error)}; evaluate again") from None
    except (ValueError, KeyError, TypeError) as error:
        raise AgeRouterError(f"{path}: damaged ({error!r}); evaluate again") from None
