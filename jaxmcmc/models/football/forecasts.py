"""Posterior predictions for one match, for every fixture, or for the rest of a season."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxmcmc import checks
from jaxmcmc.models.football.matches import Matches, find_team, require_matches, split_rounds
from jaxmcmc.models.football.model import FORMS
from jaxmcmc.result import Result

MAX_DRAWS = 2**15
MIN_DRAWS, MAX_TOTAL_DRAWS = 2**10, 2**22  # per fixture, and over all fixtures
MIN_GOAL_LIMIT, MAX_GOAL_LIMIT = 10, 2000  # bounds on the largest score in a prediction
BATCH_ELEMENTS = 2**20
WIN_POINTS = 3
UNIDENTIFIED_SD = 10  # log goals; the prior's sd is 100, and one match brings it near 1
OUTCOMES = ("home_win", "draw", "away_win")
FORECAST_COLUMNS = (*OUTCOMES, "home_goals", "away_goals", "over_2_5", "both_score")


@dataclass(frozen=True)
class StrengthDraws:
    """A subsample of a fit's draws, converted to the likelihood's parameters for any form."""

    teams: list[str]
    home: np.ndarray  # (draw,)
    att: np.ndarray  # (draw, team)
    defence: np.ndarray

    @classmethod
    def from_result(cls, result: Result, max_draws: int = MAX_DRAWS) -> StrengthDraws:
        draws = result.draws if isinstance(result, Result) else None
        names = set(draws) if isinstance(draws, dict) and "team" in result.coords else None
        form = next((form for form in FORMS.values() if names == {*form.scalars, "att", "def"}), None)
        if form is None or draws is None or not result.num_draws:
            raise ValueError("result must hold the draws of football.sample, called without keep.")
        total = result.num_chains * result.num_draws
        indices = np.divmod(
            np.arange(min(total, max_draws)) * total // min(total, max_draws), result.num_draws
        )
        effects = form.get_effects({name: leaf[indices].astype(float) for name, leaf in draws.items()})
        return cls(list(result.coords["team"]), *effects)

    @property
    def is_home_identified(self) -> bool:
        return bool(self.home.std() < UNIDENTIFIED_SD)

    @property
    def is_home_rate_bounded(self) -> bool:
        """False if every match was at a neutral venue, so that only the prior bounds a home team's rate."""
        return bool(np.quantile(self.home + self.att[:, 0], 0.9) < UNIDENTIFIED_SD)

    def compute_rates(self, draws: np.ndarray, sides: Any, neutral: Any) -> np.ndarray:
        """Return expected goals, shaped (side, draw, match), for home and away teams shaped (side, match)."""
        draws, (home, away) = draws[:, None], sides
        advantage = np.where(neutral, 0, self.home[draws])
        log_rates = (
            advantage + self.att[draws, home] - self.defence[draws, away],
            self.att[draws, away] - self.defence[draws, home],
        )
        return np.exp(np.clip(log_rates, -100, np.log(MAX_GOAL_LIMIT / 2)))

    def predict_match(self, home: int, away: int, neutral: bool) -> Prediction:
        rates = self.compute_rates(np.arange(len(self.home)), (home, away), neutral)
        max_rate = rates.max()
        goals = np.arange(1 + int(np.clip(max_rate + 7 * np.sqrt(max_rate), MIN_GOAL_LIMIT, MAX_GOAL_LIMIT)))
        rates = rates[:, :: 1 + len(goals) // 128]
        probabilities = np.exp(goals * np.log(rates) - rates - np.cumsum(np.log(np.maximum(goals, 1))))
        scores = probabilities[0].T @ probabilities[1]
        scores /= scores.sum()
        values = (
            *(np.tril(scores, -1).sum(), np.trace(scores), np.triu(scores, 1).sum()),
            *rates.mean(axis=(1, 2)),
            *(scores[goals[:, None] + goals > 2].sum(), scores[1:, 1:].sum()),
        )
        fields = dict(zip(FORECAST_COLUMNS, map(float, values), strict=True))
        return Prediction(self.teams[home], self.teams[away], scores=scores, **fields)

    def resolve_fixtures(self, matches: Matches) -> tuple[np.ndarray, np.ndarray]:
        """Return the fixtures' indices into `self.teams`, shaped (side, fixture), and their neutral flags."""
        require_matches(matches)
        teams, inverse = np.unique(np.asarray(matches.fixtures, int), return_inverse=True)
        fitted = [find_team(self.teams, matches.teams[team], allow_partial=False) for team in teams]
        sides = np.array(fitted, int)[inverse].reshape(-1, 2).T
        neutral = np.logical_or(matches.neutral_fixtures, not self.is_home_rate_bounded)
        return sides, np.broadcast_to(neutral, sides.shape[1])


@dataclass(frozen=True, eq=False)
class Prediction:
    """`scores[i, j]` is the probability that the home team scores i and the away team j.

    `home_goals` and `away_goals` are expectations. `over_2_5` is the probability of three goals or more.
    """

    home_team: str
    away_team: str
    home_win: float
    draw: float
    away_win: float
    scores: np.ndarray
    home_goals: float
    away_goals: float
    over_2_5: float
    both_score: float

    def likely_scores(self, count: int = 5) -> list[tuple[int, int, float]]:
        """Return (home goals, away goals, probability) tuples, the most probable first.

        Args:
            count: The number of scores.
        """
        cells = np.divmod(np.argsort(-self.scores, axis=None)[:count], len(self.scores))
        return [
            (int(home), int(away), float(self.scores[home, away])) for home, away in zip(*cells, strict=True)
        ]

    def __repr__(self) -> str:
        probabilities = f"home win {self.home_win:.1%}, draw {self.draw:.1%}, away win {self.away_win:.1%}"
        return f"{self.home_team} v {self.away_team}: {probabilities}"


def find_opponents(teams: list[str], home_team: Any, away_team: Any) -> tuple[int, int]:
    home, away = find_team(teams, home_team), find_team(teams, away_team)
    if home == away:
        raise ValueError(f"{teams[home]} cannot play itself. Name two teams.")
    return home, away


def predict(result: Result, home_team: str, away_team: str, neutral: bool = False) -> Prediction:
    """Return one match's outcome and score probabilities, averaged over the posterior.

    Args:
        result: From `football.sample`, called without `keep`.
        home_team: A team's name in any case and spacing, or a part of it that matches no other team.
        away_team: The opponent's name.
        neutral: Omit the home advantage.
    """
    fit = StrengthDraws.from_result(result)
    home, away = find_opponents(fit.teams, home_team, away_team)
    if not (neutral or fit.is_home_rate_bounded):
        raise ValueError("the fitted matches do not identify the home advantage. Pass neutral=True.")
    return fit.predict_match(home, away, neutral)


def forecast_fixtures(result: Result, matches: Matches) -> Any:
    """Return a DataFrame with a row for each of `matches.fixtures`, in order of date.

    Its columns are `round`, `date`, `home`, `away`, `neutral`, and the numbers of a `Prediction`. Round 1 is
    the next. Fixtures that have no date, or one before the latest result, come after the others.

    Args:
        result: From `football.sample`, called without `keep`.
        matches: The results and fixtures.
    """
    import pandas as pd

    require_matches(matches)
    count = len(matches.fixtures)
    fit = StrengthDraws.from_result(result, min(MAX_DRAWS, max(MIN_DRAWS, MAX_TOTAL_DRAWS // (count or 1))))
    (home, away), neutral = fit.resolve_fixtures(matches)
    names, dates = np.array(fit.teams, object), np.broadcast_to(matches.fixture_dates, count)
    fixtures = {"date": dates, "home": names[home], "away": names[away], "neutral": neutral}
    predictions = map(vars, map(fit.predict_match, home, away, neutral, strict=True))
    values = [[prediction[name] for name in FORECAST_COLUMNS] for prediction in predictions]
    table = pd.DataFrame(fixtures).join(pd.DataFrame(values, columns=FORECAST_COLUMNS, dtype=float))

    days, sides = dates.astype("datetime64[D]").astype(int), np.c_[home, away]
    is_scheduled = ~np.isnat(dates) & ~(dates < pd.Series(matches.dates).max().to_datetime64())
    scheduled, other = np.flatnonzero(is_scheduled), np.flatnonzero(~is_scheduled)
    rounds = [scheduled[indices] for indices in split_rounds(sides[scheduled], days[scheduled])]
    rounds += [other[indices] for indices in split_rounds(sides[other], np.arange(len(other)))]
    table = table.iloc[np.concatenate(rounds) if rounds else []].reset_index(drop=True)
    table.insert(0, "round", np.repeat(1 + np.arange(len(rounds)), list(map(len, rounds))))
    return table


@dataclass(frozen=True, eq=False)
class Season:
    """`places[t, k]` is the probability that `teams[t]` ends in place k + 1."""

    teams: list[str]
    played: np.ndarray
    points: np.ndarray
    expected_points: np.ndarray
    places: np.ndarray
    num_seasons: int


def simulate_season(result: Result, matches: Matches, num_seasons: int = 20_000, seed: int = 0) -> Season:
    """Simulate `matches.fixtures`, each season under one posterior draw, and add the played results.

    A win is three points. Ties are broken by goal difference, then goals scored, then at random. If only
    neutral matches were fitted, the fixtures are neutral too.

    Args:
        result: From `football.sample`, called without `keep`.
        matches: The season's results and fixtures.
        num_seasons: The number of simulations.
        seed: The random seed.
    """
    num_seasons, fit = checks.require_count("num_seasons", num_seasons), StrengthDraws.from_result(result)
    fitted_fixtures, neutral = fit.resolve_fixtures(matches)
    size, rng = len(matches.teams), np.random.default_rng(seed)
    fixtures = np.asarray(matches.fixtures, int).reshape(-1, 2).T
    sides = np.stack([matches.home, matches.away]).astype(int)
    current_standings = compute_standings(
        sides, np.stack([matches.home_goals, matches.away_goals])[:, None], size
    )

    points, places = np.zeros(size), np.zeros(size * size)
    batch = max(1, BATCH_ELEMENTS // (fixtures.size + size))
    for first in range(0, num_seasons, batch):
        draws = rng.integers(len(fit.home), size=min(batch, num_seasons - first))
        goals = rng.poisson(fit.compute_rates(draws, fitted_fixtures, neutral))
        final = current_standings + compute_standings(fixtures, goals, size)
        order = np.lexsort([rng.random(final.shape[1:]), *-final[::-1]])
        points += final[0].sum(axis=0)
        places += np.bincount((order * size + np.arange(size)).ravel(), minlength=size * size)
    played, current_points = np.bincount(sides.ravel(), minlength=size), current_standings[0, 0].astype(int)
    return Season(
        matches.teams,
        played,
        current_points,
        points / num_seasons,
        places.reshape(size, size) / num_seasons,
        num_seasons,
    )


def compute_standings(sides: np.ndarray, goals: np.ndarray, size: int) -> np.ndarray:
    """Return points, goal difference and goals scored, each shaped (season, team).

    `sides` is shaped (side, match), and `goals` (side, season, match).
    """
    margin, count = goals.astype(float) - goals[::-1], goals.shape[1]
    cells = (sides[:, None] + size * np.arange(count)[:, None]).ravel()
    columns = WIN_POINTS * (margin > 0) + (margin == 0), margin, goals
    return np.stack(
        [np.bincount(cells, values.ravel(), count * size).reshape(count, size) for values in columns]
    )
