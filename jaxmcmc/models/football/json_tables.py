"""Find the match records in a JSON document, and flatten them into a table."""

import json
import re
from collections.abc import Iterator
from typing import Any

from jaxmcmc.models.football.columns import ColumnOptions, assign_roles
from jaxmcmc.models.football.headings import SIDES, classify_heading

JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*[{\]])|(?s:.{0,500})("matches"\s*:\s*\[|\n\[\s*\{)')
SAMPLE_SIZE = 20  # records at the start of a list that are searched for team columns


def read_json(source: str, text: str, options: ColumnOptions) -> Any:
    """Return a DataFrame with a row for each match, numbered from 1, and headings such as `score.ft`."""
    import pandas as pd

    spellings: dict[str, str] = {}

    def unify_key_case(entry: dict[str, Any]) -> dict[str, Any]:
        return {spellings.setdefault(key.casefold(), key): value for key, value in entry.items()}

    try:
        lists = list(_find_record_lists(json.loads(text, object_hook=unify_key_case), options))
    except json.JSONDecodeError as error:
        raise ValueError(f"{source}, line {error.lineno}: this is not valid JSON ({error.msg}).") from None
    except RecursionError:
        raise ValueError(f"{source}: this JSON is nested too deeply to be a list of matches.") from None
    records = [record for has_teams, items in lists if has_teams for record in items]
    records = records or max((items for _, items in lists), key=len, default=[])  # to report its headings
    for number, record in enumerate(records, 1):
        if not isinstance(record, dict):
            raise ValueError(f"{source}, match {number}: expected an object, but found {record!r:.40}.")

    frame = pd.json_normalize(records).astype(object)
    frame.index += 1
    is_nested = frame.map(lambda cell: isinstance(cell, list) and any(isinstance(x, dict) for x in cell))
    is_empty_list = frame.map(lambda cell: cell == [])
    is_event_column = is_nested.any() | (is_empty_list.any() & (is_empty_list | frame.isna()).all())
    frame = frame.loc[:, ~is_event_column].map(_format_score)  # without lists such as the scorers
    _merge_equivalent_columns(frame)
    _require_full_time_score(source, frame, options)
    return frame


def _find_record_lists(node: Any, options: ColumnOptions) -> Iterator[tuple[bool, list[Any]]]:
    """Yield each list of objects, with whether it has both team columns. Do not descend into matches."""
    import pandas as pd

    if not isinstance(node, dict | list):
        return
    items = node if isinstance(node, list) else [node]
    if sample := [item for item in items[:SAMPLE_SIZE] if isinstance(item, dict)]:
        has_teams = assign_roles(list(pd.json_normalize(sample).columns), options).keys() >= set(SIDES)
        if has_teams or items is node:
            yield has_teams, items
        if has_teams:
            return
    for item in items:
        for child in item.values() if isinstance(item, dict) else [item]:
            yield from _find_record_lists(child, options)


def _format_score(cell: Any) -> Any:
    """Write `[2, 1]` as `2-1`. Any other list is kept as JSON text, which the score parser rejects."""
    if not isinstance(cell, list):
        return cell
    if all(item is None for item in cell):
        return None
    if len(cell) == 2 and None not in cell:
        return "-".join(str(goals).removesuffix(".0") for goals in cell)
    return json.dumps(cell)


def _merge_equivalent_columns(frame: Any) -> None:
    """Merge, in place, the columns under which different records give the same field."""
    for heading in list(frame.columns):
        role, parent = classify_heading(heading)[0], heading.rpartition(".")[0]
        if role and parent in frame and role == classify_heading(parent)[0]:  # `score` and `score.ft`
            frame[parent] = frame[parent].combine_first(frame.pop(heading))
        # football-data.org adds a shoot-out's goals to `fullTime`, and then gives `regularTime` too.
        elif (full_time := heading.replace("regularTime", "fullTime")) != heading and full_time in frame:
            frame[full_time] = frame[heading].combine_first(frame[full_time])


def _require_full_time_score(source: str, frame: Any, options: ColumnOptions) -> None:
    """Reject a match with only an extra-time or shoot-out score, which would be read as a fixture."""
    if (column := assign_roles(list(frame.columns), options).get("score")) is not None:
        others = frame[frame.iloc[:, column].isna()].filter(regex=r"(?i)^score\.(?!ht$)")
        for (number, heading), cell in others.stack().dropna().items():
            if re.match(r"\d", str(cell)):
                raise ValueError(f"{source}, match {number}: it has {heading}, but no full-time score.")
