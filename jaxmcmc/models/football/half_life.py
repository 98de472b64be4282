"""Choose the half-life of the matches' weights by walk-forward validation."""

import numpy as np

from jaxmcmc.models.football import model
from jaxmcmc.models.football.matches import Matches, require_matches

YEAR = np.timedelta64(365, "D")
HALF_LIVES = (None, 2880, 1440, 1020, 720, 510, 360, 255, 180, 127, 90, 45)  # days
FOLD_COUNT, VALIDATION_SPAN = 32, 8 * YEAR
MIN_RECENT_COUNT = 10  # matches in the last half-life, so that one mistyped year cannot outweigh the rest
MAX_WORSE_COUNT = 2  # consecutive candidates below the best score that end the search
TOLERANCE, MAX_ITERATIONS = 1e-3, 200  # log goals; sweeps of coordinate ascent


def choose_half_life(matches: Matches) -> int | None:
    """Return the half-life in days under which earlier matches best predict later ones.

    The later half of the matches, or at most the last eight years, is split into 32 folds by date. A
    half-life's score is the log likelihood of each fold's goals under a fit to the matches before that fold.
    It is `None` if equal weights score best, or if the matches span a year or less.

    Args:
        matches: From `football.read`, with a date for every played match.
    """
    require_matches(matches)
    matches.require_dates("choose_half_life")
    if not spans_over_a_year(matches):
        return None
    dates = np.sort(matches.dates)
    shortest, dates = np.ptp(dates[-MIN_RECENT_COUNT:]) / np.timedelta64(1, "D"), dates[len(dates) // 2 :]
    dates = dates[dates > max(dates[-1] - VALIDATION_SPAN, matches.dates.min())]
    starts = np.unique(dates[np.arange(FOLD_COUNT) * len(dates) // FOLD_COUNT])
    fold_index = np.searchsorted(starts, matches.dates, "right")
    folds = [
        (matches.select_played(fold_index < index), matches.select_played(fold_index == index))
        for index in range(1, len(starts) + 1)
    ]
    scores: list[float] = []
    for half_life in HALF_LIVES:
        if half_life and half_life < shortest:
            break
        scores.append(score_folds(folds, half_life))
        if len(scores) - 1 - np.argmax(scores) >= MAX_WORSE_COUNT:
            break
    return HALF_LIVES[np.argmax(scores)]


def spans_over_a_year(matches: Matches) -> bool:
    dates = matches.dates[~np.isnat(matches.dates)]
    return bool(dates.size and np.ptp(dates) > YEAR)


def score_folds(folds: list[tuple[Matches, Matches]], half_life: float | None) -> float:
    """Return the Poisson log likelihood, up to a constant, of the held-out half of each pair."""
    score, home, strengths = 0.0, 0.0, np.zeros((2, len(folds[0][0].teams)))
    for training, held_out in folds:
        home, strengths = approximate_posterior_mean(model.statistics(training, half_life), home, strengths)
        sides = np.stack([held_out.home, held_out.away])
        log_rates = strengths[0, sides] - strengths[1, sides[::-1]]
        log_rates[0] += np.where(held_out.neutral, 0, home)
        score += np.sum(np.stack([held_out.home_goals, held_out.away_goals]) * log_rates - np.exp(log_rates))
    return score


def approximate_posterior_mean(
    data: model.Statistics, home: float, strengths: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return `home`, and `att` and `def` shaped (2, team) with the intercept included, from these starts.

    The search needs hundreds of fits, which is too many to sample. This is coordinate ascent: a Newton step
    for each strength, and an EM step for each prior, with the strengths' variances from their curvatures.
    """
    from scipy.sparse import csr_array

    at_home, elsewhere = csr_array(data.at_home), csr_array(data.elsewhere)
    terms = (1, data.scored, at_home, elsewhere), (-1, data.conceded, at_home.T, elsewhere.T)
    strengths, precisions = strengths.copy(), 1 / (strengths.var(axis=1) + model.TAU_RATE)
    for _ in range(MAX_ITERATIONS):
        previous = strengths.copy()
        for index, (sign, goals, hosted, other) in enumerate(terms):
            own, factors = strengths[index], np.exp(-sign * strengths[1 - index])
            hosted_goals = np.exp(home + sign * own) * (hosted @ factors)
            expected = hosted_goals + np.exp(sign * own) * (other @ factors)
            # One pseudo-goal keeps each ratio finite if there are no goals, or no home matches.
            level = np.log((goals.sum() + 1) / (expected.sum() + 1))
            home += np.log((data.home_goals + 1) / (hosted_goals.sum() * np.exp(level) + 1))
            expected *= np.exp(level)
            variances = 1 / (expected + precisions[index])
            gradient = sign * (goals - expected) - precisions[index] * (own - own.mean())
            own += sign * level + np.clip(gradient * variances, -1, 1)
            rate = model.TAU_RATE + (len(own) * own.var() + variances.sum()) / 2
            precisions[index] = (model.TAU_SHAPE + len(own) / 2) / rate
        strengths -= strengths[1].mean()  # only differences between att and def are identified
        if np.abs(strengths - previous).max() < TOLERANCE:
            break
    return home, strengths
