"""Checks that the train and dev sets contain the classes that a neural classifier is to learn."""

import logging
from collections.abc import Collection, Sequence

from agerouter.corpus import Utterance
from agerouter.errors import ManifestError
from agerouter.speakers.neural.classes import SEXES, LabelScheme
from agerouter.types.age import CLASSES

log = logging.getLogger(__name__)

_SEX_COLUMN = "a 'sex' column with female or male"
_GROUP_COLUMN = "an 'age' or 'group' column with children, adults or the elderly"
_AGE_COLUMN = "an 'age' column with years or decades"
REQUIRED_COLUMNS_BY_TARGET = {
    "age-group": _GROUP_COLUMN,
    "age-bands": _AGE_COLUMN,
    "sex": _SEX_COLUMN,
    "age-sex": f"{_AGE_COLUMN}, and {_SEX_COLUMN}",
    "group-sex": f"{_GROUP_COLUMN}, and {_SEX_COLUMN}",
}


def require_classes(
    scheme: LabelScheme,
    train: Sequence[Utterance],
    dev: Sequence[Utterance],
    sex: str | None = None,
) -> None:
    """Check that a network for the classes of `scheme` can be trained and validated.

    Args:
        scheme: Gives each clip's class.
        train: The training clips.
        dev: The validation clips.
        sex: If set, only the speakers of this sex are considered.

    Raises:
        ManifestError: A set lacks the labels, a sex or an age group, or the two sets share fewer
            than two classes.
    """
    prefix = ""
    if sex is not None:
        prefix = f"among {sex} speakers, "
        train = [clip for clip in train if clip.sex == sex]
        dev = [clip for clip in dev if clip.sex == sex]
    train_classes = scheme.list_classes(train)
    dev_classes = scheme.list_classes(dev)
    classes_by_split = {"train": train_classes, "dev": dev_classes}
    for split, classes in classes_by_split.items():
        if not classes:
            raise ManifestError(
                f"{prefix}the {split} set has no usable row for the target {scheme.target}; "
                f"it needs {REQUIRED_COLUMNS_BY_TARGET[scheme.target]}"
            )

    def require_values(field: str, expected: Collection[object]) -> None:
        for split, classes in classes_by_split.items():
            missing = set(expected) - {getattr(label, field) for label in classes}
            if missing:
                raise ManifestError(
                    f"{prefix}the {split} set has no {min(map(str, missing))} clip with usable "
                    f"speech; give train and dev some speakers of every {field}"
                )

    if scheme.target.endswith("sex"):
        require_values("sex", SEXES)
    require_values("group", {label.group for label in train_classes})

    train_ages = {(label.group, label.years) for label in train_classes}
    if scheme.target != "sex" and len(train_ages) < 2:
        raise ManifestError(
            f"{prefix}the train set has usable speech of {train_classes[0]} only; "
            "add speakers of other ages"
        )
    if len(set(train_classes) & set(dev_classes)) < 2:
        raise ManifestError(
            f"{prefix}the train set has {', '.join(map(str, train_classes))} but the dev set has "
            f"{', '.join(map(str, dev_classes))}; give them at least two classes in common"
        )


def warn_about_missing_classes(
    scheme: LabelScheme, train: Sequence[Utterance], dev: Sequence[Utterance]
) -> None:
    """Log a warning about classes that only one set has, and about age groups `train` lacks."""
    train_classes = scheme.list_classes(train)
    dev_classes = scheme.list_classes(dev)
    dev_only = [str(label) for label in dev_classes if label not in train_classes]
    if dev_only:
        log.warning("train has no example of %s, so it is never predicted", ", ".join(dev_only))
    train_only = [str(label) for label in train_classes if label not in dev_classes]
    if train_only:
        log.warning("dev has no example of %s, so it is not validated", ", ".join(train_only))
    train_groups = {label.group for label in train_classes}
    missing_groups = [group for group in CLASSES if group not in train_groups]
    if missing_groups and scheme.target != "sex":
        log.warning(
            "train has no %s speaker, so that group is never predicted", " or ".join(missing_groups)
        )
