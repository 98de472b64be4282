"""Find a table's header row, and assign a role to each relevant column."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple, NoReturn

from jaxmcmc.files.tables import MAX_COLUMNS, CandidateRow
from jaxmcmc.files.text import format_list
from jaxmcmc.models.football.cells import NO_SCORE, NUMBER, SCORE
from jaxmcmc.models.football.headings import ROLES, SIDES, classify_heading, normalize_label

type ColumnOptions = Mapping[str, str | int | None]


GOAL_ROLES = ("home_goals", "away_goals")
MATRIX_ROLES = (*GOAL_ROLES, "home", "away")
SCORE_ROLES = {*GOAL_ROLES, "score"}


class MissingScoreError(ValueError):
    """The table has both teams' columns, and no column for a score or goals."""


class Header(NamedTuple):
    row: CandidateRow
    roles: dict[str, int]
    is_data: bool  # there is no header, and this is the first match


def validate_column_options(columns: ColumnOptions | None) -> ColumnOptions:
    options = {} if columns is None else columns
    if not isinstance(options, Mapping) or options.keys() - set(ROLES):
        raise ValueError(f"columns must be a dict with keys among {list(ROLES)}, but got {columns!r:.80}.")
    names = [str(name).casefold() for name in options.values() if name]
    if duplicates := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"columns must differ, but {duplicates[0]!r:.40} is given for two roles.")
    return options


def find_header(source: str, unit: str, rows: Iterable[CandidateRow], options: ColumnOptions) -> Header:
    """Return the first row that names the teams and the score, or else the first row of a matrix."""
    candidates = [(row, assign_roles(row.cells, options)) for row in rows]
    complete = [(row, roles) for row, roles in candidates if not _find_missing_roles(roles, options)]
    numbered = {role for role, name in options.items() if type(name) is int}
    if complete and numbered >= {"home", "away"} and ("score" in numbered or numbered >= set(GOAL_ROLES)):
        return _find_first_row(complete)
    if complete:
        header, roles = complete[0]
        _require_unique_headings(_format_location(source, unit, header), header.cells, roles, options)
        for row, _ in candidates[: candidates.index(complete[0])]:
            if row.separator == header.separator and _is_played(row, roles):
                raise ValueError(f"{source}, {unit} {row.number}: this match is above the header. Move it.")
        return Header(header, roles, is_data=False)
    uncommented = [row for row, _ in candidates if not "".join(row.cells[:1]).startswith("#")]
    return (not options and _find_matrix_start(source, unit, uncommented)) or _raise_missing_columns(
        source, unit, candidates, options
    )


def _get_score_cells(row: CandidateRow, roles: Mapping[str, int]) -> list[str]:
    return [
        row.cells[index] for role, index in roles.items() if role in SCORE_ROLES and index < len(row.cells)
    ]


def _is_played(row: CandidateRow, roles: Mapping[str, int]) -> bool:
    """Whether the row has two teams and a score. Four digits are a year in a title, not goals."""
    has_teams = all("".join(row.cells[roles[side] : roles[side] + 1]) for side in ("home", "away"))
    match = SCORE.fullmatch("-".join(re.sub(r"[.,]0+$", "", cell) for cell in _get_score_cells(row, roles)))
    return has_teams and match is not None and len(match[1]) < 4


def _find_first_row(complete: list[tuple[CandidateRow, dict[str, int]]]) -> Header:
    """Find the first row for columns given by number, skipping a title that splits at its spaces."""
    separator = next((row for row, roles in complete if _is_played(row, roles)), complete[0][0]).separator
    row, roles = next(pair for pair in complete if pair[0].separator == separator)
    is_data = any(
        NO_SCORE.fullmatch(cell) or re.match(r"\W*\d", cell) for cell in _get_score_cells(row, roles)
    )
    return Header(row, roles, is_data)


def _raise_missing_columns(
    source: str, unit: str, candidates: list[tuple[CandidateRow, dict[str, int]]], options: ColumnOptions
) -> NoReturn:
    """List every heading of the row that is most like a header, and an option for each missing column."""
    if not candidates:
        raise ValueError(f"{source}: found no table of matches.")
    row, roles = max(
        candidates,
        key=lambda pair: (len(pair[1]), sum(map(bool, pair[0].cells)) * (pair[0].separator != " ")),
    )
    location, missing = _format_location(source, unit, row), _find_missing_roles(roles, options)
    headings = format_list([cell for cell in row.cells if cell], MAX_COLUMNS)
    if options.get(role := missing[0]):
        raise ValueError(
            f"{location}: found no column {options[role]!r}, the value of {_format_flag(role)} (in Python, "
            f"columns[{role!r}]), among {headings}."
        )
    purposes = " or the ".join(role.replace("_", " ") + " team" * (role in SIDES) for role in missing)
    flags = ", ".join(map(_format_flag, missing))
    if "score" in missing:
        flags += f", or for separate goal columns {' and '.join(map(_format_flag, GOAL_ROLES))}"
    raise (MissingScoreError if missing == ["score"] else ValueError)(
        f"{location}: found no column for the {purposes} among {headings}. Give a heading or number with "
        f"{flags} (in Python, columns={{{role!r}: ...}})."
    )


def _format_location(source: str, unit: str, row: CandidateRow) -> str:
    return f"{source}, {unit} {row.number}" if row.number else source  # a DataFrame's header has number 0


def _format_flag(role: str) -> str:
    return f"--{role.replace('_', '-')}-column"


def assign_roles(cells: list[str], options: ColumnOptions) -> dict[str, int]:
    """Map each role to a column index: first by `options`, then by the headings in `cells`."""
    names = list(map(normalize_label, cells)) if options else []
    roles: dict[str, int] = {}
    for role, name in options.items():
        if type(name) is int:
            roles |= {role: name - 1} if 1 <= name <= len(cells) else {}
        elif name in cells and name:
            roles[role] = cells.index(name)
        elif name and normalize_label(name) and normalize_label(name) in names:
            roles[role] = names.index(normalize_label(name))
    classified = ((*classify_heading(cell), index) for index, cell in enumerate(cells))
    for role, _, index in sorted((role, rank, index) for role, rank, index in classified if role):
        if role not in options and index not in roles.values():
            roles.setdefault(role, index)
    if options.get("score"):
        return {role: index for role, index in roles.items() if role not in GOAL_ROLES}
    if roles.keys() & set(GOAL_ROLES):
        if roles.keys() >= set(GOAL_ROLES) or options.keys() & set(GOAL_ROLES):
            roles.pop("score", None)
    elif roles.keys() >= {*SIDES, "score"}:
        label = normalize_label(cells[roles["score"]])
        pair = [index for index, cell in enumerate(cells) if normalize_label(cell) == label]
        if len(pair) == 2:  # a "Goals" column for each team
            roles |= zip(GOAL_ROLES, pair[:: 1 if roles["home"] < roles["away"] else -1], strict=True)
            del roles["score"]
    return {role: index for role, index in roles.items() if not ("score" in roles and role in GOAL_ROLES)}


def _find_missing_roles(roles: Mapping[str, int], options: ColumnOptions) -> list[str]:
    score = GOAL_ROLES if roles.keys() & set(GOAL_ROLES) else ("score",)
    is_fixture_list = all(options.get(role, "") is None for role in SCORE_ROLES)
    required = [
        *(role for role, name in options.items() if name),
        *SIDES,
        *(() if is_fixture_list else score),
    ]
    return [role for role in required if role not in roles]


def _require_unique_headings(
    location: str, cells: list[str], roles: Mapping[str, int], options: ColumnOptions
) -> None:
    for role, column in roles.items():
        duplicates = [
            number for number, cell in enumerate(cells) if cell.casefold() == cells[column].casefold()
        ]
        if type(options.get(role)) is not int and set(duplicates) - set(roles.values()):
            raise ValueError(
                f"{location}: columns {duplicates[0] + 1} and {duplicates[1] + 1} are both called "
                f"{cells[column]!r:.40}. Choose by number with {_format_flag(role)} (in Python, columns)."
            )


def _find_matrix_start(source: str, unit: str, rows: list[CandidateRow]) -> Header | None:
    def find_numeric_cells(row: CandidateRow) -> list[int]:
        return [index for index, cell in enumerate(row.cells) if NUMBER.fullmatch(cell)]

    def resembles_match(row: CandidateRow) -> bool:  # one or two cells may be invalid
        return len(find_numeric_cells(row)) >= (3 if row.separator == " " else 2)

    template = next(
        (row for row in rows if 3 <= len(find_numeric_cells(row)) == sum(map(bool, row.cells)) <= 4), None
    )
    if template is None:
        return None
    rows = [row for row in rows if row.separator == template.separator]
    first = next(filter(resembles_match, rows))
    for row in rows[: rows.index(first)]:
        if len(row.cells) == 4 and re.search("goal|score", " ".join(row.cells[2:]), re.IGNORECASE):
            raise ValueError(
                f"{source}, {unit} {row.number}: the header {format_list(row.cells)} is not in a matrix's "
                "order: home goals, away goals, home team, away team. Name the columns with --home-column, "
                "--away-column, --home-goals-column and --away-goals-column."
            )
    start = find_numeric_cells(template)[0] if len(find_numeric_cells(template)) == 4 else 0
    return Header(first, {role: start + index for index, role in enumerate(MATRIX_ROLES)}, is_data=True)
