"""Posterior predictive checks: simulate the fitted matches, and compare test statistics."""

from typing import Any, NamedTuple

import numpy as np

from jaxmcmc.models.football.forecasts import StrengthDraws, compute_standings
from jaxmcmc.models.football.matches import Matches
from jaxmcmc.result import Result

MAX_REPLICATES, MIN_REPLICATES, MAX_SIMULATED_MATCHES = 1000, 100, 10**7
LAST_GOAL_BIN = 6  # goals; higher counts share this bin


class CheckStatistics(NamedTuple):
    """Test statistics of one set of scores, or of several along a leading axis."""

    values: Any  # in the order of MEASURES
    goals: Any  # (side, goals): the fraction of matches
    points: Any  # (team,)


STATISTIC_NAMES = (
    "home goals per match",
    "away goals per match",
    "share of home wins",
    "share of draws",
    "share of away wins",
    "share of 0-0",
    "share won by 4 or more",
    "sd of a match's goals",
)


def simulate_replicates(result: Result, matches: Matches) -> tuple[CheckStatistics, CheckStatistics]:
    """Return the statistics of the observed scores and of the replicates."""
    fit = StrengthDraws.from_result(
        result, int(np.clip(MAX_SIMULATED_MATCHES // max(len(matches), 1), MIN_REPLICATES, MAX_REPLICATES))
    )
    sides, rng = np.stack([matches.home, matches.away]).astype(int), np.random.default_rng(0)

    def compute_statistics(goals: np.ndarray) -> CheckStatistics:
        margin, total = goals[0] - goals[1], goals.sum(axis=0)
        means = [
            np.mean(x) for x in (*goals, margin > 0, margin == 0, margin < 0, total == 0, abs(margin) >= 4)
        ]
        counts = [np.bincount(np.minimum(side, LAST_GOAL_BIN), minlength=LAST_GOAL_BIN + 1) for side in goals]
        points = compute_standings(sides, goals[:, None], len(matches.teams))[0, 0]
        return CheckStatistics(np.array([*means, total.std()]), np.array(counts) / len(matches), points)

    rates = (
        fit.compute_rates(np.array([draw]), sides, matches.neutral)[:, 0] for draw in range(len(fit.home))
    )
    replicated = [compute_statistics(rng.poisson(rate)) for rate in rates]
    observed = compute_statistics(np.stack([matches.home_goals, matches.away_goals]).astype(int))
    return observed, CheckStatistics(*map(np.stack, zip(*replicated, strict=True)))
