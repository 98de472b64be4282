"""Parse a column of dates in any common format, inferring the day and month order from all its cells."""

import contextlib
import datetime
import re
from functools import partial

import numpy as np

from jaxmcmc.files.tables import Table

ORDERS = ("dmy", "mdy", "ymd")
MISSING_VALUES = {"", "-", "?", "na", "n/a", "nat", "nan", "null", "none", "tba", "tbc", "tbd"}
NUMERIC = re.compile(r"(?:[^\W\d]+[.,]* +)?(\d{1,4}) ?[./ -] ?(\d{1,2}) ?[./ -] ?(\d{1,4})\.?(?:[ T,(].*)?")
COMPACT = re.compile(r"(\d{4})(\d\d)(\d\d)(?:\.0|[ T].*)?")
SERIAL = re.compile(r"(\d{5})(?:[.,]\d+)?")  # a spreadsheet's serial day number
SERIAL_ORIGIN = datetime.date(1899, 12, 30)
MAX_YEARS_AHEAD = 5  # a two-digit year further in the future belongs to the previous century


def parse_date_column(table: Table, role: str, order: str | None) -> np.ndarray:
    """Return the dates of the column `role`, with NaT for a missing value."""

    def parse_as(order: str) -> np.ndarray:
        return table.parse_column(role, partial(parse_date, order=order), "datetime64[D]")

    if order:
        return parse_as(order)
    cells = table.frame[table.roles[role]].unique()
    ambiguous = [
        parts for cell in cells if (parts := _split_numeric_date(cell.strip())) and len(parts[0]) < 3
    ]
    if not ambiguous:
        return parse_as("ymd")
    dates_by_order = {
        order: list(filter(None, (_build_date(parts, order) for parts in ambiguous))) for order in ORDERS
    }
    valid_orders = {order: dates for order, dates in dates_by_order.items() if len(dates) == len(ambiguous)}
    if "ymd" in valid_orders and all(
        _is_less_plausible(dates_by_order[order], valid_orders["ymd"]) for order in ORDERS[:2]
    ):
        return parse_as("ymd")
    if {"dmy", "mdy"} <= valid_orders.keys() and valid_orders["dmy"] != valid_orders["mdy"]:
        day_first, month_first = parse_as("dmy"), parse_as("mdy")
        table.require(
            (day_first == month_first) | np.isnat(day_first),
            lambda row: (
                f"the date {table.get_column(role)[row]!r:.40} could be {day_first[row]} or "
                f"{month_first[row]}, and no other date determines the order. Pass --date-order dmy or mdy "
                "(in Python, date_order)."
            ),
        )
    best_order = max(ORDERS[:2], key=lambda order: len(dates_by_order[order]))
    return parse_as(best_order)  # raises for an invalid date


def parse_date(cell: str, order: str) -> datetime.date | None:
    if cell.casefold() in MISSING_VALUES:
        return None
    if parts := _split_numeric_date(cell):
        if date := _build_date(parts, order):
            return date
        order_clause = "" if len(parts[0]) > 2 else f" in the order of the other dates ({order})"
        raise ValueError(f"there is no such date as {cell!r:.40}{order_clause}.")
    if serial := SERIAL.fullmatch(cell):
        return SERIAL_ORIGIN + datetime.timedelta(int(serial[1]))
    if date := _parse_named_month(re.sub(r"\(.*", "", cell[:100])):
        return date
    raise ValueError(
        f"{cell!r:.40} is not a date with a day, month and year. Write it as 2024-08-17, or ignore the dates "
        "with --date-column '' (in Python, columns={'date': None})."
    )


def parse_day_argument(name: str, value: object) -> np.datetime64:
    """Accept a date, or text in ISO order with or without its day and month."""
    if isinstance(value, datetime.date | np.datetime64) or re.fullmatch(r"\d{4}(-\d\d){0,2}", str(value)):
        with contextlib.suppress(ValueError):
            return np.datetime64(str(value)[:10], "D")
    raise ValueError(f"{name} must be a date such as 2020-08-31, or a year, but got {value!r:.40}.")


def is_date(cell: str) -> bool:
    """Whether `cell` has a day, month and year. A bare number does not count."""
    if parts := _split_numeric_date(cell):
        return not cell.isdigit() and any(_build_date(parts, order) for order in ORDERS)
    return bool(re.search(r"\d", cell) and _parse_named_month(cell[:100]))


def _is_less_plausible(dates: list[datetime.date], year_first: list[datetime.date]) -> bool:
    """Compare by span: if 13-08-17 is read day first, one season's days of the month become decades."""
    if 2 * len(dates) < len(year_first):
        return True
    return (max(dates) - min(dates)).days > 10 * (max(year_first) - min(year_first)).days + 365


def _split_numeric_date(cell: str) -> tuple[str, ...] | None:
    match = NUMERIC.fullmatch(cell) or COMPACT.fullmatch(cell)
    return match.groups() if match else None


def _build_date(parts: tuple[str, ...], order: str) -> datetime.date | None:
    fields = dict(zip("ymd" if len(parts[0]) > 2 else order, parts, strict=True))
    year = int(fields["y"])
    try:
        return datetime.date(
            year if len(fields["y"]) > 2 else _expand_year(year), int(fields["m"]), int(fields["d"])
        )
    except ValueError:
        return None


def _expand_year(year: int) -> int:
    latest = datetime.date.today().year + MAX_YEARS_AHEAD
    return latest - (latest - year) % 100


def _parse_named_month(cell: str) -> datetime.date | None:
    from dateutil import parser

    if not re.search("[A-Za-z]{3}", cell):
        return None
    try:  # a field that the cell omits takes the default, so the two results differ
        first, second = (
            parser.parse(cell, default=datetime.datetime(*default), ignoretz=True).date()
            for default in ((2000, 1, 1), (2004, 3, 15))
        )
    except ValueError, OverflowError:
        return None
    if first != second:
        return None
    return first if str(first.year) in cell else first.replace(year=_expand_year(first.year))
