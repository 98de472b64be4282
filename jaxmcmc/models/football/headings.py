"""Infer a column's role from the words of its heading, in any order, case and punctuation."""

import re
import unicodedata
from functools import lru_cache

# Within a category, the preferred word is first.
VOCABULARY = {
    "home": "home hosts host heim local mandante casa domicile thuis h 1",
    "away": "away visitors visitor visiting guest gast auswarts visitante fora ospite exterieur uit a v 2",
    "team": "team teams club side equipo equipe squadra mannschaft",
    "name": "name title",
    "index": "index",
    "goals": "ft fulltime finalscore score scores goals goal gols gol goles placar tore buts g",
    "result": "result ergebnis resultado risultato",
    "date": "date datum fecha data",
    "time": "time utc",
    "match": "match game fixture",
    "neutral": "neutral",
    "venue": "venue ground site is",
    "season": "season saison temporada",
    "division": "div division league tier competition comp tournament",
    "status": "status",
    "detail": "long description short",
}
SIDES = ("home", "away")
# The role, its required categories and its optional ones. For each role, the preferred rule is first.
RULES = [
    *((side, {side, "team"}, {"name"}) for side in SIDES),
    *((side, {side, "name"}, set()) for side in SIDES),
    *((side, {side}, {"index"}) for side in SIDES),  # bare Home and Away may be odds
    *((f"{side}_goals", {side, "goals"}, {"team"}) for side in SIDES),
    ("score", {"goals"}, set()),
    ("score", {"result"}, set()),
    ("date", {"date"}, {"match", "time"}),
    ("neutral", {"neutral"}, {"venue"}),
    ("season", {"season"}, {"name", "division"}),
    ("division", {"division"}, {"name"}),
    ("status", {"status"}, {"match", "name", "detail"}),
]
ROLES = tuple(dict.fromkeys(role for role, _, _ in RULES))
# football-data.co.uk. These are not words, because HT also means half time, as in HTHG.
ABBREVIATIONS = {"ht": "home", "at": "away"}
MAX_HEADING_LENGTH = 60  # characters; bounds the regular expression's backtracking

CATEGORIES = {word: category for category, words in VOCABULARY.items() for word in words.split()}
_ANY_WORD = "|".join(sorted(CATEGORIES, key=len, reverse=True))
WORD = re.compile(f"(?:{_ANY_WORD})(?=(?:{_ANY_WORD})*$)")
KNOWN_HEADING = re.compile(f"(?:{_ANY_WORD})+")


def normalize_label(label: object) -> str:
    """Remove case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", str(label).casefold())


@lru_cache(maxsize=4096)
def classify_heading(heading: str) -> tuple[str | None, tuple[int, ...]]:
    """Return the heading's role, or None, and a sort key that is lowest for the role's best heading.

    Every word must be known, so `Home xG` and `score.halfTime.home` have no role.
    """
    label = normalize_label(unicodedata.normalize("NFKD", heading))
    if label in ABBREVIATIONS:
        return ABBREVIATIONS[label], (len(RULES),)
    if 1 < len(label) <= MAX_HEADING_LENGTH and KNOWN_HEADING.fullmatch(label):
        words = set(WORD.findall(label))
        categories = {CATEGORIES[word] for word in words}
        has_two_sides = sum(CATEGORIES[word] in SIDES for word in words) > 1  # "Home goals 1" is one half
        for rule_index, (role, required, optional) in enumerate(RULES):
            if required <= categories <= required | optional and not has_two_sides:
                ranks = [list(CATEGORIES).index(word) for word in words if CATEGORIES[word] not in SIDES]
                return role, (rule_index, min(ranks, default=0), len(words))
    return None, ()
