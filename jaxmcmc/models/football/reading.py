"""Read results and fixtures into `Matches`."""

import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxmcmc.files.dates import ORDERS, parse_day_argument
from jaxmcmc.files.tables import Table
from jaxmcmc.files.text import ReadingWarning, format_list
from jaxmcmc.models.football.columns import validate_column_options
from jaxmcmc.models.football.headings import SIDES, normalize_label
from jaxmcmc.models.football.matches import MAX_TEAMS, Matches, premier_league_2013_14
from jaxmcmc.models.football.rows import (
    GOALS,
    ODDS,
    Selection,
    index_teams,
    list_labels,
    parse_rows,
    require_labels,
)
from jaxmcmc.models.football.sources import read_table, read_table_or_fixtures

MAX_SEASON_DAYS = 500  # a season lasts under a year, or 15 months if interrupted as in 2020
MAX_SPLIT_SEASON_DAYS = 330  # for several files, which more often hold consecutive seasons


def read(
    path: Any,
    *,
    season: Selection = None,
    division: Selection = None,
    since: Any = None,
    columns: Mapping[str, str | int | None] | None = None,
    date_order: str | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
    require_dates: bool = False,
) -> Matches:
    """Read matches from delimited text, a workbook, JSON or a DataFrame.

    Rows with no score are fixtures. Skipped and unusual rows are listed in `notes`, and each note is also a
    `ReadingWarning`.

    Args:
        path: A file, which may be compressed, or a DataFrame, or a list of them. A match that is in several
            is counted once, and one of them may be a list of fixtures with no score column.
        season: Keep only this season, or these seasons.
        division: Keep only this division, league or tournament, or these.
        since: Keep only matches from this date on, such as `"2020-01-01"`.
        columns: The heading, or number from 1, of the column for any of `home`, `away`, `home_goals`,
            `away_goals`, `score`, `date`, `neutral`, `season`, `division` and `status`. `None` ignores one.
        date_order: `"dmy"`, `"mdy"` or `"ymd"`, if the dates are ambiguous.
        sheet: The sheet to read, if several sheets of a workbook hold matches.
        encoding: The text's encoding, if it is not Unicode or Windows-1252.
        require_dates: Reject a played match that has no date.
    """
    import pandas as pd

    if date_order not in (None, *ORDERS):
        raise ValueError(f"date_order must be one of {ORDERS}, but got {date_order!r}.")
    first_day = None if since is None else parse_day_argument("since", since)
    options, selections = validate_column_options(columns), {"season": season, "division": division}
    if not (paths := path if isinstance(path, list | tuple) else [path]):
        raise ValueError("path must name at least one file, but is an empty list.")
    read_file = read_table if len(paths) == 1 else read_table_or_fixtures
    tables, file_notes = zip(*(read_file(each, options, sheet, encoding) for each in paths), strict=True)
    source = format_list([table.source for table in tables]) if len(tables) > 1 else tables[0].source
    for role, selection in selections.items():
        require_labels(source, tables, role, selection)

    parts, notes = [], []
    for index, table in enumerate(tables):
        part, row_notes = parse_rows(table, options, date_order, selections, first_day, require_dates)
        parts.append(part.assign(file=index))
        notes += [f"{table.source}: " * (len(tables) > 1) + note for note in file_notes[index] + row_notes]
    rows = pd.concat(parts, ignore_index=True)
    if not rows["played"].any():
        among = "" if (season, division, since) == (None,) * 3 else " among those selected"
        raise ValueError(" ".join([f"{source}: found no played matches{among}.", *notes]))
    teams, (rows["home"], rows["away"]) = index_teams(rows[list(SIDES)].to_numpy(object).T)
    if len(teams) > MAX_TEAMS:
        raise ValueError(f"{source}: the limit is {MAX_TEAMS:,} teams, but it has {len(teams):,}.")

    rows, duplicate_notes = _drop_duplicates(rows, tables)
    competition_notes = _describe_mixed_competitions(rows)
    played, fixtures = rows[rows["played"]], rows[~rows["played"]]
    odds = played[ODDS].to_numpy()
    matches = Matches(
        teams,
        **{name: played[name].to_numpy(copy=True) for name in (*SIDES, *GOALS, "neutral")},
        dates=played["date"].to_numpy("datetime64[D]"),
        fixtures=fixtures[list(SIDES)].to_numpy(copy=True),
        neutral_fixtures=fixtures["neutral"].to_numpy(copy=True),
        is_one_season=not competition_notes,
        fixture_dates=fixtures["date"].to_numpy("datetime64[D]"),
        odds_probabilities=odds if np.isfinite(odds).any() else None,
    )
    notes += competition_notes + _describe_similar_names(teams) + duplicate_notes
    matches = _apply_bundled_names(matches)
    matches = replace(matches, notes=(*notes, *matches.describe_disconnected_teams()))
    for note in matches.notes:
        warnings.warn(f"{source}: " * (len(tables) == 1) + note, ReadingWarning, stacklevel=2)
    return matches


def _describe_mixed_competitions(rows: Any) -> list[str]:
    """Return notes if the matches span several seasons or divisions."""
    labels = {role: list_labels(rows[role].unique()) for role in ("season", "division")}
    notes = [
        f"These matches are of {len(names):,} {role}s ({format_list(names)}), and are fitted as one. "
        f"Choose with --{role} (in Python, {role})."
        for role, names in labels.items()
        if len(names) > 1
    ]
    if len(labels["season"]) > 1 or (rows["season"] != "").groupby(rows["file"]).any().all():
        return notes
    first, last = rows["date"].min(), rows["date"].max()
    played = rows[rows["played"]]
    if (last - first).days > (MAX_SPLIT_SEASON_DAYS if rows["file"].nunique() > 1 else MAX_SEASON_DAYS):
        notes.append(
            f"These matches span several seasons, from {first.date()} to {last.date()}, and are fitted as "
            "one. Limit them with --since (in Python, since)."
        )
    elif played["file"].nunique() > 1 and played["date"].isna().any():
        notes.append("Without dates, these files are assumed to hold different seasons, and fitted as one.")
    return notes


def _describe_similar_names(teams: list[str]) -> list[str]:
    groups = defaultdict(list)
    for name in teams:
        groups[normalize_label(unicodedata.normalize("NFKD", name)) or name].append(name)
    return [
        f"{format_list(names)} differ only in accents or punctuation, and are counted as different teams."
        for names in groups.values()
        if len(names) > 1
    ][:5]


def _drop_duplicates(rows: Any, tables: Sequence[Table]) -> tuple[Any, list[str]]:
    """Drop a match that another file also lists, keeping its result. Within one file, only add a note."""

    def format_locations(is_selected: Any) -> str:
        return "; ".join(
            f"{tables[index].unit} {format_list(list(numbers))}"
            + f" of {tables[index].source}" * (len(tables) > 1)
            for index, numbers in rows[is_selected].groupby("file")["number"]
        )

    keys, is_dated, notes = ["date", *SIDES], rows["date"].notna(), []
    if len(tables) > 1:
        groups = rows.sort_values("played", ascending=False, kind="stable").groupby(keys, dropna=False)
        first = groups[["file", *GOALS]].transform("first").sort_index()
        is_repeated = is_dated & (first["file"] != rows["file"])
        if (conflicts := is_repeated & rows["played"] & (first[GOALS] != rows[GOALS]).any(axis=1)).any():
            row, other = rows[conflicts].iloc[0], tables[int(first["file"][conflicts].iloc[0])]
            location = f"{tables[row['file']].source}, {tables[row['file']].unit} {row['number']}"
            raise ValueError(f"{location}: {other.source} gives this match another score.")
        if is_repeated.any():
            notes.append(f"Skipped {format_locations(is_repeated)}: another file lists the same match.")
        rows, is_dated = rows[~is_repeated], is_dated[~is_repeated]
    if (is_duplicate := is_dated & rows.duplicated([*keys, *GOALS])).any():
        notes.append(f"A match is listed again, and counted again, in {format_locations(is_duplicate)}.")
    return rows, notes


def _apply_bundled_names(matches: Matches) -> Matches:
    """Name the teams of a matrix whose results are those of the bundled season."""

    def sort_results(matches: Matches) -> list[tuple[int, ...]]:
        return sorted(zip(matches.home, matches.away, matches.home_goals, matches.away_goals, strict=True))

    season = premier_league_2013_14()
    has_same_size = (len(matches), len(matches.teams)) == (len(season), len(season.teams))
    if (
        has_same_size
        and all(name.startswith("Team ") for name in matches.teams)
        and sort_results(matches) == sort_results(season)
    ):
        return replace(matches, teams=season.teams)
    return matches
