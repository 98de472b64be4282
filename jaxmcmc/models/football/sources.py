"""Read a file or a DataFrame into a table with one row per match."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxmcmc.files import tables, text
from jaxmcmc.files.tables import CandidateRow, Table
from jaxmcmc.files.text import format_list
from jaxmcmc.models.football import columns, json_tables
from jaxmcmc.models.football.cells import SCORE, TIME
from jaxmcmc.models.football.columns import ColumnOptions, Header
from jaxmcmc.models.football.headings import SIDES, classify_heading, normalize_label

ROW_ERRORS = {
    "other_header": "this header has other columns, or another order, than the first. Make them the same.",
    "other_separator": "this row has another separator than the header. Use one throughout.",
}


def read_table(
    source: Any, options: ColumnOptions, sheet: str | None, encoding: str | None
) -> tuple[Table, list[str]]:
    """Return the table, and notes on any rows or sheets that were skipped."""
    import pandas as pd

    if isinstance(source, pd.DataFrame):
        return _read_frame("the DataFrame", source, "row", options)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"path must be the path of a file, or a DataFrame, but got {source!r:.60}.")
    name, content = str(source), text.read_bytes(source)
    if content.startswith(tables.WORKBOOK_SIGNATURES):
        return _select_sheet(name, tables.read_workbook(name, content), options, sheet)
    if sheet is not None:
        raise ValueError(f"{name}: sheet is for workbooks, and this is a text file.")
    notes: list[str] = []
    decoded = text.decode_text(content, name, encoding, notes)
    if json_tables.JSON_START.match(decoded):
        table, row_notes = _read_frame(name, json_tables.read_json(name, decoded, options), "match", options)
    else:
        header = columns.find_header(name, "line", tables.iter_text_candidates(decoded), options)
        table, row_notes = _select_match_rows(tables.read_delimited(name, decoded, header.row), header)
    return table, notes + row_notes


def read_table_or_fixtures(
    source: Any, options: ColumnOptions, sheet: str | None, encoding: str | None
) -> tuple[Table, list[str]]:
    """As `read_table`, but a table with no column that could hold a score is a list of fixtures."""
    try:
        return read_table(source, options, sheet, encoding)
    except columns.MissingScoreError:
        table, notes = read_table(source, {**options, **dict.fromkeys(columns.SCORE_ROLES)}, sheet, encoding)
        others = table.frame.drop(columns=list(table.roles.values())).map(str.strip)
        is_score = others.map(lambda cell: SCORE.fullmatch(cell) and not TIME.fullmatch(cell))
        is_count = others.map(lambda cell: bool(re.fullmatch(r"\d(\.0)?", cell)))  # one is the round
        if is_score.any(axis=None) or (is_count.mean() > 0.5).sum() > 1:
            raise
        return table, [*notes, "There is no score column, so every row is a fixture."]


def _read_frame(name: str, frame: Any, unit: str, options: ColumnOptions) -> tuple[Table, list[str]]:
    if frame.empty:
        raise ValueError(f"{name}: found no matches.")
    table = tables.convert_frame(name, frame.reset_index(drop=not any(frame.index.names)), unit)
    names = [*(frame.index.names if any(frame.index.names) else ()), *frame.columns]
    table.frame.index = frame.index
    rows = [
        CandidateRow(0, [str(name).strip() for name in names]),
        *list(tables.iter_sheet_candidates(table))[:1],
    ]
    header = columns.find_header(name, unit, rows, options)
    return _select_match_rows(table, header, has_header_row=header.row is not rows[0])


def _select_sheet(
    name: str, sheets: dict[str, Table], options: ColumnOptions, sheet_name: str | None
) -> tuple[Table, list[str]]:
    if sheet_name is not None:
        selected = {
            key: sheet for key, sheet in sheets.items() if key.casefold() == str(sheet_name).casefold()
        }
        if not selected:
            raise ValueError(
                f"{name}: there is no sheet {sheet_name!r}. It has {format_list(list(sheets), 12)}."
            )
        sheets = selected
    headers, errors = {}, []
    for key, sheet in sheets.items():
        try:
            headers[key] = columns.find_header(
                sheet.source, sheet.unit, tables.iter_sheet_candidates(sheet), options
            )
        except ValueError as error:
            errors.append((len(sheet), error))
    if not headers:
        raise max(errors, key=lambda pair: pair[0])[1]
    if len(headers) > 1:
        raise ValueError(
            f"{name}: the sheets {format_list(list(headers), 12)} all hold matches. Choose with --sheet (in "
            "Python, sheet)."
        )
    [(key, header)] = headers.items()
    table, notes = _select_match_rows(
        sheets[key].select_rows(sheets[key].frame.index >= header.row.number), header
    )
    others = [other for other, sheet in sheets.items() if other != key and len(sheet)]
    return table, notes + [f"Read the sheet {key}, and found no matches in {format_list(others)}."] * bool(
        others
    )


def _select_match_rows(table: Table, header: Header, has_header_row: bool = True) -> tuple[Table, list[str]]:
    """Drop the header, its repetitions, empty rows, totals and single-cell remarks."""
    frame, roles = table.frame.iloc[int(has_header_row and not header.is_data) :], header.roles
    width = max(frame.shape[1], max(roles.values()) + 1)
    table = replace(table, frame=frame.reindex(columns=range(width), fill_value=""), roles=roles)
    table = replace(table, headings=() if header.is_data else header.row.cells)

    # Only these rows can be something other than a match.
    heading = "" if header.is_data else normalize_label(header.row.cells[roles["home"]])
    is_suspect = table.parse_column("home", lambda cell: normalize_label(cell) in ("", heading), bool)
    is_suspect |= table.get_column("away") == ""
    is_suspect |= header.is_data and table.frame[0].str.match(r"\s*#").to_numpy(bool)
    kinds = np.full(len(table), "match", object)
    kinds[is_suspect] = [_classify_row(cells, header) for cells in table.frame[is_suspect].to_numpy()]
    for kind, cause in ROW_ERRORS.items():
        if (kinds == kind).any():
            raise table.build_error(kinds == kind, cause)

    skipped = list(table.frame.index[kinds == "remark"])
    note = f"Skipped {table.unit} {format_list(skipped)}: a heading or remark, with no match in it."
    table = table.select_rows(kinds == "match")
    if not len(table):
        raise ValueError(f"{table.source}: found no matches.")
    _require_aligned(table, header)
    return table, [note] if skipped else []


def _classify_row(cells: Sequence[str], header: Header) -> str:
    """Return "match", "empty", "remark" or a key of `ROW_ERRORS`."""
    filled = [cell for cell in cells if cell.strip().strip("-:=`")]  # a Markdown table has rules and fences
    if not filled or (header.is_data and cells[0].lstrip().startswith("#")):
        return "empty"
    if header.is_data:
        return "match"
    repeated_roles = {
        role
        for role, column in header.roles.items()
        if normalize_label(cells[column]) == normalize_label(header.row.cells[column])
        or classify_heading(cells[column])[0] == role
    }
    if repeated_roles >= set(SIDES):
        return "remark" if repeated_roles == header.roles.keys() else "other_header"
    if re.search(r"\d\s*[,;\t|]\s*\d", filled[0]) and re.search(r"([,;\t|]).*\1", filled[0]):
        return "other_separator"
    is_summary = re.match(r"(?i)\s*(totals?|sum|average|mean)\b", filled[0])
    return "remark" if len(filled) == 1 or is_summary else "match"


def _require_aligned(table: Table, header: Header) -> None:
    """Reject extra cells from an unquoted separator, where no later score column would reveal the shift."""
    roles = header.roles
    last = max(roles[role] for role in roles.keys() & {*columns.MATRIX_ROLES, "score"})
    width = max(len(header.row.cells) * (not header.is_data), max(roles.values()) + 1)
    by_position = header.is_data and list(roles) != list(columns.MATRIX_ROLES)
    if last in (roles["home"], roles["away"]) and not by_position and table.frame.shape[1] > width:
        extra = table.frame.iloc[:, width:].map(str.strip).to_numpy() != ""
        table.require(
            ~extra.any(axis=1),
            lambda row: (
                f"found more than {width} columns. Put quotation marks around a name that holds the "
                "separator."
            ),
        )
