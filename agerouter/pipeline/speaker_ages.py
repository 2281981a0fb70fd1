"""Compare the ages of one recording's speakers, with each other and with those that were given."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.special import expit, logit, logsumexp, softmax

from agerouter.pipeline.speaker_scores import CALIBRATION_SECONDS, normalize_probabilities
from agerouter.types.age import AgeGroup
from agerouter.types.decision import SpeakerScores
from agerouter.types.speakers import SpeakerHints, SpecifiedAge

# The classifier's log odds of a child, by the speaker's age. The means were measured on dev. The
# variance peaks while voices break.
YEARS = (6, 9, 12, 15, 18)
LOG_ODDS_MEANS = (4.0, 1.75, -0.5, -3.0, -5.5)
LOG_ODDS_VARIANCES = (6.0, 6.0, 14.0, 14.0, 6.0)
TYPICAL_YEARS = {AgeGroup.CHILD: 10, AgeGroup.TEEN: 15}
MAX_LOG_ODDS = 8.0
# Priors in nats. Of those said to be present, an adult is more often silent than a child.
REPEATED_AGE_COST = 3.0
SILENT_CHILD_COST = 2.0

CLASS_LOG_ODDS = np.array([2.3, -3.7])  # the means for a child and for a woman, on dev
LOG_ODDS_VARIANCE = 6.0  # equal to the difference of those means, as the odds are calibrated
SHARED_VARIANCE_FRACTION = 0.4  # which is due to the microphone and the room
OFFSETS = np.linspace(-3, 3, 25)  # in standard deviations, for the integral over that shared part
MAX_OFFSET = 2.0  # from the class mean, for one voice as evidence of the microphone
MIXED_GROUP_LOG_PRIOR = 0.7  # for a child among adults, and for an adult beside a child
ELDERLY_PRIOR_WITH_CHILD = 0.2  # relative to a younger adult: most are parents or teachers


def find_named_age(name: str, hints: SpeakerHints) -> SpecifiedAge | None:
    """Return the age that `hints` have for the speaker `name`, in any case."""
    ages = hints.ages_by_name
    folded_ages = {specified_name.casefold(): age for specified_name, age in ages.items()}
    return ages.get(name) or folded_ages.get(name.casefold())


def match_ages(
    scores_by_name: Mapping[str, SpeakerScores],
    ages: Sequence[SpecifiedAge],
    may_repeat: bool = False,
) -> dict[str, SpecifiedAge]:
    """Return the most likely one of `ages` for as many speakers as possible.

    Each is used once. With `may_repeat` it can be used twice, at a cost, as clustering may have
    taken one person for two while another was silent.
    """
    names = [name for name, scores in scores_by_name.items() if scores.probabilities]
    if not names or not ages:
        return {}
    costs = np.array(
        [[_compute_age_cost(scores_by_name[name], age) for age in ages] for name in names]
    )
    repeated_costs = costs + REPEATED_AGE_COST
    costs -= [SILENT_CHILD_COST * (age.group == AgeGroup.CHILD) for age in ages]
    if may_repeat and len(names) <= len(ages):
        costs = np.hstack([costs, repeated_costs])
    pairs = zip(*linear_sum_assignment(costs), strict=True)
    return {names[row]: ages[column % len(ages)] for row, column in pairs}


def _compute_age_cost(scores: SpeakerScores, age: SpecifiedAge) -> float:
    """Return the negative log-likelihood of `scores` for a speaker of `age`, up to a constant."""
    years = TYPICAL_YEARS.get(age.group, YEARS[-1]) if age.years is None else age.years
    log_odds = _get_child_log_odds(scores)
    mean = np.interp(years, YEARS, LOG_ODDS_MEANS)
    variance = np.interp(years, YEARS, LOG_ODDS_VARIANCES)
    cost = ((log_odds - mean) ** 2 / variance + np.log(variance / LOG_ODDS_VARIANCE)) / 2
    elderly_probability = np.clip(scores.probabilities.get(AgeGroup.ELDERLY, 0), 0.01, 0.99)
    is_elderly = age.group == AgeGroup.ELDERLY
    cost -= np.log(elderly_probability if is_elderly else 1 - elderly_probability)
    return float(cost) * _get_reliability(scores)


def compare_voices(scores_by_name: Mapping[str, SpeakerScores]) -> dict[str, SpeakerScores]:
    """Correct each speaker's odds of being a child by those of the others at the same microphone.

    A microphone shifts everyone's log odds alike. If a child's are far above the typical value,
    then an uncertain second voice is probably an adult's, and the reverse. One speaker's scores
    stay as they are.
    """
    names = [
        name
        for name, scores in scores_by_name.items()
        if 0 < scores.probabilities.get(AgeGroup.CHILD, 0) < 1
    ]
    compared_scores = dict(scores_by_name)
    if len(names) < 2:
        return compared_scores
    raw_log_odds = np.array([_get_child_log_odds(scores_by_name[name]) for name in names])
    # A man's log odds are far lower, and a small child's far higher, at any microphone.
    child_mean, woman_mean = CLASS_LOG_ODDS
    log_odds = np.clip(raw_log_odds, woman_mean - MAX_OFFSET, child_mean + MAX_OFFSET)
    offsets = OFFSETS * np.sqrt(SHARED_VARIANCE_FRACTION * LOG_ODDS_VARIANCE)
    # The axes are the speaker, the offset and the class.
    residuals = log_odds[:, None, None] - offsets[:, None] - CLASS_LOG_ODDS
    log_likelihoods = -(residuals**2) / (2 * (1 - SHARED_VARIANCE_FRACTION) * LOG_ODDS_VARIANCE)
    reliabilities = np.array([_get_reliability(scores_by_name[name]) for name in names])
    evidence = reliabilities[:, None] * logsumexp(log_likelihoods, axis=2)
    for index, name in enumerate(names):
        offset_weights = softmax(evidence.sum(axis=0) - evidence[index] - OFFSETS**2 / 2)
        child, adult = logsumexp(log_likelihoods[index], axis=0, b=offset_weights[:, None])
        correction = child - adult - (log_odds[index] - CLASS_LOG_ODDS.mean())
        other_reliabilities = np.delete(reliabilities, index)
        other_child_probability = expit(np.delete(log_odds, index) - CLASS_LOG_ODDS.mean()).max()
        prior = MIXED_GROUP_LOG_PRIOR * (1 - 2 * other_child_probability)
        correction += prior * other_reliabilities.max()
        elderly_prior = ELDERLY_PRIOR_WITH_CHILD**other_child_probability
        compared_scores[name] = _adjust_odds(scores_by_name[name], correction, elderly_prior)
    return compared_scores


def _get_child_log_odds(scores: SpeakerScores) -> float:
    probability = scores.probabilities.get(AgeGroup.CHILD, 0)
    return float(np.clip(logit(probability), -MAX_LOG_ODDS, MAX_LOG_ODDS))


def _get_reliability(scores: SpeakerScores) -> float:
    return scores.speech_seconds / (scores.speech_seconds + CALIBRATION_SECONDS)


def _adjust_odds(
    scores: SpeakerScores, child_log_odds_change: float, elderly_prior: float
) -> SpeakerScores:
    """Change the odds of a child against the rest, and within the rest those of the elderly."""
    child_probability = scores.probabilities[AgeGroup.CHILD]
    child_probability = float(expit(logit(child_probability) + child_log_odds_change))
    priors = {AgeGroup.CHILD: 0.0, AgeGroup.ELDERLY: elderly_prior}
    shares = normalize_probabilities(
        {group: value * priors.get(group, 1) for group, value in scores.probabilities.items()}
    )
    probabilities = {
        group: float(share * (1 - child_probability)) for group, share in shares.items()
    }
    probabilities[AgeGroup.CHILD] = child_probability
    return replace(scores, probabilities=probabilities)
