"""The `Matches` type, and the bundled season."""

import csv
import difflib
import numbers
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.resources import files
from typing import Any

import numpy as np

from jaxmcmc import checks
from jaxmcmc.files.text import format_list

MAX_TEAMS = 2000  # the model holds two matrices of shape (team, team)
PER_MATCH_FIELDS = ("home", "away", "home_goals", "away_goals", "neutral", "dates")
NO_DATE = np.datetime64("NaT", "D")


@dataclass(frozen=True, eq=False)
class Matches:
    """Played matches and unplayed fixtures.

    Args:
        teams: The teams' names.
        home: Each played match's home team, as an index into `teams`.
        away: Each played match's away team.
        home_goals: Each played match's home goals.
        away_goals: Each played match's away goals.
        neutral: Whether each played match was at a neutral venue.
        dates: Each played match's date, or NaT.
        fixtures: The home and away team indices of the unplayed matches, shaped (fixture, 2).
        neutral_fixtures: Whether each fixture is at a neutral venue.
        is_one_season: Whether all are of one season and division, so that a league table is defined.
        notes: The reader's warnings.
        fixture_dates: Each fixture's date, or NaT.
        odds_probabilities: The probabilities of a home win, a draw and an away win that the bookmakers' odds
            imply, shaped (match, 3), with NaN for a match without odds. `None` if there are no odds.
    """

    teams: list[str]
    home: np.ndarray
    away: np.ndarray
    home_goals: np.ndarray
    away_goals: np.ndarray
    neutral: np.ndarray
    dates: np.ndarray
    fixtures: np.ndarray
    neutral_fixtures: np.ndarray | bool = False
    is_one_season: bool = True
    notes: tuple[str, ...] = ()
    fixture_dates: np.ndarray | np.datetime64 = NO_DATE
    odds_probabilities: np.ndarray | None = None

    def __post_init__(self) -> None:
        if not 2 <= len(self.teams) <= MAX_TEAMS:
            raise ValueError(
                f"there must be from 2 to {MAX_TEAMS:,} teams, but there are {len(self.teams):,}."
            )
        for name in PER_MATCH_FIELDS:
            if np.shape(getattr(self, name)) != (len(self),):
                shape = np.shape(getattr(self, name))
                raise ValueError(
                    f"{name} must have an entry for each of {len(self)} matches, but has shape {shape}."
                )
        for name in "home", "away":
            rule, advice = f"an index from 0 to {len(self.teams) - 1}", "Number the teams as in teams."
            checks.require_each(
                getattr(self, name), lambda x: np.isin(x, range(len(self.teams))), name, rule, advice
            )
        for name in "home_goals", "away_goals":
            rule, advice = "whole numbers from 0 up", "Leave out matches that have no score."
            checks.require_each(
                getattr(self, name), lambda x: (x >= 0) & (x == np.floor(x)), name, rule, advice
            )

    def __len__(self) -> int:
        return len(self.home)

    def select_played(self, selection: np.ndarray) -> Matches:
        """Return a copy with only some of the played matches. The teams and fixtures are unchanged.

        Args:
            selection: A Boolean mask or indices.
        """
        odds = None if self.odds_probabilities is None else self.odds_probabilities[selection]
        fields = {name: getattr(self, name)[selection] for name in PER_MATCH_FIELDS}
        return replace(self, **fields, odds_probabilities=odds)

    def require_dates(self, purpose: str) -> None:
        if (is_missing := np.isnat(self.dates)).any():
            raise ValueError(
                f"{purpose} needs a date for every played match, but {is_missing.sum():,} of {len(self):,} "
                "have none."
            )

    def compute_weights(self, half_life: float | None) -> np.ndarray:
        """Return 2^(-age / half_life) for each match, where age is in days before the latest match."""
        if half_life is not None and not (isinstance(half_life, numbers.Real) and half_life > 0):
            raise ValueError(f"half_life must be a positive number of days, but got {half_life!r:.40}.")
        if half_life in (None, np.inf) or not len(self):
            return np.ones(len(self))
        self.require_dates("half_life")
        return np.exp2((self.dates - self.dates.max()) / np.timedelta64(1, "D") / half_life)

    def describe_disconnected_teams(self) -> list[str]:
        """Return notes on teams without results, and on groups of teams that no chain of matches connects."""
        component = np.arange(len(self.teams))
        home, away = np.divmod(np.unique(self.home.astype(int) * len(component) + self.away), len(component))
        while (component[home] != component[away]).any():
            lowest = np.minimum(component[home], component[away])
            np.minimum.at(component, np.r_[home, away], np.r_[lowest, lowest])
            component = component[component]
        teams, has_played = np.array(self.teams, object), np.isin(range(len(component)), np.r_[home, away])
        new = list(teams[~has_played])
        outside = list(teams[has_played & (component != np.bincount(component).argmax())])
        return [
            f"There are no results for {format_list(new)}. Such a team gets the prior for a new team, which "
            "is centred on the average team. If it has results under another name, use that name."
        ] * bool(new) + [
            f"The teams form {len(set(component[has_played]))} groups that never meet, through any chain of "
            f"matches. Outside the largest are {format_list(outside)}. Comparisons between groups depend "
            "only on the prior."
        ] * bool(outside)

    @classmethod
    def from_results(
        cls, home: Sequence[str], away: Sequence[str], home_goals: Any, away_goals: Any
    ) -> Matches:
        """Build `Matches` from team names and goals, with no neutral venues, dates or fixtures.

        Args:
            home: Each match's home team name.
            away: Each match's away team name.
            home_goals: Each match's home goals.
            away_goals: Each match's away goals.
        """
        teams, indices = np.unique([*home, *away], return_inverse=True)
        return cls(
            teams=teams.tolist(),
            home=indices[: len(home)],
            away=indices[len(home) :],
            home_goals=np.asarray(home_goals),
            away_goals=np.asarray(away_goals),
            neutral=np.zeros(len(home), bool),
            dates=np.full(len(home), NO_DATE),
            fixtures=np.zeros((0, 2), int),
        )


def normalize_team_name(name: str) -> str:
    """Remove case, spaces and a final full stop."""
    return "".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".")


def require_matches(matches: Any) -> None:
    if not isinstance(matches, Matches):
        raise TypeError(f"matches must come from football.read(path) or be Matches, but got {matches!r:.60}.")


def split_rounds(sides: np.ndarray, days: np.ndarray, min_days: int = 1) -> list[np.ndarray]:
    """Return each round's match indices. `sides` is shaped (match, side), and `days` are integers.

    A round ends before the first day, at least `min_days` after its start, on which a team plays again.
    """
    order = np.argsort(days, kind="stable")
    rounds: list[list[int]] = []
    teams: set[int] = set()
    for day in np.split(order, np.flatnonzero(np.diff(days[order])) + 1) if len(days) else ():
        playing = set(sides[day].flat)
        if not rounds or (teams & playing and days[day[0]] - days[rounds[-1][0]] >= min_days):
            rounds.append([])
            teams = set()
        rounds[-1].extend(day)
        teams |= playing
    return list(map(np.array, rounds))


def find_team(teams: Sequence[str], name: Any, allow_partial: bool = True) -> int:
    """Return the index of the team with this name, or else of the only one whose name contains it."""
    if isinstance(name, int | np.integer) and 0 <= name < len(teams):
        return int(name)
    if name in teams:
        return list(teams).index(name)
    keys, key = [normalize_team_name(str(team)) for team in teams], normalize_team_name(str(name))
    if key in keys:
        return keys.index(key)
    if allow_partial and (part := _join_words(name)).strip():
        names = list(map(_join_words, teams))
        for pattern in part, part.strip():  # whole words first, so Ham is West Ham and not Fulham
            if len(found := [index for index, words in enumerate(names) if pattern in words]) == 1:
                return found[0]
            if found:
                candidates = format_list([teams[index] for index in found])
                raise ValueError(f"the team {name!r:.60} is ambiguous. It matches {candidates}.")

    def compute_similarity(team: int) -> float:
        is_substring = key in keys[team] or keys[team] in key
        return is_substring + difflib.SequenceMatcher(None, key, keys[team]).ratio()

    nearest = [teams[team] for team in sorted(range(len(teams)), key=compute_similarity, reverse=True)[:3]]
    raise ValueError(f"there is no team {name!r:.60}. The nearest names are {format_list(nearest)}.")


def _join_words(name: Any) -> str:
    """Return the words in lower case and without accents, with a space before and after each."""
    letters = (c for c in unicodedata.normalize("NFKD", str(name)) if not unicodedata.combining(c))
    return f" {' '.join(re.findall(r'\w+', ''.join(letters).casefold()))} "


def premier_league_2013_14() -> Matches:
    """Return the 380 matches of the 2013-14 Premier League. The scores are from football-data.co.uk."""
    text = files(__package__).joinpath("premier_league_2013_14.csv").read_text(encoding="utf-8")
    home, away, *goals = zip(*list(csv.reader(text.splitlines()))[1:], strict=True)
    return Matches.from_results(home, away, *np.array(goals, int))
