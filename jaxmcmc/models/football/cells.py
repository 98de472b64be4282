"""Parse single cells of a results table."""

import re
import unicodedata

MAX_GOALS, MAX_NAME_LENGTH = 1000, 200
UNPLAYED = -1

FULL_WIDTH_TO_ASCII = {code + 0xFEE0: code for code in range(0x21, 0x7F)}
NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
DASH = r"[-\u2010-\u2015\u2212:]"
NO_SCORE = re.compile(
    rf"(?:[?_p]?\s*{DASH}*\s*[?_p]?|vs?\.?|n/?a|#n/a|nan|null|none|tb[acd]|postponed|ppd)", re.IGNORECASE
)
# Shoot-outs, half-time scores and extra time are noted around the score: (4) 1-1 (3), 2-1 (0-0), 2-1 aet.
SCORE = re.compile(
    rf"(?:\(\d+\)\s*)?(\d+)\s*(?:{DASH}|x)\s*(\d+)(?:\s*(?:\([^()]*\)|a\.?e\.?t\.?|\*))*", re.IGNORECASE
)
TIME = re.compile(r"\d\d?:0\d(:\d\d)?|(1\d|2[0-3]):[1-5]\d(:\d\d)?")
DATE = re.compile(r"\d{4}-\d\d-\d\d.*|\d\d?[-. ]+[A-Za-z]{3}.*|[A-Za-z]{3}[-. ]+\d\d?|\d\d?/\d\d?/\d+")
TRUE = {"true", "t", "yes", "y", "1", "1.0", "x", "neutral", "wahr", "vrai", "verdadero"}
FALSE = {"false", "f", "no", "n", "0", "0.0", "", "-", "na", "falsch", "faux", "falso"}


def parse_number(cell: str) -> float:
    """Return NaN if `cell` is not a number. A comma is a decimal separator."""
    cell = cell.translate(FULL_WIDTH_TO_ASCII)
    return float(cell.replace(",", ".") if NUMBER.fullmatch(cell) else "nan")


def parse_goals(cell: str, side: str) -> int:
    if NO_SCORE.fullmatch(cell):
        return UNPLAYED
    value = parse_number(cell)
    if not (0 <= value <= MAX_GOALS and value.is_integer()):
        raise ValueError(f"{side} goals must be a whole number from 0 to {MAX_GOALS:,}, but is {cell!r:.40}.")
    return int(value)


def parse_score(cell: str) -> tuple[int, int]:
    if NO_SCORE.fullmatch(cell):
        return UNPLAYED, UNPLAYED
    if TIME.fullmatch(cell) or DATE.fullmatch(cell):
        raise ValueError(
            f"the score {cell!r:.40} looks like a date or a time. A spreadsheet converts 2-1 and 2:1 "
            "unless the column is formatted as text. Leave a fixture's score empty."
        )
    if not (match := SCORE.fullmatch(cell)):
        raise ValueError(
            f"the score must be two whole numbers from 0 up, such as 2-1, or empty, but is {cell!r:.40}."
        )
    return parse_goals(match[1], "home"), parse_goals(match[2], "away")


def parse_neutral(cell: str) -> bool:
    if cell.casefold() not in TRUE | FALSE:
        raise ValueError(f"neutral must be true or false, but is {cell!r:.40}.")
    return cell.casefold() in TRUE


def parse_team(cell: str) -> str:
    visible = re.sub("[\0\u200b\ufeff\u2060\u00ad]", "", cell)
    name = " ".join(unicodedata.normalize("NFC", visible).split())
    if len(name) > MAX_NAME_LENGTH:
        raise ValueError(f"a team's name may have {MAX_NAME_LENGTH} characters, but this has {len(name):,}.")
    return name
