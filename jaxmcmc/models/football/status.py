"""Determine each row's status: played, scheduled, cancelled, awarded or a bye."""

import re
from dataclasses import replace

import numpy as np

from jaxmcmc.files.tables import Table
from jaxmcmc.files.text import format_list
from jaxmcmc.models.football import cells
from jaxmcmc.models.football.columns import SCORE_ROLES, ColumnOptions
from jaxmcmc.models.football.headings import SIDES, normalize_label

# Searched for in any column. The keyword must open the cell, so "Goal cancelled by VAR" has no status.
# An abbreviation must also end it, because Abd is a name too.
STATUS_TEXT = re.compile(
    rf"(?P<score>\d+\s*{cells.DASH}\s*\d+)?[\s(\[]*(?:(?:match|game|fixture|status|is)[\s_]*)?(?:"
    r"(?P<awarded>awarded|walk.?over|forfeit(?:ed)?|(?:awd|w[/.]o)\W*$)"
    r"|(?P<cancelled>cancell?ed|abandoned|annull?ed|not.played|abgesagt|annulé|(?:cancel|anul)ad[oa]"
    r"|(?:canc|aband|abd|void|voided)\W*$)"
    r"|(?P<bye>bye$)"
    r"|(?P<postponed>postponed|ppd)"
    r")(?![^\W\d])",
    re.IGNORECASE,
)
# Later in a cell, these may describe a penalty or the match, so they only add a note.
AWARD_MENTION = re.compile(r"\b(awarded|walk.?over|forfeit)", re.IGNORECASE)
# These are too ambiguous for any column but the status column. They match normalized labels.
UNFINISHED = re.compile(
    r"(status|match)?(scheduled|timed|notstarted|ns|tb[acd]|upcoming|incomplete|live|inplay|inprogress|paused"
    r"|halftime|ht|[12]h|(first|second)half|susp(ended)?|interrupted|postponed|ppd|pst)"
)
FINISHED = re.compile(r"(status|match)?(finished.*|complete.?|played|final.*|ended|ft|fulltime|aet|pens?|)")
BYE_TEAM = re.compile(r"\W*(bye|freilos|spielfrei)\W*", re.IGNORECASE)
PLACEHOLDER_TEAM = re.compile(
    r"\W*(|n\W*[an]|nan|null|none|unknown|t\W?b\W?[acd]\W*\d*|to be \w+"
    r"|(.*\W)?(winners?|losers?|runners?.up|sieger|verlierer)(\W.*)?|.*\bgroup [a-l]\b.*"
    r"|[wl]\d+|[1-4][a-l](/?[a-l])*)\W*",  # W49, 1A, 3A/B/C
    re.IGNORECASE,
)
NOTES = {
    "cancelled": "Skipped {rows}: cancelled or abandoned.",
    "bye": "Skipped {rows}: a bye, or a team that is not yet known.",
    "walkover": "Skipped {rows}: awarded without a score. The table gives no points for it.",
    "awarded": "The result in {rows} was awarded. Its listed score counts in the fit and the table.",
    "award_mention": "The text in {rows} mentions an award or a forfeit. The row is used as listed.",
    "unfinished": "Ignored the score in {rows}: the match is not finished, so it is a fixture.",
    "unknown": "The status in {rows} is not recognised, so the score alone says whether it was played.",
}
SKIPPED = ("cancelled", "bye", "walkover")


def read_declared_statuses(table: Table, options: ColumnOptions) -> tuple[Table, np.ndarray]:
    """Return the table without status text in its scores and dates, and each row's declared status or ""."""
    statuses = np.full(len(table), "", object)
    if "status" in table.roles:
        labels = table.parse_column("status", normalize_label, object)
        distinct = set(labels)
        unknown = [label for label in distinct if not FINISHED.fullmatch(label) and len(distinct) > 1]
        statuses[np.isin(labels, unknown)] = "unknown"
        statuses[np.isin(labels, list(filter(UNFINISHED.fullmatch, distinct)))] = "unfinished"

    if "status" in options:
        columns = [table.roles["status"]] if options["status"] else []
    else:
        names = {table.roles.get(role) for role in (*SIDES, "season", "division")}
        columns = [column for column in table.frame if column not in names]
    parsed_columns = {table.roles.get(role) for role in (*SCORE_ROLES, "date")}
    values = table.frame.to_numpy(copy=True)
    texts = set(values[:, columns].flat)
    if mentions := set(filter(AWARD_MENTION.search, texts)):
        statuses[table.frame[columns].isin(mentions).any(axis=1).to_numpy() & (statuses == "")] = (
            "award_mention"
        )
    keywords = {cell: match for cell in texts if (match := _match_status(cell))}
    for column in columns:
        for cell in keywords.keys() & set(values[:, column]) if keywords else ():
            rows = values[:, column] == cell
            status = keywords[cell].lastgroup
            stronger = ["awarded", "cancelled", "unfinished"] if status == "postponed" else ["awarded"]
            statuses[rows & ~np.isin(statuses, stronger)] = status
            if column in parsed_columns:
                values[rows, column] = keywords[cell]["score"] or ""
        heading = "".join(table.headings[column : column + 1])
        if flag := _match_status(heading.rpartition(".")[2]):  # a Boolean column such as `status.cancelled`
            statuses[[cell.strip().casefold() in cells.TRUE for cell in values[:, column]]] = flag.lastgroup
    frame = type(table.frame)(values, table.frame.index, dtype=object) if keywords else table.frame
    return replace(table, frame=frame), statuses


def resolve_statuses(table: Table, declared: np.ndarray, teams: np.ndarray, goals: np.ndarray) -> np.ndarray:
    """Return "played", "scheduled" or a key of `NOTES` for each row. `teams` and `goals` are (side, row)."""
    has_score, names = goals[0] != cells.UNPLAYED, set(teams.flat)

    def has_team_in(selected: set[str]) -> np.ndarray:
        return np.isin(teams, list(selected)).any(axis=0)

    # A name with a result is a real team: NA is also Namibia.
    placeholders = set(filter(PLACEHOLDER_TEAM.fullmatch, names)) - (set(teams[:, has_score].flat) - {""})
    is_bye = has_team_in(set(filter(BYE_TEAM.fullmatch, names))) | (declared == "bye")
    is_bye |= has_team_in(placeholders) & ~has_score
    # A postponed match with a real score was played later, but 0-0 is a default value.
    is_unfinished = (declared == "unfinished") | ((declared == "postponed") & ~goals.any(axis=0))
    conditions = {
        "cancelled": declared == "cancelled",
        "bye": is_bye,
        "walkover": (declared == "awarded") & ~has_score,
        "awarded": declared == "awarded",
        "unfinished": is_unfinished & has_score,
        "unknown": declared == "unknown",
        "award_mention": declared == "award_mention",
        "played": has_score,
    }
    statuses = np.select(list(conditions.values()), list(conditions), "scheduled")
    for side, side_names in zip(SIDES, teams, strict=True):
        is_valid = (side_names != "") | np.isin(statuses, SKIPPED)
        table.require(is_valid, lambda row, side=side: f"the {side} team is missing.")  # type: ignore[misc]
    return statuses


def describe_statuses(table: Table, statuses: np.ndarray) -> list[str]:
    """Return a note for each status other than played and scheduled."""
    return [
        note.format(rows=f"{table.unit} {format_list(rows)}")
        for status, note in NOTES.items()
        if (rows := list(table.frame.index[statuses == status]))
    ]


def _match_status(cell: str) -> re.Match[str] | None:
    return STATUS_TEXT.match(cell.strip())
