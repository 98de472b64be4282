"""Find the bookmakers' odds in a table, and convert them to outcome probabilities."""

import re
from collections.abc import Iterator

import numpy as np

from jaxmcmc.files.tables import Table
from jaxmcmc.models.football.cells import parse_number
from jaxmcmc.models.football.headings import normalize_label

OUTCOME_WORDS = (("home", "draw", "away"), ("h", "d", "a"), ("1", "x", "2"))
# Of the three inverse decimal odds. The best odds over several bookmakers can sum to a little under 1.
MIN_TOTAL, MAX_TOTAL = 0.9, 1.3


def read_odds_probabilities(table: Table) -> np.ndarray:
    """Return the mean over the bookmakers of the normalised inverse odds, shaped (row, outcome), or NaN."""

    def parse_numbers(column: int) -> np.ndarray:
        codes, cells = table.frame[column].factorize()
        return np.array([parse_number(cell.strip()) for cell in cells])[codes]

    sums = np.zeros((len(table), 3))
    for columns in _find_odds_columns(table):
        odds = np.column_stack(list(map(parse_numbers, columns)))
        inverse = 1 / np.where(odds > 1, odds, np.nan)
        total = inverse.sum(axis=1, keepdims=True)
        is_valid = (total >= MIN_TOTAL) & (total <= MAX_TOTAL)
        if 2 * is_valid.sum() > (odds > 0).any(axis=1).sum():  # else they are counts, such as wins and draws
            sums += np.where(is_valid, inverse / total, 0)
    return sums / np.where(sums.any(axis=1), sums.sum(axis=1), np.nan)[:, None]


def _find_odds_columns(table: Table) -> Iterator[list[int]]:
    """Yield each three columns whose headings differ only in the outcome, such as B365H, B365D and B365A."""
    columns = {
        normalize_label(heading): column
        for column, heading in enumerate(table.headings)
        if column in table.frame and column not in table.roles.values()
    }
    for label in columns:
        for words in OUTCOME_WORDS:
            for match in re.finditer(words[1], label):
                labels = [label[: match.start()] + word + label[match.end() :] for word in words]
                if columns.keys() >= set(labels):
                    yield [columns[each] for each in labels]
