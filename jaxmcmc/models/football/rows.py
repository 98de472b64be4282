"""Parse and select the rows of one table of matches."""

import contextlib
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from jaxmcmc.files.dates import is_date, parse_date_column
from jaxmcmc.files.tables import Table
from jaxmcmc.files.text import format_list
from jaxmcmc.models.football import cells, status
from jaxmcmc.models.football.columns import ColumnOptions
from jaxmcmc.models.football.headings import SIDES, normalize_label
from jaxmcmc.models.football.matches import normalize_team_name
from jaxmcmc.models.football.odds import read_odds_probabilities

GOALS, ODDS = ["home_goals", "away_goals"], ["home_win", "draw", "away_win"]

type Selection = str | int | Sequence[str | int] | None


def parse_rows(
    table: Table,
    options: ColumnOptions,
    date_order: str | None,
    selections: Mapping[str, Selection],
    first_day: np.datetime64 | None,
    require_dates: bool,
) -> tuple[Any, list[str]]:
    """Return a DataFrame of one file's selected matches, and notes."""
    import pandas as pd

    table, declared = status.read_declared_statuses(table, options)
    goals, roles = _parse_goals(table), table.roles
    spellings = np.stack([table.parse_column(side, cells.parse_team, object) for side in SIDES])
    statuses = status.resolve_statuses(table, declared, spellings, goals)
    is_match = ~np.isin(statuses, status.SKIPPED)
    played = is_match & (goals[0] != cells.UNPLAYED) & (statuses != "unfinished")
    neutral = "neutral" in roles and table.parse_column("neutral", cells.parse_neutral, bool)
    dates, notes = _read_dates(table, options, date_order)

    kept = np.logical_and.reduce([_select_rows(table, *pair) for pair in selections.items()])
    if require_dates or first_day is not None:
        purpose = "--half-life and --backtest need" if require_dates else "--since needs"
        advice = (
            "" if "date" in roles or not np.isnat(dates).all() else " Name the column with --date-column."
        )
        cause = f"the match has no date, which {purpose}.{advice}"
        table.require(~(kept & played & np.isnat(dates)), lambda row: cause)
    if first_day is not None:
        kept &= ~(dates < first_day)
    notes += status.describe_statuses(table, np.where(kept, statuses, ""))
    if "score" in roles and roles["away"] < roles["home"]:
        notes.append(
            "The away team's column comes first, but scores were read with the home team's goals first."
        )
    spellings[:, is_match] = _parse_teams(table.select_rows(is_match), spellings[:, is_match])
    values = *map(partial(pd.Series, dtype=object), spellings), *goals, *read_odds_probabilities(table).T
    rows = pd.DataFrame(dict(zip((*SIDES, *GOALS, *ODDS), values, strict=True))).assign(
        number=table.frame.index.to_numpy(),
        played=played,
        neutral=neutral,
        date=dates,
        **{role: table.get_column(role) if role in roles else "" for role in selections},
    )
    return rows[kept & is_match], notes


def _read_dates(table: Table, options: ColumnOptions, order: str | None) -> tuple[np.ndarray, list[str]]:
    """Return the dates and any note. With no known heading, use the only column that holds dates."""
    if "date" in table.roles:
        return parse_date_column(table, "date", order), []
    missing = np.full(len(table), "NaT", "datetime64[D]")
    unused = [] if "date" in options else sorted(set(table.frame) - set(table.roles.values()))
    columns = [column for column in unused if is_date(next(filter(None, table.frame[column]), "").strip())]
    if not columns:
        return missing, []
    headings = format_list(["".join(table.headings[column : column + 1]) or column + 1 for column in columns])
    if len(columns) == 1:
        with contextlib.suppress(ValueError):
            dates = parse_date_column(replace(table, roles={"date": columns[0]}), "date", order)
            return dates, [f"Read the dates from column {headings}."]
    return missing, [
        f"Ignored the dates in column {headings}. Select a column with --date-column (in Python, columns)."
    ]


def _parse_goals(table: Table) -> np.ndarray:
    """Return the goals, shaped (side, match)."""
    if "score" in table.roles:
        return table.parse_column("score", cells.parse_score, int).T
    if "home_goals" not in table.roles:
        return np.full((2, len(table)), cells.UNPLAYED)
    goals = np.stack(
        [table.parse_column(f"{side}_goals", partial(cells.parse_goals, side=side), int) for side in SIDES]
    )
    missing = goals == cells.UNPLAYED
    table.require(
        missing[0] == missing[1],
        lambda row: (
            f"only half a score: the {SIDES[int(missing[1, row])]} goals are missing. Give both, or neither."
        ),
    )
    return goals


def _parse_teams(table: Table, spellings: np.ndarray) -> np.ndarray:
    """Return the names shaped (side, match), or integers if most names are numbers."""

    def parse_index(cell: str) -> int:
        value = cells.parse_number(cells.parse_team(cell))
        if not (0 <= value <= 10**15 and value.is_integer()):
            raise ValueError(f"a team's index must be a whole number from 0 up, but is {cell!r:.40}.")
        return int(value)

    counts = Counter(spellings.flat)
    if 2 * sum(count for name, count in counts.items() if cells.NUMBER.fullmatch(name)) > spellings.size:
        spellings = np.stack([table.parse_column(side, parse_index, object) for side in SIDES])
    names, sides = index_teams(spellings)
    table.require(sides[0] != sides[1], lambda row: f"{names[sides[0, row]]} plays itself.")
    return spellings


def index_teams(spellings: np.ndarray) -> tuple[list[str], np.ndarray]:
    """Return the sorted names, in their most frequent spelling, and indices shaped (side, match)."""
    import pandas as pd

    codes, distinct = pd.factorize(spellings.ravel())
    digits = max((len(str(name)) for name in distinct if isinstance(name, int)), default=0)
    names = [f"Team {name:0{digits}}" if isinstance(name, int) else name for name in distinct]
    most_frequent: dict[str, str] = {}
    is_one_case = [name.isupper() or name.islower() for name in names]
    for *_, name in sorted(zip(-np.bincount(codes), is_one_case, names, strict=True)):
        most_frequent.setdefault(normalize_team_name(name), name)
    teams, indices = np.unique([most_frequent[normalize_team_name(n)] for n in names], return_inverse=True)
    return teams.tolist(), indices[codes].reshape(2, -1)


def _normalize_value(value: object) -> str:
    return normalize_label(re.sub(r"\.0$", "", str(value)))


def list_labels(cells: Iterable[str]) -> list[str]:
    """Return one spelling of each season or division."""
    return sorted({_normalize_value(cell): cell for cell in dict.fromkeys(cells) if cell}.values())


def _list_selection(selection: Selection) -> list[Any]:
    return [] if selection is None else list(np.atleast_1d(np.asarray(selection, object)))


def require_labels(source: str, tables: Sequence[Table], role: str, selection: Selection) -> None:
    if selection is None:
        return
    if missing := [table.source for table in tables if role not in table.roles]:
        raise ValueError(
            f"{missing[0]}: found no {role} column to choose from. Name it with --{role}-column."
        )
    labels = list_labels(np.concatenate([table.get_column(role) for table in tables]))
    for label in _list_selection(selection):
        if _normalize_value(label) not in map(_normalize_value, labels):
            ranked = sorted(labels, key=lambda other: _normalize_value(label) not in _normalize_value(other))
            raise ValueError(f"{source}: there is no {role} {label!s:.40}. It has {format_list(ranked, 20)}.")


def _select_rows(table: Table, role: str, selection: Selection) -> np.ndarray:
    if selection is None:
        return np.ones(len(table), bool)
    requested = set(map(_normalize_value, _list_selection(selection)))
    return table.parse_column(role, lambda cell: _normalize_value(cell) in requested, bool)
